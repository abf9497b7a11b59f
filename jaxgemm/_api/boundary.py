"""Calls a function in a scope so that neither the function nor its caller can tell.

The function gets the caller's own objects, and closes over the arrays in them. The arrays that it makes
belong to the scope's trace. Wherever it has left one, in its result or in an object that it changed, the
scope's result is put in that place afterwards.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxgemm._api.objects import Objects, read, write
from jaxgemm._api.packed import Packed, as_array, holds_quantized, is_stand_in
from jaxgemm._api.stacked import Stacked, stands_in
from jaxgemm._api.stand_in import InferenceOnlyError, StandIn
from jaxgemm._ir import scope as scopes
from jaxgemm._ir.nodes import Scope
from jaxgemm._jax import internals
from jaxgemm._passes.attention import derivatives

_DEPTH = 4  # of ordinary objects within each other. An array that is left deeper is JAX's leaked tracer
_LONGEST_CLOSED_OVER = 4096  # items. Longer containers are data, and searching them would slow every call


def call(fn: Callable[..., Any], scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """If `fn` cannot take its weights as they are, it is traced again with the arrays that they stand for."""
    StandIn._register_with_flax()
    arguments = Objects(root := [args, kwargs], whole=(Stacked,))
    scope, errors = replace(scope, takes_quantized=_takes_quantized(fn, root)), list[Exception]()
    for opened in _views(arguments):
        attempt = _Attempt(fn, root, arguments, opened)
        try:
            traced = attempt.trace(scope)
        except InferenceOnlyError:
            raise
        except Exception as error:
            errors.append(error)
        else:
            return attempt.run(scope, traced)
    for other in (x for x in errors[1:] if str(x) != str(errors[0])):
        errors[0].add_note(f"With its weights in another form, it raised {type(other).__name__}: {other}")
    raise errors[0]


def _around(fn: Callable[..., Any], *roots: Any) -> Objects:
    return Objects(*roots, depth=_DEPTH).add(fn, depth=_DEPTH, longest=_LONGEST_CLOSED_OVER)


def _takes_quantized(fn: Callable[..., Any], root: Any) -> bool:
    found = _around(fn, root).found.values()
    return any(x._has_quantized if isinstance(x, Stacked) else holds_quantized(x) for x in found)


def _views(arguments: Objects) -> Iterator[list[Any]]:
    """In the order to try: the arguments that are opened, as a tree or a JAX array."""
    stacked, on_host = arguments.of_type(Stacked), arguments.of_type(np.ndarray)
    on_host = [x for x in on_host if jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool]
    weights = [x for x in arguments.found.values() if is_stand_in(x)]
    inside = Objects(*weights).found.keys() - map(id, weights)
    on_host = [x for x in on_host if id(x) not in inside]
    # Outside any transformation, NumPy itself would multiply its arrays. Weights that a device keeps a copy
    # of are unpacked here, where lowering can still tell which array they are.
    kept = [x for x in arguments.of_type(Packed) if x._is_worth_naming()]
    usual, everything = stacked + kept + on_host * internals.is_eager(), stacked + weights + on_host
    yield usual
    yield from [everything] * (len(everything) > len(usual))
    yield from [[]] * bool(usual)


@dataclass(frozen=True, eq=False)
class _Result:
    """Holds the place of one of the scope's results, between its trace and its call."""

    index: int


