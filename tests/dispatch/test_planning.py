"""Which backend a product gets, on devices that need not be present."""

import functools
import os

import jax
import jax.numpy as jnp
import pytest
from inspection import run_python
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, use_abstract_mesh
from jax.sharding import PartitionSpec as P
from problems import needs_kernels

import jaxgemm
from jaxgemm import UnsupportedError

A, B, C = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((8192, 768), (768, 3072), (3072,)))
HOPPER, AMPERE = (
    AbstractDevice("NVIDIA H100 80GB HBM3", 132, "gpu"),
    AbstractDevice("NVIDIA A100", 108, "gpu"),
)
TPU = AbstractDevice("TPU v5 lite", 1, "tpu")


def on(device, size=1, axis_type=AxisType.Explicit):
    return use_abstract_mesh(AbstractMesh((size,), ("x",), (axis_type,), abstract_device=device))


def layer(**options):
    return functools.partial(jaxgemm.gemm, activation="gelu", **options)


def lowered(fn, platform, *args):
    return jax.jit(fn).trace(*(args or (A, B, C))).lower(lowering_platforms=(platform,)).as_text()


def test_explain_is_a_sequence_that_prints_as_a_table():
    def fn(a, b, c, *, fused):
        return jaxgemm.gemm(a, b, c, activation="relu" if fused else "softmax", backend="pallas") @ b.T

    ours, plain = plans = jaxgemm.explain(fn, A, B, C, fused=True)
    assert (ours.backend, ours.fused, plain.backend, plain.fused, plain.config) == (
        "pallas",
        True,
        "xla",
        False,
        None,
    )
    header, _, first, second = str(plans).splitlines()
    assert all(word in header for word in ("backend", "kernel", "config", "fused", "reason"))
    assert all(word in first for word in ("8192x3072x768", ours.kernel, ours.reason, str(ours.config)))
    assert "8192x768x3072" in second
    assert not jaxgemm.explain(fn, A, B, C, fused=False)[0].fused


def test_a_config_from_explain_implies_its_backend(kernels):
    (plan,) = jaxgemm.explain(layer(backend=kernels), A, B, C)
    (again,) = jaxgemm.explain(layer(config=plan.config), A, B, C)
    assert (again.backend, again.kernel, again.config) == (kernels, plan.kernel, plan.config)
    with on(TPU), pytest.raises(ValueError, match="backend"):
        jaxgemm.explain(layer(config=plan.config, backend="xla"), A, B, C)


def test_a_config_is_refused_on_another_kind_of_device():
    (plan,) = jaxgemm.explain(layer(backend="pallas"), A, B, C)
    with on(TPU), pytest.raises(ValueError, match=r"not a config for.*TPU"):
        jaxgemm.explain(layer(config=plan.config), A, B, C)


def test_the_default_is_never_the_interpreter():
    with jax.default_device(jax.devices("cpu")[0]):
        assert jaxgemm.explain(layer(), A, B, C)[0].backend != "pallas"


@needs_kernels
def test_hopper_gets_its_kernel_once_for_equal_layers():
    def layers(a, b, c):
        return [jaxgemm.gemm(a + i, b, c, activation=lambda x: jax.nn.gelu(x)) for i in range(3)]

    with on(HOPPER):
        assert {(plan.backend, plan.fused) for plan in jaxgemm.explain(layers, A, B, C)} == {("pallas", True)}
        text = lowered(layers, "cuda")
    assert text.count("custom_call @mosaic_gpu") == 1
    assert "dot_general" not in text


@pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize(
    ("device", "platform", "call"),
    [pytest.param(HOPPER, "cuda", "mosaic_gpu", marks=needs_kernels), (TPU, "tpu", "tpu_custom_call")],
    ids=["hopper", "tpu"],
)
def test_mosaic_kernels_lower_on_meshes(device, platform, call, axis_type, manual):
    fn = layer(backend="pallas")
    with on(device, 4, axis_type):
        a = A.update(sharding=NamedSharding(jax.sharding.get_abstract_mesh(), P("x")))
        if manual:
            fn = jax.shard_map(fn, in_specs=(P("x"), P(), P()), out_specs=P("x"))
        is_left_to_partitioner = axis_type == AxisType.Auto and not manual
        assert ("CustomSPMDPartitioning" if is_left_to_partitioner else call) in lowered(
            fn, platform, a, B, C
        )


