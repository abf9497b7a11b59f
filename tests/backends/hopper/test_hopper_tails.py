"""Rotations, a cache's update and a loss's statistics inside kernels, on a card or under the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, on_abstract
from jax import lax
from oracle import assert_close, assert_right, normal, random_arguments
from problems import hopper, needs_kernels, product, quantized, run, sum_error

import jaxgemm
from jaxgemm._backends.hopper.config import FewRowsConfig, GemmConfig, WeightOnlyConfig
from jaxgemm._core.blocks import INT8
from jaxgemm._core.tails import PartialNorms, Placing, RowStatistics

pytestmark = needs_kernels
SEQUENCES, LENGTH = 2, 144


def by_halves(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def by_rotate_half(x, cos, sin):
    half = x.shape[-1] // 2
    return x * jnp.tile(cos, 2) + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * jnp.tile(sin, 2)


def interleaved(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def at_an_index(cache, x, at):
    return lax.dynamic_update_slice_in_dim(cache, x, at[0], 1)


def scattered(cache, x, at):
    return cache.at[jnp.arange(len(x))[:, None], at[:, None] + jnp.arange(x.shape[1])].set(x)


for_each_sequence = jax.vmap(lambda cache, x, at: lax.dynamic_update_slice_in_dim(cache, x, at, 0))


def layer(rotate, update, is_stacked=False):
    def step(x, weights, bias, at, caches):
        def of_layer(_, caches):
            width = caches[0].shape[-1]
            angles = (at[:, None] + jnp.arange(x.shape[1]))[..., None, None] / (1 + jnp.arange(width // 2))
            q, k, v = ((x @ w + bias).reshape(*x.shape[:2], -1, width) for w in weights)
            q, k = (rotate(y, jnp.cos(angles), jnp.sin(angles)).astype(x.dtype) for y in (q, k))
            k, v = (update(cache, y, at) for cache, y in zip(caches, (k, v), strict=True))
            return jax.nn.dot_product_attention(q, k, v), (k, v)

        return (
            lax.scan(of_layer, jnp.zeros((*x.shape[:2], *caches[0].shape[-2:]), x.dtype), caches)
            if is_stacked
            else of_layer(None, caches)
        )

    return step


def arguments(tokens, width, layers, columns=512, depth=512):
    x, bias, *others = (
        y.astype(jnp.bfloat16)
        for y in normal(
            (SEQUENCES, tokens, depth),
            (columns,),
            *[(depth, columns)] * 3,
            *[(*layers, SEQUENCES, LENGTH, columns // width, width)] * 2,
        )
    )
    weights = [jnp.asarray(w) * depth**-0.5 for w in others[:3]]
    return (
        x,
        weights,
        bias,
        np.int32([3, LENGTH - 1]),
        tuple(others[3:]),
    )  # the last token may be out of bounds


CASES = {
    "halves, at an index": (by_halves, at_an_index, 1, 64, (), False),
    "wide heads, scattered": (by_rotate_half, scattered, 2, 128, (), False),
    "interleaved, for each sequence": (interleaved, for_each_sequence, 2, 32, (), False),
    "a stack": (by_halves, at_an_index, 1, 64, (2,), False),
    "int8, partners in another tile": (by_halves, scattered, 1, 128, (), True),
    "int8, interleaved": (interleaved, at_an_index, 1, 64, (), True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_values(name):
    rotate, update, tokens, width, layers, is_quantized = CASES[name]
    step, (x, weights, *others) = layer(rotate, update, bool(layers)), arguments(tokens, width, layers)
    given = [jaxgemm.quantize(w, "int8") for w in weights] if is_quantized else weights
    fast = jaxgemm.accelerate(step, backend="pallas")
    reasons = [plan.reason for plan in jaxgemm.explain(fast, x, given, *others)[:3]]
    assert [("rotation" in x, "cache" in x) for x in reasons] == [
        (True, False),
        (True, True),
        (False, True),
    ], reasons
    exact = jax.tree.map(
        lambda y: y if y.dtype == np.int32 else jnp.float32(y),
        (x, [w.dequantize() for w in given] if is_quantized else given, *others),
    )
    with jax.default_matmul_precision("highest"):
        expected = step(*exact)
    for found, wanted in zip(
        jax.tree.leaves(jax.jit(fast)(x, given, *others)), jax.tree.leaves(expected), strict=True
    ):
        assert_close(np.float32(found), wanted, 2e-2)


@pytest.mark.parametrize(
    ("partner", "config"),
    [
        (1, FewRowsConfig(cols=64, cluster=2, stages=1)),
        (64, FewRowsConfig(cols=128, cluster=1, stages=1)),
        (4, WeightOnlyConfig(rows=8, cols=16, warpgroups=2)),
        (16, WeightOnlyConfig(rows=8, cols=16)),
    ],
)
@pytest.mark.sampled(2)
def test_the_kernels(partner, config, capfd):
    m, n, bare = 3, 2 * max(partner, 16), isinstance(config, FewRowsConfig)
    problem = product(m, n, 136, "bf16", "nt", c=(1, n), out_dtype=np.dtype("float32"))
    problem = problem if bare else quantized(problem, (INT8,))
    given, (*weights, cache) = random_arguments(problem), normal((m * n,), (m * n,), (2, 4 * n))
    places = np.concatenate([np.arange(n) + 3 * n, np.full(n, -1), np.arange(n)]).astype("int32")
    tail = Placing(cache.dtype, partner, tuple(weights), (cache, np.int32([5]), places))
    launch = jax.jit(lambda *own: hopper().launch_horizontal([problem] * 2, config, own))
    (found,), (plain,) = jax.device_get(launch([*given, tail], given))
    assert_right(problem, given, [plain], sum_error(hopper(), problem))
    x = np.float64(plain).ravel()
    cache[1, places[places >= 0]] = (x * weights[0] + x[np.arange(m * n) ^ partner] * weights[1])[places >= 0]
    assert_close(found, cache)
    assert "RACE DETECTED" not in capfd.readouterr().out


def test_partial_norms_are_those_of_the_stored_result(capfd):
    problem, config = product(9, 96, 264, c=(9, 96)), FewRowsConfig(cols=64, cluster=2, stages=1)
    given = random_arguments(problem)
    launch = jax.jit(lambda *own: hopper().launch_horizontal([problem], config, [own]))
    ((result, norms),) = jax.device_get(launch(*given, PartialNorms(0)))
    assert_right(problem, given, [result.reshape(9, 96)], sum_error(hopper(), problem))
    assert_close(norms, np.linalg.norm(np.float64(result).reshape(-1, 32), axis=1))
    assert "RACE DETECTED" not in capfd.readouterr().out


NEAR_MISSES = {
    "after a norm": lambda x, *angles: by_halves(x / jnp.linalg.norm(x, axis=-1, keepdims=True), *angles),
    "of a part": lambda x, cos, sin: jnp.concatenate(
        [by_halves(x[..., :32], cos[..., :16], sin[..., :16]), x[..., 32:]], -1
    ),
    "with an addend": lambda x, cos, sin: by_halves(x[..., ::-1] + 1, cos, sin),
    "into another order": lambda x, *angles: jnp.roll(by_halves(x, *angles), 1, -1),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
@pytest.mark.sampled(2)
def test_other_steps_stay_on_xla(name):
    step = jaxgemm.accelerate(layer(NEAR_MISSES[name], at_an_index))
    with on_abstract(H100):
        q, k, v, *_ = jaxgemm.explain(step, *jax.eval_shape(lambda: arguments(1, 64, ())))
    assert ["cache" in x.reason for x in (q, k, v)] == [False, False, True]
    assert ("rotation" in k.reason) == (name == "into another order")


@pytest.mark.parametrize(
    ("is_stored", "config"),
    [
        (True, GemmConfig(tile_m=64, tile_n=128, ping_pong=True)),
        (False, GemmConfig(tile_m=128, tile_n=64, cluster_n=2)),
    ],
    ids=["stored, ping-pong", "not stored, a tile past the edge"],
)
@pytest.mark.sampled(2)
def test_the_statistics_of_rows(is_stored, config, capfd):
    m, width, names = 70, 131, ("argmax", "top", "total", "picked", "others")
    problem, labels = product(m, 136, 24, "bf16", "nt", c=(1, 136)), np.int32(np.arange(m) * 7 % 140 - 1)
    a, b, bias = random_arguments(problem)
    a[0], a[1], bias[0, 5], bias[0, width:] = np.nan, 0, -np.inf, 99
    tail = RowStatistics(0, is_stored, names, width, labels)
    ((*stored, argmax, top, total, picked, others),) = jax.jit(
        lambda *own: hopper().launch_horizontal([problem], config, [own])
    )(a, b, bias, tail)
    x = np.float64(run(hopper(), problem, config, [a, b, bias])[0])
    for found in stored:
        np.testing.assert_array_equal(np.float64(found).reshape(x.shape), x)
    x, is_label = x[:, :width], np.arange(width) == labels[:, None]
    assert len(stored) == is_stored
    np.testing.assert_array_equal([argmax, picked], [x.argmax(1), x.sum(1, where=is_label)])
    # On a CPU, JAX 0.11.2's own maximum drops the first row's NaN. Its total has it.
    np.testing.assert_array_equal(top[1:], x.max(1)[1:])
    np.testing.assert_allclose(total, np.exp(x - x.max(1, keepdims=True)).sum(1), 1e-5)
    np.testing.assert_allclose(others, x.sum(1, where=~is_label), 1e-5)
    assert "RACE DETECTED" not in capfd.readouterr().out
