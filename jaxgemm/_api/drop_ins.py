"""`matmul`, `dot_general` and `conv_general_dilated`, which stand in for JAX's own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._api.multiply import Labelled, multiply
from jaxgemm._api.packed import Packed, as_array, unpacked
from jaxgemm._api.products import label_matrices, on_factors
from jaxgemm._api.quantized import Quantized
from jaxgemm._core import checks
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._dispatch import planner
from jaxgemm._dispatch.coverage import beyond_kernels, multiplies_bytes
from jaxgemm._dispatch.plans import Request
from jaxgemm._ir.nodes import Scope
from jaxgemm._ir.scope import enter
from jaxgemm._jax import internals
from jaxgemm._ops import sharding
from jaxgemm._ops.labels import Labels
from jaxgemm._ops.matmul import label_dot


def matmul(
    a: ArrayLike | Packed | Quantized,
    b: ArrayLike | Packed | Quantized,
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    reduction_order: Any = None,
    backend: str | None = None,
) -> jax.Array:
    """As `jnp.matmul`. With `backend=None`, what the kernels do not cover, such as complex, goes to XLA."""
    options = _options(precision, preferred_element_type, out_sharding, reduction_order)
    return on_factors(
        functools.partial(_matmul, options=options), {"a": a, "b": b}, 1, Request.parse(backend)
    )


def _matmul(a: Any, b: Any, options: dict[str, Any], request: Request) -> jax.Array:
    checks.product_shape(a.shape if a.ndim > 1 else (1, *a.shape), b.shape if b.ndim > 1 else (*b.shape, 1))
    preferred = options["preferred_element_type"]
    out_dtype = checks.result_type(a, b) if preferred is None else preferred
    weak_type = preferred is None and all(getattr(x, "weak_type", False) for x in (a, b))
    labelled, out_dtype = label_matrices(a, b), checks.canonical(out_dtype)
    return _product(jnp.matmul, a, b, labelled, out_dtype, weak_type, options, request)


def dot_general(
    lhs: ArrayLike | Packed | Quantized,
    rhs: ArrayLike | Packed | Quantized,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    reduction_order: Any = None,
    backend: str | None = None,
) -> jax.Array:
    """As `lax.dot_general`. With `backend=None`, what the kernels do not cover goes to XLA."""
    options = _options(precision, preferred_element_type, out_sharding, reduction_order)
    product = functools.partial(_dot_general, dimension_numbers=dimension_numbers, options=options)
    return on_factors(product, {"lhs": lhs, "rhs": rhs}, 0, Request.parse(backend))


def _dot_general(
    lhs: Any, rhs: Any, dimension_numbers: Any, options: dict[str, Any], request: Request
) -> jax.Array:
    numbers = tuple(
        tuple(tuple(np.atleast_1d(axes).astype(int).tolist()) for axes in pair) for pair in dimension_numbers
    )
    preferred = options["preferred_element_type"]
    preferred = None if preferred is None else checks.canonical(preferred)
    types = ((x.shape, x.dtype, getattr(x, "weak_type", False)) for x in (lhs, rhs))
    result = _dot_result(*types, numbers, preferred)
    on_xla = functools.partial(lax.dot_general, dimension_numbers=dimension_numbers)
    *labels, out = label_dot(lhs.ndim, rhs.ndim, numbers)
    labelled = Labelled.of(lhs, labels[0]), Labelled.of(rhs, labels[1]), out
    with jax.numpy_dtype_promotion("standard"):  # lax takes mixed types whatever that setting is
        return _product(on_xla, lhs, rhs, labelled, result.dtype, result.weak_type, options, request)


def conv_general_dilated(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Packed | Quantized,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    *,
    backend: str | None = None,
) -> jax.Array:
    """As `lax.conv_general_dilated`."""
    request = Request.parse(backend)
    request.check_device()
    geometry = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    options = feature_group_count, batch_group_count, precision, preferred_element_type, out_sharding

    def convolution() -> list[jax.Array]:
        x, w = (checks.array(name, as_array(x), 2) for name, x in (("lhs", lhs), ("rhs", rhs)))
        return [lax.conv_general_dilated(x, w, *geometry, *options)]

    return enter(Scope(request), convolution, ())[0]


def _options(precision: Any, preferred: Any, out_sharding: Any, reduction_order: Any) -> dict[str, Any]:
    options = {"precision": precision, "preferred_element_type": preferred, "out_sharding": out_sharding}
    if reduction_order is None:
        return options
    if not internals.HAS_REDUCTION_ORDER:
        raise UnsupportedError(
            f"No backend honours reduction_order on JAX {jax.__version__}. A newer JAX's XLA does."
        )
    return options | {"reduction_order": reduction_order}


@functools.lru_cache(maxsize=256)
def _dot_result(lhs: Any, rhs: Any, numbers: Any, preferred: np.dtype | None) -> Any:
    """Has JAX check the dimension numbers and name the result's type."""
    operands = (jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in (lhs, rhs))
    return jax.eval_shape(lambda a, b: lax.dot_general(a, b, numbers, None, preferred), *operands)


def _product(
    on_xla: Callable[..., jax.Array],
    a: jax.Array | Packed,
    b: jax.Array | Packed,
    labelled: tuple[Labelled, Labelled, Labels],
    out_dtype: np.dtype,
    weak_type: bool,
    options: dict[str, Any],
    request: Request,
) -> jax.Array:
    if why := beyond_kernels(a, b, out_dtype, options):
        planner.plan_without_kernel(why, request)
        return on_xla(unpacked(a), unpacked(b), **options)
    if multiplies_bytes(a.dtype, b.dtype, out_dtype):  # JAX's own product has the rules for these types
        return enter(Scope(request), lambda a, b: [on_xla(a, b, **options)], (a, b))[0]
    wanted = sharding.named(options["out_sharding"])
    types = checks.dot_types(a, b, out_dtype)
    result = multiply(*labelled, types, options["precision"], request, weak_type=weak_type, wanted=wanted)
    return sharding.as_asked(result, wanted)
