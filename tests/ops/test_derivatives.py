"""Derivatives of `gemm`, against finite differences and the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import xla_operations
from jax import lax
from jax.test_util import check_grads
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm import OpenCLConfig, reference

ARGS = (*normal((13, 21), (21, 33), (33,)), np.float32(0.3), np.float32(0.7))


def layer(backend, activation="tanh", **options):
    gemm = reference.gemm if backend is None else functools.partial(jaxgemm.gemm, backend=backend)
    return lambda a, b, c, alpha, beta: gemm(
        a, b, c, alpha=alpha, beta=beta, activation=activation, **options
    )


def loss_of(fn):
    return lambda *args: jnp.sin(fn(*args).astype("float32")).sum()


def assert_like_reference(transform, backend, *args, tolerance=None, **options):
    ours, expected = (jax.jit(transform(layer(name, **options)))(*(args or ARGS)) for name in (backend, None))
    assert_close(ours, expected, tolerance)


@pytest.mark.parametrize("argnums", [(0, 1, 2, 4), (0, 1, 2, 3, 4)], ids=["fused", "with alpha"])
def test_gradients(backend, argnums):
    assert_like_reference(lambda fn: jax.value_and_grad(loss_of(fn), argnums), backend, tolerance=3e-5)


@pytest.mark.slow
@pytest.mark.sampled(3)
def test_finite_differences_to_second_order(backend):
    # Square, and not under `jit`, so that the many products share a few compiled kernels.
    small = [x / 2 for x in (*normal((5, 5), (5, 5), (5,)), *ARGS[3:])]
    fn = layer(backend)
    options = {"order": 2, "modes": ("fwd", "rev"), "eps": 1e-2, "atol": 2e-2, "rtol": 2e-2}
    check_grads(lambda a, b, c, beta: fn(a, b, c, small[3], beta), (*small[:3], small[4]), **options)
    check_grads(lambda a, alpha: fn(a, *small[1:3], alpha, small[4]), (small[0], small[3]), **options)


def test_second_order_in_the_scalars_at_zero(backend):
    def hessian(fn):
        return jax.hessian(lambda s: loss_of(fn)(ARGS[0], ARGS[1], ARGS[2] * s[2], s[0], s[1]))

    expected = jax.jit(hessian(lambda a, b, c, alpha, beta: jnp.tanh(alpha * (a @ b) + beta * c + 0.5)))
    ours = jax.jit(hessian(layer(backend, lambda x: jnp.tanh(x + 0.5))))
    point = np.float32([0, 0, 1])
    assert_close(ours(point), expected(point))


def test_derivative_in_beta_at_zero_is_c(backend):
    a, b, c = normal((13, 21), (21, 33), (13, 33))
    c[0, 0] = np.inf
    value, tangent = jax.jvp(lambda beta: jaxgemm.gemm(a, b, c, beta=beta, backend=backend), (0.0,), (1.0,))
    assert_close((value, tangent), (wide(a) @ wide(b), c))
    _, tangent = jax.jvp(lambda c: jaxgemm.gemm(a, b, c, beta=jnp.float32(0), backend=backend), (c,), (c,))
    assert not tangent.any()


@pytest.mark.slow
def test_batched_and_transposed_gradients(backend):
    args = (*normal((2, 1, 21, 13), (3, 33, 21), (2, 1, 13, 1)), *ARGS[3:])
    options = {"transpose_a": True, "transpose_b": True, "tolerance": 3e-5}
    assert_like_reference(lambda fn: jax.grad(loss_of(fn), (0, 1, 2, 4)), backend, *args, **options)


def test_inside_control_flow_and_checkpoint(backend):
    def transform(fn):
        def looped(a, *rest):
            step = jax.checkpoint(lambda a: fn(a, *rest)[:, :21])
            a, _ = lax.scan(lambda a, _: (step(a), None), a, length=2)
            return lax.cond(a.sum() > -1e9, step, jnp.negative, a).sum()

        def while_loop(a, *rest):
            return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, fn(s[1], *rest)[:, :21]), (0, a))[
                1
            ]

        return lambda a, *rest: (
            jax.grad(looped, (0, 1))(a, *rest),
            jax.jvp(lambda a: while_loop(a, *rest), (a,), (a,)),
        )

    assert_like_reference(transform, backend, tolerance=1e-4)


@pytest.mark.slow
def test_custom_rules_of_equal_activations_stay_apart(backend):
    @jax.custom_vjp
    def reversed_gradient(x):
        return jnp.tanh(x)

    reversed_gradient.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (-g * x,))
    straight_through = jax.custom_jvp(jnp.tanh)
    straight_through.defjvps(lambda t, y, x: t)
    for activation in reversed_gradient, straight_through, "softmax":
        assert_like_reference(
            lambda fn: jax.grad(loss_of(fn)), backend, activation=activation, tolerance=3e-5
        )


def test_gradient_in_what_an_activation_closes_over(backend):
    def gradient(name):
        return jax.grad(lambda gain: layer(name, lambda x: jnp.tanh(gain * x))(*ARGS).sum())(0.5)

    assert_close(gradient(backend), gradient(None), 3e-5)


def test_training_runs_three_products_and_copies_nothing(kernels):
    args = normal((128, 64), (64, 256), (256,), dtype="bfloat16")
    step = jax.value_and_grad(
        loss_of(functools.partial(jaxgemm.gemm, activation="gelu", backend=kernels)), (0, 1, 2)
    )
    forward, *backward = plans = jaxgemm.explain(step, *args)
    assert [plan.backend for plan in plans] == [kernels] * 3
    assert forward.fused
    assert [plan._problem.dtype for plan in plans] == ["bfloat16"] * 3
    assert sorted(plan.product[-2:] for plan in backward) == ["NT", "TN"]
    assert {"transpose", "optimization_barrier"} & xla_operations(step, *args) == {"optimization_barrier"}
    expected = jax.value_and_grad(loss_of(functools.partial(reference.gemm, activation="gelu")), (0, 1, 2))
    assert_close(jax.jit(step)(*args)[1], jax.jit(expected)(*args)[1], 2.0**-5)


@pytest.mark.parametrize(
    ("activation", "saved"), [("gelu", "bfloat16"), ("relu", "bfloat16"), ("relu6", "float32")]
)
def test_preactivation_is_rounded_only_where_no_kink_can_move(activation, saved):
    a, b = normal((8, 8), (8, 8), dtype="bfloat16")
    fn = functools.partial(jaxgemm.gemm, b=b, activation=activation)
    assert jaxgemm.explain(jax.grad(loss_of(fn)), a)[0]._problem.result_dtypes == ("bfloat16", saved)
    (unused,) = jaxgemm.explain(lambda a: jax.vjp(fn, a)[0], a)
    assert unused._problem.result_dtypes == ("bfloat16",)


def test_float32_cotangent_may_exceed_the_range_of_float16_factors():
    a, b = np.ones((2, 2), "float16"), np.full((2, 2), 2.0**-10, "float16")
    gradient = jax.grad(lambda a: 2.0**20 * jaxgemm.gemm(a, b, out_dtype="float32").sum())(a)
    np.testing.assert_array_equal(gradient, np.full((2, 2), 2048))


def test_config_governs_only_the_forward_product(opencl):
    config = OpenCLConfig("reshaped_rhs", m0=3, n0=8, k0=2)
    plans = jaxgemm.explain(jax.grad(loss_of(layer(opencl, config=config)), (0, 1)), *ARGS)
    assert [(plan.backend, plan.config == config) for plan in plans] == [
        (opencl, True),
        (opencl, False),
        (opencl, False),
    ]


def test_linear_transpose():
    a, b, c, g = normal((13, 21), (21, 33), (33,), (13, 33))
    pulled = jax.linear_transpose(lambda a, c: jaxgemm.gemm(a, b, c, alpha=2.0, beta=3.0), a, c)(g)
    assert_close(pulled, (2 * wide(g) @ wide(b).T, 3 * wide(g).sum(0)))
    pulled = jax.linear_transpose(
        lambda alpha, beta: jaxgemm.gemm(a, b, c, alpha=alpha, beta=beta), 1.0, 1.0
    )(g)
    assert_close(pulled, ((wide(a) @ wide(b) * g).sum(), (wide(c) * g).sum()))


def test_gradient_of_a_shared_operand_copies_nothing(kernels):
    a, b = normal((13, 21), (3, 21, 33))
    step = jax.grad(loss_of(functools.partial(jaxgemm.gemm, backend=kernels)), (0, 1))
    assert "transpose" not in xla_operations(step, a, b)
    assert_close(jax.jit(step)(a, b), jax.grad(loss_of(reference.gemm), (0, 1))(a, b), 3e-5)
