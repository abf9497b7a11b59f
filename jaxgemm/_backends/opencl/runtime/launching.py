"""Launching a tiny kernel by the shortest way, waiting for kernels, and finding out whether they ran."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from jaxgemm._backends.opencl.codegen.job import Grid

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


PREBOUND_BYTES = 8192  # copying this much takes less time than making buffers does


class PreboundKernel:
    """A kernel whose arguments stay set, to arrays of its own. A call copies in, launches and copies out.

    That suits a CPU runtime's smallest jobs, where the calls around the kernel are the cost.
    OpenCL's calls are thread-safe but for setting arguments, so whoever holds one needs no lock.
    """

    def __init__(
        self,
        queue: cl.CommandQueue,
        kernel: cl.Kernel,
        size: Grid,
        group: Grid,
        hosts: Sequence[np.ndarray],
        buffers: Sequence[cl.Buffer],
        input_count: int,
    ) -> None:
        self._queue = queue
        self._command = queue, kernel, size, group
        self._inputs = list(enumerate(hosts[:input_count]))
        self._outputs = list(enumerate(hosts[input_count:]))
        self._buffers = buffers  # a kernel does not keep its arguments alive

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Takes a callback's buffers as they come."""
        for index, host in self._inputs:
            host[...] = inputs[index].__array__()
        try:
            event = cl.enqueue_nd_range_kernel(*self._command)
            # Done here because the driver's thread takes a while to wake.
            results = [(outputs[index].__array__(), host) for index, host in self._outputs]
            if not completes_at_once(event):
                wait_for(self._queue, [event])
        except BaseException:
            self._queue.finish()  # even on Ctrl-C: no kernel may outlive the arrays that it writes
            raise
        for result, host in results:
            result[...] = host


class CompletionMarks:
    """Counts the work items that have ended. To Mesa, a job that the kernel driver killed is complete."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._count = queue, np.zeros(1, np.uint32)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        self.buffer = cl.Buffer(queue.context, flags, hostbuf=self._count)
        self._expected = 0

    def expect(self, size: Grid) -> None:
        self._expected += math.prod(size)

    def unfinished(self) -> int:
        """Of the items expected since the last time. It waits for the queue."""
        before, expected, self._expected = int(self._count[0]), self._expected, 0
        cl.enqueue_copy(self._queue, self._count, self.buffer)
        return (before + expected - int(self._count[0])) % 2**32
