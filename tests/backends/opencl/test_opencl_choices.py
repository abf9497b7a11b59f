"""Choosing, refusing and scheduling, on recorded descriptions of devices. None of it needs one."""

import itertools
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from opencl_harness import BF16, F16, F32, F64, config, product

from jaxgemm import OpenCLConfig, UnsupportedError
from jaxgemm._backends.opencl.choice.defaults import default_config, weight_layout, worth_a_callback
from jaxgemm._backends.opencl.choice.rules import check_config, check_problem, fits
from jaxgemm._backends.opencl.choice.search import candidates, selftest_configs, within_arm_limits
from jaxgemm._backends.opencl.codegen.epilogue import EXPRESSIONS, _statements
from jaxgemm._backends.opencl.codegen.gemm import schedule_product
from jaxgemm._backends.opencl.codegen.job import fit_group, split_launch
from jaxgemm._backends.opencl.description import Description, describe_named
from jaxgemm._core.layout import Layout
from jaxgemm._core.program import OPERATIONS, Program, Step
from jaxgemm._tools.cli.kernel import kernel_source

G610, G52, T860, PANFROST = map(describe_named, ("Mali-LODX r0p0", "G52", "t860", "Mali-G610 (Panfrost)"))
AVX2 = Description(
    name="pthread-AMD EPYC",
    driver="Portable Computing Language 3.0-rc2",
    is_cpu=True,
    compute_units=2,
    float_lanes=8,
    max_group_size=4096,
    max_group_shape=(4096, 4096, 4096),
    max_allocation=8589934592,
    local_memory=524288,
    fp64=True,
)
H100 = Description(
    name="NVIDIA H100 80GB HBM3",
    driver="NVIDIA CUDA 580.178.04",
    compute_units=132,
    max_group_size=1024,
    max_group_shape=(1024, 1024, 64),
    max_allocation=21254373376,
    local_memory=49152,
    unified_memory=False,
    fp64=True,
)
AVX512, NEON = replace(AVX2, float_lanes=16), replace(AVX2, float_lanes=4, local_memory=32768)
every_device = pytest.mark.parametrize(
    "device", [G610, G52, T860, PANFROST, AVX2, AVX512, NEON, H100], ids=lambda device: device.name
)


def prepacked(problem, device):
    return problem.stored_as(b=weight_layout(problem.k, problem.n, problem.dtype, device))


@pytest.mark.parametrize(
    ("name", "model", "architecture"),
    [
        ("Mali-LODX r0p0", "G610", "valhall"),
        ("Mali-G610 MC6 r0p0", "G610", "valhall"),
        ("Mali-G610 (Panfrost)", "G610", "valhall"),
        ("Mali-G78AE", "G78", "valhall"),
        ("Mali-G310", "G310", "valhall"),
        ("Immortalis-G715", "G715", "valhall"),
        ("Mali-G720-Immortalis MC12", "G720", "fifth_generation"),
        ("Mali-G1-Ultra", "G1", "fifth_generation"),
        ("Mali-G999", "G999", "fifth_generation"),
        ("Mali-G31", "G31", "bifrost"),
        ("Mali-G51BIG", "G51", "bifrost"),
        ("Mali-G52LIT r1p0", "G52", "bifrost"),
        ("Mali-T628", "T628", "midgard"),
        ("QUALCOMM Adreno(TM)", None, "gpu"),
    ],
)
def test_names(name, model, architecture):
    device = replace(G610, name=name)
    assert (device.mali_model, device.architecture) == (model, architecture)


@every_device
@pytest.mark.slow
def test_defaults_fit_and_need_at_most_a_packed_copy_of_each_operand(device):
    sizes = itertools.product((1, 3, 40, 1000), (1, 5, 777), (1, 2050), (F32, F16, BF16, F64), (0, 1, 2, 3))
    for m, n, k, dtype, flags in sizes:
        problem = product(m, n, k, dtype, transpose_a=flags == 1, transpose_b=flags == 2)
        problem = prepacked(problem, device) if flags == 3 else problem
        chosen = default_config(problem, device)
        check_config(problem, chosen, device)
        assert set(schedule_product(problem, chosen, device).scratch) <= {"packed a", "packed b"}
        if flags == 3:
            assert "packed b" not in schedule_product(problem, chosen, device).scratch
        else:
            assert default_config(replace(problem, keeps_layout=True), device).kernel == "native"


