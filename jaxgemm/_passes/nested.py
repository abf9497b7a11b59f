"""Carries a scope into the bodies that cannot be opened up: control flow, `shard_map`, checkpoints."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from jaxgemm._core.blocks import VALUE_TYPES
from jaxgemm._ir import constants
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.importer import holds_products
from jaxgemm._ir.nodes import Node, Scope, Value
from jaxgemm._ir.scope import enter
from jaxgemm._jax import internals
from jaxgemm._ops.rearrange import Rearrange, rearrange_p

Unpackings = tuple[Rearrange | None, ...]  # for each operand that is passed packed, how to unpack it
_ENTERED = "jit", "remat2", "checkpoint", "cond", "while", "scan", "shard_map", "custom_linear_solve"

# JAX keys its compilations on a jaxpr's identity, so the same body must keep giving the same wrapper.
# A wrapper is traced anew and does not refer to its key, so both die with the user's function.
_wrapped: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Body(NamedTuple):
    jaxpr: Any
    scope: Scope
    packed: Unpackings = ()


def is_entered(node: Node) -> bool:
    return node.scope.request is not None and node.name in _ENTERED and holds_products(node.eqn)


def enter_bodies(graph: Graph) -> Graph:
    """Packed weights have the rank of the array that they stand for, so they simply take its place."""
    for node in graph.nodes:
        if is_entered(node) and not node.composite:
            pairs = zip(node.inputs, _unpackings(node), strict=True)
            operands = [x.unpacking.source if x.unpacking and op else x for x, op in pairs]
            graph.convert(node, Nested(node.name, [*_scoped_bodies(node)]), operands)
    return graph.commit()


@dataclass
class Nested:
    """A step whose bodies each go through the pipeline when they are lowered."""

    name: str
    bodies: list[Body]

    def run(self, node: Node, arrays: Sequence[Any]) -> Sequence[Any]:
        if self.name == "shard_map":  # its body can be traced only on its mesh
            (body,), specs = self.bodies, node.params["in_specs"]
            return shard_map(node, lambda *shards: tuple(_call(body, *shards)), specs)(*arrays)
        return node.bind(arrays, **with_jaxprs(node, [*map(_wrap, self.bodies)]))

    def report(self) -> Iterator[Body]:
        return iter(self.bodies)


def jaxprs_of(node: Node) -> list[Any]:
    return [jaxpr for jaxpr, _ in _bodies(node, ())]


def with_jaxprs(node: Node, jaxprs: list[Any]) -> dict[str, Any]:
    """The parameters that put these in the place of `jaxprs_of(node)`."""
    match node.name:
        case "while":
            return {"cond_jaxpr": jaxprs[0], "body_jaxpr": jaxprs[1]}
        case "cond":
            return {"branches": tuple(jaxprs)}
        case "custom_linear_solve":
            return {"jaxprs": (own := node.params["jaxprs"])._make(x and jaxprs.pop(0) for x in own)}
    return {"jaxpr": jaxprs[0]}


def _scoped_bodies(node: Node) -> Iterator[Body]:
    """Each holds the known arrays that the step passes to it unchanged, where its regions can find them."""
    carried, sliced = roles(node)
    first = node.params.get("cond_nconsts", 0)  # of the operands that the body gets
    replaced = tuple(operand - first for operand in carried if node.name in ("scan", "while"))
    scope = replace(node.scope, activation="", marks_results=False, replaced=replaced)
    is_fixed = [
        i not in carried and i not in sliced and node.name != "shard_map" for i in range(len(node.inputs))
    ]
    pairs = zip(node.inputs, is_fixed, strict=True)
    known = [
        x if fixed and x.is_known and x.aval.ndim and not _is_expanded(x) else None for x, fixed in pairs
    ]
    for (body, packed), (_, own) in zip(_bodies(node, _unpackings(node)), _bodies(node, known), strict=True):
        yield Body(constants.embed_known(body, own) if any(own) else body, scope, packed)


def _is_expanded(x: Value) -> bool:
    return bool(x.quantized_size) and x.aval.dtype not in VALUE_TYPES


def _bodies(node: Node, unpackings: Any) -> Iterator[tuple[Any, Any]]:
    """With the entries for each one's arguments, given one for each of the step's operands."""
    params = node.params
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


def shard_map(
    node: Any, function: Callable[..., Any], in_specs: Sequence[Any], out_specs: Any = None
) -> Callable[..., Any]:
    params = node.params
    return jax.shard_map(
        function,
        mesh=params["mesh"],
        in_specs=tuple(in_specs),
        out_specs=tuple(params["out_specs"] if out_specs is None else out_specs),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )


def inside(eqn: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, where it can trace the steps of the equation's bodies. It takes and returns no arrays."""

    def placed(*args: Any) -> Any:
        with eqn.ctx.manager:
            if eqn.primitive.name != "shard_map":
                return function(*args)
            found: list[Any] = []
            jax.eval_shape(shard_map(eqn, lambda: found.append(function(*args)) or (), (), ()))  # type: ignore[func-returns-value]
            return found[0]

    return placed


def roles(node: Node) -> tuple[range, range]:
    """The operands that the step changes, and those that it takes apart along their first axis."""
    count, params = len(node.inputs), node.params
    if node.name == "scan":
        body = params["jaxpr"]
        first = count - sum(x.aval.shape != y.shape for x, y in zip(node.inputs, body.in_avals, strict=True))
        carries = sum(x.aval.shape == y.shape for x, y in zip(node.outputs, body.out_avals, strict=True))
        return range(first - carries, first), range(first, count)
    if node.name == "while":
        return range(params["cond_nconsts"] + params["body_nconsts"], count), range(0)
    return range(count if node.name == "custom_linear_solve" else 0), range(0)


def _wrap(body: Body) -> Any:
    versions = _wrapped.setdefault(body.jaxpr, {})
    if body[1:] not in versions:
        avals = [var.aval for var in internals.open_jaxpr(body.jaxpr)[0].invars]
        for index, op in enumerate(body.packed):
            avals[index] = op.packed_aval(avals[index]) if op else avals[index]
        versions[body[1:]] = internals.like(
            body.jaxpr, jax.make_jaxpr(functools.partial(_call, body))(*avals)
        )
    return versions[body[1:]]


def _call(body: Body, *args: Any) -> Sequence[Any]:
    def unpacking(*args: Any) -> Sequence[Any]:
        whole = [rearrange_p.bind(x, op=op)[0] if op else x for x, op in zip(args, body.packed, strict=False)]
        return internals.evaluate(body.jaxpr, *whole, *args[len(whole) :])

    return enter(body.scope, unpacking, args)


def _unpackings(node: Node) -> Unpackings:
    """Weights stay packed unless the step changes them or takes their matrices apart."""
    ops, (carried, sliced) = [x.unpacking and x.unpacking.op for x in node.inputs], roles(node)
    for index in sliced:
        if op := ops[index]:
            ops[index] = replace(op, batch_rank=op.batch_rank - 1, origin=None) if op.batch_rank else None
    if node.name == "shard_map":
        for index, (op, spec) in enumerate(zip(ops, node.params["in_specs"], strict=True)):
            if op and any(spec.partitions):
                ops[index] = None if any(spec.partitions[op.batch_rank :]) else replace(op, origin=None)
    return tuple(None if index in carried else op for index, op in enumerate(ops))
