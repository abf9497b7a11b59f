"""Seeded random products against float64, within a bound derived from k and the types. See `--long`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import seed as seeded
from hypothesis import strategies as st
from oracle import wide

import jaxgemm
from jaxgemm._backends.interpreter import InterpreterConfig
from jaxgemm._core.layout import Layout, Packing
from jaxgemm._dispatch import registry

# Each activation with its float64 form and the most that it can magnify an error.
ACTIVATIONS = {
    None: (lambda x: x, 1),
    "relu": (lambda x: np.maximum(x, 0), 1),
    "tanh": (np.tanh, 1),
    "softplus": (lambda x: np.logaddexp(x, 0), 1),
    "gelu": (lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2, 1.13),
}
DTYPES = ["float32", "float16", "bfloat16"]
SIZES = st.one_of(st.integers(2, 40), st.sampled_from([0, 1, 63, 64, 65, 127, 128, 129, 200, 257]))


def run_examples(request, check, quick, long):
    """Calls `check(draw, rng)`. Hypothesis draws the structure, and `rng` the elements."""
    is_long = request.config.getoption("long")

    @seeded(0)
    @settings(
        max_examples=long if is_long else quick,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if is_long else [Phase.generate],
    )
    @given(st.data())
    def examples(data):
        check(data.draw, np.random.default_rng(data.draw(st.integers(0, 2**32), label="seed")))

    examples()


def unit_roundoff(dtype):
    return float(jnp.finfo(dtype).eps) / 2


def draw_config(draw, backend, call, args):
    """The default, or one of the configs that the backend would try in tuning."""
    (plan,) = jaxgemm.explain(call, *args)
    if plan._problem is None:
        return None
    candidates = itertools.islice(registry.open_backend(backend).candidates(plan._problem), 40)
    choices = [None, *candidates]
    if isinstance(plan.config, InterpreterConfig):
        choices += [InterpreterConfig(*(draw(st.integers(1, 70)) for _ in range(3)))] * len(choices)
    return draw(st.sampled_from(choices), label="config")


@pytest.mark.slow
def test_gemm_is_within_its_error_bound(backend, request):
    def check(draw, rng):
        m, n, k = draw(st.tuples(SIZES, SIZES, SIZES), label="m, n, k")
        dtype, out_dtype, c_dtype = draw(
            st.tuples(*[st.sampled_from(DTYPES)] * 3), label="types of a and b, the result, c"
        )
        batch = draw(st.sampled_from([(), (3,), (2, 3)]), label="batch")

        def broadcasting(shape):
            sizes = tuple(size if draw(st.booleans()) else 1 for size in shape)
            return sizes[draw(st.integers(0, len(sizes))) :]

        def values(shape, dtype):
            return rng.standard_normal(shape).astype(jnp.dtype(dtype))

        a, b = values((*broadcasting(batch), m, k), dtype), values((*broadcasting(batch), k, n), dtype)
        product, magnitude = wide(a) @ wide(b), np.abs(wide(a)) @ np.abs(wide(b))
        c = values(broadcasting(product.shape), c_dtype) if draw(st.booleans()) else None
        options = draw(
            st.fixed_dictionaries(
                {
                    "alpha": st.sampled_from([1.0, 0.375, -2.0]),
                    "beta": st.sampled_from([1.0, 0.0, -0.75]),
                    "transpose_a": st.booleans(),
                    "transpose_b": st.booleans(),
                    "activation": st.sampled_from(list(ACTIVATIONS)),
                    "precision": st.sampled_from(["highest", "default"]),
                    "acc_dtype": st.sampled_from([None, "float16"] if dtype == "float16" else [None]),
                }
            )
        )
        args = a.mT if options["transpose_a"] else a, b.mT if options["transpose_b"] else b, c
        call = functools.partial(jaxgemm.gemm, **options, out_dtype=out_dtype, backend=backend)
        result = call(*args, config=draw_config(draw, backend, call, args))

        addend = 0 if c is None else options["beta"] * wide(c)
        function, slope = ACTIVATIONS[options["activation"]]
        total = options["alpha"] * product + addend
        # k sums and three steps of the epilogue round; TF32 first cuts each factor to 10 bits.
        tf32 = dtype == "float32" and options["precision"] == "default" and jax.default_backend() != "cpu"
        relative = (k + 3) * 2 * unit_roundoff("float32") + tf32 * 2.0**-9
        if options["acc_dtype"]:
            relative += (k + 3) * unit_roundoff("float16")
        before = slope * relative * (abs(options["alpha"]) * magnitude + np.abs(addend))
        # An activation may be approximated, by less than one rounding of a 16-bit result.
        inexact = max(unit_roundoff(out_dtype), unit_roundoff(options["acc_dtype"] or "float32"), 2.0**-21)
        within = inexact * np.maximum(np.abs(total), 1) if options["activation"] not in (None, "relu") else 0
        bound = before + within + unit_roundoff(out_dtype) * (np.abs(function(total)) + before) + 2.0**-24
        assert (result.shape, result.dtype) == (total.shape, out_dtype)
        np.testing.assert_array_less(np.abs(wide(result) - function(total)), bound)

    run_examples(request, check, quick=25, long=150)


@pytest.mark.slow
def test_any_arrangement_of_axes_and_its_gradient(request):
    def check(draw, rng):
        roles = draw(
            st.lists(st.sampled_from(["ab", "abo", "ao", "bo"]), min_size=2, max_size=6), label="axes"
        )
        sizes = {letter: draw(st.sampled_from([2, 3, 1, 5])) for letter in "uvwxyz"[: len(roles)]}
        a, b, out = (
            "".join(
                draw(
                    st.permutations(
                        [letter for letter, role in zip(sizes, roles, strict=True) if name in role]
                    )
                )
            )
            for name in "abo"
        )
        x, y, g = (rng.standard_normal([sizes[letter] for letter in axes], "float32") for axes in (a, b, out))
        bias = rng.standard_normal([size if draw(st.booleans()) else 1 for size in g.shape], "float32")
        fast = jaxgemm.accelerate(
            lambda x, y, bias: jnp.einsum(f"{a},{b}->{out}", x, y) + bias, backend="pallas"
        )

        def pack(x):
            if x.ndim < 2 or draw(st.booleans()):
                return x
            transposed, layout = draw(st.booleans()), Layout(2, 2, interleave=True)
            packing = Packing(layout, *x.shape[-2:][:: 1 if transposed else -1])
            return jaxgemm.Packed(
                jax.jit(layout.pack, static_argnames="k_first")(x, k_first=not transposed),
                packing,
                transposed,
            )

        @jax.jit
        def value_and_gradients(x, y, packed_x, packed_y):
            (dx,) = jax.vjp(lambda x: fast(x, packed_y, bias), x)[1](g)
            return fast(packed_x, packed_y, bias), dx, *jax.vjp(lambda y: fast(packed_x, y, bias), y)[1](g)

        expected = (
            np.einsum(f"{a},{b}->{out}", wide(x), wide(y)) + bias,
            np.einsum(f"{out},{b}->{a}", wide(g), wide(y)),
            np.einsum(f"{a},{out}->{b}", wide(x), wide(g)),
        )
        for actual, value in zip(value_and_gradients(x, y, pack(x), pack(y)), expected, strict=True):
            np.testing.assert_allclose(actual, value, atol=1e-4)

    with jax.default_device(jax.devices("cpu")[0]):
        run_examples(request, check, quick=40, long=150)
