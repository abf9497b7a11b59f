"""One element of an array, as a formula in its indices. A move only substitutes for the indices.

A variable is an int: from 0 up an axis of the array, and below 0 one that a reduction runs over.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Index(NamedTuple):
    """`offset + sum(variable * stride)`."""

    offset: int = 0
    terms: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, strides: Mapping[int, int], offset: int = 0) -> "Index":
        return cls(offset, tuple(sorted(term for term in strides.items() if term[1])))

    def stride(self, variable: int) -> int:
        return dict(self.terms).get(variable, 0)

    def substitute(self, indices: Mapping[int, "Index"]) -> "Index":
        offset, strides = self.offset, dict[int, int]()
        for variable, stride in self.terms:
            new = indices.get(variable) or Index(0, ((variable, 1),))
            offset += stride * new.offset
            for other, factor in new.terms:
                strides[other] = strides.get(other, 0) + stride * factor
        return Index.of(strides, offset)


class Guard(NamedTuple):
    """`0 <= position < size`."""

    position: Index
    size: int


class Place(NamedTuple):
    buffer: str
    dtype: np.dtype
    at: Index


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    """Made by `make`, so that equal ones are one object.

    | `op`              | `detail`                       | value                                          |
    | "load"            | a `Place`                      | its element; 0, unread, unless the guards hold |
    | "constant"        | as `Step.literal`              |                                                |
    | "inside"          |                                | the first argument if they hold, or the second |
    | "reduce"          | a step, and (variable, size)s  | its argument, folded by that step              |
    | one of OPERATIONS |                                |                                                |
    """

    op: str
    args: tuple["Expression", ...]
    detail: Any
    guards: tuple[Guard, ...]
    variables: frozenset[int]
    buffers: frozenset[str]
    depth: int

    @property
    def indices(self) -> list[Index]:
        return [*([self.detail.at] if self.op == "load" else []), *(x.position for x in self.guards)]

    def walk(self) -> Iterator["Expression"]:
        seen, waiting = {self}, [self]
        while waiting:
            yield (x := waiting.pop())
            waiting += (arg for arg in dict.fromkeys(reversed(x.args)) if arg not in seen)
            seen.update(x.args)

    def rebuilt(self, change: Callable[["Expression"], "Expression"]) -> "Expression":
        """With `change` applied to every part, innermost first."""
        done: dict[Expression, Expression] = {}

        def visit(x: Expression) -> Expression:
            if x not in done:
                args = tuple(map(visit, x.args))
                done[x] = change(x if args == x.args else make(x.op, args, x.detail, x.guards))
            return done[x]

        return visit(self)

    def substitute(self, indices: Mapping[int, Index]) -> "Expression":
        def change(x: Expression) -> Expression:
            if not x.indices:
                return x
            detail = x.detail._replace(at=x.detail.at.substitute(indices)) if x.op == "load" else x.detail
            guards = (Guard(position.substitute(indices), size) for position, size in x.guards)
            return make(x.op, x.args, detail, tuple(guards))

        return self.rebuilt(change)

    def guarded(self, axis: int, start: int, size: int, otherwise: "Expression") -> "Expression":
        """Defined for any index along the axis: outside these `size`, it is `otherwise`."""
        guard = Guard(Index.of({axis: 1}, -start), size)

        def change(x: Expression) -> Expression:
            is_exposed = x.op == "load" and axis in x.variables
            return make("load", (), x.detail, (*x.guards, guard)) if is_exposed else x

        own = self.rebuilt(change)
        if own.op == "load" and guard in own.guards and otherwise is ZERO:
            return own
        return make("inside", (own, otherwise), guards=(guard,))

    def can_merge(self, outer: int, inner: int, inner_size: int) -> bool:
        """Whether the two variables only ever occur as `outer * inner_size + inner`."""
        indices = (index for x in self.walk() for index in x.indices)
        return all(index.stride(outer) == index.stride(inner) * inner_size for index in indices)

    @property
    def main_index(self) -> Index:
        """That of the load which varies along the most variables."""
        loads = (x.detail.at for x in self.walk() if x.op == "load")
        return max(loads, key=lambda index: len(index.terms), default=Index())


_made: weakref.WeakValueDictionary[Any, Expression] = weakref.WeakValueDictionary()


def make(
    op: str, args: tuple[Expression, ...] = (), detail: Any = None, guards: tuple[Guard, ...] = ()
) -> Expression:
    if known := _made.get(key := (op, args, detail, guards)):
        return known
    indices = [*([detail.at] if op == "load" else []), *(x.position for x in guards)]
    variables = {variable for index in indices for variable, _ in index.terms}
    variables.update(*(x.variables for x in args))
    variables.difference_update(dict(detail[1]) if op == "reduce" else ())
    buffers = frozenset([detail.buffer] if op == "load" else []).union(*(x.buffers for x in args))
    depth = 1 + max((x.depth for x in args), default=0)
    return _made.setdefault(key, Expression(*key, frozenset(variables), buffers, depth))


def constant(value: float) -> Expression:
    return make("constant", detail=float(value).hex())


ZERO = constant(0)
