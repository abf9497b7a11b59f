"""Finds the steps after a product that its kernel can take over, and what it must then read and store.

A step belongs to the last product that it waits for. So a kernel reads only what earlier kernels have stored,
and no two can wait for each other.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jax.extend import source_info_util

from jaxgemm._core.problem import BOOL, F64, FLOAT_TYPES, MAX_INPUTS, MAX_MATRIX_INPUTS, MAX_RESULTS, Shape
from jaxgemm._core.program import ACCUMULATOR
from jaxgemm._fusion.graph import Node, Value
from jaxgemm._fusion.translate import ELEMENTWISE, IDENTITIES, RESHAPES, Term, Translator, refusal
from jaxgemm._primitives.labels import Labels, Sizes, shape_of, without
from jaxgemm._primitives.product import Axes, Epilogue, Gemm, addend_name

_MAX_STEPS = 1000  # kernels repeat the program for every register of a tile
_MAX_DEPTH = 64  # of the computation of an operand
_READ_IN_PLACE = frozenset({"concatenate", "dynamic_slice", "iota", "pad", "rev", "slice", "split"})  # by XLA
_COSTLY = frozenset({"sin", "cos", "pow"})
Placement = tuple[int | None, ...]  # for each axis of an operand, the frame's; None where the size is 1


class NotFusable(Exception):
    """The message completes "not fused: ..."."""


class OverLimit(NotFusable):
    pass


class Frame(NamedTuple):
    """How a value lies on the product's axes: they are put in `order`, then reshaped to `shape`."""

    order: Labels
    shape: Shape


class Leaf(NamedTuple):
    """An input of the kernel: `value`, reshaped to the sizes of `labels`."""

    value: Value
    labels: Labels


@dataclass(eq=False)
class Operand:
    """A value that does not depend on the product: a constant, one leaf, or its maker applied to `args`."""

    value: Value
    leaves: dict[Leaf, None] = field(default_factory=dict)  # an ordered set
    args: Sequence["Operand"] = ()
    is_free: bool = True  # reading the leaves makes XLA write no array of the product's size


@dataclass
class Fusion:
    op: Gemm
    inputs: list[Leaf]
    stored: dict[Value, tuple[int, Frame]]  # which of the kernel's results each value is, and in what shape

    @classmethod
    def of_product_alone(cls, product: Node, op: Gemm) -> "Fusion":
        (result,) = product.outputs
        inputs = [Leaf(*pair) for pair in zip(product.inputs[2:], op.epilogue.inputs, strict=True)]
        return cls(op, inputs, {result: (0, Frame(op.out, result.aval.shape))})


