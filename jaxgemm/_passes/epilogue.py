"""Finds the steps after a product that its kernel can take over, and what it must then store.

A step belongs to the last product that it waits for. So a kernel reads only what earlier kernels have stored,
and no two can wait for each other.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax.extend import source_info_util

from jaxgemm._core.problem import (
    BOOL,
    F32,
    F64,
    FLOAT_TYPES,
    HALF_TYPES,
    INT32,
    LONGEST_INTEGER_SUM,
    MAX_INPUTS,
    MAX_MATRIX_INPUTS,
    MAX_RESULTS,
)
from jaxgemm._core.program import ACCUMULATOR
from jaxgemm._ir.names import CAST, ELEMENTWISE, IDENTITIES, PLACEMENTS, RESHAPES
from jaxgemm._ir.nodes import Node, Squares, Value
from jaxgemm._ir.translate import Term, Translator, refusal
from jaxgemm._ops.labels import Sizes, shape_of
from jaxgemm._ops.matmul import Epilogue, Gemm, addend_name
from jaxgemm._passes.operands import Frame, Leaf, NotFusable, Operand, Reader, leaves_of, place

_MAX_STEPS = 1000  # kernels repeat the program for every register of a tile


class OverLimit(NotFusable):
    pass


@dataclass
class Fusion:
    op: Gemm
    inputs: list[Leaf]
    stored: dict[Value, tuple[int, Frame]]  # which of the kernel's results each value is, and in what shape
    constraint: tuple[Node, Frame] | None = None  # a sharding constraint among its steps, for its result

    @classmethod
    def alone(cls, product: Node, op: Gemm, unfused: str = "") -> "Fusion":
        (result,), op = product.outputs, replace(op, unfused=unfused or op.unfused)
        inputs = [Leaf(*pair) for pair in zip(product.inputs[2:], op.epilogue.inputs, strict=True)]
        return cls(op, inputs, {result: (0, Frame(op.out, result.aval.shape))})


class Finder:
    def __init__(self, product: Node, op: Gemm, sizes: Sizes, acc_dtype: np.dtype) -> None:
        (self.start,), self.product, self.op = product.outputs, product, op
        self.reader = Reader(op, sizes, self.start.aval.size, acc_dtype)
        self.own_inputs = Fusion.alone(product, op).inputs  # c, alpha and beta
        self.leaves = dict.fromkeys(self.own_inputs)
        self.frames = {self.start: Frame(op.out, self.start.aval.shape)}
        self.steps: dict[Node, Sequence[Value | Operand]] = {}  # in program order
        self.obstacles: list[str] = []

    def find(self) -> Fusion:
        waiting, seen = sorted({(user.position, user) for user in self.start.users}), set(self.start.users)
        while waiting:
            _, node = heapq.heappop(waiting)
            for user in set(node.outputs[0].users) - seen if self._absorb(node) else ():
                seen.add(user)
                heapq.heappush(waiting, (user.position, user))
        stored, unfused = self._choose_stored(), "".join(self.obstacles[:1])
        is_identity = not unfused and all(node.name in (CAST, *IDENTITIES) for node in self.steps)
        name = self.op.activation * is_identity
        if stored == [self.start] and not name:
            return Fusion.alone(self.product, self.op, unfused)
        return self._build(stored, name, unfused)

    # Which steps can join.

    def _absorb(self, node: Node) -> bool:
        dependent = [x for x in node.inputs if x.last_product == self.product.position]
        if node.last_product != self.product.position or not all(x in self.frames for x in dependent):
            return False
        try:
            frame = self._frame_after(node, dependent)
            operands = self._operands(node, frame) if node.name in ELEMENTWISE else dependent
            self.frames[node.outputs[0]], self.steps[node] = frame, operands
        except OverLimit as why:
            self._note_split(node, str(why))
        except NotFusable as why:
            if node.scope is self.product.scope and node.scope.activation:
                self.obstacles.append(f"{node.scope.activation} runs after the kernel, not fused: {why}")
        return node in self.steps

    def _note_split(self, node: Node, limit: str) -> None:
        where = f"{node.name}, {source_info_util.summarize(node.source)}"
        self.obstacles.append(f"the epilogue is split at {where}, since a kernel holds at most {limit}")

    def _frame_after(self, node: Node, dependent: Sequence[Value]) -> Frame:
        frame, acc_dtype = self.frames[dependent[0]], self.reader.acc_dtype
        if len(node.outputs) != 1 or not hasattr(out := node.outputs[0].aval, "manual_axis_type"):
            raise NotFusable(f"{node.name} is not an elementwise step that kernels have")
        if out.manual_axis_type != self.start.aval.manual_axis_type:
            raise NotFusable("it reads a value that varies over more devices than the product")
        if node.name == "transpose" and frame.shape == shape_of(frame.order, self.reader.sizes):
            return Frame(tuple(frame.order[axis] for axis in node.params["permutation"]), out.shape)
        keeps_sharding = out.shape == frame.shape or not out.sharding.mesh.explicit_axes
        if node.name in IDENTITIES or _only_splits(node) or (node.only_reshapes and keeps_sharding):
            return Frame(frame.order, out.shape)
        # An f64 program cannot round and go on, but it can round as it stores.
        is_last_cast = node.name == CAST and dependent[0].aval.dtype == F64 and out.dtype in FLOAT_TYPES
        if not (is_last_cast or self._widens_integer_sums(node)) and (
            why := refusal(node.eqn, node.variable_dtypes, acc_dtype)
        ):
            raise NotFusable(why)
        if out.shape != frame.shape or any(self.frames[x] != frame for x in dependent):
            raise NotFusable(f"{node.name} combines different elements of the product")
        return frame

    def _widens_integer_sums(self, node: Node) -> bool:
        """A program starts from floats, so it cannot store the integers too, nor see them wrap."""
        is_only_use = self.start.users == [node] and not self.start.is_result
        fits = math.prod(shape_of(self.op.summed, self.reader.sizes)) <= LONGEST_INTEGER_SUM
        return (
            is_only_use
            and fits
            and node.name == CAST
            and self.start.aval.dtype == INT32
            and node.outputs[0].aval.dtype in (F32, *HALF_TYPES)
        )

    def _operands(self, node: Node, frame: Frame) -> list[Value | Operand]:
        if len(self.steps) + len(self.reader.known) >= _MAX_STEPS:
            raise OverLimit(f"{_MAX_STEPS} steps")
        axes = range(len(frame.shape))
        for read in self.reader.compute, self.reader.load:  # the first may take more inputs
            operands = [x if x in self.frames else read(x, place(x, axes), frame) for x in node.inputs]
            leaves = self.leaves | leaves_of(operands)
            if (has_room := self.reader.matrices(leaves) <= MAX_MATRIX_INPUTS) and len(leaves) <= MAX_INPUTS:
                self.leaves = leaves
                return operands
        raise OverLimit(f"{MAX_INPUTS} inputs" if has_room else f"{MAX_MATRIX_INPUTS} matrices")

    # What the kernel stores.

    def _choose_stored(self) -> list[Value]:
        """What must reach memory, and one more value from which XLA can compute all else that is used."""
        used = [x for x in self.frames if x.is_result or not all(user in self.steps for user in x.users)]
        floats = [x for x in self.frames if x.aval.dtype != BOOL]
        views = (y.view_of for x in used for user in x.users for y in user.outputs)
        squared = {x.rows for x in views if isinstance(x, Squares)}  # by a later kernel
        wanted = list(dict.fromkeys(self._unshaped(x) for x in floats if x.must_be_stored or x in squared))
        cheapest = sorted(floats, key=lambda x: (x.aval.dtype.itemsize, -floats.index(x)))  # then the latest
        extras = [[], *([x] for x in cheapest)]  # the product itself is among them, and always suffices
        options = (wanted[dropped:] + extra for dropped in range(len(wanted) + 1) for extra in extras)
        enough = next(x for x in options if len(x) <= MAX_RESULTS and self.start not in self._needs(used, x))
        chosen = set(map(self._unshaped, enough))
        for value in wanted:
            if value not in chosen and value.producer:
                self._note_split(value.producer, f"{MAX_RESULTS} results")
        return [x for x in self.frames if x in chosen]

    def _unshaped(self, value: Value) -> Value:
        while value.producer in self.steps and value.producer.name in IDENTITIES | RESHAPES | PLACEMENTS:
            value = value.producer.inputs[0]
        return value

    def _needs(self, values: Iterable[Value], given: Sequence[Value] = ()) -> set[Value]:
        found = set(values).difference(given)
        for node in reversed(self.steps):
            if node.outputs[0] in found:
                found.update(x for x in node.inputs if x in self.frames and x not in given)
        return found

    # The program.

    def _build(self, stored: list[Value], name: str, unfused: str) -> Fusion:
        builder, needed = Translator(), self._needs(stored)
        inputs = {leaf: index for index, leaf in enumerate(dict.fromkeys(self.own_inputs))}
        terms: dict[Value | Operand, Term] = {}

        def term(x: Value | Operand) -> Term:
            if x not in terms and isinstance(x, Operand):
                if x.args and x.value.producer:
                    terms[x] = builder.step(x.value.producer.eqn, [term(arg) for arg in x.args])
                elif x.leaves:
                    terms[x] = Term(builder.input(inputs.setdefault(next(iter(x.leaves)), len(inputs))))
                else:
                    terms[x] = Term(builder.constant(x.value.scalar))
            # What follows a stored value must start from the same bits, inside the kernel as outside.
            return terms[x]._replace(urgent=True) if x in stored else terms[x]

        own = [builder.input(inputs[leaf]) for leaf in self.own_inputs]
        (total,) = builder.copy(self.op.epilogue.program, own)
        terms[self.start] = Term.of_type(total, self.start.aval.dtype)
        steps = [node for node in self.steps if node.outputs[0] in needed]
        for node in steps:
            args = [term(x) for x in self.steps[node]]
            terms[node.outputs[0]] = builder.step(node.eqn, args) if node.name in ELEMENTWISE else args[0]

        keys = {value: (terms[value].position, value.aval.dtype) for value in stored}
        results = list(dict.fromkeys(reversed(keys.values())))  # the final one first
        positions, dtypes = zip(*results, strict=True)
        parts = [name] if name or positions == (ACCUMULATOR,) else self._names(steps)
        title, labels = "+".join(filter(None, [self.op.epilogue.name, *parts])), [x.labels for x in inputs]
        op = replace(
            self.op,
            out=self.frames[stored[-1]].order,
            out_dtype=dtypes[0],
            after=Epilogue(builder.finish(*positions), tuple(labels), dtypes, title),
            weak_type=all(value.aval.weak_type for value in stored),
            unfused=unfused,
        )
        places = {x: (results.index(key), self.frames[x]) for x, key in keys.items()}
        constraints = ((x, self.frames[x.outputs[0]]) for x in reversed(steps) if _only_splits(x))
        return Fusion(op, list(inputs), places, next(constraints, None))

    def _names(self, nodes: Sequence[Node]) -> list[str]:
        """Such as alpha, bias and gelu."""
        steps, names = [node for node in nodes if node.name in ELEMENTWISE - {CAST}], list[str]()
        while steps and not steps[0].call:
            others = [x for x in self.steps[steps[0]] if isinstance(x, Operand) and not x.args]
            labels = tuple(label for leaf in leaves_of(others) for label in leaf.labels)
            is_alpha = steps[0].name == "mul" and not (labels or names)
            if len(others) != 1 or not (is_alpha or steps[0].name in ("add", "add_any")):
                break
            names.append("alpha" if is_alpha else addend_name(labels))
            del steps[0]
        calls = {node.call or (node.name if len(steps) == 1 else "elementwise") for node in steps}
        names += calls if len(calls) < 2 else ["elementwise"]
        return names or ["cast" for node in nodes if node.name == CAST][:1]


def _only_splits(node: Node) -> bool:
    """Whether it is a constraint on an automatic mesh that asks for no other memory or layout."""
    if node.name != "sharding_constraint" or not node.inputs[0].is_plain:
        return False
    return node.params["layout"] is None and node.params["sharding"].memory_kind in (None, "device")
