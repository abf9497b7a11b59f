"""One suite for every backend's kernels. Hopper's and the TPU's run under their interpreters, if need be."""

import random
import time
from dataclasses import replace

import jax
import numpy as np
import oracle
import problems
import pytest
import random_run
from problems import EPILOGUES, check, product, with_epilogue

from jaxgemm._backends.interpreter import InterpreterBackend
from jaxgemm._backends.tpu.backend import TpuBackend
from jaxgemm._core.problem import BF16, BOOL, F16, F32, MAX_INPUTS, MAX_MATRIX_INPUTS, MAX_RESULTS, Input
from jaxgemm._core.program import OPERATIONS, Builder
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._dispatch import registry

M, N, K = 21, 70, 45
KINDS = [(1, M, 1), (2, 1, N), (2, M, N), (1, 1, 1), (1, M, N), (2, 1, 1)]
QUANTIZING = ["interpreter", "opencl", pytest.param("hopper", marks=problems.needs_kernels)]


@pytest.fixture(params=["xla", *QUANTIZING, "tpu"])
def device(request, capfd):
    if request.param == "hopper":
        yield problems.hopper()
        assert "RACE DETECTED" not in capfd.readouterr().out  # JAX 0.11 prints a race; later versions raise
        return
    with jax.default_device(jax.devices("cpu")[0]):
        if request.param == "opencl":
            request.getfixturevalue("opencl")
        interpreters = {"interpreter": InterpreterBackend(), "tpu": TpuBackend("TPU v5 lite", interpret=True)}
        yield interpreters.get(request.param) or registry.open_backend(request.param)


def batched(kind, transposes="nn"):
    return product(M, N, K, kind, transposes, batch=(2,), a_batch=(2,), b_batch=(1,))


@pytest.mark.parametrize("name", ["batch norm", "mask", "backward", "roundings"])
@pytest.mark.slow
def test_epilogues(device, name):
    index = list(EPILOGUES).index(name)
    inputs = [
        Input(KINDS[(index + 1 + i) % len(KINDS)], BOOL if letter == "b" else (BF16, F32, F16)[i])
        for i, letter in enumerate(EPILOGUES[name][1])
    ]
    problem = batched(("bf16", "f16")[index % 2], ("nn", "nt", "tn", "tt")[index % 4])
    check(device, with_epilogue(problem, name, inputs, [problem.dtype, F32, F16]))


@pytest.mark.slow
def test_a_program_at_every_limit(device):
    vectors = [shape for shape in KINDS if 1 in shape[1:]]
    shapes = [(2, M, N)] * MAX_MATRIX_INPUTS + [vectors[i % 4] for i in range(MAX_INPUTS - MAX_MATRIX_INPUTS)]
    builder, totals = Builder(), [0]
    for index in range(MAX_INPUTS):
        totals.append(builder.apply(("add", "mul", "sub")[index % 3], totals[-1], builder.input(index)))
    fields = {"inputs": tuple(Input(shape, F32) for shape in shapes), "result_dtypes": (F32,) * MAX_RESULTS}
    check(device, replace(batched("bf16"), program=builder.finish(*totals[-MAX_RESULTS:]), **fields))


@pytest.mark.slow
def test_every_operation(device):
    """Row i of the result is operation i, on two inputs that hold it in its domain."""
    builder, names = Builder(), sorted(OPERATIONS)
    row, x, y = map(builder.input, range(3))
    less, more = builder.apply("lt", x, y), builder.apply("gt", x, builder.constant(1))
    special = {"and": (less, more), "or": (less, more), "not": (less,), "select": (less, x, y)}
    result = 0
    for index, name in enumerate(names):
        binary = name in ("add", "sub", "mul", "div", "max", "min", "pow", "eq", "ne", "lt", "le", "gt", "ge")
        value = builder.apply(name, *special.get(name, (x, y) if binary else (x,)))
        if name in oracle.PREDICATES:
            value = builder.apply("select", value, builder.constant(1), builder.constant(0))
        result = builder.apply("select", builder.apply("eq", row, builder.constant(index)), value, result)
    inputs = Input((len(names), 1), F32), Input((1, 32), F32), Input((1, 32), F32)
    problem = replace(
        product(len(names), 32, 8, out_dtype=F32), program=builder.finish(result), inputs=inputs
    )
    arguments = oracle.random_arguments(problem)
    xs = np.linspace(0.125, 2.0625, 32, dtype=F32)[None] * np.float32(1 + 2.0**-12)
    arguments[2:] = (
        np.arange(len(names), dtype=F32)[:, None],
        xs,
        np.where(np.arange(32) % 4, xs[:, ::-1], xs),
    )
    (actual,) = problems.run(device, problem, None, arguments)
    values = {"x": oracle.wide(arguments[3][0]), "y": oracle.wide(arguments[4][0])}
    x, y = values.values()
    given = {"and": (x < y, x > 1), "or": (x < y, x > 1), "not": (x < y,), "select": (x < y, x, y)}
    for index, name in enumerate(names):
        arity = len(next(step for step in problem.program.steps if step.op == name).args)
        expected = oracle.OPERATIONS[name](*given.get(name, (x, y)[:arity]))
        np.testing.assert_allclose(actual[index], oracle.wide(expected), rtol=2e-6, atol=2e-7, err_msg=name)


