"""Brings the steps of an attention together where a checkpoint, a loop or a `shard_map` parts them."""

from collections.abc import Sequence
from typing import Any

from jaxgemm._ir.graph import Graph
from jaxgemm._ir.importer import holds_products
from jaxgemm._ir.names import ATTENTION, KEEPING, POWERS
from jaxgemm._ir.nodes import Node, Substitute
from jaxgemm._jax import internals
from jaxgemm._passes import canonicalize, loops
from jaxgemm._passes.attention.masks import sink_masks
from jaxgemm._passes.attention.replay import replay_in_backward_pass
from jaxgemm._passes.attention.rewriting import rewrites

_OWN = frozenset({ATTENTION, KEEPING})


def may_hold_attention(node: Node) -> bool:
    has_steps = all(holds_products(node.eqn, x) for x in (POWERS, frozenset({"dot_general"})))
    return has_steps or holds_products(node.eqn, _OWN)


def reach_into_bodies(graph: Graph) -> Graph:
    """It keeps the outcome only if some attention then runs on a kernel."""
    if not _holders(graph):
        return graph
    trial = canonicalize.remove_duplicates(sink_masks(graph.copy().rewrite(_opened)))
    replayed = [replay_in_backward_pass(trial, x) for x in _holders(trial)]
    return trial if any(replayed) or _attends(trial) else graph


def _holders(graph: Graph) -> list[Node]:
    return [x for x in graph.nodes if loops.can_rebind(x) and may_hold_attention(x)]


def _attends(graph: Graph) -> bool:
    bodies = (body for node in _holders(graph) for body in loops.bodies(node, graph.context))
    return any(x.name in _OWN for x in graph.nodes) or any(rewrites(graph)) or any(map(_attends, bodies))


def _opened(node: Node) -> Substitute | None:
    """A differentiated checkpoint, as a barrier and its own steps."""

    def call(jaxpr: Any, groups: Sequence[Sequence[Any]]) -> Sequence[Any]:
        return internals.evaluate(jaxpr, *(x for (x,) in groups))

    if node.name != "remat2" or not loops.can_rebind(node) or not may_hold_attention(node):
        return None
    return Substitute.tracing(lambda *arrays: loops.rebind(node, [[x] for x in arrays], call), node.inputs)
