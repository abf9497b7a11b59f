"""One OpenCL context, and how a job runs in it. Not thread-safe."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from jaxgemm._opencl.description import Description
from jaxgemm._opencl.job import Grid, ImageView, Job, Launch, Piece, fit_group, split_launch
from jaxgemm._opencl.memory import Retained, Staging, Transfer, as_bytes, choose_transfer
from jaxgemm._opencl.programs import Programs

_READ_IN_PLACE = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
_WRITE_IN_PLACE = cl.mem_flags.WRITE_ONLY | cl.mem_flags.USE_HOST_PTR
_CHANNEL_TYPES = {2: cl.channel_type.HALF_FLOAT, 4: cl.channel_type.FLOAT}


class EventError(Exception):
    """A command that the driver accepted did not complete."""


class BoundLaunch(NamedTuple):
    """A launch with all but its buffers settled, since small products spend most of their time in Python."""

    kernel: cl.Kernel
    buffers: list[tuple[int, str]]
    group: Grid
    pieces: list[Piece]


class Session:
    def __init__(
        self,
        device: cl.Device,
        description: Description,
        retained: Retained,
        transfer: Transfer | None,
        timed: bool,
    ) -> None:
        self.context = cl.Context([device])
        self.queue = cl.CommandQueue(
            self.context, properties=cl.command_queue_properties.PROFILING_ENABLE * timed
        )
        self.transfer = transfer or choose_transfer(self.queue, description)
        self.programs = Programs(self.context)
        self.staging = Staging(self.queue, self.transfer)
        self._description = description
        self._retained = retained
        self._bound: weakref.WeakKeyDictionary[Job, list[BoundLaunch]] = weakref.WeakKeyDictionary()

    def bind(self, job: Job) -> list[BoundLaunch]:
        """Builds the job's kernels, or fetches them from the cache."""
        if (launches := self._bound.get(job)) is None:
            launches = self._bound[job] = [self._bind(launch) for launch in job.launches]
        return launches

    def run(self, job: Job, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> list[cl.Event]:
        """Fills `outputs`, and returns the events of the kernels. All arrays are C-contiguous."""
        launches, image, staging = self.bind(job), job.image, self.staging
        shared = self.transfer is Transfer.SHARED
        buffers: dict[str, Any] = {}
        borrowed: list[cl.Buffer] = []

        for name, host in zip(job.inputs, inputs, strict=True):
            view = image if image and image.buffer == name else None
            if shared and not view:
                buffers[name] = cl.Buffer(self.context, _READ_IN_PLACE, 0, host)
            else:
                buffers[name] = self._stage(as_bytes(host), view, borrowed)
        for name, host in zip(job.outputs, outputs, strict=True):
            if shared:
                buffers[name] = cl.Buffer(self.context, _WRITE_IN_PLACE, 0, host)
            else:
                borrowed.append(buffers.setdefault(name, staging.borrow(host.nbytes)))
        for name, size in job.scratch.items():
            borrowed.append(buffers.setdefault(name, staging.borrow(size)))
        if image:
            buffers["image"] = self._image_over(buffers[image.buffer], image)

        events = self._launch(launches, buffers)
        if not shared:
            for name, host in zip(job.outputs, outputs, strict=True):
                staging.download(buffers[name], as_bytes(host))
        for buffer in borrowed:
            staging.give_back(buffer)
        return events

    def _bind(self, launch: Launch) -> BoundLaunch:
        kernel = cl.Kernel(self.programs.get(launch.source), launch.source.kernel)
        for index, name in enumerate(launch.buffers):
            if name is None:
                kernel.set_arg(index, None)
        kernel.set_arg(len(launch.buffers), launch.sizes)
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.queue.device)
        group = fit_group(launch.group, limit, self._description)
        buffers = [(index, name) for index, name in enumerate(launch.buffers) if name]
        return BoundLaunch(kernel, buffers, group, list(split_launch(launch, group, self._description)))

    def _launch(self, launches: list[BoundLaunch], buffers: dict[str, Any]) -> list[cl.Event]:
        queue = self.queue
        events: list[cl.Event] = []
        try:
            for kernel, arguments, group, pieces in launches:
                for index, name in arguments:
                    kernel.set_arg(index, buffers[name])
                for offset, size in pieces:
                    if events and not self._description.is_cpu:
                        queue.finish()  # or the driver may merge the pieces into one long job again
                    events.append(cl.enqueue_nd_range_kernel(queue, kernel, size, group, offset))
        finally:
            queue.finish()  # even on Ctrl-C: no kernel may outlive the arrays that it writes
        for event in events:
            if (status := event.get_info(cl.event_info.COMMAND_EXECUTION_STATUS)) < 0:
                raise EventError(f"a kernel ended with status {cl.status_code.to_string(status, '%d')}")
        return events

    def _stage(self, host: np.ndarray, view: ImageView | None, borrowed: list[cl.Buffer]) -> cl.Buffer:
        """A device copy of the bytes `host`, with the row pitch that `view` needs."""
        rows = host.reshape(view.rows if view else 1, -1)
        pitch = view.pitch * view.dtype.itemsize if view else host.nbytes
        size = len(rows) * pitch

        def upload(buffer: cl.Buffer) -> cl.Buffer:
            self.staging.upload(buffer, rows, pitch)
            return buffer

        padding = None if size == host.nbytes else (len(rows), pitch)
        buffer = self._retained.copy_of(host, padding, lambda: upload(self.staging.allocate(size)))
        if buffer is None:
            buffer = upload(self.staging.borrow(size))
            borrowed.append(buffer)
        return buffer

    def _image_over(self, buffer: cl.Buffer, view: ImageView) -> cl.Image:
        descriptor = cl.ImageDescriptor()
        descriptor.image_type = cl.mem_object_type.IMAGE2D
        descriptor.shape = view.cols // 4, view.rows
        descriptor.pitches = view.pitch * view.dtype.itemsize, 0
        descriptor.num_mip_levels = descriptor.num_samples = 0
        descriptor.buffer = buffer
        pixel = cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[view.dtype.itemsize])
        return cl.Image(self.context, cl.mem_flags.READ_ONLY, pixel, desc=descriptor)
