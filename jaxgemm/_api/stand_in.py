"""What lets quantized and packed weights go wherever the float array that they stand for can."""

import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgemm._jax import internals

_OPERATORS = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
_FORWARDED = (
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")),
    *(f"__{name}__" for name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "getitem", "iter")),
)


class StandIn:
    """Every operator and method is that of the expanded array, which a scope folds into its products."""

    __array_ufunc__ = None  # so that NumPy's operators give way to these
    shape: Any

    def __init_subclass__(cls) -> None:
        internals.let_primitives_take(cls, cls.__jax_array__)

    def __jax_array__(self) -> jax.Array:
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.__jax_array__(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name not in _ARRAY_ATTRIBUTES:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.__jax_array__(), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    # Flax's linen checks the shape of a parameter's first leaf, unless the parameter is one of its boxes.

    @staticmethod
    def _register_with_flax() -> None:
        if meta := sys.modules.get("flax.core.meta"):
            meta.AxisMetadata.register(StandIn)

    def unbox(self) -> jax.Array:
        return self.__jax_array__()

    def replace_boxed(self, value: Any) -> Any:
        return value

    def add_axis(self, index: int, params: Any) -> "StandIn":
        return self

    def remove_axis(self, index: int, params: Any) -> "StandIn":
        return self


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.__jax_array__(), name)(*args)


for _name in _FORWARDED:
    setattr(StandIn, _name, _forwarded(_name))

# Those that NumPy's arrays share with JAX's. The others are about buffers, which these weights do not have.
_ARRAY_ATTRIBUTES = {x for x in dir(jax.Array) if hasattr(np.ndarray, x) and x[0] != "_"} | {"at"}
_ARRAY_ATTRIBUTES -= {"shape", "dtype", "ndim", "device", "to_device"}


class InferenceOnlyError(TypeError):
    """A `Packed` or a `Stacked` was differentiated or changed."""


def refusing_derivatives(error: type[TypeError], message: str) -> Callable[[Any], Any]:
    """An identity that raises when it is differentiated."""

    def refuse(primals: Any, tangents: Any) -> Any:
        raise error(message)

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return lambda x: identity(x) if isinstance(x, jax.core.Tracer) else x
