"""The choices that shape a Hopper product kernel."""

from dataclasses import dataclass

from jaxgemm._core.layout import ceil_div

MAX_TILE_N = 320
_LARGEST_CLUSTER = 8  # CUDA's portable limit
_ALLOWED = {
    "tile_m": (1, 64, 128, 192, 256),
    "tile_n": range(8, MAX_TILE_N + 1, 8),
    "depth": (1, 2, 4),
    "stages": range(2, 17),
    "cluster_m": (1, 2, 4),
    "cluster_n": (1, 2, 4),
    "group": range(1, 65),
    "splits": range(1, 257),
    "turns": range(1025),
    "ping_pong": (False, True),
    "flip_b": (False, True),
    "swap": (False, True),
    "a_in_registers": (False, True),
}


def nonempty_splits(steps: int, splits: int) -> int:
    """How many of `splits` equal parts get any of the steps."""
    return ceil_div(steps, ceil_div(steps, splits))


@dataclass(frozen=True, kw_only=True)
class HopperConfig:
    """An opaque value to users. Tuning records store these fields, so a new one needs a default."""

    tile_m: int  # 1 is the kernel for one row, which uses no tensor cores
    tile_n: int
    depth: int = 1  # swizzle-wide blocks of k in one pipeline stage
    stages: int = 4  # stages that get shared memory before the epilogue gets more than its minimum
    ping_pong: bool = False  # two warpgroups take whole tiles in turn, instead of a part of each tile
    flip_b: bool = False  # threads load and transpose a b with n contiguous, which then is never copied
    swap: bool = False  # multiplies b.T by a.T and stores the transpose; m and n below trade places too
    a_in_registers: bool = False  # an f32 a with m contiguous is read in place, instead of being transposed
    cluster_m: int = 1  # blocks along m that share each load of b
    cluster_n: int = 1  # blocks along n that share each load of a
    group: int = 8  # tiles along m that are visited before moving along n, for reuse in L2
    splits: int = 1  # parts of k that are summed by different blocks
    turns: int = 0  # tiles for each block; 0 launches one block on each SM and shares all tiles among them

    def __post_init__(self) -> None:
        for name, allowed in _ALLOWED.items():
            value = getattr(self, name)
            if not isinstance(value, int) or value not in allowed:
                raise ValueError(f"a Hopper config needs {name} in {allowed}, got {value!r}")
        if self.cluster_m * self.cluster_n > _LARGEST_CLUSTER:
            raise ValueError(f"a Hopper config may have at most {_LARGEST_CLUSTER} blocks in a cluster")
