import json

import jax
import pyopencl as cl
import pytest

from jaxgemm._backends.opencl.backend import OpenCLBackend
from jaxgemm._backends.opencl.runtime.runtime import open_runtime
from jaxgemm._tools.cli.main import main


@pytest.fixture
def command(capsys):
    """Runs a command line in this process, and gives its status, output and errors."""
    x64 = jax.config.read("jax_enable_x64")

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    yield run
    jax.config.update("jax_enable_x64", x64)


@pytest.mark.parametrize("name", ["bench", "tune", "kernel", "devices", "selftest"])
def test_help(command, name):
    assert name in command("--help")[1]
    status, out, _ = command(name, "--help")
    assert (status, out.split()[:3]) == (0, ["usage:", "jaxgemm", name])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required"),
        ("bnch", "selftest"),
        ("bench dens", "dense"),
        ("bench 12x34", "MxNxK"),
        ("bench 0x4x4", "positive"),
        ("bench 4x4x4 --dtype int8", "float32"),
        ("bench 4x4x4 --backend cuda", "opencl"),
        ("bench 4x4x4 --half-sums", "f16"),
        ("bench 4x4x4 --only nothing", "nothing"),
        ("bench --json dense", ".json"),
        ("bench 4x4x4 --json /no/such/folder/report.json", "cannot write"),
        ("tune", "required"),
        ("tune resnet", "googlenet"),
        ("tune 4x4x4 --budget -1", "positive"),
        ("tune 4x4x4 --budget soon", "soon"),
        ("tune 9999999x9999999x9", "GB"),
        ("kernel 4x4x4 --gpu G999", "G610"),
        ("kernel 4x4x4 --dtype f64", "64"),
        ("kernel 4x4x4 --activation rleu", "relu"),
        ("kernel 4x4x4 --activation softmax", "elementwise"),
        ("kernel 4x4x4 --config native,m0=4", "n0"),
        ("kernel 4x4x4 --config native,m0=4,n0=13,k0=4", "n0"),
        ("kernel 4x4x4 --config native,m0=4,n0=4,k0=4 --prepacked", "packs"),
        ("kernel 4x4x4 --config native,m0=exit(0),n0=4,k0=4", "not of the form"),
        ("kernel 4x4x4 --config m0:4", "not of the form"),
        ("devices --all", "--all"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(command, line, cause):
    status, out, error = command(*line.split())
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert cause in error


def test_bench_prints_a_table_and_writes_json(opencl, command, tmp_path):
    path = tmp_path / "report.json"
    status, out, _ = command(
        "bench", "17X9x5", "--dtype", "f32", "--prepacked", "--rounds", 1, "--json", path
    )
    (result,) = json.loads(path.read_text())["results"]
    assert status == 0
    assert result["backend"] != "xla"
    assert result["flops"] == 2 * 17 * 9 * 5
    assert f"{result['ratios']['XLA']:.2f}x" in out


def test_tune_reports_its_gain_and_stores_records(opencl, command, records, monkeypatch):
    monkeypatch.setattr(OpenCLBackend, "candidates", lambda *_: [])
    status, out, _ = command(
        "tune", "17x9x5", "--backend", "opencl", "--dtype", "f32", "--prepacked", "--json"
    )
    assert (status, json.loads(out)["results"][0]["gain"]) == (0, 1)
    assert "b_layout" in json.loads(records.read_text())["records"][0]["product"]


def test_kernel_prints_source_that_builds_alone(opencl, command):
    config = "OpenCLConfig('reshaped_rhs', m0=3, n0=4, k0=4, h0=2, local_size=(4, 4))"
    status, source, _ = command(
        "kernel", "50x60x70", "--gpu", "Mali-LODX r0p0", "--epilogue", "bias+gelu", "--config", config
    )
    assert status == 0
    assert "Mali-G610" in source
    assert config in source
    program = cl.Program(cl.Context([open_runtime().device]), source).build()
    assert len(program.all_kernels()) == 1


@pytest.mark.slow
def test_kernel_and_devices_need_no_opencl_device(python, tmp_path):
    nothing = {"OCL_ICD_VENDORS": str(tmp_path), "PYOPENCL_CTX": "no such platform"}
    kernel = python(
        "-m", "jaxgemm", "kernel", "64x64x64", "--gpu", "g52", "--dtype", "f16", "--half-sums", **nothing
    )
    devices = python("-m", "jaxgemm", "devices", "--json", **nothing)
    assert "kernel void" in kernel.communicate(timeout=120)[0]
    found = json.loads(devices.communicate(timeout=120)[0])
    assert not any(device["used"] for device in found["opencl"])
    assert "PYOPENCL_CTX" in " ".join(found["advice"])
    assert {pick["backend"] for pick in found["backend_none"]} == {"xla"}


def test_devices_names_the_device_in_use(opencl, command):
    status, out, _ = command("devices")
    assert status == 0
    assert open_runtime().description.name in out
    assert "backend=None" in out


@pytest.mark.parametrize("damage", [0, 0.01])
def test_selftest_fails_on_one_wrong_value(opencl, command, monkeypatch, tmp_path, damage):
    gemm = OpenCLBackend.launch
    monkeypatch.setattr(OpenCLBackend, "launch", lambda *args: [gemm(*args)[0].at[101, 77].add(damage)])
    jax.clear_caches()
    path = tmp_path / "report.json"
    status, out, _ = command("selftest", "--backend", "opencl", "--only", "float32 NT", "--json", path)
    jax.clear_caches()
    report = json.loads(path.read_text())
    assert (status, report["passed"]) == ((1, False) if damage else (0, True))
    assert ("wrong result" in out) == bool(damage)
    assert report["devices"]["opencl"]
    assert report["environment"]["versions"]["jax"] == jax.__version__
