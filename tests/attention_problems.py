"""Attention as a kernel gets it, and the truth about it in float64 NumPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from oracle import OPERATIONS, wide

from jaxgemm._core.attention import (
    D_SCORE,
    FIRST_ARRAY,
    KEY_INDEX,
    KEYS,
    QUERIES,
    QUERY_INDEX,
    VALUE_WIDTH,
    WIDTH,
    Attention,
    Tensor,
)
from jaxgemm._core.blocks import E4M3, INT8
from jaxgemm._core.masks import aligned, summed
from jaxgemm._core.problem import BOOL, F32, INT32
from jaxgemm._core.program import ACCUMULATOR, Builder

BATCH, HEADS, GROUP = range(4, 7)
MASKS = "", "causal", "window", "lengths", "documents", "array"
_ALL = BATCH, HEADS, GROUP, QUERIES, KEYS


def attention(
    queries,
    keys,
    width,
    *,
    value_width=None,
    heads=(1, 2, 1),
    dtype="bfloat16",
    heads_first=False,
    mask="",
    fill=-1e30,
    bias=False,
    cap=False,
    sink=False,
    dropout=False,
    codes=None,
    gradients="",
):
    """`heads` is the batch, the heads of k and v, and their groups. `gradients` has some of "qkvb"."""
    builder, inputs, dtype = Builder(), [], np.dtype(jnp.dtype(dtype))
    apply, constant, (i, j) = builder.apply, builder.constant, map(builder.input, (QUERY_INDEX, KEY_INDEX))

    def array(labels, dtype):
        inputs.append(Tensor(labels, dtype))
        return builder.input(FIRST_ARRAY + len(inputs) - 1)

    def tensor(position, width, own=(HEADS, GROUP)):
        return Tensor(
            (BATCH, *own, position, width) if heads_first else (BATCH, position, *own, width), dtype
        )

    def distance():
        return apply("sub", apply("add", i, builder.integer(keys - queries)), j)

    is_visible = {
        "": lambda: None,
        "causal": lambda: apply("ge", distance(), builder.integer(0)),
        "window": lambda: apply("le", apply("abs", distance()), builder.integer(keys // 5)),
        "lengths": lambda: apply("lt", j, array((BATCH,), INT32)),
        "documents": lambda: apply("eq", array((BATCH, QUERIES), INT32), array((BATCH, KEYS), INT32)),
        "array": lambda: apply("ne", array((BATCH, KEYS, QUERIES), BOOL), constant(0)),
    }[mask]()
    score, d_score = apply("mul", ACCUMULATOR, constant(width**-0.5)), builder.input(D_SCORE)
    slope = d_score = apply("select", is_visible, d_score, constant(0)) if mask else d_score
    if cap:
        tanh = apply("tanh", apply("mul", score, constant(0.25)))
        score = apply("mul", tanh, constant(4))
        slope = apply("mul", slope, apply("sub", constant(1), apply("mul", tanh, tanh)))
    score = apply("add", score, array((HEADS, GROUP, QUERIES, KEYS), dtype)) if bias else score
    score = apply("select", is_visible, score, constant(fill)) if mask else score
    weight = apply("mul", array((QUERIES, KEYS), BOOL), constant(1.25)) if dropout else constant(1)
    slopes = [apply("mul", slope, constant(width**-0.5)), d_score][
        : 2 if "b" in gradients else bool(gradients)
    ]
    q, k, v = tensor(QUERIES, WIDTH), tensor(KEYS, WIDTH, [HEADS]), tensor(KEYS, VALUE_WIDTH, [HEADS])
    like = {"d_q": q, "d_k": k, "d_v": v, "d_bias": Tensor((HEADS, GROUP, QUERIES, KEYS), dtype)}
    return Attention(
        sizes=(queries, keys, width, value_width or width, *heads),
        q=q,
        k=k._replace(dtype=codes or dtype),
        v=v._replace(dtype=codes or dtype),
        out=tensor(QUERIES, VALUE_WIDTH),
        program=builder.finish(score, weight, *slopes),
        inputs=tuple(inputs),
        sink=Tensor((HEADS, GROUP), F32) if sink else None,
        zero_if_masked=True,
        statistics="" if gradients else "any",
        d_out=tensor(QUERIES, VALUE_WIDTH) if gradients else None,
        gradients=tuple((name, x) for name, x in like.items() if name[2] in gradients),
    )


def draw_attention(draw, largest):
    """With up to `largest` queries or keys."""

    def length():
        return (
            round(math.exp(draw.uniform(0, math.log(largest))))
            if draw.random() < 0.3
            else draw.randint(1, largest)
        )

    queries, bias, widths = length(), draw.random() < 0.2, (8, 20, 32, 40, 64, 64, 72, 96, 128, 128, 192, 256)
    return attention(
        draw.choice([queries, queries, draw.randint(1, 24)]),
        draw.choice([queries, length()]),
        draw.choice(widths),
        value_width=draw.choice(widths) if draw.random() < 0.2 else None,
        heads=(draw.randint(1, 3), draw.randint(1, 3), draw.choice([1, 1, 2, 4])),
        dtype=draw.choice(["bfloat16", "bfloat16", "float16", "float32"]),
        heads_first=draw.random() < 0.3,
        mask=draw.choice(MASKS),
        fill=draw.choice([-1e30, -np.inf]),
        bias=bias,
        codes=draw.choice([INT8, E4M3]) if draw.random() < 0.1 else None,
        **{name: draw.random() < 0.15 for name in ("cap", "sink", "dropout")},
        gradients=draw.choice(["", "", "", "qkv", "qkv", "q", "v", "qkvb" if bias else "kv"]),
    )


def random_arguments(problem, seed=0, values="random"):
    """`values` may also be "flat" or "positive". Masks leave some rows, and some tiles, with nothing."""
    rng, arrays, keys = np.random.default_rng(seed), {}, problem.sizes[KEYS]
    for name, x in problem.named(problem.arguments).items():
        if x.dtype == INT32:
            is_length = len(x.shape) == 1
            array = (
                rng.integers(-keys // 4, keys + 1, x.shape)
                if is_length
                else np.sort(rng.integers(0, 4, x.shape))
            )
        elif x.dtype == INT8:
            array = rng.integers(-3, 4, x.shape)
        elif x.dtype == BOOL:
            array = (rng.random(x.shape) < 0.8) & (np.arange(x.shape[-1]) // 200 % 3 != 1)
        else:
            array = rng.standard_normal(x.shape)
            array = {"random": array, "flat": np.full(x.shape, 0.7), "positive": abs(array)}[values]
        arrays[name] = array.astype(x.dtype)
    if problem.d_out:
        forward = problem.forward()
        arrays |= {
            name: x.astype(forward.wanted[name].dtype) for name, (x, _) in truth(forward, arrays).items()
        }
    return arrays


def _evaluate(program, products, inputs):
    values = [products]
    for step in program.steps[1:]:
        args = [values[i] for i in step.args]
        values.append(
            OPERATIONS[step.op](*args) if args else inputs[step.input] if step.op == "input" else step.value
        )
    return [values[i] for i in program.results]


@np.errstate(all="ignore")
def truth(problem, arrays):
    """Each result, and the sum of its terms' magnitudes."""

    def own(name, *axes):
        return aligned(wide(arrays[name]), problem.given[name].labels, (*_ALL[:3], *axes))

    def as_wanted(name, x, *axes):
        labels, axes = problem.wanted[name].labels, (*_ALL[:3], *axes)
        x = np.broadcast_to(x, problem.shape(axes)).sum(
            tuple(i for i, y in enumerate(axes) if y not in labels)
        )
        return summed(x, tuple(y for y in axes if y in labels), labels)

    q, k, v = own("q", QUERIES, WIDTH), own("k", KEYS, WIDTH), own("v", KEYS, VALUE_WIDTH)
    inputs = {i: own(i, QUERIES, KEYS) for i in problem.given if isinstance(i, int)}
    inputs |= {QUERY_INDEX: np.arange(q.shape[-2])[:, None], KEY_INDEX: np.arange(k.shape[-2]), D_SCORE: 1.0}
    score, weight, *slopes = _evaluate(problem.program, q @ k.mT, inputs)
    sink = own("sink", QUERIES, KEYS) if problem.sink else -np.inf
    top = np.maximum(np.maximum(score.max(-1, keepdims=True), sink), np.finfo(F32).min)
    total = np.exp(score - top).sum(-1, keepdims=True) + np.exp(sink - top)
    probability = np.exp(score - top) / np.where(total == 0, 1, total)
    weighted = probability * weight
    found = {"out": (weighted @ v, weighted @ abs(v), QUERIES, VALUE_WIDTH)}
    found |= {"top": (top[..., 0], 1, QUERIES), "total": (total[..., 0], 1, QUERIES)}
    if problem.d_out:
        d_out, out = own("d_out", QUERIES, VALUE_WIDTH), weighted @ v
        d_score = probability * (weight * (d_out @ v.mT) - (d_out * out).sum(-1, keepdims=True))
        size = probability * (weight * (abs(d_out) @ abs(v.mT)) + abs(d_out * out).sum(-1, keepdims=True))
        (d_product, product_size), *bias = ((d_score * x, size * abs(x)) for x in slopes)
        found["d_q"] = d_product @ k, product_size @ abs(k), QUERIES, WIDTH
        found["d_k"] = d_product.mT @ q, product_size.mT @ abs(q), KEYS, WIDTH
        found["d_v"] = weighted.mT @ d_out, weighted.mT @ abs(d_out), KEYS, VALUE_WIDTH
        found["d_bias"] = bias and (*bias[0], QUERIES, KEYS)
    return {name: [as_wanted(name, x, *found[name][2:]) for x in found[name][:2]] for name in problem.wanted}


