"""Answers a prompt with a Llama-family model from a GGUF file, such as SmolLM2's in Q4_0, in plain JAX.

pip install ".[pocl,examples]"
python examples/generate_text.py SmolLM2-135M-Instruct-Q4_0.gguf "What is the capital of France?"
"""

import argparse
import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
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
    settings: Mapping[str, Any], w: Mapping[str, Any], tokens: jax.Array, position: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    """The logits after these tokens, of which the first is at `position`."""
    context, key_heads, size = cache[0][0].shape
    places = position + jnp.arange(rows := tokens.size)
    frequencies = settings.get("llama.rope.freq_base", 10000.0) ** (-jnp.arange(0, size, 2) / size)
    angles = places[:, None, None] / position_scale(settings) * frequencies / w.get("rope_freqs.weight", 1)

    def norm(x: jax.Array, name: str) -> jax.Array:
        mean_square = (x * x).mean(-1, keepdims=True) + settings["llama.attention.layer_norm_rms_epsilon"]
        return x * jax.lax.rsqrt(mean_square) * w[f"{name}.weight"]

    def dense(x: jax.Array, name: str) -> jax.Array:
        y = x @ w[f"{name}.weight"].T
        return y + w[f"{name}.bias"] if f"{name}.bias" in w else y

    def rotated(x: jax.Array) -> jax.Array:  # GGUF keeps the two halves of each pair side by side
        (a, b), cos, sin = (
            jnp.unstack(x.reshape(rows, -1, size // 2, 2), axis=-1),
            jnp.cos(angles),
            jnp.sin(angles),
        )
        return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(rows, key_heads, -1)

    x, written = jnp.take(w["token_embd.weight"], tokens.reshape(-1), 0), []
    for layer, (keys, values) in enumerate(cache):
        y = norm(x, f"blk.{layer}.attn_norm")
        q, k, v = (dense(y, f"blk.{layer}.attn_{name}") for name in "qkv")
        keys = jax.lax.dynamic_update_slice_in_dim(keys, rotated(k), position, 0)
        values = jax.lax.dynamic_update_slice_in_dim(values, v.reshape(rows, -1, size), position, 0)
        scores = (
            jnp.einsum("thgd,shd->hgts", rotated(q).reshape(rows, key_heads, -1, size), keys) * size**-0.5
        )
        attention = jax.nn.softmax(jnp.where(jnp.arange(context) <= places[:, None], scores, -jnp.inf))
        x += dense(
            jnp.einsum("hgts,shd->thgd", attention, values).reshape(rows, -1), f"blk.{layer}.attn_output"
        )
        y = norm(x, f"blk.{layer}.ffn_norm")
        gated = jax.nn.silu(dense(y, f"blk.{layer}.ffn_gate")) * dense(y, f"blk.{layer}.ffn_up")
        x += dense(gated, f"blk.{layer}.ffn_down")
        written.append((keys, values))
    return dense(norm(x[-1:], "output_norm"), "output" if "output.weight" in w else "token_embd")[0], written


def read(path: str) -> tuple[dict[str, Any], dict[str, Any]]:
    reader = gguf.GGUFReader(path)
    settings = {name: field.contents() for name, field in reader.fields.items()}
    if found := unsupported(settings, (x.name for x in reader.tensors)):
        raise SystemExit(f"{path} has {', '.join(found[:5])}, which this example does not compute.")
    weights = jaxgemm.load_weights(path).items()
    return settings, {
        name: x if isinstance(x, jaxgemm.Quantized) else x.astype("float32") for name, x in weights
    }


def as_chat(settings: Mapping[str, Any], tokenizer: Tokenizer, text: str) -> str:
    """The template comes with the file, so it runs in Jinja's sandbox."""
    names = {x: settings.get(f"tokenizer.ggml.{x}_id") for x in ("bos_token", "eos_token")}
    special = {
        name: tokenizer.decode([x], skip_special_tokens=False) for name, x in names.items() if x is not None
    }
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return jinja.from_string(settings["tokenizer.chat_template"]).render(
        messages=[{"role": "user", "content": text}], add_generation_prompt=True, **special
    )


def generate(
    settings: Mapping[str, Any], model: Callable[..., Any], weights: Any, prompt: Sequence[int], most: int
) -> Iterator[int]:
    """The likeliest tokens, up to the end of the answer. `model` is `step` with its settings."""

    def choose(weights: Any, tokens: jax.Array, position: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        logits, cache = model(weights, tokens, position, cache)
        return logits.argmax(keepdims=True), cache

    first_step = next_step = functools.partial(jax.jit(choose, donate_argnums=3), weights)
    if jax.default_backend() == "cpu":  # closed-over weights are uploaded to an OpenCL device only once
        next_step = jax.jit(functools.partial(choose, weights), donate_argnums=2)
    key_heads = settings.get("llama.attention.head_count_kv", settings["llama.attention.head_count"])
    shape = len(prompt) + most, key_heads, head_size(settings)
    cache = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(settings["llama.block_count"])]
    ends = {settings.get(f"tokenizer.ggml.{x}_token_id") for x in ("eos", "eot")}
    tokens, position = jnp.asarray(prompt), 0
    for _ in range(most):
        best, cache = (next_step if position else first_step)(tokens, np.int32(position), cache)
        if best.item() in ends:
            return
        yield best.item()
        tokens, position = best, position + len(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("text")
    parser.add_argument("--tokens", type=int, default=256, help="the most to add (default: 256)")
    parser.add_argument(
        "--raw", action="store_true", help="continue the text, without the file's chat template"
    )
    parser.add_argument(
        "--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model's repository"
    )
    parser.add_argument("--backend", choices=("pallas", "opencl", "xla"), help="default: the fastest known")
    args = parser.parse_args()
    if not args.text or args.tokens < 1:
        parser.error("give some text, and at least one token to add")
    settings, weights = read(args.model)
    tokenizer = Tokenizer.from_file(hf_hub_download(args.tokenizer, "tokenizer.json")).compile()
    is_chat = "tokenizer.chat_template" in settings and not args.raw
    text = as_chat(settings, tokenizer, args.text) if is_chat else args.text
    prompt = tokenizer.encode(text, add_special_tokens=not is_chat).ids

    model = jaxgemm.accelerate(functools.partial(step, settings), backend=args.backend)
    tokens, shown, times = [] if is_chat else [*prompt], "", [time.perf_counter()]
    for token in generate(settings, model, weights, prompt, args.tokens):
        times.append(time.perf_counter())
        tokens.append(token)
        whole = tokenizer.decode(tokens).rstrip(
            "\N{REPLACEMENT CHARACTER}"
        )  # a token may end within a letter
        print(whole[len(shown) :], end="", flush=True)
        shown = whole
    first, *others = [*np.diff(times), 0.0]
    rate = f", and then {1 / np.median(others[1:-1]):.1f} tokens a second" if len(others) > 2 else ""
    print(f"\n\n{first:.1f} s for compiling and the prompt{rate}")


if __name__ == "__main__":
    main()
