"""The product primitive: its derivative, transposition and batching rules, written once for all backends."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from jaxgemm._core import affine
from jaxgemm._core.problem import Operands
from jaxgemm._primitives import operation, sharding
from jaxgemm._primitives.labels import align, insert_label, new_label, sum_to
from jaxgemm._primitives.operation import is_zero, partial_jvp
from jaxgemm._primitives.product import Axes, Gemm
from jaxgemm._primitives.rearrange import rearrange

gemm_p = operation.define("gemm")


def bind(op: Gemm, *operands: Any, wanted: Any = None) -> Sequence[jax.Array]:
    return operation.bind(gemm_p, op, *(x for x in operands if x is not None), wanted=wanted)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: Gemm) -> tuple[Sequence[Any], Sequence[Any]]:
    """With z = alpha * a @ b + beta * c, dz = alpha * (da @ b + a @ db) + dalpha * a @ b + d(beta * c)."""
    x, dx = op.named(primals), op.named([None if is_zero(t) else t for t in tangents])
    acc_dtype = op.acc_dtype(x.a)
    if dx.b is not None:
        op = replace(op, b_origin=None)
    if dx.alpha is not None:
        return _jvp_outside_kernel(op, x, dx, acc_dtype)

    forward = op
    if op.activation and op.preactivation_dtype is None:
        # bf16 has f32's range, so it halves the traffic at the cost of a rounding that the result has anyway.
        narrow = op.out_dtype == jnp.bfloat16 and op.activation.is_smooth_away_from_zero
        forward = replace(op, preactivation_dtype=op.out_dtype if narrow else acc_dtype)
    results = gemm_p.bind(*primals, op=forward)

    linear = replace(op.bare(acc_dtype, keep_alpha=True), request=op.request.for_derivatives(), unfused="")
    terms: list[jax.Array] = []
    if dx.a is not None:
        terms += bind(linear, dx.a, x.b, x.alpha)
    if dx.b is not None:
        terms += bind(linear, x.a, dx.b, x.alpha)
    if dx.c is not None or dx.beta is not None:

        def addend(c: jax.Array, beta: jax.Array | None) -> jax.Array:
            c, _, beta = op.aligned(x._replace(c=c, beta=beta))
            like = jax.typeof(results[0])
            return jnp.broadcast_to(
                affine.addend(c, beta, acc_dtype), like.shape, out_sharding=_explicit(like)
            )

        terms.append(partial_jvp(addend, (x.c, x.beta), (dx.c, dx.beta))[1])
    dy = dz = functools.reduce(jnp.add, terms)
    if op.activation:
        assert op.activation.function is not None
        if op.cotangent_dtype == op.out_dtype == jnp.bfloat16:
            # Transposed, this rounds z's cotangent once for the products and the bias alike. Without the
            # barrier XLA also writes it out in f32. f16 is left alone: its tangents could overflow.
            dz = lax.optimization_barrier(dz.astype(op.out_dtype)).astype(acc_dtype)
        _, dy = jax.jvp(op.activation.function, (results[1].astype(acc_dtype),), (dz,))
    dtypes = op.result_dtypes
    return results[: len(dtypes)], [t.astype(dtype) for t, dtype in zip((dy, dz), dtypes, strict=False)]


def _explicit(aval: Any) -> Any:
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def _jvp_outside_kernel(op: Gemm, x: Operands, dx: Operands, acc_dtype: np.dtype) -> tuple[Any, Any]:
    """The derivative in alpha is the bare product, which z cannot give back when alpha is 0."""
    bare = replace(op.bare(acc_dtype), unfused="the derivative in alpha needs the bare product")

    def in_two_steps(*operands: Any) -> list[jax.Array]:
        return op.finish(bind(bare, *operands[:2])[0], Operands(*operands), differentiable=True)

    return partial_jvp(in_two_steps, x, dx)


def _transpose(cotangents: Sequence[Any], *operands: Any, op: Gemm) -> list[Any]:
    """The cotangent of one factor is the product of the result's with the other: only the labels move."""
    if op.activation:
        raise NotImplementedError(f"A product with the activation {op.activation} is not linear.")
    (cotangent,) = cotangents
    if is_zero(cotangent):
        return [None] * len(operands)
    x = op.named(operands)
    pulled: list[jax.Array | None] = []
    for name, labels in op.axes._asdict().items():
        if labels is None:
            continue
        if not ad.is_undefined_primal(getattr(x, name)):
            pulled.append(None)
        else:
            pull = _factor_cotangent if name in ("a", "b") else _epilogue_cotangent
            pulled.append(pull(op, x, name, jnp.asarray(cotangent)))
    return pulled


