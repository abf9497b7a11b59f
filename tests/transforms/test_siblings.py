"""Products that share a launch: a gate's two, and q, k and v. On a CPU, values are the interpreter's."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, lowered_for, on_abstract
from jax import lax
from oracle import assert_close, in_float64, normal, wide
from problems import needs_kernels, on_hopper

import jaxgemm
from jaxgemm import accelerate

X, G, U, BIAS = normal((2, 8, 8), (8, 8), (8, 8), (8,))
X, G, U = (np.float32(y.astype(jnp.bfloat16)) for y in (X, G / 3, U / 3))  # which TF32 multiplies exactly


def sharing(function, *args, platform="cpu"):
    """For each product, how many its launch computes."""
    with jax.default_device(jax.devices(platform)[0]):
        found = [re.search(r"one launch of (\d)", x.reason) for x in jaxgemm.explain(function, *args)]
    return [int(x[1]) if x else 1 for x in found]


GATES = {
    "silu": lambda x, g, u, b: jax.nn.silu(x @ g) * (x @ u),
    "the value first, with biases": lambda x, g, u, b: (x @ u + b) * jnp.tanh(x @ g - b),
    "the gate is a result too": lambda x, g, u, b: (y := jnp.tanh(x @ g), y * (x @ u)),
    "the gate is read later": lambda x, g, u, b: (y := x @ g).sum(1)[:, None] + jnp.sin(y * (x @ u)).max(),
    "transposed weights": lambda x, g, u, b: jnp.tanh(x @ g.T) * (x @ u.T),
    "weights first": lambda x, g, u, b: jax.vmap(jax.vmap(lambda v: jnp.tanh(g @ v) * (u @ v)))(x),
    "flattened by each layer": lambda x, g, u, b: (
        jnp.tanh((x.reshape(16, 8) @ g).reshape(x.shape)) * (x.reshape(16, 8) @ u).reshape(x.shape)
    ),
    "a batch of matrices": lambda x, g, u, b: jnp.tanh(x @ jnp.stack([g, u])) * (x @ jnp.stack([u, -g])),
    "jaxgemm's own": lambda x, g, u, b: jaxgemm.gemm(x, g, b, activation="silu") * jaxgemm.gemm(x, u),
}
OTHERS = {
    "other rows": lambda x, g, u, b: jnp.tanh(x @ g) * (jnp.sin(x) @ u),
    "one matrix transposed": lambda x, g, u, b: jnp.tanh(x @ g) * (x @ u.T),
    "the gate transposed": lambda x, g, u, b: jnp.tanh(x @ g).mT * (x @ u),
    "the gate's rows swapped": lambda x, g, u, b: jnp.tanh(x @ g)[::-1] * (x @ u),
    "a gate of one column": lambda x, g, u, b: jnp.tanh(x @ g[:, :1]) * (x @ u),
    "a softmax between": lambda x, g, u, b: jax.nn.softmax(x @ g) * (x @ u),
    "weights from the gate": lambda x, g, u, b: (y := x @ g) * (x @ y[0]),
    "a bias from the gate": lambda x, g, u, b: (y := x @ g) * (x @ u + y.sum((0, 1))),
    "two precisions": lambda x, g, u, b: jnp.tanh(x @ g) * jnp.matmul(x, u, precision="default"),
    "too many results": lambda x, g, u, b: (y := x @ g, jnp.tanh(y), z := x @ u, y * z),
}


@pytest.mark.parametrize("name", GATES | OTHERS)
def test_only_the_same_elements_of_one_input_share_a_launch(name):
    function = (GATES | OTHERS)[name]
    fast = jax.jit(accelerate(function, backend="pallas"))
    assert_close(fast(X, G, U, BIAS), in_float64(function, X, G, U, BIAS))
    plans = jaxgemm.explain(fast, X, G, U, BIAS)
    assert ["two accumulators" in x.reason for x in plans] == [name in GATES] * 2


@pytest.mark.skipif(not on_hopper(), reason="needs an NVIDIA Hopper GPU")
@pytest.mark.parametrize("name", [name for name in GATES if "flattened" not in name])
def test_a_gate_on_the_card_errs_no_more_than_plain_jax(name):
    x, g, u, bias = normal((2, 2048, 512), (512, 1024), (512, 1024), (1024,))
    g, u = (y.T if name in ("transposed weights", "weights first") else y for y in (g, u))
    args = [jnp.asarray(y, jnp.bfloat16) for y in (x, g / 23, u / 23, bias)]
    fast = jax.jit(accelerate(GATES[name], backend="pallas"))
    assert sharing(fast, *args, platform="gpu") == [2, 2]
    results = fast(*args), jax.jit(GATES[name])(*args), in_float64(GATES[name], *args)
    for ours, plain, exact in zip(*map(jax.tree.leaves, results), strict=True):
        assert np.linalg.norm(wide(ours) - exact) <= 1.25 * np.linalg.norm(wide(plain) - exact)


def test_a_gate_is_rounded_as_if_it_were_stored():
    x, g, u = (np.asarray(y, jnp.bfloat16) for y in (np.ones((4, 2)), [[1, 256], [2**-9, 1]], np.eye(2)))
    fast = jax.jit(accelerate(lambda x, g, u: x @ g - 256 * (x @ u), backend="pallas"))
    assert sharing(fast, x, g, u) == [2, 2]
    np.testing.assert_array_equal(fast(x, g, u), [[-255, 0]] * 4)  # 257 is not a bf16


def block(x, w):
    q, k, v = x @ w[0] + 1, jnp.tanh(x @ w[1]), x @ w[2]
    x = jnp.concatenate([q, k, v], -1) @ w[3]
    return (jax.nn.silu(x @ w[4]) * (x @ w[5])) @ w[6]


def layers(x, w):
    return lax.scan(lambda x, w: (block(x, w), None), x, w)[0]


def stacks(width, hidden):
    sizes = (width, width), *[(width, width // 4)] * 2, (width * 3 // 2, width), *[(width, hidden)] * 2
    return [(2, *shape) for shape in (*sizes, (hidden, width))]


@pytest.mark.slow
def test_quantized_layers_under_scan_and_their_gradient():
    x, *w = normal((3, 32), *stacks(32, 64))
    w = [jaxgemm.quantize(y / 6, "int4", block=(16, 1)) for y in w]
    fast = jax.jit(accelerate(layers, backend="pallas"))
    expected = in_float64(
        lambda x, *w: (layers(x, w), jax.grad(lambda x: layers(x, w).sum())(x)),
        x,
        *(y.dequantize() for y in w),
    )
    assert_close((fast(x, w), jax.jit(jax.grad(lambda x, w: fast(x, w).sum()))(x, w)), expected)
    assert sharing(fast, x, w) == [3, 3, 3, 1, 2, 2, 1]


def test_quantized_products_that_wait_for_each_other_keep_their_launches():
    def model(x, g, u):
        y = x @ g
        return x @ u + y.sum(), (x + y.max()) @ g

    g, u = (jaxgemm.quantize(y, "int8", block=(8, 1)) for y in (G, U))
    fast = jax.jit(accelerate(model, backend="pallas"))
    assert_close(fast(X, g, u), in_float64(model, X, g.dequantize(), u.dequantize()))
    assert sharing(fast, X, g, u) == [1, 2, 2]


def test_a_gate_under_shard_map_with_weights_split_by_columns():
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("n",), (jax.sharding.AxisType.Auto,))
    columns = jax.P(None, "n")
    sharded = jax.shard_map(
        GATES["silu"],
        mesh=mesh,
        in_specs=(jax.P(), columns, columns, jax.P()),
        out_specs=jax.P(None, None, "n"),
    )
    fast = jax.jit(accelerate(sharded, backend="pallas"))
    assert_close(fast(X, G, U, BIAS), in_float64(GATES["silu"], X, G, U, BIAS))


@needs_kernels
@pytest.mark.parametrize("name", ["silu", "the value first, with biases", "weights first"])
def test_hopper_writes_one_array_for_a_gate(name):
    shapes = (2, 4096, 1024), (1024, 1024), (1024, 1024), (1024,)
    text = lowered_for(H100, accelerate(GATES[name]), *(jax.ShapeDtypeStruct(x, "bfloat16") for x in shapes))
    (call,) = re.findall(r"custom_call @mosaic_gpu.*", text)
    assert call.rpartition("->")[2].count("xbf16") == 1
    assert "dot_general" not in text


@needs_kernels
@pytest.mark.slow
def test_hopper_decodes_an_int4_layer_in_four_calls():
    def packed(w):
        return [jaxgemm.prepack(jaxgemm.quantize(x, "int4", block=(128, 1))) for x in w]

    x, *w = (jax.ShapeDtypeStruct(x, "bfloat16") for x in ((8, 2048), *stacks(2048, 4096)))
    with on_abstract(H100):
        w = jax.eval_shape(packed, w)
    assert lowered_for(H100, accelerate(layers), x, w).count("custom_call @mosaic_gpu") == 4
