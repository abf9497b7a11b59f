"""A jaxpr with its calls opened up, as nodes that know their inputs' makers and their outputs' users."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxgemm._core import stacks
from jaxgemm._core.blocks import VALUE_TYPES
from jaxgemm._core.equations import name_of
from jaxgemm._core.jax_compat import nibbles_p, open_jaxpr
from jaxgemm._core.problem import BOOL
from jaxgemm._core.weights import Origin, is_tracked
from jaxgemm._fusion.translate import CAST, ELEMENTWISE, IDENTITIES, RESHAPES
from jaxgemm._planning.planner import Request
from jaxgemm._primitives.rearrange import Rearrange, rearrange_p

SCOPE, RESULT = "jaxgemm_scope", "jaxgemm_result"  # the primitives of scope.py
CONSTANTS = "jaxgemm_constants"  # of constants.py
# Its arrays and their avals. The key is an empty jaxpr: JAX's caches would keep any other parameter alive.
HELD: weakref.WeakKeyDictionary[Any, Sequence[tuple[Any, Any]]] = weakref.WeakKeyDictionary()
WINDOWS, TRIP = "jaxgemm_windows", "jaxgemm_trip"  # of decomposition.py
RAGGED_DOT, CONVOLUTION = "ragged_dot_general", "conv_general_dilated"
OWN_PRODUCTS = frozenset({"jaxgemm_gemm", "jaxgemm_grouped"})
PRODUCTS = OWN_PRODUCTS | {"dot_general", RAGGED_DOT}
MOVES = RESHAPES | {"transpose", "slice", "rev", "pad", "concatenate", "split", "stack", "unstack", "tile"}
BITCASTS = frozenset({"bitcast_convert_type", nibbles_p.name})
REDUCTIONS = {f"reduce_{name}": step for name, step in [("sum", "add"), ("or", "max"), ("and", "min")]}
REDUCTIONS |= {"reduce_max": "max", "reduce_min": "min"}
# Primitives that, with no transformation to come, only call the jaxpr in this parameter.
_CALLS = {
    **dict.fromkeys(
        (SCOPE, TRIP, "closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr"), "call_jaxpr"
    ),
    **dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr"),
}
_SPARED = "slice", "dynamic_slice", "scatter-add"  # by in_place.py and one_hot.py, which must see them
_READ_FROM_MEMORY = PRODUCTS | {CONVOLUTION, WINDOWS, "optimization_barrier"}
_KEEP_QUANTIZED = (
    IDENTITIES | RESHAPES | {CAST, "add", "sub", "mul", "div", "transpose", "slice", "dynamic_slice"}
)
_FOLDABLE = (ELEMENTWISE | IDENTITIES | MOVES | BITCASTS | REDUCTIONS.keys()) | {
    *("dynamic_slice", "gather", "iota", "rem", "shift_left", "shift_right_arithmetic"),
}
_SHORTEST_PADDED_ROW = 2048  # which grows by 3% at most
_LARGEST_FOLDED_BROADCAST, _LONGEST_FOLDED_CHAIN = 4096, 100
# With x64 on, arithmetic on Python scalars is traced in f64, however narrow the array that it then meets.
_FOLDED: dict[str, np.ufunc] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"neg": np.negative, "exp": np.exp, "log": np.log, "sqrt": np.sqrt},
}


@dataclass(frozen=True)
class Scope:
    """What may be done to a stretch of a program."""

    request: Request | None = None  # for JAX's own products. None leaves them alone
    activation: str = ""  # the stretch is one `gemm`, with the activation of this name
    x64: bool = field(default_factory=lambda: jax.enable_x64.value)
    marks_results: bool = True  # so any others are what differentiation has added for the backward pass
    takes_quantized: bool = False  # among its arguments, so the weights may not fit in memory as floats
    is_outermost: bool = False  # it is in no loop, branch or call of the program
    # For each result, as far as is known: the carried or donated argument whose memory it takes, or None.
    replaced: tuple[int | None, ...] = ()

    def within(self, outer: "Scope") -> "Scope":
        own = self.request and (self.request.backend or not outer.request)
        takes_quantized = self.takes_quantized or outer.takes_quantized
        return replace(self, request=self.request if own else outer.request, takes_quantized=takes_quantized)


class Unpacking(NamedTuple):
    """How a value comes from packed weights."""

    op: Rearrange
    source: "Value"


class Pick(NamedTuple):
    """A value has the elements of `stack[index]`, in their order."""

    stack: "Value"
    position: "Value"

    @property
    def is_constant(self) -> bool:
        return self.position.scalar is not None


@dataclass(eq=False, repr=False)  # which would print every path through the graph
class Value:
    aval: Any
    maker: "Node | None" = None
    constant: Any = None  # of a literal or a closed-over array
    scalar: Any = None  # what every element is known to be
    unpacking: Unpacking | None = None
    pick: Pick | None = None
    origin: Origin | None = None
    users: list["Node"] = field(default_factory=list)
    is_result: bool = False
    is_residual: bool = False  # it passes between a forward and a backward pass, and XLA need not write it
    kernel: "Node | None" = None  # the product whose kernel stores it
    quantized_size: int = 0  # of the quantized array that it may be an expansion of
    folded_steps: int | None = None  # between it and the arrays that are known while tracing

    def __post_init__(self) -> None:
        if getattr(self.aval, "dtype", BOOL) in VALUE_TYPES and not jax.export.is_symbolic_dim(
            self.aval.size
        ):
            self.quantized_size = self.aval.size

    @property
    def source(self) -> "Node | None":
        return self.kernel or self.maker

    @property
    def before_reshapes(self) -> "Value":
        x = self
        while x.maker and x.maker.only_reshapes:
            x = x.maker.inputs[0]
        return x

    @property
    def is_known(self) -> bool:
        return self.folded_steps is not None

    @property
    def has_odd_rows(self) -> bool:
        """Long ones that do not all start on 16 bytes."""
        shape: Any = getattr(self.aval, "shape", ())
        is_long = len(shape) > 1 and isinstance(shape[-1], int) and shape[-1] > _SHORTEST_PADDED_ROW
        return is_long and shape[-1] * self.aval.dtype.itemsize % 16 != 0

    @property
    def scatter(self) -> "Node | None":
        """The one whose result it is, if one_hot.py has made a select of that."""
        replaced = self.maker.within[-1:] if self.maker else ()
        return next((node for node in replaced if node.name == "scatter-add"), None)

    @property
    def last_product(self) -> int:
        return self.maker.last_product if self.maker else -1

    @property
    def must_be_stored(self) -> bool:
        """If not, XLA can compute it on the fly inside each user."""
        return (self.is_result and not self.is_residual) or any(user.reads_memory for user in self.users)


@dataclass(eq=False, repr=False)
class Node:
    eqn: JaxprEqn
    position: int
    inputs: list[Value]
    scope: Scope
    source: Any  # with the names of the calls around it
    call: str = ""  # the name of the elementwise function that it is part of
    within: tuple["Node", ...] = ()  # those that it helps to substitute for, outermost first
    outputs: list[Value] = field(default_factory=list)
    follows: "Node | None" = None  # for a node with effects, the previous such
    last_product: int = -1  # the position of the last product that it has to wait for, itself included

    @functools.cached_property
    def name(self) -> str:
        return name_of(self.eqn)

    @property
    def is_convolving(self) -> bool:
        return bool(self.within) and self.within[-1].name == CONVOLUTION

    @property
    def reads_memory(self) -> bool:
        has_body = self.name != "jit" and any(jaxprs_in_params(self.eqn.params))
        return self.name in _READ_FROM_MEMORY or has_body or bool(self.eqn.effects)

    @property
    def only_reshapes(self) -> bool:
        return stacks.only_reshapes(self.eqn)

    @property
    def variable_dtypes(self) -> list[Any]:
        """Those of the inputs that are no constants."""
        return [getattr(x.aval, "dtype", None) for x in self.inputs if x.scalar is None]

    def context(self) -> Any:
        """In which errors and profiles point at the user's line."""
        names = source_info_util.current_name_stack() + self.source.name_stack
        return source_info_util.user_context(self.source.traceback, name_stack=names)

    def bind(self, args: Sequence[Any], **changed_params: Any) -> Sequence[Any]:
        primitive = self.eqn.primitive
        results = primitive.bind(*args, **primitive.get_bind_params(self.eqn.params | changed_params))
        return results if primitive.multiple_results else [results]


