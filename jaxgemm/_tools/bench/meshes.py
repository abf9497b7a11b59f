"""Llama on many devices: how its arrays are usually split, and what a compiled step then sends."""

import collections
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxgemm._tools.bench import transformers

_COLLECTIVE = re.compile(
    r"= (?P<result>.*?) (?P<kind>all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)"
    r"(?P<start>-start)?\("
)
_ARRAY = re.compile(r"[a-z]+(\d*)\w*\[([\d,]*)\]")


class Parallelism(NamedTuple):
    name: str
    data: int = 1
    fsdp: int = 1
    tensor: int = 1

    @property
    def devices(self) -> int:
        return math.prod(self[1:])

    def mesh(self, devices: Any, axis_type: AxisType = AxisType.Auto) -> Mesh:
        return jax.make_mesh(self[1:], self._fields[1:], (axis_type,) * 3, devices=devices[: self.devices])


TOKENS = jax.P(("data", "fsdp"))


def llama_shardings(mesh: Mesh, weights: Any) -> Any:
    """As Megatron splits a block, with the other axis of each matrix left to FSDP."""

    def of(path: Any, x: Any) -> NamedSharding:
        name = path[-1].key
        axes = ("tensor", "fsdp") if name in ("out", "down", "table") else ("fsdp", "tensor")
        return NamedSharding(mesh, jax.P() if "norm" in name else jax.P(*[None] * (x.ndim - 2), *axes))

    return jax.tree.map_with_path(of, weights)


def llama_style(mesh: Mesh, recomputes: bool = False) -> transformers.Style:
    """Without constraints, XLA would split the activations' width as FSDP splits the weights'."""

    def pinned(x: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, TOKENS))

    def layers(block: transformers.Block, x: jax.Array, weights: Any) -> tuple[jax.Array, Any]:
        def constrained(x: jax.Array, w: Any) -> tuple[jax.Array, Any]:
            x, other = block(pinned(x), w)
            return pinned(x), other

        return transformers.through_layers(
            jax.checkpoint(constrained) if recomputes else constrained, x, weights
        )

    return transformers.Style(layers=layers)


def traffic(compiled: Any) -> Mapping[str, float]:
    """The bytes that each device receives, by the kind of collective. Each counts once, even in a loop."""
    found: dict[str, float] = collections.defaultdict(float)
    for line in compiled.as_text().splitlines():
        if match := _COLLECTIVE.search(line):
            kind, arrays = match["kind"], _ARRAY.findall(match["result"])
            if match["start"] and (kind in ("all-gather", "collective-permute") or "((" in match["result"]):
                arrays = arrays[len(arrays) // 2 :]  # its operands come first
            size = sum(int(bits or 8) / 8 * math.prod(map(int, re.findall(r"\d+", x))) for bits, x in arrays)
            peers = _group_size(line)
            shares = {"all-reduce": 2 - 2 / peers, "reduce-scatter": peers - 1, "collective-permute": 1}
            found[kind] += size * shares.get(kind, 1 - 1 / peers)
    return dict(found)


def _group_size(line: str) -> int:
    """XLA lists the groups, gives their shape, or names axes of a mesh."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)", line):
        return listed[1].count(",") + 1
    if shaped := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(shaped[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = dict(re.findall(r"('[^']*')=(\d+)", named[1]))
        axes = re.findall(r"('[^']*')(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    return 2
