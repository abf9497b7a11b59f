"""The meaning of `gemm`, on every backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm import UnsupportedError, reference


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_transposes(backend, transpose_a, transpose_b):
    a, b = normal((13, 21), (21, 33))
    result = jaxgemm.gemm(
        a.T if transpose_a else a,
        b.T if transpose_b else b,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        backend=backend,
    )
    assert_close(result, wide(a) @ wide(b))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_whole_epilogue_is_rounded_once(backend, dtype):
    a, b, c = normal((13, 21), (21, 33), (13, 33), dtype=dtype)
    fused = jax.jit(
        lambda alpha, beta: jaxgemm.gemm(a, b, c, alpha=alpha, beta=beta, activation="relu", backend=backend)
    )
    result = fused(0.2, 1.2)
    assert result.dtype == dtype
    expected = np.maximum(0.2 * wide(a) @ wide(b) + 1.2 * wide(c), 0)
    np.testing.assert_allclose(wide(result), expected, rtol=0.51 * float(jnp.finfo(dtype).eps), atol=1e-5)


@pytest.mark.parametrize(
    ("a_batch", "b_batch", "c_shape"),
    [((2, 3), (), (33,)), ((2, 1), (1, 3), (13, 1)), ((), (3,), (3, 1, 33)), ((1, 3), (3,), ())],
)
def test_batches_and_c_broadcast(backend, a_batch, b_batch, c_shape):
    a, b, c = normal((*a_batch, 13, 21), (*b_batch, 21, 33), c_shape)
    assert_close(jaxgemm.gemm(a, b, c, backend=backend), wide(a) @ wide(b) + c)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(0, 3, 2), (3, 0, 2), (2, 3, 0), (1, 33, 21), (13, 1, 21), (13, 33, 1), (1, 1, 1)]
)
def test_sizes_of_zero_and_one(backend, m, n, k):
    a, b, c = normal((m, k), (k, n), (n,))
    assert_close(jaxgemm.gemm(a, b, c, backend=backend), wide(a) @ wide(b) + c)


def test_empty_sum_gives_the_activation_of_beta_c(backend):
    a, b, c = normal((2, 0), (0, 3), (2, 3))
    for gemm in functools.partial(jaxgemm.gemm, backend=backend), reference.gemm:
        assert_close(gemm(a, b, c, alpha=np.inf, beta=2.0, activation="tanh"), np.tanh(2 * wide(c)))


def test_result_type_follows_a_and_b_alone(backend):
    def dtype(a, b, *c, **options):
        operands = (jax.ShapeDtypeStruct((4, 4), t) for t in (a, b, *c))
        return jax.eval_shape(functools.partial(jaxgemm.gemm, backend=backend, **options), *operands).dtype

    assert dtype("float16", "float16", "float32", alpha=np.float32(2), beta=jnp.float32(3)) == "float16"
    assert dtype("float16", "bfloat16") == dtype("float32", "bfloat16") == "float32"
    assert dtype("int8", "bfloat16", "int32") == "bfloat16"
    assert dtype("float16", "float16", acc_dtype="float16", out_dtype="float32") == "float32"


def test_wide_c_and_result_of_narrow_factors(backend):
    a, b = normal((13, 21), (21, 33), dtype="bfloat16")
    c = normal((33,))
    assert_close(jaxgemm.gemm(a, b, c, out_dtype="float32", backend=backend), wide(a) @ wide(b) + c)


def test_f16_accumulation_are_within_their_bound(backend):
    a, b = normal((13, 21), (21, 33), dtype="float16")
    error = np.abs(wide(jaxgemm.gemm(a, b, acc_dtype="float16", backend=backend)) - wide(a) @ wide(b))
    assert (error <= 21 * 2.0**-11 * (np.abs(wide(a)) @ np.abs(wide(b)))).all()


def test_float64_is_exact_or_refused(backend):
    a, b = normal((13, 21), (21, 33), dtype="float64")
    with jax.enable_x64():
        if backend == "pallas" and jax.default_backend() != "cpu":
            with pytest.raises(UnsupportedError, match="64"):
                jaxgemm.gemm(a, b, backend=backend)
            return
        result = jaxgemm.gemm(a, b, alpha=0.1, activation=lambda x: x + 0.1, backend=backend)
        assert result.dtype == "float64"
        assert_close(result, 0.1 * a @ b + 0.1)


def test_dot_algorithm_is_honoured_or_refused(kernels):
    a, b = normal((13, 21), (21, 33))
    with pytest.raises(UnsupportedError, match="F32_F32_F32"):
        jaxgemm.gemm(a, b, precision="F32_F32_F32", backend=kernels)
    with jax.default_matmul_precision("F32_F32_F32"), pytest.raises(UnsupportedError, match="algorithm"):
        jaxgemm.matmul(a, b, backend=kernels)
    assert "algorithm" in jax.jit(lambda: jaxgemm.gemm(a, b, precision="F32_F32_F32")).lower().as_text()


def test_default_matmul_precision_reaches_the_kernel():
    def precision(**options):
        (plan,) = jaxgemm.explain(jaxgemm.gemm, *normal((4, 4), (4, 4)), **options)
        return plan._problem.precision

    assert precision() == precision(precision=("default", "highest")) == lax.Precision.HIGHEST
    with jax.default_matmul_precision(None):
        assert precision() == lax.Precision.DEFAULT


def test_new_scalars_and_eager_calls_compile_nothing(kernels, caplog):
    a, b, c = map(jnp.asarray, normal((13, 21), (21, 33), (13, 33)))

    def call(alpha, beta):
        return jaxgemm.gemm(
            a, b, c, alpha=alpha, beta=beta, activation=lambda x: jax.nn.relu(x), backend=kernels
        )

    call(0.5, 0.5)
    with jax.log_compiles():
        result = call(0.25, 3.0)
    assert "Compiling" not in caplog.text
    assert_close(result, np.maximum(0.25 * wide(a) @ wide(b) + 3 * wide(c), 0))


def test_interpreter_tiles_overlap_at_ragged_edges():
    from jaxgemm._backends.interpreter import InterpreterConfig

    a, b, c = normal((2, 21, 13), (33, 21), (13, 1))
    with jax.default_device(jax.devices("cpu")[0]):
        result = jaxgemm.gemm(a, b, c, transpose_a=True, transpose_b=True, config=InterpreterConfig(5, 8, 4))
    assert_close(result, wide(a).mT @ wide(b).T + c)
