"""Axis labels, as in einsum: axes with the same label have the same size and move together."""

from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._core.blocks import Shape

Labels = tuple[int, ...]
Sizes = Mapping[int, int]
ROWS, GROUP, K, N = range(4)  # of a grouped product


def new_label(*used: Iterable[int]) -> int:
    return 1 + max((label for labels in used for label in labels), default=-1)


def among(labels: Iterable[int], others: Sequence[int]) -> Labels:
    return tuple(label for label in labels if label in others)


def without(labels: Iterable[int], others: Sequence[int]) -> Labels:
    return tuple(label for label in labels if label not in others)


def insert_label(labels: Labels, axis: int | None, label: int) -> Labels:
    return labels if axis is None else (*labels[:axis], label, *labels[axis:])


def shape_of(labels: Labels, sizes: Sizes) -> Shape:
    return tuple(sizes[label] for label in labels)


def reorder(x: jax.Array, labels: Labels, order: Labels) -> jax.Array:
    return lax.transpose(x, [labels.index(label) for label in order])


def align(x: jax.Array, labels: Labels, target: Labels) -> jax.Array:
    """`x` with its axes where `target` has them, and axes of size 1 for the labels that it lacks."""
    missing = [axis for axis, label in enumerate(target) if label not in labels]
    return lax.expand_dims(reorder(x, labels, among(target, labels)), missing)


def sum_to(x: jax.Array, labels: Labels, target: Labels) -> jax.Array:
    """The transpose of `align`."""
    summed = jnp.sum(x, [axis for axis, label in enumerate(labels) if label not in target])
    return reorder(summed, among(labels, target), target)
