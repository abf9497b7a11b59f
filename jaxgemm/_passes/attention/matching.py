"""Decides whether the steps after a product are attention.

The parts are picked by their axes. The proof is numerical: on random arrays, a value must equal what the
textbook gives for those parts. So no spelling is listed here, and a gradient that differs is left alone.
"""

import contextlib
import enum
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from jaxgemm._core.program import ACCUMULATOR, COMPARISONS, PREDICATES
from jaxgemm._ir.axes import Axis, Misfit, atoms
from jaxgemm._ir.formulas import Leaf, Reduction
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.importer import holds_products
from jaxgemm._ir.lifting import Lifter
from jaxgemm._ir.names import ELEMENTWISE, IDENTITIES, MOVES, PLACEMENTS, POWERS, RULES
from jaxgemm._ir.nodes import Node
from jaxgemm._ir.probe import Probe

_FARTHEST = 64  # steps from a product to its softmax
_PASSED = ELEMENTWISE | MOVES | IDENTITIES | RULES | PLACEMENTS
# For these, equal values on random numbers mean equal functions.
_RATIONAL = {"add", "sub", "mul", "div", "neg", "select", "abs", "input", "constant", "integer", *PREDICATES}


class MaskedRows(enum.Enum):
    """What a row gives whose scores are all -inf."""

    NAN = enum.auto()
    ZEROS = enum.auto()
    ZEROS_IF_DROPPED = enum.auto()  # a select after the softmax may drop each of its NaNs


def matches(graph: Graph) -> Iterator["Match"]:
    powers = (
        x for x in graph.nodes if x.name in POWERS or (x.name in RULES and holds_products(x.eqn, POWERS))
    )
    for product in dict.fromkeys(_product_before(x) for x in powers if x.scope.request):
        if product and (found := _match(product)):
            yield found