def check_attention(backend, problem, config=None, seed=0, values="random"):
    """An operand and the result are rounded, and in f32 the scores' factors too."""
    arrays, config = random_arguments(problem, seed, values), backend.choose(problem, config).config
    results = jax.jit(lambda *x: backend.launch(problem, config, *x))(*arrays.values())
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in problem.results]
    found, expected = dict(zip(problem.wanted, map(wide, results), strict=True)), truth(problem, arrays)
    info = jnp.finfo("float16" if problem.dtype == F32 else problem.dtype)
    eps = float(info.eps) * (4 if problem.dtype == F32 else 1.5)
    if "top" in found:  # any split of their sum will do
        with np.errstate(divide="ignore"):
            sums = (
                found.pop("top") + np.log(found.pop("total")),
                expected["top"][0] + np.log(expected["total"][0]),
            )
        np.testing.assert_allclose(*sums, rtol=1e-6, atol=2 * eps)
    for name, x in found.items():
        exact, size = expected[name]
        underflow = max(problem.sizes[:2]) * float(jnp.finfo(problem.dtype).smallest_subnormal)
        wrong = ~(abs(x - exact) <= eps * size + underflow)
        assert not wrong.any(), f"{name} has {wrong.sum()} wrong, first at {np.argwhere(wrong)[0]}"
