"""Lets the kernels for a few rows apply rotary positions to q and k, and store k and v into their cache.

A rotation is found by what it does, however it is spelled: it is linear, and each element of its result comes
from the same place and from one partner. Its weights are what it makes of zeros and ones. All layers have the
same weights and the same places in their caches, so XLA works those out once for a token.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.groups import as_int32
from jaxgemm._core.problem import F32, HALF_TYPES, INT32
from jaxgemm._core.reasons import Cause
from jaxgemm._core.tails import Placing
from jaxgemm._dispatch import registry
from jaxgemm._ir.graph import Graph, steps_before
from jaxgemm._ir.names import ATTENTION, CAST, IDENTITIES, MOVES, UPDATES
from jaxgemm._ir.nodes import Node, Value
from jaxgemm._passes.calls import Call, calls_of, launch

_FLOATS = F32, *HALF_TYPES
_MOST_STEPS = 32


def fuse_tails(graph: Graph) -> Graph:
    for node in graph.nodes:
        calls = calls_of(node)
        if not calls or not all(x.is_on_a_kernel and x.is_ordinary for x in calls):
            continue
        plans: Any = [x.fusion.op.planned for x in calls]
        with node.eqn.ctx.manager:
            backend = registry.open_backend(plans[0].backend, graph.context.target())
        problems = [x._problem for x in plans]
        takes = map(backend.takes_placing, problems, (x.config for x in plans))
        found = [_steps_after(x) if is_taken else None for x, is_taken in zip(calls, takes, strict=True)]
        if any(found) and (config := backend.shared_config(problems, max(x.partner for x in found if x))):
            launch(graph, [_with(call, steps, config) for call, steps in zip(calls, found, strict=True)])
    return graph.commit()


def _with(call: Call, steps: "_Steps | None", config: Any) -> Call:
    op, stored, plans = call.fusion.op, call.fusion.stored, [replace(x, config=config) for x in call.plans]
    if steps:
        stored = {steps.update.outputs[0] if steps.update else steps.end: stored[steps.start]}
        causes = [Cause.ROTATED()] * bool(steps.partner) + [Cause.INTO_CACHE()] * bool(steps.update)
        plans = [x._noting(*causes) for x in plans]
    op = replace(op, planned=op.planned and replace(op.planned, config=config))
    return replace(call, fusion=replace(call.fusion, op=op, stored=stored), plans=plans, tail=steps)


@dataclass
class _Steps:
    """From a kernel's result to `end`, which an update may put into a cache."""

    start: Value
    end: Value
    nodes: Sequence[Node]
    partner: int
    update: Node | None

    def __post_init__(self) -> None:
        self.nodes = [replace(x, outputs=[*x.outputs]) for x in self.nodes]  # the graph's lose `end`

    @property
    def read(self) -> list[Value]:
        made = {self.start, *(x for node in self.nodes for x in node.outputs)}
        nodes = [*self.nodes, *filter(None, [self.update])]
        return [*dict.fromkeys(x for node in nodes for x in node.inputs if x not in made)]

    def operand(self, given: Sequence[jax.Array]) -> Placing:
        arrays = dict(zip(self.read, map(jnp.asarray, given), strict=True))
        tail = Placing(self.end.aval.dtype, self.partner)
        if self.partner:
            is_first = lax.iota(INT32, self.start.aval.size) & self.partner == 0
            first, second = (self._applied(arrays, x.astype(F32)) for x in (is_first, ~is_first))
            tail = replace(
                tail, weights=(jnp.where(is_first, first, second), jnp.where(is_first, second, first))
            )
        return replace(tail, cache=_places(self.update, arrays)) if self.update else tail

    def _applied(self, given: Mapping[Value, jax.Array], x: jax.Array) -> jax.Array:
        """In f32 throughout."""
        arrays = {**given, self.start: x.reshape(self.start.aval.shape)}
        for node in self.nodes:
            args = [arrays[x].astype(F32) for x in node.inputs]
            arrays.update(zip(node.outputs, args if node.name == CAST else node.bind(args), strict=True))
        return arrays[self.end].reshape(-1)


def _steps_after(call: Call) -> _Steps | None:
    start, *others = call.fusion.stored
    op = call.fusion.op
    if (
        others
        or op.epilogue.gated
        or op.epilogue.parts
        or not call.stores_in_order
        or start.aval.dtype not in _FLOATS
    ):
        return None
    columns = call.problem.n if call.problem else 0
    for end, partner in reversed([*_candidates(start, call.node)]):
        nodes, _ = steps_before([end], lambda x: x is not start and x.last_product >= call.node.position)
        inner = (x for x in (start, *(x for node in nodes for x in node.outputs)) if x is not end)
        if any(x.is_result or not {*x.users} <= {*nodes} for x in inner) or columns % (2 * partner or 1):
            continue
        if not partner and any(x.name not in (CAST, *IDENTITIES, *MOVES) for x in nodes):
            continue
        if (update := _update_by(end, call.node)) or partner:
            return _Steps(start, end, nodes, partner, update)
    return None


class _Sources(NamedTuple):
    """For each element of a value, the places in the kernel's result that it comes from."""

    first: np.ndarray
    last: np.ndarray


