"""Chooses the backend, kernel and config for a problem on a device. `plan` builds and runs nothing."""

import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from jaxgemm._backends.hopper.backend import open_backend as open_hopper
from jaxgemm._backends.hopper.config import GemmConfig, GemvConfig, WeightOnlyConfig
from jaxgemm._backends.interpreter import InterpreterBackend, InterpreterConfig
from jaxgemm._backends.opencl.choice.defaults import wins_on_cpu
from jaxgemm._backends.opencl.codegen.quantized import BlockedConfig, DotsConfig
from jaxgemm._backends.opencl.description import may_have_mali
from jaxgemm._backends.xla import XlaBackend
from jaxgemm._core.backend import Backend, Config, UnsupportedError
from jaxgemm._core.opencl_config import OpenCLConfig
from jaxgemm._core.problem import Problem, Product
from jaxgemm._core.target import Site, Target, find_target
from jaxgemm._planning import records

BACKENDS = ("pallas", "opencl", "xla")
AnyProblem = TypeVar("AnyProblem", bound=Problem)


@dataclass(frozen=True)
class Request:
    """What the caller asked for."""

    backend: str | None = None
    config: Config | None = None
    strict: bool = True  # if not, what the backend cannot run stays on XLA
    quantized: bool = False  # an operand was given as a `Quantized`, so only its scope can plan the product
    half_sums: bool = False  # for all f16 products of an accelerated function

    @classmethod
    def parse(cls, backend: str | None, config: Config | None = None, *, strict: bool = True) -> "Request":
        if backend is not None and not (isinstance(backend, str) and backend in BACKENDS):
            raise ValueError(f"Unknown backend {backend!r}. Choose from {BACKENDS}, or None for the fastest.")
        if config is not None:
            implied = _backend_of(config)
            if backend not in (None, implied):
                raise ValueError(f"{config} is for backend {implied!r}, but backend={backend!r} was given.")
            backend = implied
        if backend is None:
            return cls(_environment_backend(), strict=False)
        if backend == "opencl" and strict:
            from jaxgemm._backends.opencl.runtime.runtime import refuse_forked_child

            refuse_forked_child()  # before any JAX operation, which would wait for threads that are gone
        return cls(backend, config, strict)

    @property
    def must_use_kernel(self) -> bool:
        return self.strict and self.backend not in (None, "xla")

    def for_derivatives(self) -> "Request":
        return replace(self, config=None)


@dataclass(frozen=True)
class Plan:
    """How one product runs. `fused` says that it has an epilogue and that the kernel computes all of it."""

    backend: str
    kernel: str
    config: Config | None
    fused: bool
    reason: str
    product: str = ""
    epilogue: str = ""
    _problem: Problem | None = field(default=None, repr=False)  # None: no kernel could ever run it
    _request: Request = field(default=Request(), repr=False)
    _flops: int = field(default=0, repr=False)  # where there is no problem to say

    @property
    def _kernel_product(self) -> Product | None:
        """The product, if one of our kernels runs it."""
        return self._problem if self.backend != "xla" and isinstance(self._problem, Product) else None


class RegionPlan(NamedTuple):
    plans: tuple[Plan, ...]
    launches: int
    crossing: tuple[Any, ...]  # the shapes and types of the arrays that pass its edge at every call
    ended_by: str


def open_backend(name: str, target: Target | None = None) -> Backend:
    """The named backend for `target`, by default JAX's default device, or UnsupportedError."""
    target = target or find_target()
    if name == "xla":
        return XlaBackend(target)
    # Imported on demand: each loads a driver or a compiler that the other platforms do not need.
    if name == "opencl":
        from jaxgemm._backends.opencl.backend import open_backend as open_opencl

        return open_opencl(target.platform)
    if target.platform == "cuda":
        return open_hopper(target.kind or "NVIDIA H100", target.cores)
    if target.platform == "tpu":
        from jaxgemm._backends.tpu.backend import TpuBackend

        return TpuBackend(target.kind or "TPU")
    if target.platform == "cpu":
        return InterpreterBackend()
    raise UnsupportedError(
        f"There are Pallas kernels for Hopper, TPU and CPU, not {target}. Use backend='xla'."
    )


def is_interpreter(backend: Backend) -> bool:
    return isinstance(backend, InterpreterBackend)


def is_present(name: str, target: Target | None = None) -> bool:
    try:
        open_backend(name, target)
    except UnsupportedError:
        return False
    return True


def has_quantized_kernels(request: Request, target: Target) -> bool:
    """Of the backend that the request leads to. Known without opening it."""
    return request.backend == "opencl" or target.platform != "tpu"


def is_quantized_config(config: Config | None) -> bool:
    return isinstance(config, WeightOnlyConfig | DotsConfig | BlockedConfig)


def is_for_this_machine(request: Request) -> bool:
    """Whether a request can be judged while tracing. Pallas code may yet be lowered for another platform."""
    if request.quantized:
        return False
    if request.backend == "pallas" and request.config is not None:
        return is_present("pallas") and open_backend("pallas").takes(request.config)
    return request.backend == "opencl" and request.strict


def available_backends(target: Target | None = None) -> list[Backend]:
    return [open_backend(name, target) for name in BACKENDS if is_present(name, target)]


def plan(
    problem: Problem, request: Request, target: Target, *, would_gather: bool = False, exported: bool = False
) -> Plan:
    """`would_gather`: the operands may be split over an automatic mesh, which only XLA can follow."""

    def get_backend(name: str) -> Backend:
        if name == "opencl" and exported:
            raise UnsupportedError("OpenCL runs in a host callback, which jax.export cannot store")
        return open_backend(name, target)

    if request.backend is None:
        gathers = on_xla("a kernel would gather its operands from the automatic mesh")
        chosen = gathers if would_gather else _fastest(problem, target, get_backend)
    else:
        try:
            chosen = _named(problem, request, get_backend(request.backend))
        except UnsupportedError as error:
            if request.strict:
                raise
            chosen = on_xla(f"{request.backend} cannot run it: {error}")
    return replace(chosen, _problem=problem, _request=request)


