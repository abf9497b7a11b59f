"""The choices that shape a Hopper product. They are opaque values to users.

Tuning records store these fields, so a new one needs a default. `stored_as` is a field's name there.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from jaxgemm._core.layout import ceil_div

MAX_TILE_N = 320
MAX_SPLITS = 256
_LARGEST_CLUSTER = 8  # CUDA's portable limit
_ALLOWED = {
    "tile_m": (64, 128, 192, 256),
    "tile_n": range(8, MAX_TILE_N + 1, 8),
    "depth": (1, 2, 4),
    "stages": range(2, 17),
    "cluster_m": (1, 2, 4),
    "cluster_n": (1, 2, 4),
    "group": range(1, 65),
    "splits": range(1, MAX_SPLITS + 1),
    "tiles_per_block": range(1025),
    "rows": (8, 16, 32),
    "cols": (16, 32, 64),
    "cluster": (1, 2, 4, 8),
    "warpgroups": (1, 2, 4),
    "consumers": (1, 2, 3),
    "key_splits": range(MAX_SPLITS + 1),
    "keys": range(16, 257, 16),
    "queries": range(16, 257, 16),
}


def nonempty_splits(steps: int, splits: int) -> int:
    """How many of `splits` equal parts get any of the steps."""
    return ceil_div(steps, ceil_div(steps, splits))


def _check_fields(config: object, **own: Container[int]) -> None:
    for name, value in vars(config).items():
        allowed = own.get(name) or _ALLOWED.get(name, (False, True))
        if not isinstance(value, int) or value not in allowed:
            raise ValueError(f"a Hopper config needs {name} in {allowed}, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    tile_m: int
    tile_n: int
    depth: int = 1  # swizzle-wide blocks of k in one pipeline stage
    stages: int = 4  # stages that get shared memory before the epilogue gets more than its minimum
    ping_pong: bool = False  # two warpgroups alternate on whole tiles, instead of sharing each tile
    # Threads load and transpose an N-major b, which then is never copied.
    threads_load_b: bool = field(default=False, metadata={"stored_as": "flip_b"})
    swap: bool = False  # multiplies b.T by a.T and stores the transpose; m and n below trade places too
    a_in_registers: bool = False  # threads round an f32 a to TF32, which spares a copy of it
    cluster_m: int = 1  # blocks along m that share each load of b
    cluster_n: int = 1  # blocks along n that share each load of a
    group: int = 8  # rasterization: tiles along m that are visited before moving along n, for reuse in L2
    splits: int = 1  # split-K: parts of k that are summed by different blocks
    # 0 is a persistent kernel: one block on each SM, with all tiles shared among them.
    tiles_per_block: int = field(default=0, metadata={"stored_as": "turns"})

    def __post_init__(self) -> None:
        _check_fields(self)
        if self.cluster_m * self.cluster_n > _LARGEST_CLUSTER:
            raise ValueError(f"a Hopper config may have at most {_LARGEST_CLUSTER} blocks in a cluster")


@dataclass(frozen=True, kw_only=True)
class GemvConfig:
    """Of the kernel for one row."""

    splits: int = 1

    # Records of version 1 may hold a GemmConfig's other fields too, which never applied to this kernel.
    retired_fields = frozenset({*vars(GemmConfig(tile_m=64, tile_n=8)), "flip_b", "turns"} - {"splits"})

    def __post_init__(self) -> None:
        _check_fields(self)


@dataclass(frozen=True, kw_only=True)
class WeightOnlyConfig:
    """Of the kernel for float rows by quantized weights."""

    rows: int  # of a block's tile
    cols: int
    warpgroups: int = 1  # all of a block's warps share its tile, and take steps of k in turn
    splits: int = 1

    def __post_init__(self) -> None:
        _check_fields(self)


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    consumers: int  # warpgroups in a block. Each owns 64 queries or keys
    keys: int  # the most that are streamed in one step
    queries: int  # the same, for `d_k` and `d_v`
    key_splits: int = 0  # only for few queries: the blocks that share out a head's keys

    def __post_init__(self) -> None:
        _check_fields(self)


@dataclass(frozen=True, kw_only=True)
class FewRowsConfig:
    """Of the kernel for a few rows by 16-bit weights."""

    cols: int  # of a block's tile, in each accumulator
    cluster: int  # blocks that share out a tile's k
    stages: int

    def __post_init__(self) -> None:
        _check_fields(self, cols=(64, 128), stages=range(1, 17))
