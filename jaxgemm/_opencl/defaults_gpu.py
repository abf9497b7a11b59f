"""Default configs for GPUs, as a table by architecture.

The Mali rows start from Arm Compute Library's choices and were adjusted on the figures of Mesa's compiler,
so that none spills (docs/mali.md). They have not been timed on a Mali. NVIDIA's were timed on an H100.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgemm._layout import ceil_div
from jaxgemm._opencl.config import OpenCLConfig
from jaxgemm._opencl.description import Description
from jaxgemm._opencl.schedule import sum_type
from jaxgemm._problem import Product


class Row(NamedTuple):
    """The configs of one architecture for one way of summing."""

    native: OpenCLConfig
    packed: OpenCLConfig  # for prepacked weights; rows that share an element size share its layout of b
    reshaped_from: int | None = None  # with this many rows or more, a is packed too
    reshaped_m0: int = 4


def _native(m0: int, n0: int, k0: int) -> OpenCLConfig:
    return OpenCLConfig("native", m0=m0, n0=n0, k0=k0)


def _packed(m0: int, n0: int, k0: int, h0: int, *, image: bool = False) -> OpenCLConfig:
    return OpenCLConfig("reshaped_rhs", m0=m0, n0=n0, k0=k0, h0=h0, rhs_interleave=True, rhs_image=image)


# Keyed by the bytes of an element and of a sum: f32; f16 or bf16 summed in f32; f16 summed in f16.
_MIDGARD = {
    (4, 4): Row(_native(4, 4, 4), _packed(4, 4, 4, 16), reshaped_from=2),
    (2, 4): Row(_native(4, 4, 4), _packed(2, 8, 4, 2), reshaped_from=2, reshaped_m0=2),
    (2, 2): Row(_native(4, 8, 4), _packed(4, 8, 4, 2), reshaped_from=2),
}
_BIFROST = {
    (4, 4): Row(_native(4, 4, 4), _packed(4, 4, 4, 8, image=True), reshaped_from=256),
    (2, 4): Row(_native(4, 4, 4), _packed(4, 8, 4, 8), reshaped_from=256),
    (2, 2): Row(_native(4, 8, 4), _packed(4, 8, 4, 8), reshaped_from=256, reshaped_m0=8),
}
_VALHALL = {
    (4, 4): Row(_native(4, 4, 4), _packed(4, 4, 4, 16, image=True)),
    (2, 4): Row(_native(4, 8, 4), _packed(4, 8, 4, 16, image=True)),
    (2, 2): Row(_native(4, 8, 8), _packed(6, 8, 4, 16, image=True)),
}
_DESKTOP = {
    sizes: Row(_native(4, 4, 4), replace(_packed(8, 8, 4, 8), local_size=(8, 16)))
    for sizes in ((4, 4), (2, 4), (2, 2))
}
_DOUBLES = Row(_native(4, 2, 2), _packed(4, 2, 2, 16))
TABLE = {
    "midgard": _MIDGARD,
    "bifrost": _BIFROST,
    "valhall": _VALHALL,
    "fifth_generation": _VALHALL,
    "nvidia": _DESKTOP,
    "gpu": _VALHALL,  # as in Arm's library
}
_THROUGH_LOCAL_MEMORY = (
    OpenCLConfig("native", m0=8, n0=8, k0=16, v0=16, h0=16),
    OpenCLConfig("native", m0=4, n0=4, k0=16, v0=16, h0=16),
)


def preferences(problem: Product, device: Description) -> Iterator[OpenCLConfig]:
    """As in Arm's library, a b that is used once is not worth packing."""
    row = TABLE[device.architecture].get(
        (problem.dtype.itemsize, sum_type(problem, device).itemsize), _DOUBLES
    )
    if problem.b_layout and row.reshaped_from and problem.m >= row.reshaped_from:
        yield replace(row.packed, kernel="reshaped", m0=row.reshaped_m0, lhs_transpose=True)
    if device.architecture == "nvidia" and not problem.b_layout and min(problem.m, problem.n) > 16:
        large, small = _THROUGH_LOCAL_MEMORY
        blocks = ceil_div(problem.m, 128) * ceil_div(problem.n, 128) * problem.batch_size
        yield large if blocks >= device.compute_units and row is not _DOUBLES else small
    config = row.packed if problem.b_layout else row.native
    # Heights come in few steps, so that a new m seldom needs a new program.
    m0 = next(rows for rows in (config.m0, 4, 2, 1) if rows <= min(problem.m, config.m0))
    yield replace(config, m0=m0, local_size=config.local_size if problem.m >= 64 else None)


def packed(dtype: np.dtype, device: Description) -> OpenCLConfig:
    return TABLE[device.architecture].get((dtype.itemsize, max(4, dtype.itemsize)), _DOUBLES).packed
