"""A region's generated kernels and its convolutions, in the forms for CPUs and GPUs, against float64."""

import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from opencl_harness import disguised
from oracle import assert_close, convolve, normal, wide

import jaxgemm
from jaxgemm._backends.opencl.backend import OpenCLBackend
from jaxgemm._backends.opencl.passes.region_job import RegionJob
from jaxgemm._ir.constants import Folder


@pytest.fixture(params=["as_cpu", "mali"])
def device(request):
    return request.getfixturevalue(request.param)


def examples(device, request, cheap, on_pocl):
    """PoCL takes half a second to build a kernel."""
    if request.config.getoption("long"):
        return range(10 * cheap)
    return range(cheap if "Oclgrind" in device.device.platform.name else on_pocl)


def run_as_region(runtime, fn, *arrays):
    """Returns the results, and how many launches they took."""
    traced = jax.make_jaxpr(fn)(*arrays)
    region = RegionJob(traced, OpenCLBackend(runtime, "cpu"))
    region.fill(Folder())
    results = [np.full(x.shape, 77, x.dtype) for x in traced.out_avals]
    runtime.run(region.job, [*arrays, *results])
    return results, len(region.job.launches)


def in_float64(fn, *arrays):
    with jax.enable_x64(True):
        return [np.asarray(x) for x in jax.tree.leaves(jax.jit(fn)(*map(wide, arrays)))]


def draw_step(draw, shape):
    """A function of an array of that shape."""
    rank = len(shape)
    axis, order = draw.randrange(rank), draw.sample(range(rank), rank)
    axes, size = sorted(order[: draw.randint(1, rank)]), shape[axis]
    start, cut = draw.randrange(size), draw.randint(0, size)
    widths = [
        (draw.choice([0, 0, 1, 4, -(n > 2)]), draw.choice([0, 2]), draw.choice([0, 0, 0, 1])) for n in shape
    ]
    window, strides = ([draw.choice([1, 1, 2, 3]) for _ in shape] for _ in range(2))
    row = normal((size,), seed=start).reshape([-1 if i == axis else 1 for i in range(rank)])
    fold, divisor, stride = draw.choice([jnp.sum, jnp.max, jnp.min]), math.gcd(size, 12), draw.choice([1, 2])
    steps = [
        lambda x: x.transpose(order),
        lambda x: x.reshape(*shape[:axis], -1, divisor, *shape[axis + 1 :]),
        lambda x: x.reshape(*shape[:axis], -1),
        lambda x: lax.slice_in_dim(x, start, size, stride, axis),
        lambda x: jnp.flip(x, axes) + x,
        lambda x: jnp.tanh(x) * row,
        lambda x: jnp.where((x > row) | (row > 1), x, -row),
        lambda x: jnp.concatenate([-part for part in jnp.split(x, [cut], axis)[::-1] if part.size], axis),
        lambda x: x - fold(x, axes, keepdims=True) / 4,
        lambda x: jnp.atleast_1d(fold(x, axes)) / 4,
        lambda x: jax.nn.softmax(x, axis),
        lambda x: (x - x.mean(axis, keepdims=True)) * lax.rsqrt(x.var(axis, keepdims=True) + 1),
        lambda x: x * (x == x.max(axis, keepdims=True)).any(order[0], keepdims=True),
        lambda x: lax.reduce_window(x, -jnp.inf, lax.max, window, strides, "SAME"),
        lambda x: lax.reduce_window(x, 0.0, lax.add, window, strides, "SAME") / 2,
    ]
    growing = [
        lambda x: lax.pad(x, jnp.asarray(0.5, x.dtype), widths),
        lambda x: jnp.stack([x, jnp.cos(x)], axis),
        lambda x: jnp.tile(x, window),
        lambda x: jnp.repeat(x, 3, axis),
    ]
    return draw.choice(steps + growing * (math.prod(shape) < 600))


@pytest.mark.slow
def test_random_steps(device, request):
    for seed in examples(device, request, 40, 3):
        draw = random.Random(f"{seed} {device.description.is_cpu}")
        x = normal(tuple(draw.choices([1, 2, 3, 4, 8, 16, 19, 48], k=draw.randint(1, 3))), seed=seed)
        x = x.astype("float16") if seed % 2 else x  # whose odd rows and offsets are not even on 4 bytes
        steps, shape = [], x.astype("float32")
        for _ in range(draw.randint(2, 5)):
            steps.append(draw_step(draw, shape.shape))
            shape = jax.eval_shape(steps[-1], shape)

        def program(x, steps=steps, also=draw.randrange(len(steps))):  # noqa: B008
            given, x = x.dtype, x.astype(jnp.promote_types(x.dtype, "float32"))
            values = [x := step(x) for step in steps]
            return values[-1], values[also].astype(given)

        for result, expected in zip(
            run_as_region(device, program, x)[0], in_float64(program, x), strict=True
        ):
            rtol = max(2e-5, float(jnp.finfo(result.dtype).eps))
            np.testing.assert_allclose(result, expected, rtol=rtol, atol=2e-5, err_msg=f"seed {seed}")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.slow
