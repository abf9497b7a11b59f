"""A planned product that gets some operands as stacks, each with the index of the one to read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgemm._core.blocks import Shape
from jaxgemm._core.stacks import Picked, is_picked
from jaxgemm._core.target import Target
from jaxgemm._planning.planner import Plan
from jaxgemm._primitives import operation
from jaxgemm._primitives.labels import Labels, new_label
from jaxgemm._primitives.operation import Operation
from jaxgemm._primitives.product import Gemm

picked_p = operation.define("picked")  # it appears only while lowering, so it has no other rules


@dataclass(frozen=True)
class FromStacks(Operation):
    """The indices follow the product's operands. Nothing is split over devices."""

    product: Gemm
    positions: tuple[int, ...]

    @property
    def decided(self) -> Plan | None:  # type: ignore[override]
        return self.product.decided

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

    def _paired(self, operands: Sequence[Any]) -> list[Any]:
        count = len(self.positions)
        indices = dict(zip(self.positions, operands[-count:], strict=True))
        return [Picked(x, indices[i]) if i in indices else x for i, x in enumerate(operands[:-count])]

    def results(self, avals: Sequence[Any]) -> tuple[Shape, Sequence[np.dtype]]:
        return self.product.results(self._paired(avals))

    def plan(self, avals: Sequence[Any], target: Target, **conditions: bool) -> Plan:
        return self.product.plan(self._paired(avals), target, **conditions)

    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]:
        return self.product.run(plan, target, *self._paired(operands))


def bind(product: Gemm, *operands: Any) -> Sequence[jax.Array]:
    picks = {position: x for position, x in enumerate(operands) if is_picked(x)}
    arrays = (x.stack if is_picked(x) else x for x in operands)
    op = FromStacks(product, tuple(picks))
    return operation.bind(picked_p, op, *arrays, *(x.index for x in picks.values()))
