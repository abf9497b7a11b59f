"""`vmap` over any argument and axis is one launch that copies no shared operand."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm import reference

SHAPES = (13, 21), (21, 33), (33,), (), ()


def layer(gemm):
    return lambda a, b, c, alpha, beta: gemm(a, b, c, alpha=alpha, beta=beta, activation="tanh")


def mapped_arguments(*levels):
    """Arguments for nested maps, innermost first."""
    shapes = SHAPES
    for size, axes in enumerate(levels, 2):
        shapes = [
            s if axis is None else (*s[:axis], size, *s[axis:]) for s, axis in zip(shapes, axes, strict=True)
        ]
    return [x / 2 for x in normal(*shapes)]


@pytest.mark.parametrize(
    "levels",
    [
        [(0, None, None, None, None)],
        [(None, 2, 1, None, None)],
        [(1, 1, 0, 0, 0)],
        [(None, None, 0, 0, 0)],
        [(2, None, None, 0, None), (None, 0, None, None, 0)],
    ],
    ids=str,
)
@pytest.mark.slow
def test_any_argument_and_axis(backend, levels):
    args = mapped_arguments(*levels)
    ours, expected = (
        functools.reduce(jax.vmap, levels, layer(gemm))
        for gemm in (functools.partial(jaxgemm.gemm, backend=backend), reference.gemm)
    )
    (plan,) = jaxgemm.explain(ours, *args)
    assert plan.backend == backend
    assert math.prod(plan._problem.a_shape) == args[0].size
    assert math.prod(plan._problem.b_shape) == args[1].size
    assert_close(jax.jit(ours)(*args), jax.jit(expected)(*args))


@pytest.mark.parametrize("axes", [(0, None, None, None, None), (0, None, 0, 0, None)], ids=str)
@pytest.mark.slow
def test_mixed_with_grad(backend, axes):
    def both_orders(gemm, *args):
        def loss(*args):
            return jnp.sin(layer(gemm)(*args)).sum()

        per_example = jax.vmap(jax.grad(loss, (0, 1, 2)), axes)(*args)
        return per_example, jax.grad(lambda *args: jax.vmap(loss, axes)(*args).sum(), (0, 1, 2, 4))(*args)

    args = mapped_arguments(axes)
    ours = functools.partial(jaxgemm.gemm, backend=backend)
    assert_close(
        *(jax.jit(both_orders, static_argnums=0)(gemm, *args) for gemm in (ours, reference.gemm)), 3e-5
    )


def test_rows_of_a_batch_join_one_matrix():
    (plan,) = jaxgemm.explain(jax.vmap(jaxgemm.matmul, (0, None)), *normal((5, 3, 21), (21, 33)))
    assert plan.product == "15x33x21 float32 NN"
    (plan,) = jaxgemm.explain(jax.vmap(jaxgemm.matmul, (None, 0)), *normal((33, 21), (5, 21)))
    assert plan.product == "5x33x21 float32 NT"


def test_thin_matrices_beside_a_large_shared_one_are_joined():
    shapes = jax.ShapeDtypeStruct((4096, 4096), "float32"), jax.ShapeDtypeStruct((1000, 4096, 2), "float32")
    (plan,) = jaxgemm.explain(jaxgemm.matmul, *shapes)
    assert (plan._problem.batch, plan._problem.m * plan._problem.n) == ((), 4096 * 2000)


def test_more_than_65535_batches(backend):
    a, b = normal((70000, 2, 3), (70000, 3, 2))
    assert_close(jax.vmap(functools.partial(jaxgemm.gemm, backend=backend))(a, b), wide(a) @ wide(b))
