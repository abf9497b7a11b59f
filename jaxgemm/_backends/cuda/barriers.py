"""Optimization barriers, where XLA would do some work twice because a kernel that is not its own is near."""

from collections.abc import Iterator

from jax import lax

from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import ELEMENTWISE, IDENTITIES
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._passes.calls import Launch, calls_of


def add_barriers(graph: Graph) -> Graph:
    for node in graph.nodes:
        if isinstance(launch := node.composite, Launch):
            launch.barrier_before = launch.calls[0].expands_a_layer  # or XLA expands all layers in one fusion
            launch.barrier_after = _would_be_repeated(node, graph)
    found = (x for x in graph.nodes if _would_be_joined_twice(x) or _would_be_computed_twice(x))
    return graph.rewrite(dict.fromkeys(found, _with_barrier)) if graph.is_changed else graph


def _with_barrier(node: Node) -> Substitute:
    return Substitute.tracing(lambda *args: lax.optimization_barrier(node.bind(args)), node.inputs)


def _would_be_repeated(launch: Node, graph: Graph) -> bool:
    """XLA lets a kernel write into a slice of a stack by running it again for all its other uses."""

    def uses(x: Value) -> Iterator[bool]:
        yield from [True] * (x.is_result and graph.results.count(x))  # which a loop may stack
        for user in x.users:
            is_alias = user.only_reshapes or user.name in IDENTITIES
            yield from uses(user.outputs[0]) if is_alias else [user.name == "dynamic_update_slice"]

    into_stack = [use for x in launch.outputs for use in uses(x)]
    return len(into_stack) > 1 and any(into_stack)


def _would_be_joined_twice(node: Node) -> bool:
    """As dq, dk and dv are. XLA writes a concatenation out for a product that sums along it. It takes a copy
    of the step into any other product, and writes that out too if it then chooses cuBLAS."""
    if node.name != "concatenate" or not node.outputs[0].is_plain:
        return False
    return len({node.params["dimension"] in summed for _, summed in _products_of(node.outputs[0])}) > 1


def _would_be_computed_twice(node: Node) -> bool:
    """As a norm's result is in training: once for a kernel, and once for a product that is left to XLA.

    XLA takes the last steps into that product, and gives them a pass of their own if it then chooses cuBLAS.
    """
    if node.name not in ELEMENTWISE or not (x := node.outputs[0]).is_plain or x.quantized_size:
        return False
    return len({is_on_a_kernel for is_on_a_kernel, _ in _products_of(x)}) > 1


def _products_of(x: Value) -> Iterator[tuple[bool, list[int]]]:
    """For each that has x as a factor: whether it is on a kernel, and the axes of x that it sums along."""
    for user in x.users:
        for call in [user.candidate] if user.candidate else calls_of(user):
            op = call.fusion.op
            for source, factor in zip(call.factors, (op.a, op.b, op.b), strict=False):
                if source.value is x:
                    yield (
                        not user.candidate,
                        [i for i, label in enumerate(factor.labels) if label in op.summed],
                    )
