"""Makes a mask where it is read. A model may make it before a loop, and `grad` moves it out of one."""

from collections.abc import Sequence
from typing import Any

from jaxgemm._core.program import PREDICATES
from jaxgemm._ir.graph import Graph, run, steps_before
from jaxgemm._ir.names import CAST, IDENTITIES, MOVES
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._jax import internals
from jaxgemm._passes import loops, nested

_CUTS = frozenset({"slice", "dynamic_slice", "split", "unstack"})
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "min", "max"})
_CHEAP = MOVES | IDENTITIES | PREDICATES | _CUTS | _ARITHMETIC | {CAST, "iota", "select_n"}
_LEAST_GROWTH = 8  # of a mask over the arrays that it is made from


def sink_masks(graph: Graph) -> Graph:
    return graph.rewrite({x: _with_masks_inside for x in graph.nodes if loops.can_rebind(x)})


def _is_remade(x: Value) -> bool:
    """A cut of an array is not: that may be a layer of a stack, or a small part of something large."""
    node = x.comes_from(*_CHEAP)
    return node is not None and not (node.name in _CUTS and steps_before(node.inputs[:1], _is_remade)[1])


def _with_masks_inside(node: Node) -> Substitute | None:
    (carried, sliced), parts = nested.roles(node), dict[int, tuple[list[Node], list[Value]]]()
    first = node.params.get("cond_nconsts", node.name == "cond")  # of the operands that the body gets
    for index, x in enumerate(node.inputs if node.name != "shard_map" else ()):
        if (
            index >= first
            and index not in (*carried, *sliced)
            and _is_remade(x)
            and isinstance(x.aval.size, int)
        ):
            steps, sources = steps_before([x], _is_remade)
            if _LEAST_GROWTH * sum(y.aval.size for y in sources) <= x.aval.size:
                parts[index] = steps, sources
    if not parts:
        return None
    made = [parts.get(index, ([], [x])) for index, x in enumerate(node.inputs)]

    def argument(index: int, group: Sequence[Any]) -> Any:
        steps, sources = made[index]
        return run(steps, dict(zip(sources, group, strict=True)), [node.inputs[index]])[0]

    def call(jaxpr: Any, groups: Sequence[Sequence[Any]], first: int = 0) -> Sequence[Any]:
        return internals.evaluate(jaxpr, *(argument(*pair) for pair in enumerate(groups, first)))

    def rebound(arrays: dict[Value, Any]) -> Sequence[Any]:
        return loops.rebind(node, [[arrays[x] for x in sources] for _, sources in made], call)

    return Substitute.of_values(rebound, [*dict.fromkeys(x for _, sources in made for x in sources)])
