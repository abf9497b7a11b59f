"""What the kernels need of Mosaic GPU beyond plain Pallas, the same on every JAX release."""

import dataclasses
import importlib
from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith

Ref = Any  # Pallas has no public type for a reference with transforms
THREADS = 128  # in a warpgroup
# JAX's annotations make these two look abstract.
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


def index(value: Any) -> Any:
    """A Python or MLIR integer as an MLIR index, for inline code."""
    index_type = ir.IndexType.get()
    return mgpu.c(value, index_type) if isinstance(value, int) else arith.index_cast(index_type, value)


def thread_position(width: int) -> tuple[Any, Any]:
    """For inline code: the row and column of a thread, when its warpgroup stands in rows of `width`."""
    thread = arith.remui(index(mgpu.thread_idx()), index(THREADS))
    return arith.divui(thread, index(width)), arith.remui(thread, index(width))
