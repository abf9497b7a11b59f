"""Runs jobs on a runtime without JAX in between, and checks them against float64."""

import os
import subprocess
import sys
import textwrap
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxgemm import OpenCLConfig
from jaxgemm._backends.opencl.backend import OpenCLBackend
from jaxgemm._backends.opencl.codegen.gemm import schedule_product, sum_type
from jaxgemm._backends.opencl.runtime.memory import Transfer
from jaxgemm._backends.opencl.runtime.runtime import Runtime
from jaxgemm._core.problem import Product

F16, BF16, F32, F64 = map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64))


def config(kernel, m0, n0, k0, **options):
    return OpenCLConfig(kernel, m0=m0, n0=n0, k0=k0, **options)


def product(m=13, n=22, k=19, dtype=F32, **fields):
    """Ragged in every direction unless told otherwise."""
    return Product(m=m, n=n, k=k, dtype=dtype, **{"out_dtype": dtype} | fields)


def disguised(runtime, name, transfer=Transfer.MAPPED, **traits):
    """The device at hand, given the kernels, configs and transfers of a GPU of this name."""
    traits = {"name": name, "driver": "", "is_cpu": False} | traits
    return Runtime(runtime.device, replace(runtime.description, **traits), transfer)


def _packed(x, layout, k_first):
    """Packed with inf as padding, to show any use of it."""
    padding = np.asarray(layout.pack(jnp.ones(x.shape), k_first=k_first)) == 0
    packed = np.asarray(layout.pack(jnp.asarray(x.astype(F32)), k_first=k_first))
    return np.where(padding, np.inf, packed).astype(x.dtype)


def check_product(runtime, problem, config=None, activation=lambda x: x):
    """Asserts that every result is within the rounding that k and the types allow. Returns the job."""
    rng = np.random.default_rng(problem.flops)
    m, n, k = problem.m, problem.n, problem.k

    def random(shape, dtype, absent=None):
        return np.array(absent) if shape is None else np.asarray(rng.uniform(-1, 1, shape)).astype(dtype)

    a, b = random((*problem.a_batch, m, k), problem.dtype), random((*problem.b_batch, k, n), problem.dtype)
    arrays = {
        "a": _packed(a, problem.a_layout, False) if problem.a_layout else a.mT if problem.transpose_a else a,
        "b": _packed(b, problem.b_layout, True) if problem.b_layout else b.mT if problem.transpose_b else b,
        "c": random(problem.c_shape, problem.c_dtype, absent=0),
        "alpha": random(problem.alpha_batch, problem.acc_dtype, absent=1),
        "beta": random(problem.beta_batch, problem.acc_dtype, absent=1),
    }
    config = OpenCLBackend(runtime, "cpu").choose(problem, config).config
    job = schedule_product(problem, config, runtime.description)
    results = [np.full(problem.out_shape, np.nan, dtype) for dtype in problem.result_dtypes]
    runtime.run(job, [*(np.ascontiguousarray(arrays[name]) for name in job.inputs), *results])

    a, b, c = (x.astype(F64) for x in (a, b, arrays["c"]))
    alpha, beta = (arrays[name].astype(F64)[..., None, None] for name in ("alpha", "beta"))
    exact = np.broadcast_to(alpha * (a @ b) + beta * c, problem.out_shape)
    # Roundings that differ in sign grow as the root of their number.
    magnitude = abs(alpha) * (abs(a) @ abs(b)) + abs(beta * c)
    sum_error = (np.sqrt(k) + 4) * float(jnp.finfo(sum_type(problem, runtime.description)).eps) * magnitude
    for result, expected in zip(results, (activation(exact), exact), strict=False):
        info = jnp.finfo(result.dtype)
        bound = sum_error + float(info.eps) * (abs(expected) + float(info.tiny))
        wrong = ~(abs(result.astype(F64) - expected) <= bound)
        assert not wrong.any(), f"{wrong.sum()} wrong, first at {np.argwhere(wrong)[0]}: {problem}, {config}"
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
