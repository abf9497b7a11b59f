"""Transformers for a large GPU, in bf16, with their weights as arguments, beside plain JAX."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgemm
from jaxgemm._tools.accuracy import Error, RandomArray, compare, spread, tolerance
from jaxgemm._tools.bench.cases import Bound, Case, bind_jax
from jaxgemm._tools.timing import on_cuda, wall_time

Block = Callable[[jax.Array, Any], jax.Array]
Layers = Callable[[Block, jax.Array, Any], jax.Array]
_DTYPE, _GROUP, _HEAD = "bfloat16", 128, 64
_LAYERS_OF_ROUNDING = 4
_COMPARED = 1 << 16  # elements of each result


class Model(NamedTuple):
    name: str
    forward: Callable[[Layers, Any, jax.Array], jax.Array]
    weights: Any  # a tree of `RandomArray`
    inputs: RandomArray


def cases(backend: str | None) -> Iterator[Case]:
    for model in gpt2(), vit(), llama():
        yield forward(model, backend)
        yield from training(model, backend)
    small, (scanned, unrolled) = (
        [decoder(*sizes, stacked) for stacked in (True, False)]
        for sizes in [("1.9 GB", 16, 2048, 8192), ("14 GB", 32, 4096, 14336)]
    )
    for model in *small, scanned, unrolled:
        yield forward(model, backend)
    for model in scanned, indexed(scanned), unrolled:
        yield int4_decoding(model, backend)
    yield as_stacked(int4_decoding(unrolled, backend))
    for model in gpt2(), small[1]:
        yield as_stacked(forward_of_tree(model, backend))


# The models.


def _layers(block: Block, x: jax.Array, layers: Any) -> jax.Array:
    if isinstance(layers, list):
        return functools.reduce(block, layers, x)
    return lax.scan(lambda x, layer: (block(x, layer), None), x, layers)[0]


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, *, is_causal: bool) -> jax.Array:
    implementation: Any = "cudnn" if on_cuda() and q.dtype == _DTYPE else "xla"
    y = jax.nn.dot_product_attention(q, k, v, is_causal=is_causal, implementation=implementation)
    return y.reshape(*y.shape[:2], -1)


def _heads(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-1], -1, _HEAD)


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, "float32"))


def _layer_norm(x: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    return jax.nn.standardize(_widened(x)).astype(x.dtype) * gain + shift


def _rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = _widened(x)
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * gain


def _rotate(x: jax.Array) -> jax.Array:
    angles = jnp.arange(x.shape[1], dtype="f4")[:, None, None] * 1e4 ** -jnp.linspace(
        0, 1, _HEAD // 2, dtype="f4"
    )
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def _gelu_block(x: jax.Array, w: Any, is_causal: bool) -> jax.Array:
    def dense(x: jax.Array, name: str) -> jax.Array:
        return x @ w[name][0] + w[name][1]

    q, k, v = map(_heads, jnp.split(dense(_layer_norm(x, *w["norm 1"]), "qkv"), 3, -1))
    x = x + dense(_attend(q, k, v, is_causal=is_causal), "out")
    return x + dense(jax.nn.gelu(dense(_layer_norm(x, *w["norm 2"]), "up")), "down")


def _gated_block(x: jax.Array, w: Any, mix: Callable[..., jax.Array]) -> jax.Array:
    h = _rms_norm(x, w["norm 1"])
    x = x + mix(*(h @ w[name] for name in "qkv")) @ w["out"]
    h = _rms_norm(x, w["norm 2"])
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]


def _matrix(k: int, n: int, scale: float = 0.5) -> RandomArray:
    return RandomArray((k, n), _DTYPE, scale * k**-0.5)


def _norm_weights(width: int) -> tuple[RandomArray, RandomArray]:
    return RandomArray((width,), _DTYPE), RandomArray((width,), _DTYPE, 0.1)


def _gelu_weights(width: int) -> Any:
    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    dense = {
        name: (_matrix(k * width, n * width), RandomArray((n * width,), _DTYPE, 0.1))
        for name, (k, n) in sizes.items()
    }
    return dense | {"norm 1": _norm_weights(width), "norm 2": _norm_weights(width)}


def _gated_weights(layers: int, width: int, hidden: int, stacked: bool) -> Any:
    widths = {"q": width, "k": width // 4, "v": width // 4, "out": width, "gate": hidden, "up": hidden}
    layer = {name: _matrix(width, n) for name, n in widths.items()} | {"down": _matrix(hidden, width)}
    layer |= dict.fromkeys(("norm 1", "norm 2"), RandomArray((width,), _DTYPE))
    stack = {name: x._replace(shape=(layers, *x.shape)) for name, x in layer.items()}
    return {"layers": stack if stacked else [layer] * layers}


def gpt2(layers: int = 12, width: int = 768, vocabulary: int = 50257, tokens: Any = (8, 1024)) -> Model:
    block = functools.partial(_gelu_block, is_causal=True)

    def logits(run: Layers, w: Any, ids: jax.Array) -> jax.Array:
        x = run(block, w["table"][ids % vocabulary] + w["positions"], w["layers"])
        return _layer_norm(x, *w["norm"]) @ w["table"].T

    table, positions = (RandomArray((rows, width), _DTYPE, width**-0.5) for rows in (vocabulary, tokens[1]))
    weights: dict[str, Any] = {"table": table, "positions": positions, "norm": _norm_weights(width)}
    weights["layers"] = [_gelu_weights(width)] * layers
    return Model("GPT-2 small, {} x {} tokens".format(*tokens), logits, weights, RandomArray(tokens, "int32"))


def vit(layers: int = 12, width: int = 768, tokens: Any = (64, 256)) -> Model:
    block = functools.partial(_gelu_block, is_causal=False)
    return Model(
        "ViT-B's blocks, {} x {} tokens".format(*tokens),
        lambda run, w, x: run(block, x, w["layers"]),
        {"layers": [_gelu_weights(width)] * layers},
        RandomArray((*tokens, width), _DTYPE),
    )


def llama(layers: int = 8, width: int = 2048, hidden: int = 8192, tokens: Any = (4, 2048)) -> Model:
    def mix(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return _attend(_rotate(_heads(q)), _rotate(_heads(k)), _heads(v), is_causal=True)

    block = functools.partial(_gated_block, mix=mix)
    return Model(
        "Llama blocks under scan, {} x {} tokens".format(*tokens),
        lambda run, w, x: run(block, x, w["layers"]),
        _gated_weights(layers, width, hidden, stacked=True),
        RandomArray((*tokens, width), _DTYPE),
    )


def decoder(size: str, layers: int, width: int, hidden: int, stacked: bool) -> Model:
    """Llama's blocks for 8 rows. An elementwise step stands for attention, whose time is the cache's."""
    block = functools.partial(_gated_block, mix=lambda q, k, v: q * jnp.tile(k * v, 4))
    return Model(
        f"decoding 8 rows, {size}, {'scan' if stacked else 'unrolled'}",
        lambda run, w, x: run(block, x, w["layers"]),
        _gated_weights(layers, width, hidden, stacked),
        RandomArray((8, width), _DTYPE),
    )


def _unstacked(weights: Any) -> Any:
    if isinstance(layers := weights["layers"], list):
        return weights
    return {"layers": [jax.tree.map(operator.itemgetter(i), layers) for i in range(len(layers["norm 1"]))]}


def indexed(model: Model) -> Model:
    """A Python loop over the stacks, in the place of `scan`."""
    return model._replace(
        name=model.name.replace("scan", "unrolled over stacks"),
        forward=lambda run, w, x: model.forward(run, _unstacked(w), x),
    )


# The cases.


def forward(model: Model, backend: str | None) -> Case:
    plain = functools.partial(model.forward, _layers)
    return _case("forward", model, jaxgemm.accelerate(plain, backend=backend), plain, _in_float64(model))


def forward_of_tree(model: Model, backend: str | None) -> Case:
    """Ours takes the tree of weights, and not its leaves."""
    ours = jaxgemm.accelerate(functools.partial(model.forward, _layers), backend=backend)
    prepare = _flatten(model)[1].unflatten
    return dataclasses.replace(forward(model, backend), ours=ours, prepare=lambda *leaves: prepare(leaves))


def training(model: Model, backend: str | None) -> Iterator[Case]:
    """The loss and all gradients, in both orders."""

    def loss(function: Callable[..., jax.Array], weights: Any, inputs: jax.Array) -> jax.Array:
        y = _widened(function(weights, inputs))
        if not jnp.issubdtype(inputs.dtype, jnp.integer):
            return jnp.square(y).mean()
        labels = jnp.roll(inputs, -1, -1)[..., None] % y.shape[-1]
        return -jnp.take_along_axis(jax.nn.log_softmax(y), labels, -1).mean()

    plain = functools.partial(loss, functools.partial(model.forward, _layers))
    step, exact = jax.value_and_grad(plain), jax.value_and_grad(functools.partial(loss, _in_float64(model)))
    inside = jax.value_and_grad(jaxgemm.accelerate(plain, backend=backend))
    yield _case(
        "training, accelerate(grad(f))", model, jaxgemm.accelerate(step, backend=backend), step, exact
    )
    yield _case("training, grad(accelerate(f))", model, inside, step, exact)


def int4_decoding(model: Model, backend: str | None) -> Case:
    """The peer is plain JAX on the same weights, expanded to bf16 and unrolled."""

    def stored(x: RandomArray) -> Any:
        if x.scale == 1:  # a norm's gains
            return x
        *batch, k, n = x.shape
        scales = RandomArray((*batch, k // _GROUP, n), "f4", x.scale / spread("int4"))
        return RandomArray(x.shape, np.dtype("int4")), scales

    def quantized(weights: Any) -> Any:
        def one(x: Any) -> Any:
            return jaxgemm.Quantized(*x, block=(_GROUP, 1), dtype=_DTYPE) if isinstance(x, tuple) else x

        return jax.tree.map(one, weights, is_leaf=lambda x: isinstance(x, tuple))

    def each(function: Callable[[Any], Any], weights: Any) -> Any:
        def is_quantized(x: Any) -> bool:
            return isinstance(x, jaxgemm.Quantized)

        return jax.tree.map(lambda x: function(x) if is_quantized(x) else x, weights, is_leaf=is_quantized)

    def expanded(weights: Any) -> Any:
        return each(jax.jit(jaxgemm.Quantized.dequantize), _unstacked(quantized(weights)))

    model = model._replace(
        name=f"{model.name}, int4", weights=jax.tree.map(stored, model.weights, is_leaf=_is_array)
    )
    plain, structure = functools.partial(model.forward, _layers), _flatten(model)[1]

    def prepare(*operands: jax.Array) -> Sequence[Any]:
        weights, x = structure.unflatten(operands)
        return each(functools.partial(jaxgemm.prepack, backend=backend), quantized(weights)), x

    def peer(*operands: jax.Array) -> Bound:
        weights, x = structure.unflatten(operands)
        return bind_jax(step, (expanded(weights), x))

    step, exact = jax.jit(plain), _in_float64(model)
    case = _case("forward", model, plain, plain, lambda weights, x: exact(expanded(weights), x))
    ours = jaxgemm.accelerate(plain, backend=backend)
    return dataclasses.replace(case, ours=ours, xla=None, prepare=prepare, libraries={"XLA": peer})


def as_stacked(case: Case) -> Case:
    """The same function, with its weights in a `Stacked`."""

    def prepare(*operands: jax.Array) -> Sequence[Any]:
        weights, x = case.prepare(*operands)
        return jaxgemm.Stacked(weights), x

    return dataclasses.replace(case, name=f"{case.name}, Stacked", prepare=prepare)


def _in_float64(model: Model) -> Callable[[Any, jax.Array], jax.Array]:
    """A layer at a time, since the whole would not fit."""

    def wide(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.astype("float64") if x.dtype == _DTYPE else x, tree)

    @functools.cache
    def widened(block: Block) -> Block:
        return jax.jit(jax.checkpoint(lambda x, layer: block(x, wide(layer))))

    def run(block: Block, x: jax.Array, layers: Any) -> jax.Array:
        return _layers(widened(block), x, layers)

    def exact(weights: Any, x: jax.Array) -> jax.Array:
        return model.forward(
            run, {key: w if key == "layers" else wide(w) for key, w in weights.items()}, wide(x)
        )

    return exact


def _is_array(x: Any) -> bool:
    return isinstance(x, RandomArray)


def _flatten(model: Model) -> Any:
    return jax.tree.flatten((model.weights, model.inputs), _is_array)


def _sampled(x: Any) -> np.ndarray:
    stride = next(i for i in itertools.count(x.size // _COMPARED + 1) if math.gcd(i, x.size) == 1)
    return np.asarray(x).reshape(-1)[::stride]


def _case(group: str, model: Model, ours: Any, plain: Any, exact: Any) -> Case:
    operands, structure = _flatten(model)
    expected: list[np.ndarray] = []

    def on_leaves(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *leaves: tuple(jax.tree.leaves(function(*structure.unflatten(leaves))))

    def check(inputs: Sequence[jax.Array], results: Any) -> Error:
        if not expected:
            with jax.enable_x64(True):
                expected.extend(map(_sampled, on_leaves(exact)(*inputs)))
        pairs = zip(jax.tree.leaves(results), expected, strict=True)
        return Error(*map(float, np.max([compare(_sampled(x), y) for x, y in pairs], axis=0)))

    return Case(
        group=group,
        name=model.name,
        operands=tuple(operands),
        output=model.inputs,
        ours=on_leaves(ours),
        xla=on_leaves(plain),
        check=check,
        tolerance=_LAYERS_OF_ROUNDING * tolerance(_DTYPE, 1024),
        timer=wall_time,
        checks_on_device=True,
    )
