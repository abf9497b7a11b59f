"""The pass that puts the operation in the place of attention's steps, when a scope is lowered."""

from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import BARRIER, KEEPING
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._passes.attention.rewriting import rewrites


def fuse_attention(graph: Graph) -> Graph:
    markers = {x.outputs[0]: x.inputs[0] for x in graph.nodes if x.name == KEEPING}
    new: dict[Value, Value] = {}
    for rewrite in [*rewrites(graph)]:
        new.update(zip(rewrite.exits, rewrite.graft(graph), strict=True))
    if new or markers:
        graph.redirect(markers | new)
    return graph.rewrite({x: _pruned for x in graph.nodes if x.name == BARRIER and x.within})


def _pruned(barrier: Node) -> Substitute | None:
    """Without what a checkpoint's barrier holds for steps that are gone."""
    live = [i for i, x in enumerate(barrier.outputs) if x.users or x.is_result]

    def barred(*arrays: object) -> list[object]:
        behind = dict(zip(live, barrier.bind([arrays[i] for i in live]), strict=True))
        return [behind.get(i, x) for i, x in enumerate(arrays)]

    return None if len(live) == len(barrier.outputs) else Substitute.tracing(barred, barrier.inputs)
