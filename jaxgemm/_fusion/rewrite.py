"""Decides which of a graph's products go to kernels, and runs the graph so."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._core import checks
from jaxgemm._core.backend import UnsupportedError
from jaxgemm._core.target import Site
from jaxgemm._fusion import nested
from jaxgemm._fusion.epilogue import Finder, Fusion
from jaxgemm._fusion.graph import PRODUCTS, Graph, Node, Value
from jaxgemm._fusion.translate import CAST, RESHAPES
from jaxgemm._planning import planner
from jaxgemm._planning.coverage import beyond_kernels, kernel_precision
from jaxgemm._planning.planner import Plan
from jaxgemm._primitives import operation, sharding
from jaxgemm._primitives.gemm import gemm_p
from jaxgemm._primitives.labels import reorder, shape_of
from jaxgemm._primitives.product import Axes, Gemm, label_dot


class Rewrite:
    def __init__(self, graph: Graph, site: Site | None) -> None:
        """With no `site`, as in an eager call, every product is fused, and planned where it lands."""
        self.graph, self.site = graph, site
        self.plans: dict[Node, Plan] = {}
        self.fusions: dict[Node, Fusion] = {}  # the other products stay as they were written
        # jaxgemm's own products that go to XLA, with parameters that keep them from being planned again.
        self.pinned: dict[Node, dict[str, Gemm]] = {}
        self._operands = {node: nested.operands(node) for node in graph.nodes if nested.is_entered(node)}
        for node in graph.nodes:
            if node.name in PRODUCTS and (op := _as_gemm(node)):
                with node.eqn.ctx.manager:
                    self._decide(node, op)

    def run(self, args: Sequence[Any], enter: nested.Enter) -> list[Any]:
        values: dict[Value, Any] = dict(zip(self.graph.inputs, args, strict=True))
        steps = self.steps()
        uses = Counter(value for node in steps for value in self._inputs(node))
        for node in steps:
            inputs = self._inputs(node)
            arrays = [values.get(value, value.constant) for value in inputs]
            with node.context(), node.eqn.ctx.manager:
                if node in self.fusions:
                    values.update(self._launch(node, arrays))
                elif node in self._operands:
                    values.update(zip(node.outputs, nested.run(node, arrays, enter), strict=True))
                else:
                    results = node.bind(arrays, **self.pinned.get(node, {}))
                    values.update(zip(node.outputs, results, strict=True))
            uses.subtract(inputs)
            for value in inputs:
                if not uses[value] and not value.is_result:
                    values.pop(value, None)  # outside `jit`, this frees the array
        return [values.get(value, value.constant) for value in self.graph.results]

    def steps(self) -> list[Node]:
        """The nodes that still have to run: in program order, but what a kernel reads comes before it."""
        ends = [value.kernel or value.maker for value in self.graph.results]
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
                nodes += [node.follows, *(value.kernel or value.maker for value in self._inputs(node))]
        return sorted(found, key=lambda node: node.position)

    def _inputs(self, node: Node) -> list[Value]:
        return self._operands.get(node, node.inputs)

    def _decide(self, node: Node, op: Gemm) -> None:
        dtype = _operand_type(node)
        op, factors = _read_packed(op, node.inputs[:2], dtype)
        avals = [x.aval.update(dtype=dtype) for x in factors]
        sizes = op.bare(dtype).sizes(avals)
        if any(jax.export.is_symbolic_dim(size) or size == 0 for size in sizes.values()):
            return

        def plan_of(fusion: Fusion) -> Plan:
            inputs = [_reshaped(value.aval, shape_of(labels, sizes)) for value, labels in fusion.inputs]
            return operation.plan_for(fusion.op, avals + inputs, self.site or Site(), _wanted(fusion))

        fusion = Finder(node, op, sizes, op.acc_dtype(avals[0])).find()
        if self.site or op.request.config is not None:
            try:
                plan = plan_of(fusion)
            except (UnsupportedError, ValueError) as error:
                plan = plan_of(fusion := Fusion.alone(node, op, f"the epilogue does not fit: {error}"))
        if self.site:
            if plan.backend == "pallas" and not op.request.backend and all(map(_is_fp8, node.inputs[:2])):
                plan = replace(planner.on_xla("XLA multiplies them as fp8"), product=plan.product)
            self.plans[node] = plan
            if plan.backend == "xla":
                if node.eqn.primitive is gemm_p:
                    self.pinned[node] = {"op": replace(node.eqn.params["op"], decided=plan)}
                return
            fusion.op = replace(fusion.op, decided=plan)
        self.fusions[node] = fusion
        self._operands[node] = [*factors, *(leaf.value for leaf in fusion.inputs)]
        for value in fusion.stored:
            value.kernel = node

    def _launch(self, node: Node, arrays: list[Any]) -> dict[Value, jax.Array]:
        fusion, dtype = self.fusions[node], _operand_type(node)
        op, factors = fusion.op, [jnp.asarray(x) for x in arrays[:2]]
        factors = [x if x.dtype == dtype else x.astype(dtype) for x in factors]
        sizes = op.bare(op.out_dtype).sizes(factors)
        inputs = [
            jnp.asarray(x, value.aval.dtype).reshape(shape_of(labels, sizes))
            for x, (value, labels) in zip(arrays[2:], fusion.inputs, strict=True)
        ]
        results = operation.bind(gemm_p, op, *factors, *inputs, wanted=_wanted(fusion))
        return {
            x: sharding.reshard(reorder(results[index], op.out, order).reshape(shape), x.aval.sharding)
            for x, (index, (order, shape)) in fusion.stored.items()
        }


def _as_gemm(node: Node) -> Gemm | None:
    params, request = node.eqn.params, node.scope.request
    if getattr(node.eqn.ctx, "compute_type", None):
        return None
    if node.eqn.primitive is gemm_p:
        op = params["op"]
        return replace(op, request=request) if request and op.request.backend is None else op
    a, b, out = (value.aval for value in (*node.inputs, *node.outputs))
    params = params | {"precision": params["precision"] or lax.Precision.DEFAULT}  # not today's default
    if request is None or beyond_kernels(a, b, out.dtype, params):
        return None
    lhs, rhs, labels = label_dot(a.ndim, b.ndim, params["dimension_numbers"])
    return Gemm(
        axes=Axes(lhs, rhs),
        out=labels,
        out_dtype=out.dtype,
        cotangent_dtype=out.dtype,
        request=request,
        precision=kernel_precision(params["precision"]),
        weak_type=out.weak_type,
    )


def _operand_type(node: Node) -> Any:
    a, b, out = (value.aval for value in (*node.inputs[:2], *node.outputs))
    return a.dtype if node.eqn.primitive is gemm_p else checks.gemm_types(a, b, None, out.dtype).operands


def _read_packed(op: Gemm, factors: list[Value], dtype: Any) -> tuple[Gemm, list[Value]]:
    """Takes weights as they were before the function unpacked them."""
    origin = factors[1].origin
    for index, (name, (labels, packing)) in enumerate(zip("ab", op.factors, strict=True)):
        if (unpacking := factors[index].unpacking) and not packing:
            labels = (*labels[:-2], labels[-1], labels[-2]) if unpacking.op.k_first else labels
            changes: dict[str, Any] = {f"{name}_packing": unpacking.op.packing}
            op = replace(op, axes=op.axes._replace(**{name: labels}), **changes)
            factors[index] = unpacking.source
            origin = unpacking.op.origin if name == "b" else origin
    return replace(op, b_origin=origin if factors[1].aval.dtype == dtype else None), factors


def _reshaped(aval: Any, shape: tuple[int, ...]) -> Any:
    """On an explicit mesh only axes of size 1 come and go."""
    if aval.shape == shape:
        return aval
    pairs = zip(aval.sharding.spec.partitions, aval.shape, strict=False)
    spec = [names for names, size in pairs if size > 1 and aval.sharding.mesh.explicit_axes]
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P(*spec)))


def _wanted(fusion: Fusion) -> Any:
    return sharding.explicit(list(fusion.stored)[-1].aval)


def _is_fp8(value: Value) -> bool:
    """Whether the value is an 8-bit float array that was only cast, scaled and moved."""
    while (node := value.maker) and node.name in (*RESHAPES, CAST, "transpose", "mul", "div"):
        # Of a product's factors, the scale is the smaller one or a broadcast.
        arrays = [x for x in node.inputs if not (x.maker and x.maker.name == "broadcast_in_dim")]
        value = max(arrays or node.inputs, key=lambda x: x.aval.size)
        if jnp.issubdtype(value.aval.dtype, jnp.floating) and value.aval.dtype.itemsize == 1:
            return True
    return False
