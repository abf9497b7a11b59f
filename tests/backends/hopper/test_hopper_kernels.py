"""The values of the kernels: on a Hopper card, or else under the interpreter with race detection."""

import ast
import re
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_problems import attention
from oracle import assert_right, random_arguments
from problems import (
    check,
    check_horizontal,
    gated,
    grouped,
    hopper,
    needs_kernels,
    on_hopper,
    product,
    program_of,
    quantized,
    run,
    sum_error,
    with_epilogue,
)

import jaxgemm
from jaxgemm._backends.hopper.choice.quantized import stages_rows
from jaxgemm._backends.hopper.config import FewRowsConfig, GemmConfig, GemvConfig, WeightOnlyConfig
from jaxgemm._backends.hopper.geometry import Geometry
from jaxgemm._core.blocks import INT4, INT8
from jaxgemm._core.formats import AFFINE
from jaxgemm._core.layout import Layout
from jaxgemm._core.problem import BOOL, F16, Addition, Elementwise, Input, Rearrangement
from jaxgemm._core.program import Builder, Program, Step
from jaxgemm._core.stacks import SliceView, SquareSums

pytestmark = needs_kernels
F32, BF16 = np.dtype(np.float32), np.dtype(jnp.bfloat16)
SHARED = {"batch": (2, 2), "a_batch": (2, 1), "b_batch": (1, 2), "alpha_batch": (1, 2), "beta_batch": (2, 1)}


@pytest.fixture(autouse=True)
def _no_races(capfd):
    yield
    assert "RACE DETECTED" not in capfd.readouterr().out  # JAX 0.11 prints a race; later versions raise


def config(tile_m, tile_n, **fields):
    return GemmConfig(tile_m=tile_m, tile_n=tile_n, **fields)


