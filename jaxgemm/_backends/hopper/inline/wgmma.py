"""wgmma written out in PTX, for the operands that Mosaic GPU does not accept."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref
from jaxlib.mlir.dialects import llvm

from jaxgemm._backends.hopper.geometry import SWIZZLE, WGMMA_ROWS
from jaxgemm._backends.hopper.inline.mosaic import (
    Ref,
    Swizzle,
    address_of,
    index,
    ptx,
    rounded_to_tf32,
    thread_position,
)

# `Layout.WGMMA` with one value in each register, which a loop carries without moving any.
ACC_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)
# A descriptor's fixed fields: the 128-byte swizzle, and the distance between groups of 8 rows.
_FORMAT = 1 << 62 | (8 * SWIZZLE >> 4) << 32
_KINDS = {"f32": "k8.f32.tf32.tf32", "f16": "k16.f32.f16.f16", "bf16": "k16.f32.bf16.bf16"}


def _descriptor(smem: Any, offset: int, strip_bytes: int = 0) -> Any:
    """Of the swizzled operand `offset` bytes into `smem`. One with k not contiguous may go on in strips."""
    i64 = ir.IntegerType.get_signless(64)
    # It holds 14 bits of the address, in units of 16 bytes.
    address = arith.andi(arith.shrui(address_of(smem), mgpu.c(4, i64)), mgpu.c(0x3FFF, i64))
    return arith.addi(address, mgpu.c(_FORMAT + (strip_bytes >> 4 << 16) + (offset >> 4), i64))


def _start_group(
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
        ",".join(
            [
                *["=f" if isinstance(register, ir.FloatType) else "=r"] * count,
                *map(str, range(count)),
                "l",
                *a_constraints,
            ]
        ),
        [*sums, b, *a_values],
        llvm.StructType.get_literal([register] * count),
    )
    return np.array([llvm.extractvalue(register, results, [i]) for i in range(count)])


_TF32_K = 8
_SQUARE = SWIZZLE // 4  # a strip of f32 is this long and this wide


def start_from_registers(
    sums: jax.Array, a_smem: Ref, b_smem: Ref, ks: range, *, interpret: bool
) -> jax.Array:
    """Starts one group of wgmmas that adds `a[:, ks] @ b[ks]`. Nothing else may use the sums until it ends.

    a is m by k, or squares that are each k by m, and is rounded to TF32. b is n by k. wgmma would truncate an
    f32 a in shared memory, and takes none there that is M-major. Mosaic GPU feeds it none from registers.
    """
    (rows, cols), in_squares = sums.shape, len(a_smem.shape) == 3
    if interpret:
        a = a_smem[...].mT.reshape(rows, -1) if in_squares else a_smem[...]
        rounded = lax.reduce_precision(a[:, ks.start : ks.stop], 8, 10)
        return sums + jnp.dot(rounded, b_smem[:cols, ks.start : ks.stop].T)

    swizzled = plgpu.RefType((Swizzle(SWIZZLE),))

    @plgpu.inline_mgpu(
        arg_types=(ACC_LAYOUT, swizzled, swizzled),
        return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, ACC_LAYOUT),
    )
    def start(_: Any, sums: Any, a: Any, b: Any) -> Any:
        load, word = _from_squares if in_squares else _from_rows, ir.IntegerType.get_signless(32)
        products = [
            (row, [arith.bitcast(word, rounded_to_tf32(x)) for x in load(a, row, k)], _descriptor(b, 4 * k))
            for k in ks[::_TF32_K]
            for row in range(0, rows, WGMMA_ROWS)
        ]
        return _start_group(sums, b.type.element_type, products)

    return start(sums, a_smem, b_smem)


def _fragment_position() -> tuple[Any, Any, Any]:
    """A thread's part of 64 x 8 is rows g and g + 8 of its warp's 16, in column t, then in column t + 4."""
    quad, t = thread_position(4)
    return arith.divui(quad, index(8)), arith.remui(quad, index(8)), t


def _from_rows(a: Any, first_row: int, k: int) -> list[Any]:
    warp, g, t = _fragment_position()
    row = arith.addi(arith.muli(warp, index(16)), g)
    columns = (arith.xori(arith.addi(t, index(k + right)), arith.muli(g, index(4))) for right in (0, 4))
    return [memref.load(a, [arith.addi(row, index(first_row + down)), x]) for x in columns for down in (0, 8)]


def _from_squares(a: Any, first_row: int, k: int) -> list[Any]:
    warp, g, t = _fragment_position()
    square = arith.addi(index(first_row // _SQUARE), arith.divui(warp, index(2)))
    row = arith.addi(arith.muli(arith.remui(warp, index(2)), index(16)), g)
    # Lanes with g from 4 on read the two columns in the other order, or banks would conflict.
    early = arith.addi(t, arith.andi(g, index(4)))
    late = arith.xori(early, index(4))
    in_order = arith.cmpi(arith.CmpIPredicate.eq, early, t)

    def load(column: Any, down: int) -> Any:
        place = arith.xori(arith.addi(row, index(down)), arith.muli(column, index(4)))
        return memref.load(a, [square, arith.addi(column, index(k)), place])

    pairs = [(load(early, down), load(late, down)) for down in (0, 8)]
    return [arith.select(in_order, *pair[::step]) for step in (1, -1) for pair in pairs]


_HALF_K = 16
_SIDE = SWIZZLE // 2  # a strip is this long and this wide


def start_on_strips(sums: jax.Array, a_smem: Ref, b_smem: Ref, *, interpret: bool) -> jax.Array:
    """As `start_from_registers`, for a 16-bit N-major b in strips one swizzle wide. a is alike, or m by k.

    Mosaic GPU multiplies only whole strips, laid out as a padded b gives them.
    """
    (rows, cols), a_in_strips = sums.shape, len(a_smem.shape) == 3
    if interpret:
        a, b = (x[...].mT.reshape(-1, _SIDE) if len(x.shape) == 3 else x[...] for x in (a_smem, b_smem))
        return sums + jnp.dot(a, b[:cols].T, preferred_element_type=jnp.float32)

    swizzled = plgpu.RefType((Swizzle(SWIZZLE),))

    @plgpu.inline_mgpu(
        arg_types=(ACC_LAYOUT, swizzled, swizzled),
        return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, ACC_LAYOUT),
    )
    def start(_: Any, sums: Any, a: Any, b: Any) -> Any:
        a_step = SWIZZLE if a_in_strips else 2  # bytes, along k
        products = [
            (row, _descriptor(a, row * SWIZZLE + k * a_step), _descriptor(b, k * SWIZZLE, _SIDE * SWIZZLE))
            for k in range(0, _SIDE, _HALF_K)
            for row in range(0, rows, WGMMA_ROWS)
        ]
        return _start_group(sums, b.type.element_type, products, transposed=(a_in_strips, True))

    return start(sums, a_smem, b_smem)


_BYTE_K = 32
_BYTE_KINDS = {"int8": "s8", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def start_afresh(sums: jax.Array, a_smem: Ref, b_smem: Ref, *, interpret: bool) -> jax.Array:
    """Starts to overwrite 64 rows of sums with `a @ b.T`, for one block of 8-bit operands.

    Mosaic GPU only accumulates. The zeros that it needs cost instructions, and a second set of registers.
    """
    if interpret:
        a, b = (x[...].astype(sums.dtype) for x in (a_smem, b_smem))
        return jnp.dot(a, b[: sums.shape[1]].T)

    is_integer, swizzled = sums.dtype == np.int32, plgpu.RefType((Swizzle(SWIZZLE),))
    types = "s32" if is_integer else "f32", *(_BYTE_KINDS[x.dtype.name] for x in (a_smem, b_smem))

    @plgpu.inline_mgpu(
        arg_types=(ACC_LAYOUT, swizzled, swizzled),
        return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, ACC_LAYOUT),
    )
    def start(_: Any, sums: Any, a: Any, b: Any) -> Any:
        registers = sums.registers.reshape(-1)
        ptx("wgmma.fence.sync.aligned;")
        for k in range(0, SWIZZLE, _BYTE_K):
            flags = str(int(k > 0)) + ("" if is_integer else ", 1, 1")
            kind = ".".join((f"k{_BYTE_K}", *types))
            registers = _wgmma(registers, kind, flags, _descriptor(a, k), _descriptor(b, k))
        ptx("wgmma.commit_group.sync.aligned;")
        registers = registers.reshape(sums.registers.shape)
        return mgpu.FragmentedArray(_registers=registers, _layout=sums.layout, _is_signed=sums.is_signed)

    return start(sums, a_smem, b_smem)
