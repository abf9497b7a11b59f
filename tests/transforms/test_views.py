"""Under `accelerate`, XLA copies nothing around a Hopper kernel. On a CPU, values are the interpreter's."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, lowered_for, on_abstract
from jax import lax
from oracle import assert_close, normal, wide
from problems import needs_kernels

import jaxgemm
from jaxgemm import accelerate

X, W, BIAS = normal((2, 5, 12), (3, 12, 12), (3, 12))
W = W / 4


def layer(x, w, bias, xp=jnp):
    return x + xp.tanh(x @ w + bias)


def in_float64(order):
    x = wide(X)
    for i in order:
        x = layer(x, wide(W[i]), wide(BIAS[i]), np)
    return x


def scanned(x, w, bias, **options):
    return lax.scan(lambda x, own: (layer(x, *own), x), x, (w, bias), **options)[0]


LOOPS = {
    "scan": (scanned, [0, 1, 2]),
    "reversed": (lambda *args: scanned(*args, reverse=True, unroll=2), [2, 1, 0]),
    "indexed": (
        lambda x, w, b: lax.fori_loop(-1, 5, lambda i, x: layer(x, w[i], b[i]), x),
        [2, 0, 1, 2, 2, 2],
    ),
    "unrolled": (lambda x, w, b: layer(layer(x, w[2], b[2]), w[0], b[0]), [2, 0]),
    "unstacked": (lambda x, w, b: layer(x, jnp.unstack(w)[1], jnp.unstack(b)[1]), [1]),
}


def fast(function):
    return jax.jit(accelerate(function, backend="pallas"))


@pytest.mark.parametrize("name", LOOPS)
def test_layers_of_a_stack(name):
    function, order = LOOPS[name]
    assert_close(fast(function)(X, W, BIAS), in_float64(order))
    assert {plan._problem.b.is_slice for plan in jaxgemm.explain(fast(function), X, W, BIAS)} == {True}


def test_gradients_of_a_scan_in_either_order():
    def loss(*args):
        return jnp.square(scanned(*args)).sum()

    with jax.enable_x64(True):
        expected = jax.grad(loss, (0, 1, 2))(*map(wide, (X, W, BIAS)))
    for gradients in fast(jax.grad(loss, (0, 1, 2))), jax.jit(jax.grad(fast(loss), (0, 1, 2))):
        assert_close(gradients(X, W, BIAS), expected)


def test_stacks_of_quantized_weights_and_of_experts():
    experts, rows, sizes = normal((2, 3, 32, 32)) / 6, normal((7, 32)), np.int32([[2, 0, 5], [1, 3, 3]])
    weights = jaxgemm.quantize(experts, "int4", block=(32, 1))

    def model(x, weights):
        return lax.scan(lambda x, own: (lax.ragged_dot(x, *own) @ own[0][1], None), x, (weights, sizes))[0]

    expected = wide(rows)
    for w, own in zip(wide(weights.dequantize()), sizes, strict=True):
        expected = np.einsum("mk,mkn->mn", expected, w.repeat(own, 0)) @ w[1]
    assert_close(fast(model)(rows, weights), expected)


def test_a_stack_under_shard_map():
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("rows",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(
        scanned, mesh=mesh, in_specs=(jax.P("rows"), jax.P(), jax.P()), out_specs=jax.P("rows")
    )
    assert_close(fast(sharded)(X, W, BIAS), in_float64([0, 1, 2]))


CUTS = {
    "split": lambda y, xp: xp.split(y, [2, 8], -1),
    "slices": lambda y, xp: [y[..., 4:], y[..., :4], y[..., :4] * 2],
    "heads": lambda y, xp: [y.reshape(2, 5, 3, 2, 2)[:, :, i] for i in range(3)],
    "after a step on heads": lambda y, xp: xp.split(xp.tanh(y.reshape(2, 5, 3, 4)), 2, -1),
    "rows": lambda y, xp: xp.split(y, 2),
    "a gap": lambda y, xp: [y[..., :4], y[..., 5:]],
    "the whole too": lambda y, xp: [*xp.split(y, 2, -1), y],
    "moved to the front": lambda y, xp: list(xp.moveaxis(y.reshape(2, 5, 3, 2, 2), 2, 0)),
    "moved, with heads before rows": lambda y, xp: list(y.reshape(2, 5, 3, 2, 2).transpose(2, 0, 3, 1, 4)),
    "moved in pairs": lambda y, xp: xp.split(xp.moveaxis(y.reshape(2, 5, 4, 3), 2, 0), 2),
    "transposed": lambda y, xp: xp.split(y.transpose(2, 0, 1), [2], -1),
}


@pytest.mark.parametrize("name", CUTS)
def test_parts_of_a_result(name):
    parts = fast(lambda x, w, bias: CUTS[name](x @ w.T + bias, jnp))(X, W[0], BIAS[0])
    assert_close(list(parts), list(CUTS[name](wide(X) @ wide(W[0]).T + wide(BIAS[0]), np)))


def test_a_result_that_is_both_cut_into_parts_and_read_as_a_stack():
    def gates(v, w, xp):
        first, second = (xp.tanh(v @ w).reshape(2, 6)[i] for i in range(2))
        plain = (v @ w.T).reshape(2, 6)
        return first @ w[:6] + second @ w[6:] + plain[0] @ w[:6] + plain[1] @ w[6:]

    assert_close(fast(lambda v, w: gates(v, w, jnp))(BIAS[0], W[0]), gates(wide(BIAS[0]), wide(W[0]), np))


def test_a_scan_keeps_its_keys_references_and_effects():
    def model(x, w, keys):
        total = jax.new_ref(0.0)

        def step(x, own):
            w, key, number = own
            jax.debug.callback(lambda i: seen.append(int(i)), number, ordered=True)
            total[...] += x.sum()
            return x @ w + jax.random.normal(key, x.shape), number * 2

        return *lax.scan(step, x, (w, keys, jnp.arange(3.0)), reverse=True), total[...]

    seen, keys = [], jax.random.split(jax.random.key(0), 3)
    assert_close(fast(model)(X, W, keys), jax.jit(model)(X, W, keys))
    jax.effects_barrier()
    assert seen == [2, 1, 0] * 2


def on_h100(function, *shapes):
    likes = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
    return lowered_for(H100, accelerate(function), *likes)


@needs_kernels
@pytest.mark.parametrize(
    "cut",
    [lambda y: jnp.split(y, 3, -1), lambda y: jnp.unstack(y.reshape(8192, 3, 12, 64).swapaxes(0, 1))],
    ids=["split", "moved and unstacked"],
)
def test_hopper_reads_a_transpose_and_writes_parts_without_copies(cut):
    text = on_h100(lambda x, w, b: cut(x @ w.T + b), (8192, 768), (2304, 768), (2304,))
    assert text.count("custom_call @mosaic_gpu") == 1
    assert not re.search(r"stablehlo\.(transpose|slice|dot_general)", text)


@needs_kernels
def test_hopper_gets_a_scans_whole_stack():
    text = on_h100(lambda x, w: lax.scan(lambda x, w: (x @ w, None), x, w)[0], (8, 2048), (16, 2048, 2048))
    (call,) = re.findall(r"custom_call @mosaic_gpu.*", text)
    assert "tensor<16x1x2048x2048xbf16>" in call


def in_a_loop(function):
    return lambda x, w: lax.fori_loop(0, 4, lambda _, x: function(x, w), x)


@needs_kernels
@pytest.mark.parametrize(
    ("rows", "wrap"),
    [
        (8, accelerate),
        (2048, accelerate),
        (8, lambda f: accelerate(in_a_loop(f))),
        (8, lambda f: in_a_loop(accelerate(f))),
    ],
    ids=["few rows", "many rows", "a loop inside", "a loop outside"],
)
def test_a_layer_at_a_constant_index_is_read_in_place(rows, wrap):
    args = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(rows, 2048), (16, 2048, 2048)]]
    (call,) = re.findall(r"custom_call @mosaic_gpu.*", lowered_for(H100, wrap(lambda x, w: x @ w[3]), *args))
    assert "tensor<16x1x2048x2048xbf16>" in call


@needs_kernels
@pytest.mark.parametrize("is_used_twice", [False, True])
def test_a_barrier_keeps_xla_from_running_a_kernel_once_for_a_stack_and_again_for_other_uses(is_used_twice):
    def step(x, w):
        y = jax.nn.gelu(x @ w)
        return y if is_used_twice else x, y

    text = on_h100(lambda x, w: lax.scan(step, x, w), (4096, 1024), (4, 1024, 1024))
    assert ("optimization_barrier" in text) == is_used_twice


@needs_kernels
def test_a_barrier_keeps_xla_from_computing_a_kernels_operand_again_for_its_own_product():
    def loss(x, w):
        return jnp.square(jax.nn.gelu((x * x[0]) @ w)).sum()

    kept, shapes = r"optimization_barrier %\w+ : tensor<8192x512xbf16>", ((8192, 512), (512, 2048))
    assert re.search(kept, on_h100(jax.grad(loss, 1), *shapes))
    assert not re.search(kept, on_h100(loss, *shapes))


@pytest.mark.parametrize("order", ["outside", "inside"])
def test_a_relu_stores_one_array_for_the_backward_pass(order):
    def loss(x, w):
        return jnp.square(jax.nn.relu(x @ w[0]) @ w[1] - 1).sum()

    x = np.concatenate([X, 0 * X])  # where the slope is 0
    own = accelerate(jax.grad(loss), backend="pallas")
    gradient = own if order == "outside" else jax.grad(accelerate(loss, backend="pallas"))
    with jax.enable_x64(True):
        expected = jax.grad(loss)(wide(x), wide(W))
    assert_close(jax.jit(gradient)(x, W), expected)
    assert len(jaxgemm.explain(gradient, x, W)[0]._kernel_product.result_dtypes) == 1


SINGLE_STEPS = {"maximum": lambda x: jnp.maximum(x, 0), "abs": jnp.abs, "sin": jnp.sin}


def in_either_order(order, loss, **options):
    if order == "outside":
        return accelerate(jax.grad(loss, (0, 1)), **options)
    return jax.grad(accelerate(loss, **options), (0, 1))


@pytest.mark.parametrize("order", ["outside", "inside"])
@pytest.mark.parametrize("name", SINGLE_STEPS)
def test_gradients_through_a_step_that_is_computed_again(name, order):
    def loss(x, w):
        return jnp.square(SINGLE_STEPS[name](x @ w[0]) @ w[1] - 1).sum()

    x = np.concatenate([X, 0 * X])  # where the slopes jump
    with jax.enable_x64(True):
        expected = jax.grad(loss, (0, 1))(wide(x), wide(W))
    actual = jax.jit(in_either_order(order, loss, backend="pallas"))(x, W)
    for own, exact in zip(actual, expected, strict=True):
        assert_close(own, exact)


@needs_kernels
@pytest.mark.parametrize("order", ["outside", "inside"])
@pytest.mark.parametrize("name", [*SINGLE_STEPS, "gelu"])
@pytest.mark.sampled(3)
def test_only_the_forward_pass_reads_a_kernels_result_of_a_single_step(name, order):
    def loss(x, w):
        return jnp.square(x + SINGLE_STEPS.get(name, jax.nn.gelu)(x @ w[0] + x[0]) @ w[1]).sum()

    shapes = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((8192, 1024), (2, 1024, 1024))]
    gradient = in_either_order(order, loss)
    text = lowered_for(H100, gradient, *shapes)
    again = set(re.findall(r"stablehlo.(?:maximum|abs|sine) (%\w+)", text))
    barred = set(re.findall(r"(%\w+) = stablehlo.optimization_barrier", text))
    assert len(again & barred) == (name != "gelu")
    with on_abstract(H100):
        assert len(jaxgemm.explain(gradient, *shapes)[0]._kernel_product.result_dtypes) == 2


@needs_kernels
def test_a_barrier_keeps_xla_from_joining_the_parts_gradients_once_for_each_product():
    def parts(x, w):
        q, k, v = jnp.split(x @ w, 3, -1)
        return jax.nn.gelu(q * k * v @ w).sum()

    joined = r"(%\w+) = stablehlo.concatenate .*\n.*optimization_barrier \1 "
    shapes = (4096, 512), (512, 1536)
    assert re.search(joined, on_h100(jax.grad(parts, (0, 1)), *shapes))
    assert not re.search(joined, on_h100(jax.grad(parts, 1), *shapes))


@needs_kernels
def test_hopper_gets_the_whole_stack_of_prepacked_scales_too():
    def model(x, w):
        return lax.scan(lambda x, w: (x @ w, None), x, w)[0]

    def prepacked(w):
        return jaxgemm.prepack(jaxgemm.quantize(w, "int4", block=(128, 1)), backend="pallas")

    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((8, 512), (3, 512, 512)))
    (call,) = re.findall(
        r"custom_call @mosaic_gpu.*", lowered_for(H100, accelerate(model), x, jax.eval_shape(prepacked, w))
    )
    assert re.search(r"tensor<3x1x131072xui8>.*tensor<3x1x2048x", call)


@needs_kernels
def test_a_barrier_keeps_a_quantized_products_flat_result_out_of_the_next_fusion():
    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((8, 512), (512, 512)))
    w = jax.eval_shape(lambda w: jaxgemm.quantize(w, "int4", block=(128, 1)), w)
    text = lowered_for(H100, accelerate(jnp.matmul), x, w)
    assert re.search(r"optimization_barrier %\w+ : tensor<8x512xbf16>", text)


@needs_kernels
def test_a_layer_that_must_be_transposed_keeps_its_layout_so_that_xla_does_not_copy_the_stack():
    def model(x, w):
        def by_heads(x, w):
            return jax.nn.gelu(jnp.einsum("td,ndh->tnh", x, w)).reshape(x.shape), None

        return lax.scan(by_heads, x, w)[0]

    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((8192, 512), (3, 4, 512, 128)))
    assert re.search(r"@LayoutConstraint.*tensor<4x512x128xbf16>", lowered_for(H100, accelerate(model), x, w))
    with on_abstract(H100):
        exported = jax.export.export(jax.jit(accelerate(model)), platforms=["cuda"])(x, w)
    assert "@mosaic_gpu" in exported.mlir_module()
