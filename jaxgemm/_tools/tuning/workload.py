"""A problem with random operands, on which any backend's config can be run and judged."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxgemm._core import groups
from jaxgemm._core.attention import KEYS, Attention
from jaxgemm._core.backend import Backend, Config, launch_once
from jaxgemm._core.blocks import INT4, INT8
from jaxgemm._core.problem import BOOL, F32, INT32, Addition, Input, Operand, Problem, Product
from jaxgemm._dispatch import registry
from jaxgemm._tools.accuracy import GroupSizes, RandomArray, require_memory, spread, tolerance
from jaxgemm._tools.timing import Call


class Workload:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        if isinstance(problem, Attention):
            self._arguments = _attention_arguments(problem)
            self._bounds = _bounds_of_attention(problem, *self._arguments)
            return
        if not isinstance(problem, Product):
            require_memory(arrays := [RandomArray(x.shape, x.dtype) for x in problem.arguments])
            self._arguments = [x.make(seed) for seed, x in enumerate(arrays)]
            self._bounds = _bounds_of_move(problem, *self._arguments)
            return
        plain = problem.unpacked()
        arrays = [RandomArray(x.shape, x.dtype) for x in plain.arguments[:2]]
        require_memory([*arrays, RandomArray(problem.out_shape, problem.acc_dtype)])
        a = _operand(plain.a, plain.m, plain.k, 1.0, seed=0)
        b = _operand(plain.b, plain.n, plain.k, plain.k**-0.5, seed=3)  # so that sums are near 1
        self._arguments = [a[0], b[0], *a[1:], *b[1:], *map(_make, problem.inputs, itertools.count(6))]
        if problem.grouped:
            sizes = GroupSizes(problem.inputs[0].shape, getattr(problem, problem.grouped))
            self._arguments[-len(problem.inputs)] = sizes.make(0)
        self._bounds = _bounds(plain, *self._arguments)
        if problem != plain:
            self._arguments[:2] = _pack(problem, *self._arguments[:2])

    def build(self, backend: Backend, config: Config | None) -> Call:
        """A call that runs the product with this config. Raises if it fails to build or is wrong."""
        kernel = jax.jit(functools.partial(backend.launch, self.problem, config))
        if not _within(kernel(*self._arguments), self._bounds):
            raise ArithmeticError("wrong result")
        return lambda: kernel(*self._arguments)[0].block_until_ready()


def _operand(x: Operand, lines: int, k: int, size: float, seed: int) -> list[jax.Array]:
    """Its elements are of about that size, unless they are quantized and have no scale."""
    elements, *scales = x.arrays(lines, k)
    if not x.is_quantized:
        return [RandomArray(elements.shape, x.dtype, size).make(seed)]
    # Any bits are integers, but some are NaN as fp8.
    values = RandomArray(elements.shape, elements.dtype if x.dtype == INT4 else x.dtype).make(seed)
    sizes = zip(scales, (size / spread(x.dtype), size), itertools.count(seed + 1))
    return [values.view(elements.dtype), *(RandomArray(y.shape, y.dtype, s).make(i) for y, s, i in sizes)]


def _make(x: Input, seed: int) -> jax.Array:
    if x.dtype == BOOL:
        return RandomArray(x.shape, F32).make(seed) > 0
    return (
        jnp.full(x.shape, 0.75, x.dtype) if x.kind == "scalar" else RandomArray(x.shape, x.dtype).make(seed)
    )


def _attention_arguments(problem: Attention) -> list[jax.Array]:
    """Masks that come from arrays hide nothing, as far as their kinds allow."""
    like = problem.named([RandomArray(x.shape, x.dtype) for x in problem.arguments])
    require_memory(like.values())
    arrays = {
        name: jnp.full(x.shape, problem.sizes[KEYS] if x.dtype == INT32 else 1, x.dtype)
        if isinstance(name, int)
        else x.make(seed)
        for seed, (name, x) in enumerate(like.items())
    }
    if problem.d_out:
        forward = problem.forward()
        arrays |= zip(forward.wanted, _attend(forward, *(arrays[x] for x in forward.given)), strict=True)
    return [*arrays.values()]


def _attend(problem: Attention, *arguments: jax.Array) -> Sequence[jax.Array]:
    return launch_once(registry.open_backend(registry.XLA), problem, None, *arguments)


def _bounds_of_attention(problem: Attention, *arguments: jax.Array) -> list[tuple[jax.Array, ...]]:
    """Kernels may split a row's statistics in other ways, so anything goes for those."""
    share = tolerance(problem.dtype, problem.sizes[KEYS])
    results = zip(problem.wanted, _attend(problem, *arguments), strict=True)
    pairs = ((x, jnp.inf if name in ("top", "total") else share * jnp.abs(x).max()) for name, x in results)
    return [(x - slack, x + slack) for x, slack in pairs]


