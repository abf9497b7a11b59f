"""What is known of a node's outputs, given what is known of its inputs."""

import enum
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.blocks import VALUE_TYPES
from jaxgemm._core.problem import F32, FEW_ROWS, HALF_TYPES
from jaxgemm._core.weights import Origin, is_tracked
from jaxgemm._ir import patterns
from jaxgemm._ir.names import (
    BITCASTS,
    CAST,
    ELEMENTWISE,
    IDENTITIES,
    LOOK_UP,
    MOVES,
    REDUCTIONS,
    RESHAPES,
    UPDATES,
)
from jaxgemm._ir.nodes import Node, Slice, Squares, Unpacking, Value
from jaxgemm._jax.internals import open_jaxpr
from jaxgemm._ops.rearrange import rearrange_p

_KEEP_QUANTIZED = (
    IDENTITIES | RESHAPES | {CAST, LOOK_UP, "add", "sub", "mul", "div", "transpose", "slice", "dynamic_slice"}
)
_FOLDABLE = (ELEMENTWISE | IDENTITIES | MOVES | BITCASTS | REDUCTIONS.keys()) | {
    *(LOOK_UP, "dynamic_slice", "gather", "iota", "rem", "shift_left", "shift_right_arithmetic"),
}
_LARGEST_FOLDED_BROADCAST, _LONGEST_FOLDED_CHAIN = 4096, 100
# With x64 on, arithmetic on Python scalars is traced in f64, however narrow the array that it then meets.
_FOLDED: dict[str, np.ufunc] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"neg": np.negative, "exp": np.exp, "log": np.log, "sqrt": np.sqrt},
}
_SQUARE = patterns.either(
    patterns.step("square", "x"), patterns.step("mul", "x", "x"), patterns.step("integer_pow", "x", y=2)
)


class Tracked(enum.Flag):
    """Facts that change what kernels are given, so that only a backend which can use them turns them on."""

    KNOWN_ARRAYS = enum.auto()
    SLICES = enum.auto()


def of_source(x: Value, tracked: Tracked) -> Value:
    """For an input or a constant. That may be a known value of the graph that this one was cut from."""
    x.quantized_size, constant = _own_quantized_size(x.aval), x.constant
    dtype = x.aval.dtype if type(x.aval) is jax.core.ShapedArray else np.dtype(object)  # not a reference
    is_real = any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool))
    if constant is not None and is_real and not isinstance(constant, jax.core.Tracer):
        is_literal = not x.aval.ndim and not isinstance(constant, jax.Array | Value)
        x.scalar = (
            _as(constant, dtype) if is_literal else constant.scalar if isinstance(constant, Value) else None
        )
        x.folded_steps = 0 if Tracked.KNOWN_ARRAYS in tracked else None
    return x


def infer(node: Node, tracked: Tracked) -> None:
    is_folded = (
        Tracked.KNOWN_ARRAYS in tracked and all(x.is_known for x in node.inputs) and _is_foldable(node)
    )
    steps = 1 + max((x.folded_steps or 0 for x in node.inputs), default=0)
    inherited = max(x.quantized_size for x in node.inputs) if node.name in _KEEP_QUANTIZED else 0
    for x in node.outputs:
        x.folded_steps = steps if is_folded and steps <= _LONGEST_FOLDED_CHAIN else None
        x.quantized_size, x.view_of = _own_quantized_size(x.aval) or inherited, None
    if node.composite:
        return
    if origin := embedded_array(node.eqn):
        node.outputs[0].origin = origin
    elif len(node.outputs) == 1 and node.inputs:
        node.outputs[0].scalar, node.outputs[0].unpacking = _scalar(node), _unpacking(node)
        node.outputs[0].view_of = _view(node) if Tracked.SLICES in tracked else None
    elif Tracked.SLICES in tracked and node.name == "unstack" and node.params["axis"] == 0:
        for index, x in enumerate(node.outputs):
            x.view_of = _fixed_slice(node.inputs[0], index) if _is_stack(node.inputs[0]) else None


def embedded_array(eqn: Any) -> Origin | None:
    """The prepacked array that this equation is, as `Packed` embeds it."""
    if eqn.primitive.name != "jit" or eqn.invars or len(eqn.outvars) != 1:
        return None
    body, consts = open_jaxpr(eqn.params["jaxpr"])
    return Origin(consts[0]) if list(body.outvars) == list(body.constvars) and is_tracked(consts[0]) else None


def _own_quantized_size(aval: Any) -> int:
    is_quantized = isinstance(aval, jax.core.ShapedArray) and aval.dtype in VALUE_TYPES
    return aval.size if is_quantized and not jax.export.is_symbolic_dim(aval.size) else 0


