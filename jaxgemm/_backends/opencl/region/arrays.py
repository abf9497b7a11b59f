"""Arrays that are formulas, and the moves that keep them so."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxgemm._backends.opencl.region.expressions import ZERO, Expression, Index, Place, make
from jaxgemm._core.blocks import Shape, runs
from jaxgemm._core.problem import Patches


def dense_index(shape: Shape, order: Sequence[int]) -> Index:
    """Of an array whose axes are stored in `order`, outermost first."""
    long = [axis for axis in order if shape[axis] > 1]
    return Index.of({axis: math.prod(shape[x] for x in long[i + 1 :]) for i, axis in enumerate(long)})


@dataclass(frozen=True)
class Array:
    element: Expression
    shape: Shape
    dtype: np.dtype

    @classmethod
    def in_buffer(
        cls, name: str, shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None
    ) -> "Array":
        index = dense_index(shape, range(len(shape)) if order is None else order)
        return cls(make("load", detail=Place(name, dtype, index)), shape, dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def place(self) -> Place | None:
        """If it only reads memory of its own type."""
        x = self.element
        return x.detail if x.op == "load" and not x.guards and x.detail.dtype == self.dtype else None

    @property
    def buffer(self) -> str | None:
        """The one that starts with this array, in row-major order."""
        place = self.place
        return place.buffer if place and place.at == dense_index(self.shape, range(len(self.shape))) else None

    @property
    def natural_order(self) -> list[int]:
        """The order of axes in which what it reads is stored. So a layout carries on through transposes."""
        index, axes = self.element.main_index, range(len(self.shape))
        if all(index.stride(axis) or self.shape[axis] == 1 for axis in axes):
            return sorted(axes, key=lambda axis: -abs(index.stride(axis)))
        return list(axes)

    def moved(self, shape: Shape, indices: Mapping[int, Index]) -> "Array":
        """`indices` give each present axis in terms of the new ones. One that is left out is at 0."""
        single = {axis: Index() for axis, size in enumerate(shape) if size == 1}
        own = {axis: indices.get(axis, Index()).substitute(single) for axis in range(len(self.shape))}
        return replace(self, element=self.element.substitute(own), shape=tuple(shape))

    def broadcast(self, shape: Shape, axes: Sequence[int]) -> "Array":
        return self.moved(shape, {axis: Index.of({to: 1}) for axis, to in enumerate(axes)})

    def transpose(self, order: Sequence[int]) -> "Array":
        return self.broadcast(tuple(self.shape[axis] for axis in order), np.argsort(order).tolist())

    def slice(self, starts: Sequence[int], steps: Sequence[int], shape: Shape) -> "Array":
        sides = enumerate(zip(starts, steps, strict=True))
        return self.moved(shape, {axis: Index.of({axis: int(step)}, int(i)) for axis, (i, step) in sides})

    def reshape(self, shape: Shape) -> "Array | None":
        """None if axes that it merges do not lie one after the other."""
        indices = {}
        for before, after in runs(self.shape, shape):
            pairs = itertools.pairwise(before)
            if not all(self.element.can_merge(outer, inner, self.shape[inner]) for outer, inner in pairs):
                return None
            indices[before[-1]] = dense_index(shape, after)
        return self.moved(shape, indices)

    def pad(self, axis: int, before: int, size: int, fill: Expression) -> "Array":
        """To `size` along the axis. `before` may be negative, and so may what is left for the other end."""
        element = self.element.substitute({axis: Index.of({axis: 1}, -before)})
        if before > 0 or size - before > self.shape[axis]:
            element = element.guarded(axis, before, self.shape[axis], fill)
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return Array(element if size > 1 else element.substitute({axis: Index()}), shape, self.dtype)

    @classmethod
    def joined(cls, parts: Sequence["Array"], axis: int) -> "Array":
        size, start, result = sum(x.shape[axis] for x in parts), 0, Array(ZERO, (), parts[0].dtype)
        for x in parts:
            result, start = x.pad(axis, start, size, result.element), start + x.shape[axis]
        return result

    def as_patches(self, k: int) -> Patches | None:
        """As the rows of a matrix, each k long."""
        assert self.place is not None
        taps, rows, length = list[tuple[int, int]](), list[tuple[int, int]](), 1
        for axis, size in reversed(list(enumerate(self.shape))):
            own, stride = taps if length < k else rows, self.place.at.stride(axis)
            if stride < 0 or length < k < length * size:
                return None
            if own and stride == math.prod(own[-1]):
                own[-1] = own[-1][0] * size, own[-1][1]
            elif size > 1:
                own.append((size, stride))
            length *= size
        run = taps.pop(0)[0] if taps and taps[0][1] == 1 else 1
        return Patches(self.place.at.offset, run, tuple(rows or [(1, 0)]), tuple(taps or [(1, 0)]))

    def windows(self, sizes: Shape, strides: Shape, dilation: Shape) -> "Array":
        """Twice the axes: where a window is, then the place within it."""
        rank, sides = len(self.shape), zip(self.shape, sizes, strides, dilation, strict=True)
        counts = tuple((side - (size - 1) * gap - 1) // stride + 1 for side, size, stride, gap in sides)
        indices = {axis: Index.of({axis: strides[axis], rank + axis: dilation[axis]}) for axis in range(rank)}
        return self.moved((*counts, *sizes), indices)
