"""Moves a dequantization to where its floats are read: past a lookup, and into loops and branches."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.blocks import VALUE_TYPES, BlockScaled, Quantization
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._jax import internals
from jaxgemm._passes import dequantization, loops, nested
from jaxgemm._passes.dequantization import Arrays, Dequantization


def sink_dequantizations(graph: Graph) -> Graph:
    """A model's own stays where it was written, unless a kernel would then read the quantized values.

    That of an argument moves all the same, or every layer would be expanded before the first is used.
    """

    def sunk(node: Node) -> Substitute | None:
        if not any(x.quantized_size for x in node.inputs):
            return None
        if is_lookup(node) and (table := dequantization.find(node.inputs[0])):
            inputs = [node.inputs[1], *table.sources]
            return Substitute.tracing(
                lambda ids, *sources: [_look_up(node, table.build(sources), ids)], inputs
            )
        if node.name in ("split", "unstack") and dequantization.find(node.inputs[0]):
            return Substitute.tracing(lambda x: _as_slices(node, x), node.inputs)
        if not (loops.can_rebind(node) and any(found := _movable(node))):
            return None
        inputs = list(dict.fromkeys(x for index, own in enumerate(found) for x in _read(node, index, own)))
        moved = Substitute.tracing(
            lambda *args: _sink(node, found, dict(zip(inputs, args, strict=True))), inputs
        )
        pays = node.scope.takes_quantized or graph.would_reach_kernels(
            moved.jaxpr, node.scope, lambda x: x.is_quantized
        )
        return moved if pays else None

    return graph.rewrite(sunk)


def unstack_expanded_residuals(graph: Graph) -> Graph:
    return graph.rewrite({node: _without_expanded_rows for node in graph.nodes if node.name == "scan"})


def _without_expanded_rows(node: Node) -> Substitute | None:
    """A differentiated `scan` stacks each layer's expanded weights for its backward pass.

    They are the expansion of the whole stack, which can then move into the loop that reads them.
    """
    (carried, sliced), params = nested.roles(node), node.params
    may_hold_values = (x.aval.dtype in (np.uint8, *VALUE_TYPES) for x in node.inputs[sliced.start :])
    if len(node.outputs) == len(carried) or not nested.is_entered(node) or not any(may_hold_values):
        return None
    (body, consts), results = (
        internals.open_jaxpr(params["jaxpr"]),
        Graph(params["jaxpr"], node.scope).results,
    )
    expanded = (
        i for i, x in enumerate(results) if i >= len(carried) and not consts and dequantization.find(x)
    )
    parts = {i: internals.needed_part(body, [j == i for j in range(len(results))]) for i in expanded}
    rows = {
        i: (x, used) for i, (x, used) in parts.items() if not (x.effects or any(used[j] for j in carried))
    }
    if not rows:
        return None

    def loop(*args: jax.Array) -> list[Any]:
        def call(jaxpr: Any, groups: Sequence[Sequence[Any]]) -> list[Any]:
            results = internals.evaluate(jaxpr, *(x for (x,) in groups))
            return [None if index in rows else x for index, x in enumerate(results)]

        results = list(loops.rebind(node, [[x] for x in args], call))
        for index, (jaxpr, used) in rows.items():
            axes = [0 if i in sliced else None for i in itertools.compress(range(len(args)), used)]
            expand = jax.vmap(
                functools.partial(jax.core.eval_jaxpr, jaxpr, ()), axes, axis_size=params["length"]
            )
            (results[index],) = expand(*itertools.compress(args, used))
        return results

    return Substitute.tracing(loop, node.inputs)


def _as_slices(node: Node, x: jax.Array) -> list[jax.Array]:
    """So that each part is a dequantization of its own."""
    axis = node.params["axis"]
    if node.name == "unstack":
        return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]
    edges = itertools.accumulate(map(int, node.params["sizes"]), initial=0)
    return [lax.slice_in_dim(x, *ends, axis=axis) for ends in itertools.pairwise(edges)]


def is_lookup(node: Node) -> bool:
    """Whether it takes whole slices of its operand along one axis, as `table[ids]` does."""
    if node.name != "gather":
        return False
    numbers, made = node.params["dimension_numbers"], node.outputs[0].aval
    axes = tuple(numbers.start_index_map)
    whole = tuple(1 if axis in axes else size for axis, size in enumerate(node.inputs[0].aval.shape))
    return (
        len(axes) == 1
        and axes == tuple(numbers.collapsed_slice_dims)
        and tuple(node.params["slice_sizes"]) == whole
        and not (numbers.operand_batching_dims or made.sharding.mesh.explicit_axes)
        and not jax.export.is_symbolic_dim(made.size)
        and made.size > 0
    )


def _look_up(node: Node, table: BlockScaled, indices: jax.Array) -> jax.Array:
    params, dtype = node.params, node.outputs[0].aval.dtype
    (axis,) = params["dimension_numbers"].start_index_map
    # Gathering the positions themselves leaves the meaning of an index that is out of bounds to JAX.
    numbers, everywhere = (
        lax.GatherDimensionNumbers((), (0,), (0,)),
        jnp.arange(table.shape[axis], dtype=np.int32),
    )
    positions = lax.gather(everywhere, indices, numbers, (1,), mode=params["mode"], fill_value=-1)
    rows = jnp.moveaxis(table.take(positions.reshape(-1), axis).expand(dtype), axis, 0)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        inside = (positions >= 0).reshape(-1, *(1,) * (rows.ndim - 1))
        rows = jnp.where(inside, rows, jnp.asarray(params["fill_value"], dtype))
    rows = rows.reshape((*positions.shape, *rows.shape[1:]))
    return jnp.moveaxis(rows, range(positions.ndim, rows.ndim), params["dimension_numbers"].offset_dims)


def _movable(node: Node) -> list[Dequantization | None]:
    """Those that the step neither changes nor cuts through a byte or a block."""
    carried, sliced = nested.roles(node)
    found = [None if index in carried else dequantization.find(x) for index, x in enumerate(node.inputs)]
    for index, own in enumerate(found):
        if (own and index in sliced and (own.order[0] != 0 or len(own.order) == 1)) or (
            own and node.name == "while" and index < node.params["cond_nconsts"]
        ):
            found[index] = None
        elif own and node.name == "shard_map":
            sides = zip(own.form.shape, own.form.split_units, _parts(node, index, own), strict=True)
            found[index] = None if any(n > 1 and size % (unit * n) for size, unit, n in sides) else own
    return found


def _read(node: Node, index: int, own: Dequantization | None) -> list[Value]:
    """For one operand. A stack takes the place of its layer, which XLA would copy out before the step."""
    if own is None:
        return [node.inputs[index]]
    if None in own.reshaped or index in nested.roles(node)[1] or node.name == "shard_map":
        return list(own.sources)
    return [x.slice_of.stack if x.slice_of and x.slice_of.is_constant else x for x in own.sources]


def _sink(node: Node, found: Sequence[Dequantization | None], arrays: Arrays) -> Sequence[Any]:
    """Each operand becomes a list of arrays, and a function that makes the body's argument of those."""
    (_, sliced), groups, expanders = nested.roles(node), [], []
    for index, own in enumerate(found):
        read = _read(node, index, own)
        if own is None or read != list(own.sources):
            groups.append([arrays[x] for x in read])
            expanders.append(_layer_expander(own, node.inputs[index].aval.dtype) if own else lambda x: x)
            continue
        x, order = own.build([arrays[x] for x in read]).as_stored(), own.order
        if index in sliced:  # each iteration needs scales of its own
            scale, offset = (y and y.refined((1, *y.block[1:])) for y in (x.scale, x.offset))
            x = replace(x, scale=scale, offset=offset)
        form = Quantization.of(x)
        if index in sliced:
            form, order = (
                replace(form, shape=form.shape[1:], block=form.block[1:]),
                tuple(i - 1 for i in order[1:]),
            )
        elif node.name == "shard_map":
            form = form.shard(_parts(node, index, own))
        groups.append(x.arrays)
        expanders.append(_expander(form, order, node.inputs[index].aval.dtype))

    def call(body: Any, operands: Sequence[Sequence[Any]], first: int = 0) -> Sequence[Any]:
        arguments = (expand(*group) for expand, group in zip(expanders[first:], operands, strict=False))
        return internals.evaluate(body, *arguments)

    return loops.rebind(node, groups, call, node.name == "shard_map" and _in_specs(node, found))


