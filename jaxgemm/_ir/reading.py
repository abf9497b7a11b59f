"""Gives a value its formula by going back through its steps, as far as that spares a large array."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core.attention import FEW_QUERIES
from jaxgemm._core.blocks import E4M3, E5M2, INT8
from jaxgemm._core.problem import BOOL, F32, HALF_TYPES, INT32
from jaxgemm._ir.axes import ONE, Axis, Misfit, atoms, common, of_factors, sources_of_axes, unify
from jaxgemm._ir.formulas import Formulas, Index, Leaf
from jaxgemm._ir.names import BARRIER, CAST, ELEMENTWISE, IDENTITIES, KEEPING, PLACEMENTS
from jaxgemm._ir.nodes import Node, Value
from jaxgemm._ir.translate import Term

SAME = IDENTITIES | PLACEMENTS | {BARRIER, KEEPING}  # each of their outputs is the input in its place
CODES = INT8, E4M3, E5M2
_READABLE = F32, *HALF_TYPES, BOOL, *CODES, np.uint8, np.int16, np.uint16, INT32
_DEEPEST = 48


class Column(NamedTuple):
    """One more element that is joined to each row, as a sink is to the scores."""

    dimension: int
    position: int
    is_first: bool


class Lifted(NamedTuple):
    """A value that depends on the product."""

    axes: Sequence[Axis]  # ONE where it is only broadcast
    position: int
    column: Column | None = None
    is_final: bool = False  # it is followed only through moves, roundings and sums


class Window(NamedTuple):
    """The part of a value that is read."""

    axes: Sequence[Axis]
    starts: Sequence[int]  # formulas
    only_indices: bool = False  # an array costs no more to make than to read, unless it is made of these
    depth: int = 0

    def covers(self, x: Value) -> bool:
        return tuple(axis.size for axis in self.axes) == x.aval.shape


class Reader:
    def __init__(self, product: Node) -> None:
        axes = [*map(Axis, product.outputs[0].aval.shape)]
        self.formulas, self.sides = Formulas(axes), of_factors(product, axes)[:2]
        self.lifted: dict[Value, Lifted] = {}
        self.waiting: set[Value] = set()  # they depend on the product, but their axes are not known yet
        self.takes_products = False  # that have the first one's axes, as the cotangent of its softmax does
        # With more, steps on the keys alone cost less in a pass of their own than for each tile.
        free = ([x.size for x in own if x not in other] for own, other in (self.sides, self.sides[::-1]))
        self.has_few_queries = min(map(math.prod, free)) <= FEW_QUERIES
        self._zero, self._known = self.formulas.integer(0), dict[Any, Term]()

    def whole(self, axes: Sequence[Axis], depth: int = 0) -> Window:
        return Window(axes, [self._zero] * len(axes), depth=depth)

    def read(self, x: Value, axes: Sequence[Axis]) -> int:
        return self.term(x, self.whole(axes)).position

    def operand(self, x: Value, window: Window) -> Window:
        """Of an elementwise step with this window. It is a scalar, or has the result's rank."""
        return self._picked(window, [i if size > 1 else None for i, size in enumerate(x.aval.shape)])

    def _picked(self, window: Window, dimensions: Sequence[int | None]) -> Window:
        return window._replace(
            axes=[ONE if i is None else window.axes[i] for i in dimensions],
            starts=[self._zero if i is None else window.starts[i] for i in dimensions],
        )

    def is_wide(self, axes: Iterable[Axis]) -> bool:
        """As q, k and v are: it has an axis that the product lacks."""
        return not {*atoms(axes)} <= {*atoms(self.formulas.start)}

    def term(self, x: Value, window: Window) -> Term:
        if x.scalar is not None and not self.is_wide(window.axes):
            is_integer = jnp.issubdtype(x.aval.dtype, jnp.integer)
            return Term((self.formulas.integer if is_integer else self.formulas.constant)(x.scalar))
        if x in self.lifted and not self.lifted[x].is_final:
            return self._of_lifted(x, window)
        key = x, *(tuple(atoms([axis])) for axis in window.axes), *window.starts, window.only_indices
        if key not in self._known:
            self._known[key] = self._new_term(x, window)
        return self._known[key]

    def _of_lifted(self, x: Value, window: Window) -> Term:
        pairs = [*zip(self.lifted[x].axes, window.axes, strict=True)]
        if self.lifted[x].column or any(own.size not in (1, axis.size) for own, axis in pairs):
            raise Misfit
        for pair in pairs:
            common(pair)
        return Term(self.lifted[x].position)

    def _new_term(self, x: Value, window: Window) -> Term:
        if x.producer and x not in self.lifted and window.depth < _DEEPEST:
            with contextlib.suppress(Misfit):
                term = self._through(x.producer, x, window._replace(depth=window.depth + 1))
                if x in self.waiting and window.covers(x):
                    self.lifted[x] = Lifted(window.axes, term.position)
                return term
        if is_arange(x.constant):
            return Term(self._index(window, 0))
        is_refused = x in self.waiting or (window.only_indices and x.aval.size > 1)
        if is_refused or not window.covers(x) or x.aval.dtype not in _READABLE:
            raise Misfit
        return Term(self._leaf(x, window.axes))

    def _leaf(self, x: Value, axes: Sequence[Axis]) -> int:
        """Forward and backward passes read the same arrays, and so have the same widths."""

        def narrow(axes: Sequence[Axis]) -> list[Axis]:
            return [axis for axis in atoms(axes) if not self.is_wide([axis])]

        for other in self.formulas.sources:
            if isinstance(other, Leaf) and other.value is x and narrow(other.axes) == narrow(axes):
                unify(other.axes, axes)
        return self.formulas.source(Leaf(x, axes))

    def _index(self, window: Window, dimension: int) -> int:
        axis = window.axes[dimension]
        index = self.formulas.source(Index([axis])) if axis.size > 1 else self._zero
        return self.formulas.apply("add", index, window.starts[dimension])

    def _through(self, node: Node, x: Value, window: Window) -> Term:
        name, is_waiting = node.name, x in self.waiting
        if name in SAME or _only_widens(node):
            return self.term(node.inputs[node.outputs.index(x)], window)
        if (sources := sources_of_axes(node)) is not None:
            added = (axis for axis, i in zip(window.axes, sources, strict=True) if i is None)
            if self.is_wide(added) and not is_waiting:
                raise Misfit
            places = [sources.index(i) if i in sources else None for i in range(node.inputs[0].aval.ndim)]
            return self.term(node.inputs[0], self._picked(window, places))
        if node.only_reshapes and window.covers(x):
            unify(window.axes, before := [*map(Axis, node.inputs[0].aval.shape)])
            return self.term(node.inputs[0], window._replace(axes=before, starts=[self._zero] * len(before)))
        if self.is_wide(window.axes) and not is_waiting:
            if self.has_few_queries and x.quantized_size:
                return self._dequantized(node, window)
            raise Misfit
        if name == "iota" and x.aval.dtype in (F32, INT32, np.int64):
            index = self._index(window, node.params["dimension"])
            return Term(self.formulas.apply("to_float", index) if x.aval.dtype == F32 else index)
        if name == "dynamic_slice" or (name == "slice" and set(node.params["strides"] or [1]) == {1}):
            return self._sliced(node, window)
        if name == "pad":
            return self._padded(node, window)
        if name in ELEMENTWISE:
            return self._elementwise(node, window)
        if window.covers(x) and (name == "dot_general" or (name == "reduce_sum" and is_waiting)):
            return self._summed(node, window)
        raise Misfit

    def _dequantized(self, node: Node, window: Window) -> Term:
        """8-bit codes, times any scale that is the same along their width."""
        codes, *scales = sorted(node.inputs, key=lambda x: -x.quantized_size)
        is_scaled = node.name == "mul" or (node.name == "div" and codes is node.inputs[0])
        if codes.aval.shape != node.outputs[0].aval.shape or not (is_scaled or node.name == CAST):
            raise Misfit
        if node.outputs[0].aval.dtype not in (F32, *HALF_TYPES):
            raise Misfit
        formulas, found = self.formulas, self.term(codes, window).position
        factors = [self.term(x, self.operand(x, window)).position for x in scales]
        leaf, *_ = self.parted(found)
        if getattr(formulas.source_at(leaf), "dtype", None) not in CODES or any(
            self.is_wide(formulas.atoms(x)) for x in factors
        ):
            raise Misfit
        return Term(formulas.apply(node.name, found, *factors) if factors else found)

    def parted(self, factor: int) -> tuple[int, Sequence[int]]:
        """If that formula is scaled codes: those, and their scale. Otherwise itself."""
        formulas = self.formulas
        codes = [
            i
            for i, x in formulas.of_kind(Leaf, formulas.inputs_of(factor))
            if x.dtype in CODES and self.is_wide(x.axes)
        ]
        if not codes or codes == [factor] or formulas.reads_products(factor):
            return factor, []
        return codes[0], [formulas.substituted(factor, {codes[0]: formulas.constant(1)})]

    def _sliced(self, node: Node, window: Window) -> Term:
        apply, integer, (whole, *indices) = self.formulas.apply, self.formulas.integer, node.inputs
        offsets = [*map(integer, node.params.get("start_indices", ()))]
        for index, room in zip(
            indices, np.subtract(whole.aval.shape, node.outputs[0].aval.shape), strict=False
        ):
            offset = self.read(index, ()) if room else self._zero
            offsets.append(apply("min", apply("max", offset, self._zero), integer(room)))
        starts = [apply("add", *pair) for pair in zip(window.starts, offsets, strict=True)]
        return self.term(whole, window._replace(starts=starts, only_indices=True))

    def _padded(self, node: Node, window: Window) -> Term:
        """For a window that lies wholly in the array, or wholly outside it."""
        (x, fill), (lows, _, gaps) = node.inputs, zip(*node.params["padding_config"], strict=True)
        numbers = [y for y in map(self.formulas.number, window.starts) if y is not None]
        if any(gaps) or len(numbers) < x.aval.ndim:
            raise Misfit
        starts = np.subtract(numbers, lows)
        ends = starts + [axis.size for axis in window.axes]
        if any(ends <= 0) or any(starts >= x.aval.shape):
            return self.term(fill, self.whole(()))
        if any(starts < 0) or any(ends > x.aval.shape):
            raise Misfit
        return self.term(x, window._replace(starts=[*map(self.formulas.integer, starts)]))

    def _summed(self, node: Node, window: Window) -> Term:
        if node.name == "reduce_sum":
            kept, dimensions = iter(window.axes), node.params["axes"]
            sides = [
                [Axis(n) if i in dimensions else next(kept) for i, n in enumerate(node.inputs[0].aval.shape)]
            ]
            over = [sides[0][i] for i in dimensions]
        elif self.takes_products and {*atoms(window.axes)} == {*atoms(self.formulas.start)}:
            *sides, over = of_factors(node, window.axes)
        else:
            raise Misfit
        terms = (
            self.term(x, self.whole(own, window.depth)) for x, own in zip(node.inputs, sides, strict=True)
        )
        return Term(self.formulas.reduction("sum", [x.position for x in terms], over))

    def _elementwise(self, node: Node, window: Window) -> Term:
        formulas, (x,) = self.formulas, node.outputs
        is_vector = not self.has_few_queries and any({*atoms(window.axes)} <= {*atoms(x)} for x in self.sides)
        window = window._replace(only_indices=window.only_indices or (is_vector and x not in self.waiting))
        may_be_final = (
            node.name == "mul" and x in self.waiting
        )  # the derivative of a quotient reads the quotient
        terms = [
            (self._of_lifted if may_be_final and y in self.lifted else self.term)(y, self.operand(y, window))
            for y in node.inputs
        ]
        found = formulas.translate(node, terms)
        # Random bits are larger than the mask that is made of them.
        made = (
            y.value for _, y in formulas.of_kind(Leaf, formulas.below[found.position]) if y.value.producer
        )
        if sum(map(_bytes, made)) >= _bytes(x) and not formulas.reads_products(found.position):
            raise Misfit
        return found


def _bytes(x: Value) -> int:
    return x.aval.size * x.aval.dtype.itemsize


def _only_widens(node: Node) -> bool:
    if node.name != CAST:
        return False
    before, after = node.inputs[0].aval.dtype, node.outputs[0].aval.dtype
    return before == after or (before in HALF_TYPES and after == F32)


def is_arange(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer) or getattr(x, "ndim", 0) != 1 or x.dtype not in (INT32, np.int64):
        return False
    return x.size > 1 and np.array_equal(x, np.arange(x.size))
