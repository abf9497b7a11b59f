"""Whole networks on OpenCL: what crosses to the device, what stays there, and what happens on a fault."""

import dataclasses
import functools
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pyopencl as cl
import pytest
from inspection import is_freed
from jax import lax
from oracle import assert_close, convolve, normal, wide
from problems import needs_regions

import jaxgemm
from jaxgemm._backends.opencl.choice import prices
from jaxgemm._backends.opencl.runtime.memory import Staging
from jaxgemm._backends.opencl.runtime.runtime import open_runtime
from jaxgemm._backends.opencl.runtime.session import Session
from jaxgemm._dispatch import records
from jaxgemm._tools.bench import models, networks

pytestmark = needs_regions
X, W, V = (x / 4 for x in normal((8, 32), (32, 32), (32, 32)))
IMAGE, FILTERS = normal((1, 4, 6, 6), (8, 4, 3, 3))
on_opencl = functools.partial(jaxgemm.accelerate, backend="opencl")


def mlp(x, w=W, v=V):
    y = x @ w
    return (y - y.mean(-1, keepdims=True)) @ v


EXPECTED = mlp(wide(X), wide(W), wide(V))


@pytest.fixture
def traffic(monkeypatch):
    """The jobs that have run, and the sizes of the arrays that were copied."""
    jobs, copies = [], []

    def note(cls, name, record):
        original = getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda self, *args: (record(*args), original(self, *args))[1])

    note(Session, "run", lambda job, _: jobs.append(weakref.ref(job)))
    note(Staging, "upload", lambda _, rows, pitch: copies.append(rows.nbytes))
    note(Staging, "download", lambda _, out: copies.append(out.nbytes))
    return jobs, copies


def check_case(case, traffic):
    """Right, and `explain` tells the truth about a second call. Returns its totals."""
    inputs, fast = [x.make(seed) for seed, x in enumerate(case.operands)], jax.jit(case.ours)
    assert case.check(inputs, jax.device_get(fast(*inputs))).worst < 1e-5
    for record in traffic:
        record.clear()
    jax.block_until_ready(fast(*inputs))
    totals = jaxgemm.explain(case.ours, *inputs).totals
    assert (totals.callbacks, totals.bytes_copied) == (len(traffic[0]), sum(traffic[1]))
    return totals


@pytest.mark.parametrize("asked", [None, "opencl"])
@pytest.mark.parametrize("name", ["ResNet-18", "MobileNet v2", "MiniLM, 1 x 12 tokens"])
@pytest.mark.slow
def test_a_mali_takes_a_whole_network_in_one_trip(emulation, name, asked):
    (case,) = (case for case in models.cases(asked) if case.name == name)
    totals = case.plans().totals
    assert (totals.callbacks, totals.kernel_flops) == (1, totals.flops)
    assert totals.bytes_copied == 4 * (224 * 224 * 3 + 1000) or name.startswith("MiniLM")


@pytest.mark.parametrize(("stacked", "quantized"), [(False, False), (True, False), (True, True)])
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_a_small_cache_crosses_to_a_mali_and_the_weights_stay_there(emulation, traffic, stacked, quantized):
    sizes = networks.Decoder(layers=3, width=64, hidden=96, heads=4, key_heads=2, vocabulary=128, context=200)
    totals = check_case(models.decoder("", sizes, stacked, quantized, "opencl"), traffic)
    assert totals.callbacks == 1
    assert totals.bytes_copied < 2 * 4 * np.prod(sizes.cache_shape) + 8000


@pytest.mark.parametrize(
    ("context", "imports", "callbacks"), [(1024, False, 1), (32768, False, 5), (32768, True, 1)]
)
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.slow
def test_prices_decide_where_a_malis_cache_lives(
    emulation, monkeypatch, context, imports, callbacks, stacked
):
    runtime = open_runtime()
    monkeypatch.setattr(
        runtime, "description", dataclasses.replace(runtime.description, imports_memory=imports)
    )
    sizes = networks.Decoder(layers=4, key_heads=9, vocabulary=128, context=context)
    params, cache = (
        sizes.parameters(networks.draw, stacked),
        jax.ShapeDtypeStruct(sizes.cache_shape, "float32"),
    )
    plans = jaxgemm.explain(on_opencl(functools.partial(sizes.step, params)), np.int32(0), cache, cache)
    assert plans.totals.callbacks == callbacks
    assert ("attention" in {x.kernel for x in plans}) == (callbacks == 1)


