"""Makes a primitive of a kind of operation: typing, eager calls, and lowering through the planner."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgemm._core.target import LoweringContext
from jaxgemm._dispatch import planner, registry
from jaxgemm._ops import fallback, operation, shards
from jaxgemm._ops.operation import Operation


def define(name: str) -> Primitive:
    primitive = Primitive(f"jaxgemm_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(_abstract_eval)

    def call(op: Operation, *operands: jax.Array) -> Sequence[jax.Array]:
        return primitive.bind(*operands, op=op)

    call.__name__ = primitive.name
    compiled = jax.jit(call, static_argnums=0)

    def run_eagerly(*operands: jax.Array, op: Operation) -> Sequence[jax.Array]:
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = compiled(op, *operands)
        # Those checks would rerun the `jit` eagerly, and so come back here. A copy lets JAX make them.
        return [x.copy() for x in results] if jax.debug_nans.value or jax.debug_infs.value else results

    primitive.def_impl(run_eagerly)
    # A rule for each platform, so that an export for several gets a choice for each.
    for platform in (None, "cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, functools.partial(_lower), platform=platform)
    return primitive


def _abstract_eval(*avals: Any, op: Operation) -> list[Any]:
    if not op.planned and planner.is_for_this_machine(op.request):
        operation.choose_plan(
            op, avals, LoweringContext()
        )  # to refuse while tracing, and not only when lowering
    split, varying = operation.split_of(op, avals), avals[0].manual_axis_type
    return [
        jax.core.ShapedArray(
            *like, op.weak_result, sharding=split.sharding(op.labels_of(i)), manual_axis_type=varying
        )
        for i, like in enumerate(op.result_types(avals))
    ]


@operation.usual_promotion()
def _lower(ctx: mlir.LoweringRuleContext, *args: Any, op: Operation) -> Any:
    context = replace(operation.context_of(ctx), platform=(ctx.platforms or ctx.module_context.platforms)[0])
    lower = functools.partial(_lower_at, ctx, args, op)
    # Whatever decided the plan must decide again: a scope then leaves the steps as they were written.
    with jax.enable_x64(jax.enable_x64.value or operation.needs_x64([*ctx.avals_in, *ctx.avals_out])):
        return lower(context) if op.planned else fallback.retrying(ctx, context, lower)


def _lower_at(
    ctx: mlir.LoweringRuleContext, args: Sequence[Any], op: Operation, context: LoweringContext
) -> Any:
    split, plan = operation.split_of(op, ctx.avals_in), operation.plan_for(op, ctx.avals_in, context)
    target = context.target(split.mesh)
    # Kernels and callbacks do not track which mesh axes their values vary over; `_abstract_eval` has.
    untyped = {"manual_axis_type": jax.sharding.ManualAxisType(), "weak_type": False}
    inner = ctx.replace(avals_in=[aval.update(**untyped) for aval in ctx.avals_in])
    if operation.is_shared_out(plan, split.mesh, context):
        wanted = [x.sharding for x in ctx.avals_out]  # type: ignore[attr-defined]

        def launch(ops: Sequence[Operation], operands: Sequence[Any]) -> list[Sequence[jax.Array]]:
            return [operation.bind(ctx.primitive, *ops, *operands[0])]  # type: ignore[arg-type]

        def on_shards(*arrays: jax.Array) -> Sequence[jax.Array]:
            return shards.run([shards.Call(op, plan, arrays, wanted)], context, launch)[0]

        return mlir.lower_fun(on_shards)(inner, *args)
    with registry.find(plan.backend, target).while_lowering_kernel(ctx, target), fallback.lowering(plan):
        return mlir.lower_fun(functools.partial(op.run, plan, target))(inner, *args)
