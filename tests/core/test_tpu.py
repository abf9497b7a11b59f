"""The TPU kernels: lowered for a TPU, and run on the CPU under the TPU interpreter."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from float64_oracle import assert_close, normal, wide
from jax import lax
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import jaxgemm
from jaxgemm import UnsupportedError
from jaxgemm._api.activation import NAMES
from jaxgemm._backends.tpu.backend import TpuBackend
from jaxgemm._backends.tpu.config import TpuConfig
from jaxgemm._core.layout import Layout
from jaxgemm._core.problem import Addition, Operands, Rearrangement

INTERPRETED = TpuBackend("TPU v5 lite", interpret=True)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def kernels_in(fn, *args, kind="TPU v5 lite"):
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=AbstractDevice(kind, 1, "tpu"))):
        text = jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.dot_general" not in text
    return text.count("custom_call @tpu_custom_call")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("m", "n", "k"), [(4096, 4096, 4096), (1031, 2050, 777), (1, 3, 5)])
def test_training_step_lowers(dtype, m, n, k):
    def loss(a, b, c):
        return jnp.square(jaxgemm.gemm(a, b, c, alpha=0.5, beta=2, activation="gelu", backend="pallas")).sum()

    args = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((2, m, k), (2, k, n), (n,)))
    assert kernels_in(jax.grad(loss, (0, 1, 2)), *args, kind="TPU v4") == 3


def test_every_step_of_an_activation_lowers():
    def everything(x):
        named = [getattr(jax.nn, name) for name in NAMES if "softmax" not in name and name != "standardize"]
        others = [jnp.sin, jnp.cos, jnp.exp2, jnp.round, jnp.floor, jnp.ceil, lax.erf, lax.erfc, lax.rsqrt]
        return sum(function(x) for function in named + others) + x**0.3 + (~(x > 0) | (x < 1) & (x != 2))

    x = jax.ShapeDtypeStruct((256, 256), "float32")
    fn = functools.partial(jaxgemm.gemm, activation=everything, backend="pallas")
    assert jaxgemm.explain(fn, x, x)[0].fused
    assert kernels_in(fn, x, x) == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
@pytest.mark.parametrize("shape", [(2, 1030, 2051), (1024, 2048), (3, 5)], ids=str)
def test_moves_lower(dtype, shape):
    def moves(x):
        packed = jaxgemm.reshape_lhs(x, m0=5, k0=3, v0=2, interleave=True, backend="pallas")
        total = jaxgemm.matrix_add(x, x.astype("bfloat16"), beta=2, backend="pallas")
        return (
            packed,
            total,
            jaxgemm.transpose(x, backend="pallas"),
            jaxgemm.transpose_1xw(x, backend="pallas"),
        )

    assert kernels_in(moves, jax.ShapeDtypeStruct(shape, dtype)) == 4


def test_limits_are_named():
    x = jax.ShapeDtypeStruct((8192, 8192), "float32")
    with jax.enable_x64():
        assert kernels_in(lambda x: jaxgemm.gemm(x, x, alpha=2.0, backend="pallas"), x) == 1
        with pytest.raises(UnsupportedError, match="64-bit"):
            kernels_in(lambda x: jaxgemm.gemm(x, x, backend="pallas"), x.update(dtype="float64"))
    with pytest.raises(ValueError, match="VMEM"):
        kernels_in(lambda x: jaxgemm.gemm(x, x, config=TpuConfig(4096, 4096, 4096)), x)
    with pytest.raises(UnsupportedError, match="VMEM"):
        kernels_in(lambda x: jaxgemm.reshape_rhs(x, n0=16, k0=4, h0=256, backend="pallas"), x)
    with pytest.raises(ValueError, match="multiple of 128"):
        TpuConfig(128, 200, 128)


@pytest.mark.parametrize(
    ("dtype", "transpose_a", "transpose_b", "c_shape"),
    [
        ("float32", False, False, (1, 1, 150)),
        ("bfloat16", True, False, (2, 130, 150)),
        ("float16", False, True, (1, 130, 1)),
        ("float32", True, True, (2, 1, 1)),
    ],
)
def test_ragged_product_under_the_interpreter(dtype, transpose_a, transpose_b, c_shape):
    a, b, c = normal((2, 130, 260), (1, 260, 150), c_shape, dtype=dtype)
    alpha, beta = np.float32([0.1, 0.2]), np.float32([1.5, 0])
    z = alpha[:, None, None] * (wide(a) @ wide(b)) + beta[:, None, None] * wide(c)
    c[1:] = np.nan
    flags = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    (plan,) = jaxgemm.explain(jaxgemm.gemm, a[0], b[0], activation="softplus", backend="pallas", **flags)
    batches = {"batch": (2,), "a_batch": (2,), "b_batch": (1,), "alpha_batch": (2,), "beta_batch": (2,)}
    problem = dataclasses.replace(
        plan._problem, **batches, c_shape=c_shape, c_dtype=c.dtype, preactivation_dtype=np.dtype("float32")
    )
    results = INTERPRETED.gemm(
        problem, TpuConfig(128, 128, 128), Operands(*map(jnp.asarray, (a, b, c, alpha, beta)))
    )
    assert [x.dtype for x in results] == [dtype, "float32"]
    assert_close(results, [np.logaddexp(z, 0), z])


@pytest.mark.parametrize(("size", "dtype"), [(128 * 515, "float32"), (8200, "float16")])
def test_addition_under_the_interpreter(size, dtype):
    a, b = normal((1, size), (2, size), dtype=dtype)
    b[1] = np.nan
    problem = Addition(size=size, dtype=a.dtype, batch=(2,), a_batch=(1,), b_batch=(2,), beta_batch=(2,))
    result = INTERPRETED.add(problem, jnp.asarray(a), jnp.asarray(b), jnp.float32([0.5, 0]))
    assert_close(result, np.stack([wide(a[0]) + 0.5 * wide(b[0]), a[0]]))


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "k_first"),
    [
        ((2, 520, 130), "uint16", None, False),
        ((1, 130, 520), "uint32", Layout(4, 1), True),
        ((2, 13, 10), "uint8", Layout(2, 3, 2, k_fastest=True, interleave=True), False),
        ((1, 9, 21), "uint16", Layout(3, 2, 2), True),
    ],
)
def test_rearrangement_under_the_interpreter(shape, dtype, layout, k_first):
    x = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)
    problem = Rearrangement(
        batch=shape[0], rows=shape[1], cols=shape[2], dtype=x.dtype, layout=layout, k_first=k_first
    )
    np.testing.assert_array_equal(
        INTERPRETED.rearrange(problem, jnp.asarray(x)), layout.pack(x, k_first=k_first) if layout else x.mT
    )
