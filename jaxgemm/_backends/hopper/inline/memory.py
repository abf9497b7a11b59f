"""Bounds-checked accesses by ordinary threads, for arrays whose rows TMA cannot address.

Pallas has no masked loads or stores on this backend, so these are written in Mosaic GPU directly.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector

from jaxgemm._backends.hopper.inline.mosaic import (
    READ_ONLY_REF,
    SCALAR,
    THREADS,
    Ref,
    Swizzle,
    address_of,
    below,
    element,
    index,
    store_global,
    thread_position,
    unchecked_if,
)


def store_chunk(
    smem: Ref, gmem: Ref, matrix: jax.Array, row: jax.Array, col: jax.Array, *, interpret: bool
) -> None:
    """Copies a swizzled chunk to `gmem[matrix, row:, col:]`, a warp writing neighbours in one row."""
    rows, cols = smem.shape
    if interpret:  # whose copies have no rule of alignment
        plgpu.copy_smem_to_gmem(smem, gmem.at[matrix, pl.ds(row, rows), pl.ds(col, cols)], commit_group=False)
        return
    itemsize = smem.dtype.itemsize
    swizzle = cols * itemsize

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType((Swizzle(swizzle),)), plgpu.RefType(), SCALAR, SCALAR, SCALAR)
    )
    def store(_: Any, source: Any, target: Any, *position: Any) -> None:
        matrix, row, col = (index(x.registers.item()) for x in position)
        part, j = thread_position(cols)
        # A thread takes whole groups of 8 rows, the period of the swizzle, so its pattern is static.
        share = rows * cols // THREADS
        first = arith.muli(part, index(share))
        values = []
        for i in range(share):
            swizzled = (i * swizzle // 128) % (swizzle // 16) * (16 // itemsize)
            values.append(memref.load(source, [arith.addi(first, index(i)), arith.xori(j, index(swizzled))]))
        row, col = arith.addi(row, first), arith.addi(col, j)

        start, pitch = _address(target, matrix, row, col), gmem.shape[2] * itemsize
        inside = arith.andi(below(col, gmem.shape[2]), below(row, gmem.shape[1]))
        for i, value in enumerate(values):
            if i and i == gmem.shape[1] % share:  # the one place where a thread's rows can end
                inside = arith.andi(inside, below(arith.addi(row, index(i)), gmem.shape[1]))
            store_global(value, start, i * pitch, inside)

    store(smem, gmem, matrix, row, col)


def store_transposed(
    values: jax.Array, gmem: Ref, matrix: jax.Array, row: jax.Array, col: jax.Array, *, interpreter_smem: Ref
) -> None:
    """`gmem[matrix, row:, col:] = values.T` from wgmma's layout, where eight lanes fill a sector of f32."""
    cols, rows = values.shape
    if interpreter_smem is not None:
        interpreter_smem[...] = values.T
        plgpu.commit_smem()
        store_chunk(interpreter_smem, gmem, matrix, row, col, interpret=True)
        plgpu.commit_smem_to_gmem_group()
        plgpu.wait_smem_to_gmem(0)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA, plgpu.RefType(), SCALAR, SCALAR, SCALAR))
    def store(_: Any, values: Any, target: Any, *position: Any) -> None:
        matrix, row, col = (index(x.registers.item()) for x in position)
        last = arith.addi(row, index(rows - 1)), arith.addi(col, index(cols - 1))
        quad, pair = thread_position(4)
        # Each warp has 16 rows of the values, and a thread has two of them, 8 apart.
        col = arith.addi(col, arith.addi(quad, arith.andi(quad, index(24))))
        row = arith.addi(row, arith.muli(pair, index(2)))
        start = _address(target, matrix, row, col)

        @unchecked_if(arith.andi(*map(below, last, gmem.shape[1:])))
        def store_all(checked: bool) -> None:
            for (eighth, half), register in np.ndenumerate(values.registers.reshape(-1, 2)):
                for i in range(2):
                    down, across = 8 * eighth + i, 8 * half
                    where = arith.addi(row, index(down)), arith.addi(col, index(across))
                    if checked:
                        offset = (down * gmem.shape[2] + across) * gmem.dtype.itemsize
                        inside = arith.andi(*map(below, where, gmem.shape[1:]))
                        store_global(element(register, i), start, offset, inside)
                    else:
                        memref.store(element(register, i), target, [matrix, *where])

    store(values, gmem, matrix, row, col)


