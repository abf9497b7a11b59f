"""XLA as a backend: the reference, on problems in the form that kernels get."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core import affine
from jaxgemm._core.backend import Choice, Config
from jaxgemm._core.problem import Addition, Operands, Problem, Product, Rearrangement, accumulator_type
from jaxgemm._core.target import Target

_TINY_ELEMENTS = 4096  # in both factors. XLA's own threshold is 100, but it is a flag


@dataclass(frozen=True)
class XlaBackend:
    target: Target

    name: ClassVar[str] = "xla"
    config_type: ClassVar[type] = type(None)
    reads_layouts: ClassVar[bool] = True

    @property
    def device(self) -> str:
        return f"{self.target} (JAX {jax.__version__})"

    def choose(self, problem: Problem, config: Config | None = None) -> Choice:
        return Choice("reference")

    def candidates(self, problem: Product) -> Iterable[Config]:
        return ()

    def beats_xla(self, problem: Problem) -> bool:
        return False

    def dot_dtype(
        self, dtype: np.dtype, out_dtype: np.dtype, *, bare: bool, m: int, n: int, k: int
    ) -> np.dtype:
        """The result type to ask XLA's product for.

        Matrix units sum 16-bit types in f32 and round once by themselves, which saves a pass over the result.
        But XLA turns a product that is tiny, or has a vector in it, into arithmetic in the result's type.
        """
        on_matrix_units = self.target.platform != "cpu" and min(m, n) > 1 and (m + n) * k > _TINY_ELEMENTS
        return (
            dtype if bare and dtype == out_dtype and on_matrix_units else accumulator_type(dtype, out_dtype)
        )

    def prefers_reduction(self, dtype: np.dtype, *, m: int, n: int) -> bool:
        """On CUDA, a 16-bit vector product with f32 sums is up to 2.7x faster as a multiply and a sum."""
        return self.target.platform == "cuda" and dtype.itemsize == 2 and min(m, n) == 1

    def gemm(self, problem: Product, config: Config, operands: Operands) -> Sequence[jax.Array]:
        a, b, c, alpha, beta = operands
        if problem.a_layout:
            a = problem.a_layout.unpack(a, problem.m, problem.k, k_first=False)
        if problem.b_layout:
            b = problem.b_layout.unpack(b, problem.n, problem.k, k_first=True)
        bare = c is None and alpha is None and problem.program is None
        a, b = a.mT if problem.transpose_a else a, b.mT if problem.transpose_b else b
        dtype = self.dot_dtype(
            problem.dtype, problem.out_dtype, bare=bare, m=problem.m, n=problem.n, k=problem.k
        )
        if self.prefers_reduction(problem.dtype, m=problem.m, n=problem.n):
            product = (a[..., None].astype(dtype) * b[..., None, :, :].astype(dtype)).sum(-2)
        else:
            product = jnp.matmul(a, b, precision=problem.precision, preferred_element_type=dtype)
        alpha, beta = (None if x is None else x[..., None, None] for x in (alpha, beta))
        total = affine.combine(product, c, alpha, beta)
        results = (problem.program.evaluate(total) if problem.program else total, total)
        return [x.astype(dtype) for x, dtype in zip(results, problem.result_dtypes, strict=False)]

    def add(self, problem: Addition, a: jax.Array, b: jax.Array, beta: jax.Array) -> jax.Array:
        return affine.combine(a.astype(beta.dtype), b, None, beta[..., None]).astype(problem.dtype)

    def rearrange(self, problem: Rearrangement, x: jax.Array) -> jax.Array:
        return problem.layout.pack(x, k_first=problem.k_first) if problem.layout else x.mT
