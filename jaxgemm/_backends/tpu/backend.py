"""Which TPU kernel and tiles a problem gets. The defaults follow from VMEM's size, not from timings."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax

from jaxgemm._backends.tpu import gemm, moves
from jaxgemm._backends.tpu.config import LANES, TpuConfig
from jaxgemm._backends.tpu.launch import Launcher
from jaxgemm._core.backend import Choice, Config
from jaxgemm._core.errors import UnsupportedError
from jaxgemm._core.layout import ceil_div, round_up
from jaxgemm._core.problem import Addition, Operands, Problem, Product, Rearrangement

_MIB = 1 << 20


@dataclass(frozen=True)
class TpuBackend:
    device: str
    interpret: bool = False

    name: ClassVar[str] = "pallas"
    config_type: ClassVar[type] = TpuConfig
    reads_layouts: ClassVar[bool] = False

    @property
    def _launch(self) -> Launcher:
        # Up to v4 a core has 16 MiB of VMEM, and from v5 on at least 64.
        generation = re.search(r"\d+", self.device)
        return Launcher((60 if generation and int(generation[0]) >= 5 else 15) * _MIB, self.interpret)

    def choose(self, problem: Problem, config: Config | None = None) -> Choice:
        if max(dtype.itemsize for dtype in (problem.dtype, getattr(problem, "out_dtype", problem.dtype))) > 4:
            raise UnsupportedError("TPU kernels have no 64-bit types. Use backend='xla'.")
        limit = f"{self.device} gives a kernel {self._launch.vmem_bytes // _MIB} MiB of VMEM"
        if isinstance(problem, Addition):
            return Choice("tpu_add")
        if isinstance(problem, Product):
            config = config or next(iter(self.candidates(problem)))
            if (needed := gemm.vmem_needed(problem, config)) > self._launch.vmem_bytes:
                raise ValueError(f"{config} needs {ceil_div(needed, _MIB)} MiB, but {limit}.")
            return Choice("tpu_gemm", config)
        if problem.layout and (needed := moves.pack_vmem_needed(problem.layout)) > self._launch.vmem_bytes:
            raise UnsupportedError(
                f"Packing into {problem.layout} needs {ceil_div(needed, _MIB)} MiB, but {limit}. "
                "Use fewer blocks to a packed row, or backend='xla'."
            )
        return Choice("tpu_pack" if problem.layout else "tpu_transpose")

    def candidates(self, problem: Product) -> Iterable[Config]:
        """Larger tiles first: they read the operands fewer times."""
        sizes = problem.m, problem.n, problem.k
        limits = itertools.product((1024, 512, 256, 2048), (1024, 512, 256, 2048), (512, 1024, 256, 2048))
        configs = dict.fromkeys(TpuConfig(*map(_even_tile, sizes, most)) for most in limits)
        return [config for config in configs if gemm.vmem_needed(problem, config) <= self._launch.vmem_bytes]

    def beats_xla(self, problem: Problem) -> bool:
        return False  # never measured

    def gemm(self, problem: Product, config: Config, operands: Operands) -> Sequence[jax.Array]:
        return gemm.gemm(problem, config, operands, self._launch)

    def add(self, problem: Addition, a: jax.Array, b: jax.Array, beta: jax.Array) -> jax.Array:
        return moves.add(problem, a, b, beta, self._launch)

    def rearrange(self, problem: Rearrangement, x: jax.Array) -> jax.Array:
        return (moves.pack if problem.layout else moves.transpose)(problem, x, self._launch)


def _even_tile(size: int, most: int) -> int:
    return round_up(ceil_div(size, ceil_div(size, most)), LANES)
