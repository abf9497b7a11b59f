"""Plans each product with the steps that its kernel could take, and puts a launch in the place of those."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import lax

from jaxgemm._core.blocks import VALUE_TYPES
from jaxgemm._core.problem import F16, F64
from jaxgemm._core.reasons import Cause, Reason, UnsupportedError
from jaxgemm._core.target import LoweringContext
from jaxgemm._dispatch import registry
from jaxgemm._dispatch.plans import Plan, on_xla
from jaxgemm._dispatch.registry import XLA
from jaxgemm._ir.facts import Tracked
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import CONVOLUTION, OWN_PRODUCTS, PRODUCTS, RAGGED_DOT, STATISTICS
from jaxgemm._ir.nodes import Node, Scope, Slice, Value
from jaxgemm._ir.scope import enter
from jaxgemm._ops import grouped, matmul
from jaxgemm._ops.convolution import Convolution
from jaxgemm._ops.matmul import Gemm
from jaxgemm._passes import dequantization
from jaxgemm._passes.calls import Call, Source, in_operand_order, launch
from jaxgemm._passes.epilogue import Finder, Fusion


def select_kernels(graph: Graph) -> Graph:
    for node in graph.nodes:
        if node.name == CONVOLUTION and node.scope.request and node.plan is None:
            leave_convolution(graph, node)
        elif node.name in PRODUCTS and node.plan is None and (op := as_operation(node)):
            select(graph, node, op, graph.context)
    return graph.commit()


def as_operation(node: Node) -> Gemm | None:
    """If the scope and some kernel cover the product."""
    request = node.scope.request
    if node.name in OWN_PRODUCTS:
        op = node.params["op"]
        is_inherited = request and op.request.backend is None
        return replace(op, request=replace(request, quantized=op.request.quantized)) if is_inherited else op  # type: ignore[type-var]
    avals, kind = (
        [x.aval for x in (*node.inputs, *node.outputs)],
        grouped if node.name == RAGGED_DOT else matmul,
    )
    op = kind.from_equation(node.params, avals, request) if request else None
    return op if isinstance(op, Gemm) else None


def select(graph: Graph, node: Node, op: Gemm, context: LoweringContext) -> Node:
    """Returns the launch, or else the node with its plan. `Graph.commit` must follow."""
    with node.eqn.ctx.manager:
        if (call := _fused(graph, node, op)) is None:
            return node
        if context.purpose != "defer" or op.request.config is not None:
            plan = _plan(call, context)
            if plan._has(Cause.NOT_FASTER) and any(
                y.name == STATISTICS for x in call.fusion.stored for y in x.users
            ):
                plan = _on_a_kernel(call, context)  # which spares the passes over a loss's logits
    if context.purpose != "defer":
        call.plans = [_noting_expansion(plan, call)._noting(node.remark)]
        call.fusion = Fusion.alone(node, call.bare) if plan.backend == XLA else call.fusion
        call.fusion.op = replace(call.fusion.op, planned=plan)
        # As written, a quantized argument is expanded with all its layers, and only then sliced.
        slices_first = node.scope.takes_quantized and Tracked.KNOWN_ARRAYS not in graph.tracked
        if plan.backend == XLA and not (slices_first and call.expands_a_layer):
            node.plan, node.candidate = call.plans[0], call
            if node.name in OWN_PRODUCTS:  # or its own lowering would plan it again
                node.params, graph.is_changed = {"op": replace(node.params["op"], planned=plan)}, True
            return node
    return launch(graph, [call])


def _fused(graph: Graph, node: Node, op: Gemm) -> Call | None:
    """The product on its operands as they are stored, with the longest epilogue."""
    a, b, out = (x.aval for x in (*node.inputs[:2], *node.outputs))
    dtype = a.dtype if node.name in OWN_PRODUCTS else matmul.operand_type(a, b, out.dtype)
    op, factors = _read_packed(op, node.inputs[:2], dtype)
    if Tracked.SLICES in graph.tracked and op.request.config is None:
        op, factors = _before_transposes(op, factors)
    op, sources = _read_quantized(op, factors, dtype)
    if op.request.f16_accumulation and dtype == F16 and not any(x.quantized for x in sources):
        op = replace(op, f16_accumulation=True)
    if dtype in VALUE_TYPES and not all(x.quantized for x in sources):
        return None
    avals = in_operand_order([x.avals(dtype) for x in sources])
    if any(jax.export.is_symbolic_dim(size) or size == 0 for size in op.sizes(avals).values()):
        return None
    slices = (isinstance(x.read[0].view_of, Slice) for x in sources)
    op = op.with_factors(own._replace(is_slice=x) for own, x in zip(op.factors, slices, strict=True))
    fusion = Finder(node, op, op.sizes(avals), op.acc_dtype(avals[0])).find()
    if node.is_convolving:  # channels stay last in memory, whatever order the function has them in
        fusion.op = replace(fusion.op, out=op.out)
    return Call(node, node.inputs[:2], op, fusion, sources, dtype)


def _plan(call: Call, context: LoweringContext) -> Plan:
    try:
        return call.plan(context)
    except (UnsupportedError, ValueError) as error:
        call.fusion = Fusion.alone(call.node, call.bare, f"the epilogue does not fit: {error}")
        return call.plan(context)


def _on_a_kernel(call: Call, context: LoweringContext) -> Plan:
    op, provider = call.fusion.op, registry.default_on(context.target().platform)
    call.fusion.op = replace(
        op, request=replace(op.request, backend=provider.name if provider else None, strict=False)
    )
    return _plan(call, context)


def _noting_expansion(plan: Plan, call: Call) -> Plan:
    weights = next((x for x in call.factors[::-1] if dequantization.is_expansion(x.value)), None)
    is_read = plan._kernel_product and plan._kernel_product.is_quantized
    if weights is None or is_read or plan._has(Cause.EXPANDED, Cause.NATIVE_FP8):
        return plan
    remedy = "pass their .dequantize() to expand them once"
    if not weights.quantized:
        remedy = "no kernel can follow the steps from their codes, so take those before quantizing"
    return plan._noting(Cause.EXPANDED("weights", f": {remedy}"))


def _read_packed(op: Gemm, values: Sequence[Value], dtype: Any) -> tuple[Gemm, list[Value]]:
    """Takes weights as they were before the function unpacked them."""
    factors, found = [], []
    for factor, x in zip(op.factors, values, strict=True):
        origin = x.origin
        if x.unpacking and not factor.packing:
            (own, x), labels = x.unpacking, factor.labels
            labels = (*labels[:-2], labels[-1], labels[-2]) if own.k_first else labels
            factor, origin = factor._replace(labels=labels, packing=own.packing), own.origin
        factors.append(factor._replace(origin=origin if x.aval.dtype == dtype else None))
        found.append(x)
    return op.with_factors(factors), found


def _before_transposes(op: Gemm, values: Sequence[Value]) -> tuple[Gemm, list[Value]]:
    """As in `x @ w.T`. XLA cannot fuse a transpose into a kernel that is not its own."""
    factors, found = [], []
    for factor, x in zip(op.factors, values, strict=True):
        while not (factor.packing or x.quantized_size) and (node := x.comes_from("transpose")):
            order, x = list(node.params["permutation"]), node.inputs[0]
            factor = factor._replace(labels=tuple(factor.labels[order.index(i)] for i in range(len(order))))
        factors.append(factor)
        found.append(x)
    return op.with_factors(factors), found


def _read_quantized(op: Gemm, values: Sequence[Value], dtype: Any) -> tuple[Gemm, list[Source]]:
    """Takes codes and scales as they were before the function expanded them."""
    is_excluded = F64 in (dtype, op.out_dtype) or op.a.packing or op.b.packing or op.f16_accumulation
    factors, sources = [], []
    for factor, x, may in zip(op.factors, values, op.may_be_quantized, strict=True):
        if own := dequantization.find(x, as_values=True) if may and not is_excluded else None:
            stored = tuple(factor.labels[own.order.index(axis)] for axis in range(len(own.order)))
            factor = factor._replace(labels=stored, quantization=own.form, origin=None)
        factors.append(factor)
        sources.append(Source(x, own))
    is_expandable = dtype not in VALUE_TYPES and any(x.quantized for x in sources)
    return replace(op.with_factors(factors), expanded_dtype=dtype if is_expandable else None), sources


# Convolutions reach kernels only through a backend's own pass.


def leave_convolution(graph: Graph, node: Node, why: Reason | None = None) -> None:
    request = node.scope.request
    assert request is not None
    if graph.context.purpose == "defer":
        if request.backend not in (None, XLA):
            graph.convert(node, _Jitted())
        return
    if why is None and request.backend in (None, XLA):
        why = Cause.ASKED() if request.backend else Cause.NOT_FASTER("a kernel", graph.context.target())
    why = why or Cause.DECLINED(request.backend, registry.named(request.backend)[0].without_convolutions)
    if request.must_use_kernel and graph.context.purpose != "estimate":
        raise UnsupportedError(
            f"backend={request.backend!r} cannot run this convolution: {why}. backend={XLA!r} can."
        )
    node.plan = Convolution.of(node.eqn).describing(on_xla(why))


@dataclass
class _Jitted:
    """A backend's passes run only under `jit`, so an eager convolution gets one of its own."""

    name = "jitted_convolution"

    def run(self, node: Node, arrays: Sequence[Any]) -> Sequence[Any]:
        return _convolve(node.scope, tuple(node.params.items()), *arrays)

    def report(self) -> Iterator[Any]:
        return iter(())


@functools.partial(jax.jit, static_argnums=(0, 1))
def _convolve(scope: Scope, params: Any, *arrays: jax.Array) -> Sequence[jax.Array]:
    return enter(scope, lambda x, w: [lax.conv_general_dilated_p.bind(x, w, **dict(params))], arrays)
