"""A model's Hopper kernels are compiled beside its lowering."""

import time

import jax
import jax.numpy as jnp
import pytest
from inspection import H100, lowered_for
from problems import needs_kernels, on_hopper

from jaxgemm import accelerate
from jaxgemm._backends.cuda import precompile

X, W = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((64, 64), (64, 64)))


def model(x, w):
    return x @ w, w @ x, jnp.tanh(x @ x)


@pytest.fixture
def compiled(monkeypatch):
    """The hashes of the kernels whose compilation has ended well. Without a card, it only takes time."""
    hashes, compile_one = [], precompile._compile if on_hopper() else lambda _: time.sleep(0.2)

    def recording(attributes):
        compile_one(attributes)
        hashes.append(attributes["kernel_hash"])

    monkeypatch.setattr(precompile, "_compile", recording)
    return hashes


@needs_kernels
def test_each_distinct_kernel_is_compiled_once_before_lowering_ends(compiled, monkeypatch):
    monkeypatch.setattr(precompile, "_is_at_hand", lambda _: True)
    lowered_for(H100, accelerate(model, backend="pallas"), X, W)
    assert len(set(compiled)) == len(compiled) == 2


@needs_kernels
@pytest.mark.skipif(on_hopper(), reason="needs a machine without a Hopper GPU")
def test_none_is_compiled_for_a_card_that_is_not_here(compiled):
    assert "mosaic_gpu" in lowered_for(H100, accelerate(lambda x, w: x @ w, backend="pallas"), X, W)
    assert compiled == []
