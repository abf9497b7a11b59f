"""Runs a `Sequence`. Its kernels find their buffers by address, so a call makes no OpenCL object for any."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyopencl as cl

from jaxgemm._backends.opencl.codegen.job import Job
from jaxgemm._backends.opencl.codegen.sequence import Sequence
from jaxgemm._backends.opencl.runtime.launching import wait_for

_IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
_AllMemory = ctypes.c_int64 * (1 << 59)
_address_fields: dict[type, int | None] = {}


def _field(objects: np.ndarray, number: int) -> np.ndarray:
    """That word of each object. The view of all memory gets no name, since to print it would crash."""
    return np.frombuffer(_AllMemory.from_address(8), np.int64)[objects // 8 + (number - 1)]


def addresses_of(arrays: Any) -> np.ndarray:
    """Of NumPy's arrays, or of a callback's buffers.

    Asking hundreds of them takes a twentieth of a token's time. So only the first of a type are asked. That
    shows which word of such an object holds its address, if any does.
    """
    kind, objects = type(arrays[0]), np.fromiter(map(id, arrays), np.int64, len(arrays))
    if (known := _address_fields.get(kind)) is not None:
        return _field(objects, known)
    asked = np.array([x.__array__().ctypes.data for x in arrays], np.int64)
    matches = (i for i in range(kind.__basicsize__ // 8) if (_field(objects, i) == asked).all())
    _address_fields[kind] = next(matches, None)
    return asked


class BoundSequence:
    def __init__(
        self,
        queue: cl.CommandQueue,
        program: cl.Program,
        job: Job,
        sequence: Sequence,
        resident: Mapping[str, Any],
    ) -> None:
        """The resident buffers lie in arrays of the host's."""
        self._queue, self._items = queue, sequence.items
        self._given = len(job.inputs) - len(job.windows), len(job.inputs), len(job.inputs) + len(job.outputs)
        self._windows = np.array(job.windows, np.int64).reshape(-1, 3).T
        addresses = (resident[x].hostbuf.ctypes.data if x and x in resident else 0 for x in sequence.buffers)
        self._addresses, self._counts = np.fromiter(addresses, np.int64), np.zeros(64, np.uint32)
        arrays = self._addresses, sequence.words, self._counts
        self._buffers = [cl.Buffer(queue.context, _IN_PLACE, hostbuf=x) for x in arrays]
        self._kernel = cl.Kernel(program, sequence.source.kernel)
        self._kernel.set_args(*self._buffers, np.uint32(sequence.tasks))

    def run(self, arrays: Any) -> cl.Event:
        """As `Session.run`."""
        (windows, outputs, end), addresses, (inputs, starts, _) = self._given, self._addresses, self._windows
        given = addresses_of(arrays)
        addresses[:windows], addresses[outputs:end] = given[:windows], given[windows:]
        addresses[windows:outputs] = addresses[inputs] + starts
        self._counts[:] = 0
        try:
            event = cl.enqueue_nd_range_kernel(self._queue, self._kernel, (self._items,), (1,))
            wait_for(self._queue, [event])
        except BaseException:
            self._queue.finish()  # even on Ctrl-C: no kernel may outlive the arrays that it writes
            raise
        return event
