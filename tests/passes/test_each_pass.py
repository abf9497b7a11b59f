"""Each pass alone, after only those that it needs: it changes the graph as it should, and not the values."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracle import normal

import jaxgemm
from jaxgemm._backends.cuda import (
    barriers,
    gates,
    int4,
    norms,
    overwriting,
    residuals,
    segments,
    siblings,
    statistics,
    tails,
    views,
)
from jaxgemm._backends.opencl.passes.regions import form_regions
from jaxgemm._core.target import LoweringContext
from jaxgemm._dispatch.plans import Request
from jaxgemm._ir import printing
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.nodes import Scope
from jaxgemm._ops.attention import keeping_p
from jaxgemm._ops.statistics import statistics_p
from jaxgemm._passes import caches, canonicalize, input_quantization, nested, permutations, pipeline, sinking
from jaxgemm._passes.attention import bodies, derivatives, fusing
from jaxgemm._passes.calls import calls_of
from jaxgemm._passes.loss import labels
from jaxgemm._passes.loss.fusing import fuse_losses
from jaxgemm._passes.products import select_kernels

X, W, STACK = (x / 3 for x in normal((64, 8), (8, 8), (3, 8, 8)))
CODES, LABELS = (STACK * 9).astype("int8"), np.arange(64) % 8


def count(name):
    return lambda graph: [node.name for node in graph.nodes].count(name)


def of_calls(measure):
    return lambda graph: sum(measure(call) for node in graph.nodes for call in calls_of(node))


def layers(x, stack):
    return lax.scan(lambda x, w: (x @ w, None), x, stack)[0]


def expanding_layers(x, codes):
    return lax.scan(lambda x, w: (x @ (w := w.astype("float32") / 9), w), x, codes)


def picked(x):
    return jnp.take_along_axis(jax.nn.log_softmax(x), LABELS[:, None], 1).sum()


def gated(x, w):
    gate, up = jnp.split(x @ w, 2, -1)
    return jax.nn.silu(gate) * up


def stacked_and_used(x, w):
    y = x @ w
    return lax.dynamic_update_slice(jnp.zeros((2, 64, 8)), y[None], (0, 0, 0)), y


def attention(x):
    return jax.nn.softmax(x @ x.T) @ jnp.sin(x)


def marked(x):
    return keeping_p.bind(x, x, x + 0, x[:, :1], x[:, :1])


def cached(stack, w):
    stack = jnp.asarray(stack)
    layer = stack[1].at[2].set(w[0])
    return stack.at[1].set(layer), layer.sum()


def rotated(x, w):
    a, b = jnp.split(x @ w, 2, -1)
    return jnp.concatenate([a * x[:, :4] - b, b * x[:, 4:] + a], -1)


def normed(x, w):
    return (x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True)) * w[0]) @ w


# For each pass: a function, its arguments, what to measure, and that before and after.
CASES = {
    canonicalize.remove_duplicates: (lambda x: jnp.abs(x) + jnp.abs(x), [X], count("abs"), 2, 1),
    derivatives.take_saved_results: (marked, [X], count("jaxgemm_keeping"), 1, 0),
    bodies.reach_into_bodies: (
        jax.grad(lambda x: jax.checkpoint(attention)(x).sum()),
        [X],
        count("remat2"),
        1,
        0,
    ),
    fusing.fuse_attention: (attention, [X], count("dot_general"), 2, 0),
    views.find_slices: (lambda w: w[1], [STACK], lambda graph: bool(graph.results[0].slice_of), False, True),
    sinking.unstack_expanded_residuals: (expanding_layers, [X, CODES], count("div"), 0, 1),
    sinking.sink_dequantizations: (
        lambda x, w: layers(x, w.astype("float32") / 9),
        [X, CODES],
        count("div"),
        1,
        0,
    ),
    views.index_scans: (layers, [X, STACK], lambda graph: len(graph.nodes[-1].outputs), 1, 2),
    labels.select_one_hot_rows: (jax.grad(picked), [X], count("scatter-add"), 1, 0),
    residuals.keep_one_residual: (
        jax.grad(lambda w, x: (jnp.abs(x @ w) @ w).sum() ** 2),
        [W, X],
        count("abs"),
        1,
        2,
    ),
    fuse_losses: (
        lambda x, w: jax.nn.logsumexp(x @ w, -1),
        normal((4096, 2), (2, 2048)),
        count("jaxgemm_statistics"),
        0,
        1,
    ),
    canonicalize.multiply_head_masks: (
        lambda x, w: jnp.einsum("hk,h->hk", jax.nn.softmax(x @ w), x[:, 0]),
        [X, W],
        count("dot_general"),
        2,
        1,
    ),
    permutations.move_permutations: (
        lambda x, w: x @ w.astype("float32")[:, ::-1],
        [X, np.arange(64, dtype="int8").reshape(8, 8)],
        lambda graph: next(x.outputs[0].aval.size for x in graph.nodes if x.name == "rev"),
        64,
        X.size,
    ),
    gates.split_gated_weights: (gated, [normal((256, 2)), W[:2]], count("dot_general"), 1, 2),
    nested.enter_bodies: (layers, [X, STACK], lambda graph: bool(graph.nodes[-1].composite), False, True),
    select_kernels: (lambda x, w: jnp.tanh(x @ w), [X, W], lambda graph: len(graph.nodes), 2, 1),
    int4.cast_int4_by_shifts: (
        lambda w: w.astype("float32"),
        [CODES.astype(jnp.int4)],
        count("jaxgemm_nibbles"),
        0,
        1,
    ),
}
AFTER_SLICES = {
    caches.update_stacks_in_place: (cached, [STACK, W], count("scatter"), 2, 1),
    caches.attend_in_place: (
        lambda x, kv: jax.nn.softmax(x @ kv[0].T) @ kv[1],
        [X, STACK],
        lambda graph: sum(bool(x.composite) for x in graph.nodes),
        0,
        1,
    ),
    norms.move_norm_scales: (normed, [X, W], lambda graph: graph.nodes[-1].name, "dot_general", "mul"),
}
AFTER_PRODUCTS = {
    views.store_parts: (lambda x, w: jnp.split(x @ w, 2, -1), [X, W], count("split"), 1, 0),
    siblings.share_launches: (
        lambda x, w: jnp.tanh(x @ w[0]) * (x @ w[1]),
        [X, STACK],
        count("launch"),
        2,
        1,
    ),
    overwriting.alias_buffers: (
        lambda x, w: (x @ w + jnp.sin(x) @ w) @ w,
        [X, W],
        of_calls(lambda call: len(call.fusion.op.epilogue.overwrites)),
        0,
        1,
    ),
    statistics.fuse_statistics: (
        jax.jit(lambda x, w: statistics_p.bind(x @ w, width=7)),
        [X, W],
        count("jaxgemm_statistics"),
        1,
        0,
    ),
    tails.fuse_tails: (rotated, [X, W], count("concatenate"), 1, 0),
    barriers.add_barriers: (
        stacked_and_used,
        [X, W],
        of_calls(lambda call: call.node.composite.barrier_after),
        0,
        1,
    ),
}


def graph_of(function, args, backend="pallas"):
    scope = Scope(Request(backend, strict=False), marks_results=False)
    return Graph(jax.make_jaxpr(function)(*args), scope, LoweringContext("cpu"))


def check(step, graph, function, args, measure, before, after):
    assert measure(graph) == before
    printing.verify(graph := step(graph))
    assert measure(graph) == after
    for x, y in zip(jax.jit(graph.run)(args), jax.tree.leaves(function(*args)), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("step", CASES | AFTER_SLICES | AFTER_PRODUCTS, ids=lambda step: step.__name__)
def test_a_pass_alone(step):
    case = (CASES | AFTER_SLICES | AFTER_PRODUCTS)[step]
    with jax.default_device(jax.devices("cpu")[0]):
        graph = graph_of(*case[:2])
        graph = views.find_slices(fusing.fuse_attention(graph)) if step in AFTER_SLICES else graph
        check(step, select_kernels(graph) if step in AFTER_PRODUCTS else graph, *case)


def test_segments_alone(monkeypatch):
    def chain(x, w):
        return functools.reduce(lambda x, _: jnp.tanh(x @ w), range(8), x)

    monkeypatch.setattr(segments, "_FLOPS", 1)
    case = chain, [X, W], of_calls(lambda call: call.node.composite.ends_segment), 0, 1
    with jax.default_device(jax.devices("cpu")[0]):
        graph = select_kernels(graph_of(*case[:2]))
        graph.scope = replace(graph.scope, marks_results=True)
        check(segments.cut_into_segments, graph, *case)


def test_partial_norms_alone():
    x, w = (y / 4 for y in normal((9, 64), (64, 64)))
    case = (lambda x, w: normed(x @ w, w)), [x, w], of_calls(lambda call: bool(call.tail)), 0, 1
    with jax.default_device(jax.devices("cpu")[0]):
        graph = norms.move_norm_scales(views.find_slices(graph_of(*case[:2])))
        check(norms.store_partial_norms, select_kernels(graph), *case)


def test_regions_alone(opencl):
    case = (lambda x, w: jax.nn.softmax(x @ w) @ w), [X, W], count("region"), 0, 1
    with jax.default_device(jax.devices("cpu")[0]):
        check(form_regions, graph_of(*case[:2], "opencl"), *case)


def test_no_pass_lacks_a_case():
    assert set(pipeline.passes(graph_of(jnp.sin, [X]))) <= {
        *CASES,
        *AFTER_SLICES,
        *AFTER_PRODUCTS,
        form_regions,
        input_quantization.quantize_inputs,
        norms.store_partial_norms,
        segments.cut_into_segments,
    }


def test_equal_rows_of_explain_are_counted_and_expanded_weights_named():
    def reordered(x, w):
        return x @ w.reshape(2, 4, 2, 4).swapaxes(1, 2).reshape(8, 8).T

    plans = jaxgemm.explain(jaxgemm.accelerate(lambda x, w: x @ w @ w @ w), X, W)
    (row,) = str(plans).splitlines()[2:]
    assert (len(plans), row.split()[0]) == (3, "3")
    (plan,) = jaxgemm.explain(jaxgemm.accelerate(reordered), X, jaxgemm.quantize(W, "int8", block=(1, 4)))
    assert "XLA expands the quantized weights at every call" in plan.reason
    assert "before quantizing" in plan.reason
