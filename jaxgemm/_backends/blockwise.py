"""Attention in plain JAX, a head at a time and tile by tile.

With small tiles this is the interpreter's kernel, which visits and skips them as Hopper's does. With one tile
for a whole head it is XLA's reference.
"""

import functools
from collections.abc import Sequence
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


def attend(problem: Attention, tile: tuple[int, int], *arguments: jax.Array) -> Sequence[jax.Array]:
    tile, arrays = (
        (min(tile[0], problem.sizes[QUERIES]), min(tile[1], problem.sizes[KEYS])),
        problem.named(arguments),
    )
    visits = masks.visits(problem, arrays, QUERIES, tile, skips="d_bias" not in problem.wanted)
    terms = jnp.stack([*softmax.row_terms(problem, arrays).values()], -2) if problem.d_out else None

    def of_head(number: jax.Array) -> dict[str, jax.Array]:
        place = dict(zip(problem.batch, jnp.unravel_index(number, problem.shape(problem.batch)), strict=True))
        head = _Head(
            problem, tile, {name: _matrix(problem, tile, place, name, x) for name, x in arrays.items()}
        )
        table = jnp.asarray(visits.table)[tuple(place[label] for label in visits.labels)]
        if terms is None:
            return head.forward(table)
        return head.backward(table, _padded(terms[tuple(place.values())].T, (tile[QUERIES], 1)))

    heads, at_once = problem.size(problem.batch), _MOST_SCORES // problem.size((QUERIES, KEYS))
    is_one_tile = tile == problem.sizes[:2]  # `vmap` would run both sides of a branch
    found = lax.map(
        of_head, jnp.arange(heads, dtype="int32"), batch_size=max(at_once, 1) if is_one_tile else None
    )
    results = []
    for name, (labels, dtype) in problem.wanted.items():
        own = _axes(name, labels)
        x = found[name][:, *(slice(problem.sizes[label]) for label in own)].reshape(
            problem.shape(problem.batch + own)
        )
        x = x.sum([axis for axis, label in enumerate(problem.batch + own) if label not in labels])
        results.append(
            masks.aligned(x, tuple(i for i in problem.batch + own if i in labels), labels).astype(dtype)
        )
    return results


def _axes(name: Any, labels: Labels) -> Labels:
    """Of a head's part of an array."""
    if name in ("top", "total", "sink"):
        return (QUERIES,)
    is_wide = WIDTH in labels or VALUE_WIDTH in labels
    return (KEYS if KEYS in labels else QUERIES, labels[-1]) if is_wide else (QUERIES, KEYS)


def _matrix(problem: Attention, tile: tuple[int, int], place: Any, name: Any, x: jax.Array) -> jax.Array:
    labels = problem.given[name].labels
    axes, x = _axes(name, labels), x[tuple(place.get(label, slice(None)) for label in labels)]
    x = jnp.broadcast_to(
        masks.aligned(x, tuple(i for i in labels if i not in place), axes), problem.shape(axes)
    )
    return _padded(x, [dict(enumerate(tile)).get(label, 1) for label in axes])


def _padded(x: jax.Array, multiples: Sequence[int]) -> jax.Array:
    return jnp.pad(
        x, [(0, round_up(size, unit) - size) for size, unit in zip(x.shape, multiples, strict=True)]
    )


