"""TF32 products whose a has m contiguous, which wgmma accepts only from registers.

Mosaic GPU feeds no f32 from registers, so the instruction is written out here in PTX.
The interpreter gets a `jnp.dot`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref
from jaxlib.mlir.dialects import llvm

from jaxgemm._pallas.hopper.geometry import SWIZZLE, WGMMA_ROWS
from jaxgemm._pallas.hopper.mosaic import (
    SCALAR,
    Ref,
    Swizzle,
    address_of,
    index,
    ptx,
    rounded_to_tf32,
    thread_position,
)

_WGMMA_K = 8
_SQUARE = SWIZZLE // 4  # a strip of f32 is this long and this wide
# `Layout.WGMMA` with one value in each register, which a loop carries without moving any.
SUMS_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)
# A descriptor's fixed fields: the 128-byte swizzle, and the distance between groups of 8 rows.
_B_FORMAT = 1 << 62 | (8 * SWIZZLE >> 4) << 32


def start_products(
    sums: jax.Array, a_ring: Ref, first_square: jax.Array, b_smem: Ref, ks: range, *, interpret: bool
) -> jax.Array:
    """Starts one group of wgmmas that adds `a[:, ks] @ b[ks]`. Nothing else may use the sums until it ends.

    a is the squares of its ring from `first_square` on, each k by m, and is rounded to TF32. b is n by k.
    """
    rows, cols = sums.shape
    if interpret:
        a = a_ring[pl.ds(first_square, rows // _SQUARE), ks.start : ks.stop].mT.reshape(rows, -1)
        return sums + jnp.dot(lax.reduce_precision(a, 8, 10), b_smem[:, ks.start : ks.stop].T)

    swizzled = plgpu.RefType((Swizzle(SWIZZLE),))

    @plgpu.inline_mgpu(
        arg_types=(SUMS_LAYOUT, swizzled, SCALAR, swizzled),
        return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, SUMS_LAYOUT),
    )
    def start(_: Any, sums: Any, a: Any, first: Any, b: Any) -> Any:
        first = index(first.registers.item())
        fragments = {
            (row, k): _fragment(a, arith.addi(first, index(row // _SQUARE)), k)
            for k in ks[::_WGMMA_K]
            for row in range(0, rows, WGMMA_ROWS)
        }
        i64 = ir.IntegerType.get_signless(64)
        # A descriptor holds 14 bits of the address, in units of 16 bytes.
        address = arith.shrui(address_of(b), mgpu.c(4, i64))
        address = arith.andi(address, mgpu.c(0x3FFF, i64))
        parts = list(sums.registers.reshape(-1, cols // 2))
        ptx("wgmma.fence.sync.aligned;")
        for (row, k), fragment in fragments.items():
            descriptor = arith.addi(address, mgpu.c(_B_FORMAT + k * 4 // 16, i64))
            parts[row // WGMMA_ROWS] = _wgmma(parts[row // WGMMA_ROWS], fragment, descriptor)
        ptx("wgmma.commit_group.sync.aligned;")
        registers = np.stack(parts).reshape(sums.registers.shape)
        return mgpu.FragmentedArray(_registers=registers, _layout=sums.layout, _is_signed=None)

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


def _wgmma(sums: np.ndarray, fragment: Sequence[Any], descriptor: Any) -> np.ndarray:
    count, register = len(sums), sums[0].type

    def names(first: int, count: int) -> str:
        return "{" + ",".join(f"${first + i}" for i in range(count)) + "}"

    # The sums are named twice: as results, and as the inputs that are tied to them.
    results = ptx(
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k8.f32.tf32.tf32 "
        f"{names(0, count)}, {names(2 * count, 4)}, ${2 * count + 4}, 1, 1, 1;",
        ",".join([*["=f"] * count, *map(str, range(count)), *"rrrrl"]),
        [*sums, *fragment, descriptor],
        llvm.StructType.get_literal([register] * count),
    )
    return np.array([llvm.extractvalue(register, results, [i]) for i in range(count)])
