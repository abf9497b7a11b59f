"""Values at which matrix libraries have been known to go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm import reference


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_beta_zero_hides_c(backend, bad):
    a, b = normal((13, 21), (21, 33))
    c = np.full((13, 33), bad, "float32")

    def gemm(beta):
        return jaxgemm.gemm(a, b, c, alpha=0.2, beta=beta, activation="relu", backend=backend)

    expected = np.maximum(0.2 * wide(a) @ wide(b), 0)
    for result in gemm(0), gemm(jnp.float32(0)), gemm(jnp.float32(-0.0)):
        assert_close(result, expected)
    assert_close(reference.gemm(a, b, c, alpha=0.2, beta=0, activation="relu"), expected)
    np.testing.assert_array_equal(jaxgemm.matrix_add(a @ b, c, beta=0, backend=backend), a @ b)


def test_float16_sums_in_float32(backend):
    ones = np.ones((1, 4096), "float16")
    assert jaxgemm.gemm(ones, ones.T, backend=backend) == 4096
    assert jaxgemm.gemm(np.float16([[300, 300]]), np.float16([[300], [-300]]), backend=backend) == 0


@pytest.mark.parametrize(("m", "n", "k"), [(2, 2, 2), (2, 2, 1026), (1, 700, 64), (700, 1, 64), (72, 64, 64)])
@pytest.mark.slow
def test_float16_products_are_not_rounded(backend, m, n, k):
    a, b = np.full((m, k), 300, "float16"), np.full((k, n), 300, "float16")
    b[1::2] = -300
    np.testing.assert_array_equal(jaxgemm.gemm(a, b, backend=backend), np.zeros((m, n)))


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "gelu", "softplus"])
def test_fused_activations_at_float16_extremes(backend, name):
    x = np.float16([[12, -12, 60000, -60000]])
    result = jaxgemm.gemm(np.ones((1, 1), "float16"), x, activation=name, backend=backend)
    np.testing.assert_allclose(result, getattr(jax.nn, name)(x.astype("float32")), rtol=1e-3, atol=2.0**-24)


def test_nan_and_inf_stay_in_their_rows_and_columns(backend):
    a, b, c = normal((13, 21), (21, 33), (13, 33))
    a[2, 20], a[12, 0], b[20, 32], c[5, 5] = np.nan, np.inf, -np.inf, np.nan
    result = jaxgemm.gemm(a, b, c, alpha=0.2, beta=1.2, activation="relu", backend=backend)
    with np.errstate(invalid="ignore"):
        expected = np.maximum(0.2 * (wide(a)[:, :, None] * wide(b)).sum(1) + 1.2 * wide(c), 0)
    assert np.isnan(expected[2]).all()
    assert np.isinf(expected[12]).any()
    assert_close(result, expected)


def test_constants_keep_every_bit(backend):
    def steps(x):
        above = jnp.where(x < 0, -0.0, jnp.where(x < 1, 1.0000001, 1.17549435e-38))
        return jnp.where(x < -2, -np.inf, jnp.where(x < -1, np.nan, above))

    x = np.float32([[-3, -1.5, -0.5, 0.5, 2]])
    result = np.asarray(jaxgemm.gemm(np.ones((1, 1), "float32"), x, activation=steps, backend=backend))
    expected = np.float32([[-np.inf, np.nan, -0.0, 1.0000001, 1.17549435e-38]])
    np.testing.assert_array_equal(result, expected)
    assert np.signbit(result[0, 2])


def test_activations_that_differ_in_a_captured_constant(backend):
    a, b = normal((13, 21), (21, 33))
    captured = {}

    def scaled(x):
        return x * captured["gain"]

    for captured["gain"] in 2.0, 3.0:
        assert_close(
            jaxgemm.gemm(a, b, activation=scaled, backend=backend), captured["gain"] * wide(a) @ wide(b)
        )
