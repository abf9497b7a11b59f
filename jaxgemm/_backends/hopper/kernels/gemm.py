"""The Hopper GEMM: a persistent kernel of one producer warpgroup and up to three consumers.

For each tile that scheduler.py deals out, the producer fills a ring of shared-memory stages by TMA. The
consumers multiply the stages by wgmma, and hand their accumulators to epilogue.py.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import bf16x6
from jaxgemm._backends.hopper.choice.quantized import as_multiplied
from jaxgemm._backends.hopper.config import GemmConfig
from jaxgemm._backends.hopper.geometry import SWIZZLE, WGMMA_COLS, WGMMA_ROWS, Geometry, aligned_row
from jaxgemm._backends.hopper.inline import codes, wgmma
from jaxgemm._backends.hopper.inline.memory import clear_outside
from jaxgemm._backends.hopper.inline.mosaic import Ref, RefUnion, Swizzle, Tiles, hidden_zero
from jaxgemm._backends.hopper.inline.transposing import load_transposed
from jaxgemm._backends.hopper.kernels import epilogue
from jaxgemm._backends.hopper.kernels.arithmetic import Arithmetic
from jaxgemm._backends.hopper.kernels.block_scales import BlockScales, prepare_scales
from jaxgemm._backends.hopper.kernels.expansion import Expansion, prepare_entries, staged_block
from jaxgemm._backends.hopper.kernels.launch import divide, gather_results, launch, when
from jaxgemm._backends.hopper.kernels.scheduler import (
    CLUSTER_M,
    CLUSTER_N,
    GroupScheduler,
    TileScheduler,
    Work,
)
from jaxgemm._backends.hopper.kernels.split_f32 import split_operands
from jaxgemm._backends.hopper.kernels.statistics import TileStatistics
from jaxgemm._core.blocks import INT4, INT8, byte_shape, byte_type, from_bytes, to_bytes
from jaxgemm._core.problem import INT32, Product
from jaxgemm._core.stacks import through
from jaxgemm._core.tails import Tail

WARPGROUP_AXIS = "warpgroup"


def gemm(hopper: Any, problem: Product, config: GemmConfig, *operands: jax.Array) -> list[jax.Array]:
    arguments, tail = Tail.apart(operands)
    if (given := problem).is_quantized:
        problem, arguments = (
            as_multiplied(problem),
            through(lambda *x: given.arguments_for(as_multiplied(given), x), arguments),
        )
    geometry, interpret = Geometry(problem, config, hopper.chip), hopper.interpret
    arithmetic = Arithmetic.of(geometry.program, geometry.result_dtypes)
    statistics = tail and TileStatistics(geometry, tail)
    share_registers = geometry.consumers > 1 and not interpret

    def jaxgemm_gemm(
        a_gmem: Ref,
        b_gmem: Ref,
        gate_gmem: Sequence[Ref],
        scales_gmem: Ref,
        sizes_gmem: Sequence[Ref],
        inputs_gmem: Ref,
        labels_gmem: Sequence[Ref],
        *results_gmem: Ref,
        ring: dict[str, Ref],
        staging: Ref,
        table: Sequence[Ref],
    ) -> None:
        warpgroup = lax.axis_index(WARPGROUP_AXIS)
        scheduler = GroupScheduler(geometry, *sizes_gmem) if problem.grouped else TileScheduler(geometry)
        main_loop = MainLoop(geometry, interpret, **ring)

        def produce() -> None:
            if share_registers:
                plgpu.set_max_registers(geometry.producer_registers, action="decrease")
            staged = scales_gmem if geometry.staged_scales else ()
            main_loop.produce(scheduler, [a_gmem, *gate_gmem], b_gmem, staged)

        def consume() -> None:
            if share_registers:
                plgpu.set_max_registers(geometry.consumer_registers, action="increase")
            output = epilogue.Epilogue(
                geometry, arithmetic, warpgroup, interpret, inputs_gmem, results_gmem, statistics, **staging
            )
            for smem in table:
                codes.fill_table(smem, geometry.table, geometry.dtype)
            first_row = 0 if config.ping_pong else warpgroup * geometry.consumer_rows

            def compute(work: Work) -> None:
                tile = work.tile._replace(row=work.tile.row + first_row)
                scalars, labels = (
                    output.prefetch(tile),
                    statistics and statistics.load_labels(tile, labels_gmem),
                )
                if geometry.promotes:
                    sums = main_loop.sum_promoted(work, first_row, BlockScales(geometry, tile, scales_gmem))
                elif geometry.expands:
                    expansion = Expansion(geometry, work, first_row, scales_gmem, table, interpret)
                    sums = main_loop.sum_expanded(work, first_row, expansion)
                else:
                    sums = [main_loop.multiply(work, first_row)]
                output.finish(tile, sums, scalars, labels)

            # In ping-pong, one consumer's epilogue overlaps the other's main loop.
            scheduler.for_each(compute, warpgroup if config.ping_pong else None)
            plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

        when(warpgroup >= geometry.consumers, produce, consume)

    def prepare(*arrays: jax.Array) -> list[Any]:
        (a, *a_scale), b_arrays, inputs = problem.sort(arrays)
        (b, *b_scale), *gate = problem.for_each_accumulator(b_arrays)
        return [
            *_prepare_operands(geometry, (a, b), interpret),
            [_prepare_operands(geometry, (a, x), interpret)[0] for (x,) in gate],
            prepare_entries(geometry, b_scale)
            if geometry.expands
            else prepare_scales(geometry, (a_scale, b_scale)),
            [inputs[0].reshape(-1)] if problem.grouped else [],
            epilogue.prepare_inputs(geometry, inputs),
        ]

    rows = problem.batch_size * config.splits, problem.m
    *prepared, inputs = through(prepare, arguments)
    types = [
        jax.ShapeDtypeStruct((*rows, n), dtype) for dtype in geometry.result_dtypes for n in geometry.parts
    ]
    results = launch(
        jaxgemm_gemm,
        *prepared,
        inputs,
        statistics.operands() if statistics else [],
        stored_over={j: inputs[i] for j, i in geometry.overwritten.items()},
        out_type=statistics.result_types(types) if statistics else types,
        scratch_types={
            "ring": _scratch_types(geometry, interpret),
            "table": [
                plgpu.SMEM((size // 4,), INT32) for size in [geometry.table_bytes] if size and not interpret
            ],
            "staging": epilogue.scratch_types(geometry, interpret),
        },
        product=geometry.original,
        grid=(geometry.clusters,),
        cluster=(config.cluster_m, config.cluster_n),
        cluster_names=(CLUSTER_M, CLUSTER_N),
        num_threads=geometry.consumers + 1,
        thread_name=WARPGROUP_AXIS,
        approximate=arithmetic.allows_approximation if statistics else arithmetic.approximate,
        reduces_only_rows=True,
        interpret=interpret,
    )
    if statistics:
        return statistics.finish(results)
    return gather_results(problem, config.splits, results, problem.sort(arguments)[2])


def _prepare_operands(geometry: Geometry, arrays: Sequence[jax.Array], interpret: bool) -> list[jax.Array]:
    """a and b as TMA and wgmma can read them, with one batch axis. Only those that need it are copied."""
    problem, (a, b) = geometry.problem, arrays[:: -1 if geometry.config.swap else 1]
    stacks = [
        a.reshape(-1, *byte_shape(problem.a_shape[-2:], problem.a.dtype)),
        b.reshape(-1, *problem.b_shape[-2:]),
    ]
    if geometry.expands and a.dtype not in (np.uint8, INT8):
        stacks[0] = to_bytes(stacks[0])
    if problem.is_quantized:  # fp8 may come as bytes
        stacks = [
            from_bytes(x, own.dtype, problem.k) for x, own in zip(stacks, (problem.a, problem.b), strict=True)
        ]
    if geometry.exact:
        aligned = [epilogue.pad_last(x, aligned_row(x.shape[-1], x.dtype.itemsize)) for x in stacks]
        return split_operands(aligned, geometry.operands, cores=geometry.chip.cores, interpret=interpret)
    stacks = [x.mT if staged.transposed else x for x, staged in zip(stacks, geometry.operands, strict=True)]
    a, b = (
        lax.reduce_precision(x, 8, 10) if tf32 else x
        for x, tf32 in zip(stacks, geometry.rounded_first, strict=True)
    )
    return [epilogue.pad_last(x, *staged.shape) for x, staged in zip((a, b), geometry.operands, strict=True)]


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
    arrivals = geometry.a_copies * config.depth + (
        1 if geometry.threads_load_b else geometry.b_strips * config.depth
    )
    scale_rings = [plgpu.SMEM((geometry.stages, *x.shape), x.dtype) for x in geometry.staged_scales]
    if geometry.expands:
        bands, block = config.tile_m // WGMMA_ROWS, geometry.code_block
        shape, arrivals = (geometry.stages * bands, *block), bands + len(scale_rings) + config.depth
        a_ring = [plgpu.SMEM(shape, byte_type(geometry.problem.a.dtype), transforms=(Swizzle(block[1]),))]
    else:
        a_ring = _ring(geometry, a_dtype, config.tile_m, geometry.a_strips, geometry.a_k_major, interpret)
    return {
        "a_ring": a_ring,
        "b_ring": _ring(
            geometry, b_dtype, geometry.loaded_cols, geometry.b_strips, geometry.b_k_major, interpret
        ),
        "scale_rings": scale_rings,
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
    def __init__(
        self,
        geometry: Geometry,
        interpret: bool,
        a_ring: Ref,
        b_ring: Ref,
        scale_rings: Sequence[Ref],
        filled: Ref,
        emptied: Ref,
    ) -> None:
        self.scale_rings = scale_rings
        self.geometry, self.interpret, self.filled, self.emptied = geometry, interpret, filled, emptied
        views = list(a_ring), list(b_ring)
        self.destinations, self.sources = [view[0] for view in views], [view[-1] for view in views]

    def _filled(self, work: Work, stage: jax.Array) -> Ref:
        if self.geometry.config.ping_pong:
            return self.filled.at[(work.wave & 1) * self.geometry.stages + stage]
        return self.filled.at[stage]

    def _next(self, stage: jax.Array) -> jax.Array:
        """Counted along, because the compiler makes `step % stages` into 64-bit loop state, which spills."""
        return jnp.where(stage == self.geometry.stages - 1, 0, stage + 1)

    def _has_steps(self, work: Work) -> Any:
        return work.k_steps > 0 if self.geometry.problem.grouped else None

    def _locate(self, work: Work, step: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Where along k a tile's step starts, and the matrices of a and b that it reads."""
        a, b = work.a_matrix, work.b_matrix
        if self.geometry.exact:
            step, a_term, b_term = self.geometry.exact_order(work.k_steps).locate(step)
            a, b = a * bf16x6.TERMS + a_term, b * bf16x6.TERMS + b_term
        return work.first_k + step * self.geometry.step_k, a, b

    def produce(
        self, scheduler: TileScheduler, a_gmem: Sequence[Ref], b_gmem: Ref, scales_gmem: Sequence[Ref]
    ) -> None:
        """There is an a for each accumulator, and an array of scales for each of their rings."""
        geometry = self.geometry

        def load_tile(work: Work) -> None:
            def load_step(i: jax.Array, stage: jax.Array) -> jax.Array:
                k, a, b = self._locate(work, i)
                in_use = work.earlier_steps + i >= geometry.stages
                when(in_use, lambda: plgpu.barrier_wait(self.emptied.at[stage]))
                self._load([x.at[a] for x in a_gmem], b_gmem.at[b], work, k, stage)
                for gmem, ring in zip(scales_gmem, self.scale_rings, strict=True):
                    block = gmem.at[a].at[staged_block(geometry, work.tile.row, k)]
                    plgpu.copy_gmem_to_smem(block, ring.at[stage], self._filled(work, stage))
                return self._next(stage)

            lax.fori_loop(0, work.k_steps * geometry.passes, load_step, work.stage)

        # The other blocks of a cluster signal this one, which therefore must outlive its last stages.
        @pl.loop(0, jnp.minimum(scheduler.for_each(load_tile), geometry.stages))
        def _(stage: jax.Array) -> None:
            plgpu.barrier_wait(self.emptied.at[stage])

    def _load(self, a_gmem: Sequence[Ref], b_gmem: Ref, work: Work, k: jax.Array, stage: jax.Array) -> None:
        geometry, config, tile, done = (
            self.geometry,
            self.geometry.config,
            work.tile,
            self._filled(work, stage),
        )
        rows, cols = geometry.loaded_rows // geometry.a_copies, geometry.loaded_cols // geometry.b_strips
        a_ring, b_ring = self.destinations
        if geometry.expands:
            self._load_codes(a_gmem[0], tile.row, k, stage, done)
            a_gmem = ()
        for block in range(config.depth):
            ks = pl.ds(k + block * geometry.block_k, geometry.block_k)
            place = stage * config.depth + block
            strips = itertools.product(a_gmem, range(geometry.a_copies // geometry.original.accumulators))
            for copy, (gmem, strip) in enumerate(strips):
                lines = _lines(tile.row + strip * rows, rows, geometry.problem.m)
                plgpu.copy_gmem_to_smem(
                    gmem.at[lines, ks] if geometry.a_k_major else gmem.at[ks, lines],
                    a_ring.at[place].at[pl.ds(copy * rows, rows)]
                    if geometry.a_k_major
                    else a_ring.at[place * geometry.a_strips + copy],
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

    def _load_codes(
        self, gmem: Ref, first_line: jax.Array, k: jax.Array, stage: jax.Array, done: Ref
    ) -> None:
        """A whole step in each row, since TMA is no faster for a short one."""
        geometry, bands = self.geometry, self.geometry.config.tile_m // WGMMA_ROWS
        (rows, cols), is_nibbles = geometry.code_block, geometry.problem.a.dtype == INT4
        for band in range(bands):
            line = _lines(first_line + band * WGMMA_ROWS, WGMMA_ROWS, geometry.problem.m).start
            row, col = (line, k)[:: 1 if geometry.a_k_major else -1]
            plgpu.copy_gmem_to_smem(
                gmem.at[pl.ds(row, rows), pl.ds(col >> int(is_nibbles), cols)],
                self.destinations[0].at[stage * bands + band],
                done,
                collective_axes=CLUSTER_N if geometry.config.cluster_n > 1 else None,
            )

    def _wait(self, work: Work, step: jax.Array, stage: jax.Array) -> None:
        """Until the stage is full. Other groups' terms leave both operands, since 0 * NaN is NaN."""
        plgpu.barrier_wait(self._filled(work, stage))
        if work.terms is None:
            return
        geometry, k = self.geometry, self._locate(work, step)[0]
        low, high = (bound - k for bound in work.terms)
        sides = (geometry.a_strips, geometry.a_k_major), (geometry.b_strips, geometry.b_k_major)

        def clear() -> None:
            for block in range(geometry.config.depth):
                bounds = [jnp.clip(x - block * geometry.block_k, 0, geometry.block_k) for x in (low, high)]
                for ring, (strips, k_major) in zip(self.destinations, sides, strict=True):
                    blocks = ring.at[pl.ds((stage * geometry.config.depth + block) * strips, strips)]
                    clear_outside(blocks, *bounds, k_major=k_major, interpret=self.interpret)
            plgpu.commit_smem()

        when((low > 0) | (high < geometry.step_k), clear)

    def multiply(self, work: Work, first_row: jax.Array | int) -> jax.Array:
        """The accumulator of a consumer's rows of the tile."""
        geometry, order = self.geometry, self.geometry.exact_order(work.k_steps)
        if geometry.a_in_registers or geometry.cuts_b:
            return self._sum_inline(work, first_row)
        if not geometry.exact:
            return self._sum_run(work, first_row, work.stage, 0, work.k_steps)[0]

        # One loop serves all runs. Given a copy for each kind, the compiler overlaps them and spills.
        def add_run(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            total, stage, done = state
            steps, scale = order.run(index)
            acc, stage = self._sum_run(work, first_row, stage, done, steps)
            # An infinite operand makes the lower sums NaN, while the leading ones have the right answer.
            total = jnp.where((jnp.abs(acc) < jnp.inf) | (scale == 1), total + acc * scale, total)
            return total, stage, done + steps

        zeros = jnp.zeros((geometry.consumer_rows, geometry.config.tile_n), jnp.float32)
        zeros = plgpu.layout_cast(zeros, plgpu.Layout.WGMMA)
        return lax.fori_loop(0, order.runs, add_run, (zeros, work.stage, jnp.int32(0)))[0]

    def sum_promoted(self, work: Work, first_row: jax.Array | int, scales: BlockScales) -> list[jax.Array]:
        """`multiply`, by 64 rows and one block. While a consumer adds those up, the other multiplies."""
        geometry, config, (a_ring, b_ring) = self.geometry, self.geometry.config, self.destinations
        shape, rows = (WGMMA_ROWS, config.tile_n), range(0, geometry.consumer_rows, WGMMA_ROWS)

        def step(i: jax.Array, state: Any) -> Any:
            before, sums, loaded, stage = state
            totals, factors = list(before), loaded
            self._wait(work, i, stage)
            for block in range(config.depth):
                place = stage * config.depth + block
                for part, row in enumerate(rows):
                    a = a_ring.at[place].at[pl.ds(first_row + row, WGMMA_ROWS)]
                    sums = wgmma.start_afresh(sums, a, b_ring.at[place], interpret=self.interpret)
                    if (
                        part == 0 and loaded
                    ):  # into registers that are free by now, or a move would wait for the load
                        factors = lax.optimization_barrier(scales.combine(loaded))
                        loaded = scales.load(i * config.depth + block + 1)
                    plgpu.wgmma_wait(0)
                    sums = lax.optimization_barrier(sums)
                    if block == config.depth - 1 and row == rows[-1]:
                        if self.interpret:  # whose stand-in reads with threads
                            plgpu.commit_smem()
                        plgpu.barrier_arrive(self.emptied.at[stage])
                    scaled = scales.apply(factors, part, plgpu.layout_cast(sums, plgpu.Layout.WGMMA))
                    # The barrier keeps the compiler from starting the next wgmma first, which would spill.
                    totals[part] = lax.optimization_barrier(totals[part] + scaled)
            return totals, sums, loaded, self._next(stage)

        # ptxas 13.5 takes `0 + sums * scale` for one value before and after a wgmma rewrites the sums, and
        # gives the first rows the sums of the next. So later rows start from zeros that it cannot compare.
        starts = [hidden_zero(part, interpret=self.interpret) if part else 0 for part in range(len(rows))]
        zeros = [plgpu.layout_cast(jnp.full(shape, x, jnp.float32), plgpu.Layout.WGMMA) for x in starts]
        sums = jnp.zeros(shape, INT32 if geometry.dtype == INT8 else jnp.float32)
        state = zeros, plgpu.layout_cast(sums, wgmma.ACC_LAYOUT), scales.load(0), work.stage
        return lax.fori_loop(0, work.k_steps, step, state)[0]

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
        if geometry.a_k_major:
            a = a_ring.at[place].at[pl.ds(first_row, geometry.consumer_rows)]
        else:
            a = a_ring.at[pl.ds(self._strip(first_row, place), geometry.consumer_rows // geometry.block_k)]
        if geometry.cuts_b:
            b = b_ring.at[pl.ds(place * geometry.b_strips, geometry.b_strips)]
            return wgmma.start_on_strips(acc, a, b, interpret=self.interpret)
        ks = range(part * geometry.block_k // 2, (part + 1) * geometry.block_k // 2)
        return wgmma.start_from_registers(acc, a, b_ring.at[place], ks, interpret=self.interpret)

    def _sum_inline(self, work: Work, first_row: jax.Array | int) -> jax.Array:
        """An a in registers goes by half blocks, so that one half is loaded while the other is multiplied."""
        geometry, config = self.geometry, self.geometry.config

        def start(sums: list[jax.Array], _: Any, stage: jax.Array) -> Iterator[None]:
            for block, part in itertools.product(range(config.depth), range(1 + geometry.a_in_registers)):
                sums[0] = self._start_inline(sums[0], first_row, stage * config.depth + block, part)
                yield

        return self._overlapped(work, geometry.consumer_rows, start)[0]

    def sum_expanded(self, work: Work, first_row: jax.Array | int, expansion: Expansion) -> list[jax.Array]:
        """`multiply`, by 64 lines. One part of the weights is expanded while the last is multiplied."""
        geometry, config, (a_ring, b_ring) = self.geometry, self.geometry.config, self.destinations
        bands, first_band = geometry.consumer_rows // WGMMA_ROWS, divide(jnp.int32(first_row), WGMMA_ROWS)[0]

        def start(sums: list[jax.Array], terms: Any, stage: jax.Array) -> Iterator[None]:
            first = stage * (config.tile_m // WGMMA_ROWS) + first_band
            b = b_ring.at[pl.ds(stage * config.depth, config.depth)]
            codes_smem, scales_smem = (
                [a_ring.at[first + i] for i in range(bands)],
                [x.at[stage] for x in self.scale_rings],
            )
            for k, band, a in expansion.parts(codes_smem, scales_smem, terms):
                sums[band] = wgmma.start_sum(sums[band], a, b, k, interpret=self.interpret)
                yield

        sums = self._overlapped(work, WGMMA_ROWS, start, expansion)
        return [
            x if geometry.a_k_major else codes.in_order_of_lines(x, interpret=self.interpret) for x in sums
        ]

    def _overlapped(
        self,
        work: Work,
        height: int,
        start: Callable[..., Iterator[None]],
        expansion: Expansion | None = None,
    ) -> list[jax.Array]:
        """The sums, in parts of `height` rows. `start(sums, terms, stage)` yields after each group."""
        geometry, config = self.geometry, self.geometry.config

        load = expansion.load if expansion else lambda _: []

        def release(stage: jax.Array, predicate: Any) -> None:
            # Expanded weights have all been through a wgmma by now. A fence would wait for their scales.
            if geometry.a_in_registers or self.interpret:
                plgpu.commit_smem()  # orders the threads' reads before TMA's next write
            plgpu.barrier_arrive(self.emptied.at[stage], predicate=predicate)

        def step(i: jax.Array, state: Any) -> Any:
            (*sums,), loaded, previous, stage = state
            terms = [*map(expansion.terms, loaded)] if expansion else []
            following = load(i + 1)  # into the registers that are now free, or a move would wait for the load
            self._wait(work, i, stage)
            for group, _ in enumerate(start(sums, terms, stage)):
                plgpu.wgmma_wait(1)
                if group == 0:
                    release(previous, predicate=i > 0)
            # A lone group's registers would be written for the next step while the tensor cores read them.
            assert group > 0 or not (expansion or geometry.a_in_registers)
            wgmma.finish_in_loop(work.k_steps - 1 - i, interpret=self.interpret)
            return sums, following, stage, self._next(stage)

        # These barriers keep the compiler from touching the accumulator while a wgmma runs.
        zeros = [
            lax.optimization_barrier(
                plgpu.layout_cast(jnp.zeros((height, config.tile_n), jnp.float32), wgmma.ACC_LAYOUT)
            )
            for _ in range(0, geometry.consumer_rows, height)
        ]
        sums, _, last, _ = lax.fori_loop(0, work.k_steps, step, (zeros, load(0), work.stage, work.stage))
        plgpu.wgmma_wait(0)
        release(last, predicate=self._has_steps(work))
        return [plgpu.layout_cast(lax.optimization_barrier(x), plgpu.Layout.WGMMA) for x in sums]

    def _sum_run(
        self, work: Work, first_row: jax.Array | int, first: jax.Array, done: Any, steps: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Of `steps` stages from `first` on, after `done` others: the sums, and the next stage."""
        geometry, config = self.geometry, self.geometry.config

        def run(acc_ref: Ref) -> tuple[jax.Array, jax.Array]:
            def step(i: jax.Array, stages: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                previous, stage = stages
                self._wait(work, done + i, stage)
                places = [stage * config.depth + block for block in range(config.depth)]
                started = sum(self._start_block(acc_ref, first_row, place) for place in places)
                # This step stays in flight, so the stage that is now free is the one before.
                plgpu.wgmma_wait(started)
                plgpu.barrier_arrive(self.emptied.at[previous], predicate=i > 0)
                return stage, self._next(stage)

            last, following = lax.fori_loop(0, steps, step, (first, first))
            acc = acc_ref[...]
            plgpu.barrier_arrive(self.emptied.at[last], predicate=self._has_steps(work))
            return acc, following

        return pl.run_scoped(run, plgpu.ACC((geometry.consumer_rows, config.tile_n), geometry.sum_dtype))
