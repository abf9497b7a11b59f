"""Runs cases: compiles them all, checks them all, then times one at a time on an otherwise idle machine."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxgemm._dispatch.registry import open_backend
from jaxgemm._tools import timing
from jaxgemm._tools.accuracy import require_memory
from jaxgemm._tools.bench.cases import Bound, Case, bind_jax

OURS = "jaxgemm"


@dataclass
class Measurement:
    """One contender's part in a case."""

    seconds: float | None = None
    error: float | None = None  # against float64, relative in the 2-norm
    first_call_s: float = 0.0  # tracing, compiling and the first run, beside other cases unless jobs is 1
    scratch_bytes: int | None = None  # that XLA sets aside, beyond the arguments and the results
    failure: str | None = None


@dataclass
class Result:
    group: str
    case: str
    flops: int
    bytes: int
    backend: str = ""
    device: str = ""
    kernel: str = ""
    config: str = ""
    timer: str = ""
    extra_bytes: int | None = None
    is_whole_job: bool = False
    contenders: dict[str, Measurement] = field(default_factory=dict)

    @property
    def ours(self) -> Measurement:
        return self.contenders[OURS]

    @property
    def failures(self) -> dict[str, str]:
        return {name: part.failure for name, part in self.contenders.items() if part.failure}

    @property
    def ratios(self) -> dict[str, float]:
        """Each peer's time over ours: above 1, jaxgemm is faster."""
        return {
            name: peer.seconds / self.ours.seconds
            for name, peer in self.contenders.items()
            if name != OURS and peer.seconds and self.ours.seconds
        }


def run(cases: Sequence[Case], *, jobs: int, rounds: int = 3) -> Iterator[Result]:
    """A failure is recorded with its contender and stops nothing else. With no rounds nothing is timed."""
    trials = [_Trial(case) for case in cases]
    pool = ThreadPoolExecutor(jobs)
    try:
        # Tracing holds the interpreter's lock, so it stays here; the compilers run beside it.
        compiling = []
        for trial in _progress(trials, "tracing"):
            trial.lower()
            compiling.append(pool.submit(trial.compile))
            if jobs == 1:
                compiling[-1].result()
        for future in _progress(compiling, "compiling"):
            future.result()
        # Nothing runs on the device until now, or it would disturb XLA's autotuning.
        if timing.on_cuda():  # PyTorch's waiting for the card breaks a graph that XLA is recording
            pool = ThreadPoolExecutor(1)
        for future in _progress([pool.submit(trial.check) for trial in trials], "checking"):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    for trial in _progress(trials, "timing"):
        if rounds:
            trial.time(rounds)
        yield trial.result


def geometric_means(results: Sequence[Result]) -> dict[str, float]:
    peers = dict.fromkeys(peer for result in results for peer in result.ratios)
    return {p: statistics.geometric_mean(r.ratios[p] for r in results if p in r.ratios) for p in peers}


def _progress(items: Sequence[Any], stage: str) -> Any:
    return tqdm(items, stage, leave=False, disable=None)


