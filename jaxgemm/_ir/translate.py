"""Turns elementwise equations into the steps of a `Program`, with the roundings that their types imply."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgemm._core.problem import BF16, BOOL, F16, F32, F64, HALF_TYPES
from jaxgemm._core.program import COMPARISONS, OPERATIONS, PREDICATES, Builder
from jaxgemm._ir.names import ELEMENTWISE
from jaxgemm._jax.equations import name_of

# A 16-bit function rounds after every step. Leaving that out only makes the result more accurate, except
# before a step that jumps or magnifies its argument's error...
_SENSITIVE = COMPARISONS | {
    *("ceil", "convert_element_type", "cos", "div", "exp", "exp2", "expm1", "floor", "is_finite", "log"),
    *("log1p", "pow", "reduce_precision", "round", "rsqrt", "sign", "sin", "sqrt"),
}
# ...and in f16, whose range is not f32's, after any step but these.
_BOUNDED = frozenset({"abs", "clamp", "erf", "max", "min", "neg", "select_n", "sign", "tanh"})


class Term(NamedTuple):
    position: int
    owed: np.dtype | None = None  # the function has rounded this value to that type; the program has not yet
    urgent: bool = False  # and must before any use

    @classmethod
    def of_type(cls, position: int, dtype: np.dtype, may_overflow: bool = True) -> "Term":
        return cls(position, dtype if dtype in HALF_TYPES else None, dtype == F16 and may_overflow)


def refusal(eqn: JaxprEqn, dtypes: Sequence[np.dtype], acc_dtype: np.dtype) -> str | None:
    """Why kernels cannot take this step on values of `dtypes`. It completes "not fused: ..."."""
    name, params, out = name_of(eqn), eqn.params, getattr(eqn.outvars[0].aval, "dtype", None)
    if name not in ELEMENTWISE or (name == "select_n" and len(eqn.invars) != 3):
        name = name if eqn.primitive.name in ELEMENTWISE else eqn.primitive.name
        return f"{name} is not an elementwise step that kernels have"
    for dtype in (*dtypes, out):
        if dtype not in ((F64, BOOL) if acc_dtype == F64 else (F32, F16, BF16, BOOL)):
            return f"it computes {name} in {dtype}"
    if name in OPERATIONS and (out == BOOL) != (name in PREDICATES):
        return f"it computes {name} in {out}"
    if name == "round" and params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
        return "it rounds ties away from zero"
    if name == "reduce_precision" and (params["exponent_bits"], params["mantissa_bits"]) != _bits(out):
        return "it rounds to a type of its own"
    return None


def _bits(dtype: Any) -> tuple[int, int]:
    return jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant


class Translator(Builder):
    def step(self, eqn: JaxprEqn, terms: Sequence[Term]) -> Term:
        """For an equation that has no `refusal`."""
        name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
        args = [self.read(term, exactly=name in _SENSITIVE) for term in terms]
        position = self._operation(name, eqn.params, args)
        if dtype == BOOL:
            return Term(self.as_predicate(position))
        return Term.of_type(self.as_float(position), dtype, name not in _BOUNDED)

    def read(self, term: Term, *, exactly: bool) -> int:
        if term.owed is None or not (exactly or term.urgent):
            return term.position
        return self.apply(f"round_to_{term.owed}", term.position)

    def _operation(self, name: str, params: dict[str, Any], args: list[int]) -> int:
        emit, constant = self._emit, self.constant
        match name, args:
            case "convert_element_type" | "reduce_precision", [x]:
                return x
            case "add_any", _:
                return emit("add", *args)
            case "select_n", [which, if_false, if_true]:
                return emit("select", which, if_true, if_false)
            case "square", [x]:
                return emit("mul", x, x)
            case "one_minus_square", [x]:
                return emit("mul", emit("add", constant(1), x), emit("sub", constant(1), x))
            case "integer_pow", [x]:
                return self._integer_power(x, params["y"])
            case "clamp", [low, x, high]:
                return emit("min", emit("max", x, low), high)
            case "sign", [x]:
                otherwise = emit("select", emit("lt", x, constant(0)), constant(-1), x)
                return emit("select", emit("gt", x, constant(0)), constant(1), otherwise)
            case "is_finite", [x]:
                return emit("lt", emit("abs", x), constant(math.inf))
            case "xor", _:
                return emit("ne", *args)
        return emit(name, *args)

    def _integer_power(self, x: int, exponent: int) -> int:
        if exponent < 0:
            return self._emit("div", self.constant(1), self._integer_power(x, -exponent))
        if exponent < 2:
            return x if exponent else self.constant(1)
        root = self._integer_power(x, exponent // 2)
        square = self._emit("mul", root, root)
        return self._emit("mul", square, x) if exponent % 2 else square

    def _emit(self, op: str, *args: int) -> int:
        predicates = len(args) if op in PREDICATES - COMPARISONS else int(op == "select")
        conditions, numbers = args[:predicates], args[predicates:]
        return self.apply(op, *map(self.as_predicate, conditions), *map(self.as_float, numbers))

    def as_float(self, x: int) -> int:
        is_predicate = self.steps[x].op in PREDICATES
        return self.apply("select", x, self.constant(1), self.constant(0)) if is_predicate else x

    def as_predicate(self, x: int) -> int:
        return x if self.steps[x].op in PREDICATES else self.apply("ne", x, self.constant(0))