def test_a_region_takes_only_its_own_layer_of_a_stacked_cache(emulation, traffic):
    def layers(x, w, cache):
        for keys in (cache[i] for i in range(3)):
            x = jnp.sort(jax.nn.softmax(x @ w @ keys.T) @ keys @ w)  # which ends a region
        return x

    x, w, cache = (y / 4 for y in normal((9, 16), (16, 16), (3, 50, 16)))
    fast = jax.jit(on_opencl(layers))
    with jax.enable_x64(True):
        expected = layers(*map(wide, (x, w, cache)))
    assert_close(fast(x, w, cache), expected)
    traffic[1].clear()
    fast(x, w, cache).block_until_ready()
    assert sum(traffic[1]) == jaxgemm.explain(fast, x, w, cache).totals.bytes_copied < 3 * cache.nbytes
    assert cache[0].nbytes in traffic[1]


@pytest.mark.slow
def test_a_flax_network_with_batch_norms_pools_and_every_kind_of_convolution(opencl):
    nn = pytest.importorskip("flax.linen")

    @nn.compact
    def forward(_, x):
        x = nn.max_pool(nn.relu(nn.BatchNorm(True)(nn.Conv(8, (5, 5), 2)(x))), (3, 3), (2, 2), "SAME")
        x += nn.Conv(8, (3, 3), feature_group_count=2)(nn.relu6(nn.Conv(8, (3, 3), feature_group_count=8)(x)))
        return nn.Dense(5)(nn.ConvTranspose(4, (3, 3), (2, 2))(x).mean((1, 2)))

    network, x = type("Network", (nn.Module,), {"__call__": forward})(), normal((2, 14, 14, 3))
    shapes = jax.eval_shape(network.init, jax.random.key(0), x)
    params = jax.tree.map(lambda like: np.abs(normal(like.shape)) / 4, shapes)
    plans = jaxgemm.explain(fast := on_opencl(functools.partial(network.apply, params)), x)
    assert [plan.kernel for plan in plans[:4]] == ["patches", "depthwise", "patches", "patches"]
    assert [(x.products, x.ended_by) for x in plans.regions] == [(range(5), "the function's results")]
    with jax.enable_x64(True):
        expected = jax.jit(network.apply)(*jax.tree.map(wide, (params, x)))
    assert_close(jax.jit(fast)(x), expected)


def test_explain_names_the_step_that_ends_a_region_and_counts_trips(opencl):
    def step(x, _):
        return mlp(jnp.sort(mlp(x))), None

    plans = jaxgemm.explain(on_opencl(lambda x: lax.scan(step, x, length=5)[0]), X)
    assert [plan.reason for plan in plans] == ["in region 1"] * 2 + ["in region 2"] * 2
    assert plans.regions[0].ended_by.startswith("sort, ")
    assert plans.regions[0].ended_by in repr(plans)
    assert plans.totals[:3] == (20 * 2 * 8 * 32 * 32,) * 2 + (10,)


@pytest.mark.slow
def test_by_default_a_cpu_forms_a_region_only_where_it_should_win(opencl_on_cpu):
    assert not jaxgemm.explain(jaxgemm.accelerate(mlp), X).regions
    (case,) = (case for case in models.cases(None) if case.name == "MobileNet v2")
    assert len(case.plans().regions) == 1


def test_filters_that_are_arguments_gain_on_a_cpu_too(opencl_on_cpu):

    def network(filters, x):
        for w in filters:
            x = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            x = jax.nn.relu(x)
        return x

    w, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((3, 3, 256, 256), (1, 28, 28, 256)))
    assert len(jaxgemm.explain(jaxgemm.accelerate(network), [w] * 4, x).regions) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda w: lambda x: on_opencl(lambda x: mlp(x, w.T.T * 1))(x),
        lambda w: lambda x: on_opencl(mlp)(x, w),
        lambda w: on_opencl(
            lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (1, mlp(s[1], w)), (0, x))[1]
        ),
        lambda w: on_opencl(jax.jit(lambda x: lax.cond(x[0, 0] < 99, lambda x: mlp(x, w), jnp.sin, x))),
    ],
    ids=["closed over", "a concrete argument", "in a loop", "in a branch"],
)
def test_known_weights_are_uploaded_once_never_go_stale_and_die_with_the_function(emulation, traffic, call):
    (jobs, copies), w = traffic, W.copy()
    fast = jax.jit(call(w))
    fast(X).block_until_ready()
    copies.clear()
    w[:] = 0
    assert_close(fast(X), EXPECTED)
    assert copies == [X.nbytes] * 2
    del fast
    assert is_freed(lambda: any(job() for job in jobs))


