"""Default configs for GPUs, as a table by architecture.

The Mali rows start from Arm Compute Library's choices and were adjusted on the figures of Mesa's compiler,
so that none spills (docs/mali.md). They have not been timed on a Mali. NVIDIA's were timed on an H100.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgemm._backends.opencl.description import Description
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.opencl_config import OpenCLConfig
from jaxgemm._core.problem import BF16, F16, F32, F64, Product


class Row(NamedTuple):
    """The configs of one architecture for one type."""

    native: OpenCLConfig
    transposed: OpenCLConfig  # native, where a or b is transposed
    packed: OpenCLConfig  # for prepacked weights
    reshaped_from: int | None = None  # with this many rows or more, a is packed too
    reshaped_m0: int = 4
    dot_products: OpenCLConfig | None = None  # instead of `transposed`, where both operands run along k


def _native(m0: int, n0: int, k0: int) -> OpenCLConfig:
    return OpenCLConfig("native", m0=m0, n0=n0, k0=k0)


def _packed(m0: int, n0: int, k0: int, h0: int, *, image: bool = False) -> OpenCLConfig:
    return OpenCLConfig("reshaped_rhs", m0=m0, n0=n0, k0=k0, h0=h0, rhs_interleave=True, rhs_image=image)


# bf16 takes f16's row. f16 sums get no larger tiles: Mesa gives every half a whole register.
_MIDGARD = {
    F32: Row(_native(4, 4, 4), _native(4, 4, 4), _packed(4, 4, 4, 16), reshaped_from=2),
    F16: Row(_native(2, 8, 4), _native(4, 4, 4), _packed(4, 8, 4, 2), reshaped_from=2),
}
_BIFROST = {
    F32: Row(_native(4, 4, 4), _native(4, 4, 4), _packed(4, 4, 4, 8, image=True), 256, 8, _native(3, 4, 4)),
    F16: Row(_native(3, 8, 4), _native(4, 4, 4), _packed(3, 8, 4, 8), 256),
}
_VALHALL = {
    F32: Row(_native(4, 4, 4), _native(4, 4, 4), _packed(5, 4, 4, 16, image=True), 256, 8, _native(3, 4, 4)),
    F16: Row(_native(3, 8, 4), _native(4, 4, 4), _packed(3, 8, 4, 16, image=True), 256),
}
_NVIDIA = dict.fromkeys((F32, F16), Row(_native(4, 4, 4), _native(4, 4, 4), _packed(8, 8, 4, 8)))
_DOUBLES = Row(_native(4, 2, 2), _native(4, 2, 2), _packed(4, 2, 2, 16))
TABLE = {
    "midgard": _MIDGARD,
    "bifrost": _BIFROST,
    "valhall": _VALHALL,
    "fifth_generation": _VALHALL,
    "nvidia": _NVIDIA,
    "gpu": _VALHALL,  # as in Arm's library
}
_THROUGH_LOCAL_MEMORY = (
    OpenCLConfig("native", m0=8, n0=8, k0=16, v0=16, h0=16),
    OpenCLConfig("native", m0=4, n0=4, k0=16, v0=16, h0=16),
)


def preferences(problem: Product, device: Description) -> Iterator[OpenCLConfig]:
    """As in Arm's library, a b that is used once is not worth packing."""
    row = _row(F64 if problem.acc_dtype == F64 else problem.dtype, device)
    if problem.grouped:  # a group's bounds take the registers that the wider tile needs
        problem, row = problem.typical_group(), row._replace(native=row.transposed)
    if device.splits_unaligned_loads and row is not _DOUBLES:
        row = _with_fewer_registers(row, problem)
    if problem.f16_accumulation:  # with an image, this kernel crashed Mesa's compiler
        row = row._replace(packed=replace(row.packed, rhs_image=False))
    if problem.b.layout and row.reshaped_from and problem.m >= row.reshaped_from:
        yield replace(row.packed, kernel="reshaped", m0=row.reshaped_m0, lhs_transpose=True)
    if device.architecture == "nvidia" and not problem.b.layout and min(problem.m, problem.n) > 16:
        large, small = _THROUGH_LOCAL_MEMORY
        blocks = ceil_div(problem.m, 128) * ceil_div(problem.n, 128) * problem.batch_size
        yield large if blocks >= device.compute_units and row is not _DOUBLES else small
    in_place = row.transposed if problem.transpose_a or problem.transpose_b else row.native
    if problem.transpose_b and not problem.transpose_a and row.dot_products:
        in_place = row.dot_products
    config = row.packed if problem.b.layout else in_place
    # Heights come in few steps, so that a new m seldom needs a new program.
    m0 = next(rows for rows in (config.m0, 4, 2, 1) if rows <= min(problem.m, config.m0))
    yield replace(config, m0=m0)


def _with_fewer_registers(row: Row, problem: Product) -> Row:
    if row.reshaped_m0 > 4:
        row = row._replace(reshaped_from=None)
    lanes = 4 if problem.transpose_b else row.native.n0
    if problem.a_shape[-1] % 4 == 0 and (problem.b.layout or problem.b_shape[-1] % lanes == 0):
        return row
    shallow, packed = _native(4, 4, 2), replace(row.packed, m0=min(row.packed.m0, 4))
    return row._replace(native=shallow, transposed=shallow, dot_products=None, packed=packed)


def packed(dtype: np.dtype, device: Description) -> OpenCLConfig:
    return _row(dtype, device).packed


def _row(dtype: np.dtype, device: Description) -> Row:
    return _DOUBLES if dtype == F64 else TABLE[device.architecture][F16 if dtype == BF16 else dtype]
