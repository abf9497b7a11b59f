"""Turns a match into one operation for the forward pass, one for the backward pass, or both."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.attention import D_SCORE, FIRST_ARRAY, KEYS, VALUE_WIDTH, WIDTH, Attention, Tensor
from jaxgemm._core.masks import aligned
from jaxgemm._core.problem import BOOL, F32, FLOAT_TYPES, INT32
from jaxgemm._core.program import ACCUMULATOR, Builder, Program
from jaxgemm._core.reasons import Cause
from jaxgemm._dispatch.plans import Plan
from jaxgemm._ir.axes import ONE, atoms
from jaxgemm._ir.formulas import Leaf
from jaxgemm._ir.graph import Graph, depends_on, steps_before
from jaxgemm._ir.nodes import Node, Substitute, Value
from jaxgemm._ir.reading import CODES
from jaxgemm._ops import operation, sharding
from jaxgemm._ops.attention import Attend, attend
from jaxgemm._passes.attention.exits import Exit, NotFused, find_exits
from jaxgemm._passes.attention.labelling import Arrays, Labelling
from jaxgemm._passes.attention.matching import MaskedRows, Match, matches

SAVED = "out", "top", "total"  # what a backward pass reads of the forward one
_PRESETS = lax.DotAlgorithmPreset
_NO_FINER_THAN_TF32 = _PRESETS.DEFAULT, _PRESETS.BF16_BF16_F32, _PRESETS.F16_F16_F32, _PRESETS.TF32_TF32_F32


def rewrites(
    graph: Graph,
    ignored: Collection[Value] = (),
    *,
    planner: Callable[[Attend], Plan] | None = None,
    is_wanted: Callable[[Node], bool] = lambda product: True,
) -> Iterator["Rewrite"]:
    """Those that a kernel would run. Other products get a remark. `ignored` results need not be given."""
    found = [x for x in matches(graph) if is_wanted(x.lifter.product)]
    operands = {x.value for match in found for x in match.formulas.sources if isinstance(x, Leaf)}
    for match in found:
        try:
            if exits := find_exits(match, operands, ignored):
                yield Rewrite(match, exits).planned(graph, planner)
        except NotFused as why:
            match.lifter.product.remark = Cause.UNFUSED_ATTENTION(why)


class Rewrite:
    def __init__(self, match: Match, exits: Mapping[Value, Exit]) -> None:
        self.match, self.exits, self.formulas, self.product = (
            match,
            exits,
            match.formulas,
            match.lifter.product,
        )
        self.needed = {x.result for x in exits.values()}
        # The formula of each argument that no operation here gives.
        self._given: dict[Any, Any] = {"q": match.q, "k": match.k, "v": match.v}
        self._given |= zip(SAVED, match.lifter.saved, strict=False)
        self._given |= {} if match.sink is None else {"sink": match.sink}
        program = self._program()
        gradients = [x for x, exit in exits.items() if exit.result.startswith("d_")]
        reads_itself = depends_on(self.sources, exits)
        self._given |= {"d_out": match.d_out} if gradients else {}
        if reads_itself or depends_on(self.sources, gradients):
            raise NotFused("one of its operands is computed from one of its results")
        self._whole = self._problem(program)
        assert self.product.scope.request
        self.ops = [Attend(x, self.product.scope.request) for x in self._passes()]

    def _program(self) -> Program:
        """It also settles the labels, and adds the program's arrays to the arguments."""
        match, formulas, builder = self.match, self.formulas, Builder()
        terms = [x.terms for x in self.exits.values() if x.terms][:1]
        slopes = (
            [match.d_product or formulas.constant(0), *terms] if terms or self.needed & {"d_q", "d_k"} else []
        )
        results, given = (
            [match.score, match.weight, *slopes],
            [match.d_score] if slopes and match.d_score else [],
        )
        inputs = sorted({i for x in results for i in formulas.inputs_of(x, given)} - {ACCUMULATOR})
        self.labelling = Labelling(match, inputs, (x.atoms for x in self.exits.values()))
        indices = {i: index for i in inputs if (index := self.labelling.index(i)) is not None}
        arrays = dict(enumerate((i for i in inputs if i not in indices), FIRST_ARRAY))
        self._given |= arrays
        numbers = indices | {i: number for number, i in arrays.items()} | dict.fromkeys(given, D_SCORE)
        new = {i: builder.input(number) for i, number in numbers.items()}
        return builder.finish(*(formulas.substituted(x, new, builder) for x in results))

    def _problem(self, program: Program) -> Attention:
        match, rows = self.match, self.labelling.rows
        products = [self.product, *(x for x in match.lifter.nodes if x.name == "dot_general")]
        like = self._given.get("out") or (None if "out" in self.needed else match.d_out)
        out = self._tensor(like, *rows, VALUE_WIDTH) if like else self._wanted("out", *rows, VALUE_WIDTH)
        is_wide = out.dtype == F32 and any({y.aval.dtype for y in x.inputs} == {F32} for x in products[1:])
        like_qkv = [self._tensor(self._given[x], WIDTH).dtype for x in "qkv"]
        floats = [x for x in like_qkv if x not in CODES] or [out.dtype]
        dtype = F32 if is_wide else np.dtype(jnp.result_type(*floats))
        is_exact = dtype == F32 and any(_is_exact(x.params["precision"]) for x in products)
        labels = {"d_q": (*rows, WIDTH), "d_k": (KEYS, WIDTH), "d_v": (KEYS, VALUE_WIDTH), "d_bias": ()}
        q, k, v = (self._tensor(self._given[x], *labels[f"d_{x}"]) for x in "qkv")
        q, k, v = (
            q._replace(dtype=dtype),
            *(x if x.dtype in CODES else x._replace(dtype=dtype) for x in (k, v)),
        )
        d_out = self._given.get("d_out")
        return Attention(
            sizes=self.labelling.sizes,
            q=q,
            k=k,
            v=v,
            out=out,
            program=program,
            inputs=tuple(self._tensor(x) for name, x in self._given.items() if isinstance(name, int)),
            sink=None if match.sink is None else self._tensor(match.sink)._replace(dtype=F32),
            zero_if_masked=match.masked_rows != MaskedRows.NAN,
            precision=lax.Precision.HIGHEST if is_exact else lax.Precision.DEFAULT,
            d_out=self._tensor(d_out, *rows, VALUE_WIDTH)._replace(dtype=dtype) if d_out else None,
            gradients=tuple((x, self._wanted(x, *own)) for x, own in labels.items() if x in self.needed),
        )

    def _tensor(self, position: int, *needed: int) -> Tensor:
        dtype = getattr(self.formulas.source_at(position), "dtype", INT32)
        is_kept = dtype in (BOOL, *FLOAT_TYPES) or (dtype in CODES and bool({WIDTH, VALUE_WIDTH} & {*needed}))
        return Tensor(
            self.labelling.labels(self.labelling.atoms(position), needed),
            dtype if is_kept else F32 if jnp.issubdtype(dtype, jnp.floating) else INT32,
        )

    def _wanted(self, result: str, *needed: int) -> Tensor:
        """As the last value that reads it has it."""
        own = {x: exit.atoms for x, exit in self.exits.items() if exit.result == result}
        dtype = np.dtype(jnp.result_type(*(x.aval.dtype for x in own))) if own else F32
        return Tensor(
            self.labelling.labels([axis for order in own.values() for axis in order], needed), dtype
        )

    def _passes(self) -> Iterator[Attention]:
        if self.needed & {"top", "total"}:
            yield replace(self._whole.forward(), statistics="exact")
        elif not self.match.lifter.saved:
            needs_totals = self.needed != {"out"} or self.match.masked_rows == MaskedRows.ZEROS_IF_DROPPED
            yield replace(self._whole.forward(), statistics="any" if needs_totals else "")
        if self._whole.gradients:
            yield self._whole

    def planned(self, graph: Graph, planner: Callable[[Attend], Plan] | None = None) -> "Rewrite":
        for index, op in enumerate(self.ops):
            with self.product.eqn.ctx.manager:
                avals = [*map(self.labelling.aval_of, op.problem.given.values())]
                plan = planner(op) if planner else operation.plan_for(op, avals, graph.context)
            if not plan.fused:
                raise NotFused(plan.reason)
            self.ops[index] = replace(op, planned=plan)
        return self

    # Running, in plain JAX around the operation.

    @property
    def sources(self) -> list[Value]:
        parts = (i for x in self._given.values() for i in self.formulas.inputs_of(x))
        return [*dict.fromkeys(x.value for _, x in self.formulas.of_kind(Leaf, parts))]

    def graft(self, graph: Graph, also: Sequence[str] = ()) -> list[Value]:
        """A value for each exit, and then `also` these results as the operation gives them."""

        def results(arrays: Arrays) -> list[jax.Array]:
            found = self.run(arrays)
            return [*(self.restored(found, x) for x in self.exits), *map(found.pop, also)]

        with self.product.eqn.ctx.manager:
            return graph.graft(self.product, Substitute.of_values(results, self.sources))

    def run(self, arrays: Arrays) -> dict[str, jax.Array]:
        """All results, as the operation gives them."""
        found, array, out, rows = (
            dict[str, jax.Array](),
            self.labelling.array,
            self._whole.out,
            self._whole.rows,
        )

        def argument(name: Any, like: Tensor) -> jax.Array:
            return found[name] if name in found else array(self._given[name], like, arrays)

        for op in self.ops:
            found |= attend(op, *(argument(*x) for x in op.problem.given.items()))
            if self.match.masked_rows == MaskedRows.ZEROS_IF_DROPPED and not op.problem.d_out:
                is_weighted = array(self.match.weight, Tensor((*rows.labels, KEYS), F32), arrays).any(-1)
                is_nan = aligned((found["total"] == 0) & is_weighted, rows.labels, out.labels)
                found["out"] = jnp.where(is_nan, jnp.nan, found["out"])
        if self.match.lifter.saved:
            found |= {name: argument(name, self._like(name)) for name in SAVED}
        if "d_sink" in self.needed:
            delta = (argument("d_out", out._replace(dtype=F32)) * found["out"]).sum(-1)
            share = jnp.exp(argument("sink", rows) - found["top"]) / found["total"]
            found["d_sink"] = -share * aligned(delta, out.labels[:-1], rows.labels)
        return found

    def restored(self, found: Mapping[str, jax.Array], x: Value, exit: Exit | None = None) -> jax.Array:
        """That exit, or any other value that equals one."""
        result, kept, _ = exit or self.exits[x]
        array = jnp.where(found["total"] == 0, -jnp.inf, found["top"]) if result == "top" else found[result]
        array = self.labelling.restored(
            array, self._like(result).labels, kept, self.match.lifter.lifted[x].axes
        )
        array = lax.broadcast_in_dim(
            array, x.aval.shape, range(array.ndim), out_sharding=sharding.explicit(x.aval)
        )
        return sharding.reshard(array.astype(x.aval.dtype), x.aval.sharding)

    # For a backward pass that is elsewhere.

    @property
    def is_only_forward(self) -> bool:
        return self.needed == {"out"} and not self.match.lifter.saved

    def saving(self) -> "Rewrite":
        """As a forward pass with statistics, which is planned again where it is lowered."""
        self.ops = [Attend(self._whole.forward(), self.ops[0].request)]
        return self

    @property
    def outputs(self) -> list[Value]:
        """All values that equal `out`, in program order."""
        lifted = self.match.lifter.lifted
        position = next(lifted[x].position for x, exit in self.exits.items() if exit.result == "out")
        return [x for x, own in lifted.items() if own.position == position]

    def steps_before(self, ends: Sequence[Value]) -> tuple[list[Node], list[Value]]:
        """As they were written, from the sources on. Those sources, and any others that the steps read."""
        sources = self.sources
        steps, others = steps_before(ends, lambda x: x not in sources)
        return steps, [*dict.fromkeys(sources + others)]

    def as_output(self, saved: Mapping[str, jax.Array], x: Value) -> jax.Array:
        return self.restored(saved, x, Exit("out", atoms(self.match.lifter.lifted[x].axes)))

    def beside_output(self, saved: Mapping[str, jax.Array]) -> list[jax.Array]:
        """What a marker holds: the first of the outputs, and statistics that broadcast against it."""
        axes, rows = self.match.lifter.lifted[self.outputs[0]].axes, self._whole.rows.labels
        narrow = [ONE if self.match.lifter.reader.is_wide([x]) else x for x in axes]
        statistics = (self.labelling.restored(saved[x], rows, atoms(narrow), narrow) for x in SAVED[1:])
        return [self.as_output(saved, self.outputs[0]), *statistics]

    def _like(self, result: str) -> Tensor:
        return {"out": self._whole.out, **dict(self._whole.gradients)}.get(result, self._whole.rows)


def _is_exact(precision: Any) -> bool:
    if isinstance(precision, lax.DotAlgorithm | _PRESETS):
        return precision not in _NO_FINER_THAN_TF32
    return lax.Precision.HIGHEST in (precision or ())
