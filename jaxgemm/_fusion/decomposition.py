"""Convolutions and loops over known weights, written as the steps that a region has."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jaxgemm._core.problem import F32, HALF_TYPES
from jaxgemm._fusion import dequantization, nested
from jaxgemm._fusion.graph import (
    CONVOLUTION,
    PRODUCTS,
    TRIP,
    WINDOWS,
    Graph,
    Node,
    Substitute,
    Value,
    holds_products,
)

_MOST_UNROLLED = 50_000  # equations
_MOST_LAYERS = 128


def _windows_shape(x: Any, *, sizes: Any, strides: Any, dilation: Any, padding: Any) -> Any:
    sides = zip(x.shape[1:-1], padding, sizes, strides, dilation, strict=True)
    counts = (
        (side + sum(ends) - (size - 1) * gap - 1) // stride + 1 for side, ends, size, stride, gap in sides
    )
    return x.update(shape=(x.shape[0], *counts, *sizes, x.shape[-1]))


# From (image, *places, channel) to (image, *windows, *taps, channel). Only a region can run it.
windows_p = Primitive(WINDOWS)
windows_p.def_abstract_eval(_windows_shape)

# One trip of a loop. Unlike a new trace, it keeps the body's equations, by which choices are noted.
trip_p = Primitive(TRIP)
trip_p.multiple_results = True
trip_p.def_abstract_eval(lambda *_, call_jaxpr: call_jaxpr.out_avals)


def convolution_refusal(node: Node) -> str | None:
    avals = [x.aval for x in (*node.inputs, *node.outputs)]
    if any(x.dtype not in (F32, *HALF_TYPES) for x in avals):
        return f"no kernel covers a convolution of {avals[0].dtype} giving {avals[-1].dtype}"
    return "a size is 0" if any(x.size == 0 for x in avals) else None


def describe_convolution(eqn: Any) -> tuple[str, int]:
    """For people, and its FLOPs."""
    (x, w), (out,) = ([atom.aval for atom in atoms] for atoms in (eqn.invars, eqn.outvars))
    x_axes, w_axes, out_axes = eqn.params["dimension_numbers"]
    places, taps = ("x".join(str(y.shape[i]) for i in axes[2:]) for y, axes in ((x, x_axes), (w, w_axes)))
    groups = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
    channels = f"{x.shape[x_axes[1]]} to {out.shape[out_axes[1]]}" + f" in {groups} groups" * (groups > 1)
    flops = 2 * out.size * math.prod(w.shape[i] for i in w_axes[1:])
    return f"conv {x.shape[x_axes[0]]} x {places} by {taps}, {channels} {x.dtype}", flops


def convolution(node: Node) -> Substitute:
    trace = jax.make_jaxpr(lambda x, w: [_convolve(x, w, node.eqn.params, node.outputs[0].aval)])
    return Substitute(trace(*(x.aval for x in node.inputs)), node.inputs)


def _convolve(x: jax.Array, w: jax.Array, params: dict[str, Any], out: Any) -> jax.Array:
    """With channels last. Transposes cost nothing in a region, so neighbouring layers' cancel."""
    x_axes, w_axes, out_axes = params["dimension_numbers"]
    x, w = x.transpose(x_axes[0], *x_axes[2:], x_axes[1]), w.transpose(*w_axes[2:], w_axes[1], w_axes[0])
    groups = params["feature_group_count"] * params["batch_group_count"]
    if params["batch_group_count"] > 1:
        x = jnp.moveaxis(x.reshape(groups, -1, *x.shape[1:]), 0, -2)
        x = x.reshape(*x.shape[:-2], -1)
    *sizes, channels, _ = w.shape
    is_depthwise, rank = groups > 1 and channels == 1, len(sizes)

    # A product reads an image that is padded in memory, so that its loop has no condition.
    none, given = ((0, 0),) * rank, tuple((int(low), int(high)) for low, high in params["padding"])
    stored, skipped = (none, given) if is_depthwise else (given, none)
    padding = [(*ends, gap - 1) for ends, gap in zip(stored, params["lhs_dilation"], strict=True)]
    if any(map(any, padding)):
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    strides, dilation = (tuple(map(int, params[name])) for name in ("window_strides", "rhs_dilation"))
    x = windows_p.bind(x, sizes=tuple(sizes), strides=strides, dilation=dilation, padding=skipped)
    places = x.shape[: 1 + rank]

    if is_depthwise:
        terms = x.astype(F32)[..., None] * w.astype(F32).reshape(*(1 for _ in places), *sizes, groups, -1)
        y = lax.reduce_sum(terms, range(1 + rank, 1 + 2 * rank)).astype(out.dtype)
    else:
        x = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, channels), -2, 0).reshape(groups, *places, -1)
        w = jnp.moveaxis(w.reshape(x.shape[-1], groups, -1), 1, 0)
        numbers = ((x.ndim - 1,), (1,)), ((0,), (0,))
        y = jnp.moveaxis(lax.dot_general(x, w, numbers, params["precision"], out.dtype), 0, -2)
    # Now (image, *places, group, channel). An epilogue can follow a transpose only before axes are merged.
    own = {out_axes[0]: [0], out_axes[1]: [1 + rank, 2 + rank]} | {
        to: [1 + i] for i, to in enumerate(out_axes[2:])
    }
    return y.transpose([axis for to in sorted(own) for axis in own[to]]).reshape(out.shape)


