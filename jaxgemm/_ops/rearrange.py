"""The primitive that moves elements bit for bit: a transpose, a packed layout, or the undoing of one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching

from jaxgemm._core.backend import launch_once
from jaxgemm._core.blocks import Shape
from jaxgemm._core.layout import Packing
from jaxgemm._core.problem import Rearrangement
from jaxgemm._core.reasons import Cause
from jaxgemm._core.target import Target
from jaxgemm._core.weights import Origin
from jaxgemm._dispatch import planner, registry
from jaxgemm._dispatch.plans import Plan, Request, on_xla
from jaxgemm._jax.internals import bitcast
from jaxgemm._ops import operation, primitives, sharding
from jaxgemm._ops.labels import Labels, Sizes

_LINES, _K = -2, -1  # the labels of the matrix; batch axes count up from 0


@dataclass(frozen=True)
class Rearrange(operation.Operation):
    """From `(..., k, lines)` if `k_first`, else `(..., lines, k)`, to the packed array; or back if `inverse`.

    With no packing, the "packed" array is `(..., lines, k)`, so that `k_first` makes it a transpose.
    """

    batch_rank: int
    packing: Packing | None
    k_first: bool
    request: Request
    inverse: bool = False
    origin: Origin | None = None  # of the packed array. Set only while lowering, when nothing can replace it

    @property
    def operand_labels(self) -> Sequence[Labels]:
        return [self._labels(packed=self.inverse)]

    @property
    def result_labels(self) -> Labels:
        return self._labels(packed=not self.inverse)

    def _labels(self, packed: bool) -> Labels:
        return (*range(self.batch_rank), *((_K, _LINES) if self.k_first and not packed else (_LINES, _K)))

    def sizes(self, avals: Sequence[Any]) -> Sizes:
        matrix = {_LINES: self.packing.lines, _K: self.packing.k} if self.packing else {}
        return {**super().sizes(avals), **matrix}

    def split_units(self) -> Mapping[int, int]:
        return dict(zip((_LINES, _K), self.packing.block_shape, strict=True)) if self.packing else {}

    def on_shard(self, split: sharding.Split) -> "Rearrange":
        parts = split.parts(_LINES), split.parts(_K)
        return replace(self, packing=self.packing and self.packing.shard(*parts))

    def result_types(self, avals: Sequence[Any]) -> list[tuple[Shape, np.dtype]]:
        shape = tuple(map(self.sizes(avals).__getitem__, self.result_labels))
        if self.packing and not self.inverse:
            shape = (*shape[:-2], *self.packing.layout.packed_shape(*shape[-2:]))
        return [(shape, avals[0].dtype)]

    def packed_aval(self, aval: Any) -> Any:
        """For an inverse: the type of the operand that gives a result of this type."""
        assert self.packing is not None
        shape = (*aval.shape[:-2], *self.packing.layout.packed_shape(self.packing.lines, self.packing.k))
        spec = (*aval.sharding.spec.partitions, *(None,) * aval.ndim)[: aval.ndim]
        spec = (*spec[:-2], *spec[-2:][:: -1 if self.k_first else 1])
        return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P(*spec)))

    def plan(self, avals: Sequence[Any], target: Target, **conditions: bool) -> Plan:
        (x,) = avals
        if self.inverse:
            return on_xla(Cause.NOT_COVERED("the undoing of a layout"))
        if (bits := _bits_type(x.dtype)) is None:
            return planner.plan_without_kernel(f"elements of type {x.dtype}", self.request)
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            return planner.plan_without_kernel("symbolic shapes", self.request)
        if 0 in x.shape:
            return planner.plan_empty(self.request, target)
        problem = Rearrangement(
            batch=math.prod(x.shape[:-2]),
            rows=x.shape[-2],
            cols=x.shape[-1],
            dtype=bits,
            layout=self.packing.layout if self.packing else None,
            k_first=self.k_first and self.packing is not None,
        )
        return planner.plan(problem, self.request, target, **conditions)

    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]:
        (x,) = operands
        # XLA moves the widest floats bit for bit, and a bitcast would keep it from fusing the move.
        keeps_type = plan.backend == registry.XLA and x.dtype.itemsize >= 4
        bits, problem = x if keeps_type else _reinterpret(x, _bits_type(x.dtype) or x.dtype), plan._problem
        if target.platform == "cpu" and x.dtype == jnp.bfloat16:
            # Or XLA cancels the two bitcasts and moves the values as f32, which changes NaNs' payloads.
            bits = lax.optimization_barrier(bits)
        if plan.backend != registry.XLA and isinstance(problem, Rearrangement):
            matrices = bits.reshape(problem.batch, problem.rows, problem.cols)
            (moved,) = launch_once(registry.open_backend(plan.backend, target), problem, None, matrices)
            moved = moved.reshape(self.result_types(operands)[0][0])
        elif self.packing is None:
            moved = bits.mT
        elif self.inverse:
            moved = self.packing.layout.unpack(bits, self.packing.lines, self.packing.k, k_first=self.k_first)
        else:
            moved = self.packing.layout.pack(bits, k_first=self.k_first)
        return [_reinterpret(moved, x.dtype)]


def _bits_type(dtype: np.dtype) -> np.dtype | None:
    """The unsigned type of the same size. As floats, NaNs and subnormals might not survive the move."""
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    is_real = jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.floating)
    return np.dtype(f"u{dtype.itemsize}") if is_real and jax.dtypes.itemsize_bits(dtype) >= 8 else None


def _reinterpret(x: jax.Array, dtype: np.dtype) -> jax.Array:
    if x.dtype == dtype:
        return x
    return x.astype(dtype) if "b" in (x.dtype.kind, dtype.kind) else bitcast(x, dtype)


rearrange_p = primitives.define("rearrange")


def rearrange(
    x: Any, packing: Packing | None, k_first: bool, request: Request, *, inverse: bool = False
) -> jax.Array:
    return operation.bind(rearrange_p, Rearrange(x.ndim - 2, packing, k_first, request, inverse), x)[0]


def _transpose(cotangents: Sequence[Any], x: Any, *, op: Rearrange) -> list[Any]:
    """Packing copies each element to one place and fills the rest with 0, so its transpose is unpacking."""
    if operation.is_zero(cotangents[0]):
        return [None]
    inverse = op.packing is not None and not op.inverse
    return [rearrange(cotangents[0], op.packing, op.k_first, op.request, inverse=inverse)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: Rearrange) -> tuple[Any, Any]:
    return rearrange_p.bind(*primals, op=op), rearrange_p.bind(*tangents, op=op)


def _batch(operands: Sequence[Any], axes: Sequence[int], *, op: Rearrange) -> tuple[Sequence[Any], list[int]]:
    axis = axes[0] if axes[0] <= op.batch_rank else 0
    x = jnp.moveaxis(operands[0], axes[0], axis)
    return [rearrange(x, op.packing, op.k_first, op.request, inverse=op.inverse)], [axis]


ad.primitive_jvps[rearrange_p] = _jvp
ad.primitive_transposes[rearrange_p] = _transpose
batching.primitive_batchers[rearrange_p] = _batch
