"""Compiles each Hopper kernel of a model on another core, while Python lowers the next.

XLA would compile them one after the other, at a second each. Mosaic's runtime keeps what it has compiled by
the kernel's hash, so a program that holds only that call does the work for the model's.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxgemm._core.target import LoweringContext, Target
from jaxgemm._jax.internals import MOSAIC_GPU_CALL, mosaic_gpu_calls
from jaxgemm._ops.fallback import added, last

_compilers = contextvars.ContextVar[ThreadPoolExecutor | None]("compilers", default=None)


@contextlib.contextmanager
def beside_lowering(context: LoweringContext) -> Iterator[None]:
    """Waits at its end: of two compilations of one kernel, the later frees the code of the earlier.

    With JAX's persistent cache, most runs compile nothing, and the wait would only cost them time.
    """
    is_cached = jax.config.values["jax_compilation_cache_dir"]
    if _compilers.get() or context.platform != "cuda" or context.purpose != "run" or is_cached:
        yield
        return
    with ThreadPoolExecutor() as pool:
        token = _compilers.set(pool)
        try:
            yield
        finally:
            _compilers.reset(token)


@contextlib.contextmanager
def new_kernels(ctx: mlir.LoweringRuleContext, target: Target) -> Iterator[None]:
    """Failures are dropped, since the model's own compilation meets them again."""
    functions: ir.Block = ctx.module_context.module.body
    before = last(functions)
    yield
    if (pool := _compilers.get()) and _is_at_hand(target):
        for function in added(functions, before):
            for attributes in mosaic_gpu_calls(function):
                pool.submit(_compile, attributes)


def _is_at_hand(target: Target) -> bool:
    return jax.process_count() == 1 and jax.devices()[0].device_kind == target.kind


def _compile(attributes: dict[str, Any]) -> None:
    call = jax.ffi.ffi_call(MOSAIC_GPU_CALL, jax.ShapeDtypeStruct((1,), np.float32))
    jax.jit(lambda: call(**attributes)).lower().compile()
