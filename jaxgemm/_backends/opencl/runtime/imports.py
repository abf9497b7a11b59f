"""Lets a Mali read a call's large inputs where they lie, by cl_arm_import_memory_host."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from jaxgemm._backends.opencl.description import CACHE_LINE, Description

_POINTER = ctypes.c_void_p
IMPORT_MEMORY = ctypes.CFUNCTYPE(
    _POINTER, _POINTER, ctypes.c_uint64, _POINTER, _POINTER, ctypes.c_size_t, ctypes.POINTER(ctypes.c_int32)
)


def extension_function(platform: cl.Platform, name: bytes) -> int | None:
    """pyopencl has no binding for it, so it is asked of the loader that pyopencl is linked to."""
    find = ctypes.CDLL(cl._cl.__file__).clGetExtensionFunctionAddressForPlatform
    find.restype, find.argtypes = _POINTER, (_POINTER, ctypes.c_char_p)
    return find(platform.int_ptr, name)


class Importer:
    """An import lasts one call: after that, JAX may write the array, or free it and reuse its address."""

    def __init__(self, context: cl.Context, device: Description) -> None:
        platform = context.devices[0].platform
        address = extension_function(platform, b"clImportMemoryARM") if device.imports_memory else None
        self._import = IMPORT_MEMORY(address) if address else None
        self._context, self._device = context, device

    @contextlib.contextmanager
    def lending(self) -> Iterator[Callable[[np.ndarray], Any]]:
        """Gives a function that returns a buffer over an array, or None if the array must be copied."""
        lent: list[tuple[int, int, Any]] = []  # with the first and the last page of each

        def lend(host: np.ndarray) -> Any:
            if not (self._import and self._device.may_import(host.nbytes)):
                return None
            start, status = host.ctypes.data, ctypes.c_int32()
            first, last = start // mmap.PAGESIZE, (start + host.nbytes - 1) // mmap.PAGESIZE
            if start % CACHE_LINE or any(first <= end and begin <= last for begin, end, _ in lent):
                return None
            flags = cl.mem_flags.READ_ONLY
            handle = self._import(self._context.int_ptr, flags, None, start, host.nbytes, status)
            if status.value or not handle:
                return None
            lent.append((first, last, cl.Buffer.from_int_ptr(handle, retain=False)))
            return lent[-1][2]

        try:
            yield lend
        finally:
            for *_, buffer in lent:
                buffer.release()
