"""Unusual arguments work, and wrong ones are named."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm import OpenCLConfig, UnsupportedError

A, B = normal((13, 21), (21, 33))
CONFIG = OpenCLConfig("reshaped_rhs", m0=4, n0=4, k0=4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda gemm: gemm(A, A), ValueError, r"\(13, 21\).*k is 21 in a but 13 in b"),
        (lambda gemm: gemm(A[0], B), ValueError, r"at least 2 axes.*\(21,\)"),
        (lambda gemm: gemm(np.ones((2, 3, 3)), np.ones((3, 3, 3))), ValueError, "do not broadcast"),
        (lambda gemm: gemm(A, B, A), ValueError, r"c has shape \(13, 21\).*\(13, 33\)"),
        (lambda gemm: gemm(A, B, A, beta=0), ValueError, "c has shape"),
        (lambda gemm: gemm(A, B, np.ones((2, 13, 33))), ValueError, "c has shape"),
        (lambda gemm: gemm(A.astype("int32"), B.astype("int32")), TypeError, "int32"),
        (lambda gemm: gemm(A.astype("complex64"), B), TypeError, "complex64"),
        (lambda gemm: gemm(A, B, 1j), TypeError, "c must be real"),
        (lambda gemm: gemm(A, B, alpha=1j), TypeError, "alpha must be real"),
        (lambda gemm: gemm(A, B, alpha=np.ones(33)), ValueError, r"alpha must be a scalar.*\(33,\)"),
        (lambda gemm: gemm(A, B, beta="2"), TypeError, "beta.*str"),
        (lambda gemm: gemm(A.tolist(), B), TypeError, "list"),
        (lambda gemm: gemm(A, B, activation="rellu"), ValueError, "'rellu'.*gelu.*relu"),
        (lambda gemm: gemm(A, B, activation="one_hot"), ValueError, "one_hot"),
        (lambda gemm: gemm(A, B, activation=3), TypeError, "activation"),
        (lambda gemm: gemm(A, B, activation=jnp.sum), ValueError, "keep the shape"),
        (lambda gemm: gemm(A, B, activation=lambda x: (x, x)), TypeError, "one JAX array"),
        (lambda gemm: gemm(A, B, activation=lambda x: x * 1j), TypeError, "complex"),
        (lambda gemm: gemm(A, B, out_dtype="int8"), TypeError, "out_dtype.*int8"),
        (lambda gemm: gemm(A, B, acc_dtype="float16"), ValueError, "float16 cannot sum float32"),
        (lambda gemm: gemm(A, B, precision="exact"), ValueError, "'exact'"),
        (lambda gemm: gemm(A, B, config={"m0": 4}), TypeError, "OpenCLConfig"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(backend, call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: call(functools.partial(jaxgemm.gemm, backend=backend)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxgemm.gemm(A, B, backend="opencll"), ValueError, "'opencll'.*pallas.*opencl.*xla"),
        (lambda: jaxgemm.accelerate(abs, backend="cuda"), ValueError, "'cuda'"),
        (lambda: jaxgemm.gemm(A, B, backend="xla", config=CONFIG), ValueError, "'opencl'.*'xla'"),
        (lambda: jaxgemm.matmul(A, A), ValueError, "k is 21"),
        (lambda: jaxgemm.matmul(A, 2.0), ValueError, "at least 1"),
        (lambda: jaxgemm.dot_general(A, A, (((1,), (0,)), ((), ()))), TypeError, r"\(21,\) and \(13,\)"),
        (lambda: jaxgemm.matrix_add(A, A[0]), ValueError, r"equal shapes.*\(21,\)"),
        (lambda: jaxgemm.matrix_add(A > 0, A > 0), TypeError, "bool"),
        (lambda: jaxgemm.transpose(A[0]), ValueError, "at least 2"),
        (lambda: jaxgemm.transpose_1xw(A, 0), ValueError, "w must be from 1"),
        (lambda: jaxgemm.reshape_lhs(A, m0=10**6, k0=4), ValueError, "m0.*1000000"),
        (lambda: jaxgemm.reshape_rhs(B, n0=4, k0=-4), ValueError, "k0.*-4"),
        (lambda: jaxgemm.reshape_rhs(B, n0=4.0, k0=4), TypeError, "n0 must be an integer"),
        (lambda: jaxgemm.gemm_reshaped(A, B, m=13, n=33, k=21, config=CONFIG), ValueError, r"rhs.*\(9, 96\)"),
        (lambda: jaxgemm.gemm_reshaped(A, B, m=13, n=33, k=21, config=None), TypeError, "OpenCLConfig"),
        (lambda: jaxgemm.prepack(B[0]), ValueError, "at least 2"),
    ],
)
def test_other_operations_name_the_mistake(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


@pytest.mark.slow
def test_numpy_arrays_of_any_strides(backend):
    a, b = np.asfortranarray(A), normal((42, 33), dtype="float64")[::-2]
    assert_close(jaxgemm.gemm(a, b, backend=backend), wide(a) @ b)
    assert_close(
        jaxgemm.gemm(np.broadcast_to(A[0], A.shape), B, backend=backend), np.tile(wide(A[0]) @ B, (13, 1))
    )


def test_weak_types_promote_as_in_jax(backend):
    weak, narrow = jnp.full((4, 4), 2.0), jnp.ones((4, 4), "bfloat16")
    for a, b in (weak, narrow), (weak, weak):
        assert jax.eval_shape(functools.partial(jaxgemm.matmul, backend=backend), a, b) == jax.eval_shape(
            jnp.matmul, a, b
        )
    assert jax.eval_shape(functools.partial(jaxgemm.gemm, backend=backend), weak, narrow).dtype == "bfloat16"


def test_x64_and_strict_promotion_leave_float32_alone(backend):
    c = normal((13, 33), dtype="float64")
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = jaxgemm.gemm(A, B, c, alpha=np.float64(0.2), beta=1.2, activation="relu", backend=backend)
    assert result.dtype == "float32"
    assert_close(result, np.maximum(0.2 * wide(A) @ wide(B) + 1.2 * c, 0))


def test_one_donated_array_as_every_operand(backend):
    x = normal((33, 33))
    step = jax.jit(lambda x: jaxgemm.gemm(x, x, x, backend=backend), donate_argnums=0)
    assert_close(step(jnp.array(x)), wide(x) @ wide(x) + x)


def test_disabled_jit_and_nan_checks(backend):
    with jax.disable_jit():
        assert_close(jaxgemm.gemm(A, B, backend=backend), wide(A) @ wide(B))
    poisoned = jnp.full(A.shape, np.nan)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        jaxgemm.gemm(poisoned, B, backend=backend)


def test_symbolic_shapes_are_left_to_xla():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 21"), "float32")
    exported = jax.export.export(jax.jit(lambda a: jaxgemm.gemm(a, B, activation="relu")))(shape)
    assert_close(exported.call(A), np.maximum(wide(A) @ wide(B), 0))
    with pytest.raises(UnsupportedError, match="symbolic"):
        jax.eval_shape(lambda a: jaxgemm.gemm(a, B, backend="pallas"), shape)
