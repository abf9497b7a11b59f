"""Every kernel at small, ragged sizes. CI runs this file on PoCL, under Oclgrind and on Intel's runtime."""

import ctypes
import mmap
import random
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from opencl_harness import BF16, F16, F32, F64, check_product, check_quantized, config, disguised, product
from problems import grouped, quantized
from random_run import draw_case

from jaxgemm import OpenCLConfig, UnsupportedError
from jaxgemm._backends.opencl.backend import OpenCLBackend
from jaxgemm._backends.opencl.choice.defaults import weight_layout
from jaxgemm._backends.opencl.choice.rules import fits
from jaxgemm._backends.opencl.codegen import assembly as kernels
from jaxgemm._backends.opencl.codegen import job
from jaxgemm._backends.opencl.codegen.gemm import schedule_addition, schedule_product
from jaxgemm._backends.opencl.codegen.quantized import (
    BlockedConfig,
    BytesConfig,
    DotsConfig,
    schedule_quantized,
)
from jaxgemm._backends.opencl.codegen.rearrange import schedule_rearrangement
from jaxgemm._backends.opencl.description import cpu_features
from jaxgemm._backends.opencl.runtime.runtime import Runtime
from jaxgemm._core.blocks import E4M3, INT4, INT8
from jaxgemm._core.formats import AFFINE, TABLES, ZERO_POINT, Scaled
from jaxgemm._core.layout import Layout
from jaxgemm._core.opencl_config import FAMILIES, lhs_layout, rhs_layout
from jaxgemm._core.problem import INT32, Addition, Rearrangement

BIAS = {"c": (1, 22), "c_dtype": F32, "alpha_batch": (), "beta_batch": ()}
TRANSPOSES = [(False, False), (False, True), (True, False), (True, True)]
PACKING = [
    config("reshaped_rhs", 5, 4, 3, h0=2, rhs_interleave=True),
    config("reshaped_rhs", 4, 3, 8, h0=3, rhs_transpose=True),
    config("reshaped", 7, 2, 16, v0=2, h0=4, lhs_interleave=True, rhs_transpose=True, rhs_interleave=True),
    config("reshaped", 3, 16, 2, v0=3, lhs_transpose=True),
]


@pytest.mark.parametrize(("transpose_a", "transpose_b"), TRANSPOSES)
def test_native_reads_every_transpose_in_place(mali, transpose_a, transpose_b):
    problem = product(transpose_a=transpose_a, transpose_b=transpose_b, activation="relu", **BIAS)
    assert not check_product(mali, problem, config("native", 4, 4, 4)).scratch


@pytest.mark.parametrize("packing", PACKING, ids=repr)
@pytest.mark.slow
def test_packing_families_with_a_shared_b(mali, packing):
    problem = product(batch=(3,), a_batch=(3,), b_batch=(1,), c=(1, 1, 22), c_dtype=F32, activation="relu")
    check_product(mali, problem, packing)
    check_product(mali, problem.stored_as(lhs_layout(packing), rhs_layout(packing)))


@pytest.mark.parametrize(("dtype", "transposed"), [(F32, False), (F16, True), (BF16, False)])
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_local_memory_kernels(as_cpu, nvidia, dtype, transposed):
    problem = product(29, 22, 37, dtype, transpose_a=transposed, transpose_b=transposed, **BIAS)
    blocked = config("native", 4, 8, 16, v0=1 if dtype == BF16 else 3, h0=2)
    kernel_names = [
        check_product(device, problem, blocked).launches[0].source.kernel for device in (as_cpu, nvidia)
    ]
    assert kernel_names == ["gemm_blocked", "gemm_local"]


def test_cpu_tiles(as_cpu):
    check_product(as_cpu, product(13, 100, 9), config("reshaped_rhs", 6, 64, 4))
    dots = check_product(as_cpu, product(5, 22, 35, F16, transpose_b=True), config("native", 2, 4, 16))
    assert "#define DOT_PRODUCTS 1" in dots.launches[0].source.text


def test_whole_vectors_take_the_aligned_path(mali, nvidia):
    problem = product(12, 20, 24, c=(12, 20), c_dtype=F16, preactivation_dtype=BF16, activation="relu")
    for device, tile in (mali, config("native", 8, 8, 4)), (nvidia, config("native", 4, 4, 8, v0=2, h0=2)):
        assert "#define OUT_ALIGNED 1" in check_product(device, problem, tile).launches[0].source.text


def test_tiles_larger_than_the_matrix(mali):
    check_product(mali, product(3, 5, 2, transpose_a=True), config("native", 8, 16, 16))


