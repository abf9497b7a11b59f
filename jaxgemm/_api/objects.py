"""The Python objects around a call: what they refer to, and how to put other values in those places.

A pytree cannot serve here. Flattening one sorts its dicts, unshares its members and copies all the rest.
"""

import contextlib
import functools
import gc
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np


class Attribute(NamedTuple):
    name: str


Contents = dict[Any, Any]  # by key, index, `Attribute` or a slot's descriptor
_BUILT_IN = dict, list, tuple, deque
_CODE = types.FunctionType, types.MethodType, types.CellType, functools.partial
_OPAQUE = jax.Array, np.ndarray, types.ModuleType, type, types.FrameType, types.GeneratorType
_SLOTS = types.MemberDescriptorType, types.GetSetDescriptorType


class Objects:
    """All that can be reached from some roots, with the contents that each has now."""

    def __init__(self, *roots: Any, **limits: Any) -> None:
        self.found: dict[int, Any] = {}
        self.contents: dict[int, Contents] = {}
        self._holders: dict[int, list[int]] = defaultdict(list)
        self.add(*roots, **limits)

    def add(self, *roots: Any, depth: int = 0, whole: Any = (), longest: int = sys.maxsize) -> "Objects":
        """Containers are entered at any depth. Other objects are, up to `depth` on the way from a root.

        Instances of `whole` are not entered, nor are containers with more than `longest` items.
        """
        waiting = deque((x, depth) for x in roots)
        while waiting:
            x, left = waiting.popleft()
            if id(x) in self.found:
                continue
            self.found[id(x)] = x
            if isinstance(x, (*_OPAQUE, *whole)) or (isinstance(x, _BUILT_IN) and len(x) > longest):
                continue
            if (left := left - (not _is_container(x) and not (depth and isinstance(x, _CODE)))) < 0:
                continue
            self.contents[id(x)] = contents = read(x)
            for member in contents.values():
                if gc.is_tracked(member) or isinstance(member, dict | tuple | np.ndarray | jax.Array):
                    self._holders[id(member)].append(id(x))
                    waiting.append((member, left))
        return self

    def of_type(self, kind: Any) -> list[Any]:
        return [x for x in self.found.values() if isinstance(x, kind)]

    def holders(self, members: Iterable[int]) -> set[int]:
        """The ids of the objects from which these can be reached."""
        found, waiting = set[int](), list(members)
        while waiting:
            new = set(self._holders.get(waiting.pop(), ())) - found
            found |= new
            waiting += new
        return found

    def replace(self, new: Mapping[int, Any]) -> None:
        """Puts `new[id(x)]` wherever x is held. Holders are changed in place, and tuples made anew."""
        visit = self._replacing(new, lambda x: x)
        for key in self.holders(new):
            visit(self.found[key])

    def copy_with(self, root: Any, new: Mapping[int, Any], copies: dict[int, Any]) -> Any:
        """The same for a copy of `root`. Only holders are copied, and noted in `copies` by their own ids."""
        return self._replacing(new, lambda x: copies.setdefault(id(x), _blank(x)))(root)

    def _replacing(self, new: Mapping[int, Any], target_for: Callable[[Any], Any]) -> Callable[[Any], Any]:
        holders, done = self.holders(new), dict(new)

        def visit(x: Any) -> Any:
            if id(x) in done or id(x) not in holders:
                return done.get(id(x), x)
            if isinstance(x, tuple):
                items = [visit(item) for item in x]
                is_same = all(item is old for item, old in zip(items, x, strict=True))
                return done.setdefault(id(x), x if is_same else tuple.__new__(type(x), items))
            done[id(x)] = target = target_for(x)
            write(target, {key: visit(member) for key, member in self.contents[id(x)].items()})
            return target

        return visit


def _is_container(x: Any) -> bool:
    is_module = "flax.nnx" in sys.modules and isinstance(x, sys.modules["flax.nnx"].Pytree)
    return is_module or isinstance(x, _BUILT_IN) or jax.tree_util.is_tree_node(type(x))


def read(x: Any) -> Contents:
    contents = dict(x.items() if isinstance(x, dict) else enumerate(x) if _is_sequence(x) else ())
    if type(x).__dictoffset__:
        contents |= {Attribute(name): member for name, member in list(_attributes(x).items())}
    for slot in _slots(type(x)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError, ValueError):  # it is empty
            contents[slot] = slot.__get__(x)
    return contents


def write(x: Any, contents: Contents) -> None:
    """Changes only what differs, and goes around any `__setattr__`, such as a frozen dataclass's."""
    before, missing = read(x), object()
    keys = [key for key in (*before, *contents) if before.get(key, missing) is not contents.get(key, missing)]
    if isinstance(x, functools.partial) and any(key in _slots(functools.partial) for key in keys):
        parts = (contents[getattr(functools.partial, name)] for name in ("func", "args", "keywords"))
        x.__setstate__((*parts, _attributes(x)))  # type: ignore[attr-defined]
        keys = [key for key in keys if key not in _slots(functools.partial)]
    if _is_sequence(x) and any(isinstance(key, int) for key in keys):
        x.clear()
        x.extend(item for key, item in contents.items() if isinstance(key, int))
    for key in dict.fromkeys(keys):
        if isinstance(key, _SLOTS):
            key.__set__(x, contents[key]) if key in contents else key.__delete__(x)
        elif isinstance(key, Attribute) or isinstance(x, dict):
            held, name = (_attributes(x), key.name) if isinstance(key, Attribute) else (x, key)
            base = OrderedDict if isinstance(held, OrderedDict) else dict
            base.__setitem__(held, name, contents[key]) if key in contents else base.__delitem__(held, name)


def _is_sequence(x: Any) -> bool:
    return isinstance(x, list | tuple | deque)


def _attributes(x: Any) -> dict[str, Any]:
    return object.__getattribute__(x, "__dict__")


def _blank(x: Any) -> Any:
    if isinstance(x, functools.partial):
        return functools.partial.__new__(type(x), x.func)
    base = next(kind for kind in (OrderedDict, dict, list, deque, object) if isinstance(x, kind))
    return base.__new__(type(x))


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[Any, ...]:
    if kind is types.FunctionType:  # not its globals, from which everything can be reached
        return (vars(kind)["__closure__"],)
    if kind is types.CellType:
        return (vars(kind)["cell_contents"],)
    members = ((name, x) for base in kind.__mro__ for name, x in vars(base).items())
    return tuple(x for name, x in members if isinstance(x, types.MemberDescriptorType) and name != "__dict__")
