"""When the kernel of row.py applies, and its configs: those with a tile one row tall."""

from dataclasses import replace

from jaxgemm._backends.hopper.config import HopperConfig, nonempty_splits
from jaxgemm._backends.hopper.geometry import TMA_ALIGNMENT, is_exact_f32
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import Product

PERIOD = 8  # rows of b, after which their alignment repeats
LOADED_COLS = 128
WHOLE_K = HopperConfig(tile_m=1, tile_n=LOADED_COLS - PERIOD)  # the columns that every misalignment leaves
_MOST_COLS = 2**27  # the offsets within a period have 32 bits
_SHORTEST_PART = 8  # periods


def misfit(problem: Product, config: HopperConfig) -> str | None:
    if replace(config, splits=1) != WHOLE_K:
        return f"tile_m=1 needs tile_n={WHOLE_K.tile_n}, and has no other setting than splits"
    if problem.m > 1 or problem.transpose_b or problem.k % PERIOD or problem.n > _MOST_COLS:
        return f"tile_m=1 needs one row, a plain b, n up to {_MOST_COLS:,} and k a multiple of {PERIOD}"
    return None


def row_configs(problem: Product, cores: int) -> list[HopperConfig]:
    """The default first, where the tensor cores could not read b in place, and otherwise none."""
    unaligned = problem.n > 1 and problem.n * problem.dtype.itemsize % TMA_ALIGNMENT != 0
    if misfit(problem, WHOLE_K) or not (unaligned or is_exact_f32(problem)):
        return []
    tiles, periods = problem.batch_size * ceil_div(problem.n, WHOLE_K.tile_n), problem.k // PERIOD

    def split_for(blocks: int) -> HopperConfig:
        splits = max(1, min(blocks // tiles, periods // _SHORTEST_PART, 256))
        return replace(WHOLE_K, splits=nonempty_splits(periods, splits))

    # Rounded down, four blocks for each SM leave the two that keep the memory busy.
    return list(dict.fromkeys(split_for(blocks * cores) for blocks in (4, 2, 8)))