CASES = {
    "few rows, a cluster along k, the ring wraps": (
        {"m": 5, "n": 72, "k": 1100 - 4, "activation": "gelu", "c": (5, 72)},
        FewRowsConfig(cols=64, cluster=2, stages=2),
    ),
    "few rows, wide tiles, odd n, a batch": (
        {"m": 2, "n": 131, "k": 136, "kind": "f16", "transposes": "nt", **SHARED},
        FewRowsConfig(cols=128, cluster=1, stages=2),
    ),
    "ping-pong, bias, pre-activation": (
        {"m": 300, "n": 200, "k": 136, "activation": "gelu", "c": (1, 200), "preactivation_dtype": BF16},
        config(128, 128, ping_pong=True, cluster_m=2),
    ),
    "odd sizes, both transposed, whole c": (
        {
            "m": 131,
            "n": 133,
            "k": 77,
            "transposes": "tt",
            "activation": "relu",
            "c": (131, 133),
            "beta_batch": (),
        },
        config(128, 64, cluster_n=2),
    ),
    "loads shared both ways": ({"m": 130, "n": 72, "k": 136}, config(64, 64, cluster_m=2, cluster_n=2)),
    "the ring wraps": ({"m": 130, "n": 250, "k": 330, "kind": "f16", "transposes": "tn"}, config(128, 256)),
    "shared operands, column c": (
        {"m": 3, "n": 24, "k": 260, "kind": "f16", "c": (2, 1, 3, 1), "c_dtype": F32, **SHARED},
        config(64, 64, depth=2, tiles_per_block=3),
    ),
    "three consumers, scalar c, wide result": (
        {"m": 200, "n": 67, "k": 5, "transposes": "nt", "c": (1, 1), "out_dtype": F32},
        config(192, 96),
    ),
    "narrow tiles read in place": (
        {"m": 104, "n": 136, "k": 77, "transposes": "tn"},
        config(64, 64, cluster_m=2),
    ),
    "swapped, whole c, a narrow last chunk": (
        {"m": 150, "n": 136, "k": 72, "activation": "relu", "c": (150, 136), "preactivation_dtype": BF16},
        config(128, 104, swap=True, ping_pong=True),
    ),
    "swapped, shared operands, bias": (
        {"m": 50, "n": 264, "k": 70, "kind": "f16", "c": (2, 1, 1, 264), **SHARED},
        config(256, 40, swap=True),
    ),
    "swapped, both transposed, column c": (
        {"m": 70, "n": 72, "k": 64, "transposes": "tt", "c": (70, 1)},
        config(64, 128, swap=True),
    ),
    "ragged bands": ({"m": 170, "n": 70, "k": 8}, config(64, 64, group=2, ping_pong=True)),
    "split k in TF32": (
        {"m": 70, "n": 33, "k": 301, "kind": "tf32", "activation": "silu", "c": (1, 33), "alpha_batch": ()},
        config(64, 64, splits=3),
    ),
    "TF32, b loaded by threads": (
        {"m": 140, "n": 150, "k": 130, "kind": "tf32"},
        config(128, 128, ping_pong=True, threads_load_b=True, depth=2),
    ),
    "odd n, b loaded by threads": (
        {"m": 5, "n": 259, "k": 300, "kind": "f16", **SHARED},
        config(64, 128, threads_load_b=True, tiles_per_block=1, splits=2),
    ),
    "TF32, b through registers": (
        {"m": 90, "n": 150, "k": 300, "kind": "tf32", "activation": "silu", "c": (1, 150)},
        config(128, 72, swap=True, a_in_registers=True, depth=2),
    ),
    "TF32, rows of a through registers": (
        {"m": 150, "n": 100, "k": 70, "kind": "tf32", "transposes": "nt"},
        config(128, 64, a_in_registers=True),
    ),
    "TF32, a through registers": (
        {"m": 300, "n": 100, "k": 70, "kind": "tf32", "transposes": "tt"},
        config(128, 64, a_in_registers=True, ping_pong=True, cluster_n=2),
    ),
    "swapped, few rows, odd n, whole c": (
        {"m": 3, "n": 133, "k": 70, "transposes": "nt", "c": (3, 133)},
        config(64, 8, swap=True),
    ),
    "swapped and split": ({"m": 11, "n": 136, "k": 200}, config(64, 16, swap=True, splits=2)),
    "two vectors, stored as columns": ({"m": 1, "n": 1, "k": 200, "transposes": "tn"}, config(64, 32)),
    "wider than one wgmma": ({"m": 136, "n": 384, "k": 72, "transposes": "tn"}, config(128, 320)),
    "a tile that ends inside a strip": (
        {"m": 200, "n": 200, "k": 141, "transposes": "tn", "activation": "relu", "c": (1, 200)},
        config(192, 96),
    ),
    "a tile that ends inside a strip, k contiguous in a": (
        {"m": 140, "n": 168, "k": 136, "kind": "f16", "c": (140, 168)},
        config(128, 80, ping_pong=True, cluster_m=2),
    ),
    "whole strips of an unpadded b": ({"m": 72, "n": 136, "k": 77, "transposes": "tn"}, config(64, 128)),
    "a shared load that is wider than the tile": (
        {"m": 100, "n": 136, "k": 72},
        config(64, 72, swap=True, cluster_m=2),
    ),
    "one row, odd n, bias, pre-activation": (
        {"m": 1, "n": 251, "k": 88, "activation": "gelu", "c": (1, 251), "preactivation_dtype": F32},
        GemvConfig(),
    ),
    "one row, shared operands, scalar c": (
        {"m": 1, "n": 6, "k": 16, "kind": "f16", "transposes": "tn", "c": (2, 1, 1, 1), **SHARED},
        GemvConfig(),
    ),
    "one row in exact f32, an empty last part": (
        {"m": 1, "n": 7, "k": 32, "kind": "f32", "c": (1, 7)},
        GemvConfig(splits=3),
    ),
    "exact f32": ({"m": 72, "n": 40, "k": 128, "kind": "f32", "transposes": "nt"}, config(128, 64)),
    "exact f32, both transposed, a short last span": (
        {
            "m": 70,
            "n": 75,
            "k": 650,
            "kind": "f32",
            "transposes": "tn",
            "batch": (2,),
            "a_batch": (1,),
            "b_batch": (2,),
        },
        config(128, 80),
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(3)
def test_product(case):
    fields, chosen = CASES[case]
    check(hopper(), product(**fields), chosen)


def test_exact_f32_keeps_extreme_values():
    largest = np.finfo(np.float32).max
    finite = [largest, -largest, 1.2345678e30, 1 / 3, 1.2345678e-30, 1.2345678e-37, 0.0, -3.0]
    a = np.zeros((16, 64), np.float32)
    a[0, :8] = finite
    a[1, 0], a[2, 1], a[3, 2], a[4, :2] = np.inf, -np.inf, np.nan, (np.inf, -np.inf)
    b = np.zeros((64, 16), np.float32)
    b[:8, :8] = np.eye(8)
    b[:3, 8] = 1e-3, 1e-3, 1e-37
    (result,) = run(hopper(), product(16, 16, 64, "f32"), None, (a, b))
    with np.errstate(invalid="ignore"):
        expected = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_array_equal(result[1:], expected[1:])
    # XLA's CPU code, which the interpreter runs on, flushes the subnormal parts of the smallest value.
    checked = [0, 1, 2, 3, 4, 6, 7] if hopper().interpret else range(8)
    np.testing.assert_array_equal(result[0, checked], expected[0, checked])


def test_one_row_keeps_a_nan_in_its_own_column():
    problem = product(1, 13, 16)
    a, b = random_arguments(problem)
    b[:, [0, 12]] = np.nan  # aligned loads take these along with the rows before and after
    (result,) = run(hopper(), problem, None, (a, b))
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(result)), [0, 12])


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 1030), (jnp.bfloat16, 2056)])
def test_add(dtype, size):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=(rows, size)).astype(dtype) for rows in (2, 1))
    b[0, 3] = np.nan
    beta = np.array([0, 0.5], np.float32)
    problem = Addition(size=size, dtype=a.dtype, batch=(2,), a_batch=(2,), b_batch=(1,), beta_batch=(2,))
    (result,) = run(hopper(), problem, None, (a, b, beta))
    expected = np.stack([a[0].astype(np.float64), a[1].astype(np.float64) + 0.5 * b[0].astype(np.float64)])
    np.testing.assert_array_equal(np.float32(result), np.float32(expected.astype(dtype)))


