"""The TPU product: a grid over tiles of the result, with k innermost and summed in VMEM."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxgemm._backends.elementary import EMULATED
from jaxgemm._backends.tpu.config import TpuConfig
from jaxgemm._backends.tpu.launch import Launcher, blocks, fitted, scalars
from jaxgemm._core import affine
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import Operands, Product
from jaxgemm._core.program import OPERATIONS


def stored_type(dtype: Any) -> np.dtype:
    """TPUs have no f16."""
    return np.dtype(np.float32 if dtype == np.float16 else dtype)


def vmem_needed(problem: Product, config: TpuConfig) -> int:
    """Two buffers for each block, the accumulator, and as much again twice over for the epilogue's values."""
    m, n, k = min(problem.m, config.tile_m), min(problem.n, config.tile_n), min(problem.k, config.tile_k)
    tiles = [*problem.result_dtypes, *([problem.c_dtype] if problem.c_shape else [])]
    factors = (m + n) * k * stored_type(problem.dtype).itemsize
    return 3 * factors + m * n * (3 * 4 + 2 * sum(stored_type(dtype).itemsize for dtype in tiles))


def gemm(problem: Product, config: TpuConfig, operands: Operands, launch: Launcher) -> Sequence[jax.Array]:
    tile_m, tile_n = fitted(problem.out_shape, (config.tile_m, config.tile_n))
    tile_k = min(problem.k, config.tile_k)
    a, b, c = (None if x is None else x.astype(stored_type(x.dtype)) for x in operands[:3])
    (alpha, alpha_blocks), (beta, beta_blocks) = (
        (None, None) if x is None else scalars(x) for x in operands[3:]
    )

    def result_blocks(shape: tuple[int, ...]) -> pl.BlockSpec:
        return blocks(shape, fitted(shape, (tile_m, tile_n)), lambda i, j, step: (i, j))

    if problem.transpose_a:
        a_blocks = blocks(problem.a_shape, (tile_k, tile_m), lambda i, j, step: (step, i))
    else:
        a_blocks = blocks(problem.a_shape, (tile_m, tile_k), lambda i, j, step: (i, step))
    if problem.transpose_b:
        b_blocks = blocks(problem.b_shape, (tile_n, tile_k), lambda i, j, step: (j, step))
    else:
        b_blocks = blocks(problem.b_shape, (tile_k, tile_n), lambda i, j, step: (step, j))
    c_blocks = None if c is None else result_blocks(c.shape)
    results = launch(
        functools.partial(_kernel, problem, tile_k),
        [(a, b, c, alpha, beta)],
        problem.out_shape,
        [stored_type(dtype) for dtype in problem.result_dtypes],
        grid=(
            *problem.batch,
            ceil_div(problem.m, tile_m),
            ceil_div(problem.n, tile_n),
            ceil_div(problem.k, tile_k),
        ),
        summed_axes=1,
        in_specs=[(a_blocks, b_blocks, c_blocks, alpha_blocks, beta_blocks)],
        out_specs=[result_blocks(problem.out_shape)] * len(problem.result_dtypes),
        scratch_shapes=[pltpu.VMEM((tile_m, tile_n), jnp.float32)],
    )
    return [x.astype(dtype) for x, dtype in zip(results, problem.result_dtypes, strict=True)]


def _kernel(problem: Product, tile_k: int, operand_refs: tuple[Any, ...], *refs: Any) -> None:
    a_vmem, b_vmem, c_vmem, alpha_smem, beta_smem = operand_refs
    *out_vmems, acc_vmem = refs
    step, last_step = pl.program_id(len(problem.batch) + 2), (problem.k - 1) // tile_k
    a_axis, b_axis = (0 if problem.transpose_a else 1), (1 if problem.transpose_b else 0)
    # By default the MXU rounds f32 to bf16, which widened f16 must be spared. Mosaic has no HIGH.
    exact = problem.dtype == np.float16 or (
        problem.dtype == np.float32 and problem.precision != lax.Precision.DEFAULT
    )

    def accumulate(a: jax.Array, b: jax.Array) -> jax.Array:
        precision = lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT
        return acc_vmem[...] + lax.dot_general(
            a, b, (((a_axis,), (b_axis,)), ((), ())), precision, jnp.float32
        )

    def within_k(ref: Any, axis: int) -> jax.Array:
        """The last block overhangs the array, and what it holds there may be NaN."""
        if problem.k % tile_k == 0:
            return ref[...]
        inside = lax.broadcasted_iota(jnp.int32, ref.shape, axis) < problem.k % tile_k
        return jnp.where(inside, ref[...].astype(jnp.float32), 0).astype(ref.dtype)

    @pl.when(step == 0)
    def _start() -> None:
        acc_vmem[...] = jnp.zeros(acc_vmem.shape, acc_vmem.dtype)

    @pl.when(step < last_step)
    def _continue() -> None:
        acc_vmem[...] = accumulate(a_vmem[...], b_vmem[...])

    @pl.when(step == last_step)
    def _finish() -> None:
        product = accumulate(within_k(a_vmem, a_axis), within_k(b_vmem, b_axis))
        alpha, beta = (None if ref is None else ref[0, 0] for ref in (alpha_smem, beta_smem))
        total = affine.combine(product, None if c_vmem is None else c_vmem[...], alpha, beta, in_kernel=True)
        result = problem.program.evaluate(total, {**OPERATIONS, **EMULATED}) if problem.program else total
        for out_vmem, value in zip(out_vmems, (result, total), strict=False):
            out_vmem[...] = value.astype(out_vmem.dtype)
