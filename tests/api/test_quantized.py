"""`quantize`, `Quantized`, and products of them."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm import Quantized, quantize
from jaxgemm._core.formats import TABLES

X, W, BIAS = normal((5, 200), (200, 36), (36,))
VALUES = np.random.default_rng(0).integers(-8, 8, (200, 36)).astype(np.int8)


def spread(entries, block, shape):
    rows, cols = (np.arange(size) // (side or size) for size, side in zip(shape[-2:], block, strict=True))
    return wide(entries)[..., rows, :][..., cols]


def meaning(q):
    """`values * scale + offset` in float64."""
    offset = 0 if q.offset is None else spread(q.offset, q.block, q.shape)
    return wide(q.values) * spread(q.scale, q.block, q.shape) + offset


@pytest.mark.parametrize(
    ("dtype", "block", "symmetric"),
    [
        ("int4", (32, 1), True),
        ("int4", (1, 7), False),
        ("int8", (None, 1), True),
        ("int8", (None, None), False),
        ("float8_e4m3fn", (128, 16), True),
        ("float8_e5m2", (1, None), False),
    ],
)
@pytest.mark.slow
def test_quantize_rounds_to_the_nearest_value(dtype, block, symmetric):
    x = normal((2, 201, 35))
    q = jax.jit(functools.partial(quantize, dtype=dtype, block=block, symmetric=symmetric))(x)
    assert (q.shape, q.ndim, q.dtype, q.block, q.values.dtype) == (x.shape, 3, x.dtype, block, dtype)
    assert (q.offset is None) == symmetric
    assert_close(q.dequantize(), meaning(q))
    every = np.arange(-128, 128).astype(np.int8)
    every = wide(every.astype(dtype) if "int" in dtype else every.view(jnp.dtype(dtype)))
    steps = (x - (0 if symmetric else spread(q.offset, block, x.shape))) / spread(q.scale, block, x.shape)
    nearest = np.nanmin(np.abs(steps[..., None] - np.unique(every)), axis=-1)
    np.testing.assert_array_less(np.abs(steps - wide(q.values)), nearest + 1e-6 * np.abs(steps).max())
    assert np.abs(steps).max() >= 0.999 * every[np.isfinite(every)].max()


def test_four_bit_values_take_half_a_byte():
    assert quantize(W, "int4", block=(50, 1)).nbytes == W.size // 2 + 4 * 36 * 4


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn"])
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_zeros_stay_zeros_and_what_is_not_finite_stays_so(backend, dtype, symmetric):
    w = W.copy()
    w[:, 0], w[3, 1], w[70, 2], w[199, 3] = 0, np.inf, np.nan, -np.inf
    result = np.asarray(
        jaxgemm.matmul(X, quantize(w, dtype, block=(64, 1), symmetric=symmetric), backend=backend)
    )
    assert (result[:, 0] == 0).all()
    assert not np.isfinite(result[:, 1:4]).any()
    assert np.isfinite(result[:, 4:]).all()


def test_quantize_has_no_derivative():
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda w: jaxgemm.matmul(X, quantize(w, "int8")).sum())(W)


@pytest.mark.parametrize(
    ("scale", "block"), [((), (None, None)), ((36,), (None, 1)), ((200, 1), (1, None)), ((5, 6), (40, 6))]
)
def test_the_block_is_inferred(scale, block):
    scale = normal(scale, dtype="float16")
    q = Quantized(VALUES, scale, 0.5)
    assert (q.block, q.dtype) == (block, np.float16)
    assert_close(q.dequantize(), VALUES * spread(np.atleast_2d(scale), block, VALUES.shape) + 0.5)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Quantized(VALUES, normal((7, 36))), ValueError, "do not divide.*pass block="),
        (lambda: Quantized(VALUES, normal((6, 36)), block=(32, 1)), ValueError, r"need \(7, 36\)"),
        (lambda: Quantized(VALUES, normal((5, 36)), normal((2, 36))), ValueError, "offset has shape"),
        (lambda: Quantized(VALUES, normal((3, 5, 36))), ValueError, "scale has shape"),
        (lambda: Quantized(VALUES.view(np.uint8), 1.0), TypeError, "not uint8"),
        (lambda: Quantized(VALUES, VALUES[:1]), TypeError, "scale"),
        (lambda: Quantized(VALUES[0], 1.0), ValueError, "values"),
        (lambda: quantize(W, "int16"), TypeError, "not int16"),
        (lambda: quantize(VALUES, "int4"), TypeError, "type of x"),
        (lambda: quantize(W, "int4", block=32), ValueError, "pair"),
        (lambda: quantize(W, "int4", block=(0, 1)), ValueError, "block"),
        (lambda: jaxgemm.matmul(X[:, :100], quantize(W, "int4")), (TypeError, ValueError), "100"),
        (lambda: Quantized(VALUES, normal((4, 36))), ValueError, r"\(50, 1\), or of \(64, 1\)"),
        (lambda: Quantized(VALUES, normal((1, 3))), ValueError, r"\(None, 12\), or of \(None, 16\)"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("move", [jnp.transpose, jnp.ravel, lambda x: x[:1], lambda x: x.astype("float32")])
@pytest.mark.parametrize(
    ("dtype", "shape", "block"),
    [("int4", (200, 36), (50, 1)), ("int8", (8, 8), (None, 1)), ("int4", (8, 4), (2, 1))],
)
def test_reshaped_leaves_are_refused(move, dtype, shape, block):
    q = quantize(normal(shape), dtype, block=block)
    with pytest.raises(ValueError, match="dequantize"):
        jaxgemm.matmul(normal((3, shape[0])), jax.tree.map(move, q))
    with pytest.raises(ValueError, match=r"dequantize|inconsistent sizes"):
        jax.vmap(lambda q: jaxgemm.matmul(normal((3, shape[0])), q), in_axes=1)(q)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (None, ("int4", (64, 1), False)),
        (("int8", (1, 32), True), None),
        (("int8", (1, None), True), ("int8", (None, 1), True)),
        (("float8_e4m3fn", (1, 128), True), ("float8_e4m3fn", (128, 128), True)),
    ],
    ids=str,
)
@pytest.mark.slow
def test_either_operand_or_both_with_an_epilogue(backend, a, b):
    def operand(x, form):
        return quantize(x, form[0], block=form[1], symmetric=form[2]) if form else x

    x, w = operand(X, a), operand(W, b)
    expected = np.tanh(0.01 * (meaning(x) if a else wide(X)) @ (meaning(w) if b else wide(W)) + BIAS)
    call = functools.partial(jaxgemm.gemm, alpha=0.01, activation="tanh", backend=backend)
    (plan,) = jaxgemm.explain(call, x, w, BIAS)
    assert (plan.backend, plan.fused) == (backend, backend != "xla")
    assert backend == "xla" or "expands" not in plan.reason
    is_fp8_on_a_card = a and "float8" in a[0] and jax.default_backend() == "gpu"
    assert_close(jax.jit(call)(x, w, BIAS), expected, 2.0**-11 if is_fp8_on_a_card else None)


@pytest.mark.slow
def test_transposed_batched_and_prepacked(backend):
    w, x = quantize(normal((2, 36, 200), dtype="bfloat16"), "int4", block=(1, 32)), X.astype(jnp.bfloat16)
    expected = wide(x) @ meaning(w).mT
    for b in w, jaxgemm.prepack(w, transpose=True, backend=backend):
        result = jaxgemm.gemm(x.T, b, transpose_a=True, transpose_b=True, backend=backend)
        assert result.dtype == jnp.bfloat16
        assert_close(result, expected)
    assert_close(jaxgemm.dot_general(w, x, (((2,), (1,)), ((), ())), backend=backend), expected.mT)


def test_prepack_keeps_the_meaning_and_spares_the_transposition(opencl):
    q = quantize(W, "int4", block=(1, 12))
    packed = jaxgemm.prepack(q, backend="opencl")
    np.testing.assert_array_equal(meaning(packed.unpack()), meaning(q))
    products = [jaxgemm.explain(jaxgemm.matmul, X, b, backend="opencl")[0].product for b in (q, packed)]
    assert [x[-2:] for x in products] == ["NN", "NT"]
    assert (packed.shape, packed.dtype) == (q.shape, q.dtype)
    assert_close(jaxgemm.matmul(X, packed), wide(X) @ meaning(q))


def test_int8_with_an_int32_result_is_exact(backend):
    a, b = np.random.default_rng(0).integers(100, 128, (2, 3, 4099)).astype(np.int8)
    result = jaxgemm.matmul(a, b.T, preferred_element_type="int32", backend=backend)
    np.testing.assert_array_equal(result, (np.int64(a) @ b.T).astype(np.int32), strict=True)


def test_a_scaled_sum_too_long_for_an_int32_does_not_overflow(backend):
    k = 2**17 + 128
    a, b = (Quantized(np.full(shape, -128, np.int8), np.float32(2.0**-7)) for shape in ((1, k), (k, 2)))
    np.testing.assert_array_equal(jaxgemm.matmul(a, b, backend=backend), [[k, k]])


@pytest.mark.slow
def test_derivatives_flow_to_the_floats_and_the_scale(backend):
    scale = normal((4, 36)) / 50

    def loss(multiply, x, scale, bias):
        return (multiply(x, scale, bias) ** 2).sum()

    def ours(x, scale, bias):
        return jaxgemm.gemm(
            x,
            Quantized(VALUES.astype(jnp.int4), scale, block=(50, 1)),
            bias,
            activation="tanh",
            backend=backend,
        )

    def plain(x, scale, bias):
        return jnp.tanh(x @ (VALUES * jnp.repeat(scale, 50, 0)) + bias)

    gradients = jax.jit(jax.grad(loss, (1, 2, 3)), static_argnums=0)
    assert_close(gradients(ours, X, scale, BIAS), gradients(plain, X, scale, BIAS))


@pytest.mark.slow
def test_scan_and_vmap_take_a_stack_apart(kernels):
    stack = quantize(normal((3, 200, 36)), "int4", block=(64, 1))
    multiply = functools.partial(jaxgemm.matmul, X, backend=kernels)
    for result in jax.lax.map(multiply, stack), jax.vmap(multiply)(stack):
        assert_close(result, wide(X) @ meaning(stack))


def test_empty_sizes():
    for shape in (0, 4), (200, 0):
        result = jaxgemm.matmul(X[:, : shape[0]], quantize(np.zeros(shape, "float32"), "int4"))
        np.testing.assert_array_equal(result, np.zeros((5, shape[1])))


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn"])
def test_safetensors_stores_the_leaves(dtype):
    q = quantize(W, dtype, block=(64, 1), symmetric=False)
    leaves, structure = jax.tree.flatten(q)
    loaded = safetensors.numpy.load(
        safetensors.numpy.save({str(i): np.asarray(x) for i, x in enumerate(leaves)})
    )
    assert_close(jaxgemm.matmul(X, structure.unflatten(loaded[i] for i in "012")), wide(X) @ meaning(q))


@pytest.mark.parametrize("zero_point", [None, VALUES[:4]], ids=["symmetric", "with a zero point"])
@pytest.mark.slow
def test_arrays_of_qwix(kernels, zero_point):
    w = SimpleNamespace(qvalue=jnp.asarray(VALUES, jnp.int4), scale=normal((4, 36)), zero_point=zero_point)
    shifted = VALUES - (0 if zero_point is None else np.repeat(zero_point, 50, 0))
    expected = wide(X) @ (shifted * np.repeat(wide(w.scale), 50, 0))
    assert_close(jaxgemm.matmul(X, w, backend=kernels), expected)
    assert_close(jaxgemm.matmul(X, jaxgemm.prepack(w), backend=kernels), expected)
    assert_close(jaxgemm.accelerate(jnp.matmul, backend=kernels)(X, w), expected)


def test_a_cpu_takes_opencl_for_large_weights_with_no_tuning(opencl_on_cpu):
    def backend_for(m, n, k):
        w = jax.eval_shape(lambda: quantize(jnp.zeros((k, n)), "int4", block=(32, 1)))
        with jax.default_device(jax.devices("cpu")[0]):
            return jaxgemm.explain(jaxgemm.matmul, jax.ShapeDtypeStruct((m, k), "float32"), w)[0].backend

    assert [backend_for(1, 4096, 4096), backend_for(128, 4096, 4096), backend_for(1, 16, 32)] == [
        "opencl",
        "opencl",
        "xla",
    ]


@pytest.mark.parametrize("block", [(32, 1), (1, 32)], ids=str)
def test_int4_weights_that_xla_can_fold(backend, block):
    x, values = normal((3, 64)), np.random.default_rng(0).integers(-8, 8, (64, 96))
    nibbles, scale = jnp.asarray(values, jnp.int4), jnp.ones((64 // block[0], 96 // block[1]))
    w = jaxgemm.Quantized(nibbles, scale)
    np.testing.assert_array_equal(jax.jit(w.dequantize)(), values)
    np.testing.assert_array_equal(jax.jit(lambda: jaxgemm.Quantized(nibbles, scale))().dequantize(), values)
    assert_close(jax.jit(lambda x: jaxgemm.matmul(x, w, backend=backend))(x), wide(x) @ values)


@pytest.mark.parametrize("shape", [(2, 32, 8), (48, 20)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_int4_is_expanded_rightly_by_whichever_kernel_xla_picks(shape, dtype):
    """A GPU's autotuner takes Triton's on some runs, which casts int4 of these shapes wrongly."""
    values = np.random.default_rng(0).integers(-8, 8, shape)
    scale = jnp.full((*shape[:-2], shape[-2] // 16, shape[-1]), 2, dtype)
    w = Quantized(jnp.asarray(values, jnp.int4), scale)
    always_triton = {"xla_gpu_experimental_enable_fusion_block_level_rewriter": True}  # gone by 0.12.2
    lowered = jax.jit(Quantized.dequantize).lower(w)
    compiled = lowered.compile(always_triton if jax.__version__ == "0.11.2" else None)
    np.testing.assert_array_equal(wide(compiled(w)), 2 * values)
    assert "xi4>" not in lowered.as_text()


@pytest.mark.parametrize("table", ["nf4", "float4_e2m1fn", "iq4_nl"])
def test_quantize_takes_the_nearest_entry_of_a_table(table):
    x, entries = normal((64, 6)), np.array(TABLES[table])
    q = quantize(x, table, block=(32, 1))
    scale = np.abs(wide(x)).reshape(2, 32, 6).max(1).repeat(32, 0) / entries.max()
    nearest = entries[np.abs((x / scale)[..., None] - entries).argmin(-1)]
    assert_close(q.dequantize(), nearest * scale, 2.0**-22)
    assert_close(wide(q.values), nearest, 0)
    assert q.nbytes == x.size // 2 + 4 * 12
    with pytest.raises(ValueError, match="symmetric=True"):
        quantize(x, table, symmetric=False)


def test_fp4_values_make_a_quantized():
    values = jnp.asarray(3 * normal((6, 32)), "float4_e2m1fn")
    assert_close(Quantized(values, np.full((6, 1), 2, "float32")).dequantize(), 2 * wide(values), 0)


def test_a_permutation_of_rows_stays_quantized():
    q, rows = quantize(normal((6, 64)), "int4", block=(1, 32), symmetric=False), np.array([3, 0, 1, 5, 4, 2])
    assert isinstance(q[rows], Quantized)
    np.testing.assert_array_equal(q[rows], np.asarray(q)[rows])
    assert isinstance(q[rows // 2], jax.Array)


@pytest.mark.parametrize("shape", [(6, 64), (32, 32), (4, 8), (5, 7)])
@pytest.mark.parametrize(
    ("dtype", "block"), [("int4", (1, 2)), ("nf4", (4, 1)), ("int8", (None, 1)), ("int8", (2, 2))]
)
@pytest.mark.sampled(6)
def test_a_transposed_matrix_stays_quantized(shape, dtype, block):
    q, x = quantize(normal(shape), dtype, block=block, symmetric=dtype == "nf4"), normal((3, shape[1]))
    assert (type(q.T), q.T.block) == (Quantized, block[::-1])
    np.testing.assert_array_equal(q.T, np.asarray(q).T)
    np.testing.assert_array_equal(q.T.T, np.asarray(q))
    assert_close(jax.jit(jaxgemm.accelerate(jnp.matmul))(x, q.T), wide(x) @ wide(np.asarray(q)).T)
