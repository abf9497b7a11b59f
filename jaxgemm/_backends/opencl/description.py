"""What jaxgemm needs to know about a device, as plain data. Every choice is a function of this."""

import functools
import math
import os
import platform
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

NAME = "opencl"  # of the backend
CACHED_BYTES = 256 << 10  # this much stays in any CPU core's own cache
POOL_BYTES = 256 << 20  # of staging buffers that are kept between calls
CACHE_LINE = 64  # bytes
_LEAST_IMPORT = 256 << 10  # bytes. Copying fewer takes no longer than the system calls of an import
_MALI_MODELS = {
    "bifrost": "G31 G51 G52 G71 G72 G76",
    "valhall": "G57 G68 G77 G78 G310 G510 G610 G710 G615 G715",
    "fifth_generation": "G620 G720 G1",
}
_MALI_ARCHITECTURES = {model: name for name, models in _MALI_MODELS.items() for model in models.split()}
_MALI_CODE_NAMES = {"LODX": "G610"}  # as the RK3588's first libmali calls it


@dataclass(frozen=True, kw_only=True)
class Description:
    name: str
    driver: str = ""
    is_cpu: bool = False
    compute_units: int
    float_lanes: int = 1  # of a CPU's vector registers
    max_group_size: int
    max_group_shape: tuple[int, ...]
    max_allocation: int
    global_memory: int = 4 << 30
    local_memory: int = 32768
    unified_memory: bool = True
    imports_memory: bool = False  # by cl_arm_import_memory_host
    fp16: bool = False
    fp64: bool = False
    has_integer_dot: bool = False  # Khronos's, as an instruction
    has_arm_dot: bool = False
    byte_dot: str = (
        ""  # a CPU's instructions for sums of four products of bytes, as quantized_bytes.cl has them
    )
    image_pitch_alignment: int = 0  # in pixels; 0 if no image can be made over a buffer
    max_image_shape: tuple[int, int] = (0, 0)  # width and height

    @cached_property
    def mali_model(self) -> str | None:
        """ "G610", "T860" and so on, without suffixes such as LIT or AE. None if this is not a Mali."""
        match = re.search(r"(?:Mali|Immortalis)[- ]([A-Z]\d+|\w+)", self.name)
        return _MALI_CODE_NAMES.get(match[1], match[1]) if match else None

    @property
    def has_clang_vectors(self) -> bool:
        """PoCL and Mesa compile with a stock Clang."""
        return self.driver.startswith(("Portable Computing Language", "rusticl"))

    def dots_bytes(self, weights: Any) -> bool:
        """Whether an instruction sums products of int8 by that integer type. AVX2's saturates on int8."""
        if not self.is_cpu:
            return self.has_arm_dot or self.has_integer_dot
        return bool(self.byte_dot) and (self.byte_dot != "AVX2" or weights.name == "int4")

    def may_import(self, nbytes: int) -> bool:
        """Where the hardware keeps no caches coherent, the driver wants whole lines."""
        return self.imports_memory and nbytes >= _LEAST_IMPORT and nbytes % CACHE_LINE == 0

    @property
    def is_mesa(self) -> bool:
        return self.driver.startswith("rusticl")

    @property
    def splits_unaligned_loads(self) -> bool:
        """Into one for each element, whose addresses take registers. Mesa 26 does, and 25.0 does not."""
        return self.is_mesa and not re.match(r"rusticl (2[2-4]|25\.0)\.", self.driver)

    @cached_property
    def architecture(self) -> str:
        """ "cpu", a Mali architecture, "nvidia", or "gpu" for any other."""
        if self.is_cpu:
            return "cpu"
        if self.mali_model is None:
            return "nvidia" if re.search("NVIDIA|GeForce|Tesla|Quadro", self.name) else "gpu"
        if re.fullmatch(r"T\d+", self.mali_model):
            return "midgard"
        return _MALI_ARCHITECTURES.get(self.mali_model, "fifth_generation")


def _mali(name: str, cores: int, group: int, pitch: int, *, fp64: bool = False) -> Description:
    return Description(
        name=name,
        compute_units=cores,
        max_group_size=group,
        max_group_shape=(group,) * 3,
        max_allocation=4 << 30,
        fp16=True,
        fp64=fp64,
        image_pitch_alignment=pitch,
        max_image_shape=(65536, 65536),
    )


# Under libmali, from published clinfo dumps. The G52's pitch alignment is not published: it is the G610's.
_TYPICAL = {
    "midgard": _mali("Mali-T860", 4, 256, 16, fp64=True),
    "bifrost": _mali("Mali-G52", 1, 384, 64),
    "valhall": _mali("Mali-G610 r0p0", 4, 1024, 64),
}
GPU_NAMES = (*_MALI_ARCHITECTURES, "T860")


def describe_named(gpu: str) -> Description:
    """A typical Mali of this name, such as "G610", "Mali-LODX r0p0" or "Mali-G52 (Panfrost)"."""
    name = gpu if re.search("Mali|Immortalis", gpu) else f"Mali-{gpu.upper().removeprefix('MALI-')}"
    named = replace(_TYPICAL["valhall"], name=name)
    if named.mali_model not in _MALI_ARCHITECTURES and named.architecture != "midgard":
        raise ValueError(f"unknown GPU {gpu!r}; choose from {', '.join(GPU_NAMES)}")
    description = replace(_TYPICAL.get(named.architecture, named), name=name)
    if "panfrost" in gpu.lower():
        limits: dict[str, Any] = {"max_group_size": 256, "max_group_shape": (256,) * 3}
        return replace(description, driver="rusticl", image_pitch_alignment=0, **limits)
    return description


def emulated_gpu() -> Description | None:
    """The GPU that JAXGEMM_OPENCL_AS names."""
    name = os.environ.get("JAXGEMM_OPENCL_AS", "").strip()
    try:
        return describe_named(name) if name else None
    except ValueError as error:
        raise ValueError(f"JAXGEMM_OPENCL_AS names an {error}, or unset it") from None


@functools.cache
def cpu_features() -> frozenset[str] | None:
    """Only Linux lists them."""
    listing = Path("/proc/cpuinfo")
    return frozenset(listing.read_text().split()) if listing.exists() else None


def may_have_mali() -> bool:
    """Known without loading a driver: Malis come only with Arm CPUs."""
    return emulated_gpu() is not None or platform.machine().lower().startswith(("aarch", "arm"))


def emulating(real: Description, gpu: Description) -> Description:
    """`gpu`, but within the limits of the real device and without the features that it lacks."""
    limits = ("max_group_size", "max_allocation", "global_memory", "local_memory", "fp16", "fp64")
    has_images = real.image_pitch_alignment and gpu.image_pitch_alignment
    driver = gpu.driver if gpu.driver and real.has_clang_vectors else "libmali"  # which sets the dialect
    driver = real.driver if real.is_mesa else driver  # whose faults must be avoided
    return replace(
        gpu,
        **{name: min(getattr(real, name), getattr(gpu, name)) for name in limits},
        has_integer_dot=real.has_integer_dot,
        has_arm_dot=real.has_arm_dot,
        driver=f"{driver}, emulated on {real.name}",
        max_group_shape=tuple(map(min, real.max_group_shape, gpu.max_group_shape)),
        image_pitch_alignment=has_images and math.lcm(real.image_pitch_alignment, gpu.image_pitch_alignment),
        max_image_shape=(min(real.max_image_shape[0], 65536), min(real.max_image_shape[1], 65536)),
    )
