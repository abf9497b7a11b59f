"""How to ask XLA for a product, so that it sums in f32 and is as fast as it can be."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxgemm._core.problem import BF16, F32, HALF_TYPES, accumulator_type
from jaxgemm._core.target import Target
from jaxgemm._jax import internals

_TINY_ELEMENTS = 4096  # in both operands. XLA's own threshold is 100, but it is a flag


def dot_dtype(
    target: Target, dtype: np.dtype, result_dtypes: Sequence[np.dtype], *, bare: bool, m: int, n: int, k: int
) -> np.dtype:
    """The result type to ask for.

    Matrix units sum 16-bit types in f32 and round once by themselves, which saves a pass over the result.
    But XLA rewrites a product that is tiny, or has a vector in it, as arithmetic in the result's type.
    """
    on_matrix_units = target.platform != "cpu" and min(m, n) > 1 and (m + n) * k > _TINY_ELEMENTS
    narrow = bare and dtype == result_dtypes[0] and on_matrix_units
    return dtype if narrow else accumulator_type(dtype, *result_dtypes)


def prefers_reduction(target: Target, dtype: np.dtype, *, m: int, n: int) -> bool:
    """On CUDA, a 16-bit vector product with f32 sums is up to 2.7x faster as a multiply and a sum."""
    return target.platform == "cuda" and dtype in HALF_TYPES and min(m, n) == 1


def widened(target: Target, x: jax.Array, *, is_transposed: bool) -> jax.Array:
    """As f32, where this JAX's CPU fails on such a bf16 product. `is_transposed` is of a."""
    has_dot = internals.CPU_HAS_TRANSPOSED_BF16_DOTS if is_transposed else internals.CPU_HAS_BF16_DOTS
    return x.astype(F32) if x.dtype == BF16 and target.platform == "cpu" and not has_dot else x
