"""Tries formulas on a few random numbers."""

import math
from collections.abc import Callable, Iterable, Mapping

import jax.numpy as jnp
import numpy as np

from jaxgemm._core import on_host
from jaxgemm._core.program import ACCUMULATOR
from jaxgemm._ir.axes import Axis, atoms
from jaxgemm._ir.formulas import Formulas, Index, Leaf, Reduction

_TRIALS = 6
Overrides = Mapping[int, Callable[[np.ndarray], np.ndarray]]


class Probe:
    """The values of all formulas, in float64: two elements along each atom, and a last axis for trials.

    Every mask is random too, or else `truth`. So what holds here holds for any mask.
    """

    def __init__(
        self, formulas: Formulas, truth: bool | None = None, overrides: Overrides | None = None
    ) -> None:
        self.formulas, self.values = formulas, list[np.ndarray]()
        self._truth, self._generator = truth, np.random.default_rng(0)
        self.axes = [*dict.fromkeys(atoms([*formulas.start, *(y for x in formulas.sources for y in x[-1])]))]
        for position in range(len(formulas.steps)):
            x = self._value(position)
            x = x.reshape(x.shape or (1,) * (len(self.axes) + 1))
            self.values.append(overrides[position](x) if overrides and position in overrides else x)

    def _value(self, position: int) -> np.ndarray:
        source, is_mask = self.formulas.source_at(position), self.formulas.is_mask(position)
        if isinstance(source, Reduction):
            return self.reduce(
                source.op, math.prod(self.values[arg] for arg in source.args), atoms(source.over)
            )
        if not (source or is_mask or position == ACCUMULATOR):
            return on_host.apply(self.formulas.steps[position], self.values)
        own = self.formulas.atoms(position)
        x = self._generator.standard_normal([*(2 if axis in own else 1 for axis in self.axes), _TRIALS])
        if is_mask:
            return x > -0.5 if self._truth is None else np.full(x.shape, self._truth)
        if isinstance(source, Index) or (
            isinstance(source, Leaf) and jnp.issubdtype(source.dtype, jnp.integer)
        ):
            return 1 + abs(3 * x).astype(np.int64)
        return abs(x) if self._truth and source else x  # for a logarithm or a root

    def reduce(self, op: str, x: np.ndarray | int, over: Iterable[Axis]) -> np.ndarray:
        axes = tuple(map(self.axes.index, over))
        whole = np.broadcast_to(x, [2 if i in axes else size for i, size in enumerate(np.shape(x))])
        return getattr(whole, op)(axes, keepdims=True)

    def atoms(self, x: np.ndarray) -> set[Axis]:
        return {axis for axis, size in zip(self.axes, x.shape, strict=False) if size > 1}
