"""Tensors that are still in their files. All are checked before any is read."""

import json
import math
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core.blocks import Shape

TYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
}


class Tensor(NamedTuple):
    path: Path
    start: int
    shape: Shape
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        """Not through a map, whose pages would stay with the process until the whole file was read."""
        return (
            np.fromfile(self.path, np.uint8, self.nbytes, offset=self.start)
            .view(self.dtype)
            .reshape(self.shape)
        )


class Pending(NamedTuple):
    """One of the weights that a caller gets."""

    nbytes: int  # in its file
    load: Callable[[], Any]

    @classmethod
    def of(cls, tensor: Tensor) -> "Pending":
        return cls(tensor.nbytes, lambda: on_device(tensor.read()))


def on_device(x: np.ndarray) -> Any:
    """A 64-bit array stays with NumPy if JAX would narrow it."""
    return jax.device_put(x) if jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype else x


def extra(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise ImportError(f"This needs the {package} package: pip install 'jaxgemm[{package}]'.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(found).__name__}.")
    return found


def open_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Its tensors and its metadata. The library checks the file, but cannot give NumPy any fp8."""
    safetensors = extra("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or no safetensors file: {error}") from None
    with path.open("rb") as file:
        header, tensors = json.loads(file.read(int.from_bytes(file.read(8), "little"))), {}
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in TYPES:
                raise ValueError(
                    f"{path}: the tensor {name!r} has type {entry['dtype']}, which is not supported."
                )
            start, dtype = file.tell() + entry["data_offsets"][0], jnp.dtype(TYPES[entry["dtype"]])
            tensors[name] = Tensor(path, start, tuple(entry["shape"]), dtype)
    return tensors, metadata


def all_shards(path: Path) -> list[Path]:
    """Those of a name such as model-00001-of-00003.gguf. Any other file is its own only shard."""
    if not (match := re.fullmatch(r"(.*)-(\d{5})-of-(\d{5,6})(\.\w+)", path.name)):
        return [path]
    stem, _, count, suffix = match.groups()
    return [present(path.with_name(f"{stem}-{i + 1:05}-of-{count}{suffix}")) for i in range(int(count))]


def present(shard: Path) -> Path:
    if not shard.is_file():
        raise FileNotFoundError(f"The shard {shard} is missing.")
    return shard
