"""Transposes that threads do in shared memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector

from jaxgemm._backends.hopper.geometry import SWIZZLE
from jaxgemm._backends.hopper.inline.mosaic import (
    SCALAR,
    THREADS,
    Ref,
    Swizzle,
    address_of,
    below,
    element,
    index,
    ptx,
    read_only,
    rounded_to_tf32,
    thread_position,
    unchecked_if,
)


def load_transposed(smem: Ref, gmem: Ref, k: jax.Array, col: jax.Array, *, interpret: bool) -> None:
    """Fills a stage's K-major blocks from `gmem[k:, col:]`. A thread takes a column; f32 is rounded to TF32.

    That spares a pass over a b that TMA and wgmma cannot take as it is: f32, or rows that are not aligned.
    """
    blocks, cols, block_k = smem.shape
    step_k, run, is_f32 = blocks * block_k, 16 // smem.dtype.itemsize, smem.dtype == jnp.float32
    if interpret:
        window = lax.dynamic_slice(jnp.pad(gmem[...], ((0, step_k), (0, cols))), (k, col), (step_k, cols))
        window = lax.reduce_precision(window, 8, 10) if is_f32 else window
        smem[pl.ds(0, blocks)] = window.reshape(blocks, block_k, cols).mT
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType((Swizzle(SWIZZLE),)), read_only(), SCALAR, SCALAR))
    def load(_: Any, target: Any, source: Any, *position: Any) -> None:
        k, col = (index(x.registers.item()) for x in position)
        _, thread = thread_position(THREADS)
        col = arith.minui(arith.addi(col, thread), index(gmem.shape[1] - 1))  # later ones are dropped
        swizzle = arith.muli(arith.remui(thread, index(8)), index(run))
        element, bits = source.type.element_type, 8 * smem.dtype.itemsize

        start = address_of(mgpu.memref_slice(source, (k, mgpu.ds(col, 1))))
        rows_left = arith.index_cast(ir.IntegerType.get_signless(32), arith.subi(index(gmem.shape[0]), k))

        def read(row: int, checked: bool) -> Any:
            address = arith.addi(start, mgpu.c(row * gmem.shape[1] * bits // 8, start.type))
            text = f"ld.global.nc.b{bits} $0, [$1];"
            if checked:
                text = f"{{ .reg .pred p; setp.gt.s32 p, $2, {row}; mov.b{bits} $0, 0; @p {text} }}"
            constraints = "=&r,l,r" if is_f32 else "=&h,l,r"
            value = ptx(text, constraints, [address, rows_left], ir.IntegerType.get_signless(bits))
            return arith.bitcast(element, value)

        @unchecked_if(below(arith.addi(k, index(step_k - 1)), gmem.shape[0]))
        def copy(checked: bool) -> None:
            # All loads start before any is used, since only their number hides the memory's latency.
            column = [read(i, checked) for i in range(step_k)]
            column = [rounded_to_tf32(x) for x in column] if is_f32 else column
            for i in range(0, step_k, run):
                values = vector.from_elements(ir.VectorType.get((run,), element), column[i : i + run])
                place = [index(i // block_k), thread, arith.xori(index(i % block_k), swizzle)]
                vector.store(values, target, place, alignment=16)

    load(smem, gmem, k, col)


_WORDS = SWIZZLE // 4  # in a row, and as many as a warp has lanes


def transpose_square(smem: Ref, *, interpret: bool) -> None:
    """A thread moves cells one word wide. A warp takes a diagonal, so no two lanes share a bank."""
    if interpret:
        smem[...] = smem[...].T
        return
    width = 4 // smem.dtype.itemsize
    diagonals = _WORDS * _WORDS // THREADS  # for each warp

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType((Swizzle(SWIZZLE),)),))
    def transpose(_: Any, square: Any) -> None:
        flat = mgpu.memref_reshape(square, (math.prod(smem.shape),))
        word_type = ir.VectorType.get((width,), flat.type.element_type)
        warp, lane = thread_position(_WORDS)

        def place(down: Any, across: Any, line: int) -> list[Any]:
            row = arith.addi(arith.muli(down, index(width)), index(line))
            word = arith.xori(across, arith.muli(arith.andi(row, index(7)), index(4)))  # the swizzle
            return [arith.muli(arith.addi(arith.muli(row, index(_WORDS)), word), index(width))]

        first = arith.addi(lane, arith.muli(warp, index(diagonals)))
        downs = [arith.andi(arith.addi(first, index(i)), index(_WORDS - 1)) for i in range(diagonals)]
        cells = [
            [vector.load(word_type, flat, place(down, lane, line), alignment=4) for line in range(width)]
            for down in downs
        ]
        mgpu.utils.warpgroup_barrier()
        for down, cell in zip(downs, cells, strict=True):
            for line in range(width):
                transposed = vector.from_elements(word_type, [element(word, line) for word in cell])
                vector.store(transposed, flat, place(lane, down, line), alignment=4)

    transpose(smem)
