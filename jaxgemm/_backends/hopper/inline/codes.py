"""Quantized weights on their way from shared memory into wgmma's layout, and the scales that they meet.

There, lane `4 g + t` of a warp has rows g and g + 8 of the warp's 16, and columns 2 t and 2 t + 1 of each 8.
Where k is not contiguous, those two rows take neighbouring lines, whose codes come in one load.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import llvm

from jaxgemm._backends.hopper.geometry import WGMMA_ROWS
from jaxgemm._backends.hopper.inline import pairs
from jaxgemm._backends.hopper.inline.mosaic import (
    PER_THREAD,
    THREADS,
    Ref,
    Swizzle,
    address_of,
    element,
    ptx,
    read_only,
)
from jaxgemm._backends.hopper.inline.wgmma import ACC_LAYOUT
from jaxgemm._core.blocks import INT4, INT8
from jaxgemm._core.formats import look_up, select_by_bits
from jaxgemm._core.problem import F32, INT32

_WGMMA = plgpu.Layout.WGMMA


def _word(value: int) -> Any:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def _thread_bits(first: int, count: int) -> Any:
    return arith.andi(arith.shrui(mgpu.thread_idx(), _word(first)), _word(2**count - 1))


def _shared_address(smem: Any, offset: Any) -> Any:
    return arith.addi(arith.trunci(offset.type, address_of(smem)), offset)


def _matrix_type(cols: int, dtype: np.dtype) -> Any:
    return plgpu.ShapeDtypeStruct((WGMMA_ROWS, cols), dtype, _WGMMA)


def _matrix(words: Iterable[Any], dtype: np.dtype) -> Any:
    """Of 16-bit floats. Each 8 columns are two words: in row g, and in row g + 8."""
    pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))
    registers = np.array([llvm.bitcast(pair, x) for x in words])
    shape = mgpu.WGMMA_LAYOUT.registers_shape((WGMMA_ROWS, 4 * len(registers)))
    return mgpu.FragmentedArray(
        _registers=registers.reshape(shape), _layout=mgpu.WGMMA_LAYOUT, _is_signed=None
    )


def _words(x: Any) -> list[Any]:
    return [llvm.bitcast(ir.IntegerType.get_signless(32), pair) for pair in x.registers.flat]


def line_in(row: Any) -> Any:
    """Which line such a row takes."""
    return row & -16 | (row & 7) << 1 | row >> 3 & 1


def in_order_of_lines(sums: jax.Array, *, interpret: bool) -> jax.Array:
    """Of 64 rows that have taken their lines so."""
    if interpret:
        return sums.reshape(4, 2, 8, -1).swapaxes(1, 2).reshape(sums.shape)

    @plgpu.inline_mgpu(
        arg_types=(ACC_LAYOUT,), return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, ACC_LAYOUT)
    )
    def exchange(_: Any, given: Any) -> Any:
        def swapped_if(bit: int, x: Any, y: Any) -> tuple[Any, Any]:
            is_set = arith.trunci(ir.IntegerType.get_signless(1), _thread_bits(bit, 1))
            return arith.select(is_set, y, x), arith.select(is_set, x, y)

        # Each lane has one line for an even g and one for an odd g, and each shuffle takes one of them.
        lane = arith.ori(arith.shli(_thread_bits(3, 2), _word(2)), _thread_bits(0, 2))
        sources = swapped_if(2, lane, arith.ori(lane, _word(16)))
        registers = given.registers.reshape(-1, 2, 2).copy()
        for eighth, i in np.ndindex(len(registers), 2):
            sent = swapped_if(4, *(llvm.bitcast(lane.type, x) for x in registers[eighth, :, i]))
            received = swapped_if(2, *map(_from_lane, sent, sources))
            registers[eighth, :, i] = [llvm.bitcast(registers[0, 0, 0].type, x) for x in received]
        return mgpu.FragmentedArray(
            _registers=registers.reshape(given.registers.shape), _layout=given.layout, _is_signed=None
        )

    return plgpu.layout_cast(exchange(plgpu.layout_cast(sums, ACC_LAYOUT)), _WGMMA)


def load_codes(smem: Ref, ks: range, dtype: np.dtype, k_major: bool, *, interpret: bool) -> jax.Array:
    """Of 64 lines, from bytes in rows of one swizzle: for each code, a word that holds it for `as_floats`."""
    width, per_byte = smem.shape[1], 1 + (dtype == INT4)
    in_squares = not k_major and dtype != INT4  # a word then has two lines by two of k
    if interpret:
        x = smem[...].astype(INT32).repeat(per_byte, 1)
        return (x if k_major else x.T[line_in(lax.iota(INT32, WGMMA_ROWS))])[:, ks.start : ks.stop]

    @plgpu.inline_mgpu(
        arg_types=(read_only(Swizzle(width)),),
        return_type=plgpu.ShapeDtypeStruct((WGMMA_ROWS, len(ks)), INT32, ACC_LAYOUT),
    )
    def load(_: Any, source: Any) -> Any:
        line = arith.muli(_thread_bits(2, 3), _word(1 if k_major else 2))
        line = arith.addi(arith.muli(_thread_bits(5, 2), _word(16)), line)
        row, col = (line, arith.muli(_thread_bits(0, 2), _word(2)))[:: 1 if k_major else -1]
        if in_squares:  # each lane names one k's row of the warp's 16 lines
            row, col = _thread_bits(0, 4), arith.andi(line, _word(-16))
        own = arith.addi(arith.muli(row, _word(width)), arith.divui(col, _word(per_byte)))
        own = arith.xori(own, arith.andi(arith.shrui(own, _word(3)), _word(width - 16)))  # the swizzle
        start = _shared_address(source, own)

        @functools.cache
        def read(row: int, col: int) -> Any:
            chunk, rest = divmod(col // per_byte, 16)
            text = f"ld.shared.u{16 // per_byte} $0, [$1+{row * width + rest}];"
            word = ptx(text, "=r,r", [arith.xori(start, _word(16 * chunk))], own.type)
            return vector.broadcast(ir.VectorType.get((1,), own.type), word)

        def squares(k: int) -> Iterable[Any]:
            text = f"ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {{$0, $1}}, [$2+{k * width}];"
            both = ptx(text, "=r,=r,r", [start], llvm.StructType.get_literal([own.type] * 2))
            for half in 0, 1:
                word = llvm.extractvalue(own.type, both, [half])
                yield from [vector.broadcast(ir.VectorType.get((1,), own.type), word)] * 4

        if in_squares:
            words = [word for k in ks[::16] for word in squares(k)]
        else:
            places = itertools.product(ks[::8], (0, 8), (0, 1))
            words = [read(line, k) if k_major else read(k + i, 0) for k, line, i in places]
        layout = ACC_LAYOUT.to_mgpu()
        registers = np.array(words).reshape(layout.registers_shape((WGMMA_ROWS, len(ks))))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=True)

    return load(smem)


def as_floats(
    loaded: jax.Array,
    code_dtype: np.dtype,
    k_major: bool,
    dtype: np.dtype,
    table: str,
    *,
    is_biased: bool,
    interpret: bool,
) -> jax.Array:
    """The values of those codes in a 16-bit type. If int4 `is_biased`, they have `pairs.int4_bias` added.

    Only the interpreter takes a table here. A card uses `look_up_pairs`.
    """
    if interpret and code_dtype != INT4:
        return lax.bitcast_convert_type(loaded.astype(np.uint8), code_dtype).astype(F32).astype(dtype)
    if interpret:
        place = lax.broadcasted_iota(INT32, loaded.shape, int(k_major))
        nibbles = loaded >> (place if k_major else line_in(place)) % 2 * 4 & 15
        bias = pairs.int4_bias(dtype) * is_biased
        return (look_up(nibbles, table) if table else (nibbles ^ 8) - 8 + bias).astype(dtype)
    kind, is_integer = pairs.kind_for(dtype), code_dtype in (INT4, INT8)
    if code_dtype == INT4:
        joining = "shl.b32 w, $1, 12; add.u32 w, w, $1;" if k_major else "mad.lo.u32 w, $2, 0x10000, $1;"
    elif not k_major:
        joining = "mov.b32 w, $1;" if is_integer else "prmt.b32 w, $1, 0, 0x3120;"
    else:
        joining = f"prmt.b32 w, $1, 0, {0x4140 if is_integer else 0x4410};"

    def text(pair: int) -> str:
        values = pairs.from_codes("$0", "w", pair, code_dtype, kind) + " mov.b32 $0, t1;" * is_biased
        return f"{{ .reg .b32 w; {pairs.declarations(kind)} {joining} {values} }}"

    @plgpu.inline_mgpu(arg_types=(ACC_LAYOUT,), return_type=_matrix_type(loaded.shape[1], dtype))
    def convert(_: Any, loaded: Any) -> Any:
        operands = ([element(x, 0), element(y, 0)] for x, y in loaded.registers.reshape(-1, 2))
        texts = itertools.cycle((text(0), text(0 if k_major else 1)))  # for rows g and g + 8
        return _matrix((ptx(next(texts), "=r,r,r", x, x[0].type) for x in operands), dtype)

    return convert(loaded)


def fill_table(smem: Ref, table: str, dtype: np.dtype) -> None:
    """Row i gets both values of the byte i, once for each lane, so that no two lanes meet in a bank.

    Each warpgroup writes all of it, and so need not wait for another.
    """
    entries = pairs.table_parts(table, dtype)[:, 0].copy().view(np.uint16).astype(INT32)
    low = select_by_bits(plgpu.broadcasted_iota(INT32, (THREADS,), 0, layout=PER_THREAD) >> 3, entries)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_THREAD))
    def fill(_: Any, target: Any, low: Any) -> None:
        start = _shared_address(target, arith.muli(_thread_bits(0, 7), _word(16)))
        for i, high in enumerate(entries << 16):
            both = arith.ori(element(low.registers.item(), 0), _word(int(high)))
            ptx(f"st.shared.v4.b32 [$0+{16 * THREADS * i}], {{$1,$1,$1,$1}};", "r,r", [start, both])

    fill(smem, low)
    plgpu.commit_smem()


def look_up_pairs(smem: Ref, loaded: jax.Array, k_major: bool, dtype: np.dtype) -> jax.Array:
    """`as_floats` from what `fill_table` stored. Unless `k_major`, `along_k` must follow."""

    @plgpu.inline_mgpu(arg_types=(read_only(), ACC_LAYOUT), return_type=_matrix_type(loaded.shape[1], dtype))
    def look(_: Any, source: Any, loaded: Any) -> Any:
        start = _shared_address(source, arith.muli(_thread_bits(0, 5), _word(4)))
        text = "{ .reg .b32 a; mad.lo.u32 a, $1, 128, $2; ld.shared.b32 $0, [a]; }"
        squares = loaded.registers.reshape(-1, 2, 2)  # of two lines by two of k
        given = (element(x, 0) for x in (squares[:, :, 0] if k_major else squares[:, 0]).flat)
        return _matrix((ptx(text, "=r,r,r", [x, start], x.type) for x in given), dtype)

    return look(smem, loaded)


def along_k(x: jax.Array) -> jax.Array:
    """Transposes each square of a lane's two rows by its two columns."""

    @plgpu.inline_mgpu(arg_types=(_WGMMA,), return_type=_matrix_type(x.shape[1], x.dtype))
    def transpose(_: Any, given: Any) -> Any:
        words = _words(given)
        squares = itertools.product(
            zip(words[::2], words[1::2], strict=True), (pairs.LOW_HALVES, pairs.HIGH_HALVES)
        )
        return _matrix(
            (ptx(f"prmt.b32 $0, $1, $2, {half};", "=r,r,r", y, y[0].type) for y, half in squares), x.dtype
        )

    return transpose(x)


