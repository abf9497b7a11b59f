"""Runs jobs on a runtime without JAX in between, and checks them against float64."""

import os
import subprocess
import sys
import textwrap
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import oracle
import problems

from jaxgemm import OpenCLConfig
from jaxgemm._backends.opencl.backend import OpenCLBackend
from jaxgemm._backends.opencl.codegen.gemm import schedule_product
from jaxgemm._backends.opencl.codegen.quantized import as_read, schedule_quantized
from jaxgemm._backends.opencl.runtime.memory import Transfer
from jaxgemm._backends.opencl.runtime.runtime import Runtime

F16, BF16, F32, F64 = map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64))


def config(kernel, m0, n0, k0, **options):
    return OpenCLConfig(kernel, m0=m0, n0=n0, k0=k0, **options)


def product(m=13, n=22, k=19, dtype=F32, *, transpose_a=False, transpose_b=False, **fields):
    """Ragged in every direction unless told otherwise."""
    return problems.product(m, n, k, dtype, "nt"[transpose_a] + "nt"[transpose_b], **fields)


def disguised(runtime, name, transfer=Transfer.MAPPED, **traits):
    """The device at hand, given the kernels, configs and transfers of a GPU of this name."""
    traits = {"name": name, "driver": "", "is_cpu": False} | traits
    return Runtime(runtime.device, replace(runtime.description, **traits), transfer)


def _packed(x, layout, k_first):
    """Packed with inf as padding, to show any use of it."""
    padding = np.asarray(layout.pack(jnp.ones(x.shape), k_first=k_first)) == 0
    packed = np.asarray(layout.pack(jnp.asarray(x.astype(F32)), k_first=k_first))
    return np.where(padding, np.inf, packed).astype(x.dtype)


def check_product(runtime, problem, config=None):
    """Asserts that every result is within the rounding that k and the types allow. Returns the job."""
    backend, plain = OpenCLBackend(runtime, "cpu"), problem.unpacked()
    a, b, *inputs = arguments = oracle.random_arguments(plain, problem.flops)
    a = _packed(a, problem.a.layout, False) if problem.a.layout else a
    b = _packed(b, problem.b.layout, True) if problem.b.layout else b
    job = schedule_product(problem, backend.choose(problem, config).config, runtime.description)
    results = [np.full(problem.out_shape, np.nan, dtype) for dtype in problem.result_dtypes]
    runtime.run(job, [a, b, *inputs, *results])
    oracle.assert_right(plain, arguments, results, problems.sum_error(backend, problem))
    return job


def check_quantized(runtime, problem, config=None):
    backend, arguments = OpenCLBackend(runtime, "cpu"), oracle.random_arguments(problem, problem.flops)
    config = backend.choose(problem, config).config
    job = schedule_quantized(problem, config, runtime.description)
    read = problem.arguments_for(as_read(problem, config), list(map(jnp.asarray, arguments)))
    results = [np.full(problem.out_shape, 99, dtype) for dtype in problem.result_dtypes]
    runtime.run(job, [*map(np.asarray, read), *results])
    oracle.assert_right(problem, arguments, results, problems.sum_error(backend, problem))
    return job


_PRELUDE = """
import os, jax, numpy as np, jaxgemm
x = np.arange(64, dtype="float32").reshape(8, 8)
def multiply(backend="opencl"):
    assert (np.asarray(jaxgemm.gemm(x, x, backend=backend)) == x @ x).all()
def refusal():
    try:
        multiply()
    except (jaxgemm.UnsupportedError, RuntimeError) as error:
        return str(error)
    raise AssertionError("not refused")
"""


def start_python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", _PRELUDE + textwrap.dedent(code)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        output, errors = process.communicate(timeout=180)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output
