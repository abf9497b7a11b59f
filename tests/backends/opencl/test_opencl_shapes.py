"""The shapes of Arm Compute Library's own test sets, each once."""

import json
from pathlib import Path

import pytest
from opencl_harness import F32, check_product, config, product

SETS = json.loads((Path(__file__).parent / "arm_shapes.json").read_text())["sets"]
# This pads both operands, so that the small shapes do not each need a program of their own.
RESHAPED = config("reshaped", 4, 8, 4, lhs_transpose=True)


@pytest.mark.parametrize("name", SETS)
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_arms_shapes(runtime, name):
    for shape in SETS[name]:
        m, n, k, batch = shape["m"], shape["n"], shape["k"], tuple(shape["batch"])
        shared = (1,) * len(batch)
        problem = product(
            m,
            n,
            k,
            batch=batch,
            a_batch=batch,
            b_batch=shared if "b_batch" in shape else batch,
            c=(*shared, 1, n) if "3d" in name else (*batch, m, n),
            c_dtype=F32,
            alpha_batch=shared,
            beta_batch=shared,
            transpose_b=name == "matmul_image_rhs_t",
        )
        if "image" in name:
            chosen = config("native", 3, 4, 4, rhs_image=bool(runtime.description.image_pitch_alignment))
        else:
            chosen = RESHAPED if "matmul" in name or "small" in name else None
        check_product(runtime, problem, chosen)
