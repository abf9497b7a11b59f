"""The search runs on a scripted backend and clock, so that no outcome depends on this machine's speed."""

import dataclasses
import itertools
import json
import types
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import problems
import pytest
from oracle import normal

import jaxgemm
from jaxgemm import OpenCLConfig
from jaxgemm._backends.opencl.backend import OpenCLBackend
from jaxgemm._core.backend import Choice
from jaxgemm._dispatch import audit, registry
from jaxgemm._tools import timing
from jaxgemm._tools.bench.shapes import Shape
from jaxgemm._tools.tuning import search as search_module
from jaxgemm._tools.tuning import tune as tune_module
from jaxgemm._tools.tuning.search import Search
from jaxgemm._tools.tuning.tune import run_searches, searches_for
from jaxgemm._tools.tuning.workload import Workload

PROBLEM = Shape(16, 16, 16).as_product("float32")


@dataclasses.dataclass(frozen=True)
class Script:
    seconds: float
    fault: str = ""


@dataclasses.dataclass(frozen=True)
class Scripted:
    """Multiplies with XLA. The first script is the default."""

    scripts: tuple[Script, ...]
    name: str = "pallas"
    device = "scripted"
    config_type = Script

    def choose(self, problem, config=None):
        if config and config.fault == "refused":
            raise ValueError("does not fit")
        return Choice("scripted", config or self.scripts[0])

    def candidates(self, problem):
        return self.scripts

    def launch(self, problem, config, *arguments):
        if config.fault == "build":
            raise RuntimeError("build failed")
        (result,) = registry.open_backend("xla").launch(problem, None, *arguments)
        if config.fault == "wrong" or (config.fault == "ragged" and problem.m % 8):
            result = result.at[-1, -1].add(0.1)
        return [result.at[0, 0].set(jnp.nan) if config.fault == "nan" else result]


@pytest.fixture
def clock(monkeypatch, records):
    """Time passes only while a script is being timed."""
    clock = types.SimpleNamespace(now=0.0)
    build = Workload.build

    def build_with_script(workload, backend, config):
        build(workload, backend, config)
        return config

    def timer(script):
        if script.fault == "interrupt":
            raise KeyboardInterrupt
        clock.now += script.seconds
        return [script.seconds]

    monkeypatch.setattr(Workload, "build", build_with_script)
    monkeypatch.setattr(timing, "default_timer", lambda through_host: timer)
    monkeypatch.setattr(search_module, "_JOBS", 2)  # otherwise a batch grows with the cores
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    for module in search_module, tune_module:
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def searched(*backends, budget_s=1e4):
    search = Search(PROBLEM, backends, contest=len(backends) > 1)
    run_searches([search], budget_s)
    return search


def stored(records):
    return [
        (r["backend"], r["config"]["seconds"], bool(r["fastest_on"]))
        for r in json.loads(records.read_text())["records"]
    ]


def test_the_fastest_candidate_that_is_right_wins(clock, records):
    faulty = [Script(0.1, fault) for fault in ("wrong", "nan", "ragged", "build", "refused")]
    search = searched(Scripted((Script(1), *faulty, Script(0.5), Script(50), Script(0.7))))
    assert search.winner.config == Script(0.5)
    assert stored(records) == [("pallas", 0.5, False)]
    assert clock.now < 100  # the slow one had a single sampling


def test_the_default_stays_unless_it_is_clearly_beaten(clock):
    assert searched(Scripted((Script(1), Script(0.99), Script(2)))).winner.config == Script(1)


def test_backends_compete(clock, records):
    searched(Scripted((Script(1), Script(0.8))), Scripted((Script(2), Script(0.5)), name="opencl"))
    assert stored(records) == [("pallas", 0.8, False), ("opencl", 0.5, True)]


def test_another_backends_default_is_checked_at_a_ragged_size_too(clock):
    search = searched(Scripted((Script(1),)), Scripted((Script(0.1, "ragged"),), name="opencl"))
    assert search.winner == search.default


def test_the_budget_is_kept_and_shared(clock, capsys):
    backend = Scripted(tuple(Script(1 + index / 100) for index in range(500)))
    searches = [Search(dataclasses.replace(PROBLEM, k=k), [backend], contest=False) for k in (16, 32)]
    run_searches(searches, budget_s=30)
    assert clock.now <= 30
    assert all(search.tried > 2 for search in searches)
    assert "100%" in capsys.readouterr().err


def test_no_budget_tunes_nothing_and_says_so(clock, records):
    with pytest.warns(UserWarning, match="1 of 1 products were not tuned"):
        searched(Scripted((Script(1),)), budget_s=0)
    assert not records.exists()


def test_ctrl_c_keeps_what_was_found(clock, records):
    with pytest.raises(KeyboardInterrupt):
        searched(Scripted((Script(1), Script(0.5), Script(0.1, "interrupt"))))
    assert stored(records) == [("pallas", 0.5, False)]


@pytest.mark.parametrize("activation", [jnp.sign, jnp.log, jnp.exp, "gelu"])
def test_rounding_is_not_mistaken_for_a_wrong_result(activation):
    shapes = [jax.ShapeDtypeStruct(shape, "float16") for shape in [(40, 300), (300, 50), (50,)]]
    (plan,) = jaxgemm.explain(jaxgemm.gemm, *shapes, activation=activation, alpha=2.0, backend="xla")
    result = Workload(plan._problem).build(registry.open_backend("xla"), None)()
    assert result.shape == (40, 50)


def test_each_product_with_a_choice_is_searched_once():
    pinned = OpenCLConfig("native", m0=1, n0=1, k0=1)

    def model(x, w):
        y = jaxgemm.gemm(jaxgemm.gemm(x, w), w)
        return jaxgemm.gemm(jaxgemm.gemm(y, w, backend="xla"), w, config=pinned) @ w

    (search,) = searches_for(jaxgemm.explain(model, jnp.ones((4, 8)), jnp.ones((8, 8))))
    assert search.contest
    assert not any(backend.name == "pallas" for backend in search.defaults)


