"""A last argument that some kernels take, for steps on a product's results that no program can state."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core import statistics
from jaxgemm._core.problem import T

_STATIC = {"static": True}


class Tail(ABC):
    @abstractmethod
    def apply(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        """In plain JAX, on matrices."""

    @staticmethod
    def apart(arguments: Sequence[T]) -> tuple[Sequence[T], Any]:
        return (arguments[:-1], last) if isinstance(last := arguments[-1], Tail) else (arguments, None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Placing(Tail):
    """Of the one result of a few rows: any rotation, and then any store into a cache."""

    dtype: np.dtype = field(metadata=_STATIC)  # in which the result is stored
    # A rotation adds each element to that in `column ^ partner`, with two flat f32 arrays of weights.
    partner: int = field(default=0, metadata=_STATIC)
    weights: tuple[Any, ...] = ()
    # A cache of flat layers, which is then the result; a layer's number; each element's place there, or -1.
    cache: tuple[Any, ...] = ()

    def apply(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        x = results[0].reshape(-1)
        if self.partner:
            x = x * self.weights[0] + x.reshape(-1, 2, self.partner)[:, ::-1].reshape(-1) * self.weights[1]
        if not self.cache:
            return [x.astype(self.dtype).reshape(results[0].shape)]
        cache, layer, places = self.cache
        own = cache.at[jnp.clip(layer, 0, len(cache) - 1), places]
        return [own.set(x.astype(self.dtype), mode="drop", wrap_negative_indices=False)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PartialNorms(Tail):
    """One more result, from a few rows: the norms of their runs, which have the rows' own sums of squares."""

    result: int = field(metadata=_STATIC)  # of which they are taken

    RUN = 32  # columns

    def apply(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        x = results[self.result].astype(np.float32)
        return [*results, jnp.linalg.norm(x.reshape(x.shape[-2], -1, self.RUN), axis=-1)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowStatistics(Tail):
    """They follow the results that are stored."""

    result: int = field(metadata=_STATIC)  # of which they are taken
    is_stored: bool = field(metadata=_STATIC)  # that one
    names: tuple[str, ...] = field(metadata=_STATIC)
    width: int = field(metadata=_STATIC)  # further columns are padding
    labels: Any = None

    def stored(self, results: Sequence[T]) -> list[T]:
        return [x for i, x in enumerate(results) if self.is_stored or i != self.result]

    def apply(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        x = results[self.result]
        found = statistics.of_matrix(self.names, x.reshape(x.shape[-2:]), self.labels, self.width)
        return [*self.stored(results), *(found[name] for name in self.names)]
