"""A fused program in the operations that Mosaic GPU has, at the accuracy that the result needs."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._backends.pallas import EMULATED
from jaxgemm._core.problem import BF16, F16, F32
from jaxgemm._core.program import OPERATIONS, PREDICATES, ROUNDINGS, Builder, Inputs, Program, Step

# Mosaic switches all approximate instructions on together. These ones can lose more than 16-bit rounding
# does: near a root, for large arguments, or on subnormals.
_POOR_APPROXIMATIONS = frozenset({"log", "log1p", "pow", "sin", "cos", "sqrt", "rsqrt"})
_ALWAYS_EXACT = PREDICATES | ROUNDINGS | {"add", "sub", "mul", "neg", "select", "max", "min"}
_EXPONENTIAL = frozenset({"exp", "logistic", "tanh"})


def _floor(x: jax.Array) -> jax.Array:
    nearest = jnp.round(x)
    return jnp.where(nearest > x, nearest - 1.0, nearest)


def _power(x: jax.Array, y: jax.Array) -> jax.Array:
    magnitude = jnp.where(
        (jnp.abs(x) == 1.0) & (jnp.abs(y) == jnp.inf), 1.0, jnp.exp(y * jnp.log(jnp.abs(x)))
    )
    whole, even = jnp.round(y) == y, jnp.round(0.5 * y) == 0.5 * y
    negative = lax.bitcast_convert_type(x, jnp.int32) < 0
    signed = jnp.where(negative & whole & ~even, -magnitude, magnitude)
    real = jnp.where((x < 0.0) & (x > -jnp.inf) & ~whole, jnp.nan, signed)
    return jnp.where((y == 0.0) | (x == 1.0), 1.0, real)


def _rounded(dtype: np.dtype, x: jax.Array) -> jax.Array:
    """The barrier keeps a tile's values in pairs. One by one, they convert on the unit that `exp` needs."""
    return (lax.optimization_barrier(x.astype(dtype)) if x.ndim == 2 else x.astype(dtype)).astype(F32)


_OPERATIONS: Mapping[str, Callable[..., Any]] = {
    **OPERATIONS,
    **{name: EMULATED[name] for name in ("erfc", "expm1", "log1p")},
    "ne": lambda x, y: ~(x == y),  # true for NaN
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "pow": _power,
    "round_to_bfloat16": functools.partial(_rounded, BF16),
    "round_to_float16": functools.partial(_rounded, F16),
}


class _Rewriter(Builder):
    """Rebuilds a program with fewer instructions for the common activations."""

    def __init__(self, approximate: bool) -> None:
        super().__init__()
        self.approximate = approximate

    def rewrite(self, program: Program) -> Program:
        return self.finish(*self.copy(program))

    def constant_and_other(self, args: Sequence[int]) -> tuple[float, int] | None:
        for constant, other in (args, args[::-1]):
            if self.steps[constant].op == "constant":
                return self.steps[constant].value, other
        return None

    def by_horner(self, value: int) -> int:
        """GELU's `f * (x + c * x**3)` with one multiplication less. Any other value as it is."""
        outer = self.as_scaled(value)
        if outer and self.steps[outer[1]].op == "add":
            x, inner = self.steps[outer[1]].args[0], self.as_scaled(self.steps[outer[1]].args[1])
            if inner and inner[1] == self.apply("mul", square := self.apply("mul", x, x), x):
                factor = self.apply("add", self.constant(outer[0]), self.scale(outer[0] * inner[0], square))
                return self.apply("mul", x, factor)
        return value

    def as_scaled(self, x: int) -> tuple[float, int] | None:
        return self.constant_and_other(self.steps[x].args) if self.steps[x].op == "mul" else None

    def scale(self, factor: float, x: int) -> int:
        if inner := self.as_scaled(x):
            merged = factor * inner[0]
            if 2**-20 < abs(merged) < 2**20:  # far from where the order of the factors decides on overflow
                factor, x = merged, inner[1]
        return x if factor == 1 else self.append(Step("mul", (self.constant(factor), x)))

    def apply(self, op: str, *args: int) -> int:
        known = self.constant_and_other(args) if op in ("add", "mul") else None
        if op == "mul" and known:
            return self.scale(*known)
        if op == "add" and known and known[0] == 1 and self.steps[known[1]].op == "tanh":
            # GELU's 1 + tanh(u) is 2 logistic(2u), which is cheaper and does not cancel.
            return self.scale(2.0, self.apply("logistic", self.scale(2.0, *self.steps[known[1]].args)))
        if op == "sub" and self.steps[args[1]].op == "tanh" and args[0] == self.constant(1):
            # Its slope's 1 - tanh(u) then shares that logistic function.
            share = self.apply("logistic", self.scale(2.0, *self.steps[args[1]].args))
            return self.scale(2.0, self.apply("sub", args[0], share))
        if op == "logistic" and self.approximate:
            # Division is a long exact sequence, while the reciprocal square root is one instruction.
            power = self.apply("exp2", self.by_horner(self.scale(-math.log2(math.e), *args)))
            root = self.apply("rsqrt", self.apply("add", self.constant(1.0), power))
            return self.apply("mul", root, root)
        if op == "tanh" and self.approximate:  # the instruction for it has only 11 bits
            square = self.apply("mul", *args, *args)
            series = self.apply("mul", *args, self.apply("add", self.constant(1), self.scale(-1 / 3, square)))
            doubled = self.scale(2.0, self.apply("logistic", self.scale(2.0, *args)))
            is_small = self.apply("lt", square, self.constant(2**-8))
            return self.apply("select", is_small, series, self.apply("sub", doubled, self.constant(1)))
        return self.append(Step(op, args))


@dataclass(frozen=True)
class Arithmetic:
    program: Program
    approximate: bool  # whether the kernel is compiled with approximate instructions

    @classmethod
    def of(cls, program: Program, result_dtypes: Sequence[np.dtype]) -> "Arithmetic":
        precise = _Rewriter(approximate=False).rewrite(program)
        pairs = zip(program.results, result_dtypes, strict=True)
        # A gate's `silu(g) * accumulator` is affine, and its steps on `g` are few but slow.
        own = (step.op for position, step in enumerate(program.steps) if position not in program.dependent)
        on_inputs = program.input_steps or not _EXPONENTIAL.isdisjoint(own)
        activated = {dtype for result, dtype in pairs if result not in program.affine or on_inputs}
        if (
            not activated
            or F32 in activated
            or any(step.op in _POOR_APPROXIMATIONS for step in precise.steps)
        ):
            return cls(precise, approximate=False)
        return cls(_Rewriter(approximate=True).rewrite(precise), approximate=True)

    @classmethod
    def approximating(cls, program: Program) -> "Arithmetic":
        """For scores, of which only the absolute error counts."""
        return cls(_Rewriter(approximate=True).rewrite(program), approximate=True)

    @property
    def allows_approximation(self) -> bool:
        """In the rest of its kernel. Its own steps then want that too, or have no approximate instruction."""
        return self.approximate or all(x.op in _ALWAYS_EXACT for x in self.program.steps if x.args)

    def __call__(self, accumulator: jax.Array, inputs: Inputs = ()) -> list[jax.Array]:
        return self.program.evaluate(accumulator, inputs, _OPERATIONS)
