"""Where each head's parts of attention's arrays lie, and the order in which blocks take their tiles."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxgemm._backends.hopper.chip import Chip
from jaxgemm._backends.hopper.geometry import aligned_row
from jaxgemm._backends.hopper.inline.mosaic import Ref
from jaxgemm._backends.hopper.kernels.epilogue import pad_last
from jaxgemm._backends.hopper.kernels.launch import GRID_AXIS, divide
from jaxgemm._backends.hopper.sweep import Strips, Sweep
from jaxgemm._core.attention import KEYS, QUERIES, VALUE_WIDTH, Attention, Labels
from jaxgemm._core.layout import ceil_div, round_up
from jaxgemm._core.masks import aligned, summed
from jaxgemm._core.problem import F32

_SHARE_OF_L2 = 0.4  # for the streamed arrays of the heads that are in work together


class Head(NamedTuple):
    problem: Attention
    place: Mapping[int, jax.Array]  # its index along each label

    def flat(self, labels: Labels) -> jax.Array:
        """Along those that belong to the batch, as one axis."""
        flat = jnp.int32(0)
        for label in (x for x in labels if x in self.place):
            flat = flat * self.problem.sizes[label] + self.place[label]
        return flat

    def matrix(self, gmem: Ref, labels: Labels, corner: Sequence[Any], shape: Sequence[int]) -> Ref:
        """In an array of `_shape`. Pallas lets a window overhang only if its corner is dynamic."""
        before, after = _around_rows(labels)
        rows, cols = (pl.ds(lax.add(jnp.int32(0), x), size) for x, size in zip(corner, shape, strict=True))
        return gmem.at[self.flat(before), rows, self.flat(after), cols]


def _around_rows(labels: Labels) -> tuple[Labels, Labels]:
    rows = next(i for i, x in enumerate(labels) if x <= VALUE_WIDTH)
    return labels[:rows], labels[rows + 1 : -1]


def _shape(problem: Attention, labels: Labels, itemsize: int) -> tuple[int, ...]:
    """With one axis for the labels before the rows, and one for those after. So no array is rearranged."""
    before, after = _around_rows(labels)
    rows, cols = problem.shape((labels[len(before)], labels[-1]))
    return problem.size(before), rows, problem.size(after), aligned_row(cols, itemsize)


def name_of(key: Any) -> Any:
    """Of the array behind a `Strips`, or behind a name."""
    return key.name if isinstance(key, Strips) else key


def labels_of(sweep: Sweep, key: Any) -> Labels:
    """As the kernel reads it."""
    labels = (sweep.arrays.get(key) or sweep.problem.given[name_of(key)]).labels
    if isinstance(key, Strips) and key.is_transposed:
        return (
            *(x for x in labels if x in sweep.problem.batch),
            labels[-1],
            KEYS if KEYS in labels else QUERIES,
        )
    return labels


def operand(sweep: Sweep, key: Any, x: jax.Array) -> jax.Array:
    problem, labels = sweep.problem, labels_of(sweep, key)
    if isinstance(key, Strips):  # wgmma would truncate f32
        x = lax.reduce_precision(x.astype(F32), 8, 10) if problem.dtype == F32 else x.astype(problem.dtype)
    x = x.astype(sweep.arrays[key].dtype) if key in sweep.arrays else x
    x = jnp.broadcast_to(
        aligned(x, problem.given.get(name_of(key), problem.rows).labels, labels), problem.shape(labels)
    )
    if (
        isinstance(key, Strips) and key.is_transposed
    ):  # its registers hold the even places of each eight first
        x = pad_last(x, round_up(x.shape[-1], 8))
        return x.reshape(-1, 4, 2).mT.reshape(-1, x.shape[-2], 1, x.shape[-1])
    if key in sweep.scalars:
        return x.reshape(-1)
    if key in sweep.arrays and labels[-2:] != (QUERIES, KEYS):  # a vector, in whole tiles
        return pad_last(x.reshape(-1, x.shape[-1]), round_up(x.shape[-1], sweep.tile[labels[-1]]))
    *shape, cols = _shape(problem, labels, x.dtype.itemsize)
    return pad_last(x.reshape(*shape, -1), cols)


def result_types(sweep: Sweep) -> dict[str, jax.ShapeDtypeStruct]:
    problem, stored = sweep.problem, {x: sweep.stored(x) for x in sweep.results}
    types = {x: jax.ShapeDtypeStruct(_shape(problem, y, z.itemsize), z) for x, (y, z) in stored.items()}
    rows = problem.size(problem.batch), round_up(problem.sizes[QUERIES], sweep.lines)
    return types | {x: jax.ShapeDtypeStruct(rows, F32) for x in ("top", "total") if x in problem.wanted}


def result(sweep: Sweep, name: str, x: jax.Array) -> jax.Array:
    """As the problem wants it. Heads that share an array have each stored their part of its gradient."""
    problem, wanted = sweep.problem, sweep.problem.wanted[name].labels
    labels = sweep.stored(name).labels if name in sweep.results else wanted
    return summed(x[..., : problem.sizes[labels[-1]]].reshape(problem.shape(labels)), labels, wanted)


class Item(NamedTuple):
    """One tile of one head, with its row of `masks.Visits`."""

    head: Head
    table: Ref
    row: jax.Array
    tile: jax.Array
    altered: jax.Array
    visits: jax.Array

    def visited(self, number: Any) -> jax.Array:
        return self.table[self.row, 3 + number]


class Schedule:
    """The heads go in sections that fit in L2, and a section's tiles by the length of their rows.

    Every other section, and every other wave of blocks, runs backwards. So all blocks get about the same
    work, and the shortest rows come last.
    """

    def __init__(self, sweep: Sweep, table_labels: Labels, chip: Chip) -> None:
        self.problem, self.table_labels = (problem := sweep.problem), table_labels
        # Heads that share a matrix are neighbours.
        matrices = [x.labels for x in sweep.arrays.values() if x.labels[-2:] == (QUERIES, KEYS)]
        self.order = sorted(problem.batch, key=lambda label: not any(label in x for x in matrices))
        heads, self.tiles = problem.size(problem.batch), ceil_div(problem.sizes[sweep.side], sweep.lines)
        width = sum(x.width for x in sweep.streamed) * problem.dtype.itemsize
        most = max(1, int(_SHARE_OF_L2 * chip.l2_bytes / (width * problem.sizes[sweep.other])))
        self.section = max(x for x in range(1, min(most, heads) + 1) if heads % x == 0)
        self.items = heads * self.tiles
        self.blocks = min(self.items, chip.cores * sweep.residents)

    def for_each(self, table: Ref, work: Callable[[Item, jax.Array], jax.Array]) -> jax.Array:
        """`work` takes and gives the next stage of the rings."""
        block, (full_waves, rest) = lax.axis_index(GRID_AXIS), divmod(self.items, self.blocks)

        def position(wave: Any) -> jax.Array:
            return jnp.where(wave & 1 == 0, block, self.blocks - 1 - block)

        def of_wave(wave: jax.Array, stage: jax.Array) -> jax.Array:
            section, within = divide(wave * self.blocks + position(wave), self.section * self.tiles)
            rank, number = divide(within, self.section)
            is_backwards = (self.items // self.tiles // self.section - section) & 1 == 0
            head = self._head(section * self.section + number)
            row = head.flat(self.table_labels) * self.tiles + jnp.where(
                is_backwards, self.tiles - 1 - rank, rank
            )
            return work(Item(head, table, row, *(table[row, i] for i in range(3))), stage)

        waves = jnp.where(position(jnp.int32(full_waves)) < rest, full_waves + 1, full_waves)
        return lax.fori_loop(0, waves, of_wave, jnp.int32(0))

    def _head(self, number: jax.Array) -> Head:
        place = {}
        for label in reversed(self.order):
            number, place[label] = divide(number, self.problem.sizes[label])
        return Head(self.problem, place)
