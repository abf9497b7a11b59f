"""Compiles a Llama training step for 4 and 8 H100s that XLA is only told about. Nothing runs.

It needs JAX's CUDA plugin, but no card: `python scripts/mesh_figures.py [LAYERS]`. It fails if a step has
none of our kernels, or sends over 1.1 times the bytes that plain JAX sends.
"""

import functools
import sys
from typing import Any, NamedTuple

import jax
from described_cards import H100, described, on_card
from jax.sharding import NamedSharding

import jaxgemm
from jaxgemm._tools.accuracy import RandomArray
from jaxgemm._tools.bench import meshes, transformers
from jaxgemm._tools.bench.meshes import Parallelism

SEQUENCES, TOKENS = 4, 2048  # for each data-parallel rank
CASES = (
    Parallelism("one card"),
    Parallelism("data parallel", data=4),
    Parallelism("FSDP", fsdp=4),
    Parallelism("tensor parallel", tensor=4),
    Parallelism("FSDP", fsdp=8),
    Parallelism("FSDP and tensor parallel", fsdp=4, tensor=2),
)


class Figures(NamedTuple):
    kernels: int
    sent: float
    memory: int


def compile_step(case: Parallelism, layers: int, accelerates: bool) -> Any:
    mesh = case.mesh(described(H100, case.devices))
    model = transformers.LLAMA_1B._replace(layers=layers).model(SEQUENCES * case.data * case.fsdp, TOKENS)
    weights = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype),
        model.weights,
        is_leaf=lambda x: isinstance(x, RandomArray),
    )
    shardings, ids = meshes.llama_shardings(mesh, weights), jax.ShapeDtypeStruct(model.inputs.shape, "int32")

    def step(state: Any, ids: jax.Array) -> Any:
        gradients = jax.grad(functools.partial(transformers.loss, model, meshes.llama_style(mesh)))(
            state[0], ids, ids
        )
        return transformers.adamw(state[0], gradients, *state[1:])

    jitted = jax.jit(
        jaxgemm.accelerate(step) if accelerates else step,
        in_shardings=((shardings,) * 3, NamedSharding(mesh, meshes.TOKENS)),
        out_shardings=(shardings,) * 3,
        donate_argnums=0,
    )
    with on_card(H100, mesh.abstract_mesh):
        return jitted.trace((weights,) * 3, ids).lower(lowering_platforms=("cuda",)).compile()


def figures(compiled: Any) -> Figures:
    kernels = compiled.as_text().count('custom_call_target="mosaic_gpu')
    return Figures(
        kernels, sum(meshes.traffic(compiled).values()), compiled.memory_analysis().temp_size_in_bytes
    )


def main(layers: int) -> None:
    print("| Split | Cards | Kernels | Received, MB | Plain JAX's | Working memory, GB | Plain JAX's |")
    print("|---" * 7 + "|")
    faults = []
    for case in CASES:
        ours, plain = (figures(compile_step(case, layers, x)) for x in (True, False))
        sizes = (
            *(f"{x.sent / 1e6:.0f}" for x in (ours, plain)),
            *(f"{x.memory / 1e9:.1f}" for x in (ours, plain)),
        )
        print("|", " | ".join(map(str, (case.name, case.devices, ours.kernels, *sizes))), "|", flush=True)
        faults += [case] * (not ours.kernels or ours.sent > 1.1 * plain.sent)
    if faults:
        sys.exit(f"These have no kernels, or send too much: {faults}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2)
