"""Registers the Pallas backend of NVIDIA's cards. Only Hopper has all the kernels."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from jax.interpreters import mlir

from jaxgemm._backends.cuda import cudnn, pipeline, precompile
from jaxgemm._backends.cuda.int4 import cast_int4_by_shifts
from jaxgemm._backends.hopper.chip import find_chip
from jaxgemm._backends.hopper.choice import attention
from jaxgemm._backends.hopper.config import (
    AttentionConfig,
    FewRowsConfig,
    GemmConfig,
    GemvConfig,
    WeightOnlyConfig,
)
from jaxgemm._backends.hopper.other_cards import open_backend
from jaxgemm._core import stacks
from jaxgemm._core.attention import Attention
from jaxgemm._core.backend import Backend, Config
from jaxgemm._core.blocks import E4M3, E5M2, Quantization, Shape
from jaxgemm._core.formats import SCALED
from jaxgemm._core.problem import Problem, Product
from jaxgemm._core.reasons import Cause, Reason
from jaxgemm._core.target import LoweringContext, Target
from jaxgemm._dispatch import registry
from jaxgemm._dispatch.registry import Passes, Provider
from jaxgemm._ir.graph import Graph

mlir.register_lowering(stacks.row_major_p, stacks.constrain_layout, platform="cuda")
_LEAST_ROUNDED_ROWS = 256


class CudaProvider(Provider):
    name = "pallas"
    platforms = default_on = ("cuda",)

    def open(self, target: Target) -> Backend:
        return open_backend(target.kind or "NVIDIA H100", target.cores)

    def takes(self, config: Config) -> bool:
        return isinstance(
            config, AttentionConfig | FewRowsConfig | GemmConfig | GemvConfig | WeightOnlyConfig
        )

    def declines(self, problem: Problem) -> Reason | None:
        return Cause.NATIVE_FP8() if isinstance(problem, Product) and _xla_has_fp8(problem) else None

    def _has_all_kernels(self, target: Target) -> bool:
        return bool(find_chip(target.kind or "H100")) and registry.is_present(self.name, target)

    def input_block(
        self, target: Target, dtype: np.dtype, weights: Quantization, group: int, sizes: Shape
    ) -> int | None:
        """With fewer rows the weights' bytes are the bound, and with fewer columns the rounding."""
        rows, cols, k = sizes
        is_read = weights.dtype == dtype and weights.format == SCALED and (group == k or group % 128 == 0)
        is_large = rows >= _LEAST_ROUNDED_ROWS and cols >= 512
        return k if is_read and is_large and self._has_all_kernels(target) else None

    def has_attention(self, target: Target) -> bool:
        return self._has_all_kernels(target) or cudnn.is_present(target)

    def has_statistics(self, target: Target) -> bool:
        return bool(target.kind) and self._has_all_kernels(target)

    def library_config(self, problem: Problem, target: Target) -> Config | None:
        if not isinstance(problem, Attention) or not cudnn.computes(problem, target):
            return None
        is_beaten = self._has_all_kernels(target) and attention.beats_cudnn(problem)
        return None if is_beaten else cudnn.CudnnConfig()

    def passes(self, graph: Graph) -> Passes:
        request, target = graph.scope.request, graph.context.target()
        is_wanted = request and (request.backend == self.name or (request.backend is None and target.kind))
        has_quantized = any(x.quantized_size for node in graph.nodes for x in (*node.inputs, *node.outputs))
        is_wanted = is_wanted and (has_quantized or self._has_all_kernels(target))
        own = pipeline.passes(graph) if is_wanted and registry.is_present(self.name, target) else Passes()
        return own._replace(after_products=[*own.after_products, cast_int4_by_shifts])

    def while_lowering_scope(self, context: LoweringContext) -> AbstractContextManager[None]:
        return precompile.beside_lowering(context)

    def while_lowering_kernel(self, ctx: Any, target: Target) -> AbstractContextManager[None]:
        return precompile.new_kernels(ctx, target)


def _xla_has_fp8(problem: Product) -> bool:
    """Whether XLA multiplies a model's operands as fp8 and takes their scales along, as it does scalars."""
    sides = (problem.a, problem.m), (problem.b, problem.n)
    is_fp8 = all(
        x.dtype in (E4M3, E5M2) and (not x.scales or (x.scales.lines >= lines and x.scales.k >= problem.k))
        for x, lines in sides
    )
    return is_fp8 and problem.as_written and not _multiplies_by_array(problem)


def _multiplies_by_array(problem: Product) -> bool:
    program, varying = problem.program, set[int]()
    for position, step in enumerate(program.steps):
        is_array = step.op == "input" and problem.inputs[step.input].kind != "scalar"
        if is_array or varying.intersection(step.args):
            if step.op in ("mul", "div") and position in program.dependent:
                return True
            varying |= {position} - program.dependent
    return False
