"""The arithmetic of bf16x6: exact f32 products as six products on bf16 tensor cores.

An f32 value of at least 2^-124 is exactly `high + middle / 2^7 + low / 2^14` for three bf16 terms. These
scales keep the lower terms from underflowing, and their products from overflowing before the true ones do.
Of the nine products of terms, the three smallest are below f32's rounding and are left out.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._core.layout import ceil_div

TERMS = 3
_TERM_BITS = 7
_TERM_SCALE = 2.0**_TERM_BITS
_LOWEST, _HIGHEST = -124, 127  # the exponents of the values that the terms hold exactly
_INFINITY, _BF16_UNIT = 0x7F80_0000, 0x1_0000  # in the bits of an f32


# The (term of a, term of b) that are multiplied. Those that share a scale can share an accumulator.
_SMALL, _MIDDLE, _LEADING = ((2, 0), (1, 1), (0, 2)), ((0, 1), (1, 0)), ((0, 0),)
TERM_PAIRS = _SMALL + _MIDDLE + _LEADING
_SEGMENTS_IN_SPAN = 4


class Order(NamedTuple):
    """How a tile goes over k: span by span, and over each span once for every pair of terms.

    The tensor cores truncate their sums, so those leave them after each run. A span's runs are its small
    products, its middle ones, and its leading ones in short segments, as their error weighs most.
    """

    k_steps: Any  # in a grouped product, known only as the kernel runs
    segment_steps: int

    @property
    def span_steps(self) -> int:
        return _SEGMENTS_IN_SPAN * self.segment_steps

    @property
    def runs(self) -> int:
        return 2 * ceil_div(self.k_steps, self.span_steps) + ceil_div(self.k_steps, self.segment_steps)

    def _length(self, span: jax.Array) -> jax.Array:
        return jnp.minimum(self.span_steps, self.k_steps - span * self.span_steps)

    def run(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Its number of steps, and the scale of its sums."""
        span, run = lax.div(index, 2 + _SEGMENTS_IN_SPAN), lax.rem(index, 2 + _SEGMENTS_IN_SPAN)
        length = self._length(span)
        segment = jnp.minimum(self.segment_steps, length - (run - 2) * self.segment_steps)
        steps = jnp.where(run == 0, len(_SMALL) * length, jnp.where(run == 1, len(_MIDDLE) * length, segment))
        return steps, _power_of_two(_TERM_BITS * jnp.minimum(run - 2, 0))

    def locate(self, step: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For a step of the main loop: how many steps along k it reads, and from which terms of a and b."""
        steps = len(TERM_PAIRS) * self.span_steps
        span, within = lax.div(step, steps), lax.rem(step, steps)
        pair, along = lax.div(within, self._length(span)), lax.rem(within, self._length(span))
        # Kernels cannot index a constant array, so each table is the two-bit fields of an integer.
        tables = (sum(terms[side] << 2 * i for i, terms in enumerate(TERM_PAIRS)) for side in (0, 1))
        a_term, b_term = ((table >> 2 * pair) & 3 for table in tables)
        return span * self.span_steps + along, a_term, b_term


class Range(NamedTuple):
    """The least and the greatest finite magnitude other than 0, as the bits of an f32."""

    least: jax.Array
    greatest: jax.Array

    @classmethod
    def of(cls, x: jax.Array) -> "Range":
        """Of each element."""
        bits = lax.bitcast_convert_type(x, jnp.int32) & 0x7FFF_FFFF
        return cls(jnp.where(bits > 0, bits, _INFINITY), jnp.where(bits < _INFINITY, bits, 0))

    def reduced(self, axis: int | None = None) -> "Range":
        return Range(self.least.min(axis), self.greatest.max(axis))

    def joined(self, other: "Range") -> "Range":
        return Range(jnp.minimum(self.least, other.least), jnp.maximum(self.greatest, other.greatest))


def balancing_scales(a: Range, b: Range) -> tuple[jax.Array, jax.Array]:
    """Reciprocal powers of two that lift one factor's tiniest values, as far as no other value suffers."""

    def lift(own: Range, other: Range) -> jax.Array:
        room = jnp.minimum(_HIGHEST - _exponent(own.greatest), _exponent(other.least) - _LOWEST)
        return jnp.maximum(jnp.minimum(_LOWEST - _exponent(own.least), room), 0)

    shift = lift(a, b) - lift(b, a)
    return _power_of_two(shift), _power_of_two(-shift)


def _exponent(bits: jax.Array) -> jax.Array:
    """Every subnormal counts as the smallest."""
    return jnp.where(bits >> 23 == 0, -149, (bits >> 23) - 127)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def split(x: jax.Array) -> list[jax.Array]:
    """The terms of `x`. Infinities and NaNs stay in the first; the kernel ignores what they leave."""
    high = _leading(x)
    rest = (x - high) * _TERM_SCALE
    middle = lax.bitcast_convert_type(
        _to_nearest_bf16(lax.bitcast_convert_type(rest, jnp.int32)), jnp.float32
    )
    return [term.astype(jnp.bfloat16) for term in (high, middle, (rest - middle) * _TERM_SCALE)]


def _to_nearest_bf16(bits: jax.Array) -> jax.Array:
    return (bits + _BF16_UNIT // 2) & -_BF16_UNIT


def _leading(x: jax.Array) -> jax.Array:
    """Rounded, but finite values stay finite, and tiny ones do not become 0, or inf * tiny would be NaN."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    magnitude = bits & 0x7FFF_FFFF
    rounded = jnp.clip(_to_nearest_bf16(magnitude), _BF16_UNIT, _INFINITY - _BF16_UNIT)
    kept = (magnitude == 0) | (magnitude >= _INFINITY)
    return lax.bitcast_convert_type(jnp.where(kept, bits, rounded | (bits ^ magnitude)), jnp.float32)