def test_a_new_shape_of_the_input_shares_the_weights_and_other_weights_do_not(emulation, traffic):
    (_, copies), half = traffic, X[: len(X) // 2 + 1]
    fast, other = (jax.jit(on_opencl(lambda x, w=w: mlp(x, w * 1))) for w in (W, -W))
    fast(X).block_until_ready()
    copies.clear()
    assert_close(fast(half), EXPECTED[: len(half)])
    assert copies == [half.nbytes] * 2
    assert_close(other(half), mlp(half, -W))


def test_a_closed_over_reference_is_no_constant(opencl):
    scale = jax.new_ref(jnp.float32(1))
    fast = jax.jit(on_opencl(jax.jit(lambda x: mlp(x) * scale[...])))
    for value in 1, 3:
        scale[...] = jnp.float32(value)
        assert_close(fast(X), value * EXPECTED)


def test_packed_arguments_stay_on_the_device(emulation, traffic):
    arguments = X, *(jaxgemm.prepack(w, backend="opencl") for w in (W, V))
    fast = jax.jit(on_opencl(mlp))
    fast(*arguments).block_until_ready()
    traffic[1].clear()
    assert_close(fast(*arguments), EXPECTED)
    assert traffic[1] == [X.nbytes] * 2
    assert jaxgemm.explain(fast, *arguments).totals[2:] == (1, 2 * X.nbytes)


def test_transformations_and_threads(opencl):
    fast, xs = on_opencl(mlp), np.stack([X, -2 * X])
    assert_close(jax.jit(jax.vmap(fast))(xs), np.stack([EXPECTED, -2 * EXPECTED]))
    gradient = jax.jit(jax.grad(lambda x: (fast(x) * X).sum()))(X)
    assert_close(gradient, mlp(wide(X), wide(V).T, wide(W).T))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(jax.jit(fast), [X * i for i in range(40)]))
    assert_close(np.stack(results), np.stack([EXPECTED * i for i in range(40)]))


