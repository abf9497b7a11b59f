"""The main loop: a producer warpgroup fills a ring of stages by TMA, and consumers multiply them by wgmma."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._pallas.hopper import exact
from jaxgemm._pallas.hopper.flip import flip_squares
from jaxgemm._pallas.hopper.geometry import SQUARE, SWIZZLE, WGMMA_ROWS, Geometry
from jaxgemm._pallas.hopper.mosaic import Ref, RefUnion, Swizzle, Tiles
from jaxgemm._pallas.hopper.schedule import CLUSTER_AXIS, Schedule, Tile, divide, matrix_index


def _ring(geometry: Geometry, lines: int, strips: int, k_minor: bool, interpret: bool) -> Any:
    """One operand's blocks, as a pair of views: for TMA to write and for wgmma to read."""
    swizzle = Swizzle(SWIZZLE)
    tiling = Tiles((8, geometry.block_k))
    block = (lines, geometry.block_k) if k_minor else (geometry.block_k, lines // strips)
    shape = (geometry.stages * geometry.config.depth * strips, *block)
    tiled = plgpu.SMEM(shape, geometry.dtype, transforms=(tiling, swizzle))
    if interpret or block[1] > geometry.block_k:  # The interpreter gives each view its own memory.
        return [tiled]
    # One swizzle wide, a block has the same bytes tiled or not, and an untiled copy takes any array size.
    return RefUnion(plgpu.SMEM(shape, geometry.dtype, transforms=(swizzle,)), tiled)


def scratch_types(geometry: Geometry, interpret: bool) -> dict[str, Any]:
    config = geometry.config
    # A waiter must see every phase of a barrier, so consumers that take turns need a set each.
    sets = 2 if config.ping_pong else 1
    copies = (geometry.a_strips + (config.tile_n // SQUARE if geometry.flips_b else 1)) * config.depth
    types = {
        "a_ring": _ring(geometry, config.tile_m, geometry.a_strips, geometry.a_k_minor, interpret),
        "b_ring": _ring(geometry, config.tile_n, 1, geometry.b_k_minor, interpret),
        "filled": plgpu.Barrier(
            num_arrivals=1 if geometry.flips_b else copies, num_barriers=sets * geometry.stages
        ),
        "emptied": plgpu.ClusterBarrier(
            collective_axes=(CLUSTER_AXIS,),
            num_arrivals=geometry.consumers_per_tile,
            num_barriers=geometry.stages,
        ),
    }
    if geometry.flips_b:
        types["landed"] = plgpu.Barrier(num_arrivals=copies, num_barriers=geometry.stages)
    return types


class Pipeline:
    """Steps are numbered through all of a block's turns; step s uses stage `s % stages`.

    A stage is `filled`, then `emptied`. If b must be flipped, it has only `landed` until that is done.
    """

    def __init__(
        self, geometry: Geometry, a_ring: Ref, b_ring: Ref, filled: Ref, emptied: Ref, landed: Ref = None
    ) -> None:
        self.geometry, self.filled, self.emptied, self.landed = geometry, filled, emptied, landed
        views = list(a_ring), list(b_ring)
        self.destinations, self.sources = [view[0] for view in views], [view[-1] for view in views]
        self.steps_per_tile = geometry.steps

    def _filled(self, turn: jax.Array, stage: jax.Array) -> Ref:
        if self.geometry.config.ping_pong:
            return self.filled.at[(turn & 1) * self.geometry.stages + stage]
        return self.filled.at[stage]

    def _next(self, stage: jax.Array) -> jax.Array:
        """Counted along, because the compiler turns `step % stages` into 64-bit loop state, which spills."""
        return jnp.where(stage == self.geometry.stages - 1, 0, stage + 1)

    def produce(self, schedule: Schedule, a_gmem: Ref, b_gmem: Ref) -> None:
        geometry, problem = self.geometry, self.geometry.problem

        def load_tile(turn: jax.Array, stage: jax.Array) -> jax.Array:
            tile = schedule.tile(turn)
            a_index = matrix_index(tile.batch, problem.batch, problem.a_batch)
            b_index = matrix_index(tile.batch, problem.batch, problem.b_batch)
            first_k_step = tile.split * (geometry.segments * geometry.segment_steps)

            def load_step(i: jax.Array, stage: jax.Array) -> jax.Array:
                k_step, a, b = i, a_index, b_index
                if geometry.exact:
                    k_step, a_plane, b_plane = exact.locate(i, geometry.segment_steps)
                    a, b = a * exact.PLANES + a_plane, b * exact.PLANES + b_plane
                in_use = turn * self.steps_per_tile + i >= geometry.stages
                pl.when(in_use)(lambda: plgpu.barrier_wait(self.emptied.at[stage]))
                k = (first_k_step + k_step) * geometry.step_k
                done = self.landed.at[stage] if geometry.flips_b else self._filled(turn, stage)
                self._load(a_gmem.at[a], b_gmem.at[b], tile, k, stage, done)
                return self._next(stage)

            return lax.fori_loop(0, self.steps_per_tile, load_step, stage)

        lax.fori_loop(0, schedule.turns, load_tile, jnp.int32(0))

        # The other block of a cluster signals this one, which therefore must outlive its last stages.
        @pl.loop(0, jnp.minimum(schedule.turns * self.steps_per_tile, geometry.stages))
        def _(stage: jax.Array) -> None:
            plgpu.barrier_wait(self.emptied.at[stage])

    def _load(self, a_gmem: Ref, b_gmem: Ref, tile: Tile, k: jax.Array, stage: jax.Array, done: Ref) -> None:
        geometry, config = self.geometry, self.geometry.config
        rows, cols = geometry.loaded_rows // geometry.a_strips, pl.ds(tile.col, config.tile_n)
        a_ring, b_ring = self.destinations
        for block in range(config.depth):
            ks = pl.ds(k + block * geometry.block_k, geometry.block_k)
            place = stage * config.depth + block
            for strip in range(geometry.a_strips):
                lines = pl.ds(tile.row + strip * rows, rows)
                a_smem = a_ring.at[place * geometry.a_strips + strip]
                plgpu.copy_gmem_to_smem(
                    a_gmem.at[lines, ks] if geometry.a_k_minor else a_gmem.at[ks, lines],
                    a_smem.at[:rows] if geometry.a_k_minor else a_smem,
                    done,
                    collective_axes=CLUSTER_AXIS if config.cluster_n > 1 else None,
                )
            b_smem = b_ring.at[place]
            if geometry.flips_b:
                copies = [
                    (b_gmem.at[ks, pl.ds(tile.col + j, SQUARE)], b_smem.at[j : j + SQUARE])
                    for j in range(0, config.tile_n, SQUARE)
                ]
            else:
                copies = [(b_gmem.at[cols, ks] if geometry.b_k_minor else b_gmem.at[ks, cols], b_smem)]
            for source, destination in copies:
                plgpu.copy_gmem_to_smem(
                    source, destination, done, collective_axes=CLUSTER_AXIS if config.cluster_m > 1 else None
                )

    def flip(self, schedule: Schedule, *, interpret: bool) -> None:
        depth = self.geometry.config.depth

        def flip_tile(turn: jax.Array, stage: jax.Array) -> jax.Array:
            def flip_step(_: jax.Array, stage: jax.Array) -> jax.Array:
                plgpu.barrier_wait(self.landed.at[stage])
                for block in range(depth):
                    flip_squares(self.destinations[1].at[stage * depth + block], interpret=interpret)
                plgpu.commit_smem()
                plgpu.barrier_arrive(self._filled(turn, stage))
                return self._next(stage)

            return lax.fori_loop(0, self.steps_per_tile, flip_step, stage)

        lax.fori_loop(0, schedule.turns, flip_tile, jnp.int32(0))

    def multiply(self, turn: jax.Array, first_row: jax.Array | int) -> jax.Array:
        """The f32 sums of a consumer's rows of the tile of this turn."""
        geometry = self.geometry
        _, stage = divide(turn * (self.steps_per_tile % geometry.stages), geometry.stages)
        if not geometry.exact:
            return self._sum_run(turn, first_row, stage, self.steps_per_tile)[0]

        def add_segment(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            total, stage = state
            for term in exact.TERMS:
                steps = len(term.pairs) * geometry.segment_steps
                sums, stage = self._sum_run(turn, first_row, stage, steps)
                updated = total + sums * term.scale
                if term.scale != 1:
                    # An infinite operand makes these sums NaN, while the leading term has the right answer.
                    updated = jnp.where(jnp.abs(sums) < jnp.inf, updated, total)
                # Without the barrier the compiler delays the addition, and all three sums stay in registers.
                total = lax.optimization_barrier(updated)
            return total, stage

        zeros = jnp.zeros((geometry.consumer_rows, geometry.config.tile_n), jnp.float32)
        zeros = plgpu.layout_cast(zeros, plgpu.Layout.WGMMA)
        return lax.fori_loop(0, geometry.segments, add_segment, (zeros, stage))[0]

    def _start_block(self, acc_ref: Ref, first_row: jax.Array | int, place: jax.Array) -> int:
        """Starts to multiply the blocks at one place in the rings. Returns how many wgmmas that takes."""
        geometry, (a_ring, b_ring) = self.geometry, self.sources
        b = b_ring.at[place].transpose((1, 0)) if geometry.b_k_minor else b_ring.at[place]
        if geometry.a_k_minor:
            plgpu.wgmma(acc_ref, a_ring.at[place].at[pl.ds(first_row, geometry.consumer_rows)], b)
            return 1
        first_strip = place * geometry.a_strips + divide(jnp.int32(first_row), WGMMA_ROWS)[0]
        strips = geometry.consumer_rows // WGMMA_ROWS
        for strip in range(strips):
            sums = acc_ref.at[pl.ds(strip * WGMMA_ROWS, WGMMA_ROWS), :]
            plgpu.wgmma(sums, a_ring.at[first_strip + strip].transpose((1, 0)), b)
        return strips

    def _sum_run(
        self, turn: jax.Array, first_row: jax.Array | int, first: jax.Array, steps: int
    ) -> tuple[jax.Array, jax.Array]:
        """Multiplies `steps` stages from `first` on. Returns the sums and the stage that follows."""
        geometry, config = self.geometry, self.geometry.config

        def run(acc_ref: Ref) -> tuple[jax.Array, jax.Array]:
            def step(i: jax.Array, stages: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                previous, stage = stages
                plgpu.barrier_wait(self._filled(turn, stage))
                places = [stage * config.depth + block for block in range(config.depth)]
                started = sum(self._start_block(acc_ref, first_row, place) for place in places)
                # This step stays in flight, so the stage that is now free is the one before.
                plgpu.wgmma_wait(started)
                plgpu.barrier_arrive(self.emptied.at[previous], predicate=i > 0)
                return stage, self._next(stage)

            last, following = lax.fori_loop(0, steps, step, (first, first))
            sums = acc_ref[...]
            plgpu.barrier_arrive(self.emptied.at[last])
            return sums, following

        return pl.run_scoped(run, plgpu.ACC((geometry.consumer_rows, config.tile_n), jnp.float32))
