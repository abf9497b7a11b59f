"""Turns a match into the operation: its labels, its program, and the moves between the model's arrays and its own."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.attention import (
    D_SCORE,
    FIRST_ARRAY,
    KEY_INDEX,
    KEYS,
    QUERIES,
    QUERY_INDEX,
    VALUE_WIDTH,
    WIDTH,
    Attention,
    Labels,
    Tensor,
)
from jaxgemm._core.masks import aligned
from jaxgemm._core.problem import BOOL, F32, INT32
from jaxgemm._core.program import ACCUMULATOR, Builder
from jaxgemm._core.target import LoweringContext
from jaxgemm._dispatch.plans import Plan
from jaxgemm._ir.formulas import Axis, Index, Leaf, atoms
from jaxgemm._ir.graph import Graph, depends_on
from jaxgemm._ir.nodes import Substitute, Value
from jaxgemm._ops import operation, sharding
from jaxgemm._ops.attention import Attend, attend
from jaxgemm._passes.attention.matching import Exit, MaskedRows, Match, NotFused

_PRESETS = lax.DotAlgorithmPreset
_NO_FINER_THAN_TF32 = _PRESETS.DEFAULT, _PRESETS.BF16_BF16_F32, _PRESETS.F16_F16_F32, _PRESETS.TF32_TF32_F32
Arrays = Mapping[Value, jax.Array]


class Rewrite:
    def __init__(self, match: Match, exits: Mapping[Value, Exit]) -> None:
        self.match, self.exits, self.formulas = match, exits, match.formulas
        self.product, self.aval = match.lifter.product, match.lifter.start.aval
        self._mesh_axes = self._find_mesh_axes()
        self._keeps_nan = match.masked_rows == MaskedRows.ZEROS_IF_DROPPED
        results = match.score, match.weight, match.d_product, match.d_bias
        needed = {x.result for x in exits.values()}
        count = 4 if "d_bias" in needed else 3 if needed & {"d_q", "d_k"} else 2
        formulas = [self.formulas.constant(0) if x is None else x for x in results[:count]]
        given = [match.d_score] * (count > 2)
        read = {i for x in formulas for i in self.formulas.inputs_of(x, given)} - {ACCUMULATOR, *given}  # type: ignore[arg-type]
        self._inputs = sorted(i for i in read if self.formulas.source_at(i))
        self._groups = self._find_groups()
        self._arrays = [i for i in self._inputs if self._index(i) is None]
        builder = Builder()
        new = {i: builder.input(index) for i in self._inputs if (index := self._index(i)) is not None}
        new |= {i: builder.input(number) for number, i in enumerate(self._arrays, FIRST_ARRAY)}
        new |= dict.fromkeys(given, builder.input(D_SCORE))  # type: ignore[arg-type]
        program = builder.finish(*(self.formulas.substituted(x, new, builder) for x in formulas))
        self.problems = self._problems(program, needed)  # a forward one, a backward one, or both
        forward = [x for x in self.sources if match.d_out is None or x is not match.leaf(match.d_out).value]
        gradients = [x for x, exit in exits.items() if exit.result.startswith("d_")]
        if depends_on(forward, exits) or depends_on(self.sources, gradients):
            raise NotFused("one of its operands is computed from one of its results")
        self.plans: list[Plan | None] = [None] * len(self.problems)

    # Labels.

    def _find_mesh_axes(self) -> dict[Axis, Any]:
        found = {}
        for axis, names in zip(
            self.match.lifter.lifted[self.match.lifter.start].axes, self.aval.sharding.spec, strict=False
        ):
            if names and (own := atoms([axis])):
                parts = math.prod(self.aval.sharding.mesh.shape[name] for name in jax.tree.leaves(names))
                if own[0] in self.match.keys or own[0].size % parts:
                    raise NotFused("the mesh splits its keys, or the heads that share them")
                found[own[0]] = names
        return found

    def _atoms(self, position: int | None) -> list[Axis]:
        assert position is not None
        if isinstance(source := self.formulas.source_at(position), Leaf | Index):
            return atoms(source.axes)
        return [x for x in self.match.lifter.atoms if x in self.formulas.atoms(position)]

    def _find_groups(self) -> list[list[Axis]]:
        """The atoms of each label. The queries are the longest run of those that only q has."""
        match, every = self.match, self.match.lifter.atoms
        orders = [*map(self._atoms, (match.q, *self._inputs)), *(x.atoms for x in self.exits.values())]
        runs: list[list[Axis]] = []
        for x in self._atoms(match.q):
            if x in every and x not in self._atoms(match.k) + self._atoms(match.v):
                pair = runs and (runs[-1][-1], x)
                joins = pair and all(pair in itertools.pairwise(own) for own in orders if {*pair} & {*own})
                runs[-1].append(x) if joins and not self._mesh_axes else runs.append([x])
        queries = max(runs, key=_size, default=[])
        is_counted = any(
            isinstance(self.formulas.source_at(i), Index) and self._atoms(i) == queries for i in self._inputs
        )
        if is_counted and queries and queries[0] in self._mesh_axes:
            raise NotFused("the mesh splits its queries, and its mask counts them")
        keys = [x for x in self._atoms(match.k) if x in match.keys]
        batch = (
            [x] for x in dict.fromkeys(self._atoms(match.q) + every) if x in every and x not in queries + keys
        )
        return [queries, keys, match.width, match.value_width, *batch]

    def _index(self, position: int) -> int | None:
        if not isinstance(self.formulas.source_at(position), Index):
            return None
        own = self._atoms(position)
        return (
            QUERY_INDEX if own == self._groups[QUERIES] else KEY_INDEX if own == self._groups[KEYS] else None
        )

    def _labels(self, order: Sequence[Axis], width: int | None = None, needed: Iterable[int] = ()) -> Labels:
        """In the order of these atoms, as far as kernels allow."""
        own = {
            x: label
            for label, group in enumerate(self._groups)
            if label not in (WIDTH, VALUE_WIDTH)
            for x in group
        }
        return (
            *dict.fromkeys([*(own[x] for x in order if x in own), *needed]),
            *[width] * (width is not None),
        )  # type: ignore[list-item]

    def _problems(self, program: Any, needed: set[str]) -> list[Attention]:
        match, rows = self.match, (*range(VALUE_WIDTH + 1, len(self._groups)), QUERIES)
        products = [self.product, *(x for x in match.lifter.nodes if x.name == "dot_general")]

        def given(position: int | None, dtype: Any, *how: Any) -> Tensor:
            return Tensor(self._labels(self._atoms(position), *how), dtype)

        def wanted(result: str, *how: Any) -> Tensor:
            """As the last value that reads it has it."""
            own = [(x, exit.atoms) for x, exit in self.exits.items() if exit.result == result]
            dtype = jnp.result_type(*(x.aval.dtype for x, _ in own))
            return Tensor(self._labels([axis for _, order in own for axis in order], *how), dtype)

        def dtype_of(position: int | None) -> np.dtype:
            source = self.formulas.source_at(position or 0)
            dtype = source.value.aval.dtype if isinstance(source, Leaf) else INT32
            return dtype if dtype == BOOL or jnp.issubdtype(dtype, jnp.floating) else INT32

        if like := match.lifter.saved[0] if match.lifter.saved else None if "out" in needed else match.d_out:
            out = given(like, dtype_of(like), VALUE_WIDTH, rows)
        else:
            out = (
                wanted("out", VALUE_WIDTH, rows)
                if "out" in needed
                else given(match.q, F32, VALUE_WIDTH, rows)
            )
        dtype = jnp.result_type(*map(dtype_of, (match.q, match.k, match.v)))
        is_wide = out.dtype == F32 and any(
            all(x.aval.dtype == F32 for x in own.inputs) for own in products[1:]
        )
        dtype = F32 if is_wide else dtype
        is_exact = dtype == F32 and any(_is_exact(x.params["precision"]) for x in products)
        problem = Attention(
            sizes=tuple(map(_size, self._groups)),
            q=given(match.q, dtype, WIDTH, rows),
            k=given(match.k, dtype, WIDTH, [KEYS]),
            v=given(match.v, dtype, VALUE_WIDTH, [KEYS]),
            out=out,
            program=program,
            inputs=tuple(given(i, dtype_of(i)) for i in self._arrays),
            sink=None if match.sink is None else given(match.sink, F32),
            zero_if_masked=match.masked_rows != MaskedRows.NAN,
            precision=lax.Precision.HIGHEST if is_exact else lax.Precision.DEFAULT,
        )
        widths = {"d_q": (WIDTH, rows), "d_k": (WIDTH,), "d_v": (VALUE_WIDTH,), "d_bias": ()}
        gradients = tuple((name, wanted(name, *how)) for name, how in widths.items() if name in needed)
        statistics: Any = (
            "exact" if needed & {"top", "total"} else "any" if needed - {"out"} or self._keeps_nan else ""
        )
        forward = (
            []
            if match.lifter.saved and statistics != "exact"
            else [replace(problem.forward(), statistics=statistics)]
        )
        self._whole = replace(problem, gradients=gradients)
        d_out = gradients and given(match.d_out, dtype, VALUE_WIDTH, rows)
        return forward + ([replace(problem, d_out=d_out, gradients=gradients)] if d_out else [])

    # Planning.

    def plan(self, context: LoweringContext) -> Plan | None:
        """Returns the plan that keeps it on XLA, if any."""
        for index, problem in enumerate(self.problems):
            avals = [
                self.aval.update(shape=problem.shape(labels), dtype=dtype, sharding=self._sharding(labels))
                for labels, dtype in problem.given.values()
            ]
            with self.product.eqn.ctx.manager:
                self.plans[index] = operation.plan_for(self._op(index), avals, context)
        return next((plan for plan in self.plans if plan and not plan.fused), None)

    def _op(self, index: int) -> Attend:
        assert self.product.scope.request
        return Attend(self.problems[index], self.product.scope.request, self.plans[index])

    # Running, in plain JAX around the operation.

    @property
    def sources(self) -> list[Value]:
        match = self.match
        is_backward = any(x.result.startswith("d_") for x in self.exits.values())
        sink = [] if match.sink is None else self.formulas.inputs_of(match.sink)
        parts = (
            match.q,
            match.k,
            match.v,
            *self._arrays,
            *sink,
            *match.lifter.saved,
            *[match.d_out] * is_backward,
        )
        return [*dict.fromkeys(x.value for _, x in self.formulas.of_kind(Leaf, parts))]  # type: ignore[arg-type]

    def graft(self, graph: Graph, also: Sequence[str] = ()) -> list[Value]:
        """A value for each exit, and then `also` these results as the operation gives them."""

        def results(arrays: Arrays) -> list[jax.Array]:
            found = self.run(arrays)
            return [
                *(self.restored(found, y.result, x) for x, y in self.exits.items()),
                *map(found.pop, also),
            ]

        with self.product.eqn.ctx.manager:
            return graph.graft(self.product, Substitute.of_values(results, self.sources))

    def run(self, arrays: Arrays) -> dict[str, jax.Array]:
        """All results, as the operation gives them."""
        match, found = self.match, dict[str, jax.Array]()
        positions: dict[Any, Any] = {
            "q": match.q,
            "k": match.k,
            "v": match.v,
            "sink": match.sink,
            "d_out": match.d_out,
        }
        positions |= dict(enumerate(self._arrays, FIRST_ARRAY))
        positions |= zip(("out", "top", "total"), match.lifter.saved, strict=False)

        def argument(name: Any, like: Tensor) -> jax.Array:
            return found[name] if name in found else self._array(positions[name], like, arrays)

        for index, problem in enumerate(self.problems):
            found |= attend(self._op(index), *itertools.starmap(argument, problem.given.items()))
            if self._keeps_nan and not problem.d_out:
                weights = self._array(match.weight, Tensor((*problem.rows.labels, KEYS), F32), arrays)
                is_nan = aligned(
                    (found["total"] == 0) & weights.any(-1), problem.rows.labels, problem.out.labels
                )
                found["out"] = jnp.where(is_nan, jnp.nan, found["out"])
        tensors = self._tensors()
        found |= {
            name: argument(name, tensors[name]) for name in ("out", "top", "total")[: len(match.lifter.saved)]
        }
        if any(x.result == "d_sink" for x in self.exits.values()):
            rows = tensors["top"]
            d_out, sink = argument("d_out", tensors["out"]._replace(dtype=F32)), argument("sink", rows)
            delta = aligned((d_out * found["out"]).sum(-1), tensors["out"].labels[:-1], rows.labels)
            found["d_sink"] = -jnp.exp(sink - found["top"]) / found["total"] * delta
        return found

    def restored(self, found: Mapping[str, jax.Array], result: str, x: Value) -> jax.Array:
        """In the axes of x. A row's statistic may stand beside `out`, with a width of 1."""
        array, like, axes = found[result], self._tensors()[result], self.match.lifter.lifted[x].axes
        own = self._flat(like.labels)
        is_beside = (result in ("top", "total") and x not in self.exits) or (
            self.exits.get(x, [result])[0] != result and result != "out"
        )
        sizes = [
            1 if is_beside and not {*atoms([axis])} <= {*own} else n
            for axis, n in zip(axes, x.aval.shape, strict=True)
        ]
        wanted = atoms(axis for axis, size in zip(axes, sizes, strict=True) if size > 1)
        kept = wanted if is_beside or x not in self.exits else self.exits[x].atoms
        if result == "top" and not is_beside:
            array = jnp.where(found["total"] == 0, -jnp.inf, array)
        array = self._reshaped(array, [[y] for y in own]).sum([i for i, y in enumerate(own) if y not in kept])
        array = self._spread(array, [y for y in own if y in kept], wanted)
        array = self._reshaped(
            array, [atoms([axis]) if size > 1 else [] for axis, size in zip(axes, sizes, strict=True)]
        )
        if is_beside:
            return array
        array = lax.broadcast_in_dim(array, sizes, range(len(sizes)), out_sharding=sharding.explicit(x.aval))
        return sharding.reshard(array.astype(x.aval.dtype), x.aval.sharding)

    def _tensors(self) -> dict[str, Tensor]:
        problem = self._whole
        return {
            "out": problem.out,
            **dict.fromkeys(("top", "total", "d_sink"), problem.rows),
            **dict(problem.gradients),
        }

    def _array(self, position: int, like: Tensor, arrays: Arrays) -> jax.Array:
        """The value of a formula that reads no scores."""
        source, target = self.formulas.source_at(position), self._flat(like.labels)
        if isinstance(source, Leaf | Index):
            own = self._atoms(position)
            x = jnp.asarray(arrays[source.value]) if isinstance(source, Leaf) else lax.iota(INT32, _size(own))
            x = self._spread(self._reshaped(x.astype(like.dtype), [[y] for y in own]), own, target)
            return self._reshaped(x, [self._groups[label] for label in like.labels])
        builder, inputs = Builder(), self.formulas.of_kind(Leaf | Index, self.formulas.inputs_of(position))  # type: ignore[arg-type]
        result = self.formulas.substituted(position, {i: builder.input(i) for i, _ in inputs}, builder)
        zeros = jnp.zeros(
            [_size(self._groups[label]) for label in like.labels],
            F32,
            out_sharding=self._explicit(like.labels),
        )
        dtypes = {i: x.value.aval.dtype if isinstance(x, Leaf) else INT32 for i, x in inputs}
        own_arrays = {i: self._array(i, like._replace(dtype=dtype), arrays) for i, dtype in dtypes.items()}
        return builder.finish(result).evaluate(zeros, own_arrays)[0]

    def _flat(self, labels: Labels) -> list[Axis]:
        return [x for label in labels for x in self._groups[label]]

    def _placed(self, groups: Iterable[Sequence[Axis]]) -> Any:
        spec = jax.P(*(self._mesh_axes.get(own[0]) if own else None for own in groups))
        return self.aval.sharding.update(spec=spec)

    def _sharding(self, labels: Labels) -> Any:
        return self._placed(self._groups[label] for label in labels)

    def _explicit(self, labels: Labels) -> Any:
        return sharding.explicit(self.aval) and self._sharding(labels)

    def _reshaped(self, x: jax.Array, groups: Sequence[Sequence[Axis]]) -> jax.Array:
        return lax.reshape(
            x, [*map(_size, groups)], out_sharding=sharding.explicit(self.aval) and self._placed(groups)
        )

    def _spread(self, x: jax.Array, own: Sequence[Axis], target: Sequence[Axis]) -> jax.Array:
        places = sorted(map(target.index, own))
        x, placed = x.transpose([own.index(target[i]) for i in places]), self._placed([y] for y in target)
        return lax.broadcast_in_dim(
            x, [y.size for y in target], places, out_sharding=sharding.explicit(self.aval) and placed
        )


def _size(group: Iterable[Axis]) -> int:
    return math.prod(x.size for x in group)


def _is_exact(precision: Any) -> bool:
    if isinstance(precision, lax.DotAlgorithm | _PRESETS):
        return precision not in _NO_FINER_THAN_TF32
    return lax.Precision.HIGHEST in (precision or ())
