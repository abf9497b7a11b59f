"""Prints an epilogue as OpenCL C."""

import numpy as np

from jaxgemm._backends.opencl.codegen.assembly import FORMATS, Defines
from jaxgemm._core.problem import F64, Product
from jaxgemm._core.program import PREDICATES, Program, Step

# These hold for scalars and vectors alike. OpenCL's max and fmax would drop a NaN that JAX's passes on.
EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "max": "({0} > {1} || {0} != {0}) ? {0} : {1}",
    "min": "({0} < {1} || {0} != {0}) ? {0} : {1}",
    "pow": "pow({0}, {1})",
    "exp": "EXP({0})",
    "logistic": "1 / (1 + EXP(-{0}))",
    # Drivers' tanh can stop a step short of 1, which GELU multiplies by x. From 20 on it is 1 even in f64.
    "tanh": "fabs({0}) > 20 ? sign({0}) : tanh({0})",
    "erf": "ERF({0})",
    "erfc": "ERFC({0})",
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
    "round_to_bfloat16": "ROUND_TO_BF16({lanes}, {0})",
    "round_to_float16": "ROUND_TO_F16({lanes}, {0})",
} | {
    name: name + "({0})"
    for name in "exp2 expm1 log log1p sqrt rsqrt sin cos floor ceil".split()  # noqa: SIM905
}


def epilogue_defines(problem: Product) -> Defines:
    """As product.cl describes them."""
    inputs = (
        f"DO({i}, {FORMATS[x.dtype.name]}, {int(x.shape[-2] > 1)}, {int(x.shape[-1] > 1)})"
        for i, x in enumerate(problem.inputs)
    )
    results = (f"DO({i}, {FORMATS[dtype.name]})" for i, dtype in enumerate(problem.result_dtypes))
    return {
        "INPUTS": len(problem.inputs),
        "RESULTS": len(problem.result_dtypes),
        "EACH_INPUT(DO)": " ".join(inputs),
        "EACH_RESULT(DO)": " ".join(results),
        "PROGRAM": _statements(problem.program, problem.acc_dtype),
    }


def _statements(program: Program, dtype: np.dtype) -> str:
    """Continued as the body of a macro."""
    mask_type = f"VECTOR({'long' if dtype == F64 else 'int'}, PROGRAM_LANES)"
    names = ["accumulator", *(f"t{index}" for index in range(1, len(program.steps)))]
    statements = [
        f"const {mask_type if step.op in PREDICATES else 'Value'} {name} = {_expression(step, names, dtype)};"
        for name, step in zip(names[1:], program.steps[1:], strict=True)
    ]
    statements += [f"results[{i}] = {names[result]};" for i, result in enumerate(program.results)]
    return "".join(f"\\\n    {statement} " for statement in statements).rstrip()


def _expression(step: Step, names: list[str], dtype: np.dtype) -> str:
    if step.op == "input":
        return f"input{step.input}"
    if step.op in ("erf", "erfc") and dtype == F64:
        return f"{step.op}({names[step.args[0]]})"
    if step.op != "constant":
        return EXPRESSIONS[step.op].format(*(names[arg] for arg in step.args), lanes="PROGRAM_LANES")
    return literal(step.value, dtype)


def literal(number: float, dtype: np.dtype) -> str:
    """By its bits: no decimal or hexadecimal literal spells NaN or infinity."""
    with np.errstate(over="ignore"):
        value = np.array(number, dtype)
    bits = int(value.view(f"u{dtype.itemsize}"))
    text = f"as_double({bits:#018x}ul)" if dtype == F64 else f"as_float({bits:#010x}u)"
    return f"{text} /* {value} */"
