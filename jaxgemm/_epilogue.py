"""`alpha * product + beta * c` in plain JAX, for wherever no kernel computes it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def scale(beta: jax.Array, c: jax.Array) -> jax.Array:
    """`beta * c`, but 0 where beta is 0 whatever c holds. Its derivatives are those of `beta * c`."""
    return jnp.where(beta == 0, 0, beta * c)


@functools.partial(scale.defjvp, symbolic_zeros=True)
def _scale_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (beta, c), (beta_dot, c_dot) = map(jnp.asarray, primals), tangents
    terms = []
    if not isinstance(beta_dot, SymbolicZero):
        terms.append(beta_dot * c)
    if not isinstance(c_dot, SymbolicZero):
        # Masking wherever beta is 0 would lose the mixed second derivative there.
        terms.append(beta * jnp.where((beta == 0) & ~jnp.isfinite(c), 0, c_dot))
    return scale(beta, c), functools.reduce(jnp.add, terms)


def addend(c: jax.Array, beta: jax.Array | None, dtype: Any) -> jax.Array:
    """`beta * c` in `dtype`. No beta means 1."""
    return c.astype(dtype) if beta is None else scale(beta, c.astype(dtype))


def combine(
    product: jax.Array, c: jax.Array | None, alpha: jax.Array | None, beta: jax.Array | None
) -> jax.Array:
    """The input of the activation, in the product's type. The others broadcast against the product."""
    total = product if alpha is None else alpha * product
    return total if c is None else total + addend(c, beta, product.dtype)
