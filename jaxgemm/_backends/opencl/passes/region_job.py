"""Turns the steps of a region into one OpenCL job. It builds and runs nothing."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgemm._backends.opencl.backend import IN_REGION, OpenCLBackend, launch_p, schedule
from jaxgemm._backends.opencl.choice import defaults
from jaxgemm._backends.opencl.codegen.attention import Strided, attention_launches
from jaxgemm._backends.opencl.codegen.job import Constant
from jaxgemm._backends.opencl.passes.attention import attend_p
from jaxgemm._backends.opencl.passes.placement import LONGEST_FOLD, POOLS, is_cast_to_bytes, is_step
from jaxgemm._backends.opencl.region.arrays import Array
from jaxgemm._backends.opencl.region.builder import DTYPES, JobBuilder
from jaxgemm._backends.opencl.region.expressions import ZERO, Expression, constant, make
from jaxgemm._backends.opencl.region.loops import IDENTITIES as NEUTRAL
from jaxgemm._core.attention import Attention, Labels
from jaxgemm._core.problem import Product
from jaxgemm._core.program import COMPARISONS
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._core.target import Target
from jaxgemm._dispatch import records
from jaxgemm._dispatch.plans import Plan
from jaxgemm._ir import constants
from jaxgemm._ir.facts import Tracked
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import IDENTITIES, MOVES, REDUCTIONS, WINDOWS
from jaxgemm._ir.nodes import Node, Scope, Substitute, Value
from jaxgemm._ir.translate import Term, Translator
from jaxgemm._ops.matmul_rules import gemm_p

_READERS = {launch_p.name, attend_p.name, WINDOWS, *POOLS}  # of arrays in memory
_DEEPEST, _MOST_BUFFERS, _MOST_PARTS = 64, 12, 200  # of one kernel's formula


class RegionJob:
    def __init__(self, jaxpr: Any, opencl: OpenCLBackend) -> None:
        self.opencl, self.builder = opencl, JobBuilder(opencl.runtime.description)
        self.graph = graph = Graph(jaxpr, Scope(marks_results=False), tracked=Tracked.KNOWN_ARRAYS).rewrite(
            _opened
        )
        self.changes: dict[int, dict[str, Any]] = {}  # to the products' plans, by their ids
        self.known: dict[Hashable, Value] = {}  # what the job's constants stand for
        # A reshape is left undone for as long as can be, since a product may take the array as it is.
        self._arrays = {x: self.builder.input(x.aval.shape, x.aval.dtype) for x in graph.inputs}
        shared = _shared_values(graph)
        for node in graph.nodes:
            if not node.outputs[0].is_known:
                for value, x in zip(node.outputs, self._step(node), strict=True):
                    self._arrays[value] = (
                        self.builder.stored(x) if value in shared or _is_large(x.element) else x
                    )
        self.job = self.builder.finish([self._unshaped(x) for x in graph.results])

    def fill(self, folder: constants.Folder) -> None:
        """Gives the job its constants' arrays."""
        filled = {
            name: x._replace(array=constants.interned(folder.fold(self.known[x.array])))
            for name, x in self.job.constants.items()
        }
        self.job = replace(self.job, constants=filled)

    def _unshaped(self, value: Value) -> Array:
        if value in self._arrays:
            return self._arrays[value]
        if value.scalar is not None and value.aval.dtype in DTYPES:
            return Array(constant(value.scalar), value.aval.shape, value.aval.dtype)
        return self._constant(value)

    def _constant(self, value: Value) -> Array:
        return self.builder.constant(Constant(self._key(value)), value.aval.shape, value.aval.dtype)

    def _read(self, value: Value) -> Array:
        return self.builder.reshape(self._unshaped(value), value.aval.shape)

    def _key(self, value: Value) -> Hashable:
        self.known.setdefault(key := constants.identity(value), value)
        return key

    def _step(self, node: Node) -> Sequence[Array]:
        if node.eqn.primitive is launch_p:
            return self._launch(node)
        if node.eqn.primitive is attend_p:
            return [self._attend(node, **node.params)]
        if node.only_reshapes or node.name in IDENTITIES:
            return [self._unshaped(node.inputs[0])]
        if node.name not in MOVES and not is_step(node.eqn):
            raise UnsupportedError(f"a region has no {node.name} of {node.outputs[0].aval.dtype}")
        out, params = node.outputs[0].aval, node.params
        if node.name in MOVES:
            return self._move(node, [self._read(x) for x in node.inputs])
        if node.name == WINDOWS:
            x, rank = self.builder.dense(self._read(node.inputs[0])), len(params["sizes"])
            sides = [(1, *params[name], 1) for name in ("sizes", "strides", "dilation")]
            x = _padded(x, [(0, 0), *params["padding"], (0, 0)], ZERO).windows(*sides)
            order = *range(rank + 1), *range(rank + 2, 2 * rank + 4), rank + 1
            return [self.builder.reshape(x.transpose(order), out.shape)]
        if node.name in POOLS:
            step, x = POOLS[node.name], self.builder.stored(self._read(node.inputs[0]))
            sides = [params[name] for name in ("window_dimensions", "window_strides", "window_dilation")]
            x = _padded(x, params["padding"], constant(NEUTRAL[step])).windows(*sides)
            return [self._reduce(x, step, range(out.ndim, 2 * out.ndim))]
        if node.name in REDUCTIONS:
            return [self._reduce(self._read(node.inputs[0]), REDUCTIONS[node.name], params["axes"])]
        args = [self._read(x).element if x.scalar is None else constant(x.scalar) for x in node.inputs]
        if is_cast_to_bytes(node.eqn):  # as XLA's, it saturates and turns NaN into 0
            within = make("min", (make("max", (args[0], constant(-128))), constant(127)))
            return [
                self.builder.stored(
                    Array(make("select", (make("eq", (within, within)), within, ZERO)), out.shape, out.dtype)
                )
            ]
        return [Array(_elementwise(node.eqn, args), out.shape, out.dtype)]

    def _reduce(self, x: Array, step: str, axes: Sequence[int]) -> Array:
        is_long = math.prod(x.shape[axis] for axis in axes) > LONGEST_FOLD
        for stage in [[axis] for axis in sorted(axes, reverse=True)] if is_long else [axes]:
            x = self.builder.reduce(x, step, stage)
        return replace(x, element=_rounded(x.element, x.dtype))

    def _move(self, node: Node, args: Sequence[Array]) -> Sequence[Array]:
        x, params, shape = args[0], node.params, node.outputs[0].aval.shape
        axes = range(len(x.shape))
        match node.name:
            case "broadcast_in_dim":
                return [x.broadcast(shape, params["broadcast_dimensions"])]
            case "transpose" | "reshape":
                return [x.transpose(params.get("permutation") or params.get("dimensions") or axes)]
            case "slice":
                part = x.slice(params["start_indices"], params["strides"] or [1] * len(shape), shape)
                return [self.builder.layer(part) if shape == (1, *x.shape[1:]) else part]
            case "rev":
                steps = [-1 if axis in params["dimensions"] else 1 for axis in axes]
                return [
                    x.slice(
                        [(size - 1) * (step < 0) for size, step in zip(shape, steps, strict=True)],
                        steps,
                        shape,
                    )
                ]
            case "split" | "unstack":
                sizes = [*map(int, params.get("sizes") or [1] * x.shape[params["axis"]])]
                starts = itertools.accumulate(sizes, initial=0)
                return [
                    x.pad(params["axis"], -start, size, ZERO)
                    for start, size in zip(starts, sizes, strict=False)
                ]
            case "tile":
                pairs = tuple(itertools.chain(*zip(params["reps"], x.shape, strict=True)))
                return [x.broadcast(pairs, range(1, len(pairs), 2))]
            case "pad":
                for axis, (*_, gap) in enumerate(params["padding_config"]):
                    x = self._spread(x, axis, int(gap) + 1, args[1].element) if gap else x
                return [_padded(x, [ends[:2] for ends in params["padding_config"]], args[1].element)]
        axis = params["dimension" if node.name == "concatenate" else "axis"]
        if node.name == "stack":
            args = [self.builder.reshape(x, (*shape[:axis], 1, *shape[axis + 1 :])) for x in args]
        return [Array.joined(args, axis)]

    def _spread(self, x: Array, axis: int, gap: int, fill: Expression) -> Array:
        """Puts the elements `gap` apart."""
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        x = self.builder.reshape(x, (*before, size, 1, *after)).pad(axis + 1, 0, gap, fill)
        return self.builder.reshape(x, (*before, size * gap, *after)).pad(axis, 0, (size - 1) * gap + 1, fill)

    def _launch(self, node: Node) -> Sequence[Array]:
        problem, config, device = node.params["problem"], node.params["config"], self.builder.device
        plan: Plan = next(x.params["op"].planned for x in node.within if x.eqn.primitive is gemm_p)
        (a, b, *others), written = node.inputs, problem
        is_fixed = problem.a.layout or problem.b.layout or problem.keeps_layout or plan._request.config
        if not (is_fixed or problem.is_quantized or problem.grouped == "k"):
            layout = defaults.resident_layout(problem, device) if b.is_known else None
            problem = self._on_patches(problem, a, b) or problem.stored_as(b=layout)
            problem = replace(problem, b=replace(problem.b, origin=None)) if problem != written else problem
        if problem != written:
            tuned = records.lookup(problem, lambda _: self.opencl, self.opencl.name)
            config = tuned[1] if tuned else self.opencl.default_config(problem)
        kernel, layout = self.opencl.choose(problem, config).kernel, problem.b.layout
        self.changes[id(plan)] = {
            "kernel": kernel,
            "config": config,
            "_problem": problem,
            "product": problem.summary,
        }

        job, place = schedule(problem, config, device), problem.a.patches and self._arrays[a].place
        if layout == written.b.layout:
            rhs = self._buffer(b)
        elif b.is_known:
            packed = Constant(self._key(b), layout, not written.b.k_major)
            rhs = self.builder.buffer_of(self.builder.constant(packed, problem.b_shape, problem.dtype))
        else:  # the launch packs it first
            rhs, job = self._buffer(b), schedule(problem.stored_as(b=written.b.storage), config, device)
        buffers = [place.buffer if place else self._buffer(a), rhs, *map(self._buffer, others)]
        return self.builder.run(job, buffers, [(x.shape, x.dtype) for x in problem.results])

    def _attend(self, node: Node, problem: Attention, fresh: Sequence[int]) -> Array:
        def strided(x: Array, labels: Labels, has_width: bool = True) -> Strided:
            at = x.place.at if x.place else None
            if (
                not at
                or any(step < 0 for _, step in at.terms)
                or (has_width and at.stride(len(labels) - 1) != 1)
            ):
                x = self.builder.dense(x)
            buffer, dtype, at = x.element.detail
            steps = {labels[axis]: step for axis, step in at.terms}
            size = dtype.itemsize * (1 + sum((x.shape[axis] - 1) * step for axis, step in at.terms))
            if buffer in self.builder.inputs and 2 * size <= self.builder.sizes[buffer]:  # one of a stack
                return Strided(self.builder.window(buffer, at.offset * dtype.itemsize, size), 0, steps)
            return Strided(buffer, at.offset, steps)

        given, like = [*map(self._read, node.inputs)], [x.labels for x in problem.given.values()]
        out, count = self.builder.empty(node.outputs[0].aval.shape, problem.out.dtype), len(like)
        arrays = [
            *map(strided, given[:3], like),
            *(strided(given[count + i], like[1 + i]) if rows else Strided() for i, rows in enumerate(fresh)),
            strided(out, problem.out.labels),
            *(strided(*x, has_width=False) for x in zip(given[3:], like[3:], strict=False)),
        ]
        starts = self.builder.buffer_of(given[-1]) if any(fresh) else None

        def scratch(floats: int) -> str:
            return self.builder.buffer_of(self.builder.empty((floats,), np.dtype(np.float32)))

        self.builder.launches += attention_launches(
            problem, arrays, fresh, starts, self.builder.device, scratch
        )
        return out

    def _on_patches(self, problem: Product, a: Value, b: Value) -> Product | None:
        """They need a packed b. Weights are packed anyway, and windows would grow if they were copied."""
        lhs = self._arrays.get(a)
        if not (problem.a.k_major and lhs and lhs.place) or lhs.buffer or problem.grouped:
            return None
        patches = lhs.as_patches(problem.k)
        grows = lhs.size * lhs.dtype.itemsize > self.builder.sizes[lhs.place.buffer]
        pays = patches and (grows or (b.is_known and patches.run > 1))
        return defaults.on_patches(problem, patches, self.builder.device) if patches and pays else None

    def _buffer(self, value: Value) -> str:
        if value.is_known:
            return self.builder.buffer_of(self._constant(value))
        return self.builder.buffer_of(self._arrays[value])


