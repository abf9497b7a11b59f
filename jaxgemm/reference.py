"""The meaning of each operation, in plain `jax.numpy`. Arguments are as in `jaxgemm`."""

from typing import Any as _Any

import jax as _jax
import jax.numpy as _jnp
from jax.typing import ArrayLike as _ArrayLike
from jax.typing import DTypeLike as _DTypeLike

from jaxgemm._core import affine as _affine
from jaxgemm._core import checks as _checks
from jaxgemm._core import opencl_config as _config
from jaxgemm._core import problem as _problem

__all__ = [
    "gemm",
    "gemm_reshaped",
    "interleave_4x4",
    "matrix_add",
    "reshape_lhs",
    "reshape_rhs",
    "transpose",
    "transpose_1xw",
]


def gemm(
    a: _ArrayLike,
    b: _ArrayLike,
    c: _ArrayLike | None = None,
    *,
    alpha: _ArrayLike = 1.0,
    beta: _ArrayLike = 1.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: _checks.ActivationLike = None,
    precision: _Any = None,
    acc_dtype: _DTypeLike | None = None,
    out_dtype: _DTypeLike | None = None,
) -> _jax.Array:
    """`activation(alpha * op(a) @ op(b) + beta * c)`, in the accumulator's type and rounded once."""
    a, b = _checks.array("a", a, 2), _checks.array("b", b, 2)
    shape = _checks.product_shape(a.shape, b.shape, transpose_a, transpose_b)
    types = _checks.gemm_types(a, b, acc_dtype, out_dtype)
    a = (a.mT if transpose_a else a).astype(types.operands)
    b = (b.mT if transpose_b else b).astype(types.operands)
    alpha, beta = _checks.scalar("alpha", alpha, types.acc), _checks.scalar("beta", beta, types.acc)
    total = _affine.combine(
        _jnp.matmul(a, b, precision=precision, preferred_element_type=types.acc),
        None if c is None else _checks.addend(c, shape),
        _jnp.asarray(alpha) if a.shape[-1] else None,
        _jnp.asarray(beta),
    )
    return (total if activation is None else _checks.activation_function(activation)(total)).astype(types.out)


def gemm_reshaped(
    lhs: _ArrayLike,
    rhs: _ArrayLike,
    c: _ArrayLike | None = None,
    *,
    m: int,
    n: int,
    k: int,
    config: _config.OpenCLConfig,
    alpha: _ArrayLike = 1.0,
    beta: _ArrayLike = 1.0,
    activation: _checks.ActivationLike = None,
    acc_dtype: _DTypeLike | None = None,
    out_dtype: _DTypeLike | None = None,
) -> _jax.Array:
    """`gemm` of the `(m, k)` and `(k, n)` matrices that `lhs` and `rhs` hold in the layouts of `config`."""
    a_layout, b_layout = _config.lhs_layout(config), _config.rhs_layout(config)
    lhs = _checks.reshaped_operand("lhs", lhs, a_layout, m, k, k_first=False)
    rhs = _checks.reshaped_operand("rhs", rhs, b_layout, n, k, k_first=True)
    a = a_layout.unpack(lhs, m, k, k_first=False) if a_layout else lhs
    b = b_layout.unpack(rhs, n, k, k_first=True) if b_layout else rhs
    return gemm(
        a, b, c, alpha=alpha, beta=beta, activation=activation, acc_dtype=acc_dtype, out_dtype=out_dtype
    )


def matrix_add(a: _ArrayLike, b: _ArrayLike, *, beta: _ArrayLike = 1.0) -> _jax.Array:
    """`a + beta * b`, evaluated in the accumulator's type and rounded once."""
    a, b = _checks.summands(a, b)
    acc_dtype = _problem.accumulator_type(a.dtype)
    beta = _jnp.asarray(_checks.scalar("beta", beta, acc_dtype))
    return _affine.combine(a.astype(acc_dtype), b, None, beta).astype(a.dtype)


def transpose(x: _ArrayLike) -> _jax.Array:
    """`x` with its last two axes swapped."""
    return _checks.array("x", x, 2).mT


def transpose_1xw(x: _ArrayLike, w: int | None = None) -> _jax.Array:
    """`out[j // w, i * w + j % w] = x[i, j]`, padded with zeros."""
    x = _checks.array("x", x, 2)
    return _checks.layout_1xw(w, x.dtype).pack(x, k_first=True)


def interleave_4x4(x: _ArrayLike) -> _jax.Array:
    """`out[i // 4, 4 * j + i % 4] = x[i, j]`, padded with zeros."""
    return _checks.LAYOUT_4X4.pack(_checks.array("x", x, 2), k_first=False)


def reshape_lhs(
    a: _ArrayLike, *, m0: int, k0: int, v0: int = 1, transpose: bool = False, interleave: bool = False
) -> _jax.Array:
    """`(..., m, k)` in blocks of m0 by k0, v0 of them side by side."""
    return _checks.lhs_layout(m0, k0, v0, transpose, interleave).pack(_checks.array("a", a, 2), k_first=False)


def reshape_rhs(
    b: _ArrayLike, *, n0: int, k0: int, h0: int = 1, transpose: bool = False, interleave: bool = False
) -> _jax.Array:
    """`(..., k, n)` in blocks of k0 by n0, h0 of them side by side."""
    return _checks.rhs_layout(n0, k0, h0, transpose, interleave).pack(_checks.array("b", b, 2), k_first=True)
