"""Keeps only one array of an activation for the backward pass, where XLA does."""

import jax
from jax import lax

from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import CAST, ELEMENTWISE, IDENTITIES, PRODUCTS
from jaxgemm._ir.nodes import Node, Rule, Substitute, Value


def keep_one_residual(graph: Graph) -> Graph:
    """A ReLU keeps its result. Any other single step keeps its argument, if the slope needs that."""
    found: dict[Node, Rule] = {x: _slope_from_result for x in graph.nodes if _is_relus_slope(x)}
    for node in graph.nodes:
        if (x := _argument(node)) and _is_kept_for_a_gradient(node.outputs[0]) and _is_in_epilogue(x):
            slopes = (user for user in x.users if user is not node and user not in found)
            if any(map(_argument, slopes)):
                forward = min(node.outputs[0].users, key=lambda user: user.position)
                found |= {node: _outside_kernel, forward: _from_kernel}
    return graph.rewrite(found)


def _is_relus_slope(node: Node) -> bool:
    is_test = _takes_zero(node, "gt") and node.inputs[0].last_product >= 0
    return is_test and any(_takes_zero(x, "max") for x in node.inputs[0].users)


def _takes_zero(node: Node, name: str) -> bool:
    return node.name == name and node.inputs[1].scalar == 0 and all(z.is_plain for z in node.inputs)


def _slope_from_result(node: Node) -> Substitute:
    """The kernel's program has equal steps only once, so this maximum is the activation itself."""
    return Substitute.tracing(lambda x, zero: [lax.gt(lax.max(x, zero), zero)], node.inputs)


def _argument(node: Node) -> Value | None:
    """If the step is a function of one array: that one."""
    if node.name not in ELEMENTWISE or node.name == CAST or not all(z.is_plain for z in node.inputs):
        return None
    arrays = {x for x in node.inputs if x.scalar is None}
    return arrays.pop() if len(arrays) == 1 else None


def _is_kept_for_a_gradient(x: Value) -> bool:
    """That of the next product's weights, which sums along x's other axes."""
    if not x.users or any(y.name != "dot_general" or not all(z.is_plain for z in y.inputs) for y in x.users):
        return False
    sums = {tuple(y.params["dimension_numbers"][0][y.inputs.index(x)]) for y in x.users}
    return x.is_residual if x.is_result else len(sums) > 1


def _is_in_epilogue(x: Value) -> bool:
    values, seen = [x], {x}
    while values:
        node = values.pop().producer
        if node and (node.name in ELEMENTWISE or node.name in IDENTITIES):
            earlier = {y for y in node.inputs if y.last_product == x.last_product} - seen
            values += earlier
            seen |= earlier
        elif not node or node.name not in PRODUCTS:
            return False
    return True


def _outside_kernel(step: Node) -> Substitute:
    """For the backward pass. XLA computes it only then, or inside the product that reads it."""
    is_argument = [x.scalar is None for x in step.inputs]

    def again(*arrays: jax.Array) -> list[jax.Array]:
        pairs = zip(arrays, is_argument, strict=True)
        return list(step.bind([lax.optimization_barrier(x) if barred else x for x, barred in pairs]))

    return Substitute.tracing(again, step.inputs)


def _from_kernel(product: Node) -> Substitute:
    """For the forward pass the kernel still stores the step's result, which is freed after this product."""
    steps = {x: x.producer for x in product.inputs if x.producer and any(map(_is_barred, x.producer.inputs))}
    sources = [[*map(_unbarred, steps[x].inputs)] if x in steps else [x] for x in product.inputs]

    def multiply(groups: list[list[jax.Array]]) -> list[jax.Array]:
        pairs = zip(product.inputs, groups, strict=True)
        return list(product.bind([(steps[x].bind(own) if x in steps else own)[0] for x, own in pairs]))

    jaxpr = jax.make_jaxpr(multiply)([[x.aval for x in own] for own in sources])
    return Substitute(jaxpr, [x for own in sources for x in own])


def _is_barred(x: Value) -> bool:
    """By `_outside_kernel`, and not by the model itself."""
    within = x.producer.within if x.producer and x.producer.name == "optimization_barrier" else ()
    return any(node.name in ELEMENTWISE for node in within[-1:])


def _unbarred(x: Value) -> Value:
    return x.producer.inputs[0] if x.producer and _is_barred(x) else x
