"""`accelerate` finds attention as models spell it, and keeps its meaning."""

import functools
import random

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_forms import FORMS, NEAR_MISSES, arguments, mix, scores
from attention_problems import attention, check_attention, draw_attention
from jax import lax
from jax.sharding import AxisType
from oracle import normal, wide

import jaxgemm
from jaxgemm._core import masks
from jaxgemm._core.attention import QUERIES
from jaxgemm._dispatch.registry import open_backend

accelerate = functools.partial(jaxgemm.accelerate, backend="pallas")
ARGS = arguments()


@pytest.fixture(autouse=True)
def _on_the_interpreter():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def with_gradients(function):
    def both(*args):
        out, backward = jax.vjp(function, *args)
        return out, backward(jnp.cos(3 * lax.stop_gradient(out)))

    return both


def found(function, *args):
    """A letter for each plan: forward, backward, or another product."""
    products = (plan.product for plan in jaxgemm.explain(jax.jit(function), *args))
    return "".join("B" if "gradients" in x else "F" if "attention" in x else "." for x in products)


def assert_same(ours, plain, *args):
    """A result is NaN where the model's is. A gradient may be finite there."""
    (out, *gradients), (expected, *others) = (jax.tree.leaves(jax.jit(f)(*args)) for f in (ours, plain))
    np.testing.assert_allclose(out, expected, rtol=1e-4, atol=1e-4)
    for x, y in zip(gradients, others, strict=True):
        np.testing.assert_allclose(np.where(np.isnan(y), np.nan, x), y, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_found_on_either_side_of_grad(name):
    form, args = FORMS[name], arguments(dtype="bfloat16")
    assert found(accelerate(with_gradients(form)), *args) == "FB"
    assert found(with_gradients(accelerate(form)), *args) == "FB"


@pytest.mark.parametrize("name", FORMS | NEAR_MISSES)
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.sampled(13)
def test_values_and_gradients_stay(name, is_inside):
    form = (FORMS | NEAR_MISSES)[name]
    ours = with_gradients(accelerate(form)) if is_inside else accelerate(with_gradients(form))
    assert_same(ours, with_gradients(form), *ARGS)


@pytest.mark.parametrize(("kind", "expected"), [("the_mean", None), ("nan", np.nan), ("zeros", 0)])
def test_a_wholly_masked_row_gives_what_the_model_gives(kind, expected):
    ours = accelerate(FORMS[f"masked_rows_give_{kind}"])
    assert found(ours, *ARGS) == "F"
    expected = wide(ARGS[2][0]).mean(0) if expected is None else expected
    np.testing.assert_allclose(
        jax.jit(ours)(*ARGS)[0], np.broadcast_to(expected, ARGS[0].shape[1:]), atol=1e-6
    )


@pytest.mark.parametrize(
    "name",
    ["frozen_total", "half_of_the_gradient", "clipped_gradient", "clipped_probabilities", "two_values"],
)
def test_another_function_or_gradient_is_left_alone(name):
    assert "B" not in found(accelerate(with_gradients(NEAR_MISSES[name])), *ARGS)


def test_explain_says_why_it_is_not_one_kernel():
    def with_weights(q, k, v, _):
        return (probabilities := jax.nn.softmax(scores(q, k))), mix(probabilities, v)

    assert (
        "returns its scores or its probabilities"
        in jaxgemm.explain(accelerate(with_weights), *ARGS)[0].reason
    )
    step = accelerate(with_gradients(NEAR_MISSES["frozen_total"]))
    assert "a derivative that is not the usual one" in jaxgemm.explain(step, *ARGS)[0].reason


def layers(form):
    return lambda q, k, v, bias: lax.scan(
        lambda x, w: (x + form(x * w, k, v * w, bias), None), q, jnp.ones(2) / 2
    )[0]


def on_shards(form):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    return jax.shard_map(form, mesh=mesh, in_specs=(*[jax.P("x")] * 3, jax.P()), out_specs=jax.P("x"))


SETTINGS = {
    "checkpoint": (jax.checkpoint, "FFB"),
    "scan": (layers, "FB"),
    "checkpoint in scan": (lambda f: layers(jax.checkpoint(f)), "FFB"),
    "two layers with one k and v": (lambda f: lambda q, *x: jax.jit(f)(f(q, *x), *x), "FFBB"),
    "vmap": (
        lambda f: (
            lambda q, k, v, b: jax.vmap(f, (0, None, 0, None))(jnp.stack([q, v]), k, jnp.stack([v, q]), b)
        ),
        "FB",
    ),
    "shard_map": (on_shards, "FB"),
}
ORDERS = {
    "outermost": lambda setting, form: accelerate(with_gradients(setting(form))),
    "inside grad": lambda setting, form: with_gradients(accelerate(setting(form))),
    "innermost": lambda setting, form: with_gradients(setting(accelerate(form))),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", SETTINGS)
def test_it_is_found_under_transformations(name, order):
    setting, expected = SETTINGS[name]
    assert found(ORDERS[order](setting, FORMS["jax_nn_bias_and_mask"]), *ARGS) == expected


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.sampled(7)
def test_values_under_transformations(name, order):
    setting, form = SETTINGS[name][0], FORMS["jax_nn_bias_and_mask"]
    assert_same(ORDERS[order](setting, form), with_gradients(setting(form)), *ARGS)


@pytest.mark.parametrize("spec", [jax.P("x", None, "y"), jax.P(None, None, ("x", "y"))])
@pytest.mark.sampled(2)
def test_on_an_explicit_mesh_each_device_has_its_shard(spec):
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))):
        args = [*(jax.device_put(x, spec) for x in ARGS[:3]), jax.device_put(ARGS[3], jax.P(spec[2]))]
        step = with_gradients(FORMS["learned_bias"])
        assert [x.product.split(" x ")[0][-2:] for x in jaxgemm.explain(accelerate(step), *args)] == [
            " 2"
        ] * 2
        assert_same(accelerate(step), step, *args)


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda *x: jax.jvp(f, x, x),
        lambda f: with_gradients(lambda *x: with_gradients(f)(*x)[1][1]),
        lambda f: lambda q, *x: jax.vmap(lambda q: with_gradients(f)(q, *x))(jnp.stack([q, -q])),
    ],
    ids=["jvp", "second derivative", "vmap of grad"],
)
@pytest.mark.sampled(3)
def test_other_derivatives_stay_right(transform, is_inside):
    form = FORMS["jax_nn_grouped_causal"]
    assert_same(
        transform(accelerate(form)) if is_inside else accelerate(transform(form)), transform(form), *ARGS
    )


