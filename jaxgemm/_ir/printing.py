"""A graph as text, and the check of its canonical form."""

import itertools
from collections import Counter, defaultdict

from jaxgemm._ir.graph import Graph
from jaxgemm._ir.nodes import Node, Value


def as_text(graph: Graph) -> str:
    numbers = defaultdict[Value, int](itertools.count().__next__)

    def name(x: Value) -> str:
        return str(x.scalar) if x.producer is None and x.scalar is not None else f"%{numbers[x]}"

    def typed(values: list[Value]) -> str:
        return ", ".join(f"{name(x)}: {x.aval.str_short(short_dtypes=True)}" for x in values)

    lines = [f"graph({typed(graph.inputs)})"]
    for node in graph.nodes:
        step = f"{typed(node.outputs)} = {node.name}({', '.join(map(name, node.inputs))})"
        lines.append(f"  {step}{_remark(node)}")
    return "\n".join([*lines, f"  return {', '.join(map(name, graph.results))}"])


def _remark(node: Node) -> str:
    found = node.composite.report() if node.composite else [node.plan]
    plans = (y for x in found for y in getattr(x, "plans", [x]) if hasattr(y, "kernel"))
    return "".join(f"  # {x.backend} {x.kernel} {x.product} {x.epilogue}".rstrip() for x in plans)


def verify(graph: Graph) -> None:
    """Raises AssertionError, which means a fault in a pass."""
    defined = {*graph.inputs, *(x.unpacking.source for x in graph.inputs if x.unpacking)}
    users = defaultdict[Value, list[Node]](list)
    for position, node in enumerate(graph.nodes):
        where = f"node {position}, {node.name},"
        assert node.position == position, f"{where} has the position {node.position}"
        assert all(x in defined or x.constant is not None for x in node.inputs), (
            f"{where} reads a later value"
        )
        assert all(x.producer is node and x not in defined for x in node.outputs), f"{where} shares an output"
        assert node.eqn.effects or any(x.users or x.is_result for x in node.outputs), f"{where} is dead"
        if not node.composite:
            types = [_type(x.aval) for x in node.inputs] == [_type(x.aval) for x in node.eqn.invars]
            assert types, f"{where} has inputs of other types than its equation's"
        defined.update(node.outputs)
        for x in node.inputs:
            users[x].append(node)
    assert all(x in defined or x.constant is not None for x in graph.results), "a result has no producer"
    assert all(Counter(x.users) == Counter(users[x]) for x in defined), "a value's users are out of date"


def _type(aval: object) -> object:
    return getattr(aval, "shape", None), getattr(aval, "dtype", None)
