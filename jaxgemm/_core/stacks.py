"""Views: arrays that XLA would have to make first, and that a kernel can read or work out where they lie."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import layout
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgemm._jax.equations import name_of
from jaxgemm._jax.internals import devices_of, open_jaxpr

SQUARED_ROWS = 8  # the most whose squares a kernel sums for itself: each of its blocks reads them all


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SliceView:
    """`stack[index]`, as one layer or the experts that a router chose. The int32 index is clamped."""

    stack: jax.Array
    index: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.index.shape, *self.stack.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.stack.dtype

    def take(self) -> jax.Array:
        if self.index.ndim:
            return jnp.take(self.stack, self.index, 0, mode="clip")
        return lax.dynamic_index_in_dim(self.stack, self.index, keepdims=False, allow_negative_indices=False)

    def reshape(self, shape: tuple[int, ...]) -> "SliceView | None":
        """Unless that would merge the index's axes with the others."""
        rank = next((i for i in range(len(shape) + 1) if math.prod(shape[:i]) == self.index.size), None)
        if rank is None:
            return None
        return SliceView(self.stack.reshape(len(self.stack), *shape[rank:]), self.index.reshape(shape[:rank]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SquareSums:
    """Of each row of a matrix, in f32, as a norm takes them."""

    rows: jax.Array
    shape: tuple[int, ...] = field(metadata={"static": True})

    dtype = np.dtype(np.float32)

    def take(self) -> jax.Array:
        return jnp.square(self.rows.astype(self.dtype)).sum(-1).reshape(self.shape)

    def reshape(self, shape: tuple[int, ...]) -> "SquareSums":
        return SquareSums(self.rows, shape)


def is_view(x: Any) -> bool:
    return isinstance(x, SliceView | SquareSums)


def is_layer(x: Any) -> bool:
    return isinstance(x, SliceView) and not x.index.ndim


def take(x: Any) -> Any:
    return x.take() if is_view(x) else x


def take_slice(x: Any, start: jax.Array, size: int, axis: int) -> jax.Array:
    """Along one axis of `take(x)`, without the rest of the layer."""
    if is_layer(x):
        starts, shape = [lax.full_like(start, 0)] * len(x.shape), list(x.shape)
        starts[axis], shape[axis] = start, size
        return lax.dynamic_slice(x.stack, [x.index, *starts], [1, *shape], allow_negative_indices=False)[0]
    return lax.dynamic_slice_in_dim(take(x), start, size, axis, allow_negative_indices=False)


def through(function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """`function(*arrays)`. A result that is only a reshape of a view is one too."""
    if not any(map(is_view, arrays)):
        return function(*arrays)
    taken = [row_major(take(x)) if is_view(x) else x for x in arrays]  # XLA drops those that nothing reads
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*taken)
    sources: Any = (None if i is None else arrays[i] for i in reshaped_inputs(traced))
    results = [
        (x.reshape(y.shape) or y) if is_view(x) else y
        for x, y in zip(sources, jax.core.eval_jaxpr(*open_jaxpr(traced), *taken), strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def row_major(x: jax.Array) -> jax.Array:
    """For what comes from a layer: to spare a transpose of it, XLA would copy the whole stack."""
    return row_major_p.bind(x) if sum(size > 1 for size in x.shape) > 1 else x


def constrain_layout(ctx: mlir.LoweringRuleContext, x: Any) -> Any:
    """How `row_major_p` lowers on a platform that needs it. Exports and meshes cannot hold it."""
    if ctx.module_context.lowering_parameters.for_export or devices_of(ctx)[0] > 1:
        return [x]
    order = layout.Layout(tuple(range(x.type.rank)))
    return mlir.lower_fun(lambda x: [layout.with_layout_constraint(x, order)])(ctx, x)


row_major_p = Primitive("jaxgemm_row_major")  # it appears only while lowering, so it has no other rules
row_major_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(row_major_p, lambda ctx, x: [x])


def reshaped_inputs(traced: Any) -> list[int | None]:
    """For each result, the input whose elements it has in their order, if any. Transposes may cancel."""
    jaxpr = open_jaxpr(traced)[0]
    # Each value's input and, while it is transposed, the input's axis behind each of its own.
    found: dict[int, tuple[int, list[int] | None]] = {id(x): (i, None) for i, x in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        if not eqn.invars or id(eqn.invars[0]) not in found:
            continue
        (source, order), name = found[id(eqn.invars[0])], name_of(eqn)
        if name == "transpose":
            order = [order[axis] if order else axis for axis in eqn.params["permutation"]]
            found[id(eqn.outvars[0])] = source, None if order == sorted(order) else order
        elif (only_reshapes(eqn, name) and not order) or (
            name == "slice" and eqn.outvars[0].aval.shape == eqn.invars[0].aval.shape
        ):
            found[id(eqn.outvars[0])] = source, order
    ends = (found.get(id(x), (None, None)) for x in jaxpr.outvars)
    return [None if order else source for source, order in ends]


def only_reshapes(eqn: Any, name: str) -> bool:
    orders = {"reshape": "dimensions", "broadcast_in_dim": "broadcast_dimensions", "squeeze": ""}
    if name not in orders or eqn.outvars[0].aval.size != eqn.invars[0].aval.size:
        return False
    order = eqn.params.get(orders[name]) or ()
    return list(order) == sorted(order)
