"""A planned product whose operands may be layers of stacks, and whose result may come in parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgemm._core.blocks import Shape
from jaxgemm._core.stacks import Picked, is_picked
from jaxgemm._core.target import Target
from jaxgemm._planning.planner import Plan
from jaxgemm._primitives import operation
from jaxgemm._primitives.labels import Labels, new_label
from jaxgemm._primitives.operation import Operation
from jaxgemm._primitives.product import Gemm

uncopied_p = operation.define("uncopied")  # it appears only while lowering, so it has no other rules


@dataclass(frozen=True)
class Uncopied(Operation):
    """The operands at `positions` are stacks, and their indices come last. Nothing is split over devices."""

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
        count = len(operands) - len(self.positions)
        indices = dict(zip(self.positions, operands[count:], strict=True))
        return [Picked(x, indices[i]) if i in indices else x for i, x in enumerate(operands[:count])]

    def results(self, avals: Sequence[Any]) -> tuple[Shape, Sequence[np.dtype]]:
        return self.product.results(self._paired(avals))

    def result_types(self, avals: Sequence[Any]) -> list[tuple[Shape, np.dtype]]:
        (shape, dtype), *_ = whole = super().result_types(avals)
        return [((*shape[:-1], size), dtype) for size in self.product.parts] or whole

    def plan(self, avals: Sequence[Any], target: Target, **conditions: bool) -> Plan:
        return self.product.plan(self._paired(avals), target, **conditions)

    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]:
        results, parts = self.product.run(plan, target, *self._paired(operands)), self.product.parts
        return lax.split(results[0], parts, results[0].ndim - 1) if len(results) < len(parts) else results


def bind(product: Gemm, *operands: Any) -> Sequence[jax.Array]:
    picks = {position: x for position, x in enumerate(operands) if is_picked(x)}
    arrays = (x.stack if is_picked(x) else x for x in operands)
    op = Uncopied(product, tuple(picks))
    return operation.bind(uncopied_p, op, *arrays, *(x.index for x in picks.values()))
