"""What an epilogue's steps read beside the product: constants, inputs of the kernel, or steps on those."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jaxgemm._core.blocks import Shape, runs
from jaxgemm._core.problem import BF16, F16, F32
from jaxgemm._ir.names import BITCASTS, ELEMENTWISE, IDENTITIES, RESHAPES
from jaxgemm._ir.nodes import Node, Value
from jaxgemm._ir.translate import refusal
from jaxgemm._ops.labels import Labels, Sizes, shape_of, without
from jaxgemm._ops.matmul import Gemm

_MAX_DEPTH = 64  # of the computation of an operand
_READ_IN_PLACE = frozenset({"concatenate", "dynamic_slice", "iota", "pad", "rev", "slice", "split"})  # by XLA
_NEVER_WRITTEN = ELEMENTWISE | RESHAPES | _READ_IN_PLACE | BITCASTS  # unless a user needs it
_COSTLY = frozenset({"sin", "cos", "pow"})
Placement = tuple[int | None, ...]  # for each axis of an operand, the frame's; None where the size is 1


class NotFusable(Exception):
    """The message completes "not fused: ..."."""


class Frame(NamedTuple):
    """How a value lies on the product's axes: they are put in `order`, then reshaped to `shape`."""

    order: Labels
    shape: Shape


class Leaf(NamedTuple):
    """An input of the kernel: `value`, reshaped to the sizes of `labels`."""

    value: Value
    labels: Labels


@dataclass(eq=False, repr=False)
class Operand:
    """A constant, one leaf, or the value's producer applied to `args`."""

    value: Value
    leaves: dict[Leaf, None] = field(default_factory=dict)  # an ordered set
    args: Sequence["Operand"] = ()
    is_free: bool = True  # reading the leaves makes XLA write no array of the product's size


def leaves_of(operands: Iterable[object]) -> dict[Leaf, None]:
    return {leaf: None for x in operands if isinstance(x, Operand) for leaf in x.leaves}


@dataclass
class Reader:
    """For one product."""

    op: Gemm
    sizes: Sizes
    elements: int
    acc_dtype: np.dtype
    known: dict[tuple[Value, Placement, Frame], Operand] = field(default_factory=dict)

    def matrices(self, leaves: Iterable[Leaf]) -> int:
        return sum(all(without(x.labels, own) for own, *_ in self.op.factors) for x in leaves)

    def compute(self, value: Value, placement: Placement, frame: Frame, depth: int = 0) -> Operand:
        """Computes the value in the kernel too, where that spares XLA a pass."""
        value, placement = _before_broadcasts(value, placement)
        if (key := (value, placement, frame)) in self.known:
            return self.known[key]
        operand = None
        if (node := value.producer) and depth < _MAX_DEPTH and self._is_worth_computing(value, node):
            args = [self.compute(x, place(x, placement), frame, depth + 1) for x in node.inputs]
            if self.matrices(leaves_of(args)) > 1 and len(set(value.users)) > 1:
                operand = replace(self.load(value, placement, frame), is_free=True)  # XLA will write it
            elif all(arg.is_free for arg in args):
                operand = Operand(value, leaves_of(args), args)
        return self.known.setdefault(key, operand or self.load(value, placement, frame))

    def load(self, value: Value, placement: Placement, frame: Frame) -> Operand:
        value, placement = _before_broadcasts(value, placement)
        if value.scalar is not None:
            return Operand(value)
        is_free = value.aval.size < self.elements or _is_in_memory(value)
        if not is_free and (value.producer is None or value.producer.name in _READ_IN_PLACE):
            raise NotFusable("it reads an array that XLA would have to write out first")
        return Operand(value, {Leaf(value, self._labels(placement, frame)): None}, is_free=is_free)

    def _is_worth_computing(self, value: Value, node: Node) -> bool:
        if value.scalar is not None or _is_in_memory(value):
            return False
        if node.name in _COSTLY and value.aval.size < self.elements:  # XLA does that once for many rows
            return False
        dtypes = node.variable_dtypes
        if node.name == "convert_element_type" and dtypes in ([F16], [BF16], [F32]):
            dtypes = []  # an input is widened as it is loaded
        return refusal(node.eqn, dtypes, self.acc_dtype) is None

    def _labels(self, placement: Placement, frame: Frame) -> Labels:
        """A reshape merges or splits runs of axes. An operand must have all of a run or none."""
        wanted = [axis for axis in placement if axis is not None]
        labels: list[int] = []
        for run, own in runs(frame.shape, shape_of(frame.order, self.sizes)):
            if wanted[: len(run)] == run:
                wanted, labels = wanted[len(run) :], labels + [frame.order[i] for i in own]
        if wanted:
            raise NotFusable("it reads an array along a part of one of the product's axes")
        return tuple(labels)


def place(x: Value, placement: Iterable[int | None]) -> Placement:
    """For an operand of an elementwise step: it is a scalar, or has the result's rank."""
    return tuple(axis if size > 1 else None for axis, size in zip(placement, x.aval.shape, strict=False))


def _is_in_memory(value: Value) -> bool:
    if value.is_known or value.view_of:
        return True
    if (node := value.producer) is None:
        return not value.is_residual
    if node.composite or value.must_be_stored:
        return True
    return _is_in_memory(node.inputs[0]) if node.only_reshapes else node.name not in _NEVER_WRITTEN


def _before_broadcasts(value: Value, placement: Placement) -> tuple[Value, Placement]:
    """The kernel broadcasts by itself."""
    while (node := value.producer) and node.name in IDENTITIES | RESHAPES:
        source = node.inputs[0]
        long_axes = [[size for size in x.aval.shape if size > 1] for x in (source, value)]
        if node.name == "broadcast_in_dim" and (node.only_reshapes or source.aval.size < value.aval.size):
            moved = place(source, (placement[axis] for axis in node.params["broadcast_dimensions"]))
        elif node.name in IDENTITIES or (node.only_reshapes and long_axes[0] == long_axes[1]):
            given = iter(axis for axis in placement if axis is not None)
            moved = tuple(next(given) if size > 1 else None for size in source.aval.shape)
        else:
            break
        value, placement = source, moved
    return value, placement
