"""Names from Mosaic GPU that differ between JAX releases, or that its type annotations get wrong."""

import dataclasses
import importlib
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any  # Pallas has no public type for a reference with transforms
Swizzle: Any = plgpu.SwizzleTransform
Tiles: Any = plgpu.TilingTransform

_pallas: Any = importlib.import_module("jax.pallas") if jax.__version_info__ >= (0, 12, 2) else plgpu
RefUnion = _pallas.RefUnion

# Later releases take inline code to write to every reference that does not say otherwise.
_read_only: dict[str, Any] = {
    field.name: False for field in dataclasses.fields(plgpu.RefType) if field.name == "write"
}
READ_ONLY_REF = plgpu.RefType(**_read_only)


def store_unaligned(gmem: Any, values: jax.Array) -> None:
    """Later releases refuse a store to global memory that straddles sectors, unless told that it may."""
    if hasattr(plgpu, "store"):
        plgpu.store(gmem, values, optimized=False)
    else:
        gmem[...] = values
