"""Which array an operand is a copy of."""

import weakref
from typing import Any

import jax

_tracked: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def track(array: jax.Array) -> None:
    """Gives an origin to an array that a device keeps a copy of."""
    _tracked[id(array)] = array


class Origin:
    """Names a concrete array without keeping it alive, as JAX's caches would.

    An array that a jitted function closes over becomes a constant, which XLA copies. Only while tracing can
    it still be told which array that was.
    """

    def __init__(self, array: jax.Array) -> None:
        self.reference = weakref.ref(array)  # Python gives one array the same reference every time

    @classmethod
    def of(cls, x: Any) -> "Origin | None":
        return cls(x) if id(x) in _tracked else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin) and self.reference is other.reference

    def __hash__(self) -> int:
        return id(self.reference)
