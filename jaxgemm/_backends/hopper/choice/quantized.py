"""Which quantized products the kernels take, the configs for few rows, and where they beat XLA."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxgemm._backends.hopper.chip import Chip
from jaxgemm._backends.hopper.config import WeightOnlyConfig
from jaxgemm._backends.hopper.geometry import SWIZZLE, is_exact_f32
from jaxgemm._core.blocks import E4M3, E5M2, INT4, INT8
from jaxgemm._core.formats import ZERO_POINT
from jaxgemm._core.layout import ceil_div, round_up
from jaxgemm._core.problem import F32, LONGEST_INTEGER_SUM, Major, Product

STAGED_BYTES = 256  # of one row, in one step


def as_read(problem: Product) -> Product:
    """The product that the kernels see. XLA transposes an operand that lies the other way, unexpanded."""
    return problem.stored_as(Major.K, Major.K).with_scales_in_epilogue()


def as_multiplied(problem: Product) -> Product:
    """The same for wgmma, whose threads can expand weights that lie either way."""
    return (
        as_read(problem) if problem.a.is_quantized else problem.stored_as(Major.K).with_scales_in_epilogue()
    )


def refusal(problem: Product) -> str | None:
    a, b, k = problem.a, problem.b, problem.k
    if not a.is_quantized:
        shortest = 4 * _values_per_word(problem)
        if b.format == ZERO_POINT and b.dtype in (E4M3, E5M2):
            return "the Hopper kernel takes zero points only with integer weights"
        if b.scales and b.scales.format.table == "nf4" and is_exact_f32(problem):
            return "the Hopper kernel keeps 16 bits of NF4's values, and the product asks for more"
        if b.scales and b.scales.k < k and b.scales.k % shortest:
            return f"the Hopper kernel for {b.dtype} weights needs blocks along k in multiples of {shortest}"
        largest = max(problem.m * problem.n, round_up(k, shortest) * max(problem.m, problem.n))
        return (
            "the Hopper kernel for quantized weights indexes a matrix with 31 bits" * (largest >= 2**31)
            or None
        )
    if problem.gated:
        return "the Hopper kernel for two quantized operands takes no gate"
    if not ({a.dtype, b.dtype} == {INT8} or {a.dtype, b.dtype} <= {E4M3, E5M2}):
        return f"the tensor cores do not multiply {a.dtype} by {b.dtype}"
    if any(x and (x.format.has_offset or (x.k < k and x.k % SWIZZLE)) for x in (a.scales, b.scales)):
        return f"two quantized operands need blocks along k in multiples of {SWIZZLE}, and no offset"
    return None


def _values_per_word(problem: Product) -> int:
    return 8 if problem.b.dtype == INT4 else 4


def lane_words(problem: Product) -> int:
    """That a lane loads from a line of weights in one step. The four lanes of a quad must share a scale."""
    scales, most = problem.b.scales, 2 if problem.dtype == F32 and problem.b.dtype == INT4 else 4
    shortest = 4 * _values_per_word(problem)
    stretch = math.gcd(round_up(problem.k, shortest), scales.k if scales and scales.k < problem.k else 0)
    return math.gcd(stretch // shortest, most)


def step_length(problem: Product) -> int:
    return 4 * lane_words(problem) * _values_per_word(problem)


def stages_rows(problem: Product, rows: int, cols: int) -> bool:
    """Whether rows go through shared memory: lanes that load 64 bytes each collide in L1's banks.

    The largest tile has no registers left for it, and loads the rows seldom enough.
    """
    return step_length(problem) * problem.dtype.itemsize == STAGED_BYTES and rows * cols <= 1024


def shared_bytes(problem: Product, config: WeightOnlyConfig) -> int:
    """For each warp its sums, with 4 more in a row, and any staged rows. Mosaic keeps a little for itself."""
    row = 4 * (config.cols + 4) + STAGED_BYTES * stages_rows(problem, config.rows, config.cols)
    return 4 * config.warpgroups * config.rows * row + 4096


def weight_only_candidates(problem: Product, chip: Chip) -> Iterator[WeightOnlyConfig]:
    """The default first."""
    problem = problem.typical_group()
    rows = 8 if problem.m <= 8 else 16 if problem.m <= 16 or problem.dtype == F32 else 32
    steps, down = ceil_div(problem.k, step_length(problem)), problem.batch_size * ceil_div(problem.m, rows)

    def blocks(cols: int) -> int:
        return down * ceil_div(problem.accumulators * problem.n, cols)

    def load(cols: int) -> int:
        """The lines of both operands that the busiest SM reads."""
        return ceil_div(blocks(cols), chip.cores) * (rows + cols)

    if rows > 8 or not stages_rows(problem, rows, 32):
        cols = min((64, 32, 16), key=load)
    elif problem.b.scales and problem.b.scales.format.has_offset:  # arithmetic is the bound: spread it evenly
        cols = min((32, 16), key=load)
    else:  # staged rows cost little to read again, so take the tile that keeps most loads in flight
        cols = 16 if blocks(16) <= chip.cores else 32
    most = 4 if rows * cols <= 512 and rows < 32 else 2
    warpgroups = next(
        x
        for x in (4, 2, 1)
        if x == 1 or (x <= most and x * blocks(cols) <= most * chip.cores and 4 * x <= steps)
    )
    splits = max(1, min(chip.cores // (2 * blocks(cols)), steps // (16 * warpgroups), 64))
    default = WeightOnlyConfig(rows=rows, cols=cols, warpgroups=warpgroups, splits=splits)
    others = (
        WeightOnlyConfig(rows=rows, cols=cols, warpgroups=warpgroups, splits=splits)
        for splits, cols, warpgroups in itertools.product(
            sorted({splits, 2 * splits}), (32, 64, 16), (2, 1, 4)
        )
        if warpgroups < 4 or (rows * cols <= 512 and rows < 32)
    )
    return iter(dict.fromkeys(replace(x, splits=1) if problem.gated else x for x in (default, *others)))


def joined_product(problems: Sequence[Product]) -> Product:
    """The one product that is as much work as these, of one m and k."""
    return replace(problems[0].without_epilogue(), n=sum(x.accumulators * x.n for x in problems))


def beats_xla(problem: Product) -> bool:
    if problem.grouped:  # beyond this, expanding all the experts costs less than reading each so often
        return problem.typical_group().m <= 128
    a, b, rows = problem.a, problem.b, problem.batch_size * problem.m // math.prod(problem.b.batch)
    is_grouped = any(x.scales and x.scales.k < problem.k for x in (a, b))
    if a.is_quantized:
        if a.scales or b.scales:  # XLA would expand both
            return is_grouped or (a.k_major and b.k_major) or rows >= 256
        is_large = min(problem.m, problem.n, problem.k) >= 256
        return is_large and bool(problem.inputs) and problem.k <= LONGEST_INTEGER_SUM
    if is_grouped:  # XLA writes the expanded weights out
        return rows <= 128
    # It does so for scales of columns too, but takes a bare cast into its product.
    has_column_scales = b.scales and b.scales.lines < problem.n and problem.dtype != F32
    return rows <= (128 if has_column_scales else 16) and b.k_major and problem.k % step_length(problem) == 0