def _candidates(start: Value, kernel: Node) -> Iterator[tuple[Value, int]]:
    """The result itself and its rotations, in program order, each with its partners' distance or 0."""
    places = np.arange(start.aval.size)
    known, waiting = {start: _Sources(*[places.reshape(start.aval.shape)] * 2)}, {*start.users}
    yield start, 0
    while waiting and len(known) < _MOST_STEPS:
        waiting.remove(node := min(waiting, key=lambda x: x.position))
        is_ready = all(x in known or x.last_product < kernel.position for x in node.inputs)
        for x, (first, last) in zip(node.outputs, _step(node, known) if is_ready else (), strict=False):
            known[x], partner = _Sources(first, last), int(last.flat[0])
            waiting.update(x.users)
            if partner.bit_count() <= 1 and all(
                np.array_equal(y.ravel(), z)
                for y, z in ((first, places & ~partner), (last, places | partner))
            ):
                yield x, partner


def _step(node: Node, known: Mapping[Value, _Sources]) -> Sequence[_Sources]:
    """Nothing, unless it is linear and no element comes from more than two."""
    own = [known[x] for x in node.inputs if x in known]
    if node.composite or not all(x.is_plain and x.aval.dtype in _FLOATS for x in node.outputs):
        return ()
    if node.name in ("mul", "neg", CAST, *IDENTITIES) and len(own) == 1:
        return own if own[0].first.shape == node.outputs[0].aval.shape else ()
    if len(own) < len(node.inputs):
        return ()
    if node.name in ("add", "sub"):
        parts = np.broadcast_arrays(*own[0], *own[1])
        first, last = np.min(parts, 0), np.max(parts, 0)
        return [_Sources(first, last)] * all(((x == first) | (x == last)).all() for x in parts)
    return [*map(_Sources, *(_moved(node, x) for x in zip(*own, strict=True)))]


def _moved(node: Node, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    x, params = arrays[0], node.params
    match "reshape" if node.only_reshapes else node.name:
        case "reshape" if node.only_reshapes:
            return [x.reshape(node.outputs[0].aval.shape)]
        case "transpose":
            return [x.transpose(params["permutation"])]
        case "rev":
            return [np.flip(x, params["dimensions"])]
        case "slice":
            strides = params["strides"] or [1] * x.ndim
            return [x[*map(slice, params["start_indices"], params["limit_indices"], strides)]]
        case "split":
            return np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"])
        case "unstack":
            return [*np.moveaxis(x, params["axis"], 0)]
        case "concatenate":
            return [np.concatenate(arrays, params["dimension"])]
        case "stack":
            return [np.stack(arrays, params["axis"])]
    return ()


def _update_by(x: Value, kernel: Node) -> Node | None:
    """If x only goes into a cache that an attention kernel reads. So XLA leaves that in its own order."""
    if x.is_result or len(x.users) != 1 or (node := x.users[0]).name not in UPDATES:
        return None
    is_scatter, cache = node.name == "scatter", node.outputs[0]
    others = [y for i, y in enumerate(node.inputs) if i != 1 + is_scatter]
    if is_scatter and node.params["mode"] not in (
        lax.GatherScatterMode.FILL_OR_DROP,
        lax.GatherScatterMode.CLIP,
    ):
        return None
    fits = cache.is_plain and cache.aval.size // _layers(node) < 2**31
    return (
        node
        if fits and all(y.last_product < kernel.position for y in others) and _is_attended(cache)
        else None
    )


def _is_attended(x: Value) -> bool:
    return any(y.name == ATTENTION or (y.only_reshapes and _is_attended(y.outputs[0])) for y in x.users)


def _layers(update: Node) -> int:
    """If it sets a part of one layer of a stack: how many there are."""
    cache, part = (x.aval.shape for x in update.inputs[:2])
    return cache[0] if update.name != "scatter" and part[:1] == (1,) else 1


def _places(update: Node, arrays: Mapping[Value, jax.Array]) -> tuple[jax.Array, ...]:
    """As `Placing.cache`. Reading from an iota follows the update's own rules for indices out of bounds."""
    cache, layers = arrays[update.inputs[0]], _layers(update)
    shape = (cache.shape[0] // layers, *cache.shape[1:])
    iota, layer = lax.iota(INT32, cache.size // layers).reshape(shape), jnp.int32(0)
    if update.name == "scatter":
        numbers, part = update.params["dimension_numbers"], update.inputs[2].aval.shape
        window, absent = iter(part[i] for i in numbers[0]), {*numbers[1], *numbers[3]}
        sizes = [1 if axis in absent else next(window) for axis in range(cache.ndim)]
        places = lax.gather(
            iota,
            arrays[update.inputs[1]],
            lax.GatherDimensionNumbers(*numbers),
            sizes,
            mode=update.params["mode"],
            fill_value=-1,
        )
    else:
        starts = [arrays[x] for x in update.inputs[2:]]
        if layers > 1:
            layer, starts[0] = as_int32(starts[0]), jnp.zeros((), starts[0].dtype)
        places = lax.dynamic_slice(iota, starts, update.inputs[1].aval.shape, allow_negative_indices=False)
    return cache.reshape(layers, -1), layer.reshape(1), places.reshape(-1)
