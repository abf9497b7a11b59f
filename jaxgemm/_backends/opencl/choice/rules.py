"""What a device cannot do (UnsupportedError), and which configs do not fit a product (ValueError)."""

import math
import operator
from typing import Any

import numpy as np

from jaxgemm._backends.opencl.codegen.gemm import (
    MAX_K0,
    fit_config,
    k_per_launch,
    schedule_product,
    stored_operands,
    sum_type,
)
from jaxgemm._backends.opencl.description import Description
from jaxgemm._core.blocks import Shape
from jaxgemm._core.layout import round_up
from jaxgemm._core.opencl_config import OpenCLConfig, is_blocked, lhs_layout, rhs_layout
from jaxgemm._core.problem import Addition, Problem, Product
from jaxgemm._core.reasons import UnsupportedError

_MAX_SIDE = 2**31 - 1  # kernels count columns, and the rows of a whole batch, in 32 bits, and elements in 64
_MAX_TILE = 512
_TALLEST_BLOCK = 1 << 16  # that any config gives a work item
_MAX_SHARING_ITEMS = 256  # of gemm_local.cl, whose work-group cannot shrink to suit a kernel's own limit


def check_problem(problem: Problem, device: Description) -> None:
    """Refuses what no config could run on the device."""
    arrays = _arrays(problem)
    if not device.fp64 and any(dtype == np.float64 for _, dtype in arrays.values()):
        raise UnsupportedError(f"{device.name} has no float64 (cl_khr_fp64). Use float32, or backend='xla'")
    if isinstance(problem, Product) and problem.grouped:
        if problem.a.layout or (problem.b.layout and problem.grouped == "k"):
            raise UnsupportedError("the grouped rows of a product cannot be packed. Unpack them")
        if problem.m + problem.groups * _TALLEST_BLOCK > _MAX_SIDE:
            raise UnsupportedError(f"{problem.groups} groups are too many for the OpenCL kernels")
    for name, (shape, dtype) in arrays.items():
        if max(math.prod(shape[:-1]), shape[-1]) > _MAX_SIDE:
            raise UnsupportedError(
                f"{name} has shape {shape}, but the OpenCL kernels take at most {_MAX_SIDE} columns, "
                "and as many rows in all. Split it, or use backend='xla'"
            )
        _check_allocation(name, math.prod(shape) * dtype.itemsize, device)


def check_config(problem: Product, config: OpenCLConfig, device: Description) -> None:
    """Refuses a config, naming the rule that it breaks."""
    _check_family(config)
    for name, given, wanted in (
        ("a", problem.a.layout, lhs_layout(config)),
        ("b", problem.b.layout, rhs_layout(config)),
    ):
        if given and given != wanted:
            how = f"packed as {wanted}" if wanted else "in place"
            raise ValueError(f"{name} is packed as {given}, but {config} reads it {how}")
    if problem.grouped:
        _check_grouped(problem, config, device)
    if problem.a.patches and (
        config.kernel != "reshaped_rhs" or k_per_launch(problem, config, device) < problem.k
    ):
        raise ValueError(f"a convolution's windows need 'reshaped_rhs', and all of k in one launch: {config}")
    if is_blocked(config):
        _check_blocked(problem, config, device)
    if config.local_size:
        too_long = any(map(operator.gt, config.local_size, device.max_group_shape))
        if too_long or math.prod(config.local_size) > device.max_group_size:
            raise ValueError(
                f"local_size={config.local_size} is too large: a work-group of {device.name} has at most "
                f"{device.max_group_size} items, and at most {device.max_group_shape} along each axis"
            )
    for operand in stored_operands(problem, fit_config(problem, config)):
        if max(operand.cols, operand.matrices * operand.rows) > _MAX_SIDE:
            raise ValueError(f"{config} would pack {operand.name} into more than {_MAX_SIDE} rows or columns")
    if config.rhs_image:
        _check_image(problem, config, device)
    for name, size in schedule_product(problem, config, device).scratch.items():
        _check_allocation(name, size, device)


def fits(problem: Product, config: OpenCLConfig, device: Description) -> bool:
    try:
        check_config(problem, config, device)
    except (ValueError, UnsupportedError):
        return False
    return True


def _check_family(config: OpenCLConfig) -> None:
    if config.n0 > 8 and config.n0 % 4:
        raise ValueError(f"an n0 above 8 must be a multiple of 4: {config}")
    if config.m0 * config.n0 > _MAX_TILE:
        raise ValueError(f"a tile, m0 * n0, may have at most {_MAX_TILE} elements: {config}")
    if config.kernel != "native" and config.k0 > MAX_K0:
        raise ValueError(f"k0 of a packed operand may be at most {MAX_K0}: {config}")
    if config.kernel != "reshaped" and (config.lhs_transpose or config.lhs_interleave):
        raise ValueError(f"lhs_transpose and lhs_interleave need kernel='reshaped', which packs a: {config}")
    if config.kernel == "native" and (config.rhs_transpose or config.rhs_interleave):
        raise ValueError(f"'native' packs nothing, so takes no rhs_transpose or rhs_interleave: {config}")
    if config.kernel == "reshaped_rhs" and config.v0 > 1:
        raise ValueError(f"v0 describes a packed a, and 'reshaped_rhs' packs only b: {config}")