class Finder:
    def __init__(self, product: Node, op: Gemm, sizes: Sizes, acc_dtype: np.dtype) -> None:
        self.product, self.op, self.sizes, self.acc_dtype = product, op, sizes, acc_dtype
        self.alone = Fusion.of_product_alone(product, op)
        (self.start,) = product.outputs
        self.frames = {self.start: Frame(op.out, self.start.aval.shape)}
        self.steps: dict[Node, list[Value | Operand]] = {}  # in program order
        self.leaves = dict.fromkeys(self.alone.inputs)
        self.unfused = ""
        self._operands: dict[tuple[Value, Placement, Frame], Operand] = {}

    def find(self) -> Fusion:
        waiting = sorted({(user.position, user) for user in self.start.users})
        seen = set(self.start.users)
        while waiting:
            _, node = heapq.heappop(waiting)
            if self._try_to_absorb(node):
                for user in set(node.outputs[0].users) - seen:
                    seen.add(user)
                    heapq.heappush(waiting, (user.position, user))
        stored = self._choose_stored()
        if stored == [self.start] and not self._is_identity():
            return replace(self.alone, op=replace(self.op, unfused=self.unfused or self.op.unfused))
        return self._build(stored)

    def _is_identity(self) -> bool:
        """Whether the product was given an activation that turns out to do nothing."""
        casts = ("convert_element_type", *IDENTITIES)
        return bool(self.op.activation) and not self.unfused and all(x.name in casts for x in self.steps)

    # Which steps can join.

    def _try_to_absorb(self, node: Node) -> bool:
        dependent = [x for x in node.inputs if x.last_product == self.product.position]
        if node.last_product != self.product.position or not all(x in self.frames for x in dependent):
            return False
        try:
            frame, operands = self._fit(node, dependent)
        except OverLimit as why:
            self._note_split(node, str(why))
        except NotFusable as why:
            if node.scope is self.product.scope and node.scope.activation:
                self.unfused = (
                    self.unfused or f"{node.scope.activation} runs after the kernel, not fused: {why}"
                )
        else:
            self.frames[node.outputs[0]], self.steps[node] = frame, operands
        return node in self.steps

    def _note_split(self, node: Node, why: str) -> None:
        where = source_info_util.summarize(node.source)
        self.unfused = self.unfused or f"the epilogue is split at {node.name}, {where}, since {why}"

    def _fit(self, node: Node, dependent: Sequence[Value]) -> tuple[Frame, list[Value | Operand]]:
        frame, params = self.frames[dependent[0]], node.eqn.params
        if node.eqn.effects:
            raise NotFusable(f"{node.name} has side effects")
        if len(node.outputs) != 1 or not hasattr(out := node.outputs[0].aval, "manual_axis_type"):
            raise NotFusable(f"{node.name} is not an elementwise step that kernels have")
        if out.manual_axis_type != self.start.aval.manual_axis_type:
            raise NotFusable("it reads a value that varies over more devices than the product")
        if node.name in IDENTITIES:
            return frame, [dependent[0]]
        if node.name == "transpose" and frame.shape == shape_of(frame.order, self.sizes):
            return Frame(tuple(frame.order[axis] for axis in params["permutation"]), out.shape), [
                dependent[0]
            ]
        if _only_reshapes(node) and not (out.sharding.mesh.explicit_axes and out.shape != frame.shape):
            return Frame(frame.order, out.shape), [dependent[0]]
        # An f64 program cannot round and go on, but it can round as it stores.
        narrows = node.name == "convert_element_type" and dependent[0].aval.dtype == F64
        if not (narrows and self.acc_dtype == F64 and out.dtype in FLOAT_TYPES) and (
            why := self._refusal(node)
        ):
            raise NotFusable(why)
        if out.shape != frame.shape or any(self.frames[x] != frame for x in dependent):
            raise NotFusable(f"{node.name} combines different elements of the product")
        if len(self.steps) + len(self._operands) >= _MAX_STEPS:
            raise OverLimit(f"a kernel holds at most {_MAX_STEPS} steps")
        for read in self._operand, self._leaf:  # computing an operand may take more inputs than reading it
            operands = [x if x in dependent else read(x, _in_place(x), frame) for x in node.inputs]
            leaves = self.leaves | {
                leaf: None for x in operands if isinstance(x, Operand) for leaf in x.leaves
            }
            matrices = sum(map(self._is_matrix, leaves))
            if matrices <= MAX_MATRIX_INPUTS and len(leaves) <= MAX_INPUTS:
                self.leaves = leaves
                return frame, operands  # type: ignore[return-value]
        most = f"{MAX_MATRIX_INPUTS} matrices" if matrices > MAX_MATRIX_INPUTS else f"{MAX_INPUTS} inputs"
        raise OverLimit(f"a kernel holds at most {most}")

    def _refusal(self, node: Node) -> str | None:
        dtypes = [getattr(x.aval, "dtype", None) for x in node.inputs if x.scalar is None]
        if node.name == "convert_element_type" and node.last_product != self.product.position:
            dtypes = [
                dtype for dtype in dtypes if dtype not in FLOAT_TYPES or dtype == F64
            ]  # inputs are widened
        return refusal(node.eqn, dtypes, self.acc_dtype)  # type: ignore[arg-type]

    # What they read.

    def _operand(self, value: Value, placement: Placement, frame: Frame, depth: int = 0) -> Operand:
        """Computes the value in the kernel too, where that spares XLA a pass."""
        value, placement = _before_broadcasts(value, placement)
        if (key := (value, placement, frame)) in self._operands:
            return self._operands[key]
        node, operand = value.maker, None
        if node and value.scalar is None and not self._is_in_memory(value) and depth < _MAX_DEPTH:
            is_shared = value.aval.size < self.start.aval.size
            if not self._refusal(node) and not (is_shared and node.name in _COSTLY):
                args = [self._operand(x, _within(x, placement), frame, depth + 1) for x in node.inputs]
                leaves = {leaf: None for arg in args for leaf in arg.leaves}
                if sum(map(self._is_matrix, leaves)) > 1 and len(set(value.users)) > 1:
                    operand = replace(self._leaf(value, placement, frame), is_free=True)  # XLA will write it
                elif all(arg.is_free for arg in args):
                    operand = Operand(value, leaves, args)
        self._operands[key] = operand or self._leaf(value, placement, frame)
        return self._operands[key]

    def _leaf(self, value: Value, placement: Placement, frame: Frame) -> Operand:
        value, placement = _before_broadcasts(value, placement)
        if value.scalar is not None:
            return Operand(value)
        leaf = Leaf(value, self._labels(placement, frame))
        is_free = value.aval.size < self.start.aval.size or self._is_in_memory(value)
        if not is_free and (value.maker is None or value.maker.name in _READ_IN_PLACE):
            raise NotFusable("it reads an array that XLA would have to write out first")
        return Operand(value, {leaf: None}, is_free=is_free)

    def _is_in_memory(self, value: Value) -> bool:
        node = value.maker
        if node is None:
            return not value.is_residual
        if value.kernel or value.must_be_stored:
            return True
        if _only_reshapes(node):
            return self._is_in_memory(node.inputs[0])
        fusible = ELEMENTWISE | RESHAPES | _READ_IN_PLACE | {"bitcast_convert_type"}
        return node.name not in fusible

    def _is_matrix(self, leaf: Leaf) -> bool:
        return all(without(leaf.labels, labels) for labels in self.op.axes[:2])  # type: ignore[arg-type]

    def _labels(self, placement: Placement, frame: Frame) -> Labels:
        """A reshape merges or splits runs of axes. An operand must have all of a run or none."""
        axes, order = [axis for axis, size in enumerate(frame.shape) if size > 1], list(frame.order)
        wanted = [axis for axis in placement if axis is not None]
        labels: list[int] = []
        while axes:
            run, own = [axes.pop(0)], [order.pop(0)]
            while excess := math.prod(frame.shape[i] for i in run) - math.prod(shape_of((*own,), self.sizes)):
                own.append(order.pop(0)) if excess > 0 else run.append(axes.pop(0))
            if wanted[: len(run)] == run:
                del wanted[: len(run)]
                labels += [label for label in own if self.sizes[label] > 1]
        if wanted:
            raise NotFusable("it reads an array along a part of one of the product's axes")
        return tuple(labels)

    # What the kernel stores.

    def _choose_stored(self) -> list[Value]:
        """What must reach memory, and one more value from which XLA can compute all else that is used."""
        used = [x for x in self.frames if x.is_result or not all(user in self.steps for user in x.users)]
        floats = [x for x in self.frames if x.aval.dtype != BOOL]
        wanted = list(dict.fromkeys(self._unshaped(x) for x in floats if x.must_be_stored))
        cheapest = sorted(floats, key=lambda x: (x.aval.dtype.itemsize, -floats.index(x)))  # then the latest
        for dropped in range(len(wanted) + 1):
            kept = wanted[dropped:]
            options = (
                [*kept, *extra]
                for extra in ([], *([x] for x in cheapest))
                if len(kept) + len(extra) <= MAX_RESULTS
            )
            if stored := next((option for option in options if self._suffice(option, used)), None):
                break
        assert stored is not None  # the product itself always suffices
        chosen = set(map(self._unshaped, stored))
        for value in wanted:
            if value not in chosen and value.maker:
                self._note_split(value.maker, f"a kernel stores at most {MAX_RESULTS} results")
        return [x for x in self.frames if x in chosen]

    def _unshaped(self, value: Value) -> Value:
        while value.maker in self.steps and (value.maker.name in IDENTITIES or value.maker.name in RESHAPES):
            value = value.maker.inputs[0]
        return value

    def _suffice(self, stored: Sequence[Value], used: Iterable[Value]) -> bool:
        return self.start not in self._ancestors(used, stored)

    def _ancestors(self, values: Iterable[Value], stop: Sequence[Value] = ()) -> set[Value]:
        found = set(values).difference(stop)
        for node in reversed(self.steps):
            if node.outputs[0] in found:
                found.update(x for x in node.inputs if x in self.frames and x not in stop)
        return found

    # The program.

    def _build(self, stored: list[Value]) -> Fusion:
        builder, needed = Translator(), self._ancestors(stored)
        inputs = {leaf: index for index, leaf in enumerate(dict.fromkeys(self.alone.inputs))}
        terms: dict[Value | Operand, Term] = {}

        def term(x: Value | Operand) -> Term:
            if x not in terms and isinstance(x, Operand):
                if x.args and x.value.maker:
                    terms[x] = builder.step(x.value.maker.eqn, [term(arg) for arg in x.args])
                elif x.leaves:
                    terms[x] = Term(builder.input(inputs.setdefault(next(iter(x.leaves)), len(inputs))))
                else:
                    terms[x] = Term(builder.constant(x.value.scalar))
            return terms[x]

        def define(value: Value, made: Term) -> None:
            # What follows a stored value must start from the same bits, inside the kernel as outside.
            terms[value] = made._replace(urgent=True) if value in stored else made

        own = [builder.input(inputs[leaf]) for leaf in self.alone.inputs]
        (total,) = builder.copy(
            self.op.epilogue.program, lambda _, step: own[step.input] if step.op == "input" else None
        )
        define(self.start, Term.of_type(total, self.start.aval.dtype))
        steps = [node for node in self.steps if node.outputs[0] in needed]
        for node in steps:
            args = [term(x) for x in self.steps[node]]
            define(node.outputs[0], builder.step(node.eqn, args) if node.name in ELEMENTWISE else args[0])

        keys = {value: (terms[value].position, value.aval.dtype) for value in stored}
        results = list(dict.fromkeys(reversed(keys.values())))  # the final one first
        positions, dtypes = zip(*results, strict=True)
        name = self._name(
            [node for node in steps if node.name in ELEMENTWISE and positions != (ACCUMULATOR,)]
        )
        op = replace(
            self.op,
            axes=Axes(*self.op.axes[:2]),
            out=self.frames[stored[-1]].order,
            out_dtype=dtypes[0],
            fused=Epilogue(builder.finish(*positions), tuple(leaf.labels for leaf in inputs), dtypes, name),
            weak_type=all(value.aval.weak_type for value in stored),
            unfused=self.unfused,
        )
        return Fusion(op, list(inputs), {x: (results.index(key), self.frames[x]) for x, key in keys.items()})

    def _name(self, steps: list[Node]) -> str:
        """As in "alpha+bias+gelu"."""
        steps = [node for node in steps if node.name != "convert_element_type"] or steps[-1:]
        parts = [self.op.epilogue.name]
        for names in ("mul",), *[("add", "add_any")] * 2:
            others = [x for x in self.steps[steps[0]] if isinstance(x, Operand)] if steps else []
            if len(others) == 1 and steps[0].name in names and not steps[0].call and not others[0].args:
                labels = tuple(label for leaf in others[0].leaves for label in leaf.labels)
                if "add" in names or not labels:
                    parts.append(addend_name(labels) if "add" in names else "alpha")
                    del steps[0]
        calls = {node.call or (node.name if len(steps) == 1 else "elementwise") for node in steps}
        parts.append(
            "elementwise" if len(calls) > 1 else "".join(calls).replace("convert_element_type", "cast")
        )
        return "+".join(filter(None, [*parts[:-1], self.op.activation if self._is_identity() else parts[-1]]))


