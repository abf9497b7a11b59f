"""Contenders that run outside JAX. Each takes a case's operands and gives a call on its own copy of them."""

import ctypes
import ctypes.util
import functools
import importlib.util
from typing import Any

import jax
import numpy as np
import pyopencl as cl

from jaxgemm._backends.opencl.backend import open_backend
from jaxgemm._backends.opencl.codegen.gemm import schedule_product
from jaxgemm._backends.opencl.runtime.runtime import Runtime, open_runtime
from jaxgemm._core.problem import Product
from jaxgemm._tools.bench.cases import Bound, Library
from jaxgemm._tools.timing import on_cuda

_ROW_MAJOR, _AS_STORED = 101, 111  # CLBlast's enumerations


def numpy_matmul(a: jax.Array, b: jax.Array) -> Bound:
    """NumPy's BLAS, which in its Linux wheels is OpenBLAS."""
    call = functools.partial(np.matmul, np.asarray(a), np.asarray(b))
    return Bound(call, call)


def opencl_kernels(a: jax.Array, b: jax.Array) -> Bound:
    """jaxgemm's own OpenCL kernels, reporting their time by the device's clock: packing, but no transfers."""
    (m, k), n, backend = a.shape, b.shape[1], open_backend("cpu")
    problem, device = Product.plain(m, n, k, a.dtype), backend.runtime.description
    job = schedule_product(problem, backend.default_config(problem), device)
    runtime = Runtime(backend.runtime.device, device, timed=True)
    arrays = np.asarray(a), np.asarray(b), np.empty((m, n), a.dtype)

    def seconds() -> float:
        return 1e-9 * sum(event.profile.end - event.profile.start for event in runtime.run(job, arrays))

    return Bound(seconds, lambda: (seconds(), arrays[2])[1])


def cublaslt(dtype: str) -> dict[str, Library]:
    """cuBLASLt's fused bias and GELU, where PyTorch is there to call it."""
    if dtype not in ("bfloat16", "float16") or not on_cuda() or not importlib.util.find_spec("torch"):
        return {}
    import torch

    def bind(*operands: jax.Array) -> Bound:
        a, b, bias = (torch.from_dlpack(operand) for operand in operands)

        def call() -> Any:
            result = torch._addmm_activation(bias, a, b, use_gelu=True)
            torch.cuda.synchronize()
            return result

        return Bound(call, lambda: call().float().cpu().numpy())

    return {"cuBLASLt": bind} if torch.cuda.is_available() else {}


def clblast(*, on_device: bool) -> dict[str, Library]:
    """CLBlast's SGEMM where it is installed. With `on_device`, a call reports its own device time."""
    path = ctypes.util.find_library("clblast")
    return {"CLBlast": functools.partial(_bind_clblast, path, on_device)} if path else {}


@functools.cache
def _queue() -> cl.CommandQueue:
    """One for all cases: CLBlast keeps its built programs by context."""
    context = cl.Context([open_runtime().device])
    return cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def _bind_clblast(path: str, on_device: bool, a: jax.Array, b: jax.Array) -> Bound:
    library, queue = ctypes.CDLL(path), _queue()
    size, pointer = ctypes.c_size_t, ctypes.c_void_p
    (m, k), n = a.shape, b.shape[1]
    out = np.zeros((m, n), np.float32)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffers = [cl.Buffer(queue.context, flags, hostbuf=np.asarray(array)) for array in (a, b, out)]
    problem = (_ROW_MAJOR, _AS_STORED, _AS_STORED, size(m), size(n), size(k))
    a_place, b_place, out_place = ((size(0), size(stride)) for stride in (k, n, n))
    queue_handle, scratch_bytes = ctypes.byref(pointer(queue.int_ptr)), size()

    def checked(status: int) -> None:
        if status:
            raise RuntimeError(f"CLBlast returned status {status}")

    places = *a_place, *b_place, *out_place
    checked(library.CLBlastSGemmTempBufferSize(*problem, *places, queue_handle, ctypes.byref(scratch_bytes)))
    buffers.append(cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(scratch_bytes.value, 1)))

    def enqueue() -> cl.Event:
        a_handle, b_handle, out_handle, scratch = (pointer(buffer.int_ptr) for buffer in buffers)
        alpha, beta, event = ctypes.c_float(1), ctypes.c_float(0), pointer()
        operands = (alpha, a_handle, *a_place, b_handle, *b_place, beta, out_handle, *out_place)
        launch = library.CLBlastSgemmWithTempBuffer
        checked(launch(*problem, *operands, queue_handle, ctypes.byref(event), scratch))
        return cl.Event.from_int_ptr(event.value or 0, retain=False)

    def device_seconds() -> float:
        # CLBlast gives only its last kernel's event. So two calls are queued, and the second is timed
        # from the end of the first, by when the host has long finished queueing it.
        first, second = enqueue(), enqueue()
        second.wait()
        return 1e-9 * (second.profile.end - first.profile.end)

    def result() -> np.ndarray:
        enqueue()
        cl.enqueue_copy(queue, out, buffers[2])
        return out

    return Bound(device_seconds if on_device else lambda: enqueue().wait(), result)
