"""A product with random operands, on which any backend's config can be run and judged."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core.backend import Backend, Config
from jaxgemm._core.problem import Operands, Product
from jaxgemm._tools.accuracy import Operand, require_memory, tolerance
from jaxgemm._tools.timing import Call


class Workload:
    def __init__(self, problem: Product) -> None:
        self.problem = problem
        plain = dataclasses.replace(problem, a_layout=None, b_layout=None)
        a = Operand(plain.a_shape, problem.dtype)
        b = Operand(plain.b_shape, problem.dtype, problem.k**-0.5)  # sums near 1, where the epilogue shows
        require_memory([a, b, Operand(problem.out_shape, problem.acc_dtype)])
        c = None if problem.c_shape is None else Operand(problem.c_shape, np.dtype(problem.c_dtype)).make(2)
        alpha, beta = (
            None if shape is None else jnp.full(shape, value, problem.acc_dtype)
            for shape, value in [(problem.alpha_batch, 0.75), (problem.beta_batch, 0.5)]
        )
        self._operands = Operands(a.make(0), b.make(1), c, alpha, beta)
        self._bounds = _bounds(plain, self._operands)
        if problem != plain:
            self._operands = _pack(problem, self._operands)

    def build(self, backend: Backend, config: Config | None) -> Call:
        """A call that runs the product with this config. Raises if it fails to build or is wrong."""
        kernel = jax.jit(functools.partial(backend.gemm, self.problem, config))
        if not _within(kernel(self._operands), self._bounds):
            raise ArithmeticError("wrong result")
        return lambda: kernel(self._operands)[0].block_until_ready()


def ragged_neighbours(problem: Product) -> list[Product]:
    """Sizes nearby that end in partial tiles, ragged on all axes first. Not every config fits them all."""

    def resized(axes: str) -> Product:
        sizes = {axis: (getattr(problem, axis) + 2) | 1 for axis in axes}
        near = dataclasses.replace(problem, **sizes)  # type: ignore[arg-type]
        if problem.c_shape is None:
            return near
        *batch, rows, cols = problem.c_shape
        return dataclasses.replace(
            near, c_shape=(*batch, near.m if rows > 1 else 1, near.n if cols > 1 else 1)
        )

    return [resized(axes) for axes in ("mnk", "nk", "mk", "m", "n", "k")]


# It runs once, so XLA should not spend seconds of the budget on tuning it.
@functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
def _bounds(problem: Product, operands: Operands) -> list[tuple[jax.Array, jax.Array]]:
    """For each result, the least and greatest values that rounding explains.

    The sums' error is put through the activation, so that one with a jump is judged fairly too.
    """
    a, b, c, alpha, beta = operands
    acc = problem.acc_dtype
    a, b = a.mT if problem.transpose_a else a, b.mT if problem.transpose_b else b
    sums = jnp.matmul(a, b, precision="highest", preferred_element_type=acc)
    if alpha is not None:
        sums *= alpha[..., None, None]
    if c is not None:
        sums += c.astype(acc) * (1 if beta is None else beta[..., None, None])
    exact_f32 = problem.precision == jax.lax.Precision.HIGHEST
    share = tolerance(problem.dtype, problem.k, exact_f32=exact_f32, half_sums=problem.half_sums)
    slack = share * jnp.maximum(jnp.abs(sums).max(), 1)
    nearby = [sums - slack, sums, sums + slack]
    activated = [problem.program.evaluate(x) for x in nearby] if problem.program else nearby
    bounds = []
    for values, dtype in zip([activated, nearby], problem.result_dtypes, strict=False):
        low, high = functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values)
        margin = (share + jnp.finfo(dtype).eps.astype(acc)) * jnp.maximum(jnp.abs(values[1]), 1)
        bounds.append(((low - margin).astype(dtype), (high + margin).astype(dtype)))
    return bounds


@jax.jit
def _within(results: Sequence[jax.Array], bounds: Sequence[tuple[jax.Array, jax.Array]]) -> jax.Array:
    """Where the activation is undefined the bounds are NaN, and anything goes."""
    verdicts = [
        jnp.all((low <= result) & (result <= high) | jnp.isnan(low) | jnp.isnan(high))
        for result, (low, high) in zip(results, bounds, strict=True)
    ]
    return jnp.stack(verdicts).all()


@functools.partial(jax.jit, static_argnums=0)
def _pack(problem: Product, operands: Operands) -> Operands:
    a, b = operands[:2]
    return operands._replace(
        a=problem.a_layout.pack(a, k_first=False) if problem.a_layout else a,
        b=problem.b_layout.pack(b, k_first=True) if problem.b_layout else b,
    )
