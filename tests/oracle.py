"""Random inputs, and the truth about them in float64 NumPy."""

import functools
import itertools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm import Quantized
from jaxgemm._core.blocks import E4M3, E5M2, INT4, INT8
from jaxgemm._core.formats import TABLES, ZERO_POINT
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


def dequantized(tree):
    def is_quantized(x):
        return isinstance(x, Quantized)

    return jax.tree.map(lambda x: x.dequantize() if is_quantized(x) else x, tree, is_leaf=is_quantized)


def assert_close(actual, expected, tolerance=None):
    """Trees agree in shape and, relative to each array's largest value, to a few roundings of their type."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(x) == np.shape(y)
        bound = tolerance or {2: 1, 4: 64, 8: 64}[x.dtype.itemsize] * float(jnp.finfo(x.dtype).eps)
        scale = np.abs(wide(y)[np.isfinite(wide(y))]).max(initial=0)
        np.testing.assert_allclose(wide(x), wide(y), rtol=0, atol=bound * scale)


def in_float64(function, *args):
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, function(*(jnp.asarray(wide(x)) for x in args)))


def random_arguments(problem, seed=0):
    """For a product with no packed operand. Sums are near 1 where scales allow, so that an epilogue shows."""
    rng, (a_likes, b_likes, _) = np.random.default_rng(seed), problem.sort(problem.arguments)
    arrays = [rng.standard_normal(like.shape) for like in problem.arguments]
    a, b, inputs = problem.sort(arrays)
    matrices = problem.for_each_accumulator(b)
    factors = [(problem.a, a, a_likes, 1), *((problem.b, x, b_likes, problem.k**-0.5) for x in matrices)]
    for x, own, likes, size in factors:
        if not x.is_quantized:
            own[0] *= size
            continue
        if x.dtype in (INT4, INT8):
            own[0] = rng.integers(0, 256, own[0].shape, np.uint8).view(likes[0].dtype)
        else:
            own[0] = (own[0] * np.exp2(rng.integers(-9, 2, own[0].shape))).astype(x.dtype).view(np.uint8)
        codes = np.std(TABLES[x.format.table]) if x.format.table else {INT4: 5, INT8: 74}.get(x.dtype, 1)
        for entries, spread in zip(own[1:], (codes, 1), strict=False):
            entries *= size / spread
        if x.format == ZERO_POINT:  # zero points, half of them whole
            own[2] = np.round(own[2] / size * 6) / 2
    b = [x for own in matrices for x in own]
    if problem.grouped:
        rows = getattr(problem, problem.grouped)
        sizes = rng.exponential(
            rows / problem.groups, inputs[0].shape
        )  # which leave rows over, or exceed them
        inputs[0] = np.where(
            rng.random(sizes.shape) < 0.2, rng.choice([0, 0, -3], sizes.shape), np.ceil(sizes)
        )
    return [
        np.asarray(x > 0 if like.dtype == bool else x, like.dtype)
        for x, like in zip((a[0], b[0], *a[1:], *b[1:], *inputs), problem.arguments, strict=True)
    ]


def expanded(x, arrays, lines, k):
    """An operand as `(..., lines, k)`, and the magnitudes that its roundings are relative to."""
    values, cols = np.asarray(arrays[0]), x.shape(lines, k)[-1]
    if x.dtype == INT4:
        nibbles = np.stack([values << 4, values], -1).view(np.int8) >> 4
        values = nibbles.reshape(*values.shape[:-1], -1)[..., :cols]
        values = np.float32(TABLES[x.format.table])[values & 15] if x.format.table else values
    values = wide(values.view(x.dtype) if x.dtype != INT4 else values)
    values, terms = values if x.k_major else values.mT, []
    for entries in arrays[1:]:
        entries = wide(entries if x.k_major else entries.mT)
        terms.append(entries[..., np.arange(lines) // x.scales.lines, :][..., np.arange(k) // x.scales.k])
    if x.format == ZERO_POINT:
        exact = (values + terms[1]) * terms[0]
        return exact, np.abs(exact) + np.abs(terms[0])  # a fraction of a zero point may be summed apart
    terms[:1] = [values * terms[0] if terms else values]
    return sum(terms), sum(map(np.abs, terms))


def memberships(sizes, rows):
    """`(..., groups, rows)`: whether each row is in each group."""
    ends = np.maximum(wide(sizes), 0).cumsum(-1)[..., None]
    return (ends - np.maximum(wide(sizes), 0)[..., None] <= np.arange(rows)) & (np.arange(rows) < ends)


def ragged_dot(x, w, sizes):
    return np.einsum("...gm,...mk,...gkn->...mn", memberships(sizes, x.shape[-2]), wide(x), wide(w))


def _sums(problem, a, b, inputs):
    if not problem.grouped:
        return a @ b.mT
    is_member = memberships(inputs[0][..., 0, 0], getattr(problem, problem.grouped))
    if problem.grouped == "k":
        return (a * is_member[..., None, :]) @ b.mT
    return ((a * is_member[..., None]) @ b.mT).sum(-3, keepdims=True)


def sum_error(problem, *, tensor_cores=False, f16_accumulation=False):
    """The error that the rounding of a sum explains, as a share of the sum of its terms' magnitudes."""
    if not tensor_cores:  # roundings that differ in sign grow as the root of their number
        return (math.sqrt(problem.k) + 4) * float(
            np.finfo(np.float16 if f16_accumulation else problem.acc_dtype).eps
        )
    if problem.dtype in (E4M3, E5M2):
        # They cut each term to 13 bits below the largest one's first, and the kernel takes over every 128.
        return (math.sqrt(128) + 4) * 2.0**-13
    if problem.dtype == np.float32 and problem.is_quantized:
        return (4 + problem.k / 16) * 2.0**-23 + 2.0**-14 * (problem.precision != jax.lax.Precision.HIGHEST)
    if problem.dtype != np.float32:
        return (4 + problem.k / 16) * 2.0**-23  # they truncate, after each 16 terms
    if problem.precision != jax.lax.Precision.HIGHEST:
        return 2.0**-10 + (4 + problem.k / 8) * 2.0**-23  # each operand is rounded to TF32
    return 2.0**-22 * (1 + 2 / math.sqrt(problem.k))  # the second part is for adding up its six sums


