"""Finds the values of a match that the operation must give, since other steps read them."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from jax.extend import source_info_util

from jaxgemm._ir.axes import Axis, atoms
from jaxgemm._ir.formulas import Reduction
from jaxgemm._ir.names import BARRIER, KEEPING
from jaxgemm._ir.nodes import Node, Value
from jaxgemm._passes.attention.matching import Match


class NotFused(Exception):
    """It is attention, but XLA must run it. The message says why."""


class Exit(NamedTuple):
    result: str  # of the operation
    atoms: list[Axis]  # that the value has. It is summed along the result's others
    terms: int | None = None  # the formula of those of `d_bias`


def find_exits(match: Match, operands: Collection[Value], ignored: Collection[Value]) -> dict[Value, Exit]:
    """Where the operation gives no such value, its inputs are needed in its place.

    `operands` are read by this or another operation. `ignored` are results that need not be given.
    """
    lifter, found, readers = match.lifter, dict[Value, Exit](), dict[Value, Node | None]()
    inside = {node for node in lifter.nodes if not node.eqn.effects}
    for node in reversed([lifter.product, *lifter.nodes]):
        for index, x in enumerate(node.outputs):
            outside = [user for user in x.users if user not in inside]
            if not (outside or (x.is_result and x not in ignored) or x in readers or x in operands):
                continue
            reader, exit = readers.get(x) or next(iter(outside), None), _exit(match, x)
            if exit and (not exit.terms or all(y.terms in (None, exit.terms) for y in found.values())):
                found[x] = exit
            elif node is lifter.product:
                raise NotFused(_read_by(reader))
            else:
                inputs = [node.inputs[index]] if node.name in (BARRIER, KEEPING) else node.inputs
                is_passed = x in lifter.lifted and node.name != "dot_general"
                readers |= dict.fromkeys(inputs, reader if is_passed else node)
    return found


def _exit(match: Match, x: Value) -> Exit | None:
    if (lifted := match.lifter.lifted.get(x)) is None or lifted.column:
        return None
    position, formulas = lifted.position, match.formulas
    own = [axis for axis in atoms(lifted.axes) if axis in formulas.atoms(position)]
    for result, needs in _results(match):
        if needs <= {*own} and match.equals(position, result):
            return Exit(result, own)
    while isinstance(total := formulas.source_at(position), Reduction) and total[:2] == (
        "sum",
        total.args[:1],
    ):
        position = total.args[0]
    return Exit("d_bias", own, position) if match.is_whole(position) and match.is_linear(position) else None


def _results(match: Match) -> Iterator[tuple[str, set[Axis]]]:
    """Each with the axes that no sum may take from it."""
    rows, width, value_width = match.atoms - match.keys, {*match.width}, {*match.value_width}
    yield from (("out", rows | value_width), ("top", rows), ("total", rows))
    yield "d_q", match.formulas.atoms(match.q)
    yield from (("d_k", match.keys | width), ("d_v", match.keys | value_width))
    yield from [("d_sink", set[Axis]())] * (match.sink is not None)


def _read_by(node: Node | None) -> str:
    if node is None:
        return "the function returns its scores or its probabilities"
    where = source_info_util.summarize(node.source)
    return f"{node.eqn.primitive.name} at {where} needs its scores, or a derivative that is not the usual one"
