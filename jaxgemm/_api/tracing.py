"""A function of any arguments, as a function of the arrays among them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxgemm._api.packed import Packed


def split_arrays(
    tree: Any, hold: Callable[[Packed], object] = lambda _: False
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays, and how to put others in their place. Weights that `hold` picks stay as they are."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree, lambda x: isinstance(x, Packed) and bool(hold(x)))
    is_array = [isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct) for x in leaves]
    static = [None if array else leaf for leaf, array in zip(leaves, is_array, strict=True)]

    def rebuild(arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        return structure.unflatten(
            next(given) if array else x for x, array in zip(static, is_array, strict=True)
        )

    return [leaf for leaf, array in zip(leaves, is_array, strict=True) if array], rebuild
