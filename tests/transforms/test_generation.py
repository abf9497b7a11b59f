"""Loops over tokens, with a cache, as models write them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, lowered_for, on_abstract
from jax import lax
from oracle import assert_close, normal
from problems import needs_kernels

import jaxgemm
from jaxgemm._tools.bench.transformers import Llama, Style

accelerate = functools.partial(jaxgemm.accelerate, backend="pallas")
LAYERS, SEQUENCES, LENGTH, HEADS, WIDTH = 2, 2, 40, 2, 8
UPDATES = {
    "at an index": lambda cache, x, at: lax.dynamic_update_slice_in_dim(cache, x, at[0], 1),
    "by a scatter": lambda cache, x, at: cache.at[:, at[0] + jnp.arange(x.shape[1])].set(x),
    "for each sequence": jax.vmap(lambda cache, x, at: lax.dynamic_update_slice_in_dim(cache, x, at, 0)),
}


@pytest.fixture(autouse=True)
def _on_the_interpreter():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def layer(update, at, x, k, v):
    k, v = update(k, x[:, :, ::2], at), update(v, x[:, :, 1::2], at)
    mask = jnp.arange(k.shape[1]) <= at[:, None, None, None] + jnp.arange(x.shape[1])[:, None]
    return x + jax.nn.dot_product_attention(x, k, v, mask=mask), (k, v)


def scanned(step, x, k, v):
    return lax.scan(lambda x, cache: step(x, *cache), x, (k, v))


def restacked(step, x, k, v):
    caches = []
    for i in range(len(k)):
        x, cache = step(x, k[i], v[i])
        caches.append(cache)
    return x, jax.tree.map(lambda *layers: jnp.stack(layers), *caches)


def set_back(step, x, k, v):
    for i in range(len(k)):
        x, (new_k, new_v) = step(x, k[i], v[i])
        k, v = k.at[i].set(new_k), v.at[i].set(new_v)
    return x, (k, v)


def model(loop, update):
    return lambda at, *arrays: loop(functools.partial(layer, UPDATES[update], at), *arrays)


@pytest.mark.parametrize("loop", [scanned, restacked, set_back])
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.sampled(4)
def test_a_stacked_cache_keeps_its_values(loop, update):
    arrays = normal((SEQUENCES, 3, 2 * HEADS, WIDTH), *[(LAYERS, SEQUENCES, LENGTH, HEADS, WIDTH)] * 2)
    step, at = model(loop, update), np.int32([20, 39])
    assert_close(jax.jit(accelerate(step))(at, *arrays), jax.jit(step)(at, *arrays))


@needs_kernels
@pytest.mark.parametrize("loop", [scanned, restacked, set_back])
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.sampled(3)
def test_no_layer_of_a_stacked_cache_is_copied(loop, update):
    x, cache = (jax.ShapeDtypeStruct(x, "bfloat16") for x in ((2, 1, 8, 64), (3, 2, 4096, 4, 64)))
    text = lowered_for(H100, jaxgemm.accelerate(model(loop, update)), np.int32([0, 0]), x, cache, cache)
    calls = [line for line in text.splitlines() if "@mosaic_gpu" in line]
    assert calls
    assert all(line.count("tensor<3x2x4096x4x64xbf16>") == 2 for line in calls)
    assert not re.search(r"(update_slice|concatenate|\}\) :).*<(1x)?2x4096x4x64xbf16>", text)


def attend_to_codes(scaled, q, k, v, k_scale, v_scale):
    def expanded(codes, scale):
        return codes.astype(q.dtype) * scale[..., None] if scaled == "cache" else codes.astype(q.dtype)

    scores = jnp.einsum("bhgd,bshd->bhgs", q, expanded(k, k_scale))
    k_scale, v_scale, given = (
        *(x.mT[:, :, None] if scaled == "scores" else 1 for x in (k_scale, v_scale)),
        v_scale,
    )
    weights = jax.nn.softmax(jnp.where(jnp.arange(k.shape[1]) < 30, scores * k_scale, -1e30)) * v_scale
    return jnp.einsum("bhgs,bshd->bhgd", weights, expanded(v, given))


@pytest.mark.parametrize("scaled", ["cache", "scores"])
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_a_quantized_cache_is_read_as_it_is_stored(scaled, dtype):
    q, k, v, *scales = normal(
        (2, HEADS, 3, WIDTH), *[(2, LENGTH, HEADS, WIDTH)] * 2, *[(2, LENGTH, HEADS)] * 2
    )
    args = q, *((9 * x).astype(jnp.dtype(dtype)) for x in (k, v)), *(x / 9 for x in scales)
    step = functools.partial(attend_to_codes, scaled)
    (plan,) = jaxgemm.explain(accelerate(step), *args)
    assert plan._problem.k.dtype == plan._problem.v.dtype == jnp.dtype(dtype)
    assert_close(jax.jit(accelerate(step))(*args), step(*args))


def test_garbage_in_unused_positions_does_no_more_than_in_plain_jax():
    q, k, v = normal((1, 1, HEADS, WIDTH), *[(1, LENGTH, HEADS, WIDTH)] * 2)
    attend = functools.partial(jax.nn.dot_product_attention, key_value_seq_lengths=np.int32([9]))
    expected = attend(q, k, v)
    k[:, 9:], v[:, 9:] = np.nan, 1e30
    assert_close(jax.jit(accelerate(attend))(q, k, v), expected)


NORMS = {
    "llama": lambda x, g: (x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)) * g,
    "gemma": lambda x, g: (1 + g) * (x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)),
    "flax": lambda x, g: x * (lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * g),
}


@pytest.mark.parametrize("name", NORMS)
def test_the_scale_of_a_norm_moves_past_its_products(name):
    def step(x, g, w):
        h = NORMS[name](x + x @ w, g)
        return jax.nn.silu(h @ w) * (h @ w.T)

    args = normal((2, 1, 16), (16,), (16, 16))
    assert all(x.epilogue for x in jaxgemm.explain(accelerate(step), *args))
    assert_close(jax.jit(accelerate(step))(*args), step(*args), 1e-5)
    if jax.__version_info__ >= (0, 11, 2):
        large = [jax.ShapeDtypeStruct(x, "bfloat16") for x in ((2, 1, 1024), (1024,), (1024, 1024))]
        assert "stablehlo.rsqrt" not in lowered_for(H100, jaxgemm.accelerate(step), *large)


@pytest.mark.parametrize(
    "after",
    [
        lambda h, w: h @ h,
        lambda h, w: (h * h) @ w,
        lambda h, w: (h / (2 + h * h)) @ w,
        lambda h, w: (w / h) @ w,
    ],
    ids=["on both sides", "squared", "in a divisor too", "only in a divisor"],
)
def test_a_norm_that_is_read_twice_keeps_its_scale(after):
    def step(x, w):
        return after(x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True)), w)

    x, w = normal((8, 8), (8, 8))
    assert_close(jax.jit(accelerate(step))(3 * x, w), step(3 * x, w), 1e-5)


def experts(x, ids, w):
    return jnp.einsum("mk,mekn->men", x, w[ids])


def test_chosen_experts_are_read_in_place():
    args = normal((3, 8)), np.int32([[0, 3], [2, 2], [-1, 1]]), normal((4, 8, 8))
    assert_close(jax.jit(accelerate(experts))(*args), experts(*args))
    if jax.__version_info__ >= (0, 11, 2):
        x, w = (jax.ShapeDtypeStruct(x, "bfloat16") for x in ((3, 1024), (16, 1024, 1024)))
        (call,) = re.findall("@mosaic_gpu.*", lowered_for(H100, jaxgemm.accelerate(experts), x, args[1], w))
        assert "tensor<16x1024x1024xbf16>" in call


@needs_kernels
@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_layer_has_five_launches_of_ours(is_stacked):
    llama = Llama("", 1, 1024, 4096, 64, 4096, is_stacked)
    with on_abstract(H100):
        step = jaxgemm.accelerate(functools.partial(llama.step, Style()))
        plans = jaxgemm.explain(
            step, *abstract(llama.weights()), *abstract(llama.cache(2, 2048)), np.int32([0, 1]), np.int32(9)
        )
    launches = sum(1 / int((re.findall(r"(\d) products", x.reason) or [1])[0]) for x in plans)
    assert {x.kernel for x in plans} == {"hopper_few_rows", "hopper_attention"}
    assert launches == pytest.approx(5 + 1)


def abstract(tree):
    return [jax.tree.map(lambda x: x.abstract, tree, is_leaf=lambda x: hasattr(x, "abstract"))]
