"""`accelerate(quantize_inputs=...)`, against the same rounding in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, lowered_for, on_abstract
from oracle import assert_close, normal, wide
from problems import needs_kernels, needs_regions

import jaxgemm
from jaxgemm._backends.opencl.runtime.runtime import open_runtime


def layer(x, w):
    return jax.nn.relu(x @ w)


@needs_regions
@pytest.mark.parametrize("symmetric", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_rows_are_rounded_in_blocks_on_a_cpu(opencl, symmetric):
    if not open_runtime().description.byte_dot:
        pytest.skip("needs a CPU with a dot product of bytes")
    x, w = (
        normal((37, 96)),
        jaxgemm.quantize(normal((96, 50), seed=1), "int4", block=(32, 1), symmetric=symmetric),
    )
    x[1], x[2], x[3, 5] = 0, abs(x[2]), np.inf
    fast = jax.jit(jaxgemm.accelerate(layer, backend=opencl, quantize_inputs="int8"))
    (plan,) = jaxgemm.explain(fast, x, w)
    assert (plan.kernel, "rounded to int8" in plan.reason) == ("quantized_bytes", True)
    found, blocks = np.asarray(fast(x, w)), np.delete(wide(x), 3, 0).reshape(-1, 32)
    scale = np.abs(blocks).max(1, keepdims=True) / 127 + 1e-300
    assert_close(
        np.delete(found, 3, 0), np.maximum((np.round(blocks / scale) * scale).reshape(-1, 96) @ wide(w), 0)
    )
    assert np.isnan(found[3]).all()
    has_narrow_vectors = open_runtime().description.float_lanes < 16
    assert ("rounded" in str(jaxgemm.explain(fast, x[:2], w))) == has_narrow_vectors


@needs_kernels
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn])
def test_hopper_rounds_many_rows_for_weights_of_the_same_type(dtype):
    x = jax.ShapeDtypeStruct((1024, 1024), "bfloat16")
    w, int4 = (jax.eval_shape(lambda w, kind=kind: jaxgemm.quantize(w, kind), x) for kind in (dtype, "int4"))
    fast = jaxgemm.accelerate(layer, quantize_inputs=dtype)
    with on_abstract(H100):
        plans = [
            jaxgemm.explain(fast, *args)[0] for args in ((x, w), (x.update(shape=(8, 1024)), w), (x, int4))
        ]
    assert [("rounded" in x.reason, x.kernel == "hopper_8bit") for x in plans] == [
        (True, True),
        *[(False, False)] * 2,
    ]
    assert "mosaic_gpu" in lowered_for(H100, fast, x, w)


def test_other_types_are_refused():
    with pytest.raises(ValueError, match="quantize_inputs must be"):
        jaxgemm.accelerate(layer, quantize_inputs="int4")
