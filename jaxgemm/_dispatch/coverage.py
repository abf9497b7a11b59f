"""Which products the kernels cover at all, whatever the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.blocks import E4M3, E5M2, INT8
from jaxgemm._core.problem import F32, FLOAT_TYPES, HALF_TYPES, INT32


def multiplies_bytes(a: np.dtype, b: np.dtype, out: np.dtype) -> bool:
    """Whether this is int8 by int8, or fp8 by fp8, with a result that kernels have."""
    return (a, b, out) == (INT8, INT8, INT32) or ({a, b} <= {E4M3, E5M2} and out in (F32, *HALF_TYPES))


def beyond_kernels(a: Any, b: Any, out_dtype: np.dtype, options: dict[str, Any]) -> str | None:
    """What no kernel covers in a product with `lax.dot_general`'s keyword `options`, if anything."""
    if any(map(jax.export.is_symbolic_dim, (*a.shape, *b.shape))):
        return "symbolic shapes"
    floats = [x.dtype for x in (a, b) if jnp.issubdtype(x.dtype, jnp.inexact)]
    is_plain = floats and all(dtype in FLOAT_TYPES for dtype in (*floats, out_dtype))
    if not (is_plain or multiplies_bytes(a.dtype, b.dtype, out_dtype)):
        return f"{a.dtype} times {b.dtype} giving {out_dtype}"
    precision = _in_force(options.get("precision"))
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return f"the dot algorithm {precision}"
    if options.get("reduction_order") is not None:
        return "a fixed reduction_order"
    wanted = options.get("out_sharding")
    avals = [getattr(x, "aval", x) for x in (a, b)]
    placements = [getattr(wanted, "spec", wanted)]
    placements += [
        x for aval in avals if hasattr(aval, "sharding") for x in (aval.sharding.spec, aval.manual_axis_type)
    ]
    if any(x is not None and (x.unreduced or x.reduced) for x in placements):
        return "reduced or unreduced shardings"
    return None


def beyond_grouped_kernels(a: Any, b: Any, out_dtype: np.dtype, options: dict[str, Any]) -> str | None:
    """The same, with `lax.ragged_dot`'s `options`."""
    if options.get("group_offset") is not None:
        return "a group_offset"
    if multiplies_bytes(a.dtype, b.dtype, out_dtype):
        return f"groups of {a.dtype} times {b.dtype}"
    return beyond_kernels(a, b, out_dtype, options)


def kernel_precision(precision: Any) -> lax.Precision:
    """The one precision that serves both operands."""
    precision = _in_force(precision)
    pair = precision if isinstance(precision, tuple | list) and len(precision) == 2 else (precision,)
    try:
        return max(map(lax.Precision, pair), key=lambda one: one.value)
    except (ValueError, TypeError):
        raise ValueError(
            f"Unknown precision {precision!r}. "
            "Pass 'default', 'high', 'highest', a lax.Precision or a pair of them."
        ) from None


def _in_force(precision: Any) -> Any:
    if precision is None:
        precision = jax.default_matmul_precision.value
    if isinstance(precision, str):
        precision = lax.DotAlgorithmPreset.__members__.get(precision, precision)
    return lax.Precision.DEFAULT if precision in (None, lax.DotAlgorithmPreset.DEFAULT) else precision
