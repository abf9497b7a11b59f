"""Attention as models spell it. A form takes q, k and v as (batch, positions, heads, width), and a bias."""

import math

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from oracle import normal

FORMS, NEAR_MISSES = {}, {}


def form(function):
    return FORMS.setdefault(function.__name__, function)


def near_miss(function):
    return NEAR_MISSES.setdefault(function.__name__, function)


def arguments(batch=2, queries=14, keys=14, heads=4, own_heads=4, width=8, dtype="float32"):
    shapes = (batch, queries, heads, width), *[(batch, keys, own_heads, width)] * 2, (heads, queries, keys)
    return normal(*shapes, dtype=dtype)


def scores(q, k):
    return jnp.einsum("bthd,bshd->bhts", q, k) / math.sqrt(q.shape[-1])


def mix(probabilities, v):
    return jnp.einsum("bhts,bshd->bthd", probabilities.astype(v.dtype), v)


def causal(q, k):
    return jnp.arange(q.shape[1])[:, None] >= jnp.arange(k.shape[1])


def documents(q):
    """Ids that depend on an argument, as a batch's do."""
    return jnp.cumsum(lax.stop_gradient(q)[..., 0, 0] > 0.75, 1)


def is_padding(k):
    """The whole of the first sequence is."""
    return jnp.arange(k.shape[1]) >= jnp.arange(len(k))[:, None] * 9 + (k[:, :1, 0, 0] > 99)


@form
def plain(q, k, v, bias):
    return mix(jax.nn.softmax(scores(q, k)), v)


@form
def jax_nn(q, k, v, bias):
    return jax.nn.dot_product_attention(q, k, v)


@form
def jax_nn_grouped_causal(q, k, v, bias):
    return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], is_causal=True)


@form
def jax_nn_window(q, k, v, bias):
    return jax.nn.dot_product_attention(q, k, v, local_window_size=(3, 1), scale=0.5)


@form
def jax_nn_bias_and_mask(q, k, v, bias):
    mask = documents(q)[:, None, :, None] == documents(q)[:, None, None]
    return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], bias, mask)


@form
def jax_nn_lengths(q, k, v, bias):
    lengths = (~is_padding(k)).sum(1, dtype="int32")
    return jax.nn.dot_product_attention(q, k, v, query_seq_lengths=lengths + 3, key_value_seq_lengths=lengths)


@form
def linen(q, k, v, bias):
    mask = nn.combine_masks(
        nn.make_causal_mask(q[..., 0, 0]), nn.make_attention_mask(documents(q), documents(q), jnp.equal)
    )
    return nn.dot_product_attention(q, k, v, bias, mask)


@form
def linen_dropout(q, k, v, bias):
    return nn.dot_product_attention(q, k, v, dropout_rng=jax.random.key(1), dropout_rate=0.25)


@form
def equinox(q, k, v, bias):
    def head(q, k, v):
        return eqx.nn._attention.dot_product_attention(q, k, v, causal(q[None], k[None]))

    return jax.vmap(jax.vmap(head, 1, 1))(q, k, v)


@form
def equinox_dropout(q, k, v, bias):
    def head(q, k, v, key):
        return eqx.nn._attention.dot_product_attention(q, k, v, None, eqx.nn.Dropout(0.25), key=key)

    keys = jax.random.split(jax.random.key(1), (len(q), q.shape[2]))
    return jax.vmap(jax.vmap(head, (1, 1, 1, 0), 1))(q, k, v, keys)


@form
def transformers(q, k, v, bias):
    """A mask for the longest sequence is cut, joined to the padding, and added."""
    longest = nn.make_causal_mask(jnp.ones((1, 2 * k.shape[1]), bool), dtype=bool)
    mask = jnp.broadcast_to(longest[..., : q.shape[1], : k.shape[1]], (len(q), 1, q.shape[1], k.shape[1]))
    mask = nn.combine_masks(jnp.broadcast_to(~is_padding(k)[:, None, None], mask.shape), mask)
    added = lax.select(mask > 0, jnp.zeros(mask.shape, q.dtype), jnp.full(mask.shape, -1e30, q.dtype))
    weights = nn.dot_product_attention_weights(q, k, bias=added, deterministic=True)
    return jnp.einsum("...hqk,...khd->...qhd", weights, v)


