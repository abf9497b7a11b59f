"""Names what is in a picture, with timm's ResNet-18 written in plain JAX.

pip install ".[pocl,examples]"
python examples/classify_image.py photo.jpg
"""

import argparse
import json
import timeit
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import lax
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import jaxgemm


def resnet18(weights: Mapping[str, np.ndarray], x: jax.Array) -> jax.Array:
    def layer(x: jax.Array, conv: str, norm: str, stride: int = 1) -> jax.Array:
        filters = weights[f"{conv}.weight"]
        x = lax.conv_general_dilated(x, filters, (stride, stride), [(filters.shape[-1] // 2,) * 2] * 2)
        names = "running_mean", "running_var", "weight", "bias"
        mean, variance, scale, bias = (weights[f"{norm}.{name}"][:, None, None] for name in names)
        return (x - mean) * lax.rsqrt(variance + 1e-5) * scale + bias

    x = jax.nn.relu(layer(x, "conv1", "bn1", 2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0), (0, 0), (1, 1), (1, 1)])
    for block in (f"layer{stage}.{i}" for stage in (1, 2, 3, 4) for i in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = jax.nn.relu(layer(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        shortcut = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = jax.nn.relu(layer(y, f"{block}.conv2", f"{block}.bn2") + shortcut)
    return x.mean((2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]


def read_image(path: Path) -> np.ndarray:
    upright = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    pixels = np.asarray(ImageOps.fit(upright, (224, 224), Image.Resampling.BICUBIC)) / 255
    return (
        ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None].astype("float32")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("image", type=Path)
    parser.add_argument("--backend", choices=("opencl", "xla"), help="default: the fastest known")
    args = parser.parse_args()
    image = read_image(args.image)
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]

    def model(x: jax.Array) -> jax.Array:  # it closes over the weights, so they are uploaded only once
        return resnet18(weights, x)

    fast = jaxgemm.accelerate(model, backend=args.backend)
    print(jaxgemm.explain(fast, image).totals)
    for name, function in ("plain JAX", jax.jit(model)), ("jaxgemm", jax.jit(fast)):
        (chances,) = np.asarray(jax.nn.softmax(function(image)))
        seconds = min(timeit.repeat(lambda f=function: f(image).block_until_ready(), number=1, repeat=10))
        best = "; ".join(f"{labels[str(i)]} {chances[i]:.1%}" for i in np.argsort(-chances)[:3])
        print(f"{name}, {1000 * seconds:.1f} ms: {best}")


if __name__ == "__main__":
    main()
