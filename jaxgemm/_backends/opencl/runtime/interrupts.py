"""Lets Ctrl-C through a host callback as KeyboardInterrupt.

XLA runs callbacks on the calling thread, so Python handles signals inside them, and XLA then reports the
exception as an error of its own. It may be raised in JAX's wrapper, before our code runs. So a handler
puts the signal off until the callback has returned, and again in each later one, until XLA has returned too.
"""

import _thread
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

_MARK = "is_jaxgemm_callback"


class _SignalAgain:
    """Raises SIGINT anew when it is dropped. No Python code runs for that, or would get the signal itself."""

    __del__ = _thread.interrupt_main

    def __call__(self, *_: object) -> "_SignalAgain":
        return self  # as a trace function, which is where it is kept


@dataclass(frozen=True)
class _Handler:
    previous: Callable[..., Any]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        wrapper = _wrapper_of_ours(frame)
        if wrapper is None or isinstance(wrapper.f_trace, _SignalAgain):  # a second Ctrl-C does not wait
            self.previous(number, frame)
        else:
            wrapper.f_trace = _SignalAgain()


def _wrapper_of_ours(frame: FrameType | None) -> FrameType | None:
    """The frame that XLA entered, if a callback of ours is running."""
    is_ours = False
    while frame is not None:
        is_ours |= frame.f_globals.get("__package__") == __package__
        if frame.f_code.co_name.endswith("wrapped_callback"):
            return frame if is_ours or hasattr(frame.f_locals.get("callback"), _MARK) else None
        frame = frame.f_back
    return None


def install() -> None:
    """Called again by each callback, since notebooks replace the handler for every cell."""
    handler = signal.getsignal(signal.SIGINT)
    if (
        callable(handler)
        and type(handler) is not _Handler
        and threading.current_thread() is threading.main_thread()
    ):
        signal.signal(signal.SIGINT, _Handler(handler))


def interruptible(callback: Callable[..., Any]) -> Callable[..., Any]:
    install()
    setattr(callback, _MARK, True)
    return callback
