"""What the group sizes of a grouped product mean, and the product itself in plain JAX.

Groups lie one after another from row 0. A negative size counts as 0, and groups end with the rows.
"""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

Side = Literal["m", "k"]  # that the groups divide
_NUMBERS = {
    "m": lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0]),
    "k": lax.RaggedDotDimensionNumbers((([1], [0]), ([], [])), [1], []),
}


def as_int32(sizes: jax.Array) -> jax.Array:
    """A size or an index of another type must not wrap. A negative one may become 0."""
    sizes = jnp.asarray(sizes)
    if sizes.dtype == jnp.int32:
        return sizes
    return jnp.clip(sizes, 0, min(jnp.iinfo(sizes.dtype).max, 2**31 - 1)).astype(jnp.int32)


def bounds(sizes: jax.Array, rows: int) -> jax.Array:
    """Where each group starts, and then where the last one ends."""
    each = jnp.clip(sizes, 0, rows).astype(jnp.uint32)
    ends = lax.associative_scan(lambda x, y: jnp.minimum(x + y, rows), each)  # a plain sum could wrap
    return jnp.pad(ends.astype(jnp.int32), (1, 0))


def most_tiles(rows: int, groups: int, height: int) -> int:
    """Each group starts a tile, and so do the rows after the last."""
    return min(rows, (rows + (groups + 1) * (height - 1)) // height)


def product(side: Side, a: jax.Array, b: jax.Array, sizes: jax.Array, **options: Any) -> jax.Array:
    """Of `(*batch, m, k)` and `(*batch, k, n)`, as a `Product` has them. `options` are `lax.ragged_dot`'s."""
    batch = jnp.broadcast_shapes(*(x.shape[:-3] for x in (a, b, sizes)))

    def one(*index: Any) -> jax.Array:
        x, y, own = (
            z[tuple(i if size > 1 else 0 for i, size in zip(index, z.shape, strict=False))]
            for z in (a, b, sizes)
        )
        own = jnp.diff(bounds(own.reshape(-1), a.shape[-2 if side == "m" else -1]))
        return lax.ragged_dot_general(x[0], y if side == "m" else y[0], own, _NUMBERS[side], **options)

    # lax cannot map over one operand and share another.
    positions = jnp.arange(math.prod(batch))
    results = lax.map(lambda i: one(*jnp.unravel_index(i, batch)), positions) if batch else one()
    return results.reshape(*batch, -1, a.shape[-2], b.shape[-1])
