"""Quantized weights as gemm.py multiplies them by float rows: expanded in registers, as wgmma's a.

The arithmetic is on pairs of 16-bit floats, and each step of it holds up the tensor cores. So a scale is
rounded to the rows' type. An offset goes as a whole zero point, which is exact, and a small rest.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.geometry import WGMMA_ROWS, Geometry, aligned_row
from jaxgemm._backends.hopper.inline import codes, pairs
from jaxgemm._backends.hopper.inline.memory import gather
from jaxgemm._backends.hopper.inline.mosaic import Ref
from jaxgemm._backends.hopper.inline.wgmma import ACC_LAYOUT
from jaxgemm._backends.hopper.kernels.epilogue import pad_last
from jaxgemm._backends.hopper.kernels.launch import quotient
from jaxgemm._backends.hopper.kernels.scheduler import Work
from jaxgemm._core.blocks import INT4, INT8
from jaxgemm._core.formats import ZERO_POINT
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import F32, INT32

_F16_UNITS = {"int4": 2.0**-3, "int8": 2.0**-7, "iq4_nl": 2.0**-7, "float8_e4m3fn": 2.0**-8}
_LARGEST_ZERO = 120.0  # so that its sum with any code is exact
_AHEAD = 2  # parts, whose loads from shared memory are under way


class Terms(NamedTuple):
    """A weight is `(code * unit + zero) * scale + rest`. Any may be absent.

    Without a unit, `zero` also takes off the bias that an int4 code has as a float.
    """

    scale: Any = None
    rest: Any = None
    zero: Any = None
    unit: Any = None


def _terms(
    geometry: Geometry, entries: Sequence[jax.Array], *, in_kernel: bool, interpret: bool = False
) -> Terms:
    """From scales and any offsets."""
    weights, dtype, needed = geometry.problem.a, geometry.dtype, geometry.terms
    settle = lax.optimization_barrier if in_kernel else lambda x: x
    scale, *offsets = (x.astype(F32) for x in entries)
    unit: Any = 1.0
    zero: Any = 0.0
    rest = None
    if "unit" in needed:
        unit = jnp.where(jnp.abs(scale) < 1, _F16_UNITS.get(geometry.table or weights.dtype.name, 1.0), 1.0)
    rounded = settle((scale / unit if "unit" in needed else scale).astype(dtype))
    for offset in offsets:
        is_zero_point = weights.format == ZERO_POINT
        if weights.dtype in (INT4, INT8):
            zero = jnp.round(
                jnp.clip(offset, -_LARGEST_ZERO, _LARGEST_ZERO)
                if is_zero_point
                else codes.rough_quotient(offset, scale, _LARGEST_ZERO, interpret=interpret or not in_kernel)
            )
        rest = (offset - zero) * scale if is_zero_point else offset - zero * (rounded.astype(F32) * unit)
    zero = zero * unit if "unit" in needed else zero - pairs.int4_bias(dtype) * (weights.dtype == INT4)
    found = Terms(rounded, rest, zero, unit)
    return Terms(**{name: settle(getattr(found, name).astype(dtype)) for name in needed})


def _has_pairs(geometry: Geometry) -> bool:
    """Whether a lane can load two runs' scales at once. Each load holds up those from shared memory."""
    problem, scales = geometry.problem, geometry.problem.a.scales
    is_each_run = scales and scales.k == geometry.scale_run < geometry.step_k
    return bool(scales and is_each_run and geometry.a_k_major and ceil_div(problem.k, scales.k) % 2 == 0)


