"""Tiled kernels for the CPU, run in Pallas's interpret mode.

The kernels take whole arrays and slice their own tiles, since the interpreter copies every operand at every
grid step when a BlockSpec cuts it. The last tile of an axis is moved back to end at the edge, so that nothing
is padded; it rewrites a few results with the same values.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxgemm._backends import blockwise
from jaxgemm._backends.cuda import pipeline
from jaxgemm._backends.pallas import cost_estimate
from jaxgemm._core import affine, checks, groups
from jaxgemm._core.attention import Attention
from jaxgemm._core.backend import Backend, Config, Kernel
from jaxgemm._core.blocks import INT4, INT8, Shape
from jaxgemm._core.formats import FORMATS, look_up
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import F32, INT32, Addition, Elementwise, Operand, Problem, Product, Rearrangement
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._core.target import Target
from jaxgemm._dispatch.registry import Passes, Provider
from jaxgemm._ir.graph import Graph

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


def _candidates(_: Backend, problem: Product) -> Iterable[InterpreterConfig]:
    problem = problem.typical_group()
    tiles = itertools.product((1024, 512, 2048, 256), (1024, 512, 2048, 256), (4096, 1024))
    return dict.fromkeys(
        InterpreterConfig(_even_tile(problem.m, m), _even_tile(problem.n, n), min(problem.k, k))
        for m, n, k in tiles
    )


def _quantized_candidates(_: Backend, problem: Product) -> Iterable[InterpreterConfig]:
    """Small tiles, since each is expanded."""
    problem = problem.typical_group()
    for n, k in (128, 256), (256, 1024):
        yield InterpreterConfig(_even_tile(problem.m, 1024), _even_tile(problem.n, n), min(problem.k, k))


def _gemm(
    backend: Backend, problem: Product, config: InterpreterConfig, *arguments: jax.Array
) -> Sequence[jax.Array]:
    if problem.gated:
        return _gated(backend, problem, config, *arguments)
    tile_m, tile_n = min(config.tile_m, problem.m), min(config.tile_n, problem.n)
    tile_k, dtype = min(config.tile_k, problem.k), INT32 if problem.has_integer_sums else problem.acc_dtype

    def kernel(
        a_refs: Sequence[Any], b_refs: Sequence[Any], input_refs: Sequence[Any], *out_refs: Any
    ) -> None:
        *batch, i, j = _grid_position(len(problem.batch) + 2)
        share = _find_share(problem, input_refs, batch, i, tile_m)
        rows, cols = _window(share.row, tile_m, problem.m), _tile(j, tile_n, problem.n)

        def load(x: Operand, refs: Sequence[Any], lines: Any, ks: Any) -> jax.Array:
            window = (lines, ks) if x.k_major else (ks, lines)
            matrix = (*batch[:-1], share.group) if problem.grouped == "m" else batch
            block = _expand(x, refs, matrix, *window) if x.is_quantized else _load(refs[0], *matrix, *window)
            return block.astype(dtype)

        def partial_product(ks: Any, is_own: jax.Array | None = None) -> jax.Array:
            a, b = load(problem.a, a_refs, rows, ks), load(problem.b, b_refs, cols, ks)
            axes = int(problem.a.k_major), int(problem.b.k_major)
            if is_own is not None:  # both, since another group's NaN times 0 is NaN
                a, b = (
                    jnp.where(jnp.expand_dims(is_own, 1 - axis), x, 0)
                    for x, axis in zip((a, b), axes, strict=True)
                )
            return lax.dot_general(a, b, ((axes[:1], axes[1:]), ((), ())), precision=problem.precision)

        def add_masked(step: jax.Array, acc: jax.Array) -> jax.Array:
            ks = _window(first := share.k_begin + step * tile_k, tile_k, problem.k)
            return acc + partial_product(ks, _is_between(ks, first, share.k_end))

        if problem.grouped:
            count = (share.k_end - share.k_begin + tile_k - 1) // tile_k
            acc = lax.fori_loop(0, count, add_masked, jnp.zeros((tile_m, tile_n), dtype))
        else:
            steps, leftover = divmod(problem.k, tile_k)
            acc = partial_product(pl.ds(0, tile_k))
            if steps > 1:
                acc = lax.fori_loop(
                    1, steps, lambda i, acc: acc + partial_product(pl.ds(i * tile_k, tile_k)), acc
                )
            if leftover:
                acc += partial_product(pl.ds(steps * tile_k, leftover))
        results = problem.finish(acc, [_load(ref, *batch, rows, cols) for ref in input_refs])
        for out_ref, result in zip(out_refs, results, strict=True):
            here = (*batch, rows, cols)
            if problem.grouped == "m":
                result = jnp.where(
                    _is_between(rows, share.row, share.end_row)[:, None], result, out_ref[here]
                )
            out_ref[here] = result

    down = groups.most_tiles(problem.m, problem.groups if problem.grouped == "m" else 0, tile_m)
    return _launch(
        kernel, (*problem.batch, down, ceil_div(problem.n, tile_n)), problem, *problem.sort(arguments)
    )


def _gated(
    backend: Backend, problem: Product, config: InterpreterConfig, *arguments: jax.Array
) -> Sequence[jax.Array]:
    (a, *a_scales), b_arrays, inputs = problem.sort(arguments)
    own, gate = ([a, b, *a_scales, *scales] for b, *scales in problem.for_each_accumulator(b_arrays))
    first, second = problem.in_two_steps(problem.acc_dtype)
    return _gemm(backend, second, config, *own, *inputs, *_gemm(backend, first, config, *gate))


class _Share(NamedTuple):
    """A tile's part of a product."""

    row: Any
    end_row: Any
    k_begin: Any
    k_end: Any
    group: Any = 0


