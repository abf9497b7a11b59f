"""Transformers for a large GPU, in bf16 and in plain JAX, as users write them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._tools.accuracy import RandomArray

DTYPE = "bfloat16"
Block = Callable[[jax.Array, Any], tuple[jax.Array, Any]]
_PATCH = 16


def through_layers(block: Block, x: jax.Array, layers: Any) -> tuple[jax.Array, Any]:
    """As `scan`, which a list of layers unrolls."""
    if not isinstance(layers, list):
        return lax.scan(block, x, layers)
    others = []
    for layer in layers:
        x, other = block(x, layer)
        others.append(other)
    return x, others


class Style(NamedTuple):
    """What the peers and the reference do in their own ways."""

    implementation: Any = None  # of `jax.nn.dot_product_attention`
    layers: Callable[[Block, jax.Array, Any], tuple[jax.Array, Any]] = through_layers


class Model(NamedTuple):
    name: str
    logits: Callable[[Style, Any, jax.Array], jax.Array]
    weights: Any  # a tree of `RandomArray`
    inputs: RandomArray
    labels: RandomArray


def widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, "float32"))


def _matrix(k: int, n: int) -> RandomArray:
    return RandomArray((k, n), DTYPE, 0.5 * k**-0.5)


def _table(rows: int, width: int) -> RandomArray:
    return RandomArray((rows, width), DTYPE, width**-0.5)


# GPT-2 and ViT.


def _layer_norm(x: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    return jax.nn.standardize(widened(x)).astype(x.dtype) * gain + shift


def _dense(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    return x @ weight + bias


def _gelu_blocks(style: Style, w: Any, x: jax.Array, *, is_causal: bool) -> jax.Array:
    def block(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        parts = jnp.split(_dense(_layer_norm(x, *w["norm 1"]), *w["qkv"]), 3, -1)
        q, k, v = (y.reshape(*x.shape[:2], -1, 64) for y in parts)
        y = jax.nn.dot_product_attention(q, k, v, is_causal=is_causal, implementation=style.implementation)
        x = x + _dense(y.reshape(x.shape), *w["out"])
        return x + _dense(jax.nn.gelu(_dense(_layer_norm(x, *w["norm 2"]), *w["up"])), *w["down"]), None

    return _layer_norm(style.layers(block, x, w["layers"])[0], *w["norm"])


def _dense_weights(k: int, n: int) -> tuple[RandomArray, RandomArray]:
    return _matrix(k, n), RandomArray((n,), DTYPE, 0.1)


def _gelu_weights(layers: int, width: int, positions: int) -> dict[str, Any]:
    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    norm = RandomArray((width,), DTYPE), RandomArray((width,), DTYPE, 0.1)
    layer = {name: _dense_weights(k * width, n * width) for name, (k, n) in sizes.items()}
    layer |= dict.fromkeys(("norm 1", "norm 2"), norm)
    return {"layers": [layer] * layers, "norm": norm, "positions": _table(positions, width)}


def gpt2(layers: int = 12, width: int = 768, vocabulary: int = 50257, tokens: Any = (8, 1024)) -> Model:
    def logits(style: Style, w: Any, ids: jax.Array) -> jax.Array:
        return (
            _gelu_blocks(style, w, w["table"][ids % vocabulary] + w["positions"], is_causal=True)
            @ w["table"].T
        )

    weights = _gelu_weights(layers, width, tokens[1]) | {"table": _table(vocabulary, width)}
    ids = RandomArray(tokens, "int32")
    return Model("GPT-2 small, {} x {} tokens".format(*tokens), logits, weights, ids, ids)


def vit(layers: int = 12, width: int = 768, images: int = 64, side: int = 14) -> Model:
    """`side` counts patches."""

    def logits(style: Style, w: Any, pixels: jax.Array) -> jax.Array:
        patches = (
            pixels.reshape(images, side, _PATCH, side, -1).swapaxes(2, 3).reshape(images, side * side, -1)
        )
        x = jnp.concatenate(
            [jnp.broadcast_to(w["class"], (images, 1, width)), _dense(patches, *w["embed"])], 1
        )
        return _dense(_gelu_blocks(style, w, x + w["positions"], is_causal=False)[:, 0], *w["head"])

    weights = _gelu_weights(layers, width, side * side + 1) | {"class": _table(1, width)}
    weights |= {"embed": _dense_weights(3 * _PATCH**2, width), "head": _dense_weights(width, 1000)}
    pixels, labels = (
        RandomArray((images, side * _PATCH, side * _PATCH, 3), DTYPE),
        RandomArray((images,), "int32"),
    )
    return Model(f"ViT-B, {images} x {side * side + 1} tokens", logits, weights, pixels, labels)


# Llama.


def _rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = widened(x)
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * gain


def _rotated(x: jax.Array, positions: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 5e5 ** (-jnp.arange(half, dtype="float32") / half)
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


class Llama(NamedTuple):
    """Four heads share their keys, and the output layer is tied to the table."""

    name: str
    layers: int
    width: int
    hidden: int
    head: int
    vocabulary: int = 128256
    is_stacked: bool = False

    def weights(self) -> Any:
        width, hidden, norm = self.width, self.hidden, RandomArray((self.width,), DTYPE)
        widths = {"q": width, "k": width // 4, "v": width // 4, "out": width, "gate": hidden, "up": hidden}
        layer = {name: _matrix(width, n) for name, n in widths.items()} | {"down": _matrix(hidden, width)}
        layers = self._for_each_layer(layer | dict.fromkeys(("norm 1", "norm 2"), norm))
        return {"layers": layers, "norm": norm, "table": _table(self.vocabulary, width)}

    def cache(self, sequences: int, length: int) -> Any:
        shape = sequences, length, self.width // 4 // self.head, self.head
        return self._for_each_layer(dict.fromkeys("kv", RandomArray(shape, DTYPE)))

    def _for_each_layer(self, layer: dict[str, RandomArray]) -> Any:
        stack = {name: x._replace(shape=(self.layers, *x.shape)) for name, x in layer.items()}
        return stack if self.is_stacked else [layer] * self.layers

    def model(self, *tokens: int, only_last: bool = False) -> Model:
        def logits(style: Style, w: Any, ids: jax.Array) -> jax.Array:
            def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, None]:
                return jax.nn.dot_product_attention(
                    q, k, v, is_causal=True, implementation=style.implementation
                ), None

            block = functools.partial(self._block, attend, jnp.arange(tokens[1]))
            x = style.layers(block, w["table"][ids % self.vocabulary], w["layers"])[0]
            return _rms_norm(x[:, -1] if only_last else x, w["norm"]) @ w["table"].T

        ids = RandomArray(tokens, "int32")
        return Model("{}, {} x {} tokens".format(self.name, *tokens), logits, self.weights(), ids, ids)

    def step(
        self, style: Style, w: Any, cache: Any, ids: jax.Array, position: jax.Array
    ) -> tuple[jax.Array, Any]:
        """The logits after one more token of each sequence, and the new cache."""

        def block(x: jax.Array, layer: Any) -> tuple[jax.Array, Any]:
            def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Any]:
                k, v = (
                    lax.dynamic_update_slice_in_dim(layer[1][i], y, position, 1)
                    for i, y in (("k", k), ("v", v))
                )
                lengths = jnp.full(len(q), position + 1)
                y = jax.nn.dot_product_attention(
                    q, k, v, key_value_seq_lengths=lengths, implementation=style.implementation
                )
                return y, {"k": k, "v": v}

            return self._block(attend, position[None], x, layer[0])

        layers = (w["layers"], cache) if self.is_stacked else [*zip(w["layers"], cache, strict=True)]
        x, cache = style.layers(block, w["table"][ids[:, None] % self.vocabulary], layers)
        return _rms_norm(x[:, 0], w["norm"]) @ w["table"].T, cache

    def _block(self, attend: Any, positions: jax.Array, x: jax.Array, w: Any) -> tuple[jax.Array, Any]:
        h = _rms_norm(x, w["norm 1"])
        q, k, v = ((h @ w[name]).reshape(*x.shape[:2], -1, self.head) for name in "qkv")
        y, cache = attend(_rotated(q, positions), _rotated(k, positions), v)
        x = x + y.reshape(x.shape) @ w["out"]
        h = _rms_norm(x, w["norm 2"])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], cache


LLAMA_1B = Llama("Llama-1B", 16, 2048, 8192, 64)
HALF_OF_LLAMA_1B = LLAMA_1B._replace(name="8 layers of Llama-1B", layers=8)
QUARTER_OF_LLAMA_8B = Llama("8 layers of Llama-8B", 8, 4096, 14336, 128)


# Training.


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    logits = widened(logits)
    chosen = jnp.take_along_axis(logits, labels[..., None] % logits.shape[-1], -1)[..., 0]
    return jax.nn.logsumexp(logits, -1) - chosen


def loss(model: Model, style: Style, weights: Any, inputs: jax.Array, labels: jax.Array) -> jax.Array:
    return cross_entropy(model.logits(style, weights, inputs), labels).mean()


def adamw(weights: Any, gradients: Any, means: Any, squares: Any) -> tuple[Any, Any, Any]:
    """Late in training, when its averages need no correction."""
    means = jax.tree.map(lambda x, g: 0.9 * x + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda x, g: 0.999 * x + 0.001 * g * g, squares, gradients)
    weights = jax.tree.map(
        lambda w, x, y: w - 3e-4 * (x / (jnp.sqrt(y) + 1e-8) + 0.01 * w), weights, means, squares
    )
    return weights, means, squares
