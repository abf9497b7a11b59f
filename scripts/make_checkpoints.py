"""Makes the tests' checkpoints of one small layer, each with its format's own library.

Beside each goes `expected.npy`, that library's dequantization. It needs torch, transformers, gptqmodel,
autoawq, compressed-tensors and bitsandbytes:
`python scripts/make_checkpoints.py tests/api/data/checkpoints`.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

N, K, GROUP = 32, 128, 32
Checkpoint = tuple[
    str, dict[str, Any], dict[str, torch.Tensor], torch.Tensor
]  # with its config and its values


def layer(dtype: torch.dtype) -> torch.nn.Linear:
    linear = torch.nn.Linear(K, N, bias=False, dtype=dtype)
    linear.weight.data = torch.randn(N, K).to(dtype)
    linear.weight.data[1] = linear.weight.data[1].abs()  # so that some zero points are 0
    return linear


def rounded(
    bits: int, symmetric: bool, groups: torch.Tensor
) -> tuple[torch.nn.Linear, torch.Tensor, torch.Tensor]:
    """A layer whose weights lie on their groups' grids, with the scales and zero points."""
    scales = (torch.rand(N, K // GROUP) / 2**bits + 2**-bits).half()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else torch.randint_like(scales, 2**bits)
    linear = layer(torch.float16)
    linear.weight.data = (torch.randint(2**bits, (N, K)) - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def gptq() -> Iterator[Checkpoint]:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for name, bits, symmetric, is_scattered, version in (
        ("gptq", 4, True, False, "gptq"),
        ("gptq_act_order", 4, False, True, "gptq"),
        ("gptq_8_bits", 8, False, False, "gptq"),
        ("gptq_v2", 4, False, False, "gptq_v2"),
    ):
        groups = (torch.randperm(K) if is_scattered else torch.arange(K)).int() // GROUP
        settings = {"bits": bits, "group_size": GROUP, "sym": symmetric, "desc_act": is_scattered}
        module = TorchLinear(in_features=K, out_features=N, **settings)
        module.pack_original(*rounded(bits, symmetric, groups), groups)
        module.post_init()
        values = module.dequantize_weight().T
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(module, QuantizeConfig(**settings))
        settings |= {
            "quant_method": "gptq",
            "checkpoint_format": version,
            "meta": {"quantizer": ["gptqmodel"]},
        }
        yield (
            name,
            settings,
            {x: getattr(module, x) for x in ("qweight", "qzeros", "scales", "g_idx")},
            values,
        )


def awq() -> Iterator[Checkpoint]:
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm
    from transformers import AwqConfig

    linear, scales, zeros = rounded(4, False, torch.arange(K) // GROUP)
    module = WQLinear_GEMM.from_linear(
        linear, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    values = dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, GROUP).T
    yield "awq", AwqConfig(group_size=GROUP).to_dict(), module.state_dict(), values


def compressed_tensors() -> Iterator[Checkpoint]:
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    for preset in "W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16":
        model = torch.nn.ModuleDict({"layer": layer(torch.bfloat16)})
        scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
        scheme.weights.group_size = scheme.weights.group_size and min(GROUP, scheme.weights.group_size)
        quantization.apply_quantization_config(
            model, quantization.QuantizationConfig(config_groups={"0": scheme})
        )
        own, shared = model.layer, None
        blocks = own.weight.data.reshape(*own.weight_scale.shape, -1)
        if hasattr(own, "weight_global_scale"):
            shared = own.weight_global_scale.data = generate_gparam(blocks.min(), blocks.max())
        scale, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights, shared)
        own.weight_scale.data.copy_(scale)
        if hasattr(own, "weight_zero_point"):
            own.weight_zero_point.data.copy_(zeros)
        if hasattr(own, "input_scale"):
            own.input_scale.data.fill_(1)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        tensors = {name: x.clone() for name, x in own.state_dict().items()}
        settings = compressor.quantization_config.model_dump(mode="json")
        compressor.decompress_model(model)
        yield f"compressed_{preset.lower()}", settings, tensors, own.weight.data


def fp8() -> Iterator[Checkpoint]:
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(16, 32))
    quantizer = SimpleNamespace(quantization_config=config)
    values, scale = (
        Fp8Quantize(quantizer).convert({"layer.weight": layer(torch.bfloat16).weight.data}).values()
    )
    expected = Fp8Dequantize(quantizer)._dequantize_one(values, scale, torch.bfloat16)
    yield "fp8_blocks", config.to_dict(), {"weight": values, "weight_scale_inv": scale}, expected


def mxfp4() -> Iterator[Checkpoint]:
    """Any bits are valid, and the library quantizes only on a GPU."""
    from transformers import Mxfp4Config
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (2, N // 2, K // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, blocks.shape[:-1], dtype=torch.uint8)
    tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    yield "mxfp4_experts", Mxfp4Config().to_dict(), tensors, convert_moe_packed_tensors(blocks, scales)


def nf4() -> Iterator[Checkpoint]:
    import bitsandbytes
    from transformers import BitsAndBytesConfig

    for name, is_nested in ("nf4", False), ("nf4_nested", True):
        module = bitsandbytes.nn.Linear4bit(K, N, False, compress_statistics=is_nested, quant_type="nf4")
        module.weight.data = layer(torch.bfloat16).weight.data
        module = module.to("cpu")
        config = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=is_nested
        )
        values = bitsandbytes.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
        yield name, config.to_dict(), module.state_dict(), values


def main(root: Path) -> None:
    for method in gptq, awq, compressed_tensors, fp8, mxfp4, nf4:
        torch.manual_seed(0)
        for name, settings, tensors, values in method():
            (folder := root / name).mkdir(parents=True, exist_ok=True)
            config = {"dtype": str(values.dtype).removeprefix("torch."), "quantization_config": settings}
            (folder / "config.json").write_text(json.dumps(config) + "\n")
            save_file(
                {f"layer.{key}": x.contiguous() for key, x in tensors.items()}, folder / "model.safetensors"
            )
            np.save(folder / "expected.npy", values.detach().float().numpy())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
