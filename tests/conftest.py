"""Settings for every test, and the `backend` fixture that runs one suite over all backends."""

import collections
import gc
import logging
import os
import subprocess
import tempfile

import jax
import pytest

import jaxgemm

jax.config.update("jax_num_cpu_devices", 4)  # for the sharding tests
gc.set_threshold(100_000)  # tracing makes many objects, and each test starts with a collection anyway
os.environ.pop("JAXGEMM_BACKEND", None)
os.environ.pop("JAXGEMM_OPENCL_AS", None)
# The user's tuning records must not steer the tests, nor the tests write to them.
# xdist's workers inherit the folder, and so share the programs that any of them builds.
_cache = tempfile.TemporaryDirectory(prefix="jaxgemm-tests-")
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["JAXGEMM_CACHE_DIR"] = _cache.name
logging.getLogger("jaxgemm.passes").setLevel(logging.INFO)  # which verifies the graph after each pass
logging.getLogger("jaxgemm.passes").propagate = False
_CORE = "api", "dispatch", "ops", "passes", "transforms", "tpu"
_FOLLOW_JAX = "hopper", "ops", "passes", "released", "tpu", "transforms"


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        metavar="BACKEND",
        help="fail, instead of skipping, if this backend has no device",
    )
    parser.addoption("--long", action="store_true", help="run every case, and many more random examples")


def _backend_of(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("backend", params.get("kernels"))


def _commit_number(root):
    """Each commit samples other cases, and all runs of one commit the same."""
    head = subprocess.run("git rev-parse HEAD", shell=True, cwd=root, capture_output=True, text=True).stdout
    return int(head or "0", 16)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    seen, turn = collections.Counter(), _commit_number(config.rootpath)
    for item in reversed(items.copy()):
        folder, backend = item.path.parent.name, _backend_of(item)
        # What JAX can break in such a test is the same for all backends. Stored formats are checked on each.
        if folder in _FOLLOW_JAX and (backend not in ("xla", "opencl") or folder == "released"):
            item.add_marker("follows_jax")
        if folder in ("ops", "transforms") and backend == "opencl":  # each builds its programs
            item.add_marker("slow")
        if (sampled := item.get_closest_marker("sampled")) and not config.getoption("long"):
            if (seen[item.function] + turn) % sampled.args[0]:
                items.remove(item)
            seen[item.function] += 1


def pytest_runtest_setup():
    """JAX's caches grow to millions of objects, and collections that walk them double a test's time."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    _cache.cleanup()


def _present(name, config):
    try:
        jaxgemm.explain(lambda x: jaxgemm.gemm(x, x, backend=name), jax.ShapeDtypeStruct((8, 8), "float32"))
    except jaxgemm.UnsupportedError as error:
        (pytest.fail if name in config.getoption("require") else pytest.skip)(
            f"no device for {name}: {error}"
        )
    return name


@pytest.fixture(params=["xla", "pallas", "opencl"])
def backend(request):
    """Each backend in turn. "pallas" means the kernels of JAX's default device."""
    return _present(request.param, request.config)


@pytest.fixture(params=["pallas", "opencl"])
def kernels(request):
    """Each backend that has kernels of its own."""
    return _present(request.param, request.config)


@pytest.fixture
def opencl(request):
    return _present("opencl", request.config)


@pytest.fixture
def opencl_on_cpu(opencl):
    from jaxgemm._backends.opencl.runtime.runtime import open_runtime

    if not open_runtime().description.is_cpu:
        pytest.skip("needs a CPU as the OpenCL device")


@pytest.fixture
def emulation(opencl, monkeypatch):
    """The OpenCL device at hand stands in for a Mali."""
    monkeypatch.setenv("JAXGEMM_OPENCL_AS", "Mali-G610")
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _settings(request):
    """Core tests get exact f32, which is not a GPU's default. The others spare a CPU's XLA some compiling."""
    is_core = request.path.parent.name in _CORE
    jax.config.update("jax_disable_most_optimizations", not is_core and jax.default_backend() == "cpu")
    with jax.default_matmul_precision("highest" if is_core else None):
        yield
