"""Random operands, and the test of a result against a reference, for the benchmark and the tuner."""

import functools
import math
import os
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxgemm._core.blocks import INT4, INT8

_MOST_FROM_HOST = 1 << 22  # elements that NumPy draws sooner than an accelerator compiles its generator


class RandomArray(NamedTuple):
    """An array of normal values times `scale`, or of random bits if its type is an integer."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    scale: float = 1.0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def make(self, seed: int) -> jax.Array:
        if jax.default_backend() != "cpu" and math.prod(self.shape) > _MOST_FROM_HOST:
            return _make_on_device(self.shape, np.dtype(self.dtype), seed, self.scale)
        generator = np.random.default_rng(seed)
        if jnp.issubdtype(self.dtype, jnp.integer):
            stored = np.int8 if self.dtype == INT4 else self.dtype
            values = np.frombuffer(generator.bytes(self.nbytes), stored).reshape(self.shape)
        else:
            values = generator.standard_normal(self.shape, np.float32) * np.float32(self.scale)
        return jax.device_put(np.asarray(values, self.dtype), may_alias=False)


class GroupSizes(RandomArray):
    """Uneven sizes that add up to `rows`, as a router gives them. The largest is several times the mean."""

    def __new__(cls, shape: tuple[int, ...], rows: int) -> "GroupSizes":
        return super().__new__(cls, shape, "int32", rows)

    def make(self, seed: int) -> jax.Array:
        """A `Product`'s have two more axes of size 1."""
        generator, groups = np.random.default_rng(seed), self.shape[-3:][0]
        shares = generator.dirichlet([2.0] * groups, math.prod(self.shape) // groups)
        return jnp.asarray(generator.multinomial(int(self.scale), shares).reshape(self.shape), self.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _make_on_device(shape: tuple[int, ...], dtype: np.dtype, seed: int, scale: float) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.integer):
        return jax.random.bits(jax.random.key(seed), shape, f"u{dtype.itemsize}").astype(dtype)
    return (jax.random.normal(jax.random.key(seed), shape, jnp.float32) * scale).astype(dtype)


def spread(dtype: DTypeLike) -> float:
    """Of the values of a `RandomArray` with no scale: their root mean square."""
    return {INT4: 4.6, INT8: 74.0}.get(np.dtype(dtype), 1.0)


def require_memory(arrays: Iterable[RandomArray]) -> None:
    """Refuses arrays that leave no room for a second copy, before the system kills the process for them."""
    needed = 2 * sum(array.nbytes for array in arrays)
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", host)
    if needed > limit:
        raise ValueError(
            f"measuring it needs {needed / 1e9:,.1f} GB, and the device has {limit / 1e9:,.1f} GB"
        )


def tolerance(dtype: DTypeLike, k: int, *, exact_f32: bool = False, f16_accumulation: bool = False) -> float:
    """The largest error that rounding explains, as a share of the largest value of the result."""
    dtype = np.dtype(dtype)
    sum_type = jnp.float16 if f16_accumulation else jnp.promote_types(dtype, "f4")
    summing = math.sqrt(k) * float(jnp.finfo(sum_type).eps)
    if dtype == np.float32 and not exact_f32:
        # By default a GPU may round f32 operands to TF32, which has f16's precision, and a TPU to bf16.
        dtype = np.dtype({"gpu": jnp.float16, "tpu": jnp.bfloat16}.get(jax.default_backend(), dtype))
    return 4 * float(jnp.finfo(dtype).eps) + (summing if f16_accumulation else 4 * summing)


class Error(NamedTuple):
    relative: float  # the norm of the difference over the norm of the reference
    worst: float  # the largest difference over the largest value of the reference; NaN if either has one


def compare(result: np.ndarray, expected: np.ndarray) -> Error:
    if result.shape != expected.shape:
        raise ValueError(f"the result has shape {result.shape}, not {expected.shape}")
    expected = expected.astype(np.float64)
    difference = result.astype(np.float64) - expected
    return Error(
        float(np.linalg.norm(difference) / (np.linalg.norm(expected) or 1)),
        float(np.abs(difference).max() / (np.abs(expected).max() or 1)),
    )


def sample(size: int, count: int = 128) -> np.ndarray:
    """Up to `count` seeded positions along an axis, both ends among them."""
    if size <= count:
        return np.arange(size)
    return np.unique([0, size - 1, *np.random.default_rng(size).choice(size, count - 2, replace=False)])
