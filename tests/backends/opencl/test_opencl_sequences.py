"""Many brief launches as one, and kernels as functions, on a CPU's PoCL."""

import pickle
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pyopencl as cl
import pytest
from jax import lax
from opencl_harness import check_product, product
from oracle import assert_close, normal, wide
from problems import needs_regions

import jaxgemm
from jaxgemm._backends.opencl.codegen.assembly import Source
from jaxgemm._backends.opencl.runtime import helpers, pocl
from jaxgemm._backends.opencl.runtime.programs import Programs
from jaxgemm._backends.opencl.runtime.runtime import Runtime
from jaxgemm._backends.opencl.runtime.sequences import addresses_of
from jaxgemm._tools.bench import networks

pytestmark = needs_regions


@pytest.fixture
def launches(runtime, monkeypatch):
    """The names of the kernels that are enqueued."""
    if not pocl.may_call_functions(runtime.description):
        pytest.skip("needs PoCL on a CPU")
    names, enqueue = [], cl.enqueue_nd_range_kernel

    def noted(queue, kernel, *args):
        names.append(kernel.function_name)
        return enqueue(queue, kernel, *args)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", noted)
    return names


def in_float64(fn, *args):
    with jax.enable_x64(True):
        return jax.jit(fn)(*jax.tree.map(lambda x: wide(x) if x.dtype == np.float32 else x, args))


@pytest.mark.parametrize("cores", [1, 7])
def test_each_step_sees_all_of_the_one_before(runtime, use, launches, cores):
    """With more items than threads, too. The filters are constants, and the matrix is an argument."""
    use(Runtime(runtime.device, replace(runtime.description, compute_units=cores)))
    x, w, filters = normal((1, 12, 13, 16), (16, 16), (3, 3, 16, 16))

    def network(x, w):
        for _ in range(24):
            own = filters.astype(x.dtype) / 48
            x += lax.conv_general_dilated(x, own, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = (x + x @ w / 16)[:, ::-1]
            x *= lax.rsqrt((x * x).mean(-1, keepdims=True))
        return x

    fast = jax.jit(jaxgemm.accelerate(network, backend="opencl"))
    for own in abs(x), np.ones_like(x), x:
        assert_close(fast(own, w), in_float64(network, own, w), 2e-5)
    launches.clear()
    with ThreadPoolExecutor(3) as pool:
        results = set(pool.map(lambda _: np.asarray(fast(x, w)).tobytes(), range(50)))
    assert (len(results), launches) == (1, ["sequence"] * 50)


@pytest.mark.parametrize(("is_stacked", "values"), [(False, "nf4"), (True, "int4")])
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_a_token_is_one_launch(launches, is_stacked, values):
    sizes = networks.Decoder(layers=9, width=128, hidden=192, heads=4, key_heads=2, vocabulary=64, context=40)

    def weights(name, *spec):
        x = networks.draw(name, *spec)
        return jaxgemm.quantize(x, values, block=(32, 1)) if name.endswith("matrix") else x

    params, others = sizes.parameters(weights, is_stacked), (np.int32(37), *normal(*[sizes.cache_shape] * 2))
    floats = sizes.parameters(lambda *x: np.asarray(weights(*x), np.float32), is_stacked)
    fast = jax.jit(jaxgemm.accelerate(sizes.step, backend="opencl"))
    assert_close(fast(params, *others), in_float64(sizes.step, floats, *others), 2e-5)
    launches.clear()
    jax.block_until_ready(fast(params, *others))
    assert launches == ["sequence"]


def test_addresses_are_read_from_objects_only_where_they_hold_them():
    class Holder:
        def __init__(self, array):
            self.__array__ = array.__array__

    for _ in range(2):
        arrays = [np.zeros(9)[i:] for i in range(3)]
        for given in arrays, [*map(Holder, arrays)]:
            assert [*addresses_of(given)] == [x.ctypes.data for x in arrays]


@pytest.mark.parametrize("limit", [1 << 16, resource.RLIM_INFINITY])
def test_local_memory_stays_off_a_small_stack(runtime, launches, monkeypatch, limit):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    own = Runtime(runtime.device, replace(runtime.description, local_memory=1 << 20))
    check_product(own, product(m=9))
    assert not any("#define AS_FUNCTION" in x.text for x in own.session.programs._built)


def test_a_helper_builds_its_share_without_jax(runtime, launches, tmp_path):
    """Nothing else would show its failure, which only costs time."""
    source = Source("fill", "__kernel void fill(__global int *x) { *x = 1; }")
    command = [sys.executable, "-c", f"{helpers._PROGRAM}assert 'jax' not in sys.modules"]
    subprocess.run(command, input=pickle.dumps(([source], tmp_path)), check=True)
    assert Programs(runtime.session.context, lambda: tmp_path).has(source)
