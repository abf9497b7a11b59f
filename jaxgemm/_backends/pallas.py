"""Picks the set of Pallas kernels for a device."""

from jaxgemm._backends.interpreter import InterpreterBackend, InterpreterConfig
from jaxgemm._core.backend import Backend, Config
from jaxgemm._core.errors import UnsupportedError
from jaxgemm._core.target import Target


def open_backend(target: Target) -> Backend:
    if target.platform == "cpu":
        return InterpreterBackend()
    # Imported on demand: each loads a compiler that the other platforms do not need.
    if target.platform == "cuda":
        from jaxgemm._backends.hopper.backend import open_backend as open_hopper

        return open_hopper(target.kind or "NVIDIA H100", target.cores)
    if target.platform == "tpu":
        from jaxgemm._backends.tpu.backend import TpuBackend

        return TpuBackend(target.kind or "TPU")
    raise UnsupportedError(
        f"There are Pallas kernels for Hopper, TPU and CPU, not {target}. Use backend='xla'."
    )


def is_config(config: Config) -> bool:
    from jaxgemm._backends.hopper.config import HopperConfig
    from jaxgemm._backends.tpu.config import TpuConfig

    return isinstance(config, InterpreterConfig | HopperConfig | TpuConfig)
