"""A kernel stores its result over an input exactly where that spares XLA a copy or a buffer."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from inspection import H100, on_abstract
from jax import lax
from problems import needs_kernels

from jaxgemm import accelerate

X = jax.ShapeDtypeStruct((8, 8), "float32")


def overwrites(function, donated=()):
    """For each kernel, in order: for each of its inputs, the result that may replace it."""
    found = []

    def launch(backend, problem, config, *_):
        found.append([x.overwritten_by for x in problem.inputs])
        return [jnp.zeros(x.shape, x.dtype) for x in problem.results]

    interpreter = jax.default_device(jax.devices("cpu")[0])  # Hopper has no gated kernel for f32
    with interpreter, mock.patch("jaxgemm._ops.matmul.launch_once", launch):
        jax.jit(accelerate(function, backend="pallas"), donate_argnums=donated).lower(X, X, X)
    return found


def repeat(step, x):
    return lax.while_loop(lambda state: state[0] < 3, lambda state: (state[0] + 1, step(state[1])), (0, x))[1]


def residual(x, w):
    return x + jnp.sin(x.sum(-1, keepdims=True) * x) @ w


def momentum(m, w, x):
    m = 0.9 * m + x.T @ x
    return m, w - 0.1 * m


CASES = {
    "an argument that is kept": (lambda c, a, b: c + a @ b, (), [[None]]),
    "a donated argument": (lambda c, a, b: c + a @ b, (0,), [[0]]),
    "another argument is donated": (lambda c, a, b: c + a @ b, (1,), [[None]]),
    "each result over its own argument": (momentum, (0, 1), [[1, 0]]),
    "a sum in a scan": (lambda c, a, b: lax.scan(lambda c, _: (c + a @ b, None), c, length=3)[0], (), [[0]]),
    "a sum in a while": (lambda c, a, b: repeat(lambda c: c + a @ b, c), (), [[0]]),
    "a carry that is a factor too": (lambda c, a, b: repeat(lambda c: c + c.T @ b, c), (), [[None]]),
    "a carry that is stacked too": (
        lambda c, a, b: lax.scan(lambda c, _: (c + a @ b,) * 2, c, length=3),
        (),
        [[None]],
    ),
    "a carry that a stacked step reads": (
        lambda c, a, b: lax.scan(lambda c, _: (c + (y := jnp.sin(c)) @ b, y), c, length=3),
        (),
        [[None]],
    ),
    "a gate": (lambda x, g, u: jnp.tanh(x @ g) * (g @ u), (), [[], [0]]),
    "a gate that is returned too": (lambda x, g, u: (y := x @ g, y * (g @ u)), (), [[], [None]]),
    "a gate that is read afterwards": (lambda x, g, u: ((y := x @ g) * (g @ u)).sum(0) * y, (), [[], [None]]),
    "a gate of the same rows, which is never stored": (lambda x, g, u: jnp.tanh(x @ g) * (x @ u), (), [[]]),
    "a loop's residual stream": (
        lambda x, v, w: repeat(lambda x: residual(2 * residual(x, v), w), x),
        (),
        [[0], [0]],
    ),
    "a stream that XLA finishes": (
        lambda x, v, w: repeat(lambda x: jax.nn.standardize(residual(2 * residual(x, v), w)), x),
        (),
        [[None], [None]],
    ),
    "unrolled layers, which share one kernel": (
        lambda x, v, w: residual(residual(residual(x, v), w), v),
        (),
        [[None]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_which_inputs_are_overwritten(name):
    function, donated, expected = CASES[name]
    assert overwrites(function, donated) == expected


@needs_kernels
def test_hopper_updates_a_donated_argument_where_it_lies():
    def accumulate(total, x, dy):
        return total + jnp.matmul(x.T, dy, preferred_element_type="float32")

    likes = [((1024, 2048), "float32"), ((512, 1024), "bfloat16"), ((512, 2048), "bfloat16")]
    with on_abstract(H100):
        step = jax.jit(accelerate(accumulate, backend="pallas"), donate_argnums=0)
        lowered = step.trace(*(jax.ShapeDtypeStruct(*x) for x in likes)).lower(lowering_platforms=("cuda",))
    (call,) = re.findall(r"custom_call @mosaic_gpu.*", lowered.as_text())
    assert re.findall(r"output_operand_alias<.*?operand_index = (\d+)", call) == ["2"]
