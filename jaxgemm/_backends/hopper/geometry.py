"""What a config implies for a product: tile counts, and how registers and shared memory are spent."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgemm._backends.hopper.bf16x6 import TERM_PAIRS, Order
from jaxgemm._backends.hopper.chip import Chip
from jaxgemm._backends.hopper.config import GemmConfig
from jaxgemm._core.blocks import INT4, INT8, byte_shape
from jaxgemm._core.groups import most_tiles
from jaxgemm._core.layout import ceil_div, round_up
from jaxgemm._core.problem import BF16, BOOL, F16, F32, HALF_TYPES, INT32, Input, Major, Product
from jaxgemm._core.program import Program

WGMMA_ROWS, WGMMA_COLS = 64, 256  # the columns are a maximum
SWIZZLE = 128  # bytes. TMA moves a row in two cycles however short it is, so narrower ones halve its rate
THREAD_LOADED_COLS = 128  # one for each thread of the producer
TMA_ALIGNMENT = 16  # bytes, for row strides and for the start of a copy
SECTOR = 32  # bytes, the least that L2 reads or writes
CACHE_LINE = 128  # bytes
GEMV_PERIOD = 8  # rows of b, after which their alignment repeats
GEMV_COLS = 128 - GEMV_PERIOD  # of the 128 that a block loads, those that every misalignment leaves
_MOST_GEMV_COLS = 2**27  # the offsets within a period have 32 bits
_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 2048  # for each block: a kilobyte for CUDA, and one for the barriers
_SHARED_ALIGNMENT = 1024
_MAX_STAGES = 16
_CONSUMERS_BY_TILE_M = {64: 1, 128: 2, 192: 3, 256: 2}
_SPARE_REGISTERS = 32  # what a consumer thread needs beside its accumulator


def aligned_row(size: int, itemsize: int) -> int:
    """A row length that TMA can step over. An array that must be copied anyway gets whole cache lines."""
    return size if size * itemsize % TMA_ALIGNMENT == 0 else round_up(size, CACHE_LINE // itemsize)


def _whole_tiles(size: int, tile: int) -> int:
    """The sides of an array that is copied in tiles must be multiples of the tile's, or shorter than them."""
    return size if size < tile else round_up(size, tile)


class Staged(NamedTuple):
    """How the kernel wants a or b in global memory."""

    shape: tuple[int, int]  # padded
    transposed: bool  # it is the transpose of what the user gave


class Chunk(NamedTuple):
    """64 rows of a consumer's part of the tile, which leave together."""

    row: int
    col: int
    cols: int


def _swapped(problem: Product) -> Product:
    """The product whose result is the transpose, on the same arrays: (a @ b).T is b.T @ a.T."""
    inputs = tuple(x._replace(shape=(*x.batch, x.shape[-1], x.shape[-2])) for x in problem.inputs)
    return replace(problem, m=problem.n, n=problem.m, a=problem.b, b=problem.a, inputs=inputs, gated=False)


def input_type(x: Input) -> np.dtype:
    """As the kernel reads it. Mosaic takes no booleans, and its copies of a vector need 128 bytes."""
    return x.dtype if x.dtype != BOOL else np.dtype(np.int8) if x.kind == "matrix" else BF16


def is_exact_f32(problem: Product) -> bool:
    return problem.dtype == F32 and problem.precision == jax.lax.Precision.HIGHEST


def gemv_misfit(problem: Product) -> str | None:
    if problem.grouped or problem.gated:
        return "it takes no groups and no gate"
    if problem.m > 1 or problem.transpose_b or problem.k % GEMV_PERIOD or problem.n > _MOST_GEMV_COLS:
        return f"it needs one row, a plain b, n up to {_MOST_GEMV_COLS:,} and k a multiple of {GEMV_PERIOD}"
    return None


