"""Ends a product whose k was split across blocks."""

import jax

from jaxgemm._core.affine import combine
from jaxgemm._core.problem import Operands, Product


def finish_splits(problem: Product, partial_sums: jax.Array, operands: Operands) -> list[jax.Array]:
    """One small XLA fusion. It sums in a fixed order, where atomics would differ from run to run."""
    sums = partial_sums.reshape(*problem.batch, -1, problem.m, problem.n).sum(axis=-3)
    alpha, beta = (None if x is None else x[..., None, None] for x in (operands.alpha, operands.beta))
    z = combine(sums, operands.c, alpha, beta)
    activated = z if problem.program is None else problem.program.evaluate(z)
    return [x.astype(dtype) for x, dtype in zip((activated, z), problem.result_dtypes, strict=False)]
