"""Turns the jaxpr of an elementwise function into a `Program`, or says why it cannot."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxgemm._core.problem import accumulator_type
from jaxgemm._core.program import COMPARISONS, OPERATIONS, PREDICATES, Program, Step

# Primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
}
_KEEP_VALUES = frozenset({"copy", "copy_p", "stop_gradient", "name", "pvary"})
_RESHAPE = frozenset({"broadcast_in_dim", "reshape", "squeeze", "reshard"})
# With x64 on, arithmetic on Python scalars is traced in f64, however narrow the array that it then meets.
_FOLDED: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
}
_MAX_STEPS = 1000  # kernels repeat the program for every register of a tile


class NotFusable(Exception):
    """The message completes "not fused: ..."."""


def flatten(jaxpr: ClosedJaxpr) -> Program:
    """The program of a jaxpr from one array to one array."""
    builder = ProgramBuilder(jaxpr.in_avals[0])
    return builder.finish(*builder.call(jaxpr, [builder.INPUT]))


class ProgramBuilder:
    """Values are positions in `steps`, or NumPy scalars while they do not depend on the input."""

    INPUT = 0

    def __init__(self, aval: Any) -> None:
        self.shape = aval.shape
        self.dtypes = {np.dtype(bool), aval.dtype, accumulator_type(aval.dtype)}
        self.steps = [Step("input")]
        self.positions: dict[Step, int] = {}

    def call(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        consts = [constant_scalar(const) for const in getattr(jaxpr, "consts", ())]
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))

        def read(atom: Any) -> Any:
            return (
                constant_scalar(atom.val, getattr(atom.aval, "dtype", None))
                if isinstance(atom, Literal)
                else values[atom]
            )

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self.equation(eqn, [read(x) for x in eqn.invars]), strict=True))
        return [read(x) for x in jaxpr.outvars]

    def equation(self, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if eqn.effects:
            raise NotFusable(f"{name} has side effects")
        if name in CALLS:
            return self.call(eqn.params[CALLS[name]], args)
        if name in _KEEP_VALUES:
            return args
        out: Any = eqn.outvars[0].aval
        constant = not any(isinstance(arg, int) for arg in args)
        if name in _RESHAPE and (constant or out.shape == self.shape):
            order = eqn.params.get("broadcast_dimensions") or eqn.params.get("dimensions") or ()
            if not constant and list(order) != sorted(order):
                raise NotFusable(f"{name} reorders axes")
            return args[:1]
        if name == "convert_element_type" and jnp.issubdtype(out.dtype, jnp.complexfloating):
            raise NotFusable("it computes in complex numbers")
        if constant and name == "convert_element_type":
            with np.errstate(over="ignore"):
                return [np.asarray(args[0]).astype(out.dtype)[()]]
        if constant and out.dtype == np.float64 and name in _FOLDED:
            with np.errstate(all="ignore"):
                return [_FOLDED[name](*args)]
        if out.dtype not in self.dtypes:
            raise NotFusable(f"it computes {name} in {out.dtype}")
        if out.shape != self.shape and not (constant or math.prod(out.shape) == 1):
            raise NotFusable(f"{name} is not elementwise")
        return [self.operation(name, eqn.params, args, out.dtype)]

    def operation(self, name: str, params: dict[str, Any], args: list[Any], dtype: np.dtype) -> int:
        emit, zero, one = self.emit, np.float64(0), np.float64(1)
        match name, args:
            case "convert_element_type", [x]:
                return self.as_predicate(x) if dtype.kind == "b" else self.as_float(x)
            case "select_n", [which, if_false, if_true]:
                chosen = emit("select", which, if_true, if_false)
                return self.as_predicate(chosen) if dtype.kind == "b" else chosen
            case "square", [x]:
                return emit("mul", x, x)
            case "integer_pow", [x]:
                return self.integer_power(x, params["y"])
            case "clamp", [low, x, high]:
                return emit("min", emit("max", x, low), high)
            case "sign", [x]:
                return emit("select", emit("gt", x, zero), one, emit("select", emit("lt", x, zero), -one, x))
            case "is_finite", [x]:
                return emit("lt", emit("abs", x), np.float64(math.inf))
            case "xor", _:
                return emit("ne", *args)
            case "round", _ if params["rounding_method"] != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
                raise NotFusable("it rounds ties away from zero")
        if name not in OPERATIONS or (dtype.kind == "b") != (name in PREDICATES):
            raise NotFusable(f"{name} is not an elementwise step that kernels have")
        return emit(name, *args)

    def integer_power(self, x: Any, exponent: int) -> int:
        if exponent < 0:
            return self.emit("div", np.float64(1), self.integer_power(x, -exponent))
        if exponent < 2:
            return self.as_float(x if exponent else np.float64(1))
        root = self.integer_power(x, exponent // 2)
        square = self.emit("mul", root, root)
        return self.emit("mul", square, x) if exponent % 2 else square

    def emit(self, op: str, *args: Any) -> int:
        predicates = len(args) if op in PREDICATES - COMPARISONS else int(op == "select")
        converted = (self.as_predicate(x) if i < predicates else self.as_float(x) for i, x in enumerate(args))
        return self.append(Step(op, tuple(converted)))

    def append(self, step: Step) -> int:
        if step not in self.positions:
            if len(self.steps) >= _MAX_STEPS:
                raise NotFusable(f"it has more than {_MAX_STEPS} steps")
            self.positions[step] = len(self.steps)
            self.steps.append(step)
        return self.positions[step]

    def is_predicate(self, x: Any) -> bool:
        return isinstance(x, int) and self.steps[x].op in PREDICATES

    def as_float(self, x: Any) -> int:
        if self.is_predicate(x):
            return self.emit("select", x, np.float64(1), np.float64(0))
        return x if isinstance(x, int) else self.append(Step("constant", literal=float(x).hex()))

    def as_predicate(self, x: Any) -> int:
        return x if self.is_predicate(x) else self.emit("ne", x, np.float64(0))

    def finish(self, result: Any) -> Program:
        position = self.as_float(result)
        return Program.pruned(self.steps, position)


def constant_scalar(value: Any, dtype: np.dtype | None = None) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise NotFusable("it closes over a traced value")
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.extended):
        raise NotFusable("it closes over a random key")
    if np.size(value) != 1:
        raise NotFusable(f"it closes over an array of shape {np.shape(value)}")
    if jnp.issubdtype(jnp.result_type(value), jnp.complexfloating):
        raise NotFusable("it has a complex constant")
    return np.asarray(value, dtype).reshape(())[()]
