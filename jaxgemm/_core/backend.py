"""The interface between the planner and a set of kernels."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax

from jaxgemm._core.problem import Addition, Operands, Problem, Product, Rearrangement

# A frozen dataclass of ints, bools, strings and tuples, so that a tuning record can hold its fields.
Config = Any


class Choice(NamedTuple):
    kernel: str
    config: Config | None = None


class Backend(Protocol):
    """The kernels for one device. Hashable, and equal for equal devices, so it can be static under `jit`."""

    name: ClassVar[str]  # what `backend=` calls it
    config_type: ClassVar[type]  # refuses senseless fields with a ValueError when constructed
    reads_layouts: ClassVar[bool]  # if not, packed operands are unpacked before it sees them

    @property
    def device(self) -> str:
        """The device and its driver, as shown to users and as tuning records are keyed."""

    def choose(self, problem: Problem, config: Config | None = None) -> Choice:
        """The kernel and config for `problem`: the given config if it fits, by default a rule of the shapes.

        Raises UnsupportedError for what the device cannot do and ValueError for a config that does not fit.
        """

    def candidates(self, problem: Product) -> Iterable[Config]:
        """Configs worth timing, the most promising first."""

    def beats_xla(self, problem: Problem) -> bool:
        """Whether `backend=None` should come here."""

    def gemm(self, problem: Product, config: Config, operands: Operands) -> Sequence[jax.Array]:
        """One array of `problem.out_shape` for each of `problem.result_dtypes`."""

    def add(self, problem: Addition, a: jax.Array, b: jax.Array, beta: jax.Array) -> jax.Array:
        """An array of shape `(*problem.batch, problem.size)`."""

    def rearrange(self, problem: Rearrangement, x: jax.Array) -> jax.Array:
        """An array of `problem.out_shape`."""