class Substitute(NamedTuple):
    """What computes a node's outputs in a better way."""

    jaxpr: Any
    inputs: list[Value]


Substitutes = Callable[[Node], Substitute | None]


class Graph:
    def __init__(
        self,
        jaxpr: Any,
        scope: Scope,
        packed: Sequence[Rearrange | None] = (),
        *,
        eager: bool = False,
        substitute: Substitutes = lambda _: None,
        folds: bool = False,
        picks: bool = False,
    ) -> None:
        """`packed` says which inputs are packed weights. If `eager`, a `jit` with products stays whole.

        With `folds`, values that are known while tracing are marked; with `picks`, slices of a stack are.
        """
        self._folds, self._picks, self._within = folds, picks, tuple[Node, ...]()
        self._eager, self._scope, self._last_effect, self._substitute = eager, scope, None, substitute
        self.has_substitutes = False
        self._marked: list[tuple[Value, bool]] = []
        self.nodes: list[Node] = []
        self.inputs = [Value(var.aval) for var in open_jaxpr(jaxpr)[0].invars]
        for value, op in zip(self.inputs, packed, strict=False):
            value.unpacking = Unpacking(op, Value(op.packed_aval(value.aval))) if op else None
        self.results = self._add(jaxpr, self.inputs, scope, source_info_util.new_source_info(), "")

        is_backward = any(backward for _, backward in self._marked)
        for value in self.results:
            value.is_result = True
        for value in (self.inputs if is_backward else self.results) if scope.marks_results else ():
            value.is_residual = bool(value.maker) != is_backward
        for value, _ in self._marked:
            value.is_residual = False
        needed = set(self.results)
        for node in reversed(self.nodes):
            if node.eqn.effects or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                for value in node.inputs:
                    value.users.append(node)
        self.nodes = [node for node in self.nodes if node.eqn.effects or not needed.isdisjoint(node.outputs)]

    def _add(self, jaxpr: Any, inputs: list[Value], scope: Scope, caller: Any, call: str) -> list[Value]:
        jaxpr, consts = open_jaxpr(jaxpr)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {var: self._constant(x, var.aval) for var, x in zip(jaxpr.constvars, consts, strict=True)}

        def read(atom: Any) -> Value:
            return self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            args, name = [read(atom) for atom in eqn.invars], eqn.primitive.name
            # JAX reuses the trace of a function such as `jnp.where`, with the line of its first caller.
            traceback = caller.traceback if call and not scope.activation else eqn.source_info.traceback
            names = caller.name_stack + eqn.source_info.name_stack
            source = caller.replace(traceback=traceback, name_stack=names)
            if name == RESULT:
                self._marked += [(args[0], eqn.params["backward"])] * (scope is self._scope)
                outputs = args
            elif name == CONSTANTS:
                outputs = [self._constant(*pair) for pair in HELD[eqn.params["held"]]]
            elif (body := self._body(eqn, args)) is not None:
                inner = eqn.params["scope"].within(scope) if name == SCOPE else scope
                title = eqn.params.get("name") or body.debug_info.func_name
                if name == "jit":
                    source = source.replace(name_stack=source.name_stack.extend(f"jit({title})"))
                label = inner.activation or call or ("" if holds_products(eqn) else title)
                outputs = self._add(eqn.params[_CALLS[name]], args, inner, source, label)
            else:
                outputs = self._add_node(Node(eqn, len(self.nodes), args, scope, source, call, self._within))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _add_node(self, node: Node) -> list[Value]:
        node.outputs = [Value(var.aval, node) for var in node.eqn.outvars]
        if substitute := self._substitute(node):
            self.has_substitutes, self._within = True, (*node.within, node)
            outputs, self._within = self._add(*substitute, node.scope, node.source, node.call), node.within
            return outputs
        self.nodes.append(node)
        if self._folds and all(x.is_known for x in node.inputs) and _is_foldable(node):
            steps = 1 + max((x.folded_steps or 0 for x in node.inputs), default=0)
            for value in node.outputs:
                value.folded_steps = steps if steps <= _LONGEST_FOLDED_CHAIN else None
        if node.eqn.effects:
            node.follows, self._last_effect = self._last_effect, node  # type: ignore[assignment]
        earlier: list[Any] = [*node.inputs, node.follows or node]
        node.last_product = node.position if node.name in PRODUCTS else max(x.last_product for x in earlier)
        if node.name in _KEEP_QUANTIZED and not node.outputs[0].quantized_size:
            node.outputs[0].quantized_size = max(x.quantized_size for x in node.inputs)
        if origin := _embedded(node.eqn):
            node.outputs[0].origin = origin
        elif len(node.outputs) == 1 and node.inputs:
            node.outputs[0].scalar, node.outputs[0].unpacking = _fold(node), _unpacking(node)
            node.outputs[0].pick = _pick(node) if self._picks else None
        elif self._picks and node.name == "unstack" and node.eqn.params["axis"] == 0:
            for index, value in enumerate(node.outputs):
                value.pick = _fixed_pick(node.inputs[0], index) if _is_stack(node.inputs[0]) else None
        return node.outputs

    def _constant(self, x: Any, aval: Any) -> Value:
        """x may be a known value of the graph that this one's jaxpr was cut from."""
        dtype = aval.dtype if type(aval) is jax.core.ShapedArray else np.dtype(object)  # not a reference
        is_real = any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool))
        if not is_real or isinstance(x, jax.core.Tracer):
            return Value(aval, constant=x)
        is_literal = not aval.ndim and not isinstance(x, jax.Array | Value)
        scalar = _as(x, dtype) if is_literal else x.scalar if isinstance(x, Value) else None
        return Value(aval, constant=x, scalar=scalar, folded_steps=0 if self._folds else None)

    def _body(self, eqn: JaxprEqn, args: Sequence[Value]) -> Any:
        """The jaxpr to put in the equation's place, if any."""
        if (body := _called(eqn)) is None:
            return None
        if eqn.primitive.name == "jit":
            is_quantized = any(x.quantized_size for x in args) or _dequantizes(body)  # or looks rows up
            if _embedded(eqn) and not self._eager:
                return None
            if not (
                self._folds
                or _is_elementwise(eqn, _SPARED if self._picks else ())
                or is_quantized
                # For padding.py and one_hot.py to see through.
                or (self._picks and any(x.has_odd_rows or x.scatter for x in args))
                or (holds_products(eqn) and not self._eager)
            ):
                return None
        return open_jaxpr(body)[0]


