"""Registers the TPU backend. Pallas's TPU modules are imported only when it is opened."""

from jaxgemm._core.backend import Backend, Config
from jaxgemm._core.problem import Problem, Product
from jaxgemm._core.reasons import Cause, Reason
from jaxgemm._core.target import Target
from jaxgemm._dispatch.registry import Provider


class TpuProvider(Provider):
    name = "pallas"
    platforms = default_on = ("tpu",)
    has_quantized_kernels = False

    def open(self, target: Target) -> Backend:
        from jaxgemm._backends.tpu.backend import TpuBackend

        return TpuBackend(target.kind or "TPU")

    def takes(self, config: Config) -> bool:
        return type(config).__module__.startswith(f"{__package__}.")

    def declines(self, problem: Problem) -> Reason | None:
        is_quantized = isinstance(problem, Product) and problem.is_quantized
        return Cause.DECLINED(self.name, "there are no quantized kernels for a TPU") if is_quantized else None
