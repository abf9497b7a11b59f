"""The Hopper product: a persistent kernel of one producer warpgroup and up to three consumers."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.geometry import Geometry
from jaxgemm._backends.hopper.inline.mosaic import Ref
from jaxgemm._backends.hopper.kernels import epilogue, pipeline
from jaxgemm._backends.hopper.kernels.arithmetic import Arithmetic
from jaxgemm._backends.hopper.kernels.launch import launch
from jaxgemm._backends.hopper.kernels.operands import epilogue_operands, factors
from jaxgemm._backends.hopper.kernels.schedule import (
    CLUSTER_M,
    CLUSTER_N,
    GRID_AXIS,
    WARPGROUP_AXIS,
    Schedule,
)
from jaxgemm._backends.hopper.kernels.splits import finish_splits
from jaxgemm._core.problem import Operands


def gemm(geometry: Geometry, operands: Operands, *, cores: int, interpret: bool = False) -> list[jax.Array]:
    problem, config = geometry.posed, geometry.config
    clusters = geometry.clusters(cores)
    arithmetic = Arithmetic.of(problem.program if config.splits == 1 else None, problem.out_dtype)
    share_registers = geometry.consumers > 1 and not interpret

    def jaxgemm_gemm(
        a_gmem: Ref,
        b_gmem: Ref,
        extras: dict[str, Ref],
        *results_gmem: Ref,
        ring: dict[str, Ref],
        staging: dict[str, Ref],
    ) -> None:
        warpgroup = lax.axis_index(WARPGROUP_AXIS)
        schedule = Schedule(geometry, clusters)
        main_loop = pipeline.Pipeline(geometry, interpret, **ring)

        def produce() -> None:
            if share_registers:
                plgpu.set_max_registers(geometry.producer_registers, action="decrease")
            main_loop.produce(schedule, a_gmem, b_gmem)

        def consume() -> None:
            if share_registers:
                plgpu.set_max_registers(geometry.consumer_registers, action="increase")
            output = epilogue.Epilogue(
                geometry,
                arithmetic,
                warpgroup,
                results_gmem=results_gmem,
                interpret=interpret,
                **extras,
                **staging,
            )
            # In ping-pong, one consumer's epilogue overlaps the other's main loop.
            first_turn, stride = (warpgroup, 2) if config.ping_pong else (jnp.int32(0), 1)
            first_row = 0 if config.ping_pong else warpgroup * geometry.consumer_rows

            @pl.loop(first_turn, schedule.turns, step=stride)
            def _(turn: jax.Array) -> None:
                tile = schedule.tile(turn)
                tile = tile._replace(row=tile.row + first_row)
                scalars = output.prefetch(tile)
                output.finish(tile, main_loop.multiply(turn, first_row), scalars)

            plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

        lax.cond(warpgroup >= geometry.consumers, produce, consume)

    shape = (problem.batch_size * config.splits, problem.m, problem.n)
    results = launch(
        jaxgemm_gemm,
        *factors(geometry, operands, cores=cores, interpret=interpret),
        epilogue_operands(geometry, operands),
        out_type=[jax.ShapeDtypeStruct(shape, dtype) for dtype in geometry.result_dtypes],
        scratch_types={
            "ring": pipeline.scratch_types(geometry, interpret),
            "staging": epilogue.scratch_types(geometry, interpret),
        },
        grid=(clusters,),
        grid_names=(GRID_AXIS,),
        cluster=(config.cluster_m, config.cluster_n),
        cluster_names=(CLUSTER_M, CLUSTER_N),
        num_threads=geometry.consumers + 1,
        thread_name=WARPGROUP_AXIS,
        approximate=arithmetic.approximate,
        interpret=interpret,
    )
    if config.splits > 1:
        return finish_splits(problem, results[0], operands)
    return [result.reshape(problem.out_shape) for result in results]
