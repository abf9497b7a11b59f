"""The operation behind every matrix product, and how one device runs it."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._backends.xla import XlaBackend
from jaxgemm._core import jax_compat, stacks
from jaxgemm._core.backend import Backend, UnsupportedError, launch_once
from jaxgemm._core.blocks import INT8, Quantization, Shape
from jaxgemm._core.layout import Packing
from jaxgemm._core.problem import (
    BF16,
    F32,
    INT32,
    Input,
    Major,
    Operand,
    Product,
    Scales,
    T,
    accumulator_type,
)
from jaxgemm._core.program import Builder, Program
from jaxgemm._core.target import Target
from jaxgemm._core.weights import Origin
from jaxgemm._planning import planner
from jaxgemm._planning.planner import Plan, Request
from jaxgemm._primitives import sharding
from jaxgemm._primitives.labels import Labels, Sizes, align, among, reorder, shape_of, sum_to, without
from jaxgemm._primitives.matricize import Arrangement, Factor, arrange
from jaxgemm._primitives.operation import Operation


class Axes(NamedTuple):
    """The labels of each operand; None for one that is absent.

    Every label is in at least two of a, b and the result. That stays true under `vmap` and transposition.
    """

    a: Labels
    b: Labels
    c: Labels | None = None
    alpha: Labels | None = None
    beta: Labels | None = None


class Epilogue(NamedTuple):
    program: Program
    inputs: tuple[Labels, ...]  # of the operands after a and b
    result_dtypes: tuple[np.dtype, ...]
    name: str  # for people


class Detour(NamedTuple):
    """For a product that no kernel does well in one step: a bare one to run first, and what must follow."""

    product: "Gemm"
    complete: Callable[[jax.Array], jax.Array]
    reason: str
    kernels_only: bool = False  # XLA does better without it


class KernelCall(NamedTuple):
    problem: Product
    arguments: Sequence[jax.Array]
    finish: Callable[[Sequence[jax.Array]], Sequence[jax.Array]]  # gives its results the product's axes


@dataclass(frozen=True, kw_only=True)
class Gemm(Operation):
    """`alpha * a @ b + beta * c` over labelled axes. a and b have one type.

    Transformations see only that form, whose linearity they need. When none can follow any more, `fused`
    takes the place of c, alpha and beta, and a factor may be quantized. Its scales then follow a and b,
    and the arrays of a gate follow those.
    """

    axes: Axes
    out: Labels
    out_dtype: np.dtype
    cotangent_dtype: np.dtype  # of the operands of backward products
    request: Request
    a_packing: Packing | None = None
    b_packing: Packing | None = None
    b_origin: Origin | None = None  # like `fused`, set only where nothing can replace b any more
    fused: Epilogue | None = None
    a_quantization: Quantization | None = None
    b_quantization: Quantization | None = None
    expanded_dtype: np.dtype | None = (
        None  # of a quantized factor that no kernel reads. None: it must stay exact
    )
    precision: lax.Precision = lax.Precision.DEFAULT
    half_sums: bool = False
    in_place: bool = False
    picked: tuple[bool, bool] = False, False  # of a and b, as in `Operand`
    parts: tuple[int, ...] = ()  # `run` may give its one result cut along the last axis, to these sizes
    overwrites: tuple[tuple[int, int], ...] = ()  # inputs of the epilogue, each with the result to replace it
    gated: bool = False  # as in `Product`
    as_written: bool = False
    weak_type: bool = False
    activation: str = ""  # for `explain`: the name of the one that follows
    unfused: str = ""  # for `explain`: why part of the epilogue runs after the kernel
    summed_over: sharding.MeshAxes = ()  # the mesh axes that split k, once this describes a shard
    decided: Plan | None = None

    def __repr__(self) -> str:
        def spell(labels: Labels) -> str:
            return "".join(chr(ord("a") + label) for label in labels)

        return f"{','.join(map(spell, self.operand_labels))}->{spell(self.out)} {self.epilogue.name}".rstrip()

    @functools.cached_property
    def epilogue(self) -> Epilogue:
        if self.fused:
            return self.fused
        builder, inputs = Builder(), tuple(labels for labels in self.axes[2:] if labels is not None)
        positions = iter(map(builder.input, range(len(inputs))))
        total = builder.affine(*(None if labels is None else next(positions) for labels in self.axes[2:]))
        parts = [] if self.axes.alpha is None else ["alpha"]
        parts += [] if self.axes.c is None else [addend_name(self.axes.c)]
        return Epilogue(builder.finish(total), inputs, (self.out_dtype,), "+".join(parts))

    @property
    def operand_labels(self) -> Sequence[Labels]:
        # A scale that serves a whole axis is no part of that axis: all its shards need it.
        def scales(labels: Labels, _: object, form: Quantization | None) -> list[Labels]:
            if form is None:
                return []
            axes = zip(labels, form.block, form.shape, strict=True)
            return [tuple(label if side < size else -1 - label for label, side, size in axes)] * form.scales

        a_scales, b_scales = (scales(*factor) for factor in self.factors)
        gate = [self.axes.b, *b_scales] * self.gated
        return [self.axes.a, self.axes.b, *a_scales, *b_scales, *gate, *self.epilogue.inputs]

    def sort(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The operands as a's arrays, b's arrays and the epilogue's inputs."""
        a_scales, b_scales = (form.scales if form else 0 for *_, form in self.factors)
        middle, end = 2 + a_scales, 2 + a_scales + b_scales + self.gated * (1 + b_scales)
        return [operands[0], *operands[2:middle]], [operands[1], *operands[middle:end]], [*operands[end:]]

    def without_inputs(self, operands: Sequence[T]) -> Sequence[T]:
        return operands[: len(operands) - len(self.epilogue.inputs)]

    @property
    def result_labels(self) -> Labels:
        return self.out

    @property
    def weak_result(self) -> bool:
        return self.weak_type

    @property
    def factors(self) -> tuple[Factor, Factor]:
        return Factor(self.axes.a, self.a_packing, self.a_quantization), Factor(
            self.axes.b, self.b_packing, self.b_quantization
        )

    @property
    def summed(self) -> Labels:
        return without(self.axes.a, self.out)

    @property
    def may_be_quantized(self) -> tuple[bool, bool]:
        return True, True

    def acc_dtype(self, a: Any) -> np.dtype:
        return accumulator_type(a.dtype, self.out_dtype)

    def bare(self, out_dtype: np.dtype, *, keep_alpha: bool = False) -> "Gemm":
        """The product without its epilogue."""
        axes = Axes(self.axes.a, self.axes.b, alpha=self.axes.alpha if keep_alpha else None)
        cleared: dict[str, Any] = {"weak_type": False, "activation": "", "parts": (), "overwrites": ()}
        return replace(self, axes=axes, out_dtype=out_dtype, fused=None, **cleared)

    def commuted(self) -> "Gemm":
        """With a and b in each other's place."""
        return replace(
            self,
            axes=self.axes._replace(a=self.axes.b, b=self.axes.a),
            a_packing=self.b_packing,
            b_packing=self.a_packing,
            a_quantization=self.b_quantization,
            b_quantization=self.a_quantization,
            b_origin=None,
            picked=self.picked[::-1],
        )

    def sizes(self, avals: Sequence[Any]) -> Sizes:
        """The epilogue's inputs may be left out."""
        pairs = zip(self.operand_labels, avals, strict=False)
        sizes = {label: size for labels, x in pairs for label, size in zip(labels, x.shape, strict=True)}
        for labels, packing, form in self.factors:
            if packing:
                sizes.update(zip(labels[-2:], (packing.lines, packing.k), strict=True))
            elif form:
                sizes.update(zip(labels, form.shape, strict=True))
        return sizes

    def split_units(self) -> Mapping[int, int]:
        units: dict[int, int] = {}
        for labels, packing, form in self.factors:
            own = form.split_units if form else packing.block_shape if packing else ()
            for label, unit in zip(labels[::-1], own[::-1], strict=False):
                units[label] = math.lcm(unit, units.get(label, 1))
        return units

    def on_shard(self, split: sharding.Split) -> "Gemm":
        a_packing, b_packing = (
            packing and packing.shard(*map(split.parts, labels[-2:])) for labels, packing, _ in self.factors
        )
        a_form, b_form = (
            form and form.shard([*map(split.parts, labels)]) for labels, _, form in self.factors
        )
        summed_over = tuple(axis for label in self.summed for axis in split.axes.get(label, ()))
        origin = None if any(label in split.axes for label in self.axes.b) else self.b_origin
        return replace(
            self,
            a_packing=a_packing,
            b_packing=b_packing,
            a_quantization=a_form,
            b_quantization=b_form,
            b_origin=origin,
            summed_over=summed_over,
        )

    def result_types(self, avals: Sequence[Any]) -> list[tuple[Shape, np.dtype]]:
        return [(shape_of(self.out, self.sizes(avals)), dtype) for dtype in self.epilogue.result_dtypes]

    def plan(self, avals: Sequence[Any], target: Target, **conditions: bool) -> Plan:
        sizes, name = self.sizes(avals), self.epilogue.name
        if _is_symbolic(sizes):
            return replace(planner.plan_without_kernel("symbolic shapes", self.request), epilogue=name)
        if 0 in sizes.values():
            return replace(planner.plan_empty(self.request, target), product="empty", epilogue=name)
        detour = self._detour(sizes, self.acc_dtype(avals[0]))
        if self.gated:
            if detour or (arrangement := self._arrangement(sizes)).swapped:
                return planner.on_xla("a kernel would not get the gate's matrix as b")
            return planner.plan_gated(self._problem(arrangement, avals), target)
        if detour:
            inner = replace(detour.product, unfused=detour.reason if name else self.unfused)
            return replace(inner.plan(self.without_inputs(avals), target, **conditions), epilogue=name)
        if self.expanded_dtype and (self.a_quantization or self.b_quantization):
            return self._plan_quantized(avals, target, conditions)
        return self._plan_as_it_is(avals, target, conditions)

    def _plan_quantized(self, avals: Sequence[Any], target: Target, conditions: dict[str, bool]) -> Plan:
        """A kernel for the values as they are. Failing that, one for floats, with a factor expanded first."""
        try:
            plan = self._plan_as_it_is(avals, target, conditions)
        except (UnsupportedError, ValueError) as error:
            if self.request.quantized and not planner.has_quantized_kernels(self.request, target):
                raise
            if planner.is_quantized_config(self.request.config) and not self.a_quantization:
                raise
            plan = planner.on_xla(str(error))
        else:
            if plan.backend != "xla" or not planner.has_quantized_kernels(self.request, target):
                return plan
        op, sizes = self._one_expanded(), self.sizes(avals)
        name = "a" if op.a_quantization != self.a_quantization else "b"
        a, b, inputs = self.sort(avals)
        floats = [jax.ShapeDtypeStruct(shape_of(getattr(self.axes, name), sizes), self.expanded_dtype)]
        a, b = (floats, b) if name == "a" else (a, floats)
        expanded = op.plan([a[0], b[0], *a[1:], *b[1:], *inputs], target, **conditions)
        if expanded.backend == "xla" and plan._problem:
            return plan
        return replace(expanded, reason=f"{expanded.reason}; XLA expands {name} first, as {plan.reason}")

    def _one_expanded(self) -> "Gemm":
        """Of two quantized factors, the smaller."""
        a, b = (math.prod(form.shape) if form else math.inf for *_, form in self.factors)
        return replace(self, a_quantization=None) if a <= b else replace(self, b_quantization=None)

    def _plan_as_it_is(self, avals: Sequence[Any], target: Target, conditions: dict[str, bool]) -> Plan:
        name, arrangement = self.epilogue.name, self._arrangement(self.sizes(avals))
        problem = self._problem(arrangement, avals)
        plan = planner.plan(problem, self.request, target, **conditions)
        caveats = planner.open_backend(plan.backend, target).caveats(self._with_origin(problem, arrangement))
        return replace(
            plan,
            fused=plan.backend != "xla" and bool(name) and not self.unfused,
            reason="; ".join(filter(None, (plan.reason, self.unfused, *caveats))),
            product=problem.summary,
            epilogue=name,
        )

    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]:
        (a, *_), (b, *_), inputs = self.sort(operands)
        sizes, acc_dtype = self.sizes(operands), self.acc_dtype(a)
        if _is_symbolic(sizes):
            return self._finish(self._contract(a, b, acc_dtype), inputs)
        if 0 in sizes.values():
            if self.axes.alpha is not None:  # an infinite alpha must not make the empty sum NaN
                inputs[self.axes.c is not None] = jnp.ones_like(inputs[self.axes.c is not None])
            return self._finish(jnp.zeros(shape_of(self.out, sizes), acc_dtype), inputs)
        detour = self._detour(sizes, acc_dtype)
        if detour and not (detour.kernels_only and plan.backend == "xla"):
            (product,) = detour.product.run(plan, target, *self.without_inputs(operands))
            return self._finish(detour.complete(product), inputs)
        problem = plan._kernel_product
        kept = problem.a.is_quantized + problem.b.is_quantized if problem else 0
        if kept < bool(self.a_quantization) + bool(self.b_quantization):
            return self._run_expanded(plan, target, operands)
        if plan.backend == "xla":
            return self._finish(self._on_xla(a, b, sizes, XlaBackend(target)), inputs)
        return self._on_kernel(operands, plan, target)

    def _run_expanded(self, plan: Plan, target: Target, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        op, (*factors, inputs) = self._one_expanded(), self.sort([*map(stacks.take, operands)])
        a, b = (
            [form.assemble(*arrays).expand(self.expanded_dtype or form.dtype)]
            if form and not kept
            else arrays
            for arrays, (*_, form), (*_, kept) in zip(factors, self.factors, op.factors, strict=True)
        )
        return op.run(plan, target, a[0], b[0], *a[1:], *b[1:], *inputs)

    def _finish(self, product: jax.Array, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        """The epilogue, outside the kernel."""
        program, labels, dtypes, _ = self.epilogue
        aligned = [align(stacks.take(x), own, self.out) for x, own in zip(inputs, labels, strict=True)]
        is_widened = product.dtype == INT32 and dtypes != (INT32,)
        results = program.evaluate(product.astype(F32) if is_widened else product, aligned)
        return [x.astype(dtype) for x, dtype in zip(results, dtypes, strict=True)]

    # XLA takes the axes as they are: merging them would hide their shardings from it.

    def _on_xla(self, a: jax.Array, b: jax.Array, sizes: Sizes, xla: XlaBackend) -> jax.Array:
        free = without(self.axes.a, self.axes.b), without(self.axes.b, self.axes.a)
        m, n, k = (math.prod(shape_of(labels, sizes)) for labels in (*free, self.summed))
        bare = self.epilogue.program == Program()
        if a.dtype == INT8:
            return self._contract(a, b, INT32)
        is_transposed = self.axes.a[-1:] != self.summed[-1:]
        has_dot = jax_compat.CPU_HAS_TRANSPOSED_BF16_DOTS if is_transposed else jax_compat.CPU_HAS_BF16_DOTS
        if a.dtype == BF16 and xla.target.platform == "cpu" and not has_dot:
            a, b = a.astype(F32), b.astype(F32)
        dtype = xla.dot_dtype(a.dtype, self.epilogue.result_dtypes, bare=bare, m=m, n=n, k=k)
        return self._contract(a, b, dtype, by_reduction=xla.prefers_reduction(a.dtype, m=m, n=n))

    def _contract(self, a: jax.Array, b: jax.Array, dtype: np.dtype, by_reduction: bool = False) -> jax.Array:
        a, b = (p.unpack(x) if p else x for x, (_, p, _) in zip((a, b), self.factors, strict=True))
        if by_reduction:
            axes = self.out + self.summed
            terms = align(a.astype(dtype), self.axes.a, axes) * align(b.astype(dtype), self.axes.b, axes)
            return sum_to(terms, axes, self.out)
        numbers, batch = self.dimension_numbers, among(among(self.out, self.axes.a), self.axes.b)
        product = lax.dot_general(a, b, numbers, precision=self.precision, preferred_element_type=dtype)
        return reorder(product, batch + without(self.axes.a + self.axes.b, batch + self.summed), self.out)

    @property
    def dimension_numbers(self) -> Any:
        return tuple(
            tuple(tuple(labels.index(label) for label in group) for labels, *_ in self.factors)
            for group in (self.summed, among(among(self.out, self.axes.a), self.axes.b))
        )

    # Kernels take stacks of matrices.

    def _arrangement(self, sizes: Sizes) -> Arrangement:
        return arrange(*self.factors, self.epilogue.inputs, self.out, sizes)

    def _problem(self, arrangement: Arrangement, avals: Sequence[Any]) -> Product:
        *arrays, input_avals = self.sort(avals)
        (a, a_avals), (b, b_avals) = list(zip(self.factors, arrays, strict=True))[
            :: -1 if arrangement.swapped else 1
        ]
        reads_layouts = arrangement.reads_packed(b, arrangement.n)  # a packed a only beside a packed b

        def operand(factor: Factor, own: Sequence[Any], lines: Labels, k_first: bool) -> Operand:
            batch = arrangement.shape(factor.labels, arrangement.batch)
            if factor.packing and reads_layouts and arrangement.reads_packed(factor, lines):
                return Operand(own[0].dtype, factor.packing.layout, batch)
            transposed, groups = arrangement.matrix_groups(factor.labels, lines, k_first)
            major = Major.K if transposed == k_first else Major.MN
            if (form := factor.quantization) is None:
                return Operand(own[0].dtype, major, batch)
            block = arrangement.merged_block(form, factor.labels, groups)[:: 1 if major is Major.K else -1]
            kind = form.scales == 2, form.shifts_first
            scales = Scales(own[1].dtype, block[0], block[1], *kind) if form.scales else None
            return Operand(form.dtype, major, batch, scales=scales)

        inputs = zip(self.epilogue.inputs, input_avals, strict=True)
        a_picked, b_picked = self.picked[:: -1 if arrangement.swapped else 1]
        return Product(
            m=arrangement.size(arrangement.m),
            n=arrangement.size(arrangement.n),
            k=arrangement.size(arrangement.k),
            a=replace(operand(a, a_avals, arrangement.m, k_first=False), picked=a_picked),
            b=replace(operand(b, b_avals, arrangement.n, k_first=True), picked=b_picked),
            result_dtypes=self.epilogue.result_dtypes,
            batch=arrangement.shape(self.out, arrangement.batch),
            program=self.epilogue.program,
            inputs=tuple(
                Input(arrangement.shape(own, arrangement.result_groups), x.dtype) for own, x in inputs
            ),
            precision=self.precision,
            half_sums=self.half_sums,
            in_place=self.in_place,
            gated=self.gated,
            as_written=self.as_written,
        )

    def _with_origin(self, problem: Product, arrangement: Arrangement) -> Product:
        """Names b's array, if the kernel gets it with no element moved."""
        if arrangement.swapped or (self.b_packing and not problem.b.layout):
            return problem
        matrix = (arrangement.n, arrangement.k)[:: -1 if problem.b.storage is Major.MN else 1]
        in_order = arrangement.is_in_order(self.axes.b, (*arrangement.batch, *matrix))
        return replace(problem, b=replace(problem.b, origin=self.b_origin if in_order else None))

    def _on_kernel(self, operands: Sequence[jax.Array], plan: Plan, target: Target) -> Sequence[jax.Array]:
        backend = planner.open_backend(plan.backend, target)
        problem, arguments, finish = self.for_kernel(backend, operands)
        return finish(launch_once(backend, problem, plan.config, *arguments))

    def for_kernel(self, backend: Backend, operands: Sequence[jax.Array]) -> KernelCall:
        arrangement = self._arrangement(self.sizes(operands))
        problem = planner.as_seen_by(backend, self._problem(arrangement, operands))

        def stack(
            own: Sequence[jax.Array], factor: Factor, lines: Labels, operand: Operand
        ) -> list[jax.Array]:
            if operand.layout:
                return [arrangement.merge_packed(own[0], factor.labels)]
            groups = (
                *arrangement.batch,
                *((lines, arrangement.k) if operand.k_major else (arrangement.k, lines)),
            )
            if factor.quantization:
                return arrangement.merge_quantized(factor.quantization.assemble(*own), factor.labels, groups)
            x = factor.packing.unpack(own[0]) if factor.packing else own[0]
            return [arrangement.merge(x, factor.labels, groups)]

        def as_arguments(*operands: jax.Array) -> list[jax.Array]:
            *arrays, inputs = self.sort(operands)
            first, second = list(zip(arrays, self.factors, strict=True))[:: -1 if arrangement.swapped else 1]
            a, matrices = stack(*first, arrangement.m, problem.a), problem.for_each_accumulator(second[0])
            b = [x for own in matrices for x in stack(own, second[1], arrangement.n, problem.b)]
            pairs = zip(inputs, self.epilogue.inputs, strict=True)
            merged = (arrangement.merge(x, labels, arrangement.result_groups) for x, labels in pairs)
            return [a[0], b[0], *a[1:], *b[1:], *merged]

        arguments = stacks.through(as_arguments, operands)
        if backend.reads_layouts:
            problem = self._with_origin(problem, arrangement)
        if arrangement.n == self.out[-1:] and arrangement.is_in_order(self.out, arrangement.result_groups):
            problem = replace(problem, parts=self.parts)
        if self.overwrites and arrangement.is_in_order(self.out, arrangement.result_groups):
            by = dict(self.overwrites)
            marked = (x._replace(overwritten_by=by.get(i)) for i, x in enumerate(problem.inputs))
            problem = replace(problem, inputs=tuple(marked))

        def finish(results: Sequence[jax.Array]) -> list[jax.Array]:
            if len(results) == len(problem.parts):
                return [x.reshape(*shape_of(self.out[:-1], arrangement.sizes), -1) for x in results]
            return [arrangement.unmerge(x, self.out) for x in results]

        return KernelCall(problem, arguments, finish)

    def _detour(self, sizes: Sizes, acc_dtype: np.dtype) -> Detour | None:
        is_exact = self.a_quantization and self.a_quantization.dtype == INT8 and not self.expanded_dtype
        bare = self.bare(INT32 if is_exact else acc_dtype)
        if axes := self.summed_over:
            reason = f"k is split over {axes}, so the epilogue follows the sum across devices"
            return Detour(replace(bare, summed_over=()), lambda x: lax.psum(x, axes), reason)
        if self.request.config is not None or len(self.summed) == 0 or (self.a_packing and self.b_packing):
            return None
        if self.a_quantization or self.b_quantization:
            return None
        if self.a_packing or self.b_packing:
            return bare._across_packed_matrices()
        return bare._instead_of_copying(sizes) if len(self.summed) > 1 else None

    def _across_packed_matrices(self) -> Detour | None:
        """Weights with several input or output axes, as in attention, are packed as a stack of matrices."""
        ((labels, packing),) = ((labels, packing) for labels, packing, _ in self.factors if packing)
        matrix, stack = labels[-2:], among(labels[:-2], self.summed)
        reason = "the epilogue follows the kernel, since the sum runs across a stack of packed matrices"
        if stack and not among(among(matrix, self.axes.a), self.axes.b):
            # Each packed matrix serves as one long row of b, and the result comes out packed.
            out = without(self.out, matrix) + matrix
            inner = replace(self, out=out, a_packing=None, b_packing=None, in_place=True)
            return Detour(inner, lambda x: reorder(packing.unpack(x), out, self.out), reason)
        if stack and without(self.summed, stack) == matrix[1:]:
            return self._summed_afterwards(stack, reason)
        return None

    def _instead_of_copying(self, sizes: Sizes) -> Detour | None:
        """The gradient of a shared operand sums over the batch, whose axis need not lie next to k.

        Joining the two would take a transposed copy. One result for each batch may well be smaller.
        """
        copied = self._arrangement(sizes).copied
        for k in self.summed if copied else ():
            stack = without(self.summed, (k,))
            detour = self._summed_afterwards(stack, "the epilogue follows a sum over the batch")
            partial_results = math.prod(shape_of(stack + self.out, sizes))
            if partial_results <= 2 * copied and not detour.product._arrangement(sizes).copied:
                return detour._replace(kernels_only=True)
        return None

    def _summed_afterwards(self, stack: Labels, reason: str) -> Detour:
        return Detour(replace(self, out=stack + self.out), lambda x: x.sum(range(len(stack))), reason)


def addend_name(labels: Labels) -> str:
    return "bias" if len(labels) < 2 else "c"


def label_dot(lhs_rank: int, rhs_rank: int, numbers: Any) -> tuple[Labels, Labels, Labels]:
    """The labels of `lax.dot_general`'s operands and result."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers
    paired = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True))
    lhs, rhs = tuple(range(lhs_rank)), tuple(paired.get(axis, lhs_rank + axis) for axis in range(rhs_rank))
    return lhs, rhs, (*lhs_batch, *without(lhs + rhs, tuple(paired.values())))


def _is_symbolic(sizes: Sizes) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes.values()))
