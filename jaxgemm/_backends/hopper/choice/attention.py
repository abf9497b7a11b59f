"""The configs of the attention kernel, and whether it beats XLA's own steps or cuDNN."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax

from jaxgemm._backends.hopper.chip import Chip
from jaxgemm._backends.hopper.config import MAX_SPLITS, AttentionConfig
from jaxgemm._backends.hopper.geometry import WGMMA_ROWS
from jaxgemm._backends.hopper.sweep import Sweep, sweeps
from jaxgemm._core.attention import FEW_QUERIES, KEYS, QUERIES, VALUE_WIDTH, WIDTH, Attention
from jaxgemm._core.layout import ceil_div, round_up
from jaxgemm._core.masks import MOST_SPLIT_TILES, plain_scale
from jaxgemm._core.reasons import UnsupportedError

WIDEST = 256
_MOST_SPLITS, _MERGING = 32, 0.04
_LEAST_SCORES = 32 * 32
_STEPS = 128, 96, 64, 48, 32, 16


def check(problem: Attention, config: AttentionConfig | None) -> None:
    if (width := max(problem.shape((WIDTH, VALUE_WIDTH)))) > WIDEST:
        raise UnsupportedError(f"its heads are {width} wide, and the Hopper kernel stops at {WIDEST}")
    if problem.precision == jax.lax.Precision.HIGHEST:
        raise UnsupportedError("the Hopper kernel multiplies f32 as TF32, and the model asks for more")
    if config is None:
        raise UnsupportedError("the arrays on its scores do not fit in shared memory")
    for sweep in sweeps(problem, config):
        if misfit := sweep.misfit():
            raise ValueError(f"{config} does not fit this attention: {misfit}")


@functools.lru_cache(maxsize=256)
def candidates(problem: Attention, chip: Chip) -> Sequence[AttentionConfig]:
    """The default first. Two stages matter most, and then the longest steps."""
    configs = [
        AttentionConfig(consumers=consumers, keys=keys, queries=queries)
        for consumers in ((3, 2, 1) if _gains_from_a_third(problem) else (2, 3, 1))
        for keys, queries in itertools.product(*(_steps(problem, consumers, x) for x in (KEYS, QUERIES)))
    ]
    if not configs:
        check(problem, None)
    configs.sort(key=lambda x: any(y.stages < 2 for y in sweeps(problem, x)))
    return [*_with_split_keys(problem, configs, chip), *configs] if has_few_queries(problem) else configs


def has_few_queries(problem: Attention) -> bool:
    """As generation has, over a cache."""
    queries, keys = problem.sizes[:2]
    return not problem.d_out and queries <= FEW_QUERIES and keys >= 4 * queries


def _with_split_keys(
    problem: Attention, configs: Sequence[AttentionConfig], chip: Chip
) -> Iterator[AttentionConfig]:
    """So that all SMs read, in as few parts as will do. Each part is a result that must be merged."""
    heads = problem.size(problem.batch)

    def sweep_of(config: AttentionConfig) -> Sweep:
        return sweeps(problem, replace(config, key_splits=1))[0]

    def time(splits: int) -> float:
        return ceil_div(heads * splits, chip.cores) / splits * (1 + _MERGING * math.log2(splits))

    for config in sorted(configs[:3], key=lambda x: -sweep_of(x).residents * (heads > chip.cores)):
        sweep = sweep_of(config)
        tiles = ceil_div(problem.sizes[KEYS], sweep.step)
        fewest = ceil_div(tiles, MOST_SPLIT_TILES)
        counts = range(fewest, min(tiles, max(fewest, _MOST_SPLITS), MAX_SPLITS) + 1)
        for splits in sorted(counts, key=time)[:3]:
            own = replace(config, key_splits=splits)
            if not any(x.misfit() or x.stages < 2 for x in sweeps(problem, own)):
                yield own


def _steps(problem: Attention, consumers: int, side: int) -> list[int]:
    """The three best that fit, for streaming that side."""
    found: dict[tuple[int, ...], tuple[bool, int]] = {}
    for step in _STEPS:
        config = AttentionConfig(consumers=consumers, keys=step, queries=step)
        own = [x for x in sweeps(problem, config) if x.other == side]
        if not any(x.misfit() for x in own):
            found.setdefault(tuple(x.step for x in own), (all(x.stages > 1 for x in own), step))
    return [step for _, step in sorted(found.values(), reverse=True)][:3]


def _gains_from_a_third(problem: Attention) -> bool:
    """Narrow heads wait for their exponentials. But taller tiles cut more masks, and overhang further."""
    queries, is_narrow = problem.sizes[QUERIES], problem.sizes[VALUE_WIDTH] * problem.dtype.itemsize <= 128
    is_plain = not problem.d_out and plain_scale(problem.program) is not None and not problem.inputs
    return is_narrow and is_plain and round_up(queries, 192) <= 1.15 * round_up(queries, 128)


def beats_xla(problem: Attention) -> bool:
    """A head takes at least the time of one whole tile, so tiny ones are XLA's."""
    queries, keys = problem.sizes[:2]
    return min(queries, WGMMA_ROWS) * keys >= _LEAST_SCORES or keys > _STEPS[0]


def beats_cudnn(problem: Attention) -> bool:
    """Our backward pass has seven products to its five, which shows once the heads are wide."""
    return not problem.d_out or problem.sizes[WIDTH] <= 64
