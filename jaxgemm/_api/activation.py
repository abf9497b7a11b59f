"""`gemm`'s activation: plain JAX code after the product, in a scope that folds it into the kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxgemm._core import checks
from jaxgemm._core.checks import Function
from jaxgemm._core.problem import BF16, F32
from jaxgemm._core.program import COMPARISONS
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import ELEMENTWISE, IDENTITIES, RESHAPES
from jaxgemm._ir.nodes import Scope
from jaxgemm._ir.scope import enter
from jaxgemm._ops import matmul_rules
from jaxgemm._ops.matmul import Gemm

_KINKS = COMPARISONS | {"max", "min", "abs", "sign", "clamp"}
_JUMPS = frozenset({"floor", "ceil", "round"})


def activated(
    op: Gemm, acc_dtype: np.dtype, activation: str | Function, operands: Sequence[Any]
) -> jax.Array:
    checks.activation_function(activation)
    # A name's meaning cannot change, so its trace can be kept. A callable may close over anything.
    return (_with_named if isinstance(activation, str) else _activated)(op, acc_dtype, activation, *operands)


def _activated(op: Gemm, acc_dtype: np.dtype, activation: str | Function, *operands: Any) -> jax.Array:
    name = activation if isinstance(activation, str) else getattr(activation, "__name__", "activation")

    def checked(z: jax.Array) -> jax.Array:
        y = checks.activation_function(activation)(z)
        if not isinstance(y, jax.Array):
            raise TypeError(f"The activation {name} must return one JAX array, but returned {y!r}.")
        if y.shape != z.shape:
            raise ValueError(f"The activation {name} must keep the shape {z.shape}, but gave {y.shape}.")
        if jnp.iscomplexobj(y):
            raise TypeError(f"The activation {name} must give real values, not {y.dtype}.")
        return y.astype(z.dtype)

    def layer(*operands: Any) -> list[jax.Array]:
        z = matmul_rules.bind(replace(op, out_dtype=acc_dtype, activation=name), *operands)
        narrow = op.out_dtype == BF16 and acc_dtype == F32
        function = _with_bf16_derivative(checked, jax.typeof(z), op.cotangent_dtype) if narrow else checked
        return [function(z).astype(op.out_dtype)]

    return enter(Scope(activation=name), layer, operands)[0]


_with_named = jax.jit(_activated, static_argnums=(0, 1, 2), inline=True)


def _with_bf16_derivative(activation: Function, aval: Any, cotangent_dtype: np.dtype) -> Function:
    """The same function, but its backward pass reads z and writes z's cotangent in bf16.

    bf16 has f32's range, so that halves the traffic at the cost of a rounding that the result has anyway.
    """
    traced = jax.make_jaxpr(activation)(aval)
    graph = Graph(traced, Scope(marks_results=False))

    def function(z: jax.Array) -> jax.Array:
        return jaxpr_as_fun(traced)(z)[0]

    if traced.consts or not all(node.name in ELEMENTWISE | IDENTITIES | RESHAPES for node in graph.nodes):
        return function
    # Rounding keeps z's sign, so it cannot move z across a kink at 0. It could across any other.
    is_smooth = not any(
        node.name in _JUMPS
        or (node.name in _KINKS and not all(x in graph.inputs or x.scalar == 0 for x in node.inputs))
        for node in graph.nodes
    )
    wrapped: Any = jax.custom_jvp(function)

    @wrapped.defjvp
    def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        (z,), (dz,) = primals, tangents
        if cotangent_dtype == BF16:  # without the barrier, XLA writes the cotangent out in f32 too
            dz = lax.optimization_barrier(dz.astype(BF16)).astype(F32)
        y, _ = jax.vjp(function, z)  # not `function(z)`: a custom rule has its own forward part
        return y, jax.jvp(function, (z.astype(BF16).astype(F32) if is_smooth else z,), (dz,))[1]

    return wrapped
