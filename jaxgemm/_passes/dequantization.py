"""Finds floats that are only quantized values, cast, scaled, shifted and moved, and gives them unexpanded.

`Quantized.dequantize` is such plain JAX too. So transformations need no rule for it, and a model's own
dequantization takes the same road.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core import stacks
from jaxgemm._core.blocks import INT4, VALUE_TYPES, Blocks, BlockScaled, NeedsExpanding, Quantization, Values
from jaxgemm._core.groups import as_int32
from jaxgemm._core.problem import F32, HALF_TYPES
from jaxgemm._ir.names import BITCASTS, CAST, IDENTITIES, LOOK_UP
from jaxgemm._ir.nodes import Node, Value
from jaxgemm._jax import internals

_SMALLEST_BLOCK = 4  # elements. With fewer, the scales take as much room as the expanded array
Arrays = Mapping[Value, Any]


@dataclass(frozen=True)
class Dequantization:
    sources: tuple[Value, ...]  # all that it reads
    _build: Callable[[Arrays], BlockScaled]
    form: Quantization
    order: tuple[int, ...]  # the stored axis of each of the value's
    avals: tuple[Any, ...]  # of `arrays`
    reshaped: tuple[int | None, ...]  # for each of those, the source that has its elements in their order

    @property
    def is_layer(self) -> bool:
        """Whether its values are sliced from a stack."""
        source, own = self.sources[0], self.avals[0]
        is_unstacked = source.slice_of is not None and source.slice_of.is_constant
        return is_unstacked or (source.aval.ndim > own.ndim and source.aval.size > own.size)

    def build(self, sources: Sequence[Any]) -> BlockScaled:
        return self._build(dict(zip(self.sources, sources, strict=True))).uniform()

    def arrays(self, sources: Sequence[Any]) -> list[jax.Array]:
        """What `form` assembles. Outside `jit` even a reshape would copy, so a source is passed as it is."""
        pairs = zip(self.reshaped, self.avals, strict=True)
        given = [i if i is not None and self.sources[i].aval.shape == x.shape else None for i, x in pairs]
        built: Sequence[Any] = self.build(sources).as_stored().arrays if None in given else given
        return [x if index is None else sources[index] for x, index in zip(built, given, strict=True)]


def find(value: Value, *, as_values: bool = False) -> Dequantization | None:
    """With `as_values`, an array that was never cast to floats counts too."""
    if not value.quantized_size or value.aval.dtype not in (F32, *HALF_TYPES, *VALUE_TYPES * as_values):
        return None
    steps, starts = list[tuple[Node, int]](), list[tuple[Value, int]]()
    while True:
        if value.aval.dtype in VALUE_TYPES:
            starts.append((value, len(steps)))
        if (
            (node := value.producer) is None
            or (value.slice_of and value.aval.dtype in VALUE_TYPES)
            or (index := _continuation(node)) is None
        ):
            break
        steps.append((node, index))
        value = node.inputs[index]
    # From the earliest values that work, so that nothing is moved before the kernel reads it.
    return next(
        filter(None, (_attempt(start, steps[:count][::-1]) for start, count in reversed(starts))), None
    )


def is_expansion(value: Value) -> bool:
    """Whether it is a float matrix that is computed from quantized values alone, with no lookup between."""
    if not value.quantized_size or value.aval.dtype not in (F32, *HALF_TYPES) or value.last_product >= 0:
        return False
    while (node := value.producer) and node.inputs and (value.quantized_size or node.only_reshapes):
        value = max(node.inputs, key=lambda x: x.quantized_size)
        if node.name == "gather":
            return False
    return not value.comes_from("gather")


def _continuation(node: Node) -> int | None:
    """The input that carries the quantized values into this step, if it keeps them as they are."""
    index = max(range(len(node.inputs)), key=lambda i: node.inputs[i].quantized_size, default=0)
    if not node.outputs[0].quantized_size or not node.inputs or not node.inputs[index].quantized_size:
        return None
    given, made = node.inputs[index].aval, node.outputs[0].aval
    is_float = made.dtype in (F32, *HALF_TYPES)
    if node.name == CAST:
        widens = given.dtype in (INT4, np.int8) and made.dtype in (np.int8, np.int16, np.int32)
        return index if is_float or widens or given.dtype == made.dtype else None
    if node.name in ("add", "sub", "mul", "div"):
        is_shift = node.name in ("add", "sub") and made.dtype == np.int32  # a zero point
        fits = given.shape == made.shape and (index == 0 or node.name != "div")
        return index if fits and (is_float or is_shift) else None
    return 0 if index == 0 and (_is_move(node) or node.name == LOOK_UP) else None


def _is_move(node: Node) -> bool:
    if node.name == "slice":
        return set(node.params["strides"] or [1]) == {1}
    return node.name in (*IDENTITIES, "transpose", "dynamic_slice") or node.only_reshapes


def _moved(x: Any, node: Node, arrays: Arrays) -> Any:
    """For `BlockScaled` and `Blocks` alike."""
    shape, params = node.outputs[0].aval.shape, node.params
    if node.name == "transpose":
        return x.transpose(params["permutation"])
    if node.name == "slice":
        return x.window(params["start_indices"], shape)
    if node.name == "dynamic_slice":
        sides = zip(node.inputs[1:], x.shape, shape, strict=True)
        starts = (0 if old == new else jnp.clip(as_int32(arrays[i]), 0, old - new) for i, old, new in sides)
        return x.window(list(starts), shape)
    return x if x.shape == shape else x.reshape(shape)


def _attempt(start: Value, steps: Sequence[tuple[Node, int]]) -> Dequantization | None:
    producer = start.producer
    is_bytes = (
        producer is not None and producer.name in BITCASTS and producer.inputs[0].aval.dtype.itemsize == 1
    )
    is_bytes = is_bytes and producer.inputs[0].aval.dtype != INT4  # type: ignore[union-attr]
    first = producer.inputs[0] if producer and is_bytes else start
    dtype = INT4 if producer and producer.name == internals.nibbles_p.name else start.aval.dtype
    sides = {
        node: _spread(node.inputs[1 - index])
        for node, index in steps
        if node.name in ("add", "sub", "mul", "div")
    }
    indices = (node.inputs[1:] for node, _ in steps if node.name == "dynamic_slice")
    sources = tuple(
        dict.fromkeys([first, *(source for source, _ in sides.values()), *itertools.chain(*indices)])
    )

    def build(arrays: Arrays) -> BlockScaled:
        data, shape = jnp.asarray(arrays[first], first.aval.dtype), start.aval.shape
        if is_bytes:
            data = data[..., None] if dtype == INT4 else data
            x = BlockScaled(Values(data, dtype, shape, tuple(range(len(shape)))))
        else:
            x = BlockScaled(Values.of(data))
        for node, index in steps:
            if node in sides:
                x = _combined(x, node.name, index, _blocks(*sides[node], arrays, x.shape))
            else:
                x = x.looked_up(node.params["table"]) if node.name == LOOK_UP else _moved(x, node, arrays)
        return x

    found = []

    def trial(*arrays: Any) -> list[jax.Array]:
        x = build(dict(zip(sources, arrays, strict=True))).uniform()
        found.append((Quantization.of(x.as_stored()), x.values.order))
        return x.as_stored().arrays

    sizes = [x.aval.size for x in (*sources, *(node.outputs[0] for node, _ in steps))]
    if not start.aval.ndim or any(jax.export.is_symbolic_dim(size) or size == 0 for size in sizes):
        return None
    try:
        traced = jax.make_jaxpr(trial)(*(x.aval for x in sources))
    except (NeedsExpanding, internals.ShardingTypeError):
        return None
    (form, order), avals = found[0], traced.out_avals
    if form.format.entries and _SMALLEST_BLOCK * avals[1].size > np.prod(form.shape):
        return None
    return Dequantization(sources, build, form, order, tuple(avals), tuple(stacks.reshaped_inputs(traced)))


def _combined(x: BlockScaled, name: str, index: int, other: Blocks) -> BlockScaled:
    def mapped(function: Callable[[jax.Array], jax.Array]) -> Blocks:
        return replace(other, entries=function(other.entries.astype(F32)))

    if name in ("mul", "div"):
        return x.times(other if name == "mul" else mapped(jnp.reciprocal))
    if name == "sub" and index == 1:
        return x.plus(mapped(jnp.negative)).negated()
    return x.plus(other if name == "add" else mapped(jnp.negative))


def _spread(value: Value) -> tuple[Value, list[Node]]:
    """The small array that a scale or an offset was spread from, and the steps that spread it."""
    steps: list[Node] = []
    source, count = value, 0
    while (node := value.producer) and node.name != "dynamic_slice":
        spreads = node.name == "broadcast_in_dim" and not node.only_reshapes
        if not (spreads or _is_move(node) or (node.name == CAST and value.aval.dtype in (F32, *HALF_TYPES))):
            break
        steps.append(node)
        value = node.inputs[0]
        if spreads or value.slice_of or (node.name == CAST and value.aval.dtype in HALF_TYPES):
            source, count = value, len(steps)
    return source, steps[:count][::-1]


def _blocks(source: Value, steps: Sequence[Node], arrays: Arrays, shape: tuple[int, ...]) -> Blocks:
    x = Blocks.of(jnp.asarray(arrays[source], source.aval.dtype))
    for node in steps:
        made = node.outputs[0].aval
        if node.name == "broadcast_in_dim":
            x = x.broadcast(made.shape, node.params["broadcast_dimensions"])
        elif node.name == CAST:  # kernels widen a scale themselves
            x = x if x.entries.dtype in HALF_TYPES and made.dtype == F32 else x.astype(made.dtype)
        else:
            x = _moved(x, node, arrays)
    return x.broadcast(shape, range(len(x.shape)))
