"""Weights laid out once, for the kernel that will read them."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxgemm._core import checks
from jaxgemm._core.backend import Config
from jaxgemm._core.errors import UnsupportedError
from jaxgemm._core.problem import Product, Shape
from jaxgemm._core.target import find_target
from jaxgemm._planning import planner
from jaxgemm._planning.planner import Request
from jaxgemm._primitives.labels import Packing
from jaxgemm._primitives.rearrange import rearrange

_TYPICAL_ROWS = 128  # of the a that weights will meet


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class Packed:
    """What `prepack` returns: a stand-in for the array that it was given, and a pytree with one leaf.

    Batch axes are those of the leaf, so `scan` and `vmap` can take a stack of weights apart.
    """

    _data: Any
    _packing: Packing | None  # None: the leaf is the array itself
    _transposed: bool  # the array is (n, k)

    @property
    def shape(self) -> Shape:
        if self._packing is None:
            return self._data.shape
        n, k = self._packing.lines, self._packing.k
        return (*self._data.shape[:-2], *((n, k) if self._transposed else (k, n)))

    @property
    def dtype(self) -> np.dtype:
        return self._data.dtype

    @property
    def ndim(self) -> int:
        return self._data.ndim

    def unpack(self) -> jax.Array:
        """The array that was packed."""
        if self._packing is None:
            return self._data
        return rearrange(self._data, self._packing, not self._transposed, Request(), inverse=True)

    def __repr__(self) -> str:
        holds = f"{self.dtype}{list(self.shape)}" if hasattr(self._data, "shape") else repr(self._data)
        return f"Packed({holds}, {self._packing.layout if self._packing else 'as given'})"

    def tree_flatten(self) -> tuple[tuple[Any], tuple[Packing | None, bool]]:
        return (self._data,), (self._packing, self._transposed)

    @classmethod
    def tree_unflatten(cls, static: tuple[Packing | None, bool], leaves: tuple[Any]) -> "Packed":
        return cls(leaves[0], *static)


def unpacked(x: Any) -> Any:
    return x.unpack() if isinstance(x, Packed) else x


# One function for each `Packed`, so that a program holds its weights once however often it uses them.
_seals: weakref.WeakKeyDictionary[Packed, Callable[[], jax.Array]] = weakref.WeakKeyDictionary()


def sealed(packed: Packed) -> jax.Array:
    """The leaf, kept out of the constants of a jaxpr being traced, since its caller may swap those."""
    data = packed._data
    if not isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer):
        return data
    return _seals.setdefault(packed, jax.jit(lambda: data))()


def prepack(
    b: ArrayLike, *, transpose: bool = False, backend: str | None = None, config: Config | None = None
) -> Packed:
    """Lays weights `(..., k, n)` out once for a backend's kernels. Use the result wherever `b` was used.

    `transpose=True` is for weights stored `(..., n, k)`, which are then used with `transpose_b=True`.
    """
    request = Request.parse(backend, config)
    # JAX may share a NumPy array's memory, which its owner is free to change afterwards.
    b = checks.array("b", b.copy() if isinstance(b, np.ndarray) else unpacked(b), 2)
    checks.float_type("The type of b", b.dtype)
    k, n = b.shape[-2:][:: -1 if transpose else 1]
    if b.size == 0:
        return Packed(b, None, bool(transpose))
    try:
        opencl = _reader(Product(m=_TYPICAL_ROWS, n=n, k=k, dtype=b.dtype, out_dtype=b.dtype), request)
        layout = opencl and opencl.weight_layout(k, n, b.dtype, config)
    except UnsupportedError:
        if request.strict:
            raise
        layout = None
    if layout is None:
        return Packed(b, None, bool(transpose))
    packing = Packing(layout, n, k)
    data = rearrange(b, packing, not transpose, Request("opencl", strict=request.strict))
    if not isinstance(data, jax.core.Tracer):
        opencl.retain(data)
    return Packed(data, packing, bool(transpose))


def _reader(problem: Product, request: Request) -> Any:
    """The OpenCL backend, if that is where products with these weights go. The others read plain arrays."""
    target = find_target()
    name = request.backend or planner.plan(problem, request, target).backend
    backend = planner.open_backend(name, target)
    return backend if name == "opencl" else None
