"""Spares XLA's copies around a kernel: of a transpose, of a layer's slice, and of a result's parts."""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core import jax_compat
from jaxgemm._core.groups import as_int32
from jaxgemm._core.stacks import Picked, row_major, take
from jaxgemm._core.target import Site
from jaxgemm._fusion import nested
from jaxgemm._fusion.epilogue import Fusion
from jaxgemm._fusion.graph import MOVES, Node, Scope, Substitute, Value
from jaxgemm._fusion.translate import CAST, ELEMENTWISE, IDENTITIES
from jaxgemm._primitives.labels import Sizes, among, shape_of
from jaxgemm._primitives.product import Gemm

_FEW_ROWS = 64  # by 256, XLA may choose cuBLAS


def applies(jaxpr: Any, scope: Scope, site: Site | None) -> bool:
    """On Hopper, and to the interpreter that stands in for it. A stack must not be gathered from a mesh."""
    if site is None or scope.request is None:
        return False
    platform, inputs = site.target().platform, jax_compat.open_jaxpr(jaxpr)[0].invars
    shardings = (x.aval.sharding for x in inputs if type(x.aval) is jax.core.ShapedArray)
    is_local = site.devices == 1 or any(x.mesh.are_all_axes_manual for x in shardings)
    return is_local and (platform == "cuda" or (platform == "cpu" and scope.request.backend == "pallas"))


def before_transposes(op: Gemm, factors: Sequence[Value]) -> tuple[Gemm, list[Value]]:
    """As in `x @ w.T`. What a kernel has stored is in the order that its users asked for."""
    found = []
    for name, (labels, packing, _), x in zip("ab", op.factors, factors, strict=True):
        while not (packing or x.kernel or x.quantized_size) and x.maker and x.maker.name == "transpose":
            order = list(x.maker.eqn.params["permutation"])
            labels, x = tuple(labels[order.index(axis)] for axis in range(len(order))), x.maker.inputs[0]
        op = replace(op, axes=op.axes._replace(**{name: labels}))
        found.append(x)
    return op, found


def sources(values: Sequence[Value]) -> list[Value]:
    """With a stack and an index in the place of each slice."""
    return [y for x in values for y in x.pick or [x]]


def paired(values: Sequence[Value], arrays: Iterator[Any]) -> list[Any]:
    """The arrays of `sources(values)`, as one for each value."""

    def picked(x: Value, stack: Any, index: Any) -> Picked:
        return Picked(jnp.reshape(stack, (len(stack), *x.aval.shape)), as_int32(jnp.asarray(index)))

    def plain(x: Value, array: Any) -> Any:
        while x.maker and not (x.pick or x.kernel) and x.maker.name in MOVES | {CAST}:
            x = x.maker.inputs[0]
        return row_major(array) if x.pick else array

    return [picked(x, next(arrays), next(arrays)) if x.pick else plain(x, next(arrays)) for x in values]


def in_parts(fusion: Fusion, sizes: Sizes) -> Fusion:
    """Stores the parts instead, if all that reads the one result cuts it into runs of columns: q, k and v."""
    (whole, (_, frame)), *others = fusion.stored.items()
    if others or not frame.order or whole.aval.sharding.mesh.explicit_axes:
        return fusion
    pieces = list(_pieces(whole, columns := sizes[frame.order[-1]]))
    runs = sorted({run for _, run in pieces})
    edges = [0, *(end for _, end in runs)]
    if (
        len(runs) < 2
        or runs != list(itertools.pairwise(edges))
        or edges[-1] != columns
        or len(set(edges)) < len(edges)
    ):
        return fusion
    if any(x.pick for x, _ in pieces):  # a later kernel may read the whole as a stack
        return fusion
    op = replace(fusion.op, parts=tuple(end - start for start, end in runs))
    stored = {x: (runs.index(run), frame._replace(shape=x.aval.shape)) for x, run in pieces}
    return replace(fusion, op=op, stored=stored)


