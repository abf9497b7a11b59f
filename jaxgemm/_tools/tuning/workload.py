"""A product with random operands, on which any backend's config can be run and judged."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxgemm._core.backend import Backend, Config
from jaxgemm._core.problem import BOOL, F32, Input, Product
from jaxgemm._tools.accuracy import RandomArray, require_memory, tolerance
from jaxgemm._tools.timing import Call


class Workload:
    def __init__(self, problem: Product) -> None:
        self.problem, plain = problem, problem.unpacked()
        a = RandomArray(plain.a_shape, problem.dtype)
        b = RandomArray(plain.b_shape, problem.dtype, problem.k**-0.5)  # so that sums are near 1
        require_memory([a, b, RandomArray(problem.out_shape, problem.acc_dtype)])
        self._arguments = [a.make(0), b.make(1), *map(_make, problem.inputs, itertools.count(2))]
        self._bounds = _bounds(plain, *self._arguments)
        if problem != plain:
            self._arguments[:2] = _pack(problem, *self._arguments[:2])

    def build(self, backend: Backend, config: Config | None) -> Call:
        """A call that runs the product with this config. Raises if it fails to build or is wrong."""
        kernel = jax.jit(functools.partial(backend.launch, self.problem, config))
        if not _within(kernel(*self._arguments), self._bounds):
            raise ArithmeticError("wrong result")
        return lambda: kernel(*self._arguments)[0].block_until_ready()


def _make(x: Input, seed: int) -> jax.Array:
    if x.dtype == BOOL:
        return RandomArray(x.shape, F32).make(seed) > 0
    return jnp.full(x.shape, 0.75, x.dtype) if x.kind == "scalar" else RandomArray(*x).make(seed)


def ragged_neighbours(problem: Product) -> list[Product]:
    """Sizes nearby that end in partial tiles, ragged on all axes first. Not every config fits them all."""

    def resized(axes: str) -> Product:
        m, n, k = ((size + 2) | 1 if axis in axes else size for axis, size in zip("mnk", sizes, strict=True))
        inputs = (
            x._replace(shape=(*x.batch, m if x.shape[-2] > 1 else 1, n if x.shape[-1] > 1 else 1))
            for x in problem.inputs
        )
        return replace(problem, m=m, n=n, k=k, inputs=tuple(inputs))

    sizes = problem.m, problem.n, problem.k
    return [resized(axes) for axes in ("mnk", "nk", "mk", "m", "n", "k")]


# It runs once, so XLA should not spend seconds of the budget on tuning it.
@functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
def _bounds(problem: Product, a: jax.Array, b: jax.Array, *inputs: jax.Array) -> list[tuple[jax.Array, ...]]:
    """For each result, the least and greatest values that rounding explains.

    The sums' error is put through the epilogue, so that one with a jump is judged fairly too.
    """
    acc = problem.acc_dtype
    a, b = a.mT if problem.transpose_a else a, b.mT if problem.transpose_b else b
    sums = jnp.matmul(a, b, precision="highest", preferred_element_type=acc)
    exact_f32 = problem.precision == jax.lax.Precision.HIGHEST
    share = tolerance(problem.dtype, problem.k, exact_f32=exact_f32, half_sums=problem.half_sums)
    slack = share * jnp.maximum(jnp.abs(sums).max(), 1)
    nearby = [problem.program.evaluate(x, inputs) for x in (sums - slack, sums, sums + slack)]
    bounds = []
    for *values, dtype in zip(*nearby, problem.result_dtypes, strict=True):
        low, high = functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values)
        margin = (share + jnp.finfo(dtype).eps.astype(acc)) * jnp.maximum(jnp.abs(values[1]), 1)
        bounds.append(((low - margin).astype(dtype), (high + margin).astype(dtype)))
    return bounds  # type: ignore[return-value]


@jax.jit
def _within(results: Sequence[jax.Array], bounds: Sequence[tuple[jax.Array, ...]]) -> jax.Array:
    """Where the epilogue is undefined the bounds are NaN, and anything goes."""
    verdicts = [
        jnp.all((low <= result) & (result <= high) | jnp.isnan(low) | jnp.isnan(high))
        for result, (low, high) in zip(results, bounds, strict=True)
    ]
    return jnp.stack(verdicts).all()


@functools.partial(jax.jit, static_argnums=0)
def _pack(problem: Product, a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    a_layout, b_layout = problem.a.layout, problem.b.layout
    a = a_layout.pack(a, k_first=False) if a_layout else a
    return a, b_layout.pack(b, k_first=True) if b_layout else b
