"""What the primitives share: typing, eager calls, and lowering through the planner.

Each primitive has one parameter, `op`, an `Operation` that labels the axes of its operands and results.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxgemm._core.problem import Shape
from jaxgemm._core.target import Target, find_target
from jaxgemm._planning import planner
from jaxgemm._planning.planner import Plan, Request
from jaxgemm._primitives import sharding
from jaxgemm._primitives.labels import Labels, Sizes


class Operation(ABC):
    """A frozen dataclass. `plan` and `run` see one device's shards."""

    request: Request

    @property
    @abstractmethod
    def operand_labels(self) -> Sequence[Labels]: ...

    @property
    @abstractmethod
    def result_labels(self) -> Labels: ...

    @abstractmethod
    def results(self, avals: Sequence[Any]) -> tuple[Shape, Sequence[np.dtype]]: ...

    @abstractmethod
    def plan(self, avals: Sequence[Any], target: Target, would_gather: bool) -> Plan: ...

    @abstractmethod
    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]: ...

    def sizes(self, avals: Sequence[Any]) -> Sizes:
        pairs = zip(self.operand_labels, avals, strict=True)
        return {label: size for labels, aval in pairs for label, size in zip(labels, aval.shape, strict=True)}

    def split_units(self) -> Mapping[int, int]:
        """For labels that devices can only share out in multiples of something, that number."""
        return {}

    def on_shard(self, split: sharding.Split) -> "Operation":
        return self

    def values_only(self) -> "Operation":
        """This operation without what an eager call ignores, so that equal work shares a compilation."""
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
            results = compiled(op.values_only(), *operands)
        # Those checks would rerun the `jit` eagerly, and so come back here. A copy lets JAX make them.
        return [x.copy() for x in results] if jax.debug_nans.value or jax.debug_infs.value else results

    primitive.def_impl(run_eagerly)
    mlir.register_lowering(primitive, _lower)
    # A rule for each platform, so that an export for several gets a choice for each.
    for platform in ("cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, functools.partial(_lower), platform=platform)
    return primitive


def bind(primitive: Primitive, op: Operation, *operands: Any, wanted: Any = None) -> Sequence[jax.Array]:
    """Binds on operands whose shardings agree. `wanted` is the result's sharding, if that is known."""
    return primitive.bind(*agree(op, operands, wanted), op=op)


def agree(op: Operation, operands: Sequence[Any], wanted: Any = None) -> Sequence[Any]:
    avals = [jax.typeof(x) for x in operands]
    return sharding.agree(
        operands, op.operand_labels, op.result_labels, op.sizes(avals), op.split_units(), wanted
    )


def result_avals(op: Operation, avals: Sequence[Any]) -> list[Any]:
    shape, dtypes = op.results(avals)
    split = sharding.Split.of(avals, op.operand_labels)
    placement = {"sharding": split.sharding(op.result_labels), "manual_axis_type": avals[0].manual_axis_type}
    return [jax.core.ShapedArray(shape, dtype, op.weak_result, **placement) for dtype in dtypes]


def plan_for(op: Operation, avals: Sequence[Any], platform: str | None = None, devices: int = 1) -> Plan:
    """The plan that each device follows. `devices` is the number that the enclosing `jit` spans."""
    split = sharding.Split.of(avals, op.operand_labels)
    shards = [split.shard_of(aval, labels) for aval, labels in zip(avals, op.operand_labels, strict=True)]
    return op.on_shard(split).plan(shards, find_target(platform, split.mesh), split.is_automatic(devices))


def _abstract_eval(*avals: Any, op: Operation) -> list[Any]:
    if planner.is_for_this_machine(op.request):
        plan_for(op, avals)  # to refuse while tracing, and not only when lowering
    return result_avals(op, avals)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, op: Operation) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    split = sharding.Split.of(ctx.avals_in, op.operand_labels)
    plan = plan_for(op, ctx.avals_in, platforms[0], devices)
    run = functools.partial(op.on_shard(split).run, plan, find_target(platforms[0], split.mesh))
    results = [op.result_labels] * len(ctx.avals_out)
    on_mesh = split.map(run, op.operand_labels, results, devices, automatic_too=plan.backend != "xla")
    # Kernels and callbacks do not track which mesh axes their values vary over; `result_avals` has.
    avals = [
        aval.update(manual_axis_type=jax.sharding.ManualAxisType(), weak_type=False) for aval in ctx.avals_in
    ]  # type: ignore[attr-defined]
    return mlir.lower_fun(on_mesh)(ctx.replace(avals_in=avals), *args)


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
