"""Whatever is done to an accelerated function, it does what the plain one does."""

import re
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, is_freed, lowered_for, on_abstract
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify, io_callback, jet
from oracle import assert_close, normal, wide
from problems import HAS_HOPPER_KERNELS, needs_kernels

import jaxgemm

X, W = (x / 3 for x in normal((13, 21), (21, 21)))


def fast(fn, backend="pallas"):
    return jaxgemm.accelerate(fn, backend=backend)


def layer(x, w):
    return jnp.tanh(x @ w)


def test_steps_see_the_range_of_their_type(kernels):
    def fn(a):
        z = a @ a.T
        scaled_back = (z * 2.0**-10 * 2.0**-10, (z - z[:1, :1] * 0) / 4)
        return (
            jnp.nan_to_num(z),
            jnp.where(jnp.isfinite(z), z, -1),
            jnp.where(z * 1e-3 * 1e-3 == 0, 1, scaled_back[0]),
        )

    a = np.float16([[200] * 4, [100] * 4, [1e-2] * 4, [1e-4] * 4])
    (plan,) = jaxgemm.explain(fast(fn, kernels), a)
    assert plan.fused
    results = jax.jit(fast(fn, kernels))(a)
    assert results[0][0, 0] == 65504
    for ours, plain in zip(results, fn(jnp.asarray(a)), strict=True):
        np.testing.assert_array_equal(ours, plain)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_steps_that_jump_see_rounded_values(dtype):
    def fn(x, w, threshold):
        z = x @ w
        return jnp.floor(z) + (z == threshold), z.astype("float32") - 1

    x, w = np.array([[1, -(2.0**-13)]], dtype), np.ones((2, 3), dtype)  # the sum rounds up to 1
    np.testing.assert_array_equal(jax.jit(fast(fn))(x, w, np.ones(3, dtype)), [[[2] * 3], [[0] * 3]])


@jax.custom_vjp
def reverse_vjp(x):
    return x


reverse_vjp.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@jax.custom_jvp
def reverse_jvp(x):
    return x


reverse_jvp.defjvp(lambda x, t: (x[0], -t[0]))


@jax.custom_vjp
def other_forward(x):
    return x


other_forward.defvjp(lambda x: (3 * x, x), lambda x, g: (g * x,))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rule", [reverse_vjp, reverse_jvp, other_forward])
def test_custom_rules_hold_at_every_order(rule, dtype):
    w = jnp.ones((1, 1), dtype)

    def derivatives(product):
        functions = [lambda x: product(x.reshape(1, 1).astype(dtype)).astype("float32").sum() ** 2]
        for _ in range(3):
            functions.append(jax.grad(functions[-1]))
        return jax.jit(lambda x: [f(x) for f in functions])(jnp.float32(0.75))

    expected = derivatives(lambda x: rule(x @ w))
    assert derivatives(fast(lambda x: rule(x @ w))) == expected
    assert derivatives(lambda x: jaxgemm.gemm(x, w, activation=rule, backend="pallas")) == expected


def test_linear_steps_can_be_transposed(kernels):
    def fn(v):
        return -(W @ v) / 2 + v

    pulled = jax.linear_transpose(fast(fn, kernels), W)(W)
    assert_close(pulled, (wide(W) - wide(W).T @ wide(W) / 2,))
    scaled = jax.linear_transpose(lambda v: jaxgemm.gemm(W, v, activation=jnp.negative, backend=kernels), W)(
        W
    )
    assert_close(scaled, (-wide(W).T @ wide(W),))


@pytest.mark.parametrize("solve", [jnp.linalg.pinv, lambda a: jnp.linalg.lstsq(a, a[:, :2] ** 2)[0]])
@pytest.mark.slow
def test_gradients_of_solvers(solve):
    def gradient(fn):
        return jax.jit(jax.grad(lambda a: jnp.sin(fn(a)).sum()))(X[:7, :3])

    assert_close(gradient(fast(solve)), gradient(solve), 1e-4)


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    "policy",
    [
        *(
            getattr(POLICIES, name)
            for name in vars(POLICIES)
            if name.endswith("saveable") and "names" not in name
        ),
        POLICIES.save_only_these_names("z"),
        POLICIES.save_anything_except_these_names("z"),
        POLICIES.save_from_both_policies(POLICIES.dots_saveable, POLICIES.save_only_these_names("z")),
    ],
)
def test_a_checkpoint_saves_what_it_did(policy):
    def model(weights, x, multiply=jnp.matmul):
        for w in weights:
            x = jnp.tanh(checkpoint_name(multiply(x, w), "z"))
        return x.sum()

    def products(fn):
        return len(jaxgemm.explain(jax.grad(fn), [W] * 3, X))

    saved = jax.checkpoint(model, policy=policy)
    expected = products(saved)
    assert policy is not POLICIES.dots_saveable or expected == 8
    assert products(fast(saved)) == products(jax.checkpoint(fast(model), policy=policy)) == expected
    assert products(jax.checkpoint(lambda *args: model(*args, jaxgemm.matmul), policy=policy)) == expected


def test_what_stays_on_xla_lowers_as_it_was_written():
    def fn(x, w):
        return jax.nn.gelu(jax.jit(layer)(x, w) @ w.T + 1).astype("bfloat16")

    for wrap in (lambda f: f), (lambda f: jax.grad(lambda *args: f(*args).astype("float32").sum())):
        plain = wrap(fn)
        assert jax.jit(fast(plain, "xla")).lower(X, W).as_text() == jax.jit(plain).lower(X, W).as_text()


