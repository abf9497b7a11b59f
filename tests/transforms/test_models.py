"""Unmodified Flax and Equinox models."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import rearranges
from jax import lax
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm._api.packed import unpacked
from jaxgemm._backends.opencl.runtime.runtime import open_runtime

X = normal((2, 6, 16))


class FlaxBlock(nn.Module):
    @nn.compact
    def __call__(self, x, deterministic):
        x += nn.MultiHeadDotProductAttention(num_heads=2, dropout_rate=0.1)(
            nn.LayerNorm()(x), deterministic=deterministic
        )
        hidden = nn.gelu(nn.Dense(40)(nn.LayerNorm()(x)))
        return x + nn.Dense(16)(hidden)


class EquinoxBlock(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __init__(self, key):
        self.attention = eqx.nn.MultiheadAttention(2, 16, key=key)
        self.norm = eqx.nn.LayerNorm(16)
        self.mlp = eqx.nn.MLP(16, 16, 40, 1, jax.nn.gelu, key=key)

    def __call__(self, x):
        normed = jax.vmap(self.norm)(x)
        x += self.attention(normed, normed, normed)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norm)(x))


def randomised(make):
    """Random values throughout, since biases start at 0."""
    leaves, structure = jax.tree.flatten(eqx.filter_eval_shape(make, jax.random.key(0)))
    return structure.unflatten(
        jnp.asarray(normal(x.shape, seed=i) / 4) if isinstance(x, jax.ShapeDtypeStruct) else x
        for i, x in enumerate(leaves)
    )


def flax_block():
    return lambda params, x: FlaxBlock().apply(params, x, True), randomised(
        lambda key: FlaxBlock().init(key, X, True)
    )


def equinox_block():
    return lambda model, x: jax.vmap(model)(x), randomised(EquinoxBlock)


def training_step(apply):
    def step(params, x):
        return apply(params, x), eqx.filter_grad(lambda params: jnp.square(apply(params, x)).mean())(params)

    return step


@functools.cache
def plain_results(block):
    apply, params = block()
    return eqx.filter_jit(training_step(apply))(params, X)


@pytest.mark.parametrize("block", [flax_block, equinox_block])
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_transformer_block(kernels, block):
    apply, params = block()
    fast = jaxgemm.accelerate(apply, backend=kernels)
    plans = jaxgemm.explain(fast, params, X)
    is_fused = kernels == "pallas" or open_runtime().description.is_cpu
    attention = [True] if is_fused else [False] * 2
    assert [x.product.startswith("attention") for x in plans] == [*[False] * 3, *attention, *[False] * 3]
    assert (plans[-2].epilogue, plans[-2].fused) == ("bias+elementwise", True)
    assert "tanh" in {step.op for step in plans[-2]._problem.program.steps}
    assert {plan.backend for plan in jaxgemm.explain(training_step(fast), params, X)} == {kernels}
    (value, gradients), (plain_value, plain_gradients) = (
        eqx.filter_jit(training_step(fast))(params, X),
        plain_results(block),
    )
    assert_close(value, plain_value)
    # As one vector: the gradient of the keys' bias is 0 but for rounding.
    assert_close(
        *(np.concatenate([x.ravel() for x in jax.tree.leaves(tree)]) for tree in (gradients, plain_gradients))
    )


@pytest.mark.parametrize("block", [flax_block, equinox_block])
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_prepacked_parameters_are_not_packed_again(opencl, block):
    apply, params = block()

    def pack(path, x):
        is_weight = jax.tree_util.keystr(path).endswith(("'kernel']", "weight")) and x.ndim > 1
        return jaxgemm.prepack(x, transpose=block is equinox_block, backend=opencl) if is_weight else x

    packed = jax.tree.map_with_path(pack, params)
    fast = jaxgemm.accelerate(apply, backend=opencl)
    plans = jaxgemm.explain(fast, packed, X)
    with_weights = [*plans[:3], *plans[5:]]
    # A kernel packs b unless b comes packed or the kernel is the native one; none may pack it twice.
    assert all(
        plan._problem.b.layout or (plan._problem.keeps_layout and plan.kernel == "native")
        for plan in with_weights
    )
    arrays, others = eqx.partition(packed, eqx.is_array)
    assert not rearranges(lambda arrays: fast(eqx.combine(arrays, others), X), arrays)
    assert rearranges(
        lambda arrays: jax.tree.map(unpacked, arrays, is_leaf=lambda x: hasattr(x, "unpack")), arrays
    )
    assert_close(eqx.filter_jit(fast)(packed, X), plain_results(block)[0])


def test_linen_dense_accepts_dot_general(kernels):
    params = randomised(lambda key: nn.Dense(40).init(key, X))
    layer = nn.Dense(40, dot_general=functools.partial(jaxgemm.dot_general, backend=kernels))
    assert [plan.backend for plan in jaxgemm.explain(layer.apply, params, X)] == [kernels]
    assert_close(
        layer.apply(params, X), wide(X) @ wide(params["params"]["kernel"]) + wide(params["params"]["bias"])
    )


def test_nnx_linear_accepts_dot_general(kernels):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest JAX
    layer = nnx.Linear(
        16, 40, dot_general=functools.partial(jaxgemm.dot_general, backend=kernels), rngs=nnx.Rngs(0)
    )
    assert [plan.backend for plan in jaxgemm.explain(layer, X)] == [kernels]
    assert_close(layer(X), wide(X) @ wide(layer.kernel[...]))


@pytest.mark.slow
def test_classifier_follows_the_xla_loss_curve(opencl):
    x, teacher = normal((64, 16), (16, 4))
    labels = jax.nn.one_hot((x @ teacher).argmax(1), 4)
    model = nn.Sequential([nn.Dense(40), nn.gelu, nn.Dense(4)])

    def curve(apply):
        def step(params, _):
            loss, gradients = jax.value_and_grad(
                lambda p: -(labels * jax.nn.log_softmax(apply(p, x))).sum(1).mean()
            )(params)
            return jax.tree.map(lambda p, g: p - 0.3 * g, params, gradients), loss

        return lax.scan(step, randomised(lambda key: model.init(key, x)), length=60)[1]

    fast = jaxgemm.accelerate(model.apply, backend=opencl)
    assert {plan.backend for plan in jaxgemm.explain(curve, fast)} == {opencl}
    losses = curve(fast)
    assert losses[-1] < losses[0] / 4
    np.testing.assert_allclose(losses, curve(model.apply), rtol=1e-4)


def test_an_equinox_model_as_a_stacked():
    mlp, x = eqx.nn.MLP(16, 16, 16, 3, key=jax.random.key(0)), X[0, 0]
    fast = eqx.filter_jit(jaxgemm.accelerate(lambda mlp, x: mlp(x), backend="pallas"))
    assert_close(fast(jaxgemm.Stacked(mlp), x), mlp(x))


def test_nnx_state_as_a_stacked_and_a_change_to_it():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest JAX
    net = nnx.Sequential(*(nnx.Linear(16, 16, rngs=nnx.Rngs(i)) for i in range(3)))
    graph, state = nnx.split(net)
    fast = jax.jit(jaxgemm.accelerate(lambda state, x: nnx.merge(graph, state)(x), backend="pallas"))
    assert_close(fast(jaxgemm.Stacked(state), X), net(X))

    def count(variables):
        variables[0][...] += 1

    with pytest.raises(TypeError, match=r"tree.*mean.* is state of type BatchStat"):
        jaxgemm.Stacked(nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match="unstack"):
        jaxgemm.accelerate(count)(jaxgemm.Stacked([nnx.Param(jnp.zeros(2)), nnx.Param(jnp.ones(2))]))
