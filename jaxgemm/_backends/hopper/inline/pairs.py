"""PTX that turns two quantized codes into a register of two 16-bit floats. `kind` is "f16" or "bf16"."""

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.inline.mosaic import PER_THREAD, THREADS
from jaxgemm._core.blocks import E4M3, INT4, INT8
from jaxgemm._core.formats import TABLES, select_by_bits
from jaxgemm._core.problem import BF16, F16, F32, INT32

_AND_XOR, LOW_HALVES, HIGH_HALVES = "0x6a", "0x5410", "0x7632"  # for lop3 and prmt


def kind_for(row_dtype: np.dtype) -> str:
    return "f16" if row_dtype == F16 else "bf16"


def declarations(kind: str) -> str:
    """Of the registers that the others use. Ampere adds pairs of bf16 only by `fma`, so it needs ones."""
    one = 0x3C003C00 if kind == "f16" else 0x3F803F80
    registers = ".reg .b32 t<4>, one, minus_one; .reg .b16 h<2>;"
    return f"{registers} mov.b32 one, {one:#x}; mov.b32 minus_one, {one | 0x80008000:#x};"


def table_parts(table: str, row_dtype: np.dtype) -> np.ndarray:
    """Each value as two 16-bit floats. Only for f32 rows is the second the rest of the first."""
    values, dtype = np.array(TABLES[table], F32), F16 if row_dtype == F16 else BF16
    first = values.astype(dtype)
    return np.stack([first, ((values - first.astype(F32)) * (row_dtype == F32)).astype(dtype)], 1)


def table_in_lanes(table: str, row_dtype: np.dtype) -> jax.Array:
    """Lane i holds both parts of entry `i % 16`."""
    lane = plgpu.broadcasted_iota(INT32, (THREADS,), 0, layout=PER_THREAD)
    return select_by_bits(lane, table_parts(table, row_dtype).view(INT32)[:, 0])


def from_table(first: str, second: str, word: str, pair: int, entry: str) -> str:
    """Both parts, for codes that are 16 bits apart. A shuffle reads only five bits of its lane's number."""
    loads = (
        f"shr.u32 t{i}, {word}, {4 * pair + 16 * i}; shfl.sync.idx.b32 t{i}, {entry}, t{i}, 31, -1;"
        for i in (0, 1)
    )
    return (
        f"{' '.join(loads)} prmt.b32 {first}, t0, t1, {LOW_HALVES}; prmt.b32 {second}, t0, t1, {HIGH_HALVES};"
    )


def int4_bias(dtype: np.dtype) -> int:
    """What `from_codes` takes off, of the value that it leaves in t1."""
    return (1024 if dtype == F16 else 128) + 8


def from_codes(target: str, word: str, pair: int, dtype: np.dtype, kind: str, shift: str = "") -> str:
    """Exactly, for fp8 neighbours or for integers that are 16 bits apart.

    An integer fills the mantissa of a power of two, less that power. The register `shift` has whole numbers
    to add, which costs nothing for each of the codes that share it.
    """
    if dtype not in (INT4, INT8):
        source = "e4m3" if dtype == E4M3 else "e5m2"
        text = f"mov.b32 {{h0,h1}}, {word}; cvt.rn.f16x2.{source}x2 {target}, h{pair};"
        if kind == "f16":
            return text
        widened = f"mov.b32 {{h0,h1}}, {target}; cvt.f32.f16 t0, h0; cvt.f32.f16 t1, h1;"
        return f"{text} {widened} prmt.b32 {target}, t0, t1, {HIGH_HALVES};"

    def twice(half: int) -> str:
        return f"{half * 0x10001:#x}"

    bits, power = 4 if dtype == INT4 else 8, 0x6400 if kind == "f16" else 0x4300  # 1024, or 128
    text = f"shr.u32 t0, {word}, {pair * bits};"
    if bits == 8 and kind == "bf16":  # its mantissa has 7 bits. The sign makes the subtrahend 256 instead
        text += f" lop3.b32 t1, t0, {twice(0x7F)}, {twice(power)}, {_AND_XOR};"
        text += f" lop3.b32 t2, t0, {twice(0x80)}, {twice(power)}, {_AND_XOR};"
    else:  # with its sign flipped, it is unsigned
        zero = twice(power + 2 ** (bits - 1))
        text += f" lop3.b32 t1, t0, {twice(2**bits - 1)}, {zero}, {_AND_XOR}; mov.b32 t2, {zero};"
    text += f" fma.rn.{kind}x2 t2, {shift}, minus_one, t2;" * bool(shift)
    return f"{text} fma.rn.{kind}x2 {target}, t2, minus_one, t1;"
