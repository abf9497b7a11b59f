"""The scales of 8-bit operands that vary along k, as gemm.py applies them to each block's sums."""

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
from jaxgemm._backends.hopper.kernels.epilogue import pad_last
from jaxgemm._backends.hopper.kernels.launch import Tile, divide, matrix_index
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import F32

Factors = dict[int, list[jax.Array]]  # by side, 0 for a: one scalar, or a vector for each wgmma


def prepare_scales(geometry: Geometry, scales: Sequence[Sequence[jax.Array]]) -> dict[int, jax.Array]:
    """By side. Where a tile has several, they become `(matrix, block of k, line)`, padded to whole tiles."""
    problem, config, prepared = geometry.problem, geometry.config, {}
    padded = (
        geometry.tiles_m * config.cluster_m * config.tile_m,
        geometry.tiles_n * config.cluster_n * config.tile_n,
    )
    for side, (x, arrays) in enumerate(
        zip((problem.a, problem.b), scales[:: -1 if config.swap else 1], strict=True)
    ):
        if x.scales:
            scale = arrays[0].reshape(-1, *arrays[0].shape[-2:])
            if not geometry.has_one_scale(side):
                each_line = jnp.repeat(scale.mT.astype(F32), x.scales.lines, axis=-1)
                scale = pad_last(each_line[..., : padded[side]], padded[side])
            prepared[side] = scale
    return prepared


@dataclass
class BlockScales:
    """Those of one consumer's part of a tile."""

    geometry: Geometry
    tile: Tile
    gmem: dict[int, Ref]

    def load(self, block: jax.Array | int) -> Factors:
        """For a block of k, counted from the tile's first. Past the end of k, any will do."""
        geometry, problem, tile = self.geometry, self.geometry.problem, self.tile
        block, factors = tile.split * (geometry.k_steps * geometry.config.depth) + block, {}
        for side, gmem in self.gmem.items():
            x, first = (problem.b, tile.col) if side else (problem.a, tile.row)
            assert x.scales is not None
            matrix = matrix_index(tile.batch, problem.batch, x.batch)
            along = divide(block, ceil_div(x.scales.k, geometry.block_k))[0]
            along = jnp.minimum(along, ceil_div(problem.k, x.scales.k) - 1)
            if geometry.has_one_scale(side):
                line = jnp.minimum(divide(first, x.scales.lines)[0], gmem.shape[1] - 1)
                factors[side] = [gmem[matrix, line, along].astype(F32)]
                continue
            size, count = (
                (geometry.config.tile_n, 1) if side else (WGMMA_ROWS, geometry.consumer_rows // WGMMA_ROWS)
            )
            vectors = (gmem.at[matrix, along, pl.ds(first + i * size, size)] for i in range(count))
            factors[side] = [
                plgpu.load(v, layout=plgpu.Layout.WGMMA.reduce(1 - side), optimized=False) for v in vectors
            ]
        return factors

    def combine(self, factors: Factors) -> Factors:
        """A scalar joins the other side's scales, so that each sum is multiplied once."""
        if len(factors) < 2 or min(values[0].ndim for values in factors.values()) > 0:
            return factors
        side = int(factors[1][0].ndim == 1)
        return {side: [x * factors[1 - side][0] for x in factors[side]]}

    def apply(self, factors: Factors, part: int, sums: jax.Array) -> jax.Array:
        own = {side: values[min(part, len(values) - 1)] for side, values in factors.items()}
        result: Any = sums.astype(F32)
        for side, factor in own.items():
            if factor.ndim:
                factor = plgpu.layout_cast(
                    lax.broadcast_in_dim(factor, sums.shape, (side,)), plgpu.Layout.WGMMA
                )
            result *= factor
        return result
