"""What the caller asked for, and what was chosen."""

import functools
import os
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxgemm._core.backend import Config
from jaxgemm._core.problem import Problem, Product
from jaxgemm._core.reasons import Cause, Reason
from jaxgemm._dispatch import registry
from jaxgemm._dispatch.registry import XLA


@dataclass(frozen=True)
class Request:
    backend: str | None = None
    config: Config | None = None
    strict: bool = True  # if not, what the backend cannot run stays on XLA
    quantized: bool = False  # an operand was given as a `Quantized`, so only its scope can plan the product
    f16_accumulation: bool = False  # for all f16 products of an accelerated function
    quantize_inputs: np.dtype | None = None

    @classmethod
    def parse(cls, backend: str | None, config: Config | None = None, *, strict: bool = True) -> "Request":
        if backend is not None and not (isinstance(backend, str) and backend in registry.names()):
            raise ValueError(
                f"Unknown backend {backend!r}. Choose from {registry.names()}, or None for the fastest."
            )
        if config is not None:
            if backend not in (None, implied := registry.taking(config).name):
                raise ValueError(f"{config} is for backend {implied!r}, but backend={backend!r} was given.")
            backend = implied
        if backend is None:
            return cls(_environment_backend(), strict=False)
        for provider in registry.named(backend) if strict else ():
            provider.check_process()
        return cls(backend, config, strict)

    @property
    def must_use_kernel(self) -> bool:
        return self.strict and self.backend not in (None, XLA)

    @property
    def needs_this_machine(self) -> bool:
        """Other kernels may yet be lowered for a device that is not here."""
        return self.must_use_kernel and any(x.runs_on_host for x in registry.named(self.backend))

    def check_device(self) -> None:
        """Refuses while tracing, if it is known by then that the device is missing."""
        if self.backend and self.needs_this_machine:
            registry.open_backend(self.backend)

    def for_derivatives(self) -> "Request":
        return replace(self, config=None)


@dataclass(frozen=True, repr=False)
class Plan:
    """How one product runs. `fused` says that it has an epilogue and that the kernel computes all of it."""

    backend: str
    kernel: str
    config: Config | None
    _reasons: tuple[Reason, ...]  # the first is for the backend
    fused: bool = False
    product: str = ""
    epilogue: str = ""
    _problem: Problem | None = None  # None: no kernel could ever run it
    _request: Request = field(default=Request())
    _whole: Problem | None = None  # on an automatic mesh, where only compiling tells a shard's own plan
    _flops: int = 0  # where they are not the problem's

    @classmethod
    def _on_xla(cls, reason: Reason) -> "Plan":
        return cls(XLA, "reference", None, (reason,))

    @property
    def reason(self) -> str:
        return "; ".join(map(str, self._reasons))

    def __repr__(self) -> str:
        names = "backend", "kernel", "config", "fused", "reason", "product", "epilogue"
        return f"Plan({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def _has(self, *causes: Cause) -> bool:
        return any(x.cause in causes for x in self._reasons)

    def _noting(self, *reasons: Reason | None) -> "Plan":
        return replace(self, _reasons=(*self._reasons, *filter(None, reasons)))

    @property
    def _kernel_product(self) -> Product | None:
        """The product, if one of our kernels runs it."""
        return self._problem if self.backend != XLA and isinstance(self._problem, Product) else None


on_xla = Plan._on_xla


class RegionPlan(NamedTuple):
    """Of steps that share one callback."""

    plans: tuple[Plan, ...]
    launches: int
    crossing: tuple[Any, ...]  # the shapes and types of the arrays that pass its edge at every call
    ended_by: str


@functools.cache
def _environment_backend() -> str | None:
    name = os.environ.get("JAXGEMM_BACKEND", "").strip() or None
    if name not in (None, *registry.names()):
        raise ValueError(f"JAXGEMM_BACKEND is {name!r}. Choose from {registry.names()}, or unset it.")
    return name
