"""GGUF's block formats as `values * scale + offset`. Reading the file is left to the `gguf` package."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

# Values, scale and offset, with a row for each block.
Parts = tuple[np.ndarray, np.ndarray, np.ndarray | None]


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` of bytes holds `run` values in its lowest `bits`, the next `run` above those, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = data.reshape(len(data), -1, 1, run) >> shifts & (2**bits - 1)
    return fields.reshape(len(data), -1).view(np.int8)


def powers_of_two(exponents: np.ndarray) -> np.ndarray:
    """OCP's E8M0 scales, in a type that kernels read."""
    return exponents.view(jnp.float8_e8m0fnu).astype(jnp.bfloat16)


def _low(block: np.ndarray) -> np.ndarray:
    return _fields(block["low"], 4, 16)


def _five_bits(block: np.ndarray) -> np.ndarray:
    return _low(block) + 16 * _fields(block["high"], 1, 1)


def _times_d(block: np.ndarray, factors: np.ndarray, name: str = "d") -> np.ndarray:
    return block[name][:, None] * factors.astype(np.float32)


def _q4_1(block: np.ndarray) -> Parts:
    scale = block["d"].astype(np.float32)
    return _low(block) - 8, scale, 8 * scale + block["m"]


def _q2_k(block: np.ndarray) -> Parts:
    scales = block["scales"]
    return _fields(block["low"], 2, 32), _times_d(block, scales & 15), -_times_d(block, scales >> 4, "dmin")


def _q3_k(block: np.ndarray) -> Parts:
    scales = _fields(block["scales"][:, :8], 4, 8) + 16 * _fields(block["scales"][:, 8:], 2, 4) - 32
    return _fields(block["low"], 2, 32) + 4 * _fields(block["high"], 1, 32) - 4, _times_d(block, scales), None


def _scale_and_least(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def six_bits(first: int, shift: int) -> np.ndarray:
        """Four are in bytes of their own, whose top bits complete the nibbles of the other four."""
        own, nibbles = block["scales"][:, first : first + 4], block["scales"][:, 8:] >> shift & 15
        return np.hstack([own & 63, own >> 6 << 4 | nibbles])

    return _times_d(block, six_bits(0, 0)), -_times_d(block, six_bits(4, 4), "dmin")


def _q4_k(block: np.ndarray) -> Parts:
    scale, least = _scale_and_least(block)
    return _fields(block["low"], 4, 32) - 8, scale, 8 * scale + least


def _q5_k(block: np.ndarray) -> Parts:
    return _fields(block["low"], 4, 32) + 16 * _fields(block["high"], 1, 32), *_scale_and_least(block)


def _iq4_xs(block: np.ndarray) -> Parts:
    scales = _fields(block["scales"], 4, 1) + 16 * _fields(block["high"], 2, 1) - 32
    return _low(block), _times_d(block, scales), None


def _q6_k(block: np.ndarray) -> Parts:
    values = _fields(block["low"], 4, 64) + 16 * _fields(block["high"], 2, 32) - 32
    return values, _times_d(block, block["scales"]), None


class _Type(NamedTuple):
    elements: int  # in a block
    group: int  # of them that share a scale
    bits: int  # of each value, as it is kept
    fields: list[Any]
    split: Callable[[np.ndarray], Parts]
    table: str = ""


def _bytes(**counts: int) -> list[Any]:
    return [(name, "u1", count) for name, count in counts.items()]


_D, _M, _DMIN = ((name, "<f2") for name in ("d", "m", "dmin"))
TYPES = {
    "Q4_0": _Type(32, 32, 4, [_D, *_bytes(low=16)], lambda x: (_low(x) - 8, x["d"], None)),
    "Q4_1": _Type(32, 32, 4, [_D, _M, *_bytes(low=16)], _q4_1),
    "Q5_0": _Type(32, 32, 8, [_D, *_bytes(high=4, low=16)], lambda x: (_five_bits(x) - 16, x["d"], None)),
    "Q5_1": _Type(32, 32, 8, [_D, _M, *_bytes(high=4, low=16)], lambda x: (_five_bits(x), x["d"], x["m"])),
    "Q8_0": _Type(32, 32, 8, [_D, ("values", "i1", 32)], lambda x: (x["values"], x["d"], None)),
    "Q2_K": _Type(256, 16, 4, [*_bytes(scales=16, low=64), _D, _DMIN], _q2_k),
    "Q3_K": _Type(256, 16, 4, [*_bytes(high=32, low=64, scales=12), _D], _q3_k),
    "Q4_K": _Type(256, 32, 4, [_D, _DMIN, *_bytes(scales=12, low=128)], _q4_k),
    "Q5_K": _Type(256, 32, 8, [_D, _DMIN, *_bytes(scales=12, high=32, low=128)], _q5_k),
    "Q6_K": _Type(256, 16, 8, [*_bytes(low=128, high=64), ("scales", "i1", 16), _D], _q6_k),
    "IQ4_NL": _Type(32, 32, 4, [_D, *_bytes(low=16)], lambda x: (_low(x), x["d"], None), "iq4_nl"),
    "IQ4_XS": _Type(256, 32, 4, [_D, *_bytes(high=2, scales=4, low=128)], _iq4_xs, "iq4_nl"),
    "MXFP4": _Type(
        32,
        32,
        4,
        [("e", "u1"), *_bytes(low=16)],
        lambda x: (_low(x), powers_of_two(x["e"]), None),
        "float4_e2m1fn",
    ),
}


def read(tensor: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, _Type]:
    """The values `(..., n, k)`, their scale and offset, and their type."""
    if not all(hasattr(tensor, name) for name in ("name", "tensor_type", "shape", "data")):
        raise TypeError(f"from_gguf takes one of a gguf.GGUFReader's tensors, not {type(tensor).__name__}.")
    name = getattr(tensor.tensor_type, "name", tensor.tensor_type)
    if name not in TYPES:
        raise ValueError(
            f"The tensor {tensor.name!r} has type {name}, and from_gguf reads {', '.join(TYPES)}. "
            "gguf.dequantize(tensor.data, tensor.tensor_type) gives it as floats."
        )
    kind, shape = TYPES[name], tuple(map(int, reversed(tensor.shape)))  # GGUF lists the innermost axis first
    if len(shape) < 2 or shape[-1] % kind.elements:
        raise ValueError(
            f"The tensor {tensor.name!r} has shape {shape}, which is no matrix of whole {name} blocks."
        )
    if any(not part.dtype.isnative for part in getattr(getattr(tensor, "field", None), "parts", ())):
        raise ValueError(
            f"The tensor {tensor.name!r} is from a big-endian file, which from_gguf does not read."
        )
    data, record = np.ascontiguousarray(tensor.data).reshape(-1).view(np.uint8), np.dtype(kind.fields)
    if data.size != (needed := int(np.prod(shape)) // kind.elements * record.itemsize):
        raise ValueError(
            f"The tensor {tensor.name!r} has {data.size:,} bytes, but {shape} in {name} takes {needed:,}. "
            "Is the file truncated?"
        )
    values, scale, offset = kind.split(data.view(record))
    groups = (*shape[:-1], shape[-1] // kind.group)
    offset = None if offset is None else np.array(offset).reshape(groups)
    values = values.astype(jnp.int4 if kind.bits == 4 else np.int8).reshape(shape)
    return values, np.array(scale).reshape(groups), offset, kind
