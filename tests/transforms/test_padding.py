"""An odd vocabulary is padded between products on Hopper, and on the interpreter that stands in for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, normal, wide

from jaxgemm import accelerate, explain

ODD, PADDED = 2049, 2112
X, W, BIAS = normal((2, 8, 3), (ODD, 3), (ODD,))
LABELS = np.int32([[0, ODD - 1, 5, 77, 1024, 2047, 3, 3]] * 2)[..., None]


def cross_entropy(w, bias, x):
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ w.T + bias), LABELS, -1).mean()


def one_signed(w, bias, x):
    """A zero in the added columns would be the largest value, or the least, and its inverse is infinite."""
    y = jnp.abs(x @ w.T + bias) + jnp.abs(bias)
    bounds = (-y).max(-1).reshape(16, 1) + y.min(-1).reshape(16, 1)
    return (
        (1 / jnp.sqrt(y)).reshape(16, ODD) @ w / ODD + bounds,
        jnp.log(y).sum((0, 2)),
        1.0 * (1 / y).argmin(-1),
    )


@pytest.mark.parametrize("function", [jax.value_and_grad(cross_entropy, (0, 1, 2)), one_signed])
def test_no_added_column_reaches_a_result(function):
    fast = accelerate(function, backend="pallas")
    with jax.enable_x64(True):
        expected = function(wide(W), wide(BIAS), wide(X))
    assert_close(jax.jit(fast)(W, BIAS, X), expected)
    assert all(str(PADDED) in plan.product for plan in explain(fast, W, BIAS, X))


def test_under_shard_map():
    def gradient(w, bias, x):
        return jax.grad(lambda w: jax.nn.logsumexp(x @ w.T + bias, -1).sum())(w)

    mesh = jax.make_mesh((min(2, jax.device_count()),), ("rows",), (jax.sharding.AxisType.Auto,))
    specs, x = {"in_specs": (jax.P(), jax.P(), jax.P("rows")), "out_specs": jax.P()}, np.tile(X, (2, 1, 1))
    fast = jax.jit(accelerate(jax.shard_map(gradient, mesh=mesh, **specs), backend="pallas"))
    with jax.enable_x64(True):
        expected = gradient(wide(W), wide(BIAS), wide(x))
    assert_close(fast(W, BIAS, x), expected)
    assert f"x{PADDED}x" in fast.lower(W, BIAS, x).as_text()


@pytest.mark.parametrize(
    "function",
    [
        cross_entropy,
        lambda w, bias, x: (y := jnp.tanh(x @ w.T), y @ w),
        lambda w, bias, x: jnp.tanh(x[:1, :2] @ w.T) @ w,
    ],
    ids=["no product reads it", "it is a result", "few rows"],
)
def test_padding_that_would_not_pay(function):
    assert all(
        str(ODD) in plan.product for plan in explain(accelerate(function, backend="pallas"), W, BIAS, X)
    )
