"""The names that differ between JAX 0.11 and later releases."""

import dataclasses
import importlib
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

_pallas: Any = importlib.import_module("jax.pallas") if jax.__version_info__ >= (0, 12, 2) else plgpu
RefUnion = _pallas.RefUnion

# Later releases take inline code to write to every reference that does not say otherwise.
_read_only: dict[str, Any] = {
    field.name: False for field in dataclasses.fields(plgpu.RefType) if field.name == "write"
}
READ_ONLY_REF = plgpu.RefType(**_read_only)
