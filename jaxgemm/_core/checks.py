"""Converts what users pass into canonical values, or says what is wrong with it."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._core.blocks import Shape
from jaxgemm._core.layout import Layout
from jaxgemm._core.problem import F64, FLOAT_TYPES, accumulator_type

Function = Callable[[jax.Array], jax.Array]
ActivationLike = str | Function | None

# The functions of `jax.nn` that take one array and keep its shape.
ACTIVATION_NAMES = tuple(
    name
    for name in (
        *("celu", "elu", "gelu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh", "identity"),
        *("leaky_relu", "log1mexp", "log_sigmoid", "log_softmax", "mish", "relu", "relu6", "selu"),
        *("sigmoid", "silu", "soft_sign", "softmax", "softplus", "sparse_plus", "sparse_sigmoid"),
        *("squareplus", "standardize", "swish", "tanh"),
    )
    if hasattr(jax.nn, name)
)
_MAX_BLOCK = 4096
_MAX_GROUP = 65536


def array(name: str, x: Any, min_rank: int = 0) -> jax.Array:
    if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex) and not hasattr(
        x, "__jax_array__"
    ):
        raise TypeError(
            f"{name} must be a JAX or NumPy array, not {type(x).__name__}. Use jnp.asarray({name})."
        )
    x = x if isinstance(x, jax.Array) else jnp.asarray(x)
    if x.ndim < min_rank:
        raise ValueError(f"{name} must have at least {min_rank} axes, but has shape {x.shape}.")
    return x


def is_mapped_within_matrix(x: Any) -> bool:
    """Whether `vmap` has taken one of an array's last two axes, and one of the same size has its place."""
    axis = getattr(x, "batch_dim", None) if isinstance(x, jax.core.Tracer) else None
    return isinstance(axis, int) and axis > x.ndim - 2 and x.shape[-2:] == x.val.shape[-2:]


def real(name: str, x: Any) -> jax.Array:
    x = array(name, x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, but has type {x.dtype}.")
    return x


def scalar(name: str, x: ArrayLike, dtype: np.dtype) -> Any:
    """A scalar of `dtype`. One that was given as a Python or NumPy number stays on the host."""
    if isinstance(x, int | float | np.integer | np.floating):
        return np.asarray(x, dtype)
    x = real(name, x)
    if x.ndim:
        raise ValueError(f"{name} must be a scalar, but has shape {x.shape}.")
    return x.astype(dtype)


def is_statically(x: Any, value: float) -> bool:
    return isinstance(x, np.ndarray) and bool(x == value)


def canonical(dtype: DTypeLike) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))


def result_type(*operands: Any) -> np.dtype:
    """`jnp.result_type`, which also takes packed weights, and integers of under 8 bits beside floats."""
    floats = [x for x in operands if jnp.issubdtype(x.dtype, jnp.floating)]
    promoted = [x for x in operands if jax.dtypes.itemsize_bits(x.dtype) >= 8] if floats else operands
    return jnp.result_type(*(x if isinstance(x, jax.Array) else x.dtype for x in promoted or operands))


def float_type(what: str, dtype: DTypeLike) -> np.dtype:
    dtype = canonical(dtype)
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"{what} must be float32, float16, bfloat16 or float64, not {dtype}.")
    return dtype


class Types(NamedTuple):
    operands: np.dtype
    acc: np.dtype
    out: np.dtype
    f16_accumulation: bool


def gemm_types(a: Any, b: Any, acc_dtype: DTypeLike | None, out_dtype: DTypeLike | None) -> Types:
    given = float_type(f"The common type of a ({a.dtype}) and b ({b.dtype})", result_type(a, b))
    out = given if out_dtype is None else float_type("out_dtype", out_dtype)
    asked = accumulator_type(given) if acc_dtype is None else float_type("acc_dtype", acc_dtype)
    f16_accumulation = asked == given == np.float16
    if asked not in (accumulator_type(given), F64) and not f16_accumulation:
        raise ValueError(
            f"acc_dtype={asked} cannot sum {given} operands. "
            f"Leave it out for {accumulator_type(given)}; float16 is for float16 operands only."
        )
    acc = accumulator_type(given, out, asked)
    if acc == F64 or (out != given and not all(_holds(given, x.dtype) for x in (a, b))):
        return Types(acc, acc, out, False)  # integers meet a wider result unrounded, as in `jnp.matmul`
    return Types(given, acc, out, f16_accumulation)


