"""The product primitive: its derivative, transposition and batching rules, written once for all backends."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ad_checkpoint, lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from jaxgemm._core import affine
from jaxgemm._ops import operation, primitives, sharding
from jaxgemm._ops.labels import align, insert_label, new_label, sum_to
from jaxgemm._ops.matmul import Affine, Gemm
from jaxgemm._ops.matricize import Factor
from jaxgemm._ops.operation import as_arrays, is_zero, partial_jvp
from jaxgemm._ops.rearrange import rearrange

gemm_p = primitives.define("gemm")


class Operands(NamedTuple):
    """The primitive's arguments, or anything parallel to them, by name. None for those that are absent."""

    a: Any
    b: Any
    c: Any
    alpha: Any
    beta: Any

    @classmethod
    def labels(cls, op: Gemm) -> "Operands":
        return cls(op.a.labels, op.b.labels, *op.affine)

    @classmethod
    def of(cls, op: Gemm, values: Sequence[Any]) -> "Operands":
        given = iter(values)
        return cls._make(None if labels is None else next(given) for labels in cls.labels(op))

    def aligned(self, op: Gemm) -> list[Any]:
        """c, alpha and beta, each ready to broadcast against the result."""
        pairs = zip(self[2:], op.affine, strict=True)
        return [None if labels is None else align(x, labels, op.out) for x, labels in pairs]


def bind(op: Gemm, *operands: Any, wanted: Any = None) -> jax.Array:
    return operation.bind(gemm_p, op, *(x for x in operands if x is not None), wanted=wanted)[0]


def _in_two_steps(op: Gemm, reason: str, *operands: Any) -> jax.Array:
    x = Operands(*operands)
    product = bind(replace(op.bare(op.acc_dtype(x.a)), unfused=reason), x.a, x.b)
    return affine.combine(product, *x.aligned(op)).astype(op.out_dtype)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: Gemm) -> tuple[Sequence[Any], Sequence[Any]]:
    """With z = alpha * a @ b + beta * c, dz = alpha * (da @ b + a @ db) + dalpha * a @ b + d(beta * c)."""
    x = Operands.of(op, as_arrays(primals))
    dx = Operands.of(op, [None if is_zero(t) else t for t in as_arrays(tangents)])
    acc_dtype = op.acc_dtype(x.a)
    if dx.alpha is not None:  # z cannot give the bare product back when alpha is 0
        reason = "the derivative in alpha needs the bare product"
        z, dz = partial_jvp(functools.partial(_in_two_steps, op, reason), x, dx)
        return [z], [dz]

    (z,) = gemm_p.bind(*primals, op=op)
    linear = replace(op.bare(acc_dtype, keep_alpha=True), request=op.request.for_derivatives(), unfused="")
    pairs = (dx.a, x.b), (x.a, dx.b)
    terms = [bind(linear, a, b, x.alpha) for a, b in pairs if a is not None and b is not None]
    if dx.c is not None or dx.beta is not None:

        def addend(c: jax.Array, beta: jax.Array | None) -> jax.Array:
            c, _, beta = x._replace(c=c, beta=beta).aligned(op)
            placed = sharding.explicit(jax.typeof(z))
            return jnp.broadcast_to(affine.addend(c, beta, acc_dtype), z.shape, out_sharding=placed)

        terms.append(partial_jvp(addend, (x.c, x.beta), (dx.c, dx.beta))[1])
    return [z], [functools.reduce(jnp.add, terms).astype(op.out_dtype)]


def _transpose(cotangents: Sequence[Any], *operands: Any, op: Gemm) -> list[Any]:
    """The cotangent of one factor is the product of the result's with the other: only the labels move."""
    (cotangent,) = cotangents
    if is_zero(cotangent):
        return [None] * len(operands)
    x = Operands.of(op, as_arrays(operands))
    return [
        (_factor_cotangent if name in ("a", "b") else _epilogue_cotangent)(
            op, x, name, jnp.asarray(cotangent)
        )
        if ad.is_undefined_primal(operand)
        else None
        for name, operand in x._asdict().items()
        if operand is not None
    ]


