"""Losses as people write them. Each takes the logits `(batch, tokens, vocabulary)`, labels, and a mask."""

import jax
import jax.numpy as jnp
import optax
from jax import lax


def picked(x, labels, **options):
    return jnp.take_along_axis(x, labels[..., None], -1, **options)[..., 0]


def widened(x):
    return x.astype(jnp.promote_types(x.dtype, "float32"))


def mean(x, mask):
    return (x * mask).sum() / mask.sum()


def integer_labels(x, labels, mask):
    return mean(optax.softmax_cross_entropy_with_integer_labels(widened(x), labels), mask)


def one_hot(x, labels, mask):
    return optax.softmax_cross_entropy(x, jax.nn.one_hot(labels, x.shape[-1], dtype=x.dtype)).mean()


def smoothed(x, labels, mask):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, x.shape[-1]), 0.1)
    return mean(optax.softmax_cross_entropy(widened(x), targets), mask)


def by_hand(x, labels, mask):
    return -mean(picked(jax.nn.log_softmax(widened(x)), labels), mask)


def flattened(x, labels, mask):
    x = jax.nn.log_softmax(x.reshape(-1, x.shape[-1]))
    return -x[jnp.arange(len(x)), labels.ravel()].mean()


def shifted(x, labels, mask):
    return integer_labels(x[:, :-1], labels[:, 1:], mask[:, 1:])


def shifted_late(x, labels, mask):
    x = jax.nn.log_softmax(widened(x))[:, 1:].reshape(-1, x.shape[-1])
    return -picked(x, labels[:, :-1].ravel()).sum() / 9


def ignored(x, labels, mask):
    labels = jnp.where(mask > 0, labels, -100)
    return jnp.where(labels >= 0, jax.nn.logsumexp(x, -1) - picked(x, labels, fill_value=0), 0).mean()


def out_of_range(x, labels, mask):
    labels = jnp.where(mask > 0, labels, labels * 7 - x.shape[-1])
    return one_hot(x, labels, mask) - picked(jax.nn.log_softmax(x), labels, mode="clip").mean()


def capped(x, labels, mask):
    return integer_labels(3 * jnp.tanh(widened(x) / 3), labels, mask)


def z_loss(x, labels, mask):
    z = jax.nn.logsumexp(widened(x), -1)
    return mean(z - picked(x, labels) + 0.1 * z**2, mask)


@jax.custom_vjp
def _maxtext(x, targets):
    return _maxtext_forward(x, targets)[0]


def _maxtext_forward(x, targets):
    top = x.max(-1, keepdims=True)
    powers = jnp.exp(x - top)
    total = powers.sum(-1, keepdims=True)
    z = (jnp.log(total) + top)[..., 0]
    return -(targets * (x - top - jnp.log(total))).sum(-1) + 0.01 * z**2, (powers, total, z, targets)


def _maxtext_backward(saved, g):
    powers, total, z, targets = saved
    return g[..., None] * ((1 + 0.02 * z)[..., None] * powers / total - targets), None


_maxtext.defvjp(_maxtext_forward, _maxtext_backward)


def maxtext(x, labels, mask):
    return mean(_maxtext(x := widened(x), jax.nn.one_hot(labels, x.shape[-1], dtype=x.dtype)), mask)


def with_accuracy(x, labels, mask):
    return integer_labels(x, labels, mask) + (x.argmax(-1) % 5).mean()


def focal(x, labels, mask):
    p = picked(jax.nn.softmax(widened(x)), labels)
    return (-((1 - p) ** 2) * jnp.log(p)).mean()


def entropy(x, labels, mask):
    x = jax.nn.log_softmax(widened(x) / 0.7)
    return mean(0.1 * (jnp.exp(x) * x).sum(-1) - picked(x, labels), mask)


def under_vmap(x, labels, mask):
    return -jax.vmap(jax.vmap(lambda row, i: jax.nn.log_softmax(row)[i]))(x, labels).mean()


def summed_at_once(x, labels, mask):
    return -(jax.nn.one_hot(labels, x.shape[-1]) * jax.nn.log_softmax(x) * mask[..., None]).sum() / 9


def unused_words(x, labels, mask):
    x = jnp.where(jnp.arange(x.shape[-1]) % 9 == 8, -jnp.inf, x)
    return integer_labels(x, labels - (labels % 9 == 8), mask)


def soft_labels(x, labels, mask):
    targets = jax.nn.softmax(jnp.sin(labels[..., None] * jnp.arange(x.shape[-1])))
    return optax.softmax_cross_entropy(x, lax.optimization_barrier(targets)).mean()


def of_sequences(x, labels, mask):
    """As in preference tuning, a row's gradient waits for all rows of its sequence."""
    totals = (picked(jax.nn.log_softmax(widened(x)), labels) * mask).sum(1)
    return -jax.nn.log_sigmoid((totals[0] - totals[1]) / 9)


FORMS = {
    form.__name__: form
    for form in (
        *(
            integer_labels,
            one_hot,
            smoothed,
            by_hand,
            flattened,
            shifted,
            shifted_late,
            ignored,
            out_of_range,
        ),
        *(capped, z_loss, maxtext, with_accuracy, focal, entropy, under_vmap, summed_at_once, unused_words),
        *(soft_labels, of_sequences),
    )
}
HEADS = {
    "tied": lambda h, w, bias: h @ w.T,
    "with a bias": lambda h, w, bias: jnp.einsum("btd,vd->btv", h, w) + bias,
    "weights first": lambda h, w, bias: jax.vmap(jax.vmap(lambda row: w @ row + bias))(h),
}
