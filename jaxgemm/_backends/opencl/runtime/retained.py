"""Device copies of prepacked arrays, each kept for as long as its array lives."""

import weakref
from collections.abc import Callable

import jax
import numpy as np
import pyopencl as cl

from jaxgemm._core.origin import Origin

Owner = weakref.ref[jax.Array]
_SAMPLED_BYTES = 512


class Retained:
    """Recognises an operand by its `Origin` or, failing that, by its address.

    `scan` and donation reuse addresses. But while an array is alive and not donated it owns its memory and
    never changes, so whatever lies at its address is that array.
    """

    def __init__(self) -> None:
        # Only single dict operations touch these, since a finalizer may run at any point in any thread.
        self._copies: dict[int, dict[object, tuple[bytes, cl.Buffer]]] = {}  # by the array's id
        self._owners: dict[tuple[int, int], Owner] = {}  # by address and size

    def add(self, array: jax.Array) -> None:
        (device, *others), owner = array.devices(), weakref.ref(array)
        # Callbacks are handed shards, or from an accelerator a fresh host copy: neither has its address.
        place = None if others or device.platform != "cpu" else (array.unsafe_buffer_pointer(), array.nbytes)
        if place:
            self._owners[place] = owner
        self._copies[id(array)] = {}
        weakref.finalize(array, self._forget, id(array), place, owner).atexit = False

    def copy_of(
        self, host: np.ndarray, origin: Origin | None, variant: object, upload: Callable[[], cl.Buffer]
    ) -> cl.Buffer | None:
        """The device copy of the bytes `host`, uploaded if need be; None unless they are a live array's."""
        owner = origin.reference if origin else self._owners.get((host.ctypes.data, host.nbytes))
        array = owner() if owner else None
        if array is None or (copies := self._copies.get(id(array))) is None:
            return None
        if array.is_deleted():
            copies.clear()
            return None
        if array.nbytes != host.nbytes:  # a shard of it
            return None
        # A second guard, against interpreters that alter operands. The odd step meets every byte of a float.
        sample = host[:: host.size // _SAMPLED_BYTES | 1].tobytes()
        known, copy = copies.get(variant, (None, None))
        if sample != known:
            copy = upload()
            copies[variant] = sample, copy
        return copy

    def drop_copies(self) -> None:
        for copies in list(self._copies.values()):
            copies.clear()

    def _forget(self, identity: int, place: tuple[int, int] | None, owner: Owner) -> None:
        self._copies.pop(identity, None)
        if place and self._owners.get(place) is owner:  # after a donation, the place may be another's
            self._owners.pop(place, None)
