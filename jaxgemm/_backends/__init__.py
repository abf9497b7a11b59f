"""The backends. Importing this registers them, and loads no driver or compiler."""

from jaxgemm._backends import interpreter, xla
from jaxgemm._backends.cuda.provider import CudaProvider
from jaxgemm._backends.opencl.provider import OpenCLProvider
from jaxgemm._backends.tpu.provider import TpuProvider
from jaxgemm._dispatch import registry

registry.register(
    CudaProvider(), TpuProvider(), interpreter.InterpreterProvider(), OpenCLProvider(), xla.XlaProvider()
)
