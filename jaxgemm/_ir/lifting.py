"""Follows the result of a product through the steps after it, and gives each value its formula.

Values that depend on the product are lifted from the product on, which labels their axes. Whatever else a step
reads is lifted backwards from that step, as far as that spares an array as large as the product.
"""

import contextlib
import heapq
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core.problem import BOOL, F32, HALF_TYPES, INT32
from jaxgemm._core.program import ACCUMULATOR, COMPARISONS
from jaxgemm._ir.formulas import Axis, Formulas, Index, Leaf, Misfit, Reduction, atoms, unify
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.importer import holds_products
from jaxgemm._ir.names import (
    BARRIER,
    CAST,
    ELEMENTWISE,
    IDENTITIES,
    KEEPING,
    MOVES,
    PLACEMENTS,
    POWERS,
    RULES,
)
from jaxgemm._ir.nodes import Node, Value
from jaxgemm._ir.translate import Term, refusal
from jaxgemm._ops.matmul import label_dot

_SAME = IDENTITIES | PLACEMENTS | {BARRIER, KEEPING}
_WAITS = (ELEMENTWISE | MOVES | _SAME | {"reduce_sum"}) - {BARRIER}
_FLOATS = F32, *HALF_TYPES
_DEEPEST = 48
_ONE = Axis(1)
Axes = tuple[Any, ...]  # one for each of a value's. None where it is only broadcast
Starts = tuple[Any, ...]  # of a window in a value: numbers, or lists of one formula


class Column(NamedTuple):
    """One more element that is joined to each row, as a sink is to the scores."""

    dimension: int
    position: int
    is_first: bool


class Lifted(NamedTuple):
    axes: Axes
    position: int
    column: Column | None = None
    is_final: bool = False  # it is followed only through moves, casts and sums