def ragged_neighbours(problem: Product) -> list[Product]:
    """Sizes nearby that end in partial tiles, ragged on all axes first. Not every config fits them all."""

    def resized(axes: str) -> Product:
        m, n, k = ((size + 2) | 1 if axis in axes else size for axis, size in zip("mnk", sizes, strict=True))
        inputs = (
            x._replace(shape=(*x.batch, m if x.shape[-2] > 1 else 1, n if x.shape[-1] > 1 else 1))
            for x in problem.inputs
        )
        a, b = stretched(problem.a, problem.m, m, k), stretched(problem.b, problem.n, n, k)
        return replace(problem, m=m, n=n, k=k, a=a, b=b, inputs=tuple(inputs))

    def stretched(x: Operand, old_lines: int, lines: int, k: int) -> Operand:
        """A scale for a whole axis stays so."""
        if (scales := x.scales) is None:
            return x
        lines = lines if scales.lines >= old_lines > 1 else scales.lines
        return replace(x, scales=scales._replace(lines=lines, k=k if scales.k >= problem.k else scales.k))

    sizes = problem.m, problem.n, problem.k
    return [resized(axes) for axes in (("n",) if problem.a.patches else ("mnk", "nk", "mk", "m", "n", "k"))]


@functools.partial(jax.jit, static_argnums=0)
def _bounds_of_move(problem: Problem, *arguments: jax.Array) -> list[tuple[jax.Array, ...]]:
    (x,) = registry.open_backend(registry.XLA).launch(problem, None, *arguments)
    slack = tolerance(x.dtype, 1, exact_f32=True) * jnp.abs(x).max() if isinstance(problem, Addition) else 0
    return [(x - slack, x + slack)]


# It runs once, so XLA should not spend seconds of the budget on tuning it.
@functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
def _bounds(problem: Product, *arguments: jax.Array) -> list[tuple[jax.Array, ...]]:
    """For each result, the least and greatest values that rounding explains.

    The sums' error is put through the epilogue, so that one with a jump is judged fairly too.
    """
    acc, (lhs, rhs, inputs) = problem.acc_dtype, problem.sort(arguments)
    is_exact = problem.result_dtypes == (INT32,)
    dtype = INT8 if is_exact else acc if problem.is_quantized else problem.dtype
    a = problem.a.as_lines(lhs, problem.m, problem.k, dtype).astype(dtype)
    b = problem.b.as_lines(rhs, problem.n, problem.k, dtype)
    if problem.grouped:
        sums = groups.product(
            problem.grouped, a.astype(acc), b.mT.astype(acc), inputs[0], precision="highest"
        )
    else:
        sums = jnp.matmul(a, b.mT, precision="highest", preferred_element_type=INT32 if is_exact else acc)
    if is_exact:
        return [(sums, sums)]
    exact_f32 = problem.precision == jax.lax.Precision.HIGHEST and not problem.a.is_quantized
    rounded = problem.result_dtypes[0] if problem.a.is_quantized else problem.dtype
    share = tolerance(rounded, problem.k, exact_f32=exact_f32, f16_accumulation=problem.f16_accumulation)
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
