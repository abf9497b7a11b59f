"""Continues a text with a Llama-family model from a GGUF file, such as SmolLM2's in Q4_0, in plain JAX.

pip install ".[pocl,examples]"
python examples/generate_text.py SmolLM2-135M-Instruct-Q4_0.gguf "The capital of France is"
"""

import argparse
import functools
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jaxgemm

Cache = list[tuple[jax.Array, jax.Array]]
# A file with any other setting or tensor is another model than `step` computes.
SETTINGS = re.compile(
    r"llama\.(block_count|context_length|embedding_length|feed_forward_length|vocab_size"
    r"|attention\.(head_count|head_count_kv|key_length|value_length|layer_norm_rms_epsilon)"
    r"|rope\.(dimension_count|freq_base|scale_linear|scaling\.(type|factor|original_context_length|finetuned)))"
)
TENSORS = re.compile(
    r"(token_embd|output|output_norm|rope_freqs|blk\.\d+\.(attn|ffn)_norm)\.weight"
    r"|blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down))\.(weight|bias)"
)


def position_scale(settings: Mapping[str, Any]) -> float:
    """Of linear RoPE scaling, under its present name or its older one."""
    factor = settings.get("llama.rope.scaling.factor", settings.get("llama.rope.scale_linear"))
    return factor if factor and settings.get("llama.rope.scaling.type") != "none" else 1.0


def head_size(settings: Mapping[str, Any]) -> int:
    usual = settings["llama.embedding_length"] // settings["llama.attention.head_count"]
    return settings.get("llama.attention.key_length", usual)


def unsupported(settings: Mapping[str, Any], tensors: Iterable[str]) -> list[str]:
    if settings["general.architecture"] != "llama":
        return [f"the architecture {settings['general.architecture']}"]
    sizes = "llama.rope.dimension_count", "llama.attention.value_length"
    allowed = dict.fromkeys(sizes, (head_size(settings),)) | {"llama.rope.scaling.type": ("none", "linear")}
    allowed |= {"split.count": (0, 1), "llama.expert_count": (0,), "llama.expert_used_count": (0,)}
    return [
        *(f"{name} = {x}" for name, x in settings.items() if name in allowed and x not in allowed[name]),
        *(x for x in settings if x.startswith("llama.") and x not in allowed and not SETTINGS.fullmatch(x)),
        *(x for x in tensors if not TENSORS.fullmatch(x)),
    ]


def step(
    settings: Mapping[str, Any], w: Mapping[str, Any], token: jax.Array, position: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    """The logits after one more token."""
    context, key_heads, size = cache[0][0].shape
    frequencies = settings.get("llama.rope.freq_base", 10000.0) ** (-jnp.arange(0, size, 2) / size)
    angles = position / position_scale(settings) * frequencies / w.get("rope_freqs.weight", 1)

    def norm(x: jax.Array, name: str) -> jax.Array:
        mean_square = (x * x).mean(-1, keepdims=True) + settings["llama.attention.layer_norm_rms_epsilon"]
        return x * jax.lax.rsqrt(mean_square) * w[f"{name}.weight"]

    def dense(x: jax.Array, name: str) -> jax.Array:
        y = x @ w[f"{name}.weight"].T
        return y + w[f"{name}.bias"] if f"{name}.bias" in w else y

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
    if found := unsupported(settings, (x.name for x in reader.tensors)):
        raise SystemExit(f"{path} has {', '.join(found[:5])}, which this example does not compute.")
    floats = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16
    weights = {
        x.name: jnp.asarray(x.data, "float32") if x.tensor_type in floats else jaxgemm.Quantized.from_gguf(x)
        for x in reader.tensors
    }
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
    key_heads = settings.get("llama.attention.head_count_kv", settings["llama.attention.head_count"])
    shape = (context := len(tokens) + args.tokens), key_heads, head_size(settings)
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
