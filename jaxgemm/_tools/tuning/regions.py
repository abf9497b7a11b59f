"""Times a whole function with no regions, with those that are expected to win, and with all that can form."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from jaxgemm._api.explain import explain
from jaxgemm._api.tracing import split_arrays
from jaxgemm._dispatch import records, region_choice, registry
from jaxgemm._tools import timing
from jaxgemm._tools.accuracy import RandomArray

_MARGIN = 1.03  # by which another choice must beat the estimate


class RegionRace:
    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        arrays, rebuild = split_arrays(args)
        self.traced = jax.make_jaxpr(lambda *given: split_arrays(fn(*rebuild(given)))[0])(*arrays)
        self.scopes: set[str] = set()
        outcomes: dict[Any, region_choice.Choice] = {}
        is_plain = all(isinstance(x.dtype, np.dtype) for x in self.traced.in_avals)
        if jax.default_backend() == "cpu" and is_plain and _may_run(self.traced):
            for choice in region_choice.CHOICES:
                with region_choice.trying(choice, self.scopes):
                    regions = explain(fn, *args).regions
                outcomes.setdefault(tuple((x.products, x.launches) for x in regions), choice)
        self.choices = list(outcomes.values()) if len(outcomes) > 1 else []

    def run(self, deadline: float) -> None:
        """Records the winner, if the estimate and another choice could be compiled in time."""
        inputs = [
            RandomArray(x.shape, x.dtype, 0.1).make(seed)
            if jnp.issubdtype(x.dtype, jnp.floating)
            else jnp.zeros(x.shape, x.dtype)
            for seed, x in enumerate(self.traced.in_avals)
        ]
        calls: dict[region_choice.Choice, timing.Call] = {}
        for choice in self.choices:
            if time.monotonic() < deadline:
                jax.clear_caches()
                with region_choice.trying(choice, set()):
                    compiled = jax.jit(jaxpr_as_fun(self.traced)).lower(*inputs).compile()
                calls[choice] = lambda compiled=compiled: jax.block_until_ready(compiled(*inputs))  # type: ignore[misc]
        jax.clear_caches()
        if len(calls) > 1:
            seconds = timing.race(calls, timing.wall_time, rounds=3)
            best = min(
                seconds, key=lambda choice: seconds[choice] * (1 if choice == "estimated" else _MARGIN)
            )
            backend = registry.open_backend("opencl")
            records.store(
                region_choice.record(x, backend, best, seconds[best], seconds["estimated"])
                for x in self.scopes
            )


def _may_run(jaxpr: Any) -> bool:
    """On made-up inputs: it has no effects, and no loop that might never end."""
    inner = (x for eqn in jaxpr.eqns for x in jaxprs_in_params(eqn.params))
    names = {eqn.primitive.name for eqn in jaxpr.eqns}
    return not jaxpr.effects and names.isdisjoint({"while", "pure_callback"}) and all(map(_may_run, inner))
