"""`accelerate` on functions written in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import rearranges
from jax import lax
from oracle import assert_close, normal, wide

import jaxgemm

X, W, BIAS = (x / 3 for x in normal((13, 21), (21, 21), (21,)))


def dense(x, w, bias):
    return jnp.tanh(x @ w + bias)


def gradient_of(fn):
    return jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1, 2))


def plans_of(fn, *args, backend="pallas"):
    return jaxgemm.explain(jaxgemm.accelerate(fn, backend=backend), *args)


@jax.custom_jvp
def doubled_tangent(x, w, bias):
    return dense(x, w, bias)


doubled_tangent.defjvp(lambda args, tangents: (doubled_tangent(*args), 2 * jax.jvp(dense, args, tangents)[1]))


@jax.custom_vjp
def odd_gradient(x, w, bias):
    return dense(x, w, bias)


odd_gradient.defvjp(
    lambda x, w, bias: (odd_gradient(x, w, bias), (x, w)),
    lambda saved, g: (3 * g @ saved[1].T, saved[0].T @ g, None),
)

NESTED = {
    "jit": jax.jit(lambda x, w, bias: dense(jax.jit(dense)(x, w, bias), w, bias)),
    "scan": lambda x, w, bias: lax.scan(lambda x, _: (dense(x, w, bias), x), x, length=2, reverse=True)[1],
    "cond": lambda x, w, bias: lax.cond(
        x[0, 0] < 9, dense, lambda x, w, bias: dense(-x, w, bias), x, w, bias
    ),
    "remat": jax.checkpoint(dense),
    "custom_jvp": doubled_tangent,
    "custom_vjp": odd_gradient,
}


def everything_nested(*args):
    return jnp.concatenate([fn(*args).ravel() for fn in NESTED.values()])


@pytest.mark.parametrize("name", NESTED)
def test_products_inside_other_functions_reach_the_kernels(kernels, name):
    fast = jaxgemm.accelerate(NESTED[name], backend=kernels)
    assert {(plan.backend, plan.fused) for plan in jaxgemm.explain(fast, X, W, BIAS)} == {(kernels, True)}
    assert {plan.backend for plan in jaxgemm.explain(gradient_of(fast), X, W, BIAS)} == {kernels}


@pytest.mark.slow
@pytest.mark.sampled(3)
def test_nested_values_and_gradients_keep_custom_rules(backend):
    fast = jaxgemm.accelerate(everything_nested, backend=backend)
    assert_close(*(jax.jit(gradient_of(fn))(X, W, BIAS) for fn in (fast, everything_nested)), 3e-5)


@pytest.mark.slow
def test_while_loop_and_linear_solve(kernels):
    def fn(x, w, bias):
        _, x = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, dense(s[1], w, bias)), (0, x))
        return jax.scipy.sparse.linalg.cg(lambda v: 9 * v + v @ w @ w.T, x, maxiter=3)[0]

    assert {plan.backend for plan in plans_of(fn, X, W, BIAS, backend=kernels)} == {kernels}
    assert_close(jax.jit(jaxgemm.accelerate(fn, backend=kernels))(X, W, BIAS), jax.jit(fn)(X, W, BIAS))


def test_composes_with_vmap_and_grad_on_either_side(kernels):
    def transform(fn):
        return jax.vmap(gradient_of(fn), (0, None, None))

    args = np.stack([X, -X]), W, BIAS
    expected = jax.jit(transform(dense))(*args)
    assert_close(jax.jit(transform(jaxgemm.accelerate(dense, backend=kernels)))(*args), expected)
    assert_close(jax.jit(jaxgemm.accelerate(transform(dense), backend=kernels))(*args), expected)


def reused(use):
    def fn(x, w, bias):
        product = x @ w
        return use(product, product + bias)

    return fn


FOLDS = {
    "gelu": (lambda x, w, bias: jax.nn.gelu(x @ w + bias), ["bias+elementwise"]),
    "einsum": (lambda x, w, bias: jax.nn.relu(bias[:, None] + jnp.einsum("mk,kn->nm", x, w)), ["bias+relu"]),
    "scale": (lambda x, w, bias: jnp.tanh(0.5 * (x @ w) + x), ["alpha+c+tanh"]),
    "reshape": (lambda x, w, bias: jnp.tanh((x[:12] @ w).reshape(3, 4, 21) + bias), ["bias+tanh"]),
    "split columns": (lambda x, w, bias: (x @ w).reshape(13, 3, 7) + bias[:7], [""]),
    "transposed": (lambda x, w, bias: jnp.tanh((x @ w + bias).T), ["bias+tanh"]),
    "broadcast": (lambda x, w, bias: x @ w + jnp.broadcast_to(bias, (13, 21)), ["bias"]),
    "grows": (lambda x, w, bias: x[:1] @ w + x, [""]),
    "two products": (lambda x, w, bias: jnp.tanh(x @ w + x @ w.T), ["", "c+tanh"]),
    "gate": (lambda x, w, bias: jax.nn.silu(x @ w) * (x @ w.T), ["silu", "mul"]),
    "softmax": (lambda x, w, bias: jax.nn.softmax(jnp.exp(x @ w + bias)), ["bias+exp"]),
    "product reused": (reused(lambda product, z: jnp.tanh(z) + product.sum()), [""]),
    "sum reused": (reused(lambda product, z: jnp.tanh(z) + z.sum()), ["bias"]),
    "sum retransposed": (reused(lambda product, z: (jnp.tanh(z), z)), ["bias+tanh"]),
    "predicate": (lambda x, w, bias: jnp.sin(x @ w) > 2, ["sin"]),
    "traced factor": (lambda x, w, bias: jnp.tanh(x @ w) * bias[0], ["elementwise"]),
    "where": (reused(lambda product, z: jnp.where(z > 0, z, jnp.zeros_like(z))), ["bias+elementwise"]),
}


@pytest.mark.parametrize("name", FOLDS)
def test_folds_what_spares_xla_a_pass(name):
    fn, epilogues = FOLDS[name]
    plans = plans_of(fn, X, W, BIAS)
    assert [(plan.epilogue, plan.fused) for plan in plans] == [(text, bool(text)) for text in epilogues]


@pytest.mark.slow
def test_folding_keeps_values_and_gradients():
    def all_folds(*args):
        return jnp.concatenate([x.ravel() for fn, _ in FOLDS.values() for x in jax.tree.leaves(fn(*args))])

    with jax.default_device(jax.devices("cpu")[0]):
        fast = jaxgemm.accelerate(all_folds, backend="pallas")
        assert_close(
            *(
                jax.jit(lambda *args, fn=fn: (fn(*args), gradient_of(fn)(*args)))(X, W, BIAS)
                for fn in (fast, all_folds)
            ),
            3e-5,
        )


def test_narrow_types_fuse_and_deliberate_rounding_stays():
    x, w, bias = (array.astype(jnp.bfloat16) for array in (X, W, BIAS))

    def mixed(x, w, bias):
        return jax.nn.gelu((x @ w + bias).astype("float32")).astype("bfloat16")

    (plan,) = plans_of(mixed, x, w, bias)
    assert (plan.epilogue, plan._problem.result_dtypes) == ("bias+elementwise", ("bfloat16",))
    assert_close(
        jaxgemm.accelerate(mixed, backend="pallas")(x, w, bias), mixed(*map(jnp.float32, (x, w, bias)))
    )
    for after in (lambda z: z), jnp.tanh:
        rounded = jaxgemm.accelerate(
            lambda x, w, after=after: after(x @ w).astype("bfloat16").astype("float32")
        )(X, W)
        np.testing.assert_array_equal(rounded, rounded.astype("bfloat16"))


def test_what_the_backend_cannot_run_stays_on_xla(kernels):
    def fn(x, counts):
        return x @ x.T, counts @ counts, jnp.matmul(x, x.T, precision="F32_F32_F32")

    counts = np.arange(9, dtype="int32").reshape(3, 3)
    plans = plans_of(fn, X, counts, backend=kernels)
    assert [plan.backend for plan in plans] == [kernels, "xla", "xla"]
    assert "int32" in plans[1].reason
    assert "algorithm" in plans[2].reason
    np.testing.assert_array_equal(jaxgemm.accelerate(fn, backend=kernels)(X, counts)[1], counts @ counts)


def test_only_arrays_are_traced():
    def fn(x, key, *, deterministic, repeat, name):
        for _ in range(repeat):
            x = x @ W if deterministic else x * jax.random.bernoulli(key, shape=x.shape)
        return {"name": name, "repeat": repeat, "x": x}

    options = {"deterministic": True, "repeat": 2, "name": "layer"}
    result = jaxgemm.accelerate(fn)(X, jax.random.key(0), **options)
    assert (result["name"], result["repeat"]) == ("layer", 2)
    assert_close(result["x"], wide(X) @ wide(W) @ wide(W))
    assert len(jaxgemm.explain(jaxgemm.accelerate(fn), X, jax.random.key(0), **options)) == 2


def test_repeated_eager_calls_compile_nothing(caplog):
    fast = jaxgemm.accelerate(lambda *args: dense(NESTED["jit"](*args), *args[1:]))
    args = [jnp.asarray(x) for x in (X, W, BIAS)]
    first = fast(*args)
    with jax.log_compiles():
        np.testing.assert_array_equal(fast(*args), first)
    assert "Compiling" not in caplog.text


def test_packed_arguments_are_read_packed_at_any_depth(opencl):
    def fn(x, w, transposed, stack, bias):
        x = lax.scan(lambda x, w: (dense(x, w, bias), None), dense(x, transposed.T, bias), stack)[0]
        x = lax.fori_loop(0, (x[0, 0] < 9).astype(int), lambda _, x: dense(x, w, bias), x)
        return everything_nested(jaxgemm.gemm(x, w, bias, activation="tanh"), w, bias)

    stack = np.stack([W, W.T])
    pack = functools.partial(jaxgemm.prepack, backend=opencl)
    args = X, pack(W), pack(W.T, transpose=True), pack(stack), BIAS
    fast = jaxgemm.accelerate(fn, backend=opencl)
    assert {plan.product[-2:] for plan in jaxgemm.explain(fast, *args)} == {"NP"}
    assert not rearranges(fast, *args)
    assert_close(jax.jit(fast)(*args), jax.jit(fn)(X, W, W.T, stack, BIAS))


@pytest.mark.slow
def test_other_uses_of_packed_arguments_unpack_them(opencl):
    def fn(x, w, bias):
        return jnp.concatenate([everything_nested(x, w, bias), w[3], lax.map(lambda row: row @ w, w)[0]])

    fast = jaxgemm.accelerate(fn, backend=opencl)
    results = (
        jax.jit(jax.value_and_grad(lambda *args, f=f: jnp.sin(f(*args)).sum(), (0, 2)))(X, w, BIAS)
        for f, w in ((fast, jaxgemm.prepack(W, backend=opencl)), (fn, W))
    )
    assert_close(*results, 3e-5)
