"""Transposes a swizzled square in shared memory, moving whole 32-bit words however narrow its elements."""

import math
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector

from jaxgemm._backends.hopper.geometry import SWIZZLE
from jaxgemm._backends.hopper.inline.mosaic import THREADS, Ref, Swizzle, element, index, thread_position

_WORDS = SWIZZLE // 4  # in a row, and as many as a warp has lanes


def turn_square(smem: Ref, *, interpret: bool) -> None:
    """A thread turns cells that are one word wide. A warp takes a diagonal, so no two lanes share a bank."""
    if interpret:
        smem[...] = smem[...].T
        return
    width = 4 // smem.dtype.itemsize
    diagonals = _WORDS * _WORDS // THREADS  # for each warp

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType((Swizzle(SWIZZLE),)),))
    def turn(_: Any, square: Any) -> None:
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
                turned = vector.from_elements(word_type, [element(word, line) for word in cell])
                vector.store(turned, flat, place(lane, down, line), alignment=4)

    turn(smem)
