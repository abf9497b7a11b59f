"""Follows one axis of a value back through moves that leave it whole, and repeats them for another length."""

from collections.abc import Sequence

import jax

from jaxgemm._core.blocks import runs
from jaxgemm._ir.names import CAST, IDENTITIES
from jaxgemm._ir.nodes import Node

Steps = Sequence[tuple[Node, int]]  # in order, each with that axis of its result


def axis_before(node: Node, axis: int) -> int | None:
    if node.name in (CAST, *IDENTITIES) or (node.name == "rev" and axis not in node.params["dimensions"]):
        return axis
    if node.name == "transpose":
        return node.params["permutation"][axis]
    if node.only_reshapes:
        pairs = runs(node.inputs[0].aval.shape, node.outputs[0].aval.shape)
        return next((before[0] for before, after in pairs if after == [axis] and len(before) == 1), None)
    return None


def moved(x: jax.Array, node: Node, axis: int, length: int) -> jax.Array:
    """A cast is left out."""
    if node.name in ("transpose", "rev"):
        return node.bind([x])[0]
    return x.reshape([length if i == axis else size for i, size in enumerate(node.outputs[0].aval.shape)])
