"""The pass that puts the operation in the place of attention's steps, when a scope is lowered."""

from collections.abc import Collection, Iterator

from jaxgemm._core.reasons import Cause
from jaxgemm._core.target import LoweringContext
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import ATTENTION, BARRIER, CAST, KEEPING, MOVES
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._passes.attention.matching import NotFused, match, products_before_exp
from jaxgemm._passes.attention.rewriting import Rewrite


def fuse_attention(graph: Graph) -> Graph:
    new: dict[Value, Value] = {}
    for rewrite in [*rewrites(graph, graph.context)]:
        new.update(zip(rewrite.exits, rewrite.graft(graph), strict=True))
    return _without_markers(graph.redirect(new) if new else graph)


def rewrites(graph: Graph, context: LoweringContext, ignored: Collection[Value] = ()) -> Iterator[Rewrite]:
    """Those that a kernel would run. `ignored` are results that need not be given."""
    matches = [*filter(None, map(match, products_before_exp(graph)))]
    operands = {x for found in matches for x in found.leaves}
    for found in matches:
        product = found.lifter.product
        try:
            rewrite = Rewrite(found, found.exits(operands, ignored))
        except NotFused as why:
            product.remark = Cause.UNFUSED_ATTENTION(why)
            continue
        if on_xla := rewrite.plan(context):
            product.remark = Cause.UNFUSED_ATTENTION(on_xla.reason)
        elif rewrite.exits:
            yield rewrite


def take_saved_results(graph: Graph) -> Graph:
    """A forward pass that saves its statistics has run the operation. Any other goes on as it was written."""

    def is_saving(marker: Node) -> bool:
        top = marker.inputs[3]
        while node := top.comes_from(*MOVES, CAST):
            top = node.inputs[0]
        return not top.comes_from(ATTENTION) or _is_read_beside(top, marker)

    own = (x for x in graph.nodes if x.name == KEEPING and x.inputs[0] is x.inputs[1])
    new = {x.outputs[0]: x.inputs[2 if is_saving(x) else 0] for x in own}
    return graph.redirect(new) if new else graph


def _is_read_beside(x: Value, marker: Node) -> bool:
    others = (node for node in x.users if node is not marker)
    return x.is_result or any(y.name not in MOVES or _is_read_beside(y.outputs[0], marker) for y in others)


def _without_markers(graph: Graph) -> Graph:
    """And without what a checkpoint's barrier holds for steps that are gone."""
    if new := {x.outputs[0]: x.inputs[0] for x in graph.nodes if x.name == KEEPING}:
        graph.redirect(new)

    def pruned(barrier: Node) -> Substitute | None:
        pairs = [
            (x, bool(y.users or y.is_result)) for x, y in zip(barrier.inputs, barrier.outputs, strict=True)
        ]

        def barred(*arrays: object) -> list[object]:
            live = iter(barrier.bind([x for x, (_, is_live) in zip(arrays, pairs, strict=True) if is_live]))
            return [next(live) if is_live else x for x, (_, is_live) in zip(arrays, pairs, strict=True)]

        return None if all(is_live for _, is_live in pairs) else Substitute.tracing(barred, barrier.inputs)

    return graph.rewrite({x: pruned for x in graph.nodes if x.name == BARRIER and x.within})
