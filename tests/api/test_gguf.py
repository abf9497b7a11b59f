"""`load_weights` and `Quantized.from_gguf`, against the `gguf` package's own dequantization."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm import Quantized

TYPES = gguf.GGMLQuantizationType
# Where the 16-bit scales of a block start.
HALVES = dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0,))
HALVES |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))
HALVES |= {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()}


@pytest.fixture
def tensor_of(tmp_path):
    """Any bits are valid but in a scale, and the package cannot quantize to the K types."""

    def write_and_read(name, shape=(6, 512), **options):
        rng, (elements, size) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[TYPES[name]]
        blocks = rng.integers(0, 256, (np.prod(shape) // elements, size), np.uint8)
        for start in HALVES.get(name, ()):
            blocks[:, start : start + 2] = normal((len(blocks), 1), dtype="float16", seed=start).view(
                np.uint8
            )
        if name == "MXFP4":
            blocks[:, 0] = 120 + blocks[:, 0] % 8
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", **options)
        writer.add_tensor("blk.0.ffn_up.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=TYPES[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return gguf.GGUFReader(tmp_path / "model.gguf").tensors[0]

    return write_and_read


@pytest.mark.parametrize("name", HALVES)
def test_each_type_means_what_gguf_says(tensor_of, tmp_path, name):
    tensor = tensor_of(name, shape := (2, 3, 512))
    q, expected = (
        jaxgemm.load_weights(tmp_path)[tensor.name],
        gguf.dequantize(tensor.data, tensor.tensor_type),
    )
    assert (type(q), q.shape, q.dtype) == (Quantized, shape, np.float32)
    assert 8 * q.nbytes <= 6.5 * q.size or "4" not in name
    assert_close(q.dequantize(), expected, 2.0**-22)


def test_split_files_and_other_types(tmp_path):
    writer, expected = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", split_max_tensors=2), {}
    for seed, name in enumerate(["Q4_0", "TQ2_0", "TQ1_0", "BF16", "F16"]):
        data = gguf.quantize(normal((4, 256), seed=seed), TYPES[name])
        writer.add_tensor(name, data, raw_dtype=TYPES[name])
        expected[name] = gguf.dequantize(data, TYPES[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second, third = sorted(tmp_path.iterdir())
    with pytest.warns(UserWarning, match="TQ1_0, TQ2_0, so 2 of its tensors") as caught:
        weights = jaxgemm.load_weights(second)
    assert (len(caught), [*weights]) == (1, [*expected])
    assert_close({name: wide(x) for name, x in weights.items()}, expected, 0)
    third.write_bytes(third.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{third.name} is truncated"):
        jaxgemm.load_weights(first)
    third.unlink()
    with pytest.raises(FileNotFoundError, match=third.name):
        jaxgemm.load_weights(first)
    with pytest.raises(ValueError, match="one of 3 files"):
        jaxgemm.load_weights(first.rename(tmp_path / "model.gguf"))


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "IQ4_XS", "MXFP4"])
def test_products(tensor_of, kernels, name):
    tensor, x = tensor_of(name), normal((2, 512))
    result = jaxgemm.gemm(x, Quantized.from_gguf(tensor), transpose_b=True, backend=kernels)
    assert_close(result, wide(x) @ wide(gguf.dequantize(tensor.data, tensor.tensor_type)).T)


def test_what_cannot_be_read_is_named(tensor_of):
    with pytest.raises(ValueError, match=r"ffn_up.weight' has type TQ2_0"):
        Quantized.from_gguf(tensor_of("TQ2_0"))
    with pytest.raises(ValueError, match="no matrix"):
        Quantized.from_gguf(tensor_of("Q4_0", (64,)))
    with pytest.raises(ValueError, match="big-endian"):
        Quantized.from_gguf(tensor_of("Q4_0", endianess=gguf.GGUFEndian.BIG))
    whole = tensor_of("Q4_0")
    with pytest.raises(ValueError, match="truncated"):
        Quantized.from_gguf(SimpleNamespace(**whole._asdict() | {"data": whole.data[:-1]}))
    with pytest.raises(TypeError, match="GGUFReader"):
        Quantized.from_gguf("model.gguf")