def _pieces(x: Value, columns: int, order: Sequence[int] = ()) -> Iterator[tuple[Value, tuple[int, int]]]:
    """Each with its columns. Any other use reads them all. `order` has a transposed x's stored axes."""
    yield from [(x, (0, columns))] * x.is_result
    axes, shape = order or range(x.aval.ndim), x.aval.shape
    for user in x.users:
        if not order and (user.only_reshapes or user.name == "transpose"):
            yield from _pieces(user.outputs[0], columns, user.eqn.params.get("permutation", ()))
            continue
        if (axis := cut_axis(user)) is None:
            yield x, (0, columns)
            continue
        lengths = [piece.aval.size * shape[axis] // x.aval.size for piece in user.outputs]
        kept = [own for i, own in enumerate(axes) if (max(lengths) if i == axis else shape[i]) > 1]
        stride = math.prod(size for own, size in zip(axes, shape, strict=True) if own > axes[axis])
        if shape[axis] * stride != columns or kept != sorted(kept):
            yield x, (0, columns)
            continue
        start = user.eqn.params["start_indices"][axis] * stride if user.name == "slice" else 0
        for piece, length in zip(user.outputs, lengths, strict=True):
            yield piece, (start, start := start + length * stride)


def cut_axis(node: Node) -> int | None:
    """If the step takes runs of its input along one axis: that one."""
    if node.name not in ("split", "unstack", "slice") or not is_plain(node.inputs[0]):
        return None
    if node.name != "slice":
        return node.eqn.params["axis"]
    pairs = enumerate(zip(node.inputs[0].aval.shape, node.outputs[0].aval.shape, strict=True))
    axes = [axis for axis, (before, after) in pairs if before != after]
    return axes[0] if len(axes) == 1 and set(node.eqn.params["strides"] or [1]) == {1} else None


def would_be_copied(factor: Value, op: Gemm, sizes: Sizes, scope: Scope) -> bool:
    """Out of its stack, for XLA's product.

    For a few rows XLA generates that product, and takes in a constant slice of the program's own argument.
    """
    if (pick := factor.pick) is None:
        return False
    rows = min(math.prod(shape_of(among(labels, op.out), sizes)) for labels, *_ in op.factors)
    return not (rows <= _FEW_ROWS and pick.is_constant and scope.is_outermost and not pick.stack.maker)


def would_be_repeated(stored: Iterable[Value], results: Sequence[Value]) -> bool:
    """XLA lets a kernel write into a slice of a stack by running it again for all its other uses."""

    def uses(x: Value) -> Iterator[bool]:
        yield from [True] * results.count(x)  # which a loop may stack
        for user in x.users:
            is_alias = user.only_reshapes or user.name in IDENTITIES
            yield from uses(user.outputs[0]) if is_alias else [user.name == "dynamic_update_slice"]

    into_stack = [use for x in stored for use in uses(x)]
    return len(into_stack) > 1 and any(into_stack)


def would_be_joined_twice(node: Node) -> bool:
    """As dq, dk and dv are. XLA writes a concatenation out for a product that sums along it. It takes a copy
    of the step into any other product, and writes that out too if it then chooses cuBLAS."""
    if node.name != "concatenate" or not is_plain(joined := node.outputs[0]):
        return False
    summed = [
        node.eqn.params["dimension"] in axes
        for user in joined.users
        if user.name == "dot_general"
        for x, axes in zip(user.inputs, user.eqn.params["dimension_numbers"][0], strict=True)
        if x is joined
    ]
    return any(summed) and not all(summed)


def would_be_computed_twice(node: Node, on_kernels: Container[Node]) -> bool:
    """As a norm's result is in training: once for a kernel, and once for a product that is left to XLA.

    XLA takes the last steps into that product, and gives them a pass of their own if it then chooses cuBLAS.
    """
    if node.name not in ELEMENTWISE or not is_plain(x := node.outputs[0]) or x.quantized_size:
        return False
    products = [user in on_kernels for user in x.users if user.name == "dot_general"]
    return any(products) and not all(products)


def indexed_scan(node: Node, pays: Callable[[Any], bool]) -> Substitute | None:
    """A `scan` that counts its trips and indexes its stacks, so that its body can see them whole."""
    if node.name != "scan" or not nested.is_entered(node):
        return None
    (carried, sliced), params = nested.roles(node), node.eqn.params
    stacks = [i for i in sliced if is_plain(node.inputs[i])]
    if not stacks:
        return None

    def loop(*args: Any) -> list[Any]:
        def step(state: Any, slices: dict[int, Any]) -> Any:
            index, carry = state
            slices = slices | {i: take(Picked(args[i], index)) for i in stacks}
            operands = *args[: carried.start], *carry, *(slices[i] for i in sliced)
            results = jax.core.eval_jaxpr(*jax_compat.open_jaxpr(params["jaxpr"]), *operands)
            following = index - 1 if params["reverse"] else index + 1
            return (following, list(results[: len(carried)])), list(results[len(carried) :])

        first = jnp.int32(params["length"] - 1 if params["reverse"] else 0), [args[i] for i in carried]
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        (_, carry), stacked = lax.scan(
            step, first, {i: args[i] for i in sliced if i not in stacks}, **options
        )
        return [*carry, *stacked]

    jaxpr = jax.make_jaxpr(loop)(*(x.aval for x in node.inputs))
    return Substitute(jaxpr, node.inputs) if pays(jaxpr) else None


def is_plain(x: Value) -> bool:
    if type(x.aval) is not jax.core.ShapedArray or x.unpacking or jax.export.is_symbolic_dim(x.aval.size):
        return False
    return isinstance(x.aval.dtype, np.dtype) and x.aval.size > 0 and not x.aval.sharding.mesh.explicit_axes
