"""Weights laid out once, for the kernel that will read them."""

import weakref
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgemm._api.quantized import Quantized, as_quantized, dequantized, is_quantized
from jaxgemm._api.stand_in import InferenceOnlyError, StandIn, refusing_derivatives
from jaxgemm._core import checks, weights
from jaxgemm._core.backend import Config
from jaxgemm._core.blocks import Shape
from jaxgemm._core.layout import Layout, Packing
from jaxgemm._core.problem import Product
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._core.target import find_target
from jaxgemm._core.versions import version_of
from jaxgemm._dispatch import planner, registry
from jaxgemm._dispatch.plans import Request
from jaxgemm._ops.rearrange import rearrange

_TYPICAL_ROWS = 128  # of the a that weights will meet
_for_inference = refusing_derivatives(
    InferenceOnlyError,
    "A Packed is for inference, and has no derivative. Train the array from .unpack(), and prepack it "
    "afterwards.",
)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class Packed(StandIn):
    """What `prepack` returns: a stand-in for the array that it was given, and a pytree with one leaf.

    For a `Quantized` it has the leaves of one.

    Batch axes are those of the leaf, so `scan` and `vmap` can take a stack of weights apart.
    """

    __module__ = "jaxgemm"
    _data: Any
    _packing: Packing | None  # None: the leaf is the array itself
    _transposed: bool  # the array is (n, k)

    @property
    def shape(self) -> Shape:
        if self._packing is None:
            return self._data.shape
        n, k = self._packing.lines, self._packing.k
        return (*self._checked().shape[:-2], *((n, k) if self._transposed else (k, n)))

    @property
    def dtype(self) -> np.dtype:
        return self._data.dtype

    @property
    def ndim(self) -> int:
        return self._data.ndim

    def unpack(self) -> Any:
        """The array, or the `Quantized`, that was packed."""
        if self._packing is None:
            return self._leaf()
        leaf = embed() if (embed := self._embedding()) else self._leaf()
        return rearrange(leaf, self._packing, not self._transposed, Request(), inverse=True)

    def __post_init__(self) -> None:
        self._register_with_flax()

    def __jax_array__(self) -> jax.Array:
        return as_array(self)

    def __repr__(self) -> str:
        whole = hasattr(self._data, "dtype") and (self._packing is None or _fits(self._data, self._packing))
        holds = f"{self.dtype}{list(self.shape)}" if whole else repr(self._data)
        return f"Packed({holds}, {self._packing.layout if self._packing else 'as given'})"

    def __getstate__(self) -> dict[str, Any]:
        packing = self._packing and astuple(self._packing)
        return {"version": 1, "data": self._data, "packing": packing, "transposed": self._transposed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if version_of("Packed", state, 1):
            packing = state["packing"] and Packing(Layout(*state["packing"][0]), *state["packing"][1:])
            state = {"_data": state["data"], "_packing": packing, "_transposed": state["transposed"]}
        self.__dict__.update(state)
        self._register_with_flax()
        leaf = self._data
        if self._packing and isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            self.__dict__["_data"] = leaf.copy()  # an unpickled array may lie in a buffer of the caller's
            weights.track(self._data)

    def tree_flatten(self) -> tuple[tuple[Any], tuple[Packing | None, bool]]:
        return (self._data,), (self._packing, self._transposed)

    @classmethod
    def tree_unflatten(cls, static: tuple[Packing | None, bool], leaves: tuple[Any]) -> "Packed":
        """Takes any leaf, such as a norm or a sharding. Its shape is checked when it is used as weights."""
        (leaf,), packing = leaves, static[0]
        if packing and _fits(leaf, packing) and checks.is_mapped_within_matrix(leaf):  # seen only here
            raise ValueError("vmap can map a Packed only over its batch axes. Call .unpack() first.")
        return cls(leaf, *static)

    def _leaf(self) -> Any:
        """For computing with. An optimizer would take a gradient in this layout for a matrix."""
        return jax.tree.map(_for_inference, self._checked())

    def _checked(self) -> Any:
        if self._packing and not _fits(self._data, self._packing):
            expected = self._packing.layout.packed_shape(self._packing.lines, self._packing.k)
            raise ValueError(
                f"The leaf of this Packed is {np.shape(self._data)}, but its layout ends in {expected}. "
                "Only its batch axes can be sliced, mapped or moved: call .unpack() for anything else."
            )
        return self._data

    def _embedding(self) -> Callable[[], jax.Array] | None:
        """Puts the leaf into the program being traced, where lowering can tell which array it is.

        As one of the jaxpr's constants it could be swapped for another, behind the back of a device's copy.
        """
        if not (self._is_worth_naming() and isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)):
            return None
        leaf = self._checked()
        return _embeddings.setdefault(self, jax.jit(lambda: leaf))

    def _is_worth_naming(self) -> bool:
        """Whether a device could keep a copy of the leaf, and would otherwise get one at every call."""
        readers = (x.name for x in registry.on(jax.default_backend()) if x.runs_on_host)
        return weights.is_tracked(self._data) and any(
            registry.is_present(name) and registry.open_backend(name).copies_operands for name in readers
        )


