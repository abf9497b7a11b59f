"""Arm Compute Library's activations, as JAX functions to pass as `activation=`. All of them fuse.

Those with parameters are factories: `activation=leaky_relu(slope=0.1)`.
"""

from collections.abc import Callable as _Callable

import jax as _jax
import jax.numpy as _jnp

__all__ = [
    "abs",
    "bounded_relu",
    "elu",
    "gelu_erf",
    "hard_swish",
    "identity",
    "leaky_relu",
    "linear",
    "logistic",
    "lu_bounded_relu",
    "relu",
    "scaled_tanh",
    "soft_relu",
    "sqrt",
    "square",
    "swish",
    "tanh",
]

_Function = _Callable[[_jax.Array], _jax.Array]


def identity(x: _jax.Array) -> _jax.Array:
    """`x`."""
    return x


def relu(x: _jax.Array) -> _jax.Array:
    """`max(0, x)`."""
    return _jax.nn.relu(x)


def soft_relu(x: _jax.Array) -> _jax.Array:
    """`log(1 + exp(x))`, without overflow."""
    return _jax.nn.softplus(x)


def gelu_erf(x: _jax.Array) -> _jax.Array:
    """`x * (1 + erf(x / sqrt(2))) / 2`: Arm's GELU. The name `"gelu"` means the tanh form."""
    return _jax.nn.gelu(x, approximate=False)


def abs(x: _jax.Array) -> _jax.Array:
    """`|x|`."""
    return _jnp.abs(x)


def square(x: _jax.Array) -> _jax.Array:
    """`x * x`."""
    return _jnp.square(x)


def sqrt(x: _jax.Array) -> _jax.Array:
    """The square root."""
    return _jnp.sqrt(x)


def logistic(x: _jax.Array) -> _jax.Array:
    """`1 / (1 + exp(-x))`."""
    return _jax.nn.sigmoid(x)


def tanh(x: _jax.Array) -> _jax.Array:
    """The plain hyperbolic tangent. Arm's, with its two parameters, is `scaled_tanh`."""
    return _jnp.tanh(x)


def hard_swish(x: _jax.Array) -> _jax.Array:
    """`x * min(max(x + 3, 0), 6) / 6`."""
    return _jax.nn.hard_swish(x)


def bounded_relu(*, upper: float) -> _Function:
    """`min(upper, max(0, x))`."""
    return _named("bounded_relu", lambda x: _jnp.minimum(relu(x), _like(upper, x)))


def lu_bounded_relu(*, lower: float, upper: float) -> _Function:
    """`min(upper, max(lower, x))`."""
    return _named("lu_bounded_relu", lambda x: _jnp.clip(x, _like(lower, x), _like(upper, x)))


def leaky_relu(*, slope: float) -> _Function:
    """`x` if `x > 0`, else `slope * x`."""
    return _named("leaky_relu", lambda x: _jax.nn.leaky_relu(x, _like(slope, x)))


def elu(*, alpha: float) -> _Function:
    """`x` if `x >= 0`, else `alpha * (exp(x) - 1)`."""
    return _named("elu", lambda x: _jax.nn.elu(x, _like(alpha, x)))


def swish(*, beta: float) -> _Function:
    """`x / (1 + exp(-beta * x))`."""
    return _named("swish", lambda x: x * logistic(_like(beta, x) * x))


def linear(*, scale: float, offset: float) -> _Function:
    """`scale * x + offset`."""
    return _named("linear", lambda x: _like(scale, x) * x + _like(offset, x))


def scaled_tanh(*, scale: float, gain: float) -> _Function:
    """`scale * tanh(gain * x)`."""
    return _named("scaled_tanh", lambda x: _like(scale, x) * tanh(_like(gain, x) * x))


def _like(parameter: float, x: _jax.Array) -> _jax.Array:
    """A NumPy float64 parameter must not promote the result."""
    return _jnp.asarray(parameter, _jnp.result_type(x, float))


def _named(name: str, function: _Function) -> _Function:
    function.__name__ = name
    return function
