"""The grouped product: its operation, its primitive and that primitive's rules.

With g(r) the group of row r, it is one of the three derivatives of `sum(x[r, k] * w[g(r), k, n] * y[r, n])`.
So it is closed under transposition, which lax's is not. Further labels are batch axes of the result.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jaxgemm._core.groups import Side, as_int32, bounds
from jaxgemm._core.problem import INT32, Product
from jaxgemm._core.program import Program
from jaxgemm._core.stacks import take
from jaxgemm._core.target import Target
from jaxgemm._dispatch import planner, registry
from jaxgemm._dispatch.coverage import beyond_grouped_kernels
from jaxgemm._dispatch.plans import Plan, Request
from jaxgemm._ops import operation, primitives, sharding
from jaxgemm._ops.expert_windows import Windows, experts_in_window
from jaxgemm._ops.labels import (
    GROUP,
    ROWS,
    K,
    Labels,
    N,
    Sizes,
    among,
    insert_label,
    new_label,
    reorder,
    shape_of,
    sum_to,
    without,
)
from jaxgemm._ops.matmul import Epilogue, Gemm, as_traced, fields_of
from jaxgemm._ops.matricize import Arrangement, Factor
from jaxgemm._ops.operation import Launcher, is_zero

_CORE = ROWS, GROUP, K, N

grouped_p = primitives.define("grouped")


@dataclass(frozen=True, kw_only=True, repr=False)
class GroupedGemm(Gemm):
    """a has the rows. The group sizes follow the factors, as an input that the epilogue does not read."""

    groups: int
    size_labels: Labels = (GROUP,)

    @functools.cached_property
    def epilogue(self) -> Epilogue:
        bare = Epilogue(Program(), (self.size_labels,), (self.out_dtype,), "")
        return self.after if isinstance(self.after, Epilogue) else bare

    @property
    def side(self) -> Side:
        return "m" if ROWS in self.out else "k"

    @property
    def may_be_quantized(self) -> tuple[bool, bool]:
        return False, self.side == "m"

    def sizes(self, avals: Sequence[Any]) -> Sizes:
        return {**super().sizes(avals), GROUP: self.groups}

    def may_be_uneven(self, label: int) -> bool:
        return False

    @property
    def addends(self) -> int:
        return len(self.epilogue.inputs) - 1

    def on_shard(self, split: sharding.Split) -> "GroupedGemm":
        return replace(super().on_shard(split), groups=self.groups // split.parts(GROUP))

    def run_on_shards(
        self, split: sharding.Split, target: Target, launch: Launcher, operands: Sequence[Any]
    ) -> Sequence[jax.Array]:
        """The sizes count the rows of the whole array. A device's first group must start its rows."""
        op, first = self.on_shard(split), len(self.without_inputs(operands))
        factors, (sizes, *inputs) = [*operands[:first]], operands[first:]
        if ROWS in split.axes or GROUP in split.axes:
            sizes, skipped = self._own_groups(split, as_int32(take(sizes)), self.sizes(operands)[ROWS])

        def rolled(x: Any, labels: Labels, sign: int) -> Any:
            if GROUP not in split.axes or ROWS not in labels:
                return x
            return jnp.roll(take(x), sign * skipped, labels.index(ROWS))

        factors = [rolled(x, labels, -1) for x, labels in zip(factors, self.operand_labels, strict=False)]
        if not op.summed_over:
            return launch(op, [*factors, sizes, *inputs])
        dtype = self.product_dtype or self.acc_dtype(factors[0])
        (part,) = launch(replace(op.bare(dtype), summed_over=(), scattered=()), [*factors, sizes])
        total = sharding.summed_across(rolled(part, self.out, 1), self.out, op.summed_over, op.scattered)
        return op._finish(total.astype(self.acc_dtype(factors[0])), [sizes, *inputs])

    def _own_groups(self, split: sharding.Split, sizes: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
        """The sizes of a device's groups among its rows, and how many of those come before the first."""
        axis, count = self.size_labels.index(GROUP), self.groups // split.parts(GROUP)
        sizes = (
            lax.all_gather(sizes, split.axes[GROUP], axis=axis, tiled=True) if GROUP in split.axes else sizes
        )
        row, group = (lax.axis_index(split.axes[x]) if x in split.axes else 0 for x in (ROWS, GROUP))
        edges = jnp.apply_along_axis(bounds, axis, sizes, rows * split.parts(ROWS))
        edges = jnp.clip(
            lax.dynamic_slice_in_dim(edges, group * count, count + 1, axis) - row * rows, 0, rows
        )
        return jnp.diff(edges, axis=axis), edges.reshape(-1)[0]

    def split_units(self) -> Mapping[int, int]:
        """Where each matrix of a batch has its own sizes, no one shift would serve."""
        return {**super().split_units(), **({GROUP: sharding.WHOLE} if len(self.size_labels) > 1 else {})}

    def plan(self, avals: Sequence[Any], target: Target, **conditions: bool) -> Plan:
        if not self.summed_over:
            return super().plan(avals, target, **conditions)
        bare = replace(
            self.bare(self.product_dtype or self.acc_dtype(avals[0])), summed_over=(), scattered=()
        )
        return bare.plan(avals[: len(bare.operand_labels)], target, **conditions)

    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]:
        if 0 in (sizes := self.sizes(operands)).values():
            return [jnp.zeros(shape_of(self.out, sizes), self.out_dtype)]
        first = len(self.without_inputs(operands))
        operands = (*operands[:first], as_int32(take(operands[first])), *operands[first + 1 :])
        if plan.backend == registry.XLA:
            return self._on_kernel(operands, plan, target)
        if (experts := self._experts_at_once(plan, target, sizes)) < self.groups:
            windows = Windows(sizes, experts, without(self.size_labels, (GROUP,)))
            return self._run_in(windows, plan, target, operands)
        return super().run(plan, target, *operands)

    def _experts_at_once(self, plan: Plan, target: Target, sizes: Sizes) -> int:
        """All, unless the kernel reads a copy of them."""
        backend = registry.open_backend(plan.backend, target)
        assert plan._kernel_product
        problem = planner.as_seen_by(backend, plan._kernel_product)
        is_expanded = self.b.quantization and not problem.is_quantized
        is_unpacked = self.b.packing and not problem.b.layout
        if self._can_be_cut and (is_expanded or is_unpacked or backend.copies_b(problem, plan.config)):
            nbytes = math.prod(shape_of(self.b.labels, sizes)) * problem.b.dtype.itemsize
            return experts_in_window(self.groups, nbytes)
        return self.groups

    @property
    def _can_be_cut(self) -> bool:
        """Into windows. Not if experts or rows share a scale, a byte or a packed block."""
        is_packed = self.a.packing or (self.b.packing and GROUP in self.b.labels[-2:])
        return self.side == "m" and not is_packed and super().split_units().get(GROUP, 1) == 1

    def _run_in(
        self, windows: Windows, plan: Plan, target: Target, operands: Sequence[jax.Array]
    ) -> list[jax.Array]:
        labelled = list(zip(operands, self.operand_labels, strict=True))
        first, size_labels = len(self.without_inputs(operands)), (*windows.mapped, GROUP)
        group_sizes = reorder(*labelled.pop(first), size_labels)
        b_shape = shape_of(self.b.labels, {**windows.sizes, GROUP: windows.experts})
        inputs = size_labels, *map(windows.labels, self.epilogue.inputs[1:])
        op = replace(
            self.with_epilogue(inputs=inputs, parts=()),
            a=Factor(windows.labels(self.a.labels)),
            b=Factor(*self.b[:2], self.b.quantization and self.b.quantization.resized(b_shape)),
            groups=windows.experts,
            size_labels=size_labels,
        )

        def product(own_sizes: jax.Array, *own: jax.Array) -> Sequence[jax.Array]:
            return op.run(plan, target, *own[:first], own_sizes, *own[first:])

        return windows.run(product, labelled, group_sizes, self.out, self.epilogue.result_dtypes)

    def _decomposition(self, *_: Any) -> None:
        return None

    def _arrangement(self, sizes: Sizes) -> Arrangement:
        batch = tuple((label,) for label in (*without(self.out, _CORE), GROUP))
        m, n = (among(labels, among(self.out, (ROWS, K, N))) for labels, *_ in self.factors)
        return Arrangement(sizes, False, batch, m, n, self.summed)

    def _problem(self, arrangement: Arrangement, avals: Sequence[Any]) -> Product:
        problem = super()._problem(arrangement, avals)
        inputs = problem.inputs[0]._replace(dtype=INT32), *problem.inputs[1:]
        return replace(problem, inputs=inputs, grouped=self.side)


