"""Chooses configs, and chooses between these kernels and XLA, by their modelled times."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from jaxgemm._backends.hopper.chip import Chip
from jaxgemm._backends.hopper.choice.cost import (
    estimated_time,
    has_epilogue,
    is_memory_bound,
    is_misaligned,
    xla_time,
)
from jaxgemm._backends.hopper.config import MAX_SPLITS, MAX_TILE_N, GemmConfig, GemvConfig, nonempty_splits
from jaxgemm._backends.hopper.geometry import (
    GEMV_COLS,
    GEMV_PERIOD,
    THREAD_LOADED_COLS,
    TMA_ALIGNMENT,
    Geometry,
    gemv_misfit,
    is_exact_f32,
)
from jaxgemm._core.layout import Layout, ceil_div, round_up
from jaxgemm._core.problem import F32, HALF_TYPES, Problem, Product, Rearrangement

_WIDE_TILE = 128 * 256  # from here on, loads keep up with the tensor cores in any order
_START_COLS = 24  # starting a tile takes about as long as this much more width
_SHORTEST_GEMV_PART = 8  # periods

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
_LARGE_CLUSTERS = ((2, 2), (4, 1), (1, 4), (4, 2), (2, 4))


def _group(geometry: Geometry) -> int:
    """In short bands neighbouring blocks load the same rows, which L2 merges; tall ones read b less often."""
    problem, config, l2_bytes = geometry.problem, geometry.config, geometry.chip.l2_bytes
    if problem.batch_size > 1 or config.tile_m * config.tile_n >= _WIDE_TILE:
        return 8
    if geometry.exact:
        return 4  # no band's terms stay in L2, so only merging counts
    k_bytes = problem.k * problem.dtype.itemsize
    if k_bytes <= 512 and not config.swap and problem.n * k_bytes <= l2_bytes / 8:
        return 1  # writing is most of the work, and whole rows are written fastest
    # A swapped result is written in its own order only by tall bands.
    streamed = problem.n * max(k_bytes, config.swap * problem.m * problem.result_dtypes[0].itemsize)
    short = 2 if config.tile_m > 128 else 4
    if streamed > l2_bytes and 4 * short * config.tile_m * k_bytes <= l2_bytes / 4:
        return 4 * short
    return 2 * short if problem.n * k_bytes > 0.4 * l2_bytes else short


def _most_splits(problem: Product, tiles: int, wave: int) -> int:
    """Parts of k that still all run at once."""
    return max(1, min(wave // tiles, problem.k // 256, MAX_SPLITS))


def _worth_cutting(geometry: Geometry) -> bool:
    """False for a tile that ends inside a strip of b, where aligned tiles do as well."""
    if not geometry.ends_inside_strip or is_misaligned(geometry):
        return True
    # It loads so much that L2 must merge the reads of blocks, which stay in step for one wave. With k
    # contiguous in a, swapping fits the wave instead.
    cores = geometry.chip.cores
    return not geometry.a_k_major and geometry.config.tile_n % 32 == 0 and cores / 2 < geometry.tiles <= cores


def _fitted(problem: Product, config: GemmConfig, chip: Chip) -> Iterator[GemmConfig]:
    """The two widths whose last wave leaves the least of the card idle, and the best one for a split k."""
    geometry = Geometry(problem, config, chip)
    across, wave = geometry.tiles // geometry.tiles_n, geometry.wave

    def tiles(tile_n: int) -> int:
        return across * ceil_div(geometry.problem.n, tile_n * config.cluster_n)

    def work(tile_n: int) -> int:
        return ceil_div(tiles(tile_n), wave) * (tile_n + _START_COLS)

    def split_work(tile_n: int) -> float:
        return work(tile_n) / _most_splits(problem, tiles(tile_n), wave)

    def usable(widths: Iterable[int]) -> Iterator[GemmConfig]:
        geometries = (Geometry(problem, replace(config, tile_n=tile_n), chip) for tile_n in widths)
        return (g.config for g in geometries if g.misfit() is None and _worth_cutting(g))

    narrowest = 32 if config.tile_m > 128 else 64  # or a step is over sooner than its barriers are
    # A b with n contiguous is loaded in whole strips, so other widths cost more and do not crowd those out.
    for step in dict.fromkeys((geometry.tile_n_step, geometry.finest_tile_n_step)):
        widths = range(round_up(narrowest, step), MAX_TILE_N + 1, step)
        yield from itertools.islice(usable(sorted(widths, key=work)), 2)
        yield from itertools.islice(usable(sorted(widths, key=split_work)), 1)


def _ways_to_read(problem: Product, config: GemmConfig, chip: Chip) -> Iterator[GemmConfig]:
    yield config
    if Geometry(problem, in_registers := replace(config, a_in_registers=True), chip).a_in_registers:
        yield in_registers


def _tilings(problem: Product, chip: Chip) -> Iterator[GemmConfig]:
    fixed = [GemmConfig(tile_m=m, tile_n=n, ping_pong=ping_pong) for m, n, ping_pong in _TILES]
    if problem.m <= 64:  # swapped, the tile can be as narrow as the product
        width = round_up(problem.m, 16 if problem.is_quantized and problem.m > 32 else 8)
        fixed += [GemmConfig(tile_m=m, tile_n=width, swap=True, ping_pong=problem.gated) for m in (64, 128)]
    if not problem.transpose_b and (problem.dtype == F32 or problem.n % 8):
        fixed += [
            GemmConfig(tile_m=m, tile_n=THREAD_LOADED_COLS, threads_load_b=True) for m in (64, 128, 256)
        ]
    for config in fixed:
        if _worth_cutting(Geometry(problem, config, chip)):
            yield from _ways_to_read(problem, config, chip)
    # Only the measured card is known to run so many large clusters at once. One too many doubles the time.
    large = (
        chip.cores == chip.measured_cores and min(problem.m, problem.n) >= 512 and not is_exact_f32(problem)
    )
    for swap, (tile_m, ping_pong), (cluster_m, cluster_n) in itertools.product(
        (False, True), _FITTED_TILES, _CLUSTERS + large * _LARGE_CLUSTERS
    ):
        unfitted = GemmConfig(
            tile_m=tile_m, tile_n=64, ping_pong=ping_pong, swap=swap, cluster_m=cluster_m, cluster_n=cluster_n
        )
        for config in _ways_to_read(problem, unfitted, chip):
            geometry = Geometry(problem, config, chip)
            # Sharing loads pays only where rows are misaligned, or blocks drift far apart.
            shares = is_misaligned(geometry) or (geometry.exact and cluster_m > 1)
            if geometry.misfit() is None and (shares or geometry.cluster_size == 1):
                yield from _fitted(problem, config, chip)


def _depth(geometry: Geometry) -> int:
    """A step of a small tile is over sooner than its barriers are, and threads that load b wait in each."""
    config, k = geometry.config, geometry.problem.k
    if k < 256 or geometry.residents > 1:
        return 1
    if config.tile_m + config.tile_n <= 88 and k >= 1024:
        return 4
    return (
        2 if min(config.tile_m, geometry.problem.m) + config.tile_n <= 144 or geometry.threads_load_b else 1
    )


def _stages(geometry: Geometry) -> int:
    problem = geometry.original
    if problem.k <= 64:
        return 2
    narrow_cut = geometry.cuts_b and geometry.config.tile_n < 128 and not is_misaligned(geometry)
    if (geometry.exact and problem.k >= 512) or narrow_cut:  # their loads barely keep up
        return 8
    if geometry.cluster_size > 2 and problem.k >= 1024:  # a stage is free only when all blocks have left it
        return 5
    # Otherwise shared memory is better spent on the epilogue's chunks than on a fifth stage.
    light_epilogue = not has_epilogue(problem) and problem.n % 8 == 0 and problem.k > 256
    return 5 if geometry.config.ping_pong and light_epilogue else 4


def _configs(problem: Product, chip: Chip) -> Iterator[GemmConfig]:
    # SMs get unequal shares of a saturated memory. If blocks start quickly, the hardware deals out work.
    dealt = is_memory_bound(problem, chip) and problem.k <= 64
    for tiling in dict.fromkeys(_tilings(problem, chip)):
        geometry = Geometry(problem, tiling, chip)
        tiles = geometry.tiles * geometry.cluster_size
        few = min(round(tiles / (6 * chip.cores)), 16) if dealt and tiles >= 16 * chip.cores else 0
        depth = _depth(geometry)
        steps = ceil_div(problem.k, (128 if problem.is_quantized else 64) * depth)
        most_splits = _most_splits(problem, geometry.tiles, geometry.wave)
        for splits in sorted({1, max(1, most_splits // 2), most_splits}):
            yield replace(
                tiling,
                splits=nonempty_splits(steps, splits),
                tiles_per_block=1 if geometry.residents > 1 else few,
                depth=depth,
                stages=_stages(geometry),
                group=_group(geometry),
            )


@functools.lru_cache(maxsize=1024)
def ranked_configs(problem: Product, chip: Chip) -> tuple[GemmConfig, ...]:
    """The configs for the tensor cores that fit, the fastest by the model first."""
    geometries = (Geometry(problem, config, chip) for config in dict.fromkeys(_configs(problem, chip)))
    fitting = (geometry for geometry in geometries if geometry.misfit() is None)
    return tuple(geometry.config for geometry in sorted(fitting, key=estimated_time))


def _changes(config: GemmConfig) -> list[dict[str, Any]]:
    return [
        {"cluster_m": 2 if config.cluster_m == 1 else 1, "cluster_n": 1},
        {"group": 2 if config.group > 4 else 16},
        {"stages": 4 if config.stages > 4 else 6},
        {"depth": 1 if config.depth == 2 else 2},
    ]


def _paired(geometry: Geometry) -> GemmConfig | None:
    """With narrow tiles, as a gate's are, and many rows, neighbours gain by sharing loads."""
    config, is_even = geometry.config, geometry.tiles_m % 2 == 0
    if not (is_even and geometry.cluster_size == 1 < geometry.tiles_n):
        return None
    paired = replace(config, cluster_m=2, group=min(config.group, 8))
    return None if replace(geometry, config=paired).misfit() else paired


