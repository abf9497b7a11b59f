"""`explain`: the plan of every product in a function, without running it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval as pe
from tabulate import tabulate

from jaxgemm._api.packed import Packed
from jaxgemm._core.target import Site
from jaxgemm._fusion.rewrite import Rewrite
from jaxgemm._fusion.scope import scope_p
from jaxgemm._planning import planner
from jaxgemm._planning.coverage import beyond_kernels
from jaxgemm._planning.planner import Plan
from jaxgemm._primitives.gemm import gemm_p
from jaxgemm._primitives.operation import plan_for
from jaxgemm._transforms.tracing import split_arrays

_COLUMNS = ("product", "epilogue", "backend", "kernel", "fused", "reason", "config")


class Plans(tuple[Plan, ...]):
    """A sequence of plans that prints as a table."""

    def __repr__(self) -> str:
        rows = [[getattr(plan, column) for column in _COLUMNS] for plan in self]
        return tabulate(rows, _COLUMNS, disable_numparse=True) if rows else "No matrix products."


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plans:
    """Which kernel each matrix product in `fn(*args, **kwargs)` gets, and why, in program order.

    Nothing is compiled or run, so arguments may be `jax.ShapeDtypeStruct`s. Only arrays are traced: other
    arguments stay static. Each plan has `backend`, `kernel`, `config`, `fused` and `reason`.
    """
    arrays, rebuild = split_arrays((args, kwargs), hold=Packed._is_worth_naming)

    def of_arrays(*arrays: jax.Array) -> list[Any]:
        args, kwargs = rebuild(arrays)
        return split_arrays(fn(*args, **kwargs))[0]

    traced = jax.make_jaxpr(of_arrays)(*arrays).jaxpr
    live, *_ = pe.dce_jaxpr_consts(traced, [True] * len(traced.outvars))  # as `jit` would
    site = Site(devices=_devices_in(live), purpose="explain")
    return Plans(plan for eqn in live.eqns for plan in _plans_of(eqn, site))


def _plans_of(eqn: JaxprEqn, site: Site) -> Iterator[Plan]:
    if eqn.primitive is scope_p:
        for found in Rewrite(eqn.params["call_jaxpr"], eqn.params["scope"], site).all_plans():
            yield from [found] if isinstance(found, Plan) else _plans_of(found.eqn, site)
    elif eqn.primitive is gemm_p:
        with eqn.ctx.manager:
            plan = plan_for(eqn.params["op"], [x.aval for x in eqn.invars], site)
        yield plan
    elif eqn.primitive.name == "dot_general":
        yield _left_to_xla(eqn)
    elif eqn.primitive.name != "pallas_call":
        for inner in (x for jaxpr in jaxprs_in_params(eqn.params) for x in jaxpr.eqns):
            yield from _plans_of(inner, site)


def _devices_in(jaxpr: Any) -> int:
    """How many devices the shardings that are named anywhere in a computation span."""
    spans = [1]
    for eqn in jaxpr.eqns:
        named = (x for x in jax.tree.leaves(eqn.params) if isinstance(x, jax.sharding.NamedSharding))
        spans += [sharding.mesh.size for sharding in named]
        spans += map(_devices_in, jaxprs_in_params(eqn.params))
    return max(spans)


def _left_to_xla(eqn: Any) -> Plan:
    a, b, out = (x.aval for x in (*eqn.invars, *eqn.outvars))
    why = beyond_kernels(a, b, out.dtype, eqn.params)
    reason = f"no kernel covers {why}" if why else "a plain JAX product, out of the reach of `accelerate`"
    (a_summed, b_summed), (a_batch, b_batch) = eqn.params["dimension_numbers"]

    def size(x: Any, axes: Any) -> int:
        return math.prod(x.shape[axis] for axis in axes)

    m = size(a, set(range(a.ndim)) - {*a_summed, *a_batch})
    n = size(b, set(range(b.ndim)) - {*b_summed, *b_batch})
    batch = f"{size(a, a_batch)} x " if a_batch else ""
    return replace(planner.on_xla(reason), product=f"{batch}{m}x{n}x{size(a, a_summed)} {a.dtype}")
