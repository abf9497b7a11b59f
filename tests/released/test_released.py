"""What users have stored opens whole. A fixture comes from its format's first release: never edit it."""

import contextlib
import dataclasses
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import jaxgemm
from jaxgemm import OpenCLConfig
from jaxgemm._dispatch import records, registry

HERE = Path(__file__).parent
HOPPER = AbstractDevice("NVIDIA H100 80GB HBM3", 132, "gpu")
TPU = AbstractDevice("TPU v5 lite", 1, "tpu")
CONFIGS = [
    OpenCLConfig("native", m0=4, n0=4, k0=4),
    OpenCLConfig("reshaped_rhs", m0=3, n0=8, k0=2, h0=2, rhs_interleave=True, local_size=(2, 4)),
    OpenCLConfig(
        "reshaped", m0=4, n0=4, k0=4, v0=2, h0=2, lhs_transpose=True, lhs_interleave=True, rhs_transpose=True
    ),
    OpenCLConfig("reshaped_rhs", m0=5, n0=4, k0=4, h0=16, rhs_interleave=True, rhs_image=True),
]


def unpickled(name):
    return pickle.loads((HERE / f"{name}.pickle").read_bytes())


def test_packed_weights_multiply_as_they_did(backend):
    rng = np.random.default_rng(0)
    for packed, weights in unpickled("packed_1").values():
        np.testing.assert_array_equal(packed.unpack(), weights)
        transposed = weights.shape[-1] == 7
        a = rng.standard_normal((5, 7)).astype(weights.dtype)
        options = {"transpose_b": transposed, "out_dtype": "float32", "precision": "highest"}
        expected = np.float64(a) @ np.float64(weights.mT if transposed else weights)
        np.testing.assert_allclose(jaxgemm.gemm(a, packed, backend=backend, **options), expected, atol=1e-5)


def test_configs_are_the_same_and_run(opencl):
    configs = unpickled("opencl_config_1")
    assert configs == CONFIGS
    a, b = np.random.default_rng(0).standard_normal((2, 19, 19), np.float32)
    for config in configs[:3]:  # the last needs images
        np.testing.assert_allclose(jaxgemm.gemm(a, b, config=config), np.float64(a) @ b, atol=1e-5)


def test_quantized_weights_mean_what_they_did(kernels):
    for weights, _, expected in unpickled("quantized_1"):
        identity = np.eye(expected.shape[-2], dtype="float32")
        result = jaxgemm.matmul(identity, weights, precision="highest", backend=kernels)
        np.testing.assert_array_equal(result, expected)


def test_the_leaves_of_quantized_weights_are_laid_out_as_they_were():
    """A checkpoint holds the leaves alone, and is loaded into a `Quantized` that is made afresh."""
    for stored, (values, *scales, block), _ in unpickled("quantized_1")[:-1]:
        fresh = jaxgemm.Quantized(values, *scales, block=block, dtype="float32")
        assert jax.tree.structure(fresh) == jax.tree.structure(stored)
        for (path, x), y in zip(jax.tree.leaves_with_path(fresh), jax.tree.leaves(stored), strict=True):
            assert jax.tree_util.keystr(path) in (".values", ".scale", ".offset")
            np.testing.assert_array_equal(x, y, strict=True)


def test_saved_weights_and_a_pickle_with_tables_mean_what_they_did():
    pickled, expected = unpickled("quantized_3")
    for weights in pickled, jaxgemm.load_weights(HERE / "weights_1.safetensors"):
        assert weights.keys() == expected.keys()
        for name, x in weights.items():
            np.testing.assert_array_equal(np.asarray(x, "float32"), expected[name])


