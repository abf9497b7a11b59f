"""Removes duplicate steps, so that later passes can tell equal values by their identity."""

from collections.abc import Hashable, Sequence

from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import ELEMENTWISE, IDENTITIES, MOVES, REDUCTIONS, STATISTICS
from jaxgemm._ir.nodes import Node, Value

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