def plan_gated(problem: Product, target: Target) -> Plan:
    """No record holds such a product. On XLA means that the kernels do better in two steps."""
    backend = open_backend("pallas", target)
    chosen = _on(backend, problem, None, "gated") if backend.gates(problem) else on_xla("not gated")
    return replace(chosen, _problem=problem)


def try_out(chosen: Plan, target: Target, site: Site) -> Plan:
    """The plan, or XLA in its place if a kernel that nobody demanded would fail."""
    if chosen.backend == "xla" or chosen._problem is None or chosen._request.must_use_kernel:
        return chosen
    if chosen._problem in site.failed:
        return _giving_way(chosen, "its kernel does not lower")
    backend = open_backend(chosen.backend, target)
    obstacle = backend.obstacle(as_seen_by(backend, chosen._problem), chosen.config, site.purpose)
    if obstacle is None:
        return chosen
    instead = _giving_way(chosen, obstacle)
    if site.purpose == "run":
        warnings.warn(f"jaxgemm leaves a product to XLA, since {instead.reason}.", stacklevel=2)
    return instead


def _giving_way(chosen: Plan, obstacle: str) -> Plan:
    reason = f"{chosen.backend} cannot run it: {obstacle}"
    return replace(chosen, backend="xla", kernel="reference", config=None, fused=False, reason=reason)


def plan_without_kernel(why: str, request: Request) -> Plan:
    """The plan for work that no kernel covers."""
    if request.must_use_kernel:
        raise UnsupportedError(
            f"backend={request.backend!r} has no kernel for {why}. backend='xla' can run it."
        )
    return on_xla(f"no kernel covers {why}")


def plan_empty(request: Request, target: Target) -> Plan:
    if request.must_use_kernel:
        assert request.backend is not None
        return Plan(open_backend(request.backend, target).name, "none", None, False, "a size is 0")
    return on_xla("a size is 0")


def on_xla(reason: str) -> Plan:
    return Plan("xla", "reference", None, False, reason)


def as_seen_by(backend: Backend, problem: AnyProblem) -> AnyProblem:
    if isinstance(problem, Product) and not backend.reads_layouts:
        return problem.unpacked()  # type: ignore[return-value]
    return problem


def _named(problem: Problem, request: Request, backend: Backend) -> Plan:
    asked = "asked for" if request.strict else "preferred"
    if backend.name == "xla":
        return on_xla(asked)
    problem = as_seen_by(backend, problem)
    if request.config is not None:
        return _on(backend, problem, request.config, f"{asked}, with this config")
    if tuned := records.lookup(problem, lambda _: backend, backend.name):
        return _on(backend, problem, tuned[1], f"{asked}; config from a tuning record")
    return _on(backend, problem, None, asked)


def _fastest(problem: Problem, target: Target, get_backend: Callable[[str], Backend]) -> Plan:
    tuned = records.lookup(problem, get_backend)
    is_picked = isinstance(problem, Product) and (problem.a.picked or problem.b.picked)
    # The tuner timed XLA without the copy out of a stack.
    if tuned and not is_interpreter(tuned[0]) and not (is_picked and tuned[0].name == "xla"):
        return _on(tuned[0], problem, tuned[1], "fastest in a tuning record")
    if target.kind is None:
        return on_xla(f"the {target.platform} device is not known")
    # OpenCL is reached through the host, which never pays from an accelerator.
    name = "opencl" if target.platform == "cpu" else "pallas"
    is_packed = name == "opencl" and isinstance(problem, Product) and problem.b.layout is not None
    is_quantized = isinstance(problem, Product) and problem.is_quantized
    if is_quantized and target.platform == "tpu":
        return on_xla("there are no quantized kernels for a TPU")
    if name == "opencl" and not (may_have_mali() or is_packed or wins_on_cpu(problem)):
        return on_xla("opencl is not known to be faster on this CPU")
    try:
        backend = get_backend(name)
        seen = as_seen_by(backend, problem)
        if is_packed:
            return _on(backend, seen, None, "b is packed for it")
        if backend.beats_xla(seen):
            return _on(backend, seen, None, f"fastest known on {backend.device}")
    except (UnsupportedError, ValueError) as error:
        return on_xla(f"{name} cannot run it: {error}")
    return on_xla(f"{name} is not known to be faster on {backend.device}")


def _on(backend: Backend, problem: Problem, config: Config | None, reason: str) -> Plan:
    choice = backend.choose(problem, config)
    return Plan(backend.name, choice.kernel, choice.config, False, reason)


def _backend_of(config: Config) -> str:
    if isinstance(config, OpenCLConfig | DotsConfig | BlockedConfig):
        return "opencl"
    from jaxgemm._backends.tpu.gemm import TpuConfig

    if isinstance(config, InterpreterConfig | GemmConfig | GemvConfig | WeightOnlyConfig | TpuConfig):
        return "pallas"
    raise TypeError(f"config must be an OpenCLConfig, or a config from explain or tune, not {config!r}.")


@functools.cache
def _environment_backend() -> str | None:
    name = os.environ.get("JAXGEMM_BACKEND", "").strip() or None
    if name not in (None, *BACKENDS):
        raise ValueError(f"JAXGEMM_BACKEND is {name!r}. Choose from {BACKENDS}, or unset it.")
    return name
