"""An epilogue as a flat list of scalar steps: the one form in which every kernel fuses it."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


def _round_to_f16(x: jax.Array) -> jax.Array:
    """By arithmetic, since XLA may drop a pair of casts and TPUs have no f16."""
    power = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & 0x7F80_0000, jnp.float32)
    spacing = jnp.clip(power, 2.0**-14, 2.0**15) * 2.0**-10
    nearest = jnp.round(x / spacing) * spacing
    return jnp.where(jnp.abs(nearest) > 65504, nearest * jnp.inf, nearest)


# Every backend has all of these, with JAX's meaning: `max` and `min` pass NaN on, and ties round to even.
OPERATIONS: Mapping[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{name: getattr(jnp, name) for name in ("abs", "exp", "exp2", "expm1", "log", "log1p", "tanh", "sqrt")},
    **{name: getattr(jnp, name) for name in ("sin", "cos", "floor", "ceil", "round")},
    **{name: getattr(lax, name) for name in ("logistic", "erf", "erfc", "rsqrt")},
    "div": operator.truediv,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "pow": jnp.power,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "select": jnp.where,  # (predicate, if true, if false)
    "round_to_bfloat16": lambda x: lax.reduce_precision(x, 8, 7),  # these two are for f32 programs only
    "round_to_float16": _round_to_f16,
}
# Only attention's programs have int32 values. They also take the arithmetic and comparisons above.
INTEGER_OPERATIONS: Mapping[str, Callable[..., Any]] = {
    "quotient": lax.div,  # these two round toward zero
    "remainder": lax.rem,
    "to_float": lambda x: x.astype(jnp.float32),
}
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
PREDICATES = COMPARISONS | {"and", "or", "not"}  # these give booleans; all others give floats
ROUNDINGS = frozenset({"round_to_bfloat16", "round_to_float16"})
Inputs = Sequence[jax.Array] | Mapping[int, jax.Array]
_STEPS_OF_BETA = 3  # in `Builder.affine`
ACCUMULATOR = 0  # the position of the step that stands for `a @ b`


class Step(NamedTuple):
    """`op` is "accumulator", "input", "constant", "integer" or an operation. `args` are earlier positions."""

    op: str
    args: tuple[int, ...] = ()
    literal: str = ""  # a constant's `float.hex()`: as text, NaN equals itself and -0.0 is not 0.0
    input: int = 0  # which one it reads. All but int32 are read as floats, booleans as 0 or 1

    @property
    def value(self) -> float:
        return float.fromhex(self.literal)


@dataclass(frozen=True)
class Program:
    """From the accumulator and any inputs to one or more results. Equal programs compute equal values."""

    steps: tuple[Step, ...] = (Step("accumulator"),)
    results: tuple[int, ...] = (ACCUMULATOR,)

    def evaluate(
        self,
        accumulator: jax.Array,
        inputs: Inputs = (),
        operations: Mapping[str, Callable[..., Any]] = OPERATIONS,
    ) -> list[jax.Array]:
        """The results, in the accumulator's type and shape. The inputs broadcast against it."""
        values: list[Any] = [accumulator]
        for step in self.steps[1:]:
            if step.op in ("constant", "integer"):
                values.append(
                    jnp.asarray(step.value, accumulator.dtype if step.op == "constant" else jnp.int32)
                )
            elif step.op == "input":
                x = inputs[step.input]
                values.append(x if x.dtype == jnp.int32 else x.astype(accumulator.dtype))
            else:
                values.append(
                    (INTEGER_OPERATIONS.get(step.op) or operations[step.op])(
                        *(values[arg] for arg in step.args)
                    )
                )
        return [jnp.broadcast_to(values[result], accumulator.shape) for result in self.results]

    def only(self, *results: int) -> "Program":
        """Of these, by their places among the results."""
        builder = Builder()
        copied = builder.copy(self)
        return builder.finish(*(copied[index] for index in results))

    @property
    def inputs(self) -> list[int]:
        """Those that it reads."""
        return [step.input for step in self.steps if step.op == "input"]

    @functools.cached_property
    def dependent(self) -> frozenset[int]:
        """The steps that depend on the accumulator."""
        found = {ACCUMULATOR}
        for position, step in enumerate(self.steps):
            if found.intersection(step.args):
                found.add(position)
        return frozenset(found)

    @functools.cached_property
    def affine(self) -> frozenset[int]:
        """The steps that only scale, shift and round the accumulator. Other dependent ones activate it."""
        found = {ACCUMULATOR}
        for position, step in enumerate(self.steps):
            dependent = [arg for arg in step.args if arg in self.dependent]
            if step.op in {"add", "sub", "mul", *ROUNDINGS} and len(dependent) == 1 and dependent[0] in found:
                found.add(position)
        return frozenset(found)

    @property
    def has_activation(self) -> bool:
        return self.activation_length > 0

    @functools.cached_property
    def input_steps(self) -> frozenset[int]:
        """The steps that compute on inputs alone, as `gelu'(z)` does. `beta * c` does not count."""
        own = {position for position, step in enumerate(self.steps) if step.args} - self.dependent
        return frozenset(own if len(own) > _STEPS_OF_BETA else ())

    @functools.cached_property
    def activation_length(self) -> int:
        """The steps that are not affine, with the values that they read: the measure of its cost."""
        own = (self.dependent - self.affine) | self.input_steps
        return len(own.union(*(self.steps[position].args for position in own)))


class Builder:
    """Makes a program step by step. Values are positions, and equal steps share one."""

    def __init__(self) -> None:
        self.steps = [Step("accumulator")]
        self._positions = {self.steps[0]: ACCUMULATOR}

    def append(self, step: Step) -> int:
        if step not in self._positions:
            self._positions[step] = len(self.steps)
            self.steps.append(step)
        return self._positions[step]

    def apply(self, op: str, *args: int) -> int:
        return self.append(Step(op, args))

    def constant(self, value: float) -> int:
        return self.append(Step("constant", literal=float(value).hex()))

    def integer(self, value: int) -> int:
        return self.append(Step("integer", literal=float(value).hex()))

    def input(self, index: int) -> int:
        return self.append(Step("input", input=index))

    def affine(self, c: int | None, alpha: int | None, beta: int | None) -> int:
        """`alpha * accumulator + beta * c`. None leaves a part out. Where beta is 0, c is ignored."""
        total = ACCUMULATOR if alpha is None else self.apply("mul", ACCUMULATOR, alpha)
        if c is not None and beta is not None:
            zero = self.constant(0)
            c = self.apply("select", self.apply("eq", beta, zero), zero, self.apply("mul", beta, c))
        return total if c is None else self.apply("add", total, c)

    def copy(self, program: Program, inputs: Sequence[int] = (), accumulator: int = ACCUMULATOR) -> list[int]:
        """Applies a program's steps anew, to `inputs` if given. Returns its results."""
        positions = [accumulator]
        for step in program.steps[1:]:
            if step.args:
                positions.append(self.apply(step.op, *(positions[arg] for arg in step.args)))
            else:
                positions.append(inputs[step.input] if inputs and step.op == "input" else self.append(step))
        return [positions[result] for result in program.results]

    def finish(self, *results: int) -> Program:
        """The program of these results, without the steps that they do not need."""
        needed = {ACCUMULATOR, *results}
        for position in range(max(results), 0, -1):
            if position in needed:
                needed.update(self.steps[position].args)
        new = {old: position for position, old in enumerate(sorted(needed))}
        kept = [self.steps[old] for old in new]
        steps = (step._replace(args=tuple(new[arg] for arg in step.args)) for step in kept)
        return Program(tuple(steps), tuple(new[result] for result in results))
