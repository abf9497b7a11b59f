"""Attention as a kernel is asked for it: `(softmax(score(q @ k.T)) * weight) @ v`, or its gradients.

Axes are labelled, and each array has them in an order of its own. Keys and values lack the labels along which
heads share them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxgemm._core.blocks import Shape
from jaxgemm._core.program import Program

Labels = tuple[int, ...]
QUERIES, KEYS, WIDTH, VALUE_WIDTH = range(4)  # labels. All further ones are the batch's
QUERY_INDEX, KEY_INDEX, D_SCORE, FIRST_ARRAY = range(4)  # inputs of the program
SCORE, WEIGHT, D_PRODUCT, D_BIAS = range(4)  # and its results
FEW_QUERIES = 128  # with all heads that share their keys. These take the time in which k and v are read
_F32 = np.dtype(np.float32)


class Tensor(NamedTuple):
    labels: Labels
    dtype: np.dtype


@dataclass(frozen=True, kw_only=True)
class Attention:
    """The program takes the products of q and k. Its results are:

    - the scores, of which the softmax is taken;
    - the weights, which multiply the probabilities, as dropout does;
    - in a backward pass, the cotangent of the products, given that of the scores;
    - and there, if `d_bias` is wanted, the terms of that sum.

    A row's statistics are its largest score, and the sum of its exponentials against that.
    """

    sizes: Shape  # of each label
    q: Tensor  # q, k, v and d_out have their widths last, and one type unless k or v holds 8-bit codes
    k: Tensor
    v: Tensor
    out: Tensor
    program: Program
    inputs: tuple[Tensor, ...] = ()
    sink: Tensor | None = None  # one more score in each row, whose value is 0
    zero_if_masked: bool = False  # a row whose scores are all -inf gives zeros, and not NaN
    precision: jax.lax.Precision = jax.lax.Precision.DEFAULT
    # "any" serves a backward pass, which needs only `top + log(total)`.
    statistics: Literal["", "any", "exact"] = ""
    d_out: Tensor | None = None  # makes it a backward pass,
    gradients: tuple[tuple[str, Tensor], ...] = ()  # for some of d_q, d_k, d_v and d_bias

    @property
    def batch(self) -> Labels:
        return tuple(range(VALUE_WIDTH + 1, len(self.sizes)))

    @property
    def dtype(self) -> np.dtype:
        return self.q.dtype

    def shape(self, labels: Sequence[int]) -> Shape:
        return tuple(self.sizes[label] for label in labels)

    def size(self, labels: Sequence[int]) -> int:
        return math.prod(self.shape(labels))

    @property
    def scores(self) -> int:
        return self.size((*self.batch, QUERIES, KEYS))

    @property
    def rows(self) -> Tensor:
        """Of each statistic."""
        return Tensor((*self.batch, QUERIES), _F32)

    @property
    def given(self) -> Mapping[Any, Tensor]:
        """The arguments by name. The program's arrays go by their numbers as its inputs."""
        found: dict[Any, Tensor] = {"q": self.q, "k": self.k, "v": self.v}
        if self.d_out:
            found |= {"out": self.out, "top": self.rows, "total": self.rows, "d_out": self.d_out}
        return found | ({"sink": self.sink} if self.sink else {}) | dict(enumerate(self.inputs, FIRST_ARRAY))

    @property
    def wanted(self) -> Mapping[str, Tensor]:
        statistics = dict.fromkeys(("top", "total") if self.statistics else (), self.rows)
        return dict(self.gradients) if self.d_out else {"out": self.out, **statistics}

    def named(self, arguments: Sequence[Any]) -> dict[Any, Any]:
        return dict(zip(self.given, arguments, strict=True))

    @property
    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.shape(x.labels), x.dtype) for x in self.given.values()]

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.shape(x.labels), x.dtype) for x in self.wanted.values()]

    def forward(self) -> "Attention":
        """The pass whose results a backward pass reads."""
        return replace(
            self, program=self.program.only(SCORE, WEIGHT), d_out=None, gradients=(), statistics="any"
        )

    @property
    def flops(self) -> int:
        """Of the products as written, masked scores included."""
        return 2 * self.scores * (self.sizes[WIDTH] + self.sizes[VALUE_WIDTH]) * (2 if self.d_out else 1)

    @property
    def summary(self) -> str:
        """`heads (of k and v) x queries x keys x width`."""
        (queries, keys, width, value_width, *_), heads = self.sizes, self.size(self.batch)
        own = self.size(self.k.labels) // (keys * width)
        sizes = f"{heads}{f' ({own})' * (own < heads)} x {queries}x{keys}x{width}"
        name = "attention's gradients" if self.d_out else "attention"
        return f"{name} {sizes}{f'/{value_width}' * (value_width != width)} {self.dtype}"
