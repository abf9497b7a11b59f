"""`accelerate` is invisible: a function sees, returns and changes the same objects as without it."""

import collections
import dataclasses
import functools
import random
import threading

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from oracle import assert_close, dequantized, normal, wide

import jaxgemm
from jaxgemm import Packed, Quantized, Stacked, accelerate, prepack, quantize

X, W = normal((4, 16), (16, 16))
Q = quantize(W, "int4", block=(8, 1))


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest JAX


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    first: object
    second: object
    name: str = dataclasses.field(default="record", metadata={"static": True})


class Layer(eqx.Module):
    first: object
    second: object
    heads: int = eqx.field(static=True, default=2)


Pair = collections.namedtuple("Pair", ["first", "second"])
CONTAINERS = [
    lambda a, b: {"layer2": a, "layer10": b},
    lambda a, b: collections.OrderedDict(z=a, a=b),
    lambda a, b: [a, b],
    lambda a, b: (a, None, b),
    lambda a, b: jax.tree_util.Partial(print, a, end=b),
    Record,
    Layer,
    Pair,
]


def draw_tree(draw, leaves, containers, depth=3):
    if depth == 0 or draw.random() < 0.15:
        return draw.choice(leaves)
    children = [draw_tree(draw, leaves, containers, depth - 1) for _ in range(2)]
    leaves.append(draw.choice(containers)(*children))  # so that a subtree may be shared
    return leaves[-1]


def members(x):
    """In the object's own order."""
    if isinstance(x, dict):
        return list(x.values())
    if isinstance(x, functools.partial):
        return [*x.args, *x.keywords.values()]
    return list(x) if isinstance(x, list | tuple) else [x.first, x.second] if hasattr(x, "first") else None


def walk(x):
    yield x
    for member in members(x) or ():
        yield from walk(member)


def random_step(seed, containers):
    """It reads its argument in order, changes it, and returns parts of it among new things."""

    def step(tree, x):
        draw, found = random.Random(seed), list(walk(tree))
        for part in found:
            is_weights = isinstance(part, jax.Array | np.ndarray | Quantized | Packed) and part.ndim == 2
            x = jnp.tanh(x @ part / 4) if is_weights else x + 0.1 * isinstance(part, Record | dict)
        for part in found:
            if draw.random() < 0.3 and type(part) in (dict, list):
                part[next(iter(part)) if type(part) is dict else 0] = x * 2
            elif draw.random() < 0.3 and isinstance(part, Record):
                part.second = [x * 3]
        return draw_tree(draw, [x, x.sum(), *draw.choices(found, k=4)], containers, 2)

    return step


def describe(x, seen):
    """Types, keys in order, and which objects are the same."""
    if isinstance(x, jax.Array):
        return "array", x.shape, x.dtype, x.weak_type
    keys = list(x) if isinstance(x, dict) else ()
    number = None if isinstance(x, tuple) else seen.setdefault(id(x), len(seen))
    return type(x), number, keys, [describe(y, seen) for y in members(x) or ()]


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(2)
def test_random_trees_come_and_go_as_without_accelerate(seed):
    containers = list(CONTAINERS)
    try:
        from flax import nnx

        containers.append(lambda a, b: nnx.Dict(first=nnx.data(a), second=nnx.data(b)))
    except ImportError:
        pass

    def run(wrap):
        descriptions, step = [], wrap(random_step(seed, containers))

        def outer(w, q, packed, stacked, x):
            leaves = [w, w.T, q, packed, stacked, W, 0.5, np.float32(2), jnp.int32(3)]
            tree = draw_tree(random.Random(seed), leaves, containers)
            before = list(walk(tree))
            both = tree, step(tree, x)
            descriptions.append(describe(both, {id(y): -i for i, y in enumerate(before, 1)}))
            return both

        result = jax.jit(outer)(W, Q, prepack(W), Stacked(np.ones(3, "f")), X)
        return descriptions, result

    (expected_kinds, expected), (kinds, result) = (
        run(lambda f: f),
        run(functools.partial(accelerate, backend="pallas")),
    )
    assert kinds == expected_kinds
    assert jax.tree.structure(result) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_allclose(x, y, atol=1e-4)


def test_static_numpy_values_stay_static():
    def fn(x, heads, mask):
        return (x @ W).reshape(heads, -1)[:, mask]

    mask = np.arange(32) % 3 == 0
    expected = fn(X, np.int64(2), mask)
    assert_close(
        jax.jit(functools.partial(accelerate(fn), mask=mask), static_argnums=1)(X, np.int64(2)), expected
    )
    assert_close(accelerate(fn)(X, np.int64(2), mask), expected)


