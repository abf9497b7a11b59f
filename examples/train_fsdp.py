"""Trains a small transformer on its own source, with FSDP on an automatic mesh.

    python examples/train_fsdp.py

It uses every GPU. Without one it makes four virtual CPU devices, and interprets the kernels there.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

import jaxgemm

WIDTH, HEAD, LAYERS, BYTES = 128, 32, 2, 256


def initial_weights(key: jax.Array) -> dict[str, Any]:
    sizes = {"qkv": (1, 3), "out": (1, 1), "gate": (1, 2), "up": (1, 2), "down": (2, 1)}
    table, *keys = jax.random.split(key, len(sizes) + 1)
    layers = {
        name: jax.random.normal(key, (LAYERS, k * WIDTH, n * WIDTH)) / (4 * k * WIDTH) ** 0.5
        for key, (name, (k, n)) in zip(keys, sizes.items(), strict=True)
    }
    return {"table": jax.random.normal(table, (BYTES, WIDTH)) / WIDTH**0.5, "layers": layers}


def block(x: jax.Array, w: dict[str, jax.Array]) -> tuple[jax.Array, None]:
    x = jax.lax.with_sharding_constraint(x, jax.P("fsdp"))
    q, k, v = jnp.split((jax.nn.standardize(x) @ w["qkv"]).reshape(*x.shape[:2], -1, HEAD), 3, 2)
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["out"]
    h = jax.nn.standardize(x)
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None


def loss(weights: dict[str, Any], text: jax.Array) -> jax.Array:
    x, _ = jax.lax.scan(jax.checkpoint(block), weights["table"][text[:, :-1]], weights["layers"])
    logits = jax.nn.standardize(x) @ weights["table"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps

    jax.config.update("jax_num_cpu_devices", 4)
    mesh, optimizer = Mesh(jax.devices(), "fsdp"), optax.adamw(3e-3)
    jax.set_mesh(mesh)

    def step(weights: Any, state: Any, text: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(weights, text)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, value

    fast = jaxgemm.accelerate(step, backend="pallas" if jax.default_backend() == "cpu" else None)
    fast = jax.jit(fast, donate_argnums=(0, 1))

    # Each device keeps a part of every matrix, and of the optimizer's state.
    weights = initial_weights(jax.random.key(0))
    weights = jax.device_put(weights, {"table": jax.P("fsdp"), "layers": jax.P(None, "fsdp")})
    state = optimizer.init(weights)
    source, rng = np.frombuffer(Path(__file__).read_bytes(), np.uint8), np.random.default_rng(0)
    for number in range(steps):
        starts = rng.integers(len(source) - 65, size=(2 * mesh.size, 1))
        text = jax.device_put(
            source[starts + np.arange(65)].astype("int32"), NamedSharding(mesh, jax.P("fsdp"))
        )
        if number == 0:
            print(jaxgemm.explain(fast, weights, state, text))
        weights, state, value = fast(weights, state, text)
        print(f"step {number}: loss {value:.3f}")


if __name__ == "__main__":
    main()