def unrolled(node: Node) -> Substitute | None:
    """A `scan` over a stack of known weights. Each layer's then are known too."""
    (carried, sliced), body, length = nested.roles(node), node.eqn.params["jaxpr"], node.eqn.params["length"]
    if node.eqn.effects or not 0 < length <= _MOST_LAYERS or length * len(body.eqns) > _MOST_UNROLLED:
        return None
    stacks = [i for i in sliced if _is_known(node.inputs[i]) and node.inputs[i].aval.ndim > 2]
    if not stacks or not _holds_weights(Graph(body, node.scope, folds=True), stacks, carried):
        return None

    def loop(*args: jax.Array) -> Sequence[jax.Array]:
        carry, rows = list(args[carried.start : carried.stop]), {}
        for trip in range(length)[:: -1 if node.eqn.params["reverse"] else 1]:
            slices = (lax.index_in_dim(args[i], trip, keepdims=False) for i in sliced)
            results = trip_p.bind(*args[: carried.start], *carry, *slices, call_jaxpr=body)
            carry, rows[trip] = results[: len(carry)], results[len(carry) :]
        return [*carry, *map(jnp.stack, zip(*(rows[trip] for trip in range(length)), strict=True))]

    return Substitute(jax.make_jaxpr(loop)(*(x.aval for x in node.inputs)), node.inputs)


def _holds_weights(body: Graph, stacks: Sequence[int], carried: range) -> bool:
    """Whether products apply these slices to what the loop carries, as they do a layer's weights.

    Data meets weights that do not change. In training it meets the carry, and later its own gradient.
    """
    origins = {body.inputs[i]: {body.inputs[i]} for i in stacks}  # the slices that a value is computed from
    used: dict[Value, set[Value]] = {body.inputs[i]: set() for i in carried}  # in products behind a value
    found = False
    for node in body.nodes:
        fixed = set().union(*(origins.get(x, ()) for x in node.inputs))
        if varying := [used[x] for x in node.inputs if x in used]:
            behind = set().union(*varying)
            applied = fixed if holds_products(node.eqn) else set()
            if applied & behind:
                return False
            found = found or bool(applied)
            used |= dict.fromkeys(node.outputs, behind | applied)
        elif fixed and node.name not in PRODUCTS | {CONVOLUTION}:
            is_cut = node.name in ("slice", "split", "unstack")  # one array may hold several matrices
            origins |= {x: {x} if is_cut else fixed for x in node.outputs}
    return found


def _is_known(x: Value) -> bool:
    quantized = dequantization.find(x)
    return all(source.is_known for source in quantized.sources) if quantized else x.is_known
