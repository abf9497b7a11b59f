"""Arranges a product of labelled axes as the batched matrix product that kernels compute."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax

from jaxgemm._core.blocks import BlockScaled, NeedsExpanding, Quantization, Shape, Values, reshaped_blocks
from jaxgemm._core.layout import Packing, round_up
from jaxgemm._core.weights import Origin
from jaxgemm._ops.labels import Labels, Sizes, among, reorder, shape_of, without
from jaxgemm._ops.sharding import Split

# A rough model that weighs a copy against matrices so thin that they waste a kernel's tiles.
_TILE = 64
_PRODUCTS_PER_COPY = 128  # multiply-adds in the time of copying one element
_COPIES_PER_LAUNCH = 1 << 18


class Factor(NamedTuple):
    """a or b."""

    labels: Labels
    packing: Packing | None = None
    # The rest is set only where no transformation can follow.
    quantization: Quantization | None = None
    origin: Origin | None = None  # these two are as in `Operand`
    is_slice: bool = False

    @property
    def entries(self) -> int:
        """How many arrays of scales and offsets it has."""
        return self.quantization.format.entries if self.quantization else 0

    def on_shard(self, split: Split) -> "Factor":
        parts = [*map(split.parts, self.labels)]
        return self._replace(
            packing=self.packing and self.packing.shard(*parts[-2:]),
            quantization=self.quantization and self.quantization.shard(parts),
            origin=None if any(label in split.axes for label in self.labels) else self.origin,
        )


@dataclass(frozen=True)
class Arrangement:
    """The labels that merge into each axis of the kernel's problem. Those of size 1 may be in none."""

    sizes: Sizes
    swapped: bool  # the kernel's a is the caller's b
    batch: tuple[Labels, ...]
    m: Labels
    n: Labels
    k: Labels
    copied: int = 0  # elements that XLA has to move to make the arrays fit

    def size(self, group: Labels) -> int:
        return math.prod(shape_of(group, self.sizes))

    def shape(self, labels: Labels, groups: Sequence[Labels]) -> Shape:
        """The size of each group in an array with `labels`: 1 where the array is shared."""
        return tuple(self.size(among(group, labels)) for group in groups)

    def matrix_groups(self, labels: Labels, lines: Labels, k_first: bool) -> tuple[bool, tuple[Labels, ...]]:
        """Whether to read a factor transposed, and its groups as it is then stored."""
        usual = (*self.batch, *((self.k, lines) if k_first else (lines, self.k)))
        other_way = (*self.batch, usual[-1], usual[-2])
        if self.is_in_order(labels, usual):
            return False, usual
        # If it has to be copied anyway, keeping its last axis last makes that a copy of whole rows.
        transposed = self.is_in_order(labels, other_way) or self._real(labels)[-1] in other_way[-1]
        return transposed, other_way if transposed else usual

    @property
    def result_groups(self) -> tuple[Labels, ...]:
        return (*self.batch, self.m, self.n)

    def is_in_order(self, labels: Labels, groups: Sequence[Labels]) -> bool:
        return self._real(labels) == self._real(among(itertools.chain(*groups), labels))

    def reads_packed(self, factor: Factor, lines: Labels) -> bool:
        return factor.packing is not None and (lines, self.k) == (factor.labels[-2:-1], factor.labels[-1:])

    def merge(self, x: jax.Array, labels: Labels, groups: Sequence[Labels]) -> jax.Array:
        if not self.is_in_order(labels, groups):
            order = among(itertools.chain(*groups), labels)
            x = reorder(x, labels, (*without(labels, order), *order))
        return x.reshape(self.shape(labels, groups))

    def merge_quantized(self, x: BlockScaled, labels: Labels, groups: Sequence[Labels]) -> list[jax.Array]:
        """Its arrays, with a scale for each matrix of the batch."""
        shape, order = self.shape(labels, groups), among(itertools.chain(*groups), labels)
        x = x.transpose([labels.index(label) for label in (*without(labels, order), *order)])
        try:
            values = x.values.reshape(shape).in_order()
        except NeedsExpanding:  # it is copied, as values
            values = Values.of(x.values.array().reshape(shape))
        scales = [y.reshape(shape) for y in (x.scale, x.offset) if y]
        return [values.data, *(y.refined((*(1 for _ in shape[2:]), *y.block[-2:])).entries for y in scales)]

    def merged_block(self, form: Quantization, labels: Labels, groups: Sequence[Labels]) -> Shape:
        """Within a matrix of that."""
        order = among(itertools.chain(*groups), labels)
        shape, block = (
            tuple(sizes[labels.index(label)] for label in order) for sizes in (form.shape, form.block)
        )
        return reshaped_blocks(shape, block, self.shape(labels, groups))[1][-2:]

    def merge_packed(self, x: jax.Array, labels: Labels) -> jax.Array:
        order = among(itertools.chain(*self.batch), labels)
        x = reorder(x, labels, (*without(labels[:-2], order), *order, *labels[-2:]))
        return x.reshape(*self.shape(labels, self.batch), *x.shape[-2:])

    def unmerge(self, x: jax.Array, labels: Labels) -> jax.Array:
        if self.is_in_order(labels, self.result_groups):
            return x.reshape(shape_of(labels, self.sizes))
        order = among(itertools.chain(*self.result_groups), labels)
        order = (*without(labels, order), *order)
        return reorder(x.reshape(shape_of(order, self.sizes)), order, labels)

    def _real(self, labels: Labels) -> Labels:
        return tuple(label for label in labels if self.sizes[label] > 1)