def _epilogue_cotangent(op: Gemm, x: Any, name: str, cotangent: jax.Array) -> Any:
    """c pairs with beta, and alpha with the bare product."""
    acc_dtype = op.acc_dtype(getattr(x.a, "aval", x.a))
    cotangent = cotangent.astype(acc_dtype)
    partner = "beta" if name == "c" else "c"
    if name == "alpha":
        cotangent *= bind(op.bare(acc_dtype), x.a, x.b)[0]
    elif getattr(x, partner) is not None:
        cotangent *= align(getattr(x, partner), getattr(op.axes, partner), op.out).astype(acc_dtype)
    return sum_to(cotangent, op.out, getattr(op.axes, name)).astype(getattr(x, name).aval.dtype)


def _factor_cotangent(op: Gemm, x: Any, name: str, cotangent: jax.Array) -> jax.Array:
    other_name = "b" if name == "a" else "a"
    aval, packing = getattr(x, name).aval, getattr(op, f"{name}_packing")
    backward = Gemm(
        axes=Axes(op.out, getattr(op.axes, other_name), alpha=op.axes.alpha),
        out=getattr(op.axes, name),
        out_dtype=aval.dtype,
        cotangent_dtype=op.cotangent_dtype,
        request=op.request.for_derivatives(),
        b_packing=getattr(op, f"{other_name}_packing"),
        precision=op.precision,
        half_sums=op.half_sums and op.cotangent_dtype == aval.dtype,
    )
    alpha = x.alpha
    if alpha is not None and not set(op.axes.alpha or ()) <= set(backward.out):
        # alpha varies along an axis that this product sums over, so it has to go in first.
        cotangent = cotangent.astype(alpha.dtype) * align(alpha, op.axes.alpha or (), op.out)
        alpha = None
        backward = backward.bare(aval.dtype)
    factors = (value.astype(op.cotangent_dtype) for value in (cotangent, getattr(x, other_name)))
    (result,) = bind(backward, *factors, alpha)
    if packing:
        result = rearrange(result, packing, False, op.request.for_derivatives())
    return sharding.reshard(result, aval.sharding)


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], *, op: Gemm
) -> tuple[Sequence[Any], list[int]]:
    """A mapped axis is one more label, on the operands that have it."""
    x, mapped = op.named(operands), op.named(axes)
    in_front = [0] * len(op.result_dtypes)
    if mapped.a is None and mapped.b is None:
        reason = "vmap maps only the epilogue, so the product is computed once"
        (product,) = bind(replace(op.bare(op.acc_dtype(x.a)), unfused=reason), x.a, x.b)
        finish = functools.partial(op.finish, product, differentiable=True)
        return jax.vmap(finish, (mapped,))(x), in_front

    for name, packing in ("a", op.a_packing), ("b", op.b_packing):
        if packing and (axis := getattr(mapped, name)):
            x, mapped = (
                x._replace(**{name: jnp.moveaxis(getattr(x, name), axis, 0)}),
                mapped._replace(**{name: 0}),
            )
    label = new_label(*op.operand_labels)
    pairs = zip(op.axes, mapped, strict=True)
    batched = replace(
        op,
        axes=Axes._make(
            labels if labels is None else insert_label(labels, axis, label) for labels, axis in pairs
        ),
        out=(label, *op.out),
        activation=op.activation and op.activation.batched(),
        b_origin=op.b_origin if mapped.b is None else None,
    )
    return bind(batched, *x), in_front


def _drop_unused(used: list[bool], *context: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Spares the kernel the writing of a pre-activation that no backward pass reads."""
    eqn = next(x for x in context if isinstance(x, JaxprEqn))  # its position depends on the JAX version
    if used == [True, False]:
        op = replace(eqn.params["op"], preactivation_dtype=None)
        eqn = eqn.replace(outvars=eqn.outvars[:1], params={"op": op})
    return [any(used)] * len(eqn.invars), eqn if any(used) else None


ad.primitive_jvps[gemm_p] = _jvp
ad.primitive_transposes[gemm_p] = _transpose
batching.primitive_batchers[gemm_p] = _batch
pe.dce_rules[gemm_p] = _drop_unused
