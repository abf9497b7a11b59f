"""What fuses, what does not, and that either way the meaning is JAX's."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm import activations
from jaxgemm._core.checks import ACTIVATION_NAMES

# Each of Arm's activations beside its formula.
ARM = [
    (activations.identity, lambda x: x),
    (activations.relu, lambda x: np.maximum(0, x)),
    (activations.bounded_relu(upper=2), lambda x: np.clip(x, 0, 2)),
    (activations.lu_bounded_relu(lower=-1, upper=np.float64(2)), lambda x: np.clip(x, -1, 2)),
    (activations.leaky_relu(slope=0.1), lambda x: np.where(x > 0, x, 0.1 * x)),
    (activations.soft_relu, lambda x: np.log1p(np.exp(x))),
    (activations.elu(alpha=0.7), lambda x: np.where(x >= 0, x, 0.7 * np.expm1(x))),
    (activations.gelu_erf, lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2),
    (activations.linear(scale=3, offset=-1), lambda x: 3 * x - 1),
    (activations.abs, np.abs),
    (activations.square, np.square),
    (activations.sqrt, lambda x: np.where(x < 0, np.nan, np.sqrt(np.abs(x)))),
    (activations.logistic, lambda x: 1 / (1 + np.exp(-x))),
    (activations.tanh, np.tanh),
    (activations.scaled_tanh(scale=2, gain=0.5), lambda x: 2 * np.tanh(0.5 * x)),
    (activations.hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    (activations.swish(beta=1.5), lambda x: x / (1 + np.exp(-1.5 * x))),
]
ACROSS_ROWS = {"softmax", "log_softmax", "standardize"}
ELEMENTWISE = [name for name in ACTIVATION_NAMES if name not in ACROSS_ROWS]
OTHERS = [
    lambda x: jnp.sign(x) * x**3 + (x + 0.0625) ** -2,
    lambda x: lax.clamp(-1.0, jnp.round(x) + jnp.ceil(x), 5.0),
    lambda x: (x > 1) ^ (x < 3) & ~jnp.isnan(x) | jnp.isinf(x),
    lambda x: jnp.sin(x) + jnp.cos(x) + jnp.exp2(x / 4) + lax.rsqrt(x * x + 1) + (x * x + 1) ** 0.3,
    lambda x: jnp.full_like(x, 7),
]
POINTS = np.arange(-7.875, 8, 0.125)


def apply_in_one_kernel(functions, backend):
    """Row i gets function i: the input's multiple of 16 picks it, which spares building a kernel for each."""

    def by_range(x):
        index = jnp.floor(x / 16)
        result = point = x - 16 * index - 8
        for i, function in enumerate(functions):
            result = jnp.where(index == i, function(point), result)
        return result

    inputs = np.float32(16 * np.arange(len(functions))[:, None] + 8 + POINTS)
    zeros = np.zeros((len(functions), 1), "float32"), np.zeros((1, len(POINTS)), "float32")
    (plan,) = jaxgemm.explain(jaxgemm.gemm, *zeros, inputs, activation=by_range, backend=backend)
    assert plan.fused == (backend != "xla")
    return jaxgemm.gemm(*zeros, inputs, activation=by_range, backend=backend)


@pytest.mark.slow
def test_arms_set_has_arms_formulas(backend):
    functions, formulas = zip(*ARM, strict=True)
    expected = [formula(POINTS) for formula in formulas]
    np.testing.assert_allclose(apply_in_one_kernel(functions, backend), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_jax_functions_keep_their_meaning(backend):
    functions = [getattr(jax.nn, name) for name in ELEMENTWISE] + OTHERS
    expected = jax.jit(lambda x: jnp.stack([function(x) for function in functions]))(np.float32(POINTS))
    np.testing.assert_allclose(apply_in_one_kernel(functions, backend), expected, rtol=1e-5, atol=3e-6)


@pytest.mark.parametrize("x64", [False, True])
def test_every_elementwise_activation_fuses(kernels, x64):
    def all_of_them(a):
        choices = ELEMENTWISE + [function for function, _ in ARM]
        return [jaxgemm.gemm(a, a, activation=activation, backend=kernels) for activation in choices]

    with jax.enable_x64(x64):
        plans = jaxgemm.explain(all_of_them, normal((8, 8), dtype="float16"))
    assert len(plans) == len(ELEMENTWISE) + len(ARM)
    assert [plan for plan in plans if not plan.fused] == []


@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        (lambda x, gain: jax.nn.softmax(x), "reduce_max"),
        (lambda x, gain: x[::-1] * gain, "rev"),
        (lambda x, gain: x.astype("int32"), "int32"),
    ],
)
def test_what_cannot_fuse_runs_after_the_kernel(backend, activation, reason):
    a, b = normal((13, 21), (21, 33), dtype="bfloat16")

    def fn(gemm, gain):
        return gemm(a, b, activation=lambda x: activation(x, gain))

    ours = functools.partial(fn, functools.partial(jaxgemm.gemm, backend=backend))
    (plan,) = jaxgemm.explain(ours, jnp.float32(2))
    assert (plan.backend, plan.fused) == (backend, False)
    assert reason in plan.reason
    result = jax.jit(ours)(2.0)
    assert result.dtype == "bfloat16"
    assert_close(result, activation(jnp.float32(wide(a) @ wide(b)), 2.0))


def test_an_activation_is_traced_once_even_under_transforms():
    calls = []

    def counted(x):
        calls.append((x.shape, x.dtype))
        return jnp.tanh(x)

    a, b = normal((2, 13, 21), (21, 33), dtype="bfloat16")
    jax.jit(jax.vmap(jax.grad(lambda a: jaxgemm.gemm(a, b, activation=counted).sum()))).lower(a)
    assert calls == [((13, 33), "float32")]


@pytest.mark.parametrize(
    "name", ["bounded_relu", "lu_bounded_relu", "leaky_relu", "elu", "swish", "linear", "scaled_tanh"]
)
def test_an_uncalled_factory_is_a_type_error(name):
    with pytest.raises(TypeError, match=name):
        jaxgemm.gemm(*normal((2, 2), (2, 2)), activation=getattr(activations, name))
