"""`Stacked`: a model's many weights in a few arrays, since `jit` spends microseconds on each argument."""

import sys
from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._api.packed import holds_quantized, is_stand_in
from jaxgemm._api.stand_in import InferenceOnlyError, refusing_derivatives
from jaxgemm._core.blocks import Shape
from jaxgemm._core.versions import version_of

_for_inference = refusing_derivatives(
    InferenceOnlyError,
    "A Stacked is for inference, and has no derivative. Train the tree from .unstack(), and stack it "
    "afterwards.",
)


class _Contents(NamedTuple):
    """Of a `Stacked`. `members` and `shapes` have an entry for each of its leaves."""

    structure: Any  # of the tree that it stands for
    members: tuple[tuple[int, ...], ...]  # by their places among that tree's leaves
    shapes: tuple[Shape | None, ...]  # None for a lone member, which is held as it is
    has_quantized: bool


@jax.tree_util.register_pytree_node_class
class Stacked:
    """Stands for `tree` as an argument of `accelerate`, with its arrays of each shape and type in one stack.

    It shortens a decoding step on Hopper, whose kernels read each weight where it lies.
    """

    __module__ = "jaxgemm"
    _leaves: tuple[Any, ...]
    _contents: _Contents

    def __init__(self, tree: Any) -> None:
        if state := [(path, x) for path, x in jax.tree.leaves_with_path(tree, _is_state) if _is_state(x)]:
            raise TypeError(
                f"A Stacked holds only weights, and tree{jax.tree_util.keystr(state[0][0])} is state of type "
                f"{type(state[0][1]).__name__}, whose changes would be lost. Pass the state separately."
            )
        leaves, structure = jax.tree.flatten(tree)
        alike = defaultdict(list)
        for place, x in enumerate(leaves):
            alike[jax.typeof(x) if isinstance(x, jax.Array | np.ndarray) else place].append(place)
        groups = [[leaves[place] for place in places] for places in alike.values()]
        self._leaves = tuple(jnp.stack(group) if len(group) > 1 else group[0] for group in groups)
        shapes = tuple((len(group), *group[0].shape) if len(group) > 1 else None for group in groups)
        self._contents = _Contents(structure, tuple(map(tuple, alike.values())), shapes, _has_quantized(tree))

    def unstack(self) -> Any:
        """The tree that this stands for."""
        contents, leaves = self._contents, dict[int, Any]()
        for x, members, shape in zip(self._leaves, contents.members, contents.shapes, strict=True):
            if shape and (found := getattr(x, "shape", None)) != shape:
                raise ValueError(
                    f"A leaf of this Stacked has shape {found}, where it needs {shape}. "
                    "It cannot be sliced or mapped: call .unstack() first."
                )
            x = _for_inference(x)
            leaves.update(zip(members, jnp.unstack(x) if shape else [x], strict=True))
        return contents.structure.unflatten(leaves[place] for place in sorted(leaves))

    @property
    def _has_quantized(self) -> bool:
        return self._contents.has_quantized

    def __repr__(self) -> str:
        return f"Stacked({self._contents.structure.num_leaves} leaves in {len(self._leaves)})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the tree, so that it does not depend on how JAX or this class describe one."""
        return Stacked, (self.unstack(),), {"version": 1}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version_of("Stacked", state, 1)

    def tree_flatten(self) -> tuple[tuple[Any, ...], _Contents]:
        return self._leaves, self._contents

    @classmethod
    def tree_unflatten(cls, contents: _Contents, leaves: Any) -> "Stacked":
        """Takes any leaves, such as gradients or shardings. Their shapes are checked when they are used."""
        self = object.__new__(cls)
        self._leaves, self._contents = tuple(leaves), contents
        return self


def stands_in(x: Any) -> bool:
    """For an array or for a tree."""
    return isinstance(x, Stacked) or is_stand_in(x)


def _is_state(x: Any) -> bool:
    """An NNX variable that a forward pass may change, such as a random stream or a running mean."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Variable) and not isinstance(x, nnx.Param)


def _has_quantized(tree: Any) -> bool:
    leaves = jax.tree.leaves(tree, stands_in)
    return any(x._has_quantized if isinstance(x, Stacked) else holds_quantized(x) for x in leaves)
