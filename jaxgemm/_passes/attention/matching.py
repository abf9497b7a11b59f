"""Decides whether the steps after a product are attention, and which of their values the operation can give.

The parts are picked by their axes. The proof is numerical: on random arrays, a value must equal what the
textbook gives for those parts. So no spelling is listed here, and a gradient that differs is left alone.
"""

import contextlib
import enum
import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jax.extend import source_info_util

from jaxgemm._core.program import ACCUMULATOR, COMPARISONS, PREDICATES
from jaxgemm._ir.formulas import Axis, Leaf, Misfit, Probe, Reduction, atoms
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.importer import holds_products
from jaxgemm._ir.lifting import Lifter
from jaxgemm._ir.names import BARRIER, ELEMENTWISE, IDENTITIES, KEEPING, MOVES, PLACEMENTS, POWERS, RULES
from jaxgemm._ir.nodes import Node, Value

_FARTHEST = 64  # steps from a product to its softmax
_PASSED = ELEMENTWISE | MOVES | IDENTITIES | RULES | PLACEMENTS
# For these, equal values on random numbers mean equal functions.
_RATIONAL = {"add", "sub", "mul", "div", "neg", "select", "abs", "input", "constant", "integer", *PREDICATES}


class NotFused(Exception):
    """It is attention, but XLA must run it. The message says why."""


class MaskedRows(enum.Enum):
    """What a row gives whose scores are all -inf."""

    NAN = enum.auto()
    ZEROS = enum.auto()
    ZEROS_IF_DROPPED = enum.auto()  # a select after the softmax may drop each of its NaNs


class Exit(NamedTuple):
    result: str  # of the operation
    atoms: list[Axis]  # that the value has. It is summed along the result's others


def products_before_exp(graph: Graph) -> list[Node]:
    powers = (
        x for x in graph.nodes if x.name in POWERS or (x.name in RULES and holds_products(x.eqn, POWERS))
    )
    return [*dict.fromkeys(filter(None, (_product_before(x) for x in powers if x.scope.request)))]


def _product_before(power: Node) -> Node | None:
    """The scores have its size, or less by a column of sinks."""
    size, values, seen = getattr(power.outputs[0].aval, "size", 0), power.inputs[::-1], set[Node]()
    while values and len(seen) < _FARTHEST and isinstance(size, int):
        node = (x := values.pop()).producer
        if node and node not in seen and size / 2 <= getattr(x.aval, "size", 0) <= size:
            if node.name == "dot_general":
                return node
            seen.add(node)
            values += node.inputs[::-1] if node.name in _PASSED else []
    return None