class _Head:
    def __init__(self, problem: Attention, tile: tuple[int, int], arrays: dict[Any, jax.Array]) -> None:
        self.problem, self.tile, self.arrays = problem, tile, arrays
        self.bounded = KEYS if problem.sizes[KEYS] % tile[KEYS] else None

    def forward(self, table: jax.Array) -> dict[str, jax.Array]:
        def visit(is_clear: bool, i: jax.Array, j: jax.Array, state: Any) -> Any:
            program, scale = softmax.forward_program(self.problem, is_clear, self.bounded)
            products = self._dot(self._lines("q", QUERIES, i), self._lines("k", KEYS, j).T)
            scores, weights = program.evaluate(products, self._inputs(i, j))
            exponentials, decay, *statistics = softmax.step(scores, scale, *state[1:], lambda x: x[:, None])
            return state[0] * decay[:, None] + self._dot(
                exponentials * weights, self._lines("v", KEYS, j)
            ), *statistics

        def of_tile(row: jax.Array) -> dict[str, jax.Array]:
            sums = jnp.zeros((self.tile[QUERIES], self.problem.sizes[VALUE_WIDTH]), "float32")
            sink = self._lines("sink", QUERIES, row[0]) if self.problem.sink else sums[:, 0] - jnp.inf
            sums, top, total = self._visit_all(row, visit, (sums, *softmax.start(sink.astype("float32"))))
            return {
                "out": sums * softmax.normalizer(self.problem, total)[:, None],
                "top": top,
                "total": total,
            }

        return {
            name: x.reshape(-1, *x.shape[2:])
            for name, x in lax.map(of_tile, table[table[:, 0].argsort()]).items()
        }

    def backward(self, table: jax.Array, terms: jax.Array) -> dict[str, jax.Array]:
        def visit(is_clear: bool, i: jax.Array, j: jax.Array, sums: Any) -> Any:
            q, d_out, k, v = (
                self._lines(*x) for x in (("q", 0, i), ("d_out", 0, i), ("k", 1, j), ("v", 1, j))
            )
            top, left = i * self.tile[QUERIES], j * self.tile[KEYS]
            inputs = self._inputs(i, j) | {softmax.D_PROBABILITY: self._dot(d_out, v.T)}
            inputs |= zip(
                softmax.ROW_TERMS, lax.dynamic_slice_in_dim(terms, top, len(q)).T[..., None], strict=True
            )
            program = softmax.gradient_program(self.problem, is_clear, self.bounded)
            is_real = inputs[QUERY_INDEX] < self.problem.sizes[QUERIES]
            weighted, d_products, *d_bias = (
                jnp.where(is_real, x, 0) for x in program.evaluate(self._dot(q, k.T), inputs)
            )
            parts = {
                "d_q": (self._dot(d_products, k), (top, 0)),
                "d_k": (self._dot(d_products.T, q), (left, 0)),
                "d_v": (self._dot(weighted.T, d_out), (left, 0)),
                "d_bias": (d_bias and d_bias[0], (top, left)),
            }
            return {name: _added(x, *parts[name]) for name, x in sums.items()}

        shapes = {f"d_{name}": self.arrays[name].shape for name in "qkv"}
        shapes["d_bias"] = len(self.arrays["q"]), len(self.arrays["k"])
        zeros = {name: jnp.zeros(shapes[name], "float32") for name in self.problem.wanted}
        return lax.scan(lambda sums, row: (self._visit_all(row, visit, sums), None), zeros, table)[0]

    def _visit_all(self, row: jax.Array, visit: Any, state: Any) -> Any:
        if len(row) == 4:
            return visit(False, row[0], row[3], state)
        for is_clear, bounds in (False, (jnp.int32(0), row[1])), (True, (row[1], row[2])):
            state = lax.fori_loop(
                *bounds, functools.partial(lambda c, n, x: visit(c, row[0], row[3 + n], x), is_clear), state
            )
        return state

    def _lines(self, name: Any, side: int, number: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(self.arrays[name], number * self.tile[side], self.tile[side])

    def _inputs(self, i: jax.Array, j: jax.Array) -> dict[int, jax.Array]:
        corner = i * self.tile[QUERIES], j * self.tile[KEYS]
        found = {
            name: lax.dynamic_slice(x, corner, self.tile)
            for name, x in self.arrays.items()
            if isinstance(name, int)
        }
        return found | {
            x: corner[x] + lax.broadcasted_iota("int32", self.tile, x) for x in (QUERY_INDEX, KEY_INDEX)
        }

    def _dot(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """Widened again, since not every CPU has products of 16-bit types."""
        a, b = (x.astype(self.problem.dtype).astype("float32") for x in (a, b))
        return jnp.dot(a, b, precision=self.problem.precision)


def _added(total: jax.Array, part: jax.Array, corner: Any) -> jax.Array:
    corner = [*map(jnp.int32, corner)]
    return lax.dynamic_update_slice(total, lax.dynamic_slice(total, corner, part.shape) + part, corner)
