"""One OpenCL context, and how a job runs in it. Not thread-safe."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from jaxgemm._backends.opencl.codegen.job import Grid, ImageView, Job, Launch, Piece, fit_group, split_launch
from jaxgemm._backends.opencl.description import Description
from jaxgemm._backends.opencl.runtime import launching
from jaxgemm._backends.opencl.runtime.memory import Retained, Staging, Transfer, as_bytes, choose_transfer
from jaxgemm._backends.opencl.runtime.programs import Programs
from jaxgemm._core.weights import Origin

_READ_IN_PLACE = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
_WRITE_IN_PLACE = cl.mem_flags.WRITE_ONLY | cl.mem_flags.USE_HOST_PTR
_BRIEF_WORK = 2_000_000  # some tens of microseconds on a CPU
_CHANNEL_TYPES = {2: cl.channel_type.HALF_FLOAT, 4: cl.channel_type.FLOAT}


class BoundLaunch(NamedTuple):
    kernel: cl.Kernel
    arguments: list[tuple[int, int]]  # positions among the kernel's arguments and among the job's buffers
    group: Grid
    pieces: list[Piece]


class BoundJob(NamedTuple):
    """A job with all but its buffers settled, since a small product spends most of its time in Python."""

    launches: list[BoundLaunch]
    host_flags: list[int]  # empty unless the kernels work in the caller's arrays and need nothing else
    is_brief: bool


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
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if timed else 0
        self.queue = cl.CommandQueue(self.context, properties=properties)
        self.transfer = transfer or choose_transfer(self.queue, description)
        self.programs = Programs(self.context)
        self.staging = Staging(self.queue, self.transfer)
        self._description = description
        self._retained = retained
        self._bound: weakref.WeakKeyDictionary[Job, BoundJob] = weakref.WeakKeyDictionary()

    def bind(self, job: Job) -> BoundJob:
        """Builds the job's kernels, or fetches them from the cache."""
        if job not in self._bound:
            in_place = self.transfer is Transfer.SHARED and not job.scratch and not job.image
            flags = [_READ_IN_PLACE] * len(job.inputs) + [_WRITE_IN_PLACE] * len(job.outputs)
            work = sum(math.prod(launch.grid) * launch.item_work for launch in job.launches)
            self._bound[job] = BoundJob(
                [self._bind(launch, job) for launch in job.launches],
                flags if in_place else [],
                is_brief=self._description.is_cpu and work < _BRIEF_WORK,
            )
        return self._bound[job]

    def run(self, job: Job, arrays: Sequence[np.ndarray]) -> list[cl.Event]:
        """`arrays` are the job's inputs, then its outputs, all C-contiguous. Returns the kernels' events."""
        bound = self._bound.get(job) or self.bind(job)
        if bound.host_flags:
            return self._launch(bound, self._buffers_over(bound, arrays))

        shared = self.transfer is Transfer.SHARED
        inputs, outputs = arrays[: len(job.inputs)], arrays[len(job.inputs) :]
        buffers: dict[str, Any] = {}
        borrowed: list[cl.Buffer] = []

        def borrow(size: int) -> cl.Buffer:
            borrowed.append(self.staging.borrow(size))
            return borrowed[-1]

        for name, host in zip(job.inputs, inputs, strict=True):
            view = job.image if job.image and job.image.buffer == name else None
            if shared and not view:
                buffers[name] = cl.Buffer(self.context, _READ_IN_PLACE, 0, host)
            else:
                buffers[name] = self._stage(as_bytes(host), job.origins.get(name), view, borrow)
        for name, host in zip(job.outputs, outputs, strict=True):
            buffers[name] = (
                cl.Buffer(self.context, _WRITE_IN_PLACE, 0, host) if shared else borrow(host.nbytes)
            )
        buffers |= {name: borrow(size) for name, size in job.scratch.items()}
        if job.image:
            buffers["image"] = self._image_over(buffers[job.image.buffer], job.image)

        events = self._launch(bound, list(buffers.values()))
        if not shared:
            for name, host in zip(job.outputs, outputs, strict=True):
                self.staging.download(buffers[name], as_bytes(host))
        for buffer in borrowed:
            self.staging.give_back(buffer)
        return events

    def can_prebind(self, job: Job, nbytes: int) -> bool:
        """`nbytes` is the size of the job's inputs and outputs together."""
        bound = self.bind(job)
        pieces = sum(len(launch.pieces) for launch in bound.launches)
        return bool(bound.host_flags) and nbytes <= launching.PREBOUND_BYTES and pieces == 1

    def prebind(self, job: Job, likes: Sequence[Any]) -> launching.PreboundKernel:
        """`likes` have the shapes and types of the job's inputs, then of its outputs."""
        kernel, arguments, group, (piece,) = self._bind(job.launches[0], job)
        hosts = [np.empty(like.shape, like.dtype) for like in likes]
        buffers = self._buffers_over(self.bind(job), hosts)
        for index, position in arguments:
            kernel.set_arg(index, buffers[position])
        return launching.PreboundKernel(
            self.queue, kernel, piece.size, group, hosts, buffers, len(job.inputs)
        )

    def _buffers_over(self, bound: BoundJob, hosts: Sequence[np.ndarray]) -> list[cl.Buffer]:
        return [
            cl.Buffer(self.context, flags, 0, x) for flags, x in zip(bound.host_flags, hosts, strict=True)
        ]

    def _bind(self, launch: Launch, job: Job) -> BoundLaunch:
        names = [*job.inputs, *job.outputs, *job.scratch, "image"]
        kernel = cl.Kernel(self.programs.get(launch.source), launch.source.kernel)
        for index, name in enumerate(launch.buffers):
            if name is None:
                kernel.set_arg(index, None)
        kernel.set_arg(len(launch.buffers), launch.sizes)
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.queue.device)
        group = fit_group(launch.group, limit, self._description)
        arguments = [(index, names.index(name)) for index, name in enumerate(launch.buffers) if name]
        return BoundLaunch(kernel, arguments, group, list(split_launch(launch, group, self._description)))

    def _launch(self, bound: BoundJob, buffers: list[Any]) -> list[cl.Event]:
        queue = self.queue
        events: list[cl.Event] = []
        try:
            for kernel, arguments, group, pieces in bound.launches:
                for index, position in arguments:
                    kernel.set_arg(index, buffers[position])
                for offset, size in pieces:
                    if events and not self._description.is_cpu:
                        queue.finish()  # or the driver may merge the pieces into one long job again
                    events.append(cl.enqueue_nd_range_kernel(queue, kernel, size, group, offset))
            if not (bound.is_brief and all(map(launching.completes_at_once, events))):
                launching.wait_for(queue, events)
        except BaseException:
            queue.finish()  # even on Ctrl-C: no kernel may outlive the arrays that it writes
            raise
        return events

    def _stage(
        self,
        host: np.ndarray,
        origin: Origin | None,
        view: ImageView | None,
        borrow: Callable[[int], cl.Buffer],
    ) -> cl.Buffer:
        """A device copy of the bytes `host`, with the row pitch that `view` needs."""
        rows = host.reshape(view.rows if view else 1, -1)
        pitch = view.pitch * view.dtype.itemsize if view else host.nbytes
        size = len(rows) * pitch

        def upload(buffer: cl.Buffer) -> cl.Buffer:
            self.staging.upload(buffer, rows, pitch)
            return buffer

        padding = None if size == host.nbytes else (len(rows), pitch)
        buffer = self._retained.copy_of(host, origin, padding, lambda: upload(self.staging.allocate(size)))
        return upload(borrow(size)) if buffer is None else buffer

    def _image_over(self, buffer: cl.Buffer, view: ImageView) -> cl.Image:
        descriptor: Any = cl.ImageDescriptor()
        descriptor.image_type = cl.mem_object_type.IMAGE2D
        descriptor.shape = view.cols // 4, view.rows
        descriptor.pitches = view.pitch * view.dtype.itemsize, 0
        descriptor.num_mip_levels = descriptor.num_samples = 0
        descriptor.buffer = buffer
        pixel = cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[view.dtype.itemsize])
        return cl.Image(self.context, cl.mem_flags.READ_ONLY, pixel, desc=descriptor)
