"""A program as a graph that passes edit.

Between passes it is in canonical form: no plain call is left, every node is needed, each comes after all that
it reads, and each value lists its users. `printing.verify` checks that.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jax.extend import source_info_util

from jaxgemm._core.problem import Product
from jaxgemm._core.reasons import Reason
from jaxgemm._core.target import LoweringContext
from jaxgemm._ir import constants, facts
from jaxgemm._ir.facts import Tracked
from jaxgemm._ir.importer import Importer
from jaxgemm._ir.names import PRODUCTS
from jaxgemm._ir.nodes import Composite, Node, Rule, Scope, Substitute, Unpacking, Value
from jaxgemm._jax.internals import open_jaxpr
from jaxgemm._ops.rearrange import Rearrange

Lookahead = Callable[[Any, Scope], Iterable[Product]]  # from a jaxpr to the products that kernels would get


class Graph:
    def __init__(
        self,
        jaxpr: Any,
        scope: Scope,
        context: LoweringContext = LoweringContext(),  # noqa: B008
        packed: Sequence[Rearrange | None] = (),
        *,
        tracked: Tracked = Tracked(0),  # noqa: B008
        lookahead: Lookahead | None = None,
    ) -> None:
        """`packed` says which inputs are packed weights."""
        self.jaxpr, self.scope, self.context, self.tracked = jaxpr, scope, context, tracked
        self.lookahead = lookahead
        self.is_changed = False  # if not, the jaxpr runs as it was written
        self.notes: list[Reason] = []  # about the whole function, for `explain`
        self.nodes: list[Node] = []
        self.inputs = [facts.of_source(Value(var.aval), tracked) for var in open_jaxpr(jaxpr)[0].invars]
        for value, op in zip(self.inputs, packed, strict=False):
            value.unpacking = Unpacking(op, Value(op.packed_aval(value.aval))) if op else None
        self._own_results: dict[Value, bool] = {}  # each with whether it is a backward pass's
        self._last_effect: Node | None = None
        importer = self._importer(self._append)
        self.results = importer.read(jaxpr, self.inputs, scope, source_info_util.new_source_info(), "")
        self.commit()

    # Editing.

    def rewrite(self, rule: Rule | Mapping[Node, Rule]) -> "Graph":
        """Puts the rule's substitute in the place of each node that it has one for, in program order.

        The rule sees a node's inputs as rewritten so far. A function also sees the nodes of substitutes.
        """

        def substitute(node: Node) -> Sequence[Value] | None:
            own = rule.get(node) if isinstance(rule, Mapping) else rule
            with node.eqn.ctx.manager:
                found: Substitute | None = own(node) if own else None
            if found is None:
                return None
            self.is_changed, importer = True, self._importer(lambda x: substitute(x) or self._append(x))
            importer.within = (*node.within, node)
            return importer.read(found.jaxpr, found.inputs, node.scope, node.source, node.call)

        return self.replace_outputs(substitute) if rule else self

    def replace_outputs(self, others: Callable[[Node], Sequence[Value] | None]) -> "Graph":
        """Gives each node's users the values that `others` has for its outputs, if any."""
        nodes, self.nodes, self._last_effect, new = self.nodes, [], None, dict[Value, Value]()
        for node in nodes:
            node.inputs = [new.get(x, x) for x in node.inputs]
            if (values := others(node)) is None:
                self._append(node)
            else:
                new.update(zip(node.outputs, values, strict=True))
        self.results = [new.get(x, x) for x in self.results]
        self._own_results = {new.get(x, x): backward for x, backward in self._own_results.items()}
        return self.commit()

    def insert(self, node: Node) -> Node:
        """Makes the node the producer of its outputs, wherever they lie. `commit` must follow."""
        for x in node.outputs:
            if (old := x.producer) is not None:
                old.outputs = [Value(y.aval, old) if y is x else y for y in old.outputs]
            x.producer = node
        facts.infer(node, self.tracked)
        self.is_changed = True
        return node

    def graft(self, place: Node, substitute: Substitute) -> list[Value]:
        """Adds these steps near the node, and returns their results. `redirect` must follow."""

        def add(node: Node) -> Sequence[Value]:
            self._append(node)
            node.position = place.position
            return node.outputs

        importer = self._importer(add)
        importer.within = (*place.within, place)
        return importer.read(substitute.jaxpr, substitute.inputs, place.scope, place.source, "")

    def redirect(self, new: Mapping[Value, Value], dropped: Collection[Node] = ()) -> "Graph":
        """Lets all steps read the new values for the old. Nodes with effects must be `dropped`."""

        def final(x: Value) -> Value:
            return final(new[x]) if x in new else x

        self.nodes = sorted((x for x in self.nodes if x not in dropped), key=lambda node: node.position)
        last = None
        for node in self.nodes:
            node.inputs, node.follows = [*map(final, node.inputs)], last if node.eqn.effects else None
            last = node if node.eqn.effects else last
        self.results, self.is_changed = [*map(final, self.results)], self.is_changed or bool(new)
        self._own_results = {final(x): backward for x, backward in self._own_results.items()}
        return self.commit().track(self.tracked)

    def convert(self, node: Node, composite: Composite, inputs: Sequence[Value] | None = None) -> None:
        """Lets the composite run in the node's own place, among any effects. `commit` must follow."""
        node.composite, node.inputs, self.is_changed = composite, [*(inputs or node.inputs)], True

    def track(self, more: Tracked) -> "Graph":
        self.tracked |= more
        for x in (x for node in self.nodes for x in node.inputs if x.producer is None):
            facts.of_source(x, self.tracked)
        return self.replace_outputs(lambda _: None)

    def commit(self) -> "Graph":
        """Restores the canonical form: drops dead nodes, sorts the others, and lists each value's users."""
        effects = (x for x in self.nodes if x.eqn.effects)
        ends = [*(x.producer for x in self.results if x.producer), *effects]
        live = _after_predecessors(ends)
        self.nodes = _after_predecessors(sorted(live, key=lambda node: node.position))
        values = {
            *self.inputs,
            *self.results,
            *(x for node in self.nodes for x in node.inputs + node.outputs),
        }
        is_backward = any(self._own_results.values())
        for x in values:
            x.users, x.is_result, x.is_residual = [], False, False
        for x in self.results:
            x.is_result = True
        for x in (self.inputs if is_backward else self.results) if self.scope.marks_results else ():
            x.is_residual = bool(x.producer) != is_backward and x not in self._own_results
        for position, node in enumerate(self.nodes):
            _number(node, position)
            for x in node.inputs:
                x.users.append(node)
        return self

    def copy(self) -> "Graph":
        """To try something out on. The graph may have no composites yet."""
        twin, new = object.__new__(Graph), dict[Value, Value]()
        twin.__dict__ |= vars(self) | {"nodes": [], "_last_effect": None, "notes": [*self.notes]}

        def copied(x: Value) -> Value:
            return new[x] if x in new else new.setdefault(x, replace(x, producer=None))

        twin.inputs = [*map(copied, self.inputs)]
        for node in self.nodes:
            own = Node(node.eqn, [*map(copied, node.inputs)], node.scope, node.source, node.call)
            own.remark = node.remark
            own.outputs = [Value(x.aval, own) for x in node.outputs]
            new.update(zip(node.outputs, twin._append(own), strict=True))
        twin.results = [*map(copied, self.results)]
        twin._own_results = {copied(x): backward for x, backward in self._own_results.items()}
        return twin.commit()

    def _append(self, node: Node) -> Sequence[Value]:
        node.follows = self._last_effect if node.eqn.effects else None
        self._last_effect = node if node.eqn.effects else self._last_effect
        _number(node, len(self.nodes))
        facts.infer(node, self.tracked)
        self.nodes.append(node)
        return node.outputs

    def _importer(self, add: Callable[[Node], Sequence[Value]]) -> Importer:
        def constant(x: Any, aval: Any) -> Value:
            return facts.of_source(Value(aval, constant=x), self.tracked)

        def mark(x: Value, scope: Scope, is_backward: bool) -> None:
            if scope is self.scope:
                self._own_results[x] = is_backward or self._own_results.get(x, False)

        return Importer(add, constant, mark, self.context.purpose)

    # Reading.

    def would_reach_kernels(self, jaxpr: Any, scope: Scope, test: Callable[[Product], bool]) -> bool:
        """Whether a kernel would get a product of the jaxpr that passes the test.

        Within such a trial the answer is always yes, so that nested loops do not multiply the trials.
        """
        return self.lookahead is None or any(map(test, self.lookahead(jaxpr, scope)))

    def run(self, args: Sequence[Any]) -> list[Any]:
        """Binds its nodes in the current trace."""
        return run(self.nodes, dict(zip(self.inputs, args, strict=True)), self.results)