def gather(ref: Ref, offsets: jax.Array, layout: Any, *, interpret: bool) -> jax.Array:
    """`ref[offsets]` for offsets in bounds. Those of one register are consecutive and aligned."""
    if interpret:
        return ref[...].at[offsets].get(mode="fill", wrap_negative_indices=False)

    @plgpu.inline_mgpu(
        arg_types=(READ_ONLY_REF, layout),
        return_type=plgpu.ShapeDtypeStruct(offsets.shape, ref.dtype, layout),
    )
    def load(_: Any, source: Any, offsets: Any) -> Any:
        values = np.empty_like(offsets.registers)
        for i, offset in np.ndenumerate(offsets.registers):
            register = ir.VectorType.get(offset.type.shape, source.type.element_type)
            values[i] = vector.load(register, source, [index(element(offset, 0))], alignment=_bytes(register))
        return mgpu.FragmentedArray(
            _registers=values, _layout=offsets.layout, _is_signed=mgpu.utils.is_signed(ref.dtype)
        )

    return load(ref, offsets)


def scatter(
    ref: Ref, offsets: jax.Array, values: jax.Array, layout: Any, *, interpret: bool, skips: bool = True
) -> None:
    """`ref[offsets] = values`, but for negative offsets if it `skips`. Registers are as for `gather`."""
    if interpret:
        width = values.size // THREADS // math.prod(layout.to_mgpu().registers_shape(values.shape))
        starts, registers = offsets.reshape(-1, width)[:, 0], values.reshape(-1, width)

        @pl.loop(0, starts.size)
        def _(i: jax.Array) -> None:
            @pl.when(starts[i] >= 0)
            def _() -> None:
                ref[pl.ds(starts[i], width)] = registers[i]

        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def store(_: Any, target: Any, offsets: Any, values: Any) -> None:
        for offset, value in zip(offsets.registers.flat, values.registers.flat, strict=True):
            start = index(element(offset, 0))
            if skips:
                store_global(value, _address(target, start), 0, below(start, ref.shape[0]))
            else:
                vector.store(value, target, [start], alignment=_bytes(value.type))

    store(ref, offsets, values)


def fill(smem: Ref, offsets: jax.Array, values: jax.Array, layout: Any, *, interpret: bool) -> None:
    """`scatter` to a warpgroup's own memory, with all offsets in bounds."""
    if interpret:  # far faster than one store for each register
        smem[...] = smem[...].at[offsets].set(values)
    else:
        scatter(smem, offsets, values, layout, interpret=False, skips=False)


def _address(gmem: Any, *position: Any) -> Any:
    """Of an element, which need not be in bounds."""
    strides, _ = gmem.type.get_strides_and_offset()
    address, itemsize = address_of(gmem), mgpu.bytewidth(gmem.type.element_type)
    for i, stride in zip(position, strides, strict=True):
        address = arith.addi(address, arith.index_cast(address.type, arith.muli(i, index(stride * itemsize))))
    return address


def _bytes(register: Any) -> int:
    return register.shape[0] * mgpu.bytewidth(register.element_type)


def patch_layout(lanes: tuple[int, int], width: int) -> Any:
    """A warp holds `lanes` registers of `width` neighbours in a row; the four warps are stacked."""
    rows, cols = lanes[0], lanes[1] * width
    if rows == 1:  # Mosaic accepts only the shortest spelling of a layout.
        return plgpu.Layout.TILED(
            plgpu.Tiling(((4, cols), (width,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
        )
    tiling = plgpu.Tiling(((4 * rows, cols), (rows, cols), (width,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
