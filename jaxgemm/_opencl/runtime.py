"""Guards a device against threads, forks and its own failures."""

import functools
import os
import threading
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from jaxgemm._errors import UnsupportedError
from jaxgemm._opencl.description import Description
from jaxgemm._opencl.discovery import describe, select_device
from jaxgemm._opencl.job import Job
from jaxgemm._opencl.memory import Transfer
from jaxgemm._opencl.retained import Retained
from jaxgemm._opencl.session import EventError, Session

_runtimes: dict[str | None, "Runtime"] = {}  # by PYOPENCL_CTX
_opening = threading.Lock()  # not every driver survives being started by two threads at once
_first_user: int | None = None  # the process in which the drivers were started


def open_runtime() -> "Runtime":
    """The runtime of the chosen device. Its context is made only when a kernel is needed."""
    global _first_user
    _first_user = _first_user or os.getpid()
    refuse_forked_child()
    wanted = os.environ.get("PYOPENCL_CTX")
    with _opening:
        if wanted not in _runtimes:
            try:
                device = select_device()
                _runtimes[wanted] = Runtime(device, describe(device))
            except (cl.Error, OSError) as error:
                raise UnsupportedError(f"OpenCL could not be started: {error}") from None
        return _runtimes[wanted]


def refuse_forked_child() -> None:
    if _first_user not in (None, os.getpid()):
        raise UnsupportedError(
            "OpenCL cannot be used in a process forked after its first use: the driver's threads are gone. "
            "Start workers with multiprocessing's 'spawn' method"
        )


class Runtime:
    """Calls take turns, as they would on the device anyway."""

    def __init__(
        self,
        device: cl.Device,
        description: Description,
        transfer: Transfer | None = None,
        *,
        timed: bool = False,
    ) -> None:
        self.device = device
        self.description = description
        self.retained = Retained()
        self.has_failed = False
        self._open = functools.partial(Session, device, description, self.retained, transfer, timed)
        self._session: Session | None = None
        self._lock = threading.Lock()

    @property
    def session(self) -> Session:
        if self._session is None:
            self._session = self._open()
        return self._session

    def build(self, job: Job) -> None:
        """Builds the job's kernels now, so that a failure is raised while tracing."""
        refuse_forked_child()
        with self._lock:
            try:
                self.session.bind(job)
            except cl.Error as error:
                raise RuntimeError(self._recover(error)) from None

    def run(self, job: Job, arrays: Sequence[np.ndarray]) -> list[cl.Event]:
        refuse_forked_child()
        with self._lock:
            try:
                return self.session.run(job, arrays)
            except (cl.Error, EventError) as error:
                raise RuntimeError(self._recover(error)) from None

    def _recover(self, error: Exception) -> str:
        """A faulted context may stay broken, so the next call gets a new one. Returns the message."""
        self._session = None
        self.retained.drop_copies()
        self.has_failed = True
        exhausted = "OUT_OF" in str(error) or "ALLOCATION" in str(error)
        advice = " Try smaller arrays, a smaller tile or a smaller local_size." if exhausted else ""
        return f"OpenCL failed on {self.description.name}: {error}.{advice}"
