"""Chooses how to split an operation, given how its operands lie and how its results are wanted.

It takes the place of XLA's own choice for a product, and so follows it where that is plain: a mesh axis that
splits one label in an operand and in a result goes on doing so, as does one that splits a sum in both
factors and no result. The other axes go where the fewest bytes move.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.sharding import NamedSharding

from jaxgemm._ops.labels import Labels
from jaxgemm._ops.sharding import MeshAxes, Scatter, Split, splits_of


class Placed(NamedTuple):
    name: str  # for people
    labels: Labels
    axes: Mapping[int, MeshAxes]
    nbytes: int

    @classmethod
    def of(cls, name: str, labels: Labels, like: Any, sharding: NamedSharding) -> "Placed":
        return cls(
            name, labels, dict(splits_of(sharding, labels)), math.prod(like.shape) * like.dtype.itemsize
        )

    def label_on(self, axis: Any) -> int | None:
        return next((label for label, axes in self.axes.items() if axis in axes), None)


class Move(NamedTuple):
    nbytes: float  # that a device receives
    text: str


@dataclass
class Placement:
    mesh: Any
    operands: Sequence[Placed]
    addends: Sequence[Placed]  # which are read only after any sum across devices
    results: Sequence[Placed]
    fits: Callable[[int, int], bool]  # whether a label can be split into so many parts
    scatters: Callable[[int, int], bool] = lambda label, parts: False  # and a sum along it

    def cheapest(self) -> Split:
        """Of those that move equally much, the one that leaves each device the least work."""

        def cost(split: Split) -> tuple[float, int]:
            return sum(x.nbytes for x in self.moves(split)), -self._parts(*split.axes.values())

        groups: dict[tuple[int | None, ...], list[Any]] = {}  # of mesh axes that every array treats alike
        for axis in (x for x in self.mesh.axis_names if self.mesh.shape[x] > 1):
            groups.setdefault(tuple(x.label_on(axis) for x in self._arrays), []).append(axis)
        choices = itertools.product(*map(self._choices, groups.values()))
        splits = (self._split([*zip(groups.values(), labels, strict=True)]) for labels in choices)
        return min(
            (x for x in splits if all(self.fits(i, x.parts(i)) for i in x.axes)),
            key=cost,
            default=Split(self.mesh, {}),
        )

    @property
    def _arrays(self) -> list[Placed]:
        return [*self.results, *sorted(self.operands, key=lambda x: -x.nbytes), *self.addends]

    def _parts(self, *axes: MeshAxes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in itertools.chain(*axes))

    def _choices(self, axes: Sequence[Any]) -> list[int | None]:
        def claims(arrays: Sequence[Placed]) -> list[int | None]:
            labels = dict.fromkeys(x.label_on(axes[0]) for x in arrays)
            return [x for x in labels if x is not None and self.fits(x, self._parts(tuple(axes)))]

        if kept := [x for x in claims(self.results) if x in claims(self.operands)]:
            return kept
        shared = {x.label_on(axes[0]) for x in self.operands[:2]}
        if len(shared) == 1 and not claims(self.results) and (own := claims(self.operands[:2])):
            return own
        return [*claims(self._arrays), None]

    def _split(self, choices: Sequence[tuple[Sequence[Any], int | None]]) -> Split:
        """A label's axes are in the order in which the arrays have them."""
        chosen = {axis: label for axes, label in choices for axis in axes if label is not None}
        axes: dict[int, MeshAxes] = {}
        for label in dict.fromkeys(chosen.values()):
            claims = sorted((x.axes.get(label, ()) for x in self._arrays), key=len, reverse=True)
            axes[label] = tuple(x for x in dict.fromkeys(itertools.chain(*claims)) if chosen.get(x) == label)
        result, scattered = self.results[0], list[Scatter]()
        for label, wanted in result.axes.items():
            own = tuple(x for x in wanted if x in chosen and chosen[x] not in result.labels)
            if own and self.scatters(label, self._parts(axes.get(label, ()), own)):
                scattered.append(Scatter(label, own, self._parts(own)))
        return Split(self.mesh, axes, tuple(scattered))

    def moves(self, split: Split) -> Iterator[Move]:
        after = split.after_sum
        for arrays, own in (self.operands, split), (self.addends, after):
            yield from (move for x in arrays for move in self._moved(x, x.axes, own.axes))
        for x in self.results:
            summed = [axis for label, axes in split.axes.items() if label not in x.labels for axis in axes]
            if (parts := self._parts(tuple(summed))) > 1:
                part = x.nbytes / math.prod(map(split.parts, x.labels)) * (1 - 1 / parts)
                kind, times = (
                    ("a reduce-scatter", 1)
                    if sum(len(y.axes) for y in split.scattered) == len(summed)
                    else ("an all-reduce", 2)
                )
                yield Move(times * part, f"{kind} of {x.name} over {_spelled(summed)}")
            yield from self._moved(x, after.axes, x.axes)

    def _moved(self, x: Placed, old: Mapping[int, MeshAxes], new: Mapping[int, MeshAxes]) -> Iterator[Move]:
        pairs = [(old.get(label, ()), new.get(label, ())) for label in x.labels]
        if lost := [
            axis for before, after in pairs for i, axis in enumerate(before) if after[i : i + 1] != (axis,)
        ]:
            nbytes = (
                x.nbytes / self._parts(*(after for _, after in pairs)) * (1 - 1 / self._parts(tuple(lost)))
            )
            is_gathered = not any(axis in after for axis in lost for _, after in pairs)
            yield Move(
                nbytes,
                f"{'an all-gather' if is_gathered else 'an exchange'} of {x.name} over {_spelled(lost)}",
            )


def _spelled(axes: Sequence[Any]) -> str:
    """`partitioning.py` puts a slash and a number after the name of each part of an axis."""
    return " and ".join(dict.fromkeys(repr(re.sub(r"/\d+$", "", str(x))) for x in axes))
