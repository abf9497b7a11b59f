"""The graph, its verifier and printer, patterns, and the pipeline as a whole."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, on_abstract
from jax import lax
from oracle import normal
from problems import needs_kernels

import jaxgemm
from jaxgemm._ir import printing
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.nodes import Scope, Substitute
from jaxgemm._ir.patterns import either, match, named, step

X = normal((4, 4))


def graph_of(function):
    return Graph(jax.make_jaxpr(function)(X), Scope(marks_results=False))


def test_calls_are_inlined_and_dead_steps_dropped():
    graph = graph_of(lambda x: [jnp.cos(x), jax.jit(jax.checkpoint(jnp.sin))(x) * 2][1])
    assert printing.as_text(graph).splitlines() == [
        "graph(%0: f32[4,4])",
        "  %1: f32[4,4] = sin(%0)",
        "  %2: f32[4,4] = mul(%1, 2.0)",
        "  return %2",
    ]


def test_a_rewrite_keeps_effects_in_order_and_leaves_a_copy_alone():
    seen = []

    def noisy(x):
        jax.debug.callback(lambda y: seen.append(y[0, 0]), jnp.sin(x), ordered=True)
        jax.debug.callback(lambda: seen.append("second"), ordered=True)
        return jnp.sin(x) + 1

    graph = graph_of(noisy)
    before = graph.copy()
    graph.rewrite(lambda x: Substitute.tracing(lambda y: [-y], x.inputs) if x.name == "sin" else None)
    printing.verify(graph)
    np.testing.assert_allclose(jax.block_until_ready(graph.run([X]))[0], 1 - X)
    jax.effects_barrier()
    assert seen == [-X[0, 0], "second"]
    assert [node.name for node in before.nodes].count("sin") == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.nodes.reverse(), "has the position"),
        (lambda graph: graph.nodes[0].inputs.append(graph.results[0]), "reads a later value"),
        (lambda graph: graph.inputs[0].users.clear(), "out of date"),
        (lambda graph: graph.nodes.pop(), "has no producer"),
    ],
)
def test_the_verifier_names_a_broken_graph(damage, message):
    damage(graph := graph_of(lambda x: jnp.sin(jnp.cos(x))))
    with pytest.raises(AssertionError, match=message):
        printing.verify(graph)


def test_a_pattern_binds_each_name_to_one_value():
    square = either(step("mul", named("x", step("sin", "y")), "x"), step("integer_pow", "x", y=2))
    graph = graph_of(lambda x: [(y := jnp.sin(x)) * y, y * x, x**2, x**3])
    assert [bool(match(square, x)) for x in graph.results] == [True, False, True, False]
    assert match(square, graph.results[0])["y"] is graph.inputs[0]


def test_the_logger_prints_the_graph_after_each_pass(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("jaxgemm.passes"), "propagate", True)
    with caplog.at_level(logging.DEBUG, "jaxgemm.passes"):
        jaxgemm.explain(jaxgemm.accelerate(lambda x: jnp.tanh(x @ x), backend="pallas"), X)
    first, *_, last = caplog.messages
    assert first.startswith("after import: 2 nodes")
    assert "= dot_general(%0, %0)" in first
    assert "= launch(%0, %0)  # pallas " in last


@needs_kernels
def test_planning_grows_with_the_depth_of_loops_and_no_faster(monkeypatch):
    def nest(depth, x, w):
        if depth == 0:
            return jax.nn.gelu(x @ w)
        return lax.scan(lambda x, layer: (nest(depth - 1, x, layer), None), x, w)[0]

    made, init = [], Graph.__init__
    monkeypatch.setattr(Graph, "__init__", lambda *args, **kw: made.append(0) or init(*args, **kw))
    x, w = (jax.ShapeDtypeStruct((*(2,) * depth, 1024, 1024), "bfloat16") for depth in (0, 5))
    with on_abstract(H100):
        (plan,) = jaxgemm.explain(jaxgemm.accelerate(lambda x, w: nest(5, x, w)), x, w)
    assert plan.backend == "pallas"
    assert len(made) <= 26  # one for each body, and one more for each loop around it