def _find_share(
    problem: Product, input_refs: Sequence[Any], batch: Sequence[jax.Array], tile: jax.Array, height: int
) -> _Share:
    if not problem.grouped:
        return _Share(tile * height, problem.m, 0, problem.k)
    sizes = _load(input_refs[0], *batch[:-1], pl.ds(0, problem.groups), 0, 0)
    bounds = groups.bounds(sizes, getattr(problem, problem.grouped))
    if problem.grouped == "k":
        return _Share(tile * height, problem.m, bounds[batch[-1]], bounds[batch[-1] + 1])
    bounds = jnp.append(bounds, problem.m)  # the rows after the last group are one more, with an empty sum
    counts = (jnp.diff(bounds) + height - 1) // height
    ends = jnp.cumsum(counts)
    group = jnp.sum(ends[:-1] <= tile, dtype=INT32)
    row = bounds[group] + (tile - ends[group] + counts[group]) * height
    k_end = jnp.where(group < problem.groups, problem.k, 0)
    return _Share(row, bounds[group + 1], 0, k_end, jnp.minimum(group, problem.groups - 1))


def _is_between(window: Any, first: jax.Array, end: jax.Array) -> jax.Array:
    positions = window.start + jnp.arange(window.size, dtype=INT32)
    return (first <= positions) & (positions < end)


