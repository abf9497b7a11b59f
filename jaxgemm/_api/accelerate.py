"""`accelerate`: any function, in a scope that gives its products to the kernels."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from jax.typing import DTypeLike

from jaxgemm._api import boundary
from jaxgemm._core import checks
from jaxgemm._core.problem import F16, F32
from jaxgemm._dispatch.plans import Request
from jaxgemm._ir.nodes import Scope

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def accelerate(
    fn: Callable[Arguments, Result], *, backend: str | None = None, acc_dtype: DTypeLike | None = None
) -> Callable[Arguments, Result]:
    """`fn`, with its matrix products on jaxgemm's kernels and the elementwise steps after each folded in.

    `backend` is a preference: a product that it cannot run stays on XLA, and `explain` says so. `fn` gets its
    arguments as they are, but for a `Stacked`, which it sees as a tree. It is traced at every call: put
    `jax.jit` outside. `acc_dtype=float16` lets f16 products sum in f16.
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, not {fn!r}.")
    if acc_dtype is not None and checks.canonical(acc_dtype) not in (F16, F32):
        raise ValueError(f"accelerate's acc_dtype must be None, float32 or float16, not {acc_dtype!r}.")
    f16_accumulation = acc_dtype is not None and checks.canonical(acc_dtype) == F16
    request = replace(Request.parse(backend, strict=False), f16_accumulation=f16_accumulation)

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return boundary.call(fn, Scope(request), args, kwargs)

    return accelerated
