"""The statistics of each tile's rows, from the epilogue of gemm.py. XLA merges those of a row's tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.geometry import WGMMA_ROWS, Geometry
from jaxgemm._backends.hopper.inline.mosaic import Ref
from jaxgemm._backends.hopper.kernels.launch import Tile, divide, when
from jaxgemm._core import statistics
from jaxgemm._core.layout import round_up
from jaxgemm._core.problem import F32, INT32
from jaxgemm._core.tails import RowStatistics

_WGMMA = plgpu.Layout.WGMMA


@dataclass
class TileStatistics:
    geometry: Geometry
    tail: RowStatistics

    def __post_init__(self) -> None:
        geometry, config, names = self.geometry, self.geometry.config, self.tail.names
        self.names = tuple(dict.fromkeys([*names, *["top"] * bool({*names} & {*statistics.OF_ROWS})]))
        self.tiles, self.rows = (
            geometry.tiles_n * config.cluster_n,
            geometry.tiles_m * config.cluster_m * config.tile_m,
        )

    def operands(self) -> list[jax.Array]:
        labels = self.tail.labels
        return [] if labels is None else [jnp.pad(labels, (0, self.rows - len(labels)))]

    def result_types(self, types: Sequence[Any]) -> list[Any]:
        return [
            *self.tail.stored(types),
            *[jax.ShapeDtypeStruct((round_up(self.tiles, statistics.SHARES), self.rows), F32)]
            * len(self.names),
        ]

    def load_labels(self, tile: Tile, gmem: Sequence[Ref]) -> dict[int, jax.Array]:
        """For each 64 of a consumer's rows."""
        return {
            row: plgpu.load(
                labels.at[pl.ds(tile.row + row, WGMMA_ROWS)], layout=_WGMMA.reduce(1), optimized=False
            )
            for row in range(0, self.geometry.consumer_rows, WGMMA_ROWS)
            for labels in gmem
        }

    def store(
        self, tile: Tile, row: int, chunks: Sequence[tuple[int, jax.Array]], labels: Any, gmem: Sequence[Ref]
    ) -> None:
        """Of 64 rows, from their chunks, each with its first column in the tile."""
        tile_n, width = self.geometry.config.tile_n, self.tail.width
        # The barrier keeps them in pairs: one by one, they would be rounded on the unit that `exp` needs.
        # Columns are counted within the tile, so that each is a constant beside the thread's own first one.
        parts = [(lax.optimization_barrier(x).astype(F32), _columns(x) + col) for col, x in chunks]
        own = labels[row] - tile.col if labels else None

        def store(columns: Any) -> None:
            names = [x for x in self.names if x != "picked"]
            found = statistics.of_parts(names, parts, own, columns, _spread)
            if "picked" in self.names:
                found |= statistics.of_parts(["picked"], [_around_labels(parts, own)], own, columns, _spread)
            found |= {"argmax": found["argmax"] + tile.col.astype(F32)} if "argmax" in found else {}
            for name, target in zip(self.names, gmem[-len(self.names) :], strict=True):
                target[divide(tile.col, tile_n)[0], pl.ds(tile.row + row, WGMMA_ROWS)] = found[name]

        def fill_up(number: jax.Array) -> None:
            for name, target in zip(self.names, gmem[-len(self.names) :], strict=True):
                neutral = jnp.full(WGMMA_ROWS, statistics.OF_NO_COLUMNS.get(name, 0), F32)
                target[number, pl.ds(tile.row + row, WGMMA_ROWS)] = plgpu.layout_cast(
                    neutral, _WGMMA.reduce(1)
                )

        if self.tiles % statistics.SHARES:
            pl.loop(self.tiles, jnp.where(tile.col == 0, round_up(self.tiles, statistics.SHARES), 0))(fill_up)
        is_whole = width >= self.tiles * tile_n or tile.col + tile_n <= width
        when(is_whole, lambda: store(None), lambda: store(width - tile.col))

    def finish(self, stored: Sequence[jax.Array]) -> list[jax.Array]:
        first = len(stored) - len(self.names)
        found = statistics.merged(dict(zip(self.names, stored[first:], strict=True)), in_shares=True)
        return [*stored[:first], *(found[name][: self.geometry.problem.m] for name in self.tail.names)]


def _spread(vector: jax.Array, shape: Sequence[int]) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (0,)), _WGMMA)


def _columns(x: jax.Array) -> jax.Array:
    return plgpu.broadcasted_iota(INT32, x.shape, 1, layout=_WGMMA)


def _around_labels(parts: Sequence[tuple[jax.Array, jax.Array]], labels: Any) -> tuple[jax.Array, jax.Array]:
    """Of each row, the 8 columns that hold its label, if any do. That takes one select for each element."""
    runs = [x[:, col : col + 8] for x, _ in parts for col in range(0, x.shape[1], 8)]
    first, bit = _spread(jnp.clip(labels, 0, 8 * len(runs) - 1) & -8, runs[0].shape), 8
    while len(runs) > 1:
        is_odd = first & bit != 0
        pairs = zip(runs[::2], runs[1::2], strict=False)
        runs, bit = [*(jnp.where(is_odd, y, x) for x, y in pairs), *runs[len(runs) & -2 :]], 2 * bit
    return runs[0], first + _columns(runs[0])