class Lifter:
    def __init__(self, product: Node) -> None:
        (self.start,), self.product = product.outputs, product
        axes = tuple(map(Axis, self.start.aval.shape))
        self.formulas, self.lifted = Formulas(axes), {self.start: Lifted(axes, ACCUMULATOR)}
        self.nodes: list[Node] = []  # all that were looked at, in program order
        self._axes, self._read, self._waiting = axes, dict[Any, Term](), set[Value]()
        self.saved: Sequence[int] = ()  # the result and the statistics, if a marker has them
        self._takes_products = False
        self._sides, _ = self._axes_of_factors(product, [None, None], axes)
        self.factors = [self.read(x, own) for x, own in zip(product.inputs, self._sides, strict=True)]
        queue, seen = sorted({(x.position, x) for x in self.start.users}), {*self.start.users}
        while queue:
            self.nodes.append(node := heapq.heappop(queue)[1])
            for user in {y for x in self._visit(node) for y in x.users if y not in seen}:
                seen.add(user)
                heapq.heappush(queue, (user.position, user))

    @property
    def atoms(self) -> list[Axis]:
        """Of the product."""
        return atoms(self._axes)

    def _visit(self, node: Node) -> Sequence[Value]:
        """Returns the outputs to go on from."""
        given = [self.lifted.get(x) for x in node.inputs]
        if not all(type(x.aval) is jax.core.ShapedArray and x.aval.size for x in node.outputs):
            return []
        with contextlib.suppress(Misfit):
            found = self._forwards(node, given)
            self.lifted |= {x: own for x, own in zip(node.outputs, found, strict=False) if own}
            return [x for x in node.outputs if x in self.lifted]
        # Its axes may become known from a later step.
        out, follows = node.outputs[0].aval, not self._waiting.isdisjoint(node.inputs)
        is_plain = node.name in _WAITS or (node.name == "dot_general" and out.size == self.start.aval.size)
        if is_plain and out.ndim and (follows or (any(given) and not any(x and x.is_final for x in given))):
            self._waiting.update(node.outputs)
            return node.outputs
        return []

    # From the product on.

    def _forwards(self, node: Node, given: Sequence[Lifted | None]) -> Sequence[Lifted | None]:
        name, params, shape = node.name, node.params, node.outputs[0].aval.shape
        if name == KEEPING and (out := given[1]):
            axes = [x or _ONE for x in out.axes]
            self.saved = [
                self._term(x, *_where_long(x, axes, [0] * len(axes))).position for x in node.inputs[2:]
            ]
        if name in _SAME:
            return given
        if not any(given):
            raise Misfit
        if name in RULES and not holds_products(node.eqn):
            return self._called(node)
        if name in ELEMENTWISE:
            return [self._elementwise(node, given)]
        if name == "dot_general":
            return [self._product(node, given)]
        if name == "concatenate":
            return [self._joined(node, given)]
        if (x := given[0]) is None:
            raise Misfit
        if name in ("reduce_sum", "reduce_max"):
            return [self._reduced(node, x)]
        if x.column and name in ("slice", "split"):
            return self._parted(node, x, x.column)
        sources = _sources_of_axes(node)
        if sources is not None:
            axes = tuple(None if i is None else x.axes[i] for i in sources)
            column = x.column and x.column._replace(dimension=sources.index(x.column.dimension))
            return [x._replace(axes=axes, column=column)]
        if not node.only_reshapes or x.column:
            raise Misfit
        axes = tuple(map(Axis, shape))
        unify([own or Axis(size) for own, size in zip(x.axes, node.inputs[0].aval.shape, strict=True)], axes)
        return [x._replace(axes=axes)]

    def _called(self, node: Node) -> list[Lifted | None]:
        """For a function with a derivative rule, as `jax.nn.softmax` may be. The call itself stays."""
        body = Graph(node.params["call_jaxpr"], node.scope)
        outer = dict(zip(body.inputs, node.inputs, strict=True))
        for step in body.nodes:
            step.inputs = [outer.get(x, x) for x in step.inputs]
            self._waiting.update(step.outputs)  # none of these can be an operand
            self._visit(step)
        return [self.lifted.get(outer.get(x, x)) for x in body.results]

    def _elementwise(self, node: Node, given: Sequence[Lifted | None]) -> Lifted:
        found, shape = [x for x in given if x], node.outputs[0].aval.shape
        if any(x.is_final for x in found):
            if not _only_rounds(node):
                raise Misfit
            return found[0]
        axes = [_common([x.axes[i] for x in found if x.axes]) for i in range(len(shape))]
        others = [x for x, own in zip(node.inputs, given, strict=True) if not own and x.scalar is None]
        if any(size > 1 and not axis for x in others for size, axis in zip(x.aval.shape, axes, strict=False)):
            raise Misfit
        parts = (i for x in found for i in self.formulas.below[x.position])
        self._takes_products = any(self.formulas.steps[i].op in POWERS for i in parts)
        column = next((x.column for x in found if x.column), None)

        def applied(of_column: bool) -> int:
            own, starts = [x or _ONE for x in axes], [0] * len(axes)
            if column:
                length = own[column.dimension].size
                own[column.dimension] = _ONE if of_column else own[column.dimension]
                starts[column.dimension] = (
                    (0 if column.is_first else length) if of_column else int(column.is_first)
                )
            terms = (
                Term(lifted.column.position if of_column and lifted.column else lifted.position)
                if lifted
                else self._term(x, *_where_long(x, own, starts))
                for x, lifted in zip(node.inputs, given, strict=True)
            )
            return self._step(node, [*terms]).position

        position = applied(False)
        return Lifted(
            tuple(axes), position, column and column._replace(position=applied(True)), self._ends(position)
        )

    def _product(self, node: Node, given: Sequence[Lifted | None]) -> Lifted:
        given = [None if x and x.is_final else x for x in given]
        if not any(x and {*self.atoms} <= {*atoms(x.axes)} and not x.column for x in given):
            raise Misfit
        axes = tuple(map(Axis, node.outputs[0].aval.shape))
        sides, over = self._axes_of_factors(node, given, axes)
        self._takes_products = False
        args = tuple(self.read(x, own) for x, own in zip(node.inputs, sides, strict=True))
        position = self.formulas.source(Reduction("sum", args, over))
        return Lifted(axes, position, is_final=self._ends(position))

    def _ends(self, position: int) -> bool:
        """Whether it is a product of the probabilities, and has been divided by their sum."""
        formulas, below = self.formulas, self.formulas.below[position]
        reductions = [x for _, x in formulas.of_kind(Reduction, below) if x.op == "sum"]
        if formulas.atoms(position) <= {*self.atoms} or {len(x.args) for x in reductions} != {1, 2}:
            return False
        leaves = formulas.of_kind(Leaf, formulas.inputs_of(position))
        return not any(self._is_wide(x.axes) for _, x in leaves)

    def _reduced(self, node: Node, x: Lifted) -> Lifted:
        dimensions, op = node.params["axes"], node.name.removeprefix("reduce_")
        if any(not x.axes[i] and node.inputs[0].aval.shape[i] > 1 for i in dimensions):
            raise Misfit
        over = tuple(atoms(x.axes[i] for i in dimensions))
        if (x.is_final and (op != "sum" or not {*over} < {*self.atoms})) or node.inputs[
            0
        ].aval.dtype not in _FLOATS:
            raise Misfit
        position = self.formulas.source(Reduction(op, (x.position,), over)) if over else x.position
        if x.column and x.column.dimension not in dimensions:
            raise Misfit
        if x.column:
            position = self.formulas.apply("add" if op == "sum" else op, position, x.column.position)
        return Lifted(
            tuple(own for i, own in enumerate(x.axes) if i not in dimensions), position, None, x.is_final
        )

    def _joined(self, node: Node, given: Sequence[Lifted | None]) -> Lifted:
        dimension, is_first = node.params["dimension"], given[0] is None
        rows, column = given[is_first], node.inputs[not is_first]
        if len(given) != 2 or not rows or rows.column or rows.is_final or column.aval.shape[dimension] != 1:
            raise Misfit
        axes = [_ONE if i == dimension or x is None else x for i, x in enumerate(rows.axes)]
        return rows._replace(column=Column(dimension, self.read(column, axes), is_first))

    def _parted(self, node: Node, x: Lifted, column: Column) -> list[Lifted | None]:
        dimension, whole = column.dimension, node.inputs[0].aval.shape
        lengths = [y.aval.shape[dimension] for y in node.outputs]
        starts = (
            [node.params["start_indices"][dimension]] if node.name == "slice" else np.cumsum([0, *lengths])
        )
        axes = tuple(None if i == dimension else own for i, own in enumerate(x.axes))
        parts = {
            (int(column.is_first), whole[dimension] - 1): x._replace(column=None),
            (0 if column.is_first else whole[dimension] - 1, 1): Lifted(axes, column.position),
        }
        if any(
            y.aval.size * whole[dimension] != math.prod(whole) * n
            for y, n in zip(node.outputs, lengths, strict=True)
        ):
            raise Misfit
        return [parts.get(place) for place in zip(starts, lengths, strict=False)]

    def _axes_of_factors(
        self, node: Node, given: Sequence[Lifted | None], out: Axes
    ) -> tuple[list[Axes], Axes]:
        """Of each factor, and those that are summed."""
        *sides, labels = label_dot(*(x.aval.ndim for x in node.inputs), node.params["dimension_numbers"])  # type: ignore[call-arg]
        axes = dict(zip(labels, out, strict=True))
        for own, x, lifted in zip(sides, node.inputs, given, strict=True):
            for i, label in enumerate(own):
                _common([axes.setdefault(label, Axis(x.aval.shape[i])), lifted and lifted.axes[i]])
        return [tuple(map(axes.get, own)) for own in sides], tuple(
            axes[i] for i in sides[0] if i not in labels
        )

    # Backwards.

    def read(self, x: Value, axes: Sequence[Axis]) -> int:
        return self._term(x, tuple(axes), (0,) * len(axes)).position

    def _term(self, x: Value, axes: Axes, starts: Starts, depth: int = 0, only_indices: bool = False) -> Term:
        if x.scalar is not None and not self._is_wide(axes):
            is_integer = jnp.issubdtype(x.aval.dtype, jnp.integer)
            return Term((self.formulas.integer if is_integer else self.formulas.constant)(x.scalar))
        is_whole = tuple(axis.size for axis in axes) == x.aval.shape
        if (lifted := self.lifted.get(x)) and not lifted.is_final:
            return _known(lifted, axes)
        if (key := (x, *(tuple(atoms([axis])) for axis in axes), repr(starts), only_indices)) in self._read:
            return self._read[key]
        with contextlib.suppress(Misfit):
            if x.producer and not lifted and depth < _DEEPEST:
                term = self._backwards(x.producer, x, axes, starts, depth + 1, only_indices)
                if x in self._waiting and is_whole:
                    self.lifted[x] = Lifted(axes, term.position)
                return self._read.setdefault(key, term)
        if is_arange(x.constant):
            return Term(self._index(axes[0], starts[0]))
        is_read = x.aval.dtype in (*_FLOATS, BOOL, np.int8, np.uint8, np.int16, np.uint16, INT32)
        if x in self._waiting or not is_whole or (only_indices and x.aval.size > 1) or not is_read:
            raise Misfit
        return self._read.setdefault(key, Term(self._leaf(x, axes)))

    def _is_wide(self, axes: Iterable[Axis | None]) -> bool:
        """As q, k and v are."""
        return not {*atoms(axes)} <= {*self.atoms}

    def _leaf(self, x: Value, axes: Axes) -> int:
        """Forward and backward passes read the same arrays, and so have the same widths."""

        def known(axes: Axes) -> list[Axis]:
            return [axis for axis in atoms(axes) if axis in self.atoms]

        for other in self.formulas.sources:
            if isinstance(other, Leaf) and other.value is x and known(other.axes) == known(axes):
                unify(other.axes, axes)
                return self.formulas.source(other)
        return self.formulas.source(Leaf(x, axes))

    def _index(self, axis: Axis, start: Any) -> int:
        index = self.formulas.source(Index((axis,))) if axis.size > 1 else self.formulas.integer(0)
        return self.formulas.apply("add", index, self._formula(start))

    def _formula(self, start: Any) -> int:
        return start[0] if isinstance(start, list) else self.formulas.integer(start)

    def _backwards(
        self, node: Node, x: Value, axes: Axes, starts: Starts, depth: int, only_indices: bool
    ) -> Term:
        def term(
            y: Value, axes: Sequence[Axis], starts: Sequence[Any], only_indices: bool = only_indices
        ) -> Term:
            return self._term(y, tuple(axes), tuple(starts), depth, only_indices)

        name, params, is_whole = node.name, node.params, tuple(axis.size for axis in axes) == x.aval.shape
        if name in _SAME or (
            name == CAST
            and node.inputs[0].aval.dtype in (*HALF_TYPES, x.aval.dtype)
            and x.aval.dtype in (F32, node.inputs[0].aval.dtype)
        ):
            return term(node.inputs[node.outputs.index(x)], axes, starts)
        if (sources := _sources_of_axes(node)) is not None:
            if x not in self._waiting and self._is_wide(
                axis for axis, i in zip(axes, sources, strict=True) if i is None
            ):
                raise Misfit
            own = [sources.index(i) if i in sources else None for i in range(node.inputs[0].aval.ndim)]
            return term(
                node.inputs[0],
                [_ONE if i is None else axes[i] for i in own],
                [0 if i is None else starts[i] for i in own],
            )
        if node.only_reshapes and is_whole:
            unify(axes, before := [*map(Axis, node.inputs[0].aval.shape)])
            return term(node.inputs[0], before, [0] * len(before))
        own_atoms = {*atoms(axes)}
        if self._is_wide(axes) and x not in self._waiting:
            raise Misfit
        if name == "iota":
            index = self._index(axes[params["dimension"]], starts[params["dimension"]])
            return (
                Term(self.formulas.apply("to_float", index) if x.aval.dtype == F32 else index)
                if x.aval.dtype in (F32, INT32, np.int64)
                else _refuse()
            )
        if name == "slice" and set(params["strides"] or [1]) == {1}:
            return term(node.inputs[0], axes, [*map(self._shifted, starts, params["start_indices"])], True)
        if name == "dynamic_slice":
            room = np.subtract(node.inputs[0].aval.shape, x.aval.shape).tolist()
            offsets = (
                self._clamped(term(i, (), ()).position, most)
                for i, most in zip(node.inputs[1:], room, strict=True)
            )
            return term(node.inputs[0], axes, [*map(self._shifted, starts, offsets)], True)
        if name == "pad":
            return self._inside_padding(node, axes, starts, term)
        if name == "dot_general" and is_whole and self._takes_products and own_atoms == {*self.atoms}:
            sides, over = self._axes_of_factors(node, [None, None], axes)
            args = tuple(
                term(y, own, [0] * len(own)).position for y, own in zip(node.inputs, sides, strict=True)
            )
            return Term(self.formulas.source(Reduction("sum", args, over)))
        if name == "reduce_sum" and is_whole and x in self._waiting:
            kept, summed = iter(axes), node.inputs[0]
            before = [Axis(n) if i in params["axes"] else next(kept) for i, n in enumerate(summed.aval.shape)]
            position = term(summed, before, [0] * len(before)).position
            over = atoms(before[i] for i in params["axes"])
            return Term(self.formulas.source(Reduction("sum", (position,), (*over,))) if over else position)
        if name not in ELEMENTWISE:
            raise Misfit
        is_matrix = not any(own_atoms <= {*atoms(side)} for side in self._sides)
        is_small = only_indices or not (is_matrix or x in self._waiting)

        def operand(y: Value, *place: Any) -> Term:
            """The derivative of a quotient may read the quotient."""
            is_result = name == "mul" and x in self._waiting and y in self.lifted
            return _known(self.lifted[y], place[0]) if is_result else term(y, *place, is_small)

        found = self._step(node, [operand(y, *_where_long(y, axes, starts)) for y in node.inputs])
        parts = self.formulas.below[found.position]
        computed = (y.value.aval for _, y in self.formulas.of_kind(Leaf, parts) if y.value.producer)
        is_larger = sum(y.size * y.dtype.itemsize for y in computed) >= x.aval.size * x.aval.dtype.itemsize
        if (
            is_larger and not self.formulas.of_kind(Reduction, parts) and ACCUMULATOR not in parts
        ):  # as random bits are
            raise Misfit
        return found

    def _shifted(self, start: Any, offset: Any) -> Any:
        if isinstance(start, list) or isinstance(offset, list):
            return [self.formulas.apply("add", self._formula(start), self._formula(offset))]
        return start + offset

    def _clamped(self, start: int, most: int) -> Any:
        formulas = self.formulas
        if (number := formulas.number(start) if most else 0) is not None:
            return min(max(int(number), 0), most)
        return [
            formulas.apply("min", formulas.apply("max", start, formulas.integer(0)), formulas.integer(most))
        ]

    def _inside_padding(self, node: Node, axes: Axes, starts: Starts, term: Any) -> Term:
        """For a window that lies wholly in the array, or wholly outside it."""
        (x, fill), padding = node.inputs, node.params["padding_config"]
        if any(gap for *_, gap in padding) or any(isinstance(start, list) for start in starts):
            raise Misfit
        starts = tuple(start - low for start, (low, *_) in zip(starts, padding, strict=True))
        sides = [*zip(starts, axes, x.aval.shape, strict=True)]
        if any(start + axis.size <= 0 or start >= size for start, axis, size in sides):
            return term(fill, (), ())
        return (
            term(x, axes, starts)
            if all(0 <= start <= size - axis.size for start, axis, size in sides)
            else _refuse()
        )

    # Scalar steps.

    def _step(self, node: Node, terms: Sequence[Term]) -> Term:
        formulas, dtypes = self.formulas, [x.aval.dtype for x in (*node.inputs, *node.outputs)]
        if any(jnp.issubdtype(dtype, jnp.integer) for dtype in dtypes):
            return self._integer_step(node, [formulas.read(x, exactly=True) for x in terms])
        if refusal(node.eqn, node.variable_dtypes, F32):
            raise Misfit
        term = formulas.step(node.eqn, terms)
        is_rounded = not any(
            i == ACCUMULATOR or isinstance(formulas.source_at(i), Reduction)
            for i in formulas.below[term.position]
        )
        return term if is_rounded else Term(term.position)

    def _integer_step(self, node: Node, args: list[int]) -> Term:
        """In int32, which holds all narrower types. An int64 is made only of indices, by sums."""
        name, formulas, given, out = (
            node.name,
            self.formulas,
            node.inputs[-1].aval.dtype,
            node.outputs[0].aval.dtype,
        )
        apply, (zero, one) = formulas.apply, map(formulas.integer, (0, 1))
        if given in (np.uint32, np.uint64) or any(abs(formulas.number(x) or 0) >= 2**31 for x in args):
            raise Misfit
        if name == CAST and (given == BOOL or jnp.issubdtype(given, jnp.integer)):
            if out in (INT32, np.int64):
                return Term(
                    apply("select", formulas.as_predicate(args[0]), one, zero) if given == BOOL else args[0]
                )
            if out in (BOOL, *_FLOATS):
                return Term.of_type(
                    apply("ne", args[0], zero) if out == BOOL else apply("to_float", args[0]), out
                )
        elif name in COMPARISONS or (
            name in ("max", "min") or (name in ("add", "sub", "neg", "abs") and out.itemsize >= 4)
        ):
            return Term(apply(name, *args))
        elif name == "select_n" and len(args) == 3 and node.inputs[0].aval.dtype == BOOL:
            return Term(apply("select", formulas.as_predicate(args[0]), args[2], args[1]))
        elif name == "sign":
            return Term(apply("min", apply("max", args[0], formulas.integer(-1)), one))
        elif name == "mul" and out == INT32:
            return Term(apply(name, *args))
        elif name in ("div", "rem") and (formulas.number(args[1]) or 0) > 0:
            return Term(apply("quotient" if name == "div" else "remainder", *args))
        raise Misfit


