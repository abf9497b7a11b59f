"""The memory that one product needs beyond its operands and its result."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

from jaxgemm._tools.bench.cases import Case, product
from jaxgemm._tools.bench.shapes import Shape


def extra_bytes(shape: Shape, dtype: str, backend: str | None) -> int:
    if jax.default_backend() != "cpu" and backend != "opencl":
        analysis = _compile(product("", shape, dtype, backend=backend)).memory_analysis()
        assert analysis is not None
        return analysis.temp_size_in_bytes  # XLA makes all of a Pallas kernel's allocations
    # A new process, because this one's pools already hold whatever the product needs.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(_resident_growth, shape, dtype, backend).result()


def _compile(case: Case) -> jax.stages.Compiled:
    return jax.jit(case.ours).lower(*(operand.abstract for operand in case.operands)).compile()


def _resident_growth(shape: Shape, dtype: str, backend: str | None) -> int:
    """How far a first call raises the resident set (Linux), once a small product has loaded the runtime."""
    for size in Shape(64, 64, 64), shape:
        case = product("", size, dtype, backend=backend)
        function = _compile(case)
        inputs = jax.block_until_ready([operand.make(0) for operand in case.operands])
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _peak_resident_bytes()
        function(*inputs).block_until_ready()
    return max(_peak_resident_bytes() - before - case.output.nbytes, 0)


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
