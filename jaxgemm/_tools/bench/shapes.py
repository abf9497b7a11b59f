"""Shapes as users write them, and the named sets that `jaxgemm bench` and `jaxgemm tune` share."""

import math
import random
import re
from typing import NamedTuple

from jaxgemm._core.problem import Product


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    batch: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """Reads `MxNxK`, or `BxMxNxK` for a batch."""
        parts = re.split("[xX\N{MULTIPLICATION SIGN}]", text)
        if len(parts) not in (3, 4) or not all(part.strip().isdecimal() and int(part) for part in parts):
            raise ValueError(f"{text!r} is not MxNxK or BxMxNxK with positive sizes, such as 512x1024x256")
        *batch, m, n, k = map(int, parts)
        return cls(m, n, k, *batch)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def as_product(self, dtype: str) -> Product:
        """One matrix of the batch."""
        return Product.plain(self.m, self.n, self.k, dtype)

    def __str__(self) -> str:
        return (f"{self.batch}x" if self.batch > 1 else "") + f"{self.m}x{self.n}x{self.k}"


_SETS = {
    "dense": "2048x2048x2048 4096x4096x4096 8192x3072x768 16384x4096x512 4096x14336x4096",
    "odd": "4095x4097x4093 4096x50257x768",
    "skinny": "16x4096x4096 1x14336x4096 128x128x65536 1024x1024x1024",
    "batched": "96x1024x1024x64",
    # The two image networks are the products in Arm Compute Library's test datasets (MIT).
    "alexnet": """
        1x1000x4096 1x4096x4096 1x4096x9216 169x128x1729 169x192x1729 169x384x2305 729x128x1201
        3025x96x364
    """,
    "googlenet": """
        1x1008x1024 1x1024x2048 16x128x508 16x128x528 49x128x1200 49x128x832 49x160x832 49x192x832
        49x256x832 49x384x1728 49x48x832 196x112x508 196x112x512 196x128x512 196x128x528 196x144x512
        196x16x480 196x160x508 196x160x528 196x204x864 196x24x508 196x24x512 196x256x1152 196x32x512
        196x32x528 196x320x1440 196x64x480 196x64x508 196x64x512 196x64x600 196x64x800 196x96x480
        784x128x256 784x128x864 784x16x192 784x32x192 784x32x256 784x64x256 784x96x192 784x96x800
        3136x192x576 3136x64x64 12544x64x147
    """,
    # GPT-2 small: the four products of a block and the output head, for one token and for a prompt of 128.
    "gpt2": """
        1x2304x768 1x768x768 1x3072x768 1x768x3072 1x50257x768
        128x2304x768 128x768x768 128x3072x768 128x768x3072 128x50257x768
    """,
}
SHAPE_SETS = {name: tuple(map(Shape.parse, text.split())) for name, text in _SETS.items()}
# n and k of the attention output and the two sides of the MLP, in Llama models of each size.
LAYERS = {
    name: ((width, width), (hidden, width), (width, hidden))
    for name, (width, hidden) in {"1B": (2048, 8192), "8B": (4096, 14336), "70B": (8192, 28672)}.items()
}

# For m, n, k and any batch: the least and the greatest size, and what it is a multiple of.
SHAPE_KINDS = {
    "large": ((1024, 12288, 128), (1024, 12288, 128), (1024, 8192, 64)),
    "short k": ((4096, 32768, 64), (512, 8192, 64), (64, 1024, 64)),
    "unaligned": ((500, 6000, 1), (500, 6000, 1), (200, 6000, 1)),
    "few rows": ((1, 128, 1), (1024, 32768, 128), (512, 8192, 128)),
    "small result": ((64, 1024, 8), (64, 1024, 8), (64, 16384, 8)),
    "batched": ((128, 2048, 64), (64, 2048, 64), (64, 1024, 64), (4, 96, 1)),
}


def draw_size(draw: random.Random, low: int, high: int, multiple: int) -> int:
    """Uniform in its logarithm."""
    value = math.exp(draw.uniform(math.log(low), math.log(high)))
    return max(round(value / multiple), 1) * multiple


def draw_shape(kind: str, draw: random.Random) -> Shape:
    return Shape(*(draw_size(draw, *limits) for limits in SHAPE_KINDS[kind]))
