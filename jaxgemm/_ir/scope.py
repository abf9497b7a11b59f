"""The primitive behind `accelerate` and fused activations: a call whose body is rewritten only as it runs.

To `grad`, `vmap`, `checkpoint` and all others it is a plain call of the function as written. So they do
exactly what they would do without jaxgemm, and what gets fused is their outcome.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from jaxgemm._dispatch import registry
from jaxgemm._ir import constants
from jaxgemm._ir.names import RESULT, SCOPE
from jaxgemm._ir.nodes import Scope
from jaxgemm._jax import internals
from jaxgemm._ops import operation

scope_p = internals.call_primitive(SCOPE)  # `_passes/lowering.py` runs it


def enter(scope: Scope, function: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Sequence[Any]:
    """`function(*args)` in the scope. It is traced once, and anew at every call."""
    return call(scope, trace(scope, function, args), args)


def trace(scope: Scope, function: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Any:
    def body(*arrays: Any) -> list[Any]:
        return [_mark(x) if scope.marks_results else x for x in function(*arrays)]

    body.__name__ = getattr(function, "__name__", "scope")
    return jax.make_jaxpr(body)(*args)


def call(scope: Scope, traced: Any, args: Sequence[Any]) -> Sequence[Any]:
    if scope.request and jax.default_backend() == "cpu" and _may_run_on_host(scope.request.backend):
        traced, args = constants.embed(traced, args)
    internals.tell_devices_apart(scope_p)
    scope = replace(scope, x64=scope.x64 or _has_wide_types(traced.jaxpr))
    return internals.bind_call(scope_p, traced, args, scope=scope)


def _has_wide_types(jaxpr: Any) -> bool:
    """As under an `enable_x64` within the function."""
    variables = itertools.chain(jaxpr.invars, jaxpr.constvars, *(eqn.outvars for eqn in jaxpr.eqns))
    inner = (x for eqn in jaxpr.eqns for x in jaxprs_in_params(eqn.params))
    return operation.needs_x64(x.aval for x in variables) or any(map(_has_wide_types, inner))


def _may_run_on_host(backend: str | None) -> bool:
    """Such a backend can keep its own copy of a constant."""
    return backend is None or any(x.runs_on_host for x in registry.named(backend))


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
