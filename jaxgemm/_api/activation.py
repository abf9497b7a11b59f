"""An activation, from what the user passed to what a kernel can fuse."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxgemm._core.program import COMPARISONS, Program
from jaxgemm._fusion.translate import NotFusable, flatten

Function = Callable[[jax.Array], jax.Array]
ActivationLike = str | Function | None

# The functions of `jax.nn` that take one array and keep its shape.
NAMES = tuple(
    name
    for name in (
        *("celu", "elu", "gelu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh", "identity"),
        *("leaky_relu", "log1mexp", "log_sigmoid", "log_softmax", "mish", "relu", "relu6", "selu"),
        *("sigmoid", "silu", "soft_sign", "softmax", "softplus", "sparse_plus", "sparse_sigmoid"),
        *("squareplus", "standardize", "swish", "tanh"),
    )
    if hasattr(jax.nn, name)
)


@dataclass(frozen=True)
class Activation:
    """Kernels run `program`. Derivatives come from `function`, which keeps any custom rules.

    Two activations can share a program and differ in their rules, so `function` counts in equality, and is
    dropped only where nothing will be differentiated again.
    """

    program: Program
    function: Function | None
    name: str = "activation"

    def __repr__(self) -> str:
        return self.name

    def values_only(self) -> "Activation":
        return Activation(self.program, None)

    def batched(self, **vmap_options: Any) -> "Activation":
        assert self.function is not None
        return replace(self, function=jax.vmap(self.function, **vmap_options))

    @functools.cached_property
    def is_smooth_away_from_zero(self) -> bool:
        """Whether rounding the input, which keeps its sign, cannot move it across a kink."""
        steps = self.program.steps

        def is_input_or_zero(position: int) -> bool:
            return position == 0 or (steps[position].op == "constant" and steps[position].value == 0)

        return all(
            step.op not in {"floor", "ceil", "round"} and all(map(is_input_or_zero, step.args))
            for step in steps
            if step.op in COMPARISONS | {"max", "min", "abs", "floor", "ceil", "round"}
        )


@dataclass(frozen=True)
class Unfused:
    """An activation that has to run after the kernel."""

    function: Function
    reason: str


def resolve(activation: str | Function) -> Function:
    if isinstance(activation, str):
        if activation not in NAMES:
            raise ValueError(
                f"Unknown activation {activation!r}. Pass a callable or one of: {', '.join(NAMES)}."
            )
        return getattr(jax.nn, activation)
    if not callable(activation):
        raise TypeError(
            f"activation must be None, the name of a jax.nn function or a callable, not {activation!r}."
        )
    return activation


def trace(activation: str | Function, aval: Any) -> Activation | Unfused:
    """Calls the activation once, on a tracer of type `aval`."""
    if isinstance(activation, str):
        return _trace_named(activation, aval, jax.enable_x64.value, jax.sharding.get_abstract_mesh())
    return _trace(activation, aval)


@functools.lru_cache(maxsize=256)
def _trace_named(name: str, aval: Any, *settings: Any) -> Activation | Unfused:
    """A name's meaning cannot change, except with the `settings` that a jaxpr records."""
    return _trace(name, aval)


def _trace(activation: str | Function, aval: Any) -> Activation | Unfused:
    function = resolve(activation)
    name = activation if isinstance(activation, str) else getattr(activation, "__name__", "activation")

    # A fresh function each time, or JAX's trace cache would hide a change in what `function` closes over.
    def checked(x: jax.Array) -> jax.Array:
        y = function(x)
        if not isinstance(y, jax.Array):
            raise TypeError(f"The activation {name} must return one JAX array, but returned {y!r}.")
        if y.shape != x.shape:
            raise ValueError(f"The activation {name} must keep the shape {x.shape}, but gave {y.shape}.")
        if jnp.iscomplexobj(y):
            raise TypeError(f"The activation {name} must give real values, not {y.dtype}.")
        return y.astype(x.dtype)

    jaxpr = jax.make_jaxpr(checked)(aval)

    def traced(x: jax.Array) -> jax.Array:
        return jaxpr_as_fun(jaxpr)(x)[0]

    try:
        return Activation(flatten(jaxpr), traced, name)
    except NotFusable as why:
        return Unfused(traced, f"{name} runs after the kernel, not fused: {why}")
