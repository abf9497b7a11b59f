"""What PoCL can and cannot build for a CPU, and the cases that can be mended."""

import ctypes
import os
import shutil
import sys

import pyopencl as cl

from jaxgemm._backends.opencl.description import Description

# The one binary that the `pocl` extra installs, and where its device struct keeps the pointer `llvm_cpu`.
_WHEEL = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_LLVM_CPU_OFFSET = 640
# By the floats in a vector register. None is longer than the name whose allocation it takes over.
_LLVM_CPUS = {16: b"skx", 8: b"haswell", 4: b"x86-64"}


def name_unknown_cpu(device: cl.Device) -> None:
    """Has the wheel compile for an older CPU with the same vectors, where it does not know this one.

    Its LLVM calls AMD's Zen 5 and later "generic", a target that its Clang then rejects. It takes Zen 4 for
    Zen 3, which lacks the AVX-512 of the built-in functions that PoCL links in, and the mixture crashes.
    PoCL 3.0 has no setting or build option that overrides the name, so it is replaced in the device itself.
    """
    if device.platform.version == _WHEEL and (_has_unknown_cpu(device) or device.version.endswith("-znver3")):
        field, lanes = device.int_ptr + _LLVM_CPU_OFFSET, device.native_vector_width_float
        given = ctypes.c_char_p.from_address(field).value
        if given == b"generic" or (given, lanes) == (b"znver3", 16):
            name = _LLVM_CPUS.get(lanes, _LLVM_CPUS[4]) + b"\0"
            ctypes.memmove(ctypes.c_void_p.from_address(field), name, len(name))


def obstacle(device: cl.Device) -> str | None:
    """Why PoCL could not build a kernel for the device, and what to do about it. None for other drivers."""
    if device.platform.name != "Portable Computing Language" or not device.type & cl.device_type.CPU:
        return None
    # PoCL links each kernel with the system's linker, and aborts the process if there is none.
    if not shutil.which("ld", path=os.environ.get("PATH", "") + os.pathsep + "/usr/bin"):
        return "PoCL needs the linker `ld` to build kernels, and there is none. Run `apt install binutils`"
    if _has_unknown_cpu(device) and device.platform.version != _WHEEL:
        return (
            f"PoCL {device.driver_version} is older than this CPU and cannot build kernels for it. "
            "Install a newer PoCL, or run `pip install 'jaxgemm[pocl]'`"
        )
    return None


def may_call_functions(device: Description) -> bool:
    """A function's local memory lies on the stack, which glibc makes 2 MiB if it has no limit."""
    if sys.platform != "linux" or not (device.is_cpu and device.has_clang_vectors) or device.is_mesa:
        return False
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    return 4 * device.local_memory <= (2 << 20 if limit == resource.RLIM_INFINITY else limit)


def _has_unknown_cpu(device: cl.Device) -> bool:
    """PoCL ends a device's version with LLVM's name for the CPU. On Arm, "generic" is a valid target."""
    return "x86_64" in device.version and device.version.endswith("-generic")
