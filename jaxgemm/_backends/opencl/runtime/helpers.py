"""Further processes that build kernels into the cache folder. Within one, PoCL builds them in turn."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

import pyopencl as cl

from jaxgemm._backends.opencl.codegen.assembly import Source
from jaxgemm._backends.opencl.runtime.discovery import select_device
from jaxgemm._backends.opencl.runtime.programs import Programs

_WORTH_A_PROCESS = 4  # kernels. It takes as long to start as two or three of them
_MOST_PROCESSES = 7


@contextlib.contextmanager
def building_beside(sources: Sequence[Source], cores: int) -> Iterator[None]:
    """They start from the last. The caller goes on as if alone, so a helper that fails only costs time."""
    count, processes = min(cores - 1, len(sources) // _WORTH_A_PROCESS, _MOST_PROCESSES), []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", __name__]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    try:
        for number in range(count if sys.executable and not hasattr(sys, "frozen") else 0):
            with contextlib.suppress(OSError), tempfile.TemporaryFile() as share:
                pickle.dump(sources[::-1][number::count], share)
                share.seek(0)
                processes.append(subprocess.Popen(command, stdin=share, env=environment, **quiet))  # type: ignore[call-overload]
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


if __name__ == "__main__":
    programs = Programs(cl.Context([select_device()]))
    for source in pickle.load(sys.stdin.buffer):
        programs.get(source)
