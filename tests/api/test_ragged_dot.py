"""`ragged_dot`, and lax's under `accelerate`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from oracle import assert_close, normal, wide
from problems import needs_regions

import jaxgemm

M, K, N = 23, 21, 37
SIZES = np.int32([5, 0, 9, 1, 6])  # two rows are left over
X, W, DY = normal((M, K), (len(SIZES), K, N), (M, N))


@pytest.fixture(params=["xla", "pallas", "opencl"])
def backend(request):
    return request.param if request.param == "xla" else with_grouped_kernels(request)


@pytest.fixture(params=["pallas", "opencl"])
def kernels(request):
    return with_grouped_kernels(request)


def with_grouped_kernels(request):
    if request.param == "pallas" and jax.default_backend() == "tpu":
        pytest.skip("a TPU's kernels take no groups")
    return request.getfixturevalue("opencl") if request.param == "opencl" else request.param


def by_masks(x, w, sizes=SIZES):
    """In plain JAX, and with every derivative."""
    return jnp.einsum("gm,mk,gkn->mn", oracle.memberships(sizes, len(x)).astype(x.dtype), x, w)


def gradients(product, x=X, w=W, dy=DY):
    y, backward = jax.vjp(product, x, w)
    return y, *backward(dy.astype(y.dtype))


def exact_gradients(x=X, w=W, dy=DY):
    is_member = oracle.memberships(SIZES, M)
    dw = np.einsum("gm,mk,mn->gkn", is_member, wide(x), wide(dy))
    return oracle.ragged_dot(x, w, SIZES), oracle.ragged_dot(dy, wide(w).mT, SIZES), dw


def ours(backend, sizes=SIZES):
    return lambda x, w: jaxgemm.ragged_dot(x, w, sizes, backend=backend)


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(x, marks=pytest.mark.slow) for x in ("bfloat16", "float16"))]
)
def test_the_product_and_both_gradients(backend, dtype):
    arrays = [jnp.asarray(x, dtype) for x in (X, W, DY)]
    step = functools.partial(gradients, ours(backend))
    assert_close(jax.jit(step)(*arrays), exact_gradients(*arrays))
    assert [plan.backend for plan in jaxgemm.explain(step, *arrays)] == [backend] * 3


def test_any_sizes_share_one_program(backend):
    product = jax.jit(functools.partial(jaxgemm.ragged_dot, backend=backend))
    most = 2**31 - 1
    for sizes in (
        [0] * 5,
        [0, 0, M, 0, 0],
        [1] * 5,
        [9] * 5,
        [3, -4, 2, -most - 1, 7],
        [2, most, most, 3, most],
    ):
        assert_close(product(X, W, np.int32(sizes)), oracle.ragged_dot(X, W, sizes))
    assert product._cache_size() == 1


@pytest.mark.slow
def test_sizes_of_any_integer_type(backend):
    with jax.enable_x64(True):
        for sizes in np.uint8([2, 0, 200, 1, 1]), np.int64([2, 2**32 + 1, 3, 0, 0]):
            assert_close(ours(backend, sizes)(X, W), oracle.ragged_dot(X, W, sizes))


def test_a_nan_stays_in_its_group(kernels):
    x, w, dy = X.copy(), W.copy(), DY.copy()
    x[5:14] = dy[5:14] = w[2] = w[1] = x[21:] = dy[21:] = np.nan
    y, dx, dw = (x.copy() for x in exact_gradients())
    y[5:14] = dx[5:14] = dw[2] = np.nan
    assert_close(jax.jit(functools.partial(gradients, ours(kernels)))(x, w, dy), (y, dx, dw))


@pytest.mark.slow
def test_second_derivatives(backend):
    def second(product, x, w):
        first = jax.grad(lambda x, w: jnp.sin(product(x, w)).sum(), (0, 1))
        reverse = jax.grad(lambda x, w: sum((g * g).sum() for g in first(x, w)), (0, 1))(x, w)
        return reverse, jax.jvp(first, (x, w), (x, w))[1]

    actual = jax.jit(functools.partial(second, ours(backend)))(X, W / 8)
    with jax.enable_x64(True):
        assert_close(actual, jax.jit(functools.partial(second, by_masks))(wide(X), wide(W / 8)))


@pytest.mark.parametrize("axes", [(0, None, None), (None, 3, None), (None, None, 1), (2, 0, 0)], ids=str)
@pytest.mark.sampled(2)
@pytest.mark.slow
def test_gradients_of_a_mapped_product(backend, axes):
    pairs = (X, -X[::-1]), (W, W[::-1]), (SIZES, SIZES[::-1])
    x, w, sizes = (
        pair[0] if axis is None else np.stack(pair, axis) for pair, axis in zip(pairs, axes, strict=True)
    )
    product, dy = (
        jax.vmap(functools.partial(jaxgemm.ragged_dot, backend=backend), axes),
        np.stack([DY, DY * 2]),
    )

    def one_by_one(x, w):
        parts = (
            [z if i is None else z.take(j, i) for z, i in zip((x, w, sizes), axes, strict=True)]
            for j in (0, 1)
        )
        return jnp.stack([by_masks(*part) for part in parts])

    actual = jax.jit(functools.partial(gradients, lambda x, w: product(x, w, sizes)))(x, w, dy)
    with jax.enable_x64(True):
        assert_close(actual, gradients(one_by_one, wide(x), wide(w), wide(dy)))


@pytest.mark.slow
def test_experts_shared_out_over_a_mesh(backend):
    mesh = jax.make_mesh((2,), ("experts",), devices=jax.devices("cpu")[:2])
    specs, sizes = (jax.P("experts"),) * 3, np.int32([4, 7, 11, 0])
    local = jax.shard_map(
        functools.partial(jaxgemm.ragged_dot, backend=backend), in_specs=specs, out_specs=specs[0]
    )
    with jax.set_mesh(mesh):
        x, w, dy, placed = jax.device_put((X[:22], W[:4], DY[:22], sizes), specs[0])
        mapped = jax.jit(lambda x, w, dy, sizes: gradients(lambda x, w: local(x, w, sizes), x, w, dy))(
            x, w, dy, placed
        )
        explicit = jax.jit(functools.partial(gradients, ours(backend, sizes)))(x, w, dy)
    expected = gradients(functools.partial(by_masks, sizes=sizes), X[:22], W[:4], DY[:22])
    assert_close((mapped, explicit), (expected, expected))


@pytest.mark.parametrize("prepacked", [False, True])
@pytest.mark.slow
def test_quantized_experts(kernels, prepacked):
    w = jaxgemm.quantize(normal((5, 64, N)), "int4", block=(32, 1))
    x, expanded = normal((M, 64)), w.dequantize()
    w = jaxgemm.prepack(w, backend=kernels) if prepacked else w
    assert_close(ours(kernels)(x, w), oracle.ragged_dot(x, expanded, SIZES))
    assert "by int4" in jaxgemm.explain(ours(kernels), x, w)[0].product
    step = jaxgemm.accelerate(
        lambda x, w: gradients(lambda x, _: ours(None)(x, w), x, 0.0)[:2], backend=kernels
    )
    assert_close(jax.jit(step)(x, w), exact_gradients(x, expanded)[:2])
    forward, backward = jaxgemm.explain(step, x, w)
    assert "by int4" in forward.product
    # The gradient's scales change with every term of a sum, so Hopper's kernel gets the experts expanded.
    assert (
        "bf16x6" if backward.kernel.startswith("hopper") else "by int4"
    ) in backward.kernel + backward.product


def test_prepacked_experts(backend):
    w = jaxgemm.prepack(W, backend=backend)
    assert_close(jax.jit(ours(backend))(X, w), oracle.ragged_dot(X, W, SIZES))
    assert backend != "opencl" or jaxgemm.explain(ours(backend), X, w)[0].kernel == "reshaped_rhs"


def expert_layer(x, gate, up, down, sizes):
    hidden = jax.nn.silu(lax.ragged_dot(x, gate, sizes)) * lax.ragged_dot(x, up, sizes)
    return lax.ragged_dot(hidden, down, sizes) + x


@pytest.mark.slow
def test_accelerate_takes_an_expert_layer_and_its_gradients(kernels):
    def step(layer, *arrays):
        return jax.value_and_grad(lambda *own: (layer(*own, SIZES) ** 2).sum(), (0, 1, 2, 3))(*arrays)

    arrays = X, W / 4, W[::-1] / 4, W.transpose(0, 2, 1) / 4
    fast = functools.partial(step, jaxgemm.accelerate(expert_layer, backend=kernels))
    actual, plans = jax.jit(fast)(*arrays), jaxgemm.explain(fast, *arrays)
    with jax.enable_x64(True):
        assert_close(actual, jax.jit(functools.partial(step, expert_layer))(*map(wide, arrays)))
    assert [plan.backend for plan in plans] == [kernels] * 9
    assert sum("k in 5 groups" in plan.product for plan in plans) == 3
    assert all(
        plan.fused
        for plan in jaxgemm.explain(jaxgemm.accelerate(expert_layer, backend=kernels), *arrays, SIZES)
    )
    assert plans.totals.flops == 9 * 2 * M * K * N


@pytest.mark.slow
def test_accelerate_takes_a_mapped_product(kernels):
    def step(x, w, sizes):
        return gradients(lambda x, w: jax.vmap(lax.ragged_dot)(x, w, sizes), x, w, np.stack([DY, -DY]))

    arrays = [np.stack([x, x[::-1]]) for x in (X, W, SIZES)]
    fast = jaxgemm.accelerate(step, backend=kernels)
    assert_close(jax.jit(fast)(*arrays), jax.jit(step)(*arrays))
    assert [plan.backend for plan in jaxgemm.explain(fast, *arrays)] == [kernels] * 3


@pytest.mark.slow
@needs_regions
def test_known_experts_stay_on_a_mali(emulation):
    weights = W / 4, W[::-1] / 4, W.transpose(0, 2, 1) / 4
    fast = jaxgemm.accelerate(lambda x, sizes: expert_layer(x, *weights, sizes), backend="opencl")
    assert_close(jax.jit(fast)(X, SIZES), expert_layer(X, *weights, SIZES))
    assert jaxgemm.explain(fast, X, SIZES).totals[2:] == (1, 2 * X.nbytes + SIZES.nbytes)


def test_a_cpu_takes_opencl_for_many_groups(opencl_on_cpu):
    def backend_for(groups, side):
        arrays = (
            jax.ShapeDtypeStruct(*x)
            for x in [((64, side), "f4"), ((groups, side, side), "f4"), ((groups,), "i4")]
        )
        with jax.default_device(jax.devices("cpu")[0]):
            return jaxgemm.explain(jaxgemm.ragged_dot, *arrays)[0].backend

    assert [backend_for(8, 512), backend_for(1, 512), backend_for(8, 8)] == ["opencl", "xla", "xla"]


@pytest.mark.parametrize(("m", "groups", "k"), [(0, 2, 3), (4, 0, 3), (4, 2, 0)])
def test_empty_axes(backend, m, groups, k):
    product = ours(backend, np.ones(groups, np.int32))
    results = gradients(product, np.ones((m, k), "f4"), np.ones((groups, k, 5), "f4"), np.ones((m, 5), "f4"))
    assert [x.shape for x in results] == [(m, 5), (m, k), (groups, k, 5)]
    assert not any(x.any() for x in results)


def test_what_no_kernel_covers_goes_to_xla():
    x, w = (np.int32(4 * array) for array in (X, W))
    np.testing.assert_array_equal(jaxgemm.ragged_dot(x, w, SIZES), oracle.ragged_dot(x, w, SIZES))
    (plan,) = jaxgemm.explain(jaxgemm.accelerate(lax.ragged_dot), x, w, SIZES)
    assert "int32 times int32" in plan.reason
    with pytest.raises(jaxgemm.UnsupportedError, match="int32"):
        jaxgemm.ragged_dot(x, w, SIZES, backend="pallas")


def test_bad_arguments():
    with pytest.raises(TypeError, match="group_sizes must be integers"):
        jaxgemm.ragged_dot(X, W, np.float32(SIZES))
    for arrays in (X, W, SIZES[1:]), (X, W[0], SIZES), (X[:, 1:], W, SIZES), (X, W, SIZES[None]), (X, W, 5):
        with pytest.raises(ValueError, match=r"takes lhs \(m, k\)"):
            jaxgemm.ragged_dot(*arrays)