def _opened(node: Node) -> Substitute | None:
    if node.eqn.primitive is gemm_p:
        op = node.params["op"]
        return Substitute.tracing(functools.partial(op.run, op.planned, Target(IN_REGION)), node.inputs)
    return None


def _is_large(x: Expression) -> bool:
    """A value read at several places is computed for each, so a formula can double with every step."""
    return x.depth > _DEEPEST or len(x.buffers) > _MOST_BUFFERS or sum(1 for _ in x.walk()) > _MOST_PARTS


def _shared_values(graph: Graph) -> set[Value]:
    """Those that several kernels would compute, and those that must match their own maximum to the bit."""
    readers: dict[Value, set[Any]] = {x: {x} for x in graph.results}
    shared, compared = set[Value](), set[Value]()
    for node in reversed(graph.nodes):
        is_move = node.name in MOVES or node.name in IDENTITIES or node.name == WINDOWS
        own = set().union(*(readers.get(x, ()) for x in node.outputs))
        if not is_move and (len(own) > 1 or node.outputs[0] in shared):
            shared.update(node.outputs)
            own = {node}
        is_compared = not compared.isdisjoint(node.outputs)
        if node.name in COMPARISONS or (is_move and is_compared):
            compared.update(node.inputs)
        if is_compared and node.name in REDUCTIONS and node.name != "reduce_sum":
            shared.update(node.inputs)
        for x in node.inputs:
            found = readers.setdefault(x, set())
            found.update(itertools.islice({(node, x)} if node.name in _READERS else own, 2))
    return shared


def _padded(x: Array, padding: Sequence[Sequence[int]], fill: Expression) -> Array:
    for axis, (low, high) in enumerate(padding):
        x = x.pad(axis, int(low), int(low + x.shape[axis] + high), fill) if low or high else x
    return x


def _elementwise(eqn: Any, args: Sequence[Expression]) -> Expression:
    """Booleans come and go as 0 and 1."""
    translator = Translator()
    term = translator.step(eqn, [Term(translator.input(index)) for index in range(len(args))])
    program, values = translator.finish(translator.as_float(term.position)), [ZERO]
    for step in program.steps[1:]:
        if step.op in ("input", "constant"):
            values.append(args[step.input] if step.op == "input" else constant(step.value))
        else:
            values.append(make(step.op, tuple(values[arg] for arg in step.args)))
    return _rounded(values[program.results[0]], term.owed)


def _rounded(x: Expression, dtype: np.dtype | None) -> Expression:
    return make(f"round_to_{dtype}", (x,)) if dtype is not None and dtype.itemsize == 2 else x
