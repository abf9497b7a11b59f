"""A `Stacked` stands for its tree, and on Hopper nothing copies a weight out of it."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, lowered_for, on_abstract
from jax import lax
from oracle import assert_close, dequantized, normal, wide
from problems import needs_kernels

import jaxgemm
from jaxgemm import Stacked, accelerate

X, UP, DOWN, GAINS = normal((3, 32), (3, 2, 32, 64), (3, 64, 32), (3, 32))
FLOATS = [
    {"gate": up[0] / 6, "up": up[1] / 6, "down": down / 8, "gain": gain}
    for up, down, gain in zip(UP, DOWN, GAINS, strict=True)
]


def model(layers, x, xp=jnp):
    for w in layers:
        x = x * w["gain"] + (xp.tanh(x @ w["gate"]) * (x @ w["up"])) @ w["down"]
    return x


def quantized(layers, dtype="int4", block=(32, 1), **options):
    return jax.tree.map(
        lambda w: jaxgemm.quantize(w, dtype, block=block, **options) if w.ndim == 2 else w, layers
    )


def in_float64(layers):
    return jax.tree.map(wide, dequantized(layers))


KINDS = {
    "floats": lambda: FLOATS,
    "int4": lambda: quantized(FLOATS),
    "int8 with offsets": lambda: quantized(FLOATS, "int8", (None, 1), symmetric=False),
    "fp8": lambda: quantized(FLOATS, "float8_e4m3fn"),
}


def test_arrays_of_one_shape_and_type_share_a_leaf():
    keys = list(jax.random.split(jax.random.key(0)))
    others = {
        "keys": keys,
        "weak": [jnp.asarray(1.0), jnp.asarray(2.0)],
        "empty": [np.zeros((0, 2), "i1")] * 2,
    }
    lone = [GAINS[0].astype("float16"), np.float32(3), "relu", 0.5, 0.5]
    tree = [FLOATS, others, lone, None]
    stacked = Stacked(tree)
    *stacks, _, _, _, _, _ = leaves = jax.tree.leaves(stacked)
    assert [x.shape for x in stacks] == [(3, 64, 32), (3, 32), (6, 32, 64), (2, 0, 2), (2,), (2,)]
    assert all(x is y for x, y in zip(leaves[len(stacks) :], lone, strict=True))
    assert repr(stacked) == "Stacked(23 leaves in 11)"
    back = stacked.unstack()
    assert jax.tree.structure(back) == jax.tree.structure(tree)
    assert back[2][2:] == lone[2:]
    for x, y in zip(jax.tree.leaves(back[:2]), jax.tree.leaves(tree[:2]), strict=True):
        assert jax.typeof(x) == jax.typeof(y)
        assert (x == y).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(2)
def test_a_model_sees_its_tree(kind, backend):
    layers = KINDS[kind]()
    result = jax.jit(accelerate(model, backend=backend))(Stacked(layers), X)
    assert_close(result, model(in_float64(layers), wide(X), np))


def test_outside_jit_and_within_another():
    layers = quantized(FLOATS)
    nested = Stacked([Stacked(layer) for layer in layers])
    assert_close(accelerate(model)(nested, X), model(in_float64(layers), wide(X), np))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_weights_that_are_split_over_a_mesh(axis_type):
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("n",), (axis_type,))
    layers = jax.device_put([w["up"] for w in FLOATS], jax.NamedSharding(mesh, jax.P(None, "n")))
    with jax.set_mesh(mesh):
        results = jax.jit(accelerate(lambda layers, x: [x @ w for w in layers]))(Stacked(layers), X)
    assert_close(results, [wide(X) @ wide(w["up"]) for w in FLOATS])


def twice_by_while(step, x):
    return lax.while_loop(lambda state: state[0] < 2, lambda state: (state[0] + 1, step(state[1])), (0, x))[1]


# Each takes two steps.
LOOPS = {
    "scan": lambda step, x: lax.scan(lambda x, _: (step(x), None), x, length=2)[0],
    "while": twice_by_while,
    "cond": lambda step, x: lax.cond(x.sum() < jnp.inf, lambda x: step(step(x)), jnp.negative, x),
    "nested": lambda step, x: twice_by_while(lambda x: lax.fori_loop(0, 1, lambda _, x: step(x), x), x),
}


def looped(name):
    return lambda layers, x: LOOPS[name](lambda x: jnp.tanh(model(layers, x)), x)


@pytest.mark.parametrize("name", LOOPS)
def test_loops_and_branches_read_the_right_layers(name):
    layers, expected = quantized(FLOATS), wide(X)
    for _ in range(2):
        expected = np.tanh(model(in_float64(layers), expected, np))
    assert_close(jax.jit(accelerate(looped(name), backend="pallas"))(Stacked(layers), X), expected)


def test_a_loop_whose_condition_and_carry_read_the_stacks_too():
    def function(layers, x):
        def goes_on(state):
            return state[0] < layers[1]["gain"].size // 16 + 0 * layers[1]["gain"][0]

        def step(state):
            return state[0] + 1, state[1] * 2, jnp.tanh(model(layers, state[2]) + state[1])

        return lax.while_loop(goes_on, step, (0, layers[2]["gain"], x))[2]

    layers, expected = quantized(FLOATS), wide(X)
    for factor in 1, 2:
        expected = np.tanh(model(in_float64(layers), expected, np) + factor * wide(GAINS[2]))
    assert_close(jax.jit(accelerate(function, backend="pallas"))(Stacked(layers), X), expected)


@pytest.mark.parametrize(("index", "layer"), [(1, 1), (7, 2), (-2, 0)])
def test_a_models_own_layer_moves_into_a_loop_with_its_index_clamped(index, layer):
    values, scales = np.int8(UP[:, 0, :, :32] * 20), DOWN[:, :1] / 100

    def function(values, scales, x):
        def take(stack):
            return lax.dynamic_slice_p.bind(
                stack, *np.int32([index, 0, 0]), slice_sizes=(1, *stack.shape[1:])
            )

        w = take(values)[0].astype(x.dtype) * take(scales)[0]
        return LOOPS["scan"](lambda x: x @ w, x)

    w = wide(values[layer]) * wide(scales[layer])
    assert_close(jax.jit(accelerate(function, backend="pallas"))(values, scales, X), wide(X) @ w @ w)


def test_only_its_tree_has_a_gradient():
    def loss(layers, x):
        return jnp.square(model(layers, x)).mean()

    with jax.enable_x64(True):
        expected = jax.grad(loss)(in_float64(FLOATS), wide(X))
    with pytest.raises(TypeError, match="unstack"):
        jax.jit(jax.grad(accelerate(loss, backend="pallas")))(Stacked(FLOATS), X)
    outermost = jax.jit(accelerate(jax.grad(loss), backend="pallas"))(Stacked(FLOATS), X)
    assert_close(outermost, expected)


def test_a_stack_cannot_be_taken_apart():
    square = Stacked([X[:2, :2], X[1:, :2]])
    with pytest.raises(ValueError, match=r"has shape \(2, 2\), where it needs \(2, 2, 2\)"):
        jax.vmap(accelerate(lambda w: w[0] @ w[1]))(square)
    with pytest.raises(TypeError, match="Stacked"):
        jaxgemm.matmul(X, square)


def test_a_pickle_holds_the_tree():
    layers = quantized(FLOATS)
    stacked = pickle.loads(pickle.dumps(Stacked(layers)))
    assert jax.tree.structure(stacked) == jax.tree.structure(Stacked(layers))
    jax.tree.map(np.testing.assert_array_equal, stacked.unstack(), layers)


def large(kind, rows):
    def make():
        shapes = {"gate": (2048, 8192), "up": (2048, 8192), "down": (8192, 2048), "gain": (2048,)}
        layers = [{name: jnp.zeros(shape, "bfloat16") for name, shape in shapes.items()}] * 2
        layers = quantized(layers, block=(128, 1)) if kind == "int4" else layers
        return layers, Stacked(layers), jnp.zeros((rows, 2048), "bfloat16")

    return jax.eval_shape(make)


def choices(function, *args):
    with on_abstract(H100):
        return [(plan.kernel, plan.config) for plan in jaxgemm.explain(function, *args)]


@needs_kernels
@pytest.mark.parametrize("kind", ["floats", "int4"])
@pytest.mark.parametrize("rows", [8, 2048])
def test_products_get_the_kernels_that_separate_weights_get(kind, rows):
    layers, stacked, x = large(kind, rows)
    fast = jax.jit(accelerate(model))
    assert choices(fast, stacked, x) == choices(fast, layers, x)


@needs_kernels
@pytest.mark.parametrize("name", [None, *LOOPS])
def test_no_quantized_weight_is_copied(name):
    _, stacked, x = large("int4", 8)
    text = lowered_for(H100, accelerate(looped(name) if name else model), stacked, x)
    calls = re.findall(r"custom_call @mosaic_gpu.*", text)
    assert calls
    assert all(re.search(r"tensor<[24]x1x\d+xui8>.*tensor<[24]x1x\d+xf32>", call) for call in calls)


@needs_kernels
def test_layers_are_expanded_one_at_a_time():
    _, stacked, x = large("int4", 2048)
    text = lowered_for(H100, accelerate(model), stacked, x)
    assert len(re.findall(r"optimization_barrier.*xui8>", text)) == 6
