"""Seeded random programs under random stacks of transformations, beside plain JAX. See `--long`."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, lowered_for, on_abstract
from jax import lax
from oracle import normal, wide
from problems import needs_kernels

import jaxgemm
from jaxgemm._passes.loss import fusing

SIDE = 6


@jax.custom_vjp
def odd_gradient(x):
    return jnp.sin(x)


odd_gradient.defvjp(lambda x: (jnp.sin(x) * 1.5, x), lambda x, g: (-g * jnp.cos(2 * x),))


@jax.custom_jvp
def odd_tangent(x, y):
    return x @ y / 2


odd_tangent.defjvp(lambda p, t: (p[0] @ p[1] / 4, t[0] @ p[1] - p[0] @ t[1]))


def halves(x):
    return x.reshape(2, -1, len(x))


# Each step takes two square matrices and gives one.
def labels(x):
    return jnp.arange(len(x))[:, None] ** 2 % len(x)


PRODUCTS = [
    lambda x, y: x @ y / 2,
    lambda x, y: jnp.einsum("km,nk->nm", x, y) * 0.5,
    lambda x, y: jnp.tile(jnp.einsum("bmk,bnk->bmn", halves(x), halves(y)).reshape(-1, len(x)), (2, 1)) / 2,
    lambda x, y: (halves(x) @ y + halves(y)[0]).reshape(x.shape) / 2,
    lambda x, y: jaxgemm.gemm(x, y, y[0], alpha=0.5, activation=lambda z: jnp.tanh(z) * x),
    odd_tangent,
    lambda x, y: jnp.tanh(x @ y / 2) * (x @ jnp.sin(y) / 2),
    lambda x, y: jnp.sin(x @ y / 2) @ jnp.abs(y) / 4,
    # Attention, and near misses.
    lambda x, y: jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), x @ y.T / 2, -1e9)) @ y,
    lambda x, y: (jax.nn.softmax(jnp.tanh(halves(x) @ halves(y).mT) + y[0, ::2]) @ halves(x)).reshape(
        x.shape
    ),
    lambda x, y: jax.nn.softmax(x @ y, where=y > -0.2) @ jnp.sin(x),
    lambda x, y: jax.nn.softmax(x @ y, 0) @ y,
    # Losses, a norm before a product, and a rotation after one.
    lambda x, y: jax.nn.logsumexp(z := x @ y, -1, keepdims=True) - jnp.take_along_axis(z, labels(x), -1) + y,
    lambda x, y: (jax.nn.log_softmax(x @ y.T + y[0]) * (jnp.arange(len(x)) == labels(x))).sum(-1) / 2 + x,
    lambda x, y: jnp.pad(jax.nn.logsumexp(jnp.tanh(x @ y)[1:], -1), (1, 0))[:, None] * y / 2,
    lambda x, y: (x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1) * y[0]) @ y / 2,
    lambda x, y: ((z := (x @ y / 2).reshape(-1, 2)) * y[0, :2] + z[:, ::-1] * y[1, :2]).reshape(x.shape),
    lambda x, y: ((p := jax.nn.softmax(x @ y)) + lax.stop_gradient(p)) @ x / 2,
]
STEPS = [
    jnp.add,
    lambda x, y: x * jnp.tanh(y),
    lambda x, y: x - y[0],
    lambda x, y: x * jnp.cos(y[:, :1]) / (2 + y[0, 0] ** 2),
    lambda x, y: jax.nn.gelu(x),
    lambda x, y: jax.nn.silu(x) * y,
    lambda x, y: jax.nn.relu(x) - x.max(-1, keepdims=True) / 4,
    lambda x, y: jnp.where(np.tri(len(x), dtype=bool), x, y),
    lambda x, y: x.T,
    lambda x, y: (x.reshape(4, -1) * y.reshape(4, -1)[0]).reshape(x.shape),
    lambda x, y: (halves(x) + y[:2, None]).reshape(x.shape),
    lambda x, y: x - x.mean(1, keepdims=True),
    lambda x, y: jax.nn.standardize(x, epsilon=1.0),
    lambda x, y: jax.nn.softmax(x) + lax.stop_gradient(y),
    lambda x, y: jnp.concatenate([x[:, 4:], jnp.pad(y[::-1, :3], ((0, 0), (1, 0)))], 1),
    lambda x, y: lax.reduce_window(x, np.zeros((), x.dtype), lax.add, (2, 3), (1, 1), "SAME") / 3,
    lambda x, y: (
        lax.conv(halves(x)[None], y[:4, :6].reshape(2, 2, 2, 3), (1, 1), "SAME").reshape(x.shape) / 3
    ),
    lambda x, y: (
        lax.conv_general_dilated(x[None], y[:, None, :3], (1,), "SAME", feature_group_count=len(x))[0] / 2
    ),
    lambda x, y: x + y.astype("bfloat16").astype(x.dtype) * 2.0**-14,  # or one tie would be a large error
    lambda x, y: (x * 2.0**-10).astype("float16").astype(x.dtype) * 2.0**-4 + y,
]
CONTROL = [
    lambda f, draw: jax.jit(f),
    lambda f, draw: jax.checkpoint(f, policy=draw.choice([None, jax.checkpoint_policies.dots_saveable])),
    lambda f, draw: lambda x, y: lax.cond(x[0, 0] < 99, f, lambda x, y: y, x, y),
    lambda f, draw: lambda x, y: lax.scan(lambda x, _: (jnp.tanh(f(x, y)), None), x, length=2)[0],
]


def draw_program(draw, length, steps, depth=0):
    program = []
    for index in range(length):
        if depth < 2 and draw.random() < 0.15:
            step = draw.choice(CONTROL)(draw_program(draw, 3, steps, depth + 1), draw)
        else:
            step = draw.choice(PRODUCTS if index == 0 or draw.random() < 0.25 else steps)
        program.append(
            (step, -1 if draw.random() < 0.8 else draw.randrange(index + 2), draw.randrange(index + 2))
        )
    also = draw.randrange(length + 2)

    def run(x, y):
        values = [x, y]
        for step, first, second in program:
            values.append(step(values[first], values[second]))
        return values[-1] + values[also].sum(0) / 4

    return run


TRANSFORMATIONS = {
    "grad": lambda f: lambda x, y: sum(jax.grad(lambda x, y: jnp.sin(f(x, y)).sum(), (0, 1))(x, y)) / 4,
    "jvp": lambda f: lambda x, y: sum(jax.jvp(f, (x, y), (y, x))) / 2,
    "vmap": lambda f: lambda x, y: jax.vmap(f, (2, None))(jnp.stack([x, -y], 2), y).sum(0) / 2,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x, y: lax.map(lambda y: f(x, y), jnp.stack([y, x]))[1],
}


def draw_transformed(seed, backend):
    draw = random.Random(seed)
    names = draw.choices(list(TRANSFORMATIONS), k=draw.randint(0, 3))
    steps = STEPS if "jvp" in names else [*STEPS, lambda x, y: odd_gradient(x)]
    plain = ours = draw_program(draw, draw.randint(2, 7), steps)
    place = draw.randint(0, len(names))
    for index, outer in enumerate([*names, None]):
        ours = jaxgemm.accelerate(ours, backend=backend) if index == place else ours
        if outer:
            plain, ours = TRANSFORMATIONS[outer](plain), TRANSFORMATIONS[outer](ours)
    return plain, ours, names


@needs_kernels
@pytest.mark.slow
def test_large_random_programs_lower_to_the_kernels_that_explain_names(request):
    x, on_kernels = jax.ShapeDtypeStruct((1536, 1536), "bfloat16"), 0
    for seed in range(100, 200 if request.config.getoption("long") else 106):
        _, ours, _ = draw_transformed(seed, None)
        with on_abstract(H100):
            has_kernels = jaxgemm.explain(ours, x, x).totals.kernel_flops > 0
        assert ("mosaic_gpu" in lowered_for(H100, ours, x, x)) == has_kernels, seed
        on_kernels += has_kernels
    assert on_kernels > 2


@pytest.mark.parametrize(("name", "count"), [("pallas", 16), ("opencl", 3)])
@pytest.mark.slow
def test_random_programs_under_random_transformations(request, monkeypatch, name, count):
    """For every other seed, y is known while tracing on OpenCL, and a softmax goes in chunks."""
    if name == "opencl":
        request.getfixturevalue("opencl")
    for limit, value in {"_LEAST_COLUMNS": 2, "_LEAST_LOGITS": 0, "_CHUNK": 4, "FEW_ROWS": 0}.items():
        monkeypatch.setattr(fusing, limit, value)
    x, y = (array / 2 for array in normal((SIDE, SIDE), (SIDE, SIDE)))
    for seed in range(count * (40 if request.config.getoption("long") else 1)):
        monkeypatch.setattr(fusing, "_saves_memory", lambda *_, seed=seed: seed % 2)
        plain, ours, names = draw_transformed(seed, name)
        plans = [plan for plan in jaxgemm.explain(ours, x, y) if not plan.product.startswith("conv")]
        assert name in {plan.backend for plan in plans} or not plans
        given = {"y": y} if name == "opencl" and seed % 2 else {}
        actual = wide(jax.jit(lambda x, traced_y, f=ours, given=given: f(x, given.get("y", traced_y)))(x, y))
        expected = wide(jax.jit(plain)(x, y))
        bound = 1e-4 * max(1, np.abs(expected).max())
        np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=f"seed {seed}: {names}")


@pytest.mark.slow
def test_random_programs_on_an_automatic_mesh(request, monkeypatch):
    for limit, value in {"_LEAST_COLUMNS": 2, "_LEAST_LOGITS": 0, "_CHUNK": 4, "FEW_ROWS": 0}.items():
        monkeypatch.setattr(fusing, limit, value)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("x", "y"))
    specs = [jax.P(*x) for x in itertools.permutations(("x", "y", None), 2)] + [jax.P()]
    arrays = [array / 2 for array in normal((SIDE, SIDE), (SIDE, SIDE))]
    for seed in range(200 if request.config.getoption("long") else 4):
        monkeypatch.setattr(fusing, "_saves_memory", lambda *_, seed=seed: seed % 2)
        plain, ours, names = draw_transformed(seed, "pallas")
        split = jax.device_put(
            arrays, [jax.NamedSharding(mesh, x) for x in random.Random(seed).choices(specs, k=2)]
        )
        expected = wide(jax.jit(plain)(*split))
        bound = 1e-4 * max(1, np.abs(expected).max())
        np.testing.assert_allclose(jax.jit(ours)(*split), expected, 0, bound, err_msg=f"seed {seed}: {names}")
