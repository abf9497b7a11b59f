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


def _q4_0(block: np.ndarray) -> Parts:
    return (_fields(block["low"], 4, 16) - 8).astype(jnp.int4), block["d"], None


def _q5_0(block: np.ndarray) -> Parts:
    return _fields(block["low"], 4, 16) + 16 * _fields(block["high"], 1, 1) - 16, block["d"], None


def _q8_0(block: np.ndarray) -> Parts:
    return block["values"], block["d"], None


def _q4_k(block: np.ndarray) -> Parts:
    def six_bits(first: int, shift: int) -> np.ndarray:
        """Four are in bytes of their own, whose top bits complete the nibbles of the other four."""
        own, nibbles = block["scales"][:, first : first + 4], block["scales"][:, 8:] >> shift & 15
        return np.hstack([own & 63, own >> 6 << 4 | nibbles]).astype(np.float32)

    scale, least = block["d"][:, None] * six_bits(0, 0), block["dmin"][:, None] * six_bits(4, 4)
    return (_fields(block["low"], 4, 32) - 8).astype(jnp.int4), scale, 8 * scale - least


def _q6_k(block: np.ndarray) -> Parts:
    values = _fields(block["low"], 4, 64) + 16 * _fields(block["high"], 2, 32) - 32
    return values, block["d"][:, None] * block["scales"].astype(np.float32), None


class _Type(NamedTuple):
    elements: int  # in a block
    group: int  # of them that share a scale
    fields: list[Any]
    split: Callable[[np.ndarray], Parts]


_D = "d", "<f2"
_TYPES = {
    "Q4_0": _Type(32, 32, [_D, ("low", "u1", 16)], _q4_0),
    "Q4_K": _Type(256, 32, [_D, ("dmin", "<f2"), ("scales", "u1", 12), ("low", "u1", 128)], _q4_k),
    "Q5_0": _Type(32, 32, [_D, ("high", "u1", 4), ("low", "u1", 16)], _q5_0),
    "Q6_K": _Type(256, 16, [("low", "u1", 128), ("high", "u1", 64), ("scales", "i1", 16), _D], _q6_k),
    "Q8_0": _Type(32, 32, [_D, ("values", "i1", 32)], _q8_0),
}


def read(tensor: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, int]:
    """The values `(..., n, k)`, their scale and offset, and how many along k share those."""
    if not all(hasattr(tensor, name) for name in ("name", "tensor_type", "shape", "data")):
        raise TypeError(f"from_gguf takes one of a gguf.GGUFReader's tensors, not {type(tensor).__name__}.")
    name = getattr(tensor.tensor_type, "name", tensor.tensor_type)
    if name not in _TYPES:
        raise ValueError(
            f"The tensor {tensor.name!r} has type {name}, and from_gguf reads {', '.join(_TYPES)}. "
            "gguf.dequantize(tensor.data, tensor.tensor_type) gives it as floats."
        )
    kind, shape = _TYPES[name], tuple(map(int, reversed(tensor.shape)))  # GGUF lists the innermost axis first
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
    offset = None if offset is None else offset.reshape(groups)
    return np.array(values).reshape(shape), np.array(scale).reshape(groups), offset, kind.group
