"""The block sizes and layouts of one OpenCL product, in Arm Compute Library's terms."""

import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any

from jaxgemm._core.layout import Layout
from jaxgemm._core.versions import version_of

FAMILIES = ("native", "reshaped_rhs", "reshaped")
_LIMITS = {"m0": 64, "n0": 128, "k0": 512, "v0": 65536, "h0": 65536}
_FLAGS = ("lhs_transpose", "lhs_interleave", "rhs_transpose", "rhs_interleave", "rhs_image")
_MAX_LOCAL_SIZE = 8192


@dataclass(frozen=True)
class OpenCLConfig:
    """Which OpenCL kernel computes a product, and with what blocks.

    Attributes:
        kernel: "native" packs nothing, "reshaped_rhs" packs b, and "reshaped" packs a and b.
        m0, n0: rows and columns of the tile that a work item holds in registers.
        k0: values of k taken in one step.
        v0, h0: blocks of a, and of b, side by side in a packed row. With "native", and not on Mali:
            the tiles down and across that share a copy, in local memory, of k0 values of k at a time.
        lhs_transpose, lhs_interleave, rhs_transpose, rhs_interleave: as in `reshape_lhs` and `reshape_rhs`.
        rhs_image: read b through an image.
        local_size: work items in a group along n, m and optionally the batch. None leaves it to jaxgemm.
    """

    __module__ = "jaxgemm"
    kernel: str
    _: KW_ONLY
    m0: int
    n0: int
    k0: int
    v0: int = 1
    h0: int = 1
    lhs_transpose: bool = False
    lhs_interleave: bool = False
    rhs_transpose: bool = False
    rhs_interleave: bool = False
    rhs_image: bool = False
    local_size: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        # Fields end up in kernel source, so each is replaced by a plain value of its own type.
        if self.kernel not in FAMILIES:
            raise ValueError(f"kernel must be one of {', '.join(map(repr, FAMILIES))}, not {self.kernel!r}")
        object.__setattr__(self, "kernel", FAMILIES[FAMILIES.index(self.kernel)])
        for name, limit in _LIMITS.items():
            object.__setattr__(self, name, _count(name, getattr(self, name), limit))
        for name in _FLAGS:
            if getattr(self, name) not in (False, True):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")
            object.__setattr__(self, name, bool(getattr(self, name)))
        if self.local_size is not None:
            if not isinstance(self.local_size, tuple | list) or len(self.local_size) not in (2, 3):
                raise ValueError(f"local_size must be None or two or three integers, not {self.local_size!r}")
            sizes = tuple(_count("each of local_size", size, _MAX_LOCAL_SIZE) for size in self.local_size)
            object.__setattr__(self, "local_size", sizes)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": 1, "fields": vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state["fields"] if version_of("OpenCLConfig", state, 1) else state)

    def __repr__(self) -> str:
        blocks = [f"{name}={getattr(self, name)}" for name in ("m0", "n0", "k0")]
        groups = [f"{name}={getattr(self, name)}" for name in ("v0", "h0") if getattr(self, name) > 1]
        options = [f"{name}={getattr(self, name)}" for name in (*_FLAGS, "local_size") if getattr(self, name)]
        return f"OpenCLConfig({', '.join([repr(self.kernel), *blocks, *groups, *options])})"


def _count(name: str, value: object, limit: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= limit:
        raise ValueError(f"{name} must be an integer from 1 to {limit}, not {value!r}")
    return int(value)


def lhs_layout(config: OpenCLConfig) -> Layout | None:
    """How the config's kernel wants a packed; None if it reads a in place."""
    if config.kernel != "reshaped":
        return None
    return Layout.lhs(config.m0, config.k0, config.v0, config.lhs_transpose, config.lhs_interleave)


def rhs_layout(config: OpenCLConfig) -> Layout | None:
    """How the config's kernel wants b packed; None if it reads b in place."""
    if config.kernel == "native":
        return None
    return Layout.rhs(config.n0, config.k0, config.h0, config.rhs_transpose, config.rhs_interleave)


def is_blocked(config: OpenCLConfig) -> bool:
    """Whether several tiles share copies of their operands: gemm_blocked.cl on a CPU, else gemm_local.cl."""
    return config.kernel == "native" and config.v0 * config.h0 > 1
