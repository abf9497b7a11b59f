"""`explain`: the plan of every product in a function, without running it."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval as pe
from tabulate import tabulate

from jaxgemm._api.packed import Packed
from jaxgemm._core import weights
from jaxgemm._core.equations import name_of
from jaxgemm._core.jax_compat import is_offloaded, local_device_kinds
from jaxgemm._core.problem import Product
from jaxgemm._core.target import Site
from jaxgemm._fusion import nested, regions
from jaxgemm._fusion.decomposition import describe_convolution
from jaxgemm._fusion.graph import CONVOLUTION, OWN_PRODUCTS, RAGGED_DOT, Graph, Scope
from jaxgemm._fusion.scope import scope_p
from jaxgemm._planning import audit, planner, records
from jaxgemm._planning.coverage import beyond_grouped_kernels, beyond_kernels
from jaxgemm._planning.planner import Plan, RegionPlan
from jaxgemm._primitives.grouped import label_ragged_dot
from jaxgemm._primitives.operation import plan_for
from jaxgemm._transforms.tracing import split_arrays

_COLUMNS = ("product", "epilogue", "backend", "kernel", "fused", "reason", "config")
_OUT_OF_REACH = "a plain JAX product, out of the reach of `accelerate`"


class Totals(NamedTuple):
    """For one call. A `scan` counts its trips; a `while_loop` counts one, and a `cond` every branch."""

    flops: int = 0  # of all products and convolutions
    kernel_flops: int = 0  # of those that are not on XLA
    callbacks: int = 0
    bytes_copied: int = 0  # to the OpenCL device and back


class Region(NamedTuple):
    products: range  # as positions among the plans
    launches: int
    bytes_copied: int
    ended_by: str


class Plans(tuple[Plan, ...]):
    """A sequence of plans that prints as a table."""

    totals = Totals()
    regions: tuple[Region, ...] = ()

    def __repr__(self) -> str:
        if not self:
            return "No matrix products."
        rows = [[getattr(plan, column) for column in _COLUMNS] for plan in self]
        tables = [tabulate(rows, _COLUMNS, disable_numparse=True)]
        if self.regions:
            rows = [[number, len(x.products), *x[1:]] for number, x in enumerate(self.regions, 1)]
            tables.append(tabulate(rows, ("region", "products", "launches", "bytes copied", "ended by")))
        return "\n\n".join(tables)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plans:
    """Which kernel each matrix product in `fn(*args, **kwargs)` gets, and why, in program order.

    Nothing is compiled or run, so arguments may be `jax.ShapeDtypeStruct`s. Only arrays are traced: other
    arguments stay static. Each plan has `backend`, `kernel`, `config`, `fused` and `reason`.
    """
    arrays, rebuild = split_arrays((args, kwargs), hold=Packed._is_worth_naming)

    def of_arrays(*arrays: jax.Array) -> list[Any]:
        args, kwargs = rebuild(arrays)
        return split_arrays(fn(*args, **kwargs))[0]

    traced = jax.make_jaxpr(of_arrays)(*arrays).jaxpr
    live, *_ = pe.dce_jaxpr_consts(traced, [True] * len(traced.outvars))  # as `jit` would
    prepacked = {(x.size, x.dtype) for x in arrays if weights.is_tracked(x)}
    placed = (x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    cards = {y for x in placed if x.committed and len(local_device_kinds()) > 1 for y in x.devices()}
    survey = _Survey(Site(devices=_devices_in(live), purpose="explain", cards=tuple(cards)), prepacked)
    is_jitted = [eqn.primitive.name for eqn in live.eqns] == ["jit"]  # then that is the program
    for eqn in (live.eqns[0].params["jaxpr"] if is_jitted else live).eqns:
        survey.equation(eqn, 1, is_outermost=True)
    plans = Plans(survey.plans)
    plans.totals, plans.regions = survey.totals, tuple(survey.regions)
    return plans


@dataclass
class _Survey:
    site: Site
    prepacked: set[tuple[int, Any]]  # the sizes and types of the arguments that a device keeps a copy of
    plans: list[Plan] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    skipped: list[str] = field(
        default_factory=list
    )  # a whole function's records, for its first product to tell

    def equation(self, eqn: JaxprEqn, trips: int, *, is_outermost: bool = False) -> None:
        if eqn.primitive is scope_p:
            scope = replace(eqn.params["scope"], is_outermost=is_outermost)
            self._scope(eqn.params["call_jaxpr"], scope, (), trips)
        elif eqn.primitive.name in OWN_PRODUCTS:
            site = replace(self.site, is_offloaded=is_offloaded(eqn.ctx))
            with eqn.ctx.manager:
                self._product(plan_for(eqn.params["op"], [x.aval for x in eqn.invars], site), trips)
        elif eqn.primitive.name == "dot_general":
            self._product(_left_to_xla(eqn), trips)
        elif eqn.primitive.name == RAGGED_DOT:
            self._product(_groups_left_to_xla(eqn), trips)
        elif eqn.primitive.name == CONVOLUTION:
            product, flops = describe_convolution(eqn)
            self._product(replace(planner.on_xla(_OUT_OF_REACH), product=product, _flops=flops), trips)
        elif eqn.primitive.name != "pallas_call":
            for inner in (x for jaxpr in jaxprs_in_params(eqn.params) for x in jaxpr.eqns):
                self.equation(inner, trips * _trips(eqn))

    def _scope(self, jaxpr: Any, scope: Scope, packed: nested.Unpackings, trips: int) -> None:
        if scope.request and not scope.request.backend and records.every_record():
            self.skipped = audit.skipped_for_function(regions.digest(Graph(jaxpr, scope, folds=True)))
        for found in regions.rewrite(jaxpr, scope, self.site, packed).found():
            if isinstance(found, RegionPlan):
                self._region(found, trips)
            elif isinstance(found, Plan):
                self._product(found, trips)
            elif nested.is_entered(found):
                for body, unpackings in nested.bodies(found):
                    self._scope(body, nested.inner_scope(found), unpackings, trips * _trips(found.eqn))
            else:
                self.equation(found.eqn, trips)

    def _product(self, plan: Plan, trips: int) -> None:
        self._note(plan, trips)
        if plan.backend == "opencl" and isinstance(problem := plan._problem, Product):
            a, b, *others = problem.arguments
            is_kept = problem.b.layout and "uploaded at every call" not in plan.reason
            self._call([a, *([] if is_kept else [b]), *others, *problem.results], trips)

    def _region(self, region: RegionPlan, trips: int) -> None:
        first, where = len(self.plans), f"in region {len(self.regions) + 1}"
        for plan in region.plans:
            self._note(replace(plan, reason="; ".join(filter(None, (where, plan.reason)))), trips)
        copied = self._call(region.crossing, trips)
        self.regions.append(Region(range(first, len(self.plans)), region.launches, copied, region.ended_by))

    def _note(self, plan: Plan, trips: int) -> None:
        self.plans.append(
            replace(plan, reason="; ".join([plan.reason, *audit.skipped_for(plan), *self.skipped]))
        )
        self.skipped = []
        flops = trips * (plan._problem.flops if isinstance(plan._problem, Product) else plan._flops)
        self._add(Totals(flops, flops * (plan.backend != "xla")))

    def _call(self, arrays: Sequence[Any], trips: int) -> int:
        moved = (x for x in arrays if (x.size, x.dtype) not in self.prepacked)
        copied = (
            sum(x.size * x.dtype.itemsize for x in moved) * planner.open_backend("opencl").copies_operands
        )
        self._add(Totals(callbacks=trips, bytes_copied=trips * copied))
        return copied

    def _add(self, more: Totals) -> None:
        self.totals = Totals(*map(operator.add, self.totals, more))


def _trips(eqn: JaxprEqn) -> int:
    length = eqn.params["length"] if eqn.primitive.name == "scan" else 1
    return 1 if jax.export.is_symbolic_dim(length) else length


def _devices_in(jaxpr: Any) -> int:
    """How many devices the shardings that are named anywhere in a computation span."""
    spans = [1]
    for eqn in jaxpr.eqns:
        named = (x for x in jax.tree.leaves(eqn.params) if isinstance(x, jax.sharding.NamedSharding))
        spans += [sharding.mesh.size for sharding in named]
        spans += map(_devices_in, jaxprs_in_params(eqn.params))
    return max(spans)


def _left_to_xla(eqn: Any) -> Plan:
    a, b, out = (x.aval for x in (*eqn.invars, *eqn.outvars))
    why = beyond_kernels(a, b, out.dtype, eqn.params)
    why = why or (name_of(eqn) if name_of(eqn) != eqn.primitive.name else None)
    reason = f"no kernel covers {why}" if why else _OUT_OF_REACH
    (a_summed, b_summed), (a_batch, b_batch) = eqn.params["dimension_numbers"]

    def size(x: Any, axes: Any) -> int:
        return math.prod(x.shape[axis] for axis in axes)

    m = size(a, set(range(a.ndim)) - {*a_summed, *a_batch})
    n = size(b, set(range(b.ndim)) - {*b_summed, *b_batch})
    batch = f"{size(a, a_batch)} x " if a_batch else ""
    k = size(a, a_summed)
    return replace(planner.on_xla(reason), product=f"{batch}{m}x{n}x{k} {a.dtype}", _flops=2 * out.size * k)


def _groups_left_to_xla(eqn: Any) -> Plan:
    a, b, sizes, out = (x.aval for x in (*eqn.invars, *eqn.outvars))
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    why = beyond_grouped_kernels(a, b, out.dtype, eqn.params)
    if not (why or label_ragged_dot(a, b, sizes, numbers)):
        why = "groups along a batch axis, or with several axes for m, n or k"
    (_, summed), (_, batch) = numbers.dot_dimension_numbers
    others = *summed, *batch, *numbers.rhs_group_dimensions
    n = math.prod(size for axis, size in enumerate(b.shape) if axis not in others)
    product = f"{a.shape} by {b.shape} {a.dtype}, in {sizes.shape[-1]} groups"
    reason = f"no kernel covers {why}" if why else _OUT_OF_REACH
    return replace(planner.on_xla(reason), product=product, _flops=2 * a.size * n)
