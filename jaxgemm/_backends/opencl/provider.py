"""Registers the OpenCL backend. pyopencl and the drivers are loaded only when it is opened."""

import math
from typing import Any

import numpy as np

from jaxgemm._backends.opencl.choice.defaults import wins_on_cpu
from jaxgemm._backends.opencl.choice.quantized import gains_from_int8_rows
from jaxgemm._backends.opencl.codegen.quantized import QuantizedConfig
from jaxgemm._backends.opencl.description import NAME, may_have_mali
from jaxgemm._backends.opencl.passes.regions import form_regions
from jaxgemm._core.backend import Backend, Config
from jaxgemm._core.blocks import INT4, INT8, Quantization, Shape
from jaxgemm._core.opencl_config import OpenCLConfig
from jaxgemm._core.problem import Problem
from jaxgemm._core.reasons import Cause, Reason
from jaxgemm._core.target import Target
from jaxgemm._dispatch.registry import Passes, Provider, is_present
from jaxgemm._ir.graph import Graph


class OpenCLProvider(Provider):
    name = NAME
    default_on = ("cpu",)  # from an accelerator, the way through the host never pays
    runs_on_host = reads_layouts = True
    without_convolutions = "convolutions need an OpenCL device, one JAX device, and no mesh or export"

    def open(self, target: Target) -> Backend:
        from jaxgemm._backends.opencl.backend import open_backend

        return open_backend(target.platform)

    def takes(self, config: Config) -> bool:
        return isinstance(config, OpenCLConfig | QuantizedConfig)

    def check_process(self) -> None:
        from jaxgemm._backends.opencl.runtime.runtime import refuse_forked_child

        refuse_forked_child()  # before any JAX operation, which would wait for threads that are gone

    def declines(self, problem: Problem) -> Reason | None:
        return None if may_have_mali() or wins_on_cpu(problem) else Cause.NOT_FASTER(self.name, "this CPU")

    def input_block(
        self, target: Target, dtype: np.dtype, weights: Quantization, group: int, sizes: Shape
    ) -> int | None:
        """Short blocks keep one large value from spoiling a whole row."""
        (rows, _, k), is_integer = sizes, weights.dtype in (INT4, INT8) and not weights.format.table
        is_fit = dtype == INT8 and is_integer and k % 32 == 0 and group % 16 == 0
        opencl: Any = is_fit and is_present(self.name, target) and self.open(target)
        if not (opencl and gains_from_int8_rows(rows, weights.dtype, opencl.runtime.description)):
            return None
        return 64 if math.gcd(k, group) % 64 == 0 else 32

    def passes(self, graph: Graph) -> Passes:
        return Passes(before_products=[form_regions])
