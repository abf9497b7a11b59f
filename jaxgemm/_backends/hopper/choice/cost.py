"""A model of the time that a product takes, on these kernels and on XLA.

Times are in microseconds. The constants were fitted to measurements on an H100; an H200 has the same SMs.
"""

import math

from jaxgemm._backends.hopper.geometry import (
    SWIZZLE,
    TMA_ALIGNMENT,
    WGMMA_COLS,
    Geometry,
    aligned_row,
    is_exact_f32,
)
from jaxgemm._backends.hopper.kernels.exact import PLANES
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import Product

_LAUNCH = 2.0  # with filling the pipeline
_SMALL_KERNEL = 1.3
_SPLITTING = 6.0  # the two kernels that make the planes of exact f32, however small
L2_BYTES = 50 << 20
_SECTOR = 32  # bytes, the least that L2 reads or writes
_MEMORY_RATE, _L2_RATE = 2.9e6, 5.5e6  # bytes per microsecond
_MULTIPLY = 0.645 / (128 * 256)  # a block of k, for each element of the tile
_LOAD_ROW = 0.00105  # TMA, for 128 bytes
_STRADDLING = {16: 2.6, 32: 1.55, 64: 1.25, 128: 1}  # times as long, by the alignment of the rows
_DRIFT = 1.15  # over many turns blocks fall out of step, and L2 serves fewer of them with one read
_STRADDLING_DRIFT = 1.3  # the same on rows that straddle cache lines, where cut tiles drift at once
_UNMERGED = 1.78  # in clusters, L2 merges no reads
_UNMERGED_PAIRS = 2.15  # the same for pairs, on rows that straddle cache lines
_BLOCK_LATENCY, _STEP_LATENCY = 0.06, 0.04  # however few their rows
_SWAP = 1.02  # results leave in shorter runs
_WIDEST = 1.02  # these tiles leave room for only three stages
_CLUSTER_REFILL = 1.3  # from a stage's release until every block of a large cluster has it full again
_TWO_STAGES = 1.4  # no load can run ahead
_NARROW_STREAMING = 0.97  # tiles fitted to a few rows read memory a little faster
_STORE_BYTE = 1.35 / (128 * 256 * 2)
_PROGRAM_STEP = 0.14 / (128 * 256)  # for each element of the tile
_PROMOTION = 0.17 / (128 * 192)  # exact f32 empties its accumulators after each run
_FLIP_STEP, _FLIP_ROW = 0.45, 0.011  # a step's latency, and each row of b in it
_FLIP_CONTENTION = 0.11  # what a block's flip takes from wgmma
_REGISTER_ROW = 0.0028  # a block of one row of a, on its way through registers
_WIDE_SUMS = 1.12  # XLA's kernels with f32 results for 16-bit operands, which `backend="xla"` asks for
_SHORTEST_BLOCK = 0.15  # of k, however small the tile, until splitting k pays


def _slower(first: float, second: float) -> float:
    """Two units that work side by side also hold each other up when their times are close."""
    return (first**6 + second**6) ** (1 / 6)


def _memory_time(problem: Product) -> float:
    factors = (math.prod(problem.a_shape) + math.prod(problem.b_shape)) * problem.dtype.itemsize
    results = math.prod(problem.out_shape) * sum(dtype.itemsize for dtype in problem.result_dtypes)
    c = math.prod(problem.c_shape) * problem.c_dtype.itemsize if problem.c_shape and problem.c_dtype else 0
    total = factors + results + c
    return total / (_L2_RATE if total < 0.7 * L2_BYTES else _MEMORY_RATE)


def has_epilogue(problem: Product) -> bool:
    return problem.program is not None or problem.c_shape is not None


def is_memory_bound(problem: Product, cores: int) -> bool:
    return _memory_time(problem) > 1.5 * problem.flops / 2 / 64 * _MULTIPLY / cores


def _preparation_time(geometry: Geometry) -> float:
    problem, time = geometry.problem, _SPLITTING * geometry.exact
    for shape, factor in zip((problem.a_shape, problem.b_shape), geometry.factors, strict=True):
        one_pass = math.prod(shape) * problem.dtype.itemsize / _MEMORY_RATE
        if geometry.exact:
            time += one_pass * (1 + PLANES / 2)
            copied = aligned_row(shape[-1], problem.dtype.itemsize) != shape[-1]
        else:
            copied = factor.turned or factor.shape != shape[-2:]
        if copied:
            time += _SMALL_KERNEL + 2 * one_pass
    return time


def _epilogue_time(geometry: Geometry) -> float:
    problem, config = geometry.problem, geometry.config
    time = _STORE_BYTE * sum(dtype.itemsize for dtype in geometry.result_dtypes)
    row_bytes, narrow = geometry.posed.n * geometry.result_dtypes[0].itemsize, 1.0
    if row_bytes % TMA_ALIGNMENT:
        time *= 4
    elif geometry.chunk_cols == 16 and not config.swap:
        narrow = 2 if row_bytes % _SECTOR else 1.5
    if geometry.stores_directly:
        time *= 1.8
    if geometry.c_kind == "matrix":
        time += 2 * _STORE_BYTE * geometry.c_dtype.itemsize
    time *= narrow
    if problem.program is not None and config.splits == 1:
        time += _PROGRAM_STEP * len(problem.program.steps)
    return time * config.tile_m * config.tile_n


def _row_cost(geometry: Geometry, *offsets: int) -> float:
    """Of rows that start at sums of these. Only a flipped b is less aligned, and TMA does not load that."""
    return _STRADDLING.get(math.gcd(math.gcd(*offsets) * geometry.dtype.itemsize, SWIZZLE), 1)


