import json
import random
import re
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import problems
import pytest

import jaxgemm
from jaxgemm import OpenCLConfig
from jaxgemm._dispatch import audit, region_choice, registry
from jaxgemm._dispatch import records as _records
from jaxgemm._tools.bench.shapes import Shape
from jaxgemm._tools.cli.main import main

TUNED = OpenCLConfig("reshaped_rhs", m0=3, n0=8, k0=2, h0=2, rhs_interleave=True, local_size=(2, 4))


@pytest.fixture
def version_1(opencl):
    """The stored file, as if it had been written on this machine."""
    text = Path(__file__).with_name("tuning_version_1.json").read_text()
    for placeholder, backend in ('"JAX_DEVICE"', "xla"), ('"DEVICE"', "opencl"):
        text = text.replace(placeholder, json.dumps(registry.open_backend(backend).device))
    return text


def save(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    _records.forget()


def plan(shapes=((196, 1440), (1440, 320)), dtype="float32", **options):
    operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return jaxgemm.explain(jaxgemm.gemm, *operands, **options)[0]


def is_tuned(plan):
    return "tuning record" in plan.reason


def record(m, backend="xla", config=None, winner=False):
    problem, device = Shape(m, 8, 8).as_product("float32"), registry.open_backend("xla").device
    times = {"seconds": 1e-5, "default_seconds": 2e-5, "fastest_on": device if winner else None}
    return _records.make_record(problem, registry.open_backend(backend), config, **times)


def test_a_version_1_file_is_used(records, version_1):
    save(records, version_1)
    for backend in None, "opencl":
        assert is_tuned(plan(backend=backend))
        assert plan(backend=backend).config == TUNED
    assert is_tuned(plan([(64, 64), (64, 64)], precision="highest"))
    options = {"transpose_a": True, "transpose_b": True, "out_dtype": "float32", "activation": "tanh"}
    shapes = [(3, 28, 20), (3, 24, 28), (24,)]
    assert plan(shapes, "float16", backend="opencl", **options).config == OpenCLConfig(
        "native", m0=2, n0=3, k0=4
    )
    assert not is_tuned(
        plan(shapes, "float16", **options)
    )  # it was tuned for one backend, and won no contest


def test_a_record_serves_its_product_only(records, version_1):
    save(records, version_1)
    assert plan(alpha=2.0).config == TUNED
    assert plan([(4, 49, 1440), (1440, 320)]).config == TUNED
    assert not is_tuned(plan([(197, 1440), (1440, 320)]))
    assert not is_tuned(plan(dtype="bfloat16"))
    assert not is_tuned(plan([(196, 1440), (320, 1440)], transpose_b=True))
    assert plan(backend="xla").backend == "xla"


def test_a_kernel_keeps_its_win_under_an_epilogue_and_xla_does_not(records, version_1):
    save(records, version_1)
    assert plan([(196, 1440), (1440, 320), (320,)], activation="relu").config == TUNED
    assert not is_tuned(plan([(64, 64), (64, 64), (64,)], precision="highest"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor_reads_the_same(records, version_1, encoding):
    save(records, version_1.replace("\n", "\r\n").encode(encoding))
    assert plan().config == TUNED


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ('"reshaped_rhs"', '"retired"', "no kernel 'retired'"),
        ('"kernel": "reshaped_rhs",\n', '"kernel": "retired",\n', "no kernel 'retired'"),
        ('"backend": "opencl"', '"backend": "vulkan"', "no backend 'vulkan'"),
        ('"device": "', '"device": "another ', "it is for another"),
        ('"m0": 3', '"m0": 1000000', "m0 must be an integer from 1"),
        ('"m0": 3', '"m0": -3', "m0 must be"),
        ('"m0": 3', '"m0": "3; evil()"', "m0 must be"),
        ('"m0": 3', '"m0": 3, "unknown": 1', "unknown field 'unknown'"),
        ('"n0": 8', '"n0": 13', "multiple of 4"),
        ("[2, 4]", "[8192, 8192]", "too large"),
    ],
)
def test_a_record_that_does_not_fit_yields_the_default_and_is_named(records, version_1, old, new, why):
    defaults = [plan(), plan(backend="opencl")]
    assert old in version_1
    save(records, version_1.replace(old, new))
    with warnings.catch_warnings(action="error"):
        plans = [plan(), plan(backend="opencl")]
    assert [
        replace(x, _reasons=x._reasons[: len(y._reasons)]) for x, y in zip(plans, defaults, strict=True)
    ] == defaults
    assert re.search(f"record \\d \\(196x320x1440 .* is skipped: .*{why}", plans[0].reason)
    assert any(why in str(line) for line in audit.skipped())


def test_the_command_line_names_skipped_records(records, version_1, capsys):
    save(records, version_1)
    assert not audit.skipped()
    save(records, version_1.replace('"m": 196', '"m": "196"').replace(f"JAX {jax.__version__}", "JAX 0.9"))
    assert main(["devices"]) == 0
    printed = capsys.readouterr().out
    assert "no product is described as {'m': '196'" in printed
    assert "it is for" in printed


def test_a_functions_skipped_record_is_named(records, opencl):
    x, digests = np.ones((8, 8), np.float32), set()
    with region_choice.trying("none", digests):
        jaxgemm.explain(jaxgemm.accelerate(lambda x: x @ x), x)
    _records.store(
        [
            region_choice.record(
                digests.pop(), SimpleNamespace(name="opencl", device="an old driver"), "all", 1, 2
            )
        ]
    )
    assert "it is for an old driver" in jaxgemm.explain(jaxgemm.accelerate(lambda x: x @ x), x)[0].reason


@pytest.mark.parametrize("kind", [problems.draw_product, problems.draw_quantized, problems.draw_grouped])
def test_no_fresh_record_is_called_skipped(records, opencl, kind):
    backend, draw = registry.open_backend(opencl), random.Random(0)
    times = {"seconds": 1, "default_seconds": 1, "fastest_on": None}
    _records.store(
        _records.make_record(x, backend, backend.choose(x).config, **times)
        for x in (kind(draw, 99) for _ in range(25))
    )
    assert not audit.skipped()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "Expecting value"),
        (b'{"version": 1, "records": [{"prod', "Unterminated"),
        (b"\x80\xfe garbage", "decode"),
        (b"[]", "its version"),
        (b'{"version": 1, "records": {}}', "no list"),
        (b'{"version": 1, "records": [3]}', "record 1"),
        (b'{"version": 2, "entries": []}', "newer jaxgemm"),
    ],
)
def test_a_damaged_or_newer_file_warns_once_and_is_left_alone(records, content, cause):
    save(records, content)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert not is_tuned(plan())
        _records.store([record(8, winner=True)])
        assert is_tuned(plan([(8, 8), (8, 8)]))
    assert [cause in str(warning.message) for warning in caught] == [True]
    assert records.read_bytes() == content


