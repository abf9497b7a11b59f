"""With JAX 0.11.2, XLA's autotuner may cast int4 to floats with a Triton kernel that gets values wrong."""

import jax.numpy as jnp

from jaxgemm._core.blocks import INT4, Values
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import CAST
from jaxgemm._ir.nodes import Node, Substitute


def cast_int4_by_shifts(graph: Graph) -> Graph:
    """Those of a model's own casts that no kernel has taken."""

    def by_shifts(node: Node) -> Substitute | None:
        if node.name != CAST or (x := node.inputs[0]).aval.dtype != INT4 or not (x.is_plain and x.aval.ndim):
            return None
        if not jnp.issubdtype(dtype := node.outputs[0].aval.dtype, jnp.floating):
            return None
        return Substitute.tracing(lambda values: [Values.of(values).astype(dtype)], [x])

    return graph.rewrite(by_shifts) if graph.scope.request else graph
