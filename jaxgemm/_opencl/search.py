"""Configs to try on a device: for the tuner to time, and for the self-test to check."""

from dataclasses import replace

from jaxgemm._opencl.config import OpenCLConfig
from jaxgemm._opencl.description import Description
from jaxgemm._opencl.rules import fits
from jaxgemm._problem import Product

_NATIVE = OpenCLConfig("native", m0=4, n0=4, k0=4)
_RHS = replace(_NATIVE, kernel="reshaped_rhs", h0=2)
_BOTH = replace(_RHS, kernel="reshaped", v0=2)
_FAMILIES = {
    "native": _NATIVE,
    "native, blocked": OpenCLConfig("native", m0=4, n0=16, k0=32, v0=2, h0=2),
    "native, image": replace(_NATIVE, rhs_image=True),
    "reshaped_rhs": replace(_RHS, rhs_interleave=True),
    "reshaped_rhs, transposed": replace(_RHS, rhs_transpose=True),
    "reshaped_rhs, image": replace(_RHS, rhs_interleave=True, rhs_image=True),
    "reshaped_rhs, transposed, image": replace(_RHS, rhs_transpose=True, rhs_image=True),
    "reshaped, rhs transposed": replace(_BOTH, rhs_transpose=True, rhs_interleave=True),
    "reshaped, lhs transposed": replace(_BOTH, lhs_transpose=True, lhs_interleave=True),
    "reshaped, lhs transposed, image": replace(_BOTH, lhs_transpose=True, rhs_image=True),
}


def selftest_configs(problem: Product, device: Description) -> dict[str, OpenCLConfig]:
    """One labelled config for each family and mode in which the device can run `problem`."""
    return {label: config for label, config in _FAMILIES.items() if fits(problem, config, device)}


def within_arm_limits(problem: Product, device: Description) -> OpenCLConfig:
    """The best known config for a large product on a CPU among those that Arm's kernels allow."""
    return OpenCLConfig("reshaped_rhs", m0=8 if device.float_lanes == 16 else 6, n0=16, k0=4)
