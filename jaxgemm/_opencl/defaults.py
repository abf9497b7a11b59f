"""The config that a product gets when none is given: a pure function of the product and the device."""

from dataclasses import replace

import numpy as np

from jaxgemm._layout import Layout
from jaxgemm._opencl.config import OpenCLConfig
from jaxgemm._opencl.description import Description
from jaxgemm._problem import Product


def default_config(problem: Product, device: Description) -> OpenCLConfig:
    config = (
        OpenCLConfig("reshaped_rhs", m0=6, n0=16, k0=4)
        if device.is_cpu
        else OpenCLConfig("reshaped_rhs", m0=4, n0=4, k0=4)
    )
    if b := problem.b_layout:
        config = replace(
            config, n0=b.block, k0=b.k0, h0=b.group, rhs_transpose=b.k_fastest, rhs_interleave=b.interleave
        )
    elif problem.m <= 16:
        config = replace(config, kernel="native")
    return config


def weight_layout(k: int, n: int, dtype: np.dtype, device: Description) -> Layout:
    return Layout(16 if device.is_cpu else 4, 4)
