"""Pads an odd width, such as a vocabulary's, from the product that makes it to those that read it.

These must copy rows that do not start on 16 bytes, and the steps before that copy read one element at a time.
With the weights padded instead, every step is aligned. Whatever the added columns come to hold is masked
before any sum or maximum sees it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.layout import round_up
from jaxgemm._dispatch.registry import XLA
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import ELEMENTWISE, IDENTITIES
from jaxgemm._ir.nodes import Node, Rule, Substitute, Value
from jaxgemm._ops.matmul import label_dot

_MULTIPLE = 64  # columns: whole cache lines
_SHORTEST_ROW = 2048  # which grows by 3% at most
_ROWS_PER_TERM = 4  # or copying the weights costs more than it spares
_NEUTRAL = {"reduce_sum": 0.0, "reduce_max": -np.inf, "reduce_min": np.inf}


def pad_odd_widths(graph: Graph) -> Graph:
    found: dict[Node, Rule] = {}
    for node in graph.nodes:
        if node.name == "dot_general" and node not in found and _is_worth_padding(node):
            found |= _from(node)
    return graph.rewrite(found)


def _is_worth_padding(product: Node) -> bool:
    (_, weights), (result,) = product.inputs, product.outputs
    if not (_takes(product) and _has_odd_rows(result.aval)) or product.params["dimension_numbers"][1][0]:
        return False
    is_last_of_weights = _axes_of_product(product, 2, result.aval.ndim - 1)[1] is not None
    return is_last_of_weights and result.aval.size >= _ROWS_PER_TERM * weights.aval.size


def _has_odd_rows(aval: Any) -> bool:
    return aval.ndim > 1 and aval.shape[-1] > _SHORTEST_ROW and aval.shape[-1] * aval.dtype.itemsize % 16 > 0


def _takes(node: Node) -> bool:
    values = (*node.inputs, *node.outputs)
    is_ours = node.scope.request and node.scope.request.backend != XLA
    return bool(is_ours) and all(x.is_plain and not x.quantized_size for x in values)


def _from(product: Node) -> dict[Node, Rule]:
    """The steps to pad, unless a value must be stored as it was, or no other product reads one."""
    found = {product: _padded(_axes_of_product(product, 2, product.outputs[0].aval.ndim - 1))}
    values, reaches_product = [product.outputs[0]], False
    while values:
        if (x := values.pop()).is_result:
            return {}
        for node in x.users:
            axes = _axes(node, x) if _takes(node) else None
            if axes is None and node.reads_memory:
                return {}
            if axes and node not in found:
                found[node], reaches_product = _padded(axes), reaches_product or node.name == "dot_general"
                values += node.outputs * (node.name != "dot_general" and node.name not in _NEUTRAL)
    return found if reaches_product else {}


def _axes(node: Node, x: Value) -> list[int | None] | None:
    """Which axis of each input, and then of the output, is x's last. None for a step that is not padded."""
    (*_, width), last = x.aval.shape, x.aval.ndim - 1
    if node.name == "dot_general":
        return _axes_of_product(node, node.inputs.index(x), last)
    if node.name in _NEUTRAL and jnp.issubdtype(x.aval.dtype, jnp.floating):
        return [last, None if last in node.params["axes"] else node.outputs[0].aval.ndim - 1]
    keeps_rows = node.only_reshapes and node.outputs[0].aval.shape[-1:] == (width,) and len(node.inputs) == 1
    if node.name in ELEMENTWISE or node.name in IDENTITIES or keeps_rows:
        return [
            y.aval.ndim - 1 if y.aval.shape[-1:] == (width,) else None for y in node.inputs + node.outputs
        ]
    return None


def _axes_of_product(node: Node, position: int, axis: int) -> list[int | None]:
    a, b = node.inputs
    labels = label_dot(a.aval.ndim, b.aval.ndim, node.params["dimension_numbers"])
    label = labels[position][axis]
    return [own.index(label) if label in own else None for own in labels]


def _padded(axes: Sequence[int | None]) -> Rule:
    *input_axes, output_axis = axes

    def substitute(node: Node) -> Substitute:
        pairs, shape = list(zip(node.inputs, input_axes, strict=True)), node.outputs[0].aval.shape
        (width,) = {x.aval.shape[axis] for x, axis in pairs if axis is not None}
        length = round_up(width, _MULTIPLE)
        inputs = [x if axis is None else _before_trimming(x, axis, length) for x, axis in pairs]
        fill = 0.0 if node.name == "dot_general" else _NEUTRAL.get(node.name)

        def compute(*arrays: jax.Array) -> list[jax.Array]:
            args = [_filled(x, axis, width, fill) for x, axis in zip(arrays, input_axes, strict=True)]
            (y,) = [lax.reshape(args[0], (*shape[:-1], length))] if node.only_reshapes else node.bind(args)
            return [y if output_axis is None else lax.slice_in_dim(y, 0, width, axis=output_axis)]

        return Substitute.tracing(compute, inputs)

    return substitute


def _before_trimming(x: Value, axis: int, length: int) -> Value:
    if (
        x.producer
        and x.producer.name == "slice"
        and x.producer.within
        and not any(x.producer.params["start_indices"])
    ):
        whole, shape = x.producer.inputs[0], x.aval.shape
        if whole.aval.shape == (*shape[:axis], length, *shape[axis + 1 :]):
            return whole
    return x


def _filled(x: jax.Array, axis: int | None, width: int, fill: float | None) -> jax.Array:
    """Padded, with `fill` past its width, or with anything if that is None."""
    if axis is None:
        return x
    value = lax.full_like(x, fill or 0, shape=())
    if x.shape[axis] == width:
        return lax.pad(x, value, [(0, -width % _MULTIPLE * (i == axis), 0) for i in range(x.ndim)])
    if fill is None:
        return x
    is_inside = lax.lt(lax.broadcasted_iota(np.int32, x.shape, axis), np.int32(width))
    return lax.select(is_inside, x, lax.full_like(x, fill))
