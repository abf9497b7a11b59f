"""Grouped products whose experts are copied, and which therefore run on a few of them at a time."""

import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from inspection import H100, lowered_for
from jax import lax
from oracle import assert_close, normal, wide
from problems import needs_kernels

import jaxgemm
from jaxgemm._backends.hopper.backend import HopperBackend
from jaxgemm._core.backend import Backend
from jaxgemm._ops import expert_windows as windows

M, K, N, EXPERTS = 41, 32, 19, 7
SIZES = np.int32([3, 0, 25, 1, 0, 2, 6])  # one group is taller than a window, and four rows are left over
X, W, DY = normal((M, K), (EXPERTS, K, N), (M, N))


@pytest.fixture
def in_windows(monkeypatch):
    """Every kernel is said to copy its experts, and a window holds two of W's."""
    if jax.default_backend() == "tpu":
        pytest.skip("a TPU's kernels take no groups")
    for backend in Backend, HopperBackend:
        monkeypatch.setattr(backend, "copies_b", lambda *_: True)
    monkeypatch.setattr(windows, "MOST_BYTES", W[:2].nbytes)
    monkeypatch.setattr(windows, "_ROW_UNIT", 1)
    with mock.patch.object(windows.Windows, "run", autospec=True, side_effect=windows.Windows.run) as run:
        yield
    assert run.called


def ours(backend):
    return functools.partial(jaxgemm.ragged_dot, backend=backend)


def test_any_sizes(in_windows, kernels):
    product, rng, most = jax.jit(ours(kernels)), np.random.default_rng(0), 2**31 - 1
    drawn = (rng.multinomial(rng.integers(M + 9), rng.dirichlet([0.3] * EXPERTS)) for _ in range(30))
    for sizes in (*drawn, *(M * np.eye(EXPERTS)), [0] * EXPERTS, [2, -4, -most, 9, most, 3, most]):
        assert_close(product(X, W, np.int32(sizes)), oracle.ragged_dot(X, W, sizes))


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_both_gradients_keep_a_nan_in_its_group(in_windows, kernels, x64):
    def gradients(x, w, dy):
        y, backward = jax.vjp(lambda x, w: ours(kernels)(x, w, SIZES), x, w)
        return y, *backward(dy)

    x, w, dy = X.copy(), W.copy(), DY.copy()
    x[3:28] = dy[3:28] = w[1:3] = x[37:] = dy[37:] = np.nan
    y, dx = oracle.ragged_dot(X, W, SIZES), oracle.ragged_dot(DY, wide(W).mT, SIZES)
    dw = np.einsum("gm,mk,mn->gkn", oracle.memberships(SIZES, M), wide(X), wide(DY))
    y[3:28] = dx[3:28] = dw[2] = np.nan
    with jax.enable_x64(x64):
        assert_close(jax.jit(gradients)(x, w, dy), (y, dx, dw))


def test_an_epilogue_with_every_kind_of_input_and_two_results(in_windows, kernels):
    def layer(product, tanh, x, w, scale, bias, residual):
        z = product(x, w, SIZES) * scale + bias + residual
        return z, tanh(z) * 3

    arrays = X, W / 4, X[:, :1], DY[0], DY
    fast = jaxgemm.accelerate(functools.partial(layer, lax.ragged_dot, jnp.tanh), backend=kernels)
    assert_close(jax.jit(fast)(*arrays), layer(oracle.ragged_dot, np.tanh, *map(wide, arrays)))
    assert jaxgemm.explain(fast, *arrays)[0].fused


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(0, None, 0), (None, 3, None), (None, 0, 1), (2, 1, 0)], ids=str)
def test_a_mapped_product(in_windows, kernels, axes):
    pairs = (X, -X[::-1]), (W, W[::-1]), (SIZES, SIZES[::-1])
    arrays = [pair[0] if i is None else np.stack(pair, i) for pair, i in zip(pairs, axes, strict=True)]
    leading = (x if i is None else np.moveaxis(x, i, 0) for x, i in zip(arrays, axes, strict=True))
    fast = jaxgemm.accelerate(jax.vmap(lambda *own: ours(kernels)(*own) + DY, axes))
    assert_close(jax.jit(fast)(*arrays), oracle.ragged_dot(*leading) + DY)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stored",
    [
        lambda backend: jaxgemm.prepack(W, backend=backend),
        lambda _: jaxgemm.quantize(np.tile(W, 4), "int4", block=(32, 1)),
        lambda _: jaxgemm.quantize(np.tile(W, 4), "int8", block=(K, 4 * N)),
    ],
    ids=["packed", "int4", "int8"],
)
def test_packed_and_quantized_experts_and_the_gradient_through_them(in_windows, kernels, stored):
    def step(x, w):
        y, backward = jax.vjp(lambda x: ours(kernels)(x, w, SIZES), x)
        return y, *backward(y)

    w = stored(kernels)
    plain = wide(w.dequantize() if isinstance(w, jaxgemm.Quantized) else W)
    y = oracle.ragged_dot(X, plain, SIZES)
    assert_close(jax.jit(jaxgemm.accelerate(step))(X, w), (y, oracle.ragged_dot(y, plain.mT, SIZES)))