def prepare_entries(geometry: Geometry, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    stacks, scales = [x.reshape(-1, *x.shape[-2:]) for x in arrays], geometry.problem.a.scales
    if not (geometry.term_rows and scales):
        return stacks if geometry.staged_runs else [x.reshape(len(x), -1) for x in stacks]
    k, terms = geometry.problem.k, _terms(geometry, stacks, in_kernel=False)
    along_k = (x if geometry.a_k_major else x.mT for x in terms if x is not None)
    return [pad_last(x.repeat(scales.k, -1)[..., :k], aligned_row(k, x.dtype.itemsize)) for x in along_k]


def _block_of(geometry: Geometry, line: jax.Array) -> jax.Array:
    """Its scales' place among those of all lines. Lines past the edge take the last."""
    assert geometry.problem.a.scales is not None
    return quotient(jnp.minimum(line, geometry.problem.m - 1), geometry.problem.a.scales.lines)


def staged_block(geometry: Geometry, first_line: jax.Array, k: jax.Array) -> tuple[Any, Any]:
    """What a tile's step needs of each array that `prepare_entries` gives, if they are staged."""
    rows, cols = geometry.staged_scales[0].shape
    return pl.ds(_block_of(geometry, first_line), rows), pl.ds(quotient(k, geometry.scale_run or 1), cols)


def _places(cols: int, layout: Any) -> tuple[jax.Array, ...]:
    return tuple(plgpu.broadcasted_iota(INT32, (WGMMA_ROWS, cols), i, layout=layout) for i in (0, 1))


@dataclass
class Expansion:
    """Of one consumer's lines of a tile. A warp's lanes share out the loads of a step's scales."""

    geometry: Geometry
    work: Work
    first_row: jax.Array | int  # within the tile
    gmem: Sequence[Ref]
    table_smem: Sequence[Ref]  # if `codes.fill_table` has stored one
    interpret: bool

    def __post_init__(self) -> None:
        self.weights, self.dtype = self.geometry.problem.a, self.geometry.dtype
        self.tops = [self.first_row + top for top in range(0, self.geometry.consumer_rows, WGMMA_ROWS)]

    def load(self, step: Any) -> list[list[jax.Array]]:
        """For each 64 lines, their scales and any offsets as 64 x 8 runs of k, unless those are staged."""
        geometry, problem, scales = self.geometry, self.geometry.problem, self.weights.scales
        if geometry.staged_scales or not scales:
            return [[] for _ in self.tops]
        in_pairs = _has_pairs(geometry)
        layout = plgpu.Layout.WGMMA if in_pairs else ACC_LAYOUT
        line, column = _places(8, layout)
        line = line if geometry.a_k_major else codes.line_in(line)
        first = self.work.first_k + step * geometry.step_k
        k = jnp.minimum(
            first + column * geometry.scale_run, jnp.minimum(first + geometry.step_k, problem.k) - 1
        )
        across = quotient(k, scales.k) & -2 | column & 1 if in_pairs else quotient(k, scales.k)

        def entries(gmem: Ref, top: Any) -> jax.Array:
            down = _block_of(geometry, self.work.tile.row + top + line)
            offsets = (
                down * ceil_div(problem.k, scales.k) + across
                if geometry.a_k_major
                else across * ceil_div(problem.m, scales.lines) + down
            )
            return gather(gmem.at[self.work.a_matrix], offsets, layout, interpret=self.interpret)

        return [[entries(gmem, top) for gmem in self.gmem] for top in self.tops]

    def _staged_runs(self, smem: Sequence[Ref], top: Any) -> list[jax.Array]:
        """`load`, for 64 lines of a stage."""
        runs, (line, column) = self.geometry.staged_runs, _places(8, plgpu.Layout.WGMMA)
        offsets = (top + line) * runs + (column & runs - 1)
        return [gather(x, offsets, plgpu.Layout.WGMMA, interpret=self.interpret) for x in smem]

    def _staged_terms(self, smem: Sequence[Ref], top: Any, k: int, part: int) -> Terms:
        """A warp's 16 lines are all in one block."""
        geometry, first, (line, column) = self.geometry, self.work.tile.row, _places(part, plgpu.Layout.WGMMA)
        row = _block_of(geometry, first + top + (line & -16)) - _block_of(geometry, first)
        offsets = row * geometry.step_k + column + k
        loaded = (gather(x, offsets, plgpu.Layout.WGMMA, interpret=self.interpret) for x in smem)
        return Terms(**dict(zip(geometry.terms, loaded, strict=True)))

    def terms(self, loaded: Sequence[jax.Array]) -> Terms:
        entries = [plgpu.layout_cast(x, plgpu.Layout.WGMMA) for x in loaded]
        return _terms(self.geometry, entries, in_kernel=True, interpret=self.interpret) if loaded else Terms()

    def parts(
        self, smem: Sequence[Ref], scales_smem: Sequence[Ref], terms: Sequence[Terms]
    ) -> Iterator[tuple[int, int, jax.Array]]:
        """A step's weights, a part at a time: each with its place along k, and which 64 lines it has."""
        geometry, interpret, run = self.geometry, self.interpret, self.geometry.scale_run
        form = self.weights.dtype, geometry.a_k_major
        # A narrow wgmma is soon over. A step has at least two parts, since one is always in flight.
        part = math.gcd(run or 32, 64, geometry.step_k // 2) if geometry.is_narrow else 16
        if geometry.staged_runs:
            terms = [self.terms(self._staged_runs(scales_smem, top)) for top in self.tops]

        @functools.cache
        def two_runs(first: int, band: int) -> list[Any]:
            return [
                x if x is None else codes.repeat_columns(x, first, part, interpret=interpret)
                for x in terms[band]
            ]

        def load(k: int, band: int) -> tuple[jax.Array, Terms]:
            loaded = codes.load_codes(smem[band], range(k, k + part), *form, interpret=interpret)
            if run:
                return loaded, Terms(*(x and x[k // run % 2] for x in two_runs(k // run & -2, band)))
            return loaded, self._staged_terms(scales_smem, self.tops[band], k, part)

        places = [*itertools.product(range(0, geometry.step_k, part), range(len(smem)))]
        loads: Iterator[Any] = itertools.starmap(load, places)
        if self.table_smem:
            early = _early(loads, _AHEAD)
            loads = (
                (codes.look_up_pairs(self.table_smem[0], x, geometry.a_k_major, self.dtype), own)
                for x, own in early
            )
        for place, (loaded, own) in zip(places, _early(loads, _AHEAD), strict=True):
            yield *place, self._decoded(loaded, own)

    def _decoded(self, loaded: jax.Array, terms: Terms) -> jax.Array:
        form, interpret = (self.weights.dtype, self.geometry.a_k_major, self.dtype), self.interpret
        is_biased = self.weights.dtype == INT4 and terms.unit is None and terms.zero is not None
        if self.table_smem:
            x = loaded if self.geometry.a_k_major else codes.along_k(loaded)
        else:
            x = codes.as_floats(loaded, *form, self.geometry.table, is_biased=is_biased, interpret=interpret)
        if terms.unit is not None:
            x = codes.multiply_add(x, terms.unit, terms.zero, interpret=interpret)
        elif terms.zero is not None:
            x += terms.zero
        if terms.rest is not None:
            return codes.multiply_add(x, terms.scale, terms.rest, interpret=interpret)
        return x if terms.scale is None else x * terms.scale


def _early(items: Iterator[Any], count: int) -> Iterator[Any]:
    """Each is made so many before it is needed."""
    waiting = [*itertools.islice(items, count)]
    for item in items:
        waiting.append(item)
        yield waiting.pop(0)
    yield from waiting
