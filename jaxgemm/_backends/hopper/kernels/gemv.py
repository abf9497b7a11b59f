"""GEMV: one row by an N-major b, without the tensor cores, so that b is read in place whatever n is.

Rows of b that are a period apart are misaligned alike. So a thread keeps to such rows and loads aligned
vectors, and only its sums are moved into place.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.config import GemvConfig
from jaxgemm._backends.hopper.geometry import GEMV_COLS, GEMV_PERIOD, input_type
from jaxgemm._backends.hopper.inline.memory import fill, gather, patch_layout, scatter
from jaxgemm._backends.hopper.inline.mosaic import Ref
from jaxgemm._backends.hopper.kernels.arithmetic import Arithmetic
from jaxgemm._backends.hopper.kernels.launch import GRID_AXIS, divide, gather_results, launch, matrix_index
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import F32, Input, Operand, Product

_LOADED_COLS = GEMV_COLS + GEMV_PERIOD
_IN_FLIGHT = 8  # periods. Only the number of loads under way hides the memory's latency
_COLUMNS = plgpu.Layout.WG_STRIDED((_LOADED_COLS,), vec_size=1)


def _total(terms: Sequence[jax.Array]) -> jax.Array:
    return sum(terms[1:], terms[0])


def _sums(
    a_gmem: Ref, b_gmem: Ref, smem: Ref, col: jax.Array, first: jax.Array, last: jax.Array, interpret: bool
) -> jax.Array:
    """Of the columns from `col` on, over periods `first` to `last`. Each row of an operand is a period."""
    width, n = 16 // b_gmem.dtype.itemsize, b_gmem.shape[1] // GEMV_PERIOD
    shape, layout = (GEMV_PERIOD, _LOADED_COLS), patch_layout((2, 16), width)
    rows, cols = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout) for axis in (0, 1))
    offsets = ((rows * n + col) & -width) + cols
    offsets = jnp.where(offsets < GEMV_PERIOD * n, offsets, 0)  # what these give is dropped

    def load_a(period: jax.Array) -> jax.Array:
        a = plgpu.load(a_gmem.at[period], layout=layout.reduce(1), optimized=False).astype(jnp.float32)
        return plgpu.layout_cast(lax.broadcast_in_dim(a, shape, (0,)), layout)

    def add(start: jax.Array, end: jax.Array, count: int, sums: jax.Array) -> jax.Array:
        def step(index: jax.Array, sums: jax.Array) -> jax.Array:
            periods = [start + index * count + i for i in range(count)]
            bs = [gather(b_gmem.at[period], offsets, layout, interpret=interpret) for period in periods]
            products = [load_a(period) * b.astype(jnp.float32) for period, b in zip(periods, bs, strict=True)]
            return sums + _total(products)  # short chains keep the rounding errors small

        return lax.fori_loop(0, divide(end - start, count)[0], step, sums)

    rest = last - divide(last - first, _IN_FLIGHT)[1]
    zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)
    sums = add(rest, last, 1, add(first, rest, _IN_FLIGHT, zeros))
    fill(smem, rows * _LOADED_COLS + cols, sums, layout, interpret=interpret)
    plgpu.commit_smem()
    own = jnp.minimum(_own_columns(), _LOADED_COLS - width)
    starts = (row * _LOADED_COLS + row * n % width for row in range(GEMV_PERIOD))
    return _total([gather(smem, start + own, _COLUMNS, interpret=interpret) for start in starts])


def _own_columns() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (_LOADED_COLS,), 0, layout=_COLUMNS)


def gemv(hopper: Any, problem: Product, config: GemvConfig, *arguments: jax.Array) -> list[jax.Array]:
    (a, b, *inputs), interpret = arguments, hopper.interpret
    n, splits, periods = problem.n, config.splits, problem.k // GEMV_PERIOD
    tiles, part = ceil_div(n, GEMV_COLS), ceil_div(periods, splits)
    in_kernel = problem if splits == 1 else replace(problem.without_epilogue(), result_dtypes=(F32,))
    arithmetic = Arithmetic.of(in_kernel.program, in_kernel.result_dtypes)

    def jaxgemm_gemv(
        a_gmem: Ref, b_gmem: Ref, inputs_gmem: Sequence[Ref], *results_gmem: Ref, smem: Ref
    ) -> None:
        matrix, tile = divide(lax.axis_index(GRID_AXIS), tiles)
        batch, split = divide(matrix, splits)
        col = tile * GEMV_COLS
        cols = col + _own_columns()

        def own(gmem: Ref, x: Operand | Input) -> Ref:
            return gmem.at[matrix_index(batch, problem.batch, x.batch)]

        loaded = [
            gather(own(gmem, x), jnp.minimum(cols, x.shape[-1] - 1), _COLUMNS, interpret=interpret)
            for gmem, x in zip(inputs_gmem, in_kernel.inputs, strict=True)
        ]
        first, last = (jnp.minimum(i * part, periods) for i in (split, split + 1))
        sums = _sums(own(a_gmem, problem.a), own(b_gmem, problem.b), smem, col, first, last, interpret)
        targets = jnp.where(cols < jnp.minimum(col + GEMV_COLS, n), cols, -1)
        for gmem, result in zip(results_gmem, arithmetic(sums, loaded), strict=True):
            result = plgpu.layout_cast(result, _COLUMNS).astype(gmem.dtype)
            scatter(gmem.at[matrix], targets, result, _COLUMNS, interpret=interpret)

    results = launch(
        jaxgemm_gemv,
        a.reshape(-1, periods, GEMV_PERIOD),
        b.reshape(-1, periods, GEMV_PERIOD * n),
        [
            array.astype(input_type(x)).reshape(-1, x.shape[-1])
            for array, x in zip(inputs, in_kernel.inputs, strict=False)
        ],
        product=problem,
        out_type=[
            jax.ShapeDtypeStruct((problem.batch_size * splits, n), dtype) for dtype in in_kernel.result_dtypes
        ],
        scratch_types={"smem": plgpu.SMEM((GEMV_PERIOD * _LOADED_COLS,), jnp.float32)},
        grid=(problem.batch_size * splits * tiles,),
        approximate=arithmetic.approximate,
        interpret=interpret,
    )
    return gather_results(problem, splits, results, inputs)
