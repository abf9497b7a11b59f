"""The configs for grouped products. Sizes are not known while tracing, so a typical group decides."""

from collections.abc import Iterator
from dataclasses import replace

from jaxgemm._backends.hopper.chip import Chip
from jaxgemm._backends.hopper.config import GemmConfig
from jaxgemm._backends.hopper.geometry import THREAD_LOADED_COLS, Geometry, is_exact_f32
from jaxgemm._core.layout import round_up
from jaxgemm._core.problem import F32, Product

_LARGE_GROUP = 1024  # rows. Smaller groups are bound by the memory, and wide tiles gain them nothing
_WIDE = GemmConfig(tile_m=128, tile_n=256)
_ALTERNATING = GemmConfig(tile_m=128, tile_n=128, ping_pong=True, stages=5)
_WIDE_ALTERNATING = GemmConfig(tile_m=128, tile_n=192, ping_pong=True)
_SHORT = GemmConfig(tile_m=64, tile_n=128, stages=8)
_NARROW = GemmConfig(tile_m=64, tile_n=64, depth=2)
_OTHERS = (
    _ALTERNATING,
    GemmConfig(tile_m=128, tile_n=128, stages=6),
    _WIDE,
    _WIDE_ALTERNATING,
    GemmConfig(tile_m=64, tile_n=256, ping_pong=True),
    GemmConfig(tile_m=192, tile_n=192),
    _SHORT,
    _NARROW,
)


def _preferred(problem: Product) -> Iterator[GemmConfig]:
    typical, rows = problem.typical_group(), problem.typical_group().m

    def pads_little(config: GemmConfig) -> bool:
        return round_up(problem.n, config.tile_n) <= 1.05 * round_up(problem.n, _ALTERNATING.tile_n)

    if problem.grouped == "k":  # short sums are bound by their stores, which get the fifth stage's memory
        is_long = typical.k >= _LARGE_GROUP and pads_little(_WIDE_ALTERNATING)
        yield _WIDE_ALTERNATING if is_long else replace(_ALTERNATING, stages=4)
        return
    # TMA could read these weights only from a copy of them all.
    if not problem.transpose_b and not is_exact_f32(problem) and (problem.dtype == F32 or problem.n % 8):
        tall = rows > 64
        yield GemmConfig(tile_m=64 << tall, tile_n=THREAD_LOADED_COLS, threads_load_b=True, depth=1 + tall)
    if rows <= 32:
        yield _SHORT
    if rows >= _LARGE_GROUP and pads_little(_WIDE):
        yield _WIDE


def gemm_candidates(problem: Product, chip: Chip) -> Iterator[GemmConfig]:
    """The default first."""

    def fits(config: GemmConfig) -> bool:
        return Geometry(problem, config, chip).misfit() is None

    tilings = list(filter(fits, dict.fromkeys((*_preferred(problem), *_OTHERS, replace(_NARROW, depth=1)))))
    if problem.dtype == F32 and not is_exact_f32(problem):  # which spares a pass that rounds the rows
        tilings[:1] = filter(fits, (replace(tilings[0], a_in_registers=True), tilings[0]))
    shared = [replace(config, cluster_n=2) for config in tilings[:2]] + [replace(tilings[0], cluster_m=2)]
    return filter(fits, tilings + shared)
