"""16-bit products with k contiguous in neither operand, on a tile that ends inside a strip of b.

Mosaic GPU multiplies only whole strips, so this is inline code. The interpreter gets a `jnp.dot`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._layout import ceil_div
from jaxgemm._pallas.hopper.geometry import SWIZZLE, WGMMA_ROWS
from jaxgemm._pallas.hopper.mosaic import Ref, Swizzle
from jaxgemm._pallas.hopper.wgmma import SUMS_LAYOUT, descriptor, start_group

_WGMMA_K = 16
_SIDE = SWIZZLE // 2  # a strip is this long and this wide


def start_products(
    sums: jax.Array, a_ring: Ref, a_first: jax.Array, b_ring: Ref, b_first: jax.Array, *, interpret: bool
) -> jax.Array:
    """Starts one group of wgmmas on the strips from the first ones on, as `registers.start_products` does."""
    rows, cols = sums.shape
    if interpret:
        a, b = (
            ring[pl.ds(first, ceil_div(lines, _SIDE))].mT.reshape(-1, _SIDE)[:lines]
            for ring, first, lines in ((a_ring, a_first, rows), (b_ring, b_first, cols))
        )
        return sums + jnp.dot(a, b.T, preferred_element_type=jnp.float32)

    swizzled = plgpu.RefType((Swizzle(SWIZZLE),))

    @plgpu.inline_mgpu(
        arg_types=(SUMS_LAYOUT, swizzled, swizzled),
        return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, SUMS_LAYOUT),
    )
    def start(_: Any, sums: Any, a: Any, b: Any) -> Any:
        products = [
            (row, descriptor(a, (row + k) * SWIZZLE), descriptor(b, k * SWIZZLE, _SIDE * SWIZZLE))
            for k in range(0, _SIDE, _WGMMA_K)
            for row in range(0, rows, WGMMA_ROWS)
        ]
        return start_group(sums, b.type.element_type, products)

    return start(sums, a_ring.at[a_first], b_ring.at[b_first])
