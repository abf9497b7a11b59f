"""An output layer and its cross-entropy, by kernel time, beside plain JAX and the bare products."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from jaxgemm._tools.accuracy import Error, RandomArray, compare, sample, tolerance
from jaxgemm._tools.bench.cases import Bound, Case, bind_jax
from jaxgemm._tools.bench.transformers import DTYPE, cross_entropy

SIZES = (12288, 1024, 151936), (8192, 2304, 256000), (8192, 768, 50257)  # tokens, width and vocabulary


def cases(backend: str | None) -> Iterator[Case]:
    return (case(*sizes, backend, with_gradients=x) for x in (False, True) for sizes in SIZES)


def case(tokens: int, width: int, vocabulary: int, backend: str | None, *, with_gradients: bool) -> Case:
    rows, table = (
        RandomArray((tokens, width), DTYPE),
        RandomArray((vocabulary, width), DTYPE, 2 * width**-0.5),
    )

    def work(labels: jax.Array, *factors: jax.Array) -> tuple[jax.Array, ...]:
        losses, backward = jax.vjp(lambda x, w: cross_entropy(x @ w.T, labels), *factors)
        return (losses, *backward(jnp.ones_like(losses))) if with_gradients else (losses,)

    def bare(_: jax.Array, x: jax.Array, w: jax.Array) -> Bound:
        def products(x: jax.Array, w: jax.Array) -> tuple[jax.Array, ...]:
            logits = jax.lax.optimization_barrier(x @ w.T)
            return (logits @ w, logits.T @ x) if with_gradients else (logits,)

        return bind_jax(jax.jit(products), (x, w))._replace(result=None)

    def check(inputs: Sequence[jax.Array], results: Sequence[jax.Array]) -> Error:
        """Of some tokens and some words."""
        some, words = (sample(x).astype("int32") for x in (tokens, vocabulary))

        @jax.jit
        def exact(labels: jax.Array, x: jax.Array, w: jax.Array) -> Any:
            def of_token(own: Any) -> Any:
                loss, d_logits = jax.value_and_grad(cross_entropy)(w @ own[0], own[1])
                return loss, d_logits[words]

            x, w = x.astype("float64"), w.astype("float64")
            losses, d_logits = jax.lax.map(of_token, (x, labels), batch_size=256)
            d_x = jax.grad(lambda x: cross_entropy(x @ w.T, labels[some]).sum())(x[some])
            return losses, d_x, d_logits.T @ x

        with jax.enable_x64(True):
            expected = jax.device_get(exact(*inputs))
        found = jax.device_get([x[part] for x, part in zip(results, (..., some, words), strict=False)])
        return Error(*map(float, np.max([*map(compare, found, expected)], axis=0)))

    return Case(
        group="loss with both gradients" if with_gradients else "loss",
        name=f"{tokens} x {width} x {vocabulary} {DTYPE}",
        operands=(RandomArray((tokens,), "int32"), rows, table),
        output=rows,
        ours=jaxgemm.accelerate(work, backend=backend),
        xla=work,
        libraries={"bare": bare},
        check=check,
        tolerance=2 * tolerance(DTYPE, width),
        flops=2 * tokens * width * vocabulary * (3 if with_gradients else 1),
        is_whole_job=True,
    )
