"""`load_weights` and `save_weights`. The data is from scripts/make_checkpoints.py."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, normal, wide
from safetensors.numpy import load_file, save_file

import jaxgemm
from jaxgemm import Quantized, load_weights, quantize, save_weights

DATA = Path(__file__).parent / "data" / "checkpoints"


@pytest.fixture
def copy_of(tmp_path):
    def copy(name, **settings):
        folder = Path(shutil.copytree(DATA / name, tmp_path / name))
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] |= settings
        (folder / "config.json").write_text(json.dumps(config, indent=1))
        return folder

    return copy


def assert_as_expected(weights, folder):
    ((name, q),) = weights.items()
    assert name == ("layer.down_proj" if "experts" in folder.name else "layer.weight")
    assert isinstance(q, Quantized)
    assert q.dtype == json.loads((folder / "config.json").read_text())["dtype"]
    # NVFP4's library rounds the quotient of its two scales, and then the weight.
    rounding = 2.0**-7 * ("nvfp4" in folder.name)
    np.testing.assert_allclose(wide(q), np.load(folder / "expected.npy"), rounding, 0)


@pytest.mark.parametrize("folder", sorted(DATA.iterdir()), ids=lambda x: x.name)
def test_each_method_means_what_its_library_says(folder):
    assert_as_expected(load_weights(folder), folder)


def test_gptq_zero_points_that_were_lowered_one_by_one(copy_of):
    folder = copy_of("gptq_v2", checkpoint_format="gptq", meta=None)
    tensors = load_file(folder / "model.safetensors")
    stored = tensors["layer.qzeros"].view(np.uint8)
    tensors["layer.qzeros"] = ((stored & 0xF0) - 16 | stored - 1 & 15).view(np.int32)
    save_file(tensors, folder / "model.safetensors")
    assert_as_expected(load_weights(folder), folder)


@pytest.mark.parametrize(
    ("block", "rows"), [(None, 1), (None, 5), ([4, 128], 2)], ids=["tensor", "channel", "short"]
)
def test_fp8_blocks_come_from_the_config(tmp_path, block, rows):
    values, scale = normal((5, 200)).astype(jnp.float8_e4m3fn), normal((rows, 2 if block else 1))
    tensors = {"a.weight": values, "a.weight_scale": scale, "a.input_scale": scale[:1], "a.bias": scale[0]}
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = load_weights(tmp_path)
    assert weights.keys() == {"a.weight", "a.bias"}
    spread = np.kron(scale, np.ones(block))[:5, :200] if block else scale
    assert_close(weights["a.weight"].dequantize(), wide(values) * spread, 2.0**-23)


def test_shards_an_older_config_and_one_saved_on_windows(copy_of):
    folder = copy_of("gptq_act_order")
    places = {}
    for number, (name, x) in enumerate(load_file(folder / "model.safetensors").items(), 1):
        places[name] = f"model-{number:05}-of-00004.safetensors"
        save_file({name: x}, folder / places[name])
    (folder / "model.safetensors").unlink()
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    (folder / "config.json").write_text('{"dtype": "float16"}')
    (folder / "quantize_config.json").write_text(json.dumps(settings, indent=1), "utf-8-sig", newline="\r\n")
    assert_as_expected(load_weights(folder), folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_as_expected(load_weights(folder), folder)
    (folder / "model-00003-of-00004.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="00003-of-00004"):
        load_weights(folder)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gptq", {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"group_size": 64}, r"layer.scales' is float16\[4, 32\]"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("awq", {"version": "GEMV"}, "gemv"),
        ("fp8_blocks", {"weight_block_size": None}, "weight_scale_inv"),
        ("fp8_blocks", {"quant_method": "awq"}, "part of a quantized layer"),
        ("compressed_w4a16", {"config_groups": {}}, "none of the config_groups"),
    ],
)
def test_what_does_not_fit_is_named(copy_of, name, settings, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        load_weights(copy_of(name, **settings))


def test_damaged_and_missing_files_are_named(copy_of, monkeypatch):
    folder = copy_of("awq")
    (folder / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config.json is not valid JSON"):
        load_weights(folder)
    (folder / "config.json").unlink()
    with pytest.raises(ValueError, match="no config says how"):
        load_weights(file := folder / "model.safetensors")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"model.safetensors is truncated"):
        load_weights(folder)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"jaxgemm\[safetensors\]"):
        load_weights(folder)
    file.unlink()
    with pytest.raises(FileNotFoundError, match="holds no safetensors"):
        load_weights(folder)


@pytest.mark.parametrize("name", ["gptq_act_order", "nf4"])
def test_loaded_weights_reach_kernels_quantized(kernels, name):
    q, x = load_weights(DATA / name)["layer.weight"], normal((2, 3, 128))
    x = x.astype(q.dtype)
    for fn in (lambda x, w: x @ w.T), (lambda x, w: jnp.einsum("nk,abk->nab", w, x).transpose(1, 2, 0)):
        fast = jaxgemm.accelerate(fn, backend=kernels)
        (plan,) = jaxgemm.explain(fast, x, q)
        assert (plan.backend, ("nf4" if name == "nf4" else "int4") in plan.product) == (kernels, True)
        assert_close(jax.jit(fast)(x, q), wide(x) @ wide(q).T, 2 * float(jnp.finfo(q.dtype).eps))


@pytest.fixture
def weights():
    w = normal((64, 64))
    return {
        "act-order": load_weights(DATA / "gptq_act_order")["layer.weight"],
        "groups along k": quantize(w, "int4", block=(32, 1), symmetric=False),
        "groups along n": quantize(w, "nf4", block=(1, 32)),
        "fp8": quantize(jnp.stack([w, -w]).astype("bfloat16"), "float8_e4m3fn"),
        "floats": jnp.asarray(w, "bfloat16").T,
        "a step": np.array(2**40),
    }


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(x), np.asarray(y), strict=True)


def test_saved_weights_come_back_exactly_and_a_failure_loses_nothing(tmp_path, weights):
    save_weights(path := tmp_path / "weights.safetensors", weights)
    with pytest.raises(TypeError, match="flat dict"):
        save_weights(path, {"layers": {"w": weights["fp8"]}})
    with pytest.raises(ValueError, match="fp8:scale"):
        save_weights(path, weights | {"fp8:scale": weights["floats"]})
    with pytest.raises(TypeError, match="'x' has type int4"):
        save_weights(path, {"x": jnp.zeros(2, "int4")})
    assert [*tmp_path.iterdir()] == [path]
    assert_same(load_weights(path), weights)
    assert_same(pickle.loads(pickle.dumps(weights)), weights)


@pytest.mark.slow
def test_flax_and_orbax_round_trips(tmp_path, request):
    serialization = pytest.importorskip("flax.serialization", exc_type=ImportError)
    orbax = pytest.importorskip("orbax.checkpoint", exc_type=ImportError)
    weights = {name: x for name, x in request.getfixturevalue("weights").items() if name != "a step"}
    target = weights | {"groups along n": weights["fp8"]}
    assert_same(serialization.from_bytes(target, serialization.to_bytes(weights)), weights)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "checkpoint", weights)
        assert_same(
            checkpointer.restore(tmp_path / "checkpoint", jax.tree.map(jnp.zeros_like, weights)), weights
        )
