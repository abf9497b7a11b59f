"""Quantized weights from memory to the tensor cores through registers alone, by `mma`.

Every array here has one value for each thread. In a warp, lane `4 g + t` holds a stretch of k for line g of
each eight, and the four lanes of a quad hold neighbouring stretches. A sum does not depend on the order of k,
so each lane pairs its values in whichever order is cheapest to expand, and pairs the rows' elements likewise.
"""

from collections.abc import Iterator, Sequence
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

from jaxgemm._backends.hopper.inline import pairs
from jaxgemm._backends.hopper.inline.mosaic import (
    PER_THREAD,
    THREADS,
    Ref,
    address_of,
    element,
    ptx,
    read_only,
)
from jaxgemm._core.blocks import INT4, INT8, from_bytes
from jaxgemm._core.formats import select_by_bits
from jaxgemm._core.problem import F32, INT32

Words = Sequence[jax.Array]  # consecutive bytes, as int32


def _types(count: int, dtype: np.dtype) -> list[Any]:
    return [plgpu.ShapeDtypeStruct((THREADS,), dtype, PER_THREAD)] * count


def _register(x: Any) -> Any:
    return element(x.registers.item(), 0)


def _address(ref: Any, offsets: Any) -> Any:
    start, itemsize = address_of(ref), mgpu.bytewidth(ref.type.element_type)
    distance = arith.muli(arith.extui(start.type, _register(offsets)), mgpu.c(itemsize, start.type))
    return arith.addi(start, distance)


def _run(
    text: str, constraints: str, operands: Sequence[Any], count: int, dtype: np.dtype, like: Any
) -> list[Any]:
    """PTX whose first `count` operands are its results."""
    scalar = mgpu.utils.dtype_to_ir_type(dtype)
    constraints = ("=&f," if dtype == F32 else "=&r,") * count + constraints
    results = ptx(
        text, constraints, operands, llvm.StructType.get_literal([scalar] * count) if count > 1 else scalar
    )
    arrays = []
    for value in (llvm.extractvalue(scalar, results, [i]) for i in range(count)) if count > 1 else [results]:
        registers = np.full(1, vector.broadcast(ir.VectorType.get((1,), scalar), value), object)
        arrays.append(
            mgpu.FragmentedArray(
                _registers=registers, _layout=like.layout, _is_signed=mgpu.utils.is_signed(dtype)
            )
        )
    return arrays


def load_words(ref: Ref, offsets: jax.Array, count: int, *, once: bool, interpret: bool) -> Words:
    """`count` words from `ref[offsets]` on, aligned to their size or to 16 bytes. `once` streams them."""
    itemsize = ref.dtype.itemsize
    if interpret:
        elements = ref[...].at[offsets[:, None] + jnp.arange(4 * count // itemsize)].get(mode="fill")
        words = lax.bitcast_convert_type(
            elements.reshape(THREADS, count, -1), INT32 if itemsize < 4 else elements.dtype
        )
        return list(lax.bitcast_convert_type(words, INT32).reshape(THREADS, count).T)

    @plgpu.inline_mgpu(arg_types=(read_only(), PER_THREAD), return_type=_types(count, INT32))
    def load(_: Any, source: Any, offsets: Any) -> Any:
        width = min(count, 4)
        hints = ".L1::no_allocate.L2::256B" * once
        kind = "ld.shared" if mgpu.utils.is_smem_ref(source) else f"ld.global.nc{hints}"
        kind += f".v{width}" * (width > 1)
        text = " ".join(
            f"{kind}.b32 {_braces(f'${i + j}' for j in range(width))}, [${count}+{4 * i}];"
            for i in range(0, count, width)
        )
        return _run(text, "l", [_address(source, offsets)], count, INT32, offsets)

    return load(ref, offsets)


def start_copies(
    smem: Ref, places: Sequence[jax.Array], gmem: Ref, offsets: Sequence[jax.Array], *, interpret: bool
) -> None:
    """Of 16 bytes from each offset to its place among words, which the warp must be done reading."""
    if interpret:
        words = [jnp.stack(load_words(gmem, x, 4, once=False, interpret=True), -1) for x in offsets]
        smem[...] = smem[...].at[jnp.stack(places)[..., None] + jnp.arange(4)].set(jnp.stack(words))
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), read_only(), *[PER_THREAD] * (2 * len(places))))
    def start(_: Any, target: Any, source: Any, *indices: Any) -> None:
        ptx("bar.warp.sync -1;")
        for place, offset in zip(indices[: len(places)], indices[len(places) :], strict=True):
            addresses = _address(target, place), _address(source, offset)
            ptx("cp.async.cg.shared.global [$0], [$1], 16;", "l,l", addresses)
        ptx("cp.async.commit_group;")

    start(smem, gmem, *places, *offsets)


