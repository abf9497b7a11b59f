"""Elementwise kernels on Hopper: many small blocks, each thread with a few 16-byte accesses in flight."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._layout import ceil_div
from jaxgemm._pallas.hopper.launch import launch
from jaxgemm._pallas.hopper.mosaic import Ref
from jaxgemm._pallas.hopper.schedule import GRID_AXIS, divide
from jaxgemm._pallas.hopper.unaligned import gather, scatter

Load = Callable[[Ref], jax.Array]
_BLOCK_BYTES = 4096  # of the first operand


def map_elements(
    name: str,
    compute: Callable[..., Sequence[jax.Array]],
    *operands: jax.Array,
    out_type: jax.ShapeDtypeStruct,
    interpret: bool,
) -> jax.Array:
    """Fills `(matrices, planes, size)` with `compute(matrix, load, *refs)`, which gives one array per plane.

    `load` takes a reference of `size` elements to those that the calling block works on.
    """
    matrices, planes, size = out_type.shape
    itemsize = operands[0].dtype.itemsize
    block = _BLOCK_BYTES // itemsize
    blocks = ceil_div(size, block)
    # Wide accesses must be aligned, and later matrices start wherever the one before ends.
    width = 16 // itemsize if matrices * planes == 1 or size * itemsize % 16 == 0 else 1

    def body(*refs: Ref) -> None:
        *operand_refs, out_gmem = refs
        matrix, index = divide(lax.axis_index(GRID_AXIS), blocks)

        def whole_block() -> None:
            window, layout = pl.ds(index * block, block), plgpu.Layout.WG_STRIDED((block,), vec_size=width)

            def load(ref: Ref) -> jax.Array:
                return plgpu.load(ref.at[window], layout=layout, optimized=False)

            for plane, values in enumerate(compute(matrix, load, *operand_refs)):
                out_gmem[matrix, plane, window] = values

        def last_block() -> None:
            layout = plgpu.Layout.WG_STRIDED((block,), vec_size=1)
            offsets = index * block + plgpu.broadcasted_iota(jnp.int32, (block,), 0, layout=layout)

            def load(ref: Ref) -> jax.Array:
                return gather(ref, jnp.minimum(offsets, size - 1), layout, interpret=interpret)

            targets = jnp.where(offsets < size, offsets, -1)
            for plane, values in enumerate(compute(matrix, load, *operand_refs)):
                scatter(out_gmem.at[matrix, plane], targets, values, layout, interpret=interpret)

        if size >= block:
            pl.when(index < size // block)(whole_block)
        if size % block:
            pl.when(index == size // block)(last_block)

    return launch(
        body,
        *operands,
        out_type=out_type,
        grid=(matrices * blocks,),
        grid_names=(GRID_AXIS,),
        kernel_name=name,
        interpret=interpret,
    )
