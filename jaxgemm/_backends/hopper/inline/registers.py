"""TF32 products whose a has m contiguous, which wgmma accepts only from registers.

Mosaic GPU feeds no f32 from registers, so this is inline code. The interpreter gets a `jnp.dot`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref

from jaxgemm._backends.hopper.geometry import SWIZZLE, WGMMA_ROWS
from jaxgemm._backends.hopper.inline.mosaic import (
    SCALAR,
    Ref,
    Swizzle,
    index,
    rounded_to_tf32,
    thread_position,
)
from jaxgemm._backends.hopper.inline.wgmma import SUMS_LAYOUT, descriptor, start_group

_WGMMA_K = 8
_SQUARE = SWIZZLE // 4  # a strip of f32 is this long and this wide


def start_products(
    sums: jax.Array, a_ring: Ref, first_square: jax.Array, b_smem: Ref, ks: range, *, interpret: bool
) -> jax.Array:
    """Starts one group of wgmmas that adds `a[:, ks] @ b[ks]`. Nothing else may use the sums until it ends.

    a is the squares of its ring from `first_square` on, each k by m, and is rounded to TF32. b is n by k.
    """
    rows, cols = sums.shape
    if interpret:
        a = a_ring[pl.ds(first_square, rows // _SQUARE), ks.start : ks.stop].mT.reshape(rows, -1)
        return sums + jnp.dot(lax.reduce_precision(a, 8, 10), b_smem[:cols, ks.start : ks.stop].T)

    swizzled = plgpu.RefType((Swizzle(SWIZZLE),))

    @plgpu.inline_mgpu(
        arg_types=(SUMS_LAYOUT, swizzled, SCALAR, swizzled),
        return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, SUMS_LAYOUT),
    )
    def start(_: Any, sums: Any, a: Any, first: Any, b: Any) -> Any:
        first = index(first.registers.item())
        products = [
            (row, _fragment(a, arith.addi(first, index(row // _SQUARE)), k), descriptor(b, 4 * k))
            for k in ks[::_WGMMA_K]
            for row in range(0, rows, WGMMA_ROWS)
        ]
        return start_group(sums, b.type.element_type, products)

    return start(sums, a_ring, first_square, b_smem)


def _fragment(a: Any, square: Any, k: int) -> list[Any]:
    """A thread's part of 64 x 8: rows g and g + 8 of its warp's 16, in column t, then in column t + 4."""
    quad, t = thread_position(4)
    warp, g = arith.divui(quad, index(8)), arith.remui(quad, index(8))
    square = arith.addi(square, arith.divui(warp, index(2)))
    row = arith.addi(arith.muli(arith.remui(warp, index(2)), index(16)), g)
    # Lanes with g from 4 on read the two columns in the other order, or banks would conflict.
    early = arith.addi(t, arith.andi(g, index(4)))
    late = arith.xori(early, index(4))
    in_order = arith.cmpi(arith.CmpIPredicate.eq, early, t)

    def load(column: Any, down: int) -> Any:
        place = arith.xori(arith.addi(row, index(down)), arith.muli(column, index(4)))
        return memref.load(a, [square, arith.addi(column, index(k)), place])

    pairs = [(load(early, down), load(late, down)) for down in (0, 8)]
    values = [arith.select(in_order, *pair[::step]) for step in (1, -1) for pair in pairs]
    return [arith.bitcast(ir.IntegerType.get_signless(32), rounded_to_tf32(x)) for x in values]
