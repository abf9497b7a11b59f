"""Random inputs, and the truth about them in float64 NumPy."""

import functools
import itertools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core.program import PREDICATES, ROUNDINGS

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


IN_FLOAT64 = {
    "silu": lambda x: x * logistic(x),
    "gelu": lambda x: x * logistic(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)),
}
OPERATIONS = {
    **{name: getattr(np, name) for name in ("add", "abs", "exp", "exp2", "expm1", "log", "log1p", "tanh")},
    **{name: getattr(np, name) for name in ("sqrt", "sin", "cos", "floor", "ceil", "round", "pow")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "logistic": logistic, "erf": erf, "erfc": erfc},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "select": np.where},
    **{"and": np.logical_and, "or": np.logical_or, "not": np.logical_not},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round_to_bfloat16": lambda x: wide(np.asarray(x).astype(jnp.bfloat16)),
    "round_to_float16": lambda x: wide(np.asarray(x).astype(np.float16)),
}
_RISING = {*ROUNDINGS, "add", "max", "min", "exp", "tanh", "logistic"}
_EXACT = {*PREDICATES, *ROUNDINGS, "select", "max", "min", "abs", "neg", "floor", "ceil", "round"}


def normal(*shapes, dtype="float32", seed=0):
    rng = np.random.default_rng([seed, zlib.crc32(repr(shapes).encode())])
    arrays = [rng.standard_normal(shape).astype(jnp.dtype(dtype)) for shape in shapes]
    return arrays if len(arrays) > 1 else arrays[0]


def wide(x):
    return np.asarray(x).astype(np.float64)


def assert_close(actual, expected, tolerance=None):
    """Trees agree in shape and, relative to each array's largest value, to a few roundings of their type."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(x) == np.shape(y)
        bound = tolerance or {2: 1, 4: 64, 8: 64}[x.dtype.itemsize] * float(jnp.finfo(x.dtype).eps)
        scale = np.abs(wide(y)[np.isfinite(wide(y))]).max(initial=0)
        np.testing.assert_allclose(wide(x), wide(y), rtol=0, atol=bound * scale)


def random_arguments(problem, seed=0):
    """a, b and the inputs of a product with no packed operand. Sums are near 1, where an epilogue shows."""
    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal(like.shape) for like in problem.arguments]
    arrays[1] /= math.sqrt(problem.k)
    return [
        np.asarray(x > 0 if like.dtype == bool else x, like.dtype)
        for x, like in zip(arrays, problem.arguments, strict=True)
    ]


def sum_error(problem, *, tensor_cores=False, half_sums=False):
    """The error that the rounding of a sum explains, as a share of the sum of its terms' magnitudes."""
    if not tensor_cores:  # roundings that differ in sign grow as the root of their number
        return (math.sqrt(problem.k) + 4) * float(
            np.finfo(np.float16 if half_sums else problem.acc_dtype).eps
        )
    if problem.dtype != np.float32:
        return (4 + problem.k / 16) * 2.0**-23  # they truncate, after each 16 terms
    if problem.precision != jax.lax.Precision.HIGHEST:
        return 2.0**-9
    return 2.0**-22 * (1 + 2 / math.sqrt(problem.k))  # the second part is for adding up its six sums


def assert_right(problem, arguments, results, error):
    """Every element lies in the interval that `error` in its sum, and rounding in the epilogue, can reach."""
    a, b, *inputs = map(wide, arguments)
    a, b = a.mT if problem.transpose_a else a, b.mT if problem.transpose_b else b
    sums, slack = a @ b, error * (np.abs(a) @ np.abs(b))
    with np.errstate(all="ignore"):
        intervals = _intervals(problem.program, (sums - slack, sums + slack), inputs, problem.acc_dtype)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in problem.results]
    for index, (result, ends) in enumerate(zip(results, intervals, strict=True)):
        info, low, high = jnp.finfo(result.dtype), ends[0], ends[-1]
        rounding = float(info.eps) / 2 * np.maximum(np.abs(low), np.abs(high)) + float(info.tiny * info.eps)
        wrong = ~((low - rounding <= wide(result)) & (wide(result) <= high + rounding))
        if wrong.any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            low, high = (np.broadcast_to(end, wrong.shape)[first] for end in (low, high))
            found = f"{result[first]} is not in [{low}, {high}]"
            raise AssertionError(f"result {index} has {wrong.sum()} wrong, first at {first}: {found}")


def _intervals(program, accumulator, inputs, dtype):
    """Each value is its two ends, or one if it is exact. A step is monotonic within so short an interval."""
    values, eps = [accumulator], float(np.finfo(dtype).eps)
    for step in program.steps[1:]:
        if not step.args:
            values.append((inputs[step.input] if step.op == "input" else wide(dtype.type(step.value)),))
            continue
        args = [values[i] for i in step.args]
        if step.op in _RISING:
            low, high = (OPERATIONS[step.op](*(ends[end] for ends in args)) for end in (0, -1))
        else:
            corners = [OPERATIONS[step.op](*ends) for ends in itertools.product(*args)]
            low, high = (functools.reduce(extreme, corners) for extreme in (np.minimum, np.maximum))
        if step.op not in _EXACT:
            error = eps * (
                0.5 if step.op in ("add", "sub", "mul") else 4
            )  # OpenCL allows a function 3 to 5 ulp
            low, high = low - error * np.abs(low), high + error * np.abs(high)
        values.append((low,) if max(map(len, args)) == 1 and step.op in _EXACT else (low, high))
    return [values[result] for result in program.results]
