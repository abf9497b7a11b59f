"""Default configs for CPUs, derived from the width and number of their vector registers."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxgemm._backends.opencl.description import CACHED_BYTES, Description
from jaxgemm._core.layout import ceil_div, round_up
from jaxgemm._core.opencl_config import OpenCLConfig
from jaxgemm._core.problem import Product, accumulator_type

# Rows and vectors of a tile, by the number of registers. Each leaves room for a row of b and a value of a.
_TILES = {16: ((4, 3), (6, 2)), 32: ((6, 4), (8, 3), (8, 2))}
_FEW_ROWS = 128  # up to here, packing all of b costs more than it saves
_BRIEF = 1 << 25  # multiply-adds below which a launch for packing a narrow b costs more than it saves
_LONG_PANEL_BYTES = 1 << 20  # a longer panel of packed b leaves the core's cache between two tiles


def preferences(problem: Product, device: Description) -> Iterator[OpenCLConfig]:
    problem = problem.typical_group()
    m, n, k = problem.m, problem.n, problem.k
    lanes, widened = _lanes(problem.acc_dtype, device), problem.dtype != problem.acc_dtype
    tile = packed(problem.acc_dtype, n, device)
    # Heights come in few steps, so that a new m seldom needs a new program.
    m0 = next(rows for rows in (tile.m0, 4, 2, 1) if rows <= m)
    if problem.b.layout or problem.a.layout:
        yield replace(tile, m0=min(m0, 4) if widened else m0)
        return

    if problem.transpose_b and not problem.transpose_a and m <= 16 and k >= lanes:
        yield OpenCLConfig("native", m0=min(m0, 4), n0=3 if m0 >= 4 else 4, k0=lanes)  # dot products
    if n <= 3 and not problem.transpose_a and k >= 4 * lanes:
        yield OpenCLConfig("reshaped_rhs", m0=min(m0, 4), n0=n, k0=lanes, rhs_transpose=True)  # likewise
    if n <= lanes:
        tile = replace(tile, n0=lanes)

    in_place = replace(tile, kernel="native", m0=m0)
    is_small = k * n * problem.dtype.itemsize <= CACHED_BYTES
    is_brief = m <= _FEW_ROWS or (m * n * k < _BRIEF and n <= 256 and not problem.transpose_a)
    if is_small and is_brief and not problem.transpose_b and (not widened or m * n * k < 64**3):
        yield in_place
    if m <= 4 and not problem.transpose_b:  # b is streamed, 8 rows at a time
        yield from _blocked(m, 1 if m == 1 else 4, (4 if m == 1 else 2) * lanes, 8, 4, 2048)
    if m <= _FEW_ROWS:
        depth, width = (128, 256) if problem.transpose_b else (24, 1536)
        yield from _blocked(m, tile.m0, tile.n0, depth, 64 if m <= 64 else _FEW_ROWS, width)
    if widened or problem.keeps_layout:
        yield from _blocked(m, tile.m0, tile.n0, 128, 192, 256)
    is_plain = not (problem.transpose_a or problem.transpose_b)
    if k * tile.n0 * problem.dtype.itemsize > _LONG_PANEL_BYTES and n >= 256 and is_plain:
        yield next(_blocked(m, tile.m0, tile.n0, 128, 512, 256))  # smaller blocks are no faster than packing
    if problem.transpose_a:
        yield replace(tile, kernel="reshaped", lhs_transpose=True)
    yield replace(tile, m0=m0)
    yield in_place


def packed(dtype: np.dtype, n: int, device: Description) -> OpenCLConfig:
    """The first tile that pads n by under 5%, or else the one that pads it least."""
    lanes = _lanes(accumulator_type(dtype), device)
    tiles = [(m0, vectors * lanes) for m0, vectors in _TILES[_registers(device)]]
    m0, n0 = min(tiles, key=lambda tile: max(round_up(n, tile[1]) / n, 1.05))
    return OpenCLConfig("reshaped_rhs", m0=m0, n0=n0, k0=4)


def _blocked(m: int, m0: int, n0: int, k0: int, rows: int, cols: int) -> Iterator[OpenCLConfig]:
    """Blocks of about this size, then ever smaller ones, for devices with less local memory."""
    v0 = 1 if m <= min(m0, 4) else ceil_div(rows, m0)
    while cols >= n0:
        yield OpenCLConfig("native", m0=m0, n0=n0, k0=k0, v0=v0, h0=max(2, ceil_div(cols, n0)))
        cols //= 2


def _lanes(dtype: np.dtype, device: Description) -> int:
    return device.float_lanes * 4 // dtype.itemsize


def _registers(device: Description) -> int:
    """AVX2 has 16 vector registers. AVX-512 and NEON have 32."""
    return 16 if device.float_lanes == 8 else 32
