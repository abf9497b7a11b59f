"""The cases of grouped products. XLA's part in each is `lax.ragged_dot`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

import jaxgemm
from jaxgemm._tools.accuracy import Error, GroupSizes, RandomArray, compare, sample, spread, tolerance
from jaxgemm._tools.bench import libraries
from jaxgemm._tools.bench.cases import Bound, Case, bind_jax
from jaxgemm._tools.timing import wall_time

PARTS = "forward", "input gradient", "weight gradient"


class Experts(NamedTuple):
    groups: int
    k: int
    n: int

    def __str__(self) -> str:
        return f"{self.groups} experts of {self.k}x{self.n}"


# Mixtral 8x7B, OLMoE, Qwen3-30B-A3B and a quarter of DeepSeek-V3's width.
_LARGE = Experts(8, 4096, 14336), Experts(64, 2048, 1024), Experts(128, 2048, 768), Experts(256, 1792, 2048)
# Granite 3's 1B and 3B among them. XLA's scratch grows with the experts, so a CPU's are smaller.
_SMALL = Experts(8, 1024, 2048), Experts(32, 1024, 512), Experts(40, 1536, 512)


def cases(dtype: str, backend: str | None) -> Iterator[Case]:
    layers, rows = (_SMALL, 1024) if jax.default_backend() == "cpu" else (_LARGE, 16384)
    for part, layer in itertools.product(PARTS, layers):
        yield product(f"{part}, {rows} rows", rows, layer, dtype, backend, part)
    for layer in layers:
        yield product("forward, 2 rows an expert", 2 * layer.groups, layer, dtype, backend)
    for layer in layers:
        yield int4_product("int4 experts, 2 rows each", 2 * layer.groups, layer, dtype, backend)
    for layer in layers if layers is _LARGE else ():  # which a GPU expands, a window at a time
        yield int4_product(f"int4 experts, {rows} rows", rows, layer, dtype, backend)
    yield training_step("an expert layer's training step", rows, layers[1], dtype, backend)


def _spans(sizes: np.ndarray) -> Iterator[tuple[int, slice]]:
    """A sample of the groups, with their rows."""
    ends = np.cumsum(sizes)
    return ((group, slice(ends[group] - sizes[group], ends[group])) for group in sample(len(sizes), 8))


def _compare_parts(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Error:
    results, expected = (np.concatenate([x.ravel() for x in side]) for side in zip(*pairs, strict=True))
    return compare(results, expected)


def _check_rows(
    x: np.ndarray, columns: Callable[..., np.ndarray], sizes: np.ndarray, result: np.ndarray
) -> Error:
    """`columns(group, cols)` gives those of a group's matrix."""
    cols = sample(result.shape[1], 512)
    return _compare_parts(
        [
            (result[own][:, cols], x[own].astype(np.float64) @ columns(group, cols))
            for group, own in _spans(sizes)
        ]
    )


def product(
    group: str,
    rows: int,
    layer: Experts,
    dtype: str,
    backend: str | None,
    part: str = "forward",
) -> Case:
    x, w, y = (
        RandomArray((rows, layer.k), dtype),
        RandomArray(tuple(layer), dtype, layer.k**-0.5),
        RandomArray((rows, layer.n), dtype),
    )
    *operands, output = dict(zip(PARTS, [(x, w, y), (y, w, x), (x, y, w)], strict=True))[part]

    def run(ragged_dot: Callable[..., jax.Array], a: jax.Array, b: jax.Array, sizes: jax.Array) -> jax.Array:
        if part == "forward":
            return ragged_dot(a, b, sizes)
        if part == "input gradient":
            return jax.linear_transpose(lambda x: ragged_dot(x, b, sizes), x.abstract)(a)[0]
        return jax.linear_transpose(lambda w: ragged_dot(a, w, sizes), w.abstract)(b)[0]

    def check(inputs: Sequence[np.ndarray], result: np.ndarray) -> Error:
        a, b, sizes = inputs
        if part != "weight gradient":
            weights = b if part == "forward" else b.swapaxes(1, 2)
            return _check_rows(a, lambda i, cols: weights[i][:, cols].astype(np.float64), sizes, result)
        lines = sample(layer.k, 512)
        return _compare_parts(
            [
                (result[i, lines], a[own][:, lines].T.astype(np.float64) @ b[own].astype(np.float64))
                for i, own in _spans(sizes)
            ]
        )

    return Case(
        group=group,
        name=f"{rows} rows by {layer} {dtype}",
        operands=(*operands, GroupSizes((layer.groups,), rows)),
        output=output,
        ours=functools.partial(run, functools.partial(jaxgemm.ragged_dot, backend=backend)),
        xla=functools.partial(run, lax.ragged_dot),
        check=check,
        tolerance=tolerance(dtype, max(rows, *layer)),
        flops=2 * rows * layer.k * layer.n,
        libraries=libraries.grouped_mm(dtype, part),
    )


