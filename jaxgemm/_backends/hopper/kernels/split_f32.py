"""Splits both operands of an exact f32 product into bf16 terms, K-major.

The scales depend on all values and are nearly always 1. So the first pass splits without them and notes the
ranges that it sees, and the second ends at once unless those call for scaling.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import bf16x6
from jaxgemm._backends.hopper.geometry import SWIZZLE, Staged
from jaxgemm._backends.hopper.inline.memory import gather
from jaxgemm._backends.hopper.inline.mosaic import THREADS, Ref, Swizzle
from jaxgemm._backends.hopper.kernels.launch import GRID_AXIS, divide, launch
from jaxgemm._core.layout import ceil_div, round_up

_SIDE = SWIZZLE // 2  # of a patch
_RESIDENTS = 4  # blocks that fit in an SM's registers


class _Splitter(NamedTuple):
    """One block's shared memory."""

    interpret: bool
    patch_smem: Ref
    terms_smem: Ref
    loaded: Ref

    def split(
        self,
        x_gmem: Ref,
        out_gmem: Ref,
        transposed: bool,
        first: jax.Array,
        stride: int,
        scale: jax.Array | None,
    ) -> bf16x6.Range:
        """Takes patches `first`, `first + stride` and so on. Returns the range of their values."""
        patches = _patches(x_gmem.shape)

        def place(patch: jax.Array) -> tuple[jax.Array, Any, Any]:
            patch, j = divide(patch, ceil_div(x_gmem.shape[2], _SIDE))
            matrix, i = divide(patch, ceil_div(x_gmem.shape[1], _SIDE))
            return matrix, pl.ds(i * _SIDE, _SIDE), pl.ds(j * _SIDE, _SIDE)

        def start_load(patch: jax.Array) -> None:
            @pl.when(patch < patches)
            def _() -> None:
                plgpu.copy_gmem_to_smem(x_gmem.at[place(patch)], self.patch_smem, self.loaded)

        def split_patch(i: jax.Array, seen: bf16x6.Range) -> bf16x6.Range:
            patch = first + i * stride
            plgpu.barrier_wait(self.loaded)
            x = plgpu.load(self.patch_smem, layout=plgpu.Layout.WGMMA, optimized=False)
            plgpu.commit_smem()  # orders the threads' reads before TMA's next write
            start_load(patch + stride)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for term, values in enumerate(bf16x6.split(x if scale is None else x * scale)):
                smem = self.terms_smem.at[term]
                (smem.transpose((1, 0)) if transposed else smem)[...] = values
            plgpu.commit_smem()
            matrix, *window = place(patch)
            for term in range(bf16x6.TERMS):
                target = out_gmem.at[matrix * bf16x6.TERMS + term, *window[:: -1 if transposed else 1]]
                plgpu.copy_smem_to_gmem(self.terms_smem.at[term], target)
            return seen.joined(bf16x6.Range.of(x).reduced(axis=1))

        start_load(first)
        zeros = plgpu.layout_cast(jnp.zeros(_SIDE, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
        count, _ = divide(patches + stride - 1 - first, stride)
        seen = lax.fori_loop(0, count, split_patch, bf16x6.Range.of(zeros))
        plgpu.wait_smem_to_gmem(0, wait_read_only=not self.interpret)
        return seen


def _patches(shape: Sequence[int]) -> int:
    matrices, rows, cols = shape
    return matrices * ceil_div(rows, _SIDE) * ceil_div(cols, _SIDE)


def split_operands(
    stacks: Sequence[jax.Array], wanted: Sequence[Staged], *, cores: int, interpret: bool
) -> list[jax.Array]:
    """The stacks' rows start on 16 bytes. In the results the batch axis also runs over the terms."""
    blocks = min(sum(_patches(x.shape) for x in stacks), _RESIDENTS * cores)

    def split_both(sources: Ref, targets: Ref, scales: Any, scratch: Ref, blocks: int) -> list[bf16x6.Range]:
        splitter, block = _Splitter(interpret, *scratch), lax.axis_index(GRID_AXIS)
        firsts = block, blocks - 1 - block  # so that the blocks with less of a get more of b
        return [
            splitter.split(source, target, staged.transposed, first, blocks, scale)
            for source, target, staged, first, scale in zip(
                sources, targets, wanted, firsts, scales, strict=True
            )
        ]

    def jaxgemm_split(sources: Ref, targets: Ref, ranges_gmem: Ref, *scratch: Ref) -> None:
        for side, seen in enumerate(split_both(sources, targets, (None, None), scratch, blocks)):
            for end, value in enumerate(seen.reduced()):
                ranges_gmem[side, end, lax.axis_index(GRID_AXIS)] = value

    def whole_range(gmem: Ref) -> bf16x6.Range:
        shape = (round_up(blocks, THREADS),)
        layout = plgpu.Layout.WG_STRIDED(shape, vec_size=1)
        offsets = jnp.minimum(plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout), blocks - 1)
        ends = (gather(gmem.at[end], offsets, layout, interpret=interpret) for end in range(2))
        return bf16x6.Range(*ends).reduced()

    options: dict[str, Any] = {
        "scratch_types": (
            plgpu.SMEM((_SIDE, _SIDE), jnp.float32),
            plgpu.SMEM(
                (bf16x6.TERMS, _SIDE, _SIDE),
                jnp.bfloat16,
                transforms=() if interpret else (Swizzle(SWIZZLE),),
            ),
            plgpu.Barrier(),
        ),
        "interpret": interpret,
    }
    term_types = [
        jax.ShapeDtypeStruct((len(x) * bf16x6.TERMS, *staged.shape), jnp.bfloat16)
        for x, staged in zip(stacks, wanted, strict=True)
    ]
    out_type = term_types, jax.ShapeDtypeStruct((2, 2, blocks), jnp.int32)
    terms, ranges = launch(jaxgemm_split, stacks, out_type=out_type, grid=(blocks,), **options)
    fewer = min(blocks, 2 * cores)  # since each must read all the ranges before it can end

    def in_place(targets: Ref) -> None:
        def jaxgemm_split_scaled(sources: Ref, ranges_gmem: Ref, *scratch: Ref) -> None:
            scales = bf16x6.balancing_scales(*(whole_range(ranges_gmem.at[side]) for side in range(2)))

            @pl.when(scales[0] != 1)
            def _() -> None:
                split_both(sources, targets, scales, scratch, fewer)

        launch(jaxgemm_split_scaled, stacks, ranges, grid=(fewer,), **options)

    return pl.run_state(in_place)(terms)
