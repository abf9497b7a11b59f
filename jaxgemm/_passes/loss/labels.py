"""Picking one element from each row, as a cross-entropy does from its logits, and the gradient of that.

XLA fills an array, scatters into it, and reads it back for each use. A select fuses into those uses.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._ir.graph import Graph
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._ir.patterns import Bindings, either, match, named, step

_INDEXED, _INDICES_BATCHING = 2, 4  # among the dimension numbers of a gather, and of a scatter


def select_one_hot_rows(graph: Graph) -> Graph:
    graph.rewrite({node: _row_sums for node in graph.nodes if _match_sums(node)})
    return graph.rewrite({node: _select for node in graph.nodes if _one_hot(node)})


def _one_hot(node: Node) -> tuple[int, Value] | None:
    """If the step adds one element to each row of a constant: the axis of the rows, and their labels."""
    is_scatter = node.name == "scatter-add" and node.inputs[0].scalar is not None
    return one_from_each_row(node) if is_scatter and all(x.is_plain for x in node.inputs) else None


def one_from_each_row(node: Node) -> tuple[int, Value] | None:
    """For a gather or a scatter: if it visits one element of each row, the rows' axis and their labels."""
    whole, part = node.inputs[0].aval, (node.outputs[0] if node.name == "gather" else node.inputs[2]).aval
    if (found := _along_axis(node) or _beside_aranges(node)) is None:
        return None
    length = whole.shape[found[0]]
    return found if found[1].aval.size == part.size == whole.size // length and length < 2**31 else None


def is_clipped(node: Node) -> bool:
    """XLA clips a gather's indices that were promised to be in bounds, and drops a scatter's."""
    modes = lax.GatherScatterMode
    return node.params["mode"] == modes.CLIP or (
        node.name == "gather" and node.params["mode"] != modes.FILL_OR_DROP
    )


def _select(node: Node) -> Substitute | None:
    if (found := _one_hot(node)) is None:
        return None
    (axis, labels), (filled, _, updates) = found, node.inputs
    length = filled.aval.shape[axis]

    def select(filled: jax.Array, labels: jax.Array, updates: jax.Array) -> list[jax.Array]:
        shape = (*filled.shape[:axis], 1, *filled.shape[axis + 1 :])
        labels = _positions(node, labels.reshape(shape), length)
        is_label = lax.broadcasted_iota(labels.dtype, filled.shape, axis) == labels
        return [jnp.where(is_label, filled + updates.reshape(shape), filled)]

    return _substitute(node, select, [filled, labels, updates])


_ONE_HOT = named("rows", step("scatter-add", 0, "indices", "updates"))
_SUMS = step("reduce_sum", either(_ONE_HOT, step("neg", _ONE_HOT)))


def _match_sums(node: Node) -> Bindings | None:
    return match(_SUMS, node.outputs[0]) if node.name == "reduce_sum" else None


def _row_sums(node: Node) -> Substitute | None:
    """Of such rows, which `log_softmax`'s gradient takes. XLA would visit every element."""
    (x,), out, bound = node.inputs, node.outputs[0].aval, _match_sums(node)
    if not (bound and (scatter := bound["rows"].producer) and (found := _one_hot(scatter))):
        return None
    (axis, labels), updates, negation = found, bound["updates"], x is not bound["rows"]
    if tuple(node.params["axes"]) != (axis,):
        return None

    def sums(labels: jax.Array, updates: jax.Array) -> list[jax.Array]:
        labels = _positions(scatter, labels.reshape(out.shape), length := x.aval.shape[axis])
        picked = jnp.where((labels >= 0) & (labels < length), updates.reshape(out.shape), 0)
        return [0 - picked if negation else picked]

    return _substitute(node, sums, [labels, updates])


def _positions(scatter: Node, labels: jax.Array, length: int) -> jax.Array:
    labels = labels.astype(np.int32) if labels.dtype.itemsize < 4 else labels
    return jnp.clip(labels, 0, length - 1) if is_clipped(scatter) else labels


def _substitute(
    node: Node, function: Callable[..., list[jax.Array]], inputs: list[Value]
) -> Substitute | None:
    found = Substitute.tracing(function, inputs)
    return found if found.jaxpr.out_avals == [node.outputs[0].aval] else None


def _along_axis(node: Node) -> tuple[int, Value] | None:
    """The axis and the labels of `take_along_axis`, or of `row[label]` under `vmap`."""
    (filled, labels, *_), numbers = node.inputs, node.params["dimension_numbers"]
    rows, axes = numbers.operand_batching_dims, numbers[_INDEXED]
    is_in_order = all(list(x) == sorted(x) for x in (rows, numbers[_INDICES_BATCHING]))
    is_one_each = len(axes) == 1 and math.prod(filled.aval.shape[i] for i in rows) == labels.aval.size
    return (axes[0], labels) if is_in_order and is_one_each else None


def _beside_aranges(node: Node) -> tuple[int, Value] | None:
    """Those of `x[jnp.arange(n), labels]`, with an `arange` for each axis but the last."""
    (filled, indices, *_), numbers = node.inputs, node.params["dimension_numbers"]
    *rows, last = axes = tuple(range(filled.aval.ndim)) or (0,)
    if tuple(numbers[_INDEXED]) != axes or not indices.producer:
        return None
    columns, shape = indices.producer.inputs, (*filled.aval.shape[:-1], 1)
    is_joined = indices.producer.name == "concatenate" and [x.aval.shape for x in columns] == [shape] * len(
        axes
    )
    if not is_joined or indices.producer.params["dimension"] != last:
        return None
    return (last, columns[-1]) if [*map(_counted_axis, columns[:-1])] == rows else None


def _counted_axis(x: Value) -> int | None:
    """The axis along which x is 0, 1, 2 and so on, if it is the same along all others."""
    if (node := x.producer) is None or x.aval.dtype.itemsize < 4:
        return None
    if node.name == "iota":
        return node.params["dimension"]
    if node.name == "broadcast_in_dim" and (axis := _counted_axis(node.inputs[0])) is not None:
        spread = node.params["broadcast_dimensions"][axis]
        return spread if x.aval.shape[spread] == node.inputs[0].aval.shape[axis] else None
    if node.name == "select_n" and (test := node.inputs[0].producer) and test.name == "lt":
        only_wraps_negatives = test.inputs[0] is node.inputs[1] and test.inputs[1].scalar == 0
        return _counted_axis(node.inputs[1]) if only_wraps_negatives else None
    return None