def _match(product: Node) -> "Match | None":
    with contextlib.suppress(Misfit), np.errstate(all="ignore"):
        return Match(product)
    return None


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

    d_out: int | None = None
    d_score: int | None = None
    d_product: int | None = None  # the cotangent of the products, which multiplies q and k

    def __init__(self, product: Node) -> None:
        self.lifter = lifter = Lifter(product)
        self.formulas, self.atoms = lifter.formulas, {*lifter.atoms}
        if len(self.atoms) < len(lifter.atoms):  # a step has equated two of its axes
            raise Misfit
        self._find_softmax()
        self.q, self.k = sorted(lifter.factors, key=lambda x: self.keys <= self.formulas.atoms(x))
        if not self.keys <= self.formulas.atoms(self.k) - self.formulas.atoms(self.q):
            raise Misfit
        self._find_operands()
        self._prove()
        if self.d_out is not None:
            self._find_slope()

    def is_whole(self, position: int) -> bool:
        """Whether it has the axes of the scores."""
        return self.formulas.atoms(position) == self.atoms

    def _is_rowwise(self, position: int) -> bool:
        return self.formulas.is_reduced(position) and not self.keys & self.formulas.atoms(position)

    def _rowwise_parts(self, position: int) -> list[int]:
        parts, steps = self.formulas.below[position] - {position}, self.formulas.steps
        return [i for i in parts if steps[i].op not in PREDICATES and self._is_rowwise(i)]

    def _is_pointwise(self, position: int, *given: int) -> bool:
        """Whether a program can compute it from the product, small arrays and the `given` formulas."""
        inputs, formulas = self.formulas.inputs_of(position, given), self.formulas
        return not any(formulas.is_reduced(i) or not formulas.atoms(i) <= self.atoms for i in inputs)

    # The parts.

    def _find_softmax(self) -> None:
        formulas, below = self.formulas, self.formulas.below
        powers = [i for i, step in enumerate(formulas.steps) if step.op in POWERS]
        sums = (
            x for _, x in formulas.of_kind(Reduction, range(len(below))) if x.op == "sum" and len(x.args) == 1
        )
        of_scores = [i for i in powers[::-1] if ACCUMULATOR in below[i] and self.is_whole(i)]
        found = next(((x, i) for x in sums for i in of_scores if i in below[x.args[0]]), None)
        if found is None:
            raise Misfit
        self.keys, self.exponential = {*atoms(found[0].over)}, found[1]
        sinks = [i for i in powers if self._is_rowwise(i) and self.exponential not in below[i]]
        self.score, self.sink = self._exponent(self.exponential), self._exponent(sinks[0]) if sinks else None
        self.powers = {i for i in powers if self._exponent(i) in (self.score, self.sink)}

    def _exponent(self, power: int) -> int:
        """Without what is subtracted from a whole row."""
        formulas, (op, (x,), *_) = self.formulas, self.formulas.steps[power]
        shifts = (
            i for i in self._rowwise_parts(x) if formulas.steps[i].op not in ("sub", "add", "mul", "neg")
        )
        x = formulas.substituted(x, dict.fromkeys(shifts, formulas.constant(0)))
        return formulas.apply("mul", x, formulas.constant(math.log(2))) if op == "exp2" else x

    def _find_operands(self) -> None:
        """v and `d_out` are the wide arrays in the products that do not read the cotangent of the scores."""
        formulas, wide = self.formulas, list[int]()
        products = [
            (i, x) for i, x in formulas.of_kind(Reduction, range(len(formulas.steps))) if len(x.args) == 2
        ]
        self._second = {i for i, _ in products if self.is_whole(i)}  # such as `d_out @ v.T`
        self._weighted, self._slopes = list[int](), set[int]()
        for position, product in products:
            scores = [*filter(self.is_whole, product.args)]
            if scores and self._is_cotangent(position):
                self._slopes.update(scores)
                continue
            self._weighted += scores
            inputs = {i for arg in product.args if arg not in scores for i in formulas.inputs_of(arg)}
            wide += (i for i, x in formulas.of_kind(Leaf, inputs) if self.lifter.reader.is_wide(x.axes))
        self.v = next((i for i in wide if self.keys <= formulas.atoms(i)), ACCUMULATOR)
        self.width, self.value_width = self._width(self.q), self._width(self.v)
        others = (i for i in wide if not self.keys <= formulas.atoms(i))
        self.d_out = next((i for i in others if {*self._width(i)} == {*self.value_width}), None)
        self._width(self.k)

    def _is_cotangent(self, position: int) -> bool:
        return not self._second.isdisjoint(self.formulas.below[position])

    def _width(self, position: int) -> list[Axis]:
        if not isinstance(source := self.formulas.source_at(position), Leaf):
            raise Misfit
        return [x for x in atoms(source.axes) if x not in self.atoms]

    def _find_slope(self) -> None:
        """From the scores' cotangent on, the steps are taken as they were written."""
        lifted = (x.position for x in self.lifter.lifted.values() if self.is_whole(x.position))
        self.d_score = next(filter(None, map(self._d_score_behind, [*self._slopes, *lifted])), None)
        if len(self._slopes) == 1 and self.is_linear(slope := min(self._slopes)):
            self.d_product = slope
            for probe, textbook in self._trials:
                textbook["d_q"], textbook["d_k"] = (
                    probe.values[slope] * probe.values[x] for x in (self.k, self.q)
                )

    def _d_score_behind(self, position: int) -> int | None:
        found = (
            i for i in sorted(self.formulas.below[position]) if self._is_cotangent(i) and self.is_whole(i)
        )
        return next((i for i in found if self._is_pointwise(position, i) and self.equals(i, "d_score")), None)

    def is_linear(self, position: int) -> bool:
        """In the scores' cotangent, as far as kernels rely on that: a hidden score must give 0."""
        if self.d_score is None or self.d_score not in self.formulas.below[position]:
            return False
        values = Probe(self.formulas, overrides={self.d_score: np.zeros_like}).values
        return self._is_pointwise(position, self.d_score) and not np.nan_to_num(values[position]).any()

    # The proof.

    def _prove(self) -> None:
        """Finds the weights, and what masked rows give."""
        formulas, one = self.formulas, self.formulas.constant(1)
        written = (
            formulas.substituted(x, dict.fromkeys((self.exponential, *self._rowwise_parts(x)), one))
            for x in self._weighted[:1]
        )
        weights = [x for x in (one, *written) if not formulas.reads_products(x)]
        if all(self._is_pointwise(x) for x in (self.score, self.sink) if x is not None):
            probes = [*self._probes()]
            for pair in itertools.product(filter(self._is_pointwise, weights), MaskedRows):
                self.weight, self.masked_rows = pair
                self._trials = [(x, self._textbook(x)) for x in probes]
                if self._holds():
                    return
        raise Misfit

    def _probes(self) -> Iterable[Probe]:
        """With random masks, with whole rows masked, with scores far from 0, and with an array's -inf."""
        probes = [Probe(self.formulas, truth) for truth in (None, True, False)]
        probes.append(Probe(self.formulas, overrides={ACCUMULATOR: lambda x: x - 40}))
        if all(np.isfinite(x.values[self.score]).all() for x in probes[1:3]):
            probes.append(Probe(self.formulas, overrides={self.score: lambda x: np.full_like(x, -np.inf)}))
        return probes

    def _holds(self) -> bool:
        """The forward pass may not be needed here, and then its gradients have to show it."""
        finals = dict.fromkeys(x.position for x in self.lifter.lifted.values() if x.is_final)
        like_out = self.atoms - self.keys | {*self.value_width}
        outs = [x for x in finals if self.formulas.atoms(x) == like_out and not self._is_cotangent(x)]
        if outs or self.d_out is None:
            return any(self.equals(x, "out") for x in outs)
        return any(self.equals(x, "d_v") for x in finals) or any(map(self._d_score_behind, self._slopes))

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
        """A gradient may be summed along axes that it lacks. Where it is NaN, any value will do."""
        if result not in self._trials[0][1] or not self._is_rational(position):
            return False
        own = self.formulas.atoms(position)
        for probe, textbook in self._trials:
            actual, needed = probe.values[position], probe.atoms(textbook[result])
            if not own <= needed or (own < needed and not result.startswith("d_")):
                return False
            expected = probe.reduce("sum", textbook[result], needed - own)
            is_close = np.isclose(actual, expected, rtol=1e-5, atol=1e-9, equal_nan=True)
            if not (is_close | np.isnan(actual) & (result != "out")).all():
                return False
        return any(np.isfinite(probe.values[position]).all() for probe, _ in self._trials)

    def _is_rational(self, position: int) -> bool:
        """But for the parts that are taken as written. A step such as a clip might never act on a probe.

        Tests for NaN, for infinity, for an empty row and for the largest score are allowed too.
        """
        formulas, below = self.formulas, self.formulas.below
        masks = filter(formulas.is_mask, below[position])
        shifts = (i for power in self.powers for i in self._rowwise_parts(power))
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
