"""XLA as a backend: the reference, on problems in the form that kernels get."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core import groups, jax_compat
from jaxgemm._core.backend import Backend, Kernel
from jaxgemm._core.blocks import INT8
from jaxgemm._core.problem import BF16, F32, HALF_TYPES, INT32, Product, accumulator_type
from jaxgemm._core.program import Program
from jaxgemm._core.target import Target

_TINY_ELEMENTS = 4096  # in both operands. XLA's own threshold is 100, but it is a flag


def _gemm(xla: "XlaBackend", problem: Product, _: None, *arguments: jax.Array) -> Sequence[jax.Array]:
    (lhs, rhs, inputs), m, n, k = problem.sort(arguments), problem.m, problem.n, problem.k
    if problem.has_integer_sums:
        a, b = problem.a.as_lines(lhs, m, k, INT8), problem.b.as_lines(rhs, n, k, INT8).mT
        return problem.finish(jnp.matmul(a, b, preferred_element_type=INT32), inputs)
    given = problem.result_dtypes[0] if problem.a.is_quantized else problem.dtype
    a, b = problem.a.as_lines(lhs, m, k, given), problem.b.as_lines(rhs, n, k, given).mT
    bare = problem.program == Program()
    dtype = xla.dot_dtype(given, problem.result_dtypes, bare=bare, m=m, n=n, k=k)
    if problem.grouped:
        if given == BF16 and xla.target.platform == "cpu" and not jax_compat.CPU_HAS_BF16_DOTS:
            a, b = a.astype(F32), b.astype(F32)
        options = {"precision": problem.precision, "preferred_element_type": dtype}
        product = groups.product(problem.grouped, a, b, inputs[0], **options)
    elif xla.prefers_reduction(given, m=m, n=n):
        product = (a[..., None].astype(dtype) * b[..., None, :, :].astype(dtype)).sum(-2)
    else:
        product = jnp.matmul(a, b, precision=problem.precision, preferred_element_type=dtype)
    return problem.finish(product, inputs)


@dataclass(frozen=True)
class XlaBackend(Backend):
    target: Target

    name = "xla"
    kernels = Kernel("reference", Product, _gemm), Kernel("reference", Product, _gemm, quantized=True)
    reads_layouts = takes_groups = True

    @property
    def device(self) -> str:
        return f"{self.target} (JAX {jax.__version__})"

    def dot_dtype(
        self, dtype: np.dtype, result_dtypes: Sequence[np.dtype], *, bare: bool, m: int, n: int, k: int
    ) -> np.dtype:
        """The result type to ask XLA's product for.

        Matrix units sum 16-bit types in f32 and round once by themselves, which saves a pass over the result.
        But XLA rewrites a product that is tiny, or has a vector in it, as arithmetic in the result's type.
        """
        on_matrix_units = self.target.platform != "cpu" and min(m, n) > 1 and (m + n) * k > _TINY_ELEMENTS
        narrow = bare and dtype == result_dtypes[0] and on_matrix_units
        return dtype if narrow else accumulator_type(dtype, *result_dtypes)

    def prefers_reduction(self, dtype: np.dtype, *, m: int, n: int) -> bool:
        """On CUDA, a 16-bit vector product with f32 sums is up to 2.7x faster as a multiply and a sum."""
        return self.target.platform == "cuda" and dtype in HALF_TYPES and min(m, n) == 1
