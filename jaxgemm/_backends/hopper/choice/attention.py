"""The configs of the attention kernel, and whether it beats XLA's own steps or cuDNN."""

import functools
import itertools
from collections.abc import Sequence

import jax

from jaxgemm._backends.hopper.chip import Chip
from jaxgemm._backends.hopper.config import AttentionConfig
from jaxgemm._backends.hopper.sweep import sweeps
from jaxgemm._core.attention import KEYS, QUERIES, VALUE_WIDTH, WIDTH, Attention
from jaxgemm._core.backend import UnsupportedError
from jaxgemm._core.layout import round_up
from jaxgemm._core.masks import plain_scale

WIDEST = 256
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
def candidates(problem: Attention) -> Sequence[AttentionConfig]:
    """The default first. Two stages matter most, and then the longest steps."""
    configs = [
        AttentionConfig(consumers=consumers, keys=keys, queries=queries)
        for consumers in ((3, 2, 1) if _gains_from_a_third(problem) else (2, 3, 1))
        for keys, queries in itertools.product(*(_steps(problem, consumers, x) for x in (KEYS, QUERIES)))
    ]
    if not configs:
        check(problem, None)
    return sorted(configs, key=lambda x: any(y.stages < 2 for y in sweeps(problem, x)))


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


def beats_xla(problem: Attention, chip: Chip) -> bool:
    return problem.sizes[QUERIES] > 16


def beats_cudnn(problem: Attention) -> bool:
    """Our backward pass has seven products to its five, which shows once the heads are wide."""
    return not problem.d_out or problem.sizes[WIDTH] <= 64
