"""Decides which of a graph's products go to kernels, and runs the graph so."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from jaxgemm._core import checks, stacks
from jaxgemm._core.backend import UnsupportedError
from jaxgemm._core.blocks import E4M3, E5M2, VALUE_TYPES
from jaxgemm._core.problem import F16, F64, Product
from jaxgemm._core.target import Site
from jaxgemm._fusion import (
    constants,
    decomposition,
    dequantization,
    gates,
    in_place,
    nested,
    norms,
    one_hot,
    overwriting,
    padding,
    residuals,
    siblings,
    sinking,
)
from jaxgemm._fusion.calls import Call, Source, in_operand_order
from jaxgemm._fusion.dequantization import Dequantization
from jaxgemm._fusion.epilogue import Finder, Fusion
from jaxgemm._fusion.graph import (
    CONVOLUTION,
    OWN_PRODUCTS,
    PRODUCTS,
    RAGGED_DOT,
    Graph,
    Node,
    Scope,
    Substitute,
    Substitutes,
    Value,
    with_hindsight,
)
from jaxgemm._planning import planner
from jaxgemm._planning.coverage import (
    beyond_grouped_kernels,
    beyond_kernels,
    kernel_precision,
    multiplies_bytes,
)
from jaxgemm._planning.planner import Plan
from jaxgemm._primitives import operation, uncopied
from jaxgemm._primitives.gemm import gemm_p
from jaxgemm._primitives.grouped import GroupedGemm, label_ragged_dot
from jaxgemm._primitives.product import Axes, Epilogue, Gemm, label_dot


class Rewrite:
    folds = False  # steps on known arrays

    def __init__(self, jaxpr: Any, scope: Scope, site: Site | None, packed: nested.Unpackings = ()) -> None:
        """With no `site`, as in an eager call, every product is fused, and planned where it lands."""
        self.site, self._in_place = site, not self.folds and in_place.applies(jaxpr, scope, site)
        options = {"eager": site is None, "folds": self.folds, "picks": self._in_place}

        def build(substitute: Substitutes) -> Graph:
            return Graph(jaxpr, scope, packed, substitute=substitute, **options)

        def takes_a_kernel(node: Node, jaxpr: Any) -> bool:
            with node.eqn.ctx.manager:
                return any(_on_kernels(jaxpr, node.scope, site))

        def find(graph: Graph) -> dict[Node, Substitutes]:
            if not self._in_place:
                return {}
            found = residuals.find(graph) | norms.find(graph) | padding.find(graph)
            return found | gates.find(graph, takes_a_kernel)

        self.graph = graph = with_hindsight(build, self._substitute, find)
        self._scope = scope
        self._launches: dict[Node, list[Call]] = {}
        self.plans: dict[Node, Plan] = {}
        self.fusions: dict[Node, Fusion] = {}  # the other products stay as they were written
        # jaxgemm's own products that go to XLA, with parameters that keep them from being planned again.
        self.pinned: dict[Node, dict[str, Gemm]] = {}
        self._operands = {node: nested.operands(node) for node in graph.nodes if nested.is_entered(node)}
        calls = []
        for node in graph.nodes:
            if node.name in PRODUCTS and (op := _as_gemm(node)):
                with node.eqn.ctx.manager:
                    calls.append(self._decide(node, op, site))
        if self._in_place and site and self._launches:
            self._join(list(filter(None, calls)), site)

    @property
    def changes_anything(self) -> bool:
        convolves = any(_wants_opencl(node) for node in self.graph.nodes)
        return bool(self._operands or self.pinned or self.graph.has_substitutes or convolves)

    def found(self) -> Iterator[Any]:
        """In program order: plans, and the nodes that have none."""
        return itertools.chain.from_iterable(map(self._found, self._units()))

    def run(self, args: Sequence[Any], enter: nested.Enter) -> list[Any]:
        values: dict[Value, Any] = dict(zip(self.graph.inputs, args, strict=True))

        def read(value: Value) -> Any:
            return values[value] if value in values else constants.array_of(value.constant)

        units = self._units()
        if self._in_place:
            self._overwrite_spent_inputs(units)
        uses = Counter(value for unit in units for value in self.inputs_of(unit))
        for unit in units:
            inputs = self.inputs_of(unit)
            values |= self._run_step(unit, list(map(read, inputs)), enter)
            uses.subtract(inputs)
            for value in inputs:
                if not uses[value] and not value.is_result:
                    values.pop(value, None)  # outside `jit`, this frees the array
        return list(map(read, self.graph.results))

    def _overwrite_spent_inputs(self, steps: Sequence[Node]) -> None:
        alone = (node for node in steps if node in self.fusions and len(self._products(node)) == 1)
        kernels = {node: self.fusions[node] for node in alone if self.plans[node].backend == "pallas"}
        chosen = overwriting.choose(self.graph, self._scope.replaced, kernels, steps, self.inputs_of)
        for node, overwrites in chosen.items():
            kernels[node].op = replace(kernels[node].op, overwrites=tuple(overwrites))

    def _substitute(self, node: Node) -> Substitute | None:
        def pays(test: Callable[[Product], bool]) -> Callable[[Any], bool]:
            return lambda jaxpr: any(map(test, _on_kernels(jaxpr, node.scope, self.site)))

        with node.eqn.ctx.manager:
            found = sinking.substitute(node, pays(lambda x: x.is_quantized))
            if found is None and self._in_place:
                reads_layers = pays(lambda x: x.a.picked or x.b.picked)
                return (
                    in_place.indexed_scan(node, reads_layers)
                    or one_hot.substitute(node)
                    or norms.opened(node)
                )
            return found

    def _units(self) -> Sequence[Any]:
        return self.steps()

    def _found(self, node: Node) -> Iterator[Any]:
        if node.name == CONVOLUTION and node.scope.request:
            product, flops = decomposition.describe_convolution(node.eqn)
            yield replace(self._on_xla(node), product=product, _flops=flops)
        else:
            yield from (self.plans.get(x, x) for x in self._products(node))

    def _products(self, step: Node) -> list[Node]:
        """Those of its launch, or else the step itself."""
        return [node for call in self._launches.get(step, ()) for node in call.nodes] or [step]

    def _on_xla(self, convolution: Node) -> Plan:
        request = convolution.scope.request
        if request and request.must_use_kernel:
            raise UnsupportedError(
                f"backend={request.backend!r} cannot run this convolution: {self._why_on_xla(convolution)}. "
                "backend='xla' can."
            )
        return planner.on_xla(self._why_on_xla(convolution))

    def _why_on_xla(self, convolution: Node) -> str:
        backend = convolution.scope.request and convolution.scope.request.backend
        if backend == "opencl":
            return "convolutions need an OpenCL device, one JAX device, and no mesh or export"
        reasons = {"xla": "asked for", "pallas": "there are no Pallas kernels for convolutions"}
        return reasons.get(backend or "", "opencl is not known to be faster here")

    def _run_step(self, node: Node, arrays: list[Any], enter: nested.Enter | None) -> dict[Value, Any]:
        with node.context(), node.eqn.ctx.manager:
            if node in self.fusions:
                return self._launch(self._launches[node], arrays)
            if enter and node in self._operands:
                results = nested.run(node, arrays, enter)
            elif enter and _wants_opencl(node) and not self.site:
                results = _convolve(enter, node.scope, tuple(node.eqn.params.items()), *arrays)
            else:
                if node.name == CONVOLUTION:
                    self._on_xla(node)
                results = node.bind(arrays, **self.pinned.get(node, {}))
                if self._in_place and (
                    in_place.would_be_joined_twice(node)
                    or in_place.would_be_computed_twice(node, self.fusions)
                ):
                    results = lax.optimization_barrier(results)
        return dict(zip(node.outputs, results, strict=True))

    def steps(self) -> list[Node]:
        """The nodes that still have to run: in program order, but what a kernel reads comes before it."""
        ends = [value.source for value in self.graph.results]
        live = self._ancestors([*ends, *(node for node in self.graph.nodes if node.eqn.effects)], {})
        ordered: dict[Node, None] = {}
        for node in live:
            ordered.update(dict.fromkeys(x for x in self._ancestors([node], ordered) if x is not node))
            ordered[node] = None
        return list(ordered)

    def _ancestors(self, nodes: list[Node | None], known: dict[Node, None]) -> list[Node]:
        found: set[Node] = set()
        while nodes:
            if (node := nodes.pop()) and node not in found and node not in known:
                found.add(node)
                nodes += [node.follows, *(value.source for value in self.inputs_of(node))]
        return sorted(found, key=lambda node: node.position)

    def inputs_of(self, node: Node) -> list[Value]:
        return self._operands.get(node, node.inputs)

    def _decide(self, node: Node, op: Gemm, site: Site | None) -> Call | None:
        """Returns what a kernel would run, even if the product stays on XLA."""
        dtype = _operand_type(node)
        op, factors = _read_packed(op, node.inputs[:2], dtype)
        if self._in_place and op.request.config is None:
            op, factors = in_place.before_transposes(op, factors)
            op = replace(op, as_written=node.name not in OWN_PRODUCTS)
        op, quantized = _read_quantized(op, factors, dtype)
        sources = list(map(Source, factors, quantized))
        if op.request.half_sums and dtype == F16 and not any(quantized):
            op = replace(op, half_sums=True)
        if dtype in VALUE_TYPES and not all(quantized):
            return None
        avals = in_operand_order([x.avals(dtype) for x in sources])
        sizes = op.sizes(avals)
        if any(jax.export.is_symbolic_dim(size) or size == 0 for size in sizes.values()):
            return None
        a_picked, b_picked = (in_place.would_be_copied(x.read[0], op, sizes, self._scope) for x in sources)
        op = replace(op, picked=(a_picked, b_picked))

        call = Call((node,), Finder(node, op, sizes, op.acc_dtype(avals[0])).find(), sources, dtype)
        if node.is_convolving:  # channels stay last in memory, whatever order the function has them in
            call.fusion.op = replace(call.fusion.op, out=op.out)
        if site or op.request.config is not None:
            try:
                plan = call.plan(site or Site())
            except (UnsupportedError, ValueError) as error:
                call.fusion = Fusion.alone(node, op, f"the epilogue does not fit: {error}")
                plan = call.plan(site or Site())
        if site:
            if plan.backend == "pallas" and not op.request.backend and _xla_has_fp8(call.fusion.op):
                plan = replace(planner.on_xla("XLA multiplies them as fp8"), product=plan.product)
            self.plans[node] = plan
            if plan.backend == "xla":
                call.fusion = Fusion.alone(node, op)
            call.fusion.op = replace(call.fusion.op, decided=plan)
            # As written, a quantized argument is expanded with all its layers, and only then sliced.
            slices_first = node.scope.takes_quantized and not self.folds and call.expands_a_layer(plan)
            if plan.backend == "xla" and not slices_first:
                if node.name in OWN_PRODUCTS:
                    self.pinned[node] = {"op": replace(node.eqn.params["op"], decided=plan)}
                return call
            if self._in_place and plan.backend == "pallas":
                call.fusion = in_place.in_parts(call.fusion, sizes)
        self._take([call])
        return call

    def _take(self, launch: list[Call]) -> None:
        """Its first product stands for it among the steps."""
        first = launch[0].nodes[0]
        self._launches[first] = launch
        self._operands[first] = in_place.sources([x for call in launch for x in call.read])
        for call in launch:
            self.fusions |= dict.fromkeys(call.nodes, call.fusion)
            for value in call.fusion.stored:
                value.kernel = first

    def _join(self, calls: Sequence[Call], site: Site) -> None:
        readers = defaultdict(list)
        for node in self.steps():
            for value in self.inputs_of(node):
                readers[value].append(node)
        for launch in list(siblings.launches(calls, readers.__getitem__, site)):
            self._take(launch)
            for call in launch:
                for node in call.nodes:
                    self.plans[node] = siblings.described(self.plans[node], call, launch)

    def _launch(self, launch: Sequence[Call], arrays: list[Any]) -> dict[Value, jax.Array]:
        call, op = launch[0], launch[0].fusion.op
        if self._in_place and op.decided and call.expands_a_layer(op.decided):
            arrays = lax.optimization_barrier(arrays)  # or XLA expands all the layers in one fusion
        given = iter(arrays)
        operands = [x.operands(given) for x in launch]
        if len(launch) > 1 or op.parts or any(map(stacks.is_picked, operands[0])):
            results = uncopied.bind([x.fusion.op for x in launch], operands)
        else:
            results = [operation.bind(gemm_p, op, *operands[0], wanted=call.wanted)]
        stored = (value for x in launch for value in x.fusion.stored)
        if self._in_place and in_place.would_be_repeated(stored, self.graph.results):
            results = lax.optimization_barrier(results)
        return {
            value: y for x, own in zip(launch, results, strict=True) for value, y in x.values(own).items()
        }


def _wants_opencl(node: Node) -> bool:
    request = node.scope.request
    return (
        node.name == CONVOLUTION
        and request is not None
        and (request.backend == "opencl" or request.must_use_kernel)
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _convolve(enter: nested.Enter, scope: Scope, params: Any, *arrays: jax.Array) -> Sequence[jax.Array]:
    """Outside `jit` there are no regions, so a convolution gets a `jit` of its own."""
    return enter(scope, lambda x, w: [lax.conv_general_dilated_p.bind(x, w, **dict(params))], arrays)


def _plans(rewrite: Rewrite) -> Iterator[Any]:
    """At any depth."""
    for found in rewrite.found():
        yield found
        for body, unpackings in (
            nested.bodies(found) if isinstance(found, Node) and nested.is_entered(found) else ()
        ):
            yield from _plans(Rewrite(body, nested.inner_scope(found), rewrite.site, unpackings))


def _on_kernels(jaxpr: Any, scope: Scope, site: Site | None) -> Iterator[Product]:
    site = replace(site or Site(), purpose="export" if site and site.purpose == "export" else "estimate")
    plans = _plans(Rewrite(jaxpr, replace(scope, marks_results=False), site))
    return filter(None, (plan._kernel_product for plan in plans if isinstance(plan, Plan)))


def _as_gemm(node: Node) -> Gemm | None:
    params, request = node.eqn.params, node.scope.request
    if node.name in OWN_PRODUCTS:
        op = params["op"]
        return (
            replace(op, request=replace(request, quantized=op.request.quantized))
            if request and op.request.backend is None
            else op
        )
    a, b, *sizes, out = (value.aval for value in (*node.inputs, *node.outputs))
    params = params | {"precision": params["precision"] or lax.Precision.DEFAULT}  # not today's default
    if request is None or (beyond_grouped_kernels if sizes else beyond_kernels)(a, b, out.dtype, params):
        return None
    fields = {"out_dtype": out.dtype, "cotangent_dtype": out.dtype, "weak_type": out.weak_type}
    fields |= {"request": request, "precision": kernel_precision(params["precision"])}
    if node.name == RAGGED_DOT:
        labelled = label_ragged_dot(a, b, sizes[0], params["ragged_dot_dimension_numbers"])
        return GroupedGemm(**labelled, **fields) if labelled else None
    lhs, rhs, labels = label_dot(a.ndim, b.ndim, params["dimension_numbers"])
    return Gemm(axes=Axes(lhs, rhs), out=labels, **fields)


def _operand_type(node: Node) -> Any:
    a, b, out = (value.aval for value in (*node.inputs[:2], *node.outputs))
    is_given = node.name in OWN_PRODUCTS or multiplies_bytes(a.dtype, b.dtype, out.dtype)
    return a.dtype if is_given else checks.dot_types(a, b, out.dtype).operands


def _read_packed(op: Gemm, factors: list[Value], dtype: Any) -> tuple[Gemm, list[Value]]:
    """Takes weights as they were before the function unpacked them."""
    origin = factors[1].origin
    for index, (name, (labels, packing, _)) in enumerate(zip("ab", op.factors, strict=True)):
        if (unpacking := factors[index].unpacking) and not packing:
            labels = (*labels[:-2], labels[-1], labels[-2]) if unpacking.op.k_first else labels
            changes: dict[str, Any] = {f"{name}_packing": unpacking.op.packing}
            op = replace(op, axes=op.axes._replace(**{name: labels}), **changes)
            factors[index] = unpacking.source
            origin = unpacking.op.origin if name == "b" else origin
    return replace(op, b_origin=origin if factors[1].aval.dtype == dtype else None), factors


def _read_quantized(op: Gemm, factors: list[Value], dtype: Any) -> tuple[Gemm, list[Dequantization | None]]:
    """Takes values and scales as they were before the function expanded them."""
    if F64 in (dtype, op.out_dtype) or op.a_packing or op.b_packing or op.half_sums:
        return op, [None, None]
    pairs = zip(factors, op.may_be_quantized, strict=True)
    found = [dequantization.find(x, as_values=True) if may else None for x, may in pairs]
    for name, own in zip("ab", found, strict=True):
        if own:
            labels = getattr(op.axes, name)
            stored = tuple(labels[own.order.index(axis)] for axis in range(len(labels)))
            changes: dict[str, Any] = {f"{name}_quantization": own.form, "b_origin": None}
            op = replace(op, axes=op.axes._replace(**{name: stored}), **changes)
    return replace(op, expanded_dtype=None if dtype in VALUE_TYPES or not any(found) else dtype), found


def _xla_has_fp8(op: Gemm) -> bool:
    """Whether XLA multiplies these as fp8 and takes their scales along: it does if those are scalars."""
    forms = [form for *_, form in op.factors if form]
    is_fp8 = len(forms) == 2 and all(
        form.dtype in (E4M3, E5M2) and form.block == form.shape for form in forms
    )
    return is_fp8 and not op.request.quantized and not _multiplies_by_array(op.epilogue)


def _multiplies_by_array(epilogue: Epilogue) -> bool:
    steps = epilogue.program.steps
    varying = set[int]()
    for position, step in enumerate(steps):
        if (step.op == "input" and epilogue.inputs[step.input]) or varying.intersection(step.args):
            if step.op in ("mul", "div") and position in epilogue.program.dependent:
                return True
            varying |= {position} - epilogue.program.dependent
    return False
