"""Scales a consumer's sums, adds c, applies the activation and stores, one chunk at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.geometry import TMA_ALIGNMENT, WGMMA_ROWS, Geometry
from jaxgemm._backends.hopper.inline.mosaic import Ref, Swizzle
from jaxgemm._backends.hopper.inline.unaligned import store_chunk, store_transposed
from jaxgemm._backends.hopper.kernels.arithmetic import Arithmetic
from jaxgemm._backends.hopper.kernels.schedule import Tile, matrix_index
from jaxgemm._core.affine import addend


def scratch_types(geometry: Geometry, interpret: bool) -> dict[str, Any]:
    def chunks(dtype: np.dtype) -> Any:
        rows, cols = (WGMMA_ROWS, geometry.chunk_cols)[:: -1 if geometry.config.swap else 1]
        shape = (geometry.consumers * geometry.slots, rows, cols)
        return plgpu.SMEM(shape, dtype, transforms=() if interpret else (Swizzle(cols * dtype.itemsize),))

    # The interpreter cannot run direct stores, and stages every result.
    staged = () if geometry.stores_directly and not interpret else geometry.result_dtypes
    types: dict[str, Any] = {"results_smem": [chunks(dtype) for dtype in staged]}
    if geometry.c_kind == "matrix":
        types["c_smem"] = chunks(geometry.c_dtype)
        types["c_loaded"] = plgpu.Barrier(num_barriers=geometry.consumers * geometry.slots)
    elif geometry.c_kind in ("row", "column"):
        types["c_smem"] = plgpu.SMEM((geometry.consumers, geometry.c_vector_size), geometry.c_dtype)
        types["c_loaded"] = plgpu.Barrier(num_barriers=geometry.consumers)
    return types


class Epilogue:
    """The epilogue of one consumer. `tile.row` is that of the consumer's own first row."""

    def __init__(
        self,
        geometry: Geometry,
        arithmetic: Arithmetic,
        consumer: jax.Array,
        *,
        results_gmem: Sequence[Ref],
        results_smem: Sequence[Ref],
        interpret: bool,
        c: Ref = None,
        alpha: Ref = None,
        beta: Ref = None,
        c_smem: Ref = None,
        c_loaded: Ref = None,
    ) -> None:
        self.geometry, self.arithmetic, self.consumer, self.interpret = (
            geometry,
            arithmetic,
            consumer,
            interpret,
        )
        self.results_gmem, self.results_smem = results_gmem, results_smem
        self.c_gmem, self.alpha_gmem, self.beta_gmem = c, alpha, beta
        self.c_smem, self.c_loaded = c_smem, c_loaded

    def _index(self, tile: Tile, operand_batch: tuple[int, ...] | None) -> jax.Array:
        assert operand_batch is not None
        batch = self.geometry.problem.batch
        return matrix_index(tile.batch, batch, operand_batch[: len(batch)])

    def _slot(self, chunk: int) -> jax.Array:
        return self.consumer * self.geometry.slots + chunk % self.geometry.slots

    def _window(self, tile: Tile, chunk: int) -> tuple[Any, Any]:
        """The chunk's place in the stored matrix."""
        row, col, width = self.geometry.chunks[chunk]
        rows, cols = pl.ds(tile.row + row, WGMMA_ROWS), pl.ds(tile.col + col, width)
        return (cols, rows) if self.geometry.config.swap else (rows, cols)

    def _staged(self, smem: Ref, chunk: int) -> Ref:
        """The chunk's place in shared memory, where it lies as it is stored."""
        slot = smem.at[self._slot(chunk)]
        return slot.at[: self.geometry.chunks[chunk].cols] if self.geometry.config.swap else slot

    def _like_sums(self, smem: Ref, chunk: int) -> Ref:
        staged = self._staged(smem, chunk)
        return staged.transpose((1, 0)) if self.geometry.config.swap else staged

    def prefetch(self, tile: Tile) -> dict[str, jax.Array]:
        """Starts the loads that can hide behind the main loop, and returns the scalars among them."""
        geometry, problem = self.geometry, self.geometry.problem
        scalars = {}
        if self.alpha_gmem is not None:
            scalars["alpha"] = self.alpha_gmem[self._index(tile, problem.alpha_batch)]
        if self.beta_gmem is not None:
            scalars["beta"] = self.beta_gmem[self._index(tile, problem.beta_batch)]
        if geometry.c_kind == "scalar":
            scalars["c"] = self.c_gmem[self._index(tile, problem.c_shape)]
        elif geometry.c_kind == "matrix":
            for chunk in range(geometry.slots):
                self._load_c_chunk(tile, chunk)
        elif geometry.c_kind is not None:
            window = pl.ds(tile.col if geometry.c_kind == "row" else tile.row, geometry.c_vector_size)
            vector = (
                self.c_gmem if self.c_gmem.ndim == 1 else self.c_gmem.at[self._index(tile, problem.c_shape)]
            )
            plgpu.copy_gmem_to_smem(
                vector.at[window], self.c_smem.at[self.consumer], self.c_loaded.at[self.consumer]
            )
        return scalars

    def _load_c_chunk(self, tile: Tile, chunk: int) -> None:
        source = self.c_gmem.at[self._index(tile, self.geometry.problem.c_shape), *self._window(tile, chunk)]
        plgpu.copy_gmem_to_smem(source, self._staged(self.c_smem, chunk), self.c_loaded.at[self._slot(chunk)])

    def _scaled_c(self, chunk: int, scalars: dict[str, jax.Array]) -> jax.Array:
        geometry, wgmma = self.geometry, plgpu.Layout.WGMMA

        def scaled(c: jax.Array) -> jax.Array:
            return addend(c, scalars.get("beta"), jnp.float32, in_kernel=True)

        if geometry.c_kind == "scalar":
            return scaled(scalars["c"])
        if geometry.c_kind == "matrix":
            plgpu.barrier_wait(self.c_loaded.at[self._slot(chunk)])
            return scaled(plgpu.load(self._like_sums(self.c_smem, chunk), layout=wgmma, optimized=False))
        if chunk == 0:
            plgpu.barrier_wait(self.c_loaded.at[self.consumer])
        axis = 1 if geometry.c_kind == "row" else 0
        shape = (WGMMA_ROWS, geometry.chunks[chunk].cols)
        part = self.c_smem.at[self.consumer, pl.ds(geometry.chunks[chunk][axis], shape[axis])]
        vector = scaled(plgpu.load(part, layout=wgmma.reduce(1 - axis), optimized=False))
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), wgmma)

    def finish(self, tile: Tile, sums: jax.Array, scalars: dict[str, jax.Array]) -> None:
        geometry = self.geometry
        for chunk, (row, col, cols) in enumerate(geometry.chunks):
            z = sums[row : row + WGMMA_ROWS, col : col + cols]
            if "alpha" in scalars:
                z = z * scalars["alpha"]
            if geometry.c_kind is not None:
                z = z + self._scaled_c(chunk, scalars)
            activated = plgpu.layout_cast(self.arithmetic(z), plgpu.Layout.WGMMA)
            results = [
                x.astype(dtype) for x, dtype in zip((activated, z), geometry.result_dtypes, strict=False)
            ]
            self._store(tile, chunk, results)
            if geometry.c_kind == "matrix" and chunk + geometry.slots < len(geometry.chunks):
                self._load_c_chunk(tile, chunk + geometry.slots)

    def _store(self, tile: Tile, chunk: int, results: Sequence[jax.Array]) -> None:
        """Also meets the other warps, which have then all read the chunk's c."""
        matrix = tile.batch * self.geometry.config.splits + tile.split
        rows, cols = self._window(tile, chunk)
        if not self.results_smem:
            for result, gmem in zip(results, self.results_gmem, strict=True):
                store_transposed(result, gmem, matrix, rows.start, cols.start)
            if self.c_smem is not None:
                plgpu.commit_smem()
            return
        plgpu.wait_smem_to_gmem(self.geometry.slots - 1, wait_read_only=True)
        for smem, result in zip(self.results_smem, results, strict=True):
            self._like_sums(smem, chunk)[...] = result
        plgpu.commit_smem()
        for smem, gmem in zip(self.results_smem, self.results_gmem, strict=True):
            staged = self._staged(smem, chunk)
            # The interpreter's copies have no alignment rule, and it cannot run the stores that replace them.
            if gmem.shape[-1] * gmem.dtype.itemsize % TMA_ALIGNMENT == 0 or self.interpret:
                plgpu.copy_smem_to_gmem(staged, gmem.at[matrix, rows, cols], commit_group=False)
            else:
                store_chunk(staged, gmem, matrix, rows.start, cols.start)
        plgpu.commit_smem_to_gmem_group()
