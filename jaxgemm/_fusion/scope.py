"""The primitive behind `accelerate` and fused activations: a call whose body is rewritten only as it runs.

To `grad`, `vmap`, `checkpoint` and all others it is a plain call of the function as written. So they do
exactly what they would do without jaxgemm, and what gets fused is their outcome.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from jaxgemm._core import jax_compat
from jaxgemm._core.target import Site
from jaxgemm._fusion import constants, regions
from jaxgemm._fusion.graph import RESULT, SCOPE, Scope
from jaxgemm._primitives import fallback, operation, precompile


def enter(scope: Scope, function: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Sequence[Any]:
    """`function(*args)` in the scope. It is traced once, and anew at every call."""
    return call(scope, trace(scope, function, args), args)


def trace(scope: Scope, function: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Any:
    def body(*arrays: Any) -> list[Any]:
        return [_mark(x) if scope.marks_results else x for x in function(*arrays)]

    body.__name__ = getattr(function, "__name__", "scope")
    return jax.make_jaxpr(body)(*args)


def call(scope: Scope, traced: Any, args: Sequence[Any]) -> Sequence[Any]:
    if scope.request and scope.request.backend in (None, "opencl") and jax.default_backend() == "cpu":
        traced, args = constants.embed(traced, args)
    jax_compat.tell_devices_apart(scope_p)
    scope = replace(scope, x64=scope.x64 or _has_wide_types(traced.jaxpr))
    return jax_compat.bind_call(scope_p, traced, args, scope=scope)


def _has_wide_types(jaxpr: Any) -> bool:
    """As under an `enable_x64` within the function."""
    variables = itertools.chain(jaxpr.invars, jaxpr.constvars, *(eqn.outvars for eqn in jaxpr.eqns))
    inner = (x for eqn in jaxpr.eqns for x in jaxprs_in_params(eqn.params))
    return operation.needs_x64(x.aval for x in variables) or any(map(_has_wide_types, inner))


def _run(jaxpr: Any, *args: Any, scope: Scope, site: Site | None = None) -> Sequence[Any]:
    with jax.enable_x64(scope.x64), operation.usual_promotion():
        rewrite = regions.rewrite(jaxpr, scope, site)
        if rewrite.changes_anything:
            return rewrite.run(args, enter)
        return jax.core.eval_jaxpr(*jax_compat.open_jaxpr(jaxpr), *args)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, call_jaxpr: Any, scope: Scope, **_: Any) -> Any:
    scope = replace(scope, is_outermost=jax_compat.is_lowering_main())
    if not scope.replaced:
        scope = replace(scope, replaced=jax_compat.donations(args, ctx.avals_in, ctx.avals_out))

    def lower(site: Site) -> Any:
        run = functools.partial(_run, call_jaxpr, scope=scope, site=site if site.platform else None)
        with jax.enable_x64(scope.x64):
            return mlir.lower_fun(run)(ctx, *args)

    with precompile.beside_lowering(site := operation.site_of(ctx)):
        return fallback.retrying(ctx, site, lower)


scope_p = jax_compat.call_primitive(SCOPE, _run)
mlir.register_lowering(scope_p, _lower, cacheable=False)

# Differentiation adds results to a call: all that the backward pass needs. XLA writes few of them, and
# recomputes the others. So that a kernel does not write them all, this identity marks the function's own.
result_p = Primitive(RESULT)
result_p.def_impl(lambda x, backward: x)
result_p.def_abstract_eval(lambda x, backward: x)
mlir.register_lowering(result_p, lambda ctx, x, backward: [x])
ad.deflinear2(result_p, lambda ct, x, backward: [result_p.bind(ct, backward=not backward)])
batching.defvectorized(result_p)


def _mark(x: Any) -> Any:
    is_float = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
    return result_p.bind(x, backward=False) if is_float else x