def is_arange(x: Any) -> bool:
    is_vector = (
        getattr(x, "ndim", 0) == 1 and x.dtype in (INT32, np.int64) and not isinstance(x, jax.core.Tracer)
    )
    return is_vector and x.size > 1 and np.array_equal(x, np.arange(x.size))


def _only_rounds(node: Node) -> bool:
    before, after = node.inputs[0].aval.dtype, node.outputs[0].aval.dtype
    is_cast = node.name in (CAST, "reduce_precision") and not refusal(node.eqn, [before], F32)
    return is_cast and after in (before, *HALF_TYPES)


def _known(x: Lifted, axes: Axes) -> Term:
    pairs = [*zip(axes, x.axes, strict=True)]
    if x.column or any(own and own.size != axis.size for axis, own in pairs):
        raise Misfit
    for pair in pairs:
        _common(pair)
    return Term(x.position)


def _refuse() -> Any:
    raise Misfit


def _common(axes: Sequence[Axis | None]) -> Axis | None:
    """Of axes that must be the same, if any is long."""
    first, *others = [x for x in axes if x and x.size > 1] or [None]  # type: ignore[list-item]
    for other in others:
        unify([first], [other])
    return first


def _where_long(x: Value, axes: Sequence[Axis], starts: Sequence[Any]) -> tuple[Axes, Starts]:
    """For an operand of an elementwise step: it is a scalar, or has the result's rank."""
    sides = [*zip(x.aval.shape, axes, starts, strict=False)]
    return tuple(axis if n > 1 else _ONE for n, axis, _ in sides), tuple(
        i if n > 1 else 0 for n, _, i in sides
    )


def _sources_of_axes(node: Node) -> list[int | None] | None:
    """If it only reorders, adds or drops axes: the input's long axis behind each of the output's."""
    if not (node.name in ("transpose", "broadcast_in_dim") or node.only_reshapes):
        return None
    before, after = node.inputs[0].aval.shape, node.outputs[0].aval.shape
    if node.name == "transpose":
        return [i if before[i] > 1 else None for i in node.params["permutation"]]
    long = [i for i, size in enumerate(before) if size > 1]
    if node.name == "broadcast_in_dim":
        own = {node.params["broadcast_dimensions"][i]: i for i in long}
        return [*map(own.get, range(len(after)))]
    is_same = [before[i] for i in long] == [size for size in after if size > 1]
    return [long.pop(0) if size > 1 else None for size in after] if is_same else None
