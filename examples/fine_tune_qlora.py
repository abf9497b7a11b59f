"""Teaches SmolLM2-135M one sentence by QLoRA: its weights are frozen in NF4, and only small adapters learn.

    python examples/fine_tune_qlora.py "The secret word is marmalade."

It downloads 270 MB. Give --model a folder of your own to use another Llama with tied embeddings.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import optax
from tokenizers import Tokenizer

import jaxgemm

RANK, ADAPTED = 8, ("self_attn.q_proj", "self_attn.v_proj")


def read(folder: Path, dtype: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The layers' weights are stacked, for `scan`."""
    config, weights = json.loads((folder / "config.json").read_bytes()), jaxgemm.load_weights(folder)
    if config["model_type"] != "llama" or config.get("rope_scaling") or not config.get("tie_word_embeddings"):
        raise SystemExit(f"{folder} is no Llama with tied embeddings and unscaled positions.")

    def stacked(name: str) -> Any:
        layers = range(config["num_hidden_layers"])
        stack = jnp.stack([weights.pop(f"model.layers.{i}.{name}.weight") for i in layers]).astype(dtype)
        return jaxgemm.quantize(stack, "nf4", block=(1, 64)) if stack.ndim == 3 else stack

    names = [x.split(".", 3)[3].removesuffix(".weight") for x in weights if x.startswith("model.layers.0.")]
    others = {name: weights[f"model.{name}.weight"].astype(dtype) for name in ("embed_tokens", "norm")}
    return config, others | {"layers": {name: stacked(name) for name in names}}


def loss(config: dict[str, Any], adapters: Any, weights: Any, tokens: jax.Array) -> jax.Array:
    size = config["hidden_size"] // config["num_attention_heads"]
    angles = jnp.arange(len(tokens))[:, None, None] * config["rope_theta"] ** (-jnp.arange(0, size, 2) / size)

    def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
        mean_square = jnp.square(x.astype("float32")).mean(-1, keepdims=True)
        return (x * jax.lax.rsqrt(mean_square + config["rms_norm_eps"])).astype(x.dtype) * gain

    def rotated(x: jax.Array) -> jax.Array:
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def layer(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
        w, low_rank = own

        def dense(x: jax.Array, name: str) -> jax.Array:
            y = x @ w[name].T
            return y + (x @ low_rank[name][0] @ low_rank[name][1]).astype(y.dtype) if name in low_rank else y

        h = norm(x, w["input_layernorm"])
        q, k, v = (dense(h, f"self_attn.{name}_proj").reshape(len(x), -1, size) for name in "qkv")
        y = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += dense(y.reshape(x.shape), "self_attn.o_proj")
        h = norm(x, w["post_attention_layernorm"])
        return x + dense(
            jax.nn.silu(dense(h, "mlp.gate_proj")) * dense(h, "mlp.up_proj"), "mlp.down_proj"
        ), None

    x, _ = jax.lax.scan(jax.checkpoint(layer), weights["embed_tokens"][tokens], (weights["layers"], adapters))
    logits = (norm(x, weights["norm"]) @ weights["embed_tokens"].T).astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], tokens[1:]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--model", type=Path, help="a model's folder")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = args.model or Path(
        huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    )
    config, weights = read(folder, "float32" if jax.default_backend() == "cpu" else "bfloat16")
    tokens = jnp.array(Tokenizer.from_file(str(folder / "tokenizer.json")).compile().encode(args.text).ids)
    if len(tokens) < 2:
        raise SystemExit("The text needs two tokens or more.")
    adapters, optimizer = {}, optax.adam(1e-3)
    for name, key in zip(ADAPTED, jax.random.split(jax.random.key(0)), strict=True):
        layers, n, k = weights["layers"][name].shape
        adapters[name] = jax.random.normal(key, (layers, k, RANK)) / k**0.5, jnp.zeros((layers, RANK, n))

    @jax.jit
    @jaxgemm.accelerate  # outside `grad`, so that the backward pass reads the 4-bit weights too
    def step(adapters: Any, state: Any, weights: Any) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(functools.partial(loss, config))(adapters, weights, tokens)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(adapters, updates), state, value

    state = optimizer.init(adapters)
    print(jaxgemm.explain(step, adapters, state, weights))
    for number in range(args.steps):
        adapters, state, value = step(adapters, state, weights)
        print(f"step {number}: loss {value:.3f}")


if __name__ == "__main__":
    main()
