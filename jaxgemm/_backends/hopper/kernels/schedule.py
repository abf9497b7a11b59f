"""Which tiles a persistent block computes, and in what order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._backends.hopper.geometry import Geometry

GRID_AXIS, WARPGROUP_AXIS = "grid", "warpgroup"
CLUSTER_M, CLUSTER_N = "cluster_m", "cluster_n"


class Tile(NamedTuple):
    batch: jax.Array
    split: jax.Array
    row: jax.Array
    col: jax.Array


def divide(index: jax.Array, size: int | jax.Array) -> tuple[jax.Array, jax.Array]:
    """`divmod` for indices, without the sign corrections of `//` and `%`."""
    size = jnp.int32(size)
    return lax.div(index, size), lax.rem(index, size)


class Schedule:
    """Cluster i takes tiles i, i + clusters, i + 2 clusters and so on: these are its turns 0, 1, 2."""

    def __init__(self, geometry: Geometry, clusters: int) -> None:
        self.geometry, self.clusters = geometry, clusters
        self.first = lax.axis_index(GRID_AXIS)
        self.turns, _ = divide(geometry.tiles + clusters - 1 - self.first, clusters)

    def tile(self, turn: jax.Array) -> Tile:
        geometry, config = self.geometry, self.geometry.config
        matrix, index = divide(self.first + turn * self.clusters, geometry.tiles_m * geometry.tiles_n)
        batch, split = divide(matrix, config.splits)
        # Tiles in flight together form a compact patch, whose operands stay in L2.
        group = min(config.group, geometry.tiles_m)
        band, index = divide(index, group * geometry.tiles_n)
        height = jnp.minimum(group, geometry.tiles_m - band * group) if geometry.tiles_m % group else group
        j, i = divide(index, height)
        # Odd bands run backwards, so each starts on the columns that the last one left in L2.
        j = jnp.where((band & 1) == 1, geometry.tiles_n - 1 - j, j)
        i = band * group + i
        if config.cluster_m > 1:
            i = i * config.cluster_m + lax.axis_index(CLUSTER_M)
        if config.cluster_n > 1:
            j = j * config.cluster_n + lax.axis_index(CLUSTER_N)
        return Tile(batch, split, i * config.tile_m, j * config.tile_n)


def matrix_index(index: jax.Array, batch: tuple[int, ...], operand_batch: tuple[int, ...]) -> jax.Array:
    """The matrix that an operand supplies at a flat batch index."""
    result, stride = jnp.int32(0), 1
    for size, operand_size in zip(reversed(batch), reversed(operand_batch), strict=True):
        index, position = divide(index, size)
        if operand_size > 1:
            result, stride = result + position * stride, stride * size
    return result
