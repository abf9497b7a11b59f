"""Packs any layout on Hopper: each thread works out where the elements that it writes come from."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.inline.memory import gather, patch_layout, scatter
from jaxgemm._backends.hopper.inline.mosaic import Ref
from jaxgemm._backends.hopper.kernels.launch import GRID_AXIS, divide, launch
from jaxgemm._core.layout import Layout, ceil_div
from jaxgemm._core.problem import Rearrangement


def _access_width(problem: Rearrangement, layout: Layout) -> int:
    """How many elements are aligned neighbours in both the source and the result, up to 16 bytes."""
    along_k = not problem.k_first
    run, runs = (layout.k0, layout.block) if along_k else (layout.block, layout.k0)
    contiguous = layout.k_fastest == along_k or (runs == 1 and not layout.interleave)
    return math.gcd(run, problem.cols, 16 // problem.dtype.itemsize) if contiguous else 1


def pack(hopper: Any, problem: Rearrangement, _: None, x: jax.Array) -> list[jax.Array]:
    layout, k_first, interpret = problem.layout, problem.k_first, hopper.interpret
    assert layout is not None
    blocked = layout.blocked_shape(*problem.lines_and_k)
    out_rows, out_cols = problem.out_shape[1:]
    width = _access_width(problem, layout)
    # With k first, neighbouring packed rows read neighbouring columns, so a warp spans several of them.
    lanes = (4, 8) if k_first else (1, 32)
    registers = patch_layout(lanes, width)
    per_thread = min(16, 32 // (width * problem.dtype.itemsize))  # registers: 32 bytes keep the memory busy
    patch = (4 * lanes[0], lanes[1] * width * per_thread)
    down, across = ceil_div(out_rows, patch[0]), ceil_div(out_cols, patch[1])
    padded = out_rows * out_cols != problem.rows * problem.cols

    def source_of(out_row: jax.Array, out_col: jax.Array) -> tuple[jax.Array, jax.Array]:
        position = {}
        for axis in reversed(layout.order[1:]):
            out_col, position[axis] = divide(out_col, blocked[axis])
        line = (out_row * layout.group + position[1]) * layout.block + position[2]
        k = position[3] * layout.k0 + position[4]
        return (k, line) if k_first else (line, k)

    def jaxgemm_pack(x_gmem: Ref, out_gmem: Ref) -> None:
        matrix, index = divide(lax.axis_index(GRID_AXIS), down * across)
        out_row, out_col = (
            start * patch[axis] + plgpu.broadcasted_iota(jnp.int32, patch, axis, layout=registers)
            for axis, start in enumerate(divide(index, across))
        )
        row, col = source_of(out_row, out_col)
        present = (row < problem.rows) & (col < problem.cols)
        sources = jnp.where(present, row * problem.cols + col, 0)
        values = gather(x_gmem.at[matrix], sources, registers, interpret=interpret)
        targets = jnp.where((out_row < out_rows) & (out_col < out_cols), out_row * out_cols + out_col, -1)
        if padded:  # Mosaic has no select on 8-bit types.
            values = jnp.where(present, values.astype(jnp.uint32), 0).astype(problem.dtype)
        scatter(out_gmem.at[matrix], targets, values, registers, interpret=interpret)

    out = launch(
        jaxgemm_pack,
        x.reshape(problem.batch, -1),
        out_type=jax.ShapeDtypeStruct((problem.batch, out_rows * out_cols), problem.dtype),
        grid=(problem.batch * down * across,),
        interpret=interpret,
    )
    return [out.reshape(problem.out_shape)]
