"""The cases of quantized products. XLA's part in each is the expression that dequantizes and multiplies."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from jaxgemm._core.blocks import grid
from jaxgemm._tools.accuracy import Error, RandomArray, compare, sample, spread, tolerance
from jaxgemm._tools.bench.cases import Bound, Case, Library, bind_jax
from jaxgemm._tools.bench.shapes import Shape

_BEYOND_CACHES = 128 << 20  # bytes
_MOST_COPIES = 64
_matmul = jax.jit(jnp.matmul)


def _operand(shape: tuple[int, int], dtype: str, block: tuple[int, int], size: float) -> list[RandomArray]:
    return [RandomArray(shape, np.dtype(dtype)), RandomArray(grid(shape, block), "f4", size / spread(dtype))]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _dequantize(values: jax.Array, scale: jax.Array, block: tuple[int, int], dtype: str) -> jax.Array:
    """As a model writes it. The blocks must be whole."""
    blocks = values.astype(dtype).reshape(scale.shape[0], block[0], scale.shape[1], block[1])
    return (blocks * scale.astype(dtype)[:, None, :, None]).reshape(values.shape)


def _lines(values: np.ndarray, scale: np.ndarray, block: tuple[int, int], lines: np.ndarray) -> np.ndarray:
    """Those rows, in float64."""
    along = np.arange(values.shape[1]) // block[1]
    return values[lines].astype(np.float64) * scale[np.ix_(lines // block[0], along)]


def weight_only(
    group: str,
    shape: Shape,
    dtype: str,
    values: str,
    group_size: int | None,
    *,
    libraries: Mapping[str, Library] | None = None,
    samples: int = 128,
    **options: Any,
) -> Case:
    """Float rows by prepacked weights `(k, n)`. The peer named as `dtype` is XLA on float weights."""
    m, n, k, _ = shape
    block = group_size or k, 1

    def prepare(x: jax.Array, w: jax.Array, scale: jax.Array) -> Sequence[Any]:
        weights = jaxgemm.Quantized(w, scale, block=block, dtype=dtype)
        return x, jaxgemm.prepack(weights, backend=options.get("backend"))

    def check(inputs: Sequence[np.ndarray], result: np.ndarray) -> Error:
        (x, w, scale), rows, cols = inputs, sample(m, samples), sample(n, samples)
        expected = x[rows].astype(np.float64) @ _lines(w.T, scale.T, block[::-1], cols).T
        return compare(result[np.ix_(rows, cols)], expected)

    def on_floats(x: jax.Array, w: jax.Array, scale: jax.Array) -> Bound:
        return bind_jax(_matmul, (x, _dequantize(w, scale, block, dtype)))

    stored = n * k * jnp.iinfo(values).bits // 8 if values.startswith("int") else n * k
    return Case(
        group=group,
        name=f"{shape} {dtype} by {values}" + f" in groups of {group_size}" * bool(group_size),
        operands=(RandomArray((m, k), dtype), *_operand((k, n), values, block, k**-0.5)),
        output=RandomArray((m, n), dtype),
        ours=functools.partial(jaxgemm.gemm, **options),
        xla=lambda x, w, scale: x @ _dequantize(w, scale, block, dtype),
        check=check,
        tolerance=tolerance(dtype, k),
        flops=shape.flops,
        libraries={dtype: on_floats, **(libraries or {})},
        prepare=prepare,
        copies=min(math.ceil(_BEYOND_CACHES / stored), _MOST_COPIES),
    )


def rounded_rows(group: str, shape: Shape, libraries: Mapping[str, Library], backend: str | None) -> Case:
    """As `weight_only`, for int4 in groups of 32, where the f32 rows may be rounded to int8."""
    case = weight_only(group, shape, "float32", "int4", 32, libraries=libraries, backend=backend)
    ours = jaxgemm.accelerate(jnp.matmul, backend=backend, quantize_inputs="int8")
    return dataclasses.replace(case, ours=ours, xla=None, tolerance=2 / 127)


def in_format(
    group: str,
    shape: Shape,
    dtype: str,
    values: str,
    size: int,
    symmetric: bool,
    backend: str | None,
    *,
    is_backward: bool = False,
) -> Case:
    """As `weight_only`, for 4-bit weights that `quantize` makes, which may have a table or offsets.

    For the input's gradient, as QLoRA needs it, the groups run along n and the weights lie as they are.
    """
    m, n, k, _ = shape

    def rounded(w: Any) -> jaxgemm.Quantized:
        return jaxgemm.quantize(w, values, block=(1, size) if is_backward else (size, 1), symmetric=symmetric)

    def check(inputs: Sequence[np.ndarray], result: np.ndarray) -> Error:
        (x, w), rows, cols = inputs, sample(m), np.arange(n - size, n) if is_backward else sample(n)
        weights = np.asarray(rounded(w[:, cols].astype("float32")).dequantize(), np.float64)
        return compare(result[np.ix_(rows, cols)], x[rows].astype(np.float64) @ weights)

    details = " with offsets" * (not symmetric) + ", backward" * is_backward
    return dataclasses.replace(
        weight_only(group, shape, dtype, "int4", size, backend=backend),
        name=f"{shape} {dtype} by {values} in groups of {size}{details}",
        operands=(RandomArray((m, k), dtype), RandomArray((k, n), dtype, k**-0.5)),
        xla=None,
        check=check,
        libraries={dtype: lambda x, w: bind_jax(_matmul, (x, rounded(w).dequantize()))},
        prepare=lambda x, w: (x, rounded(w) if is_backward else jaxgemm.prepack(rounded(w), backend=backend)),
    )


def both_operands(
    group: str,
    shape: Shape,
    dtype: str,
    values: str,
    side: int | None,
    *,
    libraries: Mapping[str, Library] | None = None,
    samples: int = 128,
    **options: Any,
) -> Case:
    """By weights `(n, k)`: row and column scales and a bias, or blocks of 1 x `side` by `side` x `side`."""
    m, n, k, _ = shape
    a_block, b_block = (1, side or k), (side or 1, side or k)

    def prepare(a: Any, a_scale: Any, b: Any, b_scale: Any, *bias: jax.Array) -> Sequence[Any]:
        a = jaxgemm.Quantized(a, a_scale, block=a_block, dtype=dtype)
        b = jaxgemm.Quantized(b, b_scale, block=b_block, dtype=dtype)
        return a, jaxgemm.prepack(b, transpose=True, backend=options.get("backend")), *bias

    def xla(a: Any, a_scale: Any, b: Any, b_scale: Any, *bias: jax.Array) -> jax.Array:
        if side:
            return _dequantize(a, a_scale, a_block, dtype) @ _dequantize(b, b_scale, b_block, dtype).T
        sums = jnp.matmul(a, b.T, preferred_element_type="i4" if values == "int8" else "f4")
        return (sums * a_scale * b_scale.T + bias[0]).astype(dtype)

    def check(inputs: Sequence[np.ndarray], result: np.ndarray) -> Error:
        (a, a_scale, b, b_scale, *bias), rows, cols = inputs, sample(m, samples), sample(n, samples)
        expected = _lines(a, a_scale, a_block, rows) @ _lines(b, b_scale, b_block, cols).T
        return compare(result[np.ix_(rows, cols)], expected + sum(x[cols].astype(np.float64) for x in bias))

    operands = *_operand((m, k), values, a_block, 1.0), *_operand((n, k), values, b_block, k**-0.5)
    return Case(
        group=group,
        name=f"{shape} {values} " + (f"in blocks of {side}" if side else "with scales and a bias"),
        operands=operands if side else (*operands, RandomArray((n,), dtype)),
        output=RandomArray((m, n), dtype),
        ours=functools.partial(jaxgemm.gemm, transpose_b=True, **options),
        xla=xla,
        check=check,
        tolerance=tolerance(dtype, k),
        flops=shape.flops,
        libraries=libraries or {},
        prepare=prepare,
    )