def test_every_operand_broadcasts_on_its_own(mali):
    batches = {"a_batch": (2, 1, 2), "b_batch": (1, 3, 2), "alpha_batch": (2, 1, 1), "beta_batch": (1, 1, 2)}
    check_product(mali, product(5, 6, 7, batch=(2, 3, 2), c=(1, 3, 1, 5, 1), c_dtype=BF16, **batches))


def test_doubles(mali):
    if not mali.description.fp64:
        pytest.skip("the device has no cl_khr_fp64")
    check_product(mali, product(dtype=F64, activation="relu", **BIAS))


def test_intels_runtime_has_what_ci_installs_it_for(runtime):
    """Or else the tests of half arithmetic and images would be skipped there without anyone noticing."""
    device = runtime.description
    assert not (device.is_cpu and "Intel" in device.driver) or (device.fp16 and device.image_pitch_alignment)


@pytest.mark.parametrize("f16_accumulation", [False, True])
def test_f16_modes(mali, f16_accumulation):
    """2048 + 1 is 2048 in f16, so the sum shows which arithmetic was used."""
    problem = product(1, 1, 2100, F16, f16_accumulation=f16_accumulation)
    ones, out = np.ones(2100, F16), np.zeros(1, F16)
    mali.run(
        schedule_product(problem, config("native", 1, 1, 4, local_size=(1, 1)), mali.description),
        [ones, ones, out],
    )
    assert out[0] == (2048 if f16_accumulation and mali.description.fp16 else 2100)


@pytest.mark.parametrize("family", [config("native", 4, 8, 8), *PACKING], ids=repr)
def test_half_arithmetic(mali, family):
    if not mali.description.fp16:
        pytest.skip("the device has no cl_khr_fp16")
    assert (
        "#define SUM half"
        in check_product(mali, product(dtype=F16, f16_accumulation=True, **BIAS), family)
        .launches[-1]
        .source.text
    )


@pytest.mark.parametrize(("dtype", "f16_accumulation"), [(F32, False), (F16, False), (F16, True)])
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        (config("native", 3, 8, 2), {"n": 20}),
        (config("native", 3, 2, 8), {"k": 28, "transpose_b": True}),
        (config("reshaped_rhs", 4, 4, 3, h0=2, rhs_interleave=True), {}),
        (config("reshaped_rhs", 4, 3, 8, h0=2, rhs_transpose=True), {"b_layout": Layout(3, 8, 2, True)}),
        (config("reshaped", 4, 16, 4, v0=2, lhs_transpose=True), {}),
        (config("reshaped", 5, 4, 4, rhs_transpose=True), {}),
    ],
)
def test_images(mali, family, fields, dtype, f16_accumulation):
    if not mali.description.image_pitch_alignment:
        pytest.skip("the device has no cl_khr_image2d_from_buffer")
    problem = product(
        dtype=dtype, f16_accumulation=f16_accumulation, batch=(2,), a_batch=(2,), b_batch=(2,), **fields
    )
    assert check_product(mali, problem, replace(family, rhs_image=True)).images


@pytest.mark.parametrize(
    ("name", "dtype", "m"), [("Mali-G52", F32, 257), ("Mali-LODX r0p0", F16, 7), ("Mali-T860", BF16, 2)]
)
@pytest.mark.slow
def test_mali_defaults_on_prepacked_weights(runtime, name, dtype, m):
    board = disguised(runtime, name)
    check_product(board, product(m, 18, 9, dtype, b_layout=weight_layout(9, 18, dtype, board.description)))


def test_long_launches_are_split_in_every_direction(runtime, monkeypatch):
    monkeypatch.setitem(job._WORK_PER_CORE, "valhall", 20_000)
    board = disguised(runtime, "Mali-G610", compute_units=1)
    problem = product(21, 38, 19, batch=(2,), a_batch=(2,), b_batch=(1,), activation="relu")
    split = check_product(board, problem, config("native", 4, 4, 4, local_size=(8, 4)))
    pieces = board.session.bind(split).launches[0].pieces
    assert len(split.launches) == 5
    assert [len({piece.offset[axis] for piece in pieces}) for axis in range(3)] == [2, 2, 2]