class _Trial:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.functions = {
            name: jax.jit(f, donate_argnums=case.donated)
            for name, f in {OURS: case.ours, "XLA": case.xla, **case.peers}.items()
            if f
        }
        contenders = {name: Measurement() for name in (*self.functions, *case.libraries)}
        self.result = Result(case.group, case.name, case.flops, case.nbytes, contenders=contenders)
        self.result.is_whole_job = case.is_whole_job
        self.lowered: dict[str, jax.stages.Lowered] = {}

    def lower(self) -> None:
        with self._attempt(OURS):
            require_memory([*self.case.operands, self.case.output])
            plans = self.case.plans()
            for attribute in "backend", "kernel", "config":
                values = dict.fromkeys(str(getattr(plan, attribute)) for plan in plans)
                setattr(self.result, attribute, ", ".join(values))
            if not self.case.traffic:
                self.result.flops = self.case.flops or getattr(plans, "totals", self.case).flops
            self.result.device = open_backend(plans[0].backend).device
        for name, function in self.functions.items():
            if not self.result.ours.failure:
                with self._attempt(name, is_first_call=True):
                    self.lowered[name] = function.lower(*self.case.abstract_arguments(name == OURS))

    def compile(self) -> None:
        """One after the other, the peer first, so that a product that both leave to XLA is autotuned once."""
        while self.lowered:
            name, lowered = self.lowered.popitem()
            with self._attempt(name, is_first_call=True):
                # The jitted function finds this in JAX's cache. It is what users call, and what is timed:
                # a `Compiled` with a host callback is dispatched more slowly.
                memory: Any = lowered.compile().memory_analysis()
                self.result.contenders[name].scratch_bytes = memory and memory.temp_size_in_bytes

    def check(self) -> None:
        contenders, inputs = self._bind()
        for name, (_, compute) in contenders.items():
            if compute is None:
                continue
            with self._attempt(name, is_first_call=True):
                output = compute() if self.case.is_whole_job else jax.device_get(compute())
            if not self.result.contenders[name].failure:
                with self._attempt(name):
                    given = inputs if self.case.is_whole_job else [np.asarray(x) for x in inputs]
                    error = self.case.check(given, output)
                    relative = error.relative if np.isfinite(error.relative) else None
                    self.result.contenders[name].error = relative
                    if not error.worst <= self.case.tolerance:
                        raise ArithmeticError(
                            f"wrong result: off by {error.worst:.2g} of the largest value, "
                            f"where rounding explains {self.case.tolerance:.2g}"
                        )

    def time(self, rounds: int) -> None:
        names = {bound.call: name for name, bound in self._bind(self.case.copies)[0].items()}
        timer = self.case.timer or timing.default_timer(through_host="opencl" in self.result.backend)
        self.result.timer = timer.__name__.replace("_", " ")

        def guarded(call: timing.Call) -> list[float]:
            if timer is timing.wall_time:
                timing.wait_for_quiet()
            with self._attempt(names[call]):
                return timer(call)
            return [math.nan]

        for name, seconds in timing.race(
            {name: call for call, name in names.items()}, guarded, rounds
        ).items():
            if not self.result.contenders[name].failure:
                self.result.contenders[name].seconds = seconds
        if self.case.extra_bytes and self.result.ours.seconds:
            with self._attempt(OURS):
                self.result.extra_bytes = self.case.extra_bytes()

    def _bind(self, copies: int = 1) -> tuple[dict[str, Bound], list[jax.Array]]:
        """The contenders still standing, on operands made afresh so that only one case's are ever kept."""
        bound: dict[str, Bound] = {}
        inputs: list[jax.Array] = []
        if not self.result.ours.failure:
            with self._attempt(OURS):
                inputs = [operand.make(seed) for seed, operand in enumerate(self.case.operands)]
                jax.block_until_ready(inputs)
        for name, measurement in self.result.contenders.items():
            if not (measurement.failure or self.result.ours.failure):
                with self._attempt(name):
                    sets = ([inputs[0], *map(jnp.copy, inputs[1:])] for _ in range(copies - 1))
                    bound[name] = _in_turn([self._bind_one(name, x) for x in itertools.chain([inputs], sets)])
        return bound, inputs

    def _bind_one(self, name: str, inputs: Sequence[jax.Array]) -> Bound:
        if library := self.case.libraries.get(name):
            return library(*inputs)
        prepare = self.case.prepare if name == OURS else self.case.prepare_peers
        return bind_jax(self.functions[name], prepare(*inputs), self.case.donated)

    @contextlib.contextmanager
    def _attempt(self, name: str, is_first_call: bool = False) -> Iterator[None]:
        measurement, start = self.result.contenders[name], time.perf_counter()
        try:
            yield
        except Exception as error:
            measurement.failure = f"{type(error).__name__}: {error}"
        if is_first_call:
            measurement.first_call_s += time.perf_counter() - start


def _in_turn(bounds: Sequence[Bound]) -> Bound:
    if len(bounds) == 1:
        return bounds[0]
    for bound in bounds:  # a first call may upload or pack
        bound.call()
    calls = itertools.cycle([bound.call for bound in bounds])
    return Bound(lambda: next(calls)(), bounds[0].result)
