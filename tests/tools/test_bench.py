import dataclasses
import json
import types

import jax
import jax.numpy as jnp
import pytest

from jaxgemm._tools import accuracy, timing
from jaxgemm._tools.bench import (
    attention,
    cases,
    jobs,
    libraries,
    loss,
    quantized,
    report,
    runner,
    suites,
    transformers,
)
from jaxgemm._tools.bench.shapes import SHAPE_SETS, Shape

SMALL = Shape(150, 33, 21)


def run(*work, rounds=0):
    return list(runner.run(work, jobs=2, rounds=rounds))


def failures(results):
    return {
        (r.case, name): part.failure for r in results for name, part in r.contenders.items() if part.failure
    }


def test_every_kind_of_case_agrees_with_float64():
    results = run(
        cases.product("", SMALL, "float32", transposes="TN", epilogue="bias+gelu", backend="xla"),
        cases.product("", SMALL, "bfloat16", transposes="NT", epilogue="bias+silu", backend="xla"),
        cases.product("", Shape(9, 140, 5, 6), "float16", transposes="TT", epilogue="relu(ab+0.5C)"),
        cases.mlp("", 130, 16, 140, "bfloat16", "xla"),
        quantized.weight_only("", Shape(3, 33, 64), "bfloat16", "int4", 32, backend="xla"),
        quantized.in_format("", Shape(3, 33, 64), "bfloat16", "nf4", 32, True, "xla"),
        quantized.both_operands("", SMALL, "bfloat16", "int8", None, backend="xla"),
        quantized.both_operands("", Shape(5, 64, 96), "bfloat16", "float8_e4m3fn", 32, backend="xla"),
        cases.addition("", 20, 48, "bfloat16", "xla"),
        cases.transposition("", 20, 48, "uint8", "xla", runs=False),
        cases.transposition("", 20, 48, "bfloat16", "xla", runs=True),
    )
    assert failures(results) == {}
    assert all(result.ours.error < 0.01 for result in results)


TINY = transformers.Llama("", 1, 128, 128, 16, 300)
WHOLE_JOBS = {
    "training": lambda: jobs.training(transformers.gpt2(1, 64, 99, (2, 8)), "xla", is_inside=True),
    "images": lambda: jobs.forward(transformers.vit(1, 64, 2, 2), "xla"),
    "a loop": lambda: jobs.generation(TINY._replace(is_stacked=True), 2, 5, 16, "xla", tokens=3),
    "a step": lambda: jobs.generation(TINY, 2, 5, 16, "xla", tokens=1, in_int4=True),
    "attention": lambda: attention.case(attention.Layer(1, 9, 2, 1, 8, True), "xla", with_gradients=True),
    "a loss": lambda: loss.case(300, 16, 200, "xla", with_gradients=True),
    "a cache": lambda: attention.over_a_cache(2, 3, 5, 16, "xla"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WHOLE_JOBS)
@pytest.mark.sampled(2)
def test_the_transformers_cases_agree_with_float64(name):
    assert failures(run(WHOLE_JOBS[name](), rounds=1)) == {}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y.at[-1, -1].add(0.5),
        lambda y: y.at[0, 0].set(jnp.nan),
        lambda y: y[:-1],
        lambda y: y.no_such,
    ],
    ids=["corner", "nan", "shape", "exception"],
)
def test_a_failing_case_is_reported_untimed_and_spares_the_others(spoil):
    good = cases.product("", SMALL, "float32", backend="xla")
    bad = dataclasses.replace(good, name="bad", ours=lambda a, b: spoil(a @ b))
    first, second = run(bad, good, rounds=1)
    assert list(failures([first, second])) == [("bad", "jaxgemm")]
    assert first.ours.seconds is None
    assert second.ratios["XLA"] == second.contenders["XLA"].seconds / second.ours.seconds
    assert "FAILED" in report.as_tables([first, second])
    json.dumps(report.as_json([first, second]), allow_nan=False)


def test_a_missing_bias_is_noticed_even_in_bfloat16():
    case = cases.product("", Shape(64, 64, 4096), "bfloat16", epilogue="bias+gelu")
    (result,) = run(dataclasses.replace(case, ours=lambda a, b, c: jax.nn.gelu(a @ b), xla=None))
    assert "wrong result" in result.ours.failure


def test_a_case_beyond_memory_is_refused_before_anything_is_allocated():
    (result,) = run(cases.product("", Shape(10**6, 10**6, 1), "float32"))
    assert "GB" in result.ours.failure


def test_opencl_kernels_report_their_own_time(opencl):
    peers = {"jaxgemm": libraries.opencl_kernels}
    case = cases.product("", SMALL, "float32", backend="opencl", libraries=peers)
    (result,) = run(dataclasses.replace(case, xla=None, timer=timing.reported_time), rounds=1)
    assert failures([result]) == {}
    assert result.ours.seconds > 0


def test_geometric_means():
    def result(ours, theirs):
        parts = {"jaxgemm": runner.Measurement(ours), "XLA": runner.Measurement(theirs)}
        return runner.Result("", "", 1, 1, contenders=parts)

    assert runner.geometric_means([result(1, 8), result(2, 1), result(None, 1)]) == {"XLA": pytest.approx(2)}


def test_rivals_take_turns_in_rotating_order():
    order = []
    calls = {name: lambda name=name: order.append(name) or len(order) for name in "ab"}
    assert timing.race(calls, lambda call: [call()], rounds=3) == {"a": 4, "b": 3}
    assert "".join(order) == "abbaab"


@pytest.mark.parametrize(("busy_glances", "glances"), [(0, 1), (7, 8), (1000, 40)])
def test_a_turn_waits_for_spinning_threads_but_not_for_ever(monkeypatch, busy_glances, glances):
    slept = []
    clock = types.SimpleNamespace(sleep=slept.append, process_time=lambda: sum(slept[:busy_glances]))
    monkeypatch.setattr(timing, "time", clock)
    timing.wait_for_quiet()
    assert len(slept) == glances


def test_the_profiler_sums_the_kernels_of_each_untraced_call(monkeypatch):
    from jax.experimental.mosaic.gpu import profiler

    launches = []
    cupti = types.SimpleNamespace(_cupti_init=launches.clear, _cupti_get_timings=lambda finalize: launches)
    monkeypatch.setattr(profiler, "mosaic_gpu_lib", types.SimpleNamespace(_mosaic_gpu_ext=cupti))
    assert timing.cuda_kernel_time(lambda: launches.extend([("pad", 1.0), ("gemm", 3.0)])) == [0.004] * 5


def test_suites_hold_what_they_promise(opencl):
    options = suites.Options("xla")
    sizes = {name: len(list(suite.cases(options))) for name, suite in suites.SUITES.items()}
    assert all(sizes.values())
    assert (sizes["dense"], sizes["fused"], sizes["sweep"], sizes["googlenet"]) == (20, 30, 48, 43)
    assert (sizes["varied"], sizes["misaligned"]) == (82, 48)
    assert [case.name for case in suites.SUITES["sweep"].cases(options)] == [
        case.name for case in suites.SUITES["sweep"].cases(options)
    ]
    assert set(SHAPE_SETS) <= set(suites.SUITES)


def test_samples_include_both_edges():
    assert {0, 4094} <= set(accuracy.sample(4095))
