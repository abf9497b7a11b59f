"""The search for one product: candidates challenge the best so far, until they or the time run out."""

import functools
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax

from jaxgemm._core.backend import Backend, Config
from jaxgemm._core.problem import Problem, Product
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._tools import timing
from jaxgemm._tools.timing import Call
from jaxgemm._tools.tuning.workload import Workload, ragged_neighbours

_MARGIN = 0.97  # a challenger must take less than this share of the time: anything closer is noise
_HOPELESS = 8  # a backend whose default takes this many times the fastest gets no more of the budget
_SPAN_S = 0.015
_ROUNDS = 3
_JOBS = min(os.cpu_count() or 1, 8)

_log = logging.getLogger("jaxgemm.tune")
T = TypeVar("T")


class Candidate(NamedTuple):
    backend: Backend
    config: Config | None

    def fits(self, problem: Problem) -> bool:
        try:
            self.backend.choose(problem, self.config)
        except (UnsupportedError, ValueError):
            return False
        return True


class Standing(NamedTuple):
    """Checked candidates, with their times from one race. Replaced whole, so Ctrl-C cannot tear it."""

    best: dict[Backend, Candidate]
    seconds: dict[Candidate, float]


class Search:
    def __init__(self, problem: Problem, backends: Sequence[Backend], *, contest: bool) -> None:
        """The first of `backends` runs the product now. `contest`: none was named."""
        self.problem = problem
        self.contest = contest
        self.defaults = {backend: Candidate(backend, backend.choose(problem).config) for backend in backends}
        self.default = self.defaults[backends[0]]
        self.standing = Standing({}, {})
        self.tried = 0
        self._calls: dict[Candidate, Call] = {}
        self._workloads: dict[Problem, Workload] = {}
        self._limit = 0.0
        self._timer = timing.default_timer(any(backend.name == "opencl" for backend in backends))
        if self._timer is timing.wall_time:
            self._timer = functools.partial(timing.wall_time, span_s=_SPAN_S)

    @property
    def winner(self) -> Candidate | None:
        best, seconds = self.standing
        home = self.default.backend
        return min(
            best.values(), key=lambda c: seconds[c] * (_MARGIN if c.backend == home else 1), default=None
        )

    def run(
        self, hints: Iterable[Candidate], deadline: float, limit: float, tick: Callable[[], None]
    ) -> None:
        """Tries the defaults, then `hints`, then each backend's own candidates.

        It stops with the batch of candidates in which `deadline` passes, and waits for none past `limit`.
        """
        self._limit = limit
        self._pool = ThreadPoolExecutor(_JOBS)
        try:
            self._calls = self._build(self.problem, list(self.defaults.values()))
            self.tried += len(self._calls)
            for candidate in list(self._calls):
                if candidate != self.default and candidate.config and not self._is_right_nearby(candidate):
                    del self._calls[candidate]
            seconds = timing.race(self._calls, self._timer, _ROUNDS)
            self.standing = Standing({candidate.backend: candidate for candidate in seconds}, seconds)
            candidates = self._candidates(hints)
            while batch := list(itertools.islice(candidates, _JOBS)):
                tick()
                for candidate, call in self._build(self.problem, batch).items():
                    self._challenge(candidate, call)
                if time.monotonic() >= deadline:
                    break
        except TimeoutError:
            pass
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._calls, self._workloads = {}, {}

    def _candidates(self, hints: Iterable[Candidate]) -> Iterator[Candidate]:
        """Each once, the backends alternating."""
        seconds = self.standing.seconds
        slowest = _HOPELESS * min(seconds.values(), default=0)
        backends = [
            backend for backend, default in self.defaults.items() if seconds.get(default, 0) <= slowest
        ]
        offers = [map(functools.partial(Candidate, b), b.candidates(self.problem)) for b in backends]
        seen = set(self.defaults.values())
        for candidate in itertools.chain(
            hints, itertools.chain.from_iterable(itertools.zip_longest(*offers))
        ):
            if candidate and candidate not in seen and candidate.backend in backends:
                seen.add(candidate)
                if candidate.fits(self.problem):
                    yield candidate

    def _build(self, problem: Problem, batch: Sequence[Candidate]) -> dict[Candidate, Call]:
        """The candidates that build and are right. They compile side by side, and never during a timing."""
        x64 = jax.config.read("jax_enable_x64")  # which may be set for this thread alone

        def in_thread(work: Callable[..., T], *args: object) -> T:
            with jax.enable_x64(x64):
                return work(*args)

        if problem not in self._workloads:
            making = self._pool.submit(in_thread, Workload, problem)
            self._workloads[problem] = making.result(self._time_left())
        build = self._workloads[problem].build
        futures = {c: self._pool.submit(in_thread, build, c.backend, c.config) for c in batch}
        for candidate, future in futures.items():
            if error := future.exception(self._time_left()):
                _drop(candidate, problem, error)
        return {candidate: future.result() for candidate, future in futures.items() if not future.exception()}

    def _challenge(self, candidate: Candidate, call: Call) -> None:
        best, seconds = self.standing
        if self._time_left() < 2 * _ROUNDS * sum(seconds.values()):
            raise TimeoutError
        self.tried += 1
        calls = self._calls | {candidate: call}
        rivals = [rival for rival in self._calls if rival.backend == candidate.backend]
        try:
            # One sampling weeds out the slow. The rest meet the default and the best so far in a full race.
            if rivals and min(self._timer(call)) > seconds[best[candidate.backend]]:
                return _drop(candidate, self.problem, "slower than the best so far")
            seconds = timing.race(calls, self._timer, _ROUNDS)
        except Exception as error:
            return _drop(candidate, self.problem, error)
        best = dict(best)
        if all(seconds[candidate] < _MARGIN * seconds[rival] for rival in rivals) and self._is_right_nearby(
            candidate
        ):
            best[candidate.backend] = candidate
        for backend, default in self.defaults.items():
            if default in seconds and seconds[default] <= seconds[best[backend]]:
                best[backend] = default  # a win that does not hold up was luck
        kept = {*best.values(), *self.defaults.values()} & calls.keys()
        self._calls = {c: calls[c] for c in kept}
        self.standing = Standing(best, {c: seconds[c] for c in kept})

    def _is_right_nearby(self, candidate: Candidate) -> bool:
        if not isinstance(self.problem, Product):  # its record serves no other problem
            return True
        near = next((near for near in ragged_neighbours(self.problem) if candidate.fits(near)), None)
        return near is not None and bool(self._build(near, [candidate]))

    def _time_left(self) -> float:
        return max(self._limit - time.monotonic(), 0)


def _drop(candidate: Candidate, problem: Problem, reason: object) -> None:
    level = logging.WARNING if isinstance(reason, ArithmeticError) else logging.INFO
    _log.log(
        level, "Dropped %s %s at %s: %s", candidate.backend.name, candidate.config, problem.summary, reason
    )
