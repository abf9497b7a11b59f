"""Contenders that run outside JAX. Each takes a case's operands and gives a call on its own copy of them."""

import ctypes
import ctypes.util
import functools
import importlib.util
import os
from collections.abc import Callable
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


def _torch_on_cuda() -> Any:
    """PyTorch, where it is installed and has the card."""
    if not on_cuda() or not importlib.util.find_spec("torch"):
        return None
    import torch

    return torch if torch.cuda.is_available() else None


def _bind_torch(torch: Any, function: Callable[..., Any], *args: Any, **options: Any) -> Bound:
    def call() -> Any:
        result = function(*args, **options)
        torch.cuda.synchronize()
        return result

    return Bound(call, lambda: call().float().cpu().numpy())


def cublaslt(dtype: str) -> dict[str, Library]:
    """cuBLASLt's fused bias and GELU, where PyTorch is there to call it."""
    if dtype not in ("bfloat16", "float16") or not (torch := _torch_on_cuda()):
        return {}

    def bind(*operands: jax.Array) -> Bound:
        a, b, bias = (torch.from_dlpack(operand) for operand in operands)
        return _bind_torch(torch, torch._addmm_activation, bias, a, b, use_gelu=True)

    return {"cuBLASLt": bind}


def scaled_mm(dtype: str) -> dict[str, Library]:
    """PyTorch's product of e4m3 operands, with sums that are promoted to f32 as ours are."""
    if dtype != "bfloat16" or not (torch := _torch_on_cuda()):
        return {}

    def bind(*operands: jax.Array) -> Bound:
        a, b = (torch.from_dlpack(x.view("u1")).view(torch.float8_e4m3fn) for x in operands[0:3:2])
        a_scale, b_scale, *bias = map(torch.from_dlpack, (operands[1], *operands[3:]))
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": False}
        if not bias:  # cuBLAS wants the blocks' scales with m contiguous
            a_scale = a_scale.T.contiguous().T
        return _bind_torch(torch, torch._scaled_mm, a, b.T, a_scale, b_scale.T, *bias, **options)

    return {"torch": bind}


def grouped_mm(dtype: str, part: str) -> dict[str, Library]:
    """PyTorch's grouped product, for one of `grouped.PARTS`."""
    if dtype != "bfloat16" or not (torch := _torch_on_cuda()):
        return {}

    def bind(*operands: jax.Array) -> Bound:
        a, b, sizes = map(torch.from_dlpack, operands)
        a, b = {"forward": (a, b), "input gradient": (a, b.mT), "weight gradient": (a.T, b)}[part]
        return _bind_torch(torch, torch._grouped_mm, a, b, offs=sizes.cumsum(0, dtype=torch.int32))

    return {"torch": bind}


def onnx_runtime(*, rounds_rows: bool = False) -> dict[str, Library]:
    """`MatMulNBits` on f32 rows and 4-bit weights, where ONNX Runtime and onnx are installed."""
    present = all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))
    accuracy_level = 4 if rounds_rows else 1  # its names for int8 and f32
    return {"ONNX Runtime": functools.partial(_bind_onnx_runtime, accuracy_level)} if present else {}


def _bind_onnx_runtime(accuracy_level: int, x: jax.Array, values: jax.Array, scale: jax.Array) -> Bound:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    (k, n), groups = values.shape, len(scale)
    unsigned = (np.asarray(values).astype(np.int8).T + 8).view(np.uint8).reshape(n, groups, -1)
    weights = {"w": unsigned[..., ::2] | unsigned[..., 1::2] << 4, "scale": np.asarray(scale).T.ravel()}
    sizes: dict[str, Any] = {"K": k, "N": n, "bits": 4, "block_size": k // groups}
    sizes["accuracy_level"] = accuracy_level
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", **sizes)],
        "product",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, None)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.ascontiguousarray(array), name) for name, array in weights.items()],
    )
    domains = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=domains, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    # Each copy of the weights has threads of its own, which must leave the cores to the next copy's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session, rows = onnxruntime.InferenceSession(model.SerializeToString(), options), {"x": np.asarray(x)}
    return Bound(lambda: session.run(None, rows), lambda: session.run(None, rows)[0])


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
