"""The Hopper GEMM: a persistent kernel of one producer warpgroup and up to three consumers.

The producer fills a ring of shared-memory stages by TMA. The consumers multiply the stages by wgmma, and hand
their accumulators to epilogue.py.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import bf16x6
from jaxgemm._backends.hopper.choice.quantized import as_read
from jaxgemm._backends.hopper.config import GemmConfig
from jaxgemm._backends.hopper.geometry import SWIZZLE, WGMMA_COLS, WGMMA_ROWS, Geometry, aligned_row
from jaxgemm._backends.hopper.inline import wgmma
from jaxgemm._backends.hopper.inline.mosaic import Ref, RefUnion, Swizzle, Tiles
from jaxgemm._backends.hopper.inline.transposing import load_transposed
from jaxgemm._backends.hopper.kernels import epilogue
from jaxgemm._backends.hopper.kernels.arithmetic import Arithmetic
from jaxgemm._backends.hopper.kernels.block_scales import BlockScales, prepare_scales
from jaxgemm._backends.hopper.kernels.epilogue import Tile
from jaxgemm._backends.hopper.kernels.launch import GRID_AXIS, divide, gather_results, launch, matrix_index
from jaxgemm._backends.hopper.kernels.split_f32 import split_operands
from jaxgemm._core.blocks import INT8, from_bytes
from jaxgemm._core.problem import INT32, Product

WARPGROUP_AXIS, CLUSTER_M, CLUSTER_N = "warpgroup", "cluster_m", "cluster_n"


def gemm(hopper: Any, problem: Product, config: GemmConfig, *arguments: jax.Array) -> list[jax.Array]:
    if problem.is_quantized:
        problem, arguments = as_read(problem), tuple(problem.arguments_for(as_read(problem), arguments))
    (a, *a_scale), (b, *b_scale), inputs = problem.sort(arguments)
    geometry, interpret = Geometry(problem, config, hopper.chip), hopper.interpret
    arithmetic = Arithmetic.of(geometry.program, geometry.result_dtypes)
    share_registers = geometry.consumers > 1 and not interpret

    def jaxgemm_gemm(
        a_gmem: Ref,
        b_gmem: Ref,
        scales_gmem: Ref,
        inputs_gmem: Ref,
        *results_gmem: Ref,
        ring: dict[str, Ref],
        staging: Ref,
    ) -> None:
        warpgroup = lax.axis_index(WARPGROUP_AXIS)
        scheduler = TileScheduler(geometry)
        main_loop = MainLoop(geometry, interpret, **ring)

        def produce() -> None:
            if share_registers:
                plgpu.set_max_registers(geometry.producer_registers, action="decrease")
            main_loop.produce(scheduler, a_gmem, b_gmem)

        def consume() -> None:
            if share_registers:
                plgpu.set_max_registers(geometry.consumer_registers, action="increase")
            output = epilogue.Epilogue(
                geometry, arithmetic, warpgroup, interpret, inputs_gmem, results_gmem, **staging
            )
            # In ping-pong, one consumer's epilogue overlaps the other's main loop.
            first_wave, stride = (warpgroup, 2) if config.ping_pong else (jnp.int32(0), 1)
            first_row = 0 if config.ping_pong else warpgroup * geometry.consumer_rows

            @pl.loop(first_wave, scheduler.waves, step=stride)
            def _(wave: jax.Array) -> None:
                tile = scheduler.tile(wave)
                tile = tile._replace(row=tile.row + first_row)
                scalars = output.prefetch(tile)
                if geometry.promotes:
                    sums = main_loop.sum_promoted(wave, first_row, BlockScales(geometry, tile, scales_gmem))
                else:
                    sums = [main_loop.multiply(wave, first_row)]
                output.finish(tile, sums, scalars)

            plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

        lax.cond(warpgroup >= geometry.consumers, produce, consume)

    shape = (problem.batch_size * config.splits, problem.m, problem.n)
    results = launch(
        jaxgemm_gemm,
        *_prepare_operands(geometry, (a, b), interpret),
        prepare_scales(geometry, (a_scale, b_scale)),
        epilogue.prepare_inputs(geometry, inputs),
        out_type=[jax.ShapeDtypeStruct(shape, dtype) for dtype in geometry.result_dtypes],
        scratch_types={
            "ring": _scratch_types(geometry, interpret),
            "staging": epilogue.scratch_types(geometry, interpret),
        },
        product=geometry.original,
        grid=(geometry.clusters,),
        cluster=(config.cluster_m, config.cluster_n),
        cluster_names=(CLUSTER_M, CLUSTER_N),
        num_threads=geometry.consumers + 1,
        thread_name=WARPGROUP_AXIS,
        approximate=arithmetic.approximate,
        interpret=interpret,
    )
    return gather_results(problem, config.splits, results, inputs)


def _prepare_operands(geometry: Geometry, arrays: Sequence[jax.Array], interpret: bool) -> list[jax.Array]:
    """a and b as TMA and wgmma can read them, with one batch axis. Only those that need it are copied."""
    problem, (a, b) = geometry.problem, arrays[:: -1 if geometry.config.swap else 1]
    stacks = [a.reshape(-1, *problem.a_shape[-2:]), b.reshape(-1, *problem.b_shape[-2:])]
    if problem.is_quantized:  # fp8 may come as bytes
        stacks = [
            from_bytes(x, own.dtype, problem.k) for x, own in zip(stacks, (problem.a, problem.b), strict=True)
        ]
    if geometry.exact:
        aligned = [epilogue.pad_last(x, aligned_row(x.shape[-1], x.dtype.itemsize)) for x in stacks]
        return split_operands(aligned, geometry.operands, cores=geometry.chip.cores, interpret=interpret)
    # The tensor cores truncate f32 to TF32. A transposing copy can round it at no cost.
    return [
        epilogue.pad_last(lax.reduce_precision(x.mT, 8, 10) if staged.transposed else x, *staged.shape)
        for x, staged in zip(stacks, geometry.operands, strict=True)
    ]


class TileScheduler:
    """Cluster i takes tiles i, i + clusters, i + 2 clusters and so on: one in each wave."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.clusters = geometry, geometry.clusters
        self.first = lax.axis_index(GRID_AXIS)
        self.waves, _ = divide(geometry.tiles + self.clusters - 1 - self.first, self.clusters)

    def tile(self, wave: jax.Array) -> Tile:
        geometry, config = self.geometry, self.geometry.config
        matrix, index = divide(self.first + wave * self.clusters, geometry.tiles_m * geometry.tiles_n)
        batch, split = divide(matrix, config.splits)
        # Rasterization: tiles in flight together form a compact patch, whose operands stay in L2.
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


