"""An elementwise function as a flat list of scalar steps: the form in which kernels fuse it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# Every backend has all of these, with JAX's meaning: `max` and `min` pass NaN on, `round` ties to even.
OPERATIONS: Mapping[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": jnp.abs,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "pow": jnp.power,
    "exp": jnp.exp,
    "exp2": jnp.exp2,
    "expm1": jnp.expm1,
    "log": jnp.log,
    "log1p": jnp.log1p,
    "tanh": jnp.tanh,
    "logistic": lax.logistic,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "sqrt": jnp.sqrt,
    "rsqrt": lax.rsqrt,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "floor": jnp.floor,
    "ceil": jnp.ceil,
    "round": jnp.round,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "select": jnp.where,  # (predicate, if true, if false)
}
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
PREDICATES = COMPARISONS | {"and", "or", "not"}  # these give booleans; all others give floats


@dataclass(frozen=True)
class Step:
    """`op` is "input", "constant" or a key of OPERATIONS; `args` are positions of earlier steps."""

    op: str
    args: tuple[int, ...] = ()
    literal: str = ""  # a constant's `float.hex()`: as text, NaN equals itself and -0.0 is not 0.0

    @property
    def value(self) -> float:
        return float.fromhex(self.literal)


@dataclass(frozen=True)
class Program:
    """The first step is the input and the last is the result. Equal programs compute equal values."""

    steps: tuple[Step, ...]

    @classmethod
    def pruned(cls, steps: Sequence[Step], result: int) -> "Program":
        """The program of the step at position `result`, without the steps that it does not need."""
        needed = {0, result}
        for position in range(result, 0, -1):
            if position in needed:
                needed.update(steps[position].args)
        renumbered = {old: new for new, old in enumerate(sorted(needed))}
        kept = (steps[old] for old in renumbered)
        return cls(tuple(Step(s.op, tuple(renumbered[arg] for arg in s.args), s.literal) for s in kept))

    def evaluate(self, x: jax.Array, operations: Mapping[str, Callable[..., Any]] = OPERATIONS) -> jax.Array:
        """Applies the program to every element of `x`, in the type of `x`."""
        values: list[Any] = [x]
        for step in self.steps[1:]:
            if step.op == "constant":
                values.append(jnp.asarray(step.value, x.dtype))
            else:
                values.append(operations[step.op](*(values[arg] for arg in step.args)))
        return jnp.broadcast_to(values[-1], x.shape)