@dataclass(frozen=True)
class Geometry:
    """With `config.splits` the kernel writes bare partial sums, whatever the problem's epilogue.

    A gated product is swapped. A consumer's first 64 rows are lines of b, and its other 64 the same lines of
    the gate's matrix, so each thread has both sums of an element. A product that `expands` is swapped too.
    """

    original: Product
    config: GemmConfig
    chip: Chip

    # Operands, as the tensor cores see them.

    @cached_property
    def problem(self) -> Product:
        """Every m, n, a and b here is this product's. Results and matrix inputs stay stored as they were."""
        m, n = self.original.m, self.original.n
        # A vector is the same bytes transposed or not, and K-major it needs no padding.
        problem = self.original.stored_as(
            Major.K if m == 1 else None, Major.K if n == 1 and not self.expands else None
        )
        return _swapped(problem) if self.config.swap else problem

    @property
    def exact(self) -> bool:
        return is_exact_f32(self.problem)

    @property
    def expands(self) -> bool:
        """Whether consumers expand quantized weights in registers, to multiply them by floats."""
        return self.original.is_quantized and not self.original.a.is_quantized

    @property
    def scale_run(self) -> int:
        """Of such weights: how much of a step's k shares its scales. 0 if that is less than a wgmma's 16."""
        scales = self.problem.a.scales
        run = math.gcd(scales.k if scales and scales.k < self.problem.k else 0, self.step_k)
        return run if run >= 16 else 0

    @property
    def code_block(self) -> tuple[int, int]:
        """The bytes of 64 of their lines in one step, as they are stored."""
        rows, cols = (WGMMA_ROWS, self.step_k)[:: 1 if self.a_k_major else -1]
        return rows, cols // 2 if self.problem.a.dtype == INT4 else cols

    @property
    def is_narrow(self) -> bool:
        """Whether expanding them takes longer than multiplying."""
        return self.config.tile_n <= 64

    @property
    def staged_runs(self) -> int:
        """How many of a line's scales TMA brings with each step's codes. 0 if threads load them.

        Each cache line that threads touch holds up their loads of codes. A wide tile hides that, and has
        no room to spare in its stages.
        """
        scales = self.problem.a.scales
        if not (self.expands and self.a_k_major and self.is_narrow and scales):
            return 0
        runs = self.step_k // scales.k, ceil_div(self.problem.k, scales.k)
        is_aligned = all(x * scales.dtype.itemsize % TMA_ALIGNMENT == 0 for x in runs)
        return runs[0] if is_aligned and (scales.lines, scales.k) == (1, self.scale_run) else 0

    @property
    def terms(self) -> list[str]:
        """Those of `expansion.Terms` that the weights need."""
        if not (scales := self.problem.a.scales):
            return []
        # A small scale would be subnormal in f16 long before its weights are.
        unit, rest = self.dtype == F16 != scales.dtype, scales.format.has_offset
        zero = unit or (rest and self.problem.a.dtype in (INT4, INT8))
        return ["scale", *["rest"] * rest, *["zero"] * zero, *["unit"] * unit]

    @property
    def term_rows(self) -> int:
        """Of scales with no run: how many blocks of lines a tile can meet, or else 0.

        XLA then works out the terms of each k, and TMA brings them with each step's codes.
        """
        scales, tile_m = self.problem.a.scales, self.config.tile_m
        if not (self.expands and scales) or self.scale_run:
            return 0
        latest_start = scales.lines - math.gcd(scales.lines, tile_m)
        return ceil_div(min(latest_start + tile_m, self.problem.m), scales.lines)

    @property
    def staged_scales(self) -> list[jax.ShapeDtypeStruct]:
        """What a stage holds of either kind."""
        if self.staged_runs and (scales := self.problem.a.scales):
            shape = self.config.tile_m, self.staged_runs
            return [jax.ShapeDtypeStruct(shape, scales.dtype)] * scales.format.entries
        shape = self.term_rows, self.step_k
        return [jax.ShapeDtypeStruct(shape, self.dtype) for _ in self.terms] if self.term_rows else []

    @property
    def table(self) -> str:
        return self.problem.a.scales.format.table if self.problem.a.scales else ""

    @property
    def table_bytes(self) -> int:
        """In shared memory, with both values of each byte. Each lane has its own copy."""
        return 256 * 32 * 4 * bool(self.table)

    @property
    def promotes(self) -> bool:
        """Whether each block's sums leave the tensor cores, which know no scales and keep 14 bits of fp8."""
        return self.problem.is_quantized and not self.problem.has_integer_sums

    @property
    def sum_dtype(self) -> np.dtype:
        return INT32 if self.problem.has_integer_sums else F32

    def has_one_scale(self, side: int) -> bool:
        """Whether all of a tile's lines of a, or of b, share it."""
        x, lines, tile = [
            (self.problem.a, self.problem.m, self.config.tile_m),
            (self.problem.b, self.problem.n, self.config.tile_n),
        ][side]
        return x.scales is None or x.scales.lines >= lines or x.scales.lines % tile == 0

    @property
    def dtype(self) -> np.dtype:
        return BF16 if self.exact else self.original.dtype if self.expands else self.problem.dtype

    @property
    def a_in_registers(self) -> bool:
        return self.config.a_in_registers and self.dtype == F32

    @property
    def a_k_major(self) -> bool:
        """wgmma transposes only 16-bit types, and TMA starts a group on any row only if k is contiguous."""
        if self.problem.grouped == "m" and not self.config.swap:
            return True
        return not self.problem.transpose_a or (self.problem.dtype == F32 and not self.a_in_registers)

    @property
    def b_k_major(self) -> bool:
        return self.problem.transpose_b or self.problem.dtype == F32 or self.threads_load_b

    @property
    def a_strips(self) -> int:
        """An a with m contiguous is loaded in strips one swizzle wide."""
        return 1 if self.a_k_major else self.config.tile_m // self.block_k

    @property
    def a_copies(self) -> int:
        """For each block of k."""
        return max(self.a_strips, self.original.accumulators)

    @property
    def cuts_b(self) -> bool:
        """A b with n contiguous is cut into strips too, if the tile ends inside one or to spare padding."""
        problem, tile_n = self.problem, self.config.tile_n
        if self.b_k_major or not self.block_k < tile_n <= WGMMA_COLS:
            return False
        spares_padding = problem.n % 8 == 0 and self._in_whole_tiles(problem.n) != (problem.k, problem.n)
        # A tiled copy cannot start at any k.
        return spares_padding or self.ends_inside_strip or problem.grouped == "k"

    @property
    def ends_inside_strip(self) -> bool:
        return not self.b_k_major and self.config.tile_n % self.block_k != 0

    @property
    def b_strips(self) -> int:
        return ceil_div(self.config.tile_n, self.block_k) if self.cuts_b else 1

    @property
    def threads_load_b(self) -> bool:
        return self.config.threads_load_b and not self.exact and not self.problem.transpose_b

    @property
    def block_k(self) -> int:
        return SWIZZLE // self.dtype.itemsize

    def _in_whole_tiles(self, row: int) -> tuple[int, int]:
        return _whole_tiles(self.problem.k, 8), _whole_tiles(row, self.block_k)

    @cached_property
    def operands(self) -> tuple[Staged, Staged]:
        problem, itemsize = self.problem, self.dtype.itemsize

        def staged(lines: int, copied_lines: int, k_major: bool, given_k_major: bool) -> Staged:
            row = aligned_row(problem.k if k_major else lines, itemsize)
            if self.exact and row > self.block_k:  # always a copy
                row = round_up(row, self.block_k)
            if k_major:
                return Staged((lines, row), transposed=not given_k_major)
            if copied_lines == self.block_k:  # one swizzle wide, so the copy need not be tiled
                return Staged((problem.k, row), transposed=False)
            return Staged(self._in_whole_tiles(row), transposed=False)

        a = staged(problem.m, self.block_k, self.a_k_major, not problem.transpose_a)
        if self.expands:
            rows, cols = byte_shape(problem.a_shape[-2:], problem.a.dtype)
            a = Staged((rows, aligned_row(cols, 1)), transposed=False)
        if self.threads_load_b:
            return a, Staged((problem.k, problem.n), transposed=False)
        return a, staged(problem.n, self.loaded_cols // self.b_strips, self.b_k_major, problem.transpose_b)

    @property
    def rounded_first(self) -> tuple[bool, bool]:
        """Of a and b: whether XLA rounds it to TF32, which the tensor cores would do by truncating."""
        is_tf32 = self.dtype == F32
        return is_tf32 and not self.a_in_registers, is_tf32 and not self.threads_load_b

    @property
    def copied(self) -> tuple[bool, bool]:
        """Of a and b: whether XLA makes a transposed, padded or rounded copy."""
        shapes = (byte_shape(self.problem.a_shape, self.problem.a.dtype), self.problem.b_shape)
        sides = zip(self.operands, shapes, self.rounded_first, strict=True)
        a, b = (rounded or x.transposed or x.shape != shape[-2:] for x, shape, rounded in sides)
        return a, b

    @property
    def copies_b(self) -> bool:
        return self.exact or self.copied[not self.config.swap]

    # Work.

    @property
    def tile_n_step(self) -> int:
        """Unless it is cut, a b with n contiguous comes in whole swizzles."""
        return self.finest_tile_n_step if self.b_k_major or self.cuts_b else self.block_k

    @property
    def finest_tile_n_step(self) -> int:
        """The width of the narrowest chunk."""
        return 8 if self.config.swap else 16

    @property
    def consumers(self) -> int:
        return 2 if self.config.ping_pong else _CONSUMERS_BY_TILE_M[self.config.tile_m]

    @property
    def consumers_per_tile(self) -> int:
        return 1 if self.config.ping_pong else self.consumers

    @property
    def consumer_rows(self) -> int:
        return self.config.tile_m // self.consumers_per_tile

    @property
    def tile_height(self) -> int:
        """In the result."""
        return self.config.tile_m // self.original.accumulators

    @property
    def producer_registers(self) -> int:
        return 40 + self.threads_load_b * self.step_k

    @property
    def consumer_registers(self) -> int:
        """All warpgroups share 512 registers for each of their 128 threads, in units of 8."""
        return min(232, (512 - self.producer_registers) // self.consumers // 8 * 8)

    @property
    def cluster_size(self) -> int:
        return self.config.cluster_m * self.config.cluster_n

    def _tiles_along(self, size: int, tile: int, has_rows: bool) -> int:
        """Counted in clusters, as are `tiles`. Where groups divide the rows, at most so many."""
        return most_tiles(size, self.problem.groups if self.problem.grouped == "m" and has_rows else 0, tile)

    @property
    def tiles_m(self) -> int:
        return self._tiles_along(
            self.problem.m, self.tile_height * self.config.cluster_m, not self.config.swap
        )

    @property
    def tiles_n(self) -> int:
        return self._tiles_along(self.problem.n, self.config.tile_n * self.config.cluster_n, self.config.swap)

    @property
    def tiles(self) -> int:
        return self.problem.batch_size * self.config.splits * self.tiles_m * self.tiles_n

    @property
    def residents(self) -> int:
        """Blocks on an SM. Threads that load b wait for memory, so two run where registers allow."""
        return 2 if self.threads_load_b and self.consumers == 1 and self.config.depth == 1 else 1

    @property
    def wave(self) -> int:
        """The clusters that run at once."""
        cores = self.chip.cores
        if self.cluster_size > 2:
            cores = cores * self.chip.cluster_cores // self.chip.measured_cores
        return max(1, cores * self.residents // self.cluster_size)

    @property
    def clusters(self) -> int:
        if self.config.tiles_per_block:
            return ceil_div(self.tiles, self.config.tiles_per_block)
        return min(self.tiles, self.wave)

    @property
    def step_k(self) -> int:
        return self.block_k * self.config.depth

    @property
    def k_steps(self) -> int:
        """Per tile. Steps past the end of k read zeros."""
        return ceil_div(self.problem.k, self.step_k * self.config.splits)

    def exact_order(self, k_steps: Any) -> Order:
        return Order(k_steps, max(1, (128 if self.problem.k >= 512 else 64) // self.step_k))

    @property
    def passes(self) -> int:
        """Exact f32 goes over k once for every pair of terms."""
        return len(TERM_PAIRS) if self.exact else 1

    @property
    def steps(self) -> int:
        """Per tile."""
        return self.k_steps * self.passes

    @property
    def loaded_rows(self) -> int:
        """Rows past m feed only results that are dropped, so a short a leaves them unloaded."""
        rows = round_up(self.problem.m, max(16, 8 * self.config.cluster_n))
        return min(self.config.tile_m, rows) if self.a_copies == 1 and self.a_k_major else self.config.tile_m

    @property
    def loaded_cols(self) -> int:
        """Whole strips, or else a multiple of 8 for each block that loads a part."""
        return round_up(self.config.tile_n, self.block_k if self.cuts_b else 8 * self.config.cluster_m)

    # Epilogue.

    @property
    def result_dtypes(self) -> tuple[np.dtype, ...]:
        return (self.sum_dtype,) if self.config.splits > 1 else self.problem.result_dtypes

    @property
    def program(self) -> Program:
        return Program() if self.config.splits > 1 else self.problem.program

    def inputs(self, *kinds: str) -> dict[int, Input]:
        """Those of these kinds that the kernel reads, by their index."""
        read = list(enumerate(self.problem.inputs))[bool(self.problem.grouped) :]
        return {i: x for i, x in read if x.kind in kinds and self.config.splits == 1}

    @property
    def direct_vectors(self) -> dict[int, Input]:
        """Those that threads load, since TMA cannot start a vector on a group's first row."""
        return self.inputs("row" if self.config.swap else "column") if self.problem.grouped == "m" else {}

    @property
    def staged_vectors(self) -> dict[int, Input]:
        return {i: x for i, x in self.inputs("row", "column").items() if i not in self.direct_vectors}

    def vector_size(self, x: Input) -> int:
        """Of a row or column in shared memory. Copies move whole multiples of 128 bytes."""
        return round_up(self.config.tile_n if x.kind == "row" else self.consumer_rows, 64)

    @property
    def stores_directly(self) -> bool:
        """Swapped results leave from registers, unless TMA can take them in rows of one swizzle."""
        return self.config.swap and (
            any(x.itemsize == 4 for x in self.result_dtypes) or self.original.n % 8 != 0
        )

    @cached_property
    def _staged_dtypes(self) -> tuple[np.dtype, ...]:
        results = () if self.stores_directly else self.result_dtypes
        return (*results, *map(input_type, self.inputs("matrix").values()))

    @property
    def chunk_cols(self) -> int:
        """A chunk is stored one swizzle wide. Swapped, those are its rows, and the last may be narrower."""
        if self.config.swap:
            return min(WGMMA_ROWS, self.config.tile_n)
        widest = 128 // max(dtype.itemsize for dtype in self._staged_dtypes)
        return next(cols for cols in (64, 32, 16) if cols <= widest and self.config.tile_n % cols == 0)

    @property
    def parts(self) -> tuple[int, ...]:
        """The columns of each array that a result is stored as. No chunk may lie in two."""
        parts, unit = self.original.parts, WGMMA_ROWS if self.config.swap else self.chunk_cols
        is_whole = not parts or self.config.splits > 1 or self.stores_directly or any(x % unit for x in parts)
        return (self.original.n,) if is_whole else parts

    @property
    def overwritten(self) -> dict[int, int]:
        """For each result that is stored over an input, that input. A chunk is read before it is written."""
        problem = self.original
        if problem.grouped or len(self.parts) > 1:
            return {}
        return {
            x.overwritten_by: i
            for i, x in enumerate(problem.inputs)
            if x.overwritten_by is not None
            and i in self.inputs("matrix")
            and (x.shape, x.dtype) == (problem.out_shape, self.result_dtypes[x.overwritten_by])
            and aligned_row(problem.n, x.dtype.itemsize) == problem.n
            and not self._loads_beside_stores(x.dtype.itemsize)
        }

    def _loads_beside_stores(self, itemsize: int) -> bool:
        """Whether, in place, it would load from cache lines that it is writing: 2 to 4 times as slow."""
        width = self.chunk_cols * itemsize
        shares_lines = width % CACHE_LINE or self.original.n * itemsize % CACHE_LINE
        lead = (self.slots - 1 + self.refills_early) * width  # from the last chunk stored to the next loaded
        return bool(shares_lines) and lead < CACHE_LINE and not self.config.swap

    @property
    def chunks(self) -> list[Chunk]:
        tile_n, cols = self.config.tile_n, self.chunk_cols
        rows = range(0, self.tile_height // self.consumers_per_tile, WGMMA_ROWS)
        return [Chunk(row, col, min(cols, tile_n - col)) for row in rows for col in range(0, tile_n, cols)]

    @property
    def refills_early(self) -> bool:
        """Whether a chunk's matrix inputs can wait in registers, so that their slot is refilled meanwhile."""
        return 0 < sum(input_type(x).itemsize for x in self.inputs("matrix").values()) <= 2

    # Shared memory.

    @property
    def stage_bytes(self) -> int:
        a_lines = self.config.tile_m // ((4 if self.problem.a.dtype == INT4 else 2) if self.expands else 1)
        scales = sum(x.size * x.dtype.itemsize for x in self.staged_scales)
        return (a_lines + self.loaded_cols) * SWIZZLE * self.config.depth + scales

    def _stages_beside(self, slots: int) -> int:
        chunk_bytes = WGMMA_ROWS * self.chunk_cols * sum(dtype.itemsize for dtype in self._staged_dtypes)
        free = _SHARED_BYTES // self.residents - _RESERVED_BYTES - self.consumers * slots * chunk_bytes
        free -= self.table_bytes
        for x in self.staged_vectors.values():
            free -= round_up(self.consumers * self.vector_size(x) * input_type(x).itemsize, _SHARED_ALIGNMENT)
        # What the stages leave is L1, which must hold the scales of quantized weights.
        return min(self.config.stages if self.expands else _MAX_STAGES, free // self.stage_bytes)

    @cached_property
    def slots(self) -> int:
        """Chunks that a consumer can have in flight. It divides their number, so that slots are static."""
        wanted = min(self.config.stages, self._stages_beside(1))
        count = len(self.chunks)
        return max(n for n in range(1, count + 1) if count % n == 0 and self._stages_beside(n) >= wanted)

    @cached_property
    def stages(self) -> int:
        return self._stages_beside(self.slots)

    def _expansion_misfit(self) -> str | None:
        config = self.config
        if not config.swap or config.threads_load_b or self.original.gated or config.tile_n > WGMMA_COLS:
            return f"quantized weights need swap, tile_n up to {WGMMA_COLS}, rows by TMA, and no gate"
        if self.code_block[1] > SWIZZLE or 0 < 8 * self.scale_run < self.step_k:
            return f"a step may have {SWIZZLE} bytes of each line of weights, and 8 runs of scales"
        if self.problem.grouped and (self.cluster_size > 1 or config.tile_n % 16):
            return "quantized experts take no clusters, and a tile_n that is a multiple of 16"
        return None

    def misfit(self) -> str | None:
        """The rule that the config breaks for this problem, if any."""
        config, side = self.config, self.problem.grouped
        if self.expands and (why := self._expansion_misfit()):
            return why
        if side and (
            config.swap != self.expands or config.splits > 1 or (config.a_in_registers and side == "k")
        ):
            return "groups take no splits, no swap unless they are quantized, and along k no a_in_registers"
        if side == "k" and (self.consumers_per_tile > 1 or self.threads_load_b or config.tile_n > WGMMA_COLS):
            return f"groups along k need one consumer for a tile, tile_n up to {WGMMA_COLS}, and b by TMA"
        if self.original.gated and (
            (config.swap, config.ping_pong, config.tile_m, config.splits) != (True, True, 2 * WGMMA_ROWS, 1)
            or self.original.dtype not in HALF_TYPES
            or self.threads_load_b
        ):
            return "a gated product needs 16-bit operands by TMA, swap, ping_pong, tile_m=128 and no splits"
        registers = self.consumer_rows * config.tile_n // 128 * (2 if self.exact else 1)
        if self.a_in_registers:
            registers += self.consumer_rows * self.block_k // 128
        if self.expands:  # two parts of the weights, a third on its way, and two steps' scales
            registers += 64
        if self.promotes:  # one wgmma's sums, and the scales of this block and the next
            registers += config.tile_n // 2 + (0 if self.has_one_scale(1) else config.tile_n // 2)
        if registers > (most := self.consumer_registers - _SPARE_REGISTERS):
            return f"its accumulator needs {registers} registers a thread, and at most {most} fit"
        if self.consumers == 3 and config.tile_n > 192:
            return "with four warpgroups, one wgmma must fit in the 128 registers that a thread starts with"
        if self.threads_load_b and (
            config.tile_n != THREAD_LOADED_COLS or self.consumers > 2 or self.step_k > 128
        ):
            return f"threads_load_b needs tile_n={THREAD_LOADED_COLS}, 1 or 2 consumers and tile_k up to 128"
        if config.tile_n % self.tile_n_step:
            return f"tile_n={config.tile_n} must be a multiple of {self.tile_n_step} for these operands"
        if config.tile_n > WGMMA_COLS and (self.b_k_major or self.inputs("row")):
            return f"tile_n above {WGMMA_COLS} needs a 16-bit b with n contiguous, and no input that is a row"
        if self.dtype == INT8 and config.tile_n > 32 and config.tile_n % 16:
            return "with int8, a tile_n above 32 must be a multiple of 16"
        if config.tile_n < 32 and not config.swap:
            return "tile_n below 32 needs swap"
        if config.swap and any(x.dtype not in HALF_TYPES for x in self.inputs("matrix").values()):
            return "swap needs matrix inputs to be 16-bit floats"
        if self._stages_beside(1) < 2:
            return "two pipeline stages do not fit in shared memory"
        return None
