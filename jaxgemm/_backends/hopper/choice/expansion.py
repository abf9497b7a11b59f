"""Which products by quantized weights wgmma takes, with which configs, and where it beats the others."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxgemm._backends.hopper.chip import Chip
from jaxgemm._backends.hopper.choice import quantized
from jaxgemm._backends.hopper.config import GemmConfig, nonempty_splits
from jaxgemm._backends.hopper.geometry import WGMMA_COLS, Geometry
from jaxgemm._core.blocks import E5M2
from jaxgemm._core.layout import ceil_div, round_up
from jaxgemm._core.problem import F16, FEW_ROWS, HALF_TYPES, Product

# A line of weights takes as long to expand as to multiply by so many more rows, and the two overlap little.
_EXPANDING, _OVERLAP = 85, 0.73
_ALONE = 1.7  # more for expanding, if there is one consumer
_START = 300  # a tile's start and end take as long as so much more of k
_LEAST_WORK = 1 << 29  # multiply-adds, below which the kernel for a few rows starts sooner
_BESIDE_OFFSETS = 160 * 1024  # bytes of stages that leave L1 room for two arrays' lines
_MOST_CANDIDATES = 12


def refusal(problem: Product) -> str | None:
    scales = problem.b.scales
    if problem.dtype not in HALF_TYPES or problem.gated:
        return "wgmma expands weights only for 16-bit rows, and with no gate"
    if (
        scales
        and (scales.k < problem.k and scales.k % 16)
        and (scales.lines < problem.n and scales.lines % 16)
    ):
        return "wgmma expands weights only in blocks with a side that is a multiple of 16"
    if scales and (problem.dtype, problem.b.dtype) == (F16, E5M2) and scales.dtype != F16:
        return "f16 lacks the range for both e5m2 weights and their scales"
    entries = ceil_div(problem.n, scales.lines) * ceil_div(problem.k, scales.k) if scales else 0
    return "the Hopper kernels index a matrix of scales with 31 bits" if entries >= 2**31 else None


def _time(geometry: Geometry) -> float:
    """In microseconds."""
    problem, config, terms = geometry.original, geometry.config, geometry.chip.terms
    rows = (config.tile_n + _EXPANDING * (_ALONE if geometry.consumers == 1 else 1)) * _OVERLAP
    tile = terms.multiply * config.tile_m * rows * (geometry.k_steps * geometry.step_k + _START) / 64
    tiles = geometry.tiles - geometry.tiles_m * (problem.groups // 2)  # half of each group's last is empty
    time = terms.launch + max(ceil_div(tiles, geometry.wave) * tile, problem.nbytes / terms.memory_rate)
    partial_sums = 4 * config.splits * problem.batch_size * problem.m * problem.n
    return time + (terms.small_kernel + 2 * partial_sums / terms.l2_rate) * (config.splits > 1)


def _geometries(problem: Product, chip: Chip) -> Iterator[Geometry]:
    rows, has_offsets = problem.typical_group().m, problem.b.scales and problem.b.scales.format.has_offset
    # The narrowest tiles that cover the rows in so many parts.
    parts = (ceil_div(rows, widest) + more for widest in (WGMMA_COLS, 128) for more in (0, 1, 2))
    widths = dict.fromkeys(round_up(ceil_div(rows, x), 16) for x in parts)
    for tile_m, tile_n in itertools.product((128, 192, 256, 64), widths):
        deepest = (
            Geometry(problem, GemmConfig(tile_m=tile_m, tile_n=tile_n, swap=True, depth=depth), chip)
            for depth in (4, 2, 1)
        )
        if found := next(
            (x for x in deepest if not x.misfit() and x.step_k <= max(64, problem.k // 4)), None
        ):
            most = 1 if problem.grouped else max(1, min(found.wave // found.tiles, problem.k // 512))
            loads_offsets = has_offsets and not found.staged_scales
            stages = 3 if loads_offsets and 4 * found.stage_bytes > _BESIDE_OFFSETS else 4
            for splits in {nonempty_splits(found.k_steps, x) for x in (1, ceil_div(most, 2), most)}:
                yield replace(found, config=replace(found.config, splits=splits, stages=stages))


@functools.lru_cache(maxsize=1024)
def candidates(problem: Product, chip: Chip) -> Sequence[GemmConfig]:
    """The fastest by the model first."""
    if problem.a.is_quantized or refusal(problem):
        return ()
    ranked = sorted(_geometries(quantized.as_multiplied(problem), chip), key=_time)
    return [x.config for x in ranked[:_MOST_CANDIDATES]]


def is_default(problem: Product, chip: Chip) -> bool:
    """The kernel for a few rows reads the weights again for every 32, and only along k."""
    if not candidates(problem, chip):
        return False
    typical = problem.typical_group()
    has_many_rows = typical.m > FEW_ROWS or (typical.m > 16 and typical.flops > 2 * _LEAST_WORK)
    return has_many_rows or not problem.b.k_major or bool(quantized.refusal(problem))
