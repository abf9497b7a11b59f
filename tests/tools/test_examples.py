"""The examples run as their docstrings say, and agree with plain JAX. They download about 50 MB."""

import functools
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
from oracle import normal

import jaxgemm

pytestmark = pytest.mark.slow
NEEDS = "needs the `examples` and `notebooks` extras"


def run(name, *arguments):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / name, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=300, check=True).stdout


def test_classify_image(opencl):
    pytest.importorskip("huggingface_hub", reason=NEEDS)
    photo = pytest.importorskip("matplotlib.cbook", reason=NEEDS).get_sample_data("grace_hopper.jpg", False)
    totals, plain, ours = run("classify_image.py", photo, "--backend", "opencl").splitlines()
    assert "callbacks=1," in totals
    assert all(line.partition("ms: ")[2].startswith("bow tie") for line in (plain, ours))


def test_train_fsdp():
    lines = run("train_fsdp.py", "--steps", "4").splitlines()
    losses = [float(x.split()[-1]) for x in lines if x.startswith("step")]
    assert losses[-1] < 0.8 * losses[0]
    assert any("all-gather of b over 'fsdp'" in x for x in lines)


def test_fine_tune_qlora(opencl, tmp_path):
    pytest.importorskip("tokenizers", reason=NEEDS)
    hub = pytest.importorskip("huggingface_hub", reason=NEEDS)
    shutil.copy(hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"), tmp_path)
    config = {"model_type": "llama", "tie_word_embeddings": True, "rope_theta": 1e4, "rms_norm_eps": 1e-5}
    config |= {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    matrices = [*(f"self_attn.{x}" for x in "qkvo"), *(f"mlp.{x}" for x in ("gate", "up", "down"))]
    shapes = {f"layers.0.{x}_proj": (64, 64) for x in matrices} | {"embed_tokens": (49152, 64), "norm": (64,)}
    shapes |= {f"layers.0.{x}_layernorm": (64,) for x in ("input", "post_attention")}
    weights = {
        f"model.{name}.weight": x / 4 for name, x in zip(shapes, normal(*shapes.values()), strict=True)
    }
    jaxgemm.save_weights(tmp_path / "model.safetensors", weights)
    lines = run("fine_tune_qlora.py", "Once upon a time", "--model", tmp_path, "--steps", "5").splitlines()
    losses = [float(x.split()[-1]) for x in lines if x.startswith("step")]
    assert losses[-1] < losses[0]


def test_generate_text(opencl, tmp_path):
    pytest.importorskip("tokenizers", reason=NEEDS)
    writer, q4_0 = gguf.GGUFWriter(path := tmp_path / "tiny.gguf", "llama"), gguf.GGMLQuantizationType.Q4_0
    writer.add_block_count(1)
    writer.add_embedding_length(32)
    writer.add_head_count(2)
    writer.add_head_count_kv(2)
    writer.add_rope_freq_base(1e4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template("{{ messages[0].content }} a time")
    matrices = [
        f"blk.0.{x}" for x in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    ]
    for seed, name in enumerate(["token_embd", *matrices]):
        weights = normal((32 if seed else 49152, 32), seed=seed)
        writer.add_tensor(f"{name}.weight", gguf.quantize(weights, q4_0), raw_dtype=q4_0)
    for name in "blk.0.attn_norm", "blk.0.ffn_norm", "output_norm":
        writer.add_tensor(f"{name}.weight", normal((32,)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    plain, ours = (
        run("generate_text.py", path, "Once upon", "--tokens", "6", "--backend", name).rpartition("\n\n")[0]
        for name in ("xla", "opencl")
    )
    assert ours == plain
    assert len(ours) > 5

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate_text.py"))
    settings, weights = example["read"](path)
    assert example["as_chat"](settings, None, "{{ 1 }}") == "{{ 1 }} a time"
    model = jaxgemm.accelerate(functools.partial(example["step"], settings), backend="xla")
    tokens = [*example["generate"](settings, model, weights, [7, 8], 4)]
    # A token in the prompt has the effect that it has in the cache, and the end token stops the answer.
    settings["tokenizer.ggml.eos_token_id"] = tokens[3]
    assert [*example["generate"](settings, model, weights, [7, 8, tokens[0]], 3)] == tokens[1:3]


def test_generate_text_honours_or_refuses_each_setting():
    pytest.importorskip("tokenizers", reason=NEEDS)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate_text.py"))
    usual = {"general.architecture": "llama", "llama.embedding_length": 32, "llama.attention.head_count": 2}
    linear = {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}
    assert example["unsupported"](usual | linear, ["blk.0.attn_q.bias", "rope_freqs.weight"]) == []
    assert [example["position_scale"](usual | x) for x in ({}, linear)] == [1, 4]
    for other in (
        {"llama.rope.scaling.type": "yarn"},
        {"llama.rope.dimension_count": 8},
        {"llama.logit_scale": 2},
    ):
        assert example["unsupported"](usual | other, [])[0].startswith(*other)
    assert example["unsupported"](usual, ["blk.0.attn_q_norm.weight"])
