"""Moves the scale of an RMS norm past the products of a few rows that read it.

`(x * r * gain) @ w` is `r * ((x * gain) @ w)`. The gain then joins the epilogue that makes x, and r that of
the product. Its kernel sums the squares while it waits for its weights, so the norm needs no launch. Above 8
rows that would take too long, and the kernel that makes x does most of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgemm._core.problem import BF16, F32, FEW_ROWS
from jaxgemm._core.stacks import SQUARED_ROWS
from jaxgemm._core.tails import PartialNorms
from jaxgemm._dispatch import registry
from jaxgemm._ir.graph import Graph, steps_before
from jaxgemm._ir.names import CAST, ELEMENTWISE, RESHAPES
from jaxgemm._ir.nodes import Node, Squares, Substitute, Value
from jaxgemm._ops.labels import align
from jaxgemm._ops.matmul import label_dot
from jaxgemm._passes import canonicalize
from jaxgemm._passes.calls import Call, calls_of, launch


class _Norm(NamedTuple):
    side: int  # of the product, on which its rows are
    scaling: Node  # multiplies or divides them by r
    scale: Value
    after: list[Node]  # the casts and gains from there to the product


def move_norm_scales(graph: Graph) -> Graph:
    found = {
        x: norm for x in graph.nodes if x.name == "dot_general" and x.scope.request and (norm := _norm(x))
    }
    pays: dict[Node, bool] = {}
    for product, norm in found.items():
        if norm.scaling not in pays:
            with product.eqn.ctx.manager:
                is_quantized = product.inputs[1 - norm.side].quantized_size > 0
                pays[norm.scaling] = is_quantized or graph.would_reach_kernels(
                    _moved(product).jaxpr, product.scope, bool
                )
    rules = {x: _moved for x, norm in found.items() if pays[norm.scaling]}
    return canonicalize.remove_duplicates(graph.rewrite(rules)) if rules else graph


def _norm(product: Node) -> _Norm | None:
    """Not in f16, whose range the rows may leave before they are scaled."""
    summed, batch = product.params["dimension_numbers"]
    for side, x in enumerate(product.inputs):
        is_rows = x.is_plain and tuple(summed[side]) == (x.aval.ndim - 1,) and not batch[side]
        if not is_rows or x.aval.size > FEW_ROWS * x.aval.shape[-1]:
            continue
        after, rows = list[Node](), x.aval
        while x.aval.dtype in (BF16, F32) and (node := x.comes_from(CAST, "mul", "div")):
            others = node.inputs[::-1] if node.name == "mul" else node.inputs[1:]
            if scale := next((y for y in others if _is_scale(y, rows)), None):
                return _Norm(side, node, scale, after[::-1])
            full = [y for y in node.inputs[: 1 if node.name == "div" else 2] if y.aval.shape == rows.shape]
            if not full:
                break
            after.append(node)
            x = max(
                full,
                key=lambda y: y.producer.position if y.producer and y.producer.name not in RESHAPES else -1,
            )
    return None


def _is_scale(x: Value, rows: Any) -> bool:
    """Whether it is one number for each row, worked out from sums of squares alone."""
    if x.aval.size * rows.shape[-1] != rows.size or x.aval.shape[-1:] not in ((), (1,)):
        return False
    _, sources = steps_before([x], lambda y: not y.view_of and bool(y.comes_from(*ELEMENTWISE, *RESHAPES)))
    return any(isinstance(y.view_of, Squares) for y in sources)


def _moved(product: Node) -> Substitute:
    norm = _norm(product)
    assert norm is not None
    inputs = [*dict.fromkeys(x for node in (norm.scaling, *norm.after, product) for x in node.inputs)]
    (rows,) = norm.scaling.outputs
    labels = label_dot(
        product.inputs[0].aval.ndim, product.inputs[1].aval.ndim, product.params["dimension_numbers"]
    )

    def moved(arrays: dict[Value, Any]) -> Sequence[jax.Array]:
        def reading(node: Node, place: int, x: jax.Array) -> list[jax.Array]:
            """Only there: any other operand keeps its scale, even if it is the same value."""
            return [x if i == place else arrays[y] for i, y in enumerate(node.inputs)]

        value, x = rows, next(arrays[x] for x in norm.scaling.inputs if x is not norm.scale)
        for node in norm.after:
            (x,), (value,) = node.bind(reading(node, node.inputs.index(value), x)), node.outputs
        (sums,) = product.bind(reading(product, norm.side, x), preferred_element_type=F32)
        scale = jnp.reshape(arrays[norm.scale], rows.aval.shape[:-1]).astype(F32)
        scale = align(scale, labels[norm.side][:-1], labels[2])
        return [
            (sums * scale if norm.scaling.name == "mul" else sums / scale).astype(
                product.outputs[0].aval.dtype
            )
        ]

    return Substitute.of_values(moved, inputs)


def store_partial_norms(graph: Graph) -> Graph:
    readers: dict[Value, list[tuple[Node, Value]]] = {}
    for node in graph.nodes:
        for x in (x for call in calls_of(node) for x in call.read):
            if isinstance(x.view_of, Squares) and x.aval.size > SQUARED_ROWS:
                readers.setdefault(x.view_of.rows, []).append((node, x))
    changed: dict[Node, Sequence[Call]] = {}
    for rows, found in readers.items():
        calls = changed.get(rows.producer, calls_of(rows.producer)) if rows.producer else ()
        if len(calls) == 1 and (call := _with_norms(calls[0], rows, graph)):
            changed = {node: calls_of(node) for node, _ in found} | changed | {call.node: [call]}
            for _, x in found:
                x.view_of = Squares([*call.fusion.stored][-1])
    for calls in changed.values():
        launch(graph, calls)
    return graph.commit()


@dataclass
class _Norms:
    result: int
    read = ()

    def operand(self, given: Sequence[jax.Array]) -> PartialNorms:
        return PartialNorms(self.result)


def _with_norms(call: Call, rows: Value, graph: Graph) -> Call | None:
    op, stored, problem, plan = call.fusion.op, call.fusion.stored, call.problem, call.plans[-1]
    if not (problem and call.is_on_a_kernel and call.is_ordinary and call.stores_in_order):
        return None
    with call.node.eqn.ctx.manager:
        is_taken = registry.open_backend(plan.backend, graph.context.target()).takes_norms(
            problem, plan.config
        )
    if not is_taken or rows.aval.shape[-1] != problem.n or problem.n % PartialNorms.RUN or op.epilogue.parts:
        return None
    result, frame = stored[rows]
    shape = (*rows.aval.shape[:-1], problem.n // PartialNorms.RUN)
    stored = stored | {Value(rows.aval.update(shape=shape, dtype=F32)): (len(problem.result_dtypes), frame)}
    return replace(call, fusion=replace(call.fusion, stored=stored), tail=_Norms(result))
