"""Chooses the backend, kernel and config for a problem on a device. `plan` builds and runs nothing."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from jaxgemm._core.backend import Backend, Config
from jaxgemm._core.blocks import Quantization, Shape
from jaxgemm._core.problem import Problem, Product
from jaxgemm._core.reasons import Cause, Reason, UnsupportedError
from jaxgemm._core.target import LoweringContext, Target
from jaxgemm._dispatch import records, registry
from jaxgemm._dispatch.plans import Plan, Request, on_xla
from jaxgemm._dispatch.registry import XLA, Provider

AnyProblem = TypeVar("AnyProblem", bound=Problem)


def plan(
    problem: Problem, request: Request, target: Target, *, would_gather: bool = False, exported: bool = False
) -> Plan:
    """`would_gather`: the operands may be split over an automatic mesh, which only XLA can follow."""

    def get_backend(name: str) -> Backend:
        if name not in registry.names():
            raise UnsupportedError(f"there is no backend {name!r}")
        if exported and registry.find(name, target).runs_on_host:
            raise UnsupportedError(f"{name} runs in a host callback, which jax.export cannot store")
        return registry.open_backend(name, target)

    if request.backend is None:
        chosen = on_xla(Cause.AUTOMATIC_MESH()) if would_gather else _fastest(problem, target, get_backend)
    else:
        try:
            chosen = _named(problem, request, get_backend(request.backend))
        except UnsupportedError as error:
            if request.strict:
                raise
            chosen = on_xla(Cause.DECLINED(request.backend, error))
    return replace(chosen, _problem=problem, _request=request)


def plan_gated(problem: Product, request: Request, target: Target) -> Plan:
    """No record holds such a product. On XLA means that the named backend does better in two steps."""
    backend = registry.open_backend(request.backend or XLA, target)
    chosen = _on(backend, problem, None) if backend.gates(problem) else on_xla(Cause.NOT_COVERED("this gate"))
    return replace(chosen, _problem=problem)


def try_out(chosen: Plan, target: Target, context: LoweringContext) -> Plan:
    """The plan, or XLA in its place if a kernel that nobody demanded would fail."""
    if chosen.backend == XLA or chosen._problem is None or chosen._request.must_use_kernel:
        return chosen
    if chosen._problem in context.failed:
        return _giving_way(chosen, "its kernel does not lower")
    backend = registry.open_backend(chosen.backend, target)
    obstacle = backend.obstacle(as_seen_by(backend, chosen._problem), chosen.config, context.purpose)
    if obstacle is None:
        return chosen
    instead = _giving_way(chosen, obstacle)
    if context.purpose == "run":
        warnings.warn(f"jaxgemm leaves a product to XLA, since {instead.reason}.", stacklevel=2)
    return instead


def _giving_way(chosen: Plan, obstacle: str) -> Plan:
    reasons = (Cause.DECLINED(chosen.backend, obstacle),)
    return replace(chosen, backend=XLA, kernel="reference", config=None, fused=False, _reasons=reasons)


def plan_without_kernel(why: str, request: Request) -> Plan:
    """The plan for work that no kernel covers."""
    if request.must_use_kernel:
        raise UnsupportedError(
            f"backend={request.backend!r} has no kernel for {why}. backend={XLA!r} can run it."
        )
    return on_xla(Cause.NOT_COVERED(why))


def plan_empty(request: Request, target: Target) -> Plan:
    if request.backend and request.must_use_kernel:
        return Plan(registry.open_backend(request.backend, target).name, "none", None, (Cause.EMPTY(),))
    return on_xla(Cause.EMPTY())


def as_seen_by(backend: Backend, problem: AnyProblem) -> AnyProblem:
    if isinstance(problem, Product) and not backend.reads_layouts:
        return problem.unpacked()  # type: ignore[return-value]
    return problem


def _provider_for(request: Request, target: Target) -> Provider | None:
    """That the request leads to. It is known without opening it."""
    found = (x for x in registry.on(target.platform) if x.name == request.backend != XLA)
    return next(found, None) or registry.default_on(target.platform)


def has_quantized_kernels(request: Request, target: Target) -> bool:
    return (provider := _provider_for(request, target)) is None or provider.has_quantized_kernels


def has_attention(request: Request, target: Target) -> bool:
    provider = _provider_for(request, target)
    return request.backend != XLA and provider is not None and provider.has_attention(target)


def has_statistics(request: Request, target: Target) -> bool:
    provider = _provider_for(request, target)
    return (
        provider is not None and provider.has_statistics(target) and request.backend in (None, provider.name)
    )


def input_block(request: Any, target: Target, weights: Quantization, group: int, sizes: Shape) -> int | None:
    provider = _provider_for(request, target) if request.backend != XLA else None
    return provider.input_block(target, request.quantize_inputs, weights, group, sizes) if provider else None


def is_quantized_config(request: Request, target: Target) -> bool:
    """Whether a config was given that no kernel for floats takes."""
    if request.config is None or request.backend is None or not registry.is_present(request.backend, target):
        return False
    kernels = registry.open_backend(request.backend, target).kernels
    return not any(isinstance(request.config, x.config_type) and None in x.formats for x in kernels)


def is_for_this_machine(request: Request) -> bool:
    """Whether a request can be judged while tracing."""
    if request.quantized or request.backend is None:
        return False
    if request.config is not None and registry.is_present(request.backend):
        return registry.open_backend(request.backend).takes(request.config)
    return request.needs_this_machine


def _named(problem: Problem, request: Request, backend: Backend) -> Plan:
    asked = Cause.ASKED() if request.strict else Cause.PREFERRED()
    if backend.name == XLA:
        return on_xla(asked)
    problem = as_seen_by(backend, problem)
    if request.config is not None:
        return _on(backend, problem, request.config, Cause.GIVEN_CONFIG(asked))
    if tuned := records.lookup(problem, lambda _: backend, backend.name):
        return _on(backend, problem, tuned[1], asked, Cause.TUNED_CONFIG())
    return _on(backend, problem, None, asked)


def _fastest(problem: Problem, target: Target, get_backend: Callable[[str], Backend]) -> Plan:
    provider, tuned = registry.default_on(target.platform), records.lookup(problem, get_backend)
    is_slice = isinstance(problem, Product) and (problem.a.is_slice or problem.b.is_slice)
    # The tuner timed XLA without the copy out of a stack.
    if tuned and tuned[0].name in (provider and provider.name, None if is_slice else XLA):
        return _on(tuned[0], problem, tuned[1], Cause.TUNED())
    if provider is None or target.kind is None:
        return on_xla(Cause.UNKNOWN_DEVICE(target.platform))
    if config := provider.library_config(problem, target):
        return _on(get_backend(XLA), problem, config, Cause.FASTEST(target))
    is_packed = provider.reads_layouts and isinstance(problem, Product) and problem.b.layout is not None
    if not is_packed and (why := provider.declines(problem)):
        return on_xla(why)
    try:
        backend = get_backend(provider.name)
        seen = as_seen_by(backend, problem)
        if is_packed or backend.beats_xla(seen):
            return _on(backend, seen, None, Cause.PACKED() if is_packed else Cause.FASTEST(backend.device))
    except (UnsupportedError, ValueError) as error:
        return on_xla(Cause.DECLINED(provider.name, error))
    return on_xla(Cause.NOT_FASTER(provider.name, backend.device))


def _on(backend: Backend, problem: Problem, config: Config | None, *reasons: Reason) -> Plan:
    return Plan(backend.name, *backend.choose(problem, config), reasons)