def from_equation(params: Mapping[str, Any], avals: Sequence[Any], request: Request) -> GroupedGemm | str:
    """For a `ragged_dot_general`: the operation, or else what no kernel covers."""
    (lhs, rhs, sizes, result), params = avals, as_traced(params)
    if why := beyond_grouped_kernels(lhs, rhs, result.dtype, params):
        return why
    numbers = params["ragged_dot_dimension_numbers"]
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers.dot_dimension_numbers
    (ragged,), group_axes = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    ranks = lhs.ndim - len(lhs_batch), rhs.ndim - len(rhs_batch) - len(group_axes)
    if ranks != (2, 2) or len(lhs_summed) != 1 or ragged in lhs_batch:
        return "groups along a batch axis, or with several axes for m, n or k"
    batch = tuple(range(len(_CORE), len(_CORE) + len(lhs_batch)))
    summed, free, out = (
        (ROWS, K, (GROUP, *batch, K, N)) if ragged in lhs_summed else (K, ROWS, (*batch, ROWS, N))
    )
    a = dict(zip((*lhs_summed, *lhs_batch), (summed, *batch), strict=True))
    b = dict(zip((*rhs_summed, *rhs_batch, *group_axes), (summed, *batch, GROUP), strict=False))
    return GroupedGemm(
        a=Factor(tuple(a.get(i, free) for i in range(lhs.ndim))),
        b=Factor(tuple(b.get(i, N) for i in range(rhs.ndim))),
        out=out,
        groups=sizes.shape[-1],
        size_labels=(*batch, GROUP)[-sizes.ndim :],
        **fields_of(params, result, request),
    )


