"""Times a product by the device's own clock, leaving out the transfers and the bridge from JAX."""

from collections.abc import Callable

import numpy as np

from jaxgemm._backends.opencl.backend import open_backend
from jaxgemm._backends.opencl.codegen.gemm import schedule_product
from jaxgemm._backends.opencl.runtime.runtime import Runtime
from jaxgemm._core.backend import Config
from jaxgemm._core.opencl_config import OpenCLConfig
from jaxgemm._core.problem import Product


def timed_matmul(
    a: np.ndarray, b: np.ndarray, config: OpenCLConfig | None = None
) -> Callable[[], tuple[np.ndarray, float]]:
    """A function that gives `a @ b` and the seconds spent in its kernels, packing included."""
    (m, k), (_, n) = a.shape, b.shape
    problem = Product(m=m, n=n, k=k, dtype=a.dtype, out_dtype=a.dtype)
    backend = open_backend("cpu")
    device = backend.runtime.description
    chosen: Config = backend.choose(problem, config).config
    job = schedule_product(problem, chosen, device)
    runtime = Runtime(backend.runtime.device, device, timed=True)
    operands = [np.ascontiguousarray(a), np.ascontiguousarray(b)]
    out = np.empty((m, n), a.dtype)

    def run() -> tuple[np.ndarray, float]:
        events = runtime.run(job, [*operands, out])
        return out, 1e-9 * sum(event.profile.end - event.profile.start for event in events)

    return run
