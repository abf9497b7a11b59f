"""`explain`: the plan of every product in a function, without running it."""

import contextlib
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params
from tabulate import tabulate

from jaxgemm._api.packed import Packed
from jaxgemm._api.tracing import split_arrays
from jaxgemm._core import weights
from jaxgemm._core.problem import Product
from jaxgemm._core.reasons import Cause, Reason
from jaxgemm._core.target import LoweringContext
from jaxgemm._dispatch import audit, registry
from jaxgemm._dispatch.plans import Plan, RegionPlan, Request, on_xla
from jaxgemm._ir.names import CONVOLUTION, LOSS, RAGGED_DOT
from jaxgemm._ir.nodes import Node, Scope
from jaxgemm._ir.scope import scope_p
from jaxgemm._jax import internals
from jaxgemm._jax.equations import name_of
from jaxgemm._ops import grouped, matmul, partitioning
from jaxgemm._ops.attention import Attend
from jaxgemm._ops.convolution import Convolution
from jaxgemm._ops.operation import Operation, plan_for, usual_promotion
from jaxgemm._passes import nested
from jaxgemm._passes.pipeline import compile_graph

_COLUMNS = ("product", "epilogue", "backend", "kernel", "fused", "reason", "config")


class Totals(NamedTuple):
    """For one call. A `scan` counts its iterations; a `while_loop` counts one, and a `cond` every branch."""

    flops: int = 0  # of all products and convolutions
    kernel_flops: int = 0  # of those that are not on XLA
    callbacks: int = 0
    bytes_copied: int = 0  # to the device of those callbacks, and back


class Region(NamedTuple):
    products: range  # as positions among the plans
    launches: int
    bytes_copied: int
    ended_by: str


class Plans(tuple[Plan, ...]):
    """A sequence of plans that prints as a table, with one row for those that are equal."""

    totals = Totals()
    regions: tuple[Region, ...] = ()
    _moves: tuple[Plan, ...] = ()  # of additions and rearrangements, for `tune`
    _unlisted: tuple[Plan, ...] = ()  # likewise, of a loss's further products

    def __repr__(self) -> str:
        if not self:
            return "No matrix products."
        rows = Counter(tuple(getattr(plan, column) for column in _COLUMNS) for plan in self)
        tables = [
            tabulate([(n, *row) for row, n in rows.items()], ("count", *_COLUMNS), disable_numparse=True)
        ]
        if self.regions:
            regions = [[number, len(x.products), *x[1:]] for number, x in enumerate(self.regions, 1)]
            tables.append(tabulate(regions, ("region", "products", "launches", "bytes copied", "ended by")))
        return "\n\n".join(tables)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plans:
    """Which kernel each matrix product in `fn(*args, **kwargs)` gets, and why, in program order.

    Nothing is run, so arguments may be `jax.ShapeDtypeStruct`s, and only for an automatic mesh is anything
    compiled. Only arrays are traced: other arguments stay static. Each plan has `backend`, `kernel`,
    `config`, `fused` and `reason`.
    """
    arrays, rebuild = split_arrays((args, kwargs), hold=Packed._is_worth_naming)

    def of_arrays(*arrays: jax.Array) -> list[Any]:
        args, kwargs = rebuild(arrays)
        return split_arrays(fn(*args, **kwargs))[0]

    jaxpr, consts = internals.as_jit_lowers(of_arrays, arrays)
    prepacked = {(x.size, x.dtype) for x in arrays if weights.is_tracked(x)}
    survey = _Survey(prepacked, functools.cache(lambda: _findings_on_shards(of_arrays, arrays)))
    context = _context_for(jaxpr, [*arrays, *consts])
    is_jitted = [eqn.primitive.name for eqn in jaxpr.eqns] == ["jit"]  # then that is the program
    for eqn in (jaxpr.eqns[0].params["jaxpr"] if is_jitted else jaxpr).eqns:
        survey.equation(eqn, context, 1)
    plans = Plans(survey.plans)
    plans.totals, plans.regions, plans._moves = survey.totals, tuple(survey.regions), tuple(survey.moves)
    plans._unlisted = tuple(survey.unlisted)
    return plans


def _findings_on_shards(function: Callable[..., Any], arrays: Sequence[Any]) -> dict[Any, Iterator[Any]]:
    """Nothing, if the mesh has no devices."""
    with partitioning.surveying() as found, contextlib.suppress(ValueError, RuntimeError, TypeError):
        jax.jit(lambda *x: function(*x)).lower(*arrays).compile()
    return {subject: itertools.cycle(own) for subject, own in found.items()}


