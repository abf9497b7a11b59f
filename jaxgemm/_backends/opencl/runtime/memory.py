"""How arrays reach a device and come back, and the buffers that are kept between calls."""

import contextlib
import enum
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from jaxgemm._backends.opencl.description import POOL_BYTES, Description
from jaxgemm._core import weights
from jaxgemm._core.weights import Origin

POOL_BUFFERS = 128  # for a decoder's caches
_ALIGNMENT = 4096  # bytes: a page, which suits any image or vector


class Transfer(enum.Enum):
    SHARED = "no copy"  # USE_HOST_PTR: the kernel works in JAX's own memory
    MAPPED = "mapped"  # ALLOC_HOST_PTR, filled through a mapping: on Mali, USE_HOST_PTR would copy twice
    COPIED = "copied"  # to and from a GPU's own memory


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _aligned(size: int, alignment: int) -> np.ndarray:
    block = np.empty(size + alignment, np.uint8)
    return block[-block.ctypes.data % alignment :][:size]


def choose_transfer(queue: cl.CommandQueue, device: Description) -> Transfer:
    if not device.unified_memory:
        return Transfer.COPIED
    return Transfer.SHARED if device.is_cpu and _works_in_host_memory(queue) else Transfer.MAPPED


def _works_in_host_memory(queue: cl.CommandQueue) -> bool:
    """OpenCL lets a driver cache a USE_HOST_PTR buffer elsewhere, so see whether a write shows unasked."""
    probe = _aligned(16, 64)[4:]  # less aligned than any array of JAX's
    probe[:] = 0
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=probe)
    cl.enqueue_fill_buffer(queue, buffer, np.uint8(1), 0, probe.size).wait()
    return bool(probe.all())


class Staging:
    """Buffers that the driver allocates, with a bounded pool of idle ones. Not thread-safe."""

    def __init__(self, queue: cl.CommandQueue, transfer: Transfer) -> None:
        self._queue = queue
        self._shared = transfer is Transfer.SHARED
        self._mapped = transfer is not Transfer.COPIED
        self._idle: list[tuple[int, cl.Buffer]] = []  # with their sizes, the longest idle first

    @property
    def idle_sizes(self) -> list[int]:
        return [size for size, _ in self._idle]

    def allocate(self, size: int) -> cl.Buffer:
        if self._shared:  # so that its address is known
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
            return cl.Buffer(self._queue.context, flags, hostbuf=_aligned(size, _ALIGNMENT))
        flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if self._mapped else 0)
        return cl.Buffer(self._queue.context, flags, size)

    def borrow(self, size: int) -> cl.Buffer:
        fitting = [(held, index) for index, held in enumerate(self.idle_sizes) if size <= held <= 2 * size]
        return self._idle.pop(min(fitting)[1])[1] if fitting else self.allocate(size)

    def give_back(self, buffer: cl.Buffer) -> None:
        if (size := buffer.size) <= POOL_BYTES:
            self._idle.append((size, buffer))
        held = sum(self.idle_sizes)
        while len(self._idle) > POOL_BUFFERS or held > POOL_BYTES:
            held -= self._idle.pop(0)[0]

    def upload(self, buffer: cl.Buffer, rows: np.ndarray, pitch: int) -> None:
        """Writes a matrix of bytes with its rows `pitch` apart."""
        if not self._mapped and pitch == rows.shape[1]:
            cl.enqueue_copy(self._queue, buffer, rows)
            return
        with self._map(buffer, cl.map_flags.WRITE_INVALIDATE_REGION, (len(rows), pitch)) as mapped:
            mapped[:, : rows.shape[1]] = rows

    def download(self, buffer: cl.Buffer, out: np.ndarray) -> None:
        if not self._mapped:
            cl.enqueue_copy(self._queue, out, buffer)
            return
        with self._map(buffer, cl.map_flags.READ, out.shape) as mapped:
            out[...] = mapped

    @contextlib.contextmanager
    def _map(self, buffer: cl.Buffer, flags: Any, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        mapping: Any = cl.enqueue_map_buffer(self._queue, buffer, flags, 0, shape, np.dtype(np.uint8))
        array, _event = mapping
        with array.base:
            yield array


class Retained:
    def __init__(self) -> None:
        # Only single dict operations touch this, since a finalizer may run at any point in any thread.
        self._copies: dict[int, dict[object, cl.Buffer]] = {}  # by the array's id

    def copy_of(
        self, host: np.ndarray, origin: Origin | None, variant: object, upload: Callable[[], cl.Buffer]
    ) -> cl.Buffer | None:
        """The device copy of the bytes `host`, uploaded if need be; None unless they are a live array's."""
        array = origin.reference() if origin else weights.array_at(host.ctypes.data, host.nbytes)
        if array is None:
            return None
        if id(array) not in self._copies:
            self._copies[id(array)] = {}
            weakref.finalize(array, self._copies.pop, id(array), None).atexit = False
        copies = self._copies[id(array)]
        if array.is_deleted():
            copies.clear()
            return None
        if variant not in copies:
            copies[variant] = upload()
        return copies[variant]

    def drop_copies(self) -> None:
        for copies in list(self._copies.values()):
            copies.clear()
