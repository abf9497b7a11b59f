"""Attention in plain JAX, a head at a time and tile by tile.

With small tiles this is the interpreter's kernel, which visits and skips them as Hopper's does. With one tile
for a whole head it is XLA's reference.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._backends import softmax
from jaxgemm._core import masks
from jaxgemm._core.attention import (
    KEY_INDEX,
    KEYS,
    QUERIES,
    QUERY_INDEX,
    VALUE_WIDTH,
    WIDTH,
    Attention,
    Labels,
)
from jaxgemm._core.layout import round_up

_MOST_SCORES = 1 << 26  # in the heads that are taken at once


def attend(problem: Attention, tile: Sequence[int], *arguments: jax.Array) -> Sequence[jax.Array]:
    arrays, (rows, keys) = problem.named(arguments), map(min, tile, problem.sizes)
    arrays |= softmax.row_terms(problem, arrays) if problem.d_out else {}
    visits = masks.visits(problem, arrays, QUERIES, (rows, keys), skips="d_bias" not in problem.wanted)

    def of_head(number: jax.Array) -> dict[str, jax.Array]:
        place = dict(zip(problem.batch, jnp.unravel_index(number, problem.shape(problem.batch)), strict=True))
        head = _Head(problem, (rows, keys), place, arrays)
        table = jnp.asarray(visits.table)[tuple(place[label] for label in visits.labels)]
        return head.backward(table) if problem.d_out else head.forward(table)

    # With several tiles, `vmap` would make every head's loops as long as the longest.
    at_once = max(1, _MOST_SCORES // (rows * keys)) if (rows, keys) == problem.sizes[:2] else None
    found = lax.map(of_head, jnp.arange(problem.size(problem.batch), dtype="int32"), batch_size=at_once)

    def result(name: str, labels: Labels) -> jax.Array:
        own = _axes(name, labels)
        x = found[name][:, *map(slice, problem.shape(own))].reshape(problem.shape(problem.batch + own))
        return masks.summed(x, problem.batch + own, labels)

    return [result(name, x.labels).astype(x.dtype) for name, x in problem.wanted.items()]


def _axes(name: Any, labels: Labels) -> Labels:
    """Of a head's part of an array."""
    if name in ("top", "total", "sink"):
        return (QUERIES,)
    is_wide = WIDTH in labels or VALUE_WIDTH in labels
    return (KEYS if KEYS in labels else QUERIES, labels[-1]) if is_wide else (QUERIES, KEYS)