def rough_quotient(x: jax.Array, y: jax.Array, limit: float, *, interpret: bool) -> jax.Array:
    """Of f32 matrices, within the limit on both sides, and never NaN. A true division would take a branch."""
    if interpret:
        return jnp.clip(jnp.nan_to_num(x / y, nan=-limit), -limit, limit)
    steps = f"rcp.approx.ftz.f32 t, $2; mul.f32 t, t, $1; max.f32 t, t, {-limit}; min.f32 $0, t, {limit};"

    @plgpu.inline_mgpu(
        arg_types=(ACC_LAYOUT,) * 2, return_type=plgpu.ShapeDtypeStruct(x.shape, F32, ACC_LAYOUT)
    )
    def divide(_: Any, x: Any, y: Any) -> Any:
        def of_registers(*own: Any) -> Any:
            operands = [element(x, 0) for x in own]
            return vector.broadcast(
                own[0].type, ptx(f"{{ .reg .f32 t; {steps} }}", "=f,f,f", operands, operands[0].type)
            )

        registers = np.frompyfunc(of_registers, 2, 1)(x.registers, y.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=x.layout, _is_signed=None)

    return plgpu.layout_cast(
        divide(plgpu.layout_cast(x, ACC_LAYOUT), plgpu.layout_cast(y, ACC_LAYOUT)), _WGMMA
    )


