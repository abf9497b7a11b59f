"""Runs connected steps on the OpenCL device together, in one callback: a region.

A draft plans every product for the device, and `Placement` draws its regions. What they leave out or
does not pay is rejected, and stays as it was written in the next draft. The first to reject nothing is kept.
"""

import hashlib
import json
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from jaxgemm._backends.opencl.choice.prices import LEAST_FLOPS
from jaxgemm._backends.opencl.codegen.job import Job
from jaxgemm._backends.opencl.description import NAME, may_have_mali
from jaxgemm._backends.opencl.passes import partition, unrolling
from jaxgemm._backends.opencl.passes.attention import attend_p, offer_attention, plan_of
from jaxgemm._backends.opencl.passes.placement import CACHED_SCORES, Placement, is_prepacked, is_step
from jaxgemm._core.problem import F64
from jaxgemm._core.reasons import Cause, Reason, UnsupportedError
from jaxgemm._dispatch import audit, region_choice, registry
from jaxgemm._dispatch.plans import Plan, RegionPlan, Request
from jaxgemm._ir import constants
from jaxgemm._ir.facts import Tracked
from jaxgemm._ir.graph import Graph, run
from jaxgemm._ir.importer import holds_products
from jaxgemm._ir.names import CONVOLUTION, PRODUCTS, WINDOWS
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._ops.convolution import Convolution
from jaxgemm._passes import nested, products, sinking
from jaxgemm._passes.calls import calls_of
from jaxgemm._passes.input_quantization import quantize_inputs
from jaxgemm._passes.permutations import move_permutations

_MOST_DRAFTS = 8  # two are usual
Rejections = dict[int, Reason | None]  # by the ids of the model's equations


def form_regions(graph: Graph) -> Graph:
    if (found := _device_for(graph)) is None:
        return graph
    rejected = Rejections()
    for _ in range(_MOST_DRAFTS):
        draft = _Draft(graph.copy().track(Tracked.KNOWN_ARRAYS), *found, rejected)
        if not draft.rejected:
            return draft.finish()
        rejected = rejected | draft.rejected
    return graph


def _device_for(graph: Graph) -> tuple[Any, bool] | None:
    """The backend, and whether `tune` found it fastest. It is not opened for what cannot gain."""
    request, context, target = graph.scope.request, graph.context, graph.context.target()
    if (
        request is None
        or request.backend not in (None, NAME)
        or context.purpose == "export"
        or context.is_trial
    ):
        return None
    if context.devices > 1 or (target.platform != "cpu" and not request.must_use_kernel):
        return None
    arrays = [
        x.aval for node in graph.nodes for x in node.outputs if isinstance(x.aval, jax.core.ShapedArray)
    ]
    if any(not x.sharding.mesh.empty or jax.export.is_symbolic_dim(x.size) for x in arrays):
        return None
    known, choice = Graph(graph.jaxpr, graph.scope, tracked=Tracked.KNOWN_ARRAYS), "estimated"
    if request.backend is None:
        choice = region_choice.lookup(
            name := _digest(known), lambda: registry.open_backend(NAME, target).device
        )
        graph.notes += audit.skipped_for_function(name) if context.purpose == "explain" else []
    is_wanted = request.backend is not None or choice == "all"
    may_gain = is_wanted or may_have_mali() or sum(map(_flops_to_gain_on, known.nodes)) >= LEAST_FLOPS
    if choice == "none" or not may_gain or not registry.is_present(NAME, target):
        return None
    opencl: Any = registry.open_backend(NAME, target)
    device = opencl.runtime.description
    return (opencl, choice == "all") if is_wanted or device.is_cpu or device.mali_model else None


def _digest(graph: Graph) -> str:
    """Names a function in tuning records: by the operands of its products, convolutions and loops."""
    nodes = (node for node in graph.nodes if holds_products(node.eqn))
    operands = [
        [(getattr(x.aval, "shape", ()), str(getattr(x.aval, "dtype", "")), x.is_known) for x in node.inputs]
        for node in nodes
    ]
    return hashlib.sha256(json.dumps(operands).encode()).hexdigest()[:32]


