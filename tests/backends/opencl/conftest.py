"""The OpenCL device, as it is and disguised as GPUs. PYOPENCL_CTX picks the runtime under test."""

import functools
import os
import re

import jax
import pytest
from opencl_harness import disguised

from jaxgemm._backends.opencl.runtime import memory
from jaxgemm._backends.opencl.runtime import runtime as runtimes


@pytest.fixture
def runtime(opencl, capfd, monkeypatch):
    """Under Oclgrind, which only prints the faults that it finds, any fault fails the test."""
    runtime = runtimes.open_runtime()
    if "Oclgrind" in runtime.description.name:
        monkeypatch.setattr(memory, "POOL_BUFFERS", 0)  # a reused buffer may be larger, and hide an overrun
    yield runtime
    assert not re.search(r"^\tKernel: |^OCLGRIND", errors := capfd.readouterr().err, re.MULTILINE), errors


_disguised = functools.cache(disguised)  # one context each, so that programs are shared between tests


@pytest.fixture
def mali(runtime):
    return _disguised(runtime, "Mali-G610 r0p0")


@pytest.fixture
def as_cpu(runtime):
    """On a GPU or Oclgrind, this runs the kernels that are meant for CPUs."""
    if runtime.description.is_cpu:
        return runtime
    return _disguised(runtime, "CPU", is_cpu=True, float_lanes=8)


@pytest.fixture
def nvidia(runtime):
    return _disguised(runtime, "NVIDIA", memory.Transfer.COPIED, compute_units=1)


@pytest.fixture
def use(monkeypatch):
    """Makes a runtime the one behind the public API."""

    def install(runtime):
        monkeypatch.setitem(runtimes._runtimes, (os.environ.get("PYOPENCL_CTX"), None), runtime)
        monkeypatch.setattr("jaxgemm._backends.opencl.provider.may_have_mali", lambda: True)
        jax.clear_caches()
        return runtime

    yield install
    jax.clear_caches()
