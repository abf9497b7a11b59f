"""The passes, in order. Lowering runs the graph that they leave, and `explain` reads it."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from jaxgemm._core.problem import Product
from jaxgemm._core.target import LoweringContext
from jaxgemm._dispatch import planner, registry
from jaxgemm._dispatch.plans import Plan
from jaxgemm._ir import printing
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.nodes import Scope
from jaxgemm._jax import internals
from jaxgemm._passes import canonicalize, input_quantization, nested, permutations, products, sinking
from jaxgemm._passes.attention import bodies, derivatives, fusing
from jaxgemm._passes.loss.fusing import fuse_losses

Pass = Callable[[Graph], Graph]
log = logging.getLogger("jaxgemm.passes")


def passes(graph: Graph) -> list[Pass]:
    if internals.BLIND_TO:
        return []
    is_planned_here = graph.context.purpose != "defer"
    providers = registry.on(graph.context.target().platform) if is_planned_here else []
    own = [provider.passes(graph) for provider in providers]
    request = graph.scope.request
    attends = (
        is_planned_here and request is not None and planner.has_attention(request, graph.context.target())
    )
    return [
        *[derivatives.take_saved_results] * is_planned_here,
        canonicalize.remove_duplicates,
        *[canonicalize.multiply_head_masks, bodies.reach_into_bodies, fusing.fuse_attention] * attends,
        *[fuse_losses] * is_planned_here,
        *(x for backend in own for x in backend.after_import),
        sinking.unstack_expanded_residuals,
        permutations.move_permutations,
        sinking.sink_dequantizations,
        *[input_quantization.quantize_inputs] * is_planned_here,
        *(x for backend in own for x in backend.before_products),
        nested.enter_bodies,
        products.select_kernels,
        *(x for backend in own for x in backend.after_products),
    ]


def compile_graph(
    jaxpr: Any, scope: Scope, context: LoweringContext, packed: nested.Unpackings = ()
) -> Graph:
    def lookahead(jaxpr: Any, scope: Scope) -> Iterator[Product]:
        purpose: Any = "export" if context.purpose == "export" else "estimate"
        trial = replace(context, purpose=purpose, is_trial=True)
        return _kernel_products(compile_graph(jaxpr, replace(scope, marks_results=False), trial))

    graph = Graph(jaxpr, scope, context, packed, lookahead=None if context.is_trial else lookahead)
    _show(graph, "import")
    for step in passes(graph):
        _show(graph := step(graph), step.__name__)
    return graph


def _show(graph: Graph, after: str) -> None:
    if log.isEnabledFor(logging.INFO) and not graph.context.is_trial:
        printing.verify(graph)
        text = f"\n{printing.as_text(graph)}" if log.isEnabledFor(logging.DEBUG) else ""
        log.log(log.getEffectiveLevel(), "after %s: %d nodes%s", after, len(graph.nodes), text)


def _kernel_products(graph: Graph) -> Iterator[Product]:
    """At any depth."""
    for found in (x for node in graph.nodes if node.composite for x in node.composite.report()):
        if isinstance(found, nested.Body):
            yield from _kernel_products(compile_graph(found.jaxpr, found.scope, graph.context, found.packed))
        elif isinstance(found, Plan) and found._kernel_product:
            yield found._kernel_product
