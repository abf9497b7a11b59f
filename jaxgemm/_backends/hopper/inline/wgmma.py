"""wgmma written out in PTX, for the operands that Mosaic GPU does not accept."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jaxlib.mlir.dialects import llvm

from jaxgemm._backends.hopper.geometry import SWIZZLE, WGMMA_ROWS
from jaxgemm._backends.hopper.inline.mosaic import address_of, ptx

# `Layout.WGMMA` with one value in each register, which a loop carries without moving any.
SUMS_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)
# A descriptor's fixed fields: the 128-byte swizzle, and the distance between groups of 8 rows.
_FORMAT = 1 << 62 | (8 * SWIZZLE >> 4) << 32
_KINDS = {"f32": "k8.f32.tf32.tf32", "f16": "k16.f32.f16.f16", "bf16": "k16.f32.bf16.bf16"}


def descriptor(smem: Any, offset: int, strip_bytes: int = 0) -> Any:
    """Of the swizzled operand `offset` bytes into `smem`. One with k not contiguous may go on in strips."""
    i64 = ir.IntegerType.get_signless(64)
    # It holds 14 bits of the address, in units of 16 bytes.
    address = arith.andi(arith.shrui(address_of(smem), mgpu.c(4, i64)), mgpu.c(0x3FFF, i64))
    return arith.addi(address, mgpu.c(_FORMAT + (strip_bytes >> 4 << 16) + (offset >> 4), i64))


def start_group(
    sums: Any, element_type: Any, products: Iterable[tuple[int, Any, Any]], transposed: Iterable[bool] = ()
) -> Any:
    """Starts to add each `(first row, a, b)`. Both are descriptors, but an f32 a is a list of registers.

    For 16-bit types, `transposed` says of a and of b whether k is not contiguous.
    """
    flags = ", ".join(str(int(flag)) for flag in (1, 1, 1, *transposed))  # accumulate, and negate neither
    parts = list(sums.registers.reshape(-1, sums.shape[1] // 2))
    ptx("wgmma.fence.sync.aligned;")
    for row, a, b in products:
        parts[row // WGMMA_ROWS] = _wgmma(parts[row // WGMMA_ROWS], _KINDS[str(element_type)], flags, a, b)
    ptx("wgmma.commit_group.sync.aligned;")
    registers = np.stack(parts).reshape(sums.registers.shape)
    return mgpu.FragmentedArray(_registers=registers, _layout=sums.layout, _is_signed=None)


def _wgmma(sums: np.ndarray, kind: str, flags: str, a: Any, b: Any) -> np.ndarray:
    count, register = len(sums), sums[0].type

    def names(first: int, count: int) -> str:
        return "{" + ",".join(f"${first + i}" for i in range(count)) + "}"

    # The sums are named twice: as results, and as the inputs that are tied to them.
    b_name, after = f"${2 * count}", 2 * count + 1
    a_name, a_constraints, a_values = (
        (names(after, 4), "rrrr", a) if isinstance(a, list) else (f"${after}", "l", [a])
    )
    results = ptx(
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}{kind} {names(0, count)}, {a_name}, {b_name}, {flags};",
        ",".join([*["=f"] * count, *map(str, range(count)), "l", *a_constraints]),
        [*sums, b, *a_values],
        llvm.StructType.get_literal([register] * count),
    )
    return np.array([llvm.extractvalue(register, results, [i]) for i in range(count)])
