"""Quantized arrays of any rank, and the moves that leave them quantized."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.formats import AFFINE, BARE, ZERO_POINT, Format, Scaled, look_up_p
from jaxgemm._core.layout import ceil_div
from jaxgemm._jax.internals import bitcast, nibbles_p

Shape = tuple[int, ...]
VALUE_TYPES = INT4, INT8, E4M3, E5M2 = tuple(
    map(np.dtype, (jnp.int4, jnp.int8, jnp.float8_e4m3fn, jnp.float8_e5m2))
)


class NeedsExpanding(Exception):
    """This move cannot be made on the values as they are stored."""


def byte_type(dtype: np.dtype) -> np.dtype:
    """Of the array that holds such values. safetensors stores no int4, and NumPy loads no fp8."""
    return dtype if dtype == INT8 else np.dtype(np.uint8)


def byte_shape(shape: Shape, dtype: np.dtype) -> Shape:
    return (*shape[:-1], ceil_div(shape[-1], 2)) if dtype == INT4 else shape


def to_bytes(values: jax.Array) -> jax.Array:
    """Neighbouring 4-bit values in a row share a byte, the first in its low half."""
    if jax.dtypes.itemsize_bits(values.dtype) == 4:
        even = (
            jnp.concatenate([values, jnp.zeros_like(values[..., :1])], -1) if values.shape[-1] % 2 else values
        )
        values = even.reshape(*byte_shape(values.shape, INT4), 2)
    return bitcast(values, byte_type(values.dtype))


def from_bytes(data: jax.Array, dtype: np.dtype, cols: int) -> jax.Array:
    values = data if data.dtype == dtype else bitcast(data, dtype)
    return _in_rows(values, cols) if dtype == INT4 else values


def _in_rows(pairs: jax.Array, cols: int) -> jax.Array:
    return pairs.reshape(*pairs.shape[:-2], 2 * pairs.shape[-2])[..., :cols]


def grid(shape: Shape, block: Shape) -> Shape:
    return tuple(map(ceil_div, shape, block))


def runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that a reshape turns into each other. Axes of size 1 are in none."""
    olds, news = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
    while olds:
        before, after = [olds.pop(0)], [news.pop(0)]
        while excess := math.prod(old[i] for i in before) - math.prod(new[i] for i in after):
            after.append(news.pop(0)) if excess > 0 else before.append(olds.pop(0))
        yield before, after


def _reshaped_block(old: Shape, block: Shape, new: Shape) -> Shape:
    """The largest block of the reshaped array whose elements all come from one of `block`."""
    result = [1] * len(new)
    for before, after in runs(old, new):
        length = 1  # of a stretch of equal elements, once the run is flattened
        for axis in reversed(before):
            length *= block[axis] if axis == before[0] else math.gcd(block[axis], old[axis])
            if block[axis] < old[axis]:
                break
        for axis in reversed(after):
            result[axis] = min(length, new[axis]) if axis == after[0] else math.gcd(length, new[axis])
            length = length // new[axis] if length % new[axis] == 0 else 1
    return tuple(result)


def reshaped_blocks(old: Shape, block: Shape, new: Shape) -> tuple[Shape, Shape]:
    """The largest part of `block` that is a box both before and after a reshape, as each of those."""
    after = _reshaped_block(old, block, new)
    before = _reshaped_block(new, after, old)
    return (before, after) if before == block else reshaped_blocks(old, before, new)