def _expander(form: Quantization, order: Sequence[int], dtype: np.dtype) -> Callable[..., jax.Array]:
    return lambda *arrays: form.assemble(*arrays).transpose(order).expand(dtype)


def _layer_expander(own: Dequantization, dtype: np.dtype) -> Callable[..., jax.Array]:
    def source(x: Value, array: jax.Array) -> jax.Array:
        if x.slice_of and x.slice_of.is_constant:
            index = np.clip(int(x.slice_of.position.scalar), 0, len(array) - 1)  # as `dynamic_slice` has it
            return lax.index_in_dim(array, int(index)).reshape(x.aval.shape)
        return array

    return lambda *arrays: own.build(list(map(source, own.sources, arrays))).expand(dtype)


def _in_specs(node: Node, found: Sequence[Dequantization | None]) -> list[Any]:
    specs = []
    for index, (spec, own) in enumerate(zip(node.params["in_specs"], found, strict=True)):
        if own is None:
            specs.append([spec])
            continue
        names, form = _stored_spec(node, index, own), own.form
        of_scales = (
            x if side < size else None for x, side, size in zip(names, form.block, form.shape, strict=True)
        )
        specs.append([jax.P(*names), *[jax.P(*of_scales)] * form.format.entries])
    return specs


def _stored_spec(node: Node, index: int, own: Dequantization) -> list[Any]:
    names = (*node.params["in_specs"][index].partitions, *(None for _ in own.order))
    return [names[own.order.index(axis)] for axis in range(len(own.order))]


def _parts(node: Node, index: int, own: Dequantization) -> list[int]:
    sizes = node.params["mesh"].shape
    return [
        int(np.prod([sizes[name] for name in jax.tree.leaves(x)])) for x in _stored_spec(node, index, own)
    ]
