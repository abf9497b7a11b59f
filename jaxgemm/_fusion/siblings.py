"""Gives products that follow each other one launch: a gate's two, and independent ones such as q, k and v.

A launch takes the place of its first product. It reads nothing that waits for that one, so no two launches
can wait for each other.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from jaxgemm._core.problem import MAX_INPUTS, MAX_RESULTS, Product
from jaxgemm._core.target import Site
from jaxgemm._fusion import in_place
from jaxgemm._fusion.calls import Call
from jaxgemm._fusion.epilogue import Fusion
from jaxgemm._fusion.graph import Node, Value
from jaxgemm._fusion.operands import Leaf
from jaxgemm._fusion.translate import CAST, Term, Translator
from jaxgemm._planning import planner
from jaxgemm._planning.planner import Plan
from jaxgemm._primitives.product import Axes, Epilogue, Gemm

_MOST_SIDE_BY_SIDE = 3  # each has its own code in the kernel
Readers = Callable[[Value], Sequence[Node]]


def launches(calls: Sequence[Call], readers: Readers, site: Site) -> Iterator[list[Call]]:
    """Those that compute several products. `calls` are in program order."""
    gated: list[Call] = []
    for call in calls:
        if gated and (both := _gated(gated[-1], call, readers, site)):
            gated[-1] = both
        else:
            gated.append(call)
    while gated:
        options = (_side_by_side(gated[:count], site) for count in range(_MOST_SIDE_BY_SIDE, 1, -1))
        launch = next(filter(None, options), gated[:1])
        del gated[: len(launch)]
        if len(launch) > 1 or len(launch[0].nodes) > 1:
            yield launch


def described(plan: Plan, call: Call, launch: Sequence[Call]) -> Plan:
    """A product's own plan, with the kernel that it shares. `tune` goes on timing it alone."""
    shared, count = call.fusion.op.decided or plan, sum(len(x.nodes) for x in launch)
    notes = [plan.reason if plan.backend == shared.backend else "", f"in one launch of {count} products"]
    notes += ["with two accumulators for the gate"] * (len(call.nodes) > 1)
    reason = "; ".join(filter(None, notes))
    return replace(plan, backend=shared.backend, kernel=shared.kernel, config=shared.config, reason=reason)


def _is_ordinary(call: Call) -> bool:
    """Its operands go to a kernel as they are, with a config that nobody asked for."""
    op, problem = call.fusion.op, _problem(call)
    is_special = op.request.config or op.a_packing or op.b_packing or op.weak_type
    if type(op) is not Gemm or is_special or problem is None:
        return False
    is_expanded = sum(bool(x.quantized) for x in call.factors[:2]) != problem.is_quantized
    return not is_expanded and all(map(in_place.is_plain, (*call.fusion.stored, *call.read)))


def _problem(call: Call) -> Product | None:
    problem = call.fusion.op.decided and call.fusion.op.decided._problem
    return problem if isinstance(problem, Product) else None


def _is_on_a_kernel(call: Call) -> bool:
    return call.fusion.op.decided is not None and call.fusion.op.decided.backend == "pallas"


def _can_start_together(calls: Sequence[Call]) -> bool:
    nodes = [node for call in calls for node in call.nodes]
    settings = {(x.eqn.ctx, x.outputs[0].aval.manual_axis_type) for x in nodes}
    reads = in_place.sources([x for call in calls for x in call.read])
    return len(settings) == 1 and all(x.last_product < nodes[0].position for x in reads)


def _side_by_side(calls: Sequence[Call], site: Site) -> list[Call] | None:
    problems = [x for call in calls if _is_on_a_kernel(call) and _is_ordinary(call) and (x := _problem(call))]
    alike = {(x.batch, x.m, x.k, x.dtype) for x in problems}
    if not 1 < len(problems) == len(calls) or len(alike) > 1 or not _can_start_together(calls):
        return None
    with calls[0].nodes[0].eqn.ctx.manager:
        config = planner.open_backend("pallas", site.target()).shared_config(problems)
    if config is None:
        return None
    ops = [call.fusion.op for call in calls]
    shared = (replace(op, decided=op.decided and replace(op.decided, config=config)) for op in ops)
    return list(map(_with, calls, shared))


def _with(call: Call, op: Gemm) -> Call:
    return replace(call, fusion=replace(call.fusion, op=op))


