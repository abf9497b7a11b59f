"""Addition, the transpose and the packed layouts."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm import OpenCLConfig, UnsupportedError, reference

CASES = json.loads((Path(__file__).parent / "data" / "layouts.json").read_text())["cases"]


def random_bits(shape, dtype):
    size = jnp.dtype(dtype).itemsize
    return (
        np.random.default_rng(0)
        .integers(0, 256, (*shape[:-1], shape[-1] * size), "uint8")
        .view(jnp.dtype(dtype))
    )


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.asarray(actual).tobytes() == np.asarray(expected).tobytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_matrix_add(backend, dtype):
    a, b = normal((2, 13, 33), (2, 13, 33), dtype=dtype)
    for add in functools.partial(jaxgemm.matrix_add, backend=backend), reference.matrix_add:
        result = add(a, b, beta=0.3)
        assert result.dtype == dtype
        assert_close(result, wide(a) + 0.3 * wide(b))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_transpose_keeps_every_bit(backend, dtype):
    x = random_bits((2, 45, 70), dtype)  # with NaN payloads and subnormals
    assert_same_bits(jaxgemm.transpose(x, backend=backend), x.mT)


def test_transpose_of_other_types(backend):
    x = random_bits((2, 45, 70), "float8_e4m3fn")
    assert_same_bits(jaxgemm.transpose(x, backend=backend), x.mT)
    assert_same_bits(jaxgemm.transpose(x > 0, backend=backend), (x > 0).mT)
    z = normal((3, 4)) * np.complex64(1j)
    assert_same_bits(jaxgemm.transpose(z), z.T)
    if backend != "xla":
        with pytest.raises(UnsupportedError, match="complex64"):
            jaxgemm.transpose(z, backend=backend)


def test_empty_arrays(backend):
    x = np.ones((0, 5), "float32")
    assert jaxgemm.transpose(x, backend=backend).shape == (5, 0)
    assert jaxgemm.matrix_add(x, x, backend=backend).shape == (0, 5)
    assert jaxgemm.interleave_4x4(x, backend=backend).shape == (0, 20)
    assert jaxgemm.transpose_1xw(x, backend=backend).shape == (2, 0)


def check_layouts(module, cases, **options):
    def inputs(case):
        return np.arange(1, case["rows"] * case["cols"] + 1).reshape(case["rows"], -1).astype(case["dtype"])

    def lay_out(arrays):
        return [
            getattr(module, case["op"])(x, **case["params"], **options)
            for case, x in zip(cases, arrays, strict=True)
        ]

    for case, result in zip(cases, jax.jit(lay_out)([inputs(case) for case in cases]), strict=True):
        assert_same_bits(result, np.array(case["expected"], case["dtype"]))


def test_reference_layouts_are_arms():
    check_layouts(reference, CASES)


@pytest.mark.slow
@pytest.mark.sampled(2)
def test_layouts_are_arms(backend):
    check_layouts(jaxgemm, CASES, backend=backend)


def test_layouts_of_large_batches_keep_every_bit(backend):
    x = random_bits((2, 701, 403), "float16")
    assert_same_bits(
        jaxgemm.transpose_1xw(x, backend=backend),
        np.asarray(reference.transpose_1xw(x.view("uint16"))).view("float16"),
    )


CONFIGS = [
    OpenCLConfig("reshaped", m0=4, n0=4, k0=4, v0=2, h0=2, lhs_interleave=True, rhs_transpose=True),
    OpenCLConfig("reshaped_rhs", m0=3, n0=8, k0=2, h0=2, rhs_interleave=True),
]


def reshape_for(config, a, b, module=reference):
    if config.kernel == "reshaped":
        flags = {"transpose": config.lhs_transpose, "interleave": config.lhs_interleave}
        a = module.reshape_lhs(a, m0=config.m0, k0=config.k0, v0=config.v0, **flags)
    flags = {"transpose": config.rhs_transpose, "interleave": config.rhs_interleave}
    return a, module.reshape_rhs(b, n0=config.n0, k0=config.k0, h0=config.h0, **flags)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.kernel)
def test_gemm_reshaped(backend, config):
    a, b, c = normal((2, 13, 21), (21, 33), (33,))
    operands, options = (*reshape_for(config, a, b), c), {"m": 13, "n": 33, "k": 21, "config": config}
    expected = wide(a) @ wide(b) + c
    assert_close(jaxgemm.gemm_reshaped(*operands, **options, backend=backend), expected)
    assert_close(reference.gemm_reshaped(*operands, **options), expected)
    (plan,) = jaxgemm.explain(jaxgemm.gemm_reshaped, *operands, **options, backend=backend)
    assert plan.backend == backend
    assert (plan.config == config) == (backend == "opencl")


@pytest.mark.slow
def test_gemm_reshaped_differentiates_and_batches(backend):
    a, b, c = normal((2, 13, 21), (21, 33), (33,))
    lhs, rhs = reshape_for(CONFIGS[0], a, b)

    def gradients(gemm):
        def loss(lhs, rhs):
            mapped = jax.vmap(lambda lhs: gemm(lhs, rhs, c, m=13, n=33, k=21, config=CONFIGS[0]), 2)
            return jnp.square(mapped(jnp.moveaxis(lhs, 0, 2))).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(lhs, rhs)

    assert_close(
        gradients(functools.partial(jaxgemm.gemm_reshaped, backend=backend)),
        gradients(reference.gemm_reshaped),
    )


def test_moves_differentiate_and_batch(backend):
    x, y, betas = normal((13, 3, 21), (13, 21), (3,))

    def results(module, **options):
        def moves(x, y, beta):
            total = module.transpose(module.matrix_add(x, y, beta=beta, **options), **options)
            return module.interleave_4x4(total, **options)

        def loss(*args):
            return jnp.sin(jax.vmap(moves, (1, None, 0))(*args)).sum()

        args = x, y, betas
        return jax.jit(
            lambda: (jax.grad(loss, (0, 1, 2))(*args), jax.jvp(jax.vmap(moves, (1, None, 0)), args, args))
        )()

    assert_close(results(jaxgemm, backend=backend), results(reference))


def test_matrix_add_transposes(backend):
    x = normal((13, 21))
    pull = jax.linear_transpose(lambda a, b: jaxgemm.matrix_add(a, b, beta=3.0, backend=backend), x, x)
    assert_close(pull(x), (wide(x), 3 * wide(x)))
