"""Gives steps the form that later passes look for, in which equal values are one and the same."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import ELEMENTWISE, IDENTITIES, MOVES, REDUCTIONS, STATISTICS
from jaxgemm._ir.nodes import Node, Substitute, Value

# Not products, whose copies a model may have made to be fused apart, nor anything with a body or an effect.
_PURE = ELEMENTWISE | IDENTITIES | MOVES | {*REDUCTIONS, STATISTICS, "iota", "dynamic_slice"}


def remove_duplicates(graph: Graph) -> Graph:
    """XLA does the same, so this alone is no reason to run the graph in the place of its jaxpr."""
    first: dict[Hashable, Node] = {}

    def earlier_outputs(node: Node) -> Sequence[Value] | None:
        if node.name not in _PURE:
            return None
        step = node.name, node.eqn.ctx, node.scope.request, node.scope.activation, *node.params.items()
        earlier = first.setdefault((*step, *map(_identity, node.inputs)), node)
        return None if earlier is node else earlier.outputs

    return graph.replace_outputs(earlier_outputs)


def _identity(x: Value) -> Hashable:
    return (x.aval, x.scalar.tobytes()) if x.producer is None and x.scalar is not None else x


def multiply_head_masks(graph: Graph) -> Graph:
    """transformers scales each head's probabilities by an einsum, which would end their attention."""

    def as_elementwise(node: Node) -> Substitute | None:
        if node.name != "dot_general" or not all(x.is_plain for x in node.inputs):
            return None
        (summed, _), batch = node.params["dimension_numbers"]
        large = int(node.inputs[1].aval.ndim > node.inputs[0].aval.ndim)
        (out,), probabilities = node.outputs, node.inputs[large]
        if summed or node.inputs[1 - large].aval.ndim > len(batch[0]) or not _follows_division(probabilities):
            return None

        def product(*factors: jax.Array) -> list[jax.Array]:
            ordered = (jnp.moveaxis(x, own, range(len(own))) for x, own in zip(factors, batch, strict=True))
            a, b = (
                lax.broadcast_in_dim(x.astype(out.aval.dtype), out.aval.shape, range(x.ndim)) for x in ordered
            )
            return [a * b]

        return Substitute.tracing(product, node.inputs)

    return graph.rewrite(as_elementwise)


def _follows_division(x: Value, steps: int = 4) -> bool:
    """As a softmax's result does, perhaps through a cast and dropout."""
    node = x.producer if steps and x.producer and x.producer.name in ELEMENTWISE | IDENTITIES else None
    return node is not None and (
        node.name == "div" or any(_follows_division(y, steps - 1) for y in node.inputs)
    )
