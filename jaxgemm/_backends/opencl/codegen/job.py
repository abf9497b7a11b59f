"""What one call asks of a device: buffers and launches, as plain data."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxgemm._backends.opencl.codegen.assembly import Source
from jaxgemm._backends.opencl.description import Description
from jaxgemm._core.layout import Layout, ceil_div, round_up
from jaxgemm._core.weights import Origin

Grid = tuple[int, ...]  # x, y and z

# Work, counted as flops plus 8 for each element moved, that one core may be given in a launch. Panfrost kills
# a job after 0.5 s. At a tenth of a core's peak rate these take under 0.1 s.
_WORK_PER_CORE = {"midgard": 1e8, "bifrost": 3e8, "valhall": 6e8, "fifth_generation": 6e8, "cpu": math.inf}
_WORK_PER_DESKTOP_CORE = 4e9
WORK_PER_ELEMENT = 8
_MAX_GROUPS = 65535  # along one axis of a launch, on NVIDIA and on Mali


class Launch(NamedTuple):
    source: Source
    buffers: tuple[str | None, ...]  # None is a null pointer
    sizes: bytes  # the kernel's last argument
    grid: Grid  # the work items that have something to do
    group: Grid
    item_work: int

    @property
    def work(self) -> int:
        return math.prod(self.grid) * self.item_work


class ImageView(NamedTuple):
    """The buffer named `buffer` as an image of four elements a pixel."""

    buffer: str
    dtype: np.dtype
    rows: int
    cols: int
    pitch: int  # in elements


class Constant(NamedTuple):
    """Known while tracing. It is packed as it is uploaded, so the host holds no packed copy."""

    array: Any
    layout: Layout | None = None
    k_first: bool = False

    def as_uploaded(self) -> np.ndarray:
        x: Any = self.layout.pack(self.array, k_first=self.k_first) if self.layout else self.array
        return np.ascontiguousarray(x)


class Window(NamedTuple):
    """Bytes of an input, which kernels get as a buffer of their own."""

    input: int
    start: int
    size: int


@dataclass(frozen=True, eq=False)
class Job:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    launches: tuple[Launch, ...]
    scratch: Mapping[str, int] = field(default_factory=dict)  # sizes in bytes
    images: Mapping[str, ImageView] = field(default_factory=dict)
    origins: Mapping[str, Origin] = field(default_factory=dict)  # of those inputs that have one
    # A region's buffers stay on the device while the job lives.
    constants: Mapping[str, Constant] = field(default_factory=dict)
    arena: Mapping[str, int] = field(default_factory=dict)  # as `scratch`
    windows: tuple[Window, ...] = ()  # they are the last of `inputs`, which the caller leaves out
    unread: frozenset[str] = frozenset()  # inputs of which only windows are read


class Piece(NamedTuple):
    offset: Grid
    size: Grid


def pack_sizes(*sizes: int) -> bytes:
    return np.array(sizes, np.uint32).tobytes()


def work_per_core(device: Description) -> float:
    return _WORK_PER_CORE.get(device.architecture, _WORK_PER_DESKTOP_CORE)


def fit_group(group: Grid, kernel_limit: int, device: Description) -> Grid:
    """Shrinks a work-group to the limits of both kernel and device; either may be the smaller."""
    sizes = [min(size, limit) for size, limit in zip(group, device.max_group_shape, strict=False)]
    while math.prod(sizes) > min(kernel_limit, device.max_group_size):
        sizes[sizes.index(max(sizes))] //= 2
    return tuple(sizes)


def split_launch(launch: Launch, group: Grid, device: Description) -> Iterator[Piece]:
    """Covers the grid with boxes of whole work-groups, each short enough for the driver's watchdog."""
    padded = [round_up(size, step) for size, step in zip(launch.grid, group, strict=True)]
    if device.is_cpu:
        yield Piece((0, 0, 0), tuple(padded))
        return
    busy_items = math.prod(map(min, group, launch.grid))
    groups_left = int(work_per_core(device) * device.compute_units // (launch.item_work * busy_items))
    box = []
    for size, step in zip(padded, group, strict=True):
        pieces = ceil_div(size // step, max(1, min(groups_left, _MAX_GROUPS)))
        groups = ceil_div(size // step, pieces)
        box.append(groups * step)
        groups_left //= groups
    for offset in itertools.product(*(range(0, size, step) for size, step in zip(padded, box, strict=True))):
        yield Piece(offset, tuple(min(box[axis], padded[axis] - offset[axis]) for axis in range(3)))
