"""Meshes of four CPU devices."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm import OpenCLConfig, reference

A, B, C = normal((4, 16, 24), (24, 32), (32,))
COLLECTIVE = r"\b(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def make_mesh(*types):
    return jax.make_mesh((2, 2), ("x", "y"), types * (2 // len(types)), devices=jax.devices("cpu")[:4])


def place(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]


def layer(backend):
    return functools.partial(jaxgemm.gemm, alpha=0.3, activation="tanh", backend=backend)


def with_gradients(fn):
    return lambda *args: (fn(*args), jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1, 2))(*args))


def expected():
    return jax.jit(with_gradients(functools.partial(reference.gemm, alpha=0.3, activation="tanh")))(A, B, C)


def run(fn, *args):
    compiled = jax.jit(fn).lower(*args).compile()
    return compiled(*args), set(re.findall(COLLECTIVE, compiled.as_text()))


@pytest.mark.parametrize(
    ("specs", "result", "shard", "collectives"),
    [
        ((P("x", "y"), P(), P()), P("x", "y", None), "16x32x24", set()),
        ((P(None, "x"), P(None, "y"), P()), P(None, "x", "y"), "32x16x24", set()),
        ((P("x", None, "y"), P("y"), P()), P("x", None, None), "32x32x12", {"all-reduce"}),
        ((P("x"), P("x"), P("y")), P("x", None, "y"), "32x16x24", None),
    ],
    ids=["batch and rows", "rows and columns", "k", "weights over the batch's axis"],
)
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_explicit_mesh(backend, specs, result, shard, collectives):
    mesh, reference_values = make_mesh(AxisType.Explicit), expected()
    args = place(mesh, (A, B, C), specs)
    with jax.set_mesh(mesh):
        (plan,) = jaxgemm.explain(layer(backend), *args)
        assert (plan.backend, plan.product.split()[0]) == (backend, shard)
        value, used = run(layer(backend), *args)
        assert value.sharding.spec == result
        assert collectives in (used, None)
        values = jax.jit(with_gradients(layer(backend)))(*args)
    assert [jax.typeof(x) for x in values[1]] == [jax.typeof(x) for x in args]
    assert_close(values, reference_values, 3e-5)


def test_explicit_mesh_eagerly_under_vmap_and_without_a_context(backend):
    mesh = make_mesh(AxisType.Explicit)
    args = place(mesh, (A, B, C), (P("x", "y"), P(), P()))
    value = expected()[0]
    assert_close(layer(backend)(*args), value)
    with jax.set_mesh(mesh):
        mapped, used = run(jax.vmap(layer(backend), (0, None, None)), *args)
    assert (mapped.sharding.spec, used) == (P("x", "y", None), set())
    assert_close(mapped, value)


def test_out_sharding(backend):
    mesh = make_mesh(AxisType.Explicit)
    args = place(mesh, (A, B), (P(None, "x"), P(None, "x")))
    with jax.set_mesh(mesh):
        result = jaxgemm.matmul(*args, out_sharding=P("y", None, "x"), backend=backend)
    assert result.sharding.spec == P("y", None, "x")
    assert_close(result, wide(A) @ wide(B))


def test_moves_and_packed_operands_gather_nothing(backend):
    config = OpenCLConfig("reshaped_rhs", m0=4, n0=4, k0=4)

    def fn(module, a, b, **options):
        rhs = module.reshape_rhs(module.matrix_add(b, b, beta=0.5, **options), n0=4, k0=4, **options)
        return module.transpose(
            module.gemm_reshaped(a, rhs, m=16, n=32, k=24, config=config, **options), **options
        )

    mesh, value = make_mesh(AxisType.Explicit), fn(reference, A, B)
    args = place(mesh, (A, B), (P("x"), P(None, "y")))
    with jax.set_mesh(mesh):
        result, used = run(functools.partial(fn, jaxgemm, backend=backend), *args)
    assert (result.sharding.spec, used) == (P("x", "y", None), set())
    assert_close(result, value)


def test_shard_map_with_check_vma(backend):
    specs = P("x"), P(None, "y"), P("y")
    mesh = make_mesh(AxisType.Auto)
    fn = jax.shard_map(layer(backend), mesh=mesh, in_specs=specs, out_specs=P("x", None, "y"), check_vma=True)
    args = place(mesh, (A, B, C), specs)
    assert run(fn, *args)[1] == set()
    assert_close(jax.jit(with_gradients(fn))(*args), expected(), 3e-5)
    assert_close(fn(*args), expected()[0])
    with pytest.raises(ValueError, match="out_specs"):
        jax.eval_shape(jax.shard_map(layer(backend), mesh=mesh, in_specs=specs, out_specs=P("x")), *args)


@pytest.mark.parametrize("other", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_shard_map_over_part_of_a_mesh(backend, other):
    mesh, value = make_mesh(AxisType.Explicit, other), expected()[0]
    args = place(mesh, (A, B, C), (P("x"), P(None, "y"), P()))
    with jax.set_mesh(mesh):
        fn = jax.shard_map(layer(backend), in_specs=(P("x"), P(), P()), out_specs=P("x"), axis_names={"x"})
        assert_close(jax.jit(fn)(*args), value)


def test_automatic_mesh(backend):
    mesh = make_mesh(AxisType.Auto)
    specs = P("x", None, "y"), P("y"), P()
    assert_close(jax.jit(with_gradients(layer(backend)))(*place(mesh, (A, B, C), specs)), expected(), 3e-5)
    placed_by_jit = jax.jit(layer(backend), in_shardings=[NamedSharding(mesh, spec) for spec in specs])
    assert_close(placed_by_jit(A, B, C), expected()[0])


def test_default_backend_leaves_an_automatic_mesh_to_xla():
    mesh = make_mesh(AxisType.Auto)
    specs = P("x", "y"), P(), P()
    args = place(mesh, (A, B, C), specs)
    placed_by_jit = jax.jit(layer(None), in_shardings=[NamedSharding(mesh, spec) for spec in specs])
    for (plan,) in jaxgemm.explain(layer(None), *args), jaxgemm.explain(placed_by_jit, A, B, C):
        assert plan.backend == "xla"
        assert "gather" in plan.reason
    assert run(layer(None), *args)[1] == set()


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_accelerate_on_a_mesh(kernels, axis_type):
    def plain(a, b, c):
        return jnp.tanh(0.3 * (a @ b) + c)

    mesh, values = make_mesh(axis_type), expected()
    specs = P("x"), P(None, "y"), P("y")
    args = place(mesh, (A, B, C), specs)
    if axis_type == AxisType.Auto:
        plain = jax.shard_map(plain, mesh=mesh, in_specs=specs, out_specs=P("x", None, "y"))
    fast = jaxgemm.accelerate(plain, backend=kernels)
    with jax.set_mesh(mesh):
        (plan,) = jaxgemm.explain(fast, *args)
        assert (plan.backend, plan.fused, plan.product.split()[0]) == (kernels, True, "32x16x24")
        assert_close(jax.jit(with_gradients(fast))(*args), values, 3e-5)


def test_bfloat16_gradients_on_an_explicit_mesh():
    mesh, arrays = make_mesh(AxisType.Explicit), [x.astype(jnp.bfloat16) for x in (A, B, C)]
    step = jax.jit(with_gradients(jax.vmap(layer("pallas"), (0, None, None))))
    on_one_device = step(*arrays)
    with jax.set_mesh(mesh):
        assert_close(step(*place(mesh, arrays, (P("x"), P(None, "y"), P()))), on_one_device, 2.0**-6)
