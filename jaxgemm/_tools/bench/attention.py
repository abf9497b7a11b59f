"""Attention alone, by kernel time, beside plain JAX and cuDNN."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from jaxgemm._tools.accuracy import Error, RandomArray, compare, tolerance
from jaxgemm._tools.bench.cases import Case
from jaxgemm._tools.timing import on_cuda

_CAP = 30.0
_DOCUMENT = 600  # tokens, on average


class Layer(NamedTuple):
    batch: int
    length: int
    heads: int
    own_heads: int  # of k and v
    width: int
    is_causal: bool = False
    window: int = 0
    extra: str = ""  # "documents", "a bias" or "a soft cap"
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        sizes = "{} x {} x {} ({}) x {}".format(*self)
        details = "causal" * self.is_causal, self.window and f"a window of {self.window}", self.extra
        return ", ".join([f"{sizes} {self.dtype}", *filter(None, details)])  # type: ignore[list-item]

    def attend(
        self, implementation: Any, q: jax.Array, k: jax.Array, v: jax.Array, extra: jax.Array
    ) -> jax.Array:
        if self.extra == "a soft cap":
            scores = jnp.einsum(
                "bthd,bshd->bhts", q, k, preferred_element_type=jnp.promote_types(q.dtype, "f4")
            )
            scores = _CAP * jnp.tanh(scores * self.width**-0.5 / _CAP)
            probabilities = jax.nn.softmax(jnp.where(jnp.tri(self.length, dtype=bool), scores, -1e30))
            return jnp.einsum("bhts,bshd->bthd", probabilities.astype(v.dtype), v)
        ids = jnp.cumsum(extra % _DOCUMENT == 0, -1)
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            extra if self.extra == "a bias" else None,
            ids[:, None, :, None] == ids[:, None, None] if self.extra == "documents" else None,
            is_causal=self.is_causal,
            local_window_size=(self.window - 1, 0) if self.window else None,
            implementation=implementation,
        )


LAYERS = (
    Layer(2, 6144, 24, 8, 128, True),
    Layer(4, 4096, 16, 16, 128),
    Layer(12, 1024, 12, 12, 64, True),
    Layer(16, 1024, 32, 32, 64),
    Layer(48, 257, 16, 16, 64),
    Layer(1, 8192, 8, 4, 256, True, window=1024),
    Layer(8, 1500, 6, 6, 64, dtype="float32"),
    Layer(4, 4096, 16, 16, 128, True, extra="documents"),
    Layer(4, 4096, 16, 16, 128, extra="a bias"),
    Layer(4, 4096, 16, 16, 128, True, extra="a soft cap"),
)
# Sequences, query tokens, positions in use, and all positions.
CACHES = (1, 1, 20000, 32768), (48, 1, 1200, 4096), (8, 6, 9000, 16384), (4, 16, 3000, 4096)


def cases(backend: str | None) -> Iterator[Case]:
    yield from (case(layer, backend, with_gradients=x) for x in (False, True) for layer in LAYERS)
    yield from (over_a_cache(*x, backend) for x in CACHES)


def over_a_cache(sequences: int, queries: int, used: int, length: int, backend: str | None) -> Case:
    q, cache = (RandomArray((sequences, *x, 128), "bfloat16") for x in ((queries, 32), (length, 8)))

    def work(implementation: Any, lengths: jax.Array, *qkv: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(
            *qkv, key_value_seq_lengths=lengths, implementation=implementation
        )

    def prepare(*qkv: jax.Array) -> Sequence[jax.Array]:
        return jnp.full(sequences, used, "int32"), *qkv

    def check(inputs: Sequence[np.ndarray], result: np.ndarray) -> Error:
        q, k, v = (x[-1, :used].astype(np.float64) for x in inputs)
        weights = np.exp(
            np.einsum("thgd,shd->thgs", q.reshape(queries, 8, 4, 128), k, optimize=True) / 128**0.5
        )
        expected = np.einsum("thgs,shd->thgd", weights / weights.sum(-1, keepdims=True), v, optimize=True)
        return compare(result[-1], expected.reshape(q.shape))

    return Case(
        group="attention over a cache",
        name=f"{sequences} x {queries} x 32 (8) x 128 bfloat16, {used} of {length} positions",
        operands=(q, cache, cache),
        output=q,
        ours=jaxgemm.accelerate(functools.partial(work, None), backend=backend),
        xla=functools.partial(work, None),
        peers={"cuDNN": functools.partial(work, "cudnn")} if on_cuda() else {},
        prepare=prepare,
        prepare_peers=prepare,
        check=check,
        tolerance=tolerance("bfloat16", used),
        traffic=2 * cache.nbytes * used // length,
    )


def case(layer: Layer, backend: str | None, *, with_gradients: bool) -> Case:
    batch, length, heads, own_heads, width, *_, dtype = layer
    q, k = (RandomArray((batch, length, n, width), dtype) for n in (heads, own_heads))
    has_bias = layer.extra == "a bias"
    extra = RandomArray((heads, length, length), dtype) if has_bias else RandomArray((batch, length), "int32")

    def work(
        implementation: Any, extra: jax.Array, d_out: jax.Array, *qkv: jax.Array
    ) -> tuple[jax.Array, ...]:
        attend = functools.partial(layer.attend, implementation, extra=extra)
        if not with_gradients:
            return (attend(*qkv),)
        out, backward = jax.vjp(attend, *qkv)
        return out, *backward(d_out)

    def check(inputs: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> Error:
        """Of the first sequence, and the heads that share the first keys."""

        def part(x: np.ndarray) -> np.ndarray:
            return x[:1, :, : x.shape[2] // own_heads].astype(np.float64)

        own = inputs[0][: heads // own_heads].astype(np.float64) if has_bias else inputs[0][:1]
        with jax.enable_x64(True):
            expected = jax.device_get(jax.jit(functools.partial(work, None))(own, *map(part, inputs[1:])))
        return Error(*map(float, np.max([*map(compare, map(part, results), expected)], axis=0)))

    has_cudnn = dtype != "float32" and layer.extra != "a soft cap" and not (with_gradients and length % 2)
    visible = layer.window or length / (2 if layer.is_causal else 1)
    return Case(
        group="attention with gradients" if with_gradients else "attention",
        name=str(layer),
        operands=(extra, q, q, k, k),
        output=q,
        ours=jaxgemm.accelerate(functools.partial(work, None), backend=backend),
        xla=functools.partial(work, None),
        peers={"cuDNN": functools.partial(work, "cudnn")} if has_cudnn and on_cuda() else {},
        check=check,
        tolerance=tolerance(dtype, length),
        flops=int((14 if with_gradients else 4) * batch * heads * length * visible * width),
    )
