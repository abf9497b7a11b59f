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
from jaxgemm._pallas.hopper.geometry import TMA_ALIGNMENT, Geometry, is_exact_f32
from jaxgemm._problem import Problem, Product, Rearrangement

_LAUNCH = 2.0  # with filling the pipeline
_SMALL_KERNEL = 1.3
_MEMORY_RATE = 2.9e6  # bytes per microsecond
_MULTIPLY = 0.645 / (128 * 256)  # a block of k, for each element of the tile
_LOAD_ROW = 0.00105  # TMA, for 128 bytes
_DRIFT = 1.15  # over many turns blocks fall out of step, and L2 serves fewer of them with one read
_STORE_BYTE = 1.35 / (128 * 256 * 2)
_PROGRAM_STEP = 0.14 / (128 * 256)  # for each element of the tile
_PROMOTION = 0.5 / (128 * 192)  # exact f32 empties its accumulators in each segment
_FLIP, _FLIP_CONTENTION = 0.58, 0.11  # a block: the flip alone, and what it takes from wgmma
_SHORTEST_BLOCK = 0.15  # of k, however small the tile, until splitting k pays
_CACHED_BYTES = 12 << 20  # an operand this small stays in L2 whatever the order of the tiles

_TILES = (
    *itertools.product((64, 128), (64, 128, 192, 256), (False, True)),
    (192, 128, True),
    (192, 192, False),
    (256, 64, True),
    (256, 128, False),
)
_TRANSPOSED_B_TILES = (
    (64, 32, False),
    (128, 96, False),
    (128, 160, False),
    (128, 160, True),
    (128, 224, False),
)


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
            moved = 10 if geometry.exact else 2 * problem.dtype.itemsize
            time += _SMALL_KERNEL + math.prod(shape) * moved / _MEMORY_RATE
    return time


def _epilogue_time(geometry: Geometry) -> float:
    problem, config = geometry.problem, geometry.config
    time = _STORE_BYTE * sum(dtype.itemsize for dtype in geometry.result_dtypes)
    if problem.n * geometry.result_dtypes[0].itemsize % TMA_ALIGNMENT:
        time *= 4
    if geometry.c_kind == "matrix":
        time += 2 * _STORE_BYTE * geometry.c_dtype.itemsize
    if problem.program is not None and config.splits == 1:
        time += _PROGRAM_STEP * len(problem.program.steps)
    return time * config.tile_m * config.tile_n


def estimated_time(geometry: Geometry, cores: int) -> float:
    problem, config = geometry.problem, geometry.config
    elements = config.tile_m * config.tile_n
    turns = ceil_div(geometry.tiles, max(1, cores // geometry.cluster_size))
    rows = geometry.loaded_rows / config.cluster_n + config.tile_n / config.cluster_m
    block = _slower(_MULTIPLY * elements, _LOAD_ROW * rows * (_DRIFT if turns > 2 else 1))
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
    time = _LAUNCH + _slower(time, 0.9 * _memory_time(problem)) + _preparation_time(geometry)
    if config.splits > 1:
        time += _SMALL_KERNEL + 4 * config.splits * math.prod(problem.out_shape) / _MEMORY_RATE
    return time


def _group(problem: Product, tile_m: int, ping_pong: bool) -> int:
    """Short bands write the result in nearly its own order; tall ones read b less often."""
    k_bytes = problem.k * problem.dtype.itemsize
    if problem.batch_size > 1 or not ping_pong:
        return 8
    if problem.n * k_bytes <= _CACHED_BYTES:
        return 2 if tile_m > 128 else 4
    return 16 if 16 * tile_m * k_bytes <= _CACHED_BYTES else 8


def _configs(problem: Product, cores: int) -> Iterator[HopperConfig]:
    memory_bound = _memory_time(problem) > 1.5 * problem.flops / 2 / 64 * _MULTIPLY / cores
    bare = problem.program is None and problem.c_shape is None and problem.n % 8 == 0
    for tile_m, tile_n, ping_pong in _TILES + _TRANSPOSED_B_TILES:
        tiles = problem.batch_size * ceil_div(problem.m, tile_m) * ceil_div(problem.n, tile_n)
        # SMs get unequal shares of a saturated memory, so there the hardware should deal out the work.
        turns = min(round(tiles / (6 * cores)), 16) if memory_bound and tiles >= 16 * cores else 0
        # A step of a small tile is over sooner than its barriers are.
        depth = 2 if (min(tile_m, problem.m) + tile_n) <= 144 and problem.k >= 256 else 1
        steps = ceil_div(problem.k, 64 * depth)
        most_splits = min(cores // tiles, problem.k // 256, 256)  # that still run at once
        for splits in sorted({1, max(1, most_splits // 2), max(1, most_splits)}):
            yield HopperConfig(
                tile_m=tile_m,
                tile_n=tile_n,
                ping_pong=ping_pong,
                splits=ceil_div(steps, ceil_div(steps, splits)),  # none of them empty
                turns=turns,
                depth=depth,
                stages=2 if problem.k <= 64 else 5 if ping_pong and bare else 4,
                group=_group(problem, tile_m, ping_pong),
                # L2 merges loads only while blocks stay in step, which the pauses of exact f32 prevent.
                cluster_m=2
                if is_exact_f32(problem) and tiles > cores // 2 and problem.m > tile_m and splits == 1
                else 1,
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
        {"cluster_m": 3 - config.cluster_m},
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
        large = math.prod(problem.out_shape) * problem.dtype.itemsize > _CACHED_BYTES
        return large and problem.k_first and problem.layout == Layout(width, 1) and problem.cols % width == 0
    return False
