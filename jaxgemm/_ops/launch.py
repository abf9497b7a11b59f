"""Planned products in one launch. Their operands may be layers of stacks, and a result may come in parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgemm._core.backend import launch_horizontal_once
from jaxgemm._core.blocks import Shape
from jaxgemm._core.stacks import SliceView, is_view
from jaxgemm._core.target import Target
from jaxgemm._dispatch import registry
from jaxgemm._dispatch.plans import Plan
from jaxgemm._ops import operation
from jaxgemm._ops.labels import Labels, new_label
from jaxgemm._ops.matmul import Gemm
from jaxgemm._ops.operation import Operation

launch_p = operation.define("view_product")  # it appears only while lowering, so it has no other rules


@dataclass(frozen=True)
class ViewProduct(Operation):
    """The operands at `positions` are stacks, and their indices come last. Nothing is split over devices."""

    product: Gemm
    positions: tuple[int, ...]

    @property
    def planned(self) -> Plan | None:  # type: ignore[override]
        return self.product.planned

    @property
    def operand_labels(self) -> Sequence[Labels]:
        labels = list(self.product.operand_labels)
        for position in self.positions:
            labels[position] = (new_label(*labels, self.product.out), *labels[position])
        return [*labels, *(() for _ in self.positions)]

    @property
    def result_labels(self) -> Labels:
        return self.product.out

    @property
    def weak_result(self) -> bool:
        return self.product.weak_result

    def paired(self, operands: Sequence[Any]) -> list[Any]:
        count = len(operands) - len(self.positions)
        indices = dict(zip(self.positions, operands[count:], strict=True))
        return [SliceView(x, indices[i]) if i in indices else x for i, x in enumerate(operands[:count])]

    def result_types(self, avals: Sequence[Any]) -> list[tuple[Shape, np.dtype]]:
        (shape, dtype), *_ = whole = self.product.result_types(self.paired(avals))
        return [((*shape[:-1], size), dtype) for size in self.product.epilogue.parts] or whole

    def plan(self, avals: Sequence[Any], target: Target, **conditions: bool) -> Plan:
        return self.product.plan(self.paired(avals), target, **conditions)

    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]:
        return self.in_parts(self.product.run(plan, target, *self.paired(operands)))

    def in_parts(self, results: Sequence[jax.Array]) -> Sequence[jax.Array]:
        parts = self.product.epilogue.parts
        return lax.split(results[0], parts, results[0].ndim - 1) if len(results) < len(parts) else results


@dataclass(frozen=True)
class HorizontalFusion(Operation):
    """Products whose plans have a `shared_config`. Operands and results come product by product."""

    members: tuple[ViewProduct, ...]

    @property
    def planned(self) -> Plan | None:  # type: ignore[override]
        return self.members[0].planned

    @property
    def operand_labels(self) -> Sequence[Labels]:
        return [labels for x in self.members for labels in x.operand_labels]

    @property
    def result_labels(self) -> Labels:
        return ()

    def _shared_out(self, operands: Sequence[Any]) -> list[tuple[ViewProduct, list[Any]]]:
        given = iter(operands)
        return [(x, [next(given) for _ in x.operand_labels]) for x in self.members]

    def plan(self, avals: Sequence[Any], target: Target, **conditions: bool) -> Plan:
        first, own = self._shared_out(avals)[0]
        return first.plan(own, target, **conditions)

    def result_types(self, avals: Sequence[Any]) -> list[tuple[Shape, np.dtype]]:
        return [like for x, own in self._shared_out(avals) for like in x.result_types(own)]

    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]:
        backend = registry.open_backend(plan.backend, target)
        calls = [x.product.for_kernel(backend, x.paired(own)) for x, own in self._shared_out(operands)]
        problems, arguments, _ = zip(*calls, strict=True)
        results = launch_horizontal_once(backend, problems, plan.config, arguments)
        triples = zip(self.members, calls, results, strict=True)
        return [y for x, call, own in triples for y in x.in_parts(call.finish(own))]


def bind(products: Sequence[Gemm], operands: Sequence[Sequence[Any]]) -> list[Sequence[jax.Array]]:
    """In one launch. Returns each product's results."""
    members, arrays = [], list[Any]()
    for product, own in zip(products, operands, strict=True):
        views = {position: x for position, x in enumerate(own) if is_view(x)}
        members.append(ViewProduct(product, tuple(views)))
        arrays += [*(x.stack if is_view(x) else x for x in own), *(x.index for x in views.values())]
    op = HorizontalFusion(tuple(members)) if len(members) > 1 else members[0]
    results = iter(operation.bind(launch_p, op, *arrays))
    return [[next(results) for _ in x.epilogue.parts or x.epilogue.result_dtypes] for x in products]
