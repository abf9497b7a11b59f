"""Products that no kernel does well in one step: a bare product to run first, and what must follow it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxgemm._primitives.labels import Labels, Sizes, among, reorder, shape_of, without

if TYPE_CHECKING:
    from jaxgemm._primitives.product import Gemm


class Detour(NamedTuple):
    product: "Gemm"
    complete: Callable[[jax.Array], jax.Array]
    reason: str
    kernels_only: bool = False  # XLA does better without it


def find(op: "Gemm", sizes: Sizes, acc_dtype: np.dtype) -> Detour | None:
    bare = op.bare(acc_dtype)
    if op.summed_over:
        reason = f"k is split over {op.summed_over}, so the epilogue follows the sum across devices"
        return Detour(replace(bare, summed_over=()), lambda x: lax.psum(x, op.summed_over), reason)
    if op.request.config is not None or len(op.summed) == 0:
        return None
    if op.a_packing or op.b_packing:
        return None if op.a_packing and op.b_packing else _across_packed_matrices(bare)
    if op.axes.c is None and op.activation is None and len(op.summed) > 1:
        return _instead_of_copying(bare, sizes)
    return None


def _across_packed_matrices(op: "Gemm") -> Detour | None:
    """Weights with several input or output axes, as in attention, are packed as a stack of matrices."""
    ((labels, packing),) = (factor for factor in op.factors if factor.packing)
    assert packing is not None
    matrix, stack = labels[-2:], among(labels[:-2], op.summed)
    reason = "the epilogue follows the kernel, since the sum runs across a stack of packed matrices"
    if stack and not among(among(matrix, op.axes.a), op.axes.b):
        # Each packed matrix serves as one long row of b, and the result comes out packed.
        out = without(op.out, matrix) + matrix
        inner = replace(op, out=out, a_packing=None, b_packing=None, in_place=True)
        return Detour(inner, lambda x: reorder(packing.unpack(x), out, op.out), reason)
    if stack and without(op.summed, stack) == matrix[1:]:
        return _summed_afterwards(op, stack, reason)
    return None


def _instead_of_copying(op: "Gemm", sizes: Sizes) -> Detour | None:
    """The gradient of a shared operand sums over the batch, whose axis need not lie next to k.

    Joining the two would take a transposed copy. One result for each batch may well be smaller.
    """
    copied = op.arrangement(sizes).copied
    for k in op.summed if copied else ():
        stack = without(op.summed, (k,))
        detour = _summed_afterwards(op, stack, "the epilogue follows a sum over the batch")
        partial_results = math.prod(shape_of(stack + op.out, sizes))
        if partial_results <= 2 * copied and not detour.product.arrangement(sizes).copied:
            return detour._replace(kernels_only=True)
    return None


def _summed_afterwards(op: "Gemm", stack: Labels, reason: str) -> Detour:
    return Detour(replace(op, out=stack + op.out), lambda x: x.sum(range(len(stack))), reason)
