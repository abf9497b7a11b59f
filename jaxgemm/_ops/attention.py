"""The operation for attention and its gradients, and the marker that hands the one's results to the other.

Neither has a derivative of its own. JAX always differentiates attention as the model wrote it, and
`_passes/attention/` recognises the outcome.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgemm._core.attention import (
    FIRST_ARRAY,
    KEY_INDEX,
    KEYS,
    QUERIES,
    QUERY_INDEX,
    VALUE_WIDTH,
    WIDTH,
    Attention,
    Tensor,
)
from jaxgemm._core.backend import launch_once
from jaxgemm._core.blocks import Shape
from jaxgemm._core.masks import aligned
from jaxgemm._core.problem import INT32
from jaxgemm._core.program import Builder
from jaxgemm._core.stacks import take
from jaxgemm._core.target import Target
from jaxgemm._dispatch import planner, registry
from jaxgemm._dispatch.plans import Plan, Request
from jaxgemm._ops import operation, primitives, sharding
from jaxgemm._ops.labels import Labels, Sizes, insert_label, without
from jaxgemm._ops.operation import Launcher

_MOST_BIAS_TERMS = 1 << 28  # that are stored at once

attention_p = primitives.define("attention")


@dataclass(frozen=True)
class Attend(operation.Operation):
    problem: Attention
    request: Request
    planned: Plan | None = None

    def __repr__(self) -> str:
        return self.problem.summary

    @property
    def operand_labels(self) -> Sequence[Labels]:
        return [x.labels for x in self.problem.given.values()]

    @property
    def result_labels(self) -> Labels:
        return self.problem.rows.labels

    def labels_of(self, result: int) -> Labels:
        return [*self.problem.wanted.values()][result].labels

    def sizes(self, avals: Sequence[Any]) -> Sizes:
        return dict(enumerate(self.problem.sizes))

    def split_units(self) -> Mapping[int, int]:
        return dict.fromkeys((WIDTH, VALUE_WIDTH), sharding.WHOLE)

    def may_be_uneven(self, label: int) -> bool:
        return all(label in x.labels for x in self.problem.wanted.values())

    def names(self) -> Iterator[str]:
        return (x if isinstance(x, str) else "an input" for x in (*self.problem.given, *self.problem.wanted))

    def _split_indices(self, split: sharding.Split) -> dict[int, int]:
        """The program's indices that no longer start at 0, each with its label."""
        pairs = (QUERY_INDEX, QUERIES), (KEY_INDEX, KEYS)
        return {
            index: label
            for index, label in pairs
            if label in split.axes and index in self.problem.program.inputs
        }

    def on_shard(self, split: sharding.Split) -> "Attend":
        """It reads those indices from further arrays. With a part of the keys, results await a merge."""
        problem, indices, builder = self.problem, self._split_indices(split), Builder()
        problem = replace(problem, sizes=tuple(itertools.starmap(split.shard_size, enumerate(problem.sizes))))
        if indices:
            count = FIRST_ARRAY + len(problem.inputs)
            numbers = dict(zip(indices, itertools.count(count)))
            results = builder.copy(problem.program, [builder.input(numbers.get(i, i)) for i in range(count)])
            inputs = (*problem.inputs, *(Tensor((label,), INT32) for label in indices.values()))
            problem = replace(problem, program=builder.finish(*results), inputs=inputs)
        if KEYS in split.axes and not problem.d_out:
            problem = replace(problem, sink=None, zero_if_masked=True, statistics=problem.statistics or "any")
        return replace(self, problem=problem)

    def run_on_shards(
        self, split: sharding.Split, target: Target, launch: Launcher, operands: Sequence[Any]
    ) -> Sequence[jax.Array]:
        op, given = self.on_shard(split), self.problem.named([*map(take, operands)])
        sizes, labels = op.problem.sizes, self._split_indices(split).values()
        indices = [lax.axis_index(split.axes[x]) * sizes[x] + lax.iota(INT32, sizes[x]) for x in labels]
        arrays = [x for name, x in given.items() if name in op.problem.given]
        found = dict(zip(op.problem.wanted, launch(op, [*arrays, *indices]), strict=True))
        if KEYS in split.axes and not self.problem.d_out:
            found = self._merged(found, given, split.axes[KEYS])
            return [found[name] for name in self.problem.wanted]
        summed = (
            tuple(y for i, axes in split.axes.items() if i not in x.labels for y in axes)
            for x in self.problem.wanted.values()
        )
        return [lax.psum(x, axes) if axes else x for x, axes in zip(found.values(), summed, strict=True)]

    def _merged(
        self, part: Mapping[str, jax.Array], given: Mapping[Any, jax.Array], axes: Any
    ) -> dict[str, jax.Array]:
        problem, rows = self.problem, self.problem.rows.labels
        sinks = [aligned(given["sink"], x.labels, rows) for x in [problem.sink] if x]
        top = functools.reduce(jnp.maximum, sinks, lax.pmax(part["top"], axes))
        share = part["total"] * jnp.exp(part["top"] - top)
        total = sum((jnp.exp(x - top) for x in sinks), lax.psum(share, axes))
        share /= jnp.where(total == 0, 1, total) if problem.zero_if_masked else total
        out = (part["out"] * aligned(share, rows, problem.out.labels)).astype(problem.out.dtype)
        return {"out": lax.psum(out, axes), "top": top, "total": total}

    def result_types(self, avals: Sequence[Any]) -> list[tuple[Shape, np.dtype]]:
        return [(x.shape, x.dtype) for x in self.problem.results]

    def plan(self, avals: Sequence[Any], target: Target, **conditions: bool) -> Plan:
        plan = planner.plan(self._one_step()[0], self.request, target, **conditions)
        is_fused = plan.backend != registry.XLA or plan.config is not None
        return replace(plan, fused=is_fused, product=self.problem.summary, _flops=self.problem.flops)

    def run(self, plan: Plan, target: Target, *operands: jax.Array) -> Sequence[jax.Array]:
        backend, (problem, label) = registry.open_backend(plan.backend, target), self._one_step()
        if label is None:
            return launch_once(backend, problem, plan.config, *operands)
        return _along(
            label, self.problem, lambda *x: launch_once(backend, problem, plan.config, *x), operands
        )

    def _one_step(self) -> tuple[Attention, int | None]:
        """A kernel stores every term of a bias's gradient. So it takes the heads that share one by turns."""
        problem, bias = self.problem, self.problem.wanted.get("d_bias")
        shared = [i for i in without(problem.batch, bias.labels) if problem.sizes[i] > 1] if bias else []
        if not shared or problem.scores <= _MOST_BIAS_TERMS:
            return problem, None
        label = max(shared, key=problem.sizes.__getitem__)
        return replace(problem, sizes=(*problem.sizes[:label], 1, *problem.sizes[label + 1 :])), label


