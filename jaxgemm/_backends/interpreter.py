"""Tiled kernels for the CPU, run in Pallas's interpret mode.

The kernels take whole arrays and slice their own tiles, since the interpreter copies every operand at every
grid step when a BlockSpec cuts it. The last tile of an axis is moved back to end at the edge, so that nothing
is padded; it rewrites a few results with the same values.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxgemm._core import affine, checks
from jaxgemm._core.backend import Choice, Config
from jaxgemm._core.errors import UnsupportedError
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import Addition, Operands, Problem, Product, Rearrangement, Shape

_MAX_TILE = 8192
_MAX_INDEX = 2**31 - 1
_ELEMENTS_PER_STEP = 1 << 18


@dataclass(frozen=True)
class InterpreterConfig:
    tile_m: int
    tile_n: int
    tile_k: int

    def __post_init__(self) -> None:
        for name, tile in vars(self).items():
            checks.integer(name, tile, 1, _MAX_TILE)


@dataclass(frozen=True)
class InterpreterBackend:
    name: ClassVar[str] = "pallas"
    config_type: ClassVar[type] = InterpreterConfig
    reads_layouts: ClassVar[bool] = False

    @property
    def device(self) -> str:
        return "CPU (Pallas interpreter)"

    def choose(self, problem: Problem, config: Config | None = None) -> Choice:
        match problem:
            case Product(m=m, n=n, k=k):
                _check_indices(*problem.out_shape, k, problem.batch_size)
                default = InterpreterConfig(_even_tile(m, 1024), _even_tile(n, 1024), min(k, 4096))
                return Choice("tiled_gemm", config or default)
            case Addition():
                _check_indices(problem.size)
                return Choice("tiled_add")
        _check_indices(problem.rows, problem.cols, *problem.out_shape)
        return Choice("tiled_pack" if problem.layout else "tiled_transpose")

    def candidates(self, problem: Product) -> Iterable[Config]:
        tiles = itertools.product((1024, 512, 2048, 256), (1024, 512, 2048, 256), (4096, 1024))
        return dict.fromkeys(
            InterpreterConfig(_even_tile(problem.m, m), _even_tile(problem.n, n), min(problem.k, k))
            for m, n, k in tiles
        )

    def beats_xla(self, problem: Problem) -> bool:
        return False

    def gemm(self, problem: Product, config: Config, operands: Operands) -> Sequence[jax.Array]:
        tile_m, tile_n = min(config.tile_m, problem.m), min(config.tile_n, problem.n)
        kernel = functools.partial(_gemm_kernel, problem, tile_m, tile_n, min(config.tile_k, problem.k))
        grid = (*problem.batch, ceil_div(problem.m, tile_m), ceil_div(problem.n, tile_n))
        return _launch(kernel, grid, problem.out_shape, problem.result_dtypes, operands)

    def add(self, problem: Addition, a: jax.Array, b: jax.Array, beta: jax.Array) -> jax.Array:
        tile = _even_tile(problem.size, _ELEMENTS_PER_STEP)
        grid = (*problem.batch, ceil_div(problem.size, tile))
        kernel = functools.partial(_add_kernel, problem, tile)
        return _launch(kernel, grid, (*problem.batch, problem.size), [problem.dtype], a, b, beta)[0]

    def rearrange(self, problem: Rearrangement, x: jax.Array) -> jax.Array:
        if problem.layout is None:
            tiles = _even_tile(problem.rows, 512), _even_tile(problem.cols, 512)
            kernel = functools.partial(_transpose_kernel, problem, *tiles)
            grid = (problem.batch, ceil_div(problem.rows, tiles[0]), ceil_div(problem.cols, tiles[1]))
            return _launch(kernel, grid, problem.out_shape, [problem.dtype], x)[0]
        _, packed_rows, packed_cols = problem.out_shape
        tile = max(1, min(packed_rows, _ELEMENTS_PER_STEP // packed_cols))
        kernel = functools.partial(_pack_kernel, problem, tile)
        return _launch(
            kernel, (problem.batch, ceil_div(packed_rows, tile)), problem.out_shape, [problem.dtype], x
        )[0]


def _gemm_kernel(
    problem: Product, tile_m: int, tile_n: int, tile_k: int, refs: Operands, *out_refs: Any
) -> None:
    *batch, i, j = _grid_position(len(problem.batch) + 2)
    rows, cols = _tile(i, tile_m, problem.m), _tile(j, tile_n, problem.n)

    def partial_product(ks: Any) -> jax.Array:
        a = _load(refs.a, *batch, *((ks, rows) if problem.transpose_a else (rows, ks)))
        b = _load(refs.b, *batch, *((cols, ks) if problem.transpose_b else (ks, cols)))
        contracted = (0 if problem.transpose_a else 1,), (1 if problem.transpose_b else 0,)
        a, b = a.astype(problem.acc_dtype), b.astype(problem.acc_dtype)
        return lax.dot_general(a, b, (contracted, ((), ())), precision=problem.precision)

    steps, leftover = divmod(problem.k, tile_k)
    acc = partial_product(pl.ds(0, tile_k))
    if steps > 1:
        acc = lax.fori_loop(
            1, steps, lambda step, acc: acc + partial_product(pl.ds(step * tile_k, tile_k)), acc
        )
    if leftover:
        acc += partial_product(pl.ds(steps * tile_k, leftover))

    c = None if refs.c is None else _load(refs.c, *batch, rows, cols)
    alpha, beta = (None if ref is None else _load(ref, *batch) for ref in (refs.alpha, refs.beta))
    total = affine.combine(acc, c, alpha, beta)
    results = (problem.program.evaluate(total) if problem.program else total, total)
    for out_ref, result in zip(out_refs, results, strict=False):
        out_ref[(*batch, rows, cols)] = result.astype(out_ref.dtype)


def _add_kernel(problem: Addition, tile: int, a_ref: Any, b_ref: Any, beta_ref: Any, out_ref: Any) -> None:
    *batch, i = _grid_position(len(problem.batch) + 1)
    here = (*batch, _tile(i, tile, problem.size))
    a, b = _load(a_ref, *here).astype(beta_ref.dtype), _load(b_ref, *here)
    out_ref[here] = affine.combine(a, b, None, _load(beta_ref, *batch)).astype(out_ref.dtype)


def _transpose_kernel(
    problem: Rearrangement, tile_rows: int, tile_cols: int, x_ref: Any, out_ref: Any
) -> None:
    batch, i, j = _grid_position(3)
    rows, cols = _tile(i, tile_rows, problem.rows), _tile(j, tile_cols, problem.cols)
    out_ref[batch, cols, rows] = x_ref[batch, rows, cols].T


def _pack_kernel(problem: Rearrangement, tile: int, x_ref: Any, out_ref: Any) -> None:
    """Writes `tile` packed rows. The last step has fewer lines to read, and `Layout.pack` pads them."""
    layout = problem.layout
    assert layout is not None
    batch, step = _grid_position(2)
    lines = problem.cols if problem.k_first else problem.rows
    lines_per_step = tile * layout.block * layout.group
    whole_steps, leftover = divmod(lines, lines_per_step)

    def pack(count: int) -> None:
        span = pl.ds(step * lines_per_step, count)
        packed = layout.pack(
            x_ref[batch, :, span] if problem.k_first else x_ref[batch, span, :], k_first=problem.k_first
        )
        out_ref[batch, pl.ds(step * tile, packed.shape[0]), :] = packed

    if whole_steps:
        pl.when(step < whole_steps)(lambda: pack(lines_per_step))
    if leftover:
        pl.when(step == whole_steps)(lambda: pack(leftover))


def _launch(
    kernel: Callable[..., None], grid: Shape, shape: Shape, dtypes: Sequence[Any], *operands: Any
) -> Sequence[jax.Array]:
    untyped = jax.sharding.ManualAxisType()
    out_shape = [jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=untyped) for dtype in dtypes]
    return pl.pallas_call(kernel, out_shape, grid=grid, interpret=True)(*operands)


def _grid_position(rank: int) -> list[jax.Array]:
    return [pl.program_id(axis) for axis in range(rank)]


def _tile(index: jax.Array, tile: int, size: int) -> Any:
    return pl.ds(jnp.minimum(index * tile, size - tile), tile)


def _load(ref: Any, *index: Any) -> jax.Array:
    """Reads as if `ref` were broadcast along its axes of size 1."""
    shared = (slice(None) if isinstance(i, pl.Slice) else 0 for i in index)
    return ref[tuple(i if size > 1 else s for i, s, size in zip(index, shared, ref.shape, strict=True))]


def _even_tile(size: int, most: int) -> int:
    """The tile that covers `size` in the fewest steps with the least overlap."""
    return ceil_div(size, ceil_div(size, most))


def _check_indices(*sizes: int) -> None:
    if max(sizes) > _MAX_INDEX:
        raise UnsupportedError(
            f"Pallas indexes an axis up to {_MAX_INDEX}, not {max(sizes)}. Use backend='xla'."
        )
