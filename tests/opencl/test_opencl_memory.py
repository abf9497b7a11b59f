"""Transfers, the buffer pool and prepacked weights, with the path of a Mali forced on the device at hand."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from opencl_harness import F32, check_product, config, disguised, product

import jaxgemm
from jaxgemm._opencl import memory
from jaxgemm._opencl.backend import OpenCLBackend
from jaxgemm._opencl.memory import Staging, Transfer
from jaxgemm._opencl.schedule import schedule_product
from jaxgemm._problem import Operands

A = np.arange(32, dtype=F32).reshape(4, 8)
W = np.arange(128, dtype=F32).reshape(8, 16)


@pytest.fixture
def board(runtime, use):
    with jax.default_device(jax.devices("cpu")[0]):
        if jax.default_backend() != "cpu":
            pytest.skip("weights are kept on the OpenCL device only when JAX runs on the CPU")
        yield use(disguised(runtime, "Mali-G610"))


@pytest.fixture
def uploads(monkeypatch):
    """The size of every upload."""
    sizes = []

    def upload(self, buffer, rows, pitch, original=Staging.upload):
        sizes.append(rows.nbytes)
        original(self, buffer, rows, pitch)

    monkeypatch.setattr(Staging, "upload", upload)
    return sizes


def multiply(a, b):
    return jaxgemm.gemm(a, b, backend="opencl")


def test_a_cpu_runtime_copies_nothing(runtime, uploads):
    check_product(runtime, product(m=200))
    assert len(uploads) == (0 if runtime.description.is_cpu else 2)


def test_prepacked_weights_are_uploaded_once_and_freed_when_dropped(board, uploads):
    packed = jaxgemm.prepack(W, backend="opencl")
    uploads.clear()
    for call in (multiply, jax.jit(multiply)) * 2:
        np.testing.assert_array_equal(call(A, packed), A @ W)
    assert sorted(uploads) == [A.nbytes] * 4 + [W.nbytes]
    assert len(board.retained._arrays) == 1
    del packed
    assert not board.retained._arrays


def test_reused_addresses_never_give_stale_weights(board):
    jitted = jax.jit(multiply)
    for scale in range(1, 6):  # each takes the place of the last
        np.testing.assert_array_equal(jitted(A, jaxgemm.prepack(scale * W, backend="opencl")), scale * A @ W)

    packed = jaxgemm.prepack(W, backend="opencl")
    jitted(A, packed).block_until_ready()
    doubled = jax.jit(lambda tree: jax.tree.map(lambda x: 2 * x, tree), donate_argnums=0)(packed)
    np.testing.assert_array_equal(jitted(A, doubled), 2 * A @ W)

    layers = jaxgemm.prepack(np.stack([W, -W, 3 * W]), backend="opencl")
    _, results = jax.lax.scan(lambda _, layer: (None, multiply(A, layer)), None, layers)
    np.testing.assert_array_equal(results, [A @ W, -A @ W, 3 * A @ W])


def test_the_pool_is_reused_and_bounded(runtime, monkeypatch):
    monkeypatch.setattr(memory, "POOL_BYTES", 10_000)
    staging = Staging(runtime.session.queue, Transfer.MAPPED)
    first = staging.borrow(1000)
    staging.give_back(first)
    assert staging.borrow(100) is not first
    assert staging.borrow(900) is first
    for size in [*range(1, 40), *range(3000, 12_000, 1000)]:
        staging.give_back(staging.allocate(size))
        assert sum(staging.idle_sizes) <= 10_000
        assert len(staging.idle_sizes) <= memory.POOL_BUFFERS


def test_a_call_takes_one_staging_buffer_for_each_array_and_one_packed_copy(runtime):
    board = disguised(runtime, "Mali-G610")
    for _ in range(3):
        check_product(board, product(8, 16, 12), config("reshaped_rhs", 4, 4, 4))
    assert sorted(board.session.staging.idle_sizes) == [
        4 * size for size in (8 * 12, 8 * 16, 12 * 16, 12 * 16)
    ]


def test_changing_shapes_leave_nothing_behind(runtime):
    board = disguised(runtime, "Mali-G610")
    ones = np.ones(4 * 1100, F32)
    for m in range(4, 1004):
        job = schedule_product(product(m, 4, 4), config("native", 4, 4, 4), board.description)
        out = np.empty(4 * m, F32)
        board.run(job, [ones[: 4 * m], ones[:16], out])
        assert (out == 4).all()
    last_arrays = weakref.ref(out)
    del job, out
    gc.collect()
    assert last_arrays() is None
    assert (len(board.session._bound), len(board.session.programs._built)) == (0, 1)
    assert len(board.session.staging.idle_sizes) <= memory.POOL_BUFFERS


def test_arrays_on_an_accelerator_go_through_the_host(runtime):
    backend, problem = OpenCLBackend(runtime, "cuda"), product(4, 16, 8)
    call = jax.jit(lambda a, b: backend.gemm(problem, backend.choose(problem).config, Operands(a, b))[0])
    np.testing.assert_array_equal(call(jnp.asarray(A), jnp.asarray(W)), A @ W)


def test_more_than_two_to_the_31_outputs(runtime, request):
    side = 46341
    if not request.config.getoption("long") or runtime.description.max_allocation < 2 * side**2:
        pytest.skip("needs --long, and a device that can allocate 4 GiB")
    column = (np.arange(side) % 43).astype("float16")
    out = np.asarray(multiply(column[:, None], column[None, :]))
    for row in 1, side // 2, side - 2, side - 1:
        np.testing.assert_array_equal(out[row], column[row] * column)
