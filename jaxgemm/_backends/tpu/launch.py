"""What the TPU kernels share: how blocks are cut from batched arrays, and how a kernel is called."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxgemm._core.problem import Shape


@dataclass(frozen=True)
class Launcher:
    vmem_bytes: int
    interpret: bool  # run on the CPU under the TPU interpreter, where stray reads give NaN

    def __call__(
        self,
        kernel: Callable[..., None],
        operands: Sequence[Any],
        shape: Shape,
        dtypes: Sequence[Any],
        *,
        grid: Shape,
        summed_axes: int = 0,
        **specs: Any,
    ) -> Sequence[jax.Array]:
        """The last `summed_axes` of the grid revisit one block of the result, so they run in order."""
        semantics: Any = ("parallel",) * (len(grid) - summed_axes) + ("arbitrary",) * summed_axes
        untyped = jax.sharding.ManualAxisType()
        with jax.enable_x64(False):  # Mosaic indexes in 32 bits
            return pl.pallas_call(
                kernel,
                [jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=untyped) for dtype in dtypes],
                grid=grid,
                compiler_params=pltpu.CompilerParams(
                    dimension_semantics=semantics, vmem_limit_bytes=self.vmem_bytes
                ),
                interpret=pltpu.InterpretParams() if self.interpret else False,
                **specs,
            )(*operands)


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


def scalars(x: jax.Array) -> tuple[jax.Array, pl.BlockSpec]:
    """One scalar for each batch position, as an operand and its blocks in scalar memory."""
    x = x.reshape(*x.shape, 1, 1)
    return x, blocks(x.shape, (1, 1), lambda *_: (0, 0), memory_space=pltpu.SMEM)
