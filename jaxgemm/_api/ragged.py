"""`ragged_dot`, which stands in for lax's."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._api.packed import Packed, as_array, holds_quantized, is_stand_in
from jaxgemm._api.quantized import Quantized
from jaxgemm._core import checks
from jaxgemm._core.problem import F16
from jaxgemm._dispatch import planner
from jaxgemm._dispatch.coverage import beyond_grouped_kernels, kernel_precision
from jaxgemm._dispatch.plans import Request
from jaxgemm._ir.nodes import Scope
from jaxgemm._ir.scope import enter
from jaxgemm._ops import grouped, sharding
from jaxgemm._ops.grouped import GroupedGemm
from jaxgemm._ops.labels import GROUP, ROWS, K, N
from jaxgemm._ops.matricize import Factor


def ragged_dot(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Packed | Quantized,
    group_sizes: ArrayLike,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    *,
    backend: str | None = None,
) -> jax.Array:
    """As `lax.ragged_dot`: the rows of `(m, k)`, in groups, each by its own matrix of `(groups, k, n)`.

    Rows after the last group give zeros. A negative size counts as 0, and the groups end with the rows.
    """
    request, sizes = Request.parse(backend), checks.array("group_sizes", group_sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must be integers, not {sizes.dtype}.")
    options = {"precision": precision, "preferred_element_type": preferred_element_type}
    options |= {"group_offset": group_offset, "out_sharding": out_sharding}
    if not (is_stand_in(lhs) or is_stand_in(rhs)):
        return _ragged_dot(lhs, rhs, sizes, options, request)
    request.check_device()
    request = replace(request, quantized=holds_quantized(rhs))

    def on_stand_ins() -> list[jax.Array]:
        return [_ragged_dot(as_array(lhs), as_array(rhs), sizes, options, request)]

    return enter(Scope(), on_stand_ins, ())[0]


def _ragged_dot(lhs: Any, rhs: Any, sizes: jax.Array, options: dict[str, Any], request: Request) -> jax.Array:
    precision, preferred = options["precision"], options["preferred_element_type"]
    lhs, rhs = checks.array("lhs", lhs), checks.array("rhs", rhs)
    if (lhs.ndim, rhs.ndim) != (2, 3) or (*sizes.shape, lhs.shape[1]) != rhs.shape[:2]:
        raise ValueError(
            "ragged_dot takes lhs (m, k), rhs (groups, k, n) and group_sizes (groups,), "
            f"not {lhs.shape}, {rhs.shape} and {sizes.shape}. Use jax.vmap for a batch."
        )
    with jax.numpy_dtype_promotion("standard"):  # lax takes mixed types whatever that setting is
        out_dtype = checks.canonical(checks.result_type(lhs, rhs) if preferred is None else preferred)
        if why := beyond_grouped_kernels(lhs, rhs, out_dtype, options):
            planner.plan_without_kernel(why, request)
            return lax.ragged_dot(lhs, rhs, sizes, **options)
        types = checks.dot_types(lhs, rhs, out_dtype)
    outgrows = types.operands == F16 and types.out != F16  # the cotangent may not fit f16's range
    op = GroupedGemm(
        a=Factor((ROWS, K)),
        b=Factor((GROUP, K, N)),
        out=(ROWS, N),
        groups=sizes.shape[0],
        out_dtype=types.out,
        cotangent_dtype=types.acc if outgrows else types.operands,
        request=request,
        precision=kernel_precision(precision),
    )
    a, b = (x if x.dtype == types.operands else x.astype(types.operands) for x in (lhs, rhs))
    return sharding.as_asked(grouped.bind(op, a, b, sizes), options["out_sharding"])
