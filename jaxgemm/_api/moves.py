"""Addition, the transpose and Arm's packed layouts."""

import jax
from jax.typing import ArrayLike

from jaxgemm._core import checks
from jaxgemm._core.layout import Layout, Packing
from jaxgemm._core.problem import accumulator_type
from jaxgemm._dispatch.plans import Request
from jaxgemm._ops.add import add
from jaxgemm._ops.rearrange import rearrange


def matrix_add(a: ArrayLike, b: ArrayLike, *, beta: ArrayLike = 1.0, backend: str | None = None) -> jax.Array:
    """`a + beta * b` for floats of equal shape, rounded once. With beta = 0, b cannot reach the result."""
    request = Request.parse(backend)
    a, b = checks.summands(a, b)
    return add(a, b, checks.scalar("beta", beta, accumulator_type(a.dtype)), request)


def transpose(x: ArrayLike, *, backend: str | None = None) -> jax.Array:
    """Swaps the last two axes, moving elements bit for bit."""
    request = Request.parse(backend)
    return rearrange(checks.array("x", x, 2), None, True, request)


def transpose_1xw(x: ArrayLike, w: int | None = None, *, backend: str | None = None) -> jax.Array:
    """Transposes runs of w elements, by default 16 bytes: `(..., r, c)` to `(..., ceil(c / w), r * w)`.

    `out[j // w, i * w + j % w] = x[i, j]`, padded with zeros.
    """
    request = Request.parse(backend)
    x = checks.array("x", x, 2)
    return _pack(x, checks.layout_1xw(w, x.dtype), True, request)


def interleave_4x4(x: ArrayLike, *, backend: str | None = None) -> jax.Array:
    """Interleaves each four rows: `(..., r, c)` to `(..., ceil(r / 4), 4 * c)`.

    `out[i // 4, 4 * j + i % 4] = x[i, j]`, padded with zeros.
    """
    request = Request.parse(backend)
    return _pack(checks.array("x", x, 2), checks.LAYOUT_4X4, False, request)


def reshape_lhs(
    a: ArrayLike,
    *,
    m0: int,
    k0: int,
    v0: int = 1,
    transpose: bool = False,
    interleave: bool = False,
    backend: str | None = None,
) -> jax.Array:
    """Packs `(..., m, k)` in zero-padded blocks of m0 by k0, v0 blocks down the matrix to a packed row.

    `transpose` stores each block by columns; `interleave` makes the v0 blocks alternate.
    """
    request = Request.parse(backend)
    layout = checks.lhs_layout(m0, k0, v0, transpose, interleave)
    return _pack(checks.array("a", a, 2), layout, False, request)


def reshape_rhs(
    b: ArrayLike,
    *,
    n0: int,
    k0: int,
    h0: int = 1,
    transpose: bool = False,
    interleave: bool = False,
    backend: str | None = None,
) -> jax.Array:
    """Packs `(..., k, n)` in zero-padded blocks of k0 by n0, h0 blocks across the matrix to a packed row.

    `transpose` stores each block by columns; `interleave` makes the h0 blocks alternate.
    """
    request = Request.parse(backend)
    return _pack(checks.array("b", b, 2), checks.rhs_layout(n0, k0, h0, transpose, interleave), True, request)


def _pack(x: jax.Array, layout: Layout, k_first: bool, request: Request) -> jax.Array:
    lines, k = x.shape[-2:][:: -1 if k_first else 1]
    return rearrange(x, Packing(layout, lines, k), k_first, request)