@dataclass(frozen=True)
class Blocks:
    """An array of `shape` that has one entry for each block. The last block of an axis may be short."""

    entries: jax.Array
    shape: Shape
    block: Shape  # no larger than the shape

    @classmethod
    def of(cls, x: jax.Array) -> "Blocks":
        return cls(x, x.shape, (1,) * x.ndim)

    def refined(self, block: Shape) -> "Blocks":
        """The same array in smaller blocks, none of which may cross the edge of a present one."""
        entries = self.entries
        for axis, (size, old, new) in enumerate(zip(self.shape, self.block, block, strict=True)):
            if old != new:
                before, count, after = entries.shape[:axis], entries.shape[axis], entries.shape[axis + 1 :]
                times, sharding = ceil_div(old, new), jax.typeof(entries).sharding
                spec = (*sharding.spec, *(None,) * entries.ndim)[: entries.ndim]
                wider = sharding.update(spec=jax.P(*spec[: axis + 1], None, *spec[axis + 1 :]))
                entries = lax.broadcast_in_dim(
                    entries,
                    (*before, count, times, *after),
                    [i + (i > axis) for i in range(entries.ndim)],
                    out_sharding=wider if sharding.mesh.explicit_axes else None,
                ).reshape(*before, count * times, *after)
                entries = lax.slice_in_dim(entries, 0, ceil_div(size, new), axis=axis)
        return Blocks(entries, self.shape, block)

    def broadcastable(self) -> jax.Array:
        """An entry for each element, but a single one along the axes where all are equal."""
        return self.refined(
            tuple(b if b == size else 1 for b, size in zip(self.block, self.shape, strict=True))
        ).entries

    def matching(self, other: "Blocks") -> "Blocks":
        sides = zip(self.shape, self.block, other.block, strict=True)
        return self.refined(tuple(min(x, y) if size in (x, y) else math.gcd(x, y) for size, x, y in sides))

    def combine(self, function: Callable[..., jax.Array], other: "Blocks") -> "Blocks":
        own, others = self.matching(other), other.matching(self)
        return replace(own, entries=function(*(x.entries.astype(np.float32) for x in (own, others))))

    def astype(self, dtype: Any) -> "Blocks":
        return replace(self, entries=self.entries.astype(dtype))

    def broadcast(self, shape: Shape, axes: Sequence[int]) -> "Blocks":
        own = {to: self.block[axis] for axis, to in enumerate(axes) if self.shape[axis] == shape[to]}
        block = tuple(own.get(axis, size) for axis, size in enumerate(shape))
        return Blocks(self.entries.transpose(np.argsort(axes)).reshape(grid(shape, block)), shape, block)

    def transpose(self, order: Sequence[int]) -> "Blocks":
        shape, block = (tuple(sizes[axis] for axis in order) for sizes in (self.shape, self.block))
        return Blocks(lax.transpose(self.entries, order), shape, block)

    def reshape(self, shape: Shape) -> "Blocks":
        before, after = reshaped_blocks(self.shape, self.block, shape)
        return Blocks(self.refined(before).entries.reshape(grid(shape, after)), shape, after)

    def window(self, start: Sequence[Any], shape: Shape) -> "Blocks":
        """Each start is an int, or a traced index that is within bounds."""
        sides = zip(self.shape, self.block, start, strict=True)
        block = tuple(b if b == size else math.gcd(b, i) if isinstance(i, int) else 1 for size, b, i in sides)
        first = [i // b if isinstance(i, int) else i * (b == 1) for i, b in zip(start, block, strict=True)]
        entries = _window(self.refined(block).entries, first, grid(shape, block))
        return Blocks(entries, shape, tuple(map(min, block, shape)))


def _window(x: jax.Array, start: Sequence[Any], shape: Shape) -> jax.Array:
    if all(isinstance(i, int) for i in start):
        return lax.slice(x, start, [i + size for i, size in zip(start, shape, strict=True)])
    return lax.dynamic_slice(x, [jnp.int32(i) for i in start], shape)


@dataclass(frozen=True)
class Values:
    """Integers or 8-bit floats where they lie. Axis i of the array is axis `order[i]` of the stored one."""

    data: jax.Array
    dtype: np.dtype
    stored_shape: Shape
    order: Shape

    @classmethod
    def of(cls, values: jax.Array) -> "Values":
        """Any 4-bit values count as int4, by their bits."""
        is_packed = jax.dtypes.itemsize_bits(values.dtype) == 4
        data, dtype = (to_bytes(values), INT4) if is_packed else (values, values.dtype)
        return cls(data, dtype, values.shape, tuple(range(values.ndim)))

    @property
    def shape(self) -> Shape:
        return tuple(self.stored_shape[axis] for axis in self.order)

    def array(self) -> jax.Array:
        return lax.transpose(from_bytes(self.data, self.dtype, self.stored_shape[-1]), self.order)

    def astype(self, dtype: np.dtype, table: str = "") -> jax.Array:
        """XLA is never given int4 to cast: see `nibbles_p`."""
        if self.dtype != INT4:
            return self.array().astype(dtype)
        values = _in_rows(nibbles_p.bind(self.data), self.stored_shape[-1])
        values = lax.transpose(values, self.order)
        return (look_up_p.bind(values, table=table) if table else values).astype(dtype)

    def in_order(self) -> "Values":
        """Stored as the axes are ordered, which may take a copy."""
        long_axes = [stored for stored in self.order if self.stored_shape[stored] > 1]
        if long_axes != sorted(long_axes) or (self.dtype == INT4 and self.shape[-1] != self.stored_shape[-1]):
            return Values.of(self.array())
        data = self.data.reshape(byte_shape(self.shape, self.dtype))
        return Values(data, self.dtype, self.shape, tuple(sorted(self.order)))

    def transpose(self, order: Sequence[int]) -> "Values":
        return replace(self, order=tuple(self.order[axis] for axis in order))

    def reshape(self, shape: Shape) -> "Values":
        long_axes = sorted(self.order[axis] for axis, size in enumerate(self.shape) if size > 1)
        places = dict.fromkeys(range(len(shape)), -1)
        for before, after in runs(self.shape, shape):
            ranks = [long_axes.index(self.order[axis]) for axis in before]
            if ranks != list(range(ranks[0], ranks[0] + len(ranks))):
                raise NeedsExpanding
            places |= dict.fromkeys(after, ranks[0])
        stored_axes = sorted(places, key=places.__getitem__)
        stored = tuple(shape[axis] for axis in stored_axes)
        rows = {x[-1] if x else 1 for x in (stored, self.stored_shape)}
        if not stored or (self.dtype == INT4 and len(rows) > 1 and any(size % 2 for size in rows)):
            raise NeedsExpanding
        order = tuple(map(stored_axes.index, range(len(shape))))
        return Values(self.data.reshape(byte_shape(stored, self.dtype)), self.dtype, stored, order)

    def window(self, start: Sequence[Any], shape: Shape) -> "Values":
        axes = [self.order.index(axis) for axis in range(len(shape))]
        first, stored = [start[axis] for axis in axes], tuple(shape[axis] for axis in axes)
        if self.dtype == INT4:
            if not isinstance(first[-1], int) or first[-1] % 2:
                raise NeedsExpanding
            first[-1] //= 2
        data = _window(self.data, first, byte_shape(stored, self.dtype))
        return replace(self, data=data, stored_shape=stored)


@dataclass(frozen=True)
class BlockScaled:
    values: Values
    scale: Blocks | None = None
    offset: Blocks | None = None
    format: Format = BARE

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def expand(self, dtype: np.dtype) -> jax.Array:
        """Rounded once. `_passes/dequantization.py` recognises these steps, as it does a model's own."""
        in_one_step = self.offset is None and (self.scale is None or self.scale.entries.dtype == dtype)
        exact = (
            dtype if (in_one_step and not self.format.table) or dtype == np.float64 else np.dtype(np.float32)
        )
        stored = self.as_stored()  # so that XLA can leave the transposition to the product
        entries = (x.astype(exact).broadcastable() for x in (stored.scale, stored.offset) if x)
        x = self.format.decode(stored.values.astype(exact, self.format.table), *entries)
        return lax.transpose(x.astype(dtype), self.values.order)

    def as_stored(self) -> "BlockScaled":
        return self.transpose([self.values.order.index(axis) for axis in range(len(self.shape))])

    def uniform(self) -> "BlockScaled":
        """With a scale wherever there is an offset or a table, and one block and one float type for both."""
        scale, offset = self.scale, self.offset
        if self.format.table and not scale:
            return self.times(Blocks.of(jnp.float32(1)).broadcast(self.shape, ()))
        if offset:
            scale = scale or replace(offset, entries=jnp.ones_like(offset.entries))
            scale, offset = scale.matching(offset), offset.matching(scale)
        given = {x.entries.dtype.name for x in (scale, offset) if x}
        dtype = jnp.dtype(given.pop() if given in ({"float16"}, {"bfloat16"}) else "float32")
        return replace(self, scale=scale and scale.astype(dtype), offset=offset and offset.astype(dtype))

    def times(self, factor: Blocks) -> "BlockScaled":
        scale = self.scale.combine(jnp.multiply, factor) if self.scale else factor
        if self.offset and self.format == AFFINE:
            return replace(self, scale=scale, offset=self.offset.combine(jnp.multiply, factor))
        return replace(self, scale=scale, format=self.format if self.offset else Scaled(self.format.table))

    def plus(self, term: Blocks) -> "BlockScaled":
        """Only `uniform` gives an offset the scale that its format needs."""
        if self.format.table or (self.format == ZERO_POINT and self.scale):  # that would take two offsets
            raise NeedsExpanding
        offset = self.offset.combine(jnp.add, term) if self.offset else term
        return replace(self, offset=offset, format=AFFINE if self.scale else ZERO_POINT)

    def looked_up(self, table: str) -> "BlockScaled":
        if self.format != BARE or self.values.dtype != INT4:
            raise NeedsExpanding
        return replace(self, format=Format(table))

    def negated(self) -> "BlockScaled":
        return self.times(Blocks.of(jnp.float32(-1)).broadcast(self.shape, ()))

    def transpose(self, order: Sequence[int]) -> "BlockScaled":
        return self._moved(lambda x: x.transpose(order))

    def reshape(self, shape: Shape) -> "BlockScaled":
        return self._moved(lambda x: x.reshape(shape))

    def window(self, start: Sequence[Any], shape: Shape) -> "BlockScaled":
        return self._moved(lambda x: x.window(start, shape))

    def copied_in_order(self) -> "BlockScaled":
        return replace(self, values=self.values.in_order())

    def take(self, indices: jax.Array, axis: int) -> "BlockScaled":
        """Reads only those slices. The indices are a vector, and within bounds."""
        values, shape = self.values, (*self.shape[:axis], indices.size, *self.shape[axis + 1 :])
        stored_axis = values.order[axis]
        if values.dtype == INT4 and stored_axis == len(shape) - 1:
            pairs = jnp.take(values.data, indices // 2, -1, mode="clip")
            nibbles = (pairs << (4 - indices % 2 * 4).astype(np.uint8)).astype(np.int8) >> 4
            values = replace(Values.of(nibbles), order=values.order)
        else:
            stored = tuple(indices.size if i == stored_axis else n for i, n in enumerate(values.stored_shape))
            values = replace(
                values, data=jnp.take(values.data, indices, stored_axis, mode="clip"), stored_shape=stored
            )

        def taken(x: Blocks | None) -> Blocks | None:
            if x is None:
                return None
            entries = jnp.take(x.entries, indices // x.block[axis], axis, mode="clip")
            return Blocks(entries, shape, (*x.block[:axis], 1, *x.block[axis + 1 :]))

        return BlockScaled(values, taken(self.scale), taken(self.offset), self.format)

    @property
    def arrays(self) -> list[jax.Array]:
        return [self.values.data, *(x.entries for x in (self.scale, self.offset) if x)]

    def _moved(self, move: Callable[[Any], Any]) -> "BlockScaled":
        scale, offset = (x and move(x) for x in (self.scale, self.offset))
        return BlockScaled(move(self.values), scale, offset, self.format)


@dataclass(frozen=True)
class Quantization:
    """How `arrays` make up a `BlockScaled` that is `uniform` and `as_stored`. Static and hashable."""

    dtype: np.dtype  # of the values
    shape: Shape
    block: Shape
    format: Format

    @classmethod
    def of(cls, x: BlockScaled) -> "Quantization":
        block = x.scale.block if x.scale else x.shape
        return cls(x.values.dtype, x.shape, block, x.format)

    def assemble(self, data: jax.Array, *scales: jax.Array) -> BlockScaled:
        values = Values(data, self.dtype, self.shape, tuple(range(len(self.shape))))
        scale, offset = [*(Blocks(x, self.shape, self.block) for x in scales), None, None][:2]
        return BlockScaled(values, scale, offset, self.format)

    @property
    def split_units(self) -> Shape:
        """Along each axis, the multiples in which the array can be shared out."""
        units = [1 if b == size else b for size, b in zip(self.shape, self.block, strict=True)]
        return (*units[:-1], math.lcm(units[-1], 2 if self.dtype == INT4 else 1))

    def shard(self, parts: Sequence[int]) -> "Quantization":
        return self.resized(tuple(size // count for size, count in zip(self.shape, parts, strict=True)))

    def resized(self, shape: Shape) -> "Quantization":
        return replace(self, shape=shape, block=tuple(map(min, self.block, shape)))
