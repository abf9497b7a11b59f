"""Gives a product to XLA if its Pallas kernel does not lower: Mosaic is experimental, and JAX moves on.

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
from jaxgemm._core.problem import Problem
from jaxgemm._core.target import Site
from jaxgemm._planning.planner import Plan


class NotLoweredError(Exception):
    def __init__(self, problem: Problem, cause: Exception) -> None:
        super().__init__(why_not_lowered(cause))
        self.problem = problem


@contextlib.contextmanager
def lowering(plan: Plan) -> Iterator[None]:
    """Reports the failure of a kernel that nobody demanded to the nearest `retrying`."""
    try:
        yield
    except Exception as error:
        if plan.backend != "pallas" or plan._problem is None or plan._request.must_use_kernel:
            raise
        raise NotLoweredError(plan._problem, error) from error


def retrying(ctx: mlir.LoweringRuleContext, site: Site, lower: Callable[[Site], Any]) -> Any:
    """`lower(site)`, and again without each kernel that fails. `lower` must plan those kernels itself."""
    block, functions = ir.InsertionPoint.current.block, ctx.module_context.module.body
    last_step, last_function = last(block), last(functions)
    try:
        return lower(site)
    except NotLoweredError as failure:
        if failure.problem in site.failed:
            raise
        problem, reason = failure.problem, str(failure)
    for step in added(block, last_step):
        step.erase()
    # JAX has cached the finished functions, and may call them again. XLA drops those that nothing calls.
    for function in filter(_is_unfinished, added(functions, last_function)):
        ctx.module_context.symbol_table.erase(function)
    results = retrying(ctx, replace(site, failed=(*site.failed, problem)), lower)
    warnings.warn(f"jaxgemm leaves a product to XLA, since pallas cannot run it: {reason}.", stacklevel=2)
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
