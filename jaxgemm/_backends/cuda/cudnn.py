"""cuDNN's attention, as a kernel of XLA's backend. It has a scale, causal masks and windows."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._backends import softmax
from jaxgemm._backends.hopper.chip import find_chip
from jaxgemm._core import masks
from jaxgemm._core.attention import D_PRODUCT, KEYS, QUERIES, VALUE_WIDTH, WIDTH, Attention, Labels
from jaxgemm._core.backend import Kernel
from jaxgemm._core.problem import HALF_TYPES
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._core.target import Target
from jaxgemm._jax import internals

_BEFORE_AMPERE = re.compile(r"\b(Tesla|Quadro|GTX|TITAN|RTX 20\d\d|G?[PV]100|T\d+G?|MX\d+)\b", re.IGNORECASE)
_MOST_HEADS = 65535  # along one axis of a grid


@dataclass(frozen=True)
class CudnnConfig:
    """cuDNN makes its own choices."""


def is_present(target: Target) -> bool:
    is_card = target.platform == "cuda" and (target.kind or "").startswith("NVIDIA")
    return is_card and internals.HAS_CUDNN_ATTENTION and not _BEFORE_AMPERE.search(target.kind or "")


def computes(problem: Attention, target: Target) -> bool:
    """Whether its results have the meaning and the accuracy that the problem asks for."""
    (queries, keys, width, value_width, *_), wanted = problem.sizes, problem.wanted
    is_trained = bool(problem.statistics or problem.d_out)
    return (
        is_present(target)
        and problem.dtype in HALF_TYPES
        and all(
            x.dtype == problem.dtype
            for x in (problem.k, problem.v, problem.out, *dict(problem.gradients).values())
        )
        and width == value_width <= (256 if find_chip(target.kind or "") else 128)
        and width % 8 == 0
        and not (is_trained and (queries % 2 or keys % 2))
        and not (problem.inputs or problem.sink or problem.statistics == "exact" or "d_bias" in wanted)
        and {*problem.k.labels} - {WIDTH} == {*problem.v.labels} - {VALUE_WIDTH}
        and max(map(problem.size, _heads(problem))) <= _MOST_HEADS
        and softmax.is_one(problem.program)
        and _scale(problem) is not None
        and _window(problem) is not None
    )


def _scale(problem: Attention) -> float | None:
    """A model may scale the cotangent of its products in another way than the products themselves."""
    clear = masks.mask_of(problem.program, problem.dtype).clear
    scale = masks.plain_scale(clear)
    slope = masks.plain_scale(clear, D_PRODUCT) if len(clear.results) > D_PRODUCT else scale
    return scale if scale and slope and math.isclose(scale, slope, rel_tol=1e-6) else None


def _window(problem: Attention) -> int | None:
    """How many keys a query sees, from its own back. 0 stands for all keys, and None for any other mask."""
    if (flags := masks.diagonals(problem)) is None:
        return None
    (queries, keys), is_clear = problem.sizes[:2], flags & masks.ALTERED == 0
    if is_clear.all():
        return 0
    offsets, is_visible = np.arange(1 - keys, queries), flags & masks.VISIBLE > 0
    window = int(is_clear.sum())
    is_causal = all(np.array_equal(x, (offsets >= 0) & (offsets < window)) for x in (is_clear, is_visible))
    return window if is_causal and window and queries == keys else None


def _heads(problem: Attention) -> tuple[Labels, Labels]:
    """cuDNN's batch and its heads, of which neighbours share keys. In the usual orders nothing is moved."""
    own = problem.q.labels
    batch = tuple(x for x in own[: own.index(QUERIES)] if x in problem.k.labels)
    others = (x for x in own if x in problem.batch and x not in batch)
    return batch, tuple(sorted(others, key=lambda x: x not in problem.k.labels))


def _launch(_: Any, problem: Attention, __: CudnnConfig, *arguments: jax.Array) -> Sequence[jax.Array]:
    arrays, (batch, heads), window = problem.named(arguments), _heads(problem), _window(problem)
    heads_first = problem.q.labels[-2] == QUERIES

    def groups(labels: Labels) -> list[Labels]:
        """The labels in each of cuDNN's axes."""
        own, position = tuple(x for x in heads if x in labels), (KEYS if KEYS in labels else QUERIES,)
        width = [labels[-1:]] * (labels[-1] in (WIDTH, VALUE_WIDTH))
        return [batch, own, position, *width] if heads_first or not width else [batch, position, own, *width]

    def given(x: jax.Array, labels: Labels) -> jax.Array:
        return masks.aligned(x, labels, sum(groups(labels), ())).reshape([*map(problem.size, groups(labels))])

    operands = [given(arrays[x], problem.given[x].labels) for x in "qkv"]
    if problem.d_out:
        operands.append(given(arrays["top"] + jnp.log(arrays["total"]), problem.rows.labels))
        operands += (given(arrays[x], problem.given[x].labels) for x in ("out", "d_out"))
    results = internals.cudnn_attention(
        *operands,
        scale=_scale(problem),
        is_causal=bool(window),
        window=window if window and window < problem.sizes[QUERIES] else None,
        heads_first=heads_first,
        with_statistics=bool(problem.statistics),
    )
    like = {"d_q": problem.q, "d_k": problem.k, "d_v": problem.v} if problem.d_out else problem.wanted
    found = dict(zip(like, results, strict=False))
    found |= {"total": jnp.ones_like(found["top"])} if "top" in found else {}
    orders = {name: sum(groups(x.labels), ()) for name, x in like.items()}
    return [
        masks.summed(found[name].reshape(problem.shape(orders[name])), orders[name], x.labels)
        for name, x in problem.wanted.items()
    ]


def _check(xla: Any, problem: Attention, _: CudnnConfig) -> None:
    if not computes(problem, xla.target):
        raise UnsupportedError(f"cuDNN does not compute this attention on {xla.target}")


KERNEL = Kernel(
    "cudnn",
    Attention,
    _launch,
    CudnnConfig,
    check=_check,
    candidates=lambda xla, problem: [CudnnConfig()] * computes(problem, xla.target),
)
