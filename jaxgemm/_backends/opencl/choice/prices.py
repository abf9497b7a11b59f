"""Rough times of a model's steps, on XLA's CPU and on the OpenCL device, by which regions are drawn.

A CPU's were measured beside XLA (docs/performance.md). A Mali's are estimates from published clpeak figures.
"""

from typing import NamedTuple

from jaxgemm._backends.opencl.codegen.job import work_per_core
from jaxgemm._backends.opencl.description import Description, cpu_features
from jaxgemm._jax.internals import CPU_HAS_BF16_DOTS

LEAST_FLOPS = 4_000_000  # of a function that a region could speed up on a CPU
# The time for an array to cross, as a multiple of a copy's. An import is taken to cost as much as mapping and
# unmapping. Each page of a staging buffer that is not from the pool must be cleared and faulted in.
IMPORTED, UNPOOLED = 1 / 3, 3


class Work(NamedTuple):
    flops: int = 0  # of a product
    nbytes: int = 0  # that are read from memory
    taps: int = 0  # of a depthwise convolution or a pool, over all its windows
    widened: int = 0  # weights that XLA first expands to f32
    copied: int = 0  # bytes that XLA first copies: a slice of a stack, or patches
    in_bf16: bool = False  # XLA multiplies it with the CPU's bf16 instructions, if there are any
    has_packed_weights: bool = False
    groups: int = 1  # XLA multiplies every row by each one's matrix


class Prices(NamedTuple):
    """Rates a second, and times in seconds."""

    host_flops: float
    host_bytes: float
    flops: float
    nbytes: float
    launch: float
    callback: float  # to the device and back
    copied_bytes: float
    host_has_bf16: bool = False

    @classmethod
    def of(cls, device: Description) -> "Prices":
        cores = device.compute_units
        if device.is_cpu:
            flops, nbytes = 5e9 * device.float_lanes * cores, 1e10 * cores**0.5
            return cls(flops, nbytes, flops, nbytes, 15e-6, 100e-6, nbytes, _xla_multiplies_bf16())
        flops = 50 * work_per_core(device) * cores
        return cls(2e10, 8e9, flops, min(flops / 6, 2e10 if device.mali_model else 1e12), 20e-6, 400e-6, 1e10)

    def on_host(self, work: Work) -> float:
        is_native = work.in_bf16 and self.host_has_bf16  # then nothing is widened, and it is twice as fast
        moved = work.nbytes + 2 * work.copied + 16 * work.widened * (not is_native) + 32 * work.taps
        return work.groups * work.flops / (self.host_flops * (1 + is_native)) + moved / self.host_bytes

    def on_device(self, work: Work) -> float:
        """A launch usually holds several steps that are no product."""
        flops = self.flops * (1.25 if work.has_packed_weights else 0.9)
        launch = self.launch / (1 if work.flops or work.taps else 8)
        return launch + work.flops / flops + (work.nbytes + work.taps) / self.nbytes

    def crossing(self, nbytes: float, *, waits: bool) -> float:
        """`waits`: the value ends one callback, or needs another."""
        return nbytes / self.copied_bytes + self.callback / (2 if waits else 20)


def _xla_multiplies_bf16() -> bool:
    """Where the CPU's instructions are unknown, XLA gets the benefit of the doubt."""
    features = cpu_features()
    return CPU_HAS_BF16_DOTS and (features is None or any("bf16" in x for x in features))
