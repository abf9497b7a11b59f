"""One layer's array in a stack of all layers'. XLA would copy it out; a kernel can read it in place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgemm._core.jax_compat import open_jaxpr


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Picked:
    """`stack[index]`, not taken yet. The index is an int32, and is clamped as `lax.dynamic_slice` does it."""

    stack: jax.Array
    index: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.stack.dtype


def is_picked(x: Any) -> bool:
    return isinstance(x, Picked)


def take(x: Any) -> Any:
    if not is_picked(x):
        return x
    return lax.dynamic_index_in_dim(x.stack, x.index, keepdims=False, allow_negative_indices=False)


def take_slice(x: Any, start: jax.Array, size: int, axis: int) -> jax.Array:
    """Along one axis of `take(x)`, without the rest of the layer."""
    if is_picked(x):
        starts, shape = [lax.full_like(start, 0)] * len(x.shape), list(x.shape)
        starts[axis], shape[axis] = start, size
        return lax.dynamic_slice(x.stack, [x.index, *starts], [1, *shape], allow_negative_indices=False)[0]
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)


def through(function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """`function(*arrays)`. A result that is only a reshape of a `Picked` is one too."""
    if not any(map(is_picked, arrays)):
        return function(*arrays)
    taken = list(map(take, arrays))  # XLA drops those that nothing reads
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*taken)
    jaxpr, consts = open_jaxpr(traced)
    sources = {id(var): x for var, x in zip(jaxpr.invars, arrays, strict=True) if is_picked(x)}
    for eqn in jaxpr.eqns:
        if only_reshapes(eqn) and id(eqn.invars[0]) in sources:
            sources[id(eqn.outvars[0])] = sources[id(eqn.invars[0])]
    results = [
        Picked(x.stack.reshape(len(x.stack), *var.aval.shape), x.index) if (x := sources.get(id(var))) else y
        for var, y in zip(jaxpr.outvars, jax.core.eval_jaxpr(jaxpr, consts, *taken), strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def only_reshapes(eqn: Any) -> bool:
    orders = {"reshape": "dimensions", "broadcast_in_dim": "broadcast_dimensions", "squeeze": ""}
    if eqn.primitive.name not in orders or eqn.outvars[0].aval.size != eqn.invars[0].aval.size:
        return False
    order = eqn.params.get(orders[eqn.primitive.name]) or ()
    return list(order) == sorted(order)
