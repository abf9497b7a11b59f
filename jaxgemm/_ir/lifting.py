"""Follows the result of a product through the steps after it, and gives each value its formula."""

import contextlib
import functools
import heapq
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxgemm._core.problem import F32, HALF_TYPES
from jaxgemm._core.program import ACCUMULATOR
from jaxgemm._ir.axes import ONE, Axis, Misfit, atoms, common, of_factors, sources_of_axes, unify
from jaxgemm._ir.formulas import Leaf, Reduction
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.importer import holds_products
from jaxgemm._ir.names import BARRIER, CAST, ELEMENTWISE, KEEPING, MOVES, POWERS, RULES
from jaxgemm._ir.nodes import Node, Value
from jaxgemm._ir.reading import SAME, Column, Lifted, Reader, Window
from jaxgemm._ir.translate import Term, refusal

_WAITS = (ELEMENTWISE | MOVES | SAME | {"reduce_sum"}) - {BARRIER}
Given = Sequence[Lifted | None]  # for each input of a step


class Lifter:
    """Whatever else these steps read gets its formula from a `Reader`."""

    def __init__(self, product: Node) -> None:
        (self.start,), self.product, self.reader = product.outputs, product, Reader(product)
        self.formulas, self.lifted = self.reader.formulas, self.reader.lifted
        self.factors, scales = self._factors(product, self.reader.sides)
        self.lifted[self.start] = Lifted(self.formulas.start, self._scaled(ACCUMULATOR, scales))
        self.nodes: list[Node] = []  # all that were looked at, in program order
        self.saved: Sequence[int] = ()  # attention's result and statistics, if a marker has them
        queue, seen = sorted({(x.position, x) for x in self.start.users}), {*self.start.users}
        while queue:
            self.nodes.append(node := heapq.heappop(queue)[1])
            for user in {y for x in self._visit(node) for y in x.users} - seen:
                seen.add(user)
                heapq.heappush(queue, (user.position, user))

    @property
    def atoms(self) -> list[Axis]:
        """Of the product."""
        return atoms(self.formulas.start)

    def _visit(self, node: Node) -> Sequence[Value]:
        """Returns the outputs to go on from."""
        given, waiting = [*map(self.lifted.get, node.inputs)], self.reader.waiting
        if not all(type(x.aval) is jax.core.ShapedArray and x.aval.size for x in node.outputs):
            return []
        with contextlib.suppress(Misfit):
            self.lifted |= {
                x: own for x, own in zip(node.outputs, self._step(node, given), strict=False) if own
            }
            return [x for x in node.outputs if x in self.lifted]
        # Its axes may become known from a later step.
        out = node.outputs[0].aval
        is_plain = node.name in _WAITS or (node.name == "dot_general" and out.size == self.start.aval.size)
        is_open = any(given) and not any(x and x.is_final for x in given)
        if not (is_plain and out.ndim and (is_open or not waiting.isdisjoint(node.inputs))):
            return []
        waiting.update(node.outputs)
        return node.outputs

    def _step(self, node: Node, given: Given) -> Given:
        if node.name == KEEPING and (out := given[1]):
            windows = ((x, self.reader.operand(x, self.reader.whole(out.axes))) for x in node.inputs[2:])
            self.saved = [self.reader.term(*pair).position for pair in windows]
        match node.name, given:
            case name, _ if name in SAME:
                return given
            case _ if not any(given):
                raise Misfit
            case name, _ if name in RULES and not holds_products(node.eqn):
                return self._called(node)
            case name, _ if name in ELEMENTWISE:
                return [self._elementwise(node, given)]
            case "dot_general", _:
                return [self._product(node, given)]
            case "concatenate", [_, _]:
                return [self._joined(node, given)]
            case "reduce_sum" | "reduce_max", [Lifted() as x]:
                return [self._reduced(node, x)]
            case "slice" | "split", [Lifted(column=Column() as column) as x]:
                return self._parted(node, x, column)
            case _, [Lifted() as x]:
                return [self._moved(node, x)]
        raise Misfit

    def _moved(self, node: Node, x: Lifted) -> Lifted:
        if (sources := sources_of_axes(node)) is not None:
            column = x.column and x.column._replace(dimension=sources.index(x.column.dimension))
            return x._replace(axes=[ONE if i is None else x.axes[i] for i in sources], column=column)
        if not node.only_reshapes or x.column:
            raise Misfit
        before = [
            own if own.size == n else Axis(n)
            for own, n in zip(x.axes, node.inputs[0].aval.shape, strict=True)
        ]
        unify(before, after := [*map(Axis, node.outputs[0].aval.shape)])
        return x._replace(axes=after)

    def _called(self, node: Node) -> Given:
        """For a function with a derivative rule, as `jax.nn.softmax` may be. The call itself stays."""
        body = Graph(node.params["call_jaxpr"], node.scope)
        outer = dict(zip(body.inputs, node.inputs, strict=True))
        for step in body.nodes:
            step.inputs = [outer.get(x, x) for x in step.inputs]
            self.reader.waiting.update(step.outputs)  # none of these can be an operand
            self._visit(step)
        return [self.lifted.get(outer.get(x, x)) for x in body.results]

    def _elementwise(self, node: Node, given: Given) -> Lifted:
        formulas, found = self.formulas, [x for x in given if x]
        if any(x.is_final for x in found):
            if not _only_rounds(node):
                raise Misfit
            return found[0]
        axes = [common(x.axes[i] for x in found if x.axes) for i in range(node.outputs[0].aval.ndim)]
        others = [x for x, own in zip(node.inputs, given, strict=True) if not own and x.scalar is None]
        if any(
            size > 1 and axis is ONE for x in others for size, axis in zip(x.aval.shape, axes, strict=False)
        ):
            raise Misfit
        self.reader.takes_products = any(
            formulas.steps[i].op in POWERS for x in found for i in formulas.below[x.position]
        )

        def applied(own: Sequence[Axis], starts: dict[int, int], of_column: bool = False) -> int:
            window = Window(own, [formulas.integer(starts.get(i, 0)) for i in range(len(own))])
            terms = [
                Term(lifted.column.position if of_column and lifted.column else lifted.position)
                if lifted
                else self.reader.term(x, self.reader.operand(x, window))
                for x, lifted in zip(node.inputs, given, strict=True)
            ]
            return formulas.translate(node, terms).position

        if (column := next((x.column for x in found if x.column), None)) is None:
            return Lifted(axes, position := applied(axes, {}), is_final=self._ends(position))
        dimension, _, is_first = column
        narrow = [ONE if i == dimension else x for i, x in enumerate(axes)]
        column = column._replace(
            position=applied(narrow, {dimension: 0 if is_first else axes[dimension].size}, True)
        )
        return Lifted(axes, applied(axes, {dimension: int(is_first)}), column)

    def _product(self, node: Node, given: Given) -> Lifted:
        given = [None if x and x.is_final else x for x in given]
        if not any(x and {*self.atoms} <= {*atoms(x.axes)} and not x.column for x in given):
            raise Misfit
        *sides, over = of_factors(node, axes := [*map(Axis, node.outputs[0].aval.shape)])
        for x, own in zip(
            given, sides, strict=True
        ):  # first, since it tells which axes of the other are wide
            for pair in zip(x.axes, own, strict=True) if x else ():
                common(pair)
        self.reader.takes_products = False
        factors, scales = self._factors(node, sides)
        factors = [self._scaled(x, scales) if self.formulas.reads_products(x) else x for x in factors]
        position = self.formulas.reduction("sum", factors, over)
        return Lifted(axes, position, is_final=self._ends(position))

    def _factors(self, product: Node, sides: Sequence[Sequence[Axis]]) -> tuple[list[int], list[int]]:
        """Without the scales of any codes, which follow."""
        parts = [self.reader.parted(x) for x in map(self.reader.read, product.inputs, sides)]
        return [x for x, _ in parts], [x for _, scales in parts for x in scales]

    def _scaled(self, position: int, scales: Sequence[int]) -> int:
        return functools.reduce(functools.partial(self.formulas.apply, "mul"), scales, position)

    def _ends(self, position: int) -> bool:
        """Whether it is a product of the exponentials, and has been divided by their sum."""
        formulas = self.formulas
        sums = {
            len(x.args) for _, x in formulas.of_kind(Reduction, formulas.below[position]) if x.op == "sum"
        }
        if sums != {1, 2} or not self.reader.is_wide(formulas.atoms(position)):
            return False
        return not any(
            self.reader.is_wide(x.axes) for _, x in formulas.of_kind(Leaf, formulas.inputs_of(position))
        )

    def _reduced(self, node: Node, x: Lifted) -> Lifted:
        dimensions, op, aval = node.params["axes"], node.name.removeprefix("reduce_"), node.inputs[0].aval
        over = [x.axes[i] for i in dimensions]
        is_broadcast = any(x.axes[i].size == 1 < aval.shape[i] for i in dimensions)
        is_over = x.is_final and (op != "sum" or self.reader.is_wide(over))
        keeps_column = x.column and x.column.dimension not in dimensions
        if is_broadcast or is_over or keeps_column or aval.dtype not in (F32, *HALF_TYPES):
            raise Misfit
        position = self.formulas.reduction(op, [x.position], over)
        if x.column:
            position = self.formulas.apply("add" if op == "sum" else op, position, x.column.position)
        return Lifted(
            [own for i, own in enumerate(x.axes) if i not in dimensions], position, None, x.is_final
        )

    def _joined(self, node: Node, given: Given) -> Lifted:
        dimension, is_first = node.params["dimension"], given[0] is None
        rows, column = given[is_first], node.inputs[not is_first]
        if not rows or rows.column or rows.is_final or column.aval.shape[dimension] != 1:
            raise Misfit
        axes = [ONE if i == dimension else x for i, x in enumerate(rows.axes)]
        return rows._replace(column=Column(dimension, self.reader.read(column, axes), is_first))

    def _parted(self, node: Node, x: Lifted, column: Column) -> Given:
        dimension, shape = column.dimension, node.inputs[0].aval.shape
        lengths, rest = [y.aval.shape[dimension] for y in node.outputs], shape[dimension] - 1
        if any(
            y.aval.size * shape[dimension] != math.prod(shape) * y.aval.shape[dimension] for y in node.outputs
        ):
            raise Misfit
        starts = (
            node.params["start_indices"][dimension:] if node.name == "slice" else np.cumsum([0, *lengths])
        )
        alone = Lifted([ONE if i == dimension else own for i, own in enumerate(x.axes)], column.position)
        parts = {
            (int(column.is_first), rest): x._replace(column=None),
            (0 if column.is_first else rest, 1): alone,
        }
        return [*map(parts.get, zip(starts, lengths, strict=False))]


def _only_rounds(node: Node) -> bool:
    before, after = node.inputs[0].aval.dtype, node.outputs[0].aval.dtype
    is_cast = node.name in (CAST, "reduce_precision") and not refusal(node.eqn, [before], F32)
    return is_cast and after in (before, *HALF_TYPES)