def _only_reshapes(node: Node) -> bool:
    if node.name not in RESHAPES or node.outputs[0].aval.size != node.inputs[0].aval.size:
        return False
    order = node.eqn.params.get("dimensions" if node.name == "reshape" else "broadcast_dimensions") or ()
    return list(order) == sorted(order)


def _in_place(x: Value) -> Placement:
    return _within(x, range(x.aval.ndim))


def _within(x: Value, placement: Iterable[int | None]) -> Placement:
    """For an operand of an elementwise step: it is a scalar, or has the result's rank."""
    return tuple(axis if size > 1 else None for axis, size in zip(placement, x.aval.shape, strict=False))


def _before_broadcasts(value: Value, placement: Placement) -> tuple[Value, Placement]:
    """The kernel broadcasts by itself."""
    while (node := value.maker) and not value.kernel and node.name in IDENTITIES | RESHAPES:
        source = node.inputs[0]
        long_axes = [[size for size in x.aval.shape if size > 1] for x in (source, value)]
        if node.name == "broadcast_in_dim" and (_only_reshapes(node) or source.aval.size < value.aval.size):
            moved = _within(source, (placement[axis] for axis in node.eqn.params["broadcast_dimensions"]))
        elif node.name in IDENTITIES or (_only_reshapes(node) and long_axes[0] == long_axes[1]):
            given = iter(axis for axis in placement if axis is not None)
            moved = tuple(next(given) if size > 1 else None for size in source.aval.shape)
        else:
            break
        value, placement = source, moved
    return value, placement
