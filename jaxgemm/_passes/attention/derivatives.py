"""Prepares a scope that JAX may still differentiate, so that its backward pass needs no probabilities.

Each attention runs the operation, and then its own steps in a checkpoint, behind a marker. The forward pass
takes the operation's result. The backward pass repeats the steps, and `fuse_attention` finds them there.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from jaxgemm._core.target import LoweringContext, find_target
from jaxgemm._dispatch import planner
from jaxgemm._ir.graph import Graph, run
from jaxgemm._ir.importer import holds_products
from jaxgemm._ir.names import ATTENTION, CAST, KEEPING, MOVES, POWERS
from jaxgemm._ir.nodes import Node, Scope, Substitute, Value
from jaxgemm._ir.reading import is_arange
from jaxgemm._jax import internals
from jaxgemm._ops import operation
from jaxgemm._ops.attention import keeping_p
from jaxgemm._passes import nested
from jaxgemm._passes.attention.bodies import may_hold_attention
from jaxgemm._passes.attention.labelling import Arrays
from jaxgemm._passes.attention.masks import sink_masks
from jaxgemm._passes.attention.rewriting import Rewrite, rewrites


def prepared(scope: Scope, traced: Any) -> Any:
    """An accelerated function's jaxpr, as JAX's transformations should get it."""
    is_wanted = (
        scope.request and not internals.is_eager() and planner.has_attention(scope.request, find_target())
    )
    if not is_wanted or internals.BLIND_TO or not any(holds_products(x, POWERS) for x in traced.eqns):
        return traced

    def counting() -> Sequence[Any]:
        """As operands of the scope, nothing would show that these constants count positions."""
        consts = [lax.iota(x.dtype, x.size) if is_arange(x) else x for x in traced.consts]
        return jax.core.eval_jaxpr(traced.jaxpr, consts)

    with operation.usual_promotion():
        return _with_checkpoints(
            jax.make_jaxpr(counting)() if any(map(is_arange, traced.consts)) else traced, scope
        )


def _with_checkpoints(traced: Any, scope: Scope) -> Any:
    """`traced` itself, if no kernel would run an attention in it."""
    graph = sink_masks(Graph(traced, replace(scope, marks_results=False), LoweringContext(purpose="trace")))
    graph.is_changed, new = False, dict[Value, Value]()
    for rewrite in [x for x in rewrites(graph) if x.is_only_forward]:
        with rewrite.product.eqn.ctx.manager:
            (new[rewrite.outputs[0]],) = graph.graft(rewrite.product, _checkpointed(rewrite.saving()))
    for node in (x for x in graph.redirect(new).nodes if nested.is_entered(x) and may_hold_attention(x)):
        prepare = nested.inside(node.eqn, _with_checkpoints)
        bodies = [(x, prepare(x, node.scope)) for x in nested.jaxprs_of(node)]
        if any(before is not after for before, after in bodies):
            node.params = node.params | nested.with_jaxprs(node, [internals.like(*pair) for pair in bodies])
            graph.is_changed = True
    if not graph.is_changed:
        return traced
    return jax.make_jaxpr(lambda *args: graph.run(args))(*(x.aval for x in graph.inputs))


def _checkpointed(rewrite: Rewrite) -> Substitute:
    steps, sources = rewrite.steps_before(out := rewrite.outputs[:1])

    def again(arrays: Sequence[jax.Array], saved: dict[str, jax.Array]) -> jax.Array:
        (x,) = run(steps, dict(zip(sources, arrays, strict=True)), out)
        return keeping_p.bind(x, x, *rewrite.beside_output(saved))

    def attention(arrays: Arrays) -> list[jax.Array]:
        saved = rewrite.run({x: lax.stop_gradient(y) for x, y in arrays.items()})
        return [jax.checkpoint(again, prevent_cse=False)([*arrays.values()], saved)]

    return Substitute.of_values(attention, sources)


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