@pytest.mark.parametrize(("dtype", "cols"), [(F32, 1028), (BF16, 72), (F16, 37)])
def test_a_program_on_each_element(dtype, cols):
    steps, x = Builder(), np.random.default_rng(0).normal(size=(2, cols)).astype(dtype)
    is_label = steps.apply("eq", steps.apply("to_float", steps.input(0)), steps.input(1))
    power = steps.apply("exp", steps.apply("sub", 0, steps.input(2)))
    program = steps.finish(steps.apply("select", is_label, steps.constant(-1), power))
    values = np.float32([[cols - 1, 0.5], [3, 2]])
    problem = Elementwise(shape=x.shape, dtype=dtype, values=2, program=program)
    (result,) = run(hopper(), problem, None, (x, values))
    expected = np.where(np.arange(cols) == values[:, :1], -1, np.exp(np.float64(x) - values[:, 1:]))
    np.testing.assert_allclose(np.float64(result), expected, rtol=max(float(jnp.finfo(dtype).eps), 1e-6))


@pytest.mark.parametrize(
    ("dtype", "shape", "layout", "k_first"),
    [
        ("uint8", (1, 144, 16), None, False),
        ("uint16", (2, 8, 136), None, False),
        ("uint32", (1, 68, 12), None, False),
        ("uint32", (1, 67, 3), None, False),
        ("uint16", (2, 121, 3), None, False),
        ("uint8", (2, 3, 32), Layout(16, 1, group=3), True),
        ("uint16", (1, 9, 12), Layout(3, 4, group=2, k_fastest=True, interleave=True), False),
    ],
)
def test_rearrange(dtype, shape, layout, k_first):
    fields = dict(zip(("batch", "rows", "cols"), shape, strict=True))
    check(hopper(), Rearrangement(**fields, dtype=np.dtype(dtype), layout=layout, k_first=k_first))


def rich(name, inputs, results, *sizes, **fields):
    return with_epilogue(product(*sizes, **fields), name, [Input(*x) for x in inputs], results)


@pytest.mark.parametrize(
    ("problem", "chosen"),
    [
        (
            rich(
                "scale, bias, residual",
                [((140, 1), F32), ((1, 136), BF16), ((140, 136), BF16)],
                [BF16],
                140,
                136,
                72,
            ),
            config(128, 128, ping_pong=True),
        ),
        (
            rich(
                "scale, bias, residual",
                [((70, 136), BF16), ((70, 1), BF16), ((70, 136), F16)],
                [BF16],
                70,
                136,
                72,
            ),
            config(128, 40, swap=True),
        ),
        (rich("mask", [((70, 131), BOOL), ((1, 131), F32)], [F32], 70, 131, 40), config(64, 128)),
        (rich("roundings", [((70, 72), F32)], [BF16, F32, F16], 70, 72, 300), config(64, 64, splits=2)),
        (rich("mask", [((1, 131), BOOL), ((1, 1), F16)], [BF16], 1, 131, 16), GemvConfig()),
    ],
    ids=["every kind", "swapped", "a mask with odd rows", "three results of a split k", "one row"],
)
def test_several_inputs_and_results(problem, chosen):
    check(hopper(), problem, chosen)


