"""Configs to try on a device: for the tuner to time, and for the self-test to check."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from jaxgemm._backends.opencl.choice.defaults import default_config, preferred_configs, reading_given_layouts
from jaxgemm._backends.opencl.choice.rules import fits
from jaxgemm._backends.opencl.codegen.gemm import fit_config
from jaxgemm._backends.opencl.description import Description
from jaxgemm._core.opencl_config import OpenCLConfig, is_blocked
from jaxgemm._core.problem import F32, Product

# Rows and vectors.
_CPU_TILES = (6, 2), (4, 3), (4, 2), (6, 4), (8, 2), (8, 3), (3, 4), (12, 1), (8, 1), (2, 4), (1, 8)
_GPU_TILES = (4, 8), (4, 4), (8, 4), (6, 4), (2, 8), (8, 8), (5, 4), (6, 8), (2, 4), (4, 2), (2, 2), (1, 16)
_CPU_GROUPS = (1, 16), (4, 16), (1, 128), (8, 1), (2, 4), (64, 8)
_GPU_GROUPS = (32, 4), (8, 8), (2, 16), (4, 4), (16, 16), (64, 1), (16, 2), (8, 16), (4, 32), (128, 1), (8, 2)
_NATIVE = OpenCLConfig("native", m0=4, n0=4, k0=4)
_RHS = replace(_NATIVE, kernel="reshaped_rhs", h0=2)
_BOTH = replace(_RHS, kernel="reshaped", v0=2)
_FAMILIES = {
    "native": _NATIVE,
    "native, local memory": OpenCLConfig("native", m0=4, n0=8, k0=16, v0=2, h0=2),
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
    """The best known config for a large product on a CPU, among those that Arm's kernels allow."""
    n0 = 16 if problem.acc_dtype == F32 else 8
    return OpenCLConfig("reshaped_rhs", m0=8 if device.float_lanes == 16 else 6, n0=n0, k0=4)


def candidates(problem: Product, device: Description) -> Iterator[OpenCLConfig]:
    """The default, then one change of each kind at a time, so that a short search still sees them all."""
    default = default_config(problem, device)
    families = list(_families(default, device))
    kinds: list[Iterable[OpenCLConfig]] = [
        itertools.chain(preferred_configs(problem, device), families),
        _groups(default, device),
        _blocks(default),
        *(_tiles(config, device) for config in (default, *families[:2])),
    ]
    seen = set()
    for config in itertools.chain([default], *itertools.zip_longest(*kinds)):
        if config is None:
            continue
        config = reading_given_layouts(config, problem)
        packs_weights = problem.keeps_layout and not problem.b.layout and config.kernel != "native"
        if (
            not packs_weights
            and fits(problem, config, device)
            and (fitted := fit_config(problem, config)) not in seen
        ):
            seen.add(fitted)
            yield config


def _families(default: OpenCLConfig, device: Description) -> Iterator[OpenCLConfig]:
    plain = OpenCLConfig("native", m0=default.m0, n0=default.n0, k0=4)
    packed = replace(
        plain, kernel="reshaped_rhs", h0=1 if device.is_cpu else 8, rhs_interleave=not device.is_cpu
    )
    both = replace(packed, kernel="reshaped", v0=1 if device.is_cpu else 2)
    others = [packed, replace(both, lhs_transpose=True), plain, replace(plain, k0=64, v0=16, h0=8)]
    if not device.is_cpu:
        others += [replace(packed, rhs_transpose=True), replace(both, rhs_transpose=True)]
        others += [replace(config, rhs_image=not config.rhs_image) for config in (default, *others)]
    return (config for config in others if config != default)


def _tiles(config: OpenCLConfig, device: Description) -> Iterator[OpenCLConfig]:
    lanes = device.float_lanes if device.is_cpu else 1
    for m0, width in _CPU_TILES if device.is_cpu else _GPU_TILES:
        yield replace(config, m0=m0, n0=min(width * lanes, 128))


def _blocks(config: OpenCLConfig) -> Iterator[OpenCLConfig]:
    """Each of k0, h0 and v0 doubled and halved, then by a factor of four."""
    names = ["k0", "h0", "v0"] if is_blocked(config) else ["k0", "h0"] if config.h0 > 1 else ["k0"]
    for factor, name in itertools.product((2, 0.5, 4, 0.25), names):
        if 1 <= (size := int(getattr(config, name) * factor)) <= 512:
            yield replace(config, **{name: size})  # type: ignore[arg-type]


def _groups(config: OpenCLConfig, device: Description) -> Iterator[OpenCLConfig]:
    """These need no new program, so they are cheap to try."""
    return (replace(config, local_size=size) for size in (_CPU_GROUPS if device.is_cpu else _GPU_GROUPS))
