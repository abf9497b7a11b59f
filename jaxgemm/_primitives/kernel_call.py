"""Hands a product of labelled axes to a backend, in the shapes that its kernels take."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax

from jaxgemm._core.backend import Backend, Config
from jaxgemm._core.problem import Operands, Product
from jaxgemm._core.target import Target
from jaxgemm._planning import planner
from jaxgemm._primitives.labels import Labels, Sizes
from jaxgemm._primitives.matricize import Arrangement, Factor

if TYPE_CHECKING:
    from jaxgemm._primitives.product import Gemm


def problem(op: "Gemm", sizes: Sizes, avals: Operands) -> Product:
    arrangement = op.arrangement(sizes)
    a, b = op.factors[::-1] if arrangement.swapped else op.factors
    b_packing = b.packing if arrangement.reads_packed(b, arrangement.n) else None
    a_packing = a.packing if b_packing and arrangement.reads_packed(a, arrangement.m) else None

    def batch_of(labels: Labels | None) -> Any:
        return None if labels is None else arrangement.shape(labels, arrangement.batch)

    return Product(
        m=arrangement.size(arrangement.m),
        n=arrangement.size(arrangement.n),
        k=arrangement.size(arrangement.k),
        dtype=avals.a.dtype,
        out_dtype=op.out_dtype,
        batch=batch_of(op.out),
        a_batch=batch_of(a.labels),
        b_batch=batch_of(b.labels),
        transpose_a=not a_packing and arrangement.matrix_groups(a.labels, arrangement.m, False)[0],
        transpose_b=not b_packing and arrangement.matrix_groups(b.labels, arrangement.n, True)[0],
        a_layout=a_packing.layout if a_packing else None,
        b_layout=b_packing.layout if b_packing else None,
        c_shape=None if op.axes.c is None else arrangement.shape(op.axes.c, arrangement.result_groups),
        c_dtype=None if avals.c is None else avals.c.dtype,
        alpha_batch=batch_of(op.axes.alpha),
        beta_batch=batch_of(op.axes.beta),
        program=op.activation.program if op.activation else None,
        preactivation_dtype=op.preactivation_dtype,
        precision=op.precision,
        half_sums=op.half_sums,
        in_place=op.in_place,
    )


def run(op: "Gemm", sizes: Sizes, operands: Operands, plan: planner.Plan, target: Target) -> list[jax.Array]:
    backend, arrangement = planner.open_backend(plan.backend, target), op.arrangement(sizes)
    product = planner.as_seen_by(backend, problem(op, sizes, operands))

    def matrix(x: jax.Array, factor: Factor, lines: Labels, packed: bool, k_first: bool) -> jax.Array:
        if packed:
            return arrangement.merge_packed(x, factor.labels)
        groups = (arrangement.k, lines) if k_first else (lines, arrangement.k)
        x = factor.packing.unpack(x) if factor.packing else x
        return arrangement.merge(x, factor.labels, (*arrangement.batch, *groups))

    def merged(x: jax.Array | None, labels: Labels | None, groups: Sequence[Labels]) -> jax.Array | None:
        return None if x is None or labels is None else arrangement.merge(x, labels, groups)

    a, b = (operands.a, op.factors[0]), (operands.b, op.factors[1])
    a, b = (b, a) if arrangement.swapped else (a, b)
    arranged = Operands(
        matrix(*a, arrangement.m, bool(product.a_layout), product.transpose_a),
        matrix(*b, arrangement.n, bool(product.b_layout), not product.transpose_b),
        merged(operands.c, op.axes.c, arrangement.result_groups),
        merged(operands.alpha, op.axes.alpha, arrangement.batch),
        merged(operands.beta, op.axes.beta, arrangement.batch),
    )
    if backend.reads_layouts and op.b_origin and _leaves_b_as_it_is(op, arrangement, product):
        product = replace(product, b_origin=op.b_origin)
    return [arrangement.unmerge(x, op.out) for x in _launch(backend, product, plan.config, arranged)]


def _leaves_b_as_it_is(op: "Gemm", arrangement: Arrangement, product: Product) -> bool:
    if arrangement.swapped or (op.b_packing and not product.b_layout):
        return False
    matrix = (arrangement.n, arrangement.k)[:: 1 if product.b_layout or product.transpose_b else -1]
    return arrangement.is_in_order(op.axes.b, (*arrangement.batch, *matrix))


# Under `jit`, so that the equal layers of a model trace and lower one kernel.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _launch(backend: Backend, problem: Product, config: Config, operands: Operands) -> Sequence[jax.Array]:
    return backend.gemm(problem, config, operands)