def arrange(a: Factor, b: Factor, inputs: Sequence[Labels], out: Labels, sizes: Sizes) -> Arrangement:
    """The cheapest arrangement. `inputs` are the labels of what the epilogue reads."""
    packed = [label for factor in (a, b) if factor.packing for label in factor.labels[-2:]]
    kept = [label for label in sizes if sizes[label] > 1 or label in packed]
    # Labels can merge only if every operand has all of them or none.
    holders = {label: tuple(label in x for x in (a.labels, b.labels, *inputs)) for label in kept}

    from_a, from_b = (list(_matrix_axes(without(among(out, kept), x.labels), holders)) for x in (b, a))
    summed = dict.fromkeys(without(among(factor.labels, kept), out) for factor in (a, b))

    ranked = []
    for a_lines, b_lines, k in itertools.product(from_a, from_b, summed):
        batch = without(among(out, kept), a_lines + b_lines)
        groups = tuple(tuple(group) for _, group in itertools.groupby(batch, holders.get))
        for swapped, m, n in (False, a_lines, b_lines), (True, b_lines, a_lines):
            if bool(a.quantization) != bool(b.quantization) and swapped != bool(a.quantization):
                continue  # kernels take a lone quantized operand as b
            option = Arrangement(sizes, swapped, groups, m, n, k)
            unpacked, copied = _moves(option, *((b, a) if swapped else (a, b)), (*inputs, out))
            rank = unpacked, _cost(option, copied), -option.size(m + n), swapped
            ranked.append((rank, replace(option, copied=copied)))
    return min(ranked, key=lambda pair: pair[0])[1]


def _cost(option: Arrangement, copied: int) -> int:
    tiled = round_up(option.size(option.m), _TILE) * round_up(option.size(option.n), _TILE)
    products = math.prod(map(option.size, option.batch)) * tiled * option.size(option.k)
    return products + _PRODUCTS_PER_COPY * (copied + _COPIES_PER_LAUNCH * bool(copied))


def _moves(option: Arrangement, a: Factor, b: Factor, others: Sequence[Labels]) -> tuple[int, int]:
    """How many factors have to be unpacked, and how many elements transposed."""
    unpacked = 0
    copied = sum(option.size(x) for x in others if not option.is_in_order(x, option.result_groups))
    for factor, lines in (a, option.m), (b, option.n):
        # Kernels read a packed a only beside a packed b.
        if option.reads_packed(b, option.n) and option.reads_packed(factor, lines):
            continue
        unpacked += factor.packing is not None
        if not option.is_in_order(factor.labels, option.matrix_groups(factor.labels, lines, False)[1]):
            copied += option.size(factor.labels)
    return unpacked, copied


def _matrix_axes(free: Sequence[int], holders: Mapping[int, tuple[bool, ...]]) -> Iterator[Labels]:
    """The ways to make m, or n, from the labels that only one factor has. The rest become batch axes."""
    if not free:
        yield ()
    for kind in dict.fromkeys(holders[label] for label in reversed(free)):
        alike = tuple(label for label in free if holders[label] == kind)
        yield from (alike[start:] for start in range(len(alike)))