def test_a_folder_that_cannot_be_made_keeps_records_in_memory(records):
    records.parent.write_text("a file, where even root can make no folder")
    with pytest.warns(UserWarning, match="cannot be written"):
        _records.store([record(8, winner=True)])
    assert is_tuned(plan([(8, 8), (8, 8)]))


def test_a_failed_write_leaves_the_old_file_whole(records, version_1, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    save(records, version_1)
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.warns(UserWarning, match="No space"):
        _records.store([record(8)])
    assert records.read_text() == version_1


def test_a_new_winner_replaces_the_old_and_other_records_stay(records, version_1):
    save(records, version_1.replace('"microseconds": 80.1', '"note": "kept"'))
    config = OpenCLConfig("native", m0=2, n0=2, k0=2)
    for new, winner in [
        (record(8, "opencl", config, winner=True), "opencl"),
        (record(8, "opencl", config), "opencl"),
        (record(8, winner=True), "xla"),
    ]:
        _records.store([new])
        _records.forget()
        assert plan([(8, 8), (8, 8)]).backend == winner
    stored = json.loads(records.read_text())["records"]
    assert len(stored) == 5
    assert stored[1]["note"] == "kept"


def test_a_recorded_config_computes_the_product(records, version_1):
    save(records, version_1)
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((196, 1440), np.float32), rng.standard_normal((1440, 320), np.float32)
    np.testing.assert_allclose(jaxgemm.gemm(a, b), a.astype(np.float64) @ b, atol=1e-3)


@pytest.mark.slow
def test_processes_that_write_at_once_lose_nothing(tmp_path, python):
    script = """
import sys
from jaxgemm._dispatch import records as _records
for m in range(40):
    fields = {"backend": "xla", "kernel": "reference", "config": None, "fastest_on": None}
    _records.store([{"product": {"m": m}, "device": sys.argv[1]} | fields])
"""
    writers = [
        python("-W", "error::UserWarning", "-c", script, name, JAXGEMM_CACHE_DIR=str(tmp_path))
        for name in "abc"
    ]
    for writer in writers:
        errors = writer.communicate(timeout=120)[1]
        assert writer.returncode == 0, errors
    assert len(json.loads((tmp_path / "tuning.json").read_text())["records"]) == 120