def _check_grouped(problem: Product, config: OpenCLConfig, device: Description) -> None:
    if lhs_layout(config) or (rhs_layout(config) and not problem.b.layout):
        raise ValueError(f"a grouped product packs nothing, since that would read unused matrices: {config}")
    if config.rhs_image and not problem.b.layout:
        raise ValueError(f"a grouped product reads only prepacked weights as an image: {config}")
    if is_blocked(config) and not device.is_cpu:
        raise ValueError(f"on a GPU, a grouped product needs v0 and h0 of 1 with 'native': {config}")


def _check_blocked(problem: Product, config: OpenCLConfig, device: Description) -> None:
    rule = "'native' with v0 or h0 above 1"
    if device.mali_model:
        raise ValueError(f"{rule} works in local memory, which on a Mali is only main memory: {config}")
    if config.rhs_image or config.local_size:
        raise ValueError(f"{rule} takes neither rhs_image nor local_size: {config}")
    rows, cols = config.m0 * config.v0, config.n0 * config.h0
    if device.is_cpu:
        elements = rows * round_up(config.k0, 16) + config.n0 * config.k0 + rows * cols
    else:
        most = min(_MAX_SHARING_ITEMS, device.max_group_size)
        if config.m0 % 4 or config.n0 % 4 or config.k0 % 4 or config.k0 > 32 or config.v0 * config.h0 > most:
            raise ValueError(
                f"on a GPU, {rule} needs m0, n0 and k0 to be multiples of 4, k0 at most 32, "
                f"and v0 * h0 at most {most}: {config}"
            )
        elements = 2 * config.k0 * (rows + cols + 8)
    if (needed := elements * problem.acc_dtype.itemsize) > device.local_memory:
        raise ValueError(f"{config} needs {needed} bytes of local memory; there are {device.local_memory}")


def _check_image(problem: Product, config: OpenCLConfig, device: Description) -> None:
    _, b = stored_operands(problem, fit_config(problem, config))
    name, run = ("k0", config.k0) if b.k_fastest else ("n0", config.n0)
    if problem.dtype.name not in ("float32", "float16"):
        raise ValueError(f"rhs_image needs float32 or float16 operands, not {problem.dtype}")
    if run not in (4, 8, 16):
        raise ValueError(f"rhs_image needs {name}, along which b is contiguous, to be 4, 8 or 16, not {run}")
    if device.is_mesa and sum_type(problem, device) == np.float16:
        raise UnsupportedError("rhs_image with f16 accumulation aborts Mesa's compiler. Use rhs_image=False")
    if b.cols % 4:
        raise ValueError(f"rhs_image needs rows of b in whole pixels of 4 elements, not {b.cols} elements")
    if not device.image_pitch_alignment:
        raise UnsupportedError(
            f"rhs_image needs cl_khr_image2d_from_buffer with a pitch alignment, which {device.name} lacks. "
            "Use rhs_image=False"
        )
    shape = b.cols // 4, b.matrices * b.rows
    if shape[0] > device.max_image_shape[0] or shape[1] > device.max_image_shape[1]:
        raise UnsupportedError(
            f"rhs_image needs an image of width and height {shape}, and the largest on {device.name} is "
            f"{device.max_image_shape} (CL_DEVICE_IMAGE2D_MAX_WIDTH and _HEIGHT). "
            "Change h0, or use rhs_image=False"
        )
    padded_row = round_up(b.cols, 4 * device.image_pitch_alignment)
    _check_allocation("b as an image", shape[1] * padded_row * problem.dtype.itemsize, device)


def _check_allocation(name: str, size: int, device: Description) -> None:
    if size > device.max_allocation:
        raise UnsupportedError(
            f"{name} takes {size} bytes, and the largest allocation on {device.name} is "
            f"{device.max_allocation} (CL_DEVICE_MAX_MEM_ALLOC_SIZE). Split it, or use backend='xla'"
        )


def _arrays(problem: Any) -> dict[str, tuple[Shape, np.dtype]]:
    if isinstance(problem, Product):
        inputs = {f"input {i} of the epilogue": (x.shape, x.dtype) for i, x in enumerate(problem.inputs)}
        widest = max(problem.result_dtypes, key=lambda dtype: dtype.itemsize)
        operands = {name: (x.shape, x.dtype) for name, x in zip("ab", problem.arguments, strict=False)}
        return {**operands, "the result": (problem.out_shape, widest), **inputs}
    if isinstance(problem, Addition):
        return {"the result": ((*problem.batch, 1, problem.size), problem.dtype)}
    return {
        "the array": ((problem.batch, problem.rows, problem.cols), problem.dtype),
        "the result": (problem.out_shape, problem.dtype),
    }
