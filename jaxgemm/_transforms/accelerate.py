"""`accelerate`: any function, in a scope that gives its products to the kernels."""

import functools
import operator
import sys
import warnings
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

import jax
from jax.typing import DTypeLike

from jaxgemm._api.packed import Packed
from jaxgemm._api.stacked import as_arrays, has_quantized, stands_in
from jaxgemm._core import checks
from jaxgemm._core.problem import F16, F32
from jaxgemm._fusion.graph import Scope
from jaxgemm._fusion.scope import enter
from jaxgemm._planning.planner import Request
from jaxgemm._transforms.tracing import split_arrays

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Snapshot = tuple[list[Any], Any]  # a tree's leaves and its structure
_CHANGE_LOST = (
    "An accelerated function changed one of its arguments, and the change is lost. Return the new state, and "
    "store it outside: with NNX, put accelerate inside, on a pure function between nnx.split and nnx.update."
)


def accelerate(
    fn: Callable[Arguments, Result], *, backend: str | None = None, acc_dtype: DTypeLike | None = None
) -> Callable[Arguments, Result]:
    """`fn`, with its matrix products on jaxgemm's kernels and the elementwise steps after each folded in.

    `backend` is a preference: a product that it cannot run stays on XLA, and `explain` says so. Arguments may
    hold `Packed` and `Quantized` weights, which `fn` sees as float arrays, and `Stacked` trees. Only arrays
    are traced, at every call: put `jax.jit` outside. `acc_dtype=float16` lets f16 products sum in f16.
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, not {fn!r}.")
    if acc_dtype is not None and checks.canonical(acc_dtype) not in (F16, F32):
        raise ValueError(f"accelerate's acc_dtype must be None, float32 or float16, not {acc_dtype!r}.")
    half_sums = acc_dtype is not None and checks.canonical(acc_dtype) == F16
    request = replace(Request.parse(backend, strict=False), half_sums=half_sums)

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return _call(fn, Scope(request), (args, kwargs))

    return accelerated


def _call(fn: Callable[..., Any], scope: Scope, arguments: Any) -> Any:
    structure: Any
    leaves, structure = jax.tree.flatten(arguments, lambda x: stands_in(x) or _is_variable(x))
    scope = replace(scope, takes_quantized=has_quantized(arguments))
    # A variable that occurs twice is still one variable.
    keys = [id(x) if _is_variable(x) else -1 - place for place, x in enumerate(leaves)]
    distinct = dict(zip(keys, leaves, strict=True))
    arrays, rebuild = split_arrays(list(distinct.values()), hold=Packed._embedding)
    order, rebuilders = list(distinct), []

    def accelerated(*arrays: jax.Array) -> Sequence[Any]:
        copies = dict(zip(order, as_arrays(rebuild(arrays)), strict=True))
        args, kwargs = structure.unflatten(copies[key] for key in keys)
        variables = {key: x for key, x in copies.items() if _is_variable(x)}
        kept = set(map(id, variables.values()))  # not those within a `Stacked`, whose changes are lost
        before = _snapshot((args, kwargs), kept)
        initial = {key: _snapshot(x.get_raw_value()) for key, x in variables.items()}
        result = fn(*args, **kwargs)
        if _differs(_snapshot((args, kwargs), kept), before):
            warnings.warn(_CHANGE_LOST, stacklevel=2)
        values = {key: x.get_raw_value() for key, x in variables.items()}
        changed = {key: x for key, x in values.items() if _differs(_snapshot(x), initial[key])}
        outputs, rebuild_outputs = split_arrays((result, changed))
        rebuilders.append(rebuild_outputs)
        return outputs

    outputs = enter(scope, accelerated, arrays)
    result, changed = rebuilders.pop()(outputs)
    for key, value in changed.items():
        try:
            distinct[key].set_raw_value(value)
        except sys.modules["flax.errors"].TraceContextError:  # the model is closed over by a transformation
            warnings.warn(_CHANGE_LOST, stacklevel=3)
    return result


def _is_variable(x: Any) -> bool:
    """NNX keeps state, such as a dropout layer's count, in objects that a step changes in place."""
    return isinstance(x, getattr(sys.modules.get("flax.nnx"), "Variable", ())) and hasattr(x, "set_raw_value")


def _snapshot(tree: Any, whole: Container[int] = ()) -> Snapshot:
    """It does not look into the objects whose ids are in `whole`."""
    return jax.tree.flatten(tree, lambda x: id(x) in whole)


def _differs(after: Snapshot, before: Snapshot) -> bool:
    return after[1] != before[1] or any(map(operator.is_not, after[0], before[0]))
