"""A Pallas kernel that nobody demanded gives way to XLA if it does not lower, and the rest goes on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, lowered_for
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from oracle import normal
from problems import needs_kernels

import jaxgemm
from jaxgemm._backends.hopper.backend import HopperBackend
from jaxgemm._backends.interpreter import InterpreterBackend
from jaxgemm._dispatch import plans

BROKEN = 24, 40  # the widths of the products whose kernels fail
unlowerable_p = Primitive("unlowerable")
unlowerable_p.def_abstract_eval(lambda x: x)


@pytest.fixture(autouse=True)
def _on_the_cpu_with_no_kernel_cached():
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.clear_caches()


@pytest.fixture(params=["tracing", "lowering"])
def working(request, monkeypatch):
    """Breaks some of the interpreter's kernels at that stage, and lists the widths of the others."""
    launch, widths = InterpreterBackend.launch, []

    def failing(backend, problem, *arguments):
        results = launch(backend, problem, *arguments)
        if problem.n not in BROKEN:
            widths.append(problem.n)
            return results
        if request.param == "tracing":
            raise AttributeError("gone")
        return [lax.fori_loop(0, 3, lambda _, y: unlowerable_p.bind(y), x) for x in results]

    monkeypatch.setattr(InterpreterBackend, "launch", failing)
    return widths


def arrays():
    return [x / 3 for x in normal((8, 16), (16, 32), (32, 24), (24, 40), (40, 16))]


def layers(x, *weights, tanh=jnp.tanh):
    for w in weights:
        x = tanh(x @ w)
    return x


def in_a_scan(x, *weights):
    return lax.scan(lambda x, _: (layers(x, *weights), None), x, length=1)[0]


def in_a_cond(x, *weights):
    return lax.cond(x.sum() < 1e9, layers, lambda x, *_: x, x, *weights)


def in_a_shard_map(x, *weights):
    mesh, rows = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",)), jax.P("x")
    return jax.shard_map(layers, mesh=mesh, in_specs=(rows, *[jax.P()] * 4), out_specs=rows)(x, *weights)


def check(result):
    expected = layers(*(x.astype("float64") for x in arrays()), tanh=np.tanh)
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("model", [layers, jax.jit(layers), in_a_scan, in_a_cond, in_a_shard_map])
def test_only_the_kernels_that_fail_give_way(working, model):
    with pytest.warns(UserWarning, match="does not lower .*(gone|unlowerable)") as caught:
        check(jax.jit(jaxgemm.accelerate(model, backend="pallas"))(*arrays()))
    assert (len(caught), sorted(working)) == (2, [16, 32])


def test_an_eager_call_gives_way(working):
    with pytest.warns(UserWarning, match="does not lower"):
        check(jaxgemm.accelerate(layers, backend="pallas")(*arrays()))


def test_a_jaxgemm_product_gives_way_unless_its_kernel_was_demanded(working, monkeypatch):
    x, w = arrays()[2:4]
    with pytest.raises((AttributeError, NotImplementedError), match=r"gone|unlowerable"):
        jaxgemm.matmul(x, w, backend="pallas")
    monkeypatch.setattr(plans, "_environment_backend", lambda: "pallas")
    with pytest.warns(UserWarning, match="does not lower"):
        np.testing.assert_allclose(jaxgemm.matmul(x, w), x.astype("float64") @ w, atol=1e-5)


@pytest.mark.parametrize("ordered", [False, True])
def test_effects_before_the_failure_happen_once(working, ordered):
    seen = []

    def model(x, *weights):
        jax.debug.callback(lambda _: seen.append("before"), x, ordered=ordered)
        y = layers(x, *weights)
        jax.debug.callback(lambda _: seen.append("after"), y, ordered=ordered)
        return y

    with pytest.warns(UserWarning, match="does not lower"):
        check(jax.jit(jaxgemm.accelerate(model, backend="pallas"))(*arrays()))
    jax.effects_barrier()
    assert sorted(seen) == ["after", "before"]


def test_an_export_gives_way(working):
    with pytest.warns(UserWarning, match="does not lower"):
        exported = jax.export.export(
            jax.jit(jaxgemm.accelerate(layers, backend="pallas")), platforms=["cpu"]
        )(*arrays())
    check(exported.call(*arrays()))


def stacked_layers(x, weights):
    return lax.scan(lambda x, w: (jax.nn.gelu(x @ w), None), x, weights)[0]


STACKED = jax.ShapeDtypeStruct((8192, 1024), "bfloat16"), jax.ShapeDtypeStruct((4, 1024, 1024), "bfloat16")


@needs_kernels
def test_a_hopper_kernel_is_lowered_once(monkeypatch):
    launch, counted_p, lowerings = HopperBackend.launch, Primitive("counted"), []
    counted_p.def_abstract_eval(lambda x: x)
    mlir.register_lowering(counted_p, lambda ctx, x: lowerings.append(x) or [x])
    monkeypatch.setattr(HopperBackend, "launch", lambda *args: list(map(counted_p.bind, launch(*args))))
    assert "mosaic_gpu" in lowered_for(H100, jaxgemm.accelerate(stacked_layers), *STACKED)
    assert len(lowerings) == 1


@needs_kernels
def test_a_kernel_that_mosaic_refuses_only_as_a_reader_of_stacks_gives_way(monkeypatch):
    launch = HopperBackend.launch

    def failing(backend, problem, config, a, b, *others):
        with monkeypatch.context() as patch:
            if not isinstance(b, jax.Array):
                patch.setattr(
                    "jax.experimental.pallas.mosaic_gpu.wgmma_wait", lambda _: unlowerable_p.bind(0)
                )
            return launch(backend, problem, config, a, b, *others)

    monkeypatch.setattr(HopperBackend, "launch", failing)
    with pytest.warns(UserWarning, match="does not lower .*unlowerable"):
        text = lowered_for(H100, jaxgemm.accelerate(stacked_layers), *STACKED)
    assert "mosaic_gpu" not in text
    assert text.count("stablehlo.dot_general") == 1
