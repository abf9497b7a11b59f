"""Guards a device against threads, forks and its own failures."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import pyopencl as cl

from jaxgemm._backends.opencl.codegen.job import Job
from jaxgemm._backends.opencl.description import Description, emulated_gpu, emulating
from jaxgemm._backends.opencl.runtime import interrupts
from jaxgemm._backends.opencl.runtime.discovery import describe, select_device
from jaxgemm._backends.opencl.runtime.launching import EventError, PreboundKernel
from jaxgemm._backends.opencl.runtime.memory import Retained, Transfer
from jaxgemm._backends.opencl.runtime.session import Session
from jaxgemm._core.reasons import UnsupportedError

Result = TypeVar("Result")

_runtimes: dict[tuple[str | None, Description | None], "Runtime"] = {}  # by PYOPENCL_CTX and emulation
_opening = threading.Lock()  # not every driver survives being started by two threads at once
_forked_after_use = False


def open_runtime() -> "Runtime":
    """The runtime of the chosen device. Its context is made only when a kernel is needed."""
    _watch_for_forks()
    refuse_forked_child()
    wanted = os.environ.get("PYOPENCL_CTX"), (gpu := emulated_gpu())
    with _opening:
        if wanted not in _runtimes:
            try:
                device = select_device()
                real = describe(device)
                _runtimes[wanted] = Runtime(device, emulating(real, gpu) if gpu else real)
            except (cl.Error, OSError) as error:
                raise UnsupportedError(f"OpenCL could not be started: {error}") from None
        return _runtimes[wanted]


@functools.cache
def _watch_for_forks() -> None:
    def note_fork() -> None:
        global _forked_after_use
        _forked_after_use = True

    if hasattr(os, "register_at_fork"):  # Windows does not fork
        os.register_at_fork(after_in_child=note_fork)


def refuse_forked_child() -> None:
    if _forked_after_use:
        raise UnsupportedError(
            "OpenCL cannot be used in a process forked after its first use: the driver's threads are gone. "
            "Start workers with multiprocessing's 'spawn' method"
        )


class Runtime:
    """Calls run one at a time, as they would on the device anyway."""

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
        self.failure = ""  # the last launch that failed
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
        self._locked(Session.bind, job)

    def build_kernels(self, jobs: Sequence[Job]) -> None:
        self._locked(Session.build, jobs)

    def run(self, job: Job, arrays: Sequence[Any]) -> list[cl.Event]:
        interrupts.install()
        return self._locked(Session.run, job, arrays)

    def callback(self, job: Job, likes: Sequence[jax.ShapeDtypeStruct]) -> Callable[..., None]:
        """`run` as `buffer_callback` calls it. `likes` describe the job's inputs, then its outputs."""
        idle: list[tuple[Session, PreboundKernel]] = []

        def in_place(_context: object, outputs: list[Any], *inputs: Any) -> None:
            self.run(job, [*inputs, *outputs])

        def by_prebound_kernel(_context: object, outputs: list[Any], *inputs: Any) -> None:
            """Written flat and without the lock: here every call of a function costs a microsecond or two."""
            try:
                session, kernel = taken = idle.pop()
            except IndexError:
                taken = None
            if not taken or session is not self._session or _forked_after_use:
                session, kernel = taken = self._locked(lambda new: (new, new.prebind(job, likes)))
            try:
                kernel.run(inputs, outputs)
            except (cl.Error, EventError) as error:
                with self._lock:
                    raise RuntimeError(self._recover(error)) from None
            idle.append(taken)

        nbytes = sum(like.size * like.dtype.itemsize for like in likes)
        is_tiny = self._locked(Session.can_prebind, job, nbytes)
        return interrupts.interruptible(by_prebound_kernel if is_tiny else in_place)

    def _locked(self, work: Callable[..., Result], *arguments: Any) -> Result:
        refuse_forked_child()
        with self._lock:
            try:
                return work(self.session, *arguments)
            except (cl.Error, EventError) as error:
                raise RuntimeError(self._recover(error)) from None

    def _recover(self, error: Exception) -> str:
        """A faulted context may stay broken, so the next call gets a new one. Returns the message."""
        self._session = None
        self.retained.drop_copies()
        exhausted = "OUT_OF" in str(error) or "ALLOCATION" in str(error)
        advice = " Try smaller arrays, a smaller tile or a smaller local_size." if exhausted else ""
        self.failure = f"OpenCL failed on {self.description.name}: {error}"
        return f"{self.failure}.{advice}"