def await_copies(*, interpret: bool) -> None:
    """All that the warp's lanes have started."""
    if not interpret:

        @plgpu.inline_mgpu()
        def wait(_: Any) -> None:
            ptx("cp.async.wait_group 0; bar.warp.sync -1;")

        wait()


def multiply(
    weights: Sequence[Words],
    rows: Sequence[Words],
    value_dtype: np.dtype,
    row_dtype: np.dtype,
    *,
    terms: int,
    row_sums: bool,
    shifts: Sequence[jax.Array] = (),
    table: str = "",
    interpret: bool,
) -> list[list[list[jax.Array]]]:
    """The f32 sums over a quad's stretch of k, as `[line of weights][line of rows][2]`.

    Those are the sums of a lane's own line of weights with rows `2 t` and `2 t + 1` of the eight. `weights`
    has an even length. `row_sums` adds two lines of ones to it. f32 rows go as `terms` bf16 parts.
    `shifts` has a whole f32 number from -128 to 128 for each line of integer weights, which is added to them.
    A `table`'s values are rounded to the rows' type, or go as two bf16 parts for f32 rows.
    """
    lines = len(weights) + 2 * row_sums
    if interpret:
        return _stand_in(weights, rows, value_dtype, row_dtype, row_sums, shifts, table)
    count, words = 2 * lines * len(rows), [word for line in (*weights, *rows) for word in line]
    words += [lax.bitcast_convert_type(x, np.int32) for x in shifts]
    words += [pairs.table_in_lanes(table, row_dtype)] if table else []

    @plgpu.inline_mgpu(arg_types=(PER_THREAD,) * len(words), return_type=_types(count, F32))
    def run(_: Any, *arrays: Any) -> Any:
        names = iter(f"${i}" for i in range(count + len(words)))
        sums = [[[next(names), next(names)] for _ in rows] for _ in range(lines)]
        weight_names, row_names = ([[next(names) for _ in line] for line in side] for side in (weights, rows))
        shift_names, entry = [next(names) for _ in shifts], next(names, "")
        text = " ".join(
            _instructions(sums, weight_names, row_names, shift_names, entry, value_dtype, row_dtype, terms)
        )
        return _run(text, ",".join("r" * len(words)), [*map(_register, arrays)], count, F32, arrays[0])

    flat = iter(run(*words))
    return [[[next(flat), next(flat)] for _ in rows] for _ in range(lines)]


def _stand_in(
    weights: Sequence[Words],
    rows: Sequence[Words],
    value_dtype: np.dtype,
    row_dtype: np.dtype,
    row_sums: bool,
    shifts: Sequence[jax.Array],
    table: str,
) -> list[list[list[jax.Array]]]:
    def stretches(lines: Sequence[Words], dtype: np.dtype) -> jax.Array:
        words = jnp.stack([jnp.stack(line, -1) for line in lines])
        values = lax.bitcast_convert_type(words, np.uint8 if dtype == INT4 else dtype).reshape(
            len(lines), 4, 8, -1
        )
        return (from_bytes(values, INT4, 2 * values.shape[-1]) if dtype == INT4 else values).astype(F32)

    b = stretches(weights, value_dtype)
    b = (
        select_by_bits(b.astype(INT32), pairs.table_parts(table, row_dtype).astype(F32).sum(1))
        if table
        else b
    )
    b += jnp.stack(shifts).reshape(len(b), 4, 8, 4)[..., :1] if shifts else 0
    b = jnp.concatenate([b, jnp.ones_like(b[:2])]) if row_sums else b
    sums = jnp.einsum("lwgk,rwik->lrwgi", b, stretches(rows, row_dtype), precision="highest")
    sums = sums.reshape(len(b), len(rows), THREADS, 2)
    return [[[pair[:, 0], pair[:, 1]] for pair in line] for line in sums]


