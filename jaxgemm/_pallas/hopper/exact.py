"""Exact f32 products on bf16 tensor cores.

An f32 value of at least 2^-124 is exactly `high + middle / 2^7 + low / 2^14` for three bf16 planes. These
scales keep the lower planes from underflowing, and their products from overflowing before the true ones do.
Of the nine products of planes, the three smallest are below f32's rounding and are left out.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

PLANES = 3
_PLANE_SCALE = 2.0**7
_LOWEST, _HIGHEST = -124, 127  # the exponents of the values that the planes hold exactly
_INFINITY, _BF16_UNIT = 0x7F80_0000, 0x1_0000  # in the bits of an f32


class Term(NamedTuple):
    """Products of (plane of a, plane of b) that share a scale, and so can share an accumulator."""

    scale: float
    pairs: tuple[tuple[int, int], ...]


TERMS = (
    Term(_PLANE_SCALE**-2, ((2, 0), (1, 1), (0, 2))),
    Term(_PLANE_SCALE**-1, ((0, 1), (1, 0))),
    Term(1.0, ((0, 0),)),
)
PLANE_PAIRS = tuple(pair for term in TERMS for pair in term.pairs)


def locate(step: jax.Array, segment_steps: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For a step of the main loop: how many steps along k it reads, and from which planes of a and b."""
    run, within = lax.div(step, segment_steps), lax.rem(step, segment_steps)
    segment, pair = lax.div(run, len(PLANE_PAIRS)), lax.rem(run, len(PLANE_PAIRS))
    # Kernels cannot index a constant array, so each table is the two-bit fields of an integer.
    tables = (sum(planes[side] << 2 * i for i, planes in enumerate(PLANE_PAIRS)) for side in (0, 1))
    a_plane, b_plane = ((table >> 2 * pair) & 3 for table in tables)
    return segment * segment_steps + within, a_plane, b_plane


def balancing_scales(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Reciprocal powers of two that lift one factor's tiniest values, as far as no other value suffers."""
    (a_low, a_high), (b_low, b_high) = _exponent_range(a), _exponent_range(b)

    def lift(low: jax.Array, high: jax.Array, other_low: jax.Array) -> jax.Array:
        room = jnp.minimum(_HIGHEST - high, other_low - _LOWEST)
        return jnp.maximum(jnp.minimum(_LOWEST - low, room), 0)

    shift = lift(a_low, a_high, b_low) - lift(b_low, b_high, a_low)
    return _power_of_two(shift), _power_of_two(-shift)


def _exponent_range(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Over the finite values other than 0, in one pass. Every subnormal counts as the smallest."""
    bits = lax.bitcast_convert_type(x, jnp.int32) & 0x7FFF_FFFF
    exponents = jnp.where(bits >> 23 == 0, -149, (bits >> 23) - 127)
    counts = (bits > 0) & (bits < _INFINITY)
    return lax.reduce(
        (jnp.where(counts, exponents, _HIGHEST), jnp.where(counts, exponents, _LOWEST)),
        (jnp.int32(_HIGHEST), jnp.int32(_LOWEST)),
        lambda x, y: (jnp.minimum(x[0], y[0]), jnp.maximum(x[1], y[1])),
        range(x.ndim),
    )


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def split(x: jax.Array) -> list[jax.Array]:
    """The planes of `x`. Infinities and NaNs stay in the first; the kernel ignores what they leave."""
    planes = []
    for plane in range(PLANES):
        # Only the first plane must keep tiny values from becoming 0, or inf * tiny would be NaN.
        rounded = _round_to_bf16(x, keep_nonzero=plane == 0)
        planes.append(rounded.astype(jnp.bfloat16))
        x = (x - rounded) * _PLANE_SCALE
    return planes


def _round_to_bf16(x: jax.Array, *, keep_nonzero: bool) -> jax.Array:
    """To nearest, except that finite values stay finite."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    magnitude = bits & 0x7FFF_FFFF
    rounded = jnp.minimum((magnitude + _BF16_UNIT // 2) & -_BF16_UNIT, _INFINITY - _BF16_UNIT)
    if keep_nonzero:
        rounded = jnp.where(magnitude > 0, jnp.maximum(rounded, _BF16_UNIT), rounded)
    signed = jnp.where(magnitude < _INFINITY, rounded | (bits ^ magnitude), bits)
    return lax.bitcast_convert_type(signed, jnp.float32)