def run(
    nodes: Sequence[Node],
    values: dict[Value, Any],
    results: Sequence[Value],
    runner: Callable[[Node], Callable[..., Sequence[Any]]] = lambda node: node.run,
) -> list[Any]:
    def read(value: Value) -> Any:
        return values[value] if value in values else constants.array_of(value.constant)

    uses = Counter([*results, *(x for node in nodes for x in node.inputs)])
    for node in nodes:
        values.update(zip(node.outputs, runner(node)([*map(read, node.inputs)]), strict=True))
        uses.subtract(node.inputs)
        for spent in (x for x in node.inputs if not uses[x]):
            values.pop(spent, None)  # outside `jit`, this frees the array
    return [*map(read, results)]


def steps_before(ends: Iterable[Value], is_passed: Callable[[Value], bool]) -> tuple[list[Node], list[Value]]:
    """The steps that lead to these values, in program order, and what they start from apart from literals."""
    steps, sources, values = set[Node](), dict[Value, None](), [*ends]
    while values:
        node = (x := values.pop()).producer
        if node and is_passed(x):
            values += [] if node in steps else node.inputs
            steps.add(node)
        elif node or x.scalar is None:
            sources[x] = None
    return sorted(steps, key=lambda node: node.position), [*sources]


def depends_on(values: Iterable[Value], others: Collection[Value]) -> bool:
    first = min((x.producer.position for x in others if x.producer), default=math.inf)
    waiting, seen = [*values], set[Node]()
    while waiting:
        if (x := waiting.pop()) in others:
            return True
        if x.producer and x.producer not in seen and x.producer.position >= first:
            seen.add(x.producer)
            waiting += x.producer.inputs
    return False


def _number(node: Node, position: int) -> None:
    waits_for = max((x.last_product for x in node.predecessors), default=-1)
    is_product = node.eqn.primitive.name in PRODUCTS
    node.position, node.last_product = position, position if is_product else waits_for


def _after_predecessors(nodes: Sequence[Node]) -> list[Node]:
    """These and all that they wait for. They keep their order, as far as that allows."""
    ordered: dict[Node, None] = {}
    waiting = [(node, False) for node in reversed(nodes)]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            ordered[node] = None
        elif node not in ordered:
            earlier = sorted({x for x in node.predecessors if x not in ordered}, key=lambda x: -x.position)
            waiting += [(node, True), *((x, False) for x in earlier)]
    return [*ordered]