def with_hindsight(
    build: Callable[[Substitutes], Graph],
    others: Substitutes,
    find: Callable[[Graph], dict[Node, Substitutes]],
) -> Graph:
    """Only a finished graph shows who reads a product. If `find` has substitutes for it, it is built anew."""
    seen, names = Counter[int](), dict[Node, tuple[int, int]]()
    wanted: dict[tuple[int, int], Substitutes] = {}

    def substitute(node: Node) -> Substitute | None:
        seen[id(node.eqn)] += 1  # layers may share their equations
        names[node] = id(node.eqn), seen[id(node.eqn)]
        return wanted.get(names[node], others)(node)

    graph = build(substitute)
    wanted |= {names[node]: own for node, own in find(graph).items()}
    seen.clear()
    return build(substitute) if wanted else graph


def _called(eqn: JaxprEqn) -> Any:
    """The jaxpr, if the equation does nothing but call one."""
    name, params = name_of(eqn), eqn.params
    if name not in _CALLS or params.get("differentiated"):  # that checkpoint is a barrier
        return None
    if name == "jit":
        placements = (*params["in_shardings"], *params["out_shardings"])
        is_placed = any(isinstance(x, jax.sharding.Sharding) for x in placements)
        if is_placed or any((*params["in_layouts"], *params["out_layouts"])):
            return None
    return params[_CALLS[name]]


