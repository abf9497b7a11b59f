"""The Hopper kernels behind the planner's interface. Mosaic GPU is imported only when one is launched."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import numpy as np

from jaxgemm._backends.hopper.choice import heuristics, row_config
from jaxgemm._backends.hopper.config import HopperConfig
from jaxgemm._backends.hopper.geometry import Geometry
from jaxgemm._core.backend import Choice
from jaxgemm._core.errors import UnsupportedError
from jaxgemm._core.problem import Addition, Operands, Problem, Product, Rearrangement

_HOPPER_NAMES = ("H100", "H200", "H800", "H20")  # GH200 is among them
_OLDEST_JAX = (0, 11, 2)
_INDEX_LIMIT = 2**31 - 2**16  # kernels index with 32 bits, and tiles overhang the edges
_INSTEAD = 'backend="xla" can'


def open_backend(device_kind: str, cores: int | None) -> "HopperBackend":
    if not any(name in device_kind for name in _HOPPER_NAMES):
        raise UnsupportedError(
            f"the Pallas GPU kernels need Hopper (H100, H200), not {device_kind}; {_INSTEAD} run there"
        )
    if jax.__version_info__[:3] < _OLDEST_JAX:
        raise UnsupportedError(
            f"the Hopper kernels need JAX 0.11.2 or later, not {jax.__version__}; {_INSTEAD} run on it"
        )
    return HopperBackend(device_kind, cores or heuristics.USUAL_CORES)


def _check_index(what: str, size: int) -> None:
    if size > _INDEX_LIMIT:
        raise UnsupportedError(
            f"{what} is {size:,}, and the Hopper kernels stop at {_INDEX_LIMIT:,}; {_INSTEAD} go further"
        )


@dataclass(frozen=True)
class HopperBackend:
    device_kind: str
    cores: int
    interpret: bool = False  # for tests: runs on the CPU, checking for races

    name: ClassVar[str] = "pallas"
    config_type: ClassVar[type] = HopperConfig
    reads_layouts: ClassVar[bool] = False

    @property
    def device(self) -> str:
        return f"{self.device_kind}, {self.cores} SMs, Mosaic GPU {jax.__version__}"

    def choose(self, problem: Problem, config: HopperConfig | None = None) -> Choice:
        wide = (
            problem.acc_dtype.itemsize == 8 if isinstance(problem, Product) else problem.dtype.itemsize == 8
        )
        if wide:
            raise UnsupportedError(
                f"the Hopper kernels have no 64-bit types such as float64; {_INSTEAD} use them"
            )
        if isinstance(problem, Addition):
            _check_index("the number of elements", problem.size)
            return Choice("hopper_add")
        if isinstance(problem, Rearrangement):
            _check_index("the number of elements in one matrix", math.prod(problem.out_shape[1:]))
            return Choice("hopper_transpose" if problem.layout is None else "hopper_pack")
        _check_index(
            "the largest of m, n, k and the batch", max(problem.m, problem.n, problem.k, problem.batch_size)
        )
        if config is None:
            config = heuristics.default_config(problem, self.cores)
        elif not isinstance(config, HopperConfig):
            raise ValueError(f"{config} is not a config for {self.device_kind}")
        geometry, one_row = Geometry(problem, config), config.tile_m == 1
        if misfit := row_config.misfit(problem, config) if one_row else geometry.misfit():
            raise ValueError(f"{config} does not fit this product: {misfit}")
        kind = "bf16x6" if geometry.exact else "tf32" if problem.dtype == np.float32 else "gemm"
        return Choice(f"hopper_{'row' if one_row else kind}" + "_split_k" * (config.splits > 1), config)

    def candidates(self, problem: Product) -> Iterable[HopperConfig]:
        return heuristics.candidates(problem, self.cores)

    def beats_xla(self, problem: Problem) -> bool:
        return heuristics.beats_xla(problem, self.cores)

    def gemm(self, problem: Product, config: HopperConfig, operands: Operands) -> Sequence[jax.Array]:
        from jaxgemm._backends.hopper.kernels.gemm import gemm
        from jaxgemm._backends.hopper.kernels.gemv import multiply_row

        if config.tile_m == 1:
            return multiply_row(problem, config, operands, interpret=self.interpret)
        return gemm(Geometry(problem, config), operands, cores=self.cores, interpret=self.interpret)

    def add(self, problem: Addition, a: jax.Array, b: jax.Array, beta: jax.Array) -> jax.Array:
        from jaxgemm._backends.hopper.kernels.add import add

        return add(problem, a, b, beta, interpret=self.interpret)

    def rearrange(self, problem: Rearrangement, x: jax.Array) -> jax.Array:
        from jaxgemm._backends.hopper.kernels.pack import pack
        from jaxgemm._backends.hopper.kernels.transpose import transpose

        return (transpose if problem.layout is None else pack)(problem, x, interpret=self.interpret)