@form
def gemma(q, k, v, bias):
    (b, t, h, d), s, positions = q.shape, k.shape[1], documents(q) + jnp.arange(q.shape[1])
    logits = jnp.einsum("BTKGH,BSKH->BTKGS", (q * d**-0.5).reshape(b, t, 2, h // 2, d), k[:, :, :2])
    logits = jnp.tanh(logits.reshape(b, t, h, s) / 3) * 3
    mask = (positions[:, None] > positions[..., None] - 5) * causal(q, k)
    probabilities = jax.nn.softmax(jnp.where(mask[:, :, None], logits, -2.3819763e38)).astype(k.dtype)
    out = jnp.einsum("BTKGS,BSKH->BTKGH", probabilities.reshape(b, t, 2, h // 2, s), v[:, :, :2])
    return out.reshape(q.shape)


@form
def maxtext(q, k, v, bias):
    """With sinks, and the division last."""
    (b, t, h, d), s = q.shape, k.shape[1]
    logits = jnp.einsum("btkgd,bskd->bkgts", q.reshape(b, t, 2, h // 2, d), k[:, :, :2]).astype("float32")
    rows, columns = (lax.broadcasted_iota("int32", (t, s), axis) for axis in (0, 1))
    mask = jnp.where((columns <= rows)[None, None, None], 0.0, -2e38)
    logits = jnp.where(mask >= -1e38, logits, -2e38).reshape(b, h, t, s)
    sinks = jnp.broadcast_to(bias[None, :, :1, :1].astype("float32"), (b, h, t, 1))
    logits = jnp.concatenate([logits, sinks], -1)
    powers = jnp.exp(logits - logits.max(-1, keepdims=True))
    total = jnp.moveaxis(powers.sum(-1, keepdims=True), -2, 1)
    powers = powers[..., :s].reshape(b, 2, h // 2, t, s).astype(v.dtype)
    return (jnp.einsum("bkgts,bskd->btkgd", powers, v[:, :, :2]).reshape(q.shape) / total).astype(q.dtype)


@form
def sinks_in_softmax(q, k, v, bias):
    logits = jnp.where(causal(q, k), scores(q, k), -jnp.inf)
    sinks = jnp.broadcast_to(bias[:, :1, :1], (*logits.shape[:-1], 1))
    return mix(jax.nn.softmax(jnp.concatenate([logits, sinks], -1))[..., :-1], v)


@form
def sinks_in_total(q, k, v, bias):
    logits, sinks = scores(q, k), bias[:, :1, :1]
    top = lax.stop_gradient(jnp.maximum(logits.max(-1, keepdims=True), sinks))
    powers = jnp.exp(logits - top)
    return mix(powers / (powers.sum(-1, keepdims=True) + jnp.exp(sinks - top)), v)


@form
def repeated_heads(q, k, v, bias):
    k, v = (jnp.repeat(x[:, :, :2], q.shape[2] // 2, 2).transpose(0, 2, 1, 3) for x in (k, v))
    logits = q.transpose(0, 2, 1, 3) @ k.mT * 0.3
    logits = jnp.where(jnp.tril(jnp.ones(logits.shape[-2:])) == 0, -jnp.inf, logits)
    return (jax.nn.softmax(logits.astype("float32")).astype(v.dtype) @ v).transpose(0, 2, 1, 3)


@form
def keys_first(q, k, v, bias):
    probabilities = jax.nn.softmax(jnp.einsum("bshd,bthd->sbth", k, q), 0)
    return jnp.einsum("bshd,sbth->bthd", v, probabilities)


@form
def one_head_and_narrow_values(q, k, v, bias):
    return jax.nn.softmax(q[0, :, 0] @ k[0, 3:, 0].T) @ v[0, 3:, 0, :5]


@form
def shared_keys(q, k, v, bias):
    return jnp.einsum(
        "bhts,bsd->bthd", jax.nn.softmax(jnp.einsum("bthd,bsd->bhts", q, k[:, :, 0])), v[:, :, 0]
    )


@form
def shared_queries(q, k, v, bias):
    return mix(jax.nn.softmax(jnp.einsum("thd,bshd->bhts", q[0], k)), v)


@form
def itself(q, k, v, bias):
    return mix(jax.nn.softmax(scores(q, q)), q)


@form
def alibi(q, k, v, bias):
    slopes = 2.0 ** -jnp.arange(1, q.shape[2] + 1)[:, None, None]
    distance = jnp.abs(jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1]))
    return mix(jax.nn.softmax(scores(q, k) - slopes * distance + jnp.where(causal(q, k), 0, -1e9)), v)


@form
def numpy_mask(q, k, v, bias):
    return mix(jax.nn.softmax(scores(q, k) + np.triu(np.full(bias.shape[1:], -np.inf, "float32"), 1)), v)


@form
def chunks(q, k, v, bias):
    i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    return mix(jax.nn.softmax(jnp.where((i // 5 == j // 5) | (j % 7 == 0), scores(q, k), -1e9)), v)


@form
def learned_bias(q, k, v, bias):
    return mix(jax.nn.softmax(scores(q, k) + bias), v)


@form
def learned_temperature(q, k, v, bias):
    return mix(jax.nn.softmax(scores(q, k) * jnp.exp(bias[:, :1, :1] / 4)), v)


@form
def masked_rows_give_the_mean(q, k, v, bias):
    return mix(jax.nn.softmax(jnp.where(is_padding(k)[:, None, None], -1e30, scores(q, k))), v)


@form
def masked_rows_give_nan(q, k, v, bias):
    return mix(jax.nn.softmax(jnp.where(is_padding(k)[:, None, None], -jnp.inf, scores(q, k))), v)


@form
def masked_rows_give_zeros(q, k, v, bias):
    return mix(jax.nn.softmax(scores(q, k), where=~is_padding(k)[:, None, None]), v)


@form
def masked_rows_are_cleared(q, k, v, bias):
    mask = ~is_padding(k)[:, None, None]
    return mix(jnp.where(mask, jax.nn.softmax(scores(q, k) + jnp.log(mask)), 0), v)


@form
def masked_rows_under_dropout(q, k, v, bias):
    probabilities = jax.nn.softmax(jnp.where(is_padding(k)[:, None, None], -jnp.inf, scores(q, k)))
    return mix(nn.Dropout(0.9).apply({}, probabilities, False, rng=jax.random.key(0)), v)


@form
def strictly_causal(q, k, v, bias):
    mask = jnp.arange(q.shape[1])[:, None] > jnp.arange(k.shape[1])
    return mix(jax.nn.softmax(jnp.where(mask, scores(q, k), -1e30)), v)


@form
def log_sum_exp(q, k, v, bias):
    logits = scores(q, k)
    return mix(jnp.exp(logits - jax.nn.logsumexp(logits, -1, keepdims=True)), v)


@form
def log_softmax(q, k, v, bias):
    return mix(jnp.exp(jax.nn.log_softmax(scores(q, k))), v)


@form
def no_maximum(q, k, v, bias):
    powers = jnp.exp(scores(q, k))
    return mix(powers * (1 / powers.sum(-1, keepdims=True)), v)


@form
def frozen_keys(q, k, v, bias):
    return plain(q, lax.stop_gradient(k), v, bias)


# These must keep their meaning, wherever they run.


@near_miss
def softmax_over_queries(q, k, v, bias):
    return mix(jax.nn.softmax(scores(q, k), -2), v)


@near_miss
def softmax_over_heads_too(q, k, v, bias):
    return mix(jax.nn.softmax(scores(q, k), (1, 3)), v)


@near_miss
def returned_probabilities(q, k, v, bias):
    probabilities = jax.nn.softmax(scores(q, k))
    return mix(probabilities, v) + probabilities.var()


@near_miss
def frozen_total(q, k, v, bias):
    powers = jnp.exp(scores(q, k))
    return mix(powers / lax.stop_gradient(powers.sum(-1, keepdims=True)), v)


@near_miss
def half_of_the_gradient(q, k, v, bias):
    probabilities = jax.nn.softmax(scores(q, k))
    return mix((probabilities + lax.stop_gradient(probabilities)) / 2, v)


@near_miss
def clipped_gradient(q, k, v, bias):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, x: (jnp.clip(x, -6, 6),))
    return mix(same(jax.nn.softmax(scores(q, k))), 3 * v)


@near_miss
def clipped_probabilities(q, k, v, bias):
    return mix(jnp.minimum(jax.nn.softmax(4 * scores(q, k)), 0.9999), v)


@near_miss
def squared_probabilities(q, k, v, bias):
    return mix(jax.nn.softmax(scores(q, k)) ** 2, v)


@near_miss
def total_plus_a_little(q, k, v, bias):
    logits = scores(q, k)
    powers = jnp.exp(logits - logits.max(-1, keepdims=True))
    return mix(powers / (powers.sum(-1, keepdims=True) + 1e-3), v)


@near_miss
def talking_heads(q, k, v, bias):
    return mix(jax.nn.softmax(jnp.einsum("bhts,hg->bgts", scores(q, k), bias[:, 0, : len(bias)])), v)


@near_miss
def transposed_probabilities(q, k, v, bias):
    return mix(jax.nn.softmax(scores(q, k)).mT, v)


@near_miss
def symmetric_scores(q, k, v, bias):
    logits = scores(q, k)
    return mix(jax.nn.softmax(logits + logits.mT), v)


@near_miss
def masked_after_softmax(q, k, v, bias):
    weights = jax.nn.softmax(scores(q, k)) * causal(q, k)
    return mix(weights / weights.sum(-1, keepdims=True), v)


@near_miss
def two_values(q, k, v, bias):
    probabilities = jax.nn.softmax(scores(q, k))
    return mix(probabilities, v) * mix(probabilities, k)


@near_miss
def difference_of_two(q, k, v, bias):
    return mix(jax.nn.softmax(scores(q, k)) - 0.3 * jax.nn.softmax(scores(k, q)), v)


@near_miss
def sigmoid(q, k, v, bias):
    return mix(jax.nn.sigmoid(scores(q, k)), v)


@near_miss
def softmax_with_a_rule(q, k, v, bias):
    with jax.softmax_custom_jvp(True):
        return plain(q, k, v, bias)


@near_miss
def frozen_probabilities(q, k, v, bias):
    return mix(lax.stop_gradient(jax.nn.softmax(scores(q, k))), v)


@near_miss
def large_scores_are_dropped(q, k, v, bias):
    logits = scores(8 * q, k)
    return mix(jnp.where(logits > 12, 0, jax.nn.softmax(logits)), v)


@near_miss
def clipped_exponent(q, k, v, bias):
    logits = scores(8 * q, k)
    powers = jnp.exp(jnp.minimum(logits - logits.max(-1, keepdims=True), 9))
    return mix(powers / powers.sum(-1, keepdims=True), v)


@near_miss
def jax_nn_residual(q, k, v, bias):
    out, log_sum = jax.nn.dot_product_attention(q, k, v, return_residual=True)
    return out + log_sum[..., None]
