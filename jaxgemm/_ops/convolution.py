"""A convolution: its sizes and cost, and its meaning as windows of an image and a product or a sum."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jaxgemm._core.problem import F32, HALF_TYPES
from jaxgemm._dispatch.plans import Plan


def _windows_shape(x: Any, *, sizes: Any, strides: Any, dilation: Any, padding: Any) -> Any:
    sides = zip(x.shape[1:-1], padding, sizes, strides, dilation, strict=True)
    counts = (
        (side + sum(ends) - (size - 1) * gap - 1) // stride + 1 for side, ends, size, stride, gap in sides
    )
    return x.update(shape=(x.shape[0], *counts, *sizes, x.shape[-1]))


# From (image, *places, channel) to (image, *windows, *taps, channel). Only a backend's own pass can run it.
windows_p = Primitive("jaxgemm_windows")
windows_p.def_abstract_eval(_windows_shape)


@dataclass(frozen=True)
class Convolution:
    """A `lax.conv_general_dilated`, with the avals of its image, filters and result."""

    image: Any
    filters: Any
    out: Any
    params: dict[str, Any]

    @classmethod
    def of(cls, eqn: Any) -> "Convolution":
        return cls(*(x.aval for x in (*eqn.invars, *eqn.outvars)), params=eqn.params)  # type: ignore[misc]

    @property
    def groups(self) -> int:
        return self.params["feature_group_count"] * self.params["batch_group_count"]

    @property
    def flops(self) -> int:
        w_axes = self.params["dimension_numbers"].rhs_spec
        return 2 * self.out.size * math.prod(self.filters.shape[i] for i in w_axes[1:])

    @property
    def beyond_kernels(self) -> str | None:
        avals = self.image, self.filters, self.out
        if any(x.dtype not in (F32, *HALF_TYPES) for x in avals):
            return f"a convolution of {self.image.dtype} giving {self.out.dtype}"
        return "an empty convolution" if any(x.size == 0 for x in avals) else None

    def describing(self, plan: Plan) -> Plan:
        (x_axes, w_axes, out_axes), x = self.params["dimension_numbers"], self.image
        pairs = (x, x_axes), (self.filters, w_axes)
        places, taps = ("x".join(str(y.shape[i]) for i in axes[2:]) for y, axes in pairs)
        channels = f"{x.shape[x_axes[1]]} to {self.out.shape[out_axes[1]]}"
        channels += f" in {self.groups} groups" * (self.groups > 1)
        summary = f"conv {x.shape[x_axes[0]]} x {places} by {taps}, {channels} {x.dtype}"
        return replace(plan, product=summary, _flops=self.flops)

    def on_windows(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """With channels last. Transposes cost nothing in a region, so neighbouring layers' cancel."""
        params, out, groups = self.params, self.out, self.groups
        x_axes, w_axes, out_axes = params["dimension_numbers"]
        x, w = x.transpose(x_axes[0], *x_axes[2:], x_axes[1]), w.transpose(*w_axes[2:], w_axes[1], w_axes[0])
        if params["batch_group_count"] > 1:
            x = jnp.moveaxis(x.reshape(groups, -1, *x.shape[1:]), 0, -2)
            x = x.reshape(*x.shape[:-2], -1)
        *sizes, channels, _ = w.shape
        is_depthwise, rank = groups > 1 and channels == 1, len(sizes)

        # A product reads an image that is padded in memory, so that its loop has no condition.
        none, given = ((0, 0),) * rank, tuple((int(low), int(high)) for low, high in params["padding"])
        stored, skipped = (none, given) if is_depthwise else (given, none)
        padding = [(*ends, gap - 1) for ends, gap in zip(stored, params["lhs_dilation"], strict=True)]
        if any(map(any, padding)):
            x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
        strides, dilation = (tuple(map(int, params[name])) for name in ("window_strides", "rhs_dilation"))
        x = windows_p.bind(x, sizes=tuple(sizes), strides=strides, dilation=dilation, padding=skipped)
        places = x.shape[: 1 + rank]

        if is_depthwise:
            terms = x.astype(F32)[..., None] * w.astype(F32).reshape(*(1 for _ in places), *sizes, groups, -1)
            y = lax.reduce_sum(terms, range(1 + rank, 1 + 2 * rank)).astype(out.dtype)
        else:
            x = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, channels), -2, 0).reshape(groups, *places, -1)
            w = jnp.moveaxis(w.reshape(x.shape[-1], groups, -1), 1, 0)
            numbers = ((x.ndim - 1,), (1,)), ((0,), (0,))
            y = jnp.moveaxis(lax.dot_general(x, w, numbers, params["precision"], out.dtype), 0, -2)
        # Now (image, *places, group, channel). An epilogue can follow a transpose only before axes merge.
        own = {out_axes[0]: [0], out_axes[1]: [1 + rank, 2 + rank]} | {
            to: [1 + i] for i, to in enumerate(out_axes[2:])
        }
        return y.transpose([axis for to in sorted(own) for axis in own[to]]).reshape(out.shape)
