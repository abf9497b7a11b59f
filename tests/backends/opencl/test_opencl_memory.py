"""Transfers, the buffer pool and prepacked weights, with the path of a Mali forced on the device at hand."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import equations, is_freed
from opencl_harness import F32, check_product, config, disguised, product

import jaxgemm
from jaxgemm._backends.opencl.backend import OpenCLBackend
from jaxgemm._backends.opencl.codegen.gemm import schedule_product
from jaxgemm._backends.opencl.runtime import memory
from jaxgemm._backends.opencl.runtime.memory import Staging, Transfer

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
    assert len(board.retained._copies) == 1
    del packed
    assert not board.retained._copies


def in_a_loop(a, weights):
    return jax.lax.fori_loop(0, 3, lambda i, y: y + multiply(a * i, weights), jnp.zeros((4, 16))) / 3


@pytest.mark.parametrize(
    "model",
    [
        multiply,
        in_a_loop,
        lambda a, weights: jax.vmap(lambda row: jaxgemm.matmul(row, weights, backend="opencl"))(a),
        lambda a, weights: jax.jvp(lambda a: multiply(a, weights), (a,), (a,))[1],
        jaxgemm.accelerate(jnp.matmul, backend="opencl"),
        jaxgemm.accelerate(multiply),
    ],
    ids=["gemm", "loop", "vmap", "jvp", "accelerate", "accelerated gemm"],
)
def test_weights_that_a_function_closes_over_are_uploaded_once(board, uploads, model):
    def close_over(weights):
        return jax.jit(lambda a: model(a, weights))

    weights = {scale: jaxgemm.prepack(scale * W, backend="opencl") for scale in (1, -2)}
    layers = {scale: close_over(packed) for scale, packed in weights.items()}
    uploads.clear()
    for _ in range(3):
        for scale in layers:
            np.testing.assert_array_equal(layers[scale](A), scale * A @ W)
            np.testing.assert_array_equal(multiply(A, weights[scale]), scale * A @ W)
    assert uploads.count(W.nbytes) == 2
    del layers, weights
    assert is_freed(lambda: board.retained._copies)


def test_a_closure_outlives_the_deletion_of_its_weights(board):
    packed = jaxgemm.prepack(W, backend="opencl")
    layer = jax.jit(lambda a: multiply(a, packed))
    layer(A).block_until_ready()
    jax.tree.leaves(packed)[0].delete()
    np.testing.assert_array_equal(layer(A), A @ W)
    assert not any(board.retained._copies.values())


def test_only_the_weights_themselves_stand_for_their_copy(board):
    """Their sums, conversions and reorderings are just as large."""
    stack = np.stack([scale * W for scale in range(1, 7)]).reshape(2, 3, *W.shape)
    packed, other = (jaxgemm.prepack(x, backend="opencl") for x in (stack, -2 * stack))
    rows = np.broadcast_to(A, (3, 2, *A.shape))

    @jax.jit
    def products(a, rows, other):
        by_stack = ((3,), (2,)), ((0, 1), (1, 0))
        return (
            multiply(a, packed),
            multiply(a, jax.tree.map(jnp.add, packed, other)),
            jaxgemm.dot_general(rows, packed, by_stack, backend="opencl").swapaxes(0, 1),
            jaxgemm.gemm(packed.unpack(), packed, transpose_b=True, backend="opencl"),
            jax.grad(lambda a: multiply(a, packed).sum())(a),
        )

    row_sums = np.broadcast_to(stack.sum((0, 1, 3)), A.shape)
    expected = A @ stack, -A @ stack, A @ stack, stack @ stack.swapaxes(2, 3), row_sums
    for _ in range(2):
        for result, right in zip(products(A, rows, other), expected, strict=True):
            np.testing.assert_array_equal(result, right)


def test_weights_with_a_device_copy_are_held_once_and_cannot_be_swapped(runtime, use):
    """`equinox.filter_closure_convert` offers a jaxpr's constants for editing, behind the copy's back."""
    use(disguised(runtime, "Mali-G610"))
    packed = jaxgemm.prepack(W, backend="opencl")
    twice = jax.jit(lambda a: multiply(a, packed) + multiply(2 * a, packed))
    np.testing.assert_array_equal(twice(A), 3 * A @ W)
    assert not twice.trace(A).jaxpr.consts
    weights = np.asarray(jax.tree.leaves(packed)[0]).tobytes().hex().upper()
    assert twice.lower(A).as_text().count(weights) == 1


def test_weights_stay_ordinary_constants_where_nothing_is_copied(runtime):
    if runtime.session.transfer is not Transfer.SHARED:
        pytest.skip("needs an OpenCL device that shares the host's memory")
    packed = jaxgemm.prepack(W, backend="opencl")
    traced = jax.make_jaxpr(lambda a: multiply(a, packed))(A)
    (data,) = traced.consts
    np.testing.assert_array_equal(jax.core.eval_jaxpr(traced.jaxpr, [2 * data], A)[0], 2 * A @ W)


def rebinding(packed):
    """The product as an interpreter of jaxprs sees it: a primitive that takes any weights."""
    traced = jax.make_jaxpr(lambda a: multiply(a, packed))(A)
    (eqn,) = (eqn for eqn in equations(traced) if eqn.primitive.name == "jaxgemm_gemm")
    return lambda data: eqn.primitive.bind(A, data, **eqn.params)[0]


def test_an_interpreter_can_differentiate_and_map_closed_over_weights(board):
    packed = jaxgemm.prepack(W, backend="opencl")
    layer, (data,) = rebinding(packed), jax.tree.leaves(packed)
    np.testing.assert_array_equal(multiply(A, packed), A @ W)
    np.testing.assert_array_equal(jax.jit(lambda: jax.jvp(layer, (data,), (-data,))[1])(), -A @ W)
    np.testing.assert_array_equal(jax.jit(jax.vmap(layer))(-data[None]), [-A @ W])


@pytest.mark.parametrize("scales", [(1, 2, 1), (2, 1, 2)])
def test_an_interpreter_can_replace_closed_over_weights(board, scales):
    packed = jaxgemm.prepack(W, backend="opencl")
    layer, (data,) = jax.jit(rebinding(packed)), jax.tree.leaves(packed)
    for scale in scales:
        np.testing.assert_array_equal(layer(scale * data), scale * A @ W)
        np.testing.assert_array_equal(multiply(A, packed), A @ W)


def test_shards_of_closed_over_weights_are_not_taken_for_the_whole(board):
    """Half of the weights, widened to f32, has as many bytes as all of them in f16."""
    stack = np.stack([W, -W]).astype(np.float16)
    packed = jaxgemm.prepack(stack, backend="opencl")
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    layer = jax.jit(lambda a: jaxgemm.gemm(a, packed, out_dtype=F32, backend="opencl"))
    for dtype in np.float16, np.float32:
        a = np.stack([A, A]).astype(dtype)
        np.testing.assert_array_equal(layer(a), [A @ W, -A @ W])
        with jax.set_mesh(mesh):
            np.testing.assert_array_equal(layer(jax.device_put(a, jax.P("x"))), [A @ W, -A @ W])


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


@pytest.mark.slow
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
    call = jax.jit(lambda a, b: backend.launch(problem, backend.choose(problem).config, a, b)[0])
    np.testing.assert_array_equal(call(jnp.asarray(A), jnp.asarray(W)), A @ W)


def test_more_than_two_to_the_31_outputs(runtime, request):
    side = 46341
    if not request.config.getoption("long") or runtime.description.max_allocation < 2 * side**2:
        pytest.skip("needs --long, and a device that can allocate 4 GiB")
    column = (np.arange(side) % 43).astype("float16")
    out = np.asarray(multiply(column[:, None], column[None, :]))
    for row in 1, side // 2, side - 2, side - 1:
        np.testing.assert_array_equal(out[row], column[row] * column)
