"""The operation behind every matrix product, and how one device runs it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._api.activation import Activation
from jaxgemm._backends.xla import XlaBackend
from jaxgemm._core import affine
from jaxgemm._core.origin import Origin
from jaxgemm._core.problem import Operands, Shape, accumulator_type
from jaxgemm._core.target import Target
from jaxgemm._planning import planner
from jaxgemm._planning.planner import Plan, Request
from jaxgemm._primitives import detours, kernel_call, sharding
from jaxgemm._primitives.labels import (
    Labels,
    Packing,
    Sizes,
    align,
    among,
    reorder,
    shape_of,
    sum_to,
    without,
)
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
    b_origin: Origin | None = None  # a rule that puts anything else in b's place must clear this
    activation: Activation | None = None
    preactivation_dtype: np.dtype | None = None  # if set, the activation's input is a second result
    precision: lax.Precision = lax.Precision.DEFAULT
    half_sums: bool = False
    in_place: bool = False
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
        parts = [] if self.axes.alpha is None else ["alpha"]
        if self.axes.c is not None:
            parts.append("bias" if len(self.axes.c) < 2 else "c")
        if self.activation:
            parts.append(self.activation.name)
        return "+".join(parts)

    def named(self, values: Sequence[Any]) -> Any:
        """The primitive's flat arguments, or anything parallel to them, as `Operands`."""
        given = iter(values)
        return Operands(*(None if labels is None else next(given) for labels in self.axes))  # type: ignore[arg-type]

    def bare(self, out_dtype: np.dtype, *, keep_alpha: bool = False) -> "Gemm":
        """The product without its epilogue."""
        axes = Axes(self.axes.a, self.axes.b, alpha=self.axes.alpha if keep_alpha else None)
        return replace(
            self, axes=axes, out_dtype=out_dtype, activation=None, preactivation_dtype=None, weak_type=False
        )

    def values_only(self) -> "Gemm":
        activation = self.activation and self.activation.values_only()
        return replace(self, activation=activation, unfused="", b_origin=None)

    def sizes(self, avals: Sequence[Any]) -> Sizes:
        sizes = dict(super().sizes(avals))
        for labels, packing in self.factors:
            if packing:
                sizes.update(zip(labels[-2:], (packing.lines, packing.k), strict=True))
        return sizes

    def split_units(self) -> Mapping[int, int]:
        units: dict[int, int] = {}
        for labels, packing in self.factors:
            for label, unit in zip(labels[-2:], packing.block_shape if packing else (), strict=False):
                units[label] = math.lcm(unit, units.get(label, 1))
        return units

    def on_shard(self, split: sharding.Split) -> "Gemm":
        a_packing, b_packing = (
            packing and packing.shard(*map(split.parts, labels[-2:])) for labels, packing in self.factors
        )
        summed_over = tuple(axis for label in self.summed for axis in split.axes.get(label, ()))
        return replace(self, a_packing=a_packing, b_packing=b_packing, summed_over=summed_over)

    def results(self, avals: Sequence[Any]) -> tuple[Shape, Sequence[np.dtype]]:
        return shape_of(self.out, self.sizes(avals)), self.result_dtypes

    def plan(self, avals: Sequence[Any], target: Target, would_gather: bool) -> Plan:
        sizes = self.sizes(avals)
        if 0 in sizes.values():
            return replace(planner.plan_empty(self.request, target), product="empty", epilogue=self.epilogue)
        if detour := detours.find(self, sizes, self.acc_dtype(avals[0])):
            inner = replace(detour.product, unfused=detour.reason if self.epilogue else self.unfused)
            return replace(inner.plan(avals[:2], target, would_gather), epilogue=self.epilogue)
        problem = kernel_call.problem(self, sizes, self.named(avals))
        plan = planner.plan(problem, self.request, target, would_gather=would_gather)
        return replace(
            plan,
            fused=plan.backend != "xla" and bool(self.epilogue) and not self.unfused,
            reason="; ".join(filter(None, (plan.reason, self.unfused))),
            product=problem.summary,
            epilogue=self.epilogue,
        )

    def run(self, plan: Plan, target: Target, *arrays: jax.Array) -> Sequence[jax.Array]:
        operands, sizes = self.named(arrays), self.sizes(arrays)
        acc_dtype = self.acc_dtype(operands.a)
        if 0 in sizes.values():
            zeros = jnp.zeros(shape_of(self.out, sizes), acc_dtype)
            return self.finish(zeros, operands._replace(alpha=None))
        detour = detours.find(self, sizes, acc_dtype)
        if detour and not (detour.kernels_only and plan.backend == "xla"):
            (product,) = detour.product.run(plan, target, *arrays[:2])
            return self.finish(detour.complete(product), operands)
        if plan.backend == "xla":
            return self.finish(self._contract(operands, sizes, XlaBackend(target)), operands)
        return kernel_call.run(self, sizes, operands, plan, target)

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
        result = total = affine.combine(product, *self.aligned(operands))
        if self.activation:
            function = self.activation.function if differentiable else self.activation.program.evaluate
            assert function is not None
            result = function(total)
        return [x.astype(dtype) for x, dtype in zip((result, total), self.result_dtypes, strict=False)]

    @property
    def factors(self) -> tuple[Factor, Factor]:
        return Factor(self.axes.a, self.a_packing), Factor(self.axes.b, self.b_packing)

    @property
    def summed(self) -> Labels:
        return without(self.axes.a, self.out)

    def arrangement(self, sizes: Sizes) -> Arrangement:
        scalars = self.axes.alpha or (), self.axes.beta or ()
        return arrange(*self.factors, self.axes.c or (), scalars, self.out, sizes)

    def acc_dtype(self, a: Any) -> np.dtype:
        return accumulator_type(a.dtype, self.out_dtype)

    def _contract(self, operands: Operands, sizes: Sizes, xla: XlaBackend) -> jax.Array:
        """XLA's product, on the axes as they are: merging them would hide their shardings from it."""
        a, b = (p.unpack(x) if p else x for x, (_, p) in zip(operands[:2], self.factors, strict=True))
        free = without(self.axes.a, self.axes.b), without(self.axes.b, self.axes.a)
        m, n, k = (math.prod(shape_of(labels, sizes)) for labels in (*free, self.summed))
        dtype = xla.dot_dtype(a.dtype, self.out_dtype, bare=not self.epilogue, m=m, n=n, k=k)
        if xla.prefers_reduction(a.dtype, m=m, n=n):
            axes = self.out + self.summed
            terms = align(a.astype(dtype), self.axes.a, axes) * align(b.astype(dtype), self.axes.b, axes)
            return sum_to(terms, axes, self.out)
        batch = among(among(self.out, self.axes.a), self.axes.b)
        numbers: Any = tuple(
            tuple(tuple(labels.index(label) for label in group) for labels, _ in self.factors)
            for group in (self.summed, batch)
        )
        product = lax.dot_general(a, b, numbers, precision=self.precision, preferred_element_type=dtype)
        return reorder(product, batch + without(self.axes.a + self.axes.b, batch + self.summed), self.out)
