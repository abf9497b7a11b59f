"""Arm's packed layouts, which are one layout with different parameters."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


@dataclass(frozen=True)
class Layout:
    """How a matrix of `lines` (the rows of A, or the columns of B), each k long, is packed.

    The matrix is cut into zero-padded blocks of `block` lines by `k0`. One packed row holds `group`
    neighbouring blocks for the first k0 values of k, then the same blocks for the next k0, and so on.
    """

    block: int  # Arm's m0 or n0
    k0: int
    group: int = 1  # Arm's v0 or h0
    k_fastest: bool = False  # a block is `block` runs along k; otherwise it is k0 runs across the lines
    interleave: bool = False  # the blocks of a group alternate, run by run

    @classmethod
    def lhs(cls, m0: int, k0: int, v0: int, transpose: bool, interleave: bool) -> "Layout":
        return cls(m0, k0, v0, not transpose, bool(interleave))

    @classmethod
    def rhs(cls, n0: int, k0: int, h0: int, transpose: bool, interleave: bool) -> "Layout":
        return cls(n0, k0, h0, bool(transpose), bool(interleave))

    def packed_shape(self, lines: int, k: int) -> tuple[int, int]:
        lines_per_row = self.block * self.group
        return ceil_div(lines, lines_per_row), round_up(k, self.k0) * lines_per_row

    def blocked_shape(self, lines: int, k: int) -> tuple[int, ...]:
        """The padded matrix as (packed row, block of the group, line of the block, k block, k within it)."""
        return self.packed_shape(lines, k)[0], self.group, self.block, ceil_div(k, self.k0), self.k0

    @property
    def order(self) -> tuple[int, ...]:
        """The axes of `blocked_shape` in the order in which they are stored."""
        run, within_run = (2, 4) if self.k_fastest else (4, 2)
        return (0, 3, run, 1, within_run) if self.interleave else (0, 3, 1, run, within_run)

    def offset(self, line: Any, j: Any) -> Any:
        """Where element j of a k block goes, for a line of a packed row, among that k block's elements."""
        member, i = line // self.block, line % self.block
        run, runs, within, length = (
            (i, self.block, j, self.k0) if self.k_fastest else (j, self.k0, i, self.block)
        )
        return (run * self.group + member if self.interleave else member * runs + run) * length + within

    def pack(self, x: jax.Array, *, k_first: bool) -> jax.Array:
        """Packs `(..., lines, k)`, or `(..., k, lines)` if `k_first`."""
        x = x.mT if k_first else x
        *batch, lines, k = x.shape
        padding = [(0, 0)] * len(batch) + [(0, -lines % (self.block * self.group)), (0, -k % self.k0)]
        padded: Any = np.pad(x, padding) if isinstance(x, np.ndarray) else jnp.pad(x, padding)
        blocks = padded.reshape(*batch, *self.blocked_shape(lines, k))
        return _permute_last(blocks, self.order).reshape(*batch, *self.packed_shape(lines, k))

    def unpack(self, packed: jax.Array, lines: int, k: int, *, k_first: bool) -> jax.Array:
        """The inverse of `pack`."""
        batch = packed.shape[:-2]
        blocked = self.blocked_shape(lines, k)
        stored = packed.reshape(*batch, *(blocked[axis] for axis in self.order))
        blocks = _permute_last(stored, tuple(self.order.index(axis) for axis in range(5)))
        padded = blocks.reshape(*batch, round_up(lines, self.block * self.group), round_up(k, self.k0))
        x = padded[..., :lines, :k]
        return x.mT if k_first else x


@dataclass(frozen=True)
class Packing:
    """An array's last two axes hold a `(lines, k)` matrix in `layout`."""

    layout: Layout
    lines: int
    k: int

    @property
    def block_shape(self) -> tuple[int, int]:
        """The smallest piece of the matrix that is a rectangle in the packed array too."""
        return self.layout.block * self.layout.group, self.layout.k0

    def shard(self, line_parts: int, k_parts: int) -> "Packing":
        return Packing(self.layout, self.lines // line_parts, self.k // k_parts)

    def unpack(self, x: jax.Array) -> jax.Array:
        return self.layout.unpack(x, self.lines, self.k, k_first=False)


def _permute_last(x: jax.Array, order: tuple[int, ...]) -> jax.Array:
    lead = x.ndim - len(order)
    return x.transpose(*range(lead), *(lead + axis for axis in order))
