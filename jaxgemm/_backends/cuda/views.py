"""Spares XLA's copies around a kernel: of a layer's slice out of its stack, and of a result's parts."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxgemm._core.problem import FEW_ROWS, Product
from jaxgemm._core.stacks import SliceView, take
from jaxgemm._ir.facts import Tracked
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.importer import holds_products
from jaxgemm._ir.names import UPDATES
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._jax import internals
from jaxgemm._passes import loops, nested
from jaxgemm._passes.caches import updated_input
from jaxgemm._passes.calls import Call, calls_of, launch
from jaxgemm._passes.epilogue import Fusion

_MOST_UNROLLED = 128  # layers


def find_slices(graph: Graph) -> Graph:
    """From here on, a product reads its operands where they lie: in a stack, or before a transpose."""
    return graph.track(Tracked.SLICES)


def index_scans(graph: Graph) -> Graph:
    """Where a kernel would then read a layer in place."""

    def if_it_pays(node: Node) -> Substitute | None:
        found = _indexed(node, caches := _caches(node, graph) if graph.context.devices == 1 else {})
        pays = found and (caches or graph.would_reach_kernels(found.jaxpr, node.scope, _reads_a_slice))
        return found if pays else None

    return graph.rewrite({x: if_it_pays for x in graph.nodes if x.name == "scan" and nested.is_entered(x)})


def _reads_a_slice(problem: Product) -> bool:
    return problem.a.is_slice or problem.b.is_slice


def _has_few_rows(x: Any) -> bool:
    return math.prod(jnp.shape(x)[:-1]) <= FEW_ROWS


def _caches(scan: Node, graph: Graph) -> dict[int, int]:
    """The stacked results that only update a stacked operand, each with that operand."""
    (carried, sliced), jaxpr = nested.roles(scan), scan.params["jaxpr"]
    if not holds_products(scan.eqn, UPDATES) or len(jaxpr.out_avals) == len(carried):
        return {}
    (body,) = loops.bodies(scan, graph.context)
    operands = {body.inputs[i]: i for i in sliced if scan.inputs[i].is_plain}
    found = {i: updated_input(x) for i, x in enumerate(body.results) if i >= len(carried)}
    return {
        i: operands.pop(x)
        for i, x in found.items()
        if x in operands and x.aval.shape == body.results[i].aval.shape
    }


def store_parts(graph: Graph) -> Graph:
    """Where all that reads a kernel's one result cuts it into runs of columns: q, k and v."""
    for call in (call for node in graph.nodes for call in calls_of(node)):
        if call.is_on_a_kernel and not call.tail and (fusion := _in_parts(call)):
            launch(graph, [replace(call, fusion=fusion)])
    return graph.commit()


def _in_parts(call: Call) -> Fusion | None:
    (whole, (_, frame)), *others = call.fusion.stored.items()
    if others or not frame.order or whole.aval.sharding.mesh.explicit_axes:
        return None
    pieces = list(_pieces(whole, columns := call.sizes[frame.order[-1]]))
    runs = sorted({run for _, run in pieces})
    edges = [0, *(end for _, end in runs)]
    is_cover = (
        runs == list(itertools.pairwise(edges)) and edges[-1] == columns and len(set(edges)) == len(edges)
    )
    if len(runs) < 2 or not is_cover:
        return None
    op = call.fusion.op.with_epilogue(parts=tuple(end - start for start, end in runs))
    stored = {x: (runs.index(run), frame._replace(shape=x.aval.shape)) for x, run in pieces}
    return replace(call.fusion, op=op, stored=stored)


def _pieces(x: Value, columns: int, order: Sequence[int] = ()) -> Iterator[tuple[Value, tuple[int, int]]]:
    """Each with its columns. Any other use reads them all. `order` has a transposed x's stored axes."""
    yield from [(x, (0, columns))] * x.is_result
    axes, shape = order or range(x.aval.ndim), x.aval.shape
    for user in x.users:
        if not order and (user.only_reshapes or user.name == "transpose"):
            yield from _pieces(user.outputs[0], columns, user.params.get("permutation", ()))
            continue
        if (axis := cut_axis(user)) is None:
            yield x, (0, columns)
            continue
        lengths = [piece.aval.size * shape[axis] // x.aval.size for piece in user.outputs]
        kept = [own for i, own in enumerate(axes) if (max(lengths) if i == axis else shape[i]) > 1]
        stride = math.prod(size for own, size in zip(axes, shape, strict=True) if own > axes[axis])
        if shape[axis] * stride != columns or kept != sorted(kept):
            yield x, (0, columns)
            continue
        start = user.params["start_indices"][axis] * stride if user.name == "slice" else 0
        for piece, length in zip(user.outputs, lengths, strict=True):
            yield piece, (start, start := start + length * stride)


def cut_axis(node: Node) -> int | None:
    """If the step takes runs of its input along one axis: that one."""
    if node.name not in ("split", "unstack", "slice") or not node.inputs[0].is_plain:
        return None
    if node.name != "slice":
        return node.params["axis"]
    pairs = enumerate(zip(node.inputs[0].aval.shape, node.outputs[0].aval.shape, strict=True))
    axes = [axis for axis, (before, after) in pairs if before != after]
    return axes[0] if len(axes) == 1 and set(node.params["strides"] or [1]) == {1} else None


def _indexed(node: Node, caches: Mapping[int, int]) -> Substitute | None:
    """A `scan` that counts its iterations and indexes its stacks, so that its body can see them whole.

    It carries its `caches`, and writes each layer back.
    """
    (carried, sliced), params = nested.roles(node), node.params
    stacks = [i for i in sliced if node.inputs[i].is_array]
    if not stacks:
        return None

    def loop(*args: Any) -> list[Any]:
        def step(state: Any, slices: dict[int, Any]) -> Any:
            index, carry, cached = state
            slices = slices | {i: take(SliceView(cached.get(i, args[i]), index)) for i in stacks}
            operands = *args[: carried.start], *carry, *(slices[i] for i in sliced)
            results = dict(enumerate(internals.evaluate(params["jaxpr"], *operands)))
            carry = [results.pop(i) for i in range(len(carried))]
            cached = {
                i: lax.dynamic_update_index_in_dim(
                    cached[i], results.pop(result), index, 0, allow_negative_indices=False
                )
                for result, i in caches.items()
            }
            return (index - 1 if params["reverse"] else index + 1, carry, cached), results

        index = jnp.int32(params["length"] - 1 if params["reverse"] else 0)
        first = index, [args[i] for i in carried], {i: args[i] for i in caches.values()}
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        if caches and params["length"] <= _MOST_UNROLLED and all(map(_has_few_rows, first[1])):
            # The layers then share the small kernels for their masks and rotations.
            options["unroll"] = True
        (_, carry, cached), stacked = lax.scan(
            step, first, {i: args[i] for i in sliced if i not in stacks}, **options
        )
        stacked |= {result: cached[i] for result, i in caches.items()}
        return [*carry, *(stacked[i] for i in sorted(stacked))]

    return Substitute.tracing(loop, node.inputs)