def multiply_add(x: jax.Array, factor: jax.Array, term: jax.Array, *, interpret: bool) -> jax.Array:
    """Of 16-bit floats, with one rounding."""
    if interpret:
        return (x.astype(F32) * factor.astype(F32) + term.astype(F32)).astype(x.dtype)

    @plgpu.inline_mgpu(arg_types=(_WGMMA,) * 3, return_type=_matrix_type(x.shape[1], x.dtype))
    def fused(_: Any, *arrays: Any) -> Any:
        text = f"fma.rn.{pairs.kind_for(x.dtype)}x2 $0, $1, $2, $3;"
        return _matrix(
            (ptx(text, "=r,r,r,r", y, y[0].type) for y in zip(*map(_words, arrays), strict=True)), x.dtype
        )

    return fused(x, factor, term)


def _from_lane(word: Any, lane: Any) -> Any:
    return ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [word, lane], word.type)


def repeat_columns(x: jax.Array, first: int, times: int, *, interpret: bool) -> list[jax.Array]:
    """Of 64 x 8 16-bit floats: an even column and the next, each as a matrix of its own."""
    if interpret:
        return [x[:, first + i, None].repeat(times, 1) for i in (0, 1)]

    @plgpu.inline_mgpu(arg_types=(_WGMMA,), return_type=[_matrix_type(times, x.dtype)] * 2)
    def repeat(_: Any, given: Any) -> Any:
        lane = arith.ori(arith.andi(mgpu.thread_idx(), _word(28)), _word(first // 2))
        words = [_from_lane(word, lane) for word in _words(given)]
        texts = (f"{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; mov.b32 $0, {{h{i}, h{i}}}; }}" for i in (0, 1))
        return [
            _matrix([ptx(text, "=r,r", [y], y.type) for y in words] * (times // 8), x.dtype) for text in texts
        ]

    return repeat(x)
