"""Errors that random inputs hide: a bias in rounding, a long sum's drift, and an inexact zero point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracle import in_float64, normal, wide

import jaxgemm

pytestmark = pytest.mark.slow
FEW = 4  # times plain JAX's error


def same_signed(shape, dtype="float32", *, flat_along=None, seed=0):
    drawn = [1 if axis == flat_along else size for axis, size in enumerate(shape)]
    values = np.random.default_rng([seed, *shape]).uniform(0.5, 1.5, drawn)
    return np.broadcast_to(values, shape).astype(jnp.dtype(dtype))


def relative_errors(result, truth):
    return (wide(result) - truth) / truth


def assert_as_accurate(ours, plain, truth):
    own, usual = (np.sqrt(np.mean(relative_errors(x, truth) ** 2)) for x in (ours, plain))
    assert own <= FEW * usual + 2.0**-22


def product(a, b, transposes, precision=None, **options):
    """From operands that are stored as `transposes` says."""
    flags = {"transpose_a": transposes[0] == "T", "transpose_b": transposes[1] == "T"}
    a, b = (x.T.copy() if flag else x for x, flag in zip((a, b), flags.values(), strict=True))
    return jaxgemm.gemm(a, b, precision=precision, out_dtype="float32", **flags, **options)


@pytest.mark.parametrize("transposes", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize(
    ("m", "dtype", "precision"),
    [(1, "float32", None), (24, "float32", None), (520, "float32", None), (520, "float32", "highest")],
)
@pytest.mark.sampled(3)
def test_f32_products_are_not_biased(kernels, m, dtype, precision, transposes):
    a, b = same_signed((m, 512), dtype), same_signed((512, 520), dtype, seed=1)
    errors = relative_errors(product(a, b, transposes, precision, backend=kernels), wide(a) @ wide(b))
    assert abs(errors.mean()) < (1e-6 if precision else 3e-5)  # truncating one operand gives 3e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_products_and_their_results_are_not_biased(kernels, dtype):
    a, b = same_signed((264, 512), dtype), same_signed((512, 520), dtype, seed=1)
    a *= same_signed((264, 1), dtype, seed=2)  # so that the sums spread over many roundings of the result
    for out_dtype, bound in ("float32", 3e-6), (dtype, float(jnp.finfo(dtype).eps) / 50):
        result = jaxgemm.gemm(a, b, out_dtype=out_dtype, backend=kernels)
        assert abs(relative_errors(result, wide(a) @ wide(b)).mean()) < bound


def test_grouped_products_and_their_gradients_are_not_biased(kernels):
    x, w, dy = same_signed((400, 256)), same_signed((2, 256, 264)), same_signed((400, 264))
    sizes = np.int32([150, 250])

    def with_gradients(multiply, x, w, dy):
        y, pull = jax.vjp(lambda x, w: multiply(x, w, sizes), x, w)
        return y, *pull(dy)

    ours = with_gradients(lambda *args: jaxgemm.ragged_dot(*args, backend=kernels), x, w, dy)
    truth = in_float64(lambda *args: with_gradients(lax.ragged_dot, *args), x, w, dy)
    for result, exact in zip(ours, truth, strict=True):
        assert abs(relative_errors(result, exact).mean()) < 3e-5


@pytest.mark.parametrize("kind", ["int4", "int8", "float8_e4m3fn"])
def test_quantized_products_are_not_biased(kernels, kind):
    x, w = same_signed((8, 512)), jaxgemm.quantize(same_signed((512, 264)), kind, block=(128, 1))
    assert abs(relative_errors(jaxgemm.matmul(x, w, backend=kernels), wide(x) @ wide(w)).mean()) < 3e-6


@pytest.mark.parametrize(
    ("m", "n", "transposes"),
    [(1, 200, "NN"), (4, 64, "NT"), (32, 200, "NN"), (200, 64, "NN"), (72, 64, "TN")],
)
@pytest.mark.parametrize("stand_in", [None, "emulation"])
@pytest.mark.sampled(3)
def test_a_long_k_is_as_accurate_as_in_plain_jax(opencl, request, stand_in, m, n, transposes):
    stand_in and request.getfixturevalue(stand_in)
    for flat in True, False:
        a = same_signed((m, 40_000), flat_along=1 if flat else None)
        b = same_signed((40_000, n), flat_along=0 if flat else None, seed=1)
        ours, plain = (product(a, b, transposes, "highest", backend=x) for x in (opencl, "xla"))
        assert_as_accurate(ours, plain, wide(a) @ wide(b))


@pytest.mark.parametrize(("m", "kind"), [(1, "int4"), (2, "int8"), (32, "int8")])
def test_a_long_k_of_quantized_weights_is_too(kernels, m, kind):
    x = same_signed((m, 32_768), flat_along=1)
    w = jaxgemm.quantize(same_signed((32_768, 64), flat_along=0), kind, block=(128, 1))
    plain = jnp.matmul(np.tile(x, (8, 1)), w, precision="highest")[:m]  # for one row, XLA's own sum drifts
    assert_as_accurate(jaxgemm.matmul(x, w, precision="highest", backend=kernels), plain, wide(x) @ wide(w))


def convolve(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


SUMS = {
    "global pooling": lambda x, w: convolve(x, w).mean((1, 2)),
    "all elements": lambda x, w: convolve(x, w).sum(),
    "long rows": lambda x, w: jnp.square(convolve(x, w)).reshape(64, -1).sum(-1),
    "the filters' gradient": lambda x, w: jax.grad(lambda w: jnp.square(convolve(x, w)).sum())(w),
    "a depthwise gradient": lambda x, w: jax.grad(
        lambda w: jnp.square(
            lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"), 4)
        ).sum()
    )(w[:, :, :1, :4]),
}


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("stand_in", [None, "emulation"])
@pytest.mark.sampled(3)
def test_sums_over_an_image_are_as_accurate_as_in_plain_jax(opencl, request, stand_in, name):
    stand_in and request.getfixturevalue(stand_in)
    x, w = np.full((1, 258, 258, 4), 0.9, "float32"), same_signed((3, 3, 4, 16))
    with jax.default_device(jax.devices("cpu")[0]):
        fast = jax.jit(jaxgemm.accelerate(SUMS[name], backend=opencl))
        assert jaxgemm.explain(fast, x, w).regions
        assert_as_accurate(fast(x, w), jax.jit(SUMS[name])(x, w), in_float64(SUMS[name], x, w))


def test_a_long_sum_keeps_an_infinity(opencl):
    x = np.ones((8, 4096), "float32")
    x[0, 7], x[1, 9], x[1, 4000] = np.inf, np.inf, -np.inf
    expected = np.float32([np.inf, np.nan, *[4096] * 6])
    np.testing.assert_array_equal(jaxgemm.gemm(x, np.ones((4096, 8), "f"), backend=opencl)[:, 0], expected)
    sums = jax.jit(jaxgemm.accelerate(lambda a, w: ((a @ w) * x).sum(-1), backend=opencl))
    np.testing.assert_array_equal(sums(np.ones((8, 1), "f"), np.ones((1, 4096), "f")), expected)


@pytest.mark.parametrize(("m", "kind"), [(1, "int4"), (1, "int8"), (24, "int4")])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.sampled(2)
def test_a_weight_at_its_zero_point_ignores_an_outlier(kernels, m, kind, dtype):
    v, z = (np.random.default_rng(0).integers(-8, 8, (4, rows, 64)).astype(kind) for rows in (128, 1))
    scale, x = normal((4, 1, 64), (m, 512), dtype=dtype)
    v[0, 5], x[:, 5] = z[0, 0], 1e6

    def model(x, v, z, scale):
        weights = ((v.astype(dtype) - z.astype(dtype)) * scale).reshape(512, 64)
        return jnp.matmul(x, weights, precision="highest", preferred_element_type="float32")

    fast = jax.jit(jaxgemm.accelerate(model, backend=kernels))
    assert f"by {kind}" in jaxgemm.explain(fast, x, v, z, scale)[0].product
    truth = wide(x) @ ((wide(v) - wide(z)) * wide(scale)).reshape(512, 64)
    np.testing.assert_allclose(fast(x, v, z, scale), truth, atol=1e-6 * np.abs(truth).max())


@pytest.mark.parametrize("channels", [12, 18, 20, 36, 90])
@pytest.mark.parametrize("stand_in", [None, "emulation"])
@pytest.mark.sampled(3)
def test_f16_rows_may_start_anywhere(opencl, request, stand_in, channels):
    stand_in and request.getfixturevalue(stand_in)
    x, w = normal((1, 9, 9, channels), (3, 3, channels, channels), dtype="float16")

    def model(x, w):
        y = jax.nn.relu(convolve(x, w / 8))
        return y[:, 1:, :, 1:] - y.max(-1, keepdims=True)[:, 1:]

    with jax.default_device(jax.devices("cpu")[0]):
        result = jax.jit(jaxgemm.accelerate(model, backend=opencl))(x, w)
    np.testing.assert_allclose(result, in_float64(model, x, w), atol=0.02)