@every_device
@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_a_new_m_seldom_needs_a_new_program(device, pack):
    programs = set()
    for m in range(1, 600):
        problem = prepacked(product(m, 768, 768), device) if pack else product(m, 768, 768)
        programs.add(schedule_product(problem, default_config(problem, device), device).launches[-1].source)
    assert len(programs) <= 6


def test_cpu_tiles_follow_the_registers():
    tiles = [default_config(product(1024, 1024, 1024), device) for device in (AVX2, AVX512, NEON)]
    assert [(tile.m0, tile.n0) for tile in tiles] == [(4, 24), (6, 64), (6, 16)]
    assert within_arm_limits(product(1024, 1024, 1024), AVX512) == config("reshaped_rhs", 8, 16, 4)


def test_automatic_images_fall_back_to_buffers():
    problem = prepacked(product(64, 512, 512), G610)
    narrow = replace(G610, max_image_shape=(64, 64))
    assert [default_config(problem, device).rhs_image for device in (G610, PANFROST, narrow)] == [
        True,
        False,
        False,
    ]


def test_only_a_mali_and_only_large_work_is_worth_a_callback():
    large, decode = product(512, 512, 512), product(1, 4096, 4096)
    assert worth_a_callback(large, G610)
    assert worth_a_callback(prepacked(decode, G610), G610)
    assert not any(worth_a_callback(large, device) for device in (AVX2, H100))
    assert not any(worth_a_callback(problem, G610) for problem in (product(64, 64, 64), decode))


