"""Finds the steps after a product that its kernel can take over."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxgemm._api.activation import Activation
from jaxgemm._core.problem import FLOAT_TYPES, accumulator_type
from jaxgemm._fusion.translate import NotFusable, ProgramBuilder, constant_scalar
from jaxgemm._transforms.graph import Node, Value


@dataclass
class Chain:
    """A product and its epilogue. Nothing else uses the values between them."""

    nodes: list[Node]  # the product first; the whole runs in the place of the last
    result: Value
    order: tuple[int, ...]  # the result's axes, as axes of the product
    shape: tuple[int, ...]  # of the kernel's result, which a reshape may have changed in `result`
    alpha: Value | None = None
    c: Value | None = None
    c_axes: tuple[int | None, ...] = ()  # the product's axis for each of c's; None where c has size 1
    activation: Activation | None = None
    narrowed: bool = False  # the function has rounded to a narrower type on purpose

    @property
    def inputs(self) -> list[Value]:
        return [value for value in (*self.nodes[0].inputs, self.alpha, self.c) if value]


def find_chain(product: Node, taken: set[Node]) -> Chain:
    """`taken` holds the nodes that belong to other chains."""
    (result,) = product.outputs
    chain = Chain([product], result, tuple(range(result.aval.ndim)), result.aval.shape)
    while True:
        node = chain.result.only_user
        if node and node not in taken and _absorb(chain, node):
            chain.nodes.append(node)
            (chain.result,) = node.outputs
        elif chain.activation or not _absorb_activation(chain, taken):
            return chain


def _absorb(chain: Chain, node: Node) -> bool:
    """Takes in one step that is a change of type or axes, the scale or the addend."""
    before, params = chain.result.aval, node.eqn.params
    if node.name == "convert_element_type":
        dtype = params["new_dtype"]
        if dtype not in FLOAT_TYPES or accumulator_type(dtype) != accumulator_type(before.dtype):
            return False
        if dtype != before.dtype and chain.narrowed:
            return False  # there and back: the rounding is the point
        chain.narrowed |= dtype != before.dtype and dtype.itemsize <= before.dtype.itemsize
        return node.outputs[0].aval.sharding == before.sharding
    if chain.activation:
        return False
    if node.name == "transpose" and before.shape == chain.shape:
        chain.order = tuple(chain.order[axis] for axis in params["permutation"])
        chain.shape = node.outputs[0].aval.shape
        return True
    if node.name == "reshape":
        return params["dimensions"] is None and not before.sharding.mesh.explicit_axes
    if node.name not in ("mul", "add", "add_any") or chain.c:
        return False
    (other,) = (value for value in node.inputs if value is not chain.result)
    if (node.outputs[0].aval.shape, node.outputs[0].aval.dtype) != (before.shape, before.dtype):
        return False
    if node.name != "mul":
        return _absorb_addend(chain, other)
    if other.aval.ndim or chain.alpha:
        return False
    chain.alpha = other
    return True


def _absorb_addend(chain: Chain, c: Value) -> bool:
    shape = chain.result.aval.shape
    axes: Sequence[int] = range(c.aval.ndim)
    while c.maker and c.maker.name == "broadcast_in_dim":  # the kernel broadcasts by itself
        axes = [axes[axis] for axis in c.maker.eqn.params["broadcast_dimensions"]]
        c = c.maker.inputs[0]
    # Counted from the end, an axis survives a reshape if it and all after it kept their sizes.
    from_end = [
        None if size == 1 else axis - len(shape) for axis, size in zip(axes, c.aval.shape, strict=True)
    ]
    if any(axis and shape[axis:] != chain.shape[axis:] for axis in from_end):
        return False
    chain.c, chain.c_axes = c, tuple(axis and chain.order[axis] for axis in from_end)
    return True


def _absorb_activation(chain: Chain, taken: set[Node]) -> bool:
    """Takes in the longest run of elementwise steps that leaves exactly one value alive."""
    start, builder = chain.result, ProgramBuilder(chain.result.aval)
    known: dict[Value, Any] = {start: builder.INPUT}
    steps: list[Node] = []  # with those that only make constants

    def flatten(node: Node) -> None:
        results = builder.equation(node.eqn, [known[x] if x in known else constant(x) for x in node.inputs])
        known.update(zip(node.outputs, results, strict=True))
        steps.append(node)

    def constant(value: Value) -> Any:
        if value.constant is not None:
            return constant_scalar(value.constant, value.aval.dtype)
        if not (value.maker and _is_constant(value)):
            raise NotFusable("it reads another array")
        flatten(value.maker)
        return known[value]

    waiting = [(user.position, user) for user in dict.fromkeys(start.users)]  # sorted, so a heap
    run: list[Node] = []
    best = None
    escaped = start.is_result
    while waiting and not escaped:
        _, node = heapq.heappop(waiting)
        if node in taken or len(node.outputs) != 1 or _changes_float_type(node):
            break
        try:
            flatten(node)
        except NotFusable:
            break
        run.append(node)
        (value,) = node.outputs
        if (
            not waiting
            and value.aval.dtype in builder.dtypes & set(FLOAT_TYPES)
            and value.aval.shape == start.aval.shape
        ):
            best = len(run), len(steps), value
        escaped = value.is_result
        for user in dict.fromkeys(value.users):
            if (user.position, user) not in waiting:
                heapq.heappush(waiting, (user.position, user))
    if best is None:
        return False
    count, step_count, end = best
    function = _replay(steps[:step_count], start, end, chain.shape)
    chain.activation = Activation(builder.finish(known[end]), function, _name(run[:count]))
    chain.nodes += run[:count]
    chain.result = end
    return True


def _is_constant(value: Value, depth: int = 8) -> bool:
    if value.maker is None or depth == 0:
        return value.constant is not None
    return not value.maker.eqn.effects and all(_is_constant(x, depth - 1) for x in value.maker.inputs)


def _changes_float_type(node: Node) -> bool:
    before, after = (values[0].aval.dtype for values in (node.inputs, node.outputs))
    return before != after and before in FLOAT_TYPES and after in FLOAT_TYPES


def _replay(
    steps: list[Node], start: Value, end: Value, shape: tuple[int, ...]
) -> Callable[[jax.Array], jax.Array]:
    """The steps as they were written, custom derivative rules included."""

    def function(x: jax.Array) -> jax.Array:
        values = {start: x.astype(start.aval.dtype).reshape(start.aval.shape)}
        for node in steps:
            values.update(
                zip(node.outputs, node.bind([values.get(v, v.constant) for v in node.inputs]), strict=True)
            )
        return values[end].astype(x.dtype).reshape(shape)

    return function


def _name(run: list[Node]) -> str:
    if len(run) > 1:
        return "elementwise"
    called = next(iter(jaxprs_in_params(run[0].eqn.params)), None)
    return called.debug_info.func_name if called else run[0].name