def assert_right(problem, arguments, results, error):
    """Every element lies in the interval that `error` in its sum, and rounding in the epilogue, can reach."""
    a, b, inputs = problem.sort(arguments)
    (a, a_size), inputs = expanded(problem.a, a, problem.m, problem.k), list(map(wide, inputs))
    (sums, slack), *gate = (
        (_sums(problem, a, b, inputs), error * _sums(problem, a_size, b_size, inputs))
        for b, b_size in (
            expanded(problem.b, x, problem.n, problem.k) for x in problem.for_each_accumulator(b)
        )
    )
    inputs = [*((x,) for x in inputs), *((x - margin, x + margin) for x, margin in gate)]
    if problem.result_dtypes == (np.int32,):
        expected = np.broadcast_to(sums, problem.out_shape).astype(np.int64).astype(np.int32)
        return np.testing.assert_array_equal(results[0], expected, strict=True)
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
            values.append(inputs[step.input] if step.op == "input" else (wide(dtype.type(step.value)),))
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


def convolve(
    x,
    w,
    window_strides,
    padding,
    lhs_dilation=None,
    rhs_dilation=None,
    dimension_numbers=None,
    feature_group_count=1,
):
    """`lax.conv_general_dilated`, a tap at a time."""
    x_axes, w_axes, out_axes = dimension_numbers or [range(x.ndim)] * 3
    x, w, ones = wide(x).transpose(x_axes), wide(w).transpose(w_axes), [1] * (x.ndim - 2)
    for axis, (gap, (low, high)) in enumerate(zip(lhs_dilation or ones, padding, strict=True), 2):
        positions = np.arange(-low, (x.shape[axis] - 1) * gap + 1 + high)
        is_element = (positions % gap == 0) & (positions >= 0) & (positions // gap < x.shape[axis])
        x = np.moveaxis(
            np.moveaxis(x.take(positions // gap, axis, mode="clip"), axis, -1) * is_element, -1, axis
        )
    x, w = (
        x.reshape(len(x), feature_group_count, -1, *x.shape[2:]),
        w.reshape(feature_group_count, -1, *w.shape[1:]),
    )
    total, sides = 0, list(zip(x.shape[3:], w.shape[3:], rhs_dilation or ones, window_strides, strict=True))
    for tap in np.ndindex(*w.shape[3:]):
        window = (
            slice(i * gap, n - (taps - 1 - i) * gap, step)
            for i, (n, taps, gap, step) in zip(tap, sides, strict=True)
        )
        total = total + np.einsum("ngc...,goc->ngo...", x[(..., *window)], w[(..., *tap)])
    return total.reshape(len(x), -1, *total.shape[3:]).transpose(np.argsort(out_axes))
