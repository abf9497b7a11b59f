"""Traces a function of any arguments, treating only the arrays among them as inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr


class Traced(NamedTuple):
    jaxpr: ClosedJaxpr
    inputs: list[Any]
    rebuild: Callable[[list[Any]], Any]  # from the jaxpr's outputs to what the function returned


def trace_arrays(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    inputs, rebuild_arguments = _split_arrays((args, kwargs))
    rebuilders = []

    def of_arrays(*arrays: jax.Array) -> list[Any]:
        args, kwargs = rebuild_arguments(list(arrays))
        outputs, rebuild = _split_arrays(fn(*args, **kwargs))
        rebuilders.append(rebuild)
        return outputs

    jaxpr = jax.make_jaxpr(of_arrays)(*inputs)
    return Traced(jaxpr, inputs, rebuilders[-1])


def _split_arrays(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    structure: Any
    leaves, structure = jax.tree.flatten(tree)
    is_array = [
        isinstance(leaf, jax.Array | np.ndarray | np.number | jax.ShapeDtypeStruct) for leaf in leaves
    ]
    static = [None if array else leaf for leaf, array in zip(leaves, is_array, strict=True)]

    def rebuild(arrays: list[Any]) -> Any:
        given = iter(arrays)
        return structure.unflatten(
            next(given) if array else leaf for leaf, array in zip(static, is_array, strict=True)
        )

    return [leaf for leaf, array in zip(leaves, is_array, strict=True) if array], rebuild
