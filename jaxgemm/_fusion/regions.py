"""Runs connected steps on the OpenCL device together, in one callback: a region.

Every product is first planned for the device. `Placement` then draws the regions, and whatever they leave
out, or does not pay, is planned again as it would be without them.
"""

import hashlib
import json
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
from jax.extend import source_info_util

from jaxgemm._backends.opencl.choice.prices import LEAST_FLOPS, Prices
from jaxgemm._backends.opencl.description import may_have_mali
from jaxgemm._core.backend import UnsupportedError
from jaxgemm._core.problem import F64
from jaxgemm._core.target import Site
from jaxgemm._fusion import constants, decomposition, nested, partition
from jaxgemm._fusion.graph import (
    CONVOLUTION,
    PRODUCTS,
    WINDOWS,
    Graph,
    Node,
    Scope,
    Substitute,
    Value,
    holds_products,
)
from jaxgemm._fusion.placement import Placement, is_prepacked, is_step
from jaxgemm._fusion.rewrite import Rewrite
from jaxgemm._planning import planner, region_choice
from jaxgemm._planning.planner import Plan, Request
from jaxgemm._primitives.product import Gemm

if TYPE_CHECKING:  # it loads pyopencl
    from jaxgemm._fusion.region_job import RegionJob

_MOST_ROUNDS = 8  # two are usual
_BESIDE_ITS_DATA = "moving its operands would cost more than the device saves"
_REFUSED = "no region holds it, since "


@dataclass(eq=False)
class Region:
    steps: list[Node]  # with the cheap ones before them, which other regions may repeat
    inputs: list[Value]
    outputs: list[Value]
    ended_by: str
    job: "RegionJob" = field(init=False)


def rewrite(jaxpr: Any, scope: Scope, site: Site | None, packed: nested.Unpackings = ()) -> Rewrite:
    """With regions where they can be formed and pay."""
    if site is None or (found := _device_for(jaxpr, scope, site)) is None:
        return Rewrite(jaxpr, scope, site, packed)
    left_out: dict[int, str] = {}
    for _ in range(_MOST_ROUNDS):
        if not (regional := Regional(jaxpr, scope, site, packed, *found, left_out)).regrets:
            return regional
        left_out = left_out | regional.regrets
    return Rewrite(jaxpr, scope, site, packed)


def _device_for(jaxpr: Any, scope: Scope, site: Site) -> tuple[Any, bool] | None:
    """The backend, and whether `tune` found it fastest. It is not opened for what cannot gain."""
    request, target = scope.request, site.target()
    if request is None or request.backend not in (None, "opencl") or site.purpose == "export":
        return None
    if site.devices > 1 or (target.platform != "cpu" and not request.must_use_kernel):
        return None
    graph = Graph(jaxpr, scope, folds=True)
    shardings = (getattr(x.aval, "sharding", None) for node in graph.nodes for x in node.outputs)
    if not all(x is None or x.mesh.empty for x in shardings) or any(map(_is_symbolic, graph.nodes)):
        return None

    def open_opencl() -> Any:
        return planner.open_backend("opencl", target)

    choice = (
        "estimated" if request.backend else region_choice.lookup(digest(graph), lambda: open_opencl().device)
    )
    is_wanted = request.backend is not None or choice == "all"
    if choice == "none" or not (
        is_wanted or may_have_mali() or sum(map(_flops_to_gain_on, graph.nodes)) >= LEAST_FLOPS
    ):
        return None
    try:
        device = open_opencl().runtime.description
    except UnsupportedError:
        return None
    return (open_opencl(), choice == "all") if is_wanted or device.is_cpu or device.mali_model else None


def digest(graph: Graph) -> str:
    """Names a function in tuning records: by the operands of its products, convolutions and loops."""
    nodes = (node for node in graph.nodes if holds_products(node.eqn))
    operands = [
        [(getattr(x.aval, "shape", ()), str(getattr(x.aval, "dtype", "")), x.is_known) for x in node.inputs]
        for node in nodes
    ]
    return hashlib.sha256(json.dumps(operands).encode()).hexdigest()[:32]


