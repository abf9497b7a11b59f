"""Binds a loop, a branch, a checkpoint or a `shard_map` anew, with a group of arrays for each operand."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from jaxgemm._core.target import LoweringContext
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.nodes import Node
from jaxgemm._jax import internals
from jaxgemm._passes import canonicalize, nested

# Runs a body, given the groups of its arguments and the number of the first among the step's operands.
Call = Callable[..., Sequence[Any]]
FIXED, CARRIED = "fixed", "carried"  # with the number of rows, these stand for a `scan`'s specs


def can_rebind(node: Node) -> bool:
    is_batched = node.name == "while" and node.params["cond_jaxpr"].out_avals[0].ndim > 0
    is_special = is_batched or node.params.get("branches_platforms")
    return node.name in (*_REBINDERS, "shard_map") and nested.is_entered(node) and not is_special


def bodies(node: Node, context: LoweringContext) -> Iterator[Graph]:
    """To look at, ahead of their own lowering."""
    inside = replace(context, devices=1) if node.name == "shard_map" else context
    for jaxpr in nested.jaxprs_of(node):
        yield canonicalize.remove_duplicates(Graph(jaxpr, replace(node.scope, marks_results=False), inside))


def rebind(
    node: Node, groups: Sequence[Sequence[Any]], call: Call, in_specs: Any = None, out_specs: Any = None
) -> Sequence[Any]:
    """A carried operand has one array. The specs are for a `shard_map`, with one for each array."""
    if node.name != "shard_map":
        return _REBINDERS[node.name](node, [*groups], call)
    in_specs = in_specs or [[spec] for spec in node.params["in_specs"]]
    return nested.shard_map(
        node, lambda *shards: tuple(call(node.params["jaxpr"], shards)), in_specs, out_specs
    )(*groups)


def in_specs(node: Node) -> Sequence[Any]:
    """How a `scan` or a `shard_map` hands each operand to its body."""
    carried, sliced = nested.roles(node)
    roles = (
        CARRIED if i in carried else x.aval.shape[0] if i in sliced else FIXED
        for i, x in enumerate(node.inputs)
    )
    return node.params.get("in_specs") or [*roles]


def out_specs(node: Node) -> Sequence[Any]:
    carries = len(nested.roles(node)[0])
    return node.params.get("out_specs") or [
        CARRIED if i < carries else node.params["length"] for i in range(len(node.outputs))
    ]


def spec_of_residual(node: Node, aval: Any) -> Any:
    """In a `shard_map` it gets a first axis, along which the devices' own lie."""
    if node.name == "scan":
        return node.params["length"]
    manual = node.params["newly_manual_axes"]
    varying = aval.manual_axis_type.varying & manual if node.params["check_vma"] else manual
    return jax.P(tuple(name for name in node.params["mesh"].axis_names if name in varying) or None)


def _scan(node: Node, groups: list[Any], call: Call) -> Sequence[Any]:
    carried, params = nested.roles(node)[0], node.params

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = call(params["jaxpr"], [*groups[: carried.start], *([x] for x in carry), *slices])
        return list(results[: len(carried)]), list(results[len(carried) :])

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, [groups[i][0] for i in carried], groups[carried.stop :], **options)
    return [*carry, *stacked]


def _while(node: Node, groups: list[Any], call: Call) -> Sequence[Any]:
    params, carried = node.params, nested.roles(node)[0]
    split = params["cond_nconsts"]

    def step(carry: list[Any]) -> list[Any]:
        return list(
            call(params["body_jaxpr"], [*groups[split : carried.start], *([x] for x in carry)], split)
        )

    def goes_on(carry: list[Any]) -> jax.Array:
        consts = [group[0] for group in groups[:split]]
        return internals.evaluate(params["cond_jaxpr"], *consts, *carry)[0]

    return lax.while_loop(goes_on, step, [groups[i][0] for i in carried])


def _cond(node: Node, groups: list[Any], call: Call) -> Sequence[Any]:
    branches = [lambda body=body: call(body, groups[1:], 1) for body in node.params["branches"]]
    return lax.switch(groups[0][0], branches)


def _checkpoint(node: Node, groups: list[Any], call: Call) -> Sequence[Any]:
    """Once it is differentiated, all that is left of one is a barrier."""
    prevents = node.params["prevent_cse"]
    if not node.params["differentiated"]:
        options = {"policy": node.params["policy"], "prevent_cse": any(jax.tree.leaves(prevents))}
        return jax.checkpoint(lambda own: call(node.params["jaxpr"], own), **options)(groups)
    barred = [i for i in range(len(groups)) if (prevents[i] if isinstance(prevents, tuple) else prevents)]
    behind = dict(zip(barred, lax.optimization_barrier([groups[i] for i in barred]), strict=True))
    return call(node.params["jaxpr"], [behind.get(i, group) for i, group in enumerate(groups)])


_REBINDERS = {"scan": _scan, "while": _while, "cond": _cond, "remat2": _checkpoint}
