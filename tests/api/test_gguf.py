"""`Quantized.from_gguf`, against the `gguf` package's own dequantization."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm import Quantized

TYPES = gguf.GGMLQuantizationType
# Where the 16-bit scales of a block start.
HALVES = {"Q4_0": [0], "Q5_0": [0], "Q8_0": [0], "Q4_K": [0, 2], "Q6_K": [208], "Q5_K": [0, 2]}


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
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", **options)
        writer.add_tensor("blk.0.ffn_up.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=TYPES[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return gguf.GGUFReader(tmp_path / "model.gguf").tensors[0]

    return write_and_read


@pytest.mark.parametrize("shape", [(6, 512), (2, 3, 256)], ids=["a matrix", "experts"])
@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q5_0", "Q6_K", "Q8_0"])
def test_each_type_means_what_gguf_says(tensor_of, name, shape):
    tensor = tensor_of(name, shape)
    q, expected = Quantized.from_gguf(tensor), gguf.dequantize(tensor.data, tensor.tensor_type)
    assert (q.shape, q.dtype, q.values.dtype) == (shape, np.float32, "int4" if "4" in name else "int8")
    assert_close(q.dequantize(), expected, 2.0**-22)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_products(tensor_of, kernels, name):
    tensor, x = tensor_of(name), normal((2, 512))
    result = jaxgemm.gemm(x, Quantized.from_gguf(tensor), transpose_b=True, backend=kernels)
    assert_close(result, wide(x) @ wide(gguf.dequantize(tensor.data, tensor.tensor_type)).T)


def test_what_cannot_be_read_is_named(tensor_of):
    with pytest.raises(ValueError, match=r"ffn_up.weight' has type Q5_K"):
        Quantized.from_gguf(tensor_of("Q5_K"))
    with pytest.raises(ValueError, match="no matrix"):
        Quantized.from_gguf(tensor_of("Q4_0", (64,)))
    with pytest.raises(ValueError, match="big-endian"):
        Quantized.from_gguf(tensor_of("Q4_0", endianess=gguf.GGUFEndian.BIG))
    whole = tensor_of("Q4_0")
    with pytest.raises(ValueError, match="truncated"):
        Quantized.from_gguf(SimpleNamespace(**whole._asdict() | {"data": whole.data[:-1]}))
    with pytest.raises(TypeError, match="GGUFReader"):
        Quantized.from_gguf("model.gguf")