def test_roundings_keep_the_range_of_their_type(device):
    values = np.float32(
        [[65504, 65519.9, 65520, -1e9, 2.0**-24, 2.0**-25, 3e-8, 1 + 2.0**-11, np.inf, np.nan, 3.4e38]]
    )
    program = problems.program_of(
        lambda z, x: (x.astype(F16).astype(F32) + z, x.astype(BF16).astype(F32) + z), 1
    )
    fields = {"program": program, "inputs": (Input(values.shape, F32),), "result_dtypes": (F32, F32)}
    problem = replace(product(1, values.size, 8), **fields)
    results = problems.run(
        device, problem, None, [np.zeros(x.shape, x.dtype) for x in problem.arguments[:2]] + [values]
    )
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(results, [np.float32(values.astype(dtype)) for dtype in (F16, BF16)])


@pytest.mark.slow
def test_random_products(device, request):
    for index in range(200 if request.config.getoption("long") else 5):
        problem, config = random_run.draw_case(device, 1, index, largest=140)
        if device.name != "xla" or hasattr(problem, "program"):
            check(device, problem, config, seed=index)


@pytest.mark.parametrize("name", problems.QUANTIZED)
def test_quantized_products(device, name):
    problem = problems.QUANTIZED[name]
    if isinstance(device, TpuBackend):
        with pytest.raises(UnsupportedError, match="no quantized kernels"):
            device.choose(problem)
    elif (
        device.name == "xla"
    ):  # which expands into the float type, and so rounds the weights unless that is f32
        a = problem.a if problem.a.is_quantized else replace(problem.a, dtype=F32)
        check(device, replace(problem, a=a, result_dtypes=(F32,)))
    else:
        check(device, problem)


@pytest.mark.parametrize("device", QUANTIZING, indirect=True)
@pytest.mark.slow
def test_random_quantized_products(device, request):
    is_slow = getattr(device, "interpret", False)
    for index in range(200 if request.config.getoption("long") else 1 if is_slow else 6):
        check(device, *random_run.draw_case(device, 1, index, 140 if is_slow else 300, quantized=True), index)


@pytest.mark.parametrize("side", ["m", "k"])
def test_grouped_products(device, side):
    problem = problems.grouped(
        product(M, N, K, "f32", "nn" if side == "m" else "tn", "relu", (1, N)), side, 5
    )
    if device.takes_groups:
        check(device, problem)
    else:
        with pytest.raises(UnsupportedError, match="no grouped kernels"):
            device.choose(problem)


@pytest.mark.parametrize("device", QUANTIZING, indirect=True)
@pytest.mark.slow
def test_random_grouped_products(device, request):
    is_slow = getattr(device, "interpret", False)
    for index in range(200 if request.config.getoption("long") else 1 if is_slow else 5):
        check(device, *random_run.draw_case(device, 1, index, 140, grouped=True), index)


@pytest.mark.parametrize("device", [*QUANTIZING, "tpu"], indirect=True)
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_random_moves(device, request):
    draw = random.Random(0)
    for _ in range(100 if request.config.getoption("long") else 3):
        check(device, problems.draw_move(draw, largest=40))


def hangs_at_case_1(pipe, args):
    while pipe.send(("ready", None)) or (index := pipe.recv()) is not None:
        pipe.send(("started", ("kernel", f"number {index}")))
        time.sleep(600 * (index == 1))


@pytest.mark.slow
def test_the_random_run_names_a_case_that_hangs_and_goes_on(capsys):
    args = random_run.parse(["--cases", "3", "--jobs", "1", "--patience", "1"])
    assert random_run.supervise(args, hangs_at_case_1) == ["case 1 of seed 0 hangs: number 1"]
    assert "3 cases" in capsys.readouterr().out
