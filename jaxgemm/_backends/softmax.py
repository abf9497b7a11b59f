"""The arithmetic on one tile of attention's scores, which every kernel shares."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core.attention import (
    D_SCORE,
    FIRST_ARRAY,
    KEY_INDEX,
    QUERIES,
    QUERY_INDEX,
    SCORE,
    VALUE_WIDTH,
    WEIGHT,
    Attention,
    Tensor,
)
from jaxgemm._core.masks import aligned, mask_of, plain_scale
from jaxgemm._core.program import ACCUMULATOR, Builder, Program

LOG2_E = math.log2(math.e)
LOWEST = float(np.finfo(np.float32).min)  # a row's top starts here, so that -inf less it is no NaN
# What a backward pass knows of each row: its top, the log2 of its total, both as one log2, and `d_out @ out`.
ROW_TERMS = TOP, LOG_TOTAL, LOG_SUM, DELTA = range(-4, 0)
D_PROBABILITY = -5  # these five are further inputs of `gradient_program`


@functools.lru_cache(maxsize=256)
def forward_program(problem: Attention, is_clear: bool, bounded: int | None) -> tuple[Program, float | None]:
    """The scores and the weights. If the former still lack a scale, that too.

    `bounded` is the label whose last tile is cut short. Such a tile is never clear.
    """
    builder, program = Builder(), _program(problem, is_clear)
    score, weight = builder.copy(program)[:2]
    if is_clear and (scale := plain_scale(program)):
        return builder.finish(ACCUMULATOR, weight), scale
    inside = _bounds(builder, problem, None if is_clear else bounded)
    return builder.finish(inside(score, -math.inf), weight if is_one(program) else inside(weight, 0)), None


def is_one(program: Program) -> bool:
    """Of its weights."""
    return (step := program.steps[program.results[WEIGHT]]).op == "constant" and step.value == 1


@functools.lru_cache(maxsize=256)
def gradient_program(problem: Attention, is_clear: bool, bounded: int | None) -> Program:
    """The weighted probabilities, the products' cotangents, and any terms of `d_bias`."""
    builder, program = Builder(), _program(problem, is_clear)
    apply, read = builder.apply, builder.input
    inside = _bounds(builder, problem, None if is_clear else bounded)
    results = builder.copy(program)
    score, d_probability, log2_e = results[SCORE], read(D_PROBABILITY), builder.constant(LOG2_E)
    if is_clear:
        power = apply("sub", apply("mul", score, log2_e), read(LOG_SUM))
    else:  # a mask's value overflows when it is scaled, and swallows what is added to it
        power = apply("sub", apply("mul", apply("sub", score, read(TOP)), log2_e), read(LOG_TOTAL))
    weighted = probability = apply("exp2", power)
    if not is_one(program):
        weighted, d_probability = (apply("mul", x, results[WEIGHT]) for x in (probability, d_probability))
    inputs = [*map(read, range(FIRST_ARRAY + len(problem.inputs)))]
    inputs[D_SCORE] = apply("mul", probability, apply("sub", d_probability, read(DELTA)))
    return builder.finish(*(inside(x, 0) for x in (weighted, *builder.copy(program, inputs)[WEIGHT + 1 :])))


def _program(problem: Attention, is_clear: bool) -> Program:
    return mask_of(problem.program, problem.dtype).clear if is_clear else problem.program


def _bounds(builder: Builder, problem: Attention, label: int | None) -> Callable[[int, float], int]:
    if label is None:
        return lambda x, _: x
    index = builder.input(QUERY_INDEX if label == QUERIES else KEY_INDEX)
    is_inside = builder.apply("lt", index, builder.integer(problem.sizes[label]))
    return lambda x, fill: builder.apply("select", is_inside, x, builder.constant(fill))


def start(sink: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The top and the total of rows that have only this score, which may be -inf."""
    top = jnp.maximum(sink, LOWEST)
    return top, jnp.exp(sink - top)


def step(
    scores: jax.Array,
    scale: float | None,
    statistics: Sequence[jax.Array],
    spread: Callable[[Any], jax.Array],
) -> tuple[jax.Array, jax.Array, Sequence[jax.Array]]:
    """The online softmax: a tile's exponentials, the factor for earlier sums, and the new top and total."""
    top, total = statistics
    new = jnp.maximum(top, scores.max(1) * scale if scale else scores.max(1))
    power = scores * (scale * LOG2_E) - spread(new * LOG2_E) if scale else (scores - spread(new)) * LOG2_E
    exponentials, decay = jnp.exp2(power), jnp.exp2((top - new) * LOG2_E)
    return exponentials, decay, (new, total * decay + exponentials.sum(1))


def normalizer(problem: Attention, total: jax.Array) -> jax.Array:
    return 1 / (jnp.where(total == 0, 1.0, total) if problem.zero_if_masked else total)


def row_terms(problem: Attention, arrays: Mapping[Any, jax.Array]) -> dict[int, jax.Array]:
    """With the labels of `problem.rows`. A row with no total gets probabilities of 0."""
    axes = *problem.rows.labels, problem.out.labels[-1]
    out, d_out = (
        aligned(arrays[x], problem.given[x].labels, axes).astype("float32") for x in ("out", "d_out")
    )
    top, log_total = arrays["top"], jnp.where(arrays["total"] == 0, jnp.inf, jnp.log2(arrays["total"]))
    return {TOP: top, LOG_TOTAL: log_total, LOG_SUM: top * LOG2_E + log_total, DELTA: (out * d_out).sum(-1)}


def split(problem: Attention, splits: int) -> Attention:
    """With one more label, along which each part of the keys gives results of its own.

    They lie as their statistics do, or XLA would transpose those in kernels of their own.
    """
    out = Tensor((*problem.batch, len(problem.sizes), QUERIES, VALUE_WIDTH), np.dtype(np.float32))
    return replace(
        problem, sizes=(*problem.sizes, splits), out=out, sink=None, zero_if_masked=True, statistics="any"
    )


def merged(
    problem: Attention, arrays: Mapping[Any, jax.Array], parts: Mapping[str, jax.Array]
) -> dict[str, jax.Array]:
    """From the results of `split`."""
    axes, outs = (*problem.rows.labels, VALUE_WIDTH), jnp.unstack(parts["out"], axis=-3)
    sinks = [aligned(arrays["sink"], x.labels, axes) for x in [problem.sink] if x]
    tops, totals = (jnp.unstack(parts[name][..., None], axis=-3) for name in ("top", "total"))

    def combined(tops: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
        top = functools.reduce(jnp.maximum, [*tops, *sinks])
        shares = [total * jnp.exp(own - top) for own, total in zip(tops, totals, strict=True)]
        return top, functools.reduce(jnp.add, [*shares, *(jnp.exp(x - top) for x in sinks)]), shares

    # With the results' shape, the tops get no kernel of their own. A NaN would reach the result anyway.
    _, total, shares = combined([jnp.where(jnp.isnan(x), x, top) for x, top in zip(outs, tops, strict=True)])
    out = functools.reduce(jnp.add, map(jnp.multiply, shares, outs)) * normalizer(problem, total)
    statistics = dict(zip(("top", "total"), (x[..., 0] for x in combined(tops)[:2]), strict=True))
    return {"out": aligned(out.astype(problem.out.dtype), axes, problem.out.labels), **statistics}
