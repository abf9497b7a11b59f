"""Keeps a cache that is stacked over the layers where it lies.

A model takes a layer's cache out of the stack, updates it, attends to it, and puts it back: two copies of it
for each token. Here the update goes into the stack itself, and attention reads the layer there.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._core.groups import as_int32
from jaxgemm._dispatch.plans import Plan
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import ATTENTION, UPDATES
from jaxgemm._ir.nodes import Node, Slice, Substitute, Value
from jaxgemm._ops import launch
from jaxgemm._ops.attention import Attend


def updated_input(x: Value) -> Value | None:
    """If x is an update of another array: that."""
    node = x.before_reshapes.comes_from(*UPDATES)
    return (
        node.inputs[0] if node and node.inputs[1 + (node.name == "scatter")].aval.size < x.aval.size else None
    )


def update_stacks_in_place(graph: Graph) -> Graph:
    new: dict[Value, Value] = {}
    for node in [*graph.nodes]:
        stack, layers = _put_back(node)
        for layer in layers:
            update, own = layer.before_reshapes.producer, _taken_from(layer)
            assert update is not None
            assert own is not None
            with update.eqn.ctx.manager:
                substitute = Substitute.tracing(_in_stack(update), [stack, own.position, *update.inputs[1:]])
            stack, new[update.outputs[0]] = graph.graft(update, substitute)
        new |= {node.outputs[0]: stack} if layers else {}
    return graph.redirect(new) if new else graph


def _taken_from(layer: Value) -> Slice | None:
    old = updated_input(layer)
    return (
        old.slice_of if old and old.slice_of and old.aval.shape == old.slice_of.stack.aval.shape[1:] else None
    )


def _put_back(node: Node) -> tuple[Any, Sequence[Value]]:
    """If the step only puts updated layers where they were taken from: that stack, and those."""
    is_joined = (
        node.name in ("stack", "concatenate") and node.params.get("axis", node.params.get("dimension")) == 0
    )
    if is_joined:
        layers, places = node.inputs, [*range(len(node.inputs))]
    elif node.name == "dynamic_update_slice" and node.inputs[0].aval.ndim:
        layers, places = node.inputs[1:2], [_number(node.inputs[2])]
    elif node.name == "scatter" and _sets_a_layer(node):
        layers, places = node.inputs[2:], [_number(node.inputs[1])]
    else:
        return None, []
    found = [own for own in map(_taken_from, layers) if own]
    if not found or [_number(x.position) for x in found] != places or len({x.stack for x in found}) > 1:
        return None, []
    is_same = (
        found[0].stack.aval.shape == node.outputs[0].aval.shape
        if is_joined
        else found[0].stack is node.inputs[0]
    )
    keeps_order = all(
        x.aval.shape[x.aval.ndim + 1 - node.outputs[0].aval.ndim :] == found[0].stack.aval.shape[1:]
        for x in layers
    )
    return (found[0].stack, layers) if is_same and keeps_order else (None, [])


def _number(index: Value) -> Any:
    return index.before_reshapes if index.scalar is None else int(index.scalar)


def _sets_a_layer(node: Node) -> bool:
    """At a constant place, since a scatter drops what a slice would clamp."""
    stack, index, layer = node.inputs
    numbers = lax.ScatterDimensionNumbers(tuple(range(layer.aval.ndim)), (0,), (0,))
    return node.params["dimension_numbers"] == numbers and _number(index) in range(stack.aval.shape[0])


def _in_stack(update: Node) -> Any:
    def updated(
        stack: jax.Array, position: jax.Array, first: jax.Array, *others: jax.Array
    ) -> list[jax.Array]:
        position = jnp.clip(as_int32(position), 0, len(stack) - 1)
        if update.name == "dynamic_update_slice":
            starts = [position.astype(others[0].dtype), *others]
            (stack,) = update.bind([stack, first[None], *starts])
        else:
            numbers = update.params["dimension_numbers"]
            inserted, scattered, batching = ([1 + x for x in own] for own in numbers[1:4])
            numbers = lax.ScatterDimensionNumbers(
                numbers[0], (0, *inserted), (0, *scattered), (*batching,), numbers[4]
            )
            indices = jnp.concatenate([jnp.full((*first.shape[:-1], 1), position, first.dtype), first], -1)
            (stack,) = update.bind([stack, indices, *others], dimension_numbers=numbers)
        return [
            stack,
            lax.dynamic_index_in_dim(stack, position, keepdims=False, allow_negative_indices=False),
        ]

    return updated


def attend_in_place(graph: Graph) -> Graph:
    for node in (x for x in graph.nodes if x.name == ATTENTION and x.params["op"].planned):
        if views := {i: x.slice_of for i, x in enumerate(node.inputs[:3]) if i and x.slice_of}:
            inputs = [y for i, x in enumerate(node.inputs) for y in views.get(i, [x])]
            graph.convert(node, _Attention(node.params["op"], views), inputs)
    return graph.commit()


@dataclass
class _Attention:
    op: Attend
    views: dict[int, Slice]

    name = ATTENTION

    def run(self, node: Node, arrays: Sequence[Any]) -> Sequence[Any]:
        given = iter(arrays)
        operands = [
            self.views[i].view(x.shape, next(given), next(given)) if i in self.views else next(given)
            for i, x in enumerate(self.op.problem.arguments)
        ]
        return launch.bind([self.op], [operands])[0]

    def report(self) -> Iterator[Plan]:
        return filter(None, [self.op.planned])