@pytest.mark.parametrize("budget_s", [-1, float("nan"), float("inf"), "10", None])
def test_a_bad_budget_is_refused(budget_s):
    with pytest.raises((ValueError, TypeError), match="budget_s"):
        jaxgemm.tune(jnp.sin, 1.0, budget_s=budget_s)


def test_call_tune_call(opencl, records, monkeypatch):
    config, used = OpenCLConfig("native", m0=2, n0=4, k0=2), []
    gemm = OpenCLBackend.launch

    def spy(backend, problem, config, *operands):
        used.append(config)
        return gemm(backend, problem, config, *operands)

    monkeypatch.setattr(OpenCLBackend, "launch", spy)
    monkeypatch.setattr(OpenCLBackend, "candidates", lambda *_: [config])
    monkeypatch.setattr(timing, "wall_time", lambda call, span_s: [1e-9])
    monkeypatch.setattr(
        timing, "race", lambda calls, *_: {c: 1e-6 if c.config == config else 1e-3 for c in calls}
    )
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((12, 20), np.float32), rng.standard_normal((20, 28), np.float32)
    layer = jax.jit(lambda a, b: jaxgemm.gemm(a, b, backend="opencl"))

    before = layer(a, b)
    assert config not in used
    (plan,) = jaxgemm.tune(layer, a, b)
    assert plan.config == config
    assert "tuning record" in jaxgemm.explain(layer, a, b)[0].reason
    used.clear()
    np.testing.assert_allclose(layer(a, b), before, atol=1e-4)
    assert used == [config]


def test_pallas_packed_weights_and_static_arguments(opencl, records, monkeypatch):
    def model(x, packed, w, transposed):
        hidden = jaxgemm.gemm(x, packed, backend="opencl")
        return jaxgemm.gemm(hidden, w, transpose_b=bool(transposed), backend="pallas")

    for name in "opencl", "pallas":
        kind = type(registry.open_backend(name))
        monkeypatch.setattr(kind, "candidates", lambda *args, offer=kind.candidates: list(offer(*args))[:2])
    w = jnp.ones((128, 128))
    plans = jaxgemm.tune(model, jnp.ones((16, 128)), jaxgemm.prepack(w, backend="opencl"), w, True)
    assert [(plan.backend, "tuning record" in plan.reason) for plan in plans] == [
        ("opencl", True),
        ("pallas", True),
    ]


@pytest.mark.slow
def test_a_quantized_product_is_tuned_apart_from_its_float_twin(opencl, records):
    x, w = np.ones((2, 64), "float32"), np.ones((64, 24), "float32")
    weights = jaxgemm.quantize(w, "int4", block=(32, 1))
    (plan,) = jaxgemm.tune(lambda x, w: jaxgemm.matmul(x, w, backend="opencl"), x, weights, budget_s=3)
    assert plan.kernel.startswith("quantized")
    assert "tuning record" in plan.reason
    assert "tuning record" not in jaxgemm.explain(jaxgemm.matmul, x, w, backend="opencl")[0].reason


@pytest.mark.parametrize("side", ["m", "k"])
def test_a_grouped_kernel_is_judged_on_uneven_groups(side):
    workload, xla = Workload(problems.grouped(PROBLEM, side, 3)), registry.open_backend("xla")
    workload.build(xla, None)

    def with_sizes_reversed(problem, config, a, b, sizes):
        return xla.launch(problem, config, a, b, sizes[::-1])

    with pytest.raises(ArithmeticError):
        workload.build(types.SimpleNamespace(launch=with_sizes_reversed), None)


def test_a_convolution_is_tuned_on_its_windows(opencl, records, monkeypatch):
    x, w = normal((1, 8, 9, 9)), normal((16, 8, 3, 3))

    def layer(x):
        return jaxgemm.conv_general_dilated(x, w, (2, 1), "SAME", backend="opencl")

    (before,) = jaxgemm.explain(layer, x)
    other, times = replace(before.config, m0=3), itertools.count(1000, -10)  # whatever is timed later wins
    monkeypatch.setattr(OpenCLBackend, "candidates", lambda *_: [other])
    monkeypatch.setattr(timing, "wall_time", lambda call, span_s: [0])
    monkeypatch.setattr(timing, "race", lambda calls, *_: {x: next(times) ** 9 / 1e36 for x in calls})
    (after,) = jaxgemm.tune(layer, x)
    assert (before.kernel, after.kernel, after.config) == ("patches", "patches", other)
    assert not audit.skipped()
    np.testing.assert_allclose(jax.jit(layer)(x), jax.lax.conv(x, w, (2, 1), "SAME"), atol=1e-4)


def test_moves_go_to_the_backend_that_won(opencl, records, monkeypatch):
    def moves(x):
        return jaxgemm.matrix_add(jaxgemm.transpose(x), x.T, beta=2), jaxgemm.interleave_4x4(x)

    x, expected = normal((12, 20)), ["xla"] * 3
    assert [plan.backend for plan in jaxgemm.explain(moves, x)._moves] == expected
    before = moves(x)
    monkeypatch.setattr(
        timing, "race", lambda calls, *_: {x: 1e-6 * (1 + (x.backend.name == "xla")) for x in calls}
    )
    assert [plan.backend for plan in jaxgemm.tune(moves, x)._moves] == ["opencl"] * 3
    assert not audit.skipped()
    np.testing.assert_allclose(moves(x)[0], before[0], atol=1e-6)
    np.testing.assert_array_equal(moves(x)[1], before[1])