@pytest.mark.slow
def test_random_configs_run_right_or_are_refused(mali, as_cpu, request):
    rng = random.Random(0)
    cheap_builds = "Portable" not in mali.device.platform.name
    left = 300 if request.config.getoption("long") else 24 if cheap_builds else 6
    while left:
        flags = "lhs_transpose", "lhs_interleave", "rhs_transpose", "rhs_interleave", "rhs_image"
        drawn = OpenCLConfig(
            FAMILIES[left % 3],
            m0=rng.randint(1, 9),
            n0=rng.choice((1, 2, 3, 4, 5, 8, 16, 24)),
            k0=rng.choice((1, 2, 3, 4, 8, 16, 20)),
            v0=rng.choice((1, 1, 2, 3)),
            h0=rng.choice((1, 1, 2, 5)),
            local_size=rng.choice((None, None, (1, 1), (3, 5, 2))),
            **{flag: rng.random() < 0.4 for flag in flags},
        )
        sizes = [rng.choice((rng.randint(1, 40), 4 * rng.randint(1, 8))) for _ in range(3)]
        modes = {name: rng.random() < 0.5 for name in ("transpose_a", "transpose_b", "f16_accumulation")}
        problem = product(*sizes, rng.choice((F32, F16, BF16)), c=tuple(sizes[:2]), c_dtype=F32, **modes)
        device = rng.choice((mali, as_cpu))
        if fits(problem, drawn, device.description):
            check_product(device, problem, drawn)
            left -= 1
        else:
            with pytest.raises((ValueError, UnsupportedError)):
                check_product(device, problem, drawn)


@pytest.mark.parametrize("values", [(INT4, 1, 32, F16, AFFINE), (INT8, 1, None), (E4M3, 4, 64)], ids=str)
def test_a_mali_splits_k_and_loads_16_bytes_of_quantized_weights(mali, values):
    job = check_quantized(mali, quantized(product(1, 22, 512, F16, transpose_b=True), values))
    text = job.launches[0].source.text
    assert "#define WIDE_LOADS 1" in text
    assert "#define SPLITS 8" in text


@pytest.mark.parametrize(
    ("m", "block"), [(1, (1, 32)), (3, (1, 8, F16, AFFINE)), (5, (4, 256, BF16)), (2, (1, None))]
)
@pytest.mark.slow
def test_a_cpu_reads_4_bit_weights_in_vectors_of_words(as_cpu, m, block):
    job = check_quantized(as_cpu, quantized(product(m, 70, 296, transpose_b=True), (INT4, *block)))
    assert "#define WORD_LANES 1" in job.launches[0].source.text


@pytest.mark.slow
def test_the_last_step_of_words_may_overlap_the_one_before(as_cpu):
    job = check_quantized(
        as_cpu, quantized(product(2, 21, 352, transpose_b=True), (INT4, 1, 32, F16, AFFINE))
    )
    assert "#define OVERLAPS 1" in job.launches[0].source.text


@pytest.mark.parametrize("dotting_cpu", ["AVX2-8"], indirect=True)
@pytest.mark.parametrize("n", [1, 9])
@pytest.mark.parametrize("size", [2.0**-120, 2.0**-63, 1.0, 2.0**110])
def test_nibbles_on_top_of_words_keep_f32s_range_and_read_nothing_before_b(dotting_cpu, n, size):
    """The weights start right after a page that cannot be read. One row has that size, and one has 1."""
    problem, rng = quantized(product(2, n, 200, transpose_b=True), (INT4, 1, 8)), np.random.default_rng(0)
    a = (rng.uniform(0.5, 1.5, (2, 200)) * [[size], [1]]).astype(F32)
    values, scales = rng.integers(-8, 8, (n, 200)), rng.uniform(1, 2, (n, 25)).astype(F32)
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data), mmap.PAGESIZE, 0) == 0
    b, result = pages[mmap.PAGESIZE :][: 100 * n], np.zeros((2, n), F32)
    b[:] = (values[:, ::2] & 15 | values[:, 1::2] << 4 & 255).ravel()
    runtime = Runtime(dotting_cpu.device, dotting_cpu.description)
    job = schedule_quantized(problem, DotsConfig(m0=2, n0=2), runtime.description)
    runtime.run(job, [a, b, scales, result])
    weights = values * scales.repeat(8, 1).astype(F64)
    assert (abs(result - a @ weights.T) <= 2.0**-22 * a.astype(F64) @ abs(weights.T)).all()


@pytest.mark.parametrize("dotting_cpu", ["AVX2-8"], indirect=True)
def test_nibbles_on_top_of_words_keep_a_tiny_input_beside_ordinary_ones(dotting_cpu):
    """Each line of the weights picks one input."""
    problem = quantized(product(2, 200, 200, transpose_b=True), (INT4, 1, 8))
    a, result = np.random.default_rng(0).uniform(0.5, 1.5, (2, 200)).astype(F32), np.zeros((2, 200), F32)
    a[0, ::3] *= 2.0**-120
    a[1, ::5] *= 2.0**110
    values = np.eye(200, dtype=np.uint8)
    job = schedule_quantized(problem, DotsConfig(m0=2, n0=2), dotting_cpu.description)
    dotting_cpu.run(job, [a, values[:, ::2] | values[:, 1::2] << 4, np.ones((200, 25), F32), result])
    np.testing.assert_array_equal(result, a)


