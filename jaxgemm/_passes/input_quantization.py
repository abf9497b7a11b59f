"""For `quantize_inputs`: rounds the float operand of a product by quantized weights, where that is faster."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core.blocks import INT8, Blocks, BlockScaled, Values
from jaxgemm._core.formats import SCALED
from jaxgemm._core.problem import F32, HALF_TYPES
from jaxgemm._core.reasons import Cause
from jaxgemm._dispatch import planner
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.nodes import Node, Substitute
from jaxgemm._passes import canonicalize, dequantization


def quantize_inputs(graph: Graph) -> Graph:
    changed = dict[Node, Any]()

    def rounding(node: Node) -> Substitute | None:
        request = node.scope.request
        if node.name != "dot_general" or not (request and (dtype := request.quantize_inputs)):
            return None
        if found := _with_rounded_input(graph, node, dtype):
            changed[node] = dtype
        return found

    graph.rewrite(rounding)
    for node in graph.nodes:
        if node.name == "dot_general" and node.within and node.within[-1] in changed:
            node.remark = Cause.QUANTIZED_INPUTS(changed[node.within[-1]])
    return canonicalize.remove_duplicates(graph) if changed else graph  # products may share an input


def _with_rounded_input(graph: Graph, node: Node, dtype: np.dtype) -> Substitute | None:
    (summed, (batch, _)), found = node.params["dimension_numbers"], [*map(dequantization.find, node.inputs)]
    side = int(found[1] is not None)
    if (weights := found[side]) is None or found[1 - side] or batch or not weights.form.format.entries:
        return None
    x, w, count = node.inputs[1 - side], node.inputs[side], len(summed[0])
    stored = [weights.order[axis] for axis in summed[side]]
    is_along_k = count and stored == [*range(w.aval.ndim - count, w.aval.ndim)]
    if not (is_along_k and x.is_plain and x.aval.dtype in (F32, *HALF_TYPES)):
        return None
    k, group = (math.prod(sizes[i] for i in stored) for sizes in (weights.form.shape, weights.form.block))
    sizes = x.aval.size // k, w.aval.size // k, k
    block = planner.input_block(node.scope.request, graph.context.target(), weights.form, group, sizes)
    if block is None:
        return None

    def product(x: jax.Array, *sources: jax.Array) -> list[jax.Array]:
        last = range(x.ndim - count, x.ndim)
        rows = jnp.moveaxis(x, summed[1 - side], last)
        rounded = _rounded(rows.reshape(-1, k), dtype, block).reshape(rows.shape)
        factors = jnp.moveaxis(rounded, last, summed[1 - side]), weights.build(sources).expand(w.aval.dtype)
        return [*node.bind(factors if side else factors[::-1])]

    return Substitute.tracing(product, [x, *weights.sources])


def _rounded(x: jax.Array, dtype: np.dtype, block: int) -> jax.Array:
    """A block with an inf or a NaN gets NaN for its scale, and so spoils its row as it would have."""
    blocks = x.astype(F32).reshape(len(x), -1, block)
    greatest = 127 if dtype == INT8 else float(jnp.finfo(dtype).max)
    scale = jnp.abs(blocks).max(-1, keepdims=True) / greatest + (blocks * 0).sum(-1, keepdims=True)
    steps = jnp.clip(blocks * jnp.where(scale > 0, 1 / scale, 0), -greatest, greatest)
    codes = (jnp.round(steps) if dtype == INT8 else steps).reshape(x.shape).astype(dtype)
    return BlockScaled(Values.of(codes), Blocks(scale[..., 0], x.shape, (1, block)), None, SCALED).expand(
        x.dtype
    )
