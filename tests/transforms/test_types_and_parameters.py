"""What JAX's own rules say of types, indices and parameters holds under `accelerate` too."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, lowered_for, on_abstract
from jax import lax
from jax.experimental import compute_on
from jax.experimental.xla_metadata import set_xla_metadata
from oracle import assert_close, normal, wide
from problems import needs_kernels

import jaxgemm
from jaxgemm import accelerate, explain, quantize
from jaxgemm._core import target
from jaxgemm._jax import internals

X, W = normal((4, 16), (16, 16))
FLOATS = "float32", "bfloat16", "float16"
NUMBERS = ((1,), (0,)), ((), ())
LARGE = jax.ShapeDtypeStruct((4096, 1024), "bfloat16"), jax.ShapeDtypeStruct((1024, 4096), "bfloat16")


def telling(dtype):
    """Values that a narrower type would round."""
    if dtype == "bool":
        return X > 0
    is_float = jnp.issubdtype(jnp.dtype(dtype), jnp.floating)
    return (X if is_float else np.abs(X) / 4 * min(jnp.iinfo(dtype).max, 40_001)).astype(jnp.dtype(dtype))


@pytest.mark.parametrize("other", [*FLOATS, "int32", "int16", "int8", "uint8", "int4", "uint4", "bool"])
@pytest.mark.parametrize("name", ["xla", "pallas"])
@pytest.mark.sampled(3)
def test_unlike_operands_are_cast_to_the_results_type(name, other):
    for own, out in itertools.product(FLOATS, FLOATS):
        if own == other:
            continue
        a, b = telling(other), (W / 64).astype(jnp.dtype(own))
        exact = wide(a.astype(jnp.dtype(out))) @ wide(b.astype(jnp.dtype(out)))
        fast = accelerate(lambda a, b, out=out: lax.dot_general(a, b, NUMBERS, None, out), backend=name)
        for result in (
            fast(a, b),
            jaxgemm.dot_general(b, a, (((0,), (1,)), ((), ())), None, out, backend=name).T,
        ):
            assert result.dtype == out
            assert_close(result, exact)


def test_gemm_does_not_narrow_integers_for_a_wider_result(backend):
    counts, w = np.full((4, 16), 70_001, "int32"), np.ones((16, 8), "float16")
    assert (jaxgemm.gemm(counts, w, out_dtype="float32", backend=backend) == 16 * 70_001).all()


def test_f64_within_a_function_stays_f64(backend):
    def fn(x, w):
        with jax.enable_x64(True):
            y, identity = jnp.tanh(x @ w).astype("float64") + 1e9, jnp.eye(16, dtype="float64")
            y = lax.scan(lambda y, _: (y @ identity, None), y @ identity, length=2)[0]
            return (jaxgemm.gemm(y, identity, backend=backend) - 1e9).astype("float32")

    with jax.default_device(jax.devices("cpu")[0]):
        for f in fn, accelerate(fn, backend=backend):
            assert_close(jax.jit(f)(X, W), np.tanh(wide(X) @ W))


@pytest.mark.parametrize("index", [np.uint8(200), np.int8(120), np.int16(299), np.uint32(2**32 - 1)])
def test_an_index_of_any_type_picks_its_own_expert(index):
    def fn(experts, index):
        return X @ lax.dynamic_index_in_dim(experts, index, keepdims=False, allow_negative_indices=False)

    floats = normal((300, 16, 8))
    for experts in floats, quantize(floats, "int8"):
        expected = wide(X) @ wide(experts)[min(int(index), 299)]
        assert_close(jax.jit(accelerate(fn, backend="pallas"))(experts, index), expected)


def test_a_step_with_an_unknown_parameter_is_not_fused():
    def epilogue(step):
        return explain(accelerate(lambda x, w: step(x @ w), backend="pallas"), X, W)[0].epilogue

    def annotated(y):
        with set_xla_metadata(group="first"):
            return lax.exp(y)

    assert epilogue(lax.exp) == "exp"
    assert epilogue(lambda y: lax.exp(y, accuracy=lax.AccuracyMode.HIGHEST)) == ""
    assert epilogue(lambda y: lax.tanh(y, accuracy=lax.Tolerance(atol=1e-7))) == ""
    assert epilogue(annotated) == ""


@pytest.mark.skipif(not internals.HAS_REDUCTION_ORDER, reason="reduction_order needs JAX 0.12")
def test_no_region_takes_a_sum_in_a_fixed_order(opencl):
    fast = accelerate(lambda x, w: lax.reduce_sum(x @ w, (1,), reduction_order="linear"), backend=opencl)
    assert not explain(fast, X, W).regions


@needs_kernels
@pytest.mark.parametrize(
    "fn",
    [accelerate(lambda x, w: jax.nn.gelu(x @ w)), lambda x, w: jaxgemm.gemm(x, w, activation="gelu")],
    ids=["accelerate", "gemm"],
)
def test_no_gpu_kernel_runs_in_a_host_computation(fn):
    offload = getattr(compute_on, "compute_on2", compute_on.compute_on)  # its name before JAX 0.12
    on_host = offload(fn, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
    assert "mosaic_gpu" not in lowered_for(H100, on_host, *LARGE)
    with on_abstract(H100):
        assert [plan.backend for plan in explain(on_host, *LARGE)] == ["xla"]


def test_a_plan_is_for_the_card_that_the_computation_runs_on(monkeypatch):
    first, second, *_ = jax.devices("cpu")
    planned, plan = [], jaxgemm._dispatch.planner.plan
    monkeypatch.setattr("jax._src.dispatch.prim_requires_devices_during_lowering", asking := set())
    monkeypatch.setattr(internals, "_needing_devices", asking)
    monkeypatch.setattr(internals, "local_device_kinds", lambda: {"card 0", "card 1"})
    monkeypatch.setattr(target, "_describe", lambda device, _: target.Target("cpu", f"card {device.id}"))
    monkeypatch.setattr(
        jaxgemm._dispatch.planner,
        "plan",
        lambda *args, **kw: planned.append(args[2].kind) or plan(*args, **kw),
    )
    fast = jax.jit(accelerate(lambda x, w: jnp.tanh(x @ w)))
    for device in first, second:
        planned.clear()
        fast(*jax.device_put((X, W), device))
        assert set(planned) == {f"card {device.id}"}


def test_ragged_dot_takes_out_sharding(backend):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        args = jnp.asarray(X), jnp.stack([W, -W]), jnp.array([1, 3])
        result = jaxgemm.ragged_dot(*args, out_sharding=jax.P("x", None), backend=backend)
        assert jax.typeof(result) == jax.typeof(lax.ragged_dot(*args, out_sharding=jax.P("x", None)))
    assert_close(result, wide(X) @ W * [[1], [-1], [-1], [-1]])
