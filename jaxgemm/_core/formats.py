"""Quantized formats: how stored codes become floats, given the entries that their block shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
# The values of 4-bit codes, by their bits: QLoRA's NormalFloat, OCP's FP4, and llama.cpp's IQ4_NL.
TABLES: dict[str, Sequence[float]] = {
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "float4_e2m1fn": (*_E2M1, *(-x for x in _E2M1)),
    "iq4_nl": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


@dataclass(frozen=True)
class Format:
    """Bare codes. `decode` takes their values and their entries, as floats that broadcast."""

    table: str = ""  # that gives the values of int4 codes, which otherwise are their own

    entries: ClassVar[int] = 0  # arrays with one entry for each block: the scales, then any offsets

    @property
    def has_offset(self) -> bool:
        return self.entries > 1

    def decode(self, codes: Any, *entries: Any) -> Any:
        return codes


class Scaled(Format):
    entries = 1

    def decode(self, codes: Any, *entries: Any) -> Any:
        return codes * entries[0]


class Affine(Format):
    entries = 2

    def decode(self, codes: Any, *entries: Any) -> Any:
        return codes * entries[0] + entries[1]


class ZeroPoint(Format):
    """Its offset is the negated zero point. A code at the zero point gives exactly 0."""

    entries = 2

    def decode(self, codes: Any, *entries: Any) -> Any:
        return (codes + entries[1]) * entries[0]


BARE, SCALED, AFFINE, ZERO_POINT = Format(), Scaled(), Affine(), ZeroPoint()
FORMATS = BARE, SCALED, AFFINE, ZERO_POINT, *map(Scaled, TABLES)


def select_by_bits(codes: jax.Array, entries: np.ndarray) -> jax.Array:
    """`entries[codes & 15]`. Unlike a gather, selects fuse, shard and run in kernels."""
    values = [lax.full_like(codes, x, entries.dtype) for x in entries.tolist()]
    for bit in range(4):
        is_set = codes & 1 << bit != 0
        values = [lax.select(is_set, high, low) for low, high in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def look_up(codes: jax.Array, table: str) -> jax.Array:
    return select_by_bits(codes, np.array(TABLES[table], np.float32))


# As one step, which a scope can recognise.
look_up_p = Primitive("jaxgemm_look_up")
look_up_p.def_impl(jax.jit(look_up, static_argnames="table"))
look_up_p.def_abstract_eval(lambda codes, table: codes.update(dtype=jnp.dtype("float32"), weak_type=False))
ad.defjvp(look_up_p, None)
batching.defvectorized(look_up_p)
mlir.register_lowering(look_up_p, mlir.lower_fun(look_up, False))
