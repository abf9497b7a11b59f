"""What a backend is asked to compute: static, hashable, and free of anything JAX traces.

Every `*_batch` shape has the rank of `batch`, with 1 on the axes along which that operand is shared.
No size is 0: empty problems are settled before a backend sees them.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core.layout import Layout
from jaxgemm._core.origin import Origin
from jaxgemm._core.program import Program

Shape = tuple[int, ...]
FLOAT_TYPES = tuple(np.dtype(dtype) for dtype in (jnp.float32, jnp.float16, jnp.bfloat16, jnp.float64))


def accumulator_type(*dtypes: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


@dataclass(frozen=True, kw_only=True)
class Product:
    """`program(alpha * a @ b + beta * c)`, of shape `(*batch, m, n)`."""

    m: int
    n: int
    k: int
    dtype: np.dtype  # of both a and b
    out_dtype: np.dtype
    batch: Shape = ()
    a_batch: Shape = ()
    b_batch: Shape = ()
    transpose_a: bool = False  # a is stored (k, m)
    transpose_b: bool = False  # b is stored (n, k)
    a_layout: Layout | None = None  # a is stored packed, and `transpose_a` is False
    b_layout: Layout | None = None
    c_shape: Shape | None = None  # (*batch or 1, m or 1, n or 1); None: there is no c
    c_dtype: np.dtype | None = None  # one of FLOAT_TYPES
    alpha_batch: Shape | None = None  # None: alpha is 1
    beta_batch: Shape | None = None  # None: beta is 1
    program: Program | None = None
    preactivation_dtype: np.dtype | None = None  # if set, the program's input is a second result
    precision: jax.lax.Precision = jax.lax.Precision.DEFAULT
    half_sums: bool = False  # f16 operands may be summed in f16
    in_place: bool = False  # an operand is prepacked weights read as a plain matrix: do not pack it again
    b_origin: Origin | None = None  # b has the bytes of this array, which the device may hold already

    @property
    def acc_dtype(self) -> np.dtype:
        """The type of alpha, beta and the epilogue, and of the sums unless `half_sums` is taken up."""
        return accumulator_type(self.dtype, self.out_dtype)

    @property
    def batch_size(self) -> int:
        return math.prod(self.batch)

    @property
    def flops(self) -> int:
        return 2 * self.batch_size * self.m * self.n * self.k

    @property
    def summary(self) -> str:
        """`batch x MxNxK dtype`, and whether a and b are stored normally, transposed or packed."""
        batch = f"{self.batch_size} x " if self.batch_size > 1 else ""
        a = "P" if self.a_layout else "T" if self.transpose_a else "N"
        b = "P" if self.b_layout else "T" if self.transpose_b else "N"
        return f"{batch}{self.m}x{self.n}x{self.k} {self.dtype} {a}{b}"

    @property
    def result_dtypes(self) -> tuple[np.dtype, ...]:
        extra = () if self.preactivation_dtype is None else (self.preactivation_dtype,)
        return (self.out_dtype, *extra)

    @property
    def a_shape(self) -> Shape:
        if self.a_layout:
            return (*self.a_batch, *self.a_layout.packed_shape(self.m, self.k))
        return (*self.a_batch, *((self.k, self.m) if self.transpose_a else (self.m, self.k)))

    @property
    def b_shape(self) -> Shape:
        if self.b_layout:
            return (*self.b_batch, *self.b_layout.packed_shape(self.n, self.k))
        return (*self.b_batch, *((self.n, self.k) if self.transpose_b else (self.k, self.n)))

    @property
    def out_shape(self) -> Shape:
        return (*self.batch, self.m, self.n)


class Operands(NamedTuple):
    """The arrays of a `Product`, in its shapes. Where beta is 0, c must not reach the result."""

    a: jax.Array
    b: jax.Array
    c: jax.Array | None = None
    alpha: jax.Array | None = None
    beta: jax.Array | None = None


@dataclass(frozen=True, kw_only=True)
class Addition:
    """`a + beta * b` on `(*a_batch, size)` and `(*b_batch, size)`, evaluated in the accumulator's type.

    beta has shape `beta_batch` and the accumulator's type. Where it is 0, b must not reach the result.
    """

    size: int
    dtype: np.dtype
    batch: Shape = ()
    a_batch: Shape = ()
    b_batch: Shape = ()
    beta_batch: Shape = ()


@dataclass(frozen=True, kw_only=True)
class Rearrangement:
    """`(batch, rows, cols)` moved bit for bit: packed into `layout`, or transposed if there is none.

    `dtype` is an unsigned integer type of 1, 2, 4 or 8 bytes.
    """

    batch: int
    rows: int
    cols: int
    dtype: np.dtype
    layout: Layout | None = None
    k_first: bool = False  # the rows run along the layout's k, as in B

    @property
    def out_shape(self) -> Shape:
        if self.layout is None:
            return self.batch, self.cols, self.rows
        lines, k = (self.cols, self.rows) if self.k_first else (self.rows, self.cols)
        return (self.batch, *self.layout.packed_shape(lines, k))


Problem = Product | Addition | Rearrangement