class _Head:
    def __init__(
        self,
        problem: Attention,
        tile: tuple[int, int],
        place: Mapping[int, Any],
        arrays: Mapping[Any, jax.Array],
    ) -> None:
        def own(name: Any, x: jax.Array) -> jax.Array:
            labels = problem.given.get(name, problem.rows).labels
            axes, x = _axes(name, labels), x[tuple(place.get(label, slice(None)) for label in labels)]
            x = jnp.broadcast_to(
                masks.aligned(x, tuple(i for i in labels if i not in place), axes), problem.shape(axes)
            )
            units = (tile[label] if label in (QUERIES, KEYS) else 1 for label in axes)
            return jnp.pad(x, [(0, round_up(n, unit) - n) for n, unit in zip(x.shape, units, strict=True)])

        self.problem, self.tile, self.arrays = (
            problem,
            tile,
            {name: own(name, x) for name, x in arrays.items()},
        )
        self.bounded = KEYS if problem.sizes[KEYS] % tile[KEYS] else None

    def forward(self, table: jax.Array) -> dict[str, jax.Array]:
        def visit(is_clear: bool, i: jax.Array, j: jax.Array, state: Any) -> Any:
            program, scale = softmax.forward_program(self.problem, is_clear, self.bounded)
            products = self._dot(self._lines("q", QUERIES, i), self._lines("k", KEYS, j).T)
            scores, weights = program.evaluate(products, self._inputs(i, j))
            powers, decay, statistics = softmax.step(scores, scale, state[1], lambda x: x[:, None])
            return state[0] * decay[:, None] + self._dot(
                powers * weights, self._lines("v", KEYS, j)
            ), statistics

        def of_tile(row: jax.Array) -> dict[str, jax.Array]:
            sums = jnp.zeros((self.tile[QUERIES], self.problem.sizes[VALUE_WIDTH]), "float32")
            sink = self._lines("sink", QUERIES, row[0]) if self.problem.sink else sums[:, 0] - jnp.inf
            sums, (top, total) = _visit_all(row, visit, (sums, softmax.start(sink)))
            return {
                "out": sums * softmax.normalizer(self.problem, total)[:, None],
                "top": top,
                "total": total,
            }

        return jax.tree.map(jnp.concatenate, lax.map(of_tile, table[table[:, 0].argsort()]))

    def backward(self, table: jax.Array) -> dict[str, jax.Array]:
        def visit(is_clear: bool, i: jax.Array, j: jax.Array, sums: Any) -> Any:
            q, d_out = (self._lines(x, QUERIES, i) for x in ("q", "d_out"))
            k, v = (self._lines(x, KEYS, j) for x in "kv")
            inputs = self._inputs(i, j) | {softmax.D_PROBABILITY: self._dot(d_out, v.T)}
            results = softmax.gradient_program(self.problem, is_clear, self.bounded).evaluate(
                self._dot(q, k.T), inputs
            )
            results = [jnp.where(inputs[QUERY_INDEX] < self.problem.sizes[QUERIES], x, 0) for x in results]
            top, left, zero = i * self.tile[QUERIES], j * self.tile[KEYS], jnp.int32(0)
            parts = {
                "d_q": lambda: (self._dot(results[1], k), (top, zero)),
                "d_k": lambda: (self._dot(results[1].T, q), (left, zero)),
                "d_v": lambda: (self._dot(results[0].T, d_out), (left, zero)),
                "d_bias": lambda: (results[2], (top, left)),
            }
            return {name: _added(x, *parts[name]()) for name, x in sums.items()}

        shapes = {f"d_{name}": self.arrays[name].shape for name in "qkv"}
        shapes["d_bias"] = len(self.arrays["q"]), len(self.arrays["k"])
        zeros = {name: jnp.zeros(shapes[name], "float32") for name in self.problem.wanted}
        return lax.scan(lambda sums, row: (_visit_all(row, visit, sums), None), zeros, table)[0]

    def _lines(self, name: Any, side: int, number: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(self.arrays[name], number * self.tile[side], self.tile[side])

    def _inputs(self, i: jax.Array, j: jax.Array) -> dict[int, jax.Array]:
        corner = i * self.tile[QUERIES], j * self.tile[KEYS]
        found = {
            name: lax.dynamic_slice(x, corner, self.tile)
            for name, x in self.arrays.items()
            if type(name) is int
        }
        return found | {
            x: corner[x] + lax.broadcasted_iota("int32", self.tile, x) for x in (QUERY_INDEX, KEY_INDEX)
        }

    def _dot(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """Widened again, since not every CPU has products of 16-bit types."""
        a, b = (x.astype(self.problem.dtype).astype("float32") for x in (a, b))
        return jnp.dot(a, b, precision=self.problem.precision)


def _visit_all(row: jax.Array, visit: Callable[..., Any], state: Any) -> Any:
    """For a row of `masks.Visits`."""
    if len(row) == 4:
        return visit(False, row[0], row[3], state)

    def step(is_clear: bool, number: jax.Array, state: Any) -> Any:
        return visit(is_clear, row[0], row[3 + number], state)

    state = lax.fori_loop(jnp.int32(0), row[1], functools.partial(step, False), state)
    return lax.fori_loop(row[1], row[2], functools.partial(step, True), state)


def _added(total: jax.Array, part: jax.Array, corner: Sequence[jax.Array]) -> jax.Array:
    return lax.dynamic_update_slice(total, lax.dynamic_slice(total, corner, part.shape) + part, corner)
