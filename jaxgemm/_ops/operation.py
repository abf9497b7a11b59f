"""An `Operation` labels the axes of its operands and results. It is the one parameter of a primitive."""

import contextlib
import itertools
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
from jaxgemm._ops import sharding
from jaxgemm._ops.labels import Labels, Sizes
from jaxgemm._ops.placement import Placed, Placement

Launcher = Callable[[Any, Sequence[Any]], Sequence[jax.Array]]  # runs an operation on one device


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

    def may_be_uneven(self, label: int) -> bool:
        """Whether its shards may end in padding, which can hold anything."""
        return False

    @property
    def addends(self) -> int:
        """How many of its last operands it reads only after any sum across devices."""
        return 0

    @property
    def scatters(self) -> bool:
        """Whether it can leave each device a part of such a sum."""
        return False

    def names(self) -> Iterator[str]:
        """Of its operands and then its results, for people."""
        return itertools.repeat("an array")

    def placement(
        self, mesh: Any, avals: Sequence[Any], lying: Sequence[Any], wanted: Sequence[Any]
    ) -> Placement:
        """Those are the shardings of its operands and of its results."""
        sizes, units, names = self.sizes(avals), self.split_units(), self.names()
        operands = [Placed.of(next(names), *x) for x in zip(self.operand_labels, avals, lying, strict=True)]
        types = (jax.ShapeDtypeStruct(*x) for x in self.result_types(avals))
        results = [
            Placed.of(next(names), self.labels_of(i), *x)
            for i, x in enumerate(zip(types, wanted, strict=True))
        ]

        def is_even(label: int, parts: int) -> bool:
            return sizes[label] % (units.get(label, 1) * parts) == 0

        def fits(label: int, parts: int) -> bool:
            return is_even(label, parts) or (not mesh.explicit_axes and self.may_be_uneven(label))

        first = len(operands) - self.addends
        return Placement(
            mesh, operands[:first], operands[first:], results, fits, lambda *x: self.scatters and is_even(*x)
        )

    def splits_of_operands(self, split: sharding.Split) -> list[sharding.Split]:
        return [split] * (len(self.operand_labels) - self.addends) + [split.after_sum] * self.addends

    def on_shard(self, split: sharding.Split) -> "Operation":
        return self

    def plan_on_shards(self, split: sharding.Split, target: Target, avals: Sequence[Any]) -> Plan:
        return self.on_shard(split).plan(avals, target)

    def run_on_shards(
        self, split: sharding.Split, target: Target, launch: Launcher, operands: Sequence[Any]
    ) -> Sequence[jax.Array]:
        """With all that passes between the devices."""
        return launch(self.on_shard(split), operands)

    @property
    def weak_result(self) -> bool:
        return False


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
    split = split_of(op, [jax.typeof(x) for x in operands], wanted)
    internals.tell_devices_apart(primitive)
    return primitive.bind(*sharding.agree(operands, op.operand_labels, split), op=op)


def plan_for(op: Operation, avals: Sequence[Any], context: LoweringContext, wanted: Any = None) -> Plan:
    """The plan that each device follows."""
    if op.planned:
        return op.planned
    chosen, target = choose_plan(op, avals, context, wanted)
    return planner.try_out(chosen, target, context)


def choose_plan(
    op: Operation, avals: Sequence[Any], context: LoweringContext, wanted: Any = None
) -> tuple[Plan, Target]:
    split = split_of(op, avals, wanted)
    target, is_automatic = context.target(split.mesh), split.is_automatic(context.devices)
    if context.is_offloaded:
        return planner.plan_without_kernel("a step under compute_on", op.request), target
    if internals.BLIND_TO:
        return planner.plan_without_kernel(f"a JAX that lacks {internals.BLIND_TO}", op.request), target
    conditions = {"exported": context.purpose == "export"}
    if is_automatic and can_partition(split.mesh, context):
        whole = op.plan(
            avals, target, would_gather=op.request.backend is None and _calls_back(None, target), **conditions
        )
        if whole.kernel != "reference" and not _calls_back(whole.backend, target):
            return replace(whole, _whole=whole._problem), target
    if split.axes:
        results = [
            split.sharding(op.labels_of(i)) if wanted is None else wanted
            for i, _ in enumerate(op.result_types(avals))
        ]
        split = op.placement(split.mesh, avals, [x.sharding for x in avals], results).cheapest()
    shards = [*map(sharding.Split.shard_of, op.splits_of_operands(split), avals, op.operand_labels)]
    return op.on_shard(split).plan(shards, target, would_gather=is_automatic, **conditions), target


def can_partition(mesh: Any, context: LoweringContext) -> bool:
    """Whether XLA's partitioner would call back. An export cannot hold that, nor a partly manual mesh."""
    return (
        context.devices > 1
        and context.purpose != "export"
        and not mesh.manual_axes
        and internals.can_partition()
    )


def _calls_back(backend: str | None, target: Target) -> bool:
    """To the host as it runs, which crashes in a function that the partitioner has asked for."""
    provider = registry.find(backend, target) if backend else registry.default_on(target.platform)
    return provider is not None and provider.runs_on_host


def split_of(op: Operation, avals: Sequence[Any], wanted: Any = None) -> sharding.Split:
    labels = op.operand_labels, op.result_labels
    return sharding.Split.of(avals, *labels, op.sizes(avals), op.split_units(), wanted)


def is_shared_out(plan: Plan, mesh: Any, context: LoweringContext) -> bool:
    """XLA shares out its own steps along automatic axes."""
    is_automatic = sharding.Split(mesh, {}).is_automatic(context.devices)
    return bool(mesh.explicit_axes) or (is_automatic and plan.kernel != "reference")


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
