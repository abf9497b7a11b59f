"""The primitive for `a + beta * b`."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from jaxgemm._core import affine
from jaxgemm._core.backend import launch_once
from jaxgemm._core.blocks import Shape
from jaxgemm._core.problem import Addition, accumulator_type
from jaxgemm._core.target import Target
from jaxgemm._dispatch import planner, registry
from jaxgemm._dispatch.plans import Plan, Request
from jaxgemm._ops import operation, primitives
from jaxgemm._ops.labels import Labels, Sizes, align, among, insert_label, new_label, shape_of, sum_to


@dataclass(frozen=True)
class Add(operation.Operation):
    """The labels of a, b and beta are in the order of the result's."""

    axes: tuple[Labels, ...]
    out: Labels
    request: Request

    @property
    def operand_labels(self) -> Sequence[Labels]:
        return self.axes

    @property
    def result_labels(self) -> Labels:
        return self.out

    def result_types(self, avals: Sequence[Any]) -> list[tuple[Shape, np.dtype]]:
        return [(shape_of(self.out, self.sizes(avals)), avals[0].dtype)]

    def plan(self, avals: Sequence[Any], target: Target, **conditions: bool) -> Plan:
        sizes = self.sizes(avals)
        if any(map(jax.export.is_symbolic_dim, sizes.values())):
            return planner.plan_without_kernel("symbolic shapes", self.request)
        if 0 in sizes.values():
            return planner.plan_empty(self.request, target)
        return planner.plan(self._problem(sizes, avals[0].dtype), self.request, target, **conditions)

    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]:
        problem = plan._problem
        if plan.backend == registry.XLA or not isinstance(problem, Addition):
            return [self.in_plain_jax(*operands)]
        arguments = (x.reshape(like.shape) for x, like in zip(operands, problem.arguments, strict=True))
        (result,) = launch_once(registry.open_backend(plan.backend, target), problem, None, *arguments)
        return [result.reshape(shape_of(self.out, self.sizes(operands)))]

    def in_plain_jax(self, *operands: jax.Array) -> jax.Array:
        a, b, beta = map(align, operation.as_arrays(operands), self.axes, [self.out] * 3)
        return affine.combine(a.astype(beta.dtype), b, None, beta).astype(a.dtype)

    def _problem(self, sizes: Sizes, dtype: np.dtype) -> Addition:
        def holders(label: int) -> tuple[bool, ...]:
            return tuple(label in labels for labels in self.axes)

        groups = [tuple(group) for _, group in itertools.groupby(self.out, holders)]
        elements = groups.pop() if groups and holders(groups[-1][0]) == (True, True, False) else ()
        batch, a_batch, b_batch, beta_batch = (
            tuple(math.prod(shape_of(among(group, labels), sizes)) for group in groups)
            for labels in (self.out, *self.axes)
        )
        size = math.prod(shape_of(elements, sizes))
        return Addition(
            size=size, dtype=dtype, batch=batch, a_batch=a_batch, b_batch=b_batch, beta_batch=beta_batch
        )


add_p = primitives.define("add")


def add(a: jax.Array, b: jax.Array, beta: Any, request: Request) -> jax.Array:
    labels = tuple(range(a.ndim))
    return operation.bind(add_p, Add((labels, labels, ()), labels, request), a, b, beta)[0]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: Add) -> tuple[Sequence[Any], Sequence[Any]]:
    """The tangent is left to XLA, which fuses it with its neighbours; its transpose needs no sum at all."""
    return add_p.bind(*primals, op=op), [operation.partial_jvp(op.in_plain_jax, primals, tangents)[1]]


def _transpose(cotangents: Sequence[Any], a: Any, b: Any, beta: Any, *, op: Add) -> list[Any]:
    def pulled(x: Any, labels: Labels, factor: Any, factor_labels: Labels) -> jax.Array | None:
        if not ad.is_undefined_primal(x) or operation.is_zero(cotangents[0]):
            return None
        scaled = jnp.asarray(cotangents[0], accumulator_type(jnp.result_type(cotangents[0])))
        if factor is not None:
            scaled *= align(factor, factor_labels, op.out).astype(scaled.dtype)
        return sum_to(scaled, op.out, labels).astype(x.aval.dtype)

    a_labels, b_labels, beta_labels = op.axes
    return [
        pulled(a, a_labels, None, ()),
        pulled(b, b_labels, beta, beta_labels),
        pulled(beta, beta_labels, b, b_labels),
    ]


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], *, op: Add
) -> tuple[Sequence[Any], list[int]]:
    label = new_label(op.out)
    moved = [jnp.moveaxis(x, axis, 0) if axis else x for x, axis in zip(operands, axes, strict=True)]
    labels = tuple(
        insert_label(own, None if axis is None else 0, label) for own, axis in zip(op.axes, axes, strict=True)
    )
    return operation.bind(add_p, replace(op, axes=labels, out=(label, *op.out)), *moved), [0]


ad.primitive_jvps[add_p] = _jvp
ad.primitive_transposes[add_p] = _transpose
batching.primitive_batchers[add_p] = _batch