def test_a_numpy_argument_may_be_used_as_a_jax_array():
    fast = accelerate(lambda ids, table: table[ids] @ table)
    assert_close(jax.jit(lambda ids: fast(ids, W))(np.arange(3)), wide(W[:3]) @ W)
    assert isinstance(accelerate(lambda x, w: x @ w)(X, W), jax.Array)


def test_a_failed_call_changes_nothing():
    def fails(state):
        state["steps"] += 1
        state["log"].append(state["steps"])
        raise KeyError("late")

    state = {"steps": (steps := jnp.zeros(())), "log": []}
    with pytest.raises(KeyError, match="late"):
        accelerate(fails)(state)
    assert state == {"steps": steps, "log": []}


def test_no_tracer_leaks():
    def step(state, x):
        state["y"] = x @ W
        return Record(x, {"z": x + 1})

    with jax.checking_leaks():
        result = accelerate(step)(state := {}, jnp.asarray(X))
    assert_close((state["y"], result.second["z"]), (wide(X) @ W, X + 1))


def test_threads_may_share_weights_that_need_opening():
    params, barrier, results = {"w": Stacked([W, W])}, threading.Barrier(2), []

    def model(params, x):
        barrier.wait(30)
        return x @ params["w"][0]

    threads = [threading.Thread(target=lambda: results.append(accelerate(model)(params, X))) for _ in "ab"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_close(results, [wide(X) @ W] * 2)
    assert isinstance(params["w"], Stacked)


# NNX.


def stateful(nnx):
    class Net(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.first = self.tied = nnx.Linear(16, 16, rngs=rngs)
            self.norm, self.dropout = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            assert self.first is self.tied
            y = self.dropout(self.norm(self.tied(self.first(x))))
            self.sow(nnx.Intermediate, "seen", y.sum())
            self.first.bias = nnx.Param(self.first.bias[...] + 1)
            return y

    return Net()


WAYS = {
    "an argument": lambda wrap: wrap(
        lambda net, x, rngs: (net(x + jax.random.normal(rngs.noise(), x.shape)), net)
    ),
    "closed over": lambda wrap: lambda net, x, rngs: (wrap(lambda x: net(x))(x), net),
    "the function": lambda wrap: lambda net, x, rngs: (wrap(net)(x), net),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_jitted", [True, False])
def test_nnx_state_changes_as_without_accelerate(nnx, way, is_jitted):
    def run(wrap):
        net, rngs, step = stateful(nnx), nnx.Rngs(noise=1), WAYS[way](wrap)
        results = [(nnx.jit(step) if is_jitted else step)(net, jnp.asarray(X), rngs) for _ in range(2)]
        assert all(returned is net for _, returned in results)
        assert net.first is net.tied
        net.norm.mean[...] += 1  # it still belongs to this trace
        return [y for y, _ in results], nnx.state(net, nnx.Not(nnx.RngKey)), rngs.noise.count[...]

    for x, y in zip(*(jax.tree.leaves(run(wrap)) for wrap in (accelerate, lambda f: f)), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4)


def test_an_nnx_training_step_with_accelerate_on_either_side(nnx):
    def run(outer, inner):
        net = nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0)), nnx.BatchNorm(16, rngs=nnx.Rngs(0)))
        optimizer = nnx.Optimizer(net, optax.sgd(0.1, 0.9), wrt=nnx.Param)

        @nnx.jit
        @outer
        def step(net, optimizer):
            optimizer.update(net, nnx.grad(inner(lambda net: jnp.sin(net(X)).sum()))(net))

        step(net, optimizer), step(net, optimizer)
        return jax.tree.leaves(nnx.state((net, optimizer)))

    expected = run(lambda f: f, lambda f: f)
    for found in run(accelerate, lambda f: f), run(lambda f: f, accelerate):
        for x, y in zip(found, expected, strict=True):
            np.testing.assert_allclose(x, y, atol=1e-4)


def test_a_second_trace_starts_from_the_same_state(nnx):
    class Net(nnx.Module):
        def __init__(self, w):
            self.w, self.dropout = nnx.Param(w), nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def __call__(self, x):
            x = self.dropout(x)
            self.sow(nnx.Intermediate, "seen", x)
            return x @ jax.tree.map(lambda w: w.astype("float32"), self.w.get_value())  # only floats allow it

    nets, step = (Net(Q), Net(Q.dequantize())), nnx.jit(accelerate(lambda net: net(X)))
    assert_close(*map(step, nets))
    assert isinstance(nets[0].w.get_value(), Quantized)
    assert [(len(net.seen), net.dropout.rngs.count[...]) for net in nets] == [(1, 1)] * 2


# Quantized weights.

