"""One product that holds both halves of a gate becomes two, and the gate the second one's epilogue."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, lowered_for, on_abstract
from jax import lax
from oracle import assert_close, in_float64, normal
from problems import needs_kernels

import jaxgemm
from jaxgemm import accelerate

X, W, BIAS = normal((2, 24, 4), (4, 24), (24,))


def gate(g, u):
    return jnp.tanh(g) * u


def halves(y, axis=-1):
    return jnp.split(y, 2, axis)


GATED = {
    "split": lambda x, w, b: gate(*halves(x @ w)),
    "a bias and slices": lambda x, w, b: gate((y := x @ w + b)[..., 12:], y[..., :12]),
    "flattened": lambda x, w, b: gate(*halves((x.reshape(48, 4) @ w).reshape(2, 24, 24) * 2)),
    "an axis of two": lambda x, w, b: gate(*jnp.unstack((x @ w).reshape(2, 24, 2, 12), axis=2)),
    "stacked weights": lambda x, w, b: gate(
        (y := jnp.einsum("...d,nfd->...nf", x, w.T.reshape(2, 12, 4)))[..., 0, :], y[..., 1, :]
    ),
    "weights first": lambda x, w, b: gate(*halves(jax.vmap(jax.vmap(lambda v: w.T @ v + b))(x))),
}
OTHERS = {
    "the whole is read too": lambda x, w, b: gate(*halves(y := x @ w)) + y.sum(),
    "the product is read too": lambda x, w, b: gate(*halves((y := x @ w) + b)) + y.sum(),
    "the halves never meet": lambda x, w, b: [y.sum(i) for i, y in enumerate(halves(x @ w))],
    "interleaved": lambda x, w, b: gate((y := x @ w)[..., ::2], y[..., 1::2]),
    "overlapping": lambda x, w, b: gate((y := x @ w)[..., :12], y[..., 6:18]),
    "halves of heads": lambda x, w, b: gate(*halves(jnp.einsum("btd,dnh->btnh", x, w.reshape(4, 2, 12)))),
    "halves of reshaped heads": lambda x, w, b: gate(*halves((x @ w).reshape(2, 24, 2, 12))),
    "halves of a batch": lambda x, w, b: gate(*halves(x @ jnp.stack([w, -w]), 0)),
    "few rows": lambda x, w, b: gate(*halves(x[:, :2] @ w)),
}


@pytest.mark.parametrize("name", GATED | OTHERS)
@pytest.mark.slow
def test_only_gates_are_split(name):
    function = (GATED | OTHERS)[name]
    fast = jax.jit(accelerate(function, backend="pallas"))
    assert_close(fast(X, W, BIAS), in_float64(function, X, W, BIAS))
    plans = jaxgemm.explain(fast, X, W, BIAS)
    assert len(plans) == (2 if name in GATED else 1)
    assert name in OTHERS or "matrix" in [x.kind for x in plans[1]._problem.inputs]


@pytest.mark.slow
def test_layers_that_share_their_equations_and_gradients_through_them():
    layer = jax.jit(lambda x, w, b: (gate(*halves(y := x @ w + b))[..., :4], y))

    def loss(x, w, b):
        x = lax.scan(lambda x, w: (layer(x, w, b)[0], None), x, jnp.stack([w, -w]))[0]
        x, whole = layer(layer(x, w, b)[0], w, -b)
        return jnp.sin(x).sum() + whole.mean()

    expected = in_float64(jax.value_and_grad(loss, (0, 1, 2)), X, W / 2, BIAS)
    step = jax.jit(accelerate(jax.value_and_grad(loss, (0, 1, 2)), backend="pallas"))
    assert_close(step(X, W / 2, BIAS), expected)
    assert len(jaxgemm.explain(accelerate(loss, backend="pallas"), X, W, BIAS)) == 2 + 2 + 1


@needs_kernels
@pytest.mark.parametrize(("card", "products"), [(H100.device_kind, 2), ("NVIDIA A100-SXM4-80GB", 1)])
def test_a_product_is_split_only_if_a_kernel_takes_the_gate(card, products):
    likes = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((8192, 768), (768, 4096), (4096,)))
    with on_abstract(jax.sharding.AbstractDevice(card, 132, "cuda")):
        assert len(jaxgemm.explain(accelerate(GATED["split"]), *likes)) == products


@pytest.mark.parametrize(
    ("dtype", "block"), [("int4", (4, 1)), ("int8", (2, 5))], ids=["groups", "cut blocks"]
)
def test_quantized_weights_in_a_stack(dtype, block):
    def model(x, w):
        return lax.scan(lambda x, w: (gate(*halves(x @ w))[..., :4], None), x, w)[0]

    weights = jaxgemm.quantize(np.stack([W, W[::-1]]), dtype, block=block)
    fast = jax.jit(accelerate(model, backend="pallas"))
    assert_close(fast(X, weights), in_float64(model, X, weights.dequantize()))
    assert len(jaxgemm.explain(fast, X, weights)) == 2


@needs_kernels
def test_the_halves_of_a_layer_keep_their_layout_so_that_xla_does_not_copy_the_stack():
    def model(x, w):
        return lax.scan(lambda x, w: (gate(*halves(x @ w[0])) @ w[1], None), x, w)[0]

    x, *w = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((8192, 256), (3, 256, 768), (3, 384, 256)))
    text = lowered_for(H100, accelerate(model, backend="pallas"), x, w)
    assert re.search(r"@LayoutConstraint.*tensor<256x384xf32>", text)