class _Attempt:
    def __init__(self, fn: Callable[..., Any], root: Any, arguments: Objects, opened: list[Any]) -> None:
        self._fn, self._root, self._arguments, self._opened = fn, root, arguments, opened
        self._on_device = {id(x): jnp.asarray(x) for x in opened if isinstance(x, np.ndarray)}
        self._outer, self._inner = get_opaque_trace_state(), None
        self._trace: Any = None
        self._returned: list[Any] = []
        self._before = _around(fn, root)

    def trace(self, scope: Scope) -> Any:
        def accelerated() -> list[jax.Array]:
            return self._call()

        with self._undone_on_error():
            return derivatives.prepared(scope, scopes.trace(scope, accelerated, ()))

    def run(self, scope: Scope, traced: Any) -> Any:
        with self._undone_on_error():
            results = scopes.call(scope, traced, ())
        objects = self._objects()
        objects.replace({id(x): results[x.index] for x in objects.of_type(_Result)})
        return self._returned.pop()

    def _call(self) -> list[jax.Array]:
        self._inner, self._trace = get_opaque_trace_state(), internals.current_trace()
        # Flax lets a variable change only in the trace that it belongs to.
        self._before.replace(dict.fromkeys(_states(self._before, self._outer), self._inner))
        self._returned.append(self._call_on_view())
        objects = self._objects()
        made = {id(x): x for x in (*_leaves(self._returned), *objects.found.values()) if self._is_inner(x)}
        places = {key: _Result(index) for index, key in enumerate(made)}
        objects.replace(places | dict.fromkeys(_states(objects, self._inner), self._outer))
        return list(made.values())

    def _call_on_view(self) -> Any:
        """The holders of what is opened are copies, since other threads may be reading the caller's."""
        originals: dict[int, Any] = {}

        def opened(x: Any) -> Any:
            if isinstance(x, Stacked):
                view = jax.tree.map(opened, x.unstack(), is_leaf=stands_in)
            elif not (id(x) in self._on_device or is_stand_in(x)):
                return x
            else:
                view = self._on_device[id(x)] if id(x) in self._on_device else as_array(x)
            view = view.copy() if id(view) in self._arguments.found else view  # to tell the two apart
            originals[id(view)] = x
            return view

        views, copies = {id(x): opened(x) for x in self._opened}, dict[int, Any]()
        args, kwargs = self._arguments.copy_with(self._root, views, copies)
        trees = Objects(*(views[id(x)] for x in self._opened if isinstance(x, Stacked)))
        given = {key: read(x) for key, x in copies.items()}
        result = [self._fn(*args, **kwargs)]
        if any(_differ(read(trees.found[key]), contents) for key, contents in trees.contents.items()):
            raise InferenceOnlyError("The function changed a Stacked's tree. Pass its .unstack() instead.")
        for key, x in copies.items():
            originals[id(x)] = self._arguments.found[key]
            if _differ(contents := read(x), given[key]):
                write(originals[id(x)], contents)
        if views:
            objects = Objects(result, *map(self._arguments.found.get, copies), depth=_DEPTH)
            for x in (x for x in self._opened if isinstance(x, Stacked)):
                originals |= dict.fromkeys(_twins(objects, views[id(x)]), x)
            objects.replace(originals)
        return result[0]

    def _objects(self) -> Objects:
        """With what the function has taken out of its arguments, which the caller may still hold."""
        containers = [self._before.found[key] for key in self._before.contents]
        return _around(self._fn, self._root, self._returned).add(*containers, depth=1)

    def _is_inner(self, x: Any) -> bool:
        return isinstance(x, jax.core.Tracer) and internals.belongs_to(x, self._trace)

    @contextlib.contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """As under `jit`, a call that fails leaves no half of its changes behind."""
        try:
            yield
        except BaseException:
            now = self._objects()
            own = [key for key, x in now.found.items() if self._is_inner(x) or isinstance(x, _Result)]
            for key in now.holders([*own, *_states(now, self._inner)]) & self._before.contents.keys():
                if not isinstance(x := self._before.found[key], tuple):
                    write(x, self._before.contents[key])
            raise


def _states(objects: Objects, state: Any) -> list[int]:
    return [id(x) for x in objects.of_type(type(state)) if state is not None and x == state]


def _leaves(result: Any) -> list[Any]:
    """Their order tells which donated argument each replaces. A result need not be a pytree."""
    try:
        return jax.tree.leaves(result)
    except (TypeError, ValueError, RecursionError):
        return []


def _twins(objects: Objects, tree: Any) -> list[int]:
    """The ids of the trees that were rebuilt from its very leaves, as a loop's carry is."""
    leaves, structure = jax.tree.flatten(tree)
    candidates = (objects.found[key] for key in objects.holders(map(id, leaves[:1])))
    alike = (x for x in candidates if type(x) is type(tree) and [*map(id, _leaves(x))] == [*map(id, leaves)])
    return [id(x) for x in alike if jax.tree.structure(x) == structure]  # type: ignore[operator]


def _differ(after: dict[Any, Any], before: dict[Any, Any]) -> bool:
    return after.keys() != before.keys() or any(x is not before[key] for key, x in after.items())
