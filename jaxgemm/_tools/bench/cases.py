"""A case is one piece of work: its operands, jaxgemm's way to do it, the peers' ways, and the truth."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from jaxgemm._core.layout import Layout, round_up
from jaxgemm._core.problem import Addition, Problem, Rearrangement
from jaxgemm._core.target import find_target
from jaxgemm._dispatch.planner import plan
from jaxgemm._dispatch.plans import Plan, Request
from jaxgemm._tools.accuracy import Error, RandomArray, compare, sample, tolerance
from jaxgemm._tools.bench.shapes import Shape
from jaxgemm._tools.timing import Call, Timer


class Bound(NamedTuple):
    """A contender with its operands in place."""

    call: Call
    result: Callable[[], Any] | None  # computes it; None for a yardstick that does other work


Library = Callable[..., Bound]  # a contender outside JAX: takes the operands


def bind_jax(function: Callable[..., Any], inputs: Sequence[Any], donated: Sequence[int] = ()) -> Bound:
    """The last results take the places of the `donated` arguments in the next call."""
    own = [jax.tree.map(jnp.copy, x) if i in donated else x for i, x in enumerate(inputs)]

    def call() -> Any:
        output = function(*own)
        for back, i in enumerate(reversed(donated), 1):
            own[i] = output[-back]
        first = output
        while isinstance(first, tuple):
            first = first[0]
        first.block_until_ready()  # one program makes them all
        return output

    return Bound(call, call)


@dataclass(frozen=True, kw_only=True)
class Case:
    group: str  # the cases that share a table and a geometric mean
    name: str
    operands: tuple[RandomArray, ...]
    output: RandomArray
    ours: Callable[..., Any]
    xla: Callable[..., Any] | None
    check: Callable[[Sequence[Any], Any], Error]  # of a result, given the operands
    tolerance: float
    flops: int = 0  # 0 for work that only moves bytes
    libraries: Mapping[str, Library] = field(default_factory=dict)  # one named "jaxgemm" is timed for `ours`
    timer: Timer | None = None
    extra_bytes: Callable[[], int] | None = None
    move: tuple[Problem, str | None] | None = None  # the work and its backend, where it is not a product
    prepare: Callable[..., Sequence[Any]] = lambda *operands: operands  # untimed, for `ours` alone
    prepare_peers: Callable[..., Sequence[Any]] = lambda *operands: operands  # for `xla` and `peers`
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # other ways to write it in JAX
    is_whole_job: bool = False  # its gigabytes stay on the device, and scratch memory is shown
    donated: tuple[int, ...] = ()  # arguments, which its last results replace
    traffic: int = 0  # the bytes that it must read, if those and not its flops are the measure of its work
    copies: int = 1  # of the operands after the first, which calls take in turn so that no cache holds them

    def abstract_arguments(self, is_ours: bool = True) -> Sequence[Any]:
        prepare = self.prepare if is_ours else self.prepare_peers
        return jax.eval_shape(prepare, *(operand.abstract for operand in self.operands))

    def plans(self) -> Sequence[Plan]:
        if self.move:  # `explain` lists only products
            return [plan(self.move[0], Request.parse(self.move[1]), find_target())]
        return jaxgemm.explain(self.ours, *self.abstract_arguments())

    @property
    def nbytes(self) -> int:
        return self.traffic or sum(array.nbytes for array in (*self.operands, self.output))


def _gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class Epilogue(NamedTuple):
    activation: str
    in_float64: Callable[[np.ndarray], np.ndarray]
    full_c: bool = False  # otherwise c is a bias
    beta: float = 1.0


EPILOGUES = {
    "bias+gelu": Epilogue("gelu", _gelu),
    "bias+silu": Epilogue("silu", lambda x: x / (1 + np.exp(-x))),
    "relu(ab+0.5C)": Epilogue("relu", lambda x: np.maximum(x, 0), full_c=True, beta=0.5),
}


def product(
    group: str,
    shape: Shape,
    dtype: str,
    *,
    transposes: str = "NN",
    epilogue: str | None = None,
    precision: str | None = None,
    libraries: Mapping[str, Library] | None = None,
    prepacked: bool = False,
    samples: int = 128,
    **options: Any,
) -> Case:
    """`jaxgemm.gemm` with `options`, against `jax.numpy`. Checks `samples` rows by as many columns."""
    m, n, k, _ = shape
    batch = (shape.batch,) if shape.batch > 1 else ()
    transpose_a, transpose_b = (letter == "T" for letter in transposes)
    tail = EPILOGUES[epilogue] if epilogue else None
    operands = [
        RandomArray((*batch, *((k, m) if transpose_a else (m, k))), dtype),
        # Scaled so that sums are near 1, where a wrong bias or activation shows.
        RandomArray((*batch, *((n, k) if transpose_b else (k, n))), dtype, k**-0.5),
    ]
    if tail:
        operands.append(RandomArray((m, n) if tail.full_c else (n,), dtype))
        options |= {"beta": tail.beta, "activation": tail.activation}

    def upright(a: Any, b: Any) -> tuple[Any, Any]:
        return a.swapaxes(-1, -2) if transpose_a else a, b.swapaxes(-1, -2) if transpose_b else b

    def xla(a: jax.Array, b: jax.Array, c: jax.Array | None = None) -> jax.Array:
        ab = jnp.matmul(*upright(a, b), precision=precision)
        if tail is None or c is None:
            return ab
        return getattr(jax.nn, tail.activation)(ab + (c if tail.beta == 1 else tail.beta * c))

    def check(inputs: Sequence[np.ndarray], result: np.ndarray) -> Error:
        matrices = [sample(shape.batch, 4)] if batch else []
        rows, cols = sample(m, samples), sample(n, samples)
        a, b = upright(*inputs[:2])
        a, b = a[np.ix_(*matrices, rows)], b.swapaxes(-1, -2)[np.ix_(*matrices, cols)].swapaxes(-1, -2)
        expected = a.astype(np.float64) @ b.astype(np.float64)
        if tail:
            c = np.broadcast_to(inputs[2], (m, n))[np.ix_(rows, cols)]
            expected = tail.in_float64(expected + tail.beta * c.astype(np.float64))
        return compare(result[np.ix_(*matrices, rows, cols)], expected)

    def prepare(a: jax.Array, b: Any, *c: jax.Array) -> Sequence[Any]:
        if prepacked:
            b = jaxgemm.prepack(b, transpose=transpose_b, backend=options.get("backend"))
        return a, b, *c

    f16_accumulation = options.get("acc_dtype") is not None
    details = [str(shape), dtype, transposes != "NN" and transposes, epilogue, precision]
    details += [f16_accumulation and "f16 accumulation", prepacked and "prepacked"]
    return Case(
        group=group,
        name=" ".join(detail for detail in details if detail),
        operands=tuple(operands),
        output=RandomArray((*batch, m, n), dtype),
        ours=functools.partial(
            jaxgemm.gemm, transpose_a=transpose_a, transpose_b=transpose_b, precision=precision, **options
        ),
        xla=xla,
        check=check,
        tolerance=tolerance(dtype, k, exact_f32=precision == "highest", f16_accumulation=f16_accumulation),
        flops=shape.flops,
        libraries=libraries or {},
        prepare=prepare,
    )


def residual_layer(group: str, shape: Shape, dtype: str, backend: str | None) -> Case:
    """Its yardsticks are our product with no epilogue, and a kernel that only reads the residual."""
    plain, residual = product(group, shape, dtype, backend=backend), RandomArray(shape[:2], dtype)

    def layer(x: jax.Array, w: jax.Array, bias: jax.Array, residual: jax.Array) -> jax.Array:
        return jax.nn.gelu(x @ w + bias + residual)

    def check(inputs: Sequence[np.ndarray], result: np.ndarray) -> Error:
        rows, cols = sample(shape.m), sample(shape.n)
        x, w, bias, residual = (x.astype(np.float64) for x in inputs)
        expected = _gelu(x[rows] @ w[:, cols] + bias[cols] + residual[np.ix_(rows, cols)])
        return compare(result[np.ix_(rows, cols)], expected)

    def without_epilogue(x: jax.Array, w: jax.Array, *_: jax.Array) -> Bound:
        multiply = jax.jit(plain.ours)
        return Bound(lambda: multiply(x, w).block_until_ready(), None)

    def read(*operands: jax.Array) -> Bound:
        row_sums = jax.jit(functools.partial(jnp.sum, axis=1))
        return Bound(lambda: row_sums(operands[-1]).block_until_ready(), None)

    return replace(
        plain,
        operands=(*plain.operands, RandomArray((shape.n,), dtype), residual),
        ours=jaxgemm.accelerate(layer, backend=backend),
        xla=layer,
        check=check,
        libraries={"plain": without_epilogue, "read": read},
        copies=8,  # or the kernel that only reads would find a small residual in the cache
    )


def mlp(group: str, tokens: int, width: int, hidden: int, dtype: str, backend: str | None) -> Case:
    """The value and all five gradients of `gelu(x @ w1 + b1) @ w2 + b2`."""

    def step(forward: Callable[..., jax.Array], *inputs: jax.Array) -> tuple[jax.Array, ...]:
        y, backward = jax.vjp(forward, *inputs[:-1])
        return y, *backward(inputs[-1])

    def ours(x: jax.Array, w1: jax.Array, b1: jax.Array, w2: jax.Array, b2: jax.Array) -> jax.Array:
        h = jaxgemm.gemm(x, w1, b1, activation="gelu", backend=backend)
        return jaxgemm.gemm(h, w2, b2, backend=backend)

    def xla(x: jax.Array, w1: jax.Array, b1: jax.Array, w2: jax.Array, b2: jax.Array) -> jax.Array:
        return jax.nn.gelu(x @ w1 + b1) @ w2 + b2

    def check(inputs: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> Error:
        x, w1, b1, w2, b2, dy = (array.astype(np.float64) for array in inputs)

        def hidden_layer(rows: Any, units: Any) -> tuple[np.ndarray, np.ndarray]:
            z = x[rows] @ w1[:, units] + b1[units]
            slope = (_gelu(z + 1e-6) - _gelu(z - 1e-6)) / 2e-6
            return _gelu(z), dy[rows] @ w2[units].T * slope

        rows, units = sample(tokens), sample(hidden)
        h_rows, dz_rows = hidden_layer(rows, slice(None))
        h_units, dz_units = hidden_layer(slice(None), units)
        y, dx, dw1, db1, dw2, db2 = results
        errors = [
            compare(y[rows], h_rows @ w2 + b2),
            compare(dx[rows], dz_rows @ w1.T),
            compare(dw1[:, units], x.T @ dz_units),
            compare(db1[units], dz_units.sum(0)),
            compare(dw2[units], h_units.T @ dy),
            compare(db2, dy.sum(0)),
        ]
        return Error(*map(float, np.max(errors, axis=0)))

    activations = RandomArray((tokens, width), dtype)
    return Case(
        group=group,
        name=f"{tokens}x{width}x{hidden} {dtype}",
        operands=(
            activations,
            RandomArray((width, hidden), dtype, width**-0.5),
            RandomArray((hidden,), dtype),
            RandomArray((hidden, width), dtype, hidden**-0.5),
            RandomArray((width,), dtype),
            activations,
        ),
        output=activations,
        ours=functools.partial(step, ours),
        xla=functools.partial(step, xla),
        check=check,
        tolerance=2 * tolerance(dtype, max(tokens, hidden)),  # two products in a row
        flops=6 * Shape(tokens, hidden, width).flops,
    )


def addition(group: str, rows: int, cols: int, dtype: str, backend: str | None) -> Case:
    def check(inputs: Sequence[np.ndarray], result: np.ndarray) -> Error:
        where = np.ix_(sample(rows, 512), sample(cols, 512))
        a, b = (array[where].astype(np.float64) for array in inputs)
        return compare(result[where], a + 0.5 * b)

    matrix = RandomArray((rows, cols), dtype)
    return Case(
        group=group,
        name=f"{rows}x{cols} {dtype}",
        operands=(matrix, matrix),
        output=matrix,
        ours=functools.partial(jaxgemm.matrix_add, beta=0.5, backend=backend),
        xla=lambda a, b: a + 0.5 * b,
        check=check,
        tolerance=tolerance(dtype, 1, exact_f32=True),
        libraries={"copy": _copy(3 * matrix.nbytes)},
        move=(Addition(size=rows * cols, dtype=np.dtype(dtype)), backend),
    )


def transposition(group: str, rows: int, cols: int, dtype: str, backend: str | None, *, runs: bool) -> Case:
    """`transpose`, or with `runs` `transpose_1xw`, which moves runs of 16 bytes. They must divide a row."""
    width = 16 // np.dtype(dtype).itemsize if runs else 1
    bits, layout = np.dtype(f"u{np.dtype(dtype).itemsize}"), Layout(width, 1) if runs else None

    def check(inputs: Sequence[np.ndarray], result: np.ndarray) -> Error:
        i, j = np.ix_(sample(rows, 512), sample(cols, 512))
        return compare(result[j // width, i * width + j % width], inputs[0][i, j])

    matrix = RandomArray((rows, cols), dtype)
    return Case(
        group=group,
        name=f"{rows}x{cols} {dtype}",
        operands=(matrix,),
        output=matrix,
        ours=functools.partial(jaxgemm.transpose_1xw if runs else jaxgemm.transpose, backend=backend),
        xla=(lambda x: x.reshape(rows, -1, width).swapaxes(0, 1).reshape(-1, rows * width))
        if runs
        else jnp.transpose,
        check=check,
        tolerance=0.0,
        libraries={"copy": _copy(2 * matrix.nbytes)},
        move=(Rearrangement(batch=1, rows=rows, cols=cols, dtype=bits, layout=layout, k_first=runs), backend),
    )


def packing(group: str, function: str, operand: RandomArray, backend: str, **layout: Any) -> Case:
    """The function of that name, against the one in `jaxgemm.reference`."""
    reference = functools.partial(getattr(jaxgemm.reference, function), **layout)
    rows, cols = operand.shape
    bits = np.dtype(f"u{np.dtype(operand.dtype).itemsize}")
    return Case(
        group=group,
        name=" ".join([function, str(operand.dtype), *(f"{name}={value}" for name, value in layout.items())]),
        operands=(operand,),
        output=operand,
        ours=functools.partial(getattr(jaxgemm, function), backend=backend, **layout),
        xla=None,
        check=lambda inputs, result: compare(result, np.asarray(reference(inputs[0]))),
        tolerance=0.0,
        move=(Rearrangement(batch=1, rows=rows, cols=cols, dtype=bits, layout=Layout(4, 4)), backend),
    )


_invert = jax.jit(jnp.invert)


def _copy(traffic: int) -> Library:
    """The memory's own speed: a kernel that reads and writes `traffic` bytes in all, in order."""

    def bind(*_: jax.Array) -> Bound:
        words = RandomArray((round_up(traffic, 128) // 8,), "uint32").make(0)  # XLA vectorises no odd size
        return Bound(lambda: _invert(words).block_until_ready(), None)

    return bind
