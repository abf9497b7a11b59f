"""The tensors of a GGUF file, and of the others of its split."""

import math
import warnings
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgemm._api import gguf
from jaxgemm._api.checkpoints.tensors import Pending, Tensor, all_shards, extra, on_device
from jaxgemm._api.quantized import Quantized


def open_gguf(path: Path) -> dict[str, Pending]:
    shards, found, expanded = all_shards(path), dict[str, Pending](), list[Any]()
    readers = [*map(_reader, shards)]
    for shard, reader in zip(shards, readers, strict=True):
        if (count := _setting(reader, "split.count") or 1) != len(shards):
            raise ValueError(
                f"{shard} is one of {count} files, but its name says {len(shards)}. "
                "Give them names that end as in -00001-of-00002.gguf."
            )
        for tensor in reader.tensors:
            if tensor.name in found:
                raise ValueError(f"{shard} repeats the tensor {tensor.name!r} of another file.")
            found[tensor.name] = _pending(shard, tensor, expanded)
    if (count := _setting(readers[0], "split.tensors.count")) not in (None, len(found)):
        raise ValueError(f"{shards[0]} lists {count} tensors, but its files hold {len(found)}.")
    if expanded:
        kinds, size = sorted({x.tensor_type.name for x in expanded}), sum(4 * x.n_elements for x in expanded)
        warnings.warn(
            f"{path}: no kernel reads {', '.join(kinds)}, so {len(expanded)} of its tensors are expanded to "
            f"float32, and take {size / 1e6:,.1f} MB.",
            stacklevel=4,
        )
    return found


def _reader(path: Path) -> Any:
    library = extra("gguf")
    try:
        reader = library.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise ValueError(f"{path} is truncated, damaged or no GGUF file: {error}") from None
    if reader.byte_order != "I":
        raise ValueError(f"{path} is big-endian, which is not supported.")
    return reader


def _setting(reader: Any, name: str) -> Any:
    return reader.fields[name].contents() if name in reader.fields else None


def _pending(path: Path, tensor: Any, expanded: list[Any]) -> Pending:
    """Notes the tensor in `expanded` if it is a quantized matrix that will not stay so."""
    library, kind, shape = extra("gguf"), tensor.tensor_type, tuple(map(int, reversed(tensor.shape)))
    stored = Tensor(path, tensor.data_offset, tensor.data.shape, tensor.data.dtype)
    if stored.nbytes != tensor.n_bytes or math.prod(shape) != tensor.n_elements:
        raise ValueError(f"{path} is truncated or damaged at the tensor {tensor.name!r}.")
    if kind.name == "BF16":
        return Pending.of(stored._replace(shape=shape, dtype=jnp.dtype("bfloat16")))
    if stored.dtype != np.uint8:
        return Pending.of(stored)
    if kind.name in gguf.TYPES and len(shape) > 1:
        return Pending(stored.nbytes, lambda: Quantized.from_gguf(tensor._replace(data=stored.read())))
    try:
        library.dequantize(np.zeros(library.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        raise ValueError(
            f"{path}: the tensor {tensor.name!r} has type {kind.name}, which the gguf package cannot read."
        ) from None
    expanded += [tensor] * (len(shape) > 1)
    return Pending(stored.nbytes, lambda: on_device(library.dequantize(stored.read(), kind)))