def _flops_to_gain_on(node: Node) -> int:
    """On a CPU: in convolutions, in long attention, and with weights that are known, packed or quantized."""
    is_batched = node.name == "dot_general" and node.params["dimension_numbers"][1][0]
    if is_batched and 4 * node.outputs[0].aval.size > CACHED_SCORES:
        return LEAST_FLOPS
    if node.name == CONVOLUTION:
        return Convolution.of(node.eqn).flops
    weights = [x.aval.size for x in node.inputs if x.is_known or x.quantized_size or x.unpacking]
    weights += [
        x.aval.size for x in node.inputs if node.name == "scan" and getattr(x.aval, "dtype", None) == "uint8"
    ]
    if node.name in PRODUCTS and weights:
        return 2 * math.isqrt(math.prod(x.aval.size for x in (*node.inputs[:2], *node.outputs)))
    if not nested.is_entered(node):
        return 0
    return LEAST_FLOPS if holds_products(node.eqn, frozenset({CONVOLUTION})) else 2 * sum(weights)


@dataclass(eq=False)
class Region:
    steps: list[Node]  # with the cheap ones before them, which other regions may repeat
    inputs: list[Value]
    outputs: list[Value]
    ended_by: str
    opencl: Any
    job: Job = field(init=False)
    plan: RegionPlan = field(init=False)
    name = "region"

    def run(self, node: Node, arrays: Sequence[Any]) -> Sequence[Any]:
        results = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in node.outputs]
        with jax.named_scope("jaxgemm_region"):
            return self.opencl.call(self.job, results, arrays)

    def report(self) -> Iterator[RegionPlan]:
        yield self.plan


