"""Gives the atoms of a match the operation's labels, and moves arrays between the model's axes and those."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._core.attention import (
    FEW_QUERIES,
    KEY_INDEX,
    KEYS,
    QUERIES,
    QUERY_INDEX,
    VALUE_WIDTH,
    Labels,
    Tensor,
)
from jaxgemm._core.problem import F32, INT32
from jaxgemm._core.program import Builder
from jaxgemm._ir.axes import Axis, atoms
from jaxgemm._ir.formulas import Index, Leaf
from jaxgemm._ir.nodes import Value
from jaxgemm._ops import sharding
from jaxgemm._passes.attention.exits import NotFused
from jaxgemm._passes.attention.matching import Match

_LEAST_KEYS = 4  # for each of a few queries
Arrays = Mapping[Value, jax.Array]


class Labelling:
    def __init__(self, match: Match, inputs: Sequence[int], results: Iterable[Sequence[Axis]]) -> None:
        """`inputs` are the formulas that the program reads, and `results` the atoms of the exits."""
        self.match, self.formulas, self.aval = match, match.formulas, match.lifter.start.aval
        self._mesh_axes = self._find_mesh_axes()
        of_q, of_k = self.atoms(match.q), self.atoms(match.k)
        queries = self._longest_run([of_q, *map(self.atoms, inputs), *results])
        keys = [x for x in of_k if x in match.keys]
        batch = (x for x in dict.fromkeys(of_q + match.lifter.atoms) if x in match.atoms - {*queries, *keys})
        self.groups = [queries, keys, match.width, match.value_width, *([x] for x in batch)]  # by label
        self.sizes, self.rows = (
            tuple(map(_size, self.groups)),
            (*range(VALUE_WIDTH + 1, len(self.groups)), QUERIES),
        )
        if queries and queries[0] in self._mesh_axes and QUERY_INDEX in map(self.index, inputs):
            raise NotFused("the mesh splits its queries, and its mask counts them")

    def _find_mesh_axes(self) -> dict[Axis, Any]:
        found, placed = {}, self.aval.sharding
        for axis, names in zip(self.formulas.start, placed.spec, strict=False):
            if names and (own := atoms([axis])):
                parts = math.prod(placed.mesh.shape[name] for name in jax.tree.leaves(names))
                if own[0] in self.match.keys or own[0].size % parts:
                    raise NotFused("the mesh splits its keys, or the heads that share them")
                found[own[0]] = names
        return found

    def _longest_run(self, orders: Sequence[Sequence[Axis]]) -> list[Axis]:
        """Of atoms that only q has, and that lie together in all these arrays, of which q is the first.

        If they are few, all: heads then share each tile of keys, which is worth a copy of q.
        """
        match, runs = self.match, list[list[Axis]]()
        own = [x for x in orders[0] if x in match.atoms - {*self.atoms(match.k), *self.atoms(match.v)}]
        if (
            _size(own) <= FEW_QUERIES
            and _size(match.keys) >= _LEAST_KEYS * _size(own)
            and not self._mesh_axes
        ):
            return own
        for x in own:
            pair = (runs[-1][-1], x) if runs and not self._mesh_axes else None
            if pair and all(pair in itertools.pairwise(y) for y in orders if {*pair} & {*y}):
                runs[-1].append(x)
            else:
                runs.append([x])
        return max(runs, key=_size, default=[])

    def atoms(self, position: int) -> list[Axis]:
        if isinstance(source := self.formulas.source_at(position), Leaf | Index):
            return atoms(source.axes)
        return [x for x in self.match.lifter.atoms if x in self.formulas.atoms(position)]

    def index(self, position: int) -> int | None:
        """If that formula counts the queries or the keys: the program's input for it."""
        is_index = isinstance(self.formulas.source_at(position), Index)
        sides = (QUERY_INDEX, QUERIES), (KEY_INDEX, KEYS)
        return next(
            (x for x, label in sides if is_index and self.atoms(position) == self.groups[label]), None
        )

    def labels(self, order: Sequence[Axis], needed: Sequence[int] = ()) -> Labels:
        """Of an array with these atoms, in their order. A width must be `needed`, and so comes last."""
        own = {x: label for label in (*self.rows, KEYS) for x in self.groups[label]}
        return (*dict.fromkeys([*(own[x] for x in order if x in own), *needed]),)

    def aval_of(self, x: Tensor) -> Any:
        groups = [self.groups[label] for label in x.labels]
        return self.aval.update(shape=(*map(_size, groups),), dtype=x.dtype, sharding=self._placed(groups))

    # Moves.

    def array(self, position: int, like: Tensor, arrays: Arrays) -> jax.Array:
        """The value of a formula that reads no product."""
        source, groups = self.formulas.source_at(position), [self.groups[label] for label in like.labels]
        if isinstance(source, Leaf | Index):
            own = self.atoms(position)
            x = jnp.asarray(arrays[source.value]) if isinstance(source, Leaf) else lax.iota(INT32, _size(own))
            return self._regrouped(self._reshaped(x.astype(like.dtype), [[y] for y in own]), own, groups)
        builder, inputs = Builder(), self.formulas.of_kind(Leaf | Index, self.formulas.inputs_of(position))
        program = builder.finish(
            self.formulas.substituted(position, {i: builder.input(i) for i, _ in inputs}, builder)
        )
        given = {i: self.array(i, like._replace(dtype=getattr(x, "dtype", INT32)), arrays) for i, x in inputs}
        zeros = jnp.zeros([*map(_size, groups)], F32, out_sharding=self._explicit(groups))
        return program.evaluate(zeros, given)[0]

    def restored(self, x: jax.Array, labels: Labels, kept: Sequence[Axis], axes: Sequence[Axis]) -> jax.Array:
        """Summed along its atoms that are not `kept`, and then with these axes."""
        own = [y for label in labels for y in self.groups[label]]
        x, summed = self._reshaped(x, [[y] for y in own]), [i for i, y in enumerate(own) if y not in kept]
        x = x.sum(summed, F32) if summed else x
        return self._regrouped(x, [y for y in own if y in kept], [atoms([axis]) for axis in axes])

    def _regrouped(self, x: jax.Array, own: Sequence[Axis], groups: Sequence[Sequence[Axis]]) -> jax.Array:
        """From one axis for each of its atoms. It is broadcast along any others."""
        target = [y for group in groups for y in group]
        places = sorted(map(target.index, own))
        x, shape = x.transpose([own.index(target[i]) for i in places]), [y.size for y in target]
        spread = lax.broadcast_in_dim(x, shape, places, out_sharding=self._explicit([[y] for y in target]))
        return self._reshaped(spread, groups)

    def _reshaped(self, x: jax.Array, groups: Sequence[Sequence[Axis]]) -> jax.Array:
        return lax.reshape(x, [*map(_size, groups)], out_sharding=self._explicit(groups))

    def _placed(self, groups: Sequence[Sequence[Axis]]) -> Any:
        return self.aval.sharding.update(
            spec=jax.P(*(self._mesh_axes.get(x[0]) if x else None for x in groups))
        )

    def _explicit(self, groups: Sequence[Sequence[Axis]]) -> Any:
        return sharding.explicit(self.aval) and self._placed(groups)


def _size(group: Iterable[Axis]) -> int:
    return math.prod(x.size for x in group)