def dot_types(a: Any, b: Any, out_dtype: np.dtype) -> Types:
    """JAX casts unlike operands to the result's type. A narrower one serves if that changes no value."""
    if a.dtype != b.dtype:
        own = [x.dtype for x in (a, b) if x.dtype in FLOAT_TYPES and _holds(out_dtype, x.dtype)]
        exact = (x for x in own if _holds(x, a.dtype) and _holds(x, b.dtype))
        a = b = jax.ShapeDtypeStruct((), next(exact, out_dtype))
    return gemm_types(a, b, None, out_dtype)


def _holds(dtype: np.dtype, other: np.dtype) -> bool:
    """Whether a float type has every value of the other."""
    info = jnp.finfo(dtype)
    if jnp.issubdtype(other, jnp.floating):
        return jnp.finfo(other).nmant <= info.nmant and jnp.finfo(other).nexp <= info.nexp
    return other == np.bool_ or jax.dtypes.itemsize_bits(other) <= info.nmant + 1


def product_shape(a: Shape, b: Shape, transpose_a: bool = False, transpose_b: bool = False) -> Shape:
    m, a_k = (a[-1], a[-2]) if transpose_a else a[-2:]
    b_k, n = (b[-1], b[-2]) if transpose_b else b[-2:]
    given = f"a {a} and b {b}"
    if a_k != b_k:
        flags = f"transpose_a={bool(transpose_a)}, transpose_b={bool(transpose_b)}"
        raise ValueError(f"Cannot multiply {given} with {flags}: k is {a_k} in a but {b_k} in b.")
    try:
        return (*jnp.broadcast_shapes(a[:-2], b[:-2]), m, n)
    except ValueError:
        raise ValueError(f"The batch axes of {given} do not broadcast.") from None


def addend(c: Any, shape: Shape) -> jax.Array:
    c = real("c", c)
    if c.ndim > len(shape) or any(
        size not in (1, full) for size, full in zip(c.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"c has shape {c.shape}, which does not broadcast to the result's {shape}.")
    return c


def activation_function(activation: str | Function) -> Function:
    if isinstance(activation, str):
        if activation not in ACTIVATION_NAMES:
            raise ValueError(
                f"Unknown activation {activation!r}. Pass a callable or one of {', '.join(ACTIVATION_NAMES)}."
            )
        return getattr(jax.nn, activation)
    if not callable(activation):
        raise TypeError(
            f"activation must be None, the name of a jax.nn function or a callable, not {activation!r}."
        )
    return activation


def summands(a: Any, b: Any) -> tuple[jax.Array, jax.Array]:
    a, b = array("a", a), array("b", b)
    if a.shape != b.shape:
        raise ValueError(f"matrix_add needs equal shapes, but a is {a.shape} and b is {b.shape}.")
    dtype = float_type(f"The common type of a ({a.dtype}) and b ({b.dtype})", result_type(a, b))
    return a.astype(dtype), b.astype(dtype)


def integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if number < least or (most is not None and number > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {allowed}, not {number}.")
    return number


def lhs_layout(m0: int, k0: int, v0: int, transpose: bool, interleave: bool) -> Layout:
    m0, k0 = integer("m0", m0, 1, _MAX_BLOCK), integer("k0", k0, 1, _MAX_BLOCK)
    return Layout.lhs(m0, k0, integer("v0", v0, 1, _MAX_GROUP), transpose, interleave)


def rhs_layout(n0: int, k0: int, h0: int, transpose: bool, interleave: bool) -> Layout:
    n0, k0 = integer("n0", n0, 1, _MAX_BLOCK), integer("k0", k0, 1, _MAX_BLOCK)
    return Layout.rhs(n0, k0, integer("h0", h0, 1, _MAX_GROUP), transpose, interleave)


def layout_1xw(w: int | None, dtype: np.dtype) -> Layout:
    return Layout(16 // dtype.itemsize if w is None else integer("w", w, 1, _MAX_BLOCK), 1)


LAYOUT_4X4 = Layout(4, 1)


def reshaped_operand(
    name: str, x: Any, layout: Layout | None, lines: int, k: int, k_first: bool
) -> jax.Array:
    """An operand of `gemm_reshaped`, which is a plain matrix if its kernel does not pack it."""
    x = array(name, x, 2)
    expected = layout.packed_shape(lines, k) if layout else (k, lines) if k_first else (lines, k)
    if x.shape[-2:] != expected:
        sizes = f"{'n' if k_first else 'm'}={lines} and k={k}"
        state = "reshaped" if layout else "not reshaped"
        raise ValueError(
            f"{name} has shape {x.shape}, but with {sizes} "
            f"this config needs it {state}, ending in {expected}."
        )
    return x