def _is_symbolic(node: Node) -> bool:
    return any(jax.export.is_symbolic_dim(getattr(x.aval, "size", 0)) for x in node.outputs)


def _flops_to_gain_on(node: Node) -> int:
    """On a CPU: in convolutions, and with weights that are known, packed or quantized."""
    if node.name == CONVOLUTION:
        return decomposition.describe_convolution(node.eqn)[1]
    weights = [x.aval.size for x in node.inputs if x.is_known or x.quantized_size or x.unpacking]
    if node.name in PRODUCTS and weights:
        return 2 * math.isqrt(math.prod(x.aval.size for x in (*node.inputs[:2], *node.outputs)))
    is_loop = nested.is_entered(node) and _holds_convolution(node.eqn)
    return LEAST_FLOPS * is_loop or 2 * sum(weights) * nested.is_entered(node)


def _holds_convolution(eqn: Any) -> bool:
    inner = (x for jaxpr in jax.extend.core.jaxprs_in_params(eqn.params) for x in jaxpr.eqns)
    return eqn.primitive.name == CONVOLUTION or any(map(_holds_convolution, inner))


class Regional(Rewrite):
    """`left_out` holds equations, by their ids, with the reason. Any `regrets` must join it."""

    folds = True

    def __init__(
        self,
        jaxpr: Any,
        scope: Scope,
        site: Site,
        packed: nested.Unpackings,
        opencl: Any,
        is_fastest: bool,
        left_out: dict[int, str],
    ) -> None:
        self.opencl, self.left_out, self.regrets = opencl, left_out, dict[int, str]()
        self._offered: dict[Node, Request] = {}  # products, with what was really asked for
        self._unrolled: set[int] = set()
        self._folder = constants.Folder()
        super().__init__(jaxpr, scope, site, packed)
        self._sources = {
            node: [x for x in (node.follows, *(value.source for value in self.inputs_of(node))) if x]
            for node in self.steps()
        }
        self._anchors = {  # the steps that regions are formed for
            node: self._offered.get(node) or node.scope.request or Request()
            for node in self._sources
            if (node in self.fusions and node in self._offered)
            or (node.is_convolving and node.name == "reduce_sum")
        }
        prices = Prices.of(opencl.runtime.description)
        asked = {node: replace(x, backend="opencl") if is_fastest else x for node, x in self._anchors.items()}
        self._placement = Placement(self, self._sources, asked, prices, opencl.copies_operands)
        on_device = self._placement.on_device() if self._anchors else set()
        self._order = self._arrange(on_device)
        while stranded := self._without_anchors():  # they were to share a trip with steps that wait longer
            on_device -= stranded
            self._order = self._arrange(on_device)
        self._review(on_device)

    # What is offered to the device.

    def _key(self, node: Node) -> int:
        """Of the user's own equation, which unlike a substitute's is the same each time."""
        return next(id(x.eqn) for x in (*node.within, node) if id(x.eqn) not in self._unrolled)

    def _substitute(self, node: Node) -> Substitute | None:
        request = node.scope.request
        if request and request.backend in (None, "opencl") and self._key(node) not in self.left_out:
            if node.name == CONVOLUTION and not decomposition.convolution_refusal(node):
                return decomposition.convolution(node)
            is_loop = node.name == "scan" and nested.is_entered(node) and self._key(node) == id(node.eqn)
            if is_loop and (trips := decomposition.unrolled(node)):
                self._unrolled.add(id(node.eqn))
                return trips
        return super()._substitute(node)

    def _decide(self, node: Node, op: Gemm, site: Site | None) -> None:
        assert site is not None
        why, is_wide = self.left_out.get(self._key(node)), any(x.aval.dtype == F64 for x in node.outputs)
        if op.request.backend in (None, "opencl") and why is None and not is_wide:
            self._offered[node] = op.request
            request = replace(op.request, backend="opencl", strict=op.request.must_use_kernel)
            super()._decide(node, replace(op, request=request), replace(site, purpose="estimate"))
        elif op.request.backend == "opencl" and why == _BESIDE_ITS_DATA:
            super()._decide(node, replace(op, request=Request("xla")), site)
            self.plans[node] = replace(self.plans[node], reason=why)
        else:
            super()._decide(node, op, site)
            if why and why.startswith(_REFUSED):
                self.plans[node] = replace(self.plans[node], reason=f"{self.plans[node].reason}; {why}")

    def _why_on_xla(self, convolution: Node) -> str:
        why = decomposition.convolution_refusal(convolution) or self.left_out.get(self._key(convolution))
        return why or super()._why_on_xla(convolution)

    # The regions.

    def _arrange(self, on_device: set[Node]) -> list[Node | Region]:
        """Steps that follow no anchor, and those that only spread a value, are repeated where needed."""
        anchored = set[Node]()
        for node in (node for node in self._sources if node in on_device):
            follows = not anchored.isdisjoint(self._sources[node])
            if node in self._anchors or (follows and node.name not in ("broadcast_in_dim", WINDOWS)):
                anchored.add(node)
        repeated, trips = on_device - anchored, defaultdict[int, list[Node]](list)
        for node, phase in partition.phases(self._sources, anchored, repeated).items():
            trips[phase + (node in repeated and phase % 2)].append(node)

        needed, order, later = set(self.graph.results), list[Node | Region](), list[Node]()
        for number in sorted(trips, reverse=True):
            if number % 2:
                order.append(region := self._region(trips[number], repeated, needed, later[::-1]))
                needed.update(region.inputs)
                continue
            later = []
            for node in reversed(trips[number]):
                if node.eqn.effects or not needed.isdisjoint(self._outputs(node)):
                    later.append(node)
                    needed.update(self.inputs_of(node))
            order += later
        return order[::-1]

    def _without_anchors(self) -> set[Node]:
        regions = (x for x in self._order if isinstance(x, Region))
        return {node for x in regions if self._anchors.keys().isdisjoint(x.steps) for node in x.steps}

    def _outputs(self, node: Node) -> list[Value]:
        values = self.fusions[node].stored if node in self.fusions else node.outputs
        return [x for x in values if x.source is node]

    def _region(self, own: list[Node], repeated: set[Node], needed: set[Value], later: list[Node]) -> Region:
        members, waiting, inputs = set(own), list(own), dict[Value, None]()
        for node in waiting:
            for value in (x for x in self.inputs_of(node) if not x.is_known and x.source not in members):
                if value.source in repeated:
                    members.add(value.source)
                    waiting.append(value.source)
                else:
                    inputs[value] = None
        outputs = [x for node in own for x in self._outputs(node) if x in needed]
        steps = [node for node in self._sources if node in members]
        return Region(steps, list(inputs), outputs, self._ending(own, later))

    def _ending(self, own: list[Node], later: list[Node]) -> str:
        """The first step after the region that it cannot hold, or else the first that is cheaper."""
        after, found = set(own), []
        for node in later:
            if not after.isdisjoint(self._sources[node]):
                after.add(node)
                found.append(node)
        if not found:
            return "the function's results"
        foreign = next((node for node in found if node.name not in PRODUCTS and not is_step(node.eqn)), None)
        node, why = foreign or found[0], "a region cannot hold" if foreign else "costs less on the host"
        return f"{node.eqn.primitive.name}, {source_info_util.summarize(node.source)}, which {why}"

    def _review(self, on_device: set[Node]) -> None:
        for node in self._sources.keys() - on_device:
            if node in self._offered:
                plan = self.plans.get(node)
                self._regret(
                    [node], _BESIDE_ITS_DATA if node in self.fusions else plan.reason if plan else ""
                )
            elif node.is_convolving and not node.outputs[0].is_known:
                self.regrets.setdefault(self._key(node), f"{_REFUSED}its windows are too large")
        regions = [x for x in self._order if isinstance(x, Region)]
        for region in regions:
            if self._is_one_product(region):
                self._regret(region.steps, "")
            elif not self._placement.pays(region.steps, region.inputs + region.outputs):
                self._regret(region.steps, f"a region is not expected to be faster on {self.opencl.device}")
        in_regions = {id(x.eqn) for node in self._anchors for x in node.within}
        self.regrets |= dict.fromkeys(self._unrolled - in_regions, "")
        for region in regions if not self.regrets else ():
            self._schedule(region)

    def _is_one_product(self, region: Region) -> bool:
        """Which has a shorter way to the device."""
        node, *others = (node for node in region.steps if node in self._anchors or self._placement.work(node))
        return not (others or node.is_convolving or any(x.is_known for x in self.inputs_of(node)[:2]))

    def _regret(self, nodes: Sequence[Node], why: str) -> None:
        self.regrets |= {self._key(x): why for x in nodes if x in self._anchors or x in self._offered}

    def _schedule(self, region: Region) -> None:
        from jaxgemm._fusion.region_job import RegionJob

        def run(*arrays: jax.Array) -> list[jax.Array]:
            known = [*dict.fromkeys(x for node in region.steps for x in self.inputs_of(node) if x.is_known)]
            held = constants.constants_p.bind(held=constants.hold(known, [x.aval for x in known]))
            values = dict(zip([*region.inputs, *known], [*arrays, *held], strict=True))
            for node in region.steps:
                values |= self._run_step(node, [values[x] for x in self.inputs_of(node)], None)
            return [values[x] for x in region.outputs]

        try:
            region.job = RegionJob(jax.make_jaxpr(run)(*(x.aval for x in region.inputs)), self.opencl)
        except UnsupportedError as error:
            return self._regret(region.steps, f"{_REFUSED}{error}")
        if may_run := self.site is not None and self.site.purpose == "run":
            region.job.fill(self._folder)
        if obstacle := self.opencl.job_obstacle(region.job.job if may_run else None):
            if may_run:
                warnings.warn(f"jaxgemm forms no region, since {obstacle}.", stacklevel=2)
            self._regret(region.steps, f"{_REFUSED}{obstacle}")

    # What comes of it.

    @property
    def changes_anything(self) -> bool:
        return super().changes_anything or bool(self._anchors)

    def inputs_of(self, node: Node | Region) -> list[Value]:
        return node.inputs if isinstance(node, Region) else super().inputs_of(node)

    def _units(self) -> Sequence[Any]:
        return self._order

    def _run_step(
        self, node: Node | Region, arrays: list[Any], enter: nested.Enter | None
    ) -> dict[Value, Any]:
        if not isinstance(node, Region):
            return super()._run_step(node, arrays, enter)
        results = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in node.outputs]
        with jax.named_scope("jaxgemm_region"):
            return dict(zip(node.outputs, self.opencl.call(node.job.job, results, arrays), strict=True))

    def _found(self, node: Node | Region) -> Iterator[Any]:
        if not isinstance(node, Region):
            return super()._found(node)
        plans = tuple(self._plan_in(node, step) for step in node.steps if step in self._anchors)
        crossing = tuple(x.aval for x in node.inputs + node.outputs if not is_prepacked(x))
        return iter([planner.RegionPlan(plans, len(node.job.job.launches), crossing, node.ended_by)])

    def _plan_in(self, region: Region, node: Node) -> Plan:
        if fusion := self.fusions.get(node):
            plan = self.plans[node]
            caveats = (
                fusion.op.unfused if self.inputs_of(node)[1].is_known else plan.reason.partition("; ")[2]
            )
            changes = region.job.changes[id(fusion.op.decided)]
            plan = replace(plan, reason=caveats, _request=self._anchors[node], **changes)
        else:
            plan = Plan("opencl", "depthwise", None, False, "")
        if not node.is_convolving:
            return plan
        product, flops = decomposition.describe_convolution(node.within[-1].eqn)
        return replace(plan, product=product, _problem=None, _flops=flops)
