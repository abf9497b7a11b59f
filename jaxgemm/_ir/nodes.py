"""The parts of a graph: values that know their producers and users, and nodes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxgemm._core import stacks
from jaxgemm._core.groups import as_int32
from jaxgemm._core.reasons import Reason
from jaxgemm._core.weights import Origin
from jaxgemm._dispatch.plans import Plan, Request
from jaxgemm._ir.names import ATTENTION, BARRIER, CONVOLUTION, PRODUCTS, STATISTICS, WINDOWS
from jaxgemm._jax.equations import name_of
from jaxgemm._ops.rearrange import Rearrange


@dataclass(frozen=True)
class Scope:
    """What may be done to a stretch of a program."""

    request: Request | None = None  # for JAX's own products. None leaves them alone
    activation: str = ""  # the stretch is one `gemm`, with the activation of this name
    x64: bool = field(default_factory=lambda: jax.enable_x64.value)
    marks_results: bool = True  # so any others are what differentiation has added for the backward pass
    takes_quantized: bool = False  # among its arguments, so the weights may not fit in memory as floats
    # For each result, as far as is known: the carried or donated argument whose memory it takes, or None.
    replaced: tuple[int | None, ...] = ()


class Unpacking(NamedTuple):
    """How a value comes from packed weights."""

    op: Rearrange
    source: "Value"


class Slice(NamedTuple):
    """A value has the elements of `stack[position]`, in their order. There may be several positions."""

    stack: "Value"
    position: "Value"

    @property
    def is_constant(self) -> bool:
        return self.position.scalar is not None and self.position.aval.size == 1

    def view(self, shape: tuple[int, ...], stack: jax.Array, position: jax.Array) -> Any:
        whole = stacks.SliceView(jnp.asarray(stack), as_int32(position))
        return whole.reshape(shape) or whole.take().reshape(shape)


class Squares(NamedTuple):
    """A value has the sums of the squares along the last axis of `rows`."""

    rows: "Value"

    def view(self, shape: tuple[int, ...], rows: jax.Array) -> stacks.SquareSums:
        return stacks.SquareSums(jnp.reshape(rows, (math.prod(shape), -1)), shape)


@dataclass(eq=False, repr=False)  # which would print every path through the graph
class Value:
    aval: Any
    producer: "Node | None" = None
    constant: Any = None  # of a literal or a closed-over array
    users: list["Node"] = field(default_factory=list)
    is_result: bool = False
    is_residual: bool = False  # it passes between a forward and a backward pass, and XLA need not write it
    # These are inferred by facts.py.
    scalar: Any = None  # what every element is known to be
    unpacking: Unpacking | None = None
    view_of: Slice | Squares | None = None
    origin: Origin | None = None
    quantized_size: int = 0  # of the quantized array that it may be an expansion of
    folded_steps: int | None = None  # between it and the arrays that are known while tracing

    @property
    def before_reshapes(self) -> "Value":
        x = self
        while x.producer and x.producer.only_reshapes:
            x = x.producer.inputs[0]
        return x

    @property
    def slice_of(self) -> Slice | None:
        """If it is one layer of a stack."""
        return own if isinstance(own := self.view_of, Slice) and not own.position.aval.ndim else None

    @property
    def is_known(self) -> bool:
        return self.folded_steps is not None

    @property
    def is_array(self) -> bool:
        """An ordinary one with elements. An explicit mesh may split it, unless that is partly manual."""
        aval = self.aval
        if type(aval) is not jax.core.ShapedArray or self.unpacking or jax.export.is_symbolic_dim(aval.size):
            return False
        mesh = aval.sharding.mesh
        return (
            isinstance(aval.dtype, np.dtype)
            and aval.size > 0
            and not (mesh.explicit_axes and mesh.manual_axes)
        )

    @property
    def is_plain(self) -> bool:
        """Such an array that its type does not split, so that any step may be applied to it."""
        return self.is_array and not self.aval.sharding.mesh.explicit_axes

    @property
    def last_product(self) -> int:
        return self.producer.last_product if self.producer else -1

    @property
    def must_be_stored(self) -> bool:
        """If not, XLA can compute it on the fly inside each user."""
        return (self.is_result and not self.is_residual) or any(user.reads_memory for user in self.users)

    def comes_from(self, *names: str) -> "Node | None":
        return self.producer if self.producer and self.producer.name in names else None


class Composite(Protocol):
    """What a pass has made of several steps, such as a kernel's launch. It runs as one."""

    name: str

    def run(self, node: "Node", arrays: Sequence[Any]) -> Sequence[Any]: ...

    def report(self) -> Iterator[Any]:
        """For `explain` and the printer, in program order."""


