"""Keeps the scores out of what one part of a program hands to another.

A backward pass in another scope or loop would be given the probabilities. It is given q, k, v and the results
of the operation in their place, and repeats the steps as written, where `fuse_attention` then finds them.
Masks move to where they are read in the same way.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from jaxgemm._core.target import LoweringContext
from jaxgemm._ir.graph import Graph, run
from jaxgemm._ir.importer import holds_products
from jaxgemm._ir.names import ATTENTION, CAST, IDENTITIES, KEEPING, MOVES, POWERS
from jaxgemm._ir.nodes import Node, Scope, Substitute, Value
from jaxgemm._ir.scope import enter
from jaxgemm._jax import internals
from jaxgemm._ops.attention import keeping_p
from jaxgemm._passes import canonicalize, loops, nested
from jaxgemm._passes.attention.fusing import rewrites
from jaxgemm._passes.attention.rewriting import Arrays, Rewrite

_SAVED = "out", "top", "total"
_CHEAP = (
    MOVES | IDENTITIES | {CAST, "iota", "select_n", "and", "or", "not", "eq", "ne", "lt", "le", "gt", "ge"}
)
_CHEAP |= {"add", "sub", "mul", "neg", "abs", "min", "max", "sign", "rem", "div", "dynamic_slice"}
_LEAST_GROWTH = 8  # of a mask over the arrays that it is made from


def may_hold_attention(eqn: Any) -> bool:
    has_steps = holds_products(eqn, POWERS) and holds_products(eqn, frozenset({"dot_general"}))
    return has_steps or holds_products(eqn, frozenset({ATTENTION, KEEPING}))


# Before JAX differentiates a scope.


def prepare_for_derivatives(traced: Any, scope: Scope) -> Any:
    """Puts each attention that a kernel would run in a checkpoint. Returns `traced` itself if there is none."""
    context = LoweringContext(purpose="trace")
    graph = Graph(traced, replace(scope, marks_results=False), context)
    graph.rewrite({x: _with_masks_inside for x in graph.nodes if _is_rebound(x)})
    graph.is_changed, new = False, dict[Value, Value]()
    for rewrite in [*rewrites(graph, context)]:
        if {x.result for x in rewrite.exits.values()} == {"out"} and not rewrite.match.lifter.saved:
            with rewrite.product.eqn.ctx.manager:
                (new[_first_output(rewrite)],) = graph.graft(rewrite.product, _checkpointed(rewrite))
    for node in (x for x in graph.redirect(new).nodes if nested.is_entered(x) and may_hold_attention(x.eqn)):
        prepare = nested.inside(node.eqn, prepare_for_derivatives)
        bodies = [(x, prepare(x, node.scope)) for x in nested.jaxprs_of(node)]
        if any(before is not after for before, after in bodies):
            node.params = node.params | nested.with_jaxprs(node, [internals.like(*pair) for pair in bodies])
            graph.is_changed = True
    if not graph.is_changed:
        return traced
    return jax.make_jaxpr(lambda *args: graph.run(args))(*(x.aval for x in graph.inputs))


def _checkpointed(rewrite: Rewrite) -> Substitute:
    out, sources = _first_output(rewrite), rewrite.sources
    steps, sources = _steps_before([out], sources, rewrite.match.lifter.nodes + [rewrite.product])

    def again(arrays: Sequence[jax.Array], saved: dict[str, jax.Array]) -> jax.Array:
        (x,) = run(steps, dict(zip(sources, arrays, strict=True)), [out])
        return keeping_p.bind(x, x, *(rewrite.restored(saved, name, out) for name in _SAVED))

    def attention(arrays: Arrays) -> list[jax.Array]:
        saved = _saving(rewrite).run({x: lax.stop_gradient(y) for x, y in arrays.items()})
        return [jax.checkpoint(again, prevent_cse=False)([*arrays.values()], saved)]

    return Substitute.of_values(attention, sources)


def _saving(rewrite: Rewrite) -> Rewrite:
    """It is planned again where it is lowered."""
    rewrite.problems, rewrite.plans = [replace(rewrite.problems[0], statistics="any")], [None]
    return rewrite


def _first_output(rewrite: Rewrite) -> Value:
    lifted = rewrite.match.lifter.lifted
    position = next(lifted[x].position for x, exit in rewrite.exits.items() if exit.result == "out")
    return next(x for x, own in lifted.items() if own.position == position)


def _steps_before(
    ends: Iterable[Value], sources: Collection[Value], own: Collection[Node] = ()
) -> tuple[list[Node], list[Value]]:
    """The cheap steps and `own` that lead to these values, and what they start from."""
    steps, found, values, own = set[Node](), dict.fromkeys(sources), [*ends], {*own}
    while values:
        node = (x := values.pop()).producer
        if x in found or node in steps or (node is None and x.scalar is not None):
            continue
        if node and (node in own or node.name in _CHEAP or own):
            steps.add(node)
            values += node.inputs
        else:
            found[x] = None
    return sorted(steps, key=lambda node: node.position), [*found]


# When a scope is lowered.


def reach_into_bodies(graph: Graph) -> Graph:
    """It keeps the outcome only if some attention then runs on a kernel."""
    if not any(_is_rebound(x) and may_hold_attention(x.eqn) for x in graph.nodes):
        return graph
    trial = graph.copy()
    trial.rewrite(_opened)
    trial.rewrite({x: _with_masks_inside for x in trial.nodes if _is_rebound(x)})
    gains = any(x.name == KEEPING for x in trial.nodes) or any(
        rewrites(canonicalize.remove_duplicates(trial), graph.context)
    )
    for node in [x for x in trial.nodes if _is_rebound(x) and may_hold_attention(x.eqn)]:
        gains = _recompute_in_backward_pass(trial, node) or _attends(node, graph.context) or gains
    return trial.commit() if gains else graph


def _is_rebound(node: Node) -> bool:
    return nested.is_entered(node) and loops.can_rebind(node)


def _opened(node: Node) -> Substitute | None:
    def call(jaxpr: Any, groups: Sequence[Sequence[Any]]) -> Sequence[Any]:
        return internals.evaluate(jaxpr, *(x for (x,) in groups))

    if node.name != "remat2" or not nested.is_entered(node) or not may_hold_attention(node.eqn):
        return None
    return Substitute.tracing(lambda *arrays: loops.rebind(node, [[x] for x in arrays], call), node.inputs)


def _body(node: Node, jaxpr: Any, context: LoweringContext) -> Graph:
    inside = replace(context, devices=1) if node.name == "shard_map" else context
    return canonicalize.remove_duplicates(Graph(jaxpr, replace(node.scope, marks_results=False), inside))


def _attends(node: Node, context: LoweringContext) -> bool:
    for body in (_body(node, x, context) for x in nested.jaxprs_of(node)):
        has_operation = any(x.name in (ATTENTION, KEEPING) for x in body.nodes)
        inner = (x for x in body.nodes if _is_rebound(x) and may_hold_attention(x.eqn))
        if (
            has_operation
            or any(rewrites(body, body.context))
            or any(_attends(x, body.context) for x in inner)
        ):
            return True
    return False


def _with_masks_inside(node: Node) -> Substitute | None:
    """A model may make its mask before a loop, and `grad` moves all that it can out of one."""
    carried, sliced = nested.roles(node)
    parts: dict[int, tuple[list[Node], list[Value]]] = {}
    for index, x in enumerate(node.inputs if node.name != "shard_map" else ()):
        is_fixed = (
            index not in carried
            and index not in sliced
            and index >= node.params.get("cond_nconsts", node.name == "cond")
        )
        if is_fixed and x.comes_from(*_CHEAP) and isinstance(size := x.aval.size, int):
            steps, sources = _steps_before([x], _vectors_before(x))
            if _LEAST_GROWTH * sum(y.aval.size for y in sources) <= size:
                parts[index] = steps, sources
    if not parts:
        return None

    def call(jaxpr: Any, groups: Sequence[Sequence[Any]], first: int = 0) -> Sequence[Any]:
        def argument(index: int, group: Sequence[Any]) -> Any:
            steps, sources = parts.get(index, ([], [node.inputs[index]]))
            return run(steps, dict(zip(sources, group, strict=True)), [node.inputs[index]])[0]

        return internals.evaluate(jaxpr, *(argument(*pair) for pair in enumerate(groups, first)))

    read = [parts[index][1] if index in parts else [x] for index, x in enumerate(node.inputs)]
    inputs = [*dict.fromkeys(x for own in read for x in own)]
    return Substitute.of_values(
        lambda arrays: loops.rebind(node, [[arrays[x] for x in own] for own in read], call), inputs
    )


def _vectors_before(mask: Value) -> list[Value]:
    """The arrays from which it is spread. Nothing is gained by making them anew."""
    found, values, seen = [], [mask], set[Value]()
    while values:
        if (x := values.pop()) in seen or not (node := x.comes_from(*_CHEAP)):
            continue
        seen.add(x)
        is_cut = (
            node.name in ("slice", "dynamic_slice", "split", "unstack")
            and _steps_before([node.inputs[0]], ())[1]
        )
        found += [x] if is_cut else []
        values += [] if is_cut else node.inputs
    return found


def _recompute_in_backward_pass(graph: Graph, forward: Node) -> bool:
    """For a differentiated `scan` or `shard_map`, whose residuals a later one reads."""
    if forward.name not in ("scan", "shard_map"):
        return False
    first = len(nested.roles(forward)[0])
    readers = {user for x in forward.outputs[first:] for user in x.users if user.name == forward.name}
    backward = max(readers, key=lambda user: sum(x in forward.outputs for x in user.inputs), default=None)
    if backward is None or not _is_rebound(backward):
        return False
    handed = {  # the operands of the backward step, each with the result that it is
        place: forward.outputs.index(x)
        for place, x in enumerate(backward.inputs)
        if x in forward.outputs[first:]
        and loops.in_specs(backward)[place] == loops.out_specs(forward)[forward.outputs.index(x)]
    }
    private = {
        i
        for i in handed.values()
        if {*forward.outputs[i].users} == {backward} and not forward.outputs[i].is_result
    }
    private -= {
        forward.outputs.index(x)
        for i, x in enumerate(backward.inputs)
        if x in forward.outputs and i not in handed
    }
    body = _body(forward, forward.params["jaxpr"], graph.context)
    ignored = {*body.results} - {x for i, x in enumerate(body.results) if i not in private}
    found = [
        x for x in rewrites(body, body.context, ignored) if {y.result for y in x.exits.values()} == {"out"}
    ]
    replays = [
        x
        for x in (_Replay(_saving(own), body, handed) for own in found if not own.match.lifter.saved)
        if x.needed
    ]
    if replays:
        _Pair(graph, forward, backward, body, replays, private).replace()
    return bool(replays)


class _Replay:
    """How a backward pass gets the residuals of one attention."""

    def __init__(self, rewrite: Rewrite, body: Graph, handed: dict[int, int]) -> None:
        lifter, self.rewrite, self.out = rewrite.match.lifter, rewrite, _first_output(rewrite)
        own, results = (
            [rewrite.product, *lifter.nodes],
            {place: body.results[i] for place, i in handed.items()},
        )
        is_output = {x for x, y in lifter.lifted.items() if y.position == lifter.lifted[self.out].position}
        self.outputs = {place: x for place, x in results.items() if x in is_output}
        self.needed = [x for x in results.values() if x in lifter.lifted and not lifter.lifted[x].is_final]
        self.steps, self.sources = _steps_before([self.out, *self.needed], rewrite.sources, own)
        known = {*self.sources, *(x for node in self.steps for x in node.outputs)}
        self.residuals = {
            place: x for place, x in results.items() if x in known and place not in self.outputs
        }

    def run(self, arrays: Arrays, saved: dict[str, jax.Array]) -> dict[int, jax.Array]:
        out, *values = run(
            self.steps, {x: arrays[x] for x in self.sources}, [self.out, *self.residuals.values()]
        )
        beside = [self.rewrite.restored(saved, name, self.out) for name in _SAVED]
        pairs = zip(self.residuals.items(), values, strict=True)
        found = {place: keeping_p.bind(y, out, *beside) if x in self.needed else y for (place, x), y in pairs}
        return found | {place: self.rewrite.restored(saved, "out", x) for place, x in self.outputs.items()}


class _Pair:
    def __init__(
        self,
        graph: Graph,
        forward: Node,
        backward: Node,
        body: Graph,
        replays: Sequence[_Replay],
        private: set[int],
    ) -> None:
        self.graph, self.forward, self.backward, self.body, self.replays = (
            graph,
            forward,
            backward,
            body,
            replays,
        )
        self.replaced = {place for x in replays for place in x.residuals | x.outputs}
        self.dropped = private & {forward.outputs.index(backward.inputs[place]) for place in self.replaced}
        carried = nested.roles(forward)[0]
        sources = dict.fromkeys(x for replay in replays for x in replay.sources if x.constant is None)
        self.passed = {x: i for i, x in enumerate(body.inputs) if x in sources and i not in carried}
        self.stacked = [x for x in sources if x not in self.passed]

    def replace(self) -> None:
        forward, backward, graph = self.forward, self.backward, self.graph
        with forward.eqn.ctx.manager:
            outputs = graph.graft(forward, Substitute.tracing(self._forward, forward.inputs))
            kept = [x for i, x in enumerate(forward.outputs) if i not in self.dropped]
            extra = [*(forward.inputs[i] for i in self.passed.values()), *outputs[len(kept) :]]
            given = [x for place, x in enumerate(backward.inputs) if place not in self.replaced]
            substitute = Substitute.of_values(
                functools.partial(self._backward, extra), [*dict.fromkeys(given + extra)]
            )
        new = dict(zip(backward.outputs, graph.graft(backward, substitute), strict=True))
        graph.redirect(new | dict(zip(kept, outputs, strict=False)), dropped=(forward, backward))

    def _forward(self, *operands: jax.Array) -> Sequence[jax.Array]:
        kept = [i for i in range(len(self.body.results)) if i not in self.dropped]
        like = [*(x.aval for x in self.stacked), *(x.rewrite.aval for x in self.replays for _ in _SAVED)]
        self.specs = [loops.spec_of_residual(self.forward, x) for x in like]

        def call(_: Any, groups: Sequence[Sequence[Any]], __: int = 0) -> Sequence[Any]:
            self._save_results(kept)
            results = _run_in_scopes(self.body, [x for (x,) in groups])
            residuals = (x[None] if self.forward.name == "shard_map" else x for x in results[len(kept) :])
            return [*results[: len(kept)], *residuals]

        out_specs = [*(loops.out_specs(self.forward)[i] for i in kept), *self.specs]
        return loops.rebind(self.forward, [[x] for x in operands], call, out_specs=out_specs)

    def _save_results(self, kept: Sequence[int]) -> None:
        """Puts the operations in the forward body, which then returns what the replays read."""
        body, new, saved = self.body, dict[Value, Value](), list[Value]()
        for replay in self.replays:
            made = replay.rewrite.graft(body, _SAVED)
            new.update(zip(replay.rewrite.exits, made, strict=False))
            saved += made[-len(_SAVED) :]
            replay.steps = [replace(x, inputs=[*x.inputs]) for x in replay.steps]  # `redirect` changes them
        body.results = [*(body.results[i] for i in kept), *self.stacked, *saved]
        body.redirect(new)

    def _backward(self, extra: Sequence[Value], arrays: Arrays) -> Sequence[jax.Array]:
        """An array that the step has already is not passed twice, since the match goes by identity."""
        backward, own_specs = self.backward, loops.in_specs(self.backward)
        specs = [*(loops.in_specs(self.forward)[i] for i in self.passed.values()), *self.specs]
        present = {pair: place for place, pair in enumerate(zip(backward.inputs, own_specs, strict=True))}
        pairs, host = [*zip(extra, specs, strict=True)], min(self.replaced)
        added = [pair for pair in dict.fromkeys(pairs) if pair not in present and pair[1] is not loops.FIXED]
        groups = [[] if place in self.replaced else [arrays[x]] for place, x in enumerate(backward.inputs)]
        in_specs = [[] if place in self.replaced else [x] for place, x in enumerate(own_specs)]
        groups[host], in_specs[host] = [arrays[x] for x, _ in added], [spec for _, spec in added]

        def call(jaxpr: Any, groups: Sequence[Sequence[Any]], _: int = 0) -> Sequence[Any]:
            inside = dict(zip(added, groups[host], strict=True)) | {
                x: groups[i][0] for x, i in present.items() if i not in self.replaced
            }
            given = [inside.get(pair, arrays[pair[0]]) for pair in pairs]
            given[len(self.passed) :] = (
                x[0] if backward.name == "shard_map" else x for x in given[len(self.passed) :]
            )
            remaining, found = iter(given), dict[int, jax.Array]()
            sources = dict(zip([*self.passed, *self.stacked], remaining, strict=False))
            for replay in self.replays:
                constants = {x: x.constant for x in replay.sources if x.constant is not None}
                found |= replay.run(sources | constants, dict(zip(_SAVED, remaining, strict=False)))
            return internals.evaluate(
                jaxpr, *(found[i] if i in found else own[0] for i, own in enumerate(groups))
            )

        return loops.rebind(backward, groups, call, in_specs)


def _run_in_scopes(body: Graph, args: Sequence[Any]) -> list[Any]:
    """A step from an inner `accelerate` keeps its backend."""

    def scoped(node: Node) -> Callable[[Sequence[Any]], Sequence[Any]]:
        if node.scope.request == body.scope.request:
            return node.run
        return lambda arrays: enter(replace(node.scope, marks_results=False), lambda *x: node.run(x), arrays)

    return run(body.nodes, dict(zip(body.inputs, args, strict=True)), body.results, scoped)