def _epilogue_cotangent(op: Gemm, x: Any, name: str, cotangent: jax.Array) -> Any:
    """c pairs with beta, and alpha with the bare product."""
    acc_dtype = op.acc_dtype(getattr(x.a, "aval", x.a))
    cotangent = cotangent.astype(acc_dtype)
    partner = "beta" if name == "c" else "c"
    if name == "alpha":
        cotangent *= bind(op.bare(acc_dtype), x.a, x.b)
    elif getattr(x, partner) is not None:
        cotangent *= align(getattr(x, partner), getattr(op.affine, partner), op.out).astype(acc_dtype)
    return sum_to(cotangent, op.out, getattr(op.affine, name)).astype(getattr(x, name).aval.dtype)


def _factor_cotangent(op: Gemm, x: Any, name: str, cotangent: jax.Array) -> jax.Array:
    other_name = "b" if name == "a" else "a"
    aval, packing = getattr(x, name).aval, getattr(op, name).packing
    backward = Gemm(
        a=Factor(op.out),
        b=getattr(op, other_name),
        after=Affine(alpha=op.affine.alpha),
        out=getattr(op, name).labels,
        out_dtype=aval.dtype,
        cotangent_dtype=op.cotangent_dtype,
        request=op.request.for_derivatives(),
        precision=op.precision,
        f16_accumulation=op.f16_accumulation and op.cotangent_dtype == aval.dtype,
    )
    alpha = x.alpha
    if alpha is not None and not set(op.affine.alpha or ()) <= set(backward.out):
        # alpha varies along an axis that this product sums over, so it has to go in first.
        cotangent = cotangent.astype(alpha.dtype) * align(alpha, op.affine.alpha or (), op.out)
        alpha = None
        backward = backward.bare(aval.dtype)
    factors = (value.astype(op.cotangent_dtype) for value in (cotangent, getattr(x, other_name)))
    result = bind(backward, *factors, alpha)
    if packing:
        result = rearrange(result, packing, False, op.request.for_derivatives())
    return sharding.reshard(result, aval.sharding)


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], *, op: Gemm
) -> tuple[Sequence[Any], list[int]]:
    """A mapped axis is one more label, on the operands that have it."""
    x, mapped = Operands.of(op, as_arrays(operands)), Operands.of(op, axes)
    if mapped.a is None and mapped.b is None:
        reason = "vmap maps only the epilogue, so the product is computed once"
        return [jax.vmap(functools.partial(_in_two_steps, op, reason), tuple(mapped))(*x)], [0]

    for name, packing in ("a", op.a.packing), ("b", op.b.packing):
        if packing and (axis := getattr(mapped, name)):
            x = x._replace(**{name: jnp.moveaxis(getattr(x, name), axis, 0)})
            mapped = mapped._replace(**{name: 0})
    label = new_label(*op.operand_labels)
    pairs = zip(Operands.labels(op), mapped, strict=True)
    a, b, *others = Operands._make(x if x is None else insert_label(x, axis, label) for x, axis in pairs)
    factors = op.a._replace(labels=a), op.b._replace(labels=b)
    batched = replace(op.with_factors(factors), after=Affine(*others), out=(label, *op.out))
    return [bind(batched, *x)], [0]


def _save_or_recompute(
    policy: Callable[..., Any], unknown: Sequence[bool], at_hand: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """Under `checkpoint`: asks the policy what it would do with the `dot_general` that this stands for."""
    op = eqn.params["op"]
    needed = [x for x, here in zip(eqn.invars, at_hand, strict=True) if isinstance(x, Var) and not here]
    if any(unknown):
        return None, eqn, [True], [True], needed
    verdict = policy(
        lax.dot_general_p,
        *(x.aval for x in eqn.invars[:2]),
        dimension_numbers=op.dimension_numbers,
        precision=(op.precision, op.precision),
        preferred_element_type=op.out_dtype,
        out_sharding=None,
    )
    if verdict is True or verdict is ad_checkpoint.Saveable:
        return eqn, None, [False], [False], []
    return eqn, eqn, [False], [True], needed


ad.primitive_jvps[gemm_p] = _jvp
ad.primitive_transposes[gemm_p] = _transpose
batching.primitive_batchers[gemm_p] = _batch
pe.partial_eval_jaxpr_custom_rules[gemm_p] = _save_or_recompute