@dataclass(eq=False, repr=False)
class Node:
    eqn: JaxprEqn  # for a composite, that of its first step
    inputs: list[Value]
    scope: Scope
    source: Any  # with the names of the calls around it
    call: str = ""  # the name of the elementwise function that it is part of
    within: tuple["Node", ...] = ()  # those that it helps to substitute for, outermost first
    composite: Composite | None = None
    outputs: list[Value] = field(default_factory=list)
    position: int = 0
    follows: "Node | None" = None  # for a node with effects, the previous such
    last_product: int = -1  # the position of the last product that it has to wait for, itself included
    plan: Plan | None = None  # of a product or a convolution that stays on XLA
    candidate: Any = None  # for such a product: the call that a kernel would have got
    remark: Reason | None = None  # for its plan to carry
    name: str = field(init=False)
    params: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.name = self.composite.name if self.composite else name_of(self.eqn)
        self.params = self.eqn.params

    @property
    def is_convolving(self) -> bool:
        return bool(self.within) and self.within[-1].name == CONVOLUTION

    @property
    def reads_memory(self) -> bool:
        has_body = self.name != "jit" and any(jaxprs_in_params(self.params))
        is_opaque = bool(self.composite or has_body or self.eqn.effects)
        return (
            is_opaque
            or self.name in PRODUCTS
            or self.name in (ATTENTION, CONVOLUTION, WINDOWS, BARRIER, STATISTICS)
        )

    @property
    def only_reshapes(self) -> bool:
        return not self.composite and stacks.only_reshapes(self.eqn, self.name)

    @property
    def variable_dtypes(self) -> list[Any]:
        """Those of the inputs that are no constants."""
        return [getattr(x.aval, "dtype", None) for x in self.inputs if x.scalar is None]

    @property
    def predecessors(self) -> list["Node"]:
        return [x for x in (self.follows, *(value.producer for value in self.inputs)) if x]

    def as_composite(self, composite: Composite, inputs: Sequence[Value], outputs: Sequence[Value]) -> "Node":
        """A node for `Graph.insert`, in this one's place."""
        node = Node(
            self.eqn, [*inputs], self.scope, self.source, self.call, self.within, composite, [*outputs]
        )
        node.position, node.follows, node.last_product = self.position, self.follows, self.last_product
        return node

    def bind(self, args: Sequence[Any], **changed_params: Any) -> Sequence[Any]:
        primitive = self.eqn.primitive
        results = primitive.bind(*args, **primitive.get_bind_params(self.params | changed_params))
        return results if primitive.multiple_results else [results]

    def run(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Errors and profiles point at the user's line."""
        names = source_info_util.current_name_stack() + self.source.name_stack
        with source_info_util.user_context(self.source.traceback, name_stack=names), self.eqn.ctx.manager:
            return self.composite.run(self, arrays) if self.composite else self.bind(arrays)


class Substitute(NamedTuple):
    """What computes a node's outputs in a better way."""

    jaxpr: Any
    inputs: list[Value]

    @classmethod
    def tracing(cls, function: Callable[..., Sequence[Any]], inputs: Sequence[Value]) -> "Substitute":
        return cls(jax.make_jaxpr(function)(*(x.aval for x in inputs)), [*inputs])

    @classmethod
    def of_values(
        cls, function: Callable[[dict[Value, Any]], Sequence[Any]], inputs: Sequence[Value]
    ) -> "Substitute":
        """The function gets an array for each of these values."""
        return cls.tracing(lambda *arrays: function(dict(zip(inputs, arrays, strict=True))), inputs)


Rule = Callable[[Node], Substitute | None]