def _context_for(jaxpr: Any, arrays: Sequence[Any]) -> LoweringContext:
    """As `jit` finds its devices: from its arrays, the current mesh, and the shardings named in its body."""
    placed = [x for x in arrays if not isinstance(x, jax.core.Tracer) and getattr(x, "sharding", None)]
    spans = (
        jax.sharding.get_abstract_mesh().size,
        _devices_in(jaxpr),
        *(x.sharding.num_devices for x in placed),
    )
    are_unlike = len(internals.local_device_kinds()) > 1
    cards = {
        y for x in placed if are_unlike and isinstance(x, jax.Array) and x.committed for y in x.devices()
    }
    return LoweringContext(devices=max(spans), purpose="explain", cards=tuple(cards))


def _devices_in(jaxpr: Any) -> int:
    spans = [1]
    for eqn in jaxpr.eqns:
        named = (x for x in jax.tree.leaves(eqn.params) if isinstance(x, jax.sharding.NamedSharding))
        spans += [sharding.mesh.size for sharding in named]
        spans += [eqn.params["mesh"].size] if eqn.primitive.name == "shard_map" else []
        spans += map(_devices_in, jaxprs_in_params(eqn.params))
    return max(spans)


@dataclass
class _Survey:
    prepacked: set[tuple[int, Any]]  # the sizes and types of the arguments that a device keeps a copy of
    on_shards: Callable[[], dict[Any, Iterator[Any]]]
    gates: dict[Any, Any] = field(default_factory=dict)  # the shards' plans that a second product awaits
    plans: list[Plan] = field(default_factory=list)
    moves: list[Plan] = field(default_factory=list)
    unlisted: list[Plan] = field(default_factory=list)
    loss: str | None = None  # the name of the last plan's, if it stands for one
    regions: list[Region] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    notes: list[Reason] = field(default_factory=list)  # about a whole function, for its first product to tell

    def equation(self, eqn: JaxprEqn, context: LoweringContext, times: int) -> None:
        if eqn.primitive is scope_p:
            with eqn.ctx.manager:
                self._scope(nested.Body(eqn.params["call_jaxpr"], eqn.params["scope"]), context, times)
        elif eqn.primitive is partitioning.partitioned_p:
            self._partitioned(eqn.params["work"].work, context, times)
        elif isinstance(op := eqn.params.get("op"), Operation):
            context = replace(context, is_offloaded=internals.is_offloaded(eqn.ctx))
            with eqn.ctx.manager:
                if isinstance(op, matmul.Gemm | Attend):
                    return self._product(plan_for(op, [x.aval for x in eqn.invars], context), times)
                self.moves.append(
                    plan_for(op, [x.aval for x in eqn.invars], replace(context, purpose="estimate"))
                )
        elif eqn.primitive.name in ("dot_general", RAGGED_DOT, CONVOLUTION):
            self._product(_left_to_xla(eqn), times)
        elif eqn.primitive.name != "pallas_call":
            for inner in (x for jaxpr in jaxprs_in_params(eqn.params) for x in jaxpr.eqns):
                nested.inside(eqn, self.equation)(inner, _inside(eqn, context), times * _iterations(eqn))

    def _partitioned(self, work: Any, context: LoweringContext, times: int) -> None:
        """A loss. Its shard's function is a scope of its own."""
        if work.subject not in self.on_shards():
            return self._product(replace(on_xla(Cause.UNKNOWN_SHARDS()), product="loss"), times)
        (collectives, traced, mesh), first = next(self.on_shards()[work.subject]), len(self.plans)

        def survey() -> None:
            for eqn in traced.eqns:
                self.equation(eqn, replace(context, devices=1), times)

        jax.make_jaxpr(survey, axis_env=mesh.shape_tuple)()
        self.plans[first] = self.plans[first]._noting(*[Cause.COLLECTIVES(collectives)] * bool(collectives))

    def _of_shard(self, plan: Plan) -> Plan:
        """Equal products may be split in different ways, and then get those in turn."""
        if plan._whole not in self.on_shards():
            return plan._noting(Cause.UNKNOWN_SHARDS())
        is_gated = plan._has(Cause.GATED)  # then two plans are about one launch
        own = self.gates.pop(plan._whole, None) if is_gated else None
        if own is None:
            own = next(self.on_shards()[plan._whole]).details
            self.gates |= {plan._whole: own} if is_gated else {}
        if not is_gated:
            return own
        is_fused, single = own._problem.gated, own._problem.without_epilogue()
        own = replace(
            own, fused=own.fused or is_fused, product=single.summary, epilogue=plan.epilogue, _problem=single
        )
        return own._noting(*[Cause.GATED()] * is_fused)

    def _scope(self, body: nested.Body, context: LoweringContext, times: int) -> None:
        scope: Scope = body.scope
        with jax.enable_x64(scope.x64), usual_promotion():
            graph = compile_graph(body.jaxpr, scope, context, body.packed)
        self.notes += graph.notes
        for node in graph.nodes:
            if not (node.composite or node.plan):
                self.equation(node.eqn, context, times)
            for found in node.composite.report() if node.composite else filter(None, [node.plan]):
                if isinstance(found, nested.Body):
                    survey = nested.inside(node.eqn, self._scope)
                    survey(found, _inside(node.eqn, context), times * _iterations(node.eqn))
                elif isinstance(found, RegionPlan):
                    self._region(found, times)
                else:
                    self._of_node(node, found, times)

    def _of_node(self, node: Node, plan: Plan, times: int) -> None:
        """The plan of a loss's first product stands for all."""
        loss = next((x.name for x in node.source.name_stack.stack if x.name.startswith(LOSS)), None)
        is_listed = loss is None or loss != self.loss
        self._product(replace(plan, product=loss.rpartition(": ")[2]) if loss and is_listed else plan, times)
        self.unlisted += [] if is_listed else [self.plans.pop()]
        self.loss = loss

    def _product(self, plan: Plan, times: int) -> None:
        self._note(plan := self._of_shard(plan) if plan._whole else plan, times)
        is_callback = any(x.runs_on_host for x in registry.named(plan.backend))
        if is_callback and isinstance(problem := plan._problem, Product):
            a, b, *others = problem.arguments
            is_kept = problem.b.layout and not plan._has(Cause.UPLOADED)
            self._callback(plan, [a, *([] if is_kept else [b]), *others, *problem.results], times)

    def _region(self, region: RegionPlan, times: int) -> None:
        first, where = len(self.plans), Cause.IN_REGION(len(self.regions) + 1)
        for plan in region.plans:
            self._note(replace(plan, _reasons=(where, *plan._reasons)), times)
        copied = self._callback(region.plans[0], region.crossing, times)
        self.regions.append(Region(range(first, len(self.plans)), region.launches, copied, region.ended_by))

    def _note(self, plan: Plan, times: int) -> None:
        self.plans.append(plan._noting(*audit.skipped_for(plan), *self.notes))
        self.notes = []
        flops = times * (plan._flops or (plan._problem.flops if plan._problem else 0))
        self._add(Totals(flops, flops * (plan.backend != registry.XLA)))

    def _callback(self, plan: Plan, arrays: Sequence[Any], times: int) -> int:
        moved = (x for x in arrays if (x.size, x.dtype) not in self.prepacked)
        copied = (
            sum(x.size * x.dtype.itemsize for x in moved)
            * registry.open_backend(plan.backend).copies_operands
        )
        self._add(Totals(callbacks=times, bytes_copied=times * copied))
        return copied

    def _add(self, more: Totals) -> None:
        self.totals = Totals(*map(operator.add, self.totals, more))


def _inside(eqn: JaxprEqn, context: LoweringContext) -> LoweringContext:
    return replace(context, devices=1) if eqn.primitive.name == "shard_map" else context


def _iterations(eqn: JaxprEqn) -> int:
    length = eqn.params["length"] if eqn.primitive.name == "scan" else 1
    return 1 if jax.export.is_symbolic_dim(length) else length


def _left_to_xla(eqn: Any) -> Plan:
    name, avals = eqn.primitive.name, [x.aval for x in (*eqn.invars, *eqn.outvars)]
    unknown = name_of(eqn) if name_of(eqn) != name else None
    if name == CONVOLUTION:
        return Convolution.of(eqn).describing(
            on_xla(Cause.NOT_COVERED(unknown) if unknown else Cause.OUT_OF_REACH())
        )
    kind = grouped if name == RAGGED_DOT else matmul
    found = kind.from_equation(eqn.params, avals, Request())
    why = found if isinstance(found, str) else unknown
    product, flops = kind.describe_equation(eqn.params, avals)
    return replace(
        on_xla(Cause.NOT_COVERED(why) if why else Cause.OUT_OF_REACH()), product=product, _flops=flops
    )
