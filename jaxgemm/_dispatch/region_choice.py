"""Whether an accelerated function with `backend=None` forms regions: as estimated, or as `tune` measured."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Literal, get_args

from jaxgemm._core.backend import Backend
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._dispatch import records

Choice = Literal["estimated", "none", "all"]
CHOICES: tuple[Choice, ...] = get_args(Choice)
_trial = contextvars.ContextVar[tuple[Choice, set[str]] | None]("jaxgemm_region_trial", default=None)


@contextlib.contextmanager
def trying(choice: Choice, seen: set[str]) -> Iterator[None]:
    """Every function gets this choice, and its digest is added to `seen`."""
    token = _trial.set((choice, seen))
    try:
        yield
    finally:
        _trial.reset(token)


def lookup(digest: str, get_device: Callable[[], str]) -> Choice:
    """`get_device` is called only if there is a record, so that no driver is opened needlessly."""
    if trial := _trial.get():
        trial[1].add(digest)
        return trial[0]
    with contextlib.suppress(UnsupportedError):
        for found in records.of({"regions": digest}):
            if (choice := (found["config"] or {}).get("choice")) in CHOICES and found[
                "device"
            ] == get_device():
                return choice
    return "estimated"


def record(
    digest: str, backend: Backend, choice: Choice, seconds: float, default_seconds: float
) -> records.Record:
    return {
        "product": {"regions": digest},
        "backend": backend.name,
        "device": backend.device,
        "kernel": "regions",
        "config": {"choice": choice},
        "fastest_on": None,
        "microseconds": round(seconds * 1e6, 2),
        "default_microseconds": round(default_seconds * 1e6, 2),
    }
