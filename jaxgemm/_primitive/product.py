"""The operation behind every matrix product, and how one device runs it."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm import _epilogue, _plan
from jaxgemm._activation import Activation
from jaxgemm._backend import Backend, Config
from jaxgemm._plan import Plan, Request
from jaxgemm._primitive import sharding
from jaxgemm._primitive.arrange import Arrangement, Factor, arrange
from jaxgemm._primitive.labels import Labels, Packing, Sizes, align, among, reorder, shape_of, without
from jaxgemm._primitive.operation import Operation
from jaxgemm._problem import Operands, Product, Shape, accumulator_type
from jaxgemm._target import Target
from jaxgemm._xla import XlaBackend


class Axes(NamedTuple):
    """The labels of each operand; None for one that is absent.

    Every label is in at least two of a, b and the result. That stays true under `vmap` and transposition.
    """

    a: Labels
    b: Labels
    c: Labels | None = None
    alpha: Labels | None = None
    beta: Labels | None = None


@dataclass(frozen=True, kw_only=True)
class Gemm(Operation):
    """`activation(alpha * a @ b + beta * c)` over labelled axes. a and b have one type."""

    axes: Axes
    out: Labels
    out_dtype: np.dtype
    cotangent_dtype: np.dtype  # of the operands of backward products
    request: Request
    a_packing: Packing | None = None
    b_packing: Packing | None = None
    activation: Activation | None = None
    preactivation_dtype: np.dtype | None = None  # if set, the activation's input is a second result
    precision: lax.Precision = lax.Precision.DEFAULT
    half_sums: bool = False
    weak_type: bool = False
    unfused: str = ""  # for `explain`: why part of the epilogue runs after the kernel
    summed_over: sharding.MeshAxes = ()  # the mesh axes that split k, once this describes a shard

    def __repr__(self) -> str:
        def spell(labels: Labels) -> str:
            return "".join(chr(ord("a") + label) for label in labels)

        return f"{','.join(map(spell, self.operand_labels))}->{spell(self.out)} {self.epilogue}".rstrip()

    @property
    def operand_labels(self) -> Sequence[Labels]:
        return [labels for labels in self.axes if labels is not None]

    @property
    def result_labels(self) -> Labels:
        return self.out

    @property
    def weak_result(self) -> bool:
        return self.weak_type

    @property
    def result_dtypes(self) -> tuple[np.dtype, ...]:
        return (self.out_dtype, *(() if self.preactivation_dtype is None else (self.preactivation_dtype,)))

    @property
    def epilogue(self) -> str:
        c, alpha = self.axes.c, self.axes.alpha
        addend = c is not None and ("bias" if len(c) < 2 else "c")
        return "+".join(
            filter(None, (alpha is not None and "alpha", addend, self.activation and self.activation.name))
        )  # type: ignore[arg-type]

    def named(self, values: Sequence[Any]) -> Operands:
        """Sorts the primitive's flat arguments, or anything parallel to them, into their roles."""
        given = iter(values)
        return Operands(*(None if labels is None else next(given) for labels in self.axes))  # type: ignore[arg-type]

    def bare(self, out_dtype: np.dtype, *, keep_alpha: bool = False) -> "Gemm":
        """The product without its epilogue."""
        axes = Axes(self.axes.a, self.axes.b, alpha=self.axes.alpha if keep_alpha else None)
        return replace(
            self, axes=axes, out_dtype=out_dtype, activation=None, preactivation_dtype=None, weak_type=False
        )

    def values_only(self) -> "Gemm":
        return replace(self, activation=self.activation and self.activation.values_only(), unfused="")

    def sizes(self, avals: Sequence[Any]) -> Sizes:
        sizes = dict(super().sizes(avals))
        for labels, packing in self._factors:
            if packing:
                sizes.update(zip(labels[-2:], (packing.lines, packing.k), strict=True))
        return sizes

    def split_units(self) -> Mapping[int, int]:
        units: dict[int, int] = {}
        for labels, packing in self._factors:
            for label, unit in zip(labels[-2:], packing.block_shape if packing else (), strict=False):
                units[label] = math.lcm(unit, units.get(label, 1))
        return units

    def on_shard(self, split: sharding.Split) -> "Gemm":
        a_packing, b_packing = (
            packing and packing.shard(*map(split.parts, labels[-2:])) for labels, packing in self._factors
        )
        summed_over = tuple(axis for label in self._summed for axis in split.axes.get(label, ()))
        return replace(self, a_packing=a_packing, b_packing=b_packing, summed_over=summed_over)

    def results(self, avals: Sequence[Any]) -> tuple[Shape, Sequence[np.dtype]]:
        return shape_of(self.out, self.sizes(avals)), self.result_dtypes

    def plan(self, avals: Sequence[Any], target: Target, would_gather: bool) -> Plan:
        sizes = self.sizes(avals)
        if self.summed_over:
            partial = replace(self.bare(self._acc_dtype(avals[0])), summed_over=())
            note = f"k is split over {self.summed_over}, so the epilogue follows the sum across devices"
            plan = replace(partial, unfused=note if self.epilogue else self.unfused).plan(
                avals[:2], target, would_gather
            )
            return replace(plan, epilogue=self.epilogue)
        if 0 in sizes.values():
            return replace(_plan.plan_empty(self.request, target), product="empty", epilogue=self.epilogue)
        problem = self._problem(self._arrange(sizes), self.named(avals))
        plan = _plan.plan(problem, self.request, target, would_gather=would_gather)
        return replace(
            plan,
            fused=plan.backend != "xla" and bool(self.epilogue) and not self.unfused,
            reason="; ".join(filter(None, (plan.reason, self.unfused))),
            product=_describe(problem),
            epilogue=self.epilogue,
        )

    def run(self, plan: Plan, target: Target, *arrays: jax.Array) -> Sequence[jax.Array]:
        operands = self.named(arrays)
        acc_dtype = self._acc_dtype(operands.a)
        if self.summed_over:
            (partial,) = replace(self.bare(acc_dtype), summed_over=()).run(plan, target, *arrays[:2])
            return self.finish(lax.psum(partial, self.summed_over), operands)
        sizes = self.sizes(arrays)
        if 0 in sizes.values():
            return self.finish(jnp.zeros(shape_of(self.out, sizes), acc_dtype), operands._replace(alpha=None))
        if plan.backend == "xla":
            dtype = XlaBackend(target).dot_dtype(
                operands.a.dtype, acc_dtype, self.out_dtype, not self.epilogue
            )
            return self.finish(self._contract(operands, dtype), operands)
        assert isinstance(plan._problem, Product)
        backend = _plan.open_backend(plan.backend, target)
        problem = _plan.as_seen_by(backend, plan._problem)
        assert isinstance(problem, Product)
        arrangement = self._arrange(sizes)
        results = _launch(
            backend, problem, plan.config, self._kernel_operands(arrangement, problem, operands)
        )
        return [arrangement.unmerge(result, self.out) for result in results]

    def aligned(self, operands: Operands) -> tuple[Any, ...]:
        """c, alpha and beta, each ready to broadcast against the result."""
        pairs = zip(operands[2:], self.axes[2:], strict=True)
        return tuple(
            None if x is None or labels is None else align(x, labels, self.out) for x, labels in pairs
        )

    def finish(
        self, product: jax.Array, operands: Operands, *, differentiable: bool = False
    ) -> list[jax.Array]:
        """The epilogue, outside the kernel."""
        result = total = _epilogue.combine(product, *self.aligned(operands))
        if self.activation:
            function = self.activation.function if differentiable else self.activation.program.evaluate
            assert function is not None
            result = function(total)
        return [x.astype(dtype) for x, dtype in zip((result, total), self.result_dtypes, strict=False)]

    @property
    def _factors(self) -> tuple[Factor, Factor]:
        return Factor(self.axes.a, self.a_packing), Factor(self.axes.b, self.b_packing)

    @property
    def _summed(self) -> Labels:
        return without(self.axes.a, self.out)

    def _acc_dtype(self, a: Any) -> np.dtype:
        return accumulator_type(a.dtype, self.out_dtype)

    def _contract(self, operands: Operands, dtype: np.dtype) -> jax.Array:
        """XLA's product, on the axes as they are: merging them would hide their shardings from it."""
        a, b = (p.unpack(x) if p else x for x, (_, p) in zip(operands, self._factors, strict=False))
        batch = among(among(self.out, self.axes.a), self.axes.b)
        numbers: Any = tuple(
            tuple(tuple(labels.index(label) for label in group) for labels, _ in self._factors)
            for group in (self._summed, batch)
        )
        product = lax.dot_general(a, b, numbers, precision=self.precision, preferred_element_type=dtype)
        return reorder(product, batch + without(self.axes.a + self.axes.b, batch + self._summed), self.out)

    def _arrange(self, sizes: Sizes) -> Arrangement:
        scalars = self.axes.alpha or (), self.axes.beta or ()
        return arrange(*self._factors, self.axes.c or (), scalars, self.out, sizes)

    def _problem(self, arrangement: Arrangement, operands: Operands) -> Product:
        a, b = self._factors[:: -1 if arrangement.swapped else 1]
        b_packing = b.packing if arrangement.reads_packed(b, arrangement.n) else None
        a_packing = a.packing if b_packing and arrangement.reads_packed(a, arrangement.m) else None

        def batch_of(labels: Labels | None) -> Any:
            return None if labels is None else arrangement.shape(labels, arrangement.batch)

        return Product(
            m=arrangement.size(arrangement.m),
            n=arrangement.size(arrangement.n),
            k=arrangement.size(arrangement.k),
            dtype=operands.a.dtype,
            out_dtype=self.out_dtype,
            batch=batch_of(self.out),
            a_batch=batch_of(a.labels),
            b_batch=batch_of(b.labels),
            transpose_a=not a_packing and arrangement.matrix_groups(a.labels, arrangement.m, False)[0],
            transpose_b=not b_packing and arrangement.matrix_groups(b.labels, arrangement.n, True)[0],
            a_layout=a_packing and a_packing.layout,
            b_layout=b_packing and b_packing.layout,
            c_shape=None
            if self.axes.c is None
            else arrangement.shape(self.axes.c, arrangement.result_groups),
            c_dtype=None if operands.c is None else operands.c.dtype,
            alpha_batch=batch_of(self.axes.alpha),
            beta_batch=batch_of(self.axes.beta),
            program=self.activation and self.activation.program,
            preactivation_dtype=self.preactivation_dtype,
            precision=self.precision,
            half_sums=self.half_sums,
        )

    def _kernel_operands(self, arrangement: Arrangement, problem: Product, operands: Operands) -> Operands:
        def matrix(
            x: jax.Array, factor: Factor, lines: Labels, k_first: bool, packed: bool, transposed: bool
        ) -> jax.Array:
            if packed:
                return arrangement.merge_packed(x, factor.labels)
            groups = (arrangement.k, lines) if k_first != transposed else (lines, arrangement.k)
            x = factor.packing.unpack(x) if factor.packing else x
            return arrangement.merge(x, factor.labels, (*arrangement.batch, *groups))

        def merged(x: jax.Array | None, labels: Labels | None, groups: Sequence[Labels]) -> jax.Array | None:
            return None if x is None or labels is None else arrangement.merge(x, labels, groups)

        a, b = list(zip(operands[:2], self._factors, strict=True))[:: -1 if arrangement.swapped else 1]
        return Operands(
            matrix(*a, arrangement.m, False, bool(problem.a_layout), problem.transpose_a),
            matrix(*b, arrangement.n, True, bool(problem.b_layout), problem.transpose_b),
            merged(operands.c, self.axes.c, arrangement.result_groups),
            merged(operands.alpha, self.axes.alpha, arrangement.batch),
            merged(operands.beta, self.axes.beta, arrangement.batch),
        )


# Under `jit`, so that equal layers of a model trace and lower one kernel.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _launch(backend: Backend, problem: Product, config: Config, operands: Operands) -> Sequence[jax.Array]:
    return backend.gemm(problem, config, operands)


def _describe(problem: Product) -> str:
    batch = f"{problem.batch_size} x " if problem.batch_size > 1 else ""
    a = "P" if problem.a_layout else "T" if problem.transpose_a else "N"
    b = "P" if problem.b_layout else "T" if problem.transpose_b else "N"
    return f"{batch}{problem.m}x{problem.n}x{problem.k} {problem.dtype} {a}{b}"
