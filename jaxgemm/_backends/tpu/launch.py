"""What the TPU kernels share: how blocks are cut from batched arrays, and how a kernel is called."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxgemm._backends.pallas import cost_estimate
from jaxgemm._core.blocks import Shape
from jaxgemm._core.problem import BF16, BOOL, F16, F32, Problem

LANES = 128


def stored_type(dtype: Any) -> np.dtype:
    """TPUs have no f16, and their kernels take no booleans."""
    return {F16: F32, BOOL: BF16}.get(np.dtype(dtype), np.dtype(dtype))


def launch(
    tpu: Any,
    problem: Problem,
    kernel: Callable[..., None],
    operands: Sequence[Any],
    shape: Shape,
    *,
    grid: Shape,
    summed_axes: int = 0,
    **specs: Any,
) -> list[jax.Array]:
    """The last `summed_axes` of the grid revisit one block of the results, so they run in order."""
    semantics: Any = ("parallel",) * (len(grid) - summed_axes) + ("arbitrary",) * summed_axes
    untyped = jax.sharding.ManualAxisType()
    with jax.enable_x64(False):  # Mosaic indexes in 32 bits
        results = pl.pallas_call(
            kernel,
            [
                jax.ShapeDtypeStruct(shape, stored_type(x.dtype), manual_axis_type=untyped)
                for x in problem.results
            ],
            grid=grid,
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=semantics, vmem_limit_bytes=tpu.vmem_bytes
            ),
            cost_estimate=cost_estimate(problem),
            interpret=pltpu.InterpretParams() if tpu.interpret else False,
            **specs,
        )(*operands)
    return [
        x.reshape(like.shape).astype(like.dtype) for x, like in zip(results, problem.results, strict=True)
    ]


def blocks(
    shape: Shape, tile: tuple[int, int], position: Callable[..., tuple[Any, Any]], **options: Any
) -> pl.BlockSpec:
    """Blocks of one matrix of `shape`, whose batch axes lead the grid; `position` maps the rest of the grid.

    Along an axis of size 1 every step gets the same block, which is how an operand is shared.
    """
    rank = len(shape) - 2

    def index_map(*grid: Any) -> tuple[Any, ...]:
        index = (*grid[:rank], *position(*grid[rank:]))
        return tuple(i if size > 1 else 0 for i, size in zip(index, shape, strict=True))

    return pl.BlockSpec((*[None] * rank, *tile), index_map, **options)


def fitted(shape: Shape, tile: tuple[int, int]) -> tuple[int, int]:
    """A block may be as small as the whole of an axis, whatever the tiling."""
    return min(shape[-2], tile[0]), min(shape[-1], tile[1])


def scalar_blocks(shape: Shape) -> pl.BlockSpec:
    """For `(*batch, 1, 1)` in f32, the one float type that scalar memory holds."""
    return blocks(shape, (1, 1), lambda *_: (0, 0), memory_space=pltpu.SMEM)