def straddles(geometry: Geometry) -> bool:
    """TMA loads an operand whose rows do not start on cache lines."""
    return any(_row_cost(geometry, factor.shape[-1]) > 1 for factor in geometry.factors)


def _load_time(geometry: Geometry, turns: int, cores: int) -> float:
    """Of one block of k."""
    config, (a, b) = geometry.config, geometry.factors
    least = _UNMERGED if geometry.cluster_size > 1 else _DRIFT if turns > 2 else 1
    if geometry.cluster_size == 2 and straddles(geometry):
        least = _UNMERGED_PAIRS
    a_cost = max(least, _row_cost(geometry, a.shape[-1]))
    b_cost = max(least, _row_cost(geometry, b.shape[-1], geometry.cuts_b * config.tile_n))
    rows = a_cost * geometry.loaded_rows / config.cluster_n + b_cost * geometry.loaded_cols / config.cluster_m
    if straddles(geometry):
        if geometry.cluster_size == 1 and (turns > 2 or geometry.ends_inside_strip):
            rows *= _STRADDLING_DRIFT
        # Idle SMs leave more of L2 to the others. Whoever fetches a row, each block must still store it.
        busy = geometry.tiles * geometry.cluster_size / (turns * cores * geometry.residents)
        rows = _slower(rows * math.sqrt(max(busy, 0.7)), geometry.loaded_rows + geometry.loaded_cols)
    return _LOAD_ROW * rows


def _exact_slowdown(geometry: Geometry, turns: int) -> float:
    """Its tiles last six times as long, so blocks that share no loads drift further apart."""
    drifts = turns > 3 and geometry.cluster_size == 1
    unusual = geometry.config.swap or geometry.config.tile_m > 128
    return (1.07 if drifts else 1.03) * (1.06 if unusual else 1)


def estimated_time(geometry: Geometry, cores: int) -> float:
    problem, config = geometry.problem, geometry.config
    elements = config.tile_m * config.tile_n
    turns = ceil_div(geometry.tiles, geometry.wave(cores))
    latency = _BLOCK_LATENCY + _STEP_LATENCY / config.depth
    block = max(latency, _slower(_MULTIPLY * elements, _load_time(geometry, turns, cores)))
    if geometry.a_in_registers:
        alone = 1.35 if geometry.consumers_per_tile == 1 else 1  # nobody multiplies while it loads
        block = _slower(block, _REGISTER_ROW * config.tile_m * alone)
    if geometry.flips_b:
        block = _slower(block + _FLIP_CONTENTION, _FLIP_STEP / config.depth + _FLIP_ROW * geometry.block_k)
        block *= math.sqrt(geometry.residents)
    if geometry.cluster_size > 2:
        block = max(block, _CLUSTER_REFILL / ((geometry.stages - 1) * config.depth))
    if geometry.stages == 2 and geometry.k_steps > 2:
        block *= _TWO_STAGES
    main_loop = (
        geometry.steps * config.depth * block
        + geometry.exact * geometry.exact_order.runs * _PROMOTION * elements
    )
    epilogue = _epilogue_time(geometry)
    if config.ping_pong and not config.turns:
        alone = 1.4 * epilogue  # one warpgroup does all of it
        time = main_loop + (turns - 1) * _slower(main_loop, (main_loop + alone) / 2) + alone
    else:
        time = turns * (main_loop + epilogue)
    if config.swap and not straddles(geometry):
        time *= _SWAP
    if config.tile_n > WGMMA_COLS:
        time *= _WIDEST
    if geometry.exact:
        time *= _exact_slowdown(geometry, turns)
    memory = (_NARROW_STREAMING if config.tile_n < 32 else 1) * 0.9 * _memory_time(problem)
    time = _LAUNCH + _slower(time, memory) + _preparation_time(geometry)
    if config.splits > 1:
        time += _SMALL_KERNEL + 4 * config.splits * math.prod(problem.out_shape) / _MEMORY_RATE
    return time


def _xla_arithmetic_time(problem: Product, cores: int) -> float:
    if is_exact_f32(problem):
        return problem.flops / (0.39e6 * cores)
    contiguous = (
        problem.m if problem.transpose_a else problem.k,
        problem.k if problem.transpose_b else problem.n,
        problem.n,
    )
    alignment = math.gcd(TMA_ALIGNMENT, *(size * problem.dtype.itemsize for size in contiguous))
    flops_per_core = {16: 12.5e6, 8: 7e6, 4: 5e6, 2: 3e6}[alignment] / problem.dtype.itemsize
    flops = problem.flops / cores
    if alignment < TMA_ALIGNMENT:
        # cuBLAS has no TMA kernels for these rows, and its others leave about half a wave of tiles idle.
        flops += min(flops, 128 * 128 * problem.k)
    return flops / flops_per_core


def xla_time(problem: Product, cores: int) -> float:
    """XLA at its best: on aligned rows every SM is busy, and no time is lost to partial tiles."""
    if problem.n == 1:  # a reduction, which takes the epilogue with it
        return _LAUNCH + 0.9 * _memory_time(problem)
    time = _LAUNCH + _slower(_xla_arithmetic_time(problem, cores), 0.9 * _memory_time(problem))
    one_row = problem.m == 1 and not problem.transpose_b
    if problem.dtype.itemsize == 2 and (has_epilogue(problem) or one_row or problem.alpha_batch is not None):
        time *= _WIDE_SUMS
    elif problem.m <= 32 or not has_epilogue(problem):
        return time
    # The sums go through memory, in f32, on their way to the epilogue.
    time = max(time, _LAUNCH + min(problem.k / 64 * _SHORTEST_BLOCK, _LAUNCH))
    return time + _SMALL_KERNEL + 8 * math.prod(problem.out_shape) / _MEMORY_RATE
