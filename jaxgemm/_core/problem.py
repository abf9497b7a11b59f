"""What a backend is asked to compute: static, hashable, and free of anything JAX traces.

An array's `batch` has the rank of its problem's, with 1 on the axes along which the array is shared.
No size is 0: empty problems are settled before a backend sees them.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxgemm._core.layout import Layout
from jaxgemm._core.program import Program
from jaxgemm._core.weights import Origin

Shape = tuple[int, ...]
FLOAT_TYPES = F32, F16, BF16, F64 = tuple(
    map(np.dtype, (jnp.float32, jnp.float16, jnp.bfloat16, jnp.float64))
)
HALF_TYPES = F16, BF16
BOOL = np.dtype(bool)
# What every kernel's epilogue can hold. Hopper sets these: it stages each matrix in shared memory.
MAX_INPUTS, MAX_MATRIX_INPUTS, MAX_RESULTS = 12, 3, 3


def accumulator_type(*dtypes: np.dtype) -> np.dtype:
    return F64 if F64 in dtypes else F32


class Major(enum.Enum):
    """Which side of a plain matrix is contiguous."""

    K = "k"  # a as (m, k), or b as (n, k)
    MN = "m or n"


@dataclass(frozen=True)
class Operand:
    """a or b: a stack of matrices whose lines, the rows of a or the columns of b, are k long."""

    dtype: np.dtype
    storage: Major | Layout
    batch: Shape = ()
    origin: Origin | None = None  # it is this very array, which the device may hold already

    @property
    def layout(self) -> Layout | None:
        return self.storage if isinstance(self.storage, Layout) else None

    @property
    def k_major(self) -> bool:
        return self.storage is Major.K

    def shape(self, lines: int, k: int) -> Shape:
        if self.layout:
            return (*self.batch, *self.layout.packed_shape(lines, k))
        return (*self.batch, *((lines, k) if self.k_major else (k, lines)))

    def as_lines(self, x: jax.Array, lines: int, k: int) -> jax.Array:
        """The stored array as `(*batch, lines, k)`."""
        return self.layout.unpack(x, lines, k, k_first=False) if self.layout else x if self.k_major else x.mT


class Input(NamedTuple):
    """An array that the epilogue reads."""

    shape: Shape  # (*batch, m or 1, n or 1)
    dtype: np.dtype  # one of FLOAT_TYPES, or bool

    @property
    def batch(self) -> Shape:
        return self.shape[:-2]

    @property
    def kind(self) -> Literal["scalar", "row", "column", "matrix"]:
        rows, cols = self.shape[-2:]
        return ("scalar" if cols == 1 else "row") if rows == 1 else ("column" if cols == 1 else "matrix")


@dataclass(frozen=True, kw_only=True)
class Product:
    """`program(a @ b, *inputs)`. Each result has the shape `(*batch, m, n)`."""

    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    result_dtypes: tuple[np.dtype, ...]
    batch: Shape = ()
    program: Program = field(default_factory=Program)
    inputs: tuple[Input, ...] = ()
    precision: jax.lax.Precision = jax.lax.Precision.DEFAULT
    half_sums: bool = False  # f16 operands may be summed in f16
    in_place: bool = False  # an operand is prepacked weights read as a plain matrix: do not pack it again

    @classmethod
    def plain(cls, m: int, n: int, k: int, dtype: DTypeLike) -> "Product":
        """`(m, k) @ (k, n)`."""
        dtype = np.dtype(dtype)
        a, b = Operand(dtype, Major.K), Operand(dtype, Major.MN)
        return cls(m=m, n=n, k=k, a=a, b=b, result_dtypes=(dtype,))

    def stored_as(self, a: Major | Layout | None = None, b: Major | Layout | None = None) -> "Product":
        a, b = a or self.a.storage, b or self.b.storage
        return replace(self, a=replace(self.a, storage=a), b=replace(self.b, storage=b))

    def unpacked(self) -> "Product":
        return self.stored_as(self.a.layout and Major.K, self.b.layout and Major.MN)

    def without_epilogue(self) -> "Product":
        return replace(self, program=Program(), inputs=(), result_dtypes=self.result_dtypes[:1])

    @property
    def dtype(self) -> np.dtype:
        """That in which a and b are multiplied."""
        return self.a.dtype

    @property
    def acc_dtype(self) -> np.dtype:
        """The type of the epilogue, and of the accumulator unless `half_sums` is taken up."""
        return accumulator_type(self.dtype, *self.result_dtypes)

    @property
    def transpose_a(self) -> bool:
        return self.a.storage is Major.MN

    @property
    def transpose_b(self) -> bool:
        return self.b.storage is Major.K

    @property
    def batch_size(self) -> int:
        return math.prod(self.batch)

    @property
    def flops(self) -> int:
        return 2 * self.batch_size * self.m * self.n * self.k

    @property
    def a_shape(self) -> Shape:
        return self.a.shape(self.m, self.k)

    @property
    def b_shape(self) -> Shape:
        return self.b.shape(self.n, self.k)

    @property
    def out_shape(self) -> Shape:
        return (*self.batch, self.m, self.n)

    @property
    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        """What a kernel is launched on: a, b and the inputs."""
        pairs = (self.a_shape, self.a.dtype), (self.b_shape, self.b.dtype), *self.inputs
        return [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in pairs]

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.out_shape, dtype) for dtype in self.result_dtypes]

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in (*self.arguments, *self.results))

    @property
    def has_addend(self) -> bool:
        """Whether the epilogue reads more than scalar factors, as a BLAS call with a bias or a c would."""
        affine = (self.program.steps[position].op for position in self.program.affine)
        return any(x.kind != "scalar" for x in self.inputs) or not {"add", "sub"}.isdisjoint(affine)

    @property
    def summary(self) -> str:
        """`batch x MxNxK dtype`, and whether a and b are stored normally, transposed or packed."""
        batch = f"{self.batch_size} x " if self.batch_size > 1 else ""
        a = "P" if self.a.layout else "T" if self.transpose_a else "N"
        b = "P" if self.b.layout else "T" if self.transpose_b else "N"
        return f"{batch}{self.m}x{self.n}x{self.k} {self.dtype} {a}{b}"

    def finish(self, accumulator: jax.Array, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        """The epilogue, in plain JAX."""
        results = self.program.evaluate(accumulator, inputs)
        return [x.astype(dtype) for x, dtype in zip(results, self.result_dtypes, strict=True)]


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

    @property
    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        a, b = (jax.ShapeDtypeStruct((*x, self.size), self.dtype) for x in (self.a_batch, self.b_batch))
        return [a, b, jax.ShapeDtypeStruct(self.beta_batch, accumulator_type(self.dtype))]

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((*self.batch, self.size), self.dtype)]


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
        return (self.batch, *self.layout.packed_shape(*self.lines_and_k))

    @property
    def lines_and_k(self) -> tuple[int, int]:
        return (self.cols, self.rows) if self.k_first else (self.rows, self.cols)

    @property
    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((self.batch, self.rows, self.cols), self.dtype)]

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.out_shape, self.dtype)]


Problem = Product | Addition | Rearrangement
