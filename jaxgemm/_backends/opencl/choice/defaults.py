"""The config that a product gets when none is given: a pure function of the product and the device."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxgemm._backends.opencl.choice import defaults_cpu, defaults_gpu, quantized
from jaxgemm._backends.opencl.choice.rules import fits
from jaxgemm._backends.opencl.description import Description
from jaxgemm._core.layout import Layout
from jaxgemm._core.opencl_config import OpenCLConfig, is_blocked, rhs_layout
from jaxgemm._core.problem import Patches, Problem, Product

_ALWAYS_FITS = OpenCLConfig("native", m0=4, n0=4, k0=4)
# A call on a Mali costs a few maps and a wait, about a millisecond, in which a board's CPU does 20 MFLOP.
_FLOPS_WORTH_A_MALI = 100_000_000
_FLOPS_PER_BYTE_COPIED = 32
_FLOPS_WORTH_A_CALL = 10_000_000  # on a CPU


def default_config(problem: Product, device: Description) -> OpenCLConfig:
    """The first preference that fits. If none does, the last, for `check_config` to explain."""
    preferences = list(preferred_configs(problem, device))
    return next((config for config in preferences if fits(problem, config, device)), preferences[-1])


def preferred_configs(problem: Product, device: Description) -> Iterator[OpenCLConfig]:
    rules = defaults_cpu if device.is_cpu else defaults_gpu
    for preference in (*rules.preferences(problem, device), _ALWAYS_FITS):
        config = reading_given_layouts(preference, problem)
        if config.kernel == "native" or not problem.keeps_layout or problem.b.layout:
            yield config
            if config.rhs_image:
                yield replace(config, rhs_image=False)


def reading_given_layouts(config: OpenCLConfig, problem: Product) -> OpenCLConfig:
    """The nearest config that reads the operands which are already packed as they are."""
    if b := problem.b.layout:
        if config.kernel == "native":
            config = replace(config, kernel="reshaped_rhs", v0=1)
        config = replace(config, n0=b.block, k0=b.k0, h0=b.group)
        config = replace(config, rhs_transpose=b.k_fastest, rhs_interleave=b.interleave)
    if a := problem.a.layout:
        config = replace(config, kernel="reshaped", m0=a.block, k0=a.k0, v0=a.group)
        config = replace(config, lhs_transpose=not a.k_fastest, lhs_interleave=a.interleave)
    return config


def weight_layout(k: int, n: int, dtype: np.dtype, device: Description) -> Layout:
    """One layout of prepacked weights has to serve every m."""
    config = defaults_cpu.packed(dtype, n, device) if device.is_cpu else defaults_gpu.packed(dtype, device)
    layout = rhs_layout(replace(config, h0=max(1, min(config.h0, n // config.n0))))
    assert layout is not None
    return layout


def on_patches(problem: Product, patches: Patches, device: Description) -> Product | None:
    """With b in a layout that suits them. None if they must be copied into a matrix."""
    layout = weight_layout(problem.k, problem.n, problem.dtype, device)
    problem = problem.stored_as(patches, replace(layout, k0=math.gcd(layout.k0, patches.run)))
    return problem if fits(problem, default_config(problem, device), device) else None


def resident_layout(problem: Product, device: Description) -> Layout | None:
    """For a b that is uploaded once. None where the fastest kernel, gemm_local.cl, reads a plain matrix."""
    is_plain = not device.is_cpu and is_blocked(default_config(problem, device))
    return None if is_plain else weight_layout(problem.k, problem.n, problem.dtype, device)


def wins_on_cpu(problem: Problem) -> bool:
    """Where XLA does needless work: it expands quantized weights, and multiplies every row by every group."""
    if not isinstance(problem, Product):
        return False
    # Reading a weight takes as long as multiplying it by several rows.
    wasted = (problem.groups - 1) * problem.flops * max(1, 8 // problem.m)
    is_grouped_win = problem.groups > 2 and wasted >= _FLOPS_WORTH_A_CALL
    return is_grouped_win or (problem.is_quantized and quantized.wins_on_cpu(problem))


def worth_a_callback(problem: Product, device: Description) -> bool:
    """Whether a Mali should beat XLA on the board's CPU. An estimate: it has not been measured on one."""
    if problem.is_quantized:  # even copying the weights at each call costs less than XLA's expanding them
        is_large = device.mali_model is not None and problem.flops >= _FLOPS_WORTH_A_MALI
        return is_large or (wins_on_cpu(problem) and (device.is_cpu or device.mali_model is not None))
    if device.is_cpu:
        return wins_on_cpu(problem)
    if device.mali_model is None or problem.acc_dtype == np.float64:
        return False
    shapes = [problem.a_shape, problem.out_shape, *([] if problem.b.layout else [problem.b_shape])]
    copied = sum(int(np.prod(shape)) for shape in shapes) * problem.dtype.itemsize
    # XLA would have to unpack prepacked weights at every call, which costs what dozens of rows do.
    flops = problem.flops * max(1, 32 // problem.m) if problem.b.layout else problem.flops
    return flops * problem.groups >= max(_FLOPS_WORTH_A_MALI, _FLOPS_PER_BYTE_COPIED * copied)
