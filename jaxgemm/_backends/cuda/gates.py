"""Gated layers with one matrix for both halves: `g, u = split(x @ w, 2, -1)`, and then `silu(g) * u`.

The halves lie in different tiles, so the gate is a pass of its own. After two products it is an epilogue.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxgemm._backends.cuda.views import cut_axis
from jaxgemm._core.blocks import runs
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import ELEMENTWISE, IDENTITIES
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._jax.internals import evaluate
from jaxgemm._ops.labels import without
from jaxgemm._ops.matmul import label_dot

_LONGEST_WAY = 16  # in steps, from the product to the cut
_PASS_PER_COPY = 2  # how much more memory the gate's pass must move than splitting does


class Step(NamedTuple):
    node: Node
    axes: Sequence[int | None]  # along which each input is halved


def split_gated_weights(graph: Graph) -> Graph:
    def pays(cut: Node) -> bool:
        with cut.eqn.ctx.manager:
            return graph.would_reach_kernels(_with_a_gate(_from_halved_weights(cut)), cut.scope, bool)

    return graph.rewrite(
        {cut: _from_halved_weights for cuts in _gates(graph) if pays(cuts[0]) for cut in cuts}
    )


def _gates(graph: Graph) -> Iterator[list[Node]]:
    """The steps that cut each such product."""
    for whole in dict.fromkeys(node.inputs[0] for node in graph.nodes if cut_axis(node) is not None):
        cuts, axis = whole.users, cut_axis(whole.users[0])
        if axis is None or whole.is_result or any(cut_axis(node) != axis for node in cuts):
            continue
        halves = {half: x for node in cuts for half, x in zip(_halves(node), node.outputs, strict=True)}
        if set(halves) != {0, 1} or sum(len(x.outputs) for x in cuts) > 2 or not _meet(*halves.values()):
            continue
        if way := _way(whole, axis):
            product, made = way[0].node, [step.node.outputs[0] for step in way[:-1]]
            is_private = all(len(x.users) == 1 and not x.is_result for x in made)
            weights, rows = (product.inputs[i] for i in ((1, 0) if way[0].axes[0] is None else (0, 1)))
            copied, spared = 2 * weights.aval.size + rows.aval.size, 1.5 * whole.aval.size
            if is_private and product.scope is cuts[0].scope and _PASS_PER_COPY * copied <= spared:
                yield cuts


def _halves(cut: Node) -> list[int | None]:
    """Which half each of its outputs is, if any."""
    axis, whole = cut_axis(cut), cut.inputs[0].aval
    if any(2 * x.aval.size != whole.size for x in cut.outputs):
        return [None] * len(cut.outputs)
    start = cut.params["start_indices"][axis] if cut.name == "slice" else None
    return [0, 1] if start is None else [{0: 0, whole.shape[axis] // 2: 1}.get(start)]


def _meet(first: Value, second: Value) -> bool:
    def steps_after(x: Value) -> set[Node]:
        found, values = set[Node](), [x]
        while values:
            for node in set(values.pop().users) - found:
                if node.name in ELEMENTWISE or node.name in IDENTITIES or node.only_reshapes:
                    found.add(node)
                    values += node.outputs
        return found

    return not steps_after(first).isdisjoint(steps_after(second))


def _way(x: Value, axis: int) -> list[Step]:
    """From a product to x, if half of x along that axis needs only half of the product's columns."""
    way: list[Step] = []
    while (node := x.producer) and len(way) < _LONGEST_WAY and all(z.is_plain for z in (x, *node.inputs)):
        axes = _halved_axes(node, axis)
        if node.name == "dot_general":
            has_floats = not all(y.quantized_size for y in node.inputs)  # two 8-bit operands must stay so
            return [Step(node, axes), *way] if has_floats and axes.count(None) == 1 else []
        large = [i for i, y in enumerate(node.inputs) if y.aval.size == x.aval.size]
        if len(large) != 1 or (earlier := axes[large[0]]) is None:
            break
        way.insert(0, Step(node, axes))
        x, axis = node.inputs[large[0]], earlier
    return []


def _halved_axes(node: Node, axis: int) -> list[int | None]:
    shapes, params = [x.aval.shape for x in node.inputs], node.params
    if node.name == "dot_general":
        *factors, out = label_dot(len(shapes[0]), len(shapes[1]), params["dimension_numbers"])
        # Halves of a later axis, such as a rotary embedding takes of each head, are no runs of columns.
        outermost = (without(own, other)[:1] for own, other in (factors, factors[::-1]))
        pairs = zip(factors, outermost, strict=True)
        return [own.index(out[axis]) if first == (out[axis],) else None for own, first in pairs]
    if node.name in ELEMENTWISE or node.name in IDENTITIES:
        return [axis if shape and shape[axis] > 1 else None for shape in shapes]
    if node.name == "transpose":
        return [params["permutation"][axis]]
    if node.only_reshapes and len(shapes) == 1:
        firsts = {after[0]: before[0] for before, after in runs(shapes[0], node.outputs[0].aval.shape)}
        return [firsts[axis] if axis in firsts and shapes[0][firsts[axis]] % 2 == 0 else None]
    return [None] * len(shapes)


def _from_halved_weights(cut: Node) -> Substitute:
    way = _way(cut.inputs[0], cut_axis(cut) or 0)
    made = {step.node.outputs[0] for step in way}
    inputs = list(dict.fromkeys(x for step in way for x in step.node.inputs if x not in made))

    def compute(half: Any, arrays: Sequence[jax.Array]) -> jax.Array:
        values = dict(zip(inputs, arrays, strict=True))
        for node, axes in way:
            pairs = zip(node.inputs, axes, strict=True)
            args = [
                values[x] if x in made or axis is None else _half(values[x], axis, half) for x, axis in pairs
            ]
            with node.eqn.ctx.manager:
                values[node.outputs[0]] = (
                    _reshaped(node, args[0]) if node.only_reshapes else node.bind(args)[0]
                )
        return values[cut.inputs[0]]

    def halves(*arrays: jax.Array) -> list[jax.Array]:
        pairs = zip(_halves(cut), cut.outputs, strict=True)
        return [compute(half, arrays).reshape(x.aval.shape) for half, x in pairs]

    return Substitute.tracing(halves, inputs)


def _half(x: jax.Array, axis: int, half: int) -> jax.Array:
    size = x.shape[axis] // 2
    return lax.slice_in_dim(x, half * size, (half + 1) * size, axis=axis)


def _reshaped(node: Node, half: jax.Array) -> jax.Array:
    old, new = node.inputs[0].aval.shape, list(node.outputs[0].aval.shape)
    for before, after in runs(old, tuple(new)):
        new[after[0]] //= old[before[0]] // half.shape[before[0]]
    return half.reshape(new)


def _with_a_gate(halves: Substitute) -> Any:
    """A program like the one that a kernel would get."""

    def gated(gate: jax.Array, *arrays: jax.Array) -> jax.Array:
        return jax.nn.silu(gate) * evaluate(halves.jaxpr, *arrays)[0]

    return jax.make_jaxpr(gated)(halves.jaxpr.out_avals[0], *(x.aval for x in halves.inputs))