class Match:
    """Raises Misfit if these steps are not attention. Its parts are formulas."""

    def __init__(self, product: Node) -> None:
        self.lifter = lifter = Lifter(product)
        self.formulas, self.atoms = formulas, every = lifter.formulas, {*lifter.atoms}
        if len(every) < len(lifter.atoms):
            raise Misfit
        self._find_softmax()
        self.q, self.k = sorted(lifter.factors, key=lambda x: self.keys <= formulas.atoms(x))
        if not self.keys <= formulas.atoms(self.k) - formulas.atoms(self.q):
            raise Misfit
        self.d_score: int | None = None
        self.d_product: int | None = None
        self.d_bias: int | None = None
        self._find_operands()
        self._prove_forward()
        if self.d_out is not None:
            self._find_slope()

    # The parts.

    def _is_rowwise(self, position: int) -> bool:
        return bool(
            self.formulas.of_kind(Reduction, self.formulas.below[position])
        ) and not self.keys & self.formulas.atoms(position)

    def _find_softmax(self) -> None:
        formulas, steps = self.formulas, self.formulas.steps
        powers = {i for i, step in enumerate(steps) if step.op in POWERS}
        for _, total in formulas.of_kind(Reduction, range(len(steps))):
            own = [i for i in powers & formulas.below[total.args[0]] if formulas.atoms(i) == self.atoms]
            if total.op == "sum" and len(total.args) == 1 and own and ACCUMULATOR in formulas.below[max(own)]:
                self.keys, self.exponential = {*atoms(total.over)}, max(own)
                break
        else:
            raise Misfit
        sinks = [i for i in powers if self._is_rowwise(i) and self.exponential not in formulas.below[i]]
        self.score, self.sink = self._exponent(self.exponential), self._exponent(sinks[0]) if sinks else None
        self.powers = {i for i in powers if self._exponent(i) in (self.score, self.sink)}

    def _exponent(self, power: int) -> int:
        """Without what is subtracted from a whole row."""
        formulas, step = self.formulas, self.formulas.steps[power]
        shifts = (
            i for i in formulas.below[power] if self._is_rowwise(i) and formulas.steps[i].op not in PREDICATES
        )
        is_shift = (
            i
            for i in shifts
            if i != step.args[0] and (formulas.steps[i].op not in ("sub", "add", "mul", "neg"))
        )
        x = formulas.substituted(step.args[0], dict.fromkeys(is_shift, formulas.constant(0)))
        return formulas.apply("mul", x, formulas.constant(math.log(2))) if step.op == "exp2" else x

    def _find_operands(self) -> None:
        """v and `d_out` are the wide arrays in the products that do not read the cotangent of the scores."""
        formulas, every = self.formulas, range(len(self.formulas.steps))
        products = [(i, x) for i, x in formulas.of_kind(Reduction, every) if len(x.args) == 2]
        self.second = {i for i, _ in products if formulas.atoms(i) == self.atoms}  # such as `d_out @ v.T`
        self.v = ACCUMULATOR  # until it is found
        self.d_out: int | None = None
        self.weighted: int | None = None
        self.d_products: set[int] = set()
        for position, product in products:
            scores = [i for i in product.args if formulas.atoms(i) == self.atoms]
            if scores and not self.second.isdisjoint(formulas.below[position]):
                self.d_products.update(scores)
                continue
            self.weighted = self.weighted or (scores[0] if scores else None)
            inputs = {i for arg in product.args if arg not in scores for i in formulas.inputs_of(arg)}
            for leaf, _ in formulas.of_kind(Leaf, inputs):
                if not formulas.atoms(leaf) <= self.atoms and self.keys <= formulas.atoms(leaf):
                    self.v = self.v or leaf
                elif not formulas.atoms(leaf) <= self.atoms:
                    self.d_out = self.d_out or leaf
        if not all(isinstance(formulas.source_at(x), Leaf) for x in (self.q, self.k, self.v)):
            raise Misfit
        self.width, self.value_width = (self._width(x) for x in (self.q, self.v))
        if self.d_out is not None and {*self._width(self.d_out)} != {*self.value_width}:
            self.d_out = None

    def _width(self, leaf: int) -> list[Axis]:
        return [x for x in atoms(self.leaf(leaf).axes) if x not in self.atoms]

    def leaf(self, position: int | None) -> Leaf:
        assert position is not None and isinstance(source := self.formulas.source_at(position), Leaf)
        return source

    def _is_pointwise(self, position: int, *given: int) -> bool:
        """Whether a program can compute it from the product, small arrays and the `given` formulas."""
        inputs = self.formulas.inputs_of(position, given).difference(given)
        return not self.formulas.of_kind(Reduction, inputs) and all(
            self.formulas.atoms(i) <= self.atoms for i in inputs
        )

    def _prove_forward(self) -> None:
        formulas, one = self.formulas, self.formulas.constant(1)
        weights = [one]
        if self.weighted is not None:
            rows = (
                i
                for i in formulas.below[self.weighted]
                if self._is_rowwise(i) and formulas.steps[i].op not in PREDICATES
            )
            weights.append(formulas.substituted(self.weighted, dict.fromkeys((self.exponential, *rows), one)))
        if not self._is_pointwise(self.score) or (
            self.sink is not None and not self._is_pointwise(self.sink)
        ):
            raise Misfit
        for self.weight in (
            x for x in weights if self._is_pointwise(x) and ACCUMULATOR not in formulas.below[x]
        ):
            for self.masked_rows in MaskedRows:
                self.probes = [(x, self._textbook(x)) for x in self._probes()]
                if self._holds():
                    return
        raise Misfit

    def _probes(self) -> Iterator[Probe]:
        """With random masks, with whole rows masked, and with scores that are far from 0."""
        yield from (Probe(self.formulas, truth) for truth in (None, True, False))
        yield Probe(self.formulas, overrides={ACCUMULATOR: lambda x: x - 40})
        if all(np.isfinite(Probe(self.formulas, truth).values[self.score]).all() for truth in (True, False)):
            yield Probe(
                self.formulas, overrides={self.score: lambda x: np.full_like(x, -np.inf)}
            )  # from an array

    def _holds(self) -> bool:
        """The forward pass may not be needed here, and then its gradients have to show it."""
        lifted = [x for x in self.lifter.lifted.values() if x.is_final]
        if any(self.equals(x.position, "out") for x in lifted):
            return True
        if self.d_out is None or any(
            self.formulas.atoms(x.position) == self.atoms - self.keys | {*self.value_width}
            and not self.second & self.formulas.below[x.position]
            for x in lifted
        ):
            return False
        return any(self.equals(x.position, "d_v") for x in lifted) or any(
            map(self._d_score_behind, self.d_products)
        )

    def _textbook(self, probe: Probe) -> dict[str, np.ndarray]:
        values, keys, found = probe.values, self.keys, {}
        score, _ = np.broadcast_arrays(values[self.score], values[ACCUMULATOR])
        weight, v = values[self.weight], values[self.v]
        sink = -np.inf if self.sink is None else values[self.sink]
        found["top"] = top = np.maximum(probe.reduce("max", score, keys), sink)
        power, of_sink = (np.exp(x - np.maximum(top, -1e300)) for x in (score, sink))
        found["total"] = total = probe.reduce("sum", power, keys) + of_sink
        probability, of_sink = (x / np.where(total == 0, 1, total) for x in (power, of_sink))
        gives_nan = {
            MaskedRows.NAN: True,
            MaskedRows.ZEROS: False,
            MaskedRows.ZEROS_IF_DROPPED: probe.reduce("max", abs(weight), keys) != 0,
        }
        out = probe.reduce("sum", probability * weight * v, keys)
        found["out"] = out = np.where((total == 0) & gives_nan[self.masked_rows], np.nan, out)
        if self.d_out is not None:
            d_out = values[self.d_out]
            delta, d_weighted = (probe.reduce("sum", d_out * x, self.value_width) for x in (out, v))
            found["d_v"], found["d_sink"] = probability * weight * d_out, -of_sink * delta
            found["d_score"] = probability * (weight * d_weighted - delta)
        return found

    def equals(self, position: int, result: str) -> bool:
        """Up to a sum along the axes that it lacks. Where a gradient as written is NaN, any value will do."""
        own, formulas = self.formulas.atoms(position), self.formulas
        if result not in self.probes[0][1] or not self._is_rational(position):
            return False
        for probe, textbook in self.probes:
            expected, actual = textbook[result], probe.values[position]
            lacking = [
                x
                for x, size in zip(probe.axes[:-1], expected.shape, strict=False)
                if size > 1 and x not in own
            ]
            is_gradient = result.startswith("d_")
            if (lacking and not is_gradient) or any(
                a > b for a, b in zip(actual.shape, expected.shape, strict=True)
            ):
                return False
            if result == "d_score" and (lacking or formulas.atoms(position) != self.atoms):
                return False
            expected = probe.reduce("sum", expected, lacking)
            is_close = np.isclose(actual, expected, rtol=1e-5, atol=1e-9, equal_nan=True)
            if not (is_close | np.isnan(actual) & (result != "out")).all():
                return False
        return any(np.isfinite(probe.values[position]).all() for probe, _ in self.probes)

    def _is_rational(self, position: int) -> bool:
        """In the parts that are taken as written. A step such as a clip might never act on a probe.

        Tests for NaN, for infinity, for an empty row and for the largest score are allowed too.
        """
        formulas, below = self.formulas, self.formulas.below
        masks = (i for i in below[position] if formulas.is_mask(i))
        shifts = (i for power in self.powers for i in below[power] - {power} if self._is_rowwise(i))
        parts = self.score, self.weight, self.sink, self.d_product, *masks, *shifts
        for i in below[position].difference(self.powers, *(below[x] for x in parts if x is not None)):
            step, source = formulas.steps[i], formulas.source_at(i)
            limits = [x for x in map(formulas.number, step.args) if x is not None]
            if step.op in COMPARISONS or step.op == "max":
                is_empty_test = self._is_rowwise(i) and len(limits) == 1 and 0 <= limits[0] <= 1
                is_equality = step.op in ("eq", "ne") and not limits
                if not (is_empty_test or is_equality or any(map(math.isinf, limits))):
                    return False
            elif step.op not in _RATIONAL or (isinstance(source, Reduction) and source.op != "sum"):
                return False
        return True

    def _d_score_behind(self, position: int) -> int | None:
        found = (
            i
            for i in sorted(self.formulas.below[position])
            if not self.second.isdisjoint(self.formulas.below[i])
        )
        return next((i for i in found if self._is_pointwise(position, i) and self.equals(i, "d_score")), None)

    def _find_slope(self) -> None:
        """From the scores' cotangent on, the steps are taken as they were written."""
        lifted = (
            x.position for x in self.lifter.lifted.values() if self.formulas.atoms(x.position) == self.atoms
        )
        self.d_score = next(filter(None, map(self._d_score_behind, [*self.d_products, *lifted])), None)
        if len(self.d_products) == 1 and self._is_linear(slope := min(self.d_products)):
            self.d_product = slope
            for probe, textbook in self.probes:
                textbook |= {
                    "d_q": probe.values[slope] * probe.values[self.k],
                    "d_k": probe.values[slope] * probe.values[self.q],
                }

    def _is_linear(self, position: int) -> bool:
        """In the scores' cotangent, as far as kernels rely on that: a hidden score must give 0."""
        if self.d_score is None or self.d_score not in self.formulas.below[position]:
            return False
        values = Probe(self.formulas, overrides={self.d_score: np.zeros_like}).values
        return self._is_pointwise(position, self.d_score) and not np.nan_to_num(values[position]).any()

    # What the operation replaces.

    @property
    def leaves(self) -> list[Value]:
        return [x.value for x in self.formulas.sources if isinstance(x, Leaf)]

    def exits(self, operands: Collection[Value], ignored: Collection[Value]) -> dict[Value, Exit]:
        """The values that other steps or operations read, or the last before them that the operation gives."""
        lifter, found, readers = self.lifter, dict[Value, Exit](), dict[Value, Node | None]()
        nodes = dict.fromkeys(lifter.nodes)
        for node in reversed([lifter.product, *nodes]):
            for index, x in enumerate(node.outputs):
                outside = [user for user in x.users if user not in nodes or user.eqn.effects]
                if not (outside or (x.is_result and x not in ignored) or x in readers or x in operands):
                    continue
                reader = readers.get(x) or next(iter(outside), None)
                if exit := self._exit(x):
                    found[x] = exit
                elif node is lifter.product:
                    raise NotFused(_read_by(reader))
                else:
                    inputs = [node.inputs[index]] if node.name in (BARRIER, KEEPING) else node.inputs
                    is_passed = x in lifter.lifted and node.name != "dot_general"
                    readers |= dict.fromkeys(inputs, reader if is_passed else node)
        return found

    def _exit(self, x: Value) -> Exit | None:
        if (lifted := self.lifter.lifted.get(x)) is None or lifted.column:
            return None
        position, formulas = lifted.position, self.formulas
        own = [axis for axis in atoms(lifted.axes) if axis in formulas.atoms(position)]
        for result, needs in self._results():
            if needs <= {*own} and self.equals(position, result):
                return Exit(result, own)
        while isinstance(source := formulas.source_at(position), Reduction) and source[:2] == (
            "sum",
            source.args[:1],
        ):
            position = source.args[0]
        if (
            self.d_bias in (None, position)
            and formulas.atoms(position) == self.atoms
            and self._is_linear(position)
        ):
            self.d_bias = position
            return Exit("d_bias", own)
        return None

    def _results(self) -> Iterable[tuple[str, set[Axis]]]:
        """Each with the axes that no sum may take from it."""
        rows, width, value_width = self.atoms - self.keys, {*self.width}, {*self.value_width}
        yield from (("out", rows | value_width), ("top", rows), ("total", rows))
        yield from (
            ("d_q", self.formulas.atoms(self.q)),
            ("d_k", self.keys | width),
            ("d_v", self.keys | value_width),
        )
        yield from [("d_sink", set[Axis]())] * (self.sink is not None)


def _read_by(node: Node | None) -> str:
    if node is None:
        return "the function returns its scores or its probabilities"
    where = source_info_util.summarize(node.source)
    return f"{node.eqn.primitive.name} at {where} needs its scores, or a derivative that is not the usual one"


def match(product: Node) -> Match | None:
    with contextlib.suppress(Misfit), np.errstate(all="ignore"):
        return Match(product)
    return None