@pytest.mark.parametrize("device", [AMPERE, TPU], ids=["ampere", "tpu"])
def test_the_default_is_xla_where_nothing_was_measured(device):
    with on(device):
        assert jaxgemm.explain(layer(), A, B, C)[0].backend == "xla"
        assert "dot_general" in lowered(layer(), "tpu" if device is TPU else "cuda")


def test_a_named_backend_refuses_and_a_preferred_one_gives_way():
    with on(AMPERE):
        with pytest.raises(UnsupportedError, match=r"A100.*xla"):
            lowered(layer(backend="pallas"), "cuda")
        (plan,) = jaxgemm.explain(jaxgemm.accelerate(jnp.matmul, backend="pallas"), A, B)
    assert plan.backend == "xla"
    assert "A100" in plan.reason


def test_an_export_for_several_platforms_gets_a_kernel_for_each():
    text = jax.export.export(jax.jit(layer(backend="pallas")), platforms=("cpu", "tpu"))(
        A, B, C
    ).mlir_module()
    assert "tpu_custom_call" in text
    assert "dot_general" in text


@pytest.mark.slow
def test_the_environment_names_a_preference_and_is_read_once():
    code = """
        import os, sys, jax, numpy as np, jaxgemm

        assert not {"flax", "jax.experimental.pallas.mosaic_gpu"} & set(sys.modules)
        jax.config.update("jax_num_cpu_devices", 3)  # refused once a JAX backend has started
        x, counts = np.ones((4, 4), "float32"), np.ones((4, 4), "int32")
        matmul = jaxgemm.matmul
        fn = lambda x: (matmul(x, x), matmul(counts, counts), matmul(x, x, backend="xla"))
        try:
            print(*(plan.backend for plan in jaxgemm.explain(fn, x)))
            os.environ["JAXGEMM_BACKEND"] = "xla"
            print(jaxgemm.explain(fn, x)[0].backend)
        except ValueError as error:
            print(error)
    """
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    assert run_python(code, env | {"JAXGEMM_BACKEND": "pallas"}).split() == ["pallas", "xla", "xla", "pallas"]
    assert "JAXGEMM_BACKEND is 'palas'" in run_python(code, env | {"JAXGEMM_BACKEND": "palas"})


def test_a_default_product_on_x86_touches_no_driver_and_no_variable():
    code = """
        import os, platform, sys, jax, numpy as np, jaxgemm

        platform.machine = lambda: "x86_64"
        x = jax.numpy.ones((512, 512))
        before = dict(os.environ)
        jaxgemm.matmul(x, x), jaxgemm.accelerate(jax.numpy.matmul)(x, x), jaxgemm.prepack(x)
        print(dict(os.environ) == before, "pyopencl" in sys.modules, "pocl" in open("/proc/self/maps").read())
    """
    assert run_python(code, os.environ | {"JAX_PLATFORMS": "cpu"}).split() == ["True", "False", "False"]


@needs_kernels
def test_a_kernel_that_does_not_lower_gives_way_to_xla(monkeypatch):
    def gone(*args, **kwargs):
        raise AttributeError("module has no attribute 'wgmma'")

    monkeypatch.setattr("jax.experimental.pallas.mosaic_gpu.wgmma", gone)
    a = A.update(shape=(8064, 768))  # that no other test has traced
    for fn in layer(), jaxgemm.accelerate(lambda a, b, c: jax.nn.gelu(a @ b + c)):
        with on(HOPPER):
            (plan,) = jaxgemm.explain(fn, a, B, C)
            with pytest.warns(UserWarning, match="does not lower"):
                assert "mosaic_gpu" not in lowered(fn, "cuda", a, B, C)
        assert plan.backend == "xla"
        assert "no attribute 'wgmma'" in plan.reason
    with on(HOPPER), pytest.raises(AttributeError):
        lowered(layer(backend="pallas"), "cuda", a, B, C)


@pytest.mark.parametrize(
    ("device", "platform"), [pytest.param(HOPPER, "cuda", marks=needs_kernels), (TPU, "tpu")]
)
def test_kernels_tell_xla_their_cost(device, platform):
    if device is HOPPER and jax.__version_info__ < (0, 12):
        pytest.skip("Mosaic GPU takes no estimate before JAX 0.12")
    with on(device):
        assert str(2 * 8192 * 3072 * 768) in lowered(layer(backend="pallas"), platform)