def _braces(names: Any) -> str:
    return "{" + ",".join(names) + "}"


def _instructions(
    sums: list[list[list[str]]],
    weights: list[list[str]],
    rows: list[list[str]],
    shifts: list[str],
    entry: str,
    value_dtype: np.dtype,
    row_dtype: np.dtype,
    terms: int,
) -> Iterator[str]:
    kind, in_word = pairs.kind_for(row_dtype), 4 if value_dtype == INT4 else 2  # pairs
    # How far apart in k the two values of a pair are.
    apart = in_word if value_dtype in (INT4, INT8) else 1
    yield f"{{ .reg .b32 a<8>, b<{2 * len(rows) * terms}>; .reg .pred p; {pairs.declarations(kind)}"
    for line, shift in enumerate(shifts):
        yield f".reg .b32 z{line}; cvt.rn.{kind}x2.f32 z{line}, {shift}, {shift};"
    yield from (f"mov.f32 {name}, 0f00000000;" for line in sums for pair in line for name in pair)
    for step in range(len(weights[0]) * in_word // 2):
        both = 2 * step, 2 * step + 1
        for i, words in enumerate(rows):
            for side, pair in enumerate(both):
                first = pair // apart * 2 * apart + pair % apart
                targets = [f"b{(i * terms + term) * 2 + side}" for term in range(terms)]
                yield from _pair_of_rows(targets, words, first, first + apart, row_dtype)
        for line in range(0, len(sums), 2):
            for register, (pair, half) in enumerate((pair, half) for pair in both for half in (0, 1)):
                if line >= len(weights):
                    yield f"mov.b32 a{register}, one;"
                    continue
                word = weights[line + half][pair // in_word]
                if entry:
                    yield pairs.from_table(f"a{register}", f"a{register + 4}", word, pair % in_word, entry)
                else:
                    yield pairs.from_codes(f"a{register}", word, pair % in_word, value_dtype, kind)
                yield f"fma.rn.{kind}x2 a{register}, a{register}, one, z{line + half};" * bool(shifts)
            for i, term, part in np.ndindex(len(rows), terms, 2 if entry and row_dtype == F32 else 1):
                total, b = _braces(sums[line][i] + sums[line + 1][i]), (i * terms + term) * 2
                a = _braces(f"a{4 * part + j}" for j in range(4))
                yield (
                    f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
                    f"{total}, {a}, {{b{b},b{b + 1}}}, {total};"
                ) * (term + part < max(terms, 2))
    yield "}"


def _pair_of_rows(
    targets: list[str], line: list[str], first: int, second: int, dtype: np.dtype
) -> Iterator[str]:
    if dtype != F32:
        if second == first + 1:
            yield f"mov.b32 {targets[0]}, {line[first // 2]};"
        else:
            halves = pairs.HIGH_HALVES if first % 2 else pairs.LOW_HALVES
            yield f"prmt.b32 {targets[0]}, {line[first // 2]}, {line[second // 2]}, {halves};"
        return
    yield f"mov.b32 t0, {line[first]}; mov.b32 t1, {line[second]};"
    for target in targets[:-1]:
        yield f"prmt.b32 {target}, t0, t1, {pairs.HIGH_HALVES};"
        for rest in "t0", "t1":  # an infinity leaves 0, and not NaN
            yield f"and.b32 t2, {rest}, 0xffff0000; setp.eq.f32 p, {rest}, t2; sub.f32 t2, {rest}, t2;"
            yield f"selp.b32 {rest}, 0, t2, p;"
    yield f"cvt.rn.bf16x2.f32 {targets[-1]}, t1, t0;"  # cutting the last term off too would shrink every sum
