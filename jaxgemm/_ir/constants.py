"""Arrays that are known while tracing: how they reach the lowering, and how steps on them are folded."""

import weakref
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from jaxgemm._ir.importer import HELD
from jaxgemm._ir.names import CONSTANTS
from jaxgemm._ir.nodes import Value
from jaxgemm._jax import internals

_interned = weakref.WeakValueDictionary[Hashable, np.ndarray]()


def hold(arrays: Sequence[Any], avals: Sequence[Any]) -> Any:
    """The parameter of `constants_p` for these arrays, or known `Value`s."""
    held = internals.open_jaxpr(jax.make_jaxpr(lambda: [])())[0].replace(eqns=[])
    HELD[held] = tuple(zip(arrays, avals, strict=True))
    return held


def _arrays(held: Any) -> list[jax.Array]:
    return [jnp.asarray(array_of(x)) for x, _ in HELD[held]]


constants_p = core.Primitive(CONSTANTS)
constants_p.multiple_results = True
constants_p.def_impl(_arrays)
constants_p.def_abstract_eval(lambda held: [aval for _, aval in HELD[held]])
mlir.register_lowering(constants_p, mlir.lower_fun(_arrays), cacheable=False)


def embed(closed: Any, args: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The jaxpr and its arguments, with the concrete arrays among those and its constants moved into it.

    As operands of a call, nothing would tell its lowering that they never change.
    """
    pairs = list(zip([*closed.jaxpr.constvars, *closed.jaxpr.invars], [*closed.consts, *args], strict=True))
    known = {var: x for var, x in pairs if _is_concrete(x, var.aval)}
    if not known or closed.effects or not any(isinstance(x, jax.core.Tracer) for _, x in pairs):
        return closed, list(args)
    variables, arrays = zip(*(pair for pair in pairs if pair[0] not in known), strict=True)
    return core.ClosedJaxpr(_holding(closed.jaxpr, known, [], variables), []), list(arrays)


def embed_known(body: Any, values: Sequence[Value | None]) -> Any:
    """The body, which now holds these values of its first arguments and ignores what it is given for them."""
    jaxpr, consts = internals.open_jaxpr(body)
    pairs, copies = zip(jaxpr.invars, values, strict=False), dict[Value, Value]()
    known = {var: _detached(x, copies) for var, x in pairs if x and not jaxpr.effects}
    variables = [core.gensym()(var.aval) if var in known else var for var in jaxpr.invars]
    return internals.like(body, core.ClosedJaxpr(_holding(jaxpr, known, jaxpr.constvars, variables), consts))


def _detached(x: Value, copies: dict[Value, Value]) -> Value:
    """With the steps that compute it and no others. Its users lead to the body, which would never die."""
    if x not in copies and x.producer:
        node = replace(x.producer, inputs=[_detached(y, copies) for y in x.producer.inputs], within=())
        node.outputs = [replace(y, producer=node, users=[], view_of=None) for y in node.outputs]
        copies.update(zip(x.producer.outputs, node.outputs, strict=True))
        for y in node.inputs:
            y.users.append(node)
    return copies.setdefault(x, replace(x, users=[]))


def _holding(jaxpr: Any, known: dict[Any, Any], constvars: Sequence[Any], invars: Sequence[Any]) -> Any:
    held = hold(list(known.values()), [var.aval for var in known])
    first = core.new_jaxpr_eqn([], list(known), constants_p, {"held": held}, core.no_effects)
    debug_info = jaxpr.debug_info._replace(arg_names=None)
    return core.Jaxpr(constvars, invars, jaxpr.outvars, [first, *jaxpr.eqns], jaxpr.effects, debug_info)


def _is_concrete(x: Any, aval: Any) -> bool:
    if isinstance(x, jax.core.Tracer) or not isinstance(aval, jax.core.ShapedArray):
        return False
    is_here = not isinstance(x, jax.Array) or [device.platform for device in x.devices()] == ["cpu"]
    is_plain = isinstance(aval.dtype, np.dtype) and aval.sharding.mesh.empty and not aval.weak_type
    return is_here and is_plain and aval.dtype != jax.dtypes.float0


def array_of(x: Any) -> Any:
    return Folder().fold(x) if isinstance(x, Value) else x


def identity(value: Value) -> Hashable:
    """Equal for known values that take the same steps from the same array."""
    if (node := value.producer) is None:
        return value.constant if isinstance(value.constant, Value) else id(value.constant)
    return node.name, *node.params.items(), node.outputs.index(value), *map(identity, node.inputs)


def interned(x: np.ndarray) -> np.ndarray:
    """One array for all that are equal. A model's weights are folded anew for each shape of its inputs."""
    bits = x.ravel().view(np.uint8)
    found = _interned.setdefault((x.shape, x.dtype, zlib.crc32(bits.data)), x)
    return found if found is x or np.array_equal(found.ravel().view(np.uint8), bits) else x


class Folder:
    """Computes known values. It keeps those with several users, such as a stack of weights."""

    def __init__(self) -> None:
        self._shared: dict[Value, np.ndarray] = {}

    def fold(self, value: Value) -> np.ndarray:
        if value in self._shared:
            return self._shared[value]
        x = self._compute(value)
        return self._shared.setdefault(value, x) if len(value.users) > 1 else x

    def _compute(self, value: Value) -> np.ndarray:
        if (node := value.producer) is None:
            if isinstance(x := value.constant, Value):
                return self.fold(x)
            # JAX never changes an array that NumPy can see. The owner of any other may.
            return np.asarray(x) if isinstance(x, jax.Array) else np.array(x, value.aval.dtype)
        args, params = [self.fold(x) for x in node.inputs], node.params
        if node.only_reshapes:  # NumPy's moves copy nothing
            return args[0].reshape(value.aval.shape)
        if node.name == "transpose":
            return args[0].transpose(params["permutation"])
        if node.name == "slice" and not params["strides"]:
            return np.asarray(args[0][tuple(map(slice, params["start_indices"], params["limit_indices"]))])
        with jax.core.eval_context(), node.eqn.ctx.manager:
            results = [np.asarray(x) for x in node.bind(args)]
        self._shared |= dict(zip(node.outputs, results, strict=True)) if len(results) > 1 else {}
        return results[node.outputs.index(value)]
