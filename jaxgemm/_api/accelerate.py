"""`accelerate`: any function, in a scope that gives its products to the kernels."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from jax.typing import DTypeLike

from jaxgemm._api import boundary
from jaxgemm._core import checks
from jaxgemm._core.blocks import E4M3, INT8
from jaxgemm._core.problem import F16, F32
from jaxgemm._dispatch.plans import Request
from jaxgemm._ir.nodes import Scope

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def accelerate(
    fn: Callable[Arguments, Result],
    *,
    backend: str | None = None,
    acc_dtype: DTypeLike | None = None,
    quantize_inputs: DTypeLike | None = None,
) -> Callable[Arguments, Result]:
    """`fn`, with its matrix products on jaxgemm's kernels and the elementwise steps after each folded in.

    `backend` is a preference: a product that it cannot run stays on XLA, and `explain` says so. `fn` gets its
    arguments as they are, but for a `Stacked`, which it sees as a tree. It is traced at every call: put
    `jax.jit` outside. `acc_dtype=float16` lets f16 products sum in f16. `quantize_inputs`, "int8" or
    "float8_e4m3fn", lets a product by quantized weights round its other operand so, where that is faster.
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, not {fn!r}.")
    if acc_dtype is not None and checks.canonical(acc_dtype) not in (F16, F32):
        raise ValueError(f"accelerate's acc_dtype must be None, float32 or float16, not {acc_dtype!r}.")
    f16_accumulation = acc_dtype is not None and checks.canonical(acc_dtype) == F16
    name = getattr(quantize_inputs, "__name__", str(quantize_inputs))
    rounded = next((x for x in (INT8, E4M3) if x.name == name), None)
    if quantize_inputs is not None and rounded is None:
        raise ValueError(f'quantize_inputs must be None, "int8" or "float8_e4m3fn", not {quantize_inputs!r}.')
    request = replace(
        Request.parse(backend, strict=False), f16_accumulation=f16_accumulation, quantize_inputs=rounded
    )

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return boundary.call(fn, Scope(request), args, kwargs)

    return accelerated
