"""The attention kernel: its values, on a Hopper card or else under the interpreter, and when it is chosen."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_forms import FORMS
from attention_problems import attention, check_attention
from inspection import H100, lowered_for, on_abstract
from jax.sharding import AbstractDevice
from problems import hopper, needs_kernels, on_hopper

import jaxgemm
from jaxgemm._backends.cuda.cudnn import CudnnConfig
from jaxgemm._backends.hopper.config import AttentionConfig
from jaxgemm._core import masks
from jaxgemm._core.attention import FIRST_ARRAY
from jaxgemm._core.blocks import INT8
from jaxgemm._dispatch.registry import open_backend

pytestmark = needs_kernels
SMALL = AttentionConfig(consumers=2, keys=32, queries=32)
CASES = {
    "causal, grouped, the rings wrap": (attention(150, 150, 64, heads=(1, 1, 2), mask="causal"), SMALL),
    "its gradients": (attention(150, 150, 64, heads=(1, 1, 2), mask="causal", gradients="qkv"), SMALL),
    "three consumers, odd widths, a sink": (
        attention(200, 70, 20, value_width=72, heads=(1, 1, 1), sink=True, dtype="float16"),
        AttentionConfig(consumers=3, keys=48, queries=48),
    ),
    "f32, documents, a cap": (attention(70, 130, 40, dtype="float32", mask="documents", cap=True), SMALL),
    "f32 gradients, heads first": (
        attention(70, 50, 16, dtype="float32", heads_first=True, mask="window", gradients="qkv"),
        SMALL,
    ),
    "a learned bias, dropout": (
        attention(70, 70, 16, heads=(2, 1, 1), bias=True, dropout=True, mask="array", gradients="qkvb"),
        SMALL,
    ),
    "a cache in splits, a sink": (
        attention(4, 150, 24, heads=(3, 1, 1), mask="lengths", sink=True),
        replace(SMALL, key_splits=2),
    ),
    "a cache of codes under a mask": (
        attention(6, 300, 72, heads=(1, 1, 1), mask="array", fill=-np.inf, codes=INT8),
        AttentionConfig(consumers=1, keys=64, queries=16, key_splits=1),
    ),
    "wide heads, empty rows": (
        attention(40, 70, 256, heads=(3, 1, 1), mask="lengths", fill=-np.inf, gradients="kv"),
        None,
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_values(name, capfd):
    check_attention(hopper(), *CASES[name])
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.skipif(not on_hopper(), reason="needs an NVIDIA Hopper GPU")
@pytest.mark.parametrize("values", ["random", "flat", "positive"])
@pytest.mark.parametrize("gradients", ["", "qkv"])
@pytest.mark.parametrize(("name", "config"), [("pallas", None), ("xla", CudnnConfig())])
def test_on_a_card(name, config, gradients, values):
    problem = attention(1000, 1000, 128, heads=(2, 2, 2), mask="causal", gradients=gradients)
    check_attention(open_backend(name), problem, config, values=values)


def with_gradients(form):
    return jax.value_and_grad(lambda *x: form(*x).astype("float32").sum(), (0, 1, 2))


def large(length=2048, width=128, dtype="bfloat16", batch=2):
    return [jax.ShapeDtypeStruct(x, dtype) for x in [*[(batch, length, 8, width)] * 3, (8, length, length)]]


def kernels(device, form, *args):
    with on_abstract(device):
        return [x.kernel for x in jaxgemm.explain(jaxgemm.accelerate(with_gradients(FORMS[form])), *args)]


@pytest.mark.parametrize("form", ["linen", "gemma", "maxtext", "chunks", "equinox_dropout", "alibi"])
@pytest.mark.sampled(3)
def test_forms_lower_without_an_array_of_scores(form):
    text = lowered_for(H100, jaxgemm.accelerate(with_gradients(FORMS[form]), backend="pallas"), *large(1000))
    assert "mosaic_gpu" in text
    assert "dot_general" not in text


def test_cudnn_is_taken_where_it_computes_the_same_and_is_faster():
    assert kernels(H100, "jax_nn_grouped_causal", *large()) == ["hopper_attention", "cudnn"]
    with on_abstract(H100):
        step = jaxgemm.accelerate(with_gradients(FORMS["jax_nn_grouped_causal"]))
        plans = jaxgemm.explain(step, *large())
    assert plans[1].backend == "xla"
    assert plans.totals.kernel_flops * 3 == plans.totals.flops
    assert "cudnn$fmhaSoftmaxBackward" in lowered_for(H100, step, *large())


@pytest.mark.parametrize(
    ("kind", "form", "fields", "is_taken"),
    [
        ("NVIDIA A100-SXM4-80GB", "repeated_heads", {}, True),
        ("NVIDIA GeForce RTX 4090", "plain", {"dtype": "float16"}, True),
        ("Tesla T4", "plain", {}, False),
        ("NVIDIA L4", "plain", {"width": 256}, False),
        ("NVIDIA L4", "plain", {"dtype": "float32"}, False),
        ("NVIDIA L4", "plain", {"length": 2047}, False),
        ("NVIDIA L4", "strictly_causal", {}, False),
        ("NVIDIA L4", "jax_nn_window", {}, False),
        ("NVIDIA L4", "gemma", {}, False),
    ],
)
def test_other_cards_get_cudnn(kind, form, fields, is_taken):
    found = kernels(AbstractDevice(kind, 100, "cuda"), form, *large(**fields))
    assert found == (["cudnn"] * 2 if is_taken else ["reference"] * 6)


def test_exact_f32_and_short_sequences_stay_on_xla():
    with jax.default_matmul_precision("highest"):
        assert "hopper_attention" not in kernels(H100, "plain", *large(dtype="float32"))
    assert "hopper_attention" not in kernels(H100, "plain", *large(length=8, width=32, batch=4096))


@pytest.mark.slow
def test_equal_layers_lower_one_kernel_and_memory_follows_the_length():
    def model(q, k, v):
        q, k, v = 2 * q, 2 * k, 2 * v  # arguments lack the described device, and so have another type
        for _ in range(3):
            q = jnp.tanh(jax.nn.dot_product_attention(q, k, v, is_causal=True))
        return q

    args = large(128_000, 64, batch=1)[:3]
    text = lowered_for(H100, jaxgemm.accelerate(with_gradients(model)), *args)
    assert text.count("custom_call @mosaic_gpu") == 3
    assert "128000x128000" not in text
    assert len(text) < 10e6


@pytest.mark.parametrize("mask", ["", "causal", "lengths"])
@pytest.mark.parametrize(("keys", "width", "splits"), [(1000, 16, 3), (512, 16, 1), (2200, 16, 2)])
def test_runs_of_equal_flags_give_the_table_that_all_keys_give(mask, keys, width, splits, monkeypatch):
    problem = attention(3, keys, 8, heads=(9, 1, 1), mask=mask)
    arrays = {FIRST_ARRAY: np.int32([-(2**31), -1, 0, 1, 16, 17, keys - 1, keys, 2**31 - 1])}
    assert masks._run_edges(masks.mask_of(problem.program, problem.dtype).flags)
    by_runs = jax.jit(lambda: masks.split_visits(problem, arrays, width, splits).table)()
    monkeypatch.setattr(masks, "_MOST_EDGES", -1)
    np.testing.assert_array_equal(
        by_runs, jax.jit(lambda: masks.split_visits(problem, arrays, width, splits).table)()
    )


def test_a_split_with_several_words_lists_its_tiles():
    lengths, problem = [1, 500, 512, 513, 1030, 2048], attention(1, 2048, 8, heads=(6, 1, 1), mask="lengths")
    table = jax.jit(lambda x: masks.split_visits(problem, {FIRST_ARRAY: x}, 16, 1).table)(np.int32(lengths))
    for length, (_, altered, visits, *tiles) in zip(lengths, np.reshape(table, (6, -1)), strict=True):
        whole, is_cut = length // 16, length % 16 > 0
        assert (altered, tiles[:visits]) == (is_cut, [*[whole] * is_cut, *range(whole)])
