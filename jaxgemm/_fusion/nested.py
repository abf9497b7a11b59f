"""Carries a scope into the bodies that cannot be opened up: control flow, `shard_map`, checkpoints."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxgemm._core import jax_compat
from jaxgemm._core.blocks import VALUE_TYPES
from jaxgemm._fusion import constants
from jaxgemm._fusion.graph import Node, Scope, Value, holds_products
from jaxgemm._primitives.rearrange import Rearrange, rearrange_p

Enter = Callable[[Scope, Callable[..., Sequence[Any]], Sequence[Any]], Sequence[Any]]
Unpackings = tuple[Rearrange | None, ...]  # for each operand that is passed packed, how to unpack it
_ENTERED = "jit", "remat2", "checkpoint", "cond", "while", "scan", "shard_map", "custom_linear_solve"

# JAX keys its compilations on a jaxpr's identity, so the same body must keep giving the same wrapper.
# A wrapper is traced anew and does not refer to its key, so both die with the user's function.
_wrapped: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def is_entered(node: Node) -> bool:
    return node.scope.request is not None and node.name in _ENTERED and holds_products(node.eqn)


def inner_scope(node: Node) -> Scope:
    carried = roles(node)[0] if node.name in ("scan", "while") else ()
    first = node.eqn.params.get("cond_nconsts", 0)  # of the operands that the body gets
    replaced = tuple(operand - first for operand in carried)
    return replace(node.scope, activation="", marks_results=False, is_outermost=False, replaced=replaced)


def operands(node: Node) -> list[Value]:
    """Packed weights have the rank of the array that they stand for, so they simply take its place."""
    pairs = zip(node.inputs, _unpackings(node), strict=True)
    return [x.unpacking.source if x.unpacking and op else x for x, op in pairs]


def bodies(node: Node) -> Iterator[tuple[Any, Unpackings]]:
    """Each holds the known arrays that the step passes to it unchanged, where its regions can find them."""
    carried, sliced = roles(node)
    fixed = (
        None if i in carried or i in sliced or node.name == "shard_map" else x
        for i, x in enumerate(node.inputs)
    )
    known = [x if x and x.is_known and x.aval.ndim and not _is_expanded(x) else None for x in fixed]
    for (body, unpackings), (_, own) in zip(
        _bodies(node, _unpackings(node)), _bodies(node, known), strict=True
    ):
        yield constants.embed_known(body, own) if any(own) else body, unpackings


def _is_expanded(x: Value) -> bool:
    return bool(x.quantized_size) and x.aval.dtype not in VALUE_TYPES


def _bodies(node: Node, unpackings: Any) -> Iterator[tuple[Any, Any]]:
    """With the entries for each one's arguments, given one for each of the step's operands."""
    params = node.eqn.params
    if node.name == "while":
        split, carry = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        yield params["cond_jaxpr"], unpackings[:split] + unpackings[carry:]
        yield params["body_jaxpr"], unpackings[split:]
    elif node.name == "cond":
        yield from ((branch, unpackings[1:]) for branch in params["branches"])
    elif node.name == "custom_linear_solve":
        yield from ((jaxpr, ()) for jaxpr in params["jaxprs"] if jaxpr)
    else:
        yield params["jaxpr"], unpackings


def run(node: Node, args: Sequence[Any], enter: Enter) -> Sequence[Any]:
    scope, params = inner_scope(node), node.eqn.params
    if node.name == "shard_map":  # its body can be traced only on its mesh
        call = functools.partial(_call, *next(bodies(node)))
        return shard_map(node, lambda *shards: tuple(enter(scope, call, shards)), params["in_specs"])(*args)
    wrapped = [_wrap(body, unpackings, scope, enter) for body, unpackings in bodies(node)]
    match node.name:
        case "while":
            return node.bind(args, cond_jaxpr=wrapped[0], body_jaxpr=wrapped[1])
        case "cond":
            return node.bind(args, branches=tuple(wrapped))
        case "custom_linear_solve":
            jaxprs = params["jaxprs"]
            return node.bind(args, jaxprs=jaxprs._make(x and wrapped.pop(0) for x in jaxprs))
    return node.bind(args, jaxpr=wrapped[0])


def shard_map(node: Node, function: Callable[..., Any], in_specs: Sequence[Any]) -> Callable[..., Any]:
    params = node.eqn.params
    return jax.shard_map(
        function,
        mesh=params["mesh"],
        in_specs=tuple(in_specs),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )


def roles(node: Node) -> tuple[range, range]:
    """The operands that the step changes, and those that it takes apart along their first axis."""
    count, params = len(node.inputs), node.eqn.params
    if node.name == "scan":
        body = params["jaxpr"]
        first = count - sum(x.aval.shape != y.shape for x, y in zip(node.inputs, body.in_avals, strict=True))
        carries = sum(x.aval.shape == y.shape for x, y in zip(node.outputs, body.out_avals, strict=True))
        return range(first - carries, first), range(first, count)
    if node.name == "while":
        return range(params["cond_nconsts"] + params["body_nconsts"], count), range(0)
    return range(count if node.name == "custom_linear_solve" else 0), range(0)


def _wrap(body: Any, unpackings: Unpackings, scope: Scope, enter: Enter) -> Any:
    versions = _wrapped.setdefault(body, {})
    if (scope, unpackings) not in versions:
        avals = [var.aval for var in jax_compat.open_jaxpr(body)[0].invars]
        for index, op in enumerate(unpackings):
            avals[index] = op.packed_aval(avals[index]) if op else avals[index]
        call = functools.partial(_call, body, unpackings)
        traced = jax.make_jaxpr(lambda *args: enter(scope, call, args))(*avals)
        versions[scope, unpackings] = jax_compat.like(body, traced)
    return versions[scope, unpackings]


def _call(body: Any, unpackings: Unpackings, *args: Any) -> Sequence[Any]:
    whole = [rearrange_p.bind(x, op=op)[0] if op else x for x, op in zip(args, unpackings, strict=False)]
    return jax.core.eval_jaxpr(*jax_compat.open_jaxpr(body), *whole, *args[len(whole) :])


def _unpackings(node: Node) -> Unpackings:
    """Weights stay packed unless the step changes them or takes their matrices apart."""
    ops, (carried, sliced) = [x.unpacking and x.unpacking.op for x in node.inputs], roles(node)
    for index in sliced:
        if op := ops[index]:
            ops[index] = replace(op, batch_rank=op.batch_rank - 1, origin=None) if op.batch_rank else None
    if node.name == "shard_map":
        for index, (op, spec) in enumerate(zip(ops, node.eqn.params["in_specs"], strict=True)):
            if op and any(spec.partitions):
                ops[index] = None if any(spec.partitions[op.batch_rank :]) else replace(op, origin=None)
    return tuple(None if index in carried else op for index, op in enumerate(ops))
