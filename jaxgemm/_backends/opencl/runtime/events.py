"""Waiting for kernels, and finding out whether they ran."""

import os
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_POLLS = range(200)


class EventError(Exception):
    """A command that the driver accepted did not complete."""


def completes_at_once(event: cl.Event) -> bool:
    """Polls for a moment: going to sleep and being woken takes longer than a brief kernel does."""
    for _ in _POLLS:
        if event.get_info(_STATUS) == 0:
            return True
        os.sched_yield()
    return False


def wait_for(queue: cl.CommandQueue, events: Sequence[cl.Event]) -> None:
    queue.finish()
    for event in events:
        status: Any = event.get_info(_STATUS)
        if status < 0:
            raise EventError(f"a kernel ended with status {cl.status_code.to_string(status, '%d')}")  # type: ignore[operator]
