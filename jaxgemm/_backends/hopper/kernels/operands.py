"""Brings a product's operands into forms that TMA and wgmma can read, copying only those that need it."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._backends.hopper.geometry import Factor, Geometry, aligned_row
from jaxgemm._backends.hopper.kernels.planes import split_operands
from jaxgemm._core.problem import Operands


def pad_last(x: jax.Array, *sizes: int) -> jax.Array:
    """Pads the last axes with zeros, up to `sizes`."""
    shape = (*x.shape[: x.ndim - len(sizes)], *sizes)
    if shape == x.shape:
        return x
    return jnp.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)])


def _shaped(x: jax.Array, factor: Factor) -> jax.Array:
    if factor.turned:
        # The tensor cores truncate f32 to TF32. A copy can round it at no cost.
        x = lax.reduce_precision(x.mT, exponent_bits=8, mantissa_bits=10)
    return pad_last(x, *factor.shape)


def factors(geometry: Geometry, operands: Operands, *, cores: int, interpret: bool) -> list[jax.Array]:
    """a and b with one batch axis, which for exact f32 also runs over the planes."""
    problem = geometry.problem
    given = (operands.b, operands.a) if geometry.config.swap else (operands.a, operands.b)
    stacks = given[0].reshape(-1, *problem.a_shape[-2:]), given[1].reshape(-1, *problem.b_shape[-2:])
    if geometry.exact:
        aligned = [pad_last(x, aligned_row(x.shape[-1], x.dtype.itemsize)) for x in stacks]
        return split_operands(aligned, geometry.factors, cores=cores, interpret=interpret)
    return [_shaped(x, factor) for x, factor in zip(stacks, geometry.factors, strict=True)]


def epilogue_operands(geometry: Geometry, operands: Operands) -> dict[str, jax.Array]:
    """Those of c, alpha and beta that the kernel reads, with their batch axes flattened."""
    if geometry.config.splits > 1:
        return {}
    scalars = {"alpha": operands.alpha, "beta": operands.beta}
    arrays = {name: x.reshape(-1) for name, x in scalars.items() if x is not None}
    if (c := operands.c) is not None:
        rows, cols = c.shape[-2:]
        if geometry.c_kind == "matrix":
            arrays["c"] = pad_last(c.reshape(-1, rows, cols), aligned_row(cols, c.dtype.itemsize))
        elif geometry.c_kind == "scalar" or c.size == rows * cols:
            arrays["c"] = c.reshape(-1)
        else:
            arrays["c"] = pad_last(c.reshape(-1, rows * cols), aligned_row(rows * cols, c.dtype.itemsize))
    return arrays
