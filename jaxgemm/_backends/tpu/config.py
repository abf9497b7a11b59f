"""The tiles of the TPU product."""

from dataclasses import dataclass

from jaxgemm._core import checks

LANES = 128
_MAX_TILE = 4096


@dataclass(frozen=True)
class TpuConfig:
    """Each tile is a multiple of the lane count, since a transposed operand puts any of them last."""

    tile_m: int
    tile_n: int
    tile_k: int

    def __post_init__(self) -> None:
        for name, tile in vars(self).items():
            if checks.integer(name, tile, LANES, _MAX_TILE) % LANES:
                raise ValueError(f"{name} must be a multiple of {LANES}, not {tile}.")