@needs_kernels
def test_scaled_fp8_operands_stay_where_xla_can_multiply_them():
    def fn(a, b, scale, bias):
        a, b = (x.astype("bfloat16") * scale for x in (a, b))
        return jax.nn.gelu(a @ b + bias)

    def arguments(dtype):
        shapes = ((8192, 768), dtype), ((768, 3072), dtype), ((), "bfloat16"), ((3072,), "bfloat16")
        return [jax.ShapeDtypeStruct(*shape) for shape in shapes]

    fp8 = arguments("float8_e4m3fn")
    assert lowered_for(H100, fast(fn, None), *fp8) == lowered_for(H100, fn, *fp8)
    with on_abstract(H100):
        assert "fp8" in jaxgemm.explain(fast(fn, None), *fp8)[0].reason
        assert jaxgemm.explain(fast(fn, None), *arguments("bfloat16"))[0].backend == "pallas"


@pytest.mark.slow
def test_nnx_state_moves_as_it_does_without():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest JAX

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.norm = nnx.Linear(21, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)
            self.same_dropout = self.dropout

    def step(model, x):
        return model.same_dropout(model.dropout(model.norm(model.linear(x))))

    def history(step):
        model = Model(nnx.Rngs(0))
        return [step(model, X) for _ in range(3)], model.norm.mean[...]

    expected = history(nnx.jit(step))
    with warnings.catch_warnings(action="error", category=UserWarning):
        for order in nnx.jit(fast(step)), fast(step), fast(nnx.jit(step)):
            assert_close(history(order), expected)
        model = Model(nnx.Rngs(0))
        jax.jit(lambda x: fast(lambda model, x: model.linear(x))(model, x))(X)
    with pytest.warns(UserWarning, match="is lost.*nnx.split"):
        jax.jit(lambda x: fast(step)(model, x))(X)


def test_effects_keep_their_order_and_references_their_contents():
    seen = []

    def note(x):
        return io_callback(lambda x: seen.append(int(x)) or x, jax.typeof(x), x, ordered=True)

    def fn(x, w, total):
        z = x @ w
        note(jnp.float32(1) + 0 * z[0, 0])
        bias = note(jnp.float32(2))  # to read it, the product's kernel would have to wait for this
        total[...] += (z + bias).sum()
        return z * total[...]

    def call(fn):
        total = jax.new_ref(jnp.float32(1))
        return jax.jit(fn)(X, W, total), total[...]

    assert_close(call(fast(fn)), call(fn))
    jax.effects_barrier()
    assert seen == [1, 2, 1, 2]


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint, lambda f: lambda x: lax.map(f, x[None])]
)
def test_nothing_is_kept_alive(wrap, backend):
    def run(w):
        fast(wrap(lambda x: jnp.tanh(x @ w + w[0])), backend)(X)
        jaxgemm.gemm(X, w, activation=lambda z: z * w[0] * w[:13], backend=backend).block_until_ready()

    w = jnp.asarray(W) + 1
    run(w)
    alive = weakref.ref(w)
    del w
    assert is_freed(lambda: alive() is not None)


def test_no_tracer_leaks():
    def loss(x, w):
        y = fast(lambda x: lax.scan(lambda x, _: (jax.jit(layer)(x, w), None), x, length=2)[0])(x)
        return jaxgemm.gemm(y, w, activation=lambda z: z * w[0], backend="pallas").sum()

    with jax.checking_leaks():
        assert jax.jit(jax.grad(loss, 1))(X, W).shape == W.shape
        assert not HAS_HOPPER_KERNELS or "mosaic_gpu" in lowered_for(H100, fast(layer), X, W)


def test_names_survive_for_profiles(kernels):
    @jax.jit
    def my_head(x, w):
        with jax.named_scope("inner"):
            return layer(x, w)

    text = jax.jit(fast(lambda x, w: my_head(x, w).sum(), kernels)).lower(X, W).compile().as_text()
    assert re.search(r'op_name="[^"]*jit\(my_head\)/inner/', text)


def test_tools_that_know_only_dot_general_go_inside():
    def series(x):
        return jet.jet(lambda x: layer(x, W), (x,), ((x, x),))

    assert_close(jax.jit(fast(series))(X), series(jnp.asarray(X)), 1e-5)
    checked = checkify.checkify(lambda x: jnp.log(x @ W), errors=checkify.float_checks)
    assert "nan" in fast(checked)(X)[0].get()


def test_a_check_gets_out_of_an_accelerated_function():
    def fn(x):
        checkify.check((x @ W).min() > 0, "not positive")
        return x

    assert "not positive" in jax.jit(checkify.checkify(fast(fn)))(X)[0].get()


def test_settings_in_force_while_tracing_are_the_ones_that_count():
    def fn(x, w):
        return jnp.tanh(lax.dot_general(x.astype("bfloat16"), w, (((1,), (0,)), ((), ()))) + w[:1])

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(
            jax.jit(jax.grad(lambda w: fast(fn)(X, w).sum()))(W), jax.grad(lambda w: fn(X, w).sum())(W), 1e-2
        )
    with jax.default_matmul_precision(None):
        traced = jax.make_jaxpr(layer)(X, W)
    (plan,) = jaxgemm.explain(fast(jax.extend.core.jaxpr_as_fun(traced)), X, W)
    assert plan._problem.precision == lax.Precision.DEFAULT
