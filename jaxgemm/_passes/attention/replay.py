"""Keeps the scores out of what a differentiated `scan` or `shard_map` hands to its backward pass.

That pass gets q, k, v and the results of the operation in their place. It repeats the steps as written, and
`fuse_attention` finds them there.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxgemm._ir.graph import Graph, run
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._ir.scope import enter
from jaxgemm._jax import internals
from jaxgemm._ops.attention import keeping_p
from jaxgemm._passes import loops, nested
from jaxgemm._passes.attention.labelling import Arrays
from jaxgemm._passes.attention.rewriting import SAVED, Rewrite, rewrites

Groups = Sequence[Sequence[Any]]


def replay_in_backward_pass(graph: Graph, forward: Node) -> bool:
    """Returns whether it has changed the graph."""
    residuals = (
        forward.outputs[len(nested.roles(forward)[0]) :] if forward.name in ("scan", "shard_map") else []
    )
    readers = [
        user for x in residuals for user in x.users if user.name == forward.name and loops.can_rebind(user)
    ]
    if not readers:
        return False
    backward, given = (
        max(readers, key=readers.count),
        dict(zip(forward.outputs, loops.out_specs(forward), strict=True)),
    )
    operands = dict(enumerate(zip(backward.inputs, loops.in_specs(backward), strict=True)))
    # The operands of the backward step, each with the number of the result that it is.
    handed = {
        i: forward.outputs.index(x)
        for i, (x, spec) in operands.items()
        if x in residuals and given[x] == spec
    }
    otherwise = {x for i, (x, _) in operands.items() if i not in handed}
    private = {
        i for i in handed.values() if _is_only_for(backward, x := forward.outputs[i]) and x not in otherwise
    }
    (body,) = loops.bodies(forward, graph.context)
    ignored = {*body.results} - {x for i, x in enumerate(body.results) if i not in private}
    results = {place: body.results[i] for place, i in handed.items()}
    found = [_Replay(x.saving(), results) for x in rewrites(body, ignored) if x.is_only_forward]
    if replays := [x for x in found if x.scores]:
        _Pair(forward, backward, body, replays, private).replace(graph)
    return bool(replays)


def _is_only_for(node: Node, x: Value) -> bool:
    return {*x.users} == {node} and not x.is_result


class _Replay:
    """How a backward pass gets the residuals of one attention, by their places among its operands."""

    def __init__(self, rewrite: Rewrite, residuals: Mapping[int, Value]) -> None:
        self.rewrite, lifted = rewrite, rewrite.match.lifter.lifted
        self.outputs = {place: x for place, x in residuals.items() if x in rewrite.outputs}
        self.scores = [x for x in residuals.values() if x in lifted and not lifted[x].is_final]
        steps, self.sources = rewrite.steps_before([rewrite.outputs[0], *self.scores])
        self.steps = [replace(x, inputs=[*x.inputs]) for x in steps]  # the forward body is about to change
        known = {*self.sources, *(x for node in steps for x in node.outputs)} - {*rewrite.outputs}
        self.repeated = {place: x for place, x in residuals.items() if x in known}

    def run(self, arrays: Arrays, saved: Mapping[str, jax.Array]) -> dict[int, jax.Array]:
        rewrite, given = self.rewrite, {x: arrays.get(x, x.constant) for x in self.sources}
        out, *values = run(self.steps, given, [rewrite.outputs[0], *self.repeated.values()])
        marked, found = (out, *rewrite.beside_output(saved)), dict[int, jax.Array]()
        for (place, x), value in zip(self.repeated.items(), values, strict=True):
            found[place] = keeping_p.bind(value, *marked) if x in self.scores else value
        return found | {place: rewrite.as_output(saved, x) for place, x in self.outputs.items()}


class _Pair:
    """What the replays read is either `passed` to the forward step too, or `stacked` by it."""

    def __init__(
        self, forward: Node, backward: Node, body: Graph, replays: Sequence[_Replay], private: set[int]
    ) -> None:
        self.forward, self.backward, self.body, self.replays = forward, backward, body, replays
        self.replaced = {place for x in replays for place in x.repeated | x.outputs}
        dropped = private & {forward.outputs.index(backward.inputs[place]) for place in self.replaced}
        self.kept = [i for i in range(len(forward.outputs)) if i not in dropped]
        sources = dict.fromkeys(x for replay in replays for x in replay.sources if x.constant is None)
        carried = nested.roles(forward)[0]
        self.passed = {x: i for i, x in enumerate(body.inputs) if x in sources and i not in carried}
        self.stacked = [x for x in sources if x not in self.passed]
        like = [
            *(x.aval for x in self.stacked),
            *(x.rewrite.product.outputs[0].aval for x in replays for _ in SAVED),
        ]
        self.specs = [loops.spec_of_residual(forward, x) for x in like]
        self.is_on_mesh = forward.name == "shard_map"

    def replace(self, graph: Graph) -> None:
        forward, backward = self.forward, self.backward
        with forward.eqn.ctx.manager:
            outputs = graph.graft(forward, Substitute.tracing(self._forward, forward.inputs))
            extra = [*(forward.inputs[i] for i in self.passed.values()), *outputs[len(self.kept) :]]
            given = [x for place, x in enumerate(backward.inputs) if place not in self.replaced]
            substitute = Substitute.of_values(
                functools.partial(self._backward, extra), [*dict.fromkeys(given + extra)]
            )
        new = dict(zip(backward.outputs, graph.graft(backward, substitute), strict=True))
        new |= {forward.outputs[i]: x for i, x in zip(self.kept, outputs, strict=False)}
        graph.redirect(new, dropped=(forward, backward))

    def _forward(self, *operands: jax.Array) -> Sequence[jax.Array]:
        body, count = self.body, len(self.kept)

        def call(_: Any, groups: Groups) -> Sequence[Any]:
            new, saved = dict[Value, Value](), list[Value]()
            for rewrite in (x.rewrite for x in self.replays):
                made = rewrite.graft(body, SAVED)
                new.update(zip(rewrite.exits, made, strict=False))
                saved += made[-len(SAVED) :]
            body.results = [*(body.results[i] for i in self.kept), *self.stacked, *saved]
            results = _run_in_scopes(body.redirect(new), [x for (x,) in groups])
            return [*results[:count], *(x[None] if self.is_on_mesh else x for x in results[count:])]

        out_specs = [*(loops.out_specs(self.forward)[i] for i in self.kept), *self.specs]
        return loops.rebind(self.forward, [[x] for x in operands], call, out_specs=out_specs)

    def _backward(self, extra: Sequence[Value], arrays: Arrays) -> Sequence[jax.Array]:
        """An array that the step has already is not passed twice, since the match goes by identity."""
        specs = [*(loops.in_specs(self.forward)[i] for i in self.passed.values()), *self.specs]
        pairs, count = [*zip(extra, specs, strict=True)], len(self.passed)
        own = zip(self.backward.inputs, loops.in_specs(self.backward), strict=True)
        operands = [[] if place in self.replaced else [pair] for place, pair in enumerate(own)]
        present = [pair for group in operands for pair in group]
        operands[min(self.replaced)] = [
            x for x in dict.fromkeys(pairs) if x not in present and x[1] is not loops.FIXED
        ]

        def call(jaxpr: Any, groups: Groups) -> Sequence[Any]:
            inside = {
                pair: x for both in zip(operands, groups, strict=True) for pair, x in zip(*both, strict=True)
            }
            given = [inside.get(pair, arrays[pair[0]]) for pair in pairs]
            remaining = iter([*given[:count], *(x[0] if self.is_on_mesh else x for x in given[count:])])
            sources, found = (
                dict(zip([*self.passed, *self.stacked], remaining, strict=False)),
                dict[int, jax.Array](),
            )
            for replay in self.replays:
                found |= replay.run(sources, dict(zip(SAVED, remaining, strict=False)))
            return internals.evaluate(
                jaxpr, *(found[i] if i in found else x[0] for i, x in enumerate(groups))
            )

        in_specs = [[spec for _, spec in group] for group in operands]
        return loops.rebind(
            self.backward, [[arrays[x] for x, _ in group] for group in operands], call, in_specs
        )


def _run_in_scopes(body: Graph, args: Sequence[Any]) -> list[Any]:
    """A step from an inner `accelerate` keeps its backend."""

    def scoped(node: Node) -> Callable[[Sequence[Any]], Sequence[Any]]:
        if node.scope.request == body.scope.request:
            return node.run
        return lambda arrays: enter(replace(node.scope, marks_results=False), lambda *x: node.run(x), arrays)

    return run(body.nodes, dict(zip(body.inputs, args, strict=True)), body.results, scoped)