@pytest.mark.parametrize(
    ("problem", "chosen"),
    [
        (rich("addend", [((140, 136), BF16, 0)], [BF16], 140, 136, 72), config(64, 128, ping_pong=True)),
        (rich("roundings", [((70, 72), F16, 2)], [BF16, F32, F16], 70, 72, 40), config(64, 48, swap=True)),
    ],
    ids=["the only result", "one of three, swapped"],
)
def test_a_result_stored_over_an_input(problem, chosen):
    assert Geometry(problem, chosen, hopper().chip).overwritten
    check(hopper(), problem, chosen)


def with_gate(m, n, k, *form):
    """Each half has a bias, and the gate's sums are stored too."""
    program = program_of(lambda z, c, d, gate: (jax.nn.silu(gate + d) * (z + c), gate), 3)
    biases, problem = (Input((1, n), BF16),) * 2, product(m, n, k, *form)
    return replace(problem, gated=True, program=program, inputs=biases, result_dtypes=(problem.dtype,) * 2)


def two_accumulators(tile_n, **fields):
    return config(128, tile_n, swap=True, ping_pong=True, **fields)


GATED = {
    "n contiguous": (with_gate(90, 136, 136), two_accumulators(40)),
    "k contiguous, an odd n": (with_gate(20, 67, 72, "f16", "nt"), two_accumulators(24, depth=2)),
    "a transposed a, shared loads": (
        with_gate(136, 72, 40, "bf16", "tn"),
        two_accumulators(128, cluster_n=2),
    ),
    "int4 with offsets": (
        quantized(with_gate(3, 21, 256, "bf16", "nt"), (INT4, 1, 128, F16, AFFINE)),
        WeightOnlyConfig(rows=8, cols=16, warpgroups=2),
    ),
    "int8 with columns' scales, n contiguous": (
        quantized(with_gate(9, 20, 48), (INT8, 1, None)),
        WeightOnlyConfig(rows=8, cols=32),
    ),
}


@pytest.mark.parametrize("name", GATED)
@pytest.mark.sampled(2)
def test_two_accumulators(name):
    check(hopper(), *GATED[name])


@pytest.mark.parametrize(
    "chosen", [config(128, 64), two_accumulators(64, splits=2)], ids=["unswapped", "split"]
)
def test_a_gate_refuses_a_config_that_parts_its_two_sums(chosen):
    with pytest.raises(ValueError, match="a gated product needs"):
        hopper().choose(with_gate(64, 64, 512), chosen)


def test_products_side_by_side_keep_their_own_weights_and_epilogues():
    problems = (
        quantized(product(3, 20, 128, "bf16", "nt", c=(1, 20)), (INT4, 1, 128)),
        quantized(gated(rich("gate", [((3, 9), BF16)], [F32], 3, 9, 128, "bf16", "nt")), (INT8, 1, 32)),
        quantized(product(3, 5, 128, "bf16", "nt", "relu"), (INT4,)),
    )
    check_horizontal(hopper(), problems, hopper().shared_config(problems))


GROUPED = {
    "rows, with a column and a ragged tile": grouped(product(150, 72, 70, c=(150, 1)), "m", 4),
    "terms": grouped(product(40, 136, 150, "bf16", "tn"), "k", 4),
    "terms with k contiguous": grouped(product(20, 24, 150, "tf32", "nt"), "k", 4),
    "int4 experts": grouped(quantized(product(21, 16, 64, "bf16", "nt", out_dtype=F32), (INT4,)), "m", 4),
}


@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_groups_keep_their_nans_and_sizes_stay_in_bounds(name):
    problem = GROUPED[name]
    arguments = a, b, sizes, *_ = random_arguments(problem)
    sizes[:, 0, 0] = 9, -5, 3, 2**31 - 1
    clean = run(hopper(), problem, None, arguments)
    assert_right(problem, arguments, clean, sum_error(hopper(), problem))
    if problem.grouped == "m":
        a[:, 9:12], spoilt = np.nan, np.s_[:, 9:12]
    else:
        (a if problem.transpose_a else a.mT)[:, 9:12] = (b.mT if problem.transpose_b else b)[:, 9:12] = np.nan
        spoilt = 2
    expected = np.array(clean[0], F32)
    expected[spoilt] = np.nan
    np.testing.assert_array_equal(np.float32(run(hopper(), problem, None, arguments)[0]), expected)


