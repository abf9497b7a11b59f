"""The tile schedulers of gemm.py: which tiles a block takes, and which stretch of k each of them sums."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxgemm._backends.hopper.geometry import Geometry
from jaxgemm._backends.hopper.inline.mosaic import Ref
from jaxgemm._backends.hopper.kernels.launch import GRID_AXIS, Tile, divide, matrix_index

CLUSTER_M, CLUSTER_N = "cluster_m", "cluster_n"


class Work(NamedTuple):
    """One of a block's tiles. Its steps are numbered on from the last tile's, and take the stages in turn."""

    tile: Tile
    a_matrix: jax.Array
    b_matrix: jax.Array
    first_k: jax.Array
    k_steps: jax.Array | int
    wave: jax.Array  # how many tiles the block has had,
    earlier_steps: jax.Array  # and how many steps, or at least enough to fill the ring
    stage: jax.Array  # of its first step
    terms: tuple[jax.Array, jax.Array] | None = None  # the bounds of its group along k


class TileScheduler:
    """Cluster i takes tiles i, i + clusters, i + 2 clusters and so on: one in each wave."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.first = geometry, lax.axis_index(GRID_AXIS)

    def for_each(self, visit: Callable[[Work], None], consumer: jax.Array | None = None) -> jax.Array:
        """Of a `consumer` in ping-pong, every other tile. Returns `earlier_steps` after the last."""
        geometry, problem = self.geometry, self.geometry.problem
        waves, steps = self._share(self.first, geometry.tiles), geometry.steps

        @pl.loop(jnp.int32(0) if consumer is None else consumer, waves, step=1 if consumer is None else 2)
        def _(wave: jax.Array) -> None:
            matrix, index = divide(self.first + wave * geometry.clusters, geometry.tiles_m * geometry.tiles_n)
            batch, split = divide(matrix, geometry.config.splits)
            tile = Tile(batch, split, *self._corner(index, geometry.tiles_m))
            a, b = (matrix_index(batch, problem.batch, x.batch) for x in (problem.a, problem.b))
            first_k = split * (geometry.k_steps * geometry.step_k)
            stage = divide(wave * (steps % geometry.stages), geometry.stages)[1]
            visit(Work(tile, a, b, first_k, geometry.k_steps, wave, wave * steps, stage))

        return waves * steps

    def _share(self, first: jax.Array, tiles: jax.Array | int) -> jax.Array:
        return divide(tiles + self.geometry.clusters - 1 - first, self.geometry.clusters)[0]

    def _corner(self, index: jax.Array, tiles_m: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """Rasterization: tiles in flight together form a compact patch, whose operands stay in L2."""
        config, is_turned = self.geometry.config, self.geometry.config.swap and self.geometry.problem.grouped
        tiles_n = self.geometry.tiles_m if is_turned else self.geometry.tiles_n  # a group's rows come first
        tallest = min(config.group, tiles_m) if isinstance(tiles_m, int) else config.group
        band, index = divide(index, tallest * tiles_n)
        is_even = isinstance(tiles_m, int) and tiles_m % tallest == 0
        j, i = divide(index, tallest if is_even else jnp.minimum(tallest, tiles_m - band * tallest))
        # Odd bands run backwards, so each starts on the columns that the last one left in L2.
        j = jnp.where((band & 1) == 1, tiles_n - 1 - j, j)
        i, j = (band * tallest + i, j)[:: -1 if is_turned else 1]
        if config.cluster_m > 1:
            i = i * config.cluster_m + lax.axis_index(CLUSTER_M)
        if config.cluster_n > 1:
            j = j * config.cluster_n + lax.axis_index(CLUSTER_N)
        return i * self.geometry.tile_height, j * config.tile_n


class GroupScheduler(TileScheduler):
    """Numbers the tiles group by group. Every warpgroup reads the sizes itself, so there is no table.

    Along m each group starts a tile, and the rows after the last one are a group with no steps.
    """

    def __init__(self, geometry: Geometry, sizes_gmem: Ref) -> None:
        super().__init__(geometry)
        self.sizes_gmem = sizes_gmem

    def for_each(self, visit: Callable[[Work], None], consumer: jax.Array | None = None) -> jax.Array:
        geometry, problem, config = self.geometry, self.geometry.problem, self.geometry.config
        along_m, groups, stages = problem.grouped == "m", problem.groups, geometry.stages
        length, shape = geometry.original.m if along_m else problem.k, (*problem.batch[:-1], groups)
        height, across = (
            (config.tile_n, geometry.tiles_m)
            if config.swap
            else (config.tile_m * config.cluster_m, geometry.tiles_n)
        )

        def visit_group(position: jax.Array, state: Any) -> Any:
            end, first, wave, earlier, stage = state
            batch, group = divide(position, groups + along_m)
            matrix = batch * groups + jnp.minimum(group, groups - 1)
            size = self.sizes_gmem[matrix_index(matrix, shape, problem.inputs[0].batch)]
            start = jnp.where(group == 0, 0, end)
            end = start + jnp.minimum(
                jnp.where(group == groups, length, jnp.maximum(size, 0)), length - start
            )
            if along_m:
                tiles_m, first_k = _parts(end - start, height), jnp.int32(0)
                k_steps = jnp.where(group == groups, 0, geometry.k_steps)
            else:  # a copy starts anywhere, except along the contiguous side
                tiles_m, is_aligned = geometry.tiles_m, geometry.a_k_major or geometry.b_k_major
                first_k = start & -geometry.block_k if is_aligned else start
                k_steps = jnp.where(end == start, 0, _parts(end - first_k, geometry.step_k))
            tiles, steps = tiles_m * across, k_steps * geometry.passes
            count, stride = self._share(first, tiles), divide(steps, stages)[1]

            def after(taken: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
                filled = jnp.minimum(earlier + taken * jnp.minimum(steps, stages), stages)
                return wave + taken, filled, divide(stage + taken * stride, stages)[1]

            own = jnp.int32(0) if consumer is None else (consumer ^ wave) & 1

            @pl.loop(own, count, step=1 if consumer is None else 2)
            def _(taken: jax.Array) -> None:
                row, col = self._corner(first + taken * geometry.clusters, tiles_m)
                a, b = (matrix_index(matrix, shape, x.batch) for x in (problem.a, problem.b))
                if along_m:
                    corner = (row, start + col) if config.swap else (start + row, col)
                    tile, terms = Tile(batch, jnp.int32(0), *corner, end), None
                else:
                    tile, terms = Tile(matrix, jnp.int32(0), row, col), (start, end)
                visit(Work(tile, a, b, first_k, k_steps, *after(taken), terms))

            return end, first + count * geometry.clusters - tiles, *after(count)

        zero, positions = jnp.int32(0), problem.batch_size * (groups + 1 if along_m else 1)
        return lax.fori_loop(0, positions, visit_group, (zero, self.first, zero, zero, zero))[3]


def _parts(size: jax.Array, unit: int) -> Any:
    return divide(size + (unit - 1), unit)[0]
