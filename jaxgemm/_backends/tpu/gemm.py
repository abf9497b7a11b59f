"""The TPU product: a grid over tiles of the result, with k innermost and summed in VMEM."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxgemm._backends.pallas import EMULATED
from jaxgemm._backends.tpu.launch import LANES, blocks, fitted, launch, scalar_blocks, stored_type
from jaxgemm._core import checks
from jaxgemm._core.layout import ceil_div, round_up
from jaxgemm._core.problem import BF16, F16, F32, Operand, Product
from jaxgemm._core.program import OPERATIONS

_MAX_TILE = 4096
_OPERATIONS = {**OPERATIONS, **EMULATED, "round_to_bfloat16": lambda x: x.astype(BF16).astype(F32)}


@dataclass(frozen=True)
class TpuConfig:
    """Each tile is a multiple of the lane count, since a transposed operand puts any of them last."""

    tile_m: int
    tile_n: int
    tile_k: int

    def __post_init__(self) -> None:
        for name, tile in vars(self).items():
            if checks.integer(name, tile, LANES, _MAX_TILE) % LANES:
                raise ValueError(f"{name} must be a multiple of {LANES}, not {tile}.")


def vmem_needed(problem: Product, config: TpuConfig) -> int:
    """Two buffers for each block, the accumulator, and as much again twice over for the epilogue's values."""
    m, n, k = min(problem.m, config.tile_m), min(problem.n, config.tile_n), min(problem.k, config.tile_k)
    tiles = [*problem.result_dtypes, *(x.dtype for x in problem.inputs if x.kind != "scalar")]
    operands = (m + n) * k * stored_type(problem.dtype).itemsize
    return 3 * operands + m * n * (3 * 4 + 2 * sum(stored_type(dtype).itemsize for dtype in tiles))


def candidates(tpu: Any, problem: Product) -> Iterable[TpuConfig]:
    """Larger tiles first: they read the operands fewer times."""

    def even_tile(size: int, most: int) -> int:
        return round_up(ceil_div(size, ceil_div(size, most)), LANES)

    limits = itertools.product((1024, 512, 256, 2048), (1024, 512, 256, 2048), (512, 1024, 256, 2048))
    configs = dict.fromkeys(
        TpuConfig(*map(even_tile, (problem.m, problem.n, problem.k), most)) for most in limits
    )
    return [config for config in configs if vmem_needed(problem, config) <= tpu.vmem_bytes]


def gemm(tpu: Any, problem: Product, config: TpuConfig, *arguments: jax.Array) -> Sequence[jax.Array]:
    tile_m, tile_n = fitted(problem.out_shape, (config.tile_m, config.tile_n))
    tile_k = min(problem.k, config.tile_k)
    is_scalar = [False, False, *(x.kind == "scalar" for x in problem.inputs)]
    arrays = [x.astype(F32 if s else stored_type(x.dtype)) for x, s in zip(arguments, is_scalar, strict=True)]

    def operand_blocks(operand: Operand, shape: tuple[int, ...], axis: int) -> pl.BlockSpec:
        order = 1 if operand.k_major else -1
        tile: Any = ((tile_m, tile_n)[axis], tile_k)[::order]
        return blocks(shape, tile, lambda *grid: (grid[axis], grid[2])[::order])

    def result_blocks(shape: tuple[int, ...]) -> pl.BlockSpec:
        return blocks(shape, fitted(shape, (tile_m, tile_n)), lambda i, j, step: (i, j))

    in_specs = [operand_blocks(problem.a, problem.a_shape, 0), operand_blocks(problem.b, problem.b_shape, 1)]
    in_specs += [(scalar_blocks if x.kind == "scalar" else result_blocks)(x.shape) for x in problem.inputs]
    steps = map(ceil_div, (problem.m, problem.n, problem.k), (tile_m, tile_n, tile_k))
    return launch(
        tpu,
        problem,
        functools.partial(_kernel, problem, tile_k),
        [arrays],
        problem.out_shape,
        grid=(*problem.batch, *steps),
        summed_axes=1,
        in_specs=[in_specs],
        out_specs=[result_blocks(problem.out_shape)] * len(problem.result_dtypes),
        scratch_shapes=[pltpu.VMEM((tile_m, tile_n), jnp.float32)],
    )


def _kernel(problem: Product, tile_k: int, operand_refs: tuple[Any, ...], *refs: Any) -> None:
    a_vmem, b_vmem, *input_refs = operand_refs
    *out_vmems, acc_vmem = refs
    step, last_step = pl.program_id(len(problem.batch) + 2), (problem.k - 1) // tile_k
    a_axis, b_axis = int(problem.a.k_major), int(problem.b.k_major)
    # By default the MXU rounds f32 to bf16, which widened f16 must be spared. Mosaic has no HIGH.
    exact = problem.dtype == F16 or (problem.dtype == F32 and problem.precision != lax.Precision.DEFAULT)

    def accumulate(a: jax.Array, b: jax.Array) -> jax.Array:
        precision = lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT
        numbers = ((a_axis,), (b_axis,)), ((), ())
        return acc_vmem[...] + lax.dot_general(a, b, numbers, precision, jnp.float32)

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
        pairs = zip(input_refs, problem.inputs, strict=True)
        # Mosaic has few operations on scalars, so those become a row.
        inputs = [
            jnp.full((1, product.shape[1]), ref[0, 0]) if x.kind == "scalar" else ref[...] for ref, x in pairs
        ]
        for out_vmem, value in zip(
            out_vmems, problem.program.evaluate(product, inputs, _OPERATIONS), strict=True
        ):
            out_vmem[...] = value.astype(out_vmem.dtype)
