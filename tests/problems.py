"""Problems as backends get them: written out, or drawn at random."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

from jaxgemm._backends.hopper.backend import HopperBackend
from jaxgemm._backends.hopper.config import GemmConfig
from jaxgemm._backends.hopper.other_cards import open_backend
from jaxgemm._backends.opencl.backend import OpenCLBackend
from jaxgemm._backends.opencl.codegen.gemm import sum_type
from jaxgemm._core.blocks import E4M3, E5M2, INT4, INT8
from jaxgemm._core.formats import AFFINE, TABLES, ZERO_POINT, Scaled
from jaxgemm._core.layout import Layout, round_up
from jaxgemm._core.problem import (
    BF16,
    BOOL,
    F16,
    F32,
    HALF_TYPES,
    INT32,
    Addition,
    Input,
    Major,
    Operand,
    Product,
    Rearrangement,
    Scales,
)
from jaxgemm._core.program import Builder
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.names import ELEMENTWISE
from jaxgemm._ir.nodes import Scope
from jaxgemm._ir.translate import Term, Translator

HAS_HOPPER_KERNELS = jax.__version_info__[:3] >= (0, 11, 2)
needs_kernels = pytest.mark.skipif(
    not HAS_HOPPER_KERNELS, reason="the Hopper kernels need JAX 0.11.2 or later"
)
needs_regions = pytest.mark.skipif(jax.default_backend() != "cpu", reason="regions need JAX to be on a CPU")
TYPES = {"bf16": BF16, "f16": F16, "tf32": F32, "f32": F32}


def on_hopper():
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0" and HAS_HOPPER_KERNELS


def hopper(cores=2):
    """The real card or else the interpreter. With few cores, small problems take several waves."""
    return open_backend("NVIDIA H100", cores, interpret=not on_hopper())


def program_of(function, inputs=0):
    """Of `function(accumulator, *inputs)`, which returns one array or several."""
    jaxpr = jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((), F32)] * (1 + inputs))
    graph, builder = Graph(jaxpr, Scope(marks_results=False)), Translator()
    terms = dict(zip(graph.inputs, map(Term, [0, *map(builder.input, range(inputs))]), strict=True))
    for node in graph.nodes:
        args = [terms[x] if x.scalar is None else Term(builder.constant(x.scalar)) for x in node.inputs]
        terms[node.outputs[0]] = builder.step(node.eqn, args) if node.name in ELEMENTWISE else args[0]
    return builder.finish(*(terms[x].position for x in graph.results))


def product(m, n, k, kind="bf16", transposes="nn", activation=None, c=None, **fields):
    """`activation(alpha * a @ b + beta * c)`. c is a shape; `alpha_batch` and `beta_batch` bring those in."""
    dtype, pop = np.dtype(TYPES.get(kind, kind)), fields.pop
    alpha, beta, saved = pop("alpha_batch", None), pop("beta_batch", None), pop("preactivation_dtype", None)
    c_dtype, a_layout, b_layout = pop("c_dtype", dtype), pop("a_layout", None), pop("b_layout", None)
    scalar_dtype = np.promote_types(F32, dtype if dtype != BF16 else F32)
    inputs = {
        "c": c and Input(c, c_dtype),
        "alpha": None if alpha is None else Input((*alpha, 1, 1), scalar_dtype),
        "beta": None if beta is None or c is None else Input((*beta, 1, 1), scalar_dtype),
    }
    present = [name for name, x in inputs.items() if x]

    def epilogue(z, *arrays):
        x = dict(zip(present, arrays, strict=True))
        z = z * x["alpha"] if "alpha" in x else z
        z = z + (x["beta"] * x["c"] if "beta" in x else x["c"]) if "c" in x else z
        y = getattr(jax.nn, activation)(z) if activation else z
        return y if saved is None else (y, z)

    return Product(
        m=m,
        n=n,
        k=k,
        a=Operand(dtype, a_layout or (Major.MN if transposes[0] == "t" else Major.K), pop("a_batch", ())),
        b=Operand(dtype, b_layout or (Major.K if transposes[1] == "t" else Major.MN), pop("b_batch", ())),
        result_dtypes=(pop("out_dtype", dtype), *([] if saved is None else [saved])),
        program=program_of(epilogue, len(present)),
        inputs=tuple(inputs[name] for name in present),
        precision=jax.lax.Precision.HIGHEST if str(kind) == "f32" else jax.lax.Precision.DEFAULT,
        **fields,
    )


def _gelu_slope(z):
    return jax.grad(jax.nn.gelu)(z)


# Each with a letter for each input: f for any float array, b for a mask.
EPILOGUES = {
    "none": (lambda z: z, ""),
    "relu": (jax.nn.relu, ""),
    "addend": (lambda z, c: z + c, "f"),
    "addend, gelu": (lambda z, c: jax.nn.gelu(z + c), "f"),
    "saved for the backward pass": (lambda z, c: (jax.nn.silu(z + c), z + c), "f"),
    "scale, bias, residual": (lambda z, scale, bias, c: jax.nn.relu(z * scale + bias + c), "fff"),
    "batch norm": (
        lambda z, mean, spread, gain: (z - mean) * jax.lax.rsqrt(spread * spread + 1) * gain,
        "fff",
    ),
    "mask": (lambda z, mask, fill: jnp.where(mask != 0, jnp.tanh(z), fill), "bf"),
    "gate": (lambda z, gate: jax.nn.silu(gate) * z, "f"),
    "backward": (lambda z, saved: z * _gelu_slope(saved), "f"),
    "roundings": (lambda z, c: (z.astype(BF16).astype(F32) + c.astype(F16).astype(F32), z, z * c), "f"),
}


def with_epilogue(problem, name, inputs, result_dtypes):
    """`result_dtypes` may offer more types than there are results."""
    program = program_of(EPILOGUES[name][0], len(inputs))
    dtypes = tuple(result_dtypes[: len(program.results)])
    return replace(problem, program=program, inputs=tuple(inputs), result_dtypes=dtypes)


def draw_size(draw, largest):
    """Uniform in its logarithm, and mostly ragged."""
    size = round(
        math.exp(
            draw.uniform(0, math.log(largest))
            if draw.random() < 0.4
            else draw.uniform(0.6, 1) * math.log(largest)
        )
    )
    multiple = draw.choice([1, 1, 1, 1, 8, 8, 64])
    return size if size < multiple else size // multiple * multiple


def draw_product(draw, largest):
    batch = draw.choice([(), (), (), (3,), (2, 3)])
    m, n, k = (draw_size(draw, largest // (2 if batch else 1)) for _ in "mnk")

    def shared():
        return tuple(draw.choice([1, size]) for size in batch)

    kind, transposes = draw.choice(list(TYPES)), draw.choice(["nn", "nt", "tn", "tt"])
    names = list(EPILOGUES)
    if largest > 2048 and draw.random() < 0.1:  # as logits are: whole tiles of rows by an odd vocabulary
        m, n, k, transposes = draw.choice([1024, 2048, 3072]), 2048 + n // 4, draw.choice([64, 256]), "nt"
        names = ["none", "relu"]
    elif largest > 2048 and draw.random() < 0.1:  # as in generation: a few rows by large, aligned weights
        m, n, k = draw.randint(1, 64), *(8 * draw.randint(64, 600) for _ in "nk")
        batch, kind, transposes = (), draw.choice(["bf16", "f16"]), draw.choice(["nn", "nt"])
    batches = dict(zip(draw.sample(["a_batch", "b_batch"], 2), (batch, shared()), strict=True))
    problem, name = product(m, n, k, kind, transposes, batch=batch, **batches), draw.choice(names)
    dtypes = [problem.dtype] * 3 + [F32, F16, BF16]
    inputs = [
        Input(
            (*shared(), draw.choice([1, m]), draw.choice([1, n, n])),
            BOOL if x == "b" else draw.choice(dtypes),
        )
        for x in EPILOGUES[name][1]
    ]
    problem = with_epilogue(problem, name, inputs, draw.choices(dtypes, k=3))
    if inputs and inputs[-1].dtype != BOOL and draw.random() < 0.3:
        result = draw.randrange(len(problem.result_dtypes))
        spent = Input(problem.out_shape, problem.result_dtypes[result], overwritten_by=result)
        return replace(problem, inputs=(*inputs[:-1], spent))
    return problem


def quantized(problem, b, a=None):
    """A side is `(dtype,)`, or `(dtype, lines, k)` with a block, then perhaps more fields of `Scales`."""

    def operand(x, lines, dtype, *block):
        if not block:
            return replace(x, dtype=np.dtype(dtype))
        scale_dtype, *offset = block[2:] or (F32,)
        sides = min(block[0] or lines, lines), min(block[1] or problem.k, problem.k)
        scales = Scales(scale_dtype, *sides, *offset)
        return replace(x, dtype=np.dtype(dtype), scales=scales)

    a = operand(problem.a, problem.m, *a) if a else problem.a
    return replace(problem, a=a, b=operand(problem.b, problem.n, *b))


QUANTIZED = {
    "int4 in groups, with offsets": quantized(
        product(3, 19, 160, "bf16", "nt", "relu", (1, 19)), (INT4, 1, 64, F16, AFFINE)
    ),
    "int4 with zero points": quantized(product(3, 19, 256, "bf16", "nt"), (INT4, 1, 128, F32, ZERO_POINT)),
    "a table": quantized(product(3, 19, 128, "bf16", "nt"), (INT4, 1, 64, F32, Scaled("nf4"))),
    "fp8 in blocks": quantized(product(5, 20, 200, "bf16", "nt"), (E4M3, 128, 128), (E4M3, 1, 128)),
    "int8 with rows' and columns' scales": quantized(
        product(9, 21, 70, c=(1, 21)), (INT8, 1, None), (INT8, 1, None)
    ),
}


def draw_quantized(draw, largest):
    problem = draw_product(draw, largest)
    if draw.random() < 0.55:
        lines, k = draw.choice([1, 1, 1, 128, 5, None]), draw.choice([None, 128, 128, 64, 32, 96, 16, 7, 1])
        dtype, forms = draw.choice([INT4, INT4, INT8, E4M3, E5M2]), [Scaled()] * 3 + [AFFINE, ZERO_POINT]
        form = draw.choice(forms + [*map(Scaled, TABLES)] * (dtype == INT4))
        m = min(problem.m, draw.choice([1, 3, 8, 16, 23, 70, 300, problem.m]))
        if draw.random() < 0.4 and problem.dtype in HALF_TYPES:  # as in checkpoints: whole, short groups
            problem = replace(
                problem.stored_as(None, Major.K), k=round_up(problem.k, draw.choice([128, 256]))
            )
            lines, k, m = 1, draw.choice([16, 32, 32, 64]), draw.randint(17, 130)
        elif draw.random() < 0.4 and problem.dtype in HALF_TYPES:  # as in a backward pass
            lines, k = draw.choice([16, 32, 48, 64, 128, 320]), draw.choice([1, 1, 1, 24])
        block = lines, k, draw.choice([F32, F16, BF16]), form
        inputs = tuple(
            x._replace(shape=(*x.batch, m if x.shape[-2] > 1 else 1, x.shape[-1])) for x in problem.inputs
        )
        return quantized(replace(problem, m=m, inputs=inputs), (dtype, *block))
    a, b = draw.choice([(INT8, INT8), (INT8, INT8), (E4M3, E4M3), (E4M3, E4M3), (E5M2, E4M3), (INT4, E5M2)])
    if a == b == INT8 and draw.random() < 0.3:
        return quantized(replace(problem.without_epilogue(), result_dtypes=(INT32,)), (b,), (a,))
    blocks = [(1, None), (None, None), *[(1, 128), (128, 128), (40, 256)] * (draw.random() < 0.5)]
    return quantized(problem, *((x, *draw.choice(blocks), draw.choice([F32, F32, BF16])) for x in (b, a)))


def grouped(problem, side, groups, sizes_batch=None):
    """The same sizes, types and epilogue, with that side divided."""
    builder = Builder()
    later = [builder.input(1 + index) for index in range(len(problem.inputs))]
    inputs = [x._replace(shape=(*x.batch, 1, *x.shape[-2:])) for x in problem.inputs]
    return replace(
        problem,
        grouped=side,
        batch=(*problem.batch, groups if side == "k" else 1),
        a=replace(problem.a, batch=(*problem.a.batch, 1)),
        b=replace(problem.b, batch=(*problem.b.batch, groups if side == "m" else 1)),
        inputs=(Input((*(sizes_batch or problem.batch), groups, 1, 1), INT32), *inputs),
        program=builder.finish(*builder.copy(problem.program, later)),
    )


def draw_grouped(draw, largest):
    side, is_quantized = draw.choice([("m", False), ("m", False), ("m", True), ("k", False), ("k", False)])
    problem = (draw_quantized if is_quantized else draw_product)(draw, largest)
    if problem.a.is_quantized:
        return draw_grouped(draw, largest)
    shared = tuple(draw.choice([1, size]) for size in problem.batch)
    return grouped(problem, side, draw.choice([1, 2, 3, 5, 8, 17]), shared)


def gated(problem):
    """Its program's last input becomes the sums of a second matrix."""
    return replace(problem, gated=True, inputs=problem.inputs[:-1])


