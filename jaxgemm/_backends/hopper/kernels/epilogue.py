"""The epilogue of gemm.py: loads a program's inputs, runs it and stores its results, chunk by chunk."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.geometry import TMA_ALIGNMENT, WGMMA_ROWS, Geometry, aligned_row, input_type
from jaxgemm._backends.hopper.inline.chunks import load_staged, stage
from jaxgemm._backends.hopper.inline.memory import gather, store_chunk, store_transposed
from jaxgemm._backends.hopper.inline.mosaic import Ref, Swizzle
from jaxgemm._backends.hopper.inline.wgmma import ACC_LAYOUT
from jaxgemm._backends.hopper.kernels.arithmetic import Arithmetic
from jaxgemm._backends.hopper.kernels.launch import Tile, matrix_index, when
from jaxgemm._core.problem import F32, INT32, Input


def pad_last(x: jax.Array, *sizes: int) -> jax.Array:
    """Pads the last axes with zeros, up to `sizes`."""
    shape = (*x.shape[: x.ndim - len(sizes)], *sizes)
    if shape == x.shape:
        return x
    return jnp.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)])


def prepare_inputs(geometry: Geometry, arrays: Sequence[jax.Array]) -> dict[int, jax.Array]:
    """Those that the kernel reads, with their batch axes flattened and rows that TMA can step over."""
    prepared = {}
    for i, x in geometry.inputs("scalar", "row", "column", "matrix").items():
        array, (rows, cols) = arrays[i].astype(input_type(x)), arrays[i].shape[-2:]
        if x.kind == "matrix":
            prepared[i] = pad_last(array.reshape(-1, rows, cols), aligned_row(cols, array.dtype.itemsize))
        elif i in geometry.direct_vectors:  # a tile may start on the last row
            prepared[i] = pad_last(
                array.reshape(-1, rows), rows + geometry.config.tile_m * geometry.config.cluster_m
            )
        elif x.kind == "scalar" or array.size == rows * cols:
            prepared[i] = array.reshape(-1)
        else:
            prepared[i] = pad_last(
                array.reshape(-1, rows * cols), aligned_row(rows * cols, array.dtype.itemsize)
            )
    return prepared


def scratch_types(geometry: Geometry, interpret: bool) -> dict[str, Any]:
    def chunks(dtype: np.dtype) -> Any:
        rows, cols = (WGMMA_ROWS, geometry.chunk_cols)[:: -1 if geometry.config.swap else 1]
        swizzled = not interpret and cols * dtype.itemsize > TMA_ALIGNMENT
        shape = (geometry.consumers * geometry.slots, rows, cols)
        return plgpu.SMEM(shape, dtype, transforms=(Swizzle(cols * dtype.itemsize),) if swizzled else ())

    matrices, vectors = geometry.inputs("matrix"), geometry.staged_vectors
    staged = () if geometry.stores_directly and not interpret else geometry.result_dtypes
    types: dict[str, Any] = {
        "results_smem": [chunks(dtype) for dtype in staged],
        "inputs_smem": {i: chunks(input_type(x)) for i, x in matrices.items()}
        | {
            i: plgpu.SMEM((geometry.consumers, geometry.vector_size(x)), input_type(x))
            for i, x in vectors.items()
        },
    }
    if matrices:
        types["matrices_loaded"] = plgpu.Barrier(
            num_arrivals=len(matrices), num_barriers=geometry.consumers * geometry.slots
        )
    if vectors:
        types["vectors_loaded"] = plgpu.Barrier(num_arrivals=len(vectors), num_barriers=geometry.consumers)
    return types


@dataclass
class Epilogue:
    """That of one consumer. `tile.row` is the consumer's own first row."""

    geometry: Geometry
    arithmetic: Arithmetic
    consumer: jax.Array
    interpret: bool
    inputs_gmem: dict[int, Ref]
    results_gmem: Sequence[Ref]
    statistics: Any  # a `TileStatistics`, whose arrays end `results_gmem`, or None
    results_smem: Sequence[Ref]
    inputs_smem: dict[int, Ref]
    matrices_loaded: Ref = None
    vectors_loaded: Ref = None

    def prefetch(self, tile: Tile) -> dict[int, jax.Array]:
        """Starts the loads that can hide behind the main loop, and returns the scalars among them."""
        geometry = self.geometry
        scalars = {
            i: self.inputs_gmem[i][self._matrix(tile, x)] for i, x in geometry.inputs("scalar").items()
        }
        for chunk in range(geometry.slots):  # to prefetch the others into L2 costs up to 9%
            self._start_loading_matrices(tile, chunk)
        for i, x in geometry.staged_vectors.items():
            gmem = self.inputs_gmem[i]
            vector = gmem if gmem.ndim == 1 else gmem.at[self._matrix(tile, x)]
            plgpu.copy_gmem_to_smem(
                vector.at[pl.ds(tile.col if x.kind == "row" else tile.row, geometry.vector_size(x))],
                self.inputs_smem[i].at[self.consumer],
                self.vectors_loaded.at[self.consumer],
            )
        return scalars

    def finish(
        self, tile: Tile, accumulator: Sequence[jax.Array], scalars: dict[int, jax.Array], labels: Any
    ) -> None:
        """The accumulator comes in equal parts, one above the other."""
        geometry, height, parts = self.geometry, accumulator[0].shape[0], []
        if self.vectors_loaded is not None:
            plgpu.barrier_wait(self.vectors_loaded.at[self.consumer])
        for chunk, (row, col, cols) in enumerate(geometry.chunks):
            if self.matrices_loaded is not None:
                plgpu.barrier_wait(self.matrices_loaded.at[self._slot(chunk)])
            inputs = {i: scalars[i] if i in scalars else self._load(i, tile, chunk) for i in self.inputs_gmem}
            is_followed = chunk + geometry.slots < len(geometry.chunks)
            if is_followed and geometry.refills_early:
                plgpu.commit_smem()  # all warps have read the slot
                self._start_loading_matrices(tile, chunk + geometry.slots)
            sums, *gate = (
                accumulator[top // height][top % height : top % height + WGMMA_ROWS, col : col + cols]
                for top in range(row, geometry.consumer_rows, WGMMA_ROWS)[: geometry.original.accumulators]
            )
            inputs.update(enumerate(gate, len(geometry.problem.inputs)))
            values = self.arithmetic(sums if INT32 in geometry.result_dtypes else sums.astype(F32), inputs)
            pairs = zip(values, geometry.result_dtypes, strict=True)
            results = [plgpu.layout_cast(x, plgpu.Layout.WGMMA).astype(dtype) for x, dtype in pairs]
            self._store(tile, chunk, results)
            if self.statistics:
                parts.append((col, results[self.statistics.tail.result]))
                if col + cols == geometry.config.tile_n:
                    self.statistics.store(tile, row, parts, labels, self.results_gmem)
                    parts = []
            if is_followed and not geometry.refills_early:
                self._start_loading_matrices(tile, chunk + geometry.slots)

    def _start_loading_matrices(self, tile: Tile, chunk: int) -> None:
        for i, x in self.geometry.inputs("matrix").items():
            plgpu.copy_gmem_to_smem(
                self.inputs_gmem[i].at[self._matrix(tile, x), *self._window(tile, chunk)],
                self._staged(self.inputs_smem[i], chunk),
                self.matrices_loaded.at[self._slot(chunk)],
            )

    def _load(self, i: int, tile: Tile, chunk: int) -> jax.Array:
        """Input i, in the chunk's shape."""
        x, place = self.geometry.problem.inputs[i], self.geometry.chunks[chunk]
        wgmma = plgpu.Layout.WGMMA
        if x.kind == "matrix":
            staged = self._staged(self.inputs_smem[i], chunk)
            return load_staged(staged, self.geometry.config.swap, interpret=self.interpret)
        axis, shape = int(x.kind == "row"), (WGMMA_ROWS, place.cols)
        if i in self.geometry.direct_vectors and axis:  # Pallas would load pairs, which may be misaligned
            cols = plgpu.broadcasted_iota(INT32, shape, 1, layout=ACC_LAYOUT) + tile.col + place.col
            gmem, cols = self.inputs_gmem[i].at[self._matrix(tile, x)], jnp.minimum(cols, x.shape[-1] - 1)
            return plgpu.layout_cast(
                gather(gmem, cols, ACC_LAYOUT, interpret=self.interpret).astype(F32), wgmma
            )
        if i in self.geometry.direct_vectors:
            part = self.inputs_gmem[i].at[self._matrix(tile, x), self._window(tile, chunk)[0]]
        else:
            part = self.inputs_smem[i].at[self.consumer, pl.ds(place[axis], shape[axis])]
        vector = plgpu.load(part, layout=wgmma.reduce(1 - axis), optimized=False).astype(jnp.float32)
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), wgmma)

    def _store(self, tile: Tile, chunk: int, results: Sequence[jax.Array]) -> None:
        """Also meets the other warps, which have then all read the chunk's inputs."""
        matrix = tile.batch * self.geometry.config.splits + tile.split
        rows, cols = self._window(tile, chunk)
        if self.geometry.stores_directly:
            for i, (result, gmem) in enumerate(zip(results, self.results_gmem, strict=True)):
                stand_in = self._staged(self.results_smem[i], chunk) if self.interpret else None
                store_transposed(
                    result, gmem, matrix, rows.start, cols.start, tile.end, interpreter_smem=stand_in
                )
            if self.inputs_smem:
                plgpu.commit_smem()
            return
        plgpu.wait_smem_to_gmem(self.geometry.slots - 1, wait_read_only=True)
        kept = self.statistics.tail.stored if self.statistics else list
        for smem, result in kept([*zip(self.results_smem, results, strict=True)]):
            stage(self._staged(smem, chunk), result, self.geometry.config.swap, interpret=self.interpret)
        plgpu.commit_smem()
        parts, targets = self.geometry.parts, iter(self.results_gmem)
        for smem, (start, end) in itertools.product(
            kept(self.results_smem), itertools.pairwise(np.cumsum([0, *parts]).tolist())
        ):
            place = matrix, rows, pl.ds(cols.start - start, cols.size), tile
            is_inside = len(parts) == 1 or (start <= cols.start) & (cols.start < end)
            when(is_inside, functools.partial(self._write, self._staged(smem, chunk), next(targets), *place))
        plgpu.commit_smem_to_gmem_group()

    def _write(self, staged: Ref, gmem: Ref, matrix: jax.Array, rows: Any, cols: Any, tile: Tile) -> None:
        """TMA stops at the edges of the array, but not at the end of a group."""
        end = tile.end

        def by_tma() -> None:
            plgpu.copy_smem_to_gmem(staged, gmem.at[matrix, rows, cols], commit_group=False)

        def by_threads() -> None:
            store_chunk(staged, gmem, matrix, rows.start, cols.start, end, interpret=self.interpret)

        if gmem.shape[-1] * gmem.dtype.itemsize % TMA_ALIGNMENT:
            by_threads()
        elif end is None:
            by_tma()
        else:
            when(rows.start + rows.size <= end, by_tma)
            when((rows.start < end) & (end < rows.start + rows.size), by_threads)

    def _matrix(self, tile: Tile, x: Input) -> jax.Array:
        return matrix_index(tile.batch, self.geometry.problem.batch, x.batch)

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
