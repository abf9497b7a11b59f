"""Collects a region's launches and buffers into one job."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from jaxgemm._backends.opencl.codegen.job import Constant, ImageView, Job, Launch, Window
from jaxgemm._backends.opencl.description import Description
from jaxgemm._backends.opencl.region.arrays import Array, dense_index
from jaxgemm._backends.opencl.region.expressions import Expression, Index, make
from jaxgemm._backends.opencl.region.loops import loop_launch
from jaxgemm._core.blocks import INT8, Shape
from jaxgemm._core.problem import BF16, BOOL, F16, F32
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._core.weights import Origin

DTYPES = F32, F16, BF16, BOOL  # that formulas compute with
MOST_ELEMENTS = 2**31 - 1
_LONGEST_ROW = 1 << 14  # over which one item, or one team, spreads a reduction's result


class JobBuilder:
    def __init__(self, device: Description) -> None:
        self.device = device
        self.inputs: list[str] = []
        self.constants: dict[str, Constant] = {}  # whose `array` stands for one, until the caller has it
        self.launches: list[Launch] = []
        self.sizes: dict[str, int] = {}  # of every buffer, in bytes
        self._images: dict[str, ImageView] = {}
        self._windows: dict[str, Window] = {}
        self._padded: set[str] = set()
        self._origins: dict[str, Origin] = {}
        self._made: dict[Hashable, str] = {}
        self._variables = itertools.count(-1, -1)

    def input(self, shape: Shape, dtype: np.dtype) -> Array:
        self.inputs.append(self._buffer("input", math.prod(shape) * dtype.itemsize))
        return Array.in_buffer(self.inputs[-1], shape, dtype)

    def constant(self, constant: Constant, shape: Shape, dtype: np.dtype) -> Array:
        """`shape` is that on the device."""
        if constant not in self._made:
            self._made[constant] = self._buffer("constant", math.prod(shape) * dtype.itemsize)
            self.constants[self._made[constant]] = constant
        return Array.in_buffer(self._made[constant], shape, dtype)

    def empty(self, shape: Shape, dtype: np.dtype) -> Array:
        """For a launch to fill."""
        return Array.in_buffer(self._buffer("value", math.prod(shape) * dtype.itemsize), shape, dtype)

    def stored(self, x: Array) -> Array:
        """In memory, in whatever layout comes cheapest."""
        if x.place:
            return x
        order = x.natural_order
        return Array.in_buffer(self.buffer_of(x.transpose(order)), x.shape, x.dtype, order)

    def dense(self, x: Array) -> Array:
        return Array.in_buffer(self.buffer_of(x), x.shape, x.dtype)

    def buffer_of(self, x: Array) -> str:
        """One that starts with `x` in row-major order."""
        if (name := x.buffer or self._made.get(x)) is None:
            name = self._made[x] = self._compute(x)
        return name

    def layer(self, x: Array) -> Array:
        """A stretch of an input gets a buffer of its own on a CPU, so that layers share their kernels."""
        place, whole = x.place, dense_index(x.shape, range(len(x.shape)))
        if not (
            place and self.device.is_cpu and place.buffer in self.inputs and place.at.terms == whole.terms
        ):
            return x
        name = self.window(place.buffer, place.at.offset * x.dtype.itemsize, x.size * x.dtype.itemsize)
        return Array.in_buffer(name, x.shape, x.dtype)

    def window(self, buffer: str, start: int, size: int) -> str:
        """Those bytes of an input. A device that copies gets them alone, if nothing reads the rest."""
        self._windows[name := self._buffer("window", size)] = Window(self.inputs.index(buffer), start, size)
        return name

    def reshape(self, x: Array, shape: Shape) -> Array:
        return x.reshape(shape) or Array.in_buffer(self.buffer_of(x), shape, x.dtype)

    def reduce(self, x: Array, step: str, axes: Sequence[int]) -> Array:
        x = self._storing_reductions(x, lambda part: not part.variables.isdisjoint(axes))
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        bound = {axis: next(self._variables) for axis in sorted(axes) if x.shape[axis] > 1}
        indices = {axis: Index.of({to: 1}) for axis, to in (*bound.items(), *zip(kept, itertools.count()))}
        term = x.moved(tuple(x.shape[axis] for axis in kept), indices)
        detail = step, tuple((variable, x.shape[axis]) for axis, variable in bound.items())
        return replace(term, element=make("reduce", (term.element,), detail)) if bound else term

    def run(
        self, job: Job, arguments: Sequence[str], results: Sequence[tuple[Shape, np.dtype]]
    ) -> list[Array]:
        """Takes in the launches of a job of its own, on those buffers."""
        names = dict(zip(job.inputs, arguments, strict=True))
        for name, (shape, dtype) in zip(job.outputs, results, strict=True):
            names[name] = self._buffer("value", math.prod(shape) * dtype.itemsize)
        names |= {name: self._buffer("value", size) for name, size in job.scratch.items()}
        for name, view in job.images.items():
            if view.buffer in job.inputs:
                names[view.buffer] = self._for_image(names[view.buffer], view)
            names[name] = f"image {len(self._images)}"
            self._images[names[name]] = view._replace(buffer=names[view.buffer])
        self._origins |= {names[name]: x for name, x in job.origins.items() if names[name] in self.inputs}
        self.launches += (_renamed(launch, names) for launch in job.launches)
        return [Array.in_buffer(names[name], *like) for name, like in zip(job.outputs, results, strict=True)]

    def finish(self, results: Sequence[Array]) -> Job:
        outputs: list[str] = []
        for x in results:
            name = self.buffer_of(x)
            is_own = name.startswith("value") and self.sizes[name] == x.size * x.dtype.itemsize
            outputs.append(name if is_own and name not in outputs else self._compute(x))
        slots, arena = self._share_buffers(outputs)
        read = {name for launch in self.launches for name in launch.buffers}
        if not read.isdisjoint(self._padded):
            raise UnsupportedError("an array would be read both as an image and as a buffer")
        viewed = {view.buffer for view in self._images.values()}
        self.constants = {name: x for name, x in self.constants.items() if name in read or name in viewed}
        needed = sum(self.sizes[name] for name in (*self.inputs, *self.constants, *outputs)) + sum(
            arena.values()
        )
        if needed > self.device.global_memory:
            raise UnsupportedError(
                f"the region takes {needed} bytes, and {self.device.name} has {self.device.global_memory} "
                "(CL_DEVICE_GLOBAL_MEM_SIZE)"
            )
        return Job(
            (*self.inputs, *self._windows),
            tuple(outputs),
            tuple(_renamed(launch, slots) for launch in self.launches),
            images={
                name: x._replace(buffer=slots.get(x.buffer, x.buffer)) for name, x in self._images.items()
            },
            origins=self._origins,
            constants=self.constants,
            arena=arena,
            windows=tuple(self._windows.values()),
            unread=frozenset(self.inputs) - read - viewed,
        )

    def _for_image(self, name: str, view: ImageView) -> str:
        """Rows are padded as they are uploaded, and then only an image can read them."""
        if name.startswith("value") or self.sizes[name] != view.rows * view.cols * view.dtype.itemsize:
            raise UnsupportedError("only a whole input can be read as an image")
        if view.pitch == view.cols:
            return name
        if name in self.constants:
            if (key := ("padded", name)) not in self._made:
                self._made[key] = self._buffer("constant", self.sizes[name])
                self.constants[self._made[key]] = self.constants[name]
            name = self._made[key]
        self._padded.add(name)
        return name

    def _compute(self, x: Array) -> str:
        """Launches a kernel that stores `x` in a new buffer."""
        if x.dtype not in (*DTYPES, INT8) or x.size > MOST_ELEMENTS:
            raise UnsupportedError(f"a region cannot move {x.size} elements of {x.dtype}")
        if x.element.op == f"round_to_{x.dtype}":  # as storing does
            x = replace(x, element=x.element.args[0])
        long_axes = [axis for axis, size in enumerate(x.shape) if size > 1]
        spans = {part.variables for part in x.element.walk() if part.op == "reduce"}
        rows = max(spans, key=len, default=frozenset())
        if rows != set(long_axes[: len(rows)]) or x.size > _LONGEST_ROW * math.prod(x.shape[i] for i in rows):
            rows = frozenset(long_axes)
        x = self._storing_reductions(x, lambda part: part.variables != rows)
        name = self._buffer("value", x.size * x.dtype.itemsize)
        self.launches.append(loop_launch(x, name, self.device))
        return name

    def _storing_reductions(self, x: Array, wanted: Callable[[Expression], bool]) -> Array:
        """Those get kernels of their own."""

        def change(part: Expression) -> Expression:
            if part.op != "reduce" or not wanted(part):
                return part
            shape = tuple(size if axis in part.variables else 1 for axis, size in enumerate(x.shape))
            return self.stored(Array(part, shape, F32)).element

        return replace(x, element=x.element.rebuilt(change))

    def _buffer(self, kind: str, size: int) -> str:
        if size > self.device.max_allocation:
            raise UnsupportedError(
                f"an array takes {size} bytes, and the largest allocation on {self.device.name} is "
                f"{self.device.max_allocation} (CL_DEVICE_MAX_MEM_ALLOC_SIZE)"
            )
        self.sizes[name := f"{kind} {len(self.sizes)}"] = size
        return name

    def _share_buffers(self, outputs: Sequence[str]) -> tuple[dict[str, str], dict[str, int]]:
        """Gives each value a slot that no live one has. The latest to be freed is still in the cache."""
        used = [
            [self._images[name].buffer if name in self._images else name for name in launch.buffers if name]
            for launch in self.launches
        ]
        last_use = {name: position for position, names in enumerate(used) for name in names}
        slots, arena, free = dict[str, str](), dict[str, int](), list[str]()
        for position, names in enumerate(used):
            own = [name for name in dict.fromkeys(names) if name.startswith("value") and name not in outputs]
            for name in own:
                if name not in slots:
                    size = self.sizes[name]
                    fitting = [slot for slot in reversed(free) if size // 4 <= arena[slot] <= 4 * size]
                    slots[name] = slot = fitting[0] if fitting else f"slot {len(arena)}"
                    arena[slot], free = max(arena.get(slot, 0), size), [x for x in free if x != slot]
            free += (slots[name] for name in own if last_use[name] == position)
        return slots, arena


def _renamed(launch: Launch, names: dict[str, str]) -> Launch:
    return launch._replace(buffers=tuple(name and names.get(name, name) for name in launch.buffers))
