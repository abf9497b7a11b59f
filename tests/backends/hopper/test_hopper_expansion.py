"""Quantized weights that wgmma's threads expand: on a Hopper card, or else under the interpreter."""

import jax.numpy as jnp
import numpy as np
import pytest
from oracle import expanded, random_arguments
from problems import check, grouped, hopper, needs_kernels, product, quantized, run

from jaxgemm._backends.hopper.config import GemmConfig
from jaxgemm._backends.hopper.geometry import Geometry
from jaxgemm._core.blocks import E4M3, E5M2, INT4, INT8
from jaxgemm._core.formats import AFFINE, SCALED, TABLES, ZERO_POINT, Scaled
from jaxgemm._core.problem import BF16, F16, F32

pytestmark = needs_kernels


@pytest.fixture(autouse=True)
def _no_races(capfd):
    yield
    assert "RACE DETECTED" not in capfd.readouterr().out


def swapped(tile_m, tile_n, **fields):
    return GemmConfig(tile_m=tile_m, tile_n=tile_n, swap=True, **fields)


CASES = {
    "int4 in groups, a residual": (
        quantized(product(40, 136, 640, "bf16", "nt", "relu", (40, 136)), (INT4, 1, 128)),
        swapped(128, 48, depth=4),
    ),
    "short groups with offsets, odd sizes, two bands": (
        quantized(product(19, 261, 203, "f16", "nt", c=(1, 261)), (INT4, 1, 16, F16, AFFINE)),
        swapped(256, 16, depth=2),
    ),
    "a table, split k": (
        quantized(product(24, 72, 384, "bf16", "nt"), (INT4, 1, 96, F32, Scaled("nf4"))),
        swapped(64, 24, splits=2),
    ),
    "the backward product": (
        quantized(product(32, 200, 136), (INT4, 64, 1, BF16, ZERO_POINT)),
        swapped(192, 32, depth=2),
    ),
    "the same with a table, blocks that straddle tiles, split k": (
        quantized(product(24, 330, 523, "f16"), (INT4, 48, 1, F32, Scaled("nf4"))),
        swapped(128, 24, depth=4, splits=2),
    ),
    "groups of 24 along k that 32 lines share, two bands": (
        quantized(product(20, 300, 100, "bf16", "nt"), (INT4, 32, 24, F32, AFFINE)),
        swapped(256, 24),
    ),
    "int8 with columns' scales, shared loads": (
        quantized(product(40, 72, 144, "bf16", "nt"), (INT8, 1, None)),
        swapped(64, 16, cluster_n=2),
    ),
    "fp8 in blocks, n contiguous, a batch": (
        quantized(product(20, 144, 160, batch=(2,), a_batch=(1,), b_batch=(2,)), (E4M3, 128, 128)),
        swapped(128, 32, ping_pong=True),
    ),
    "a narrow tile, whose step is no longer than a run": (
        quantized(product(3, 990, 304, "f16"), (E4M3, 1, 128, BF16, AFFINE)),
        swapped(192, 16),
    ),
    "experts, with a factor for each row": (
        grouped(quantized(product(70, 72, 128, "bf16", "nt", c=(70, 1)), (INT4, 1, 64)), "m", 3),
        swapped(64, 32),
    ),
    "experts in the input's gradient, a wide result": (
        grouped(quantized(product(50, 80, 72, out_dtype=F32), (INT8, 32, 1)), "m", 3),
        swapped(64, 16),
    ),
}


STAGED = {
    "offsets, a last step that is not full, two bands": (
        quantized(product(19, 261, 384, "bf16", "nt"), (INT4, 1, 32, F32, AFFINE)),
        swapped(256, 24, depth=4),
    ),
    "one step has all of a line's, shared loads": (
        quantized(product(40, 72, 128, "f16", "nt"), (INT8, 1, 16, F16, ZERO_POINT)),
        swapped(64, 16, depth=2, cluster_n=2),
    ),
    "experts with a table, a short last group": (
        grouped(quantized(product(70, 72, 240, "bf16", "nt"), (INT4, 1, 32, F32, Scaled("nf4"))), "m", 3),
        swapped(64, 32, depth=2),
    ),
}


@pytest.mark.parametrize("name", STAGED)
@pytest.mark.sampled(2)
def test_scales_that_come_with_the_codes(name):
    assert Geometry(*STAGED[name], hopper().chip).staged_runs
    check(hopper(), *STAGED[name])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_values(name):
    check(hopper(), *CASES[name])


FORMS = [
    *((dtype, SCALED) for dtype in (INT4, INT8, E4M3, E5M2)),
    (INT4, ZERO_POINT),
    (INT4, AFFINE),
    *((INT4, Scaled(x)) for x in TABLES),
]


@pytest.mark.parametrize(("dtype", "form"), FORMS, ids=str)
@pytest.mark.parametrize(("kind", "transposes", "block"), [("bf16", "nt", (1, 32)), ("f16", "nn", (32, 1))])
@pytest.mark.sampled(8)
def test_each_weight_is_within_two_roundings(dtype, form, kind, transposes, block):
    """Its scale's and its own. NF4's values are rounded too, and so is the rest of an offset."""
    kind = "bf16" if dtype == E5M2 else kind  # which f16 rows do not take
    problem = quantized(product(128, 64, 128, kind, transposes), (dtype, *block, F32, form))
    _, *weights = random_arguments(problem)
    (found,) = run(hopper(), problem, swapped(64, 128), [np.eye(128, dtype=problem.dtype), *weights])
    (exact, sizes), info = expanded(problem.b, weights, 64, 128), jnp.finfo(problem.dtype)
    roundings = (3 if form.table == "nf4" else 2) * sizes
    bound = float(info.eps) / 2 * roundings + 9 * float(info.smallest_subnormal)  # codes are up to 17 units
    assert (abs(np.float64(found).T - exact) <= bound).all()