@pytest.mark.parametrize(
    "problem",
    [
        product(70, 128, 72, c=(70, 128)),
        quantized(product(3, 16, 128, "bf16", "nt", c=(1, 16)), (INT4, 1, 64)),
        pytest.param(product(9, 21, 13, c=(1, 21)), marks=pytest.mark.slow),  # which XLA slices and pads
    ],
    ids=lambda problem: problem.summary,
)
def test_every_argument_can_be_a_layer_of_a_stack(problem):
    layers = [random_arguments(problem, seed) for seed in range(2)]
    stacks = [SliceView(np.stack(arrays), np.int32(5)) for arrays in zip(*layers, strict=True)]
    assert_right(problem, layers[1], run(hopper(), problem, None, stacks), sum_error(hopper(), problem))


@pytest.mark.parametrize(
    ("problem", "chosen"),
    [
        (product(5, 24, 264, c=(5, 1), c_dtype=F32), FewRowsConfig(cols=64, cluster=2, stages=1)),
        (
            quantized(product(5, 24, 264, "bf16", "nt", c=(5, 1), c_dtype=F32), (INT8,)),
            WeightOnlyConfig(rows=8, cols=16, warpgroups=2),
        ),
    ],
    ids=["floats", "int8"],
)
@pytest.mark.parametrize(("m", "width"), [(5, 264), (37, 56), (20, 104), (8, 4200)])
@pytest.mark.sampled(3)
def test_a_few_rows_sum_the_squares_of_a_norm(problem, chosen, m, width):
    """Short rows share a warp, and long ones take a loop."""
    problem = replace(problem, m=m, k=max(264, width), inputs=(Input((m, 1), F32),))
    *factors, _ = random_arguments(problem)
    rows = factors[0][:, :width] * 2
    results = run(hopper(), problem, chosen, [*factors, SquareSums(rows, (m, 1))])
    squares = np.square(np.float64(rows)).sum(1, keepdims=True)
    assert_right(problem, [*factors, squares], results, sum_error(hopper(), problem))


def test_chosen_experts_are_read_in_place():
    problem = product(1, 24, 40, batch=(3,), a_batch=(1,), b_batch=(3,))
    (a, experts), ids = random_arguments(problem), np.int32([2, 7, 0])
    results = run(
        hopper(), problem, FewRowsConfig(cols=64, cluster=1, stages=1), [a, SliceView(experts, ids)]
    )
    assert_right(problem, [a, experts[[2, 2, 0]]], results, sum_error(hopper(), problem))


@pytest.mark.parametrize("chosen", [config(64, 128), config(128, 40, swap=True)], ids=["plain", "swapped"])
@pytest.mark.sampled(2)
def test_a_result_is_stored_in_parts(chosen):
    problem = replace(product(70, 320, 40, c=(1, 320)), parts=(64, 192, 64))
    parts = run(hopper(), problem, chosen, arguments := random_arguments(problem))
    assert [x.shape[1] for x in parts] == [64, 192, 64]
    assert_right(problem, arguments, [np.concatenate(parts, 1)], sum_error(hopper(), problem))


def move(dtype, rows, cols):
    return Rearrangement(batch=1, rows=rows, cols=cols, dtype=np.dtype(dtype)), None


def case(name):
    fields, chosen = CASES[name]
    return product(**{key: x for key, x in fields.items() if key != "activation"}), chosen


STAGED = {  # each has a last step that only some warps take
    "two tiles of rows": (product(21, 16, 640, "bf16", "nt", out_dtype=F32), INT4, 16, 1),
    "odd rows, two warpgroups": (product(5, 9, 1152, "f16", "nt", out_dtype=F32), INT4, 8, 2),
    "f32 rows": (product(1, 16, 576, "f32", "nt"), INT8, 8, 1),
}


def with_stage(name):
    problem, dtype, rows, warpgroups = STAGED[name]
    return quantized(problem, (dtype,)), WeightOnlyConfig(rows=rows, cols=16, warpgroups=warpgroups)


@pytest.mark.parametrize("name", STAGED)
@pytest.mark.sampled(2)
def test_rows_that_go_through_shared_memory(name):
    problem, chosen = with_stage(name)
    assert stages_rows(problem, chosen.rows, chosen.cols)
    check(hopper(), problem, chosen)


def with_default(*sides):
    problem = quantized(product(3, 16, 256, "bf16", "nt", out_dtype=F32), *sides)
    return problem, hopper().choose(problem).config


def expanding(transposes, side):
    return quantized(product(20, 80, 160, "bf16", transposes, out_dtype=F32), side), config(64, 24, swap=True)


