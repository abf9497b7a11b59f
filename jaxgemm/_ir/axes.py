"""Axes that keep their identity through transposes, reshapes and broadcasts."""

from collections.abc import Iterable, Sequence

from jaxgemm._ir.nodes import Node
from jaxgemm._ops.matmul import label_dot


class Misfit(Exception):
    """A step has no formula here."""


class Axis:
    """A reshape splits axes, and a step equates them. Those that are left are the *atoms*."""

    def __init__(self, size: int) -> None:
        self.size, self.parts = size, None if size > 1 else list[Axis]()


ONE = Axis(1)  # it has no atoms


def atoms(axes: Iterable[Axis]) -> list[Axis]:
    return [y for x in axes for y in ([x] if x.parts is None else atoms(x.parts))]


def unify(first: Sequence[Axis], second: Sequence[Axis]) -> None:
    """Makes them the same atoms, in their order."""
    while different := [(x, y) for x, y in zip(atoms(first), atoms(second), strict=False) if x is not y]:
        small, large = sorted(different[0], key=lambda x: x.size)
        if large.size % small.size:
            raise Misfit
        large.parts = [small, Axis(large.size // small.size)]


def common(axes: Iterable[Axis]) -> Axis:
    """Of axes that must be the same, apart from those that are only broadcast."""
    first, *others = [x for x in axes if x.size > 1] or [ONE]
    for other in others:
        unify([first], [other])
    return first


def sources_of_axes(node: Node) -> list[int | None] | None:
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


def of_factors(product: Node, out: Sequence[Axis]) -> tuple[list[Axis], list[Axis], list[Axis]]:
    """For a `dot_general` whose result has these axes: those of each factor, and those that are summed."""
    a, b = (x.aval.shape for x in product.inputs)
    left, right, labels = label_dot(len(a), len(b), product.params["dimension_numbers"])
    axes = {label: Axis(size) for label, size in zip(left, a, strict=True)} | dict(
        zip(labels, out, strict=True)
    )
    return [axes[x] for x in left], [axes[x] for x in right], [axes[x] for x in left if x not in labels]
