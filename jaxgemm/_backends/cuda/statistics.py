"""Lets the kernel of a loss's logits take their statistics, and store them only if other steps read them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax

from jaxgemm._core.reasons import Cause
from jaxgemm._core.tails import RowStatistics
from jaxgemm._dispatch import registry
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import STATISTICS
from jaxgemm._ir.nodes import Node, Value
from jaxgemm._ops.statistics import names_of
from jaxgemm._passes.calls import Call, calls_of, launch


def fuse_statistics(graph: Graph) -> Graph:
    sources = dict.fromkeys(x.inputs[0] for x in graph.nodes if x.name == STATISTICS)
    for node, x in {x.producer: x for x in reversed(sources) if x.producer}.items():
        for call in (x for x in calls_of(node) if x.is_on_a_kernel and x.is_ordinary):
            with node.eqn.ctx.manager:
                if fused := _with_statistics(call, x, graph):
                    launch(graph, [fused])
    return graph.commit()


@dataclass
class _Steps:
    tail: RowStatistics
    read: Sequence[Value]  # any labels

    def operand(self, given: Sequence[jax.Array]) -> RowStatistics:
        return replace(self.tail, labels=next(iter(given), None))


def _with_statistics(call: Call, x: Value, graph: Graph) -> Call | None:
    (op, stored), plan, problem = (call.fusion.op, call.fusion.stored), call.plans[0], call.problem
    assert problem is not None
    config = registry.open_backend(plan.backend, graph.context.target()).statistics_config(problem)
    if config is None or not call.stores_in_order or x.aval.shape != (problem.m, problem.n):
        return None
    nodes: dict[int, Node] = {}  # by their number of operands
    for node in x.users:
        if node.name == STATISTICS and all(y.last_product < call.node.position for y in node.inputs[1:]):
            nodes.setdefault(len(node.inputs), node)
    pairs = (
        pair for node in nodes.values() for pair in zip(names_of(node.inputs), node.outputs, strict=True)
    )
    wanted, (result, frame) = {name: y for name, y in pairs if y.users or y.is_result}, stored[x]
    if not wanted:
        return None
    same = [y for y, (index, _) in stored.items() if index == result]
    is_stored = any(y.is_result or not {*y.users} <= {*nodes.values()} for y in same)
    tail = RowStatistics(result, is_stored, tuple(wanted), next(iter(nodes.values())).params["width"])
    kept = tail.stored(range(len(op.epilogue.result_dtypes)))
    stored = {y: (kept.index(index), own) for y, (index, own) in stored.items() if index in kept}
    stored |= {y: (index, frame) for index, y in enumerate(wanted.values(), len(kept))}
    op = replace(op, planned=op.planned and replace(op.planned, config=config))
    plan = replace(plan, config=config)._noting(
        Cause.STATISTICS("" if kept else ", and without storing the logits")
    )
    steps = _Steps(tail, nodes[2].inputs[1:] if 2 in nodes else ())
    return replace(call, fusion=replace(call.fusion, op=op, stored=stored), plans=[plan], tail=steps)