@pytest.mark.slow
def test_a_scans_stack_of_experts(in_windows, kernels):
    def layers(x, stack):
        return lax.scan(lambda total, w: (total * 2 + lax.ragged_dot(x, w, SIZES), None), DY, stack)[0]

    actual = jax.jit(jaxgemm.accelerate(layers, backend=kernels))(X, np.stack([W, W[::-1]]))
    assert_close(actual, 4 * wide(DY) + oracle.ragged_dot(X, 2 * wide(W) + W[::-1], SIZES))


@pytest.mark.slow
def test_on_a_mesh(in_windows, kernels):
    mesh = jax.make_mesh((2,), ("experts",), devices=jax.devices("cpu")[:2])
    x, w, sizes = (np.concatenate([x, x[::-1]]) for x in (X, W, SIZES))
    specs = (jax.P("experts"),) * 3
    with jax.set_mesh(mesh):
        placed = jax.device_put((x, w, sizes), specs)
        mapped = jax.jit(jax.shard_map(ours(kernels), in_specs=specs, out_specs=specs[0]))(*placed)
        explicit = jax.jit(ours(kernels))(*placed)
    halves = oracle.ragged_dot(X, W, SIZES), oracle.ragged_dot(X[::-1], W[::-1], SIZES[::-1])
    assert_close((mapped, explicit), (np.concatenate(halves), oracle.ragged_dot(x, w, sizes)))


def int4(w):
    return jaxgemm.quantize(w, "int4", block=(128, 1))


def input_gradient(x, w, sizes):
    return jax.grad(lambda x: jaxgemm.ragged_dot(x, w, sizes).sum())(x)


def by_scaled_int8(x, w, sizes):
    return lax.ragged_dot(x, w[0].astype(x.dtype) * w[1], sizes)


@needs_kernels
@pytest.mark.parametrize(
    ("function", "rows", "n", "dtype", "stored", "is_copied"),
    [
        (lax.ragged_dot, 8192, 2048, "float32", None, True),
        (input_gradient, 8192, 2047, "bfloat16", None, True),
        (input_gradient, 512, 2048, "float32", int4, True),
        (jaxgemm.ragged_dot, 65536, 2048, "float32", int4, True),
        (by_scaled_int8, 512, 2048, "float32", lambda w: (w.astype("int8"), w[:, :1]), True),
        (input_gradient, 8192, 2048, "bfloat16", None, False),
        (lax.ragged_dot, 8192, 2047, "bfloat16", None, False),
        (jaxgemm.ragged_dot, 512, 2048, "bfloat16", int4, False),
        (input_gradient, 65536, 2048, "bfloat16", int4, False),
    ],
    ids=[
        "split",
        "padded",
        "expanded gradient",
        "expanded",
        "transposed",
        "gradient",
        "odd",
        "int4",
        "int4 gradient",
    ],
)
@pytest.mark.slow
def test_hopper_copies_no_more_experts_than_a_window_holds(function, rows, n, dtype, stored, is_copied):
    x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((rows, 4096), (256, 4096, n)))
    arrays = x, jax.eval_shape(stored, w) if stored else w, jax.ShapeDtypeStruct((256,), "int32")
    with jax.default_matmul_precision("highest" if dtype == "float32" else None):
        text = lowered_for(H100, jaxgemm.accelerate(function), *arrays)
    calls = " ".join(line.rpartition(" : (")[2] for line in text.splitlines() if "@mosaic_gpu" in line)
    largest = max(math.prod(map(int, x.split("x"))) for x in re.findall(r"tensor<([\dx]+)x[a-z]", calls))
    assert (largest <= windows.MOST_BYTES) == is_copied == ("stablehlo.while" in text)
