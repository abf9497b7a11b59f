"""Runs a scope: its body goes through the pipeline, and the graph that comes out is bound in its place."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.interpreters import mlir

from jaxgemm._core.target import LoweringContext
from jaxgemm._dispatch import registry
from jaxgemm._ir.nodes import Scope
from jaxgemm._ir.scope import scope_p
from jaxgemm._jax import internals
from jaxgemm._ops import fallback, operation
from jaxgemm._passes.pipeline import compile_graph

# Outside `jit`, and for several platforms at once, every product is fused and planned where it lands.
_DEFERRED = LoweringContext(purpose="defer")


def _run(jaxpr: Any, *args: Any, scope: Scope, context: LoweringContext = _DEFERRED) -> Sequence[Any]:
    with jax.enable_x64(scope.x64), operation.usual_promotion():
        graph = compile_graph(jaxpr, scope, context if context.platform else _DEFERRED)
        return graph.run(args) if graph.is_changed else internals.evaluate(jaxpr, *args)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, call_jaxpr: Any, scope: Scope, **_: Any) -> Any:
    replaced = scope.replaced or internals.donations(args, ctx.avals_in, ctx.avals_out)
    scope, context = replace(scope, replaced=replaced), operation.context_of(ctx)

    def lower(context: LoweringContext) -> Any:
        with jax.enable_x64(scope.x64):
            return mlir.lower_fun(functools.partial(_run, call_jaxpr, scope=scope, context=context))(
                ctx, *args
            )

    with contextlib.ExitStack() as hooks:
        for provider in registry.on(context.platform) if context.platform else ():
            hooks.enter_context(provider.while_lowering_scope(context))
        return fallback.retrying(ctx, context, lower)


internals.define_call(scope_p, _run)
mlir.register_lowering(scope_p, _lower, cacheable=False)
