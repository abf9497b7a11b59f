"""A cross-entropy's gradient needs no scatter on Hopper, or on the interpreter that stands in for it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, in_float64, normal, wide

from jaxgemm import accelerate

X, W = normal((2, 5, 4), (4, 12))
WILD = np.int32([[0, 11, -1, 12, 3], [-12, -13, 5, 5, 100]])[..., None]
LABELS = WILD[..., 0] % 12
ONE_FROM_EACH_ROW = {
    "labels out of bounds": lambda y: jnp.take_along_axis(y, WILD, -1, fill_value=0),
    "clipped": lambda y: jnp.take_along_axis(y, WILD, -1, mode="clip"),
    "a batch of one": lambda y: jnp.take_along_axis(y[:1], WILD[:1], -1, fill_value=0),
    "bytes, along another axis": lambda y: jnp.take_along_axis(y.mT, np.uint8(LABELS)[:, None], 1),
    "under vmap": lambda y: jax.vmap(jax.vmap(lambda row, i: row[i]))(y, LABELS),
    "an arange": lambda y: y[0].at[jnp.arange(5), WILD[0, :, 0]].get(mode="fill", fill_value=0),
    "two aranges": lambda y: y[jnp.arange(2)[:, None], jnp.arange(5), LABELS],
}
OTHERS = {
    "two from each row": lambda y: jnp.take_along_axis(y, np.dstack([LABELS, 0 * LABELS]), -1),
    "whole columns": lambda y: jnp.take_along_axis(y, LABELS[:, :1, None], -1),
    "rows in another order": lambda y: y[0][4 - jnp.arange(5), LABELS[0]],
    "one row again and again": lambda y: y[0][jnp.arange(1), LABELS[0]],
    "aranges that cross": lambda y: y[:, :2][jnp.arange(2), jnp.arange(2)[:, None], LABELS[:, :2]],
}


def fast(function):
    return jax.jit(accelerate(function, backend="pallas"))


@pytest.mark.parametrize("name", ONE_FROM_EACH_ROW | OTHERS)
@pytest.mark.slow
def test_the_gradient_of_a_pick(name):
    def loss(w, x):
        return jnp.square((ONE_FROM_EACH_ROW | OTHERS)[name](jax.nn.log_softmax(x @ w))).sum()

    expected = in_float64(jax.grad(loss), W, X)
    gradient = fast(jax.grad(loss))
    assert_close(gradient(W, X), expected)
    assert ("stablehlo.scatter" in gradient.lower(W, X).as_text()) == (name in OTHERS)


@pytest.mark.parametrize("mode", ["fill", "clip"])
@pytest.mark.parametrize("axis", [1, 2])
def test_the_gradient_of_log_softmax_does_not_add_up_a_row_with_one_term(axis, mode):
    def loss(y):
        picked = jnp.take_along_axis(jax.nn.log_softmax(y, axis), WILD, 2, mode, fill_value=0)
        return (picked * X[..., :1]).sum()

    expected = in_float64(jax.grad(loss), X @ W)
    gradient = fast(jax.grad(loss))
    assert_close(gradient(X @ W), expected)
    sums = re.findall(r"stablehlo.reduce.*stablehlo.add.*\(tensor<2x5x12x", gradient.lower(X @ W).as_text())
    assert len(sums) == (1 if axis == 2 else 2)  # one is the softmax's own


def test_a_backward_pass_of_its_own_keeps_an_infinity_in_its_place():
    pick = fast(lambda y, labels: jnp.take_along_axis(y, labels[..., None], -1))
    cotangent = normal((2, 5, 1)) * np.float32([[np.inf], [1], [1], [1], [1]])
    backward = jax.jit(lambda y, labels, ct: jax.vjp(lambda y: pick(y, labels), y)[1](ct)[0])
    expected = np.where(np.arange(12) == LABELS[..., None], cotangent, 0)
    np.testing.assert_array_equal(backward(X @ W, LABELS, cotangent), expected)
    assert "stablehlo.scatter" not in backward.lower(X @ W, LABELS, cotangent).as_text()


def test_under_shard_map():
    def loss(w, x, labels):
        return jnp.take_along_axis(jax.nn.log_softmax(x @ w), labels[..., None], -1).sum()

    mesh = jax.make_mesh((min(2, jax.device_count()),), ("rows",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("rows"), jax.P("rows")), "out_specs": jax.P()}
    gradient = fast(jax.shard_map(jax.grad(loss), mesh=mesh, **specs))
    with jax.enable_x64(True):
        expected = jax.grad(loss)(wide(W), wide(X), LABELS)
    assert_close(gradient(W, X, LABELS), expected)
    assert "stablehlo.scatter" not in gradient.lower(W, X, LABELS).as_text()