def test_a_norm_and_a_masked_softmax_are_a_launch_each(device, dtype):
    def steps(x, mask):
        y = x.astype(jnp.promote_types(x.dtype, "float32"))
        norm = (y - y.mean(-1, keepdims=True)) * lax.rsqrt(y.var(-1, keepdims=True) + 1e-5)
        return norm.astype(x.dtype), jax.nn.softmax(jnp.where(mask > 0, y, -jnp.inf)).astype(x.dtype)

    x, mask = normal((3, 5, 72), (72,), dtype=dtype)
    results, launches = run_as_region(device, steps, x, mask)
    assert launches == 2 + (dtype != "float32")
    assert_close(results, in_float64(steps, x, mask))


def test_values_that_are_not_finite_behave_as_in_jax(device):
    def steps(x):
        pooled = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3), (1, 2), "SAME")
        return x.max(1), x.sum(1), pooled, jnp.isfinite(x.astype("float16") * 2)

    x = np.ones((4, 21), "float32")
    x[0, 20], x[1, 6], x[2, 3], x[3] = np.nan, np.inf, 40000, -np.inf
    for result, expected in zip(run_as_region(device, steps, x)[0], steps(jnp.asarray(x)), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_steps_that_read_a_value_at_several_places_do_not_multiply(as_cpu):
    def steps(x):
        for shift in range(1, 13):
            x = (x + jnp.concatenate([x[shift:], x[:shift]]) + x.T) / 2
        return x

    traced = jax.make_jaxpr(steps)(normal((16, 16)))
    launches = RegionJob(traced, OpenCLBackend(as_cpu, "cpu")).job.launches
    assert sum(len(x.source.text.partition("void loops")[2]) for x in launches) < 300_000


def test_erf_and_erfc_are_accurate_in_their_tails(runtime):
    x = np.float32([*np.linspace(-9, 9, 1001), 1e-20, np.inf, -np.inf, np.nan, 1e30])
    (erf, erfc), _ = run_as_region(runtime, lambda x: (lax.erf(x), lax.erfc(x)), x)
    np.testing.assert_allclose(erf, scipy.special.erf(wide(x)), rtol=5e-7)
    np.testing.assert_allclose(erfc, scipy.special.erfc(wide(x)), rtol=5e-6)  # x * x is rounded


def test_exp_is_accurate_up_to_both_ends_of_its_range(runtime):
    x = np.float32(
        [*np.linspace(-110, 95, 20001), 0, 88.72283, 88.72284, -1e9, 1e30, np.inf, -np.inf, np.nan]
    )
    (found,), _ = run_as_region(runtime, lambda x: (lax.exp(x),), x)
    with np.errstate(over="ignore"):
        exact = np.where(x > 88.72283, np.inf, np.exp(wide(x)))
    np.testing.assert_allclose(found, exact, rtol=3 * 2.0**-23, atol=2.0**-126)  # OpenCL's own bound
    assert (found[-8], found[-5], found[-2]) == (1, 0, 0)


def draw_convolution(draw):
    rank, groups = draw.choice([1, 2, 2]), draw.choice([1, 1, 2, 8])
    channels, outputs = (1, draw.choice([1, 1, 2])) if groups == 8 else draw.choices([1, 3, 8, 18, 37], k=2)

    def sizes(*choices):
        return tuple(draw.choices(choices, k=rank))

    layouts = [tuple(draw.sample(range(rank + 2), rank + 2)) for _ in range(3)]
    x, w = (
        tuple(shape[layout.index(axis)] for axis in range(rank + 2))
        for shape, layout in zip(
            [
                (draw.choice([1, 2]), groups * channels, *sizes(7, 8, 10)),
                (groups * outputs, channels, *sizes(1, 2, 3)),
            ],
            layouts,
            strict=False,
        )
    )
    options = {
        "window_strides": sizes(1, 1, 2, 3),
        "padding": tuple(zip(sizes(0, 1, 2, -1), sizes(0, 1, 3), strict=True)),
        "lhs_dilation": sizes(1, 1, 1, 2),
        "rhs_dilation": sizes(1, 1, 2),
        "dimension_numbers": lax.ConvDimensionNumbers(*layouts),
        "feature_group_count": groups,
    }
    return x, w, options


@pytest.mark.slow
def test_random_convolutions_and_both_gradients(device, use, request):
    use(device)
    for seed in examples(device, request, 10, 1):
        draw = random.Random(f"{seed} {device.description.is_cpu}")
        *shapes, options = draw_convolution(draw)
        x, w = normal(*shapes, seed=seed, dtype=(dtype := draw.choice(["float32", "float16"])))
        expected = convolve(x, w, **options)
        g = normal(expected.shape, seed=seed + 1, dtype=dtype)
        ours = functools.partial(jaxgemm.conv_general_dilated, **options, backend="opencl")

        def with_gradients(conv, x, w, g):
            y, pullback = jax.vjp(conv, x, w)
            return y, *pullback(g)

        plain = functools.partial(with_gradients, functools.partial(lax.conv_general_dilated, **options))
        y, *gradients = jax.jit(functools.partial(with_gradients, ours))(x, w, g)
        assert_close([y, *gradients], [expected, *in_float64(plain, x, w, g)[1:]])


@pytest.mark.parametrize(("dtype", "groups"), [("float32", 1), ("float16", 1), ("bfloat16", 8)])
@pytest.mark.slow
def test_known_filters_are_packed_and_no_patches_are_stored(device, use, dtype, groups):
    use(device)
    x, w, bias = normal((1, 8, 9, 11), (8, 8 // groups, 3, 3), (8, 1, 1), dtype=dtype)
    options = {"window_strides": (1, 1), "padding": ((1, 1), (1, 1)), "feature_group_count": groups}
    layer = jaxgemm.accelerate(
        lambda x: jax.nn.relu(lax.conv_general_dilated(x, w, **options) + bias), backend="opencl"
    )
    (plan,) = jaxgemm.explain(layer, x)
    assert plan.kernel == ("patches" if groups == 1 else "depthwise")
    assert_close(jax.jit(layer)(x), np.maximum(convolve(x, w, **options) + wide(bias), 0))


@pytest.mark.parametrize(
    ("queries", "width", "dtype"), [(1, 72, "float32"), (19, 10, "float32"), (9, 8, "float16")]
)
@pytest.mark.slow
def test_attention_over_a_cache_with_hidden_keys_and_a_row_that_sees_none(device, use, queries, width, dtype):
    def step(q, keys, values, at, sees):
        keys, values = (lax.dynamic_update_slice_in_dim(x, q, at, 1) for x in (keys, values))
        is_visible = (jnp.arange(131) <= at + jnp.arange(queries)[:, None]) & sees[..., None]
        return jax.nn.softmax(jnp.where(is_visible, q @ keys.mT / 8, -jnp.finfo(dtype).max)) @ values

    use(device)
    q, keys, values = normal((2, queries, width), *[(2, 131, width)] * 2, dtype=dtype)
    fast, sees = jax.jit(jaxgemm.accelerate(step, backend="opencl")), np.ones((2, queries), bool)
    assert [x.kernel for x in jaxgemm.explain(fast, q, keys, values, np.int32(0), sees)] == ["attention"]

    def check(*args, at, given=None):
        with jax.enable_x64(True):
            expected = step(*map(wide, args), at, sees)
        assert_close(fast(*given or args, np.int32(at), sees), expected, 1e-5 if dtype == "float32" else 2e-3)

    unused = np.where(np.arange(131)[:, None] >= 128, np.nan, values).astype(dtype)
    check(q, keys, values, at=60, given=(q, keys, unused))
    sees[1, 0] = False
    check(0 * q, abs(keys), abs(values), at=131 - queries)
    check(q, keys, values, at=3)


@pytest.mark.parametrize(
    ("cores", "queries", "heads", "width"), [(2, 1, (3, 3), 16), (3, 2, (2, 5), 6), (64, 1, (1, 2), 7)]
)
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_cores_share_out_a_cache(as_cpu, use, cores, queries, heads, width):
    """Some of them see no key, and in the last call so does one whole row."""
    length = 391

    def step(q, new, keys, values, at, sees):
        keys, values = (lax.dynamic_update_slice_in_dim(x, new, at, 0) for x in (keys, values))
        is_visible = (jnp.arange(length) <= at + jnp.arange(queries)[:, None]) & sees[..., None]
        scores = jnp.where(is_visible, jnp.einsum("thgd,shd->hgts", q, keys), -1e30)
        return jnp.einsum("hgts,shd->thgd", jax.nn.softmax(scores), values)

    use(disguised(as_cpu, "CPU", is_cpu=True, float_lanes=8, compute_units=cores))
    given = normal((queries, *heads, width), *((x, heads[0], width) for x in (queries, length, length)))
    fast, sees = jax.jit(jaxgemm.accelerate(step, backend="opencl")), np.ones((*heads, queries), bool)
    assert [x.kernel for x in jaxgemm.explain(fast, *given, np.int32(0), sees)] == ["attention"]
    flat = [0 * given[0], *map(abs, given[1:])]
    for arrays, at, is_seeing in (given, 5, True), (flat, length - queries, True), (given, 159, False):
        sees[-1, 1, 0] = is_seeing
        with jax.enable_x64(True):
            expected = step(*map(wide, arrays), at, sees)
        assert_close(fast(*arrays, np.int32(at), sees), expected, 1e-5)
