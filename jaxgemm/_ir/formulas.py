"""Steps on arrays as formulas over labelled axes, in which no transpose, reshape or broadcast is left.

A formula is a position in one list of scalar steps, as in a `Program`. Its inputs are arrays, indices,
reductions and products. It does not depend on any size, so it can be tried on a few random numbers.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgemm._core import on_host
from jaxgemm._core.program import ACCUMULATOR, COMPARISONS, PREDICATES, Step
from jaxgemm._ir.nodes import Value
from jaxgemm._ir.translate import Translator

_TRIALS = 6


class Misfit(Exception):
    """A step has no formula here."""


class Axis:
    """A reshape splits axes, and a step equates them. Those that are left are the *atoms*."""

    def __init__(self, size: int) -> None:
        self.size, self.parts = size, None if size > 1 else list[Axis]()


def atoms(axes: Iterable[Axis | None]) -> list[Axis]:
    return [y for x in axes if x for y in ([x] if x.parts is None else atoms(x.parts))]


def unify(first: Sequence[Axis], second: Sequence[Axis]) -> None:
    """Makes them the same atoms, in their order."""
    while different := [
        pair for pair in zip(atoms(first), atoms(second), strict=False) if pair[0] is not pair[1]
    ]:
        small, large = sorted(different[0], key=lambda x: x.size)
        if large.size % small.size:
            raise Misfit
        large.parts = [small, Axis(large.size // small.size)]


class Leaf(NamedTuple):
    value: Value
    axes: tuple[Axis, ...]


class Index(NamedTuple):
    axes: tuple[Axis]


class Reduction(NamedTuple):
    """Of the product of its arguments."""

    op: str  # "sum" or "max"
    args: tuple[int, ...]
    over: tuple[Axis, ...]


Source = Leaf | Index | Reduction
Overrides = Mapping[int, Callable[[np.ndarray], np.ndarray]]


def _identity(source: Source) -> tuple[Any, ...]:
    return *source[:-1], atoms(source[-1])


class Formulas(Translator):
    """The accumulator is an array with the axes `start`."""

    def __init__(self, start: Sequence[Axis]) -> None:
        super().__init__()
        self.sources: list[Source] = []
        self.below = [frozenset({ACCUMULATOR})]  # for each formula: all its parts, itself included
        self._start = start

    def source(self, source: Source) -> int:
        """Axes may have become the same since an equal source was added."""
        known = [*map(_identity, self.sources), _identity(source)]
        if (number := known.index(known[-1])) == len(self.sources):
            self.sources.append(source)
        return self.input(number)

    def source_at(self, position: int) -> Source | None:
        return self.sources[step.input] if (step := self.steps[position]).op == "input" else None

    def append(self, step: Step) -> int:
        if (position := super().append(step)) == len(self.below):
            args = getattr(self.source_at(position), "args", step.args)
            self.below.append(frozenset({position}).union(*(self.below[arg] for arg in args)))
        return position

    def apply(self, op: str, *args: int) -> int:
        """Masks are spelled with many constants and casts, which go here."""
        steps = [self.steps[arg] for arg in args]
        if op == "select" and (truth := self._truth(args[0])) is not None:
            return args[1 if truth else 2]
        if op in ("and", "or"):
            for known, other in args, args[::-1]:
                if (truth := self._truth(known)) is not None:
                    return other if truth == (op == "and") else known
        if op in ("ne", "gt") and steps[0].op == "select" and self.number(args[1]) == 0:
            if [*map(self.number, steps[0].args[1:])] == [1, 0]:
                return steps[0].args[0]
        if op == "div" and (divisor := self.number(args[1])) and math.isfinite(1 / divisor):
            return self.apply("mul", args[0], self.constant(1 / divisor))
        if op in ("add", "sub") and self.number(args[1]) == 0:
            return args[0]
        if op == "exp" and steps[0].op == "sub" and (quotient := self._over_total(*steps[0].args)):
            return quotient
        if op not in PREDICATES and all(step.op == "constant" for step in steps):
            return self.constant(
                on_host.apply(Step(op, tuple(range(len(args)))), [np.float64(x.value) for x in steps]).item()
            )
        return super().apply(op, *args)

    def _over_total(self, x: int, shift: int) -> int | None:
        """`exp(x - shift)` as a quotient, if the shift is a `logsumexp`."""
        step = self.steps[shift]
        if step.op == "add" and self.steps[step.args[0]].op == "log":
            return self._over_total(self.apply("sub", x, step.args[1]), step.args[0])
        is_total = step.op == "log" and self.of_kind(Reduction, self.below[shift])
        return self.apply("div", self.apply("exp", x), step.args[0]) if is_total else None

    def number(self, position: int) -> float | None:
        return step.value if (step := self.steps[position]).op in ("constant", "integer") else None

    def is_mask(self, position: int) -> bool:
        """Whether it is a comparison that reads no product."""
        is_open = self.steps[position].op in COMPARISONS and self._truth(position) is None
        parts = self.below[position]
        return is_open and ACCUMULATOR not in parts and not self.of_kind(Reduction, parts)

    def _truth(self, position: int) -> bool | None:
        step = self.steps[position]
        numbers = [*map(self.number, step.args)]
        is_known = step.op in COMPARISONS and None not in numbers
        return bool(on_host.apply(step._replace(args=(0, 1)), numbers)) if is_known else None

    def atoms(self, position: int) -> set[Axis]:
        match self.source_at(position):
            case Leaf(_, axes) | Index(axes):
                return {*atoms(axes)}
            case Reduction(_, args, over):
                return set().union(*map(self.atoms, args)) - {*atoms(over)}
        inputs = self.inputs_of(position)
        return {*atoms(self._start)} if position == ACCUMULATOR else set().union(*map(self.atoms, inputs))

    def inputs_of(self, position: int, given: Iterable[int] = ()) -> set[int]:
        """The accumulator, the sources and the `given` formulas from which its own steps start."""
        found, given = {position}, {*given}
        for own in sorted(self.below[position], reverse=True):
            if (
                own in found
                and own not in given
                and (step := self.steps[own]).op not in ("input", "accumulator")
            ):
                found = found - {own} | {*step.args}
        return found

    def of_kind(self, kind: type, among: Iterable[int]) -> list[tuple[int, Any]]:
        return [(i, x) for i in sorted(among) if isinstance(x := self.source_at(i), kind)]

    def substituted(self, position: int, new: Mapping[int, int], builder: Any = None) -> int:
        """With these formulas in the place of some of its parts. `builder` may be another than this."""
        builder, done = builder or self, {ACCUMULATOR: ACCUMULATOR, **new}

        def copied(own: int) -> int:
            if own not in done:
                step = self.steps[own]
                done[own] = (
                    builder.apply(step.op, *map(copied, step.args)) if step.args else builder.append(step)
                )
            return done[own]

        return copied(position)


class Probe:
    """The values of all formulas on small random arrays, in float64. Every array has an axis for each atom,
    and a last one for independent trials.

    Each comparison that does not depend on the accumulator is random too, or else `truth`. So what holds here
    holds for any mask.
    """

    def __init__(
        self, formulas: Formulas, truth: bool | None = None, overrides: Overrides | None = None
    ) -> None:
        self.formulas, self.values = formulas, list[np.ndarray]()
        axes = atoms([*formulas._start, *(axis for x in formulas.sources for axis in x[-1])])
        self.axes, rng = [*dict.fromkeys(axes), Axis(_TRIALS)], np.random.default_rng(0)
        for position, step in enumerate(formulas.steps):
            source = formulas.source_at(position)
            is_mask = formulas.is_mask(position)
            if isinstance(source, Reduction):
                x = self.reduce(
                    source.op, math.prod(self.values[arg] for arg in source.args), atoms(source.over)
                )
            elif source or position == ACCUMULATOR or is_mask:
                own = formulas.atoms(position)
                x = rng.standard_normal([*(2 if axis in own else 1 for axis in self.axes[:-1]), _TRIALS])
                x = abs(x) if truth and source else x  # for a logarithm or a root
                is_count = isinstance(source, Index) or (
                    source and jnp.issubdtype(source.value.aval.dtype, jnp.integer)
                )
                x = (x > -0.5 if truth is None else np.full(x.shape, truth)) if is_mask else x
                x = 1 + np.int64(abs(3 * x)) if is_count else x
            else:
                x = on_host.apply(step, self.values)
            x = x.reshape(x.shape or (1,) * len(self.axes))
            self.values.append(overrides[position](x) if overrides and position in overrides else x)

    def reduce(self, op: str, x: Any, over: Iterable[Axis]) -> np.ndarray:
        axes = tuple(map(self.axes.index, over))
        whole = np.broadcast_to(x, [2 if i in axes else size for i, size in enumerate(x.shape)])
        return getattr(whole, op)(axes, keepdims=True)