# One function for each `Packed`, so that a program holds its weights once however often it uses them.
_embeddings: weakref.WeakKeyDictionary[Packed, Callable[[], jax.Array]] = weakref.WeakKeyDictionary()


def _fits(leaf: Any, packing: Packing) -> bool:
    return getattr(leaf, "shape", ())[-2:] == packing.layout.packed_shape(packing.lines, packing.k)


def unpacked(x: Any) -> Any:
    return x.unpack() if isinstance(x, Packed) else x


def is_stand_in(x: Any) -> bool:
    return isinstance(x, Packed) or is_quantized(x)


def as_array(x: Any) -> Any:
    """What packed or quantized weights stand for. Anything else as it is."""
    x = unpacked(x)
    return dequantized(x) if is_quantized(x) else x


def holds_quantized(x: Any) -> bool:
    return is_quantized(x._data if isinstance(x, Packed) else x)


def prepack(
    b: ArrayLike | Quantized,
    *,
    transpose: bool = False,
    backend: str | None = None,
    config: Config | None = None,
) -> Packed:
    """Lays weights `(..., k, n)` out once for a backend's kernels. Use the result wherever `b` was used.

    `transpose=True` is for weights stored `(..., n, k)`, which are then used with `transpose_b=True`.
    """
    request = Request.parse(backend, config)
    if holds_quantized(b):
        return Packed(_for_kernels(unpacked(b), -1 if transpose else -2, request), None, bool(transpose))
    # JAX may share a NumPy array's memory, which its owner is free to change afterwards.
    b = checks.array("b", b.copy() if isinstance(b, np.ndarray) else unpacked(b), 2)
    checks.float_type("The type of b", b.dtype)
    k, n = b.shape[-2:][:: -1 if transpose else 1]
    if b.size == 0:
        return Packed(b, None, bool(transpose))
    try:
        problem, target = Product.plain(_TYPICAL_ROWS, n, k, b.dtype), find_target()
        reader = registry.open_backend(
            request.backend or planner.plan(problem, request, target).backend, target
        )
        layout = reader.weight_layout(k, n, b.dtype, config)
    except UnsupportedError:
        if request.strict:
            raise
        layout = None
    # Nothing would show that a square leaf had been transposed.
    if layout is None or (config is None and len(set(layout.packed_shape(n, k))) == 1):
        return Packed(b, None, bool(transpose))
    packing = Packing(layout, n, k)
    data = rearrange(b, packing, not transpose, Request(reader.name, strict=request.strict))
    if not isinstance(data, jax.core.Tracer):
        weights.track(data)
    return Packed(data, packing, bool(transpose))


def _for_kernels(x: Any, k_axis: int, request: Request) -> Quantized:
    """Every backend's kernels read quantized values along k."""
    request.check_device()
    # Copied, since a device may keep its own copy only of an array that nobody else can change.
    x = jax.tree.map(jnp.copy, as_quantized(x)._running_along(k_axis))
    for leaf in jax.tree.leaves(x):
        if not isinstance(leaf, jax.core.Tracer):
            weights.track(leaf)
    return x