def _is_foldable(node: Node) -> bool:
    """Not a large broadcast, which kernels do for nothing."""
    is_plain = node.name in _FOLDABLE and all(isinstance(x.aval.dtype, np.dtype) for x in node.outputs)
    spreads = node.name == "broadcast_in_dim" and not node.only_reshapes
    return is_plain and not (spreads and node.outputs[0].aval.size > _LARGEST_FOLDED_BROADCAST)


def holds_products(eqn: JaxprEqn) -> bool:
    inner = (x for jaxpr in jaxprs_in_params(eqn.params) for x in jaxpr.eqns)
    return eqn.primitive.name in (*PRODUCTS, CONVOLUTION) or any(map(holds_products, inner))


def _dequantizes(jaxpr: Any) -> bool:
    return any(
        eqn.primitive.name in BITCASTS and eqn.invars[0].aval.dtype == np.uint8 for eqn in jaxpr.eqns
    ) or any(_dequantizes(x) for eqn in jaxpr.eqns for x in jaxprs_in_params(eqn.params))


def _is_elementwise(eqn: JaxprEqn, besides: Sequence[str]) -> bool:
    if (name := name_of(eqn)) in _CALLS:
        return all(_is_elementwise(x, besides) for x in open_jaxpr(eqn.params[_CALLS[name]])[0].eqns)
    return name in ELEMENTWISE or name in IDENTITIES or name in RESHAPES or name in ("transpose", *besides)