def _is_foldable(node: Node) -> bool:
    """Not a large broadcast, which kernels do for nothing."""
    is_plain = node.name in _FOLDABLE and all(isinstance(x.aval.dtype, np.dtype) for x in node.outputs)
    spreads = node.name == "broadcast_in_dim" and not node.only_reshapes
    return is_plain and not (spreads and node.outputs[0].aval.size > _LARGEST_FOLDED_BROADCAST)


def _as(scalar: Any, dtype: np.dtype) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(scalar).astype(dtype)[()]


def _scalar(node: Node) -> Any:
    scalars, aval = [x.scalar for x in node.inputs], node.outputs[0].aval
    if any(x is None for x in scalars):
        return None
    if node.name in IDENTITIES or node.name in RESHAPES or node.name == "reshard":
        return scalars[0]
    if node.name == CAST and jnp.issubdtype(aval.dtype, jnp.floating):
        return _as(scalars[0], aval.dtype)
    with np.errstate(all="ignore"):
        return _FOLDED[node.name](*scalars) if node.name in _FOLDED and aval.dtype == np.float64 else None


def _is_stack(x: Value) -> bool:
    """Not one that XLA would have to compute in full for the sake of one slice."""
    x = x.before_reshapes
    is_stored = x.producer is None or x.producer.reads_memory or x.producer.name in UPDATES
    return is_stored and x.is_array and not any(x.aval.sharding.spec.partitions[:1])


def _fixed_slice(stack: Value, index: int) -> Slice:
    position = np.int32(index)
    return Slice(stack, Value(jax.typeof(position), constant=position, scalar=position))


def _view(node: Node) -> Slice | Squares | None:
    if node.only_reshapes:
        return node.inputs[0].view_of
    return {"gather": _chosen, "reduce_sum": _squares}.get(node.name, _slice)(node)


def _squares(node: Node) -> Squares | None:
    """Only of a few rows, as one block can read them."""
    (x,), out = node.inputs, node.outputs[0].aval
    is_few = x.is_plain and out.dtype == F32 and out.size <= FEW_ROWS
    found = (
        is_few and tuple(node.params["axes"]) == (x.aval.ndim - 1,) and patterns.match(_SQUARE, _narrow(x))
    )
    return Squares(_narrow(found["x"])) if found else None


def _narrow(x: Value) -> Value:
    cast = x.comes_from(CAST)
    return cast.inputs[0] if cast and cast.inputs[0].aval.dtype in HALF_TYPES and x.aval.dtype == F32 else x


def _chosen(node: Node) -> Slice | None:
    """As in `experts[ids]`."""
    (stack, ids), params, rank = node.inputs, node.params, node.outputs[0].aval.ndim
    numbers = lax.GatherDimensionNumbers(tuple(range(ids.aval.ndim - 1, rank)), (0,), (0,))
    is_whole = params["dimension_numbers"] == numbers and tuple(params["slice_sizes"]) == (
        1,
        *stack.aval.shape[1:],
    )
    is_clamped = params["mode"] in (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)
    has_matrices = stack.aval.ndim > 2 and stack.is_plain and ids.is_plain and _is_stack(stack)
    return Slice(stack, ids) if is_whole and is_clamped and has_matrices else None


def _slice(node: Node) -> Slice | None:
    x = node.inputs[0]
    if node.name not in ("slice", "dynamic_slice") or node.outputs[0].aval.shape != (1, *x.aval.shape[1:]):
        return None
    if not x.aval.size or not _is_stack(x):
        return None
    return (
        _fixed_slice(x, node.params["start_indices"][0]) if node.name == "slice" else Slice(x, node.inputs[1])
    )


def _unpacking(node: Node) -> Unpacking | None:
    """Follows packed weights through the steps that need no unpacking, such as the transpose in `x @ w.T`."""
    x = node.inputs[0]
    if node.eqn.primitive is rearrange_p:
        op = node.params["op"]
        return Unpacking(replace(op, origin=op.origin or x.origin), x) if op.inverse else None
    if x.unpacking is None:
        return None
    op, rank = x.unpacking.op, x.aval.ndim
    if node.name == "transpose" and tuple(node.params["permutation"]) == (
        *range(rank - 2),
        rank - 1,
        rank - 2,
    ):
        return x.unpacking._replace(op=replace(op, k_first=not op.k_first))
    is_copy = node.name in (*IDENTITIES, CAST) and node.outputs[0].aval == x.aval
    return x.unpacking if is_copy else None
