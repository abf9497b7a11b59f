"""Evaluates a jaxpr with its products on the kernels. Values are arrays, or `Packed` until needed whole."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

import jax

from jaxgemm._api.drop_ins import label_dot
from jaxgemm._api.multiply import Labelled, multiply
from jaxgemm._api.packed import Packed, unpacked
from jaxgemm._core import checks
from jaxgemm._planning.coverage import beyond_kernels
from jaxgemm._planning.planner import Request
from jaxgemm._primitives import gemm, sharding
from jaxgemm._primitives.rearrange import rearrange_p
from jaxgemm._transforms import nested
from jaxgemm._transforms.chain import Chain, find_chain
from jaxgemm._transforms.graph import Graph, Node, Value, count_products
from jaxgemm._transforms.tracing import trace_arrays

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def accelerate(fn: Callable[Arguments, Result], *, backend: str | None = None) -> Callable[Arguments, Result]:
    """`fn`, with its matrix products on jaxgemm's kernels and the bias and activation after each folded in.

    `backend` is a preference: a product that it cannot run stays on XLA, and `explain` says so. Arguments may
    hold `Packed` weights, which `fn` sees as the original arrays. Only arrays are traced, at every call: put
    `jax.jit` outside.
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, not {fn!r}.")
    accelerated = Rewriter(Request.parse(backend, strict=False)).function(fn)
    return functools.wraps(fn, updated=())(accelerated)


class Rewriter:
    def __init__(self, request: Request) -> None:
        self.request = request

    def function(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        def on_whole_arrays(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = jax.tree.map(unpacked, (args, kwargs), is_leaf=lambda x: isinstance(x, Packed))
            return fn(*args, **kwargs)

        def accelerated(*args: Any, **kwargs: Any) -> Any:
            traced = trace_arrays(on_whole_arrays, args, kwargs)
            return traced.rebuild(self.evaluate(traced.jaxpr, traced.inputs))

        return accelerated

    def evaluate(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        graph = Graph(jaxpr)
        chains: dict[Node, Chain] = {}  # by last node
        taken: set[Node] = set()
        for node in filter(_suits_kernels, graph.nodes):
            found = find_chain(node, taken)
            taken.update(found.nodes)
            chains[found.nodes[-1]] = found
        steps = [(node, chains.get(node)) for node in graph.nodes if node in chains or node not in taken]

        values: dict[Value, Any] = dict(zip(graph.inputs, args, strict=True))
        uses = Counter(value for node, chain in steps for value in (chain or node).inputs)
        for node, chain in steps:
            inputs = (chain or node).inputs
            operands = [values.get(value, value.constant) for value in inputs]
            with (chain.nodes[0] if chain else node).source():
                results = [self._run_chain(chain, *operands)] if chain else self._run_node(node, operands)
            values.update(zip(node.outputs, results, strict=True))
            uses.subtract(inputs)
            for value in inputs:
                if not uses[value] and not value.is_result:
                    values.pop(value, None)  # outside `jit`, this frees the array
        return [unpacked(values.get(value, value.constant)) for value in graph.results]

    def _run_chain(self, chain: Chain, a: Any, b: Any, *epilogue: Any) -> jax.Array:
        eqn, result = chain.nodes[0].eqn, chain.result.aval
        a, b = (x if isinstance(x, Packed) else checks.array("an operand", x) for x in (a, b))
        lhs, rhs, out = label_dot(a, b, eqn.params["dimension_numbers"])
        c = None
        if chain.c:
            shared = [axis for axis, label in enumerate(chain.c_axes) if label is None]
            data = jax.lax.squeeze(checks.array("c", unpacked(epilogue[-1])), shared)
            c = Labelled(data, tuple(out[axis] for axis in chain.c_axes if axis is not None))
        wanted = result.sharding if result.sharding.mesh.explicit_axes else None
        with eqn.ctx.manager:
            product = multiply(
                lhs,
                rhs,
                tuple(out[axis] for axis in chain.order),
                checks.gemm_types(a, b, None, result.dtype),
                eqn.params["precision"],
                self.request,
                c=c,
                alpha=epilogue[0] if chain.alpha else 1.0,
                activation=chain.activation,
                weak_type=result.weak_type,
                wanted=wanted,
            )
            return sharding.reshard(product.reshape(result.shape), result.sharding)

    def _run_node(self, node: Node, args: list[Any]) -> Sequence[Any]:
        params = node.eqn.params
        if node.eqn.primitive is rearrange_p and params["op"].inverse:
            return [Packed(unpacked(args[0]), params["op"].packing, not params["op"].k_first)]
        if node.eqn.primitive is gemm.gemm_p:
            return self._run_gemm(node, args)
        if args and isinstance(args[0], Packed) and (still_packed := _keep_packed(node, args[0])):
            return [still_packed]
        if count_products(node.eqn):
            return nested.run(self, node, args)
        return node.bind([unpacked(x) for x in args])

    def _run_gemm(self, node: Node, args: list[Any]) -> Sequence[jax.Array]:
        """A product that already is jaxgemm's still gets the packed weights and the preferred backend."""
        op = node.eqn.params["op"]
        if op.request.backend is None:
            op = replace(op, request=self.request)
        if isinstance(args[1], Packed) and not op.b_packing:
            b = Labelled.of(args[1], op.axes.b)
            op = replace(op, axes=op.axes._replace(b=b.labels), b_packing=b.packing, b_origin=b.origin)
            args[1] = b.data
        with node.eqn.ctx.manager:
            return gemm.bind(op, *map(unpacked, args))


def _suits_kernels(node: Node) -> bool:
    if node.name != "dot_general":
        return False
    a, b, out = (value.aval for value in (*node.inputs, *node.outputs))
    return beyond_kernels(a, b, out.dtype, node.eqn.params) is None


def _keep_packed(node: Node, weights: Packed) -> Packed | None:
    """The result of a step that needs no unpacking, such as the transpose in `x @ w.T`."""
    params, rank = node.eqn.params, weights.ndim
    if node.name == "transpose" and tuple(params["permutation"]) == (*range(rank - 2), rank - 1, rank - 2):
        return replace(weights, _transposed=not weights._transposed)
    if node.name in ("copy", "convert_element_type") and node.outputs[0].aval == node.inputs[0].aval:
        return weights
    if node.name in ("pvary", "stop_gradient"):
        return jax.tree.map(lambda data: node.bind([data])[0], weights)
    return None
