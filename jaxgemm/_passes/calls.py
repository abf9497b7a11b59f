"""A product as its kernel gets it, and the launch that stands for one or several in a graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._core import stacks
from jaxgemm._core.problem import Product
from jaxgemm._core.tails import Tail
from jaxgemm._core.target import LoweringContext
from jaxgemm._dispatch.plans import Plan
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import CAST, MOVES
from jaxgemm._ir.nodes import Node, Value
from jaxgemm._ops import launch as launches
from jaxgemm._ops import operation, sharding, shards
from jaxgemm._ops.labels import Sizes, reorder, shape_of
from jaxgemm._ops.matmul import Gemm
from jaxgemm._ops.matmul_rules import gemm_p
from jaxgemm._passes.dequantization import Dequantization
from jaxgemm._passes.epilogue import Fusion

LAUNCH = "launch"


class Source(NamedTuple):
    """Of a factor."""

    value: Value
    quantized: Dequantization | None

    @property
    def read(self) -> Sequence[Value]:
        return self.quantized.sources if self.quantized else [self.value]

    def avals(self, dtype: Any) -> Sequence[Any]:
        return self.quantized.avals if self.quantized else [self.value.aval.update(dtype=dtype)]

    def arrays(self, given: Iterator[Any], dtype: Any) -> list[jax.Array]:
        if self.quantized:
            return self.quantized.arrays([next(given) for _ in self.read])
        x = jnp.asarray(next(given))
        return [x if x.dtype == dtype else x.astype(dtype)]


def in_operand_order(factors: Sequence[Sequence[Any]]) -> list[Any]:
    """Of each factor's arrays: a, b, their scales, and then all of a gate's."""
    (a, *a_scales), (b, *b_scales), *gate = factors
    return [a, b, *a_scales, *b_scales, *(x for arrays in gate for x in arrays)]


class TailSteps(Protocol):
    @property
    def read(self) -> Sequence[Value]: ...

    def operand(self, given: Sequence[jax.Array]) -> Tail: ...


@dataclass
class Call:
    node: Node  # the product, or the launch that has taken its place
    written: Sequence[Value]  # the product's own two operands
    bare: Gemm  # before any step was fused
    fusion: Fusion
    factors: Sequence[Source]
    dtype: Any  # in which they are multiplied
    plans: list[Plan] = field(default_factory=list)  # for `explain`: its own, after a gate's
    tail: TailSteps | None = None  # whose end is then all that `fusion` stores

    @property
    def read(self) -> list[Value]:
        inputs = *(x.value for x in self.fusion.inputs), *(self.tail.read if self.tail else ())
        return [*(x for own in self.factors for x in own.read), *inputs]

    @property
    def inputs(self) -> list[Value]:
        """With what each view is made of in its place."""
        return [y for x in self.read for y in x.view_of or [x]]

    @property
    def sizes(self) -> Sizes:
        return self.bare.sizes(in_operand_order([x.avals(self.dtype) for x in self.factors[:2]]))

    @property
    def is_on_a_kernel(self) -> bool:
        return bool((plan := self.fusion.op.planned) and plan._kernel_product)

    @property
    def problem(self) -> Product | None:
        problem = self.fusion.op.planned and self.fusion.op.planned._problem
        return problem if isinstance(problem, Product) else None

    @property
    def is_ordinary(self) -> bool:
        """Its operands go to a kernel as they are, with a config that nobody asked for."""
        op = self.fusion.op
        is_special = op.request.config or op.a.packing or op.b.packing or op.weak_type or self.tail
        if type(op) is not Gemm or is_special or self.problem is None:
            return False
        is_expanded = sum(bool(x.quantized) for x in self.factors[:2]) != self.problem.is_quantized
        return not is_expanded and all(x.is_array for x in (*self.fusion.stored, *self.read))

    @property
    def stores_in_order(self) -> bool:
        """Whether its results have their elements as the kernel stores them, which a tail needs."""
        op, frames = self.fusion.op, (frame for _, frame in self.fusion.stored.values())
        return all(x.order == op.out for x in frames) and op.lies_in_order(self.sizes)

    @property
    def wanted(self) -> Any:
        """The results' sharding on an explicit mesh, with the axes in the order of the product's."""
        x, (_, (order, shape)) = list(self.fusion.stored.items())[-1]
        if not (given := sharding.explicit(x.aval)) or len(shape) != len(order):
            return None
        axes = dict(zip(order, given.spec.partitions, strict=False))
        return given.update(spec=jax.P(*map(axes.get, self.fusion.op.out)))

    def shardings(self, mesh: Any) -> list[Any]:
        """Of its results, as far as types tell them."""
        unsplit = jax.NamedSharding(mesh, jax.P(*(None for _ in self.fusion.op.out)))
        return [self.wanted or unsplit] * len(self.fusion.op.epilogue.result_dtypes)

    @property
    def expands_a_layer(self) -> bool:
        """Whether XLA expands a slice of a quantized stack, for a product with floats."""
        plan, quantized = self.fusion.op.planned, [x.quantized for x in self.factors]
        problem = plan and plan._kernel_product
        is_read = problem and problem.is_quantized
        return not is_read and not all(quantized) and any(x and x.is_layer for x in quantized)

    def plan(self, context: LoweringContext) -> Plan:
        op, avals = self.fusion.op, in_operand_order([x.avals(self.dtype) for x in self.factors])
        sizes = op.sizes(avals)
        avals += [_reshaped(value.aval, shape_of(labels, sizes)) for value, labels in self.fusion.inputs]
        return operation.plan_for(op, avals, context, self.wanted)

    def operands(self, arrays: Sequence[Any]) -> list[Any]:
        """From an array or a view for each value that it reads."""

        def convert(*arrays: Any) -> list[jax.Array]:
            given = iter(arrays)
            factors = in_operand_order([x.arrays(given, self.dtype) for x in self.factors])
            sizes = self.fusion.op.sizes(factors)
            return factors + [
                jnp.asarray(x, value.aval.dtype).reshape(shape_of(labels, sizes))
                for x, (value, labels) in zip(given, self.fusion.inputs, strict=True)
            ]

        if self.tail is None:
            return stacks.through(convert, arrays)
        end = len(arrays) - len(self.tail.read)
        return [*stacks.through(convert, arrays[:end]), self.tail.operand([*map(stacks.take, arrays[end:])])]

    def outputs(self, results: Sequence[jax.Array]) -> Iterator[jax.Array]:
        if self.fusion.constraint and not self.tail and not self.fusion.op.epilogue.parts:
            (node, (order, shape)), out = self.fusion.constraint, self.fusion.op.out
            first = reorder(results[0], out, order)
            results = [
                reorder(node.bind([first.reshape(shape)])[0].reshape(first.shape), order, out),
                *results[1:],
            ]
        for x, (index, (order, shape)) in self.fusion.stored.items():
            result = results[index] if self.tail else reorder(results[index], self.fusion.op.out, order)
            yield sharding.reshard(result.reshape(x.aval.shape if self.tail else shape), x.aval.sharding)


class Launch:
    name = LAUNCH

    def __init__(self, calls: Sequence[Call], context: LoweringContext) -> None:
        self.calls, self.context = calls, context
        self.barrier_before = self.barrier_after = self.ends_segment = False
        # Noted now, since later passes may infer other facts.
        self._views = {x: x.view_of for call in calls for x in call.read if x.view_of}
        self._from_slices = {x for call in calls for x in call.read if _comes_from_a_slice(x)}

    def run(self, node: Node, arrays: Sequence[Any]) -> list[jax.Array]:
        given = iter(lax.optimization_barrier(arrays) if self.barrier_before else arrays)

        def argument(x: Value) -> Any:
            if own := self._views.get(x):
                return own.view(x.aval.shape, *(next(given) for _ in own))
            return stacks.row_major(next(given)) if x in self._from_slices else next(given)

        ops, operands = (
            [x.fusion.op for x in self.calls],
            [x.operands([*map(argument, x.read)]) for x in self.calls],
        )
        mesh, plan = sharding.mesh_of([x.aval for x in node.inputs]), ops[0].planned
        if plan and not mesh.manual_axes and operation.is_shared_out(plan, mesh, self.context):
            calls = [
                shards.Call(replace(op, planned=None), op.planned or plan, own, x.shardings(mesh))
                for x, op, own in zip(self.calls, ops, operands, strict=True)
            ]
            results = shards.run(calls, self.context, launches.bind)
        elif (
            len(ops) > 1
            or self.calls[0].tail
            or ops[0].epilogue.parts
            or any(map(stacks.is_view, operands[0]))
        ):
            results = launches.bind(ops, operands)
        else:
            results = [operation.bind(gemm_p, ops[0], *operands[0], wanted=self.calls[0].wanted)]
        results = lax.optimization_barrier(results) if self.barrier_after else results
        if self.ends_segment:  # XLA would inline a single iteration
            results = lax.fori_loop(0, 2, lambda _, x: lax.optimization_barrier(x), results)
        return [y for call, own in zip(self.calls, results, strict=True) for y in call.outputs(own)]

    def report(self) -> Iterator[Plan]:
        return (plan for call in self.calls for plan in call.plans)


def launch(graph: Graph, calls: Sequence[Call]) -> Node:
    """Puts one launch of these in the place of the first. `Graph.commit` must follow."""
    inputs, outputs = (
        [x for call in calls for x in call.inputs],
        [x for call in calls for x in call.fusion.stored],
    )
    node = calls[0].node.as_composite(Launch(calls, graph.context), inputs, outputs)
    for call in calls:
        call.node = node
    return graph.insert(node)


def calls_of(node: Node) -> Sequence[Call]:
    """Those of a launch. Any other node has none."""
    return node.composite.calls if isinstance(node.composite, Launch) else ()


def _comes_from_a_slice(x: Value) -> bool:
    while not x.slice_of and (node := x.comes_from(*MOVES, CAST)):
        x = node.inputs[0]
    return bool(x.slice_of)


def _reshaped(aval: Any, shape: tuple[int, ...]) -> Any:
    """On an explicit mesh only axes of size 1 come and go."""
    if aval.shape == shape:
        return aval
    pairs = zip(aval.sharding.spec.partitions, aval.shape, strict=False)
    spec = [names for names, size in pairs if size > 1 and aval.sharding.mesh.explicit_axes]
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P(*spec)))