def _along(label: int, problem: Attention, launch: Any, operands: Sequence[jax.Array]) -> list[jax.Array]:
    def step(index: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        given = zip(operands, problem.given.values(), strict=True)
        own = (
            lax.dynamic_slice_in_dim(x, index, 1, y.labels.index(label)) if label in y.labels else x
            for x, y in given
        )
        return [
            lax.dynamic_update_slice_in_dim(total, x, index, y.labels.index(label))
            if label in y.labels
            else total + x
            for total, x, y in zip(totals, launch(*own), wanted, strict=True)
        ]

    wanted = problem.wanted.values()
    zeros = [jnp.zeros(problem.shape(x.labels), x.dtype if label in x.labels else "float32") for x in wanted]
    totals = lax.fori_loop(0, problem.sizes[label], step, zeros)
    return [total.astype(x.dtype) for total, x in zip(totals, wanted, strict=True)]


def attend(op: Attend, *operands: Any) -> dict[str, jax.Array]:
    return dict(zip(op.problem.wanted, operation.bind(attention_p, op, *operands), strict=True))


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, op: Attend) -> tuple[Any, list[int]]:
    """Of a forward pass. The queries have every label."""
    problem, label = op.problem, len(op.problem.sizes)
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    arrays[0] = jnp.broadcast_to(arrays[0], (size, *arrays[0].shape)) if axes[0] is None else arrays[0]
    tensors = {
        name: Tensor(insert_label(x.labels, None if axis is None and name != "q" else 0, label), x.dtype)
        for (name, x), axis in zip(problem.given.items(), axes, strict=True)
    }
    inputs = tuple(tensors.pop(name) for name in [*tensors] if isinstance(name, int))
    out = problem.out._replace(labels=(label, *problem.out.labels))
    batched = replace(problem, sizes=(*problem.sizes, size), inputs=inputs, out=out, **tensors)  # type: ignore[arg-type]
    results = attend(Attend(batched, op.request), *arrays)
    return [*results.values()], [x.labels.index(label) for x in batched.wanted.values()]


batching.primitive_batchers[attention_p] = _batch

# `keeping(x, out, *saved)` is x. It says that the attention which gives `out` has been run, and that `saved`
# are its result and its statistics, which broadcast against it. They stay with x's tangent and cotangent.
keeping_p = Primitive("jaxgemm_keeping")
keeping_p.def_impl(lambda x, *_: x)
keeping_p.def_abstract_eval(lambda x, *_: x)
mlir.register_lowering(keeping_p, lambda ctx, x, *_: [x])


def _keeping_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    tangent = tangents[0] if operation.is_zero(tangents[0]) else keeping_p.bind(tangents[0], *primals[1:])
    return keeping_p.bind(*primals), tangent


def _keeping_transpose(cotangent: Any, _: Any, *others: Any) -> list[Any]:
    return [
        None if operation.is_zero(cotangent) else keeping_p.bind(cotangent, *others),
        *(None for _ in others),
    ]


def _keeping_batch(operands: Sequence[Any], axes: Sequence[int | None]) -> tuple[Any, int | None]:
    """If only some of the others are mapped, it is dropped, and XLA runs the steps."""
    (x, *others), mapped = operands, [axis for axis in axes[1:] if axis is not None]
    if not mapped:
        return keeping_p.bind(*operands), axes[0]
    if len(mapped) < len(others):
        return x, axes[0]
    moved = [jnp.moveaxis(y, axis, 0) for y, axis in zip(others, mapped, strict=True)]
    return (keeping_p.bind(moved[0], *moved), 0) if x is others[0] else (keeping_p.bind(x, *moved), axes[0])


ad.primitive_jvps[keeping_p] = _keeping_jvp
ad.primitive_transposes[keeping_p] = _keeping_transpose
batching.primitive_batchers[keeping_p] = _keeping_batch
