"""A program's steps in NumPy, for what is worked out while compiling."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxgemm._core.program import OPERATIONS, ROUNDINGS, Program, Step


def _special(name: str) -> Callable[..., Any]:
    def function(x: Any) -> Any:
        from scipy import special  # which is slow to import

        return getattr(special, name)(x)

    return function


def _rounded(dtype: str, x: np.ndarray) -> np.ndarray:
    return x.astype(dtype).astype(np.float64)


_NAMES = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "select": "where"}
_NAMES |= {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_NAMES |= {"ge": "greater_equal", "max": "maximum", "min": "minimum", "pow": "power", "remainder": "fmod"}
_NAMES |= {"to_float": "float64"} | {name: f"logical_{name}" for name in ("and", "or", "not")}
_OPERATIONS: Mapping[str, Any] = {
    **{name: getattr(np, _NAMES.get(name, name), None) for name in (*OPERATIONS, *_NAMES)},
    **{"logistic": _special("expit"), "erf": _special("erf"), "erfc": _special("erfc")},
    **{"rsqrt": lambda x: 1 / np.sqrt(x), "quotient": lambda x, y: (x - np.fmod(x, y)) // y},
    **{name: functools.partial(_rounded, name.removeprefix("round_to_")) for name in ROUNDINGS},
}


def apply(step: Step, values: Sequence[Any]) -> np.ndarray:
    """Of a step that is no input. `values` are those of the steps before it."""
    if not step.args:
        return np.asarray(step.value, np.int64 if step.op == "integer" else np.float64)
    with np.errstate(all="ignore"):
        return np.asarray(_OPERATIONS[step.op](*(values[arg] for arg in step.args)))


def evaluate(program: Program, inputs: Sequence[Any]) -> list[np.ndarray]:
    """With an accumulator of 0."""
    values = [np.zeros(())]
    for step in program.steps[1:]:
        values.append(inputs[step.input] if step.op == "input" else apply(step, values))
    return [values[result] for result in program.results]
