"""Which prepacked array an operand is, so that a device can keep one copy of it.

An operand is recognised in two ways, and neither can mistake another array for it. While lowering, it is the
constant that a jaxpr holds. While running, it lies at the address of a live array, which owns that memory and
never changes.
"""

import weakref
from typing import Any

import jax

# Only single dict operations touch these, since a finalizer may run at any point in any thread.
_by_identity: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()
_by_place: weakref.WeakValueDictionary[tuple[int, int], jax.Array] = weakref.WeakValueDictionary()


def track(array: jax.Array) -> None:
    """For an array that jaxgemm has made, whose memory therefore is not NumPy's to change."""
    _by_identity[id(array)] = array
    device, *others = array.devices()
    # Callbacks are handed shards, or from an accelerator a fresh host copy: neither has the array's address.
    if not others and device.platform == "cpu":
        _by_place[array.unsafe_buffer_pointer(), array.nbytes] = array


def is_tracked(x: Any) -> bool:
    return id(x) in _by_identity


def array_at(address: int, nbytes: int) -> jax.Array | None:
    """`scan` reuses addresses, and so does donation, which deletes the array."""
    array = _by_place.get((address, nbytes))
    return None if array is None or array.is_deleted() else array


class Origin:
    """Names a tracked array without keeping it alive, as JAX's caches would."""

    def __init__(self, array: jax.Array) -> None:
        self.reference = weakref.ref(array)  # Python gives one array the same reference every time

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin) and self.reference is other.reference

    def __hash__(self) -> int:
        return id(self.reference)