def draw_gated(draw, largest):
    problem = draw.choice([draw_product, draw_quantized])(draw, largest)
    matrices = {problem.dtype, *(x.dtype for x in problem.inputs[:-1] if x.kind == "matrix")}
    if problem.a.is_quantized or not problem.inputs or not (problem.is_quantized or matrices <= {F16, BF16}):
        return draw_gated(draw, largest)
    return gated(problem)


def draw_move(draw, largest):
    batch, rows, cols = draw.choice([1, 1, 3]), draw_size(draw, largest), draw_size(draw, largest)
    if draw.random() < 0.3:
        batches = {name: (draw.choice([1, batch]),) for name in ("b_batch", "beta_batch")}
        dtype = draw.choice([F32, F16, BF16])
        return Addition(size=rows * cols, dtype=dtype, batch=(batch,), a_batch=(batch,), **batches)
    flags = {name: draw.random() < 0.5 for name in ("k_fastest", "interleave")}
    layout = draw.choice(
        [None, Layout(draw.choice([2, 3, 4, 16]), draw.choice([1, 3, 4]), draw.randint(1, 2), **flags)]
    )
    dtype, k_first = np.dtype(draw.choice(["u1", "u2", "u4"])), bool(layout) and draw.random() < 0.5
    return Rearrangement(batch=batch, rows=rows, cols=cols, dtype=dtype, layout=layout, k_first=k_first)


