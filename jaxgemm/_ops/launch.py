"""Planned operations in one launch. Their operands may be views, and a product's result may come in parts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.backend import launch_horizontal_once
from jaxgemm._core.blocks import Shape
from jaxgemm._core.stacks import take
from jaxgemm._core.tails import Tail
from jaxgemm._core.target import Target
from jaxgemm._dispatch import registry
from jaxgemm._dispatch.plans import Plan, Request
from jaxgemm._ops import operation, primitives
from jaxgemm._ops.labels import Labels
from jaxgemm._ops.matmul import Gemm
from jaxgemm._ops.operation import Operation

launch_p = primitives.define("view_product")  # it appears only while lowering, so it has no other rules


@dataclass(frozen=True)
class OnViews(Operation):
    """Its operands are the leaves of the operation's own. Nothing is split over devices."""

    op: Any
    structure: Any
    ranks: tuple[int, ...]

    @property
    def planned(self) -> Plan | None:  # type: ignore[override]
        return self.op.planned

    @property
    def request(self) -> Request:  # type: ignore[override]
        return self.op.request

    @property
    def operand_labels(self) -> Sequence[Labels]:
        return [tuple(range(rank)) for rank in self.ranks]

    @property
    def result_labels(self) -> Labels:
        return ()

    @property
    def weak_result(self) -> bool:
        return self.op.weak_result

    @property
    def parts(self) -> tuple[int, ...]:
        return self.op.epilogue.parts if isinstance(self.op, Gemm) else ()

    def result_types(self, avals: Sequence[Any]) -> list[tuple[Shape, np.dtype]]:
        operands, tail = Tail.apart(self.structure.unflatten(avals))
        (shape, dtype), *_ = whole = self.op.result_types(operands)
        if tail:
            matrices = [jax.ShapeDtypeStruct((math.prod(shape[:-1]), shape[-1]), x) for _, x in whole]
            abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tail)
            return [(x.shape, x.dtype) for x in jax.eval_shape(type(tail).apply, abstract, matrices)]
        return [((*shape[:-1], size), dtype) for size in self.parts] or whole

    def plan(self, avals: Sequence[Any], target: Target, **conditions: bool) -> Plan:
        return self.op.plan(Tail.apart(self.structure.unflatten(avals))[0], target, **conditions)

    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]:
        given = self.structure.unflatten(operands)
        return self.in_parts(
            self.op.run(plan, target, *(map(take, given) if plan.backend == registry.XLA else given))
        )

    def in_parts(self, results: Sequence[jax.Array]) -> Sequence[jax.Array]:
        is_whole = len(results) < len(self.parts)
        return lax.split(results[0], self.parts, results[0].ndim - 1) if is_whole else results


@dataclass(frozen=True)
class HorizontalFusion(Operation):
    """Products whose plans have a `shared_config`. Operands and results come product by product."""

    members: tuple[OnViews, ...]

    @property
    def planned(self) -> Plan | None:  # type: ignore[override]
        return self.members[0].planned

    @property
    def operand_labels(self) -> Sequence[Labels]:
        return [labels for x in self.members for labels in x.operand_labels]

    @property
    def result_labels(self) -> Labels:
        return ()

    def _shared_out(self, operands: Sequence[Any]) -> list[tuple[OnViews, list[Any]]]:
        given = iter(operands)
        return [(x, [next(given) for _ in x.operand_labels]) for x in self.members]

    def plan(self, avals: Sequence[Any], target: Target, **conditions: bool) -> Plan:
        first, own = self._shared_out(avals)[0]
        return first.plan(own, target, **conditions)

    def result_types(self, avals: Sequence[Any]) -> list[tuple[Shape, np.dtype]]:
        return [like for x, own in self._shared_out(avals) for like in x.result_types(own)]

    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]:
        backend = registry.open_backend(plan.backend, target)
        given = [Tail.apart(x.structure.unflatten(own)) for x, own in self._shared_out(operands)]
        calls = [x.op.for_kernel(backend, own) for x, (own, _) in zip(self.members, given, strict=True)]
        tails = [tail for _, tail in given]
        arguments = [[*call.arguments, *filter(None, [x])] for call, x in zip(calls, tails, strict=True)]
        results = launch_horizontal_once(backend, tuple(x.problem for x in calls), plan.config, arguments)
        found: list[jax.Array] = []
        for (member, own), call, tail, stored in zip(
            self._shared_out(operands), calls, tails, results, strict=True
        ):
            shapes = (shape for shape, _ in member.result_types(own))
            found += map(jnp.reshape, stored, shapes) if tail else member.in_parts(call.finish(stored))
        return found


def bind(ops: Sequence[Operation], operands: Sequence[Sequence[Any]]) -> list[Sequence[jax.Array]]:
    """In one launch. Returns each operation's results."""
    leaves = [jax.tree.leaves(own) for own in operands]
    members = [
        OnViews(op, jax.tree.structure([*own]), tuple(map(np.ndim, arrays)))
        for op, own, arrays in zip(ops, operands, leaves, strict=True)
    ]
    is_alone = len(members) == 1 and not isinstance(operands[0][-1], Tail)
    whole = members[0] if is_alone else HorizontalFusion(tuple(members))
    results = iter(operation.bind(launch_p, whole, *(x for own in leaves for x in own)))
    return [[next(results) for _ in x.result_types(own)] for x, own in zip(members, leaves, strict=True)]
