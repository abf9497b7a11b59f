"""Which products the kernel for a few rows by 16-bit weights takes, and its configs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jaxgemm._backends.hopper.chip import Chip
from jaxgemm._backends.hopper.config import FewRowsConfig
from jaxgemm._backends.hopper.geometry import SWIZZLE, TMA_ALIGNMENT, WGMMA_ROWS
from jaxgemm._core.layout import ceil_div, round_up
from jaxgemm._core.problem import FEW_ROWS, HALF_TYPES, Product

_SHARED_BYTES = 222 * 1024  # of an SM, apart from what each of two blocks needs for itself
_LEAST_BYTES = 1 << 19  # of weights. XLA fuses a smaller product into its neighbours
_LEAST_PART = 256  # of k, for a block


@dataclass(frozen=True)
class Ring:
    problem: Product
    config: FewRowsConfig

    @property
    def rows(self) -> int:
        return round_up(self.problem.m, 8)

    @property
    def bands(self) -> int:
        """Of 64 columns, over all accumulators."""
        return self.problem.accumulators * self.config.cols // WGMMA_ROWS

    @property
    def strips(self) -> int:
        """Along k, in a stage."""
        return 4 if self.bands == 1 and self.rows <= 16 else 2

    @property
    def step(self) -> int:
        return self.strips * SWIZZLE // 2

    @property
    def steps(self) -> int:
        """Of a block."""
        return ceil_div(self.problem.k, self.step * self.config.cluster)

    def nbytes(self, stages: int) -> int:
        lines = self.bands * WGMMA_ROWS
        return stages * self.strips * (self.rows + lines) * SWIZZLE + self.rows * (lines + 8) * 4


def takes(problem: Product) -> bool:
    """TMA must be able to read both operands as they lie."""
    rows = problem.k, problem.k if problem.b.k_major else problem.n
    is_aligned = all(2 * size % TMA_ALIGNMENT == 0 for size in rows) and problem.a.k_major
    is_plain = problem.dtype in HALF_TYPES and not (problem.is_quantized or problem.grouped)
    return is_plain and is_aligned and problem.m <= FEW_ROWS and problem.m * max(problem.n, problem.k) < 2**31


def misfit(problem: Product, config: FewRowsConfig) -> str | None:
    if not takes(problem):
        return f"it takes up to {FEW_ROWS} rows, and 16-bit operands whose rows are multiples of 16 bytes"
    return (
        "its stages do not fit in shared memory"
        * (Ring(problem, config).nbytes(config.stages) > _SHARED_BYTES)
        or None
    )


def is_default(problem: Product) -> bool:
    """In a batch, only for experts that XLA would copy out."""
    is_large = (
        2 * problem.n * problem.k >= _LEAST_BYTES and problem.n >= 4 * problem.m and problem.k >= _LEAST_PART
    )
    is_chosen = problem.b.is_slice and problem.b.batch == problem.batch
    return takes(problem) and is_large and (problem.batch_size == 1 or is_chosen)


def candidates(problem: Product, chip: Chip, n: int = 0, partner: int = 0) -> Iterator[FewRowsConfig]:
    """The default first. `n` counts the columns of all products in a launch. A tile holds both partners."""

    def blocks(cols: int, cluster: int) -> int:
        return problem.batch_size * ceil_div(n or problem.n, cols) * cluster

    def filled(cols: int, cluster: int) -> FewRowsConfig:
        """Two blocks share an SM, unless there are enough SMs and they need not lie together."""
        ring = Ring(problem, FewRowsConfig(cols=cols, cluster=cluster, stages=1))
        room = _SHARED_BYTES // (1 if blocks(cols, cluster) <= chip.cores and cluster <= 2 else 2)
        return replace(
            ring.config, stages=max(1, sum(ring.nbytes(x + 1) <= room for x in range(min(ring.steps, 8))))
        )

    clusters = [x for x in (1, 2, 4, 8) if x == 1 or x * _LEAST_PART <= problem.k]
    cols = 128 if partner >= WGMMA_ROWS or (problem.m > 16 and blocks(128, 1) > 4 * chip.cores) else 64
    usual = next((x for x in clusters if blocks(cols, x) >= 0.7 * chip.cores), clusters[-1])
    others = (x for x in itertools.product((64, 128), clusters) if x[1] == 1 or blocks(*x) <= 4 * chip.cores)
    return iter(
        dict.fromkeys(filled(*x) for x in ((cols, usual), *others) if takes(problem) and x[0] > partner)
    )
