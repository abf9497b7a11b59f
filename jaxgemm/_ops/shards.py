"""Operations on a mesh. Each is planned for one device's shards, and they share a launch if they can."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from jaxgemm._core.reasons import Cause
from jaxgemm._core.stacks import SliceView, is_layer, take
from jaxgemm._core.target import LoweringContext, Target
from jaxgemm._dispatch import registry
from jaxgemm._dispatch.plans import Plan
from jaxgemm._ops import partitioning
from jaxgemm._ops.labels import Labels
from jaxgemm._ops.operation import Operation
from jaxgemm._ops.partitioning import OnShards, Work
from jaxgemm._ops.sharding import Split, mesh_of, splits_of

_LAYERS, _MEMBER = 1 << 10, 1 << 12  # labels: of a stack's first axis, and from one member's to the next's


# Runs operations in one launch on one device, and returns the results of each.
Launch = Callable[[Sequence[Operation], Sequence[Sequence[Any]]], Sequence[Sequence[jax.Array]]]


class Call(NamedTuple):
    op: Operation
    plan: Plan  # as far as types tell the shards
    operands: Sequence[Any]
    wanted: Sequence[Any]  # the results' shardings, likewise


class _Member(NamedTuple):
    op: Operation
    whole: Hashable  # what `explain` knows it by
    operands: Sequence[Any]  # their types
    are_layers: Sequence[bool]  # such an operand comes as its stack and its index
    results: Sequence[Any]

    def apart(self, leaves: Iterator[Any]) -> list[Any]:
        return [SliceView(next(leaves), next(leaves)) if x else next(leaves) for x in self.are_layers]


def run(calls: Sequence[Call], context: LoweringContext, launch: Launch) -> list[Sequence[jax.Array]]:
    """Each operation's results."""
    operands = [[x if is_layer(x) else take(x) for x in call.operands] for call in calls]
    leaves, members = jax.tree.leaves(operands), []
    mesh = mesh_of([*map(jax.typeof, leaves)])
    for (op, plan, _, shardings), own in zip(calls, operands, strict=True):
        likes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in own]
        types = zip(op.result_types(likes), shardings, strict=True)
        results = [jax.core.ShapedArray(*x, op.weak_result, sharding=y) for x, y in types]
        members.append(_Member(op, plan._whole, likes, [*map(is_layer, own)], results))
    work, plan = _Operations(members, context.target(mesh), launch), calls[0].plan
    if plan._whole:
        found = iter(partitioning.by_compiler(work, *leaves))
    else:
        if mesh.empty:
            mesh = jax.sharding.AbstractMesh((context.devices,), ("devices",), (jax.sharding.AxisType.Auto,))
        axes = (*mesh.explicit_axes, *mesh.auto_axes * (plan.kernel != "reference"))
        found = iter(
            partitioning.by_types(work, mesh, axes, [x.sharding for x in work.result_types], *leaves)
        )
    return [[next(found) for _ in x.results] for x in members]


