"""Gives products that follow each other one launch: a gate's two, and independent ones such as q, k and v.

A launch takes the place of its first product. It reads nothing that waits for that one, so no two launches
can wait for each other.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxgemm._core.problem import MAX_INPUTS, MAX_RESULTS
from jaxgemm._core.reasons import Cause
from jaxgemm._core.target import LoweringContext
from jaxgemm._dispatch import registry
from jaxgemm._dispatch.plans import Plan
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import CAST
from jaxgemm._ir.nodes import Node, Value
from jaxgemm._ir.translate import Term, Translator
from jaxgemm._ops.matmul import Epilogue, Gemm
from jaxgemm._passes.calls import Call, calls_of, launch
from jaxgemm._passes.epilogue import Fusion
from jaxgemm._passes.operands import Leaf

_MOST_HORIZONTAL = 3  # each has its own code in the kernel


def share_launches(graph: Graph) -> Graph:
    calls: list[Call] = []
    for call in (x for node in graph.nodes for x in ([node.candidate] if node.candidate else calls_of(node))):
        if calls and (both := _gated(calls[-1], call, graph.context)):
            calls[-1] = both
        else:
            calls.append(call)
    while calls:
        options = (_horizontal(calls[:count], graph.context) for count in range(_MOST_HORIZONTAL, 1, -1))
        shared = next(filter(None, options), calls[:1])
        del calls[: len(shared)]
        if (count := sum(len(x.plans) for x in shared)) > 1:
            launch(
                graph, [replace(x, plans=[_described(plan, x, count) for plan in x.plans]) for x in shared]
            )
    return graph.commit()


def _described(plan: Plan, call: Call, count: int) -> Plan:
    """A product's own plan, with the kernel that it shares. `tune` goes on timing it alone."""
    shared = call.fusion.op.planned or plan
    own = plan._reasons if plan.backend == shared.backend else ()
    reasons = *own, Cause.SHARED_LAUNCH(count), *[Cause.GATED()] * call.fusion.op.epilogue.gated
    return replace(
        plan,
        backend=shared.backend,
        kernel=shared.kernel,
        config=shared.config,
        _reasons=reasons,
        _whole=shared._whole,
    )


def _can_start_together(nodes: Sequence[Node], inputs: Sequence[Value]) -> bool:
    settings = {(x.eqn.ctx, x.outputs[0].aval.manual_axis_type) for x in nodes}
    return len(settings) == 1 and all(x.last_product < nodes[0].position for x in inputs)


def _horizontal(calls: Sequence[Call], context: LoweringContext) -> list[Call] | None:
    problems = [x for call in calls if call.is_on_a_kernel and call.is_ordinary and (x := call.problem)]
    alike, inputs = (
        {(x.batch, x.m, x.k, x.dtype) for x in problems},
        [x for call in calls for x in call.inputs],
    )
    if not 1 < len(problems) == len(calls) or len(alike) > 1:
        return None
    if not _can_start_together([x.node for x in calls], inputs):
        return None
    with calls[0].node.eqn.ctx.manager:
        config = registry.open_backend(calls[0].plans[-1].backend, context.target()).shared_config(problems)
    if config is None:
        return None
    ops = [call.fusion.op for call in calls]
    shared = (replace(op, planned=op.planned and replace(op.planned, config=config)) for op in ops)
    return list(map(_with, calls, shared))


def _with(call: Call, op: Gemm) -> Call:
    return replace(call, fusion=replace(call.fusion, op=op))


# Gates.


def _gated(gate: Call, call: Call, context: LoweringContext) -> Call | None:
    """One call with two accumulators, if `call`'s epilogue reads what `gate` stores, element by element."""
    if len(gate.plans) > 1 or not (call.is_on_a_kernel and gate.is_ordinary and call.is_ordinary):
        return None
    if not _is_same(gate.factors[0].value, call.factors[0].value):  # the weights may come first
        gate, call = _commuted(gate), _commuted(call)
    if not _is_same(gate.factors[0].value, call.factors[0].value) or _form(gate) != _form(call):
        return None
    if (fusion := _fused(gate.fusion, call.fusion, lambda x: _is_read_beside(x, call.node))) is None:
        return None
    both = Call(
        gate.node,
        call.written,
        call.bare,
        fusion,
        [*call.factors, gate.factors[1]],
        call.dtype,
        gate.plans + call.plans,
    )
    if not _can_start_together([gate.node, call.node], both.inputs):
        return None
    fusion.op = replace(fusion.op, request=replace(fusion.op.request, backend=call.plans[0].backend))
    with call.node.eqn.ctx.manager:
        fusion.op = replace(fusion.op, planned=both.plan(context))
    return both if both.is_on_a_kernel else None


def _is_same(x: Value, y: Value) -> bool:
    """Each layer may cast or reshape the rows for itself."""
    if x is y or not (x.producer and y.producer):
        return x is y
    is_alike = x.aval == y.aval and all(z.name == CAST or z.only_reshapes for z in (x.producer, y.producer))
    return is_alike and _is_same(x.producer.inputs[0], y.producer.inputs[0])


def _commuted(call: Call) -> Call:
    op, bare = (x.with_factors(x.factors[::-1]) for x in (call.fusion.op, call.bare))
    return replace(_with(call, op), bare=bare, factors=call.factors[::-1])


def _form(call: Call) -> object:
    op, avals = call.fusion.op, [[*x.avals(call.dtype)] for x in call.factors]
    return (
        avals,
        [x[:3] for x in op.factors],
        sorted(op.out),
        op.precision,
        op.f16_accumulation,
        op.request.backend,
    )


def _is_read_beside(x: Value, launch: Node) -> bool:
    others = (node for node in x.users if node is not launch)
    return x.is_result or any(not y.only_reshapes or _is_read_beside(y.outputs[0], launch) for y in others)


def _fused(gate: Fusion, own: Fusion, is_kept: Callable[[Value], bool]) -> Fusion | None:
    """The gate's program, and then the other on its results, rounded as if they had been stored."""
    handed = {leaf: index for leaf in own.inputs if (index := _result_behind(leaf, gate)) is not None}
    leaves = list(dict.fromkeys(x for x in (*gate.inputs, *own.inputs) if x not in handed))
    if not handed or len(leaves) >= MAX_INPUTS or gate.op.epilogue.parts or own.op.epilogue.parts:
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
    epilogue = Epilogue(program, tuple(x.labels for x in leaves), dtypes, second.name, gated=True)
    op = replace(own.op, after=epilogue, planned=None)
    stored = {x: (len(later) + indices.index(index), frame) for x, (index, frame) in kept.items()}
    return Fusion(op, leaves, stored | own.stored, own.constraint or gate.constraint)


def _result_behind(leaf: Leaf, gate: Fusion) -> int | None:
    """If each of the leaf's elements is the gate's in the same place: which of its results."""
    if (x := leaf.value.before_reshapes) not in gate.stored:
        return None
    index, frame = gate.stored[x]
    return index if tuple(label for label in frame.order if label in leaf.labels) == leaf.labels else None
