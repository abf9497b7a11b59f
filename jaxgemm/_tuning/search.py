"""The search for one product: candidates challenge the best so far, until they or the time run out."""

import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

import jax

from jaxgemm import _timing
from jaxgemm._backend import Backend, Config
from jaxgemm._errors import UnsupportedError
from jaxgemm._problem import Operands, Product
from jaxgemm._tuning.workload import Kernel, Workload, ragged_neighbours

_MARGIN = 0.97  # a challenger must take less than this share of the time: anything closer is noise
_FAR_TOO_SLOW = 5  # times the best
_TURN_S = 0.015

_log = logging.getLogger("jaxgemm.tune")


class Candidate(NamedTuple):
    backend: Backend
    config: Config | None


class Search:
    """At every moment `best`, `winner` and `seconds` hold only what was checked and then raced together."""

    def __init__(self, problem: Product, backends: Sequence[Backend], pool: Executor, jobs: int) -> None:
        """The first of `backends` is the one that runs the product when nothing is tuned."""
        self.problem = problem
        self.defaults = {backend: Candidate(backend, backend.choose(problem).config) for backend in backends}
        self.default = self.defaults[backends[0]]
        self.best: dict[Backend, Candidate] = {}
        self.seconds: dict[Candidate, float] = {}
        self.tried = 0
        self._pool, self._jobs = pool, jobs
        self._kernels: dict[Candidate, Kernel] = {}
        self._workloads: dict[Product, Workload] = {}
        through_host = any(backend.name == "opencl" for backend in backends)
        self._timer = _timing.default_timer(through_host)
        if self._timer is _timing.wall_time:
            self._timer = functools.partial(_timing.wall_time, turn_s=_TURN_S)

    @property
    def winner(self) -> Candidate | None:
        if not self.best:
            return None
        home = self.default.backend
        return min(self.best.values(), key=lambda c: self.seconds[c] * (_MARGIN if c.backend == home else 1))

    def run(
        self, hints: Iterable[Candidate], deadline: float, limit: float, tick: Callable[[], None]
    ) -> None:
        """Tries the defaults, then `hints`, then each backend's own candidates.

        Nothing new starts after `deadline`, and no compilation is waited for past `limit`.
        """
        self._limit = limit
        try:
            self._start()
            candidates = self._candidates(hints)
            while time.monotonic() < deadline and (batch := list(itertools.islice(candidates, self._jobs))):
                for candidate, kernel in self._build(self.problem, batch, deadline).items():
                    if time.monotonic() + self._cost_of_challenge() < limit:
                        self._challenge(candidate, kernel)
                    tick()
        except TimeoutError:
            pass
        finally:
            self._kernels.clear()
            self._workloads.clear()

    def _start(self) -> None:
        kernels = self._build(self.problem, list(self.defaults.values()), self._limit)
        if not kernels:
            return
        self._kernels = kernels
        self.tried += len(kernels)
        self.seconds = self._race(kernels, rounds=2)
        self.best = {candidate.backend: candidate for candidate in kernels}

    def _candidates(self, hints: Iterable[Candidate]) -> Iterator[Candidate]:
        """Each once. The backends take turns, but for those that are hopelessly behind."""
        fastest = min(self.seconds.values(), default=0)
        backends = [b for b, c in self.defaults.items() if self.seconds.get(c, 0) <= _FAR_TOO_SLOW * fastest]
        offers = [map(functools.partial(Candidate, b), b.candidates(self.problem)) for b in backends]
        seen = set(self.defaults.values())
        for candidate in itertools.chain(hints, *itertools.zip_longest(*offers)):
            if candidate and candidate not in seen and candidate.backend in backends:
                seen.add(candidate)
                if _fits(candidate, self.problem):
                    yield candidate

    def _build(
        self, problem: Product, batch: Sequence[Candidate], deadline: float
    ) -> dict[Candidate, Kernel]:
        """The candidates that compile and are right. The machine is idle again when this returns."""
        if problem not in self._workloads:
            self._workloads[problem] = Workload(problem)
        workload = self._workloads[problem]
        # Tracing holds the interpreter's lock, so it stays in this thread; the compilers run beside it.
        futures: dict[Candidate, Future[Kernel]] = {}
        for candidate in batch:
            if time.monotonic() < deadline:
                try:
                    futures[candidate] = self._pool.submit(_compile, workload.lower(*candidate), workload)
                except Exception as error:
                    _drop(candidate, problem, error)
        kernels = {}
        for candidate, future in futures.items():
            error = future.exception(timeout=max(self._limit - time.monotonic(), 0))
            if error is None and workload.is_right(future.result()):
                kernels[candidate] = future.result()
            else:
                _drop(candidate, problem, error or "wrong result")
        return kernels

    def _challenge(self, candidate: Candidate, kernel: Kernel) -> None:
        self.tried += 1
        backend = candidate.backend
        rivals = [rival for rival in self._kernels if rival.backend == backend]
        try:
            if rivals and self._race({candidate: kernel}, 1)[candidate] > self.seconds[self.best[backend]]:
                return
            seconds = self._race(self._kernels | {candidate: kernel}, rounds=3)
        except Exception as error:
            return _drop(candidate, self.problem, error)
        wins = all(seconds[candidate] < _MARGIN * seconds[rival] for rival in rivals)
        best = self.best | ({backend: candidate} if wins and self._is_right_when_ragged(candidate) else {})
        for backend, default in self.defaults.items():
            if default in seconds and seconds[default] <= seconds[best[backend]]:
                best[backend] = default  # an earlier win that did not hold up was luck
        self.best, self.seconds = best, seconds
        standing = {*best.values(), *self.defaults.values()}
        self._kernels = {c: k for c, k in (self._kernels | {candidate: kernel}).items() if c in standing}

    def _is_right_when_ragged(self, candidate: Candidate) -> bool:
        near = next((near for near in ragged_neighbours(self.problem) if _fits(candidate, near)), None)
        return near is not None and bool(self._build(near, [candidate], self._limit))

    def _race(self, kernels: dict[Candidate, Kernel], rounds: int) -> dict[Candidate, float]:
        operands = self._workloads[self.problem].operands
        calls = {
            candidate: functools.partial(_run, kernel, operands) for candidate, kernel in kernels.items()
        }
        return _timing.race(calls, self._timer, rounds)

    def _cost_of_challenge(self) -> float:
        return 3 * sum(max(seconds, _TURN_S) for seconds in self.seconds.values())


def _fits(candidate: Candidate, problem: Product) -> bool:
    try:
        candidate.backend.choose(problem, candidate.config)
    except (UnsupportedError, ValueError):
        return False
    return True


def _compile(lowered: jax.stages.Lowered, workload: Workload) -> Kernel:
    kernel = lowered.compile()
    _run(kernel, workload.operands)  # OpenCL and Mosaic GPU build their programs at the first run
    return kernel


def _run(kernel: Kernel, operands: Operands) -> None:
    kernel(operands)[0].block_until_ready()


def _drop(candidate: Candidate, problem: Product, reason: object) -> None:
    size = f"{problem.m}x{problem.n}x{problem.k}"
    _log.info("Dropped %s %s at %s: %s", candidate.backend.name, candidate.config, size, reason)
