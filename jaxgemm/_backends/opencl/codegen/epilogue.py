"""Prints a fused activation as OpenCL C."""

import numpy as np

from jaxgemm._core.program import PREDICATES, Program, Step

# These hold for scalars and vectors alike. OpenCL's max and fmax would drop a NaN that JAX's passes on.
_EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "max": "({0} > {1} || {0} != {0}) ? {0} : {1}",
    "min": "({0} < {1} || {0} != {0}) ? {0} : {1}",
    "pow": "pow({0}, {1})",
    "logistic": "1 / (1 + exp(-{0}))",
    # Drivers' tanh can stop a step short of 1, which GELU multiplies by x. From 20 on it is 1 even in f64.
    "tanh": "fabs({0}) > 20 ? sign({0}) : tanh({0})",
    "round": "rint({0})",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "and": "{0} && {1}",
    "or": "{0} || {1}",
    "not": "!{0}",
    "select": "{0} ? {1} : {2}",
} | {
    name: name + "({0})"
    for name in "exp exp2 expm1 log log1p erf erfc sqrt rsqrt sin cos floor ceil".split()  # noqa: SIM905
}


def activation_body(program: Program | None, dtype: np.dtype) -> str:
    """Statements that return `program` of `x`, a vector of `dtype`, continued as the body of a macro."""
    if program is None:
        return "return x;"
    mask_type = f"VECTOR({'long' if dtype.itemsize == 8 else 'int'}, ACTIVATION_LANES)"
    names = ["x", *(f"t{index}" for index in range(1, len(program.steps)))]
    statements = [
        f"const {mask_type if step.op in PREDICATES else 'Value'} {name} = {_expression(step, names, dtype)};"
        for name, step in zip(names[1:], program.steps[1:], strict=True)
    ]
    return "".join(f"\\\n    {statement} " for statement in [*statements, f"return {names[-1]};"]).rstrip()


def _expression(step: Step, names: list[str], dtype: np.dtype) -> str:
    if step.op != "constant":
        return _EXPRESSIONS[step.op].format(*(names[arg] for arg in step.args))
    # By its bits: no decimal or hexadecimal literal spells NaN or infinity.
    with np.errstate(over="ignore"):
        value = np.array(step.value, dtype)
    bits = int(value.view(f"u{dtype.itemsize}"))
    literal = f"as_double({bits:#018x}ul)" if dtype.itemsize == 8 else f"as_float({bits:#010x}u)"
    return f"{literal} /* {value} */"
