"""Attention and caches inside an OpenCL region, by the kernels of a CPU and of a Mali."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_forms import FORMS, arguments
from jax import lax
from oracle import assert_close, normal, wide
from problems import needs_regions

import jaxgemm
from jaxgemm._tools.bench import networks

pytestmark = [needs_regions, pytest.mark.filterwarnings("error:jaxgemm forms no region")]
on_opencl = functools.partial(jaxgemm.accelerate, backend="opencl")


@pytest.fixture(autouse=True, params=["cpu", "mali"])
def device(request, opencl):
    request.getfixturevalue("emulation" if request.param == "mali" else "opencl_on_cpu")
    return request.param


def kernels_of(fn, *args):
    return {x.kernel for x in jaxgemm.explain(on_opencl(fn), *args)}


def exactly(fn, *args):
    with jax.enable_x64(True):
        return jax.jit(fn)(
            *jax.tree.map(lambda x: wide(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, args)
        )


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.slow
@pytest.mark.sampled(16)
def test_each_form_keeps_its_meaning(name):
    form, args = FORMS[name], arguments()
    np.testing.assert_allclose(jax.jit(on_opencl(form))(*args), jax.jit(form)(*args), rtol=1e-4, atol=1e-4)


def attend(q, k, v, is_visible):
    return jax.nn.softmax(jnp.where(is_visible, q @ k.mT / 4, -1e9)) @ v


@pytest.mark.parametrize("queries", [3, 45])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.sampled(3)
def test_ragged_sizes_flat_inputs_and_a_row_that_sees_nothing(queries, dtype):
    q, k, v = normal((2, queries, 24), (2, 101, 24), (2, 101, 10), dtype=dtype)
    is_visible = np.tri(queries, 101, 30, bool) & (np.arange(queries) != 1)[:, None]
    fast = jax.jit(on_opencl(attend))
    assert kernels_of(attend, q, k, v, is_visible) == {"attention"}
    for args in (q, k, v, is_visible), (0 * q, abs(k), abs(v), is_visible):
        assert_close(fast(*args), exactly(attend, *args), 1e-5 if dtype == "float32" else 2.0**-6)


def test_cores_share_out_any_stretches_of_a_cache():
    """Each head has a mask of its own, and the last case hides everything from one of them."""
    q, k, v = normal((3, 1, 16), *[(3, 300, 16)] * 2)
    fast, keys = jax.jit(on_opencl(attend)), np.arange(300)
    for lows, highs in [
        ((0, 0, 0), (1, 1, 1)),
        ((299, 299, 299), (300, 300, 300)),
        ((70, 100, 64), (200, 101, 97)),
        ((0, 270, 130), (20, 300, 140)),
        ((40, 0, 40), (170, 0, 170)),
    ]:
        is_visible = (keys >= np.reshape(lows, (3, 1, 1))) & (keys < np.reshape(highs, (3, 1, 1)))
        assert_close(fast(q, k, v, is_visible), exactly(attend, q, k, v, is_visible), 1e-5)
    assert kernels_of(attend, q, k, v, is_visible) == {"attention"}


def test_a_mask_of_heads_is_part_of_the_attention():
    def masked(q, k, v, heads):
        return jnp.einsum("hqk,h->hqk", jax.nn.softmax(q @ k.mT), heads) @ v

    args = normal(*[(3, 9, 16)] * 3, (3,))
    assert kernels_of(masked, *args) == {"attention"}
    assert_close(jax.jit(on_opencl(masked))(*args), exactly(masked, *args))


@pytest.mark.parametrize(
    ("rows", "write"),
    [
        (1, lambda cache, new, at: cache.at[at].set(new[0])),
        (9, lambda cache, new, at: lax.dynamic_update_slice_in_dim(cache, new, at, 0)),
    ],
    ids=["a row", "a slice"],
)
@pytest.mark.sampled(3)
def test_a_cache_is_written_after_the_callback(rows, write):
    def step(x, w, keys, values, at):
        q, k, v = ((x @ own).reshape(rows, 2, 16) for own in w)
        keys, values = write(keys, k, at), write(values, v, at)
        y = attend(
            *(y.swapaxes(0, 1) for y in (q, keys, values)), jnp.arange(70) <= at + jnp.arange(rows)[:, None]
        )
        return y.swapaxes(0, 1).reshape(rows, 32) @ w[0], keys, values

    x, *w, keys, values = (y / 2 for y in normal((rows, 32), *[(32, 32)] * 3, *[(70, 2, 16)] * 2))
    fast = jax.jit(on_opencl(step))
    assert jaxgemm.explain(fast, x, w, keys, values, np.int32(0)).totals.callbacks == 1
    for at in map(np.int32, (0, 40, 69, 70, -3, -99)):  # a slice is clamped, and a row is dropped
        assert_close(fast(x, w, keys, values, at), exactly(step, x, w, keys, values, at), 2e-5)


@pytest.mark.parametrize("is_stacked", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_a_token_is_one_callback_with_weights_as_arguments(device, is_stacked):
    sizes = networks.Decoder(layers=3, width=128, hidden=192, heads=4, key_heads=2, vocabulary=64, context=40)

    def weights(name, *spec):
        x = networks.draw(name, *spec)
        return jaxgemm.quantize(x, "int4", block=(32, 1)) if name.endswith("matrix") else x

    args = sizes.parameters(weights, is_stacked), np.int32(37), *normal(*[sizes.cache_shape] * 2)
    fast = jax.jit(on_opencl(sizes.step))
    is_looped = is_stacked and device == "mali"  # only a CPU reads a stack of weights in place
    assert jaxgemm.explain(fast, *args).totals.callbacks == (4 if is_looped else 1)
    assert_close(fast(*args), jax.jit(sizes.step)(*args), 2e-5)
