"""`save_weights`, and how its files are read. They are a stored format: docs/quantized.md describes it."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgemm._api.checkpoints.tensors import TYPES, Pending, Tensor, extra
from jaxgemm._api.quantized import Quantized
from jaxgemm._core.versions import version_of

KEY, _VERSION = "jaxgemm", 1


def save_weights(path: str | os.PathLike[str], weights: Mapping[str, Any]) -> None:
    """Writes a flat dict of arrays and `Quantized`s as one safetensors file, for `load_weights`.

    A file that is already there is replaced in one step, and stays whole if anything fails.
    """
    library, path = extra("safetensors.numpy"), Path(path).resolve()
    arrays, formats = dict[str, np.ndarray](), {}
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict of arrays, not {type(weights).__name__}.")
    for name, x in weights.items():
        if not isinstance(name, str) or not isinstance(x, Quantized | jax.Array | np.ndarray | np.generic):
            raise TypeError(
                f"weights must be a flat dict from names to arrays or Quantized, but {name!r} is a "
                f"{type(x).__name__}."
            )
        leaves = {name: x}
        if isinstance(x, Quantized):
            formats[name], own = x._described()
            leaves = {f"{name}:{leaf}": array for leaf, array in own.items()}
        elif x.dtype.name not in TYPES.values():
            raise TypeError(f"{name!r} has type {x.dtype}, which safetensors cannot hold.")
        if clashes := (leaves.keys() & arrays.keys()) | (leaves.keys() & {"__metadata__"}):
            raise ValueError(f"The name {clashes.pop()!r} is taken in the file. Rename that array.")
        arrays |= {key: np.asarray(array, order="C") for key, array in leaves.items()}
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to save {path.name} in.")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        library.save_file(arrays, draft, {KEY: json.dumps({"version": _VERSION, "quantized": formats})})
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def weights_of(tensors: Mapping[str, Tensor], metadata: str) -> dict[str, Pending]:
    left, found, contents = dict(tensors), dict[str, Pending](), json.loads(metadata)
    version_of("file", contents, _VERSION)
    for name, form in contents["quantized"].items():
        keys = {leaf: key for leaf in Quantized._LEAVES if (key := f"{name}:{leaf}") in left}
        leaves = {leaf: left.pop(key) for leaf, key in keys.items()}
        if misfit := Quantized._as_described(form, leaves)._misfit():
            raise ValueError(f"in {name!r} the leaf {misfit}")
        found[name] = _pending(form, leaves)
    return {name: Pending.of(x) for name, x in left.items()} | found


def _pending(form: Mapping[str, Any], leaves: Mapping[str, Tensor]) -> Pending:
    def load() -> Quantized:
        return Quantized._as_described(form, {name: Pending.of(x).load() for name, x in leaves.items()})

    return Pending(sum(x.nbytes for x in leaves.values()), load)
