"""One row by a b with n contiguous, without the tensor cores, so that b is read in place whatever n is.

Rows of b that are a period apart are misaligned alike. So a thread keeps to such rows and loads aligned
vectors, and only its sums are moved into place.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.choice.row_config import LOADED_COLS, PERIOD
from jaxgemm._backends.hopper.config import HopperConfig
from jaxgemm._backends.hopper.inline.mosaic import Ref
from jaxgemm._backends.hopper.inline.unaligned import fill, gather, patch_layout, scatter
from jaxgemm._backends.hopper.kernels.arithmetic import Arithmetic
from jaxgemm._backends.hopper.kernels.launch import launch
from jaxgemm._backends.hopper.kernels.schedule import GRID_AXIS, divide, matrix_index
from jaxgemm._backends.hopper.kernels.splits import finish_splits
from jaxgemm._core.affine import combine
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import Operands, Product

_IN_FLIGHT = 8  # periods. Only the number of loads under way hides the memory's latency
_COLUMNS = plgpu.Layout.WG_STRIDED((LOADED_COLS,), vec_size=1)


def _total(terms: Sequence[jax.Array]) -> jax.Array:
    return sum(terms[1:], terms[0])


def _sums(
    a_gmem: Ref, b_gmem: Ref, smem: Ref, col: jax.Array, first: jax.Array, last: jax.Array, interpret: bool
) -> jax.Array:
    """Of the columns from `col` on, over periods `first` to `last`. Each row of an operand is a period."""
    width, n = 16 // b_gmem.dtype.itemsize, b_gmem.shape[1] // PERIOD
    shape, layout = (PERIOD, LOADED_COLS), patch_layout((2, 16), width)
    rows, cols = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout) for axis in (0, 1))
    offsets = ((rows * n + col) & -width) + cols
    offsets = jnp.where(offsets < PERIOD * n, offsets, 0)  # what these give is dropped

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
    fill(smem, rows * LOADED_COLS + cols, sums, layout, interpret=interpret)
    plgpu.commit_smem()
    own = jnp.minimum(_own_columns(), LOADED_COLS - width)
    starts = (row * LOADED_COLS + row * n % width for row in range(PERIOD))
    return _total([gather(smem, start + own, _COLUMNS, interpret=interpret) for start in starts])


def _own_columns() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (LOADED_COLS,), 0, layout=_COLUMNS)


def multiply_row(
    problem: Product, config: HopperConfig, operands: Operands, *, interpret: bool
) -> list[jax.Array]:
    n, splits, periods = problem.n, config.splits, problem.k // PERIOD
    tiles, part = ceil_div(n, config.tile_n), ceil_div(periods, splits)
    arithmetic = Arithmetic.of(problem.program if splits == 1 else None, problem.out_dtype)
    dtypes = problem.result_dtypes if splits == 1 else (jnp.float32,)
    extra_shapes = {"c": problem.c_shape, "alpha": problem.alpha_batch, "beta": problem.beta_batch}

    def jaxgemm_row(a_gmem: Ref, b_gmem: Ref, extras: dict[str, Ref], *results_gmem: Ref, smem: Ref) -> None:
        matrix, tile = divide(lax.axis_index(GRID_AXIS), tiles)
        batch, split = divide(matrix, splits)
        col = tile * config.tile_n
        cols = col + _own_columns()

        def own(gmem: Ref, shape: Any) -> Ref:
            return gmem.at[matrix_index(batch, problem.batch, shape[: len(problem.batch)])]

        def read(name: str) -> jax.Array:
            row = own(extras[name], extra_shapes[name])
            return gather(row, jnp.minimum(cols, row.shape[0] - 1), _COLUMNS, interpret=interpret)

        c, alpha, beta = (read(name) if name in extras else None for name in extra_shapes)
        first, last = (jnp.minimum(i * part, periods) for i in (split, split + 1))
        sums = _sums(
            own(a_gmem, problem.a_batch), own(b_gmem, problem.b_batch), smem, col, first, last, interpret
        )
        z = combine(sums, c, alpha, beta, in_kernel=True)
        targets = jnp.where(cols < jnp.minimum(col + config.tile_n, n), cols, -1)
        for gmem, result in zip(results_gmem, (plgpu.layout_cast(arithmetic(z), _COLUMNS), z), strict=False):
            scatter(gmem.at[matrix], targets, result.astype(gmem.dtype), _COLUMNS, interpret=interpret)

    extras = {
        name: x.reshape(-1, x.shape[-1] if name == "c" else 1)
        for name in extra_shapes
        if splits == 1 and (x := getattr(operands, name)) is not None
    }
    results = launch(
        jaxgemm_row,
        operands.a.reshape(-1, periods, PERIOD),
        operands.b.reshape(-1, periods, PERIOD * n),
        extras,
        out_type=[jax.ShapeDtypeStruct((problem.batch_size * splits, n), dtype) for dtype in dtypes],
        scratch_types={"smem": plgpu.SMEM((PERIOD * LOADED_COLS,), jnp.float32)},
        grid=(problem.batch_size * splits * tiles,),
        grid_names=(GRID_AXIS,),
        approximate=arithmetic.approximate,
        interpret=interpret,
    )
    if splits > 1:
        return finish_splits(problem, results[0], operands)
    return [result.reshape(problem.out_shape) for result in results]