def with_groups(name):
    return GROUPED[name], hopper().choose(GROUPED[name]).config


def weighted_by_products(dtype):
    """Attention with equal scores, so that no exponential is rounded. In bf16 the weights would be."""
    program = Program((Step("accumulator"), Step("constant", literal="0x0p0")), (1, 0))
    problem = replace(attention(70, 64, 40, dtype=dtype), program=program, statistics="")
    return problem, hopper().choose(problem).config


# For each piece of inline code, a kernel that uses it.
PIECES = {
    "store_chunk": lambda: case("odd sizes, both transposed, whole c"),
    "stage": lambda: case("a tile that ends inside a strip, k contiguous in a"),
    "load_staged": lambda: case("swapped, whole c, a narrow last chunk"),
    "store_transposed": lambda: case("swapped, few rows, odd n, whole c"),
    "gather": lambda: case("one row, odd n, bias, pre-activation"),
    "scatter": lambda: move("uint32", 67, 3),
    "fill": lambda: move("uint16", 121, 3),
    "start_from_registers": lambda: case("TF32, a through registers"),
    "start_on_strips": lambda: case("a tile that ends inside a strip"),
    "load_transposed": lambda: case("TF32, b loaded by threads"),
    "transpose_square": lambda: move("uint8", 144, 16),
    "clear_outside": lambda: with_groups("terms"),
    "warp_sum": lambda: with_groups("int4 experts"),
    "load_words": lambda: with_default((INT8,)),
    "multiply": lambda: with_default((INT4,)),
    "start_copies": lambda: with_stage("two tiles of rows"),
    "await_copies": lambda: with_stage("odd rows, two warpgroups"),
    "hidden_zero": lambda: (with_default((INT8, 1, 128), (INT8, 1, 128))[0], config(256, 32)),
    "meet": lambda: with_stage("odd rows, two warpgroups"),
    "start_product": lambda: weighted_by_products("float16"),
    "start_sum": lambda: weighted_by_products("float32"),
    "meet_blocks": lambda: case("few rows, a cluster along k, the ring wraps"),
    "gather_from_blocks": lambda: case("few rows, a cluster along k, the ring wraps"),
    "load_codes": lambda: expanding("nt", (INT4, 1, 32)),
    "finish_in_loop": lambda: expanding("nn", (INT8, 1, 32)),
    "in_order_of_lines": lambda: expanding("nn", (INT4, 1, 32)),
    "as_floats": lambda: expanding("nn", (INT8,)),
    "multiply_add": lambda: expanding("nt", (INT4, 1, 32, BF16, AFFINE)),
    "rough_quotient": lambda: expanding("nt", (INT4, 1, 32, F32, AFFINE)),
    "repeat_columns": lambda: expanding("nt", (INT8, 1, 16)),
    "start_afresh": lambda: with_default((INT8, 1, 128), (INT8, 1, 128)),
}


def test_every_piece_of_inline_code_is_compared_with_its_stand_in():
    kernels = Path(jaxgemm.__file__).parent / "_backends/hopper"
    with_stand_ins = {
        node.name
        for path in kernels.glob("inline/*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and any("interpret" in x.arg for x in node.args.kwonlyargs)
    }
    assert with_stand_ins == {*PIECES, "sums_of_warps"}  # which needs a tail, and has its test among those
    assert [x.name for x in kernels.glob("[!i]*/*.py") if re.search("inline_mgpu|mlir", x.read_text())] == []


@pytest.mark.skipif(not on_hopper(), reason="needs an NVIDIA Hopper GPU")
@pytest.mark.parametrize("piece", PIECES)
def test_inline_code_agrees_with_its_stand_in_bit_for_bit(piece):
    """On small integers every sum is exact, in whatever order."""
    problem, chosen = PIECES[piece]()
    rng, called = np.random.default_rng(0), set()
    arguments = [np.asarray(rng.integers(0, 8, x.shape)).astype(x.dtype) for x in problem.arguments]
    sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
    try:
        jax.make_jaxpr(lambda *arrays: hopper().launch(problem, chosen, *arrays))(*arguments)
    finally:
        sys.setprofile(None)
    assert piece in called
    on_card = run(hopper(), problem, chosen, arguments)
    with jax.default_device(jax.devices("cpu")[0]):
        interpreted = run(replace(hopper(), interpret=True), problem, chosen, arguments)
    assert [x.tobytes() for x in on_card] == [x.tobytes() for x in interpreted]
