"""`alpha * product + beta * c` in differentiable JAX: for the reference, for derivatives and for addition."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero


def _masked_product(beta: jax.Array, c: jax.Array) -> jax.Array:
    """`beta * c`, but 0 where beta is 0 whatever c holds."""
    return jnp.where(beta == 0, 0, beta * c)


_scale = jax.custom_jvp(_masked_product)  # with the derivatives of `beta * c`


@functools.partial(_scale.defjvp, symbolic_zeros=True)
def _scale_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Under `vmap`, a primal may still wrap a NumPy array, which a nested custom_jvp call would reject.
    (beta, c), (beta_dot, c_dot) = map(jnp.copy, primals), tangents
    terms = []
    if not isinstance(beta_dot, SymbolicZero):
        terms.append(beta_dot * c)
    if not isinstance(c_dot, SymbolicZero):
        # Masking wherever beta is 0 would lose the mixed second derivative there.
        terms.append(beta * jnp.where((beta == 0) & ~jnp.isfinite(c), 0, c_dot))
    return _scale(beta, c), functools.reduce(jnp.add, terms)


def addend(c: jax.Array, beta: jax.Array | None, dtype: Any, *, in_kernel: bool = False) -> jax.Array:
    """`beta * c` in `dtype`. No beta means 1. Mosaic cannot lower the derivative rule, and needs none."""
    scale = _masked_product if in_kernel else _scale
    return c.astype(dtype) if beta is None else scale(beta, c.astype(dtype))


def combine(product: jax.Array, c: Any, alpha: Any, beta: Any) -> jax.Array:
    """In the product's type. The others broadcast against the product, or are None."""
    total = product if alpha is None else alpha * product
    return total if c is None else total + addend(c, beta, product.dtype)
