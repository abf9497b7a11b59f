"""Whole networks in plain JAX, as their users write them, with random weights of the real models' shapes."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Weights = Callable[..., Any]  # (name, shape, spread, mean=0) -> the array of that name


def draw(name: str, shape: tuple[int, ...], spread: float, mean: float = 0) -> np.ndarray:
    uniform = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
    return (uniform - 0.5) * np.float32(spread * 12**0.5) + np.float32(mean)


def _dense(w: Weights, name: str, x: jax.Array, width: int) -> jax.Array:
    return x @ w(name, (x.shape[-1], width), x.shape[-1] ** -0.5) + w(f"{name} bias", (width,), 0.1)


# Images.


def _conv(
    w: Weights, name: str, x: jax.Array, width: int, size: int, stride: int = 1, groups: int = 1
) -> jax.Array:
    """With its batch norm, unfolded."""
    shape = size, size, x.shape[-1] // groups, width
    kernel, padding = w(name, shape, np.prod(shape[:3]) ** -0.5), [(size // 2, size // 2)] * 2
    layouts = "NHWC", "HWIO", "NHWC"
    x = lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, layouts, groups)
    mean, variance, scale, bias = (w(f"{name} {i}", (width,), 0.1, x) for i, x in enumerate((0, 1, 1, 0)))
    return (x - mean) * (lax.rsqrt(variance + 1e-5) * scale) + bias


def resnet18(w: Weights, x: jax.Array) -> jax.Array:
    x = jax.nn.relu(_conv(w, "stem", x, 64, 7, 2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))
    for i, width in enumerate([64, 64, 128, 128, 256, 256, 512, 512]):
        stride = width // x.shape[-1]
        y = _conv(w, f"{i} second", jax.nn.relu(_conv(w, f"{i} first", x, width, 3, stride)), width, 3)
        x = jax.nn.relu(y + (_conv(w, f"{i} shortcut", x, width, 1, stride) if stride > 1 else x))
    return _dense(w, "head", x.mean((1, 2)), 1000)


def mobilenet_v2(w: Weights, x: jax.Array) -> jax.Array:
    x = jax.nn.relu6(_conv(w, "stem", x, 32, 3, 2))
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for width, blocks, stride in stages:
        for i in range(blocks):
            name = f"{width} {i}"
            y = jax.nn.relu6(_conv(w, f"{name} up", x, 6 * x.shape[-1], 1)) if width > 16 else x
            y = jax.nn.relu6(_conv(w, name, y, y.shape[-1], 3, 1 if i else stride, y.shape[-1]))
            y = _conv(w, f"{name} down", y, width, 1)
            x = x + y if i else y
    return _dense(w, "head", jax.nn.relu6(_conv(w, "last", x, 1280, 1)).mean((1, 2)), 1000)


def miniature(w: Weights, x: jax.Array) -> jax.Array:
    """One of every kind of kernel that a region has."""
    x = jax.nn.relu(_conv(w, "stem", x, 12, 5, 2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    x += _conv(w, "wide", jax.nn.relu6(_conv(w, "depthwise", x, 12, 3, groups=12)), 12, 3)
    x = _layer_norm(w, "norm", _dense(w, "up", x, 72))
    return _dense(w, "head", jax.nn.softmax(x).mean((1, 2)), 1001)


# Text.


def _layer_norm(w: Weights, name: str, x: jax.Array) -> jax.Array:
    x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-12)
    return x * w(f"{name} scale", x.shape[-1:], 0.1, 1) + w(f"{name} shift", x.shape[-1:], 0.1)


def encoder(w: Weights, tokens: jax.Array, *, layers: int, width: int, heads: int = 12) -> jax.Array:
    """BERT's, with a padding mask and mean pooling."""
    tokens, length = tokens % 30522, tokens.shape[1]
    is_word = (tokens % 8 > 0).at[:, 0].set(True)
    x = jnp.take(w("words", (30522, width), 1), tokens, 0) + w("places", (512, width), 1)[:length]
    x = _layer_norm(w, "embedding", x)
    for i in range(layers):
        q, k, v = (
            _dense(w, f"{i} {name}", x, width).reshape(-1, length, heads, width // heads) for name in "qkv"
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (width // heads) ** -0.5
        weights = jax.nn.softmax(jnp.where(is_word[:, None, None], scores, -1e9))
        y = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
        x = _layer_norm(w, f"{i} first", x + _dense(w, f"{i} out", y, width))
        y = jax.nn.gelu(_dense(w, f"{i} up", x, 4 * width), approximate=False)
        x = _layer_norm(w, f"{i} second", x + _dense(w, f"{i} down", y, width))
    return (x * is_word[..., None]).sum(1) / is_word.sum(1, keepdims=True)


class Decoder(NamedTuple):
    """Llama's. The sizes are SmolLM2-135M's."""

    layers: int = 30
    width: int = 576
    hidden: int = 1536
    heads: int = 9
    key_heads: int = 3
    vocabulary: int = 49152
    context: int = 128

    @property
    def cache_shape(self) -> tuple[int, ...]:
        return self.layers, self.context, self.key_heads, self.width // self.heads

    def parameters(self, w: Weights, stacked: bool) -> dict[str, Any]:
        """Matrices are (k, n), which XLA multiplies several times faster than (n, k)."""
        width, keys = self.width, self.width // self.heads * self.key_heads
        sides = {"q": (width, width), "k": (width, keys), "v": (width, keys), "out": (width, width)}
        sides |= {"gate": (width, self.hidden), "up": (width, self.hidden), "down": (self.hidden, width)}

        def layer(prefix: object, *stack: int) -> dict[str, Any]:
            norms = {name: w(f"{prefix} {name}", (*stack, width), 0.1, 1) for name in ("first", "second")}
            return norms | {
                name: w(f"{prefix} {name} matrix", (*stack, *x), x[0] ** -0.5) for name, x in sides.items()
            }

        layers = layer("all", self.layers) if stacked else [layer(i) for i in range(self.layers)]
        table = w("table", (self.vocabulary, width), width**-0.5)
        return {"layers": layers, "table": table, "norm": w("norm", (width,), 0.1, 1)}

    def step(
        self, params: Any, token: jax.Array, keys: jax.Array, values: jax.Array
    ) -> tuple[jax.Array, ...]:
        """One token's logits, and the caches with it written in."""
        size, position = self.width // self.heads, token % self.context
        angles = position * 1e5 ** (-jnp.arange(0, size, 2, keys.dtype) / size)

        def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
            return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale

        def rotated(x: jax.Array) -> jax.Array:
            (a, b), cos, sin = jnp.split(x.reshape(-1, size), 2, -1), jnp.cos(angles), jnp.sin(angles)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        def layer(x: jax.Array, own: Any) -> tuple[jax.Array, Any]:
            p, keys, values = own
            y = norm(x, p["first"])
            q = rotated(y @ p["q"]).reshape(self.key_heads, -1, size)
            keys = keys.at[position].set(rotated(y @ p["k"]))
            values = values.at[position].set((y @ p["v"]).reshape(-1, size))
            scores = jnp.einsum("hgd,thd->hgt", q, keys) * size**-0.5
            weights = jax.nn.softmax(jnp.where(jnp.arange(self.context) <= position, scores, -1e9))
            x += jnp.einsum("hgt,thd->hgd", weights, values).reshape(1, -1) @ p["out"]
            y = norm(x, p["second"])
            return x + (jax.nn.silu(y @ p["gate"]) * (y @ p["up"])) @ p["down"], (keys, values)

        x = jnp.take(params["table"], token[None] % self.vocabulary, 0)
        if isinstance(params["layers"], dict):
            x, caches = lax.scan(layer, x, (params["layers"], keys, values))
        else:
            written = []
            for i, p in enumerate(params["layers"]):
                x, own = layer(x, (p, keys[i], values[i]))
                written.append(own)
            caches = tuple(map(jnp.stack, zip(*written, strict=True)))
        return norm(x, params["norm"]) @ params["table"].T, *caches