def _ring(geometry: Geometry, dtype: np.dtype, lines: int, parts: int, k_major: bool, interpret: bool) -> Any:
    """One operand's blocks, as a pair of views: for TMA to write and for wgmma to read."""
    swizzle = Swizzle(SWIZZLE)
    tiling = Tiles((8, geometry.block_k))
    block = (lines, geometry.block_k) if k_major else (geometry.block_k, lines // parts)
    shape = (geometry.stages * geometry.config.depth * parts, *block)
    tiled = plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))
    if interpret or block[1] > geometry.block_k:  # The interpreter gives each view its own memory.
        return [tiled]
    # One swizzle wide, a block has the same bytes tiled or not, and an untiled copy takes any array size.
    return RefUnion(plgpu.SMEM(shape, dtype, transforms=(swizzle,)), tiled)


def _scratch_types(geometry: Geometry, interpret: bool) -> dict[str, Any]:
    config, a_dtype = geometry.config, geometry.dtype
    b_dtype = geometry.problem.b.dtype if geometry.problem.is_quantized else a_dtype
    # A waiter must see every phase of a barrier, so consumers that alternate need a set each.
    sets = 2 if config.ping_pong else 1
    arrivals = geometry.a_strips * config.depth + (
        1 if geometry.threads_load_b else geometry.b_strips * config.depth
    )
    return {
        "a_ring": _ring(geometry, a_dtype, config.tile_m, geometry.a_strips, geometry.a_k_major, interpret),
        "b_ring": _ring(
            geometry, b_dtype, geometry.loaded_cols, geometry.b_strips, geometry.b_k_major, interpret
        ),
        "filled": plgpu.Barrier(num_arrivals=arrivals, num_barriers=sets * geometry.stages),
        "emptied": plgpu.ClusterBarrier(
            collective_axes=(CLUSTER_M, CLUSTER_N),
            num_arrivals=geometry.consumers_per_tile,
            num_barriers=geometry.stages,
        ),
    }