def _embedded(eqn: JaxprEqn) -> Origin | None:
    """The prepacked array that this equation is, as `Packed` embeds it."""
    if eqn.primitive.name != "jit" or eqn.invars or len(eqn.outvars) != 1:
        return None
    body, consts = open_jaxpr(eqn.params["jaxpr"])
    return Origin(consts[0]) if list(body.outvars) == list(body.constvars) and is_tracked(consts[0]) else None


def _as(scalar: Any, dtype: np.dtype) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(scalar).astype(dtype)[()]


def _fold(node: Node) -> Any:
    scalars, dtype = [x.scalar for x in node.inputs], getattr(node.outputs[0].aval, "dtype", np.dtype(object))
    if any(x is None for x in scalars):
        return None
    if node.name in IDENTITIES or node.name in RESHAPES or node.name == "reshard":
        return scalars[0]
    if node.name == CAST and jnp.issubdtype(dtype, jnp.floating):
        return _as(scalars[0], dtype)
    with np.errstate(all="ignore"):
        return _FOLDED[node.name](*scalars) if node.name in _FOLDED and dtype == np.float64 else None


def _is_stack(x: Value) -> bool:
    """Not one that XLA would have to compute in full for the sake of one slice."""
    x = x.before_reshapes
    is_stored = x.maker is None or x.maker.reads_memory
    return (
        is_stored and not x.aval.sharding.mesh.explicit_axes and not jax.export.is_symbolic_dim(x.aval.size)
    )


def _fixed_pick(stack: Value, index: int) -> Pick:
    position = np.int32(index)
    return Pick(stack, Value(jax.typeof(position), constant=position, scalar=position))


def _pick(node: Node) -> Pick | None:
    x = node.inputs[0]
    if node.only_reshapes:
        return x.pick
    if node.name not in ("slice", "dynamic_slice") or node.outputs[0].aval.shape != (1, *x.aval.shape[1:]):
        return None
    if not x.aval.size or not _is_stack(x):
        return None
    if node.name == "slice":
        return _fixed_pick(x, node.eqn.params["start_indices"][0])
    return Pick(x, node.inputs[1])


def _unpacking(node: Node) -> Unpacking | None:
    """Follows packed weights through the steps that need no unpacking, such as the transpose in `x @ w.T`."""
    x, params = node.inputs[0], node.eqn.params
    if node.eqn.primitive is rearrange_p:
        op = params["op"]
        return Unpacking(replace(op, origin=op.origin or x.origin), x) if op.inverse else None
    if x.unpacking is None:
        return None
    op, rank = x.unpacking.op, x.aval.ndim
    if node.name == "transpose" and tuple(params["permutation"]) == (*range(rank - 2), rank - 1, rank - 2):
        return x.unpacking._replace(op=replace(op, k_first=not op.k_first))
    is_copy = node.name in (*IDENTITIES, CAST) and node.outputs[0].aval == x.aval
    return x.unpacking if is_copy else None
