"""Builds kernels, and keeps them in memory and on disk."""

import contextlib
import hashlib
import os
import tempfile
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import pyopencl as cl

from jaxgemm._cache_folder import cache_folder
from jaxgemm._opencl.kernels import Source

_OPTIONS = ["-cl-std=CL1.2", "-w"]
_KEPT_IN_MEMORY = 256
_DIGEST_BYTES = hashlib.sha256().digest_size


class Built(NamedTuple):
    kernel: cl.Kernel
    max_group_size: int


class Programs:
    """The kernels of one context. Not thread-safe."""

    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self._device = context.devices[0]
        self._built: OrderedDict[Source, Built] = OrderedDict()

    def get(self, source: Source) -> Built:
        if source not in self._built:
            path = self._path(source)
            kernel = self._load(source, path) or self._compile(source, path)
            limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
            self._built[source] = Built(kernel, limit)
            if len(self._built) > _KEPT_IN_MEMORY:
                self._built.popitem(last=False)
        self._built.move_to_end(source)
        return self._built[source]

    def _path(self, source: Source) -> Path:
        device = self._device
        forced_options = os.environ.get("PYOPENCL_BUILD_OPTIONS")
        key = device.platform.version, device.name, device.version, device.driver_version, forced_options
        digest = hashlib.sha256(repr((key, _OPTIONS, source.text)).encode()).hexdigest()
        return cache_folder() / "programs" / f"{source.kernel}-{digest[:40]}.bin"

    def _load(self, source: Source, path: Path) -> cl.Kernel | None:
        with contextlib.suppress(OSError, cl.Error):
            stored = path.read_bytes()
            digest, binary = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
            if hashlib.sha256(binary).digest() == digest:  # drivers crash on a damaged binary
                return cl.Kernel(
                    cl.Program(self._context, [self._device], [binary]).build(_OPTIONS), source.kernel
                )
        return None

    def _compile(self, source: Source, path: Path) -> cl.Kernel:
        try:
            program = cl.Program(self._context, source.text).build(_OPTIONS, cache_dir=False)  # type: ignore[arg-type]
            kernel = cl.Kernel(program, source.kernel)
        except cl.Error as error:
            raise RuntimeError(f"{source.kernel} failed to build on {self._device.name}:\n{error}") from None
        # Only now: some Mali drivers do the real compilation when the kernel is created.
        with contextlib.suppress(OSError, cl.Error):  # without a cache, the next process builds again
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                binary = bytes(program.binaries[0])
                draft = Path(folder, path.name)
                draft.write_bytes(hashlib.sha256(binary).digest() + binary)
                draft.replace(path)
        return kernel
