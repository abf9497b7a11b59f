"""NVIDIA's other cards since Ampere. They get the kernel for a few rows by quantized weights, which needs
neither wgmma nor TMA. None was at hand, so its configs are Hopper's, within each card's shared memory."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxgemm._backends.hopper.backend import INSTEAD, HopperBackend, check_jax
from jaxgemm._backends.hopper.chip import CHIPS, find_chip, load_chip
from jaxgemm._backends.hopper.choice import quantized
from jaxgemm._backends.hopper.config import WeightOnlyConfig
from jaxgemm._core.backend import Choice, Config
from jaxgemm._core.blocks import E4M3, E5M2
from jaxgemm._core.problem import Problem, Product
from jaxgemm._core.reasons import Cause, Reason, UnsupportedError

# By compute capability: the KB of shared memory that a block can have, and the names of cards.
_GENERATIONS = {
    "8.0": (163, r"\b(A100|A800|A30)\b"),
    "8.9": (99, r"\b(L4|L20|L40S?)\b|RTX 40[5-9]0|\bAda\b"),
    "10.0": (227, r"\bG?B[12]00\b"),
    "12.0": (99, r"RTX 50[5-9]0|RTX PRO"),
    "8.6": (99, r"\b(A2|A10G?|A16|A40)\b|RTX (30[5-9]0|A\d+)"),
}
_LARGEST_TILE = 1024  # a larger one spills registers there
_MOST_ROWS = 32  # one tile of them, so that the weights are read once


def open_backend(device_kind: str, cores: int | None, *, interpret: bool = False) -> HopperBackend:
    """For any NVIDIA card."""
    capability, chip = _capability(device_kind), find_chip(device_kind)
    if chip is None and capability is None:
        raise UnsupportedError(
            f"the Pallas GPU kernels need Ampere or later, not {device_kind}; {INSTEAD} run there"
        )
    check_jax(device_kind)
    if chip:
        return HopperBackend(device_kind, chip.with_cores(cores), interpret)
    return OtherCard(
        device_kind, load_chip(CHIPS / "h100.json").with_cores(cores), interpret, capability or ""
    )


def _capability(kind: str) -> str | None:
    """A card that is only described has nothing but its name."""
    present = (getattr(x, "compute_capability", None) for x in jax.local_devices() if x.device_kind == kind)
    named = (name for name, (_, pattern) in _GENERATIONS.items() if re.search(pattern, kind))
    found = next(present, None) or next(named, None)
    return found if found in _GENERATIONS else None


@dataclass(frozen=True)
class OtherCard(HopperBackend):
    capability: str = "8.0"

    kernels = tuple(x for x in HopperBackend.kernels if x.config_type is WeightOnlyConfig)

    def choose(self, problem: Problem, config: Config | None = None) -> Choice:
        if why := self._refusal(problem):
            raise UnsupportedError(f"{why}; {INSTEAD} run this")
        choice = super().choose(problem, config)
        if not self._fits(problem, choice.config):
            raise ValueError(f"{choice.config} does not fit in the shared memory of {self.device_kind}")
        return choice

    def _refusal(self, problem: Problem) -> str | None:
        if not isinstance(problem, Product) or problem.a.is_quantized or not problem.b.is_quantized:
            return f"on {self.device_kind}, Pallas has a kernel only for float rows by quantized weights"
        if problem.b.dtype in (E4M3, E5M2) and self.capability in ("8.0", "8.6"):
            return f"{self.device_kind} cannot convert fp8"
        return quantized.refusal(problem)

    def _fits(self, problem: Any, config: Any) -> bool:
        return (
            quantized.shared_bytes(quantized.as_read(problem), config)
            <= _GENERATIONS[self.capability][0] << 10
        )

    def candidates(self, problem: Problem) -> Iterable[Config]:
        if not isinstance(problem, Product) or self._refusal(problem):
            return ()
        of_hopper = quantized.weight_only_candidates(quantized.as_read(problem), self.chip)
        configs = (replace(x, cols=min(x.cols, _LARGEST_TILE // x.rows)) for x in of_hopper)
        return dict.fromkeys(
            x if self._fits(problem, x) else replace(x, warpgroups=x.warpgroups // 2) for x in configs
        )

    def beats_xla(self, problem: Problem) -> bool:
        self.choose(problem)
        assert isinstance(problem, Product)
        return problem.typical_group().m <= _MOST_ROWS and quantized.beats_xla(problem)

    def gates(self, problem: Product) -> bool:
        return self.shared_config([problem]) is not None

    def statistics_config(self, problem: Product) -> Config | None:
        return None

    def shared_config(self, problems: Sequence[Product], partner: int = 0) -> Config | None:
        if any(x.grouped or x.m > _MOST_ROWS or self._refusal(x) for x in problems):
            return None
        config = self.default_config(quantized.joined_product(problems))
        is_fit = isinstance(config, WeightOnlyConfig) and config.splits == 1
        return config if is_fit and all(self._fits(x, config) for x in problems) else None

    def caveats(self, problem: Product) -> Iterable[Reason]:
        return [Cause.TRANSPOSED()] * (not problem.b.k_major)
