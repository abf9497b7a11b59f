"""The TPU's addition, transpose and packing kernels. Values are widened to 32 bits while in registers."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxgemm._backends.tpu.launch import LANES, blocks, fitted, launch, scalar_blocks, stored_type
from jaxgemm._core import affine
from jaxgemm._core.layout import Layout, ceil_div
from jaxgemm._core.problem import Addition, Rearrangement

_TILE = 512


def add(tpu: Any, problem: Addition, _: None, a: jax.Array, b: jax.Array, beta: jax.Array) -> list[jax.Array]:
    def kernel(a_vmem: Any, b_vmem: Any, beta_smem: Any, out_vmem: Any) -> None:
        a, beta = a_vmem[...].astype(jnp.float32), beta_smem[0, 0]
        total = a + affine.addend(b_vmem[...], beta, a.dtype, in_kernel=True)
        out_vmem[...] = total.astype(out_vmem.dtype)

    # Rows of whole registers if the size allows it; otherwise one long row, which needs no padding.
    cols = math.gcd(problem.size, _TILE) if problem.size % LANES == 0 else problem.size
    shape = (*problem.batch, problem.size // cols, cols)
    tile = fitted(shape, (_TILE, _TILE * _TILE // 32))
    dtype = stored_type(problem.dtype)
    a, b = (x.astype(dtype).reshape(*x.shape[:-1], *shape[-2:]) for x in (a, b))
    beta = beta[..., None, None]
    a_blocks, b_blocks, out_blocks = (blocks(s, tile, lambda i, j: (i, j)) for s in (a.shape, b.shape, shape))
    return launch(
        tpu,
        problem,
        kernel,
        (a, b, beta),
        shape,
        grid=(*problem.batch, ceil_div(shape[-2], tile[0]), ceil_div(cols, tile[1])),
        in_specs=[a_blocks, b_blocks, scalar_blocks(beta.shape)],
        out_specs=[out_blocks],
    )


def transpose(tpu: Any, problem: Rearrangement, _: None, x: jax.Array) -> list[jax.Array]:
    def kernel(x_vmem: Any, out_vmem: Any) -> None:
        out_vmem[...] = x_vmem[...].astype(jnp.uint32).T.astype(out_vmem.dtype)

    rows, cols = fitted(x.shape, (_TILE, _TILE))
    return launch(
        tpu,
        problem,
        kernel,
        [x],
        problem.out_shape,
        grid=(problem.batch, ceil_div(problem.rows, rows), ceil_div(problem.cols, cols)),
        in_specs=[blocks(x.shape, (rows, cols), lambda i, j: (i, j))],
        out_specs=[blocks(problem.out_shape, (cols, rows), lambda i, j: (j, i))],
    )


def pack_vmem_needed(layout: Layout) -> int:
    """Two buffers each for input and output, two scratch copies, and a tile in flight."""
    return 7 * math.prod(_pack_tile(layout)) * 4


def pack(tpu: Any, problem: Rearrangement, _: None, x: jax.Array) -> list[jax.Array]:
    assert problem.layout is not None
    tile_lines, tile_k = _pack_tile(problem.layout)
    out_tile = LANES, tile_k * tile_lines // LANES
    if problem.k_first:
        x_blocks = blocks(x.shape, (tile_k, tile_lines), lambda i, j: (j, i))
    else:
        x_blocks = blocks(x.shape, (tile_lines, tile_k), lambda i, j: (i, j))
    scratch = (tile_k // LANES, tile_lines, LANES), (tile_k, LANES), out_tile[::-1]
    return launch(
        tpu,
        problem,
        functools.partial(_pack_kernel, problem, problem.layout),
        [x],
        problem.out_shape,
        grid=(problem.batch, *map(ceil_div, problem.out_shape[1:], out_tile)),
        in_specs=[x_blocks],
        out_specs=[blocks(problem.out_shape, out_tile, lambda i, j: (i, j))],
        scratch_shapes=[pltpu.VMEM(shape, jnp.uint32) for shape in scratch],
    )


def _pack_tile(layout: Layout) -> tuple[int, int]:
    return LANES * layout.block * layout.group, math.lcm(LANES, layout.k0)


def _pack_kernel(
    problem: Rearrangement,
    layout: Layout,
    x_vmem: Any,
    out_vmem: Any,
    lines_vmem: Any,
    line_vmem: Any,
    packed_vmem: Any,
) -> None:
    """Writes 128 packed rows.

    Lanes cannot be shuffled freely, but sublanes can be read and written with a stride. So the kernel
    transposes the packed rows onto the lanes, moves each element of a block as one strided copy, and
    transposes back.
    """
    lines, k = problem.lines_and_k
    tile_lines, tile_k = _pack_tile(layout)
    lines_per_row, k_blocks = tile_lines // LANES, tile_k // layout.k0

    x = x_vmem[...].astype(jnp.uint32)
    x = x.T if problem.k_first else x
    for axis, size in enumerate((lines, k)):
        left = size - pl.program_id(1 + axis) * x.shape[axis]
        x = jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, axis) < left, x, 0)
    for chunk in range(tile_k // LANES):
        lines_vmem[chunk] = x[:, chunk * LANES : (chunk + 1) * LANES]

    @pl.loop(0, lines_per_row)
    def _place_line(line: jax.Array) -> None:
        for chunk in range(tile_k // LANES):
            lines = lines_vmem[chunk, pl.ds(line, LANES, lines_per_row), :]
            line_vmem[pl.ds(chunk * LANES, LANES), :] = lines.T
        for j in range(layout.k0):
            place = pl.ds(layout.offset(line, j), k_blocks, lines_per_row * layout.k0)
            packed_vmem[place, :] = line_vmem[pl.ds(j, k_blocks, layout.k0), :]

    out_vmem[...] = packed_vmem[...].T.astype(out_vmem.dtype)
