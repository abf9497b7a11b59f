"""From checked arguments to the product primitive: the one road that every public product takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._api.activation import activated
from jaxgemm._api.packed import Packed
from jaxgemm._core import checks
from jaxgemm._core.layout import Packing
from jaxgemm._core.problem import FLOAT_TYPES
from jaxgemm._dispatch.coverage import kernel_precision
from jaxgemm._dispatch.plans import Request
from jaxgemm._ir.nodes import Scope
from jaxgemm._ir.scope import enter
from jaxgemm._ops import matmul_rules
from jaxgemm._ops.labels import Labels
from jaxgemm._ops.matmul import Affine, Gemm
from jaxgemm._ops.matricize import Factor


@dataclass(frozen=True)
class Labelled:
    """An array, packed or not, with a label for each axis."""

    data: jax.Array
    labels: Labels
    packing: Packing | None = None
    embed: Callable[[], jax.Array] | None = None  # gives `data` in a form that a device can keep a copy of

    @classmethod
    def of(cls, x: jax.Array | Packed, labels: Sequence[int]) -> "Labelled":
        if not isinstance(x, Packed):
            return cls(x, tuple(labels))
        if x._packing and not x._transposed:
            labels = (*labels[:-2], labels[-1], labels[-2])
        return cls(x._leaf(), tuple(labels), x._packing, x._embedding())

    def drop(self, labels: Sequence[int]) -> "Labelled":
        """Without these axes of size 1: an operand is shared along an axis by not having it."""
        axes = [axis for axis, label in enumerate(self.labels) if label in labels]
        kept = tuple(label for label in self.labels if label not in labels)
        return Labelled(lax.squeeze(self.data, axes), kept, self.packing) if axes else self


def broadcasting(x: jax.Array, out: Labels) -> Labelled:
    """`x` labelled so that it broadcasts against `out`."""
    labels = out[len(out) - x.ndim :]
    return Labelled(x, labels).drop([label for label, size in zip(labels, x.shape, strict=True) if size == 1])


def multiply(
    a: Labelled,
    b: Labelled,
    out: Labels,
    types: checks.Types,
    precision: Any,
    request: Request,
    *,
    c: Labelled | None = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    activation: checks.ActivationLike = None,
    weak_type: bool = False,
    wanted: Any = None,
) -> jax.Array:
    """`wanted` is the sharding that the caller will give the result."""
    alpha, beta = checks.scalar("alpha", alpha, types.acc), checks.scalar("beta", beta, types.acc)
    if checks.is_statically(beta, 0):
        c = None
    if c and (c.data.dtype not in FLOAT_TYPES or c.data.dtype.itemsize > types.acc.itemsize):
        c = replace(c, data=c.data.astype(types.acc))
    given = [
        *(replace(x, data=_converted(x.data, types.operands)) for x in (a, b)),
        c,
        None if checks.is_statically(alpha, 1) else Labelled(alpha, ()),
        None if c is None or checks.is_statically(beta, 1) else Labelled(beta, ()),
    ]
    # The cotangent of a wider result may not fit f16's range. It always fits bf16's.
    outgrows = types.operands == np.float16 and types.out != np.float16
    op = Gemm(
        a=Factor(a.labels, a.packing),
        b=Factor(b.labels, b.packing),
        after=Affine._make(x and x.labels for x in given[2:]),
        out=out,
        out_dtype=types.out,
        cotangent_dtype=types.acc if outgrows else types.operands,
        request=request,
        precision=kernel_precision(precision),
        f16_accumulation=types.f16_accumulation,
        weak_type=weak_type,
    )

    def launch(*operands: Any) -> jax.Array:
        if activation is None:
            return matmul_rules.bind(op, *operands, wanted=wanted)
        return activated(op, types.acc, activation, operands)

    lhs, rhs, *others = (x.data for x in given if x)
    if (embed := b.embed) and rhs is b.data:
        return enter(Scope(), lambda lhs, *others: [launch(lhs, embed(), *others)], (lhs, *others))[0]
    return launch(lhs, rhs, *others)


def _converted(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return x if x.dtype == dtype else jnp.astype(x, dtype)