INTEGER_WEIGHTS = [
    (INT4, 1, 32, F16),
    (INT4, 1, 64, F32, ZERO_POINT),
    (INT8, 1, 16, F32, AFFINE),
    (INT8, 1, None),
]


@pytest.fixture(params=["PLAIN-4", "PLAIN-16", "VNNI-16", "AVX2-8"])
def dotting_cpu(request, as_cpu):
    """Named by its instruction, and the floats in a vector."""
    (dot, lanes), own = request.param.split("-"), as_cpu.description
    feature = {"VNNI": "avx512_vnni", "AVX2": "avx2"}.get(dot)
    if feature and not (own.byte_dot and feature in cpu_features()):
        pytest.skip(f"needs a CPU with {feature}")
    traits = {"driver": own.driver, "is_cpu": True, "float_lanes": int(lanes)}
    return disguised(as_cpu, own.name, as_cpu.session.transfer, byte_dot=dot, **traits)


@pytest.mark.parametrize("weights", INTEGER_WEIGHTS)
@pytest.mark.slow
@pytest.mark.sampled(5)
def test_dot_products_of_bytes_on_a_cpu(dotting_cpu, weights):
    problem = quantized(product(13, 53, 320, transpose_b=True), weights, (INT8, 1, 32))
    check_quantized(dotting_cpu, problem, BytesConfig(m0=2, vectors=2, k0=128, v0=4, h0=1))


@pytest.mark.parametrize("dotting_cpu", ["AVX2-8"], indirect=True)
@pytest.mark.parametrize("table", TABLES)
def test_tables_are_looked_up_in_whole_words(dotting_cpu, table):
    problem = quantized(product(2, 9, 144, transpose_b=True), (INT4, 1, 16, F16, Scaled(table)))
    job = check_quantized(dotting_cpu, problem)
    assert f"#define SHORT_TABLE {int(table != 'nf4')}" in job.launches[0].source.text


@pytest.mark.parametrize("dotting_cpu", ["PLAIN-4", "PLAIN-16"], indirect=True)
def test_a_swapped_result_is_transposed_in_vectors_of_any_width(dotting_cpu):
    problem = quantized(product(37, 75, 96, transpose_b=True), (INT4, 1, 32))
    check_quantized(dotting_cpu, problem, BlockedConfig(m0=3, vectors=2, k0=32, v0=7, h0=2))


@pytest.mark.parametrize(
    ("m", "k", "weights", "rows"),
    [
        (1, 352, (INT4, 1, 32, F16), (INT8, 1, 32)),  # the last step overlaps
        (3, 320, (INT4, 1, 64, F32, ZERO_POINT), (INT8, 1, 64)),
        (5, 296, (INT4, 1, 8, F16, AFFINE), (INT8, 1, 8)),  # or is left over
        (2, 256, (INT4, 1, None), (INT8, 1, None)),
    ],
)
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_a_few_int8_rows_meet_4_bit_weights_as_bytes(dotting_cpu, m, k, weights, rows):
    job = check_quantized(dotting_cpu, quantized(product(m, 21, k, transpose_b=True), weights, rows))
    assert {"#define WORD_LANES 1", f"#define BYTE_DOT {dotting_cpu.description.byte_dot}"} <= {
        *job.launches[0].source.text.splitlines()
    }


@pytest.mark.slow
def test_a_cpus_blocks_of_even_height_cover_all_rows(as_cpu):
    """Three blocks of up to 16 rows take 12, 12 and 9."""
    check_product(as_cpu, product(33, 40, 50), OpenCLConfig("native", m0=4, n0=8, k0=16, v0=4, h0=2))


@pytest.mark.parametrize("weights", INTEGER_WEIGHTS)
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_a_mali_sums_bytes_with_arms_dot_product(runtime, monkeypatch, weights):
    """The built-in function is spelled out as its extension defines it."""
    arm_dot = "#define arm_dot(a, b) (a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w)\n"
    monkeypatch.setattr(kernels, "read_file", lambda name, read=kernels.read_file: arm_dot + read(name))
    mali = disguised(runtime, "Mali-G610", has_arm_dot=True, has_integer_dot=False)
    job = check_quantized(mali, quantized(product(13, 22, 320, transpose_b=True), weights, (INT8, 1, 32)))
    assert "#define INTEGER_STEPS 1" in job.launches[0].source.text


