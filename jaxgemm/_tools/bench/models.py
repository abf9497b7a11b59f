"""The cases of whole models: `jit(accelerate(model))` beside `jit(model)`, by the wall clock."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from jaxgemm._tools.accuracy import Error, RandomArray, compare, tolerance
from jaxgemm._tools.bench import networks
from jaxgemm._tools.bench.cases import Bound, Case, bind_jax
from jaxgemm._tools.bench.networks import Decoder, Weights
from jaxgemm._tools.timing import wall_time

_LAYERS_OF_ROUNDING = 10


def cases(backend: str | None) -> Iterator[Case]:
    image = RandomArray((1, 224, 224, 3), "float32")
    yield model("ResNet-18", networks.resnet18, [image], backend)
    yield model("MobileNet v2", networks.mobilenet_v2, [image], backend)
    for shape in (8, 64), (1, 12):
        minilm = functools.partial(networks.encoder, layers=6, width=384)
        yield model("MiniLM, {} x {} tokens".format(*shape), minilm, [RandomArray(shape, "int32")], backend)
    for quantized, stacked in (False, False), (False, True), (True, False), (True, True):
        name = (
            f"SmolLM2-135M, one token, {'int4' if quantized else 'f32'}, {'scan' if stacked else 'unrolled'}"
        )
        yield decoder(name, Decoder(), stacked, quantized, backend)


def bert(backend: str | None) -> Iterator[Case]:
    base = functools.partial(networks.encoder, layers=12, width=768)
    yield model("BERT-base, 8 x 256 tokens", base, [RandomArray((8, 256), "int32")], backend)


def model(
    name: str, network: Callable[..., Any], operands: Sequence[RandomArray], backend: str | None
) -> Case:
    """`network(weights, *operands)`. Both sides close over the same weights."""
    plain = functools.partial(network, functools.cache(_array))
    exact = functools.partial(network, lambda *spec: _array(*spec).astype(np.float64))
    return _case(name, operands, jaxgemm.accelerate(plain, backend=backend), exact, xla=plain)


def decoder(name: str, sizes: Decoder, stacked: bool, quantized: bool, backend: str | None) -> Case:
    """The peer takes f32 weights, as arguments: XLA would take minutes to compile them as constants."""

    def weights(name: str, *spec: Any) -> Any:
        x = _array(name, *spec)
        block = (1, 32) if name == "table" else (32, 1) if name.endswith("matrix") else None
        return jaxgemm.quantize(x, "int4", block=block) if quantized and block else x

    def expanded(dtype: str) -> Weights:
        return lambda *spec: (
            x.dequantize() if isinstance(x := weights(*spec), jaxgemm.Quantized) else x
        ).astype(dtype)

    @functools.cache
    def own() -> Any:
        with jax.ensure_compile_time_eval():
            return sizes.parameters(weights, stacked)

    def ours(*inputs: jax.Array) -> Any:
        return jaxgemm.accelerate(sizes.step, backend=backend)(own(), *inputs)

    def exact(*inputs: jax.Array) -> Any:
        return sizes.step(sizes.parameters(expanded("float64"), stacked), *inputs)

    def peer(*inputs: jax.Array) -> Bound:
        return bind_jax(step, (sizes.parameters(expanded("float32"), stacked), *inputs))

    step, cache = jax.jit(sizes.step), RandomArray(sizes.cache_shape, "float32")
    return _case(name, [RandomArray((), "int32"), cache, cache], ours, exact, libraries={"XLA": peer})


def _array(*spec: Any) -> jax.Array:
    with jax.ensure_compile_time_eval():
        return jnp.asarray(networks.draw(*spec))


def _case(
    name: str,
    operands: Sequence[RandomArray],
    ours: Any,
    exact: Callable[..., Any],
    xla: Any = None,
    libraries: Any = None,
) -> Case:
    expected: list[np.ndarray] = []

    def check(inputs: Sequence[np.ndarray], results: Any) -> Error:
        if not expected:
            with jax.enable_x64(True):
                wide = (jnp.asarray(x, np.float64 if x.dtype == np.float32 else x.dtype) for x in inputs)
                expected.extend(map(np.asarray, jax.tree.leaves(exact(*wide))))
        errors = list(map(compare, jax.tree.leaves(results), expected))
        return Error(*map(float, np.max(errors, axis=0)))

    return Case(
        group="models",
        name=name,
        operands=tuple(operands),
        output=operands[0],
        ours=ours,
        check=check,
        tolerance=_LAYERS_OF_ROUNDING * tolerance("float32", 1024),
        timer=wall_time,
        xla=xla,
        libraries=libraries or {},
    )
