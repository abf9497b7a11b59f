"""`load_weights`: finds a checkpoint's files and its config, and reads one tensor at a time."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from jaxgemm._api.checkpoints import methods, own_format
from jaxgemm._api.checkpoints.gguf_files import open_gguf
from jaxgemm._api.checkpoints.tensors import Pending, Tensor, all_shards, open_safetensors, present, read_json
from jaxgemm._api.quantized import Quantized

# Where AutoGPTQ and AutoAWQ put their settings, before transformers had them in config.json.
_OWN_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def load_weights(path: str | os.PathLike[str]) -> dict[str, jax.Array | Quantized]:
    """The weights in a GGUF file, a safetensors file or a model's folder, as its float checkpoint has them.

    A quantized layer is one `Quantized`, with the values that the format's own library gives.
    """
    pending, weights = _open(Path(path)), {}
    total = sum(x.nbytes for x in pending.values())
    with tqdm(desc="loading weights", total=total, unit="B", unit_scale=True, delay=0.5) as bar:
        for name, x in pending.items():
            weights[name] = jax.block_until_ready(x.load())  # or copies would wait in a queue
            bar.update(x.nbytes)
    return weights


def _open(path: Path) -> dict[str, Pending]:
    if path.is_dir():
        return _open_folder(path)
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF" or path.suffix == ".gguf"
    return open_gguf(path) if is_gguf else _open_safetensors(all_shards(path), path, {})


def _open_folder(folder: Path) -> dict[str, Pending]:
    index, single = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if single.exists():
        return _open_safetensors([single], folder, {})
    if index.exists():
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(
            isinstance(x, str) and Path(x).name == x for x in places.values()
        ):
            raise ValueError(f"{index} needs a weight_map from tensors to files of its own folder.")
        return _open_safetensors([present(folder / x) for x in sorted({*places.values()})], folder, places)
    files = sorted(folder.glob("[!.]*.safetensors")) or sorted(folder.glob("[!.]*.gguf"))
    if not files:
        raise FileNotFoundError(f"{folder} holds no safetensors or GGUF file.")
    if all_shards(files[0]) != files:
        raise ValueError(
            f"{folder} holds several checkpoints. Name one of {', '.join(x.name for x in files)}."
        )
    return _open(files[0])


def _open_safetensors(shards: Sequence[Path], given: Path, places: Mapping[str, str]) -> dict[str, Pending]:
    """`places` has the file of each tensor that an index lists."""
    tensors, metadata = dict[str, Tensor](), dict[str, str]()
    for shard in shards:
        own, metadata = open_safetensors(shard)
        own = {name: x for name, x in own.items() if places.get(name, shard.name) == shard.name}
        if repeated := own.keys() & tensors.keys():
            raise ValueError(f"{shard} repeats the tensor {repeated.pop()!r} of another file.")
        tensors |= own
    if missing := [name for name in places if name not in tensors]:
        raise ValueError(
            f"{given / places[missing[0]]} lacks the tensor {missing[0]!r}, which the index puts there."
        )
    config = None if own_format.KEY in metadata else _config(given if given.is_dir() else given.parent)
    try:
        return (
            methods.weights_of(tensors, *config)
            if config
            else own_format.weights_of(tensors, metadata[own_format.KEY])
        )
    except (ValueError, TypeError, KeyError, AttributeError) as error:  # a config can hold anything
        files = ", ".join(x.name for x in shards[:2]) + ", ..." * (len(shards) > 2)
        where = f"{given} ({files} with config.json)" if given.is_dir() else given
        raise ValueError(f"Cannot load {where}: {str(error).removesuffix('.')}.") from error


def _config(folder: Path) -> tuple[Mapping[str, Any], Any]:
    """How the model is quantized, and the type of its floats."""
    model = read_json(path) if (path := folder / "config.json").exists() else {}
    model = {**(model.get("text_config") or {}), **model}
    settings = model.get("quantization_config") or model.get("compression_config") or {}
    if not isinstance(settings, dict):
        raise ValueError(f"In {path}, quantization_config must be an object, not {settings!r}.")
    for name, method in _OWN_CONFIGS.items():
        if (folder / name).exists():
            settings = {"quant_method": method} | read_json(folder / name) | settings
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        settings = {"quant_method": "bitsandbytes"} | settings
    dtype = model.get("dtype") or model.get("torch_dtype")
    return settings, jnp.dtype(dtype) if dtype in ("float16", "bfloat16", "float32") else None
