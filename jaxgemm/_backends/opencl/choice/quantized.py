"""The configs of quantized products, which of them fit, and where they beat XLA."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxgemm._backends.opencl.codegen.gemm import ITEMS_PER_CORE
from jaxgemm._backends.opencl.codegen.job import work_per_core
from jaxgemm._backends.opencl.codegen.quantized import (
    GROUP_SIZE,
    BlockedConfig,
    BytesConfig,
    DotsConfig,
    QuantizedConfig,
    integer_span,
    local_bytes,
    schedule_quantized,
    tables_of,
    width,
)
from jaxgemm._backends.opencl.description import Description
from jaxgemm._core.blocks import INT4, INT8
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import Product
from jaxgemm._core.reasons import UnsupportedError

_SHORT_K = 1024  # a longer sum has a second accumulator
_FEW_ROWS = 8  # on a CPU. From here on, vectors of rows are full enough
_WEIGHTS_WORTH_A_CALL = 1 << 18  # XLA expands fewer sooner than a callback returns
_MOST_ROWS = 512  # beside which XLA's expanding the weights still counts


def check(problem: Product, config: QuantizedConfig, device: Description) -> None:
    if any(x.size * x.dtype.itemsize >= 2**32 for x in problem.arguments[:2]):
        raise UnsupportedError("the quantized OpenCL kernels take operands under 4 GiB. Split it")
    if len(tables_of(problem)) > 1:
        raise UnsupportedError("the quantized OpenCL kernels take only one table")
    if isinstance(config, BytesConfig) and not _takes_bytes(problem):
        raise ValueError(f"{config} needs int8 rows, integer weights, and blocks along k in multiples of 16")
    if isinstance(config, BlockedConfig):
        if not device.is_cpu or local_bytes(config, device) > device.local_memory:
            raise ValueError(f"{config} needs a CPU with {local_bytes(config, device)} bytes of local memory")
        return
    if device.is_cpu and config.splits > 1:
        raise ValueError(f"a CPU does not split k: {config}")
    (launch,) = schedule_quantized(problem, config, device).launches
    if launch.grid[0] >= 2**31 or launch.item_work * GROUP_SIZE > work_per_core(device):
        raise UnsupportedError(
            f"{problem.summary} is too large for one work-group of {device.name} to finish in time"
        )


def candidates(problem: Product, device: Description) -> Iterator[QuantizedConfig]:
    """The default first."""
    rules = _cpu_configs if device.is_cpu else _gpu_configs
    configs = itertools.chain(_bytes_configs(problem, device), rules(problem.typical_group(), device))
    return (
        x
        for x in dict.fromkeys(configs)
        if isinstance(x, DotsConfig) or local_bytes(x, device) <= device.local_memory
    )


def _takes_bytes(problem: Product) -> bool:
    """Its totals have no runs, so k is limited."""
    return integer_span(problem, 16) == 16 and not problem.grouped and problem.k <= 1 << 15


def _bytes_configs(problem: Product, device: Description) -> Iterator[BytesConfig]:
    """A tile is in the registers twice: as integers and as floats."""
    if (
        _takes_bytes(problem)
        and device.is_cpu
        and device.dots_bytes(problem.b.dtype)
        and problem.m > _FEW_ROWS
    ):
        m0, vectors = (2, 2) if device.float_lanes == 8 else (4, 3)
        for k0, cols in (256, 192), (512, 96), (128, 384):
            yield BytesConfig(
                m0=m0, vectors=vectors, k0=k0, v0=256 // m0, h0=cols // (vectors * width(device))
            )


def _cpu_configs(problem: Product, device: Description) -> Iterator[QuantizedConfig]:
    m0 = next(rows for rows in (4, 2, 1) if rows <= 2 * problem.m - 1)
    n0 = 2 if m0 == 4 and device.float_lanes == 8 else 4  # AVX2 has 16 registers, and the others 32
    is_light = m0 == 1 and device.float_lanes == 16 and not (problem.b.format and problem.b.format.has_offset)
    dots = [DotsConfig(m0=m0, n0=size) for size in (8 if is_light else n0, 4, 2, 8)]
    if problem.b.k_major and problem.m <= _FEW_ROWS:
        yield from dots

    rows, cols = (problem.n, problem.m) if problem.b.k_major else (problem.m, problem.n)
    lanes, sums = width(device), 12 if device.float_lanes == 8 else 24
    widths = [count for count in (4, 3, 2, 1) if count <= sums // 4]
    vectors = min(widths, key=lambda count: max(ceil_div(cols, count * lanes) * count * lanes / cols, 1.1))
    m0 = min(sums // vectors, 12, 1 << (rows - 1).bit_length())
    # With few rows, the chunk of b is used once, and is shallow so that it stays in the nearest cache.
    k0, most_cols = (32, 256) if rows <= _FEW_ROWS else (256, 128)
    h0 = min(ceil_div(most_cols, vectors * lanes), 1 << (ceil_div(cols, vectors * lanes) - 1).bit_length())
    block = BlockedConfig(m0=m0, vectors=vectors, k0=k0, v0=1 if rows <= m0 else 384 // m0, h0=h0)
    yield block
    for v0, depth in itertools.product((block.v0, block.v0 // 2, block.v0 // 8), (k0 // 2, 2 * k0, 16)):
        yield replace(block, v0=max(v0, 1), k0=depth)
    yield from dots


def _gpu_configs(problem: Product, device: Description) -> Iterator[DotsConfig]:
    """The first tile spills no register in Mesa's compiler. fp8 and offsets take many."""
    b, tiles = problem.b, [(problem.m, 4), (problem.m, 2)] if problem.m <= 2 else [(4, 2), (2, 4)]
    is_light = (b.dtype == INT8 or (b.dtype == INT4 and problem.m == 1)) and not (
        b.scales and b.scales.format.has_offset
    )
    tiles = tiles[::-1] if problem.m <= 2 and not is_light else tiles
    if device.mali_model and problem.m > 2 and problem.k > _SHORT_K and b.dtype != INT8:
        tiles.insert(0, (3, 2))
    is_ragged = device.splits_unaligned_loads and problem.k % 16 and b.dtype not in (INT4, INT8)
    dots_nibbles = (problem.a.dtype, b.dtype) == (INT8, INT4) and device.dots_bytes(INT4)
    if is_ragged or dots_nibbles:
        tiles.insert(0, (min(problem.m, 2), 2))
    for m0, n0 in tiles:
        items = problem.batch_size * ceil_div(problem.m, m0) * ceil_div(problem.n, n0)
        # Four neighbours read a whole cache line, and each should have a few steps to take.
        wanted = max(
            4 if problem.m <= _FEW_ROWS else 1,
            device.compute_units * ITEMS_PER_CORE // items,
            problem.k >> 14,
        )
        splits = 1 << max(1, min(wanted, problem.k // 64, GROUP_SIZE)).bit_length() - 1
        for count in splits, splits * 4, splits // 4:
            yield DotsConfig(m0=m0, n0=n0, splits=min(max(count, 1), GROUP_SIZE))


def gains_from_int8_rows(rows: int, weights: np.dtype, device: Description) -> bool:
    """A few rows wait for memory, unless narrow vectors must expand 4-bit weights."""
    is_slow_to_expand = device.is_cpu and device.float_lanes < 16 and weights == INT4
    return device.dots_bytes(weights) and (rows >= 2 * _FEW_ROWS or is_slow_to_expand)


def wins_on_cpu(problem: Product) -> bool:
    """XLA expands the weights into memory at every call. It multiplies bare int8 values as they are."""
    # With a short k, transposing the results costs the blocked kernel more than the expansion costs XLA.
    most_rows = (
        _FEW_ROWS // 2 if problem.has_integer_sums else min(max(problem.k // 4, _FEW_ROWS), _MOST_ROWS)
    )
    rows = problem.batch_size * problem.m // math.prod(problem.b.batch)
    if _takes_bytes(problem) and problem.a.scales and problem.a.scales.k < problem.k:  # XLA would expand both
        return problem.flops >= 2 * _WEIGHTS_WORTH_A_CALL
    return math.prod(problem.b_shape) >= _WEIGHTS_WORTH_A_CALL and rows <= most_rows and rows <= problem.n