def library_layers():
    x, key = normal((2, 10, 16)), jax.random.key(0)
    linen = nn.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=False)
    mask = nn.make_causal_mask(x[..., 0])
    yield lambda w: linen.apply(w, x, mask=mask, rngs={"dropout": key}), jax.eval_shape(linen.init, key, x)
    w, rest = eqx.partition(eqx.nn.MultiheadAttention(2, 16, key=key), eqx.is_array)
    yield lambda w: jax.vmap(lambda x: eqx.combine(w, rest)(x, x[:7], x[:7]))(x), w


def test_the_layers_of_flax_and_equinox():
    for layer, weights in library_layers():
        assert found(accelerate(with_gradients(layer)), weights).replace(".", "") == "FB"


# The kernel that a CPU interprets.


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(6)
def test_the_interpreter_agrees_with_float64(seed):
    values = ("random", "flat", "positive")[seed % 3]
    check_attention(open_backend("pallas"), draw_attention(random.Random(seed), 40), seed=seed, values=values)


@pytest.mark.parametrize(
    ("mask", "arrays", "expected"),
    [
        ("causal", {}, [1, 2, 3, 4]),
        ("window", {}, [2, 3, 3, 2]),
        ("lengths", {3: np.array([11])}, [2, 2, 2, 2]),
        ("lengths", {3: np.array([0])}, [4, 4, 4, 4]),
        ("documents", dict.fromkeys((3, 4), np.arange(40)[None] // 30), [3, 3, 3, 1]),
        ("array", {3: np.eye(40, dtype=bool)[None]}, [1, 1, 1, 1]),
    ],
)
def test_tiles_that_a_mask_empties_are_skipped_unless_a_row_is_empty(mask, arrays, expected):
    table = masks.visits(
        attention(40, 40, 8, mask=mask), jax.tree.map(jnp.asarray, arrays), QUERIES, (10, 10)
    ).table
    assert [count for _, _, count, *_ in sorted(np.reshape(table, (4, -1)).tolist())] == expected


@pytest.mark.parametrize("mask", ["causal", "window"])
def test_a_large_table_is_the_same_from_the_device(mask, monkeypatch):
    problem = attention(53, 41, 8, mask=mask)
    constant = masks.visits(problem, {}, QUERIES, (7, 5)).table
    monkeypatch.setattr(masks, "_LARGEST_CONSTANT", 0)
    np.testing.assert_array_equal(
        jax.jit(lambda: masks.visits(problem, {}, QUERIES, (7, 5)).table)(), constant
    )
