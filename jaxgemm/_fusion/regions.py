"""Runs connected steps on the OpenCL device together, in one callback: a region.

Every product is first planned for the device. `partition` then draws the regions, and whatever they leave out,
or does not pay, is planned again as it would be without them.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
from jax.extend import source_info_util

from jaxgemm._backends.opencl.choice.prices import LEAST_FLOPS, Prices, Work
from jaxgemm._backends.opencl.description import may_have_mali
from jaxgemm._core.backend import UnsupportedError
from jaxgemm._core.problem import F32, F64, Product
from jaxgemm._core.target import Site, find_target
from jaxgemm._fusion import constants, decomposition, nested, partition
from jaxgemm._fusion.graph import CONVOLUTION, PRODUCTS, WINDOWS, Graph, Node, Scope, Substitute, Value
from jaxgemm._fusion.rewrite import Rewrite
from jaxgemm._fusion.translate import ELEMENTWISE
from jaxgemm._planning import planner
from jaxgemm._planning.planner import Plan, Request
from jaxgemm._primitives.product import Gemm

if TYPE_CHECKING:
    from jaxgemm._fusion.region_job import RegionJob

_LEAST_GAIN = 0.05  # of the host's time


@dataclass(eq=False)
class Region:
    steps: list[Node]  # with the cheap ones before them, which other regions may repeat
    inputs: list[Value]
    outputs: list[Value]
    ended_by: str
    job: "RegionJob" = field(init=False)


def rewrite(jaxpr: Any, scope: Scope, site: Site | None, packed: nested.Unpackings = ()) -> Rewrite:
    """With regions where they can be formed and pay."""
    if site is None or (opencl := _device_for(jaxpr, scope, site)) is None:
        return Rewrite(jaxpr, scope, site, packed)
    left_out: dict[int, str] = {}
    while (regional := Regional(jaxpr, scope, site, packed, opencl, left_out)).regrets:
        left_out = left_out | regional.regrets
    return regional


def _device_for(jaxpr: Any, scope: Scope, site: Site) -> Any:
    """Opens no driver for a function that could not gain from one."""
    request, target = scope.request, find_target(site.platform)
    if request is None or request.backend not in (None, "opencl") or site.purpose == "export":
        return None
    if site.devices > 1 or (target.platform != "cpu" and not (request.backend and request.strict)):
        return None
    graph = Graph(jaxpr, scope, folds=True)
    shardings = (getattr(x.aval, "sharding", None) for node in graph.nodes for x in node.outputs)
    if not all(x is None or x.mesh.empty for x in shardings) or any(map(_is_symbolic, graph.nodes)):
        return None
    if not (request.backend or may_have_mali() or sum(map(_flops_to_gain_on, graph.nodes)) >= LEAST_FLOPS):
        return None
    try:
        opencl: Any = planner.open_backend("opencl", target)
    except UnsupportedError:
        return None
    device = opencl.runtime.description
    return opencl if request.backend or device.is_cpu or device.mali_model else None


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
    """`left_out` holds equations, by their ids, with the reason. If there are `regrets`, they must join it."""

    folds = True

    def __init__(
        self,
        jaxpr: Any,
        scope: Scope,
        site: Site,
        packed: nested.Unpackings,
        opencl: Any,
        left_out: dict[int, str],
    ) -> None:
        self.opencl, self.prices = opencl, Prices.of(opencl.runtime.description)
        self.left_out, self.regrets = left_out, dict[int, str]()
        self._offered: dict[Node, Request] = {}  # products, with what was really asked for
        self._unrolled: set[int] = set()
        self._folder = constants.Folder()
        super().__init__(jaxpr, scope, site, packed)
        self._order: list[Node | Region] = [*self.steps()]
        self._sources = {node: self._makers(node) for node in self.steps()}
        self._anchors = {node for node in self._sources if self._is_anchor(node)}
        self._form(self._cut() if self._anchors else set())

    # What is offered to the device.

    def _key(self, node: Node) -> int:
        """Of the user's own equation, which unlike a substitute's is the same each time."""
        return next(id(eqn) for eqn in (*node.within, node.eqn) if id(eqn) not in self._unrolled)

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
        is_wide = any(x.aval.dtype == F64 for x in (*node.inputs, *node.outputs))
        if op.request.backend not in (None, "opencl") or is_wide or self._key(node) in self.left_out:
            if (
                op.request.backend == "opencl"
                and (reason := self.left_out.get(self._key(node))) == _BESIDE_ITS_DATA
            ):
                super()._decide(node, replace(op, request=Request("xla")), site)
                self.plans[node] = replace(self.plans[node], reason=reason)
                return None
            return super()._decide(node, op, site)
        self._offered[node] = op.request
        request = replace(op.request, backend="opencl", strict=op.request.must_use_kernel)
        return super()._decide(node, replace(op, request=request), replace(site, purpose="explain"))

    def _why_on_xla(self, convolution: Node) -> str:
        why = decomposition.convolution_refusal(convolution) or self.left_out.get(self._key(convolution))
        return why or super()._why_on_xla(convolution)

    def _is_anchor(self, node: Node) -> bool:
        """A step that a region is formed for."""
        return (node in self.fusions and node in self._offered) or (
            node.name == "reduce_sum" and _is_convolving(node)
        )

    def _makers(self, node: Node) -> list[Node]:
        makers = [node.follows, *(x.kernel or x.maker for x in self._inputs(node))]
        return [maker for maker in makers if maker]

    def _outputs(self, node: Node) -> list[Value]:
        return (
            [*self.fusions[node].stored]
            if node in self.fusions
            else [x for x in node.outputs if not x.kernel]
        )

    # Where each step goes.

    def _cut(self) -> set[Node]:
        from jaxgemm._fusion.region_job import is_step

        gains, readers, follows_product = dict[Node, float](), defaultdict(list), set[Node]()
        for node, sources in self._sources.items():
            if node in self._anchors or not follows_product.isdisjoint(sources):
                follows_product.add(node)
            if node.outputs and node.outputs[0].is_known:
                continue
            if node in self._anchors or (node not in self.fusions and _may_move(node) and is_step(node.eqn)):
                gains[node] = math.inf if self._must_go(node) else self._gain(node)
            for value in self._inputs(node) if node.name != "broadcast_in_dim" or node not in gains else ():
                readers[_before_broadcasts(value, gains)].append(node)
        for value in self.graph.results:
            readers[_before_broadcasts(value, gains)].append(None)  # type: ignore[arg-type]
        links = [
            partition.Link(
                x.kernel or x.maker, own, self._crossing(x, (x.kernel or x.maker) in follows_product)
            )
            for x, own in readers.items()
        ]
        return partition.cheapest_cut(gains, links) | {
            node for node in gains if node.name == "broadcast_in_dim"
        }

    def _must_go(self, node: Node) -> bool:
        """But for attention, which may be better left beside its cache."""
        if _is_convolving(node) or node not in self._offered:
            return _is_convolving(node)
        request, problem = self._offered[node], self.plans[node]._problem
        is_attention = (
            self.opencl.copies_operands and isinstance(problem, Product) and not self._has_weights(node)
        )
        others = any(map(self._has_weights, self._anchors & self._offered.keys())) if is_attention else False
        return request.must_use_kernel or (request.backend is not None and not others)

    def _has_weights(self, node: Node) -> bool:
        op = self.fusions[node].op
        return not set(op.out).intersection(op.axes.a, op.axes.b) or any(x.is_known for x in node.inputs[:2])

    def _gain(self, node: Node) -> float:
        work = self._work(node)
        return self.prices.on_host(work) - self.prices.on_device(work) if work else 0

    def _work(self, node: Node) -> Work | None:
        """None for a move."""
        if node in self.fusions:
            problem, factors = self.plans[node]._problem, node.inputs[:2]
            assert isinstance(problem, Product)
            weights = max(factors, key=lambda x: (x.is_known or bool(x.unpacking), x.aval.size))
            is_stacked = any(eqn.primitive.name == "scan" for eqn in node.within) and weights.is_known
            nbytes = sum(x.size * x.dtype.itemsize for x in problem.arguments[:2])
            copied = _nbytes(weights) * (is_stacked or bool(weights.unpacking))
            widened = weights.aval.size * (problem.is_quantized or problem.dtype != F32)
            is_packed = weights.is_known or bool(weights.unpacking)
            return Work(
                problem.flops,
                nbytes,
                0,
                widened,
                copied + _nbytes(factors[0]) * _is_convolving(node),
                is_packed,
            )
        if node.name.startswith("reduce_window"):
            return Work(taps=node.outputs[0].aval.size * math.prod(node.eqn.params["window_dimensions"]) // 8)
        if node in self._anchors:
            return Work(taps=node.inputs[0].aval.size)
        return Work() if node.name in ELEMENTWISE or node.name.startswith("reduce") else None

    def _crossing(self, value: Value, waits: bool) -> float:
        if value.is_known:
            return 0
        is_free = not self.opencl.copies_operands and not (value.maker or value.kernel)
        return self.prices.crossing(0 if is_free or _is_prepacked(value) else _nbytes(value), waits=waits)

    # The regions.

    def _form(self, on_device: set[Node]) -> None:
        # Steps that follow no anchor, and those that only spread a value, are repeated wherever they are needed.
        anchored = set[Node]()
        for node in (node for node in self._sources if node in on_device):
            is_spread = node.name in ("broadcast_in_dim", WINDOWS) and node not in self._anchors
            if node in self._anchors or not (is_spread or anchored.isdisjoint(self._sources[node])):
                anchored.add(node)
        repeated = on_device - anchored
        phase = partition.phases(self._sources, anchored, repeated)
        trips: dict[int, list[Node]] = defaultdict(list)
        for node in self._sources:
            trips[phase[node] + (node not in anchored and phase[node] % 2)].append(node)

        needed, order, later = set(self.graph.results), list[Node | Region](), list[Node]()
        for number in sorted(trips, reverse=True):
            if number % 2:
                order.append(region := self._region(trips[number], repeated, needed, later))
                needed.update(region.inputs)
                continue
            later = []
            for node in reversed(trips[number]):
                if node.eqn.effects or not needed.isdisjoint(self._outputs(node)):
                    order.append(node)
                    later.insert(0, node)
                    needed.update(self._inputs(node))
        self._order = order[::-1]
        self._judge([x for x in self._order if isinstance(x, Region)], anchored)

    def _region(self, own: list[Node], repeated: set[Node], needed: set[Value], later: list[Node]) -> Region:
        members, waiting, inputs = set(own), list(own), dict[Value, None]()
        for node in waiting:
            for value in (x for x in self._inputs(node) if not x.is_known):
                if (maker := value.kernel or value.maker) in repeated and maker not in members:
                    members.add(maker)
                    waiting.append(maker)
                elif maker not in members:
                    inputs[value] = None
        outputs = [x for node in own for x in self._outputs(node) if x in needed]
        steps = [node for node in self._sources if node in members]
        return Region(steps, list(inputs), outputs, self._ending(own, later))

    def _ending(self, own: list[Node], later: list[Node]) -> str:
        """The first step after the region that it could not have had. Failing that, the first that was cheaper."""
        from jaxgemm._fusion.region_job import is_step

        after, found = set(own), []
        for node in later:
            if not after.isdisjoint(self._sources[node]):
                after.add(node)
                found.append(node)
        if not found:
            return "the function's results"
        foreign = next((node for node in found if node.name not in PRODUCTS and not is_step(node.eqn)), None)
        node, why = (
            (foreign, "which a region cannot hold") if foreign else (found[0], "which costs less on the host")
        )
        return f"{node.name}, {source_info_util.summarize(node.source)}, {why}"

    def _judge(self, regions: list[Region], anchored: set[Node]) -> None:
        for node in self._offered.keys() - anchored:
            if node in self._sources:
                is_refused = node not in self.fusions and node in self.plans
                why = (
                    self.plans[node].reason
                    if is_refused
                    else _BESIDE_ITS_DATA
                    if node in self.fusions
                    else ""
                )
                self._regret([node], why)
        for region in regions:
            anchors = [node for node in region.steps if node in self._anchors]
            if len(anchors) == 1 and not (
                _is_convolving(anchors[0]) or self._adds_to_its_product(region, anchored)
            ):
                self._regret(anchors, "")
            elif not (any(map(self._is_demanded, anchors)) or self._pays(region)):
                self._regret(anchors, f"a region is not expected to be faster on {self.opencl.device}")
        self.regrets |= dict.fromkeys(
            self._unrolled - {id(eqn) for node in anchored for eqn in node.within}, ""
        )
        for region in regions if not self.regrets else ():
            self._schedule(region)

    def _adds_to_its_product(self, region: Region, anchored: set[Node]) -> bool:
        steps = [node for node in region.steps if node in anchored]
        return any(x.is_known for x in steps[0].inputs[:2]) or any(map(self._work, steps[1:]))

    def _is_demanded(self, node: Node) -> bool:
        request = self._offered.get(node, node.scope.request)
        return request is not None and request.backend is not None

    def _pays(self, region: Region) -> bool:
        works = [work for node in region.steps if (work := self._work(node))]
        crossings = (self._crossing(x, waits=False) for x in (*region.inputs, *region.outputs))
        there = self.prices.trip + sum(crossings) + sum(map(self.prices.on_device, works))
        return there < (1 - _LEAST_GAIN) * sum(map(self.prices.on_host, works))

    def _regret(self, nodes: Sequence[Node], why: str) -> None:
        for node in nodes:
            self.regrets[self._key(node)] = why

    def _schedule(self, region: Region) -> None:
        from jaxgemm._fusion.region_job import RegionJob

        def run(*arrays: jax.Array) -> list[jax.Array]:
            known = [*dict.fromkeys(x for node in region.steps for x in self._inputs(node) if x.is_known)]
            held = constants.Held(known, [x.aval for x in known])
            values = dict(
                zip([*region.inputs, *known], [*arrays, *constants.constants_p.bind(held=held)], strict=True)
            )
            for node in region.steps:
                values |= self._run_step(node, [values[x] for x in self._inputs(node)], None)
            return [values[x] for x in region.outputs]

        anchors = [node for node in region.steps if node in self._anchors]
        may_run = self.site is not None and self.site.purpose == "run"
        try:
            region.job = RegionJob(jax.make_jaxpr(run)(*(x.aval for x in region.inputs)), self.opencl)
        except UnsupportedError as error:
            return self._regret(anchors, f"no region holds it, since {error}")
        if may_run:
            region.job.fill(self._folder)
        if obstacle := self.opencl.job_obstacle(region.job.job if may_run else None):
            if may_run:
                warnings.warn(f"jaxgemm forms no region, since {obstacle}.", stacklevel=2)
            self._regret(anchors, f"no region holds it, since {obstacle}")

    # What comes of it.

    @property
    def changes_anything(self) -> bool:
        return super().changes_anything or any(isinstance(x, Region) for x in self._order)

    def _units(self) -> Sequence[Any]:
        return self._order

    def _inputs(self, node: Any) -> list[Value]:
        return node.inputs if isinstance(node, Region) else super()._inputs(node)

    def _run_step(self, node: Any, arrays: list[Any], enter: nested.Enter | None) -> dict[Value, Any]:
        if not isinstance(node, Region):
            return super()._run_step(node, arrays, enter)
        results = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in node.outputs]
        arguments = [
            jax.numpy.asarray(array, x.aval.dtype) for array, x in zip(arrays, node.inputs, strict=True)
        ]
        with jax.named_scope("jaxgemm_region"):
            return dict(zip(node.outputs, self.opencl.call(node.job.job, results, arguments), strict=True))

    def _found(self, unit: Any) -> Iterator[Any]:
        if not isinstance(unit, Region):
            plan = self.plans.get(unit)
            if plan and (why := self.left_out.get(self._key(unit))) and why.startswith("no region"):
                self.plans[unit] = replace(plan, reason=f"{plan.reason}; {why}")
            yield from super()._found(unit)
            return
        plans = [self._plan_in(unit, node) for node in unit.steps if node in self._anchors]
        crossing = [x.aval for x in (*unit.inputs, *unit.outputs) if not _is_prepacked(x)]
        yield planner.RegionPlan(tuple(plans), len(unit.job.job.launches), tuple(crossing), unit.ended_by)

    def _plan_in(self, region: Region, node: Node) -> Plan:
        if node in self.plans:
            plan = self.plans[node]
            plan = replace(
                plan, **region.job.changes[id(self.fusions[node].op.decided)], _request=self._offered[node]
            )
            plan = replace(
                plan,
                reason=plan.reason.partition("; ")[2]
                if not node.inputs[1].is_known
                else self.fusions[node].op.unfused,
            )
        else:
            plan = Plan("opencl", "depthwise", None, False, "")
        if not _is_convolving(node):
            return plan
        product, flops = decomposition.describe_convolution(node.within[-1])
        return replace(plan, product=product, _problem=None, _flops=flops)


_BESIDE_ITS_DATA = "moving its operands would cost more than the device saves"


def _is_convolving(node: Node) -> bool:
    return bool(node.within) and node.within[-1].primitive.name == CONVOLUTION


def _may_move(node: Node) -> bool:
    request = node.scope.request
    return (request is None or request.backend in (None, "opencl")) and not any(
        x.unpacking for x in node.outputs
    )


def _before_broadcasts(value: Value, movable: Any) -> Value:
    while (node := value.maker) in movable and not value.kernel and node and node.name == "broadcast_in_dim":
        value = node.inputs[0]
    return value


def _is_prepacked(value: Value) -> bool:
    """Or taken to be: the device keeps a copy of such an array."""
    return value.origin is not None or any(x.unpacking for user in value.users for x in user.outputs[:1])


def _nbytes(value: Value) -> int:
    dtype = getattr(value.aval, "dtype", None)
    return 0 if dtype is None else value.aval.size * dtype.itemsize
