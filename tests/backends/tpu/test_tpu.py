"""The TPU kernels: lowered for a TPU, and run on the CPU under the TPU interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh
from oracle import assert_close, normal, wide
from problems import EPILOGUES, check, product, run, with_epilogue

import jaxgemm
from jaxgemm import UnsupportedError
from jaxgemm._backends.tpu.backend import TpuBackend
from jaxgemm._backends.tpu.gemm import TpuConfig
from jaxgemm._core.checks import ACTIVATION_NAMES
from jaxgemm._core.layout import Layout
from jaxgemm._core.problem import BF16, BOOL, F32, Addition, Input, Rearrangement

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


@pytest.mark.parametrize("name", EPILOGUES)
def test_every_epilogue_lowers_with_16_bit_scalars(name):
    shapes = [(1, 1), (1, 200), (300, 200)]
    inputs = [
        Input(shape, BOOL if x == "b" else BF16) for x, shape in zip(EPILOGUES[name][1], shapes, strict=False)
    ]
    problem, tpu = with_epilogue(product(300, 200, 100), name, inputs, [BF16] * 3), TpuBackend("TPU v5 lite")
    assert (
        kernels_in(functools.partial(tpu.launch, problem, tpu.choose(problem).config), *problem.arguments)
        == 1
    )


def test_every_step_of_an_activation_lowers():
    def everything(x):
        named = [
            getattr(jax.nn, name)
            for name in ACTIVATION_NAMES
            if "softmax" not in name and name != "standardize"
        ]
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
    ("kind", "transposes", "c"),
    [
        ("f32", "nn", (1, 1, 150)),
        ("bf16", "tn", (2, 130, 150)),
        ("f16", "nt", (1, 130, 1)),
        ("f32", "tt", (2, 1, 1)),
    ],
)
@pytest.mark.slow
def test_several_ragged_tiles_under_the_interpreter(kind, transposes, c):
    batches = {"batch": (2,), "a_batch": (2,), "b_batch": (1,), "alpha_batch": (2,), "beta_batch": (2,)}
    problem = product(130, 150, 260, kind, transposes, "silu", c, preactivation_dtype=F32, **batches)
    check(INTERPRETED, problem, TpuConfig(128, 128, 128))


@pytest.mark.parametrize(("size", "dtype"), [(128 * 515, "float32"), (8200, "float16")])
def test_addition_under_the_interpreter(size, dtype):
    a, b = normal((1, size), (2, size), dtype=dtype)
    b[1] = np.nan
    problem = Addition(size=size, dtype=a.dtype, batch=(2,), a_batch=(1,), b_batch=(2,), beta_batch=(2,))
    (result,) = run(INTERPRETED, problem, None, (a, b, np.float32([0.5, 0])))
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
@pytest.mark.slow
def test_rearrangement_under_the_interpreter(shape, dtype, layout, k_first):
    fields = dict(zip(("batch", "rows", "cols"), shape, strict=True))
    check(INTERPRETED, Rearrangement(**fields, dtype=np.dtype(dtype), layout=layout, k_first=k_first))