class _Draft:
    def __init__(self, graph: Graph, opencl: Any, is_fastest: bool, left_out: Rejections) -> None:
        self.graph, self.opencl, self.left_out, self.rejected = graph, opencl, left_out, Rejections()
        self._offered: dict[Node, Request] = {}  # products, with what was really asked for
        self._unrolled: set[int] = set()
        self._folder = constants.Folder()
        offer_attention(graph.rewrite(self._decomposed), opencl.runtime.description, self._is_offered)
        graph = sinking.sink_dequantizations(graph)
        nested.enter_bodies(quantize_inputs(move_permutations(graph)) if self._unrolled else graph)
        for node in graph.nodes:
            self._plan(node)
        graph.commit()
        self._anchors = {  # the steps that regions are formed for
            node: self._offered.get(node) or node.scope.request or Request()
            for node in graph.nodes
            if (node.composite and node in self._offered)
            or (node.is_convolving and node.name == "reduce_sum")
            or node.name == attend_p.name
        }
        asked = {node: replace(x, backend=NAME) if is_fastest else x for node, x in self._anchors.items()}
        self._placement = Placement(graph, asked, opencl.runtime.description)
        on_device = self._placement.on_device() if self._anchors else set()
        if not (outvoted := self._outvoted(on_device)) <= on_device:
            on_device = self._placement.on_device(outvoted)
        self._order = self._arrange(on_device)
        while (
            stranded := self._without_anchors()
        ):  # they were to share a callback with steps that wait longer
            on_device -= stranded
            self._order = self._arrange(on_device)
        self._review(on_device)

    def finish(self) -> Graph:
        for position, unit in enumerate(self._order):
            if isinstance(unit, Region):
                unit = self.graph.insert(unit.steps[0].as_composite(unit, unit.inputs, unit.outputs))
            unit.position = position
        return self.graph.commit()

    # What is offered to the device.

    def _key(self, node: Node) -> int:
        """Of the model's own equation, which unlike a substitute's is the same in each draft."""
        return next(id(x.eqn) for x in (*node.within, node) if id(x.eqn) not in self._unrolled)

    def _is_offered(self, node: Node) -> bool:
        request = node.scope.request
        return (
            request is not None and request.backend in (None, NAME) and self._key(node) not in self.left_out
        )

    def _decomposed(self, node: Node) -> Substitute | None:
        if not self._is_offered(node):
            return None
        if node.name == CONVOLUTION and not (convolution := Convolution.of(node.eqn)).beyond_kernels:
            return Substitute.tracing(lambda x, w: [convolution.on_windows(x, w)], node.inputs)
        is_loop = node.name == "scan" and nested.is_entered(node) and self._key(node) == id(node.eqn)
        if found := unrolling.unrolled(node, not self.opencl.copies_operands) if is_loop else None:
            self._unrolled.add(id(node.eqn))
        return found

    def _plan(self, node: Node) -> None:
        graph, context = self.graph, self.graph.context
        if node.name == CONVOLUTION and node.scope.request:
            beyond = Convolution.of(node.eqn).beyond_kernels
            why = Cause.NOT_COVERED(beyond) if beyond else self.left_out.get(self._key(node))
            return products.leave_convolution(graph, node, why)
        if node.name not in PRODUCTS or (op := products.as_operation(node)) is None:
            return None
        key, is_wide = self._key(node), any(x.aval.dtype == F64 for x in node.outputs)
        why = self.left_out.get(key)
        if op.request.backend in (None, NAME) and key not in self.left_out and not is_wide:
            offer = replace(op, request=replace(op.request, backend=NAME, strict=op.request.must_use_kernel))
            self._offered[products.select(graph, node, offer, replace(context, purpose="estimate"))] = (
                op.request
            )
        elif op.request.backend == NAME and why == Cause.NEAR_ITS_DATA():
            products.select(graph, node, replace(op, request=Request(registry.XLA)), context)
            node.plan = node.plan and replace(node.plan, _reasons=(why,))
        elif why and why.cause is Cause.NO_REGION:
            node = products.select(graph, node, op, context)
            node.plan = node.plan and node.plan._noting(why)
            for call in calls_of(node):
                call.plans = [plan._noting(why) for plan in call.plans]
        else:
            products.select(graph, node, op, context)
        return None

    # The regions.

    def _outvoted(self, on_device: set[Node]) -> set[Node]:
        """An unrolled loop's layers are rejected together, so the first must go where most of them do."""
        layers = defaultdict[int, set[Node]](set)
        for node in self._anchors:
            if any(id(x.eqn) in self._unrolled for x in node.within):
                layers[self._key(node)].add(node)
        return set().union(*(own for own in layers.values() if 2 * len(own & on_device) > len(own)))

    def _arrange(self, on_device: set[Node]) -> list[Node | Region]:
        """Steps that follow no anchor, and those that only spread a value, are repeated where needed."""
        anchored = set[Node]()
        for node in (node for node in self.graph.nodes if node in on_device):
            follows = not anchored.isdisjoint(node.predecessors)
            if node in self._anchors or (follows and node.name not in ("broadcast_in_dim", WINDOWS)):
                anchored.add(node)
        repeated, phases = on_device - anchored, defaultdict[int, list[Node]](list)
        sources = {node: node.predecessors for node in self.graph.nodes}
        for node, phase in partition.phases(sources, anchored, repeated).items():
            phases[phase + (node in repeated and phase % 2)].append(node)

        needed, order, later = set(self.graph.results), list[Node | Region](), list[Node]()
        for number in sorted(phases, reverse=True):
            if number % 2:
                order.append(region := self._region(phases[number], repeated, needed, later[::-1]))
                needed.update(region.inputs)
                continue
            later = []
            for node in reversed(phases[number]):
                if node.eqn.effects or not needed.isdisjoint(node.outputs):
                    later.append(node)
                    needed.update(node.inputs)
            order += later
        return order[::-1]

    def _without_anchors(self) -> set[Node]:
        regions = (x for x in self._order if isinstance(x, Region))
        return {node for x in regions if self._anchors.keys().isdisjoint(x.steps) for node in x.steps}

    def _region(self, own: list[Node], repeated: set[Node], needed: set[Value], later: list[Node]) -> Region:
        members, waiting, inputs = set(own), list(own), dict[Value, None]()
        for node in waiting:
            for value in (x for x in node.inputs if not x.is_known and x.producer not in members):
                if value.producer in repeated:
                    members.add(value.producer)
                    waiting.append(value.producer)
                else:
                    inputs[value] = None
        outputs = [x for node in own for x in node.outputs if x in needed]
        steps = sorted(members, key=lambda node: node.position)
        return Region(steps, list(inputs), outputs, _ending(own, later), self.opencl)

    def _review(self, on_device: set[Node]) -> None:
        for node in (node for node in self.graph.nodes if node not in on_device):
            if node in self._offered:
                self._reject([node], node.plan._reasons[0] if node.plan else Cause.NEAR_ITS_DATA())
            elif node.name == attend_p.name:
                self._reject([node], Cause.NEAR_ITS_DATA())
            elif node.is_convolving and not node.outputs[0].is_known:
                self.rejected.setdefault(self._key(node), Cause.NO_REGION("its windows are too large"))
        regions = [x for x in self._order if isinstance(x, Region)]
        for region in regions:
            if self._is_one_product(region):
                self._reject(region.steps, None)
            elif not self._placement.pays(region.steps, region.inputs + region.outputs):
                self._reject(region.steps, Cause.NOT_FASTER("a region", self.opencl.device))
        in_regions = {id(x.eqn) for node in self._anchors for x in node.within}
        self.rejected |= dict.fromkeys(self._unrolled - in_regions)
        if not self.rejected:
            self._build(regions)

    def _build(self, regions: Sequence[Region]) -> None:
        scheduled = [*map(self._schedule, regions)]
        if self.rejected:  # some of them have no job
            return
        if self.graph.context.purpose == "run":
            self.opencl.build_together([x.job for x in scheduled])
        for region, built in zip(regions, scheduled, strict=True):
            self._take_job(region, built)

    def _is_one_product(self, region: Region) -> bool:
        """Which has a shorter way to the device."""
        node, *others = (node for node in region.steps if node in self._anchors or self._placement.work(node))
        return not (
            others
            or node.is_convolving
            or node.name == attend_p.name
            or any(x.is_known for call in calls_of(node) for x in call.written)
        )

    def _reject(self, nodes: Sequence[Node], why: Reason | None) -> None:
        self.rejected |= {self._key(x): why for x in nodes if x in self._anchors or x in self._offered}

    def _schedule(self, region: Region) -> Any:
        from jaxgemm._backends.opencl.passes.region_job import RegionJob  # it loads pyopencl

        def steps(*arrays: jax.Array) -> list[jax.Array]:
            known = [*dict.fromkeys(x for node in region.steps for x in node.inputs if x.is_known)]
            held = constants.constants_p.bind(held=constants.hold(known, [x.aval for x in known]))
            return run(
                region.steps,
                dict(zip([*region.inputs, *known], [*arrays, *held], strict=True)),
                region.outputs,
            )

        try:
            return RegionJob(Substitute.tracing(steps, region.inputs).jaxpr, self.opencl)
        except UnsupportedError as error:
            self._reject(region.steps, Cause.NO_REGION(error))
            return None

    def _take_job(self, region: Region, built: Any) -> None:
        if may_run := self.graph.context.purpose == "run":
            built.fill(self._folder)
        if obstacle := self.opencl.job_obstacle(built.job if may_run else None):
            if may_run:
                warnings.warn(f"jaxgemm forms no region, since {obstacle}.", stacklevel=2)
            return self._reject(region.steps, Cause.NO_REGION(obstacle))
        plans = tuple(self._plan_in(node, built.changes) for node in region.steps if node in self._anchors)
        region.job = job = built.job
        read = [x for x, name in zip(region.inputs, job.inputs, strict=False) if name not in job.unread]
        crossing = tuple(x.aval for x in read + region.outputs if not is_prepacked(x))
        crossing += tuple(jax.core.ShapedArray((x.size,), jnp.uint8) for x in job.windows)
        region.plan = RegionPlan(plans, len(built.job.launches), crossing, region.ended_by)

    def _plan_in(self, node: Node, changes: Mapping[int, Any]) -> Plan:
        if node.name == attend_p.name:
            return plan_of(node.params["problem"])
        plan = Plan(NAME, "depthwise", None, ())
        for call in calls_of(node):
            plan, is_resident = call.plans[0], call.written[1].is_known
            notes = (
                x
                for x in plan._reasons[1:]
                if x.cause in (Cause.UNFUSED, Cause.QUANTIZED_INPUTS) or not is_resident
            )
            # A convolution has no plan on XLA that `tune` could race alone, so it is tuned as if asked for.
            request = Request(NAME) if node.is_convolving else self._anchors[node]
            plan = replace(plan, _reasons=(*notes,), _request=request, **changes[id(call.fusion.op.planned)])
        return Convolution.of(node.within[-1].eqn).describing(plan) if node.is_convolving else plan


def _ending(own: list[Node], later: list[Node]) -> str:
    """The first step after the region that it cannot hold, or else the first that is cheaper."""
    after, found = set(own), []
    for node in later:
        if not after.isdisjoint(node.predecessors):
            after.add(node)
            found.append(node)
    if not found:
        return "the function's results"
    foreign = next((x for x in found if x.eqn.primitive.name not in PRODUCTS and not is_step(x.eqn)), None)
    node, why = foreign or found[0], "a region cannot hold" if foreign else "costs less on the host"
    return f"{node.eqn.primitive.name}, {source_info_util.summarize(node.source)}, which {why}"