def gemm_candidates(problem: Product, chip: Chip) -> Iterator[GemmConfig]:
    """The model's best tiles, then the settings that it cannot tell apart on the first few."""
    ranked = ranked_configs(problem, chip)
    if problem.gated and (paired := _paired(Geometry(problem, ranked[0], chip))):
        ranked = paired, *ranked
    yield ranked[0]
    variants = [replace(config, **change) for config in ranked[:2] for change in _changes(config)]
    for config in dict.fromkeys((*ranked[1:6], *variants, *ranked[6:16])):
        if config != ranked[0] and Geometry(problem, config, chip).misfit() is None:
            yield config


def statistics_config(problem: Product, chip: Chip) -> GemmConfig | None:
    """A consumer must hold whole rows of sums. Ping-pong hides the exponentials, and wider tiles spill."""
    usable = [x for x in ranked_configs(problem, chip) if x.splits == 1 and not x.swap]
    best = min(usable, key=lambda x: (x.tile_m, x.tile_n, x.ping_pong) != (128, 128, True), default=None)
    return best and (_paired(Geometry(problem, best, chip)) or best)


def gemv_candidates(problem: Product, chip: Chip) -> list[GemvConfig]:
    """Some where the tensor cores could not read b in place, and otherwise none."""
    unaligned = problem.n > 1 and problem.n * problem.dtype.itemsize % TMA_ALIGNMENT != 0
    if gemv_misfit(problem) or not (unaligned or is_exact_f32(problem)):
        return []
    tiles, periods = problem.batch_size * ceil_div(problem.n, GEMV_COLS), problem.k // GEMV_PERIOD

    def split_for(blocks: int) -> GemvConfig:
        splits = max(1, min(blocks // tiles, periods // _SHORTEST_GEMV_PART, MAX_SPLITS))
        return GemvConfig(splits=nonempty_splits(periods, splits))

    # Rounded down, four blocks for each SM leave the two that keep the memory busy.
    return list(dict.fromkeys(split_for(blocks * chip.cores) for blocks in (4, 2, 8)))


def gates(problem: Product, chip: Chip) -> bool:
    def best(x: Product) -> Geometry:
        return Geometry(x, ranked_configs(x, chip)[0], chip)

    if not ranked_configs(problem, chip) or best(problem).copies_b:
        return False
    time = estimated_time(best(problem))
    apart = sum(estimated_time(best(x)) for x in problem.in_two_steps(problem.dtype))
    if is_memory_bound(problem, chip):  # the model overrates tiles that read the weights again
        return best(problem).tiles_n == 1 and time < apart
    return chip.margin * time < apart  # and it leaves out what pairs of blocks gain


def beats_xla(problem: Problem, chip: Chip) -> bool:
    """Only by a margin that is wider than the model's errors. Plain aligned products are a draw."""
    if isinstance(problem, Product):
        if gemv_candidates(problem, chip):  # small ones are all start-up, and narrow ones leave threads idle
            large = problem.n >= 512 and math.prod(problem.b_shape) * problem.dtype.itemsize >= 8 << 20
            return large and problem.b.batch == problem.batch  # XLA reads a shared b only once
        geometry = Geometry(problem, ranked_configs(problem, chip)[0], chip)
        misaligned = is_misaligned(geometry) and min(problem.m, problem.n) >= 512
        if misaligned and problem.k >= 512 and problem.dtype in HALF_TYPES and has_epilogue(problem):
            return True  # such rows slow XLA's loads as much as ours, which its model leaves out
        # The model is roughest there, and where an f32 a is transposed, threads load b, or a.T is thin.
        short_columns = problem.transpose_a and 1 < problem.m <= 32
        rough = misaligned or geometry.operands[0].transposed or geometry.threads_load_b or short_columns
        margin = chip.rough_margin if rough and not geometry.exact else chip.margin
        in_loop = problem.a.is_slice or problem.b.is_slice  # where the host's cost is paid only once
        on_host = chip.host_call if problem.as_written and not in_loop else 0
        return estimated_time(geometry) + on_host < margin * xla_time(problem, chip)
    # Sums and transposes are a draw too, and XLA can fuse them into their neighbours. `transpose_1xw` wins.
    if isinstance(problem, Rearrangement):
        width = TMA_ALIGNMENT // problem.dtype.itemsize
        large = math.prod(problem.out_shape) * problem.dtype.itemsize > chip.l2_bytes / 4
        return large and problem.k_first and problem.layout == Layout(width, 1) and problem.cols % width == 0
    return False