# Gates.


def _gated(gate: Call, call: Call, readers: Readers, site: Site) -> Call | None:
    """One call with two accumulators, if `call`'s epilogue reads what `gate` stores, element by element."""
    if len(gate.nodes) > 1 or not (_is_on_a_kernel(call) and _is_ordinary(gate) and _is_ordinary(call)):
        return None
    if not _is_same(gate.factors[0].value, call.factors[0].value):  # the weights may come first
        gate, call = _commuted(gate), _commuted(call)
    if not _is_same(gate.factors[0].value, call.factors[0].value) or _form(gate) != _form(call):
        return None
    if (fusion := _fused(gate.fusion, call.fusion, lambda x: _is_read_beside(x, call, readers))) is None:
        return None
    both = Call(gate.nodes + call.nodes, fusion, [*call.factors, gate.factors[1]], call.dtype)
    if not _can_start_together([both]):
        return None
    with call.nodes[0].eqn.ctx.manager:
        fusion.op = replace(fusion.op, decided=both.plan(site))
    return both if _is_on_a_kernel(both) else None


def _is_same(x: Value, y: Value) -> bool:
    """Each layer may cast or reshape the rows for itself."""
    if x is y or not (x.maker and y.maker) or x.kernel or y.kernel:
        return x is y
    is_alike = x.aval == y.aval and all(z.name == CAST or z.only_reshapes for z in (x.maker, y.maker))
    return is_alike and _is_same(x.maker.inputs[0], y.maker.inputs[0])


def _commuted(call: Call) -> Call:
    return replace(_with(call, call.fusion.op.commuted()), factors=call.factors[::-1])


def _form(call: Call) -> object:
    op, avals = call.fusion.op, [[*x.avals(call.dtype)] for x in call.factors]
    return avals, op.factors, sorted(op.out), op.precision, op.half_sums, op.request.backend


def _is_read_beside(x: Value, call: Call, readers: Readers) -> bool:
    others = (node for node in readers(x) if node not in call.nodes)
    return x.is_result or any(
        not node.only_reshapes or _is_read_beside(node.outputs[0], call, readers) for node in others
    )


def _fused(gate: Fusion, own: Fusion, is_kept: Callable[[Value], bool]) -> Fusion | None:
    """The gate's program, and then the other on its results, rounded as if they had been stored."""
    handed = {leaf: index for leaf in own.inputs if (index := _result_behind(leaf, gate)) is not None}
    leaves = list(dict.fromkeys(x for x in (*gate.inputs, *own.inputs) if x not in handed))
    if not handed or len(leaves) >= MAX_INPUTS or gate.op.parts or own.op.parts:
        return None
    builder, first, second = Translator(), gate.op.epilogue, own.op.epilogue
    *positions, gate_sums = map(builder.input, range(len(leaves) + 1))
    read = dict(zip(leaves, positions, strict=True))
    earlier = builder.copy(first.program, [read[x] for x in gate.inputs], gate_sums)
    for leaf, index in handed.items():
        read[leaf] = builder.read(Term.of_type(earlier[index], first.result_dtypes[index]), exactly=True)
    later = builder.copy(second.program, [read[x] for x in own.inputs])

    kept = {x: place for x, place in gate.stored.items() if is_kept(x)}
    indices = sorted({index for index, _ in kept.values()})
    dtypes = (*second.result_dtypes, *(first.result_dtypes[i] for i in indices))
    if len(dtypes) > MAX_RESULTS:
        return None
    program = builder.finish(*later, *(earlier[i] for i in indices))
    op = replace(
        own.op,
        axes=Axes(*own.op.axes[:2]),
        fused=Epilogue(program, tuple(x.labels for x in leaves), dtypes, second.name),
        gated=True,
        decided=None,
    )
    stored = {x: (len(later) + indices.index(index), frame) for x, (index, frame) in kept.items()}
    return Fusion(op, leaves, stored | own.stored)


def _result_behind(leaf: Leaf, gate: Fusion) -> int | None:
    """If each of the leaf's elements is the gate's in the same place: which of its results."""
    if (x := leaf.value.before_reshapes) not in gate.stored:
        return None
    index, frame = gate.stored[x]
    return index if tuple(label for label in frame.order if label in leaf.labels) == leaf.labels else None
