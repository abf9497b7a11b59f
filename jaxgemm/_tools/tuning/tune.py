"""`tune`: shares a time budget among a function's products, and records what the searches find."""

import math
import numbers
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from tqdm import tqdm

from jaxgemm._api.explain import Plans, explain
from jaxgemm._core.backend import Backend
from jaxgemm._core.problem import Problem
from jaxgemm._core.target import find_target
from jaxgemm._dispatch import planner, records, registry
from jaxgemm._dispatch.plans import Plan
from jaxgemm._tools.tuning.regions import RegionRace
from jaxgemm._tools.tuning.search import Candidate, Search

_HINTS = 3  # other products' winners that are tried first: they are often good, and often built already


def tune(fn: Callable[..., Any], /, *args: Any, budget_s: float = 60.0) -> Plans:
    """Finds and stores the fastest config for each matrix product in `fn(*args)`, and returns the new plans.

    The backend is searched too, unless the call names one; a call that gives a config is left alone. `fn`
    is only traced, as by `explain`, and candidates run on random operands. So does the whole trace, if it has
    no effects and regions are in question. After `budget_s` seconds the search stops. On Ctrl-C it stores
    what it has found, then lets the interrupt through.
    """
    if isinstance(budget_s, bool) or not isinstance(budget_s, numbers.Real):
        raise TypeError(f"budget_s must be a number of seconds, not {budget_s!r}.")
    if not 0 <= budget_s < math.inf:
        raise ValueError(f"budget_s must be a finite number of seconds from 0 up, not {budget_s!r}.")
    start = time.monotonic()
    plans, race = explain(fn, *args), RegionRace(fn, args)
    searches = searches_for(
        [*plans, *plans._unlisted, *(move for move in plans._moves if move._request.backend is None)]
    )
    run_searches(searches, (budget_s - (time.monotonic() - start)) / (2 if race.choices else 1))
    if race.choices:
        race.run(start + budget_s)
    return explain(fn, *args)


def searches_for(plans: Iterable[Plan]) -> list[Search]:
    """One for each product that has something to choose, however often it occurs."""
    searches: dict[str, Search] = {}
    for plan in plans:
        problem, named = plan._problem, plan._request.backend
        if problem is None or plan._request.config is not None or named == "xla":
            continue
        if named is None:
            backends = _contestants(problem, plan.backend)
        elif plan.backend == named:
            backends = [registry.open_backend(named)]
            problem = planner.as_seen_by(backends[0], problem)
        else:
            continue  # the preferred backend cannot run it
        if (key := f"{named} {records.describe(problem)}") not in searches:
            searches[key] = Search(problem, backends, contest=named is None)
    return list(searches.values())


def run_searches(searches: Sequence[Search], budget_s: float) -> None:
    """The largest product goes first. Each gets an equal share of the time that the others have left."""
    start = time.monotonic()
    limit = start + budget_s
    queue = sorted(searches, key=lambda search: -search.problem.flops)
    layout = "{desc} {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s"
    total = max(budget_s, 1e-3)
    with tqdm(desc="tuning", total=total, bar_format=layout, disable=not queue) as bar:

        def tick() -> None:
            bar.update(min(time.monotonic() - start, total) - bar.n)

        try:
            for done, search in enumerate(queue):
                if (now := time.monotonic()) >= limit:
                    break
                bar.set_description_str(f"tuning product {done + 1} of {len(queue)}")
                try:
                    deadline = now + (limit - now) / (len(queue) - done)
                    search.run(_hints(search, queue[:done]), deadline, limit, tick)
                except (ValueError, jax.errors.JaxRuntimeError) as error:  # such as a lack of memory
                    warnings.warn(f"{records.describe(search.problem)} was not tuned: {error}", stacklevel=3)
                finally:
                    _store(search)
            bar.update(total - bar.n)
        finally:
            jax.clear_caches()  # so that functions compiled with the old plans are planned again
    if missed := sum(search.winner is None for search in queue):
        warnings.warn(
            f"{missed} of {len(queue)} products were not tuned: time ran out, or nothing worked.",
            stacklevel=3,
        )


def _contestants(problem: Problem, home: str) -> list[Backend]:
    """The backends that `backend=None` may pick, `home` first."""
    target = find_target()
    backends = [
        backend
        for backend in registry.available()
        if backend.name in (registry.XLA, getattr(registry.default_on(target.platform), "name", None))
        and planner.as_seen_by(backend, problem) == problem
        and Candidate(backend, None).fits(problem)
    ]
    return sorted(backends, key=lambda backend: backend.name != home)


def _hints(search: Search, finished: Sequence[Search]) -> Iterator[Candidate]:
    """The earlier record, so that a short run does not undo a long one, then similar products' winners."""
    for backend in search.defaults:
        if recorded := records.lookup(search.problem, registry.open_backend, backend.name):
            yield Candidate(*recorded)

    def distance(other: Search) -> float:
        pairs = ((getattr(other.problem, axis, 1), getattr(search.problem, axis, 1)) for axis in "mnk")
        return sum(abs(math.log(x / y)) for x, y in pairs)

    winners = [
        candidate
        for other in sorted(finished, key=distance)
        for candidate in other.standing.best.values()
        if candidate not in other.defaults.values()
    ]
    yield from list(dict.fromkeys(winners))[:_HINTS]


def _store(search: Search) -> None:
    best, seconds = search.standing
    jax_device = registry.open_backend("xla").device
    if best:
        records.store(
            records.make_record(
                search.problem,
                *candidate,
                seconds=seconds[candidate],
                default_seconds=seconds.get(search.defaults[backend]),
                fastest_on=jax_device if search.contest and candidate == search.winner else None,
            )
            for backend, candidate in best.items()
        )
