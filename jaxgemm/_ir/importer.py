"""Reads a jaxpr as nodes, with the bodies of its plain calls in their place."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxgemm._core.target import Purpose
from jaxgemm._ir.facts import embedded_array
from jaxgemm._ir.names import (
    CONSTANTS,
    CONVOLUTION,
    ELEMENTWISE,
    IDENTITIES,
    ITERATION,
    PRODUCTS,
    RESHAPES,
    RESULT,
    RULES,
    SCOPE,
)
from jaxgemm._ir.nodes import Node, Scope, Value
from jaxgemm._jax.equations import name_of
from jaxgemm._jax.internals import open_jaxpr

# The arrays and avals of a CONSTANTS step. The key is an empty jaxpr: JAX's caches would keep others alive.
HELD: weakref.WeakKeyDictionary[Any, Sequence[tuple[Any, Any]]] = weakref.WeakKeyDictionary()
# Primitives that, with no transformation to come, only call the jaxpr in this parameter.
_CALLS = {
    **dict.fromkeys((SCOPE, ITERATION, "closed_call", "eval_jaxpr", *RULES), "call_jaxpr"),
    **dict.fromkeys(("jit", "remat2"), "jaxpr"),
}


@dataclass
class Importer:
    add: Callable[[Node], Sequence[Value]]  # takes a node, and gives the values that stand for its outputs
    constant: Callable[[Any, Any], Value]  # of an array and its aval
    mark: Callable[[Value, Scope, bool], None]  # a scope's own result, and whether of a backward pass
    purpose: Purpose
    within: tuple[Node, ...] = ()

    def read(self, jaxpr: Any, inputs: Sequence[Value], scope: Scope, caller: Any, call: str) -> list[Value]:
        """Returns the jaxpr's results."""
        jaxpr, consts = open_jaxpr(jaxpr)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {var: self.constant(x, var.aval) for var, x in zip(jaxpr.constvars, consts, strict=True)}

        def value_of(atom: Any) -> Value:
            return self.constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            args, name = [value_of(atom) for atom in eqn.invars], eqn.primitive.name
            # JAX reuses the trace of a function such as `jnp.where`, with the line of its first caller.
            traceback = caller.traceback if call and not scope.activation else eqn.source_info.traceback
            names = caller.name_stack + eqn.source_info.name_stack
            source, outputs = caller.replace(traceback=traceback, name_stack=names), list[Value]()
            if name == RESULT and self.purpose != "trace":
                self.mark(args[0], scope, eqn.params["backward"])
                outputs += args
            elif name == CONSTANTS:
                outputs += (self.constant(*pair) for pair in HELD[eqn.params["held"]])
            elif self._is_inlined(eqn, args):
                body = eqn.params[_CALLS[name]]
                inner = _within(eqn.params["scope"], scope) if name == SCOPE else scope
                title = eqn.params.get("name") or open_jaxpr(body)[0].debug_info.func_name
                if name == "jit":
                    source = source.replace(name_stack=source.name_stack.extend(f"jit({title})"))
                label = inner.activation or call or ("" if holds_products(eqn) else title)
                outputs += self.read(body, args, inner, source, label)
            else:
                node = Node(eqn, args, scope, source, call, self.within)
                node.outputs = [Value(var.aval, node) for var in eqn.outvars]
                outputs += self.add(node)
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [value_of(atom) for atom in jaxpr.outvars]

    def _is_inlined(self, eqn: JaxprEqn, args: Sequence[Value]) -> bool:
        name, params = name_of(eqn), eqn.params
        if name not in _CALLS or params.get("differentiated"):  # that checkpoint is a barrier
            return False
        if name != "jit":  # the others mean something to JAX's transformations
            return self.purpose != "trace"
        placements = (*params["in_shardings"], *params["out_shardings"])
        is_placed = any(isinstance(x, jax.sharding.Sharding) for x in placements)
        if is_placed or any((*params["in_layouts"], *params["out_layouts"])):
            return False
        if self.purpose == "defer":  # its steps would run singly. It may still dequantize, or look rows up
            return _is_elementwise(eqn) or any(x.quantized_size for x in args)
        return not embedded_array(eqn)


def holds_products(eqn: JaxprEqn, names: frozenset[str] = PRODUCTS | {CONVOLUTION}) -> bool:
    inner = (x for jaxpr in jaxprs_in_params(eqn.params) for x in jaxpr.eqns)
    return eqn.primitive.name in names or any(holds_products(x, names) for x in inner)


def _within(inner: Scope, outer: Scope) -> Scope:
    is_own = inner.request and (inner.request.backend or not outer.request)
    takes_quantized = inner.takes_quantized or outer.takes_quantized
    return replace(inner, request=inner.request if is_own else outer.request, takes_quantized=takes_quantized)


def _is_elementwise(eqn: JaxprEqn) -> bool:
    if (name := name_of(eqn)) in _CALLS:
        return all(map(_is_elementwise, open_jaxpr(eqn.params[_CALLS[name]])[0].eqns))
    return name in ELEMENTWISE or name in IDENTITIES or name in RESHAPES or name == "transpose"
