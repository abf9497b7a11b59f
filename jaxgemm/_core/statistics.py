"""What a loss needs to know of each row of its logits. A kernel gives it for each tile, in f32."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The largest value; the sum of `exp(x - shift(top))`; the first column that has the top.
OF_ROWS = "top", "total", "argmax"
# The value in the label's column, or 0 if there is none; the sum of all others.
OF_LABELS = "picked", "others"
MOST_COLUMNS = 1 << 24  # which f32 counts exactly
OF_NO_COLUMNS = {"top": -np.inf, "argmax": MOST_COLUMNS}  # the others are 0
SHARES = 16
LARGEST = float(np.finfo(np.float32).max)


def shift(top: jax.Array) -> jax.Array:
    """Finite, so that an infinite value gives a total of 0 or inf, as it does in `logsumexp`."""
    return jnp.minimum(jnp.maximum(top, -LARGEST), LARGEST)


def of_parts(
    names: Sequence[str],
    parts: Sequence[tuple[jax.Array, jax.Array]],
    labels: Any,
    width: Any,
    spread: Any = lambda vector, _: vector[:, None],
) -> dict[str, jax.Array]:
    """Of f32 matrices that lie side by side, each with its columns' numbers. None from `width` on counts."""

    def over(reduce: Any, combine: Any, term: Any, neutral: float) -> jax.Array:
        pairs = ((term(x, column), column) for x, column in parts)
        terms = (x if width is None else jnp.where(column < width, x, neutral) for x, column in pairs)
        first, *others = (reduce(x, 1) for x in terms)
        for other in others:
            first = combine(first, other)
        return first

    def power(x: jax.Array, _: Any) -> jax.Array:
        return jnp.exp2((x - spread(shift(top), x.shape)) * float(np.log2(np.e)))

    def place(x: jax.Array, column: jax.Array) -> jax.Array:
        return jnp.where((x == spread(top, x.shape)) | ~(x == x), column.astype(x.dtype), MOST_COLUMNS)

    def is_label(x: jax.Array, column: jax.Array) -> jax.Array:
        return column == spread(labels, x.shape)

    top: Any = over(jnp.max, jnp.maximum, lambda x, _: x, -np.inf) if {*names} & {*OF_ROWS} else None
    sums = {
        "total": power,
        "picked": lambda x, column: jnp.where(is_label(x, column), x, 0.0),
        "others": lambda x, column: jnp.where(is_label(x, column), 0.0, x),
    }
    found = {x: over(jnp.sum, jnp.add, sums[x], 0.0) for x in names if x in sums}
    found |= {"argmax": over(jnp.min, jnp.minimum, place, MOST_COLUMNS)} if "argmax" in names else {}
    return found | ({"top": top} if "top" in names else {})


def of_matrix(names: Sequence[str], x: jax.Array, labels: Any, width: int) -> dict[str, jax.Array]:
    column = lax.broadcasted_iota("int32", x.shape, 1)
    return of_parts(names, [(x.astype("float32"), column)], labels, width if width < x.shape[1] else None)


def merged(parts: Mapping[str, jax.Array], *, in_shares: bool = False) -> dict[str, jax.Array]:
    """From those of parts of the same rows, along the first axis. `total` and `argmax` need `top`.

    `in_shares` needs a multiple of `SHARES` parts.
    """

    def join(*pair: dict[str, jax.Array]) -> dict[str, jax.Array]:
        found = {x: pair[0][x] + pair[1][x] for x in OF_LABELS if x in parts}
        found |= {"top": lax.max(*(x["top"] for x in pair))} if "top" in parts else {}
        if "total" in parts:
            found["total"] = lax.add(
                *(x["total"] * jnp.exp(shift(x["top"]) - shift(found["top"])) for x in pair)
            )
        if "argmax" in parts:
            has_top = ((x["top"] == found["top"]) | jnp.isnan(x["top"]) for x in pair)
            found["argmax"] = lax.min(
                *map(jnp.where, has_top, (x["argmax"] for x in pair), [MOST_COLUMNS] * 2)
            )
        return found

    neutral = {name: np.float32(OF_NO_COLUMNS.get(name, 0)) for name in parts}
    if in_shares:  # XLA gives one block all the parts of its rows, and would leave the card idle
        shares = {name: x.reshape(-1, SHARES, x.shape[1]) for name, x in parts.items()}
        parts = lax.optimization_barrier(lax.reduce(shares, neutral, join, [0]))
    return lax.reduce({**parts}, neutral, join, [0])