def runs_on(backend, problem):
    try:
        return bool(backend.choose(problem))
    except UnsupportedError:
        return False


def run(backend, problem, config, arguments):
    config = backend.choose(problem, config).config
    return jax.device_get(jax.jit(lambda *arrays: backend.launch(problem, config, *arrays))(*arguments))


def sum_error(backend, problem, config=None):
    f16_accumulation = (
        isinstance(backend, OpenCLBackend) and sum_type(problem, backend.runtime.description) == F16
    )
    on_tensor_cores = isinstance(backend, HopperBackend)
    error = oracle.sum_error(problem, tensor_cores=on_tensor_cores, f16_accumulation=f16_accumulation)
    if on_tensor_cores and problem.b.scales and problem.dtype in (F16, BF16):
        expands = isinstance(backend.choose(problem, config).config, GemmConfig)
        if problem.b.format.table == "nf4" or (expands and problem.with_scales_in_epilogue().b.scales):
            roundings = (problem.b.format.table == "nf4") + 2 * expands  # the table; the scale and the weight
            error += roundings * float(jnp.finfo(problem.dtype).eps) / 2
    return error


def check_horizontal(backend, problems, config):
    arguments = [oracle.random_arguments(x, seed) for seed, x in enumerate(problems)]
    results = jax.device_get(jax.jit(lambda x: backend.launch_horizontal(problems, config, x))(arguments))
    for problem, own, found in zip(problems, arguments, results, strict=True):
        oracle.assert_right(problem, own, found, sum_error(backend, problem, config))


def check(backend, problem, config=None, seed=0):
    """Runs any problem on random arrays, and asserts that the result is right."""
    if isinstance(problem, Product):
        arguments = oracle.random_arguments(problem, seed)
        results = run(backend, problem, config, arguments)
        return oracle.assert_right(problem, arguments, results, sum_error(backend, problem, config))
    rng = np.random.default_rng(seed)
    if isinstance(problem, Addition):  # on halves of small integers, so that it is exact
        a, b, beta = ((rng.integers(-6, 7, x.shape) / 2).astype(x.dtype) for x in problem.arguments)
        arguments, expected = (a, b, beta), oracle.wide(a) + oracle.wide(beta)[..., None] * oracle.wide(b)
    else:
        x = rng.integers(1, np.iinfo(problem.dtype).max, problem.arguments[0].shape, problem.dtype)
        arguments, expected = (
            (x,),
            problem.layout.pack(x, k_first=problem.k_first) if problem.layout else x.mT,
        )
    (result,) = run(backend, problem, config, arguments)
    return np.testing.assert_array_equal(oracle.wide(result), oracle.wide(expected), strict=True)
