"""What a config implies for one launch of the attention kernel: tiles, registers and shared memory.

A block *owns* a tile of queries or of keys, and *streams* the tiles of the other side past it. The forward
pass and `d_q` own queries. `d_k` and `d_v` own keys, so that no two blocks add to one result, and every run
gives the same bits.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxgemm._backends import softmax
from jaxgemm._backends.hopper.config import AttentionConfig
from jaxgemm._backends.hopper.geometry import SWIZZLE, TMA_ALIGNMENT, WGMMA_ROWS
from jaxgemm._core.attention import KEYS, QUERIES, Attention, Tensor
from jaxgemm._core.layout import ceil_div, round_up
from jaxgemm._core.masks import MOST_SPLIT_TILES
from jaxgemm._core.problem import BF16, BOOL, F32
from jaxgemm._core.program import Program

_SHARED_BYTES = 228 * 1024
_BLOCK_BYTES = 3 * 1024  # for the barriers, and what CUDA and Mosaic keep
_MOST_STAGES = 4
_REGISTERS_OF_TWO = 112  # by `_registers`, at which a thread really takes the 128 that two blocks leave it
_REGISTERS = {1: (0, 248), 2: (24, 240), 3: (32, 160)}  # of a producer's and a consumer's threads
_SPARE_REGISTERS = 24
_WIDEST_OF_THREE = 192
_STAGINGS = 2 * SWIZZLE, SWIZZLE, 32  # bytes of each row of the results that wait in shared memory
# For each result: the streamed array that is multiplied, and by which of the program's results.
_SUMS = {"out": ("v", 0), "d_q": ("k", 1), "d_k": ("q", 1), "d_v": ("d_out", 0)}


class Strips(NamedTuple):
    """A tile of q, k, v or d_out in shared memory, cut into strips that are one swizzle wide."""

    name: str
    lines: int
    width: int
    is_transposed: bool = False  # wgmma takes f32 only along its contiguous axis, so XLA makes such a copy

    @property
    def padded_width(self) -> int:
        return round_up(self.width, 16)

    def shape(self, dtype: np.dtype) -> tuple[int, int, int]:
        rows, cols = (self.padded_width, self.lines) if self.is_transposed else (self.lines, self.width)
        return ceil_div(cols * dtype.itemsize, SWIZZLE), rows, SWIZZLE // dtype.itemsize


@dataclass(frozen=True)
class Sweep:
    problem: Attention
    config: AttentionConfig
    results: tuple[str, ...]

    @property
    def side(self) -> int:
        """That a block owns."""
        return KEYS if self.results[0] in ("d_k", "d_v") else QUERIES

    @property
    def other(self) -> int:
        return QUERIES if self.side == KEYS else KEYS

    @cached_property
    def consumers(self) -> int:
        return min(self.config.consumers, ceil_div(self.problem.sizes[self.side], WGMMA_ROWS))

    @property
    def lines(self) -> int:
        """That a block owns."""
        return self.consumers * WGMMA_ROWS

    @cached_property
    def step(self) -> int:
        """The streamed lines in a tile: as few as need no more tiles."""
        length = self.problem.sizes[self.other]
        tiles = ceil_div(length, self.config.keys if self.other == KEYS else self.config.queries)
        return round_up(ceil_div(length, tiles), WGMMA_ROWS if self.codes else 16)

    @property
    def tile(self) -> tuple[int, int]:
        """Queries by keys."""
        return (self.lines, self.step) if self.side == QUERIES else (self.step, self.lines)

    @property
    def bounded(self) -> int | None:
        return self.other if self.problem.sizes[self.other] % self.step else None

    def program(self, is_clear: bool) -> tuple[Program, float | None]:
        """With the scale that its scores still lack."""
        if self.problem.d_out is None:
            return softmax.forward_program(self.problem, is_clear, self.bounded)
        wanted = [_SUMS[name][1] if name in _SUMS else 2 for name in self.results]
        return softmax.gradient_program(self.problem, is_clear, self.bounded).only(*wanted), None

    # Operands.

    @cached_property
    def codes(self) -> list[str]:
        """The arrays that consumers expand from 8 bits, tile by tile. XLA expands any others."""
        problem = self.problem
        is_read = self.config.key_splits and problem.dtype != F32
        return [x for x in "kv" if is_read and problem.given[x].dtype != problem.dtype]

    def _strips(self, name: str, lines: int, is_transposed: bool = False) -> Strips:
        return Strips(name, lines, self.problem.sizes[self.problem.given[name].labels[-1]], is_transposed)

    @cached_property
    def products(self) -> list[tuple[Strips, Strips]]:
        """An owned and a streamed factor: of the scores, and then of their cotangents."""
        pairs = [("q", "k"), ("d_out", "v")][: 1 if self.results in (("out",), ("d_v",)) else 2]
        return [
            (self._strips(x[self.side], WGMMA_ROWS), self._strips(x[self.other], self.step)) for x in pairs
        ]

    @cached_property
    def summed(self) -> dict[str, Strips]:
        """For each result that is a sum over the tiles: its streamed factor."""
        is_f32 = self.problem.dtype == F32
        return {x: self._strips(_SUMS[x][0], self.step, is_f32) for x in self.results if x in _SUMS}

    @property
    def multiplies_summed(self) -> bool:
        """Whether a factor of the sums is one of the products' too."""
        return any(x in self.summed.values() for _, x in self.products)

    @property
    def owned(self) -> list[Strips]:
        """By one consumer."""
        return [x for x, _ in self.products]

    @cached_property
    def streamed(self) -> list[Strips]:
        return [*dict.fromkeys([*(x for _, x in self.products), *self.summed.values()])]

    @cached_property
    def arrays(self) -> dict[Any, Tensor]:
        """That the programs read: a head's part has any queries before any keys."""
        problem, found = self.problem, {}
        given = dict.fromkeys(softmax.ROW_TERMS, problem.rows) | {**problem.given}
        read = {i for is_clear in (False, True) for i in self.program(is_clear)[0].inputs if i in given}
        for name in [*sorted(read), *["sink"] * bool(problem.sink and not problem.d_out)]:
            labels, dtype = given[name]
            sides = [x for x in (QUERIES, KEYS) if x in labels]
            dtype = dtype if dtype != BOOL else np.dtype(np.int8) if len(sides) == 2 else BF16
            found[name] = Tensor((*(x for x in labels if x in problem.batch), *sides), dtype)
        return found

    @property
    def scalars(self) -> list[Any]:
        """The arrays that have one number for a head."""
        return [name for name, x in self.arrays.items() if not {QUERIES, KEYS} & {*x.labels}]

    @cached_property
    def windows(self) -> dict[Any, tuple[int, ...]]:
        """Of the arrays that are streamed. A matrix gets longer rows, so that they start in other banks."""
        found: dict[Any, tuple[int, ...]] = {}
        for x in (x for x in self.streamed if x.name in self.codes):
            found[x.name] = self.step, min(round_up(x.width, WGMMA_ROWS) + TMA_ALIGNMENT, 256)
        for name, (labels, dtype) in self.arrays.items():
            if labels[-2:] == (QUERIES, KEYS):
                found[name] = self.tile[0], self.tile[1] + max(8, TMA_ALIGNMENT // dtype.itemsize)
            elif self.other in labels:
                found[name] = (round_up(self.step, SWIZZLE // dtype.itemsize),)
        return found

    @property
    def expanded(self) -> list[Strips]:
        return [x for x in self.streamed if x.name in self.codes]

    @cached_property
    def rings(self) -> tuple[list[Any], list[Any]]:
        """What is spent once the program has run, and the factors of the sums: strips, or windows' names."""
        keys = {x: x.name if x.name in self.codes else x for x in self.streamed}
        late = [keys[x] for x in self.summed.values()]
        return [x for x in dict.fromkeys([*keys.values(), *self.windows]) if x not in late], late

    def buffer(self, key: Any) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and type of one of those in shared memory. The first axis counts TMA's copies."""
        if isinstance(key, Strips):
            return key.shape(self.problem.dtype), self.problem.dtype
        return (1, *self.windows[key]), (self.arrays.get(key) or self.problem.given[key]).dtype

    def stored(self, name: str) -> Tensor:
        """A result as the kernel stores it: for every head, and with every term of `d_bias`."""
        (labels, dtype), batch = self.problem.wanted[name], self.problem.batch
        if name == "d_bias":
            return Tensor((*batch, QUERIES, KEYS), dtype)
        shared = [x for x in batch if x not in labels]
        return Tensor((*labels[:-1], *shared, labels[-1]), dtype)

    # Resources.

    @property
    def registers(self) -> tuple[int, int]:
        return _REGISTERS[self.consumers]

    @property
    def residents(self) -> int:
        """Blocks on an SM. Over a cache of narrow heads, one consumer alone is slower than the memory."""
        is_small = self.consumers == 1 and self._registers(True) <= _REGISTERS_OF_TWO
        return 2 if self.config.key_splits and is_small and not self.windows else 1

    def _registers(self, overlaps: bool) -> int:
        sums = sum(x.padded_width for x in self.summed.values()) // 2
        pending = len(self.summed) * self.step * self.problem.dtype.itemsize // 8
        return sums + len(self.products) * self.step // 2 + pending * overlaps + _SPARE_REGISTERS

    @property
    def overlaps(self) -> bool:
        """Whether a consumer works on one tile's scores while the sums of the last are under way."""
        return self._registers(True) <= self.registers[1] and self.stages > 2 * self.multiplies_summed

    @property
    def takes_turns(self) -> bool:
        """To start their wgmmas, so that one consumer's run while the others work on their scores."""
        return self.consumers > 1 and self.overlaps

    def _width(self, name: str) -> int:
        return self.summed[name].padded_width if name in self.summed else self.step

    def chunk(self, name: str, staging: int = 0) -> tuple[np.dtype, int]:
        """The type and the columns in which a result leaves."""
        dtype, row_bytes = self.problem.wanted[name].dtype, min(staging or self._staging, SWIZZLE)
        return dtype, math.gcd(row_bytes // dtype.itemsize, self._width(name))

    def _chunks(self, staging: int) -> dict[tuple[np.dtype, int], int]:
        kinds = ((self.chunk(x, staging), self._width(x)) for x in sorted(self.results, key=self._width))
        return {(x, cols): min(staging // x.itemsize, width) // cols for (x, cols), width in kinds}

    @property
    def chunks(self) -> dict[tuple[np.dtype, int], int]:
        """How many of each kind a consumer has in shared memory."""
        return self._chunks(self._staging)

    def _stages(self, staging: int) -> int:
        def size(key: Any) -> int:
            shape, dtype = self.buffer(key)
            return math.prod(shape) * dtype.itemsize

        private = self.consumers * sum(map(size, self.owned + self.expanded))
        staged = sum(count * cols * x.itemsize for (x, cols), count in self._chunks(staging).items())
        sizes = [size(key) for ring in self.rings for key in ring]
        needed = (sum(round_up(n * x, 1024) for x in sizes) for n in range(1, _MOST_STAGES + 1))
        return sum(
            x <= _SHARED_BYTES // self.residents - _BLOCK_BYTES - private - self.lines * staged
            for x in needed
        )

    @cached_property
    def _staging(self) -> int:
        """The largest that costs none of the first three stages."""
        return max(_STAGINGS, key=lambda x: min(self._stages(x), 3))

    @cached_property
    def stages(self) -> int:
        return self._stages(self._staging)

    def misfit(self) -> str | None:
        if (needed := self._registers(False)) > self.registers[1]:
            return f"it needs {needed} registers a thread, and at most {self.registers[1]} fit"
        if (
            self.consumers == 3
            and max(x.padded_width for x in self.summed.values() or self.owned) > _WIDEST_OF_THREE
        ):
            return "ptxas fits each wgmma into a quarter of the block's registers"
        if splits := self.config.key_splits:
            tiles = ceil_div(self.problem.sizes[KEYS], self.step)
            if self.problem.d_out or self.problem.sizes[QUERIES] > self.lines:
                return "keys are split only in a forward pass, for one tile of queries"
            if not splits <= tiles <= splits * MOST_SPLIT_TILES:
                return f"each split needs from 1 to {MOST_SPLIT_TILES} tiles of keys"
        if any(size > 256 for window in self.windows.values() for size in window):
            return "TMA copies at most 256 elements of a row"
        return "its tiles do not fit in shared memory" if self.stages < 1 else None


def sweeps(problem: Attention, config: AttentionConfig) -> list[Sweep]:
    """Wide heads leave registers for only one sum at a time."""
    problem = softmax.split(problem, config.key_splits) if config.key_splits > 1 else problem
    of_queries, of_keys = (
        tuple(x for x in names if x in problem.wanted) for names in (("out", "d_q", "d_bias"), ("d_k", "d_v"))
    )
    is_wide = sum(problem.sizes[2:4]) * problem.dtype.itemsize > 512
    groups = [of_queries, *([(x,) for x in of_keys] if is_wide else [of_keys])]
    return [Sweep(problem, config, x) for x in groups if x]
