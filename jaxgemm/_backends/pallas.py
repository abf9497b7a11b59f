"""What the Pallas kernels of all devices share: a cost estimate, and the functions that compilers lack."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxgemm._core.problem import Problem, Product

_EXPM1_SERIES = tuple(1 / math.factorial(i + 1) for i in range(8))
_ERF_SERIES = tuple(2 / math.sqrt(math.pi) * (-1) ** i / (math.factorial(i) * (2 * i + 1)) for i in range(7))
# exp(x^2) * erfc(x) / t as a polynomial in t = 1 / (1 + x / 2): a Chebyshev fit on 0 <= x <= 10.5.
_SCALED_ERFC = (
    0.2820873736,
    0.2822832077,
    0.2448280279,
    0.1878357411,
    0.04598498436,
    0.05841971809,
    -0.06143914185,
    -0.2450944015,
    0.3497658666,
    -0.1781564121,
    0.0334850383,
)


def cost_estimate(problem: Problem) -> pl.CostEstimate:
    nbytes = sum(x.size * x.dtype.itemsize for x in (*problem.arguments, *problem.results))
    flops = problem.flops if isinstance(problem, Product) else 0
    return pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=nbytes)


def _polynomial(x: jax.Array, coefficients: Sequence[float]) -> jax.Array:
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def expm1(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) < 0.5, x * _polynomial(x, _EXPM1_SERIES), jnp.exp(x) - 1.0)


def log1p(x: jax.Array) -> jax.Array:
    # Near 0, log(1 + x) = 2 atanh(s) with s = x / (2 + x), whose series is short.
    ratio = x / (1.0 + 0.5 * x)
    series = ratio * _polynomial(ratio * ratio, [1 / ((2 * i + 1) * 4**i) for i in range(7)])
    return jnp.where(jnp.abs(x) < 0.5, series, jnp.log(1.0 + x))


def erfc(x: jax.Array) -> jax.Array:
    t = 1.0 / (1.0 + 0.5 * jnp.abs(x))
    tail = jnp.exp(-(x * x)) * (t * _polynomial(t, _SCALED_ERFC))
    return jnp.where(x < 0.0, 2.0 - tail, tail)


def erf(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) < 0.5, x * _polynomial(x * x, _ERF_SERIES), 1.0 - erfc(x))


# Each keeps its relative accuracy in f32, a few units in the last place, where the naive formula cancels.
EMULATED: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "erf": erf,
    "erfc": erfc,
    "expm1": expm1,
    "log1p": log1p,
}
