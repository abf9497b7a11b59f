"""Gives a product to XLA if its kernel does not lower: Mosaic is experimental, and JAX moves on.

Lowering a kernel takes about a second. So none is tried out beforehand, and a failed lowering is undone.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxgemm._core.backend import why_not_lowered
from jaxgemm._core.reasons import Cause
from jaxgemm._core.target import LoweringContext
from jaxgemm._dispatch import registry
from jaxgemm._dispatch.plans import Plan


class NotLoweredError(Exception):
    def __init__(self, plan: Plan, cause: Exception) -> None:
        super().__init__(Cause.DECLINED(plan.backend, why_not_lowered(cause)))
        self.problem = plan._problem


@contextlib.contextmanager
def lowering(plan: Plan) -> Iterator[None]:
    """Reports the failure of a kernel that nobody demanded to the nearest `retrying`."""
    try:
        yield
    except Exception as error:
        is_tried_out = any(x.runs_on_host for x in registry.named(plan.backend))  # by the planner
        if (
            plan.backend == registry.XLA
            or is_tried_out
            or plan._problem is None
            or plan._request.must_use_kernel
        ):
            raise
        raise NotLoweredError(plan, error) from error


def retrying(
    ctx: mlir.LoweringRuleContext, context: LoweringContext, lower: Callable[[LoweringContext], Any]
) -> Any:
    """`lower(context)`, and again without each kernel that fails. `lower` must plan those kernels itself."""
    block, functions = ir.InsertionPoint.current.block, ctx.module_context.module.body
    last_step, last_function = last(block), last(functions)
    try:
        return lower(context)
    except NotLoweredError as failure:
        if failure.problem in context.failed:
            raise
        problem, reason = failure.problem, str(failure.args[0])
    for step in added(block, last_step):
        step.erase()
    # JAX has cached the finished functions, and may call them again. XLA drops those that nothing calls.
    for function in filter(_is_unfinished, added(functions, last_function)):
        ctx.module_context.symbol_table.erase(function)
    results = retrying(ctx, replace(context, failed=(*context.failed, problem)), lower)
    warnings.warn(f"jaxgemm leaves a product to XLA, since {reason}.", stacklevel=2)
    return results


def last(block: ir.Block) -> Any:
    return next(reversed(block.operations), None)


def added(block: ir.Block, after: Any) -> list[Any]:
    """The newest first, so that uses go before their definitions."""
    return list(itertools.takewhile(lambda op: after is None or op != after, reversed(block.operations)))


def _is_unfinished(function: Any) -> bool:
    return any(
        (end := last(block)) is None or end.operation.name != "func.return"
        for region in function.regions
        for block in region
    )
