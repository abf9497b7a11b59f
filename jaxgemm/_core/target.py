"""The device that code is being prepared for, which need not be present, and where that code is kept."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import platformdirs
from jax.extend.backend import get_default_device

# To "run" may build OpenCL programs, and to "explain" may lower kernels. To "estimate" does neither.
# To "defer" is to fuse every product, and leave its plan to its own lowering. To "trace" is to prepare
# a scope that JAX may still transform.
Purpose = Literal["run", "export", "explain", "estimate", "defer", "trace"]


@dataclass(frozen=True)
class Target:
    platform: str  # as JAX lowers for it: "cpu", "cuda", "rocm", "tpu"
    kind: str | None = None  # None: lowering for a platform that is neither present nor described
    cores: int | None = None

    def __str__(self) -> str:
        return self.kind or self.platform


@dataclass(frozen=True)
class LoweringContext:
    """Where a computation is being planned for, and what for."""

    platform: str | None = None  # None: that of JAX's default device
    devices: int = 1  # that the enclosing `jit` spans
    purpose: Purpose = "run"
    failed: tuple[Any, ...] = ()  # the problems whose kernels did not lower here
    cards: tuple[Any, ...] = ()  # the devices that it runs on, where the host has unlike ones
    is_offloaded: bool = False  # it is under `compute_on`
    is_trial: bool = False  # a pass only wants to know what kernels would get

    def target(self, mesh: Any = None) -> Target:
        if len(found := {_describe(x, _cores(x)) for x in self.cards}) > 1:
            return Target(found.pop().platform, "unlike cards")  # no kernel suits them all
        return found.pop() if found else find_target(self.platform, mesh)


def find_target(platform: str | None = None, mesh: Any = None) -> Target:
    """The abstract device of `mesh` or of the current mesh, else a real one. By default, of any platform."""
    for candidate in (mesh, jax.sharding.get_abstract_mesh()):
        if device := candidate is not None and candidate.abstract_mesh.abstract_device:
            described = _describe(device, device.num_cores)
            if platform in (None, described.platform):
                return described
    try:
        device = _default_device() if platform is None else jax.local_devices(backend=platform)[0]
    except RuntimeError:
        if platform is None:
            raise
        return Target(platform)
    return _describe(device, _cores(device))


def _cores(device: Any) -> int | None:
    """A CPU has neither attribute."""
    return getattr(device, "core_count", None) or getattr(device, "num_cores", None)


def cache_folder() -> Path:
    """For built programs and tuning records. It need not exist yet."""
    return Path(os.environ.get("JAXGEMM_CACHE_DIR") or platformdirs.user_cache_path("jaxgemm"))


def _default_device() -> Any:
    device = get_default_device()
    return jax.local_devices(backend=device)[0] if isinstance(device, str) else device


def _describe(device: Any, cores: int | None) -> Target:
    platform = device.platform
    if platform == "gpu":
        platform = "rocm" if "AMD" in device.device_kind else "cuda"
    return Target(platform, device.device_kind, cores)