def int4_product(group: str, rows: int, layer: Experts, dtype: str, backend: str | None) -> Case:
    """The peer named as `dtype` is our own product on float experts."""
    block = 32 if jax.default_backend() == "cpu" else 128
    ours = functools.partial(jaxgemm.ragged_dot, backend=backend)
    scales = RandomArray((layer.groups, layer.k // block, layer.n), "f4", layer.k**-0.5 / spread("int4"))

    def quantized(values: jax.Array, scale: jax.Array) -> jaxgemm.Quantized:
        return jaxgemm.Quantized(values, scale, block=(block, 1), dtype=dtype)

    def on_floats(x: jax.Array, values: jax.Array, scale: jax.Array, sizes: jax.Array) -> Bound:
        return bind_jax(jax.jit(ours), (x, quantized(values, scale).dequantize(), sizes))

    def check(inputs: Sequence[np.ndarray], result: np.ndarray) -> Error:
        x, values, scale, sizes = inputs
        return _check_rows(
            x,
            lambda i, cols: values[i][:, cols].astype(np.float64) * scale[i][:, cols].repeat(block, 0),
            sizes,
            result,
        )

    return Case(
        group=group,
        name=f"{rows} rows by {layer} {dtype} by int4",
        operands=(
            RandomArray((rows, layer.k), dtype),
            RandomArray(tuple(layer), np.dtype("int4")),
            scales,
            GroupSizes((layer.groups,), rows),
        ),
        output=RandomArray((rows, layer.n), dtype),
        ours=ours,
        xla=None,
        check=check,
        tolerance=tolerance(dtype, layer.k),
        flops=2 * rows * layer.k * layer.n,
        libraries={dtype: on_floats},
        prepare=lambda x, values, scale, sizes: (
            x,
            jaxgemm.prepack(quantized(values, scale), backend=backend),
            sizes,
        ),
    )


def training_step(group: str, rows: int, layer: Experts, dtype: str, backend: str | None) -> Case:
    """The value and all four gradients of gated experts, under `accelerate`."""

    def step(*inputs: jax.Array) -> tuple[jax.Array, ...]:
        *arrays, dy, sizes = inputs

        def experts(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
            hidden = jax.nn.silu(lax.ragged_dot(x, gate, sizes)) * lax.ragged_dot(x, up, sizes)
            return lax.ragged_dot(hidden, down, sizes)

        y, backward = jax.vjp(experts, *arrays)
        return y, *backward(dy)

    def check(inputs: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> Error:
        pairs: list[Any] = []
        for i, own in _spans(inputs[-1]):
            places: Sequence[Any] = own, i, i, i, own
            x, gate, up, down, dy = (z[at].astype(np.float64) for z, at in zip(inputs, places, strict=False))
            g, u, dh = x @ gate, x @ up, dy @ down.T
            s = 1 / (1 + np.exp(-g))
            h, dg, du = g * s * u, dh * u * s * (1 + g * (1 - s)), dh * g * s
            expected = h @ down, dg @ gate.T + du @ up.T, x.T @ dg, x.T @ du, h.T @ dy
            pairs.append([(z[at], y) for z, at, y in zip(results, (own, *places[:4]), expected, strict=True)])
        return Error(*map(float, np.max([*map(_compare_parts, zip(*pairs, strict=True))], axis=0)))

    x, w = RandomArray((rows, layer.k), dtype), RandomArray(tuple(layer), dtype, layer.k**-0.5)
    down = RandomArray((layer.groups, layer.n, layer.k), dtype, layer.n**-0.5)
    return Case(
        group=group,
        name=f"{rows} rows by {layer} {dtype}",
        operands=(x, w, w, down, x, GroupSizes((layer.groups,), rows)),
        output=x,
        ours=jaxgemm.accelerate(step, backend=backend),
        xla=step,
        check=check,
        tolerance=3 * tolerance(dtype, max(rows, *layer)),  # three products in a row
        timer=wall_time,
    )
