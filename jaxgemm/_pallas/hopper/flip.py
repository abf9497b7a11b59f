"""Transposes f32 blocks of b in shared memory, since wgmma reads f32 only with k contiguous."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector
from jax.extend.mlir.dialects import math as math_dialect

from jaxgemm._pallas.hopper.geometry import SQUARE, SWIZZLE
from jaxgemm._pallas.hopper.mosaic import Ref, Swizzle, index, thread_position

_RUN = 4  # elements in the 16 bytes that the swizzle moves together


def flip_squares(smem: Ref, *, interpret: bool) -> None:
    """Transposes in place each square of a swizzled stack of four, and rounds it to TF32.

    A warp takes a square. Each lane reads a column and writes it as a row, both free of bank conflicts;
    no Pallas layout does that, as it changes the width of the accesses in between.
    """
    if interpret:
        squares = smem[...].reshape(-1, SQUARE, SQUARE)
        smem[...] = lax.reduce_precision(jnp.swapaxes(squares, 1, 2), 8, 10).reshape(smem.shape)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType((Swizzle(SWIZZLE),)),))
    def flip(_: Any, ref: Any) -> None:
        warp, lane = thread_position(SQUARE)
        lane_swizzle = arith.muli(arith.remui(lane, index(8)), index(_RUN))
        top = arith.muli(warp, index(SQUARE))
        column = [
            _rounded(memref.load(ref, [arith.addi(top, index(k)), arith.xori(lane, index(k % 8 * _RUN))]))
            for k in range(SQUARE)
        ]
        mgpu.warpgroup_barrier()
        for k in range(0, SQUARE, _RUN):
            run = vector.from_elements(ir.VectorType.get((_RUN,), ir.F32Type.get()), column[k : k + _RUN])
            vector.store(run, ref, [arith.addi(top, lane), arith.xori(index(k), lane_swizzle)], alignment=16)

    flip(smem)


def _rounded(value: Any) -> Any:
    """Adds half of TF32's last place to a finite value. The tensor cores then drop the low bits."""
    f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
    raised = arith.bitcast(f32, arith.addi(arith.bitcast(i32, value), mgpu.c(1 << 12, i32)))
    finite = arith.cmpf(arith.CmpFPredicate.OLT, math_dialect.absf(value), mgpu.c(float("inf"), f32))
    return arith.select(finite, raised, value)
