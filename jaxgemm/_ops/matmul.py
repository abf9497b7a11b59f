"""The operation behind every matrix product, and how one device runs it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core import checks, plain, stacks
from jaxgemm._core.backend import Backend, launch_once
from jaxgemm._core.blocks import INT8, Shape
from jaxgemm._core.problem import (
    F32,
    HALF_TYPES,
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
from jaxgemm._core.reasons import Cause, UnsupportedError
from jaxgemm._core.target import Target
from jaxgemm._dispatch import planner, registry
from jaxgemm._dispatch.coverage import beyond_kernels, kernel_precision, multiplies_bytes
from jaxgemm._dispatch.plans import Plan, Request, on_xla
from jaxgemm._dispatch.registry import XLA
from jaxgemm._ops import sharding
from jaxgemm._ops.labels import Labels, Sizes, align, among, reorder, shape_of, sum_to, without
from jaxgemm._ops.matricize import Arrangement, Factor, arrange
from jaxgemm._ops.operation import Launcher, Operation


class Affine(NamedTuple):
    """The labels of c, alpha and beta; None for one that is absent."""

    c: Labels | None = None
    alpha: Labels | None = None
    beta: Labels | None = None


class Epilogue(NamedTuple):
    """What follows the sums in the kernel, and how its results are stored."""

    program: Program
    inputs: tuple[Labels, ...]  # of the operands after a and b
    result_dtypes: tuple[np.dtype, ...]
    name: str  # for people
    gated: bool = False  # as in `Product`
    parts: tuple[int, ...] = ()  # `run` may give its one result cut along the last axis, to these sizes
    overwrites: tuple[tuple[int, int], ...] = ()  # inputs, each with the result to replace it


class Decomposition(NamedTuple):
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

    Every label is in at least two of a, b and the result. That stays true under `vmap` and transposition.
    Transformations see only the affine form, whose linearity they need. When none can follow any more, any
    epilogue may take its place, and a factor may be quantized. Its scales then follow a and b, and the arrays
    of a gate follow those.
    """

    a: Factor
    b: Factor
    out: Labels
    out_dtype: np.dtype
    cotangent_dtype: np.dtype  # of the operands of backward products
    request: Request
    after: Affine | Epilogue = Affine()  # noqa: RUF009
    expanded_dtype: np.dtype | None = None  # of a quantized factor that no kernel reads. None: it stays exact
    precision: lax.Precision = lax.Precision.DEFAULT
    f16_accumulation: bool = False
    keeps_layout: bool = False  # these two are as in `Product`
    as_written: bool = False
    product_dtype: np.dtype | None = None  # of a model's own product, in which XLA would send partial sums
    weak_type: bool = False
    activation: str = ""  # for `explain`: the name of the one that follows
    unfused: str = ""  # for `explain`: why part of the epilogue runs after the kernel
    summed_over: sharding.MeshAxes = ()  # the mesh axes that split k, once this describes a shard
    scattered: tuple[sharding.Scatter, ...] = ()
    planned: Plan | None = None

    def __repr__(self) -> str:
        def spell(labels: Labels) -> str:
            return "".join(chr(ord("a") + label) for label in labels)

        return f"{','.join(map(spell, self.operand_labels))}->{spell(self.out)} {self.epilogue.name}".rstrip()

    @functools.cached_property
    def epilogue(self) -> Epilogue:
        if isinstance(after := self.after, Epilogue):
            return after
        builder, inputs = Builder(), tuple(labels for labels in after if labels is not None)
        positions = iter(map(builder.input, range(len(inputs))))
        total = builder.affine(*(None if labels is None else next(positions) for labels in after))
        parts = ["alpha"] * (after.alpha is not None) + ([] if after.c is None else [addend_name(after.c)])
        return Epilogue(builder.finish(total), inputs, (self.out_dtype,), "+".join(parts))

    @property
    def affine(self) -> Affine:
        return self.after if isinstance(self.after, Affine) else Affine()

    @property
    def operand_labels(self) -> Sequence[Labels]:
        # A scale that serves a whole axis is no part of that axis: all its shards need it.
        def scales(x: Factor) -> list[Labels]:
            axes = (
                zip(x.labels, x.quantization.block, x.quantization.shape, strict=True)
                if x.quantization
                else ()
            )
            return [tuple(label if side < size else -1 - label for label, side, size in axes)] * x.entries

        gate = [self.b.labels, *scales(self.b)] * self.epilogue.gated
        return [self.a.labels, self.b.labels, *scales(self.a), *scales(self.b), *gate, *self.epilogue.inputs]

    def sort(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The operands as a's arrays, b's arrays and the epilogue's inputs."""
        middle = 2 + self.a.entries
        end = middle + self.b.entries + self.epilogue.gated * (1 + self.b.entries)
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
        return self.a, self.b

    def with_factors(self, factors: Iterable[Factor]) -> Self:
        a, b = factors
        return replace(self, a=a, b=b)

    def with_epilogue(self, **changes: Any) -> Self:
        return replace(self, after=self.epilogue._replace(**changes))

    @property
    def summed(self) -> Labels:
        return without(self.a.labels, self.out)

    @property
    def may_be_quantized(self) -> tuple[bool, bool]:
        return True, True

    def acc_dtype(self, a: Any) -> np.dtype:
        return accumulator_type(a.dtype, self.out_dtype)

    def bare(self, out_dtype: np.dtype, *, keep_alpha: bool = False) -> "Gemm":
        """The product without its epilogue."""
        after = Affine(alpha=self.affine.alpha if keep_alpha else None)
        return replace(self, after=after, out_dtype=out_dtype, weak_type=False, activation="")

    def sizes(self, avals: Sequence[Any]) -> Sizes:
        """The epilogue's inputs may be left out."""
        pairs = [*zip(self.operand_labels, avals, strict=False)][::-1]  # a scattered sum's inputs are smaller
        sizes = {label: size for labels, x in pairs for label, size in zip(labels, x.shape, strict=True)}
        for labels, packing, form, *_ in self.factors:
            if packing:
                sizes.update(zip(labels[-2:], (packing.lines, packing.k), strict=True))
            elif form:
                sizes.update(zip(labels, form.shape, strict=True))
        return sizes

    def split_units(self) -> Mapping[int, int]:
        units: dict[int, int] = {}
        for labels, packing, form, *_ in self.factors:
            own = form.split_units if form else packing.block_shape if packing else ()
            for label, unit in zip(labels[::-1], own[::-1], strict=False):
                units[label] = math.lcm(unit, units.get(label, 1))
        return units

    def may_be_uneven(self, label: int) -> bool:
        return label in self.out and not any(
            x.packing or x.quantization or x.is_slice for x in self.factors if label in x.labels
        )

    @property
    def addends(self) -> int:
        return len(self.epilogue.inputs)

    @property
    def scatters(self) -> bool:
        return True

    def names(self) -> Iterator[str]:
        a, b, inputs = self.sort(range(len(self.operand_labels)))
        names = dict.fromkeys((*a, *b), "the scales") | {0: "a", 1: "b"} | dict.fromkeys(inputs, "an input")
        names |= {b[len(b) // 2]: "the gate"} if self.epilogue.gated else {}
        return itertools.chain(map(names.__getitem__, sorted(names)), itertools.repeat("the result"))

    def on_shard(self, split: sharding.Split) -> Self:
        summed_over = tuple(
            axis for label, axes in split.axes.items() if label not in self.out for axis in axes
        )
        a, b = (x.on_shard(split) for x in self.factors)
        return (
            replace(self, a=a, b=b, summed_over=summed_over, scattered=split.scattered)
            if split.axes
            else self
        )

    def plan_on_shards(self, split: sharding.Split, target: Target, avals: Sequence[Any]) -> Plan:
        plan = (op := self.on_shard(split)).plan(avals, target)
        if not op.epilogue.gated or plan.backend != XLA:
            return plan
        (first, gate), (second, own) = op._in_two_steps(avals)
        return second.plan([*own, jax.ShapeDtypeStruct(*first.result_types(gate)[0])], target)

    def run_on_shards(
        self, split: sharding.Split, target: Target, launch: Launcher, operands: Sequence[Any]
    ) -> Sequence[jax.Array]:
        op = self.on_shard(split)
        if not op.epilogue.gated or op.plan(operands, target).backend != XLA:
            return launch(op, operands)
        gate, (second, own) = op._in_two_steps(operands)
        return launch(second, [*own, *launch(*gate)])

    def _in_two_steps(self, operands: Sequence[T]) -> tuple[tuple["Gemm", list[T]], tuple["Gemm", list[T]]]:
        """For a gate that no kernel takes: its product, and one that still lacks that result."""
        (a, *a_scales), arrays, inputs = self.sort(operands)
        own, gate = (
            [a, b, *a_scales, *scales]
            for b, *scales in (arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :])
        )
        second = self.with_epilogue(gated=False, inputs=(*self.epilogue.inputs, self.out))
        return (self.bare(self.product_dtype or self.out_dtype), gate), (second, [*own, *inputs])

    def result_types(self, avals: Sequence[Any]) -> list[tuple[Shape, np.dtype]]:
        sizes = {**self.sizes(avals)}
        sizes |= {label: sizes[label] // parts for label, _, parts in self.scattered}
        return [(shape_of(self.out, sizes), dtype) for dtype in self.epilogue.result_dtypes]

    def plan(self, avals: Sequence[Any], target: Target, **conditions: bool) -> Plan:
        sizes, name = self.sizes(avals), self.epilogue.name
        if _is_symbolic(sizes):
            return replace(planner.plan_without_kernel("symbolic shapes", self.request), epilogue=name)
        if 0 in sizes.values():
            return replace(planner.plan_empty(self.request, target), product="empty", epilogue=name)
        decomposition = self._decomposition(sizes, self.acc_dtype(avals[0]))
        if self.epilogue.gated:
            if decomposition or (arrangement := self._arrangement(sizes)).swapped:
                return on_xla(Cause.NOT_COVERED("a gate whose matrix is a"))
            return planner.plan_gated(self._problem(arrangement, avals), self.request, target)
        if decomposition:
            inner = replace(decomposition.product, unfused=decomposition.reason if name else self.unfused)
            return replace(inner.plan(self.without_inputs(avals), target, **conditions), epilogue=name)
        if self.expanded_dtype and (self.a.quantization or self.b.quantization):
            return self._plan_quantized(avals, target, conditions)
        return self._plan_as_it_is(avals, target, conditions)

    def _plan_quantized(self, avals: Sequence[Any], target: Target, conditions: dict[str, bool]) -> Plan:
        """A kernel for the values as they are. Failing that, one for floats, with a factor expanded first."""
        try:
            plan = self._plan_as_it_is(avals, target, conditions)
        except (UnsupportedError, ValueError) as error:
            if self.request.quantized and not planner.has_quantized_kernels(self.request, target):
                raise
            if planner.is_quantized_config(self.request, target) and not self.a.quantization:
                raise
            plan = on_xla(Cause.DECLINED(self.request.backend, error))
        else:
            has_kernels = planner.has_quantized_kernels(self.request, target)
            if plan.backend != XLA or plan._has(Cause.NATIVE_FP8) or not has_kernels:
                return plan
        op, sizes = self._one_expanded(), self.sizes(avals)
        name = "a" if op.a != self.a else "b"
        a, b, inputs = self.sort(avals)
        floats = [jax.ShapeDtypeStruct(shape_of(getattr(self, name).labels, sizes), self.expanded_dtype)]
        a, b = (floats, b) if name == "a" else (a, floats)
        expanded = op.plan([a[0], b[0], *a[1:], *b[1:], *inputs], target, **conditions)
        if expanded.backend == XLA and plan._problem:
            return plan
        return expanded._noting(Cause.EXPANDED(name, f", as {plan.reason}"))

    def _one_expanded(self) -> "Gemm":
        """Of two quantized factors, the smaller."""
        a, b = (math.prod(x.quantization.shape) if x.quantization else math.inf for x in self.factors)
        floats = [x._replace(quantization=None) for x in self.factors]
        return replace(self, a=floats[0]) if a <= b else replace(self, b=floats[1])

    def _plan_as_it_is(self, avals: Sequence[Any], target: Target, conditions: dict[str, bool]) -> Plan:
        name, arrangement = self.epilogue.name, self._arrangement(self.sizes(avals))
        problem = self._problem(arrangement, avals)
        plan = planner.plan(problem, self.request, target, **conditions)
        caveats = registry.open_backend(plan.backend, target).caveats(self._with_origin(problem, arrangement))
        plan = plan._noting(*[Cause.UNFUSED(self.unfused)] * bool(self.unfused), *caveats)
        is_fused = plan.backend != XLA and bool(name) and not self.unfused
        return replace(plan, fused=is_fused, product=problem.summary, epilogue=name)

    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]:
        (a, *_), (b, *_), inputs = self.sort(operands)
        sizes, acc_dtype = self.sizes(operands), self.acc_dtype(a)
        if _is_symbolic(sizes):
            return self._finish(self._contract(a, b, acc_dtype), inputs)
        if 0 in sizes.values():
            if self.affine.alpha is not None:  # an infinite alpha must not make the empty sum NaN
                inputs[self.affine.c is not None] = jnp.ones_like(inputs[self.affine.c is not None])
            return self._finish(jnp.zeros(shape_of(self.out, sizes), acc_dtype), inputs)
        decomposition = self._decomposition(sizes, acc_dtype)
        if decomposition and not (decomposition.kernels_only and plan.backend == XLA):
            (product,) = decomposition.product.run(plan, target, *self.without_inputs(operands))
            return self._finish(decomposition.complete(product), inputs)
        problem = plan._kernel_product
        kept = problem.a.is_quantized + problem.b.is_quantized if problem else 0
        if kept < bool(self.a.quantization) + bool(self.b.quantization):
            return self._run_expanded(plan, target, operands)
        if plan.backend == XLA:
            return self._finish(self._on_xla(a, b, sizes, target), inputs)
        return self._on_kernel(operands, plan, target)

    def _run_expanded(self, plan: Plan, target: Target, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        op, (*factors, inputs) = self._one_expanded(), self.sort([*map(stacks.take, operands)])
        a, b = (
            [form.assemble(*arrays).expand(self.expanded_dtype or form.dtype)]
            if (form := before.quantization) and not after.quantization
            else arrays
            for arrays, before, after in zip(factors, self.factors, op.factors, strict=True)
        )
        return op.run(plan, target, a[0], b[0], *a[1:], *b[1:], *inputs)

    def _finish(self, product: jax.Array, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        """The epilogue, outside the kernel."""
        program, labels, dtypes, *_ = self.epilogue
        aligned = {i: align(stacks.take(inputs[i]), labels[i], self.out) for i in program.inputs}
        if self.summed_over and product.dtype in HALF_TYPES:
            rounding = f"round_to_{product.dtype}"
            only_adds = all(x.op in ("input", "add", rounding) for x in program.steps[1:])
            if only_adds and {*dtypes, *(x.dtype for x in aligned.values())} == {product.dtype}:
                # In the model's own type, XLA merges the all-reduces of products that are added.
                return program.evaluate(product, aligned, {"add": jnp.add, rounding: lambda x: x})
            product = product.astype(F32)
        is_widened = product.dtype == INT32 and dtypes != (INT32,)
        results = program.evaluate(product.astype(F32) if is_widened else product, aligned)
        return [x.astype(dtype) for x, dtype in zip(results, dtypes, strict=True)]

    # XLA takes the axes as they are: merging them would hide their shardings from it.

    def _on_xla(self, a: jax.Array, b: jax.Array, sizes: Sizes, target: Target) -> jax.Array:
        free = without(self.a.labels, self.b.labels), without(self.b.labels, self.a.labels)
        m, n, k = (math.prod(shape_of(labels, sizes)) for labels in (*free, self.summed))
        bare = self.epilogue.program == Program()
        if a.dtype == INT8:
            return self._contract(a, b, INT32)
        a, b = (
            plain.widened(target, x, is_transposed=self.a.labels[-1:] != self.summed[-1:]) for x in (a, b)
        )
        dtype = plain.dot_dtype(target, a.dtype, self.epilogue.result_dtypes, bare=bare, m=m, n=n, k=k)
        return self._contract(a, b, dtype, by_reduction=plain.prefers_reduction(target, a.dtype, m=m, n=n))

    def _contract(self, a: jax.Array, b: jax.Array, dtype: np.dtype, by_reduction: bool = False) -> jax.Array:
        a, b = (p.unpack(x) if p else x for x, (_, p, *_) in zip((a, b), self.factors, strict=True))
        if by_reduction:
            axes = self.out + self.summed
            terms = align(a.astype(dtype), self.a.labels, axes) * align(b.astype(dtype), self.b.labels, axes)
            return sum_to(terms, axes, self.out)
        numbers, batch = self.dimension_numbers, among(among(self.out, self.a.labels), self.b.labels)
        product = lax.dot_general(a, b, numbers, precision=self.precision, preferred_element_type=dtype)
        return reorder(product, batch + without(self.a.labels + self.b.labels, batch + self.summed), self.out)

    @property
    def dimension_numbers(self) -> Any:
        return tuple(
            tuple(tuple(labels.index(label) for label in group) for labels, *_ in self.factors)
            for group in (self.summed, among(among(self.out, self.a.labels), self.b.labels))
        )

    # Kernels take stacks of matrices.

    def _arrangement(self, sizes: Sizes) -> Arrangement:
        return arrange(*self.factors, self.epilogue.inputs, self.out, sizes)

    def lies_in_order(self, sizes: Sizes) -> bool:
        """Whether the result has its elements as the kernel stores them."""
        arrangement = self._arrangement(sizes)
        return arrangement.is_in_order(self.out, arrangement.result_groups)

    def _problem(self, arrangement: Arrangement, avals: Sequence[Any]) -> Product:
        *arrays, input_avals = self.sort(avals)
        (a, a_avals), (b, b_avals) = list(zip(self.factors, arrays, strict=True))[
            :: -1 if arrangement.swapped else 1
        ]
        reads_layouts = arrangement.reads_packed(b, arrangement.n)  # a packed a only beside a packed b

        def operand(factor: Factor, own: Sequence[Any], lines: Labels, k_first: bool) -> Operand:
            batch = arrangement.shape(factor.labels, arrangement.batch)
            if factor.packing and reads_layouts and arrangement.reads_packed(factor, lines):
                return Operand(own[0].dtype, factor.packing.layout, batch, is_slice=factor.is_slice)
            transposed, groups = arrangement.matrix_groups(factor.labels, lines, k_first)
            major = Major.K if transposed == k_first else Major.MN
            floats = Operand(own[0].dtype, major, batch, is_slice=factor.is_slice)
            if (form := factor.quantization) is None:
                return floats
            block = arrangement.merged_block(form, factor.labels, groups)[:: 1 if major is Major.K else -1]
            scales = Scales(own[1].dtype, block[0], block[1], form.format) if factor.entries else None
            return replace(floats, dtype=form.dtype, scales=scales)

        inputs = zip(self.epilogue.inputs, input_avals, strict=True)
        return Product(
            m=arrangement.size(arrangement.m),
            n=arrangement.size(arrangement.n),
            k=arrangement.size(arrangement.k),
            a=operand(a, a_avals, arrangement.m, k_first=False),
            b=operand(b, b_avals, arrangement.n, k_first=True),
            result_dtypes=self.epilogue.result_dtypes,
            batch=arrangement.shape(self.out, arrangement.batch),
            program=self.epilogue.program,
            inputs=tuple(
                Input(arrangement.shape(own, arrangement.result_groups), x.dtype) for own, x in inputs
            ),
            precision=self.precision,
            f16_accumulation=self.f16_accumulation,
            keeps_layout=self.keeps_layout,
            gated=self.epilogue.gated,
            as_written=self.as_written,
        )

    def _with_origin(self, problem: Product, arrangement: Arrangement) -> Product:
        """Names b's array, if the kernel gets it with no element moved."""
        if arrangement.swapped or (self.b.packing and not problem.b.layout):
            return problem
        matrix = (arrangement.n, arrangement.k)[:: -1 if problem.b.storage is Major.MN else 1]
        in_order = arrangement.is_in_order(self.b.labels, (*arrangement.batch, *matrix))
        return replace(problem, b=replace(problem.b, origin=self.b.origin if in_order else None))

    def _on_kernel(self, operands: Sequence[jax.Array], plan: Plan, target: Target) -> Sequence[jax.Array]:
        backend = registry.open_backend(plan.backend, target)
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
        in_order = arrangement.is_in_order(self.out, arrangement.result_groups)
        if arrangement.n == self.out[-1:] and in_order:
            problem = replace(problem, parts=self.epilogue.parts)
        if self.epilogue.overwrites and in_order:
            by = dict(self.epilogue.overwrites)
            marked = (x._replace(overwritten_by=by.get(i)) for i, x in enumerate(problem.inputs))
            problem = replace(problem, inputs=tuple(marked))

        def finish(results: Sequence[jax.Array]) -> list[jax.Array]:
            if len(results) == len(problem.parts):
                return [x.reshape(*shape_of(self.out[:-1], arrangement.sizes), -1) for x in results]
            return [arrangement.unmerge(x, self.out) for x in results]

        return KernelCall(problem, arguments, finish)

    def _decomposition(self, sizes: Sizes, acc_dtype: np.dtype) -> Decomposition | None:
        is_exact = self.a.quantization and self.a.quantization.dtype == INT8 and not self.expanded_dtype
        bare = self.bare(INT32 if is_exact else acc_dtype)
        if axes := self.summed_over:
            sent = self.product_dtype if self.product_dtype in HALF_TYPES else bare.out_dtype
            return Decomposition(
                replace(bare, out_dtype=sent, summed_over=(), scattered=()),
                lambda x: sharding.summed_across(x, self.out, axes, self.scattered),
                "k is split, so the epilogue follows the sum across devices",
            )
        if self.request.config is not None or len(self.summed) == 0 or (self.a.packing and self.b.packing):
            return None
        if self.a.quantization or self.b.quantization:
            return None
        if self.a.packing or self.b.packing:
            return bare._across_packed_matrices()
        return bare._instead_of_copying(sizes) if len(self.summed) > 1 else None

    def _across_packed_matrices(self) -> Decomposition | None:
        """Weights with several input or output axes, as in attention, are packed as a stack of matrices."""
        ((labels, packing),) = ((labels, packing) for labels, packing, *_ in self.factors if packing)
        matrix, stack = labels[-2:], among(labels[:-2], self.summed)
        reason = "the epilogue follows the kernel, since the sum runs across a stack of packed matrices"
        if stack and not among(among(matrix, self.a.labels), self.b.labels):
            # Each packed matrix serves as one long row of b, and the result comes out packed.
            out = without(self.out, matrix) + matrix
            inner = replace(self, out=out, keeps_layout=True).with_factors(
                x._replace(packing=None) for x in self.factors
            )
            return Decomposition(inner, lambda x: reorder(packing.unpack(x), out, self.out), reason)
        if stack and without(self.summed, stack) == matrix[1:]:
            return self._summed_afterwards(stack, reason)
        return None

    def _instead_of_copying(self, sizes: Sizes) -> Decomposition | None:
        """The gradient of a shared operand sums over the batch, whose axis need not lie next to k.

        Joining the two would take a transposed copy. One result for each batch may well be smaller.
        """
        copied = self._arrangement(sizes).copied
        for k in self.summed if copied else ():
            stack = without(self.summed, (k,))
            decomposition = self._summed_afterwards(stack, "the epilogue follows a sum over the batch")
            partial_results = math.prod(shape_of(stack + self.out, sizes))
            if partial_results <= 2 * copied and not decomposition.product._arrangement(sizes).copied:
                return decomposition._replace(kernels_only=True)
        return None

    def _summed_afterwards(self, stack: Labels, reason: str) -> Decomposition:
        return Decomposition(replace(self, out=stack + self.out), lambda x: x.sum(range(len(stack))), reason)


def addend_name(labels: Labels) -> str:
    return "bias" if len(labels) < 2 else "c"


def label_dot(lhs_rank: int, rhs_rank: int, numbers: Any) -> tuple[Labels, Labels, Labels]:
    """The labels of `lax.dot_general`'s operands and result."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers
    paired = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True))
    lhs, rhs = tuple(range(lhs_rank)), tuple(paired.get(axis, lhs_rank + axis) for axis in range(rhs_rank))
    return lhs, rhs, (*lhs_batch, *without(lhs + rhs, tuple(paired.values())))


def fields_of(params: Mapping[str, Any], out: Any, request: Request) -> dict[str, Any]:
    """Those of a `Gemm` that any of JAX's products has."""
    types = {"out_dtype": out.dtype, "cotangent_dtype": out.dtype, "weak_type": out.weak_type}
    return types | {
        "request": request,
        "precision": kernel_precision(params["precision"]),
        "as_written": True,
        "product_dtype": out.dtype,
    }


def as_traced(params: Mapping[str, Any]) -> dict[str, Any]:
    """An equation with no precision has the default, whichever is in force now."""
    return {**params, "precision": params["precision"] or lax.Precision.DEFAULT}


def from_equation(params: Mapping[str, Any], avals: Sequence[Any], request: Request) -> Gemm | str:
    """For a `dot_general`: the operation, or else what no kernel covers."""
    (a, b, out), params = avals, as_traced(params)
    lhs, rhs, labels = label_dot(a.ndim, b.ndim, params["dimension_numbers"])
    why = beyond_kernels(a, b, out.dtype, params)
    return why or Gemm(a=Factor(lhs), b=Factor(rhs), out=labels, **fields_of(params, out, request))


def describe_equation(params: Mapping[str, Any], avals: Sequence[Any]) -> tuple[str, int]:
    """Its sizes as text, and its flops."""
    (a, b, out), (summed, batch) = avals, params["dimension_numbers"]
    sides = zip((a, b), summed, batch, strict=True)
    m, n = (math.prod(size for i, size in enumerate(x.shape) if i not in (*s, *t)) for x, s, t in sides)
    k, count = (math.prod(a.shape[axis] for axis in axes[0]) for axes in (summed, batch))
    return f"{f'{count} x ' * bool(batch[0])}{m}x{n}x{k} {a.dtype}", 2 * out.size * k


def operand_type(a: Any, b: Any, out_dtype: np.dtype) -> np.dtype:
    """In which one of JAX's products multiplies these."""
    return (
        a.dtype
        if multiplies_bytes(a.dtype, b.dtype, out_dtype)
        else checks.dot_types(a, b, out_dtype).operands
    )


def _is_symbolic(sizes: Sizes) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes.values()))
