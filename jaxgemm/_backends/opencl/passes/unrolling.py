"""A loop over a model's layers, written out so that a region can hold all its layers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jaxgemm._core.problem import FEW_ROWS
from jaxgemm._ir.facts import Tracked
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.importer import holds_products
from jaxgemm._ir.names import CONVOLUTION, ITERATION, PRODUCTS
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._passes import dequantization, nested

_MOST_UNROLLED = 50_000  # equations
_MOST_LAYERS = 128

# Unlike a new trace of the body, this keeps its equations, by which choices are noted.
iteration_p = Primitive(ITERATION)
iteration_p.multiple_results = True
iteration_p.def_abstract_eval(lambda *_, call_jaxpr: call_jaxpr.out_avals)


def unrolled(node: Node, reads_in_place: bool) -> Substitute | None:
    """A `scan` over a stack of known weights, or of quantized ones if the device reads arrays in place."""
    (carried, sliced), body, length = nested.roles(node), node.params["jaxpr"], node.params["length"]
    if node.eqn.effects or not 0 < length <= _MOST_LAYERS or length * len(body.eqns) > _MOST_UNROLLED:
        return None
    largest = max((node.inputs[i].aval.size for i in carried), default=0)

    def is_worth_it(x: Value) -> bool:
        """With many rows, a callback for each layer costs nothing that counts."""
        is_codes = reads_in_place and x.aval.dtype in (np.uint8, np.int8)
        return _is_known(x) or (is_codes and largest <= FEW_ROWS * max(x.aval.shape[1:]))

    stacks = [i for i in sliced if node.inputs[i].aval.ndim > 2 and is_worth_it(node.inputs[i])]
    if not stacks or not _holds_weights(
        Graph(body, node.scope, tracked=Tracked.KNOWN_ARRAYS), stacks, carried
    ):
        return None

    def loop(*args: jax.Array) -> Sequence[jax.Array]:
        carry, rows = list(args[carried.start : carried.stop]), {}
        for layer in range(length)[:: -1 if node.params["reverse"] else 1]:
            slices = (lax.index_in_dim(args[i], layer, keepdims=False) for i in sliced)
            results = iteration_p.bind(*args[: carried.start], *carry, *slices, call_jaxpr=body)
            carry, rows[layer] = results[: len(carry)], results[len(carry) :]
        return [*carry, *map(jnp.stack, zip(*(rows[layer] for layer in range(length)), strict=True))]

    return Substitute.tracing(loop, node.inputs)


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
