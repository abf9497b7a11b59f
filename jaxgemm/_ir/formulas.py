"""Steps on arrays as formulas over labelled axes, in which no transpose, reshape or broadcast is left.

A formula is a position in one list of scalar steps, as in a `Program`. Its inputs are arrays, indices,
reductions and products. It does not depend on any size, so it can be tried on a few random numbers.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgemm._core import on_host
from jaxgemm._core.problem import BOOL, F32, HALF_TYPES, INT32
from jaxgemm._core.program import ACCUMULATOR, COMPARISONS, PREDICATES, Builder, Step
from jaxgemm._ir.axes import Axis, Misfit, atoms
from jaxgemm._ir.names import CAST
from jaxgemm._ir.nodes import Node, Value
from jaxgemm._ir.translate import Term, Translator, refusal


class Leaf(NamedTuple):
    value: Value
    axes: Sequence[Axis]

    @property
    def dtype(self) -> np.dtype:
        return self.value.aval.dtype


class Index(NamedTuple):
    axes: Sequence[Axis]  # one


class Reduction(NamedTuple):
    """Of the product of its arguments."""

    op: str  # "sum" or "max"
    args: tuple[int, ...]
    over: Sequence[Axis]


Source = Leaf | Index | Reduction


class Formulas(Translator):
    """The accumulator is an array with the axes `start`."""

    def __init__(self, start: Sequence[Axis]) -> None:
        super().__init__()
        self.start, self.sources = start, list[Source]()
        self.below = [frozenset({ACCUMULATOR})]  # for each formula: all its parts, itself included

    # Building.

    def append(self, step: Step) -> int:
        if (position := super().append(step)) == len(self.below):
            args = getattr(self.source_at(position), "args", step.args)
            self.below.append(frozenset({position}).union(*(self.below[arg] for arg in args)))
        return position

    def source(self, source: Source) -> int:
        """Axes may have become the same since an equal source was added."""
        known = [(*x[:-1], atoms(x[-1])) for x in (*self.sources, source)]
        if (number := known.index(known[-1])) == len(self.sources):
            self.sources.append(source)
        return self.input(number)

    def reduction(self, op: str, args: Sequence[int], over: Sequence[Axis]) -> int:
        return self.source(Reduction(op, (*args,), over)) if atoms(over) or len(args) > 1 else args[0]

    def apply(self, op: str, *args: int) -> int:
        """Masks are spelled with many constants and casts, which go here."""
        steps, numbers = [self.steps[arg] for arg in args], [*map(self.number, args)]
        truths = [*map(self._truth, args)]
        if op == "select" and truths[0] is not None:
            return args[1 if truths[0] else 2]
        if op in ("and", "or") and truths != [None, None]:
            known = int(truths[0] is None)
            return args[1 - known if truths[known] == (op == "and") else known]
        is_cast = steps[0].op == "select" and [*map(self.number, steps[0].args[1:])] == [1, 0]
        if op in ("ne", "gt") and is_cast and numbers[1] == 0:
            return steps[0].args[0]
        if op == "div" and numbers[1] and math.isfinite(1 / numbers[1]):
            return self.apply("mul", args[0], self.constant(1 / numbers[1]))
        if op in ("add", "sub") and numbers[1] == 0:
            return args[0]
        if op == "mul" and 1 in numbers:
            return args[1 - numbers.index(1)]
        if op == "exp" and steps[0].op == "sub" and (quotient := self._over_total(*steps[0].args)):
            return quotient
        if op not in PREDICATES and None not in numbers:
            value = on_host.apply(
                Step(op, (*range(len(args)),)), [on_host.apply(x, ()) for x in steps]
            ).item()
            return self.integer(value) if isinstance(value, int) else self.constant(value)
        return super().apply(op, *args)

    def _over_total(self, x: int, shift: int) -> int | None:
        """`exp(x - shift)` as a quotient, if the shift is a `logsumexp`."""
        step = self.steps[shift]
        if step.op == "add" and self.steps[step.args[0]].op == "log":
            return self._over_total(self.apply("sub", x, step.args[1]), step.args[0])
        is_total = step.op == "log" and self.reads_products(shift)
        return self.apply("div", self.apply("exp", x), step.args[0]) if is_total else None

    def translate(self, node: Node, terms: Sequence[Term]) -> Term:
        """An elementwise step. What comes of a product stays in f32, whatever type the model rounds it to."""
        if any(jnp.issubdtype(x.aval.dtype, jnp.integer) for x in (*node.inputs, *node.outputs)):
            return self._integer_step(node, [self.read(x, exactly=True) for x in terms])
        if refusal(node.eqn, node.variable_dtypes, F32):
            raise Misfit
        term = self.step(node.eqn, terms)
        return Term(term.position) if self.reads_products(term.position) else term

    def _integer_step(self, node: Node, args: Sequence[int]) -> Term:
        """In int32, which holds all narrower types. An int64 is made only of indices, by sums."""
        given, out = node.inputs[-1].aval.dtype, node.outputs[0].aval.dtype
        apply, (zero, one) = self.apply, map(self.integer, (0, 1))
        if given in (np.uint32, np.uint64) or any(abs(self.number(x) or 0) >= 2**31 for x in args):
            raise Misfit
        is_cast = node.name == CAST and (given == BOOL or jnp.issubdtype(given, jnp.integer))
        match node.name, args:
            case _, [x] if is_cast and out in (INT32, np.int64):
                return Term(apply("select", self.as_predicate(x), one, zero) if given == BOOL else x)
            case _, [x] if is_cast and out in (BOOL, F32, *HALF_TYPES):
                return Term.of_type(apply("ne", x, zero) if out == BOOL else apply("to_float", x), out)
            case "select_n", [which, if_false, if_true] if node.inputs[0].aval.dtype == BOOL:
                return Term(apply("select", self.as_predicate(which), if_true, if_false))
            case "sign", [x]:
                return Term(apply("min", apply("max", x, self.integer(-1)), one))
            case "div" | "rem", [_, divisor] if (self.number(divisor) or 0) > 0:
                return Term(apply("quotient" if node.name == "div" else "remainder", *args))
        is_sum = node.name in ("add", "sub", "neg", "abs") and out.itemsize >= 4
        if is_sum or node.name in (*COMPARISONS, "max", "min") or (node.name == "mul" and out == INT32):
            return Term(apply(node.name, *args))
        raise Misfit

    def substituted(self, position: int, new: Mapping[int, int], builder: Builder | None = None) -> int:
        """With these formulas in the place of some of its parts. `builder` may be another than this."""
        target, done = builder or self, {ACCUMULATOR: ACCUMULATOR, **new}

        def copied(own: int) -> int:
            if own not in done:
                step = self.steps[own]
                done[own] = (
                    target.apply(step.op, *map(copied, step.args)) if step.args else target.append(step)
                )
            return done[own]

        return copied(position)

    # Reading.

    def source_at(self, position: int) -> Source | None:
        return self.sources[step.input] if (step := self.steps[position]).op == "input" else None

    def of_kind(self, kind: Any, among: Iterable[int]) -> list[tuple[int, Any]]:
        return [(i, x) for i in sorted(among) if isinstance(x := self.source_at(i), kind)]

    def number(self, position: int) -> float | None:
        return step.value if (step := self.steps[position]).op in ("constant", "integer") else None

    def _truth(self, position: int) -> bool | None:
        step = self.steps[position]
        is_known = step.op in COMPARISONS and None not in (numbers := [*map(self.number, step.args)])
        return bool(on_host.apply(step._replace(args=(0, 1)), numbers)) if is_known else None

    def is_reduced(self, position: int) -> bool:
        return any(isinstance(self.source_at(i), Reduction) for i in self.below[position])

    def reads_products(self, position: int) -> bool:
        return ACCUMULATOR in self.below[position] or self.is_reduced(position)

    def is_mask(self, position: int) -> bool:
        """Whether it compares only indices and arrays."""
        is_open = self.steps[position].op in COMPARISONS and self._truth(position) is None
        return is_open and not self.reads_products(position)

    def atoms(self, position: int) -> set[Axis]:
        match self.source_at(position):
            case Leaf(_, axes) | Index(axes):
                return {*atoms(axes)}
            case Reduction(_, args, over):
                return set().union(*map(self.atoms, args)) - {*atoms(over)}
        inputs = self.inputs_of(position)
        return {*atoms(self.start)} if position == ACCUMULATOR else set().union(*map(self.atoms, inputs))

    def inputs_of(self, position: int, given: Sequence[int] = ()) -> set[int]:
        """The accumulator and the sources from which its own steps start, apart from any `given` formulas."""
        found = {position}
        for own in sorted(self.below[position], reverse=True):
            if own in found and (own in given or self.steps[own].op not in ("input", "accumulator")):
                found = found - {own} | {*(() if own in given else self.steps[own].args)}
        return found
