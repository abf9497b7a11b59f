"""`matmul` and `dot_general` beside JAX's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm import UnsupportedError


@pytest.mark.parametrize(("a", "b"), [((21,), (21,)), ((21,), (2, 21, 33)), ((2, 1, 13, 21), (21,))], ids=str)
def test_matmul_takes_vectors(backend, a, b):
    a, b = normal(a, b)
    assert_close(jaxgemm.matmul(a, b, backend=backend), wide(a) @ wide(b))


@pytest.mark.parametrize(
    ("lhs", "rhs", "numbers"),
    [
        ((5, 2, 3, 7), (7, 4, 2, 3), (((3, 2), (0, 3)), ((1,), (2,)))),
        ((2, 5, 3, 7), (2, 6, 3, 7), (((3,), (3,)), ((2, 0), (2, 0)))),
        ((3, 4), (5,), (((), ()), ((), ()))),
        ((), (), (((), ()), ((), ()))),
    ],
    ids=["two summed axes", "attention", "outer", "scalars"],
)
def test_any_dimension_numbers(backend, lhs, rhs, numbers):
    lhs, rhs = normal(lhs, rhs)
    assert_close(jaxgemm.dot_general(lhs, rhs, numbers, backend=backend), lax.dot_general(lhs, rhs, numbers))


def test_result_types_are_jaxs(backend):
    numbers = ((1,), (0,)), ((), ())
    for a, b, preferred in (
        ("bfloat16", "bfloat16", "float32"),
        ("float32", "bfloat16", None),
        ("float16", "float16", None),
    ):
        operands = jax.ShapeDtypeStruct((2, 3), a), jax.ShapeDtypeStruct((3, 4), b)
        for ours, theirs, extra in (
            (jaxgemm.matmul, jnp.matmul, {}),
            (jaxgemm.dot_general, lax.dot_general, {"dimension_numbers": numbers}),
        ):
            options = {"preferred_element_type": preferred, **extra}
            assert jax.eval_shape(
                functools.partial(ours, **options, backend=backend), *operands
            ) == jax.eval_shape(functools.partial(theirs, **options), *operands)


@pytest.mark.parametrize("dtype", ["int32", "complex64"])
def test_other_types_go_to_xla_unless_a_kernel_is_named(kernels, dtype):
    a = np.arange(9).reshape(3, 3).astype(dtype)
    for product in (
        jaxgemm.matmul,
        functools.partial(jaxgemm.dot_general, dimension_numbers=(((1,), (0,)), ((), ()))),
    ):
        np.testing.assert_array_equal(product(a, a), a @ a)
        (plan,) = jaxgemm.explain(product, a, a)
        assert plan.backend == "xla"
        assert dtype in plan.reason
        with pytest.raises(UnsupportedError, match=f"{dtype}.*xla"):
            product(a, a, backend=kernels)


def test_reduction_order_is_never_ignored(kernels):
    a = normal((3, 3))
    assert jax.eval_shape(lambda: jaxgemm.matmul(a, a, reduction_order=None, backend=kernels)).shape == (3, 3)
    with pytest.raises(UnsupportedError, match="reduction_order"):
        jaxgemm.matmul(a, a, reduction_order=object(), backend=kernels)


@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float32", "int32"), ("float16", "float16")])
@pytest.mark.slow
def test_dot_general_takes_mixed_types_under_strict_promotion(backend, dtypes):
    a, b = (
        np.round(3 * x).astype(jnp.dtype(dtype))
        for x, dtype in zip(normal((5, 7), (7, 3)), dtypes, strict=True)
    )

    def value_and_gradient(dot):
        return jax.value_and_grad(lambda a: dot(a, b, (((1,), (0,)), ((), ()))).sum())(a)

    with jax.numpy_dtype_promotion("strict"):
        ours = value_and_gradient(functools.partial(jaxgemm.dot_general, backend=backend))
        expected = value_and_gradient(lax.dot_general)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, expected)
    assert_close(ours, expected)


def test_scalars_can_be_multiplied_under_any_transformation(backend):
    def square(x):
        return jaxgemm.dot_general(x, x, (((), ()), ((), ())), backend=backend)

    assert jax.hessian(jax.checkpoint(square))(1.0) == 2
    assert jax.jit(jax.jacrev(jax.jacfwd(lambda x: square(square(x)))))(1.0) == 12


def test_a_mapped_product_exports_over_a_symbolic_batch():
    a, b = normal((4, 5, 7), (7, 3))
    (batch,) = jax.export.symbolic_shape("batch")
    layers = (
        jaxgemm.matmul,
        functools.partial(jaxgemm.gemm, activation="relu"),
        jaxgemm.accelerate(jnp.matmul),
    )
    exported = jax.export.export(jax.jit(jax.vmap(lambda a: [layer(a, b) for layer in layers])))(
        jax.ShapeDtypeStruct((batch, 5, 7), "float32")
    )
    product = wide(a) @ wide(b)
    assert_close(exported.call(a), [product, np.maximum(product, 0), product])
