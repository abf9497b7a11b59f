"""The OpenCL backend: chooses a config, schedules the launches, and runs them in a host callback."""

import atexit
import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxgemm._backends.opencl.choice import defaults, rules, search
from jaxgemm._backends.opencl.codegen.gemm import schedule_addition, schedule_product
from jaxgemm._backends.opencl.codegen.job import Job
from jaxgemm._backends.opencl.codegen.rearrange import schedule_rearrangement
from jaxgemm._backends.opencl.runtime.runtime import Runtime, open_runtime
from jaxgemm._core.backend import Choice, Config
from jaxgemm._core.layout import Layout
from jaxgemm._core.opencl_config import OpenCLConfig, rhs_layout
from jaxgemm._core.problem import Addition, Operands, Problem, Product, Rearrangement, Shape


def open_backend(platform: str) -> "OpenCLBackend":
    """The backend for arrays on JAX's `platform`. Raises UnsupportedError if there is no device."""
    return OpenCLBackend(open_runtime(), platform)


@dataclass(frozen=True)
class OpenCLBackend:
    name: ClassVar[str] = "opencl"
    config_type: ClassVar[type] = OpenCLConfig
    reads_layouts: ClassVar[bool] = True

    runtime: Runtime
    platform: str

    @property
    def device(self) -> str:
        return f"{self.runtime.description.name} ({self.runtime.description.driver})"

    def choose(self, problem: Problem, config: OpenCLConfig | None = None) -> Choice:
        description = self.runtime.description
        rules.check_problem(problem, description)
        if not isinstance(problem, Product):
            return Choice("matrix_add" if isinstance(problem, Addition) else "rearrange")
        config = config or defaults.default_config(problem, description)
        rules.check_config(problem, config, description)
        return Choice(config.kernel, config)

    def candidates(self, problem: Product) -> Iterable[OpenCLConfig]:
        return search.candidates(problem, self.runtime.description)

    def beats_xla(self, problem: Problem) -> bool:
        """Never on a device that has failed, nor with a kernel that does not build: XLA still computes."""
        description = self.runtime.description
        if self.platform != "cpu" or not isinstance(problem, Product) or self.runtime.has_failed:
            return False
        if not defaults.worth_the_trip(problem, description):
            return False
        try:
            config: Config = self.choose(problem).config
            self.runtime.build(schedule_product(problem, config, description))
            return _passes_a_trial(self.runtime)
        except RuntimeError:
            return False

    def weight_layout(self, k: int, n: int, dtype: np.dtype, config: OpenCLConfig | None = None) -> Layout:
        """The layout in which `prepack` keeps a b of shape (k, n), for products with any m."""
        if config is None:
            return defaults.weight_layout(k, n, np.dtype(dtype), self.runtime.description)
        if (layout := rhs_layout(config)) is None:
            raise ValueError(
                f"prepack needs a kernel that packs b, 'reshaped_rhs' or 'reshaped', not {config}"
            )
        return layout

    def retain(self, array: jax.Array) -> None:
        """Lets calls share one device copy of a prepacked array, until the array is dropped."""
        self.runtime.retain(array)

    def gemm(self, problem: Product, config: OpenCLConfig, operands: Operands) -> Sequence[jax.Array]:
        job = schedule_product(problem, config, self.runtime.description)
        return self._call(
            job, [getattr(operands, name) for name in job.inputs], problem.out_shape, problem.result_dtypes
        )

    def add(self, problem: Addition, a: jax.Array, b: jax.Array, beta: jax.Array) -> jax.Array:
        job = schedule_addition(problem, self.runtime.description)
        return self._call(job, [a, b, beta], (*problem.batch, problem.size), [problem.dtype])[0]

    def rearrange(self, problem: Rearrangement, x: jax.Array) -> jax.Array:
        job = schedule_rearrangement(problem, self.runtime.description)
        return self._call(job, [x], problem.out_shape, [problem.dtype])[0]

    def _call(
        self, job: Job, inputs: list[jax.Array], shape: Shape, dtypes: Sequence[np.dtype]
    ) -> list[jax.Array]:
        self.runtime.build(job)
        _wait_for_calls_at_exit(self.platform)
        results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes]
        if self.platform == "cpu":
            likes = [*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs), *results]
            return buffer_callback(self.runtime.callback(job, likes), results)(*inputs)
        # An accelerator's buffer_callback is given device memory, which OpenCL cannot read.
        return jax.pure_callback(
            functools.partial(_run_on_copies, self.runtime, job, results), results, *inputs
        )


@functools.lru_cache(maxsize=8)
def _passes_a_trial(runtime: Runtime) -> bool:
    """Whether one small product comes out right. Nobody asked for this device, so it must prove itself."""
    x = np.arange(64, dtype=np.float32).reshape(8, 8)
    problem, out = Product(m=8, n=8, k=8, dtype=x.dtype, out_dtype=x.dtype), np.zeros_like(x)
    config = defaults.default_config(problem, runtime.description)
    runtime.run(schedule_product(problem, config, runtime.description), [x, x, out])
    return bool((out == x @ x).all())


@functools.cache
def _wait_for_calls_at_exit(platform: str) -> None:
    """A callback that starts while Python is shutting down aborts or hangs the process."""
    process = os.getpid()

    def wait() -> None:
        if os.getpid() != process:
            return
        # A device runs computations in order, but for ones so small that they are run on the spot.
        for device in jax.local_devices(backend="cpu" if platform == "cpu" else None):
            jax.lax.neg(jax.device_put(np.zeros(1 << 16, np.float32), device)).block_until_ready()

    atexit.register(wait)


def _run_on_copies(
    runtime: Runtime, job: Job, results: list[jax.ShapeDtypeStruct], *inputs: Any
) -> list[np.ndarray]:
    outputs = [np.empty(result.shape, result.dtype) for result in results]
    runtime.run(job, [*map(np.ascontiguousarray, inputs), *outputs])
    return outputs
