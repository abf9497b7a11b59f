"""Runs a grouped product on a window of its experts and rows at a time, so that copies of them stay small."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._core import groups, stacks
from jaxgemm._core.layout import ceil_div, round_up
from jaxgemm._ops.labels import GROUP, ROWS, Labels, Sizes, align, among, reorder, shape_of, without

# Of weights in one window. An estimate: copying so many should far outlast an iteration of the loop.
MOST_BYTES = 512 * 2**20
_ROW_UNIT = 128


def experts_in_window(experts: int, nbytes: int) -> int:
    """Of `experts` that take `nbytes` together. The windows are equally full."""
    return ceil_div(experts, ceil_div(experts, max(1, experts * MOST_BYTES // nbytes)))


@dataclass(frozen=True)
class Windows:
    """Each starts at the first row that is not done, and at that row's expert."""

    sizes: Sizes
    experts: int
    mapped: Labels  # along these the group sizes differ, and so does a window's first row

    @property
    def height(self) -> int:
        """Twice the mean, since a window that runs out of rows has copied some experts in vain."""
        rows = self.sizes[ROWS]
        return min(rows, round_up(ceil_div(2 * rows * self.experts, self.sizes[GROUP]), _ROW_UNIT))

    def labels(self, whole: Labels) -> Labels:
        """Of an operand's window."""
        return without(self.mapped, whole) + whole if ROWS in whole else whole

    def run(
        self,
        product: Callable[..., Sequence[jax.Array]],
        operands: Sequence[tuple[Any, Labels]],
        group_sizes: jax.Array,
        out: Labels,
        dtypes: Sequence[Any],
    ) -> list[jax.Array]:
        """`product` takes a window's group sizes, labelled `(*mapped, GROUP)`, and then its operands."""
        rows, last = self.sizes[ROWS], self.sizes[GROUP] - self.experts
        bounds = jnp.vectorize(lambda x: groups.bounds(x, rows), signature="(g)->(b)")(group_sizes)
        stored = self._rows_first(out)

        def step(state: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
            done, results = state
            first = jnp.minimum((bounds[..., 1:] <= done).sum(-1, dtype=jnp.int32).min(), last)
            edges = lax.dynamic_slice_in_dim(bounds, first, self.experts + 1, -1) - done
            own_rows = done.astype(jnp.uint32) + jnp.arange(self.height, dtype=jnp.uint32)
            windows = (self._cut(x, labels, first, own_rows) for x, labels in operands)
            parts = product(jnp.diff(jnp.clip(edges, 0, self.height)), *windows)
            # Rows of later experts are stored too, and overwritten when their window comes.
            index = self._index(stored, own_rows)
            results = [
                x.at[index].set(reorder(part, out, stored), mode="drop", unique_indices=True)
                for x, part in zip(results, parts, strict=True)
            ]
            valid = jnp.where(first == last, rows - done, edges[..., -1:])  # rows of no group come last
            return done + jnp.minimum(valid, self.height), results

        start = jnp.zeros_like(bounds[..., :1]), [jnp.zeros(shape_of(stored, self.sizes), x) for x in dtypes]
        _, results = lax.while_loop(lambda state: (state[0] < rows).any(), step, start)
        return [reorder(x, stored, out) for x in results]

    def _rows_first(self, labels: Labels) -> Labels:
        leading = among((*self.mapped, ROWS), labels)
        return leading + without(labels, leading)

    def _index(self, labels: Labels, rows: jax.Array) -> tuple[jax.Array, ...]:
        """Into an array whose rows come first."""
        along = (
            align(jnp.arange(self.sizes[label], dtype=rows.dtype), (label,), (*self.mapped, ROWS))
            for label in among(self.mapped, labels)
        )
        return (*along, rows)

    def _cut(self, x: Any, labels: Labels, first: jax.Array, rows: jax.Array) -> jax.Array:
        if GROUP in labels:
            return stacks.take_slice(x, first, self.experts, labels.index(GROUP))
        if ROWS not in labels:
            return stacks.take(x)
        whole = reorder(stacks.take(x), labels, self._rows_first(labels))
        window = whole.at[self._index(labels, rows)].get(mode="clip")
        return reorder(window, self._rows_first(self.labels(labels)), self.labels(labels))
