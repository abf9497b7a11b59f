"""Carries `accelerate` into the functions that a step calls: `jit`, control flow and custom derivatives."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.interpreters.ad import Zero, instantiate_zeros

from jaxgemm._api.packed import Packed, unpacked
from jaxgemm._transforms.graph import Node

if TYPE_CHECKING:
    from jaxgemm._transforms.rewrite import Rewriter

# JAX keys its compilations on a jaxpr's identity, so the same jaxpr must keep giving the same rewrite.
_rewritten: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def run(rewriter: "Rewriter", node: Node, args: list[Any]) -> Sequence[Any]:
    """`Packed` has one leaf, so it takes an array's place among a step's operands and nothing else moves."""
    params = node.eqn.params
    if node.name in _REBUILT:
        with node.eqn.ctx.manager:
            return _REBUILT[node.name](rewriter, node, args)

    def rewrite(jaxpr: Any, inner_args: Sequence[Any] | None = None) -> Any:
        with node.eqn.ctx.manager:
            return _rewrite(rewriter, jaxpr, inner_args)

    match node.name:
        case "jit" | "remat2" | "checkpoint":
            changed = {"jaxpr": rewrite(params["jaxpr"], args)}
        case "closed_call":
            changed = {"call_jaxpr": rewrite(params["call_jaxpr"], args)}
        case "cond":
            changed = {"branches": tuple(rewrite(branch, args[1:]) for branch in params["branches"])}
        case "while":
            split = params["cond_nconsts"]
            consts = split + params["body_nconsts"]
            args[consts:] = carry = [unpacked(x) for x in args[consts:]]
            changed = {
                "cond_jaxpr": rewrite(params["cond_jaxpr"], args[:split] + carry),
                "body_jaxpr": rewrite(params["body_jaxpr"], args[split:]),
            }
        case "scan":
            args = _scan_operands(node, args)
            changed = {"jaxpr": rewrite(params["jaxpr"], args)}
        case "custom_linear_solve":
            args = [unpacked(x) for x in args]
            changed = {"jaxprs": params["jaxprs"]._make(x and rewrite(x) for x in params["jaxprs"])}
        case _:  # someone else's kernel, say
            args, changed = [unpacked(x) for x in args], {}
    return node.bind([_leaf(x) for x in args], **changed)


def _leaf(x: Any) -> Any:
    return x._data if isinstance(x, Packed) else x


def _with_leaves(templates: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
    pairs = zip(templates, leaves, strict=True)
    return [Packed(leaf, x._packing, x._transposed) if isinstance(x, Packed) else leaf for x, leaf in pairs]


def _templates(args: Sequence[Any]) -> list[Any]:
    """Which arguments are packed and how, without holding on to any array."""
    return _with_leaves(args, [None] * len(args))


def _rewrite(rewriter: "Rewriter", jaxpr: Any, args: Sequence[Any] | None) -> Any:
    avals = [var.aval for var in getattr(jaxpr, "jaxpr", jaxpr).invars]
    templates = _templates(args or avals)
    for i, x in enumerate(args or ()):
        if isinstance(x, Packed):
            packed = jax.typeof(x._data)
            dropped = packed.ndim - avals[i].ndim  # a scan's leading axis
            spec = jax.P(*packed.sharding.spec.partitions[dropped:])
            avals[i] = packed.update(shape=packed.shape[dropped:], sharding=packed.sharding.update(spec=spec))
    key = rewriter.request, jax.tree.structure(templates), tuple(avals)
    versions = _rewritten.setdefault(jaxpr, {})
    if key not in versions:
        new = jax.make_jaxpr(lambda *leaves: rewriter.evaluate(jaxpr, _with_leaves(templates, leaves)))(
            *avals
        )
        is_open = Jaxpr is not ClosedJaxpr and isinstance(jaxpr, Jaxpr)  # one class from JAX 0.11 on
        versions[key] = new.jaxpr if is_open else new
    return versions[key]


def _scan_operands(node: Node, args: list[Any]) -> list[Any]:
    """Unpacks what a scan carries, and any matrix that it would take apart."""
    body = node.eqn.params["jaxpr"]
    sliced = [value.aval.ndim > aval.ndim for value, aval in zip(node.inputs, body.in_avals, strict=True)]
    carried = sum(
        value.aval.ndim == aval.ndim for value, aval in zip(node.outputs, body.out_avals, strict=True)
    )
    consts = len(args) - sum(sliced) - carried
    return [x if i < consts or (sliced[i] and x.ndim > 2) else unpacked(x) for i, x in enumerate(args)]


def _shard_map(rewriter: "Rewriter", node: Node, args: list[Any]) -> Sequence[Any]:
    params = node.eqn.params
    args = [
        unpacked(x) if isinstance(x, Packed) and any(spec.partitions[x.ndim - 2 :]) else x
        for x, spec in zip(args, params["in_specs"], strict=True)
    ]
    return jax.shard_map(
        lambda *shards: tuple(rewriter.evaluate(params["jaxpr"], shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*args)


def _bodies(
    rewriter: "Rewriter", node: Node, args: list[Any]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A function with custom derivatives: its rewritten body, and the original with its rules.

    The second takes the leaves as a list and, by position, those of them that are being differentiated.
    """
    templates = _templates(args)

    def body(*leaves: Any) -> list[Any]:
        return rewriter.evaluate(node.eqn.params["call_jaxpr"], _with_leaves(templates, leaves))

    def original(leaves: Sequence[Any], moving: dict[int, Any]) -> list[Any]:
        leaves = [moving.get(i, leaf) for i, leaf in enumerate(leaves)]
        return list(node.bind([unpacked(x) for x in _with_leaves(templates, leaves)]))

    return body, original


def _custom_jvp(rewriter: "Rewriter", node: Node, args: list[Any]) -> Sequence[Any]:
    body, original = _bodies(rewriter, node, args)

    @rewriter.function
    def derivative(leaves: Sequence[Any], tangents: dict[int, Any]) -> Any:
        return jax.jvp(functools.partial(original, leaves), ({i: leaves[i] for i in tangents},), (tangents,))

    def rule(leaves: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return derivative(leaves, {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)})

    function: Any = jax.custom_jvp(body)
    function.defjvp(rule, symbolic_zeros=True)
    return function(*map(_leaf, args))


def _custom_vjp(rewriter: "Rewriter", node: Node, args: list[Any]) -> Sequence[Any]:
    body, original = _bodies(rewriter, node, args)
    count = len(args)

    @rewriter.function
    def linearised(leaves: Sequence[Any], moving: dict[int, Any]) -> Any:
        return jax.vjp(functools.partial(original, leaves), moving)

    def forward(*primals: Any) -> Any:
        return linearised(
            [x.value for x in primals], {i: x.value for i, x in enumerate(primals) if x.perturbed}
        )

    def backward(pullback: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        cotangents = [
            instantiate_zeros(Zero(t.aval)) if isinstance(t, SymbolicZero) else t for t in cotangents
        ]
        (pulled,) = rewriter.function(lambda pullback, cotangents: pullback(cotangents))(pullback, cotangents)
        return tuple(pulled.get(i) for i in range(count))

    function: Any = jax.custom_vjp(body)
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*map(_leaf, args))


# Steps that are made anew through JAX's public functions, since their parameters hold more than jaxprs.
_REBUILT = {"shard_map": _shard_map, "custom_jvp_call": _custom_jvp, "custom_vjp_call": _custom_vjp}
