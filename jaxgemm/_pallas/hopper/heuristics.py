"""Chooses configs, and chooses between these kernels and XLA, from a model of their times.

Times are in microseconds. The constants were fitted to measurements on an H100; an H200 has the same SMs.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jaxgemm._layout import Layout, ceil_div
from jaxgemm._pallas.hopper.config import HopperConfig
from jaxgemm._pallas.hopper.geometry import SWIZZLE, TMA_ALIGNMENT, Geometry, is_exact_f32
from jaxgemm._problem import Problem, Product, Rearrangement

_LAUNCH = 2.0  # with filling the pipeline
_SMALL_KERNEL = 1.3
_MEMORY_RATE = 2.9e6  # bytes per microsecond
_MULTIPLY = 0.645 / (128 * 256)  # a block of k, for each element of the tile
_LOAD_ROW = 0.00105  # TMA, for 128 bytes
_STRADDLING = {16: 2.6, 32: 1.55, 64: 1.25, 128: 1}  # times as long, by the alignment of the rows
_DRIFT = 1.15  # over many turns blocks fall out of step, and L2 serves fewer of them with one read
_UNMERGED = 1.78  # in clusters it serves none that way
_LATENCY = 0.08  # of a block, however few its rows
_SWAP = 1.02  # results leave in shorter runs
_STORE_BYTE = 1.35 / (128 * 256 * 2)
_PROGRAM_STEP = 0.14 / (128 * 256)  # for each element of the tile
_PROMOTION = 0.5 / (128 * 192)  # exact f32 empties its accumulators in each segment
_FLIP, _FLIP_CONTENTION = 0.58, 0.11  # a block: the flip alone, and what it takes from wgmma
_SHORTEST_BLOCK = 0.15  # of k, however small the tile, until splitting k pays
_WIDE_TILE = 128 * 256  # from here on, loads keep up with the tensor cores in any order
_TURN_COLS = 24  # starting a tile takes about as long as this much more width
_L2_BYTES = 50 << 20

_TILES = (
    *itertools.product((64, 128), (64, 128, 192, 256), (False, True)),
    (64, 32, False),
    (128, 96, False),
    (192, 128, True),
    (192, 192, False),
    (256, 64, True),
    (256, 128, False),
)
_FITTED_TILES = ((128, False), (128, True), (192, False), (192, True), (256, False))  # of any width
_CLUSTERS = ((1, 1), (2, 1), (1, 2))


def _slower(first: float, second: float) -> float:
    """Two units that work side by side also hold each other up when their times are close."""
    return (first**6 + second**6) ** (1 / 6)


def _memory_time(problem: Product) -> float:
    factors = (math.prod(problem.a_shape) + math.prod(problem.b_shape)) * problem.dtype.itemsize
    results = math.prod(problem.out_shape) * sum(dtype.itemsize for dtype in problem.result_dtypes)
    c = math.prod(problem.c_shape) * problem.c_dtype.itemsize if problem.c_shape and problem.c_dtype else 0
    return (factors + results + c) / _MEMORY_RATE


def _preparation_time(geometry: Geometry) -> float:
    problem, time = geometry.problem, 0.0
    for shape, factor in zip((problem.a_shape, problem.b_shape), geometry.factors, strict=True):
        if geometry.exact or factor.turned or factor.shape != shape[-2:]:
            # Exact f32 finds each operand's range, then splits it.
            kernels, moved = (3.5, 14) if geometry.exact else (1, 2 * problem.dtype.itemsize)
            time += kernels * _SMALL_KERNEL + math.prod(shape) * moved / _MEMORY_RATE
    return time


def _epilogue_time(geometry: Geometry) -> float:
    problem, config = geometry.problem, geometry.config
    time = _STORE_BYTE * sum(dtype.itemsize for dtype in geometry.result_dtypes)
    if geometry.posed.n * geometry.result_dtypes[0].itemsize % TMA_ALIGNMENT:
        time *= 4
    elif geometry.chunk_cols == 16:
        time *= 1.5
    if geometry.c_kind == "matrix":
        time += 2 * _STORE_BYTE * geometry.c_dtype.itemsize
    if problem.program is not None and config.splits == 1:
        time += _PROGRAM_STEP * len(problem.program.steps)
    return time * config.tile_m * config.tile_n


def _row_costs(geometry: Geometry) -> list[float]:
    strides = (factor.shape[-1] * geometry.dtype.itemsize for factor in geometry.factors)
    return [_STRADDLING[math.gcd(stride, SWIZZLE)] for stride in strides]


def estimated_time(geometry: Geometry, cores: int) -> float:
    problem, config = geometry.problem, geometry.config
    elements = config.tile_m * config.tile_n
    turns = ceil_div(geometry.tiles, max(1, cores // geometry.cluster_size))
    least = _UNMERGED if geometry.cluster_size > 1 else _DRIFT if turns > 2 else 1
    a_cost, b_cost = (max(cost, least) for cost in _row_costs(geometry))
    rows = a_cost * geometry.loaded_rows / config.cluster_n + b_cost * config.tile_n / config.cluster_m
    block = max(_LATENCY, _slower(_MULTIPLY * elements, _LOAD_ROW * rows))
    if geometry.flips_b:
        block = max(_FLIP, block + _FLIP_CONTENTION)
    main_loop = (
        geometry.steps * config.depth * block + geometry.exact * geometry.segments * _PROMOTION * elements
    )
    epilogue = _epilogue_time(geometry)
    if config.ping_pong and not config.turns:
        alone = 1.4 * epilogue  # one warpgroup does all of it
        time = main_loop + (turns - 1) * _slower(main_loop, (main_loop + alone) / 2) + alone
    else:
        time = turns * (main_loop + epilogue)
    if config.swap:
        time *= _SWAP
    time = _LAUNCH + _slower(time, 0.9 * _memory_time(problem)) + _preparation_time(geometry)
    if config.splits > 1:
        time += _SMALL_KERNEL + 4 * config.splits * math.prod(problem.out_shape) / _MEMORY_RATE
    return time


def _group(geometry: Geometry) -> int:
    """In short bands neighbouring blocks load the same rows, which L2 merges; tall ones read b less often."""
    problem, config = geometry.problem, geometry.config
    if problem.batch_size > 1 or geometry.exact or config.tile_m * config.tile_n >= _WIDE_TILE:
        return 8
    k_bytes = problem.k * problem.dtype.itemsize
    # A swapped result is written in its own order only by tall bands.
    streamed = problem.n * max(k_bytes, config.swap * problem.m * problem.out_dtype.itemsize)
    short = 2 if config.tile_m > 128 else 4
    if streamed > _L2_BYTES and 4 * short * config.tile_m * k_bytes <= _L2_BYTES / 4:
        return 4 * short
    return 2 * short if problem.n * k_bytes > 0.4 * _L2_BYTES else short


def _fitted(problem: Product, config: HopperConfig, cores: int) -> Iterator[HopperConfig]:
    """The two widths whose last wave leaves the least of the card idle."""
    geometry = Geometry(problem, config)
    across, clusters = geometry.tiles // geometry.tiles_n, max(1, cores // geometry.cluster_size)

    def work(tile_n: int) -> int:
        turns = ceil_div(across * ceil_div(geometry.problem.n, tile_n * config.cluster_n), clusters)
        return turns * (tile_n + _TURN_COLS)

    widths = sorted(range(64, 257, geometry.tile_n_step), key=work)
    configs = (replace(config, tile_n=tile_n) for tile_n in widths)
    return itertools.islice((c for c in configs if Geometry(problem, c).misfit() is None), 2)


def _tilings(problem: Product, cores: int) -> Iterator[HopperConfig]:
    for tile_m, tile_n, ping_pong in _TILES:
        yield HopperConfig(tile_m=tile_m, tile_n=tile_n, ping_pong=ping_pong)
    for swap, (tile_m, ping_pong), (cluster_m, cluster_n) in itertools.product(
        (False, True), _FITTED_TILES, _CLUSTERS
    ):
        config = HopperConfig(
            tile_m=tile_m, tile_n=64, ping_pong=ping_pong, swap=swap, cluster_m=cluster_m, cluster_n=cluster_n
        )
        geometry = Geometry(problem, config)
        # Sharing loads pays only where rows straddle cache lines. Exact f32 has its own rule, below.
        shares = max(_row_costs(geometry)) > 1 and not geometry.exact
        if geometry.misfit() is None and (shares or geometry.cluster_size == 1):
            yield from _fitted(problem, config, cores)


def _configs(problem: Product, cores: int) -> Iterator[HopperConfig]:
    memory_bound = _memory_time(problem) > 1.5 * problem.flops / 2 / 64 * _MULTIPLY / cores
    bare = problem.program is None and problem.c_shape is None and problem.n % 8 == 0
    for tiling in _tilings(problem, cores):
        geometry = Geometry(problem, tiling)
        tiles, m = geometry.tiles * geometry.cluster_size, geometry.problem.m
        # SMs get unequal shares of a saturated memory, so there the hardware should deal out the work.
        turns = min(round(tiles / (6 * cores)), 16) if memory_bound and tiles >= 16 * cores else 0
        # A step of a small tile is over sooner than its barriers are.
        depth = 2 if (min(tiling.tile_m, m) + tiling.tile_n) <= 144 and problem.k >= 256 else 1
        steps = ceil_div(problem.k, 64 * depth)
        most_splits = min(cores // tiles, problem.k // 256, 256)  # that still run at once
        for splits in sorted({1, max(1, most_splits // 2), max(1, most_splits)}):
            # L2 merges loads only while blocks stay in step, which the pauses of exact f32 prevent.
            pauses = geometry.exact and tiles > cores // 2 and m > tiling.tile_m and splits == 1
            yield replace(
                tiling,
                splits=ceil_div(steps, ceil_div(steps, splits)),  # none of them empty
                turns=turns,
                depth=depth,
                stages=2 if problem.k <= 64 else 5 if tiling.ping_pong and bare else 4,
                group=_group(geometry),
                cluster_m=2 if pauses else tiling.cluster_m,
            )


@functools.lru_cache(maxsize=1024)
def ranked_configs(problem: Product, cores: int) -> tuple[HopperConfig, ...]:
    """The configs that fit, the fastest by the model first."""
    configs = list(dict.fromkeys(_configs(problem, cores)))
    flipping = (Geometry(problem, replace(config, flip_b=True)) for config in configs)
    geometries = [Geometry(problem, config) for config in configs] + [g for g in flipping if g.flips_b]
    fitting = (geometry for geometry in geometries if geometry.misfit() is None)
    return tuple(geometry.config for geometry in sorted(fitting, key=lambda g: estimated_time(g, cores)))


def default_config(problem: Product, cores: int) -> HopperConfig:
    return ranked_configs(problem, cores)[0]


def _changes(config: HopperConfig) -> list[dict[str, Any]]:
    return [
        {"cluster_m": 3 - config.cluster_m, "cluster_n": 1},
        {"group": 2 if config.group > 4 else 16},
        {"stages": 4 if config.stages > 4 else 6},
        {"depth": 3 - config.depth},
    ]


def candidates(problem: Product, cores: int) -> Iterator[HopperConfig]:
    """For tuning: the model's best tiles, then the settings that it cannot tell apart on the first few."""
    ranked = ranked_configs(problem, cores)
    variants = [replace(config, **change) for config in ranked[:2] for change in _changes(config)]
    for config in dict.fromkeys((*ranked[:6], *variants, *ranked[6:16])):
        if Geometry(problem, config).misfit() is None:
            yield config


