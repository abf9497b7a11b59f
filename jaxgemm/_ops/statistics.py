"""The statistics of a matrix's rows as one step, which the kernel that makes the matrix can take over."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgemm._core import statistics
from jaxgemm._core.problem import F32

statistics_p = Primitive("jaxgemm_statistics")  # it appears only while lowering, so it has no other rules
statistics_p.multiple_results = True


def names_of(operands: Sequence[Any]) -> Sequence[str]:
    """Its results. The operands are the matrix and any labels."""
    return statistics.OF_LABELS if len(operands) > 1 else statistics.OF_ROWS


def in_plain_jax(*operands: jax.Array, width: int) -> list[jax.Array]:
    names = names_of(operands)
    return [*map(statistics.of_matrix(names, operands[0], operands[-1], width).get, names)]  # type: ignore[list-item]


@statistics_p.def_abstract_eval
def _abstract_eval(*avals: Any, width: int) -> list[Any]:
    x = avals[0]
    row = x.update(shape=x.shape[:1], dtype=F32, weak_type=False, sharding=x.sharding.update(spec=jax.P()))
    return [row] * len(names_of(avals))


mlir.register_lowering(statistics_p, mlir.lower_fun(in_plain_jax))