USES = {
    "operators": lambda w: (X @ w, w.T @ X.T, jnp.asarray(X) @ w, 2 * w - w, -w, w > 0),
    "indexing": lambda w: (w[jnp.array([3, 0])], w[np.array([3, 0, 9])], w[1:5, ::2], next(iter(w))),
    "methods": lambda w: (w.reshape(4, -1), w.astype("bfloat16"), w.sum(0), w.at[0].set(1), w.size, len(w)),
    "jax.numpy": lambda w: (jnp.einsum("mk,nk", X, w), jnp.take(w, jnp.arange(2), 1), jnp.stack([w, w])),
    "jax.lax": lambda w: (lax.dot_general(X, w, (((1,), (0,)), ((), ()))), lax.tanh(w)),
    "linen": lambda w: nn.Dense(16, use_bias=False).apply({"params": {"kernel": w}}, X),
    "linen's table": lambda w: nn.Embed(16, 16).apply({"params": {"embedding": w}}, jnp.arange(3)),
    "equinox": lambda w: jax.vmap(
        eqx.tree_at(lambda x: x.weight, eqx.nn.Linear(16, 16, key=jax.random.key(0)), w)
    )(X),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("kind", ["int4", "float8_e4m3fn"])
@pytest.mark.sampled(3)
def test_quantized_weights_are_array_like_anywhere(name, kind):
    use, q = USES[name], quantize(W, kind, block=(8, 1))
    expected = jax.tree.leaves(use(q.dequantize()))
    closed, fast = functools.partial(use, q), functools.partial(accelerate, backend="pallas")
    for found in use(q), jax.jit(use)(q), jax.jit(closed)(), jax.jit(fast(use))(q), jax.jit(fast(closed))():
        for x, y in zip(jax.tree.leaves(found), expected, strict=True):
            np.testing.assert_allclose(wide(x), wide(y), atol=1e-4)


def test_closed_over_weights_reach_the_kernels_unexpanded():
    for name in "linen", "equinox", "jax.lax":
        fast = accelerate(lambda x, name=name: USES[name](Q), backend="pallas")
        assert "int4" in jaxgemm.explain(fast, X)[0].product


@pytest.mark.parametrize("needs_floats", [False, True])
def test_weights_that_are_handed_back_return_as_they_came(needs_floats):
    def step(state, x):
        assert needs_floats is isinstance(state["base"], jax.Array)
        gradient = jax.grad(lambda b: jnp.square(x @ state["base"] @ state["packed"] + b).mean())(state["b"])
        return {**state, "b": state["b"] - gradient}, None

    state = {"base": Q, "packed": prepack(W), "stacked": Stacked([W, W]), "b": jnp.zeros(16)}
    for fn in lambda s: step(s, X)[0], lambda s: lax.scan(step, s, np.stack([X, X]))[0]:
        new = jax.jit(accelerate(fn))(state)
        assert jax.tree.structure(new) == jax.tree.structure(state)
        np.testing.assert_array_equal(new["base"], Q)


def test_constant_lookups_along_any_axis():
    stack = quantize(normal((2, 5, 16, 16)), "float8_e4m3fn")
    picked = jax.jit(
        lambda: jax.tree.map(lambda x: jnp.asarray(x)[:, np.array([3, 0, 4])], stack).dequantize()
    )
    np.testing.assert_array_equal(picked(), np.asarray(stack)[:, [3, 0, 4]])


@pytest.mark.parametrize("kind", [jnp.int8, jnp.int4, "nf4", jnp.float4_e2m1fn, jnp.uint8])
@pytest.mark.sampled(2)
def test_qwix_arrays_serve_as_themselves_and_as_floats(nnx, kind):
    qwix = pytest.importorskip("qwix", exc_type=ImportError)
    q = qwix.quantize(jnp.asarray(W), kind, channelwise_axes=(1,))
    assert_close(jax.jit(accelerate(qwix.dot))(X, q), jax.jit(qwix.dot)(X, q))
    y, returned = jax.jit(accelerate(lambda x, w: (x @ w, w)))(X, q)
    assert_close(y, wide(X) @ wide(qwix.dequantize(q)))
    assert isinstance(returned, qwix.QArray)
    (plan,) = jaxgemm.explain(accelerate(lambda x, w: x @ w, backend="pallas"), X, q)
    assert (" by " in plan.product) == (kind != jnp.uint8)


def test_quantized_arguments_may_be_used_as_such():
    def fn(params):
        return params["w"].block, X @ dequantized(params)["w"]

    block, y = accelerate(fn)({"w": Q})
    assert block == (8, 1)
    assert_close(y, wide(X) @ wide(Q))
