"""`a + beta * b` on Hopper: many small blocks, each thread with a few 16-byte accesses in flight."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.inline.memory import gather, scatter
from jaxgemm._backends.hopper.inline.mosaic import Ref
from jaxgemm._backends.hopper.kernels.launch import GRID_AXIS, divide, launch, matrix_index
from jaxgemm._core.affine import addend
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import Addition

_BLOCK_BYTES = 4096


def add(
    hopper: Any, problem: Addition, _: None, a: jax.Array, b: jax.Array, beta: jax.Array
) -> list[jax.Array]:
    interpret = hopper.interpret
    matrices, size, itemsize = math.prod(problem.batch), problem.size, problem.dtype.itemsize
    block = _BLOCK_BYTES // itemsize
    blocks = ceil_div(size, block)
    # Wide accesses must be aligned, and later matrices start wherever the one before ends.
    width = 16 // itemsize if matrices == 1 or size * itemsize % 16 == 0 else 1

    def jaxgemm_add(a_gmem: Ref, b_gmem: Ref, beta_gmem: Ref, out_gmem: Ref) -> None:
        matrix, index = divide(lax.axis_index(GRID_AXIS), blocks)

        def sums(load: Callable[[Ref], jax.Array]) -> jax.Array:
            x = load(a_gmem.at[matrix_index(matrix, problem.batch, problem.a_batch)]).astype(jnp.float32)
            y = load(b_gmem.at[matrix_index(matrix, problem.batch, problem.b_batch)])
            scale = beta_gmem[matrix_index(matrix, problem.batch, problem.beta_batch)]
            return (x + addend(y, scale, jnp.float32, in_kernel=True)).astype(problem.dtype)

        def whole_block() -> None:
            window, layout = pl.ds(index * block, block), plgpu.Layout.WG_STRIDED((block,), vec_size=width)
            out_gmem[matrix, window] = sums(
                lambda ref: plgpu.load(ref.at[window], layout=layout, optimized=False)
            )

        def last_block() -> None:
            layout = plgpu.Layout.WG_STRIDED((block,), vec_size=1)
            offsets = index * block + plgpu.broadcasted_iota(jnp.int32, (block,), 0, layout=layout)
            sources, targets = jnp.minimum(offsets, size - 1), jnp.where(offsets < size, offsets, -1)
            values = sums(lambda ref: gather(ref, sources, layout, interpret=interpret))
            scatter(out_gmem.at[matrix], targets, values, layout, interpret=interpret)

        if size >= block:
            pl.when(index < size // block)(whole_block)
        if size % block:
            pl.when(index == size // block)(last_block)

    out = launch(
        jaxgemm_add,
        a.reshape(-1, size),
        b.reshape(-1, size),
        beta.reshape(-1),
        out_type=jax.ShapeDtypeStruct((matrices, size), problem.dtype),
        grid=(matrices * blocks,),
        interpret=interpret,
    )
    return [out.reshape(*problem.batch, size)]
