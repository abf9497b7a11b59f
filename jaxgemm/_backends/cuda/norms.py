"""A layer norm's variance as the mean square of its centred rows, which lets XLA run it as one kernel.

`jax.nn.standardize` and Flax write `mean(x * x) - mean(x) ** 2`, and XLA makes three kernels of that. The two
forms differ only by rounding, of which the centred one has less.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._core.problem import F32
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._ir.patterns import Bindings, Pattern, either, match, named, reshaped, step

_LONGEST_ROW = 8192  # that XLA is known to keep in registers
# For fewer, XLA needs only two kernels as it is, and for one row it fuses neither form.
_FEWEST_ELEMENTS = 2**20


def centre_norms(graph: Graph) -> Graph:
    return graph.rewrite({node: _centred_first for node in graph.nodes if _is_a_norms_variance(node)})


def _square(name: str, pattern: Pattern) -> Pattern:
    x = named(name, pattern)
    return either(step("square", x), step("integer_pow", x, y=2), step("mul", x, name))


def _mean_of_rows(rows: Pattern) -> Pattern:
    def is_of_rows(total: Node) -> bool:
        return total.inputs[0].is_plain and tuple(total.params["axes"]) == (total.inputs[0].aval.ndim - 1,)

    def is_a_mean(quotient: Node) -> bool:
        total, count = quotient.inputs[0].before_reshapes, quotient.inputs[1]
        is_whole = total.producer and total.aval.size == quotient.outputs[0].aval.size
        return bool(is_whole and count.scalar == total.producer.inputs[0].aval.shape[-1])  # type: ignore[union-attr]

    total = reshaped(step("reduce_sum", rows, where=is_of_rows))
    return step("div", total, lambda _, found: found, where=is_a_mean)


_VARIANCE = step("sub", _mean_of_rows(_square("x", "x")), _square("mean", _mean_of_rows("x")))


def _match(node: Node) -> Bindings | None:
    found = match(_VARIANCE, node.outputs[0]) if node.name == "sub" else None
    return found if found and found["mean"].aval.shape == node.inputs[0].aval.shape else None


def _is_a_norms_variance(node: Node) -> bool:
    """Not in training, where the backward pass reads the mean too, and XLA would need one more pass."""
    if (found := _match(node)) is None:
        return False
    x, mean, (mean_square, squared_mean) = found["x"], found["mean"], node.inputs
    if x.aval.dtype != F32 or x.aval.size < _FEWEST_ELEMENTS or x.aval.shape[-1] > _LONGEST_ROW:
        return False
    others = {user for user in _readers(mean) if user is not squared_mean.producer}
    only_centres = [y.name == "sub" and y.outputs[0].aval.shape == x.aval.shape for y in others] == [True]
    return only_centres and mean_square.users == [node] and not (mean.is_result or mean_square.is_result)


def _readers(x: Value) -> list[Node]:
    return [y for user in x.users for y in (_readers(user.outputs[0]) if user.only_reshapes else [user])]


def _centred_first(node: Node) -> Substitute | None:
    def variance(x: jax.Array, mean: jax.Array) -> list[jax.Array]:
        centred = lax.sub(x, mean.reshape(*x.shape[:-1], 1))
        return [jnp.mean(lax.square(centred), -1).reshape(mean.shape)]

    return Substitute.tracing(variance, [found["x"], found["mean"]]) if (found := _match(node)) else None
