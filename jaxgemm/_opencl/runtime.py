"""Runs jobs on one device, on arrays in host memory."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from jaxgemm._errors import UnsupportedError
from jaxgemm._opencl.description import Description
from jaxgemm._opencl.job import ImageView, Job, Launch, fit_group, split_launch
from jaxgemm._opencl.memory import Retained, Staging, Transfer, choose_transfer
from jaxgemm._opencl.programs import Programs

_READ_IN_PLACE = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
_WRITE_IN_PLACE = cl.mem_flags.WRITE_ONLY | cl.mem_flags.USE_HOST_PTR
_CHANNEL_TYPES = {2: cl.channel_type.HALF_FLOAT, 4: cl.channel_type.FLOAT}


class Session:
    """A context and all that lives in it. After an error it is thrown away: a faulted context stays broken."""

    def __init__(
        self, device: cl.Device, description: Description, transfer: Transfer | None, timed: bool
    ) -> None:
        self.context = cl.Context([device])
        properties = cl.command_queue_properties.PROFILING_ENABLE if timed else 0
        self.queue = cl.CommandQueue(self.context, properties=properties)
        self.transfer = transfer or choose_transfer(self.queue, description)
        self.programs = Programs(self.context)
        self.staging = Staging(self.queue, self.transfer)


class Runtime:
    """Thread-safe: calls take turns, as they would on the device anyway."""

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
        self._open = functools.partial(Session, device, description, transfer, timed)
        self._session: Session | None = None
        self._lock = threading.Lock()
        self._process = os.getpid()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise UnsupportedError(
                "OpenCL cannot be used in a process forked after its first use: the driver's threads are gone. "
                "Start workers with multiprocessing's 'spawn' method"
            )

    @property
    def session(self) -> Session:
        if self._session is None:
            self._session = self._open()
        return self._session

    def build(self, job: Job) -> None:
        """Builds the job's kernels now, so that a failure is raised while tracing."""
        self.check_process()
        with self._lock:
            try:
                for launch in job.launches:
                    self.session.programs.get(launch.source)
            except cl.Error as error:
                raise self._failure(error) from None

    def run(self, job: Job, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> list[cl.Event]:
        """Fills `outputs`, and returns the finished events of the kernels. Arrays are flat, and of bytes."""
        self.check_process()
        with self._lock:
            try:
                return self._run(self.session, job, inputs, outputs)
            except cl.Error as error:
                raise self._failure(error) from None

    def _failure(self, error: cl.Error) -> RuntimeError:
        self._session = None
        self.retained.drop_copies()
        self.has_failed = True
        advice = (
            " Try smaller arrays, a smaller tile or a smaller local_size." if "OUT_OF" in str(error) else ""
        )
        return RuntimeError(f"OpenCL failed on {self.description.name}: {error}.{advice}")

    def _run(
        self, session: Session, job: Job, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
    ) -> list[cl.Event]:
        context, staging, image = session.context, session.staging, job.image
        shared = session.transfer is Transfer.SHARED
        buffers: dict[str | None, Any] = {None: None}
        borrowed: list[cl.Buffer] = []

        for name, host in zip(job.inputs, inputs, strict=True):
            view = image if image and image.buffer == name else None
            if shared and not view:
                buffers[name] = cl.Buffer(context, _READ_IN_PLACE, 0, host)
            else:
                buffers[name] = self._stage(staging, host, view, borrowed)
        for name, host in zip(job.outputs, outputs, strict=True):
            if shared:
                buffers[name] = cl.Buffer(context, _WRITE_IN_PLACE, 0, host)
            else:
                borrowed.append(buffers.setdefault(name, staging.borrow(host.nbytes)))
        for name, size in job.scratch.items():
            borrowed.append(buffers.setdefault(name, staging.borrow(size)))
        if image:
            buffers["image"] = _image_over(context, buffers[image.buffer], image)

        events: list[cl.Event] = []
        try:
            for launch in job.launches:
                self._enqueue(session, launch, buffers, events)
        finally:
            session.queue.finish()  # even on Ctrl-C: no kernel may outlive the arrays that it writes
        for event in events:
            if (status := event.command_execution_status) < 0:
                raise cl.RuntimeError(f"a kernel ended with status {status}")

        if not shared:
            for name, host in zip(job.outputs, outputs, strict=True):
                staging.download(buffers[name], host)
        for buffer in borrowed:
            staging.give_back(buffer)
        return events

    def _stage(
        self, staging: Staging, host: np.ndarray, view: ImageView | None, borrowed: list[cl.Buffer]
    ) -> cl.Buffer:
        """A device copy of `host`, with the row pitch that `view` needs."""
        rows = host.reshape(view.rows if view else 1, -1)
        pitch = view.pitch * view.dtype.itemsize if view else host.nbytes
        size = len(rows) * pitch

        def upload(buffer: cl.Buffer) -> cl.Buffer:
            staging.upload(buffer, rows, pitch)
            return buffer

        padding = None if size == host.nbytes else (len(rows), pitch)
        buffer = self.retained.copy_of(host, padding, lambda: upload(staging.allocate(size)))
        if buffer is None:
            buffer = upload(staging.borrow(size))
            borrowed.append(buffer)
        return buffer

    def _enqueue(
        self, session: Session, launch: Launch, buffers: dict[str | None, Any], events: list[cl.Event]
    ) -> None:
        kernel, limit = session.programs.get(launch.source)
        for index, name in enumerate(launch.buffers):
            kernel.set_arg(index, buffers[name])
        kernel.set_arg(len(launch.buffers), launch.sizes)
        group = fit_group(launch.group, limit, self.description)
        for offset, size in split_launch(launch, group, self.description):
            if events and not self.description.is_cpu:
                session.queue.finish()  # a driver may merge queued launches into one job
            events.append(cl.enqueue_nd_range_kernel(session.queue, kernel, size, group, offset))


def _image_over(context: cl.Context, buffer: cl.Buffer, view: ImageView) -> cl.Image:
    descriptor = cl.ImageDescriptor()
    descriptor.image_type = cl.mem_object_type.IMAGE2D
    descriptor.shape = view.cols // 4, view.rows
    descriptor.pitches = view.pitch * view.dtype.itemsize, 0
    descriptor.num_mip_levels = descriptor.num_samples = 0
    descriptor.buffer = buffer
    pixel = cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[view.dtype.itemsize])
    return cl.Image(context, cl.mem_flags.READ_ONLY, pixel, desc=descriptor)
