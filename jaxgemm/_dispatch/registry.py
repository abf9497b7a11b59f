"""The providers of backends, as they have registered. Code outside `_backends` knows them only from here."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxgemm._core.backend import Backend, Config
from jaxgemm._core.blocks import Quantization, Shape
from jaxgemm._core.problem import Problem
from jaxgemm._core.reasons import Reason, UnsupportedError
from jaxgemm._core.target import LoweringContext, Target, find_target

XLA = "xla"  # which runs whatever no kernel does


class Passes(NamedTuple):
    """A backend's own, each a function from a graph to a graph."""

    after_import: Sequence[Callable[[Any], Any]] = ()
    before_products: Sequence[Callable[[Any], Any]] = ()
    after_products: Sequence[Callable[[Any], Any]] = ()


class Provider(ABC):
    """What is known of a backend before its driver or its compiler is loaded."""

    name: ClassVar[str]  # what `backend=` calls it
    platforms: ClassVar[Sequence[str] | None] = None  # of JAX's, on which the name means this one. None: all
    default_on: ClassVar[Sequence[str]] = ()  # those on which `backend=None` considers it
    # It is reached by a callback. So its device is this machine's, and `jax.export` cannot store a call.
    runs_on_host: ClassVar[bool] = False
    reads_layouts: ClassVar[bool] = False  # as its `Backend`'s
    has_quantized_kernels: ClassVar[bool] = True
    without_convolutions: ClassVar[str] = "it has no kernels for convolutions"

    @abstractmethod
    def open(self, target: Target) -> Backend:
        """Raises UnsupportedError if there is no such device, or no kernels for it."""

    def takes(self, config: Config) -> bool:
        return False

    def check_process(self) -> None:  # noqa: B027
        """Raises if this process cannot use the backend at all."""

    def declines(self, problem: Problem) -> Reason | None:
        """Why `backend=None` need not even open it."""
        return None

    def has_attention(self, target: Target) -> bool:
        """Whether it, or a library that it prefers, might run attention as one kernel."""
        return False

    def has_statistics(self, target: Target) -> bool:
        """Whether its passes let a product's kernel take the statistics of a loss."""
        return False

    def input_block(
        self, target: Target, dtype: np.dtype, weights: Quantization, group: int, sizes: Shape
    ) -> int | None:
        """If a product is faster with its rows rounded to that type: how many along k are to share a scale.

        `group` is that number for the weights, and `sizes` are m, n and k.
        """
        return None

    def library_config(self, problem: Problem, target: Target) -> Config | None:
        """For a kernel of XLA's backend, if that beats both XLA's own steps and this backend."""
        return None

    def passes(self, graph: Any) -> Passes:
        """For a graph on one of its platforms, whichever backend was asked for."""
        return Passes()

    def while_lowering_scope(self, context: LoweringContext) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def while_lowering_kernel(self, ctx: Any, target: Target) -> AbstractContextManager[None]:
        return contextlib.nullcontext()


_providers: list[Provider] = []


def register(*providers: Provider) -> None:
    _providers.extend(providers)


def names() -> tuple[str, ...]:
    return tuple(dict.fromkeys(x.name for x in _providers))


def named(name: str | None) -> list[Provider]:
    return [x for x in _providers if x.name == name]


def on(platform: str) -> list[Provider]:
    return [x for x in _providers if x.platforms is None or platform in x.platforms]


def default_on(platform: str) -> Provider | None:
    return next((x for x in _providers if platform in x.default_on), None)


def find(name: str, target: Target) -> Provider:
    if found := [x for x in on(target.platform) if x.name == name]:
        return found[0]
    platforms = ", ".join(platform for x in named(name) for platform in x.platforms or ())
    raise UnsupportedError(
        f"backend={name!r} has kernels for {platforms}, not {target}. Use backend={XLA!r}."
    )


def taking(config: Config) -> Provider:
    if found := [x for x in _providers if x.takes(config)]:
        return found[0]
    raise TypeError(f"config must be an OpenCLConfig, or a config from explain or tune, not {config!r}.")


def open_backend(name: str, target: Target | None = None) -> Backend:
    """The named backend for `target`, by default JAX's default device, or UnsupportedError."""
    return find(name, target := target or find_target()).open(target)


def is_present(name: str, target: Target | None = None) -> bool:
    try:
        open_backend(name, target)
    except UnsupportedError:
        return False
    return True


def available(target: Target | None = None) -> list[Backend]:
    return [open_backend(name, target) for name in names() if is_present(name, target)]
