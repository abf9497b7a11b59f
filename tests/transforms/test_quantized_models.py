"""Models with quantized weights under `accelerate`: what they give, and that nothing is expanded."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, TPU, lowered_for, on_abstract
from jax import lax
from oracle import assert_close, dequantized, normal
from problems import needs_kernels

import jaxgemm
from jaxgemm import accelerate, quantize
from jaxgemm._backends.opencl.runtime.runtime import open_runtime

K, N = 256, 384
X = normal((3, K))
VALUES = np.random.default_rng(0).integers(-8, 8, (K, N)).astype(np.int8)


def weights(*shape, dtype="int4", block=(64, 1), **options):
    return quantize(normal(shape) / shape[-2] ** 0.5, dtype, block=block, **options)


def check(model, *args, backend="opencl", products=1, tolerance=None):
    """It means the same, and so many products read quantized values. Returns its scratch memory."""
    fast = accelerate(model, backend=backend)
    plans = [plan for plan in jaxgemm.explain(fast, *args) if " by " in plan.product]
    assert [plan.backend for plan in plans] == [backend] * products
    compiled = jax.jit(fast).lower(*args).compile()
    assert_close(compiled(*args), jax.jit(model)(*dequantized(args)), tolerance)
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.fixture(autouse=True)
def _on_the_cpu(opencl):
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_a_model_takes_quantized_leaves_as_it_is(kernels):
    def model(params, x):
        hidden = jax.nn.silu(x @ params["gate"]) * jnp.einsum("bk,nk->bn", x, params["up"])
        return x + hidden.astype(params["down"].dtype) @ params["down"]

    up, down = weights(N, K, dtype="int8", block=(1, None)), weights(N, K, symmetric=False)
    params = {"gate": weights(K, N), "up": up, "down": down}
    check(model, params, X, backend=kernels, products=3)
    assert_close(accelerate(model, backend=kernels)(params, X), model(dequantized(params), X))


WRITTEN_OUT = {
    "a scale for each column": (lambda x, v, s: x @ (v.astype(s.dtype) * s), (N,)),
    "the scale afterwards": (lambda x, v, s: x @ v.astype(s.dtype) * s, (N,)),
    "groups by reshape": (
        lambda x, v, s: x @ (v.reshape(4, 64, N).astype(s.dtype) * s).reshape(K, N),
        (4, 1, N),
    ),
    "groups by repeat": (lambda x, v, s: x @ (v.astype(s.dtype) * jnp.repeat(s, 64, 0)), (4, N)),
    "a zero point": (lambda x, v, s: x @ ((v.astype(s.dtype) - 3) / (2 + s * s)), (1, N)),
    "a slice, transposed": (lambda x, v, s: x @ (s * v.astype(s.dtype))[:100, 128:].T, (K, 1)),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "int8") for name in WRITTEN_OUT), ("groups by reshape", "int4")]
)
def test_a_models_own_dequantization_is_folded(name, dtype):
    model, scale = WRITTEN_OUT[name]
    assert check(model, X, jnp.asarray(VALUES, dtype), normal(scale)) < 3 * VALUES.size


@pytest.mark.parametrize(
    "model",
    [
        lambda x, v: x @ jnp.abs(v.astype("float32")),
        lambda x, v: x @ (v * 50).astype("float32"),  # wraps
        lambda x, v: x @ (v.astype("float32") * normal((K, N))),
        lambda x, v: x @ (v.astype("float32") * 0.3).astype("int8").astype("float32"),
        lambda x, v: x @ (1 / (v.astype("float32") + 0.5)),
        lambda x, v: x @ v.astype("uint8").astype("float32"),
        lambda x, v: x @ v.astype("float32")[::-1, ::2],
    ],
)
def test_what_only_looks_like_dequantization_keeps_its_meaning(model):
    np.testing.assert_allclose(
        jax.jit(accelerate(model, backend="opencl"))(X, VALUES), model(X, VALUES), 1e-4, 1e-2
    )


def test_activations_that_a_model_quantizes_itself(kernels):
    def model(x, v, s):
        row_scale = jnp.abs(x).max(1, keepdims=True) / 127
        sums = jnp.matmul(jnp.round(x / row_scale).astype("int8"), v, preferred_element_type="int32")
        return jax.nn.relu(sums * row_scale * s)

    check(model, X, VALUES, normal((N,)), backend=kernels)
    assert jaxgemm.explain(accelerate(model, backend=kernels), X, VALUES, normal((N,)))[0].fused


LOOKUPS = {
    "indexed": lambda table, ids: table[ids],
    "taken, with NaN past the end": lambda table, ids: jnp.take(table, ids, axis=0),
    "columns": lambda table, ids: jnp.take(table, ids, axis=1, mode="wrap"),
    "one row": lambda table, ids: table[ids[0, 1]],
}


@pytest.mark.parametrize("block", [(1, 32), (32, 1)], ids=str)
@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.slow
def test_a_lookup_expands_only_what_it_reads(lookup, block):
    table, ids = weights(1000, K, block=block, symmetric=False), np.int32([[0, 999, -1], [33, 1000, 7]])
    assert check(LOOKUPS[lookup], table, ids, products=0) < 1000 * K


def test_a_tied_table():
    table = weights(1000, K, block=(1, 32))
    assert check(lambda table, ids: jnp.tanh(table[ids]) @ table.T, table, np.int32([4, 2])) < 1000 * K


def layer(x, w):
    return jnp.tanh(x @ w)


def over_layers(x, stack):
    return lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0]


NESTED = {
    "scan over a stack": over_layers,
    "a loop that indexes a stack": lambda x, stack: lax.fori_loop(0, 4, lambda i, x: layer(x, stack[i]), x),
    "while": lambda x, stack: lax.while_loop(lambda y: y[0, 0] == x[0, 0], lambda y: layer(y, stack[1]), x),
    "cond": lambda x, stack: lax.cond(x[0, 0] != 0, layer, lambda x, w: x, x, stack[2]),
    "jit and checkpoint": lambda x, stack: jax.checkpoint(jax.jit(layer))(x, stack[3]),
    "a Python loop": lambda x, stack: layer(x, list(stack)[2]),
    "vmap": lambda x, stack: jax.vmap(layer, (None, 0))(x, stack),
}


@pytest.mark.parametrize("name", NESTED)
@pytest.mark.slow
def test_weights_stay_quantized_inside_control_flow(name):
    is_unrolled = name == "scan over a stack" and open_runtime().description.is_cpu
    assert check(NESTED[name], X, weights(4, K, K), products=4 if is_unrolled else 1) < 4 * K * K


LOOPS = {
    "scan": over_layers,
    "fori_loop": NESTED["a loop that indexes a stack"],
    "a Python loop": lambda x, stack: functools.reduce(layer, stack, x),
    "gemm": lambda x, stack: jaxgemm.gemm(x, stack[1], x, alpha=2.0, beta=3.0, activation="relu"),
    "a backward pass": jax.grad(lambda x, stack: over_layers(x, stack).sum()),
    "a scan in a loop": lambda x, stack: lax.fori_loop(0, 2, lambda _, x: over_layers(x, stack), x),
    "an accelerated part": accelerate(over_layers),
}


@pytest.mark.parametrize("name", LOOPS)
def test_weights_that_no_kernel_reads_are_expanded_a_layer_at_a_time(name):
    stack, fast = weights(4, K, K), accelerate(LOOPS[name], backend="xla")
    lowered = jax.jit(fast).lower(X, stack)
    assert f"4x{K}x{K}xf32" not in lowered.as_text()
    assert not re.search(r"stablehlo.convert.*xi4>\) ->", lowered.as_text())  # which a GPU may get wrong
    assert_close(lowered.compile()(X, stack), jax.jit(LOOPS[name])(X, stack.dequantize()))


def test_a_models_own_dequantization_stays_outside_a_loop_that_no_kernel_reads():
    def model(x, values, scale):
        return over_layers(x, values.astype(x.dtype) * scale)

    arrays = X, np.stack([VALUES[:, :K]] * 4), normal((4, 1, K))
    assert f"4x{K}x{K}xf32" in jax.jit(accelerate(model, backend="xla")).lower(*arrays).as_text()


@needs_kernels
@pytest.mark.parametrize("is_unrolled", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_hopper_expands_a_stack_a_layer_at_a_time_for_many_f32_rows_and_else_never(is_unrolled, dtype):
    def model(x, stack):
        return functools.reduce(layer, stack, x) if is_unrolled else over_layers(x, stack)

    stack = jax.eval_shape(lambda: quantize(jnp.zeros((3, 4096, 4096), dtype), "int8", block=(None, 1)))
    text = lowered_for(H100, accelerate(model), jax.ShapeDtypeStruct((512, 4096), dtype), stack)
    assert "jaxgemm_gemm" in text
    assert not re.search("3x4096x4096xf32" if dtype == "float32" else "4096x4096xbf16", text)
    # XLA would join the three expansions.
    assert text.count("stablehlo.optimization_barrier") == 3 * (is_unrolled and dtype == "float32")


def test_heads_that_a_model_cuts_out_of_one_matrix():
    def model(x, w):
        q, k, _ = jnp.split(w, 3, axis=1)
        return jnp.einsum("bk,khd->bhd", x, q.reshape(K, 4, 32)), x @ k

    assert check(model, X, weights(K, N), products=2) < 2 * K * N


@pytest.mark.parametrize("order", ["outside", "inside"])
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_lora_trains_on_frozen_weights(order):
    def loss(adapters, stack, x):
        def block(x, params):
            (down, up), w = params
            return jnp.tanh(x @ w + x @ down @ up), None

        return (lax.scan(block, x, (adapters, stack))[0] ** 2).sum()

    args = tuple(x / 16 for x in normal((2, K, 4), (2, 4, K))), weights(2, K, K), X
    fast = functools.partial(accelerate, backend="opencl")
    step = fast(jax.grad(loss)) if order == "outside" else jax.grad(fast(loss))
    assert_close(jax.jit(step)(*args), jax.jit(jax.grad(loss))(*dequantized(args)), 2e-5)
    # A backward pass that `accelerate` does not see gets its weights expanded.
    sides = {x.product.split()[-1] for x in jaxgemm.explain(step, *args) if " by int4" in x.product}
    assert sides == ({"NT", "NN"} if order == "outside" else {"NT"})


@pytest.mark.parametrize("axis", ["k", "n"])
def test_sharded_weights(axis):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])

    def model(x, w):
        if axis == "n":
            return jax.shard_map(
                layer, mesh=mesh, in_specs=(jax.P(), jax.P(None, "x")), out_specs=jax.P(None, "x")
            )(x, w)
        specs = {"in_specs": (jax.P(None, "x"), jax.P("x")), "out_specs": jax.P()}
        return jax.shard_map(lambda x, w: lax.psum(x @ w, "x"), mesh=mesh, **specs)(x, w)

    check(model, X, weights(K, N), backend="pallas")


def test_an_explicit_mesh():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    w, x = weights(K, N), normal((4, K))
    with jax.set_mesh(mesh):
        result = jax.jit(accelerate(layer, backend="pallas"))(
            jax.device_put(x, jax.P("x")), jax.device_put(w, jax.P())
        )
    assert result.sharding.spec[0] == "x"
    assert_close(result, layer(x, w.dequantize()))


def test_a_tpu_stays_on_xla_and_says_so():
    with on_abstract(TPU):
        (plan,) = jaxgemm.explain(accelerate(layer), X, jax.eval_shape(lambda: weights(K, N)))
    assert plan.backend == "xla"
    assert "no quantized kernels for a TPU; XLA expands the quantized weights at every call" in plan.reason


@needs_kernels
def test_hopper_reads_few_rows_in_place():
    w = jax.eval_shape(lambda: quantize(jnp.zeros((4096, 4096), "bfloat16"), "int4", block=(128, 1)))
    text = lowered_for(
        H100, accelerate(layer, backend="pallas"), jax.ShapeDtypeStruct((4, 4096), "bfloat16"), w
    )
    assert "jaxgemm_weight_only" in text
    assert "4096x4096x" not in text
    assert not re.search("stablehlo.transpose.*ui8", text)


ROWS = np.random.default_rng(0).permutation(64)


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ w.reshape(2, 16, 2, 64).swapaxes(1, 2).reshape(64, 64).T,
        lambda x, w: x @ w.T.reshape(64, 2, 16, 2).swapaxes(2, 3).reshape(64, 64),
        lambda x, w: x @ w.dequantize()[ROWS].T,
        lambda x, w: x @ jnp.take(w.T, ROWS // 2, 1),
        lambda x, w: (w[::-1] @ x.T).T,
        lambda x, w: x @ w.reshape(64, 2, 32).swapaxes(1, 2).reshape(64, 64).T,
    ],
    ids=["GGUF's heads", "those of a transpose", "an index", "repeats", "reversed", "inputs"],
)
def test_permuted_weights_stay_quantized(product):
    x, w = normal((3, 64)), jaxgemm.quantize(normal((64, 64), seed=1), "int4", block=(1, 32))
    fast = jaxgemm.accelerate(product, backend="pallas")
    (plan,) = jaxgemm.explain(fast, x, w)
    assert "int4" in plan.product
    assert_close(jax.jit(fast)(x, w), jax.jit(product)(x, w))