def test_stacked_weights_and_their_leaves_are_what_they_were():
    stacked, tree, leaves = unpickled("stacked_1")
    jax.tree.map(np.testing.assert_array_equal, stacked.unstack(), tree)
    for x, y in zip(jax.tree.leaves(jaxgemm.Stacked(tree)), leaves, strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


@pytest.mark.parametrize(
    "name", ["packed_1", "opencl_config_1", "stacked_1", "quantized_1", "packed_and_config_37e75b3"]
)
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_pickles_open_before_jaxgemm_is_imported(name):
    code = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", code, HERE / f"{name}.pickle"], env=environment, check=True)


# The call behind each record of tuning_1.json, in order.
GELU = {"activation": "gelu"}
CALLS = [
    (HOPPER, [(200, 72), (72, 136), (136,)], "bfloat16", GELU),
    (HOPPER, [(70, 72), (72, 136), (70, 136)], "bfloat16", GELU | {"differentiated": True}),
    (HOPPER, [(90, 100), (100, 150)], "float32", {}),
    (HOPPER, [(5, 300), (300, 131)], "float16", {}),
    (HOPPER, [(72, 64), (40, 64)], "float32", {"transpose_b": True, "precision": "highest"}),
    (HOPPER, [(1, 128), (128, 131)], "bfloat16", {}),
    (TPU, [(2, 130, 260), (260, 150), (150,)], "bfloat16", GELU),
    (TPU, [(260, 130), (260, 150)], "float32", {"transpose_a": True, "backend": "pallas"}),
    (None, [(20, 12), (12, 24)], "float32", {"backend": "pallas"}),
    (None, [(21, 12), (12, 24), (24,)], "float32", GELU),
    (None, [(22, 12), (12, 24)], "float16", {"acc_dtype": "float16", "packed": True}),
    (None, [(3, 23, 12), (3, 12, 24)], "bfloat16", {"out_dtype": "float32"}),
]


@pytest.fixture
def tuning_1(opencl, tmp_path, monkeypatch):
    """The stored records, as if this JAX and this OpenCL device had made them."""
    text = (HERE / "tuning_1.json").read_text().replace("0.11.2", jax.__version__)
    text = re.sub(r'"pthread-.*"', lambda _: json.dumps(registry.open_backend("opencl").device), text)
    (tmp_path / "tuning.json").write_text(text)
    monkeypatch.setattr(records, "cache_folder", lambda: tmp_path)
    records.forget()
    yield json.loads(text)["records"]
    records.forget()


@pytest.mark.parametrize("index", range(len(CALLS)))
def test_each_tuning_record_steers_its_call(tuning_1, index):
    (device, shapes, dtype, options), record = CALLS[index], tuning_1[index]
    if device is HOPPER and jax.__version_info__ < (0, 11, 2):
        pytest.skip("the Hopper kernels need JAX 0.11.2")
    options, rng = dict(options), np.random.default_rng(index)
    args = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    differentiated = options.pop("differentiated", False)

    def call(*args):
        return jaxgemm.gemm(*args, **options)

    mesh = use_abstract_mesh(AbstractMesh((), (), abstract_device=device)) if device else None
    with jax.default_device(jax.devices("cpu")[0]), mesh or contextlib.nullcontext():
        given = list(args)
        if options.pop("packed", False):
            given[1] = jaxgemm.prepack(args[1], config=CONFIGS[1])
        plan = jaxgemm.explain(jax.grad(lambda *args: call(*args).sum()) if differentiated else call, *given)[
            0
        ]
        assert "tuning record" in plan.reason
        assert (plan.backend, plan.kernel) == (record["backend"], record["kernel"])
        for field in dataclasses.fields(plan.config):
            stored = record["config"][field.metadata.get("stored_as", field.name)]
            assert getattr(plan.config, field.name) == (tuple(stored) if isinstance(stored, list) else stored)
        if device is None:
            total = np.float64(args[0]) @ np.float64(args[1]) + (args[2] if len(args) > 2 else 0)
            expected = jax.nn.gelu(total) if "activation" in options else total
            np.testing.assert_allclose(
                np.float64(call(*given)), expected, atol=2e-2 if dtype == "float16" else 1e-5
            )


@pytest.mark.parametrize("name", ["packed_and_config_37e75b3", "public_names_1"])
def test_packed_weights_and_configs_open_under_each_name_that_they_had(name):
    packed, of_quantized, config = unpickled(name)[:3]
    np.testing.assert_array_equal(packed.unpack(), np.arange(63).reshape(7, 9))
    assert of_quantized.unpack().values.dtype == np.int8
    assert config == CONFIGS[1]


def test_zero_points_and_a_versioned_stack_mean_what_they_did():
    *_, weights, stacked = unpickled("public_names_1")
    np.testing.assert_array_equal(weights.dequantize(), (np.arange(8).reshape(4, 2) - 3) * 0.5)
    np.testing.assert_array_equal(stacked.unstack(), np.eye(2))


def test_what_is_pickled_now_names_no_private_module_and_a_newer_version_is_refused():
    for x in unpickled("public_names_1"):
        assert set(re.findall(rb"c(jaxgemm[\w.]*)\n", pickle.dumps(x, protocol=2))) == {b"jaxgemm"}
        with pytest.raises(ValueError, match="version 9, from a newer jaxgemm"):
            x.__setstate__({"version": 9})
