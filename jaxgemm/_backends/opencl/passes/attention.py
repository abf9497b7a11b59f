"""Attention as a step of a region.

Its kernel reads a cache as it was, with the new rows beside it. So the update need not come first: XLA makes
it after the callback, in place.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jaxgemm._backends.opencl.codegen.attention import refusal
from jaxgemm._backends.opencl.description import NAME, Description
from jaxgemm._core.attention import KEYS, Attention
from jaxgemm._core.groups import as_int32
from jaxgemm._dispatch.plans import Plan
from jaxgemm._ir import along
from jaxgemm._ir.facts import Tracked
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import ATTENTION, CAST, UPDATES
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._ops.attention import Attend
from jaxgemm._passes import caches
from jaxgemm._passes.attention.exits import NotFused
from jaxgemm._passes.attention.rewriting import rewrites
from jaxgemm._passes.canonicalize import multiply_head_masks

# Its operands are the problem's. With `fresh` rows, those of k and of v follow, and where they start.
attend_p = Primitive("jaxgemm_region_attention")
attend_p.multiple_results = True
attend_p.def_abstract_eval(
    lambda *_, problem, fresh: [jax.core.ShapedArray(x.shape, x.dtype) for x in problem.results]
)


def offer_attention(graph: Graph, device: Description, is_offered: Callable[[Node], bool]) -> Graph:
    """`is_offered` is asked of the product of q and k."""

    def plan(op: Attend) -> Plan:
        if why := refusal(op.problem, device):
            raise NotFused(why)
        return plan_of(op.problem)

    graph, new = multiply_head_masks(graph), dict[Value, Value]()
    for rewrite in [*rewrites(graph, planner=plan, is_wanted=is_offered)]:
        new.update(zip(rewrite.exits, rewrite.graft(graph), strict=True))
    if not new:
        return graph
    graph.redirect(new).rewrite({x: _before_updates for x in graph.nodes if x.name == ATTENTION})
    if any(x.name in UPDATES for x in graph.nodes):
        tracked = graph.tracked  # products must not take slices for views, which only Hopper reads
        caches.update_stacks_in_place(graph.track(Tracked.SLICES)).tracked = tracked
        graph.track(tracked)
    return graph


def plan_of(problem: Attention) -> Plan:
    return Plan(NAME, "attention", None, (), fused=True, product=problem.summary, _flops=problem.flops)


def _before_updates(node: Node) -> Substitute:
    problem: Attention = node.params["op"].problem
    updates = [
        _update(x, like.labels.index(KEYS))
        for x, like in zip(node.inputs[1:], (problem.k, problem.v), strict=False)
    ]
    read = [node.inputs[0], *node.inputs[3:]]
    for x, update in zip(node.inputs[1:], updates, strict=False):
        read += update.node.inputs if update else [x]

    def attend(arrays: dict[Value, Any]) -> Sequence[jax.Array]:
        q, *others = (arrays[x] for x in (node.inputs[0], *node.inputs[3:]))
        sides = zip(node.inputs[1:], updates, strict=False)
        olds, news, starts = zip(
            *(y.parts(arrays) if y else (arrays[x], arrays[x], 0) for x, y in sides), strict=True
        )
        fresh = tuple(x.count if x else 0 for x in updates)
        more = (*news, jnp.array(starts, "int32")) if any(fresh) else ()
        return attend_p.bind(q, *olds, *others, *more, problem=problem, fresh=fresh)

    return Substitute.of_values(attend, [*dict.fromkeys(read)])


class _Update(NamedTuple):
    """Of `count` whole rows of a cache, along that axis."""

    node: Node
    axis: int
    count: int  # type: ignore[assignment]
    steps: along.Steps  # from there to the operand

    def parts(self, arrays: dict[Value, Any]) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The cache and the rows as the operand has its axes, and where the rows go."""
        old, *others = (arrays[x] for x in self.node.inputs)
        is_scatter, length = self.node.name == "scatter", old.shape[self.axis]
        new, start = (others[1], others[0].reshape(())) if is_scatter else (others[0], others[1 + self.axis])
        drops = is_scatter and self.node.params["mode"] != lax.GatherScatterMode.CLIP
        start = jnp.clip(as_int32(start), -drops, length - self.count + drops)
        new = new.reshape(*old.shape[: self.axis], self.count, *old.shape[self.axis + 1 :])
        for node, axis in self.steps:
            old, new = along.moved(old, node, axis, length), along.moved(new, node, axis, self.count)
        return old, new, start


def _update(x: Value, axis: int) -> _Update | None:
    steps = list[tuple[Node, int]]()
    while (node := x.producer) and node.name not in UPDATES:
        if node.name == CAST or (before := along.axis_before(node, axis)) is None:
            return None
        steps.append((node, axis))
        x, axis = node.inputs[0], before
    if node is None:
        return None
    shape, new = x.aval.shape, node.inputs[1 + (node.name == "scatter")].aval
    count, rest = divmod(new.size * shape[axis], x.aval.size)
    if node.name == "scatter":
        numbers = node.params["dimension_numbers"]
        is_row = node.inputs[1].aval.size == 1 and numbers.scatter_dims_to_operand_dims == (axis,)
        is_rows = is_row and axis in numbers.inserted_window_dims and (count, rest) == (1, 0)
    else:
        is_rows = count > 0 and new.shape == (*shape[:axis], count, *shape[axis + 1 :])
    return _Update(node, axis, count, steps[::-1]) if is_rows else None
