"""A jaxpr as a list of nodes that know their inputs' makers and their outputs' users."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxgemm._primitives.gemm import gemm_p


@dataclass(eq=False)
class Value:
    aval: Any
    maker: "Node | None" = None
    constant: Any = None  # of a literal or a closed-over array
    users: list["Node"] = field(default_factory=list)  # once for each use
    is_result: bool = False

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 and not self.is_result else None


@dataclass(eq=False)
class Node:
    eqn: JaxprEqn
    position: int
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def source(self) -> Any:
        """A context in which errors and profiles point at the user's line."""
        info = self.eqn.source_info
        return source_info_util.user_context(
            info.traceback, name_stack=source_info_util.current_name_stack() + info.name_stack
        )

    def bind(self, args: Sequence[Any], **changed_params: Any) -> Sequence[Any]:
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            results = primitive.bind(*args, **primitive.get_bind_params(self.eqn.params | changed_params))
        return results if primitive.multiple_results else [results]


class Graph:
    def __init__(self, jaxpr: Any) -> None:
        self.nodes: list[Node] = []
        self.inputs = [Value(var.aval) for var in getattr(jaxpr, "jaxpr", jaxpr).invars]
        self.results = self._add(jaxpr, self.inputs)
        for value in self.results:
            value.is_result = True

    def _add(self, jaxpr: Any, inputs: list[Value]) -> list[Value]:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values.update(
            (var, Value(var.aval, constant=x)) for var, x in zip(jaxpr.constvars, consts, strict=True)
        )

        def read(atom: Any) -> Value:
            return Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            args = [read(atom) for atom in eqn.invars]
            if _wraps_one_product(eqn):
                outputs = self._add(eqn.params["jaxpr"], args)
            else:
                node = Node(eqn, len(self.nodes), args)
                outputs = node.outputs = [Value(var.aval, node) for var in eqn.outvars]
                self.nodes.append(node)
                for arg in args:
                    arg.users.append(node)
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]


def count_products(eqn: JaxprEqn) -> int:
    if eqn.primitive.name == "dot_general" or eqn.primitive is gemm_p:
        return 1
    return sum(count_products(inner) for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)


def _wraps_one_product(eqn: JaxprEqn) -> bool:
    """A `jit` such as `jnp.einsum`'s, which would hide from its product the bias that follows outside."""
    if eqn.primitive.name != "jit" or count_products(eqn) != 1:
        return False
    placed = any(
        isinstance(x, jax.sharding.Sharding) for x in eqn.params["in_shardings"] + eqn.params["out_shardings"]
    )
    directly = any(
        inner.primitive.name == "dot_general" or _wraps_one_product(inner)
        for inner in eqn.params["jaxpr"].eqns
    )
    return directly and not placed
