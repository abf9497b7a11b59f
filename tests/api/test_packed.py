"""Prepacked weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm import OpenCLConfig, reference


@pytest.mark.parametrize("transpose", [False, True])
def test_packed_stands_for_its_array(backend, transpose):
    a, b = normal((13, 21), (21, 33))
    stored = b.T if transpose else b
    packed = jaxgemm.prepack(stored, transpose=transpose, backend=backend)
    assert isinstance(packed, jaxgemm.Packed)
    assert (packed.shape, packed.dtype, len(jax.tree.leaves(packed))) == (stored.shape, stored.dtype, 1)
    np.testing.assert_array_equal(packed.unpack(), stored)
    numbers = ((1,), (int(transpose),)), ((), ())
    assert_close(jaxgemm.gemm(a, packed, transpose_b=transpose, backend=backend), wide(a) @ wide(b))
    assert_close(jaxgemm.dot_general(a, packed, numbers, backend=backend), wide(a) @ wide(b))


def test_weights_packed_for_opencl_work_everywhere(opencl, backend):
    a, b, z = normal((13, 21), (21, 33), (13, 33))
    packed = jaxgemm.prepack(b, backend=opencl)
    assert_close(jaxgemm.matmul(a, packed, backend=backend), wide(a) @ wide(b))
    assert_close(jaxgemm.gemm(z, packed, transpose_b=True, backend=backend), wide(z) @ wide(b).T)
    assert_close(jaxgemm.matmul(a[0], packed, backend=backend), wide(a[0]) @ wide(b))


def test_equal_shapes_share_a_compilation_but_not_values(backend):
    a = normal((13, 21))
    traces = []

    @jax.jit
    def layer(weights):
        traces.append(weights.shape)
        return jaxgemm.matmul(a, weights, backend=backend)

    for seed in range(8):  # each is dropped before the next is made, so addresses repeat
        b = normal((21, 33), seed=seed)
        assert_close(layer(jaxgemm.prepack(b, backend=backend)), wide(a) @ wide(b))
    assert traces == [(21, 33)]


def test_scan_and_vmap_over_a_stack(backend):
    a, stack = normal((13, 21), (3, 21, 33))
    packed = jaxgemm.prepack(stack, backend=backend)
    layer = functools.partial(jaxgemm.matmul, a, backend=backend)
    mapped_packing = jax.vmap(functools.partial(jaxgemm.prepack, backend=backend))(stack)
    for result in lax.map(layer, packed), jax.vmap(layer)(packed), layer(mapped_packing):
        assert_close(result, wide(a) @ wide(stack))


def test_config_decides_the_layout(opencl):
    a, b = normal((13, 21), (21, 33))
    config = OpenCLConfig("reshaped_rhs", m0=3, n0=8, k0=2, h0=2, rhs_interleave=True)
    packed = jaxgemm.prepack(b, config=config)
    np.testing.assert_array_equal(
        *jax.tree.leaves(packed), reference.reshape_rhs(b, n0=8, k0=2, h0=2, interleave=True)
    )
    with jax.default_device(jax.devices("cpu")[0]):  # from an accelerator, the default is never OpenCL
        (plan,) = jaxgemm.explain(jaxgemm.gemm, a, packed)
    assert (plan.backend, plan.config.n0, plan.config.k0) == ("opencl", 8, 2)
    with pytest.raises(ValueError, match="pack"):
        jaxgemm.explain(jaxgemm.gemm, a, packed, config=OpenCLConfig("reshaped_rhs", m0=4, n0=4, k0=4))


def test_later_changes_to_a_numpy_array_do_not_reach_packed(backend):
    b = normal((21, 33))
    packed, original = jaxgemm.prepack(b, backend=backend), b.copy()
    b[:] = 0
    np.testing.assert_array_equal(packed.unpack(), original)


def _in_a_mesh(fn, spec):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    return jax.shard_map(fn, mesh=mesh, in_specs=(spec,), out_specs=spec)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda use, packed: use(jax.tree.map(jnp.transpose, packed)),
        lambda use, packed: use(jax.tree.map(lambda x: x.mT, packed)),
        lambda use, packed: use(jax.tree.map(lambda x: x[:, :1], packed)),
        lambda use, packed: use(jax.tree.map(lambda x: x[0, 0], packed)),
        lambda use, packed: use(jax.tree.map(lambda x: x.reshape(-1, x.shape[-1] // 2), packed)),
        lambda use, packed: jax.vmap(use, 1)(packed),
        lambda use, packed: jax.vmap(use, 2)(packed),
        lambda use, packed: lax.map(lambda matrix: lax.map(use, matrix), packed),
        lambda use, packed: _in_a_mesh(use, jax.P(None, "x"))(packed),
    ],
)
def test_a_leaf_that_was_reshaped_is_refused_while_tracing(opencl, misuse):
    a, config = normal((3, 12)), OpenCLConfig("reshaped_rhs", m0=4, n0=4, k0=4)
    # As many matrices as packed rows, so that mapping the rows leaves a leaf of the right shape.
    packed = jax.eval_shape(functools.partial(jaxgemm.prepack, config=config), normal((4, 12, 16)))
    for use in jaxgemm.Packed.unpack, lambda w: jaxgemm.matmul(a, w), jaxgemm.accelerate(lambda w: a @ w):
        with pytest.raises(ValueError, match=r"Packed.*unpack\(\)"):
            jax.eval_shape(functools.partial(misuse, use), packed)


def test_no_leaf_is_square_unless_it_is_the_array_itself(opencl):
    like = functools.partial(jax.eval_shape, functools.partial(jaxgemm.prepack, backend=opencl))
    layout = like(jax.ShapeDtypeStruct((4, 4096), "float32"))._packing.layout
    b = normal((layout.k0, layout.k0 * (layout.block * layout.group) ** 2))
    transposed = jax.tree.map(jnp.transpose, jaxgemm.prepack(b, backend=opencl))
    np.testing.assert_array_equal(transposed.unpack(), b.T)


def test_maps_that_make_no_weights_still_work(opencl):
    packed = jaxgemm.prepack(b := normal((21, 33)), backend=opencl)
    (norm,) = jax.tree.leaves(norms := jax.tree.map(jnp.linalg.norm, packed))
    assert_close(norm, np.linalg.norm(wide(b)))
    assert "Packed(" in repr(norms)


def test_packed_weights_have_no_derivative_and_their_inputs_have(backend):
    a, b = normal((13, 21), (21, 33))
    packed = jaxgemm.prepack(b, backend=backend)
    product = functools.partial(jaxgemm.matmul, backend=backend)
    for fn in product, jnp.matmul, jaxgemm.accelerate(jnp.matmul, backend=backend):
        with pytest.raises(TypeError, match="unpack"):
            jax.jit(jax.grad(lambda a, b, fn=fn: fn(a, b).sum(), 1))(a, packed)
        assert_close(
            jax.jit(jax.grad(lambda a, b, fn=fn: fn(a, b).sum()))(a, packed), np.ones((13, 33)) @ b.T
        )
    with pytest.raises(TypeError, match="unpack"):
        jax.jit(jaxgemm.accelerate(jax.grad(lambda b: (a @ b).sum())))(packed)


def test_packed_weights_serve_as_any_array(opencl):
    a, b, c = normal((13, 21), (21, 33), (13, 33))
    assert_close(jaxgemm.gemm(a, b, jaxgemm.prepack(c, backend=opencl)), wide(a) @ wide(b) + c)