def _xla_time(problem: Product, cores: int) -> float:
    """XLA at its best: every SM busy, and no time lost to partial tiles."""
    contiguous = (
        problem.m if problem.transpose_a else problem.k,
        problem.k if problem.transpose_b else problem.n,
        problem.n,
    )
    if is_exact_f32(problem):
        flops_per_core = 0.39e6
    else:
        # cuBLAS has no TMA kernels for rows that are not aligned.
        alignment = math.gcd(TMA_ALIGNMENT, *(size * problem.dtype.itemsize for size in contiguous))
        flops_per_core = {16: 12.5e6, 8: 7e6, 4: 5e6, 2: 3e6}[alignment] / problem.dtype.itemsize
    time = _LAUNCH + _slower(problem.flops / (flops_per_core * cores), 0.9 * _memory_time(problem))
    if (problem.program is not None or problem.c_shape is not None) and problem.m > 32:
        # The sums go through memory, in f32, on their way to the epilogue. With few rows XLA fuses it.
        time = max(time, _LAUNCH + min(problem.k / 64 * _SHORTEST_BLOCK, _LAUNCH))
        time += _SMALL_KERNEL + 8 * math.prod(problem.out_shape) / _MEMORY_RATE
    return time


def beats_xla(problem: Problem, cores: int) -> bool:
    """Only by a margin that is wider than the model's errors. Plain aligned products are a draw."""
    if isinstance(problem, Product):
        geometry = Geometry(problem, default_config(problem, cores))
        # The model is roughest where an f32 a is transposed first, or b inside the kernel.
        margin = 0.85 if geometry.factors[0].turned or geometry.flips_b else 0.97
        return estimated_time(geometry, cores) < margin * _xla_time(problem, cores)
    # Sums and transposes are a draw too, and XLA can fuse them into their neighbours. `transpose_1xw` wins.
    if isinstance(problem, Rearrangement):
        width = TMA_ALIGNMENT // problem.dtype.itemsize
        large = math.prod(problem.out_shape) * problem.dtype.itemsize > _L2_BYTES / 4
        return large and problem.k_first and problem.layout == Layout(width, 1) and problem.cols % width == 0
    return False
