"""Cards that have only the kernel for a few rows. scripts/other_cards.py compiles it for them."""

import jax
import jax.numpy as jnp
import pytest
from inspection import lowered_for, on_abstract
from jax.sharding import AbstractDevice
from problems import needs_kernels

import jaxgemm

pytestmark = needs_kernels


def arguments(rows, dtype):
    w = jax.ShapeDtypeStruct((4096, 1024), "bfloat16")
    return w.update(shape=(rows, 4096)), jax.eval_shape(
        lambda w: jaxgemm.quantize(w, dtype, block=(128, 1)), w
    )


def planned(name, rows, dtype):
    with on_abstract(AbstractDevice(f"NVIDIA {name}", 64, "cuda")):
        return jaxgemm.explain(jaxgemm.accelerate(lambda x, w: x @ w), *arguments(rows, dtype))[0]


@pytest.mark.parametrize("name", ["A100-SXM4-80GB", "GeForce RTX 3090", "L4", "B200", "GeForce RTX 5090"])
def test_a_few_rows_by_quantized_weights_get_the_kernel(name):
    assert planned(name, 4, "int4").kernel == "hopper_weight_only"
    assert planned(name, 512, "int4").backend == "xla"


def test_what_a_card_lacks_stays_on_xla():
    assert "cannot convert fp8" in planned("A10G", 1, "float8_e4m3fn").reason
    assert planned("L40S", 1, "float8_e4m3fn").backend == "pallas"
    assert "Ampere or later" in planned("Tesla T4", 1, "int4").reason


def test_a_config_must_fit_in_shared_memory():
    config = planned("A100", 16, "int4").config
    large = type(config)(rows=16, cols=32, warpgroups=4, splits=1)

    def lowered(name):
        card = AbstractDevice(name, 64, "cuda")
        return lowered_for(card, lambda x, w: jaxgemm.gemm(x, w, config=large), *arguments(16, jnp.int4))

    assert "mosaic_gpu" in lowered("NVIDIA A100")
    with pytest.raises(ValueError, match="shared memory of NVIDIA L4"):
        lowered("NVIDIA L4")