@dataclass
class _Operations(Work):
    members: Sequence[_Member]
    target: Target
    launch: Launch

    def __post_init__(self) -> None:
        self.operand_labels, self.result_labels = operands, results = list[Labels](), list[Labels]()
        self.result_types = [x for member in self.members for x in member.results]
        for number, (op, _, _, are_layers, types) in enumerate(self.members):
            for index, (own, is_stacked) in enumerate(zip(op.operand_labels, are_layers, strict=True)):
                labels = [(_LAYERS + index, *own), ()] if is_stacked else [own]
                operands += (tuple(x + number * _MEMBER for x in y) for y in labels)
            results += (tuple(x + number * _MEMBER for x in op.labels_of(i)) for i in range(len(types)))

    def identity(self) -> Any:
        return [(x.op, x.are_layers) for x in self.members]

    def on_shards(self, mesh: Any, operands: Sequence[Any], results: Sequence[Any]) -> OnShards:
        given, wanted, in_specs, out_specs = iter(operands), iter(results), list[Any](), list[Any]()
        steps, findings = [], dict[Hashable, Any]()
        for member in self.members:
            op, lying = member.op, [_of_layer(mesh, x) for x in member.apart(given)]
            placement = op.placement(
                mesh, member.operands, lying, [next(wanted).sharding for _ in member.results]
            )
            split = placement.cheapest()
            needed = op.splits_of_operands(split)
            for own, labels, is_stacked, sharding in zip(
                needed, op.operand_labels, member.are_layers, lying, strict=True
            ):
                # XLA would move the whole stack.
                in_specs += [jax.P(None, *sharding.spec), jax.P()] if is_stacked else [own.spec(labels)]
            out_specs += (split.after_sum.spec(op.labels_of(i)) for i in range(len(member.results)))
            steps.append((member, split, needed, lying, [x.text for x in placement.moves(split)]))

        def function(*shards: jax.Array) -> list[jax.Array]:
            leaves, calls = iter(shards), []
            for member, split, needed, lying, _ in steps:
                arrays = map(_as_needed, member.apart(leaves), member.op.operand_labels, lying, needed)
                calls.append((member.op, split, [*arrays]))
            plans = [op.plan_on_shards(split, self.target, own) for op, split, own in calls]
            launched, found = _launched(calls, plans, self.target, self.launch)
            for (member, *_, moves), plan in zip(steps, launched, strict=True):
                noted = plan._noting(*[Cause.COLLECTIVES(", ".join(moves))] * bool(moves))
                findings[member.whole] = noted
            return [x for own in found for x in own]

        return OnShards(function, in_specs, out_specs, findings)


def _launched(
    calls: Sequence[tuple[Any, Split, Sequence[Any]]], plans: Sequence[Plan], target: Target, launch: Launch
) -> tuple[Sequence[Plan], Sequence[Sequence[jax.Array]]]:
    ops, problems = [op.on_shard(split) for op, split, _ in calls], [x._kernel_product for x in plans]
    if len(calls) > 1 and all(problems) and all(map(_is_one_launch, ops, problems)):
        is_alike = len({(x.batch, x.m, x.k) for x in problems if x}) == 1
        if config := is_alike and registry.open_backend(plans[0].backend, target).shared_config(problems):  # type: ignore[arg-type]
            plans = [replace(x, config=config)._noting(Cause.SHARED_LAUNCH(len(calls))) for x in plans]
            planned = [replace(op, planned=plan) for op, plan in zip(ops, plans, strict=True)]
            return plans, launch(planned, [own for *_, own in calls])

    def alone(op: Operation, operands: Sequence[Any]) -> Sequence[jax.Array]:
        return launch([op], [operands])[0]

    return plans, [op.run_on_shards(split, target, alone, own) for op, split, own in calls]


def _is_one_launch(op: Any, problem: Any) -> bool:
    return (
        not op.summed_over
        and problem.gated == op.epilogue.gated
        and problem.is_quantized == bool(op.b.quantization)
    )


def _of_layer(mesh: Any, x: Any) -> NamedSharding:
    array: Any = x.stack if (is_stacked := isinstance(x, SliceView)) else x
    return NamedSharding(mesh, jax.P(*array.sharding.spec[is_stacked:]))


def _as_needed(x: Any, labels: Labels, lying: NamedSharding, needed: Split) -> Any:
    """A layer that is split otherwise leaves its stack, to be gathered and cut again."""
    if not isinstance(x, SliceView):
        return x
    given = dict(splits_of(lying, labels))
    layer: Any = x
    for axis, label in enumerate(labels):
        if given.get(label, ()) not in ((), needed.axes.get(label)):
            layer = lax.all_gather(take(layer), given.pop(label), axis=axis, tiled=True)
    for axis, label in enumerate(labels):
        if label in needed.axes and label not in given:
            size = layer.shape[axis] // needed.parts(label)
            start = lax.axis_index(needed.axes[label]) * jnp.int32(size)
            layer = lax.dynamic_slice_in_dim(take(layer), start, size, axis)
    return layer