def _expand(x: Operand, refs: Sequence[Any], batch: Sequence[jax.Array], rows: Any, cols: Any) -> jax.Array:
    """A window of a quantized operand, as it is stored."""

    def each_element(ref: Any, down: int, across: int) -> jax.Array:
        """From an array with one entry for each `down` by `across` elements."""
        window, picks = [], []
        for span, step, size in zip((rows, cols), (down, across), ref.shape[-2:], strict=True):
            count = min(ceil_div(span.size - 1, step) + 1, size)
            first = jnp.minimum(span.start // step, size - count)
            window.append(pl.ds(first, count))
            picks.append((span.start + jnp.arange(span.size)) // step - first)
        entries = _load(ref, *batch, *window)
        entries = entries if down == 1 else entries[picks[0]]
        return entries if across == 1 else entries[:, picks[1]]

    values = lax.bitcast_convert_type(
        each_element(refs[0], 1, 1 + (x.dtype == INT4)), INT8 if x.dtype == INT4 else x.dtype
    )
    if x.dtype == INT4:
        values = jnp.where((cols.start + jnp.arange(cols.size))[None] % 2 == 0, values << 4, values) >> 4
    if x.scales is None:
        return values
    values = look_up(values, table) if (table := x.scales.format.table) else values
    block = (x.scales.lines, x.scales.k)[:: 1 if x.k_major else -1]
    return x.scales.format.decode(
        values.astype(F32), *(each_element(ref, *block).astype(F32) for ref in refs[1:])
    )


def _add(_: Backend, problem: Addition, __: None, *arguments: jax.Array) -> Sequence[jax.Array]:
    tile = _even_tile(problem.size, _ELEMENTS_PER_STEP)

    def kernel(a_ref: Any, b_ref: Any, beta_ref: Any, out_ref: Any) -> None:
        *batch, i = _grid_position(len(problem.batch) + 1)
        here = (*batch, _tile(i, tile, problem.size))
        a, b = _load(a_ref, *here).astype(beta_ref.dtype), _load(b_ref, *here)
        out_ref[here] = affine.combine(a, b, None, _load(beta_ref, *batch)).astype(out_ref.dtype)

    return _launch(kernel, (*problem.batch, ceil_div(problem.size, tile)), problem, *arguments)


def _transpose(_: Backend, problem: Rearrangement, __: None, x: jax.Array) -> Sequence[jax.Array]:
    tile_rows, tile_cols = _even_tile(problem.rows, 512), _even_tile(problem.cols, 512)

    def kernel(x_ref: Any, out_ref: Any) -> None:
        batch, i, j = _grid_position(3)
        rows, cols = _tile(i, tile_rows, problem.rows), _tile(j, tile_cols, problem.cols)
        out_ref[batch, cols, rows] = x_ref[batch, rows, cols].T

    grid = problem.batch, ceil_div(problem.rows, tile_rows), ceil_div(problem.cols, tile_cols)
    return _launch(kernel, grid, problem, x)


def _pack(_: Backend, problem: Rearrangement, __: None, x: jax.Array) -> Sequence[jax.Array]:
    """A step writes `tile` packed rows. The last has fewer lines to read, and `Layout.pack` pads them."""
    layout, (batches, packed_rows, packed_cols) = problem.layout, problem.out_shape
    assert layout is not None
    tile = max(1, min(packed_rows, _ELEMENTS_PER_STEP // packed_cols))
    lines_per_step = tile * layout.block * layout.group
    whole_steps, leftover = divmod(problem.cols if problem.k_first else problem.rows, lines_per_step)

    def kernel(x_ref: Any, out_ref: Any) -> None:
        batch, step = _grid_position(2)

        def pack(count: int) -> None:
            span = pl.ds(step * lines_per_step, count)
            lines = x_ref[batch, :, span] if problem.k_first else x_ref[batch, span, :]
            packed = layout.pack(lines, k_first=problem.k_first)
            out_ref[batch, pl.ds(step * tile, packed.shape[0]), :] = packed

        if whole_steps:
            pl.when(step < whole_steps)(lambda: pack(lines_per_step))
        if leftover:
            pl.when(step == whole_steps)(lambda: pack(leftover))

    return _launch(kernel, (batches, ceil_div(packed_rows, tile)), problem, x)


def _launch(
    kernel: Callable[..., None], grid: Shape, problem: Problem, *arguments: Any
) -> Sequence[jax.Array]:
    results = [x.update(manual_axis_type=jax.sharding.ManualAxisType()) for x in problem.results]
    call = pl.pallas_call(kernel, results, grid=grid, cost_estimate=cost_estimate(problem), interpret=True)
    return call(*arguments)


def _grid_position(rank: int) -> list[jax.Array]:
    return [pl.program_id(axis) for axis in range(rank)]


def _tile(index: jax.Array, tile: int, size: int) -> Any:
    return _window(index * tile, tile, size)


def _window(start: jax.Array, tile: int, size: int) -> Any:
    return pl.ds(jnp.minimum(start, size - tile), tile)


def _load(ref: Any, *index: Any) -> jax.Array:
    """Reads as if `ref` were broadcast along its axes of size 1."""
    shared = (slice(None) if isinstance(i, pl.Slice) else 0 for i in index)
    return ref[tuple(i if size > 1 else s for i, s, size in zip(index, shared, ref.shape, strict=True))]


def _even_tile(size: int, most: int) -> int:
    """The tile that covers `size` in the fewest steps with the least overlap."""
    return ceil_div(size, ceil_div(size, most))


def _check_indices(_: Backend, problem: Problem, __: object) -> None:
    sizes = [size for x in (*problem.arguments, *problem.results) for size in x.shape]
    longest = max(*sizes, problem.batch_size if isinstance(problem, Product) else 1)
    if longest > _MAX_INDEX:
        raise UnsupportedError(f"Pallas indexes up to {_MAX_INDEX}, not {longest}. Use backend='xla'.")


def _attention_candidates(_: Backend, problem: Attention) -> list[InterpreterConfig]:
    """Even short sequences get several tiles, so that tests see them skipped and cut."""
    rows, keys = (min(256, ceil_div(size, 3)) for size in problem.sizes[:2])
    return [InterpreterConfig(rows, keys, 1)]


@dataclass(frozen=True)
class InterpreterBackend(Backend):
    name = "pallas"
    device = "CPU (Pallas interpreter)"
    takes_groups = True
    kernels = (
        Kernel("tiled_gemm", Product, _gemm, InterpreterConfig, check=_check_indices, candidates=_candidates),
        Kernel(
            "tiled_quantized",
            Product,
            _gemm,
            InterpreterConfig,
            check=_check_indices,
            candidates=_quantized_candidates,
            formats=FORMATS,
        ),
        Kernel(
            "tiled_attention",
            Attention,
            lambda _, x, config, *arrays: blockwise.attend(x, (config.tile_m, config.tile_n), *arrays),
            InterpreterConfig,
            candidates=_attention_candidates,
        ),
        Kernel("tiled_add", Addition, _add, check=_check_indices),
        Kernel("plain_elementwise", Elementwise, lambda _, x, __, *arrays: x.in_plain_jax(*arrays)),
        Kernel("tiled_pack", Rearrangement, _pack, selects=lambda p, _: bool(p.layout), check=_check_indices),
        Kernel("tiled_transpose", Rearrangement, _transpose, check=_check_indices),
    )

    # It stands in for Hopper, so it takes the launches that Hopper's kernels do, a product at a time.

    def gates(self, problem: Product) -> bool:
        return problem.acc_dtype == F32

    def takes_placing(self, problem: Product, config: Config) -> bool:
        return problem.has_few_rows and problem.acc_dtype == F32

    takes_norms = takes_placing

    def statistics_config(self, problem: Product) -> InterpreterConfig | None:
        return self.default_config(problem)

    def shared_config(self, problems: Sequence[Product], partner: int = 0) -> InterpreterConfig | None:
        is_shared = all(x.is_quantized for x in problems) or all(
            self.takes_placing(x, None) for x in problems
        )
        return self.default_config(problems[0]) if is_shared else None


class InterpreterProvider(Provider):
    name = InterpreterBackend.name
    platforms = ("cpu",)

    def open(self, target: Target) -> Backend:
        return InterpreterBackend()

    def takes(self, config: Config) -> bool:
        return isinstance(config, InterpreterConfig)

    def has_attention(self, target: Target) -> bool:
        return True

    def has_statistics(self, target: Target) -> bool:
        return True

    def passes(self, graph: Graph) -> Passes:
        is_wanted = graph.scope.request and graph.scope.request.backend == self.name
        return pipeline.passes(graph) if is_wanted else Passes()
