"""Moves a permutation of quantized weights across their product, so that they stay quantized.

GGUF's order of q and k is one along the outputs, and GPTQ's act-order one along the inputs.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._ir import along
from jaxgemm._ir.along import Steps
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import CAST
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._passes import dequantization
from jaxgemm._passes.sinking import is_lookup


def move_permutations(graph: Graph) -> Graph:
    def moved(node: Node) -> Substitute | None:
        if node.name != "dot_general" or not all(x.is_plain for x in (*node.inputs, *node.outputs)):
            return None
        summed, (batch, _) = node.params["dimension_numbers"]
        for side in (1, 0) if len(summed[0]) == 1 and not batch else ():
            for kept in range(2) if node.inputs[side].aval.ndim == 2 else ():
                if found := _permutation(node.inputs[side], kept, kept != summed[side][0]):
                    return _across(node, side, *found)
        return None

    return (
        graph.rewrite(moved) if any(x.quantized_size for node in graph.nodes for x in node.outputs) else graph
    )


def _permutation(x: Value, kept: int, must_be_exact: bool) -> tuple[Value, int, Steps] | None:
    """The weights that x reorders along its other axis, their kept axis, and the steps.

    Outputs may be repeated or left out. Inputs may not: an infinite weight that is left out would be read.
    """
    size, steps = x.aval.size, list[tuple[Node, int]]()
    while (node := x.producer) and x.aval.size == size and jnp.issubdtype(x.aval.dtype, jnp.floating):
        reorders = any(
            y.name in ("gather", "rev") or (y.name == "transpose" and y.inputs[0].aval.ndim > 2)
            for y, _ in steps
        )
        if reorders and x.aval.ndim == 2 and dequantization.find(x):
            return x, kept, steps[::-1]
        if (before := _axis_before(node, kept, must_be_exact)) is None:
            return None
        steps.append((node, kept))
        x, kept = node.inputs[0], before
    return None


def _axis_before(node: Node, kept: int, must_be_exact: bool) -> int | None:
    if is_lookup(node) and node.inputs[0].aval.ndim == node.outputs[0].aval.ndim == 2:
        numbers, fills = (
            node.params["dimension_numbers"],
            node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP,
        )
        is_linear = node.params["unique_indices"] and not fills
        is_allowed = is_linear if must_be_exact else not fills or np.isnan(node.params["fill_value"])
        return 1 - numbers.start_index_map[0] if is_allowed and numbers.offset_dims == (kept,) else None
    return along.axis_before(node, kept)


def _across(product: Node, side: int, weights: Value, kept: int, steps: Steps) -> Substitute:
    summed, last = product.params["dimension_numbers"][0], steps[-1][1]
    indices = [node.inputs[1] for node, _ in steps if node.name == "gather"]

    def replayed(x: jax.Array, lookups: Sequence[jax.Array]) -> jax.Array:
        """From the weights' axes to the factor's, with any length along the kept one."""
        length, given = x.shape[kept], iter(lookups)
        for node, axis in steps:
            if node.name == "gather":
                sizes = tuple(
                    1 if i in node.params["dimension_numbers"].start_index_map else length for i in range(2)
                )
                (x,) = node.bind([x, next(given)], slice_sizes=sizes)
            else:
                x = along.moved(x, node, axis, length)
        return x

    def function(x: jax.Array, w: jax.Array, *lookups: jax.Array) -> list[jax.Array]:
        w = functools.reduce(lambda w, node: node.bind([w])[0], (y for y, _ in steps if y.name == CAST), w)
        x = jnp.moveaxis(x, summed[1 - side][0], -1)
        rows, permutes_outputs = x.reshape(-1, x.shape[-1]), last == summed[side][0]
        if not permutes_outputs:
            like = jax.ShapeDtypeStruct((rows.T if kept else rows).shape, rows.dtype)
            (rows,) = jax.linear_transpose(lambda y: replayed(y, lookups), like)(rows.T if last else rows)
            rows = rows.T if kept else rows
        inner = kept if permutes_outputs else 1 - kept
        precision = product.params["precision"]
        precision = precision[::-1] if isinstance(precision, tuple) and side == 0 else precision
        (y,) = product.bind([rows, w], dimension_numbers=(((1,), (inner,)), ((), ())), precision=precision)
        if permutes_outputs:
            y = replayed(y.T if kept else y, lookups)
            y = y.T if last else y
        y = y.reshape(*x.shape[:-1], -1)
        return [y if side else jnp.moveaxis(y, -1, 0)]

    return Substitute.tracing(function, [product.inputs[1 - side], weights, *indices])
