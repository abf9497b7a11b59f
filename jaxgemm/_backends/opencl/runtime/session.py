"""One OpenCL context, and how a job runs in it. Not thread-safe."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from tqdm import tqdm

from jaxgemm._backends.opencl.codegen import sequence
from jaxgemm._backends.opencl.codegen.assembly import Source
from jaxgemm._backends.opencl.codegen.functions import through_functions
from jaxgemm._backends.opencl.codegen.job import (
    Constant,
    Grid,
    ImageView,
    Job,
    Launch,
    Piece,
    fit_group,
    split_launch,
    work_per_core,
)
from jaxgemm._backends.opencl.description import Description
from jaxgemm._backends.opencl.runtime import launching, pocl
from jaxgemm._backends.opencl.runtime.helpers import building_beside
from jaxgemm._backends.opencl.runtime.imports import Importer
from jaxgemm._backends.opencl.runtime.memory import Retained, Staging, Transfer, as_bytes, choose_transfer
from jaxgemm._backends.opencl.runtime.programs import Programs
from jaxgemm._backends.opencl.runtime.sequences import BoundSequence
from jaxgemm._core.target import cache_folder
from jaxgemm._core.weights import Origin

_READ_IN_PLACE = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
_WRITE_IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR  # a region may read its own result
_BRIEF_WORK = 2_000_000  # some tens of microseconds on a CPU
_CHANNEL_TYPES = {2: cl.channel_type.HALF_FLOAT, 4: cl.channel_type.FLOAT}


class BoundLaunch(NamedTuple):
    kernel: cl.Kernel
    arguments: list[tuple[int, int]]  # positions among the kernel's arguments and among the job's buffers
    group: Grid
    pieces: list[Piece]
    work: float  # of each piece


class BoundJob(NamedTuple):
    """A job with all but its buffers settled, since a small product spends most of its time in Python."""

    launches: list[BoundLaunch]
    host_flags: list[int]  # empty unless the kernels work in the caller's arrays and need nothing else
    is_brief: bool
    resident: list[Any]  # a kernel does not keep its arguments alive
    sequence: BoundSequence | None = None  # which then stands for the launches


class Slot:
    """A buffer that regions share: a constant's, or one of an arena, since calls run one at a time."""

    def __init__(self, buffer: cl.Buffer, holds: Any = None) -> None:
        self.buffer, self.holds = buffer, holds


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
        self.programs = Programs(self.context, cache_folder)
        self.staging = Staging(self.queue, self.transfer)
        self._importer = Importer(self.context, description)
        self._marks = launching.CompletionMarks(self.queue) if description.is_mesa else None
        self._description = description
        self._calls_functions = pocl.may_call_functions(description)
        self._retained = retained
        self._bound: weakref.WeakKeyDictionary[Job, BoundJob] = weakref.WeakKeyDictionary()
        self._slots: weakref.WeakValueDictionary[tuple[Any, ...], Slot] = weakref.WeakValueDictionary()

    def bind(self, job: Job) -> BoundJob:
        """Builds the job's kernels, or fetches them from the cache."""
        if job not in self._bound:
            self._bound[job] = self._bind_job(job)
        return self._bound[job]

    def build(self, jobs: Sequence[Job]) -> None:
        """Only their kernels. The more there are at once, the more processes can share them out."""
        unbound = (job for job in jobs if job not in self._bound)
        built = ([x] if (x := self._as_sequence(job)) else self._as_built(job) for job in unbound)
        self._build([x.source for own in built for x in own])

    def _bind_job(self, job: Job) -> BoundJob:
        resident, slots = self._make_resident(job)
        if steps := self._as_sequence(job):
            bound = BoundSequence(self.queue, self.programs.get(steps.source), job, steps, resident)
            return BoundJob([], [], False, [resident, slots], bound)
        launches = self._as_built(job)
        self._build([x.source for x in launches])
        flags = [_READ_IN_PLACE] * len(job.inputs) + [_WRITE_IN_PLACE] * len(job.outputs)
        work = sum(launch.work for launch in job.launches)
        return BoundJob(
            [self._bind(launch, job, resident) for launch in launches],
            flags if self._is_in_place(job) else [],
            is_brief=self._description.is_cpu and work < _BRIEF_WORK,
            resident=[resident, slots],
        )

    def run(self, job: Job, arrays: Sequence[Any]) -> list[cl.Event]:
        """Returns the kernels' events.

        `arrays` are the job's inputs, then its outputs: C-contiguous NumPy arrays, or a callback's buffers.
        """
        bound = self._bound.get(job) or self.bind(job)
        if bound.sequence:
            return [bound.sequence.run(arrays)]
        arrays = [x.__array__() for x in arrays]
        if job.windows:
            given = len(job.inputs) - len(job.windows)
            flat = {i: as_bytes(arrays[i]) for i in {x.input for x in job.windows}}
            windows = (flat[i][start : start + size] for i, start, size in job.windows)
            arrays = [*arrays[:given], *windows, *arrays[given:]]
        if bound.host_flags:
            return self._launch(bound, self._buffers_over(bound, arrays))
        with self._importer.lending() as lend:
            return self._run_staged(job, bound, arrays, lend)

    def _run_staged(
        self, job: Job, bound: BoundJob, arrays: Sequence[np.ndarray], lend: Callable[[np.ndarray], Any]
    ) -> list[cl.Event]:
        shared = self.transfer is Transfer.SHARED
        inputs, outputs = arrays[: len(job.inputs)], arrays[len(job.inputs) :]
        buffers: dict[str, Any] = {}
        borrowed: list[cl.Buffer] = []

        def borrow(size: int) -> cl.Buffer:
            borrowed.append(self.staging.borrow(size))
            return borrowed[-1]

        for name, host in zip(job.inputs, inputs, strict=True):
            view = _view_of(job, name)
            if name in job.unread:
                buffers[name] = None
            elif shared and not view:
                buffers[name] = cl.Buffer(self.context, _READ_IN_PLACE, 0, host)
            else:
                buffers[name] = self._stage(as_bytes(host), job.origins.get(name), view, borrow, lend)
        for name, host in zip(job.outputs, outputs, strict=True):
            buffers[name] = (
                cl.Buffer(self.context, _WRITE_IN_PLACE, 0, host) if shared else borrow(host.nbytes)
            )
        buffers |= {name: borrow(size) for name, size in job.scratch.items()}
        for name, view in job.images.items():
            buffers[name] = self._image_over(buffers[view.buffer], view) if view.buffer in buffers else None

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
        is_alone = not (job.constants or job.arena or job.windows or self._marks)
        return is_alone and bool(bound.host_flags) and nbytes <= launching.PREBOUND_BYTES and pieces == 1

    def prebind(self, job: Job, likes: Sequence[Any]) -> launching.PreboundKernel:
        """`likes` have the shapes and types of the job's inputs, then of its outputs."""
        kernel, arguments, group, (piece,), _ = self._bind(self._as_built(job)[0], job, {})
        hosts = [np.empty(like.shape, like.dtype) for like in likes]
        buffers = self._buffers_over(self.bind(job), hosts)
        for index, position in arguments:
            kernel.set_arg(index, buffers[position])
        return launching.PreboundKernel(
            self.queue, kernel, piece.size, group, hosts, buffers, len(job.inputs)
        )

    def _is_in_place(self, job: Job) -> bool:
        return self.transfer is Transfer.SHARED and not job.scratch and not job.images

    def _as_sequence(self, job: Job) -> sequence.Sequence | None:
        may_be_one = self._is_in_place(job) and self._calls_functions
        return sequence.as_sequence(job, self._description) if may_be_one else None

    def _as_built(self, job: Job) -> Sequence[Launch]:
        return through_functions(job.launches) if self._calls_functions and not job.images else job.launches

    def _build(self, sources: Sequence[Source]) -> None:
        missing = [x for x in dict.fromkeys(sources) if not self.programs.has(x)]
        cores = self._description.compute_units if self._description.is_cpu else 1
        with building_beside(missing, cache_folder(), cores):
            for source in tqdm(missing, "building kernels", leave=False, delay=2) if missing else ():
                self.programs.get(source)

    def _buffers_over(self, bound: BoundJob, hosts: Sequence[np.ndarray]) -> list[cl.Buffer]:
        return [
            cl.Buffer(self.context, flags, 0, x) for flags, x in zip(bound.host_flags, hosts, strict=True)
        ]

    def _make_resident(self, job: Job) -> tuple[dict[str, Any], list[Slot]]:
        slots = [self._holding(x, _view_of(job, name)) for name, x in job.constants.items()]
        resident: dict[str, Any] = {name: x.buffer for name, x in zip(job.constants, slots, strict=True)}
        counts = Counter[int]()
        for name, size in job.arena.items():
            counts[size] += 1
            slots.append(self._slots.get((size, counts[size])) or Slot(self.staging.allocate(size)))
            self._slots[size, counts[size]], resident[name] = slots[-1], slots[-1].buffer
        for name, view in job.images.items():
            if view.buffer in resident:
                resident[name] = self._image_over(resident[view.buffer], view)
        return resident, slots

    def _holding(self, constant: Constant, view: ImageView | None) -> Slot:
        key = id(constant.array), *constant[1:], view and (view.rows, view.pitch)
        if (slot := self._slots.get(key)) is None:
            rows, pitch = _in_rows(as_bytes(constant.as_uploaded()), view)
            slot = Slot(self.staging.allocate(len(rows) * pitch), constant.array)
            self.staging.upload(slot.buffer, rows, pitch)
        return self._slots.setdefault(key, slot)

    def _bind(self, launch: Launch, job: Job, resident: Mapping[str, Any]) -> BoundLaunch:
        names, arguments = [*job.inputs, *job.outputs, *job.scratch, *job.images], []
        kernel = cl.Kernel(self.programs.get(launch.source), launch.source.kernel)
        for index, name in enumerate(launch.buffers):
            if name is None or name in resident:
                kernel.set_arg(index, resident[name] if name else None)
            else:
                arguments.append((index, names.index(name)))
        kernel.set_arg(len(launch.buffers), launch.sizes)
        if self._marks:
            kernel.set_arg(len(launch.buffers) + 1, self._marks.buffer)
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.queue.device)
        group = fit_group(launch.group, limit, self._description)
        pieces = list(split_launch(launch, group, self._description))
        return BoundLaunch(kernel, arguments, group, pieces, launch.work / len(pieces))

    def _launch(self, bound: BoundJob, buffers: list[Any]) -> list[cl.Event]:
        queue, queued = self.queue, 0.0
        most = work_per_core(self._description) * self._description.compute_units
        events: list[cl.Event] = []
        try:
            for kernel, arguments, group, pieces, work in bound.launches:
                for index, position in arguments:
                    kernel.set_arg(index, buffers[position])
                for offset, size in pieces:
                    if (queued := queued + work) > most and events:
                        queue.finish()  # or the driver may merge the launches into one job that times out
                        queued = work
                    events.append(cl.enqueue_nd_range_kernel(queue, kernel, size, group, offset))
                    if self._marks:
                        self._marks.expect(size)
            if not (bound.is_brief and all(map(launching.completes_at_once, events))):
                launching.wait_for(queue, events)
        except BaseException:
            queue.finish()  # even on Ctrl-C: no kernel may outlive the arrays that it writes
            if self._marks:
                self._marks.unfinished()  # so that the next call starts from a known count
            raise
        if self._marks and (missing := self._marks.unfinished()):
            raise launching.EventError(
                f"{missing} work items never finished. See `dmesg` for a job that the kernel driver killed"
            )
        return events

    def _stage(
        self,
        host: np.ndarray,
        origin: Origin | None,
        view: ImageView | None,
        borrow: Callable[[int], cl.Buffer],
        lend: Callable[[np.ndarray], Any],
    ) -> cl.Buffer:
        """The bytes `host` on the device, with the row pitch that `view` needs."""
        rows, pitch = _in_rows(host, view)
        size = len(rows) * pitch

        def upload(buffer: cl.Buffer) -> cl.Buffer:
            self.staging.upload(buffer, rows, pitch)
            return buffer

        padding = None if size == host.nbytes else (len(rows), pitch)
        buffer = self._retained.copy_of(host, origin, padding, lambda: upload(self.staging.allocate(size)))
        if buffer is None and not view:
            buffer = lend(host)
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


def _view_of(job: Job, buffer: str) -> ImageView | None:
    return next((view for view in job.images.values() if view.buffer == buffer), None)


def _in_rows(host: np.ndarray, view: ImageView | None) -> tuple[np.ndarray, int]:
    """The bytes, and how far apart their rows are on the device."""
    return host.reshape(
        view.rows if view else 1, -1
    ), view.pitch * view.dtype.itemsize if view else host.nbytes
