"""`gemm` and `gemm_reshaped`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm import reference
from jaxgemm._api.multiply import Labelled, broadcasting, multiply
from jaxgemm._api.packed import Packed, as_array, holds_quantized, unpacked
from jaxgemm._api.quantized import Quantized
from jaxgemm._core import checks
from jaxgemm._core.backend import Config
from jaxgemm._core.checks import ActivationLike
from jaxgemm._core.layout import Packing
from jaxgemm._core.opencl_config import OpenCLConfig, lhs_layout, rhs_layout
from jaxgemm._dispatch import planner, registry
from jaxgemm._dispatch.coverage import beyond_kernels
from jaxgemm._dispatch.plans import Request
from jaxgemm._ir.nodes import Scope
from jaxgemm._ir.scope import enter
from jaxgemm._ops.labels import Labels


def gemm(
    a: ArrayLike | Quantized,
    b: ArrayLike | Packed | Quantized,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: ActivationLike = None,
    precision: Any = None,
    acc_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    backend: str | None = None,
    config: Config | None = None,
) -> jax.Array:
    """`activation(alpha * op(a) @ op(b) + beta * c)`, evaluated in the accumulator's type and rounded once.

    Args:
        a: `(..., m, k)`, or `(..., k, m)` with `transpose_a`.
        b: `(..., k, n)`, or `(..., n, k)` with `transpose_b`; may be `Packed`. Batch axes broadcast.
            Either may be `Quantized`.
        c: broadcasts to the result: `(n,)` is a bias. With beta = 0 it cannot reach the result.
        alpha, beta: Python or traced scalars.
        activation: the name of a `jax.nn` function, or a JAX callable that keeps the shape. An elementwise
            one is fused into the kernel, with the arrays that it closes over.
        precision: as in `jnp.matmul`.
        acc_dtype: `float16` permits f16 operands to be summed in f16. By default 16-bit types sum in f32.
        out_dtype: by default `jnp.result_type(a, b)`.
        backend: `"pallas"`, `"opencl"`, `"xla"`, or None for the fastest known.
        config: an `OpenCLConfig`, or a config from `explain` or `tune`, for the forward product.

    Returns:
        `(..., m, n)`.

    Raises:
        UnsupportedError: if the named backend cannot do this here.
    """
    product = functools.partial(
        _gemm,
        c=c,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        precision=precision,
        acc_dtype=acc_dtype,
        out_dtype=out_dtype,
        alpha=alpha,
        beta=beta,
        activation=activation,
    )
    return on_factors(product, {"a": a, "b": b}, 2, Request.parse(backend, config))


def gemm_reshaped(
    lhs: ArrayLike,
    rhs: ArrayLike,
    c: ArrayLike | None = None,
    *,
    m: int,
    n: int,
    k: int,
    config: OpenCLConfig,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    activation: ActivationLike = None,
    acc_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`gemm` of an `(m, k)` and a `(k, n)` matrix that are already in the layouts of `config`.

    The kernel `"reshaped"` takes the results of `reshape_lhs` and `reshape_rhs`; `"reshaped_rhs"` takes a
    plain `lhs`, and `"native"` two plain operands. Backends other than OpenCL unpack them first.
    """
    if not isinstance(config, OpenCLConfig):
        raise TypeError(f"config must be the OpenCLConfig that describes the layouts, not {config!r}.")
    own = registry.taking(config).name
    backend = own if backend is None and registry.is_present(own) else backend
    request = Request.parse(backend, config if backend == own else None)
    m, n, k = (checks.integer(name, size, 0) for name, size in (("m", m), ("n", n), ("k", k)))
    a_layout, b_layout = lhs_layout(config), rhs_layout(config)
    lhs = checks.reshaped_operand("lhs", lhs, a_layout, m, k, k_first=False)
    rhs = checks.reshaped_operand("rhs", rhs, b_layout, n, k, k_first=True)
    return _gemm(
        _Reshaped(lhs, Packing(a_layout, m, k) if a_layout else None, True),
        _Reshaped(rhs, Packing(b_layout, n, k) if b_layout else None, False),
        c,
        request,
        acc_dtype=acc_dtype,
        out_dtype=out_dtype,
        alpha=alpha,
        beta=beta,
        activation=activation,
    )


class _Reshaped(Packed):
    """An operand of `gemm_reshaped`. Its caller knows the layout, so it has a derivative."""

    def _leaf(self) -> Any:
        return self._data


def on_factors(
    product: Callable[..., jax.Array], factors: dict[str, Any], min_rank: int, request: Request
) -> jax.Array:
    """`product` of two checked factors. Quantized ones are expanded in a scope, which then never does so."""

    def checked(name: str, x: Any) -> jax.Array | Packed:
        return x if isinstance(x, Packed) else checks.array(name, x, min_rank)

    if not any(map(holds_quantized, factors.values())):
        return product(*(checked(name, x) for name, x in factors.items()), request=request)
    request.check_device()

    def quantized_product() -> list[jax.Array]:
        a, b = (checked(name, as_array(x)) for name, x in factors.items())
        return [product(a, b, request=replace(request, quantized=True))]

    return enter(Scope(), quantized_product, ())[0]


def label_matrices(
    a: jax.Array | Packed, b: jax.Array | Packed, transpose_a: bool = False, transpose_b: bool = False
) -> tuple[Labelled, Labelled, Labels]:
    """The labels of `op(a) @ op(b)`, whose batch axes broadcast. A vector has only k."""
    rank = max(a.ndim, b.ndim, 2) - 2
    m, n, k = rank, rank + 1, rank + 2

    def batch_sizes(x: jax.Array | Packed) -> dict[int, int]:
        return dict(zip(range(rank - x.ndim + 2, rank), x.shape[:-2], strict=True))

    def labelled(x: jax.Array | Packed, other: jax.Array | Packed, matrix: Labels) -> Labelled:
        own, others = batch_sizes(x), batch_sizes(other)
        shared = [label for label, size in own.items() if size == 1 != others.get(label, 1)]
        return Labelled.of(x, (*own, *matrix) if x.ndim > 1 else (k,)).drop(shared)

    lhs = labelled(a, b, (k, m) if transpose_a else (m, k))
    rhs = labelled(b, a, (n, k) if transpose_b else (k, n))
    return lhs, rhs, tuple(label for label in range(k) if label in lhs.labels + rhs.labels)


def _gemm(
    a: jax.Array | Packed,
    b: jax.Array | Packed,
    c: ArrayLike | None,
    request: Request,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: Any = None,
    acc_dtype: DTypeLike | None,
    out_dtype: DTypeLike | None,
    **epilogue: Any,
) -> jax.Array:
    shape = checks.product_shape(a.shape, b.shape, transpose_a, transpose_b)
    types = checks.gemm_types(a, b, acc_dtype, out_dtype)
    if why := beyond_kernels(a, b, types.out, {"precision": precision}):
        planner.plan_without_kernel(why, request)
        flags = {"transpose_a": transpose_a, "transpose_b": transpose_b, "precision": precision}
        flags |= {"acc_dtype": acc_dtype, "out_dtype": out_dtype}
        return reference.gemm(unpacked(a), unpacked(b), c, **flags, **epilogue)
    lhs, rhs, out = label_matrices(a, b, transpose_a, transpose_b)
    addend = None if c is None else broadcasting(checks.addend(c, shape), out)
    return multiply(lhs, rhs, out, types, precision, request, c=addend, **epilogue)
