"""16-bit products on a b that has n contiguous and was loaded in strips, one swizzle wide.

Mosaic GPU multiplies only whole strips, laid out as a padded b gives them, so this is inline code.
The interpreter gets a `jnp.dot`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.geometry import SWIZZLE, WGMMA_ROWS
from jaxgemm._backends.hopper.inline.mosaic import Ref, Swizzle
from jaxgemm._backends.hopper.inline.wgmma import SUMS_LAYOUT, descriptor, start_group

_WGMMA_K = 16
_SIDE = SWIZZLE // 2  # a strip is this long and this wide


def start_products(sums: jax.Array, a_smem: Ref, b_smem: Ref, *, interpret: bool) -> jax.Array:
    """Starts one group of wgmmas, as `registers.start_products` does. a is a stack of strips, or m by k."""
    (rows, cols), a_in_strips = sums.shape, len(a_smem.shape) == 3
    if interpret:
        a, b = (x[...].mT.reshape(-1, _SIDE) if len(x.shape) == 3 else x[...] for x in (a_smem, b_smem))
        return sums + jnp.dot(a, b[:cols].T, preferred_element_type=jnp.float32)

    swizzled = plgpu.RefType((Swizzle(SWIZZLE),))

    @plgpu.inline_mgpu(
        arg_types=(SUMS_LAYOUT, swizzled, swizzled),
        return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, SUMS_LAYOUT),
    )
    def start(_: Any, sums: Any, a: Any, b: Any) -> Any:
        a_step = SWIZZLE if a_in_strips else 2  # bytes, along k
        products = [
            (row, descriptor(a, row * SWIZZLE + k * a_step), descriptor(b, k * SWIZZLE, _SIDE * SWIZZLE))
            for k in range(0, _SIDE, _WGMMA_K)
            for row in range(0, rows, WGMMA_ROWS)
        ]
        return start_group(sums, b.type.element_type, products, transposed=(a_in_strips, True))

    return start(sums, a_smem, b_smem)