def describe_equation(params: Mapping[str, Any], avals: Sequence[Any]) -> tuple[str, int]:
    """Its sizes as text, and its flops."""
    (a, b, sizes, _), numbers = avals, params["ragged_dot_dimension_numbers"]
    (_, summed), (_, batch) = numbers.dot_dimension_numbers
    n = math.prod(
        size for i, size in enumerate(b.shape) if i not in (*summed, *batch, *numbers.rhs_group_dimensions)
    )
    return f"{a.shape} by {b.shape} {a.dtype}, in {sizes.shape[-1]} groups", 2 * a.size * n


def bind(op: GroupedGemm, a: jax.Array, b: jax.Array, sizes: jax.Array) -> jax.Array:
    return operation.bind(grouped_p, op, a, b, sizes)[0]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: GroupedGemm) -> tuple[Any, Any]:
    (a, b, sizes), (da, db, _) = primals, tangents
    pairs = [pair for pair in ((da, b), (a, db)) if not any(map(is_zero, pair))]
    linear = replace(op, out_dtype=op.acc_dtype(a) if len(pairs) > 1 else op.out_dtype)
    terms = [bind(linear, *pair, sizes) for pair in pairs]
    (z,) = grouped_p.bind(*primals, op=op)
    if not terms:
        return [z], [ad.Zero(jax.typeof(z).to_tangent_aval())]
    return [z], [functools.reduce(jnp.add, terms).astype(op.out_dtype)]


def _transpose(cotangents: Sequence[Any], a: Any, b: Any, sizes: Any, *, op: GroupedGemm) -> list[Any]:
    if is_zero(cotangents[0]):
        return [None] * 3
    which = int(ad.is_undefined_primal(b))
    aval, labels = (a, b)[which].aval, (op.a.labels, op.b.labels)[which]
    factors = [(cotangents[0], op.out), ((b, op.b.labels), (a, op.a.labels))[which]]
    # The weights come second. Where they are the result, their rows come from the first factor.
    lines = among(labels, (K, N))[0] if GROUP in labels else ROWS
    (x, x_labels), (y, y_labels) = sorted(factors, key=lambda factor: lines not in factor[1])
    shared = without(op.out, (*_CORE, *labels))  # the factor served every matrix along these
    backward = replace(
        op,
        a=Factor(x_labels),
        b=Factor(y_labels),
        out=shared + labels,
        out_dtype=op.acc_dtype(aval) if shared else aval.dtype,
        weak_type=False,
    )
    result = bind(backward, jnp.astype(x, op.cotangent_dtype), jnp.astype(y, op.cotangent_dtype), sizes)
    result = sum_to(result, backward.out, labels).astype(aval.dtype) if shared else result
    return [sharding.reshard(result, aval.sharding) if index == which else None for index in range(3)]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, op: GroupedGemm) -> tuple[Any, list[int]]:
    (a, b, sizes), (a_axis, b_axis, size_axis) = operands, axes
    if a_axis is None and b_axis is None:  # a label's size must show in a factor
        a, a_axis = jnp.broadcast_to(a, (sizes.shape[size_axis], *a.shape)), 0
    label = new_label(*op.operand_labels, op.out)
    batched = replace(
        op,
        a=Factor(insert_label(op.a.labels, a_axis, label)),
        b=Factor(insert_label(op.b.labels, b_axis, label)),
        size_labels=insert_label(op.size_labels, size_axis, label),
        out=(label, *op.out),
    )
    return [bind(batched, a, b, sizes)], [0]


ad.primitive_jvps[grouped_p] = _jvp
ad.primitive_transposes[grouped_p] = _transpose
batching.primitive_batchers[grouped_p] = _batch
