"""Problems for the Hopper backend, their operands, and their answers in float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgemm._backends.hopper.backend import HopperBackend
from jaxgemm._core.problem import Operands, Product
from jaxgemm._fusion.translate import flatten

DEVICE = jax.devices()[0]
ON_HOPPER = getattr(DEVICE, "compute_capability", None) == "9.0"
HAS_KERNELS = jax.__version_info__[:3] >= (0, 11, 2)
needs_kernels = pytest.mark.skipif(not HAS_KERNELS, reason="the Hopper kernels need JAX 0.11.2 or later")
needs_hopper = pytest.mark.skipif(not (ON_HOPPER and HAS_KERNELS), reason="needs an NVIDIA Hopper GPU")

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


IN_FLOAT64 = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * logistic(x),
    "gelu": lambda x: x * logistic(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)),
}
TYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "tf32": jnp.float32, "f32": jnp.float32}


def hopper(cores=2):
    """The real card or else the interpreter. With few cores, small problems take several turns."""
    return HopperBackend("NVIDIA H100", cores, interpret=not ON_HOPPER)


def program_of(function):
    return flatten(jax.make_jaxpr(function)(jax.ShapeDtypeStruct((2, 2), jnp.float32)))


def product(m, n, k, kind="bf16", transposes="nn", activation=None, c=None, **fields):
    dtype = np.dtype(TYPES[kind])
    defaults = {"out_dtype": dtype, "c_dtype": dtype if c else None}
    return Product(
        m=m,
        n=n,
        k=k,
        dtype=dtype,
        transpose_a=transposes[0] == "t",
        transpose_b=transposes[1] == "t",
        c_shape=c,
        program=activation and program_of(getattr(jax.nn, activation)),
        precision=jax.lax.Precision.HIGHEST if kind == "f32" else jax.lax.Precision.DEFAULT,
        **defaults | fields,
    )


def random_operands(problem, seed=0):
    random = np.random.default_rng(seed)
    shapes = (problem.a_shape, problem.b_shape, problem.c_shape, problem.alpha_batch, problem.beta_batch)
    dtypes = (problem.dtype, problem.dtype, problem.c_dtype, np.float32, np.float32)
    arrays = (
        None if shape is None else np.asarray(random.normal(size=shape)).astype(dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    )
    return Operands(*arrays)


def run(backend, problem, config, operands):
    config = backend.choose(problem, config).config
    return jax.device_get(jax.jit(lambda x: backend.gemm(problem, config, x))(operands))


def assert_right(problem, operands, results, activation=None):
    """Every element is within the rounding of its type plus the rounding of its sum."""
    a, b, c, alpha, beta = (None if x is None else np.asarray(x, np.float64) for x in operands)
    a, b = a.mT if problem.transpose_a else a, b.mT if problem.transpose_b else b
    alpha, beta = (1 if x is None else x[..., None, None] for x in (alpha, beta))
    added = 0 if c is None else beta * c
    z = alpha * (a @ b) + added
    is_tf32 = problem.dtype == np.float32 and problem.precision != jax.lax.Precision.HIGHEST
    unit = (
        2.0**-9 if is_tf32 else 2.0**-22 if problem.dtype == np.float32 else (4 + problem.k / 16) * 2.0**-23
    )
    in_sum = unit * (np.abs(alpha) * (np.abs(a) @ np.abs(b)) + np.abs(added))
    assert [result.dtype for result in results] == list(problem.result_dtypes)
    for result, expected in zip(results, (IN_FLOAT64[activation](z), z), strict=False):
        info = jnp.finfo(result.dtype)
        rounding = (float(info.eps) / 2 + 2.0**-21) * np.abs(expected) + float(info.smallest_subnormal)
        assert result.shape == problem.out_shape
        # No activation here has a slope above 1.2.
        np.testing.assert_array_less(np.abs(result.astype(np.float64) - expected), rounding + 1.2 * in_sum)
