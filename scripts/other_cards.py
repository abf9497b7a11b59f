"""Compiles the kernel for a few rows by quantized weights for NVIDIA's other cards. Nothing runs.

It needs JAX's CUDA plugin, but no card: `python scripts/other_cards.py`. It fails if a kernel spills.
"""

import itertools
import os
import re
import subprocess
import sys
from unittest import mock

import jax
from described_cards import CARDS, described, on_card
from jax.experimental.mosaic.gpu import utils

import jaxgemm

CASES = [
    *itertools.product((1, 16, 32), ["bfloat16"], ["int4"], [128], [True]),
    (1, "float32", "int4", 32, False),
    (8, "float16", "nf4", 64, True),
    (8, "bfloat16", "int8", None, True),
    (4, "bfloat16", "float8_e4m3fn", 128, True),
]


def compile_for(name: str) -> None:
    placed = jax.sharding.SingleDeviceSharding(described(name)[0])
    for rows, dtype, values, group, symmetric in CASES:
        w = jax.ShapeDtypeStruct((4096, 14336), dtype)
        options = {"dtype": values, "block": (group, 1), "symmetric": symmetric}
        args = (
            w.update(shape=(rows, 4096)),
            jax.eval_shape(jax.tree_util.Partial(jaxgemm.quantize, **options), w),
        )
        layer = jax.jit(
            jaxgemm.accelerate(lambda x, w: jax.nn.silu(x @ w), backend="pallas"), in_shardings=placed
        )
        # Without a card, Mosaic takes any for Hopper.
        with on_card(name), mock.patch.object(utils, "_infer_arch", return_value=CARDS[name].capability):
            layer.trace(*args).lower(lowering_platforms=("cuda",)).compile()


def main() -> None:
    print("| Card | Compiled for | Kernels | Most registers | Spilled bytes |", "|---" * 5 + "|", sep="\n")
    is_sound = True
    for name in (x for x, card in CARDS.items() if card.capability != (9, 0)):
        environment = os.environ | {"MOSAIC_GPU_DUMP_PTXAS": "1"}
        child = subprocess.run(
            [sys.executable, __file__, name], env=environment, capture_output=True, text=True
        )
        if child.returncode:
            sys.exit(child.stderr)
        log = child.stdout + child.stderr
        registers, spills = (
            [*map(int, re.findall(x, log))] for x in (r"Used (\d+) reg", r"(\d+) bytes spill st")
        )
        targets = ", ".join({*re.findall(r"for '(sm_\w+)'", log)})
        print(f"| {name} | {targets} | {len(registers)} | {max(registers)} | {sum(spills)} |", flush=True)
        is_sound &= not any(spills)
    sys.exit(not is_sound)


if __name__ == "__main__":
    compile_for(sys.argv[1]) if len(sys.argv) > 1 else main()