def _lines(start: jax.Array, count: int, size: int) -> Any:
    """TMA is slow to fill a copy that lies wholly past the edge. Its results are dropped, so any lines do."""
    return pl.ds(jnp.where(start < size, start, 0), count)


class MainLoop:
    """Steps are numbered through all of a block's waves; step s uses stage `s % stages`."""

    def __init__(
        self, geometry: Geometry, interpret: bool, a_ring: Ref, b_ring: Ref, filled: Ref, emptied: Ref
    ) -> None:
        self.geometry, self.interpret, self.filled, self.emptied = geometry, interpret, filled, emptied
        views = list(a_ring), list(b_ring)
        self.destinations, self.sources = [view[0] for view in views], [view[-1] for view in views]
        self.steps_per_tile = geometry.steps

    def _filled(self, wave: jax.Array, stage: jax.Array) -> Ref:
        if self.geometry.config.ping_pong:
            return self.filled.at[(wave & 1) * self.geometry.stages + stage]
        return self.filled.at[stage]

    def _next(self, stage: jax.Array) -> jax.Array:
        """Counted along, because the compiler makes `step % stages` into 64-bit loop state, which spills."""
        return jnp.where(stage == self.geometry.stages - 1, 0, stage + 1)

    def produce(self, scheduler: TileScheduler, a_gmem: Ref, b_gmem: Ref) -> None:
        geometry, problem = self.geometry, self.geometry.problem

        def load_tile(wave: jax.Array, stage: jax.Array) -> jax.Array:
            tile = scheduler.tile(wave)
            a_index = matrix_index(tile.batch, problem.batch, problem.a.batch)
            b_index = matrix_index(tile.batch, problem.batch, problem.b.batch)
            first_k_step = tile.split * geometry.k_steps

            def load_step(i: jax.Array, stage: jax.Array) -> jax.Array:
                k_step, a, b = i, a_index, b_index
                if geometry.exact:
                    k_step, a_term, b_term = geometry.exact_order.locate(i)
                    a, b = a * bf16x6.TERMS + a_term, b * bf16x6.TERMS + b_term
                in_use = wave * self.steps_per_tile + i >= geometry.stages
                pl.when(in_use)(lambda: plgpu.barrier_wait(self.emptied.at[stage]))
                k = (first_k_step + k_step) * geometry.step_k
                self._load(a_gmem.at[a], b_gmem.at[b], tile, k, stage, self._filled(wave, stage))
                return self._next(stage)

            return lax.fori_loop(0, self.steps_per_tile, load_step, stage)

        lax.fori_loop(0, scheduler.waves, load_tile, jnp.int32(0))

        # The other blocks of a cluster signal this one, which therefore must outlive its last stages.
        @pl.loop(0, jnp.minimum(scheduler.waves * self.steps_per_tile, geometry.stages))
        def _(stage: jax.Array) -> None:
            plgpu.barrier_wait(self.emptied.at[stage])

    def _load(self, a_gmem: Ref, b_gmem: Ref, tile: Tile, k: jax.Array, stage: jax.Array, done: Ref) -> None:
        geometry, config = self.geometry, self.geometry.config
        rows, cols = geometry.loaded_rows // geometry.a_strips, geometry.loaded_cols // geometry.b_strips
        a_ring, b_ring = self.destinations
        for block in range(config.depth):
            ks = pl.ds(k + block * geometry.block_k, geometry.block_k)
            place = stage * config.depth + block
            for strip in range(geometry.a_strips):
                lines = _lines(tile.row + strip * rows, rows, geometry.problem.m)
                a_smem = a_ring.at[place * geometry.a_strips + strip]
                plgpu.copy_gmem_to_smem(
                    a_gmem.at[lines, ks] if geometry.a_k_major else a_gmem.at[ks, lines],
                    a_smem.at[:rows] if geometry.a_k_major else a_smem,
                    done,
                    collective_axes=CLUSTER_N if config.cluster_n > 1 else None,
                )
            for strip in range(0 if geometry.threads_load_b else geometry.b_strips):
                lines = _lines(tile.col + strip * cols, cols, geometry.problem.n)
                plgpu.copy_gmem_to_smem(
                    b_gmem.at[lines, ks] if geometry.b_k_major else b_gmem.at[ks, lines],
                    b_ring.at[place * geometry.b_strips + strip],
                    done,
                    collective_axes=CLUSTER_M if config.cluster_m > 1 else None,
                )
        if geometry.threads_load_b:
            blocks = b_ring.at[pl.ds(stage * config.depth, config.depth)]
            load_transposed(blocks, b_gmem, k, tile.col, interpret=self.interpret)
            plgpu.commit_smem()
            plgpu.barrier_arrive(done)

    def multiply(self, wave: jax.Array, first_row: jax.Array | int) -> jax.Array:
        """The accumulator of a consumer's rows of the tile of this wave."""
        geometry, stage = self.geometry, self._first_stage(wave)
        if geometry.a_in_registers or geometry.cuts_b:
            return self._sum_inline(wave, first_row, stage)
        if not geometry.exact:
            return self._sum_run(wave, first_row, stage, self.steps_per_tile)[0]

        # One loop serves all runs. Given a copy for each kind, the compiler overlaps them and spills.
        def add_run(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            total, stage = state
            steps, scale = geometry.exact_order.run(index)
            acc, stage = self._sum_run(wave, first_row, stage, steps)
            # An infinite operand makes the lower sums NaN, while the leading ones have the right answer.
            return jnp.where((jnp.abs(acc) < jnp.inf) | (scale == 1), total + acc * scale, total), stage

        zeros = jnp.zeros((geometry.consumer_rows, geometry.config.tile_n), jnp.float32)
        zeros = plgpu.layout_cast(zeros, plgpu.Layout.WGMMA)
        return lax.fori_loop(0, geometry.exact_order.runs, add_run, (zeros, stage))[0]

    def sum_promoted(
        self, wave: jax.Array, first_row: jax.Array | int, scales: BlockScales
    ) -> list[jax.Array]:
        """`multiply`, by 64 rows and one block. While a consumer adds those up, the other multiplies."""
        geometry, config, (a_ring, b_ring) = self.geometry, self.geometry.config, self.destinations
        shape, rows = (WGMMA_ROWS, config.tile_n), range(0, geometry.consumer_rows, WGMMA_ROWS)

        def step(i: jax.Array, state: Any) -> Any:
            before, sums, factors, stage = state
            totals = list(before)
            for block in range(config.depth):
                following, place = scales.load(i * config.depth + block + 1), stage * config.depth + block
                if block == 0:
                    plgpu.barrier_wait(self._filled(wave, stage))
                for part, row in enumerate(rows):
                    a = a_ring.at[place].at[pl.ds(first_row + row, WGMMA_ROWS)]
                    sums = wgmma.start_afresh(sums, a, b_ring.at[place], interpret=self.interpret)
                    plgpu.wgmma_wait(0)
                    sums = lax.optimization_barrier(sums)
                    if block == config.depth - 1 and row == rows[-1]:
                        if self.interpret:  # whose stand-in reads with threads
                            plgpu.commit_smem()
                        plgpu.barrier_arrive(self.emptied.at[stage])
                    scaled = scales.apply(factors, part, plgpu.layout_cast(sums, plgpu.Layout.WGMMA))
                    # The barrier keeps the compiler from starting the next wgmma first, which would spill.
                    totals[part] = lax.optimization_barrier(totals[part] + scaled)
                factors = following
            return totals, sums, factors, self._next(stage)

        zeros = [plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA) for _ in rows]
        sums = jnp.zeros(shape, INT32 if geometry.dtype == INT8 else jnp.float32)
        state = zeros, plgpu.layout_cast(sums, wgmma.ACC_LAYOUT), scales.load(0), self._first_stage(wave)
        return lax.fori_loop(0, self.steps_per_tile, step, state)[0]

    def _first_stage(self, wave: jax.Array) -> jax.Array:
        return divide(wave * (self.steps_per_tile % self.geometry.stages), self.geometry.stages)[1]

    def _start_block(self, acc_ref: Ref, first_row: jax.Array | int, place: jax.Array) -> int:
        """Starts to multiply the blocks at one place in the rings. Returns how many wgmmas that takes."""
        geometry, (a_ring, b_ring) = self.geometry, self.sources
        b = b_ring.at[place].transpose((1, 0)) if geometry.b_k_major else b_ring.at[place]
        if geometry.a_k_major:
            a_parts = [a_ring.at[place].at[pl.ds(first_row, geometry.consumer_rows)]]
        else:
            first = self._strip(first_row, place)
            a_parts = [a_ring.at[first + i].transpose((1, 0)) for i in range(acc_ref.shape[0] // WGMMA_ROWS)]
        tile_n = geometry.config.tile_n
        # Two wgmmas share a wide tile as evenly as whole swizzles allow.
        cols = [slice(0, 192), slice(192, tile_n)] if tile_n > WGMMA_COLS else [slice(0, tile_n)]
        for (i, a), part in itertools.product(enumerate(a_parts), cols):
            plgpu.wgmma(acc_ref.at[pl.ds(i * a.shape[0], a.shape[0]), part], a, b.at[:, part])
        return len(a_parts) * len(cols)

    def _strip(self, row: jax.Array | int, place: jax.Array) -> jax.Array:
        return place * self.geometry.a_strips + divide(jnp.int32(row), self.geometry.block_k)[0]

    def _start_inline(
        self, acc: jax.Array, first_row: jax.Array | int, place: jax.Array, part: int
    ) -> jax.Array:
        geometry, (a_ring, b_ring) = self.geometry, self.destinations
        if geometry.cuts_b:
            b = b_ring.at[pl.ds(place * geometry.b_strips, geometry.b_strips)]
            if geometry.a_k_major:
                a = a_ring.at[place].at[pl.ds(first_row, geometry.consumer_rows)]
            else:
                strips = geometry.consumer_rows // geometry.block_k
                a = a_ring.at[pl.ds(self._strip(first_row, place), strips)]
            return wgmma.start_on_strips(acc, a, b, interpret=self.interpret)
        a = a_ring, self._strip(first_row, place)
        ks = range(part * geometry.block_k // 2, (part + 1) * geometry.block_k // 2)
        return wgmma.start_from_registers(acc, *a, b_ring.at[place], ks, interpret=self.interpret)

    def _sum_inline(self, wave: jax.Array, first_row: jax.Array | int, first: jax.Array) -> jax.Array:
        """An a in registers goes by half blocks, so that one half is loaded while the other is multiplied."""
        geometry, config = self.geometry, self.geometry.config
        parts = 2 if geometry.a_in_registers else 1

        def release(stage: jax.Array, **options: jax.Array) -> None:
            if geometry.a_in_registers or self.interpret:
                plgpu.commit_smem()  # orders the threads' reads before TMA's next write
            plgpu.barrier_arrive(self.emptied.at[stage], **options)

        def step(i: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            acc, previous, stage = state
            plgpu.barrier_wait(self._filled(wave, stage))
            for block, part in itertools.product(range(config.depth), range(parts)):
                acc = self._start_inline(acc, first_row, stage * config.depth + block, part)
                plgpu.wgmma_wait(1)
                if block == part == 0:
                    release(previous, predicate=i > 0)
            return acc, stage, self._next(stage)

        zeros = jnp.zeros((geometry.consumer_rows, config.tile_n), jnp.float32)
        # These barriers keep the compiler from touching the accumulator while a wgmma runs.
        zeros = lax.optimization_barrier(plgpu.layout_cast(zeros, wgmma.ACC_LAYOUT))
        acc, last, _ = lax.fori_loop(0, self.steps_per_tile, step, (zeros, first, first))
        plgpu.wgmma_wait(0)
        release(last)
        return plgpu.layout_cast(lax.optimization_barrier(acc), plgpu.Layout.WGMMA)

    def _sum_run(
        self, wave: jax.Array, first_row: jax.Array | int, first: jax.Array, steps: jax.Array | int
    ) -> tuple[jax.Array, jax.Array]:
        """Multiplies `steps` stages from `first` on. Returns the sums and the stage that follows."""
        geometry, config = self.geometry, self.geometry.config

        def run(acc_ref: Ref) -> tuple[jax.Array, jax.Array]:
            def step(i: jax.Array, stages: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                previous, stage = stages
                plgpu.barrier_wait(self._filled(wave, stage))
                places = [stage * config.depth + block for block in range(config.depth)]
                started = sum(self._start_block(acc_ref, first_row, place) for place in places)
                # This step stays in flight, so the stage that is now free is the one before.
                plgpu.wgmma_wait(started)
                plgpu.barrier_arrive(self.emptied.at[previous], predicate=i > 0)
                return stage, self._next(stage)

            last, following = lax.fori_loop(0, steps, step, (first, first))
            acc = acc_ref[...]
            plgpu.barrier_arrive(self.emptied.at[last])
            return acc, following

        return pl.run_scoped(run, plgpu.ACC((geometry.consumer_rows, config.tile_n), geometry.sum_dtype))
