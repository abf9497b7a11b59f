"""What the primitives share: typing, eager calls, and lowering through the planner.

Each primitive has one parameter, `op`, an `Operation` that labels the axes of its operands and results.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxgemm._core.blocks import Shape
from jaxgemm._core.target import LoweringContext, Purpose, Target
from jaxgemm._dispatch import planner, registry
from jaxgemm._dispatch.plans import Plan, Request
from jaxgemm._jax import internals
from jaxgemm._ops import fallback, sharding
from jaxgemm._ops.labels import Labels, Sizes


class Operation(ABC):
    """A frozen dataclass. `plan` and `run` see one device's shards."""

    request: Request
    planned: Plan | None = None  # while lowering, if the plan is known already

    @property
    @abstractmethod
    def operand_labels(self) -> Sequence[Labels]: ...

    @property
    @abstractmethod
    def result_labels(self) -> Labels: ...

    @abstractmethod
    def result_types(self, avals: Sequence[Any]) -> list[tuple[Shape, np.dtype]]: ...

    @abstractmethod
    def plan(self, avals: Sequence[Any], target: Target, **conditions: bool) -> Plan:
        """`conditions` are those of `planner.plan`."""

    @abstractmethod
    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]: ...

    def labels_of(self, result: int) -> Labels:
        return self.result_labels

    def sizes(self, avals: Sequence[Any]) -> Sizes:
        pairs = zip(self.operand_labels, avals, strict=True)
        return {label: size for labels, aval in pairs for label, size in zip(labels, aval.shape, strict=True)}

    def split_units(self) -> Mapping[int, int]:
        """For labels that devices can only share out in multiples of something, that number."""
        return {}

    def on_shard(self, split: sharding.Split) -> "Operation":
        return self

    @property
    def weak_result(self) -> bool:
        return False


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


def context_of(ctx: mlir.LoweringRuleContext) -> LoweringContext:
    """Its platform is None if there are several."""
    module = ctx.module_context
    platform, *others = ctx.platforms or module.platforms
    purpose: Purpose = "export" if module.lowering_parameters.for_export else "run"
    devices, cards = internals.devices_of(ctx)
    is_offloaded = ctx.jaxpr_eqn_ctx is not None and internals.is_offloaded(ctx.jaxpr_eqn_ctx)
    return LoweringContext(
        None if others else platform, devices, purpose, cards=tuple(cards), is_offloaded=is_offloaded
    )


def needs_x64(avals: Iterable[Any]) -> bool:
    dtypes = (x.dtype for x in avals if isinstance(x, jax.core.ShapedArray))
    return any(x in (np.float64, np.int64, np.uint64, np.complex128) for x in dtypes)


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """The user's strictness is for the user's code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def bind(primitive: Primitive, op: Operation, *operands: Any, wanted: Any = None) -> Sequence[jax.Array]:
    """Binds on operands whose shardings agree. `wanted` is the result's sharding, if that is known."""
    split = _split(op, [jax.typeof(x) for x in operands], wanted)
    internals.tell_devices_apart(primitive)
    return primitive.bind(*sharding.agree(operands, op.operand_labels, split), op=op)


def plan_for(op: Operation, avals: Sequence[Any], context: LoweringContext, wanted: Any = None) -> Plan:
    """The plan that each device follows."""
    if op.planned:
        return op.planned
    chosen, target = _plan(op, avals, context, wanted)
    return planner.try_out(chosen, target, context)


def _plan(
    op: Operation, avals: Sequence[Any], context: LoweringContext, wanted: Any = None
) -> tuple[Plan, Target]:
    split = _split(op, avals, wanted)
    shards = [split.shard_of(aval, labels) for aval, labels in zip(avals, op.operand_labels, strict=True)]
    target = context.target(split.mesh)
    if context.is_offloaded:
        return planner.plan_without_kernel("a step under compute_on", op.request), target
    if internals.BLIND_TO:
        return planner.plan_without_kernel(f"a JAX that lacks {internals.BLIND_TO}", op.request), target
    conditions = {
        "would_gather": split.is_automatic(context.devices),
        "exported": context.purpose == "export",
    }
    return op.on_shard(split).plan(shards, target, **conditions), target


def _split(op: Operation, avals: Sequence[Any], wanted: Any = None) -> sharding.Split:
    labels = op.operand_labels, op.result_labels
    return sharding.Split.of(avals, *labels, op.sizes(avals), op.split_units(), wanted)


def _abstract_eval(*avals: Any, op: Operation) -> list[Any]:
    if not op.planned and planner.is_for_this_machine(op.request):
        _plan(op, avals, LoweringContext())  # to refuse while tracing, and not only when lowering
    split, varying = _split(op, avals), avals[0].manual_axis_type
    return [
        jax.core.ShapedArray(
            *like, op.weak_result, sharding=split.sharding(op.labels_of(i)), manual_axis_type=varying
        )
        for i, like in enumerate(op.result_types(avals))
    ]


@usual_promotion()
def _lower(ctx: mlir.LoweringRuleContext, *args: Any, op: Operation) -> Any:
    context = replace(context_of(ctx), platform=(ctx.platforms or ctx.module_context.platforms)[0])
    lower = functools.partial(_lower_at, ctx, args, op)
    # Whatever decided the plan must decide again: a scope then leaves the steps as they were written.
    with jax.enable_x64(jax.enable_x64.value or needs_x64([*ctx.avals_in, *ctx.avals_out])):
        return lower(context) if op.planned else fallback.retrying(ctx, context, lower)


def _lower_at(
    ctx: mlir.LoweringRuleContext, args: Sequence[Any], op: Operation, context: LoweringContext
) -> Any:
    split, plan = _split(op, ctx.avals_in), plan_for(op, ctx.avals_in, context)
    target = context.target(split.mesh)
    run = functools.partial(op.on_shard(split).run, plan, target)
    results = [*map(op.labels_of, range(len(ctx.avals_out)))]
    on_mesh = split.map(
        run, op.operand_labels, results, context.devices, automatic_too=plan.kernel != "reference"
    )
    # Kernels and callbacks do not track which mesh axes their values vary over; `_abstract_eval` has.
    untyped = {"manual_axis_type": jax.sharding.ManualAxisType(), "weak_type": False}
    avals = [aval.update(**untyped) for aval in ctx.avals_in]
    with registry.find(plan.backend, target).while_lowering_kernel(ctx, target), fallback.lowering(plan):
        return mlir.lower_fun(on_mesh)(ctx.replace(avals_in=avals), *args)


def as_arrays(operands: Sequence[Any]) -> list[Any]:
    """Rules may be handed a Python scalar as the user gave it."""
    return [jnp.asarray(x) if isinstance(x, float) else x for x in operands]


def is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def partial_jvp(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """`jax.jvp` in the arguments whose tangent is not a symbolic zero: 0 times an inf would be NaN."""
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None and not is_zero(tangent)]

    def of_moving(*values: Any) -> Any:
        given = dict(zip(moving, values, strict=True))
        return function(*(given.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])
