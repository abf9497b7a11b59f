"""Moves a chunk of 16-bit values between wgmma's registers and swizzled shared memory.

Pallas emits the same `ldmatrix` and `stmatrix`, but works out an address for every register in Python, which
takes as long as lowering all the rest of a kernel.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jaxlib.mlir.dialects import llvm

from jaxgemm._backends.hopper.inline.mosaic import Ref, Swizzle, address_of, ptx, read_only

_WGMMA = plgpu.Layout.WGMMA


def load_staged(smem: Ref, transposed: bool, *, interpret: bool) -> jax.Array:
    """`smem[...]`, or its transpose, in wgmma's layout."""
    view = smem.transpose((1, 0)) if transposed else smem
    if interpret or smem.dtype.itemsize != 2:
        return plgpu.load(view, layout=_WGMMA, optimized=False)

    @plgpu.inline_mgpu(
        arg_types=(read_only(Swizzle(2 * smem.shape[1])),),
        return_type=plgpu.ShapeDtypeStruct(view.shape, smem.dtype, _WGMMA),
    )
    def load(_: Any, source: Any) -> Any:
        word, pair = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), source.type.element_type)
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(view.shape), object)
        for form, address, places in _instructions(source, transposed):
            names = ", ".join(f"${i}" for i in range(len(places)))
            words = llvm.StructType.get_literal([word] * len(places))
            loaded = ptx(
                f"ld{form} {{{names}}}, [${len(places)}];", "=r," * len(places) + "r", [address], words
            )
            for i, place in enumerate(places):
                registers.flat[place] = llvm.bitcast(pair, llvm.extractvalue(word, loaded, [i]))
        is_signed = mgpu.utils.is_signed(smem.dtype)
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=is_signed)

    return load(smem)


def stage(smem: Ref, values: jax.Array, transposed: bool, *, interpret: bool) -> None:
    """`smem[...] = values`, or their transpose, from wgmma's layout."""
    if interpret or smem.dtype.itemsize != 2:
        (smem.transpose((1, 0)) if transposed else smem)[...] = values
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType((Swizzle(2 * smem.shape[1]),)), _WGMMA))
    def store(_: Any, target: Any, values: Any) -> None:
        for form, address, places in _instructions(target, transposed):
            names = ", ".join(f"${1 + i}" for i in range(len(places)))
            words = [llvm.bitcast(address.type, values.registers.flat[place]) for place in places]
            ptx(f"st{form} [$0], {{{names}}};", "r" + ",r" * len(places), [address, *words])

    store(smem, values)


def _instructions(smem: Any, transposed: bool) -> Iterator[tuple[str, Any, range]]:
    """For each 16 columns of the values: the instruction's form, a thread's address, and its registers.

    A register is part of an 8 x 8 matrix, and each eight lanes name the rows of one. A warp has the upper and
    the lower matrix of the first 8 columns, and then those of the next.
    """
    (rows, cols), thread = smem.type.shape, mgpu.thread_idx()

    def c(value: int) -> Any:
        return mgpu.c(value, thread.type)

    def bits(first: int, count: int) -> Any:
        return arith.andi(arith.shrui(thread, c(first)), c(2**count - 1))

    # Each is counted in matrices.
    down, across = arith.addi(arith.muli(bits(5, 2), c(2)), bits(3, 1)), bits(4, 1)
    down, across = (across, down) if transposed else (down, across)
    row = arith.addi(arith.muli(down, c(8)), bits(0, 3))
    offset = arith.addi(arith.muli(row, c(2 * cols)), arith.muli(across, c(16)))
    offset = arith.xori(offset, arith.andi(arith.shrui(offset, c(3)), c(2 * cols - 16)))  # the swizzle
    start, width = arith.trunci(thread.type, address_of(smem)), rows if transposed else cols
    for col in range(0, width, 16):
        own = arith.addi(offset, c(2 * cols * col)) if transposed else arith.xori(offset, c(2 * col))
        places = range(col // 4, min(col + 16, width) // 4)
        form = f"matrix.sync.aligned.m8n8.x{len(places)}{'.trans' * transposed}.shared.b16"
        yield form, arith.addi(start, own), places