def test_a_driver_error_and_ctrl_c_leave_a_region_usable(emulation, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    fast, enqueue = jax.jit(on_opencl(mlp)), cl.enqueue_nd_range_kernel
    fast(X).block_until_ready()

    signals = [signal.SIGINT]

    def interrupted(*args):
        while signals:
            os.kill(os.getpid(), signals.pop())
        return enqueue(*args)

    def refused(queue, kernel, *_):
        return enqueue(queue, kernel, (3,), (2,))

    for fault, error in (interrupted, KeyboardInterrupt), (refused, (jax.errors.JaxRuntimeError, ValueError)):
        with monkeypatch.context() as patch:
            patch.setattr(open_runtime(), "failure", "")
            patch.setattr(cl, "enqueue_nd_range_kernel", fault)
            with pytest.raises(error):
                assert_close(fast(X), EXPECTED)
        assert_close(fast(X), EXPECTED)


def test_a_thousand_calls_allocate_nothing(emulation, monkeypatch):
    fast = jax.jit(on_opencl(mlp))
    fast(X).block_until_ready()
    monkeypatch.delattr(Staging, "allocate")
    results = [fast(X) for _ in range(1000)]
    assert_close(results[-1], EXPECTED)


def test_a_region_that_does_not_fit_is_refused_by_name(emulation, monkeypatch):
    runtime = open_runtime()
    monkeypatch.setattr(runtime, "description", dataclasses.replace(runtime.description, global_memory=9000))
    plans = jaxgemm.explain(on_opencl(mlp), X)
    assert not plans.regions
    assert "CL_DEVICE_GLOBAL_MEM_SIZE" in plans[0].reason
    assert_close(jax.jit(on_opencl(mlp))(X), EXPECTED)


def test_f16_accumulation_are_taken_for_f16_products_alone(opencl):
    for dtype in "float16", "float32":
        fast = jaxgemm.accelerate(jnp.matmul, backend="opencl", acc_dtype="float16")
        (plan,) = jaxgemm.explain(fast, X.astype(dtype), W.astype(dtype))
        assert plan._problem.f16_accumulation == (dtype == "float16")
    with pytest.raises(ValueError, match="acc_dtype must be None, float32 or float16"):
        jaxgemm.accelerate(mlp, acc_dtype="bfloat16")


@pytest.mark.slow
def test_a_convolution_outside_jit_and_with_quantized_filters(opencl, traffic):
    filters = jaxgemm.quantize(FILTERS.reshape(8, -1), "int8", block=(1, None))
    conv = functools.partial(
        jaxgemm.conv_general_dilated, window_strides=(1, 2), padding="VALID", backend="opencl"
    )
    assert_close(conv(IMAGE, FILTERS), convolve(IMAGE, FILTERS, (1, 2), [(0, 0)] * 2))
    assert len(traffic[0]) == 1
    layer = on_opencl(lambda x, w: conv(x, w.reshape(FILTERS.shape)))
    expected = convolve(IMAGE, filters.dequantize().reshape(FILTERS.shape), (1, 2), [(0, 0)] * 2)
    assert_close(
        [jax.jit(layer)(IMAGE, filters), jax.jit(lambda x: layer(x, filters))(IMAGE)], [expected] * 2
    )


def test_convolutions_that_no_kernel_takes_stay_as_they_are_or_are_refused(opencl):
    def plain(x, w):
        return jax.nn.relu(lax.conv(x, w, (1, 1), "SAME"))

    for backend, dtype, reason in (
        ("pallas", "float32", "no kernels for convolutions"),
        ("opencl", "int8", "int8"),
    ):
        arrays = IMAGE.astype(dtype), FILTERS.astype(dtype)
        (plan,) = jaxgemm.explain(fast := jaxgemm.accelerate(plain, backend=backend), *arrays)
        assert (plan.backend, reason in plan.reason) == ("xla", True)
        np.testing.assert_array_equal(jax.jit(fast)(*arrays), plain(*arrays))
        with pytest.raises(jaxgemm.UnsupportedError, match=reason):
            jaxgemm.conv_general_dilated(*arrays, (1, 1), "SAME", backend=backend)


@pytest.mark.parametrize(("winner", "count"), [("all", 1), ("estimated", 0)])
def test_tune_races_whole_regions_and_its_record_steers_the_default(
    opencl, monkeypatch, tmp_path, winner, count
):
    def race(calls, *_, **__):
        assert_close(*(call() for call in calls.values()))
        return {choice: 1 + (choice != winner) for choice in calls}

    monkeypatch.setenv("JAXGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("jaxgemm._tools.tuning.tune.run_searches", lambda *_: None)
    monkeypatch.setattr("jaxgemm._tools.timing.race", race)
    records.forget()
    try:
        assert len(jaxgemm.tune(jaxgemm.accelerate(mlp), X).regions) == count
        records.forget()
        assert len(jaxgemm.explain(jaxgemm.accelerate(mlp), X).regions) == count
        assert not jaxgemm.explain(jaxgemm.accelerate(mlp), X[:5]).regions
    finally:
        records.forget()


def test_only_a_stack_of_weights_is_unrolled(opencl):
    stack = normal((6, 32, 32))

    def sgd(w, x):
        return w - jax.grad(lambda w: jnp.square(jnp.tanh(x @ w) @ w).mean())(w), None

    def count(step, stack):
        return len(jaxgemm.explain(on_opencl(lambda start: lax.scan(step, start, stack)[0]), stack[0]))

    assert count(lambda x, w: (jnp.tanh(x @ w), None), stack) == 6
    assert count(lambda x, w: (jnp.tanh(x @ w), None), np.tile(stack, (50, 1, 1))) == 1
    assert count(lambda total, x: (total + jnp.tanh(x @ stack[0]), None), stack) == 1
    assert count(sgd, stack) == 5


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_cpu_with_bf16_instructions_keeps_bf16_products(opencl, monkeypatch, has_bf16):
    monkeypatch.setattr(prices, "_xla_multiplies_bf16", lambda: has_bf16)
    up, down, x = normal((384, 1536), (1536, 384), (64, 384), dtype="bfloat16")
    with jax.default_device(jax.devices("cpu")[0]):
        plans = jaxgemm.explain(jaxgemm.accelerate(lambda x: jax.nn.relu(x @ up) @ down), x)
    assert {plan.backend for plan in plans} == {"xla" if has_bf16 else "opencl"}