@pytest.mark.parametrize(
    "fields",
    [
        {"kernel": "fast"},
        {"m0": 1_000_000},
        {"n0": -4},
        {"k0": 0},
        {"h0": 2.0},
        {"v0": "1\n#include <x>"},
        {"rhs_image": "yes"},
        {"local_size": 64},
        {"local_size": (1, 0)},
    ],
    ids=str,
)
def test_senseless_fields_are_refused_at_once(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        OpenCLConfig(**{"kernel": "native", "m0": 4, "n0": 4, "k0": 4} | fields)


def test_configs_are_plain_values():
    given = OpenCLConfig("native", m0=np.int64(4), n0=4, k0=4, rhs_image=1, local_size=[8, 2])
    assert repr(given) == "OpenCLConfig('native', m0=4, n0=4, k0=4, rhs_image=True, local_size=(8, 2))"
    assert {given} == {config("native", 4, 4, 4, rhs_image=True, local_size=(8, 2))}


IMAGE = config("reshaped_rhs", 4, 4, 4, rhs_image=True)


@pytest.mark.parametrize(
    ("problem", "refused", "device", "rule"),
    [
        (product(), config("native", 4, 9, 4), G610, "multiple of 4"),
        (product(), config("native", 64, 128, 4), G610, "at most 512 elements"),
        (product(), config("reshaped", 4, 4, 32), G610, "at most 16"),
        (product(), config("native", 4, 4, 4, rhs_transpose=True), G610, "packs nothing"),
        (product(), config("reshaped_rhs", 4, 4, 4, lhs_interleave=True), G610, "kernel='reshaped'"),
        (product(), config("reshaped_rhs", 4, 4, 4, v0=2), G610, "packs only b"),
        (product(), config("native", 4, 4, 4, h0=2), G610, "only main memory"),
        (product(), config("native", 3, 4, 4, h0=2), H100, "multiples of 4"),
        (product(), config("native", 4, 16, 512, v0=64, h0=64), AVX2, "bytes of local memory"),
        (product(), config("native", 4, 4, 4, local_size=(32, 16)), G52, "at most 384 items"),
        (product(), config("native", 4, 4, 4, local_size=(1, 1, 128)), H100, "along each axis"),
        (product(b_layout=Layout(8, 4)), config("reshaped_rhs", 4, 4, 4), G610, "b is packed as"),
        (product(dtype=BF16), IMAGE, G610, "float32 or float16"),
        (product(), replace(IMAGE, n0=3), G610, "n0, along which"),
        (product(), replace(IMAGE, k0=2, rhs_transpose=True), G610, "k0, along which"),
        (product(), replace(IMAGE, kernel="native"), G610, "whole pixels"),
        (product(), IMAGE, PANFROST, "cl_khr_image2d_from_buffer"),
        (product(k=70_000), IMAGE, G610, "CL_DEVICE_IMAGE2D_MAX_WIDTH"),
        (product(1, 1, 10**8), config("reshaped_rhs", 1, 16, 4), G610, "packed b takes"),
    ],
)
def test_refusals_name_the_rule(problem, refused, device, rule):
    with pytest.raises((ValueError, UnsupportedError), match=rule):
        check_config(problem, refused, device)


def test_every_block_size_of_arms_is_allowed():
    vectors = 2, 3, 4, 8, 16
    for kernel, m0, n0, k0 in itertools.product(
        ("native", "reshaped_rhs", "reshaped"), range(1, 9), vectors, vectors
    ):
        assert fits(product(), config(kernel, m0, n0, k0), G52)


@pytest.mark.parametrize(
    ("problem", "limit"),
    [
        (product(dtype=F64), "cl_khr_fp64"),
        (product(c=(1, 22), c_dtype=F64), "cl_khr_fp64"),
        (product(46341, 46341, 1, F16), "4294967296 .CL_DEVICE_MAX_MEM_ALLOC_SIZE"),
        (product(1, 1, 2**31, F16), "at most 2147483647"),
    ],
)
def test_what_the_device_cannot_hold_is_refused(problem, limit):
    with pytest.raises(UnsupportedError, match=limit):
        check_problem(problem, G610)


def test_groups_respect_the_smaller_limit():
    assert math.prod(fit_group((32, 16, 1), 1024, PANFROST)) == 256
    assert math.prod(fit_group((32, 8, 1), 128, G52)) == 128


@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (1, 1, 10**8), (10**6, 8, 64), (1, 50257, 4096)])
def test_no_launch_comes_near_the_time_out(sizes):
    """At 4 GFLOP/s, a tenth of the G52's peak, each piece takes under a tenth of a second."""
    problem = product(*sizes)
    chosen = default_config(problem, G52)
    launches = schedule_product(problem, chosen, G52).launches
    launch = launches[0]
    pieces = list(split_launch(launch, launch.group, G52))
    padded = [-(-size // step) * step for size, step in zip(launch.grid, launch.group, strict=True)]
    assert sum(math.prod(piece.size) for piece in pieces) == math.prod(padded)
    for piece in pieces:
        assert not any(size % step for size, step in zip(piece.size, launch.group, strict=True))
        assert 2 * math.prod(piece.size) * chosen.m0 * chosen.n0 * problem.k / len(launches) < 0.1 * 4e9


@every_device
@pytest.mark.parametrize("pack", [False, True])
def test_candidates_are_many_distinct_and_valid(device, pack):
    problem = prepacked(product(196, 512, 480), device) if pack else product(196, 512, 480)
    found = list(candidates(problem, device))
    assert found[0] == default_config(problem, device)
    assert len(set(found)) == len(found) > 10
    assert all(fits(problem, candidate, device) for candidate in found)
    assert len({candidate.kernel for candidate in found[:16]}) == (2 if pack else 3)


def test_the_self_test_covers_what_the_device_has():
    on_libmali, on_mesa = (selftest_configs(product(n=24), device).values() for device in (G610, PANFROST))
    assert len({(each.kernel, each.rhs_image) for each in on_libmali}) == 6
    assert len({(each.kernel, each.rhs_image) for each in on_mesa}) == 3


def test_source_for_a_named_gpu_stands_alone():
    source = kernel_source(product(dtype=F16, f16_accumulation=True), config("reshaped_rhs", 4, 8, 4), "g610")
    assert {"#define M0 4", "#define N0 8", "#define SUM half"} <= set(source.splitlines())
    assert "#include" not in source
    with pytest.raises(ValueError, match="choose from G31"):
        kernel_source(product(), None, "Adreno")


@pytest.mark.slow
def test_every_operation_can_be_printed():
    assert set(EXPRESSIONS) == set(OPERATIONS)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 1e-45, -0.0, 0.1])
@pytest.mark.parametrize("dtype", [F32, F64])
def test_constants_are_printed_bit_for_bit(value, dtype):
    body = _statements(Program((Step("accumulator"), Step("constant", literal=value.hex())), (1,)), dtype)
    assert int(re.search(r"\((0x[0-9a-f]+)u", body)[1], 16) == np.array(value, dtype).view(
        f"u{dtype.itemsize}"
    )


def test_mesa_is_offered_no_image_with_f16_accumulation():
    mesa = replace(describe_named("G610"), driver="rusticl 25.0.7")
    problem = replace(product(64, 64, 64, F16), f16_accumulation=True)
    configs = [*candidates(problem, mesa), *selftest_configs(problem, mesa).values()]
    assert not any(config.rhs_image for config in configs)
    assert any(config.rhs_image for config in candidates(replace(problem, f16_accumulation=False), mesa))
