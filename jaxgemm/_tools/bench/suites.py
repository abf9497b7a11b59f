"""The named suites. Each takes the user's options and gives its cases."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax

from jaxgemm._backends.opencl.choice.search import within_arm_limits
from jaxgemm._backends.opencl.runtime.runtime import open_runtime
from jaxgemm._core.layout import round_up
from jaxgemm._tools.accuracy import RandomArray
from jaxgemm._tools.bench import (
    attention,
    cases,
    grouped,
    jobs,
    libraries,
    loss,
    memory,
    models,
    networks,
    quantized,
)
from jaxgemm._tools.bench.cases import EPILOGUES, Case
from jaxgemm._tools.bench.shapes import LAYERS, SHAPE_KINDS, SHAPE_SETS, Shape, draw_shape, draw_size
from jaxgemm._tools.timing import reported_time

TRANSPOSES = ("NN", "NT", "TN", "TT")


class Options(NamedTuple):
    backend: str | None
    dtype: str | None = None  # None: the suite's own
    transposes: str | None = None
    epilogue: str | None = None
    f16_accumulation: bool = False
    prepacked: bool = False

    def dtypes(self, *usual: str) -> tuple[str, ...]:
        return (self.dtype,) if self.dtype else usual or (usual_dtype(),)


def usual_dtype() -> str:
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def products(group: str, shapes: Iterable[Shape], options: Options) -> Iterator[Case]:
    (dtype,) = options.dtypes()
    transposes = options.transposes or "NN"
    for shape in shapes:
        plain = transposes == "NN" and shape.batch == 1
        yield cases.product(
            group,
            shape,
            dtype,
            transposes=transposes,
            epilogue=options.epilogue,
            backend=options.backend,
            prepacked=options.prepacked,
            acc_dtype="float16" if options.f16_accumulation else None,
            libraries=libraries.cublaslt(dtype) if plain and options.epilogue == "bias+gelu" else None,
        )


def _named_set(name: str, options: Options) -> Iterator[Case]:
    return products(name, SHAPE_SETS[name], options)


def _dense(options: Options) -> Iterator[Case]:
    for transposes in [options.transposes] if options.transposes else TRANSPOSES:
        settings = options._replace(transposes=transposes)
        yield from products(f"dense {transposes}", SHAPE_SETS["dense"], settings)


def _fused(options: Options) -> Iterator[Case]:
    for dtype in options.dtypes("bfloat16", "float16"):
        for epilogue in [options.epilogue] if options.epilogue else EPILOGUES:
            settings = options._replace(dtype=dtype, epilogue=epilogue)
            yield from products(f"fused {dtype}", SHAPE_SETS["dense"], settings)


def _f32(options: Options) -> Iterator[Case]:
    for precision in "default", "highest":
        shape = Shape(4096, 4096, 4096)
        yield cases.product(
            f"f32 {precision}", shape, "float32", precision=precision, backend=options.backend
        )


def _mlp(options: Options) -> Iterator[Case]:
    yield cases.mlp("mlp", 8192, 768, 3072, options.dtypes()[0], options.backend)


def _residual(options: Options) -> Iterator[Case]:
    for shape in Shape(8192, 3072, 768), Shape(8192, 768, 3072):
        yield cases.residual_layer("residual", shape, options.dtypes()[0], options.backend)


def _moves(prefix: str, shapes: Callable[[], Iterable[Shape]], options: Options) -> Iterator[Case]:
    for dtype in options.dtypes("float32", "bfloat16"):
        for rows, cols, _, _ in shapes():
            yield cases.addition(f"{prefix}matrix_add", rows, cols, dtype, options.backend)
    for name, runs in ("transpose", False), ("transpose_1xw", True):
        for dtype in options.dtypes("float32", "bfloat16", "uint8"):
            for rows, cols, _, _ in shapes():
                length = round_up(cols, 16) if runs else cols  # XLA's expression needs whole runs
                yield cases.transposition(prefix + name, rows, length, dtype, options.backend, runs=runs)


def _movement(options: Options) -> Iterator[Case]:
    side = 4096 if jax.default_backend() == "cpu" else 16384
    return _moves("", lambda: [Shape(side, side, 1)], options)


def _sweep(options: Options) -> Iterator[Case]:
    """Eight shapes of each kind, with the backend left to jaxgemm."""
    draw = random.Random(0)
    for kind in SHAPE_KINDS:
        for epilogue in [None] * 5 + [*EPILOGUES]:
            dtype = draw.choice(["bfloat16"] * 4 + ["float16", "float32"])
            transposes = draw.choice(["NN", "NN", "NT", *TRANSPOSES])
            yield cases.product(
                "sweep",
                draw_shape(kind, draw),
                options.dtype or dtype,
                transposes=options.transposes or transposes,
                epilogue=options.epilogue or epilogue,
                backend=None,
            )


def _varied(options: Options) -> Iterator[Case]:
    """The work of the Hopper sets, on random shapes of the same kinds."""
    draw = random.Random(0)

    def shapes(*kinds: str) -> list[Shape]:
        return [draw_shape(kind, draw) for kind in kinds]

    dense = ("large", "large", "large", "short k")
    for transposes in [options.transposes] if options.transposes else TRANSPOSES:
        yield from products(f"varied {transposes}", shapes(*dense), options._replace(transposes=transposes))
    for epilogue in [options.epilogue] if options.epilogue else EPILOGUES:
        yield from products("varied fused", shapes(*dense), options._replace(epilogue=epilogue))
    odd = [Shape(m + 1, n - 1, k + 3) for m, n, k, _ in shapes(*dense)]
    yield from products("varied odd", odd, options)
    yield from products("varied skinny", shapes(*["few rows"] * 8, *["small result"] * 4), options)
    yield from products("varied batched", shapes(*["batched"] * 4), options)
    for precision in "default", "highest":
        for shape in shapes(*["large"] * 4):
            yield cases.product(
                f"varied f32 {precision}", shape, "float32", precision=precision, backend=options.backend
            )
    for epilogue in [options.epilogue] if options.epilogue else EPILOGUES:
        settings = options._replace(dtype=options.dtype or "float16", epilogue=epilogue)
        yield from products("varied fused f16", shapes("large", "short k"), settings)
    for _ in range(4):
        tokens, width = 256 * draw.randint(16, 64), 128 * draw.randint(4, 12)
        yield cases.mlp("varied mlp", tokens, width, 4 * width, options.dtypes()[0], options.backend)
    yield from _moves("varied ", lambda: shapes("large", "unaligned"), options)


def _misaligned(options: Options) -> Iterator[Case]:
    """Sides that are multiples of 8, so that most 16-bit rows start inside a cache line."""
    draw = random.Random(1)
    for _, transposes, epilogue in itertools.product(range(4), TRANSPOSES, EPILOGUES):
        shape = Shape(*(draw_size(draw, 512, 5600, 8) for _ in "mnk"))
        settings = options._replace(
            transposes=options.transposes or transposes, epilogue=options.epilogue or epilogue
        )
        yield from products("misaligned", [shape], settings)


def _weight_only(rows: Iterable[int], options: Options) -> Iterator[Case]:
    on_cpu, (dtype,) = jax.default_backend() == "cpu", options.dtypes()
    layers = [layer for name, shapes in LAYERS.items() if not (on_cpu and name == "70B") for layer in shapes]
    for (values, size), m in itertools.product([("int4", 32 if on_cpu else 128), ("int8", None)], rows):
        peers = libraries.onnx_runtime() if on_cpu and (values, dtype) == ("int4", "float32") else None
        for n, k in layers:
            group, shape = f"{values} weights, m = {m}", Shape(m, n, k)
            case = quantized.weight_only(
                group, shape, dtype, values, size, libraries=peers, backend=options.backend
            )
            # With few rows the peer to beat is the float product.
            yield dataclasses.replace(case, xla=None) if m <= 16 or on_cpu else case
        if peers is not None:
            group, peers = f"int4 weights, int8 inputs, m = {m}", libraries.onnx_runtime(rounds_rows=True)
            yield from (quantized.rounded_rows(group, Shape(m, *x), peers, options.backend) for x in layers)


def _formats(options: Options) -> Iterator[Case]:
    forms = ("int4", 128, True), ("int4", 32, True), ("int4", 32, False), ("nf4", 64, True)
    dtype, backend = options.dtypes()[0], options.backend
    for form, m in itertools.product(forms, (32, 64, 128, 512)):
        yield quantized.in_format(f"m = {m}", Shape(m, 13824, 5120), dtype, *form, backend)
    for form in forms:
        yield quantized.in_format("m = 512", Shape(512, 5120, 13824), dtype, *form, backend, is_backward=True)


def _both_quantized(options: Options) -> Iterator[Case]:
    (dtype,) = options.dtypes()
    for values, side in ("float8_e4m3fn", None), ("int8", None), ("float8_e4m3fn", 128):
        group = f"{values}, {'blocks' if side else 'rows and columns'}"
        peers = libraries.scaled_mm(dtype) if values != "int8" else None
        for m, name in (8192, "1B"), (4096, "8B"), (2048, "70B"):
            for n, k in LAYERS[name]:
                yield quantized.both_operands(
                    group, Shape(m, n, k), dtype, values, side, libraries=peers, backend=options.backend
                )


_CUBES = Shape(1024, 1024, 1024), Shape(2048, 2048, 2048)


def _square(options: Options) -> Iterator[Case]:
    peers = {"NumPy": libraries.numpy_matmul} | libraries.clblast(on_device=False)
    for shape in _CUBES:
        yield cases.product("square", shape, "float32", backend=options.backend, libraries=peers)


def _arm_tiles(options: Options) -> Iterator[Case]:
    for shape in _CUBES:
        config = within_arm_limits(shape.as_product("float32"), open_runtime().description)
        yield cases.product("arm-tiles", shape, "float32", config=config)


def _decode(options: Options) -> Iterator[Case]:
    peers = {"NumPy": libraries.numpy_matmul}
    yield cases.product(
        "decode f32", Shape(32, 4096, 4096), "float32", backend=options.backend, libraries=peers
    )
    yield cases.product("decode f16", Shape(1, 4096, 4096), "float16", backend=options.backend)


def _overhead(options: Options) -> Iterator[Case]:
    yield cases.product("overhead", Shape(16, 16, 16), "float32", backend=options.backend)


def _interpreter(options: Options) -> Iterator[Case]:
    yield cases.product("interpreter", _CUBES[1], "float32", backend="pallas")


def _clblast(options: Options) -> Iterator[Case]:
    peers = {"jaxgemm": libraries.opencl_kernels} | libraries.clblast(on_device=True)
    case = cases.product("clblast", Shape(4096, 4096, 4096), "float32", backend="opencl", libraries=peers)
    yield dataclasses.replace(case, xla=None, timer=reported_time)


def _scaling(options: Options) -> Iterator[Case]:
    (dtype,) = options.dtypes()
    side = 1024 if jax.default_backend() == "cpu" else 4096
    base = Shape(side, side, side)
    for shape in base, *(base._replace(**{axis: 10 * side}) for axis in "mnk"):
        case = cases.product("scaling", shape, dtype, backend=options.backend)
        yield dataclasses.replace(
            case, extra_bytes=functools.partial(memory.extra_bytes, shape, dtype, options.backend)
        )


def _demo(options: Options) -> Iterator[Case]:
    """With the backend left to jaxgemm, as users leave it."""
    (dtype,), image = options.dtypes(), RandomArray((1, 224, 224, 3), "float32")
    network = models.model("MobileNet v2, one image", networks.mobilenet_v2, [image], None)
    yield dataclasses.replace(network, group="a whole network")
    yield quantized.weight_only("a quantized product", Shape(1, 4096, 4096), dtype, "int4", 128, backend=None)


class Suite(NamedTuple):
    about: str
    cases: Callable[[Options], Iterator[Case]]


def _set_suite(name: str, about: str) -> Suite:
    return Suite(about, functools.partial(_named_set, name))


SUITES = {
    "dense": Suite("five large products, in each of the four transposes", _dense),
    "fused": Suite("the same with three epilogues, bf16 and f16; cuBLASLt too where PyTorch is", _fused),
    "odd": _set_suite("odd", "sizes that are no multiple of anything"),
    "skinny": _set_suite("skinny", "few rows, a long k, and 1024 cubed"),
    "batched": _set_suite("batched", "96 products of 1024x1024x64"),
    "f32": Suite("4096 cubed at default and highest precision", _f32),
    "mlp": Suite("forward and backward pass of a bias+gelu MLP", _mlp),
    "movement": Suite("matrix_add, transpose and transpose_1xw, beside a copy", _movement),
    "sweep": Suite("48 varied products with backend=None", _sweep),
    "varied": Suite("the work of the hopper suites on 82 random shapes", _varied),
    "misaligned": Suite("48 random fused products whose sides are multiples of 8", _misaligned),
    "residual": Suite("bias, residual and gelu under accelerate, beside the plain product", _residual),
    "quantized-decode": Suite(
        "1 and 16 rows by int4 and int8 weights, beside the float product",
        functools.partial(_weight_only, (1, 16)),
    ),
    "quantized-prefill": Suite(
        "the same with 32 to 512 rows", functools.partial(_weight_only, (32, 64, 128, 512))
    ),
    "quantized-formats": Suite("the same with short groups, offsets, a table, and backward", _formats),
    "8-bit": Suite("large fp8 and int8 products with scales; torch too where it is", _both_quantized),
    "grouped": Suite(
        "ragged_dot, its gradients, int4 experts and a training step",
        lambda x: grouped.cases(x.dtypes()[0], x.backend),
    ),
    "models": Suite(
        "ResNet-18, MobileNet, MiniLM and SmolLM2 under accelerate", lambda x: models.cases(x.backend)
    ),
    "attention": Suite(
        "attention alone, with and without gradients, beside plain JAX and cuDNN",
        lambda x: attention.cases(x.backend),
    ),
    "loss": Suite("an output layer and its loss, beside the bare products", lambda x: loss.cases(x.backend)),
    "transformers": Suite(
        "Llama, GPT-2 and ViT in bf16 for a large GPU: training and forward", lambda x: jobs.cases(x.backend)
    ),
    "generation": Suite("Llama's loop over tokens, with a cache", lambda x: jobs.generation_cases(x.backend)),
    "bert": Suite("the same for BERT-base on 8 x 256 tokens", lambda x: models.bert(x.backend)),
    "square": Suite("f32 1024 and 2048 cubed, beside NumPy's BLAS and CLBlast", _square),
    "arm-tiles": Suite("the same on OpenCL, with tiles inside Arm's limits", _arm_tiles),
    "decode": Suite("32 rows in f32 and one row in f16, by 4096x4096", _decode),
    "overhead": Suite("16x16x16: the cost of a call", _overhead),
    "interpreter": Suite("f32 2048 cubed on Pallas, which a CPU interprets", _interpreter),
    "clblast": Suite("f32 4096 cubed on OpenCL, device time only, beside CLBlast", _clblast),
    "alexnet": _set_suite("alexnet", "AlexNet's products"),
    "googlenet": _set_suite("googlenet", "GoogLeNet's products"),
    "gpt2": _set_suite("gpt2", "GPT-2's products, for 1 and 128 tokens"),
    "scaling": Suite("time and extra memory when m, n or k grows ten times", _scaling),
    "demo": Suite("a whole network and a quantized product, beside plain JAX", _demo),
}
COLLECTIONS = {
    "hopper": ("dense", "fused", "odd", "skinny", "batched", "f32", "mlp", "movement"),
    "cpu": ("square", "arm-tiles", "decode", "overhead", "interpreter"),
    "quantized": ("quantized-decode", "quantized-prefill", "quantized-formats", "8-bit"),
    "networks": ("alexnet", "googlenet", "gpt2"),
}
