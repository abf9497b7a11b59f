"""Continues a text with a Llama-family model from a GGUF file, such as SmolLM2's in Q4_0, in plain JAX.

pip install ".[pocl,examples]"
python examples/generate_text.py SmolLM2-135M-Instruct-Q4_0.gguf "The capital of France is"
"""

import argparse
import functools
import time
from collections.abc import Mapping
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jaxgemm

Cache = list[tuple[jax.Array, jax.Array]]


def step(
    settings: Mapping[str, Any], w: Mapping[str, Any], token: jax.Array, position: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    """The logits after one more token."""
    context, key_heads, size = cache[0][0].shape
    angles = position * settings["llama.rope.freq_base"] ** (-jnp.arange(0, size, 2) / size)

    def norm(x: jax.Array, name: str) -> jax.Array:
        mean_square = (x * x).mean(-1, keepdims=True) + settings["llama.attention.layer_norm_rms_epsilon"]
        return x * jax.lax.rsqrt(mean_square) * w[f"{name}.weight"]

    def dense(x: jax.Array, name: str) -> jax.Array:
        return x @ w[f"{name}.weight"].T

    def rotated(x: jax.Array) -> jax.Array:  # GGUF keeps the two halves of each pair side by side
        (a, b), cos, sin = jnp.unstack(x.reshape(-1, size // 2, 2), axis=-1), jnp.cos(angles), jnp.sin(angles)
        return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(-1, size)

    x, written = jnp.take(w["token_embd.weight"], token[None], 0), []
    for layer, (keys, values) in enumerate(cache):
        y = norm(x, f"blk.{layer}.attn_norm")
        q, k, v = (dense(y, f"blk.{layer}.attn_{name}") for name in "qkv")
        keys, values = keys.at[position].set(rotated(k)), values.at[position].set(v.reshape(-1, size))
        scores = jnp.einsum("hgd,thd->hgt", rotated(q).reshape(key_heads, -1, size), keys) * size**-0.5
        attention = jax.nn.softmax(jnp.where(jnp.arange(context) <= position, scores, -jnp.inf))
        x += dense(jnp.einsum("hgt,thd->hgd", attention, values).reshape(1, -1), f"blk.{layer}.attn_output")
        y = norm(x, f"blk.{layer}.ffn_norm")
        gated = jax.nn.silu(dense(y, f"blk.{layer}.ffn_gate")) * dense(y, f"blk.{layer}.ffn_up")
        x += dense(gated, f"blk.{layer}.ffn_down")
        written.append((keys, values))
    return dense(norm(x, "output_norm"), "output" if "output.weight" in w else "token_embd")[0], written


def read(path: str) -> tuple[dict[str, Any], dict[str, Any]]:
    reader = gguf.GGUFReader(path)
    settings = {name: field.contents() for name, field in reader.fields.items()}
    floats = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16
    weights = {
        x.name: jnp.asarray(x.data, "float32") if x.tensor_type in floats else jaxgemm.Quantized.from_gguf(x)
        for x in reader.tensors
    }
    if settings["general.architecture"] != "llama" or "rope_freqs.weight" in weights:
        raise SystemExit(f"{path} is no llama, or scales its positions, which this example does not.")
    return settings, weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("text")
    parser.add_argument("--tokens", type=int, default=64, help="how many to add (default: 64)")
    parser.add_argument(
        "--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model's repository"
    )
    parser.add_argument("--backend", choices=("opencl", "xla"), help="default: the fastest known")
    args = parser.parse_args()
    settings, weights = read(args.model)
    tokenizer = Tokenizer.from_file(hf_hub_download(args.tokenizer, "tokenizer.json")).compile()
    if not (tokens := tokenizer.encode(args.text).ids) or args.tokens < 1:
        parser.error("give some text, and at least one token to add")

    fast = jaxgemm.accelerate(functools.partial(step, settings), backend=args.backend)
    # The jitted function closes over the weights, so they are uploaded only once.
    fast_step = jax.jit(functools.partial(fast, weights), donate_argnums=2)
    size = settings["llama.embedding_length"] // settings["llama.attention.head_count"]
    shape = (context := len(tokens) + args.tokens), settings["llama.attention.head_count_kv"], size
    cache = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(settings["llama.block_count"])]
    seconds = []
    for position in range(context - 1):
        start = time.perf_counter()
        logits, cache = fast_step(np.int32(tokens[position]), np.int32(position), cache)
        best = int(np.argmax(np.asarray(logits)))
        seconds.append(time.perf_counter() - start)
        tokens += [best] * (position + 1 == len(tokens))
    print(tokenizer.decode(tokens))
    print(f"\n{1 / np.median(seconds):.1f} tokens a second, after {seconds[0]:.1f} s for the first")


if __name__ == "__main__":
    main()