def test_exact_sums_of_int8(mali, as_cpu):
    problem = quantized(product(11, 22, 64, transpose_b=True, out_dtype=INT32), (INT8,), (INT8,))
    for device in mali, as_cpu:
        check_quantized(device, problem)


@pytest.mark.slow
def test_random_quantized_products(mali, as_cpu, request):
    cheap_builds = "Portable" not in mali.device.platform.name
    for index in range(300 if request.config.getoption("long") else 24 if cheap_builds else 4):
        runtime = (mali, as_cpu)[index % 2 * cheap_builds]
        problem, chosen = draw_case(OpenCLBackend(runtime, "cpu"), 2, index, largest=80, quantized=True)
        check_quantized(runtime, problem, chosen)


@pytest.mark.slow
def test_random_grouped_products(mali, as_cpu, request):
    cheap_builds = "Portable" not in mali.device.platform.name
    for index in range(300 if request.config.getoption("long") else 30 if cheap_builds else 3):
        runtime = (mali, as_cpu)[index % 2 * cheap_builds]
        problem, chosen = draw_case(OpenCLBackend(runtime, "cpu"), 2, index, largest=50, grouped=True)
        (check_quantized if problem.is_quantized else check_product)(runtime, problem, chosen)


@pytest.mark.parametrize("side", ["m", "k"])
def test_groups_are_carried_from_launch_to_launch(runtime, monkeypatch, side):
    monkeypatch.setitem(job._WORK_PER_CORE, "valhall", 50_000)
    board, problem = disguised(runtime, "Mali-G610", compute_units=1), grouped(product(13, 22, 39), side, 4)
    assert len(check_product(board, problem, config("native", 4, 4, 4)).launches) > 2


def test_a_planted_off_by_one_is_caught(runtime, monkeypatch):
    def mutated(name, read=kernels.read_file):
        return read(name).replace("k_begin) % K0)", "k_begin) % K0 - 1)")

    monkeypatch.setattr(kernels, "read_file", mutated)
    monkeypatch.setattr(kernels, "_join", kernels._join.__wrapped__)
    with pytest.raises(AssertionError, match="wrong, first at"):
        check_product(runtime, product(), config("native", 2, 2, 4))


def test_oclgrind_reports_a_planted_overrun(runtime, capfd):
    if "Oclgrind" not in runtime.description.name:
        pytest.skip("only Oclgrind can survive an overrun")
    overrun = schedule_product(product(4, 4, 4), config("native", 4, 4, 4), runtime.description)
    runtime.run(overrun, [np.ones(16, F32), np.ones(15, F32), np.ones(16, F32)])
    assert "\n\tKernel: gemm_native" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("dtype", "layout", "k_first"),
    [
        ("u1", None, False),
        ("u4", None, False),
        ("u2", Layout(4, 8, 3, True, True), False),
        ("u1", Layout(16, 1), True),
    ],
)
def test_moves(mali, dtype, layout, k_first):
    x = np.random.default_rng(0).integers(1, 256, (2, 19, 37)).astype(dtype)
    problem = Rearrangement(batch=2, rows=19, cols=37, dtype=x.dtype, layout=layout, k_first=k_first)
    out = np.ones(problem.out_shape, dtype)
    mali.run(schedule_rearrangement(problem, mali.description), [x, out])
    np.testing.assert_array_equal(out, layout.pack(jnp.asarray(x), k_first=k_first) if layout else x.mT)


def test_addition(mali):
    a, b = np.random.default_rng(0).integers(-99, 99, (2, 3, 37)).astype(F16)
    problem = Addition(size=37, dtype=F16, batch=(3,), a_batch=(3,), b_batch=(1,), beta_batch=(3,))
    beta, out = np.array([2, 0, -1], F32), np.empty_like(a)
    mali.run(schedule_addition(problem, mali.description), [a, b[0], beta, out])
    np.testing.assert_array_equal(out, a + beta[:, None] * b[0])


@pytest.mark.parametrize(
    ("m", "transpose_b", "packed"), [(1, False, False), (2, True, False), (1, False, True)]
)
def test_few_rows_split_k_on_a_mali(runtime, m, transpose_b, packed):
    board = disguised(
        runtime, "Mali-G610 (Panfrost)", driver="rusticl" * ("NVIDIA" not in runtime.description.name)
    )
    layout = weight_layout(535, 70, F32, board.description) if packed else None
    job = check_product(board, product(m, 70, 535, transpose_b=transpose_b, b_layout=layout, c=(1, 70)))
    assert "#define SPLITS 8" in job.launches[0].source.text
