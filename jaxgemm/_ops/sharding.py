"""How an operation's labels are split over a mesh, so that kernels only ever see one device's shards."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._core.layout import ceil_div
from jaxgemm._ops.labels import Labels, Sizes

MeshAxes = tuple[Any, ...]
WHOLE = 1 << 62  # a unit in which nothing can be shared out


class Scatter(NamedTuple):
    """A sum across these mesh axes leaves each device a part along the label."""

    label: int
    axes: MeshAxes
    parts: int


@dataclass(frozen=True)
class Split:
    """The mesh axes over which each label is split."""

    mesh: Any
    axes: Mapping[int, MeshAxes]
    scattered: tuple[Scatter, ...] = ()

    @classmethod
    def of(
        cls,
        avals: Sequence[Any],
        labels: Sequence[Labels],
        result: Labels,
        sizes: Sizes,
        units: Mapping[int, int],
        wanted: NamedSharding | None,
    ) -> "Split":
        """That of the types on an explicit mesh. `units` are the multiples in which labels can be shared out.

        A mesh axis can split only one label. The result's labels have the first claim to it, since they need
        no communication; an operand that is split otherwise along that axis is gathered.
        """
        mesh, asked = mesh_of(avals), [] if wanted is None else splits_of(wanted, result)
        claims = [x for aval, own in zip(avals, labels, strict=True) for x in splits_of(aval.sharding, own)]
        axes: dict[int, MeshAxes] = {}
        for label, names in sorted(claims, key=lambda claim: (claim[0] not in result, claim not in asked)):
            taken = {name for names in axes.values() for name in names}
            step = units.get(label, 1) * math.prod(mesh.shape[name] for name in names)
            if label not in axes and taken.isdisjoint(names) and sizes[label] % step == 0:
                axes[label] = names
        return cls(mesh, axes)

    def parts(self, label: int) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes.get(label, ()))

    def shard_size(self, label: int, size: int) -> int:
        """XLA pads the shards of an uneven split."""
        return ceil_div(size, parts) if (parts := self.parts(label)) > 1 else size

    @property
    def after_sum(self) -> "Split":
        further = {label: (*self.axes.get(label, ()), *axes) for label, axes, _ in self.scattered}
        return Split(self.mesh, {**self.axes, **further})

    def spec(self, labels: Labels) -> PartitionSpec:
        return PartitionSpec(*(self.axes.get(label) for label in labels))

    def sharding(self, labels: Labels) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(labels))

    def shard_of(self, aval: Any, labels: Labels) -> jax.ShapeDtypeStruct:
        shape = [self.shard_size(label, size) for size, label in zip(aval.shape, labels, strict=True)]
        return jax.ShapeDtypeStruct(shape, aval.dtype)

    def is_automatic(self, devices: int) -> bool:
        """Whether the compiler, and not the types, decides how operands are split."""
        if self.mesh.empty:
            return devices > 1
        return any(self.mesh.shape[axis] > 1 for axis in self.mesh.auto_axes)


def summed_across(x: jax.Array, labels: Labels, axes: MeshAxes, scattered: Sequence[Scatter]) -> jax.Array:
    for label, own, _ in scattered:
        x = lax.psum_scatter(x, own, scatter_dimension=labels.index(label), tiled=True)
        axes = tuple(axis for axis in axes if axis not in own)
    return lax.psum(x, axes) if axes else x


def agree(operands: Sequence[Any], labels: Sequence[Labels], split: Split) -> Sequence[Any]:
    """Gives the operands this split and, under `shard_map`, the same varying axes."""
    avals, mesh = [jax.typeof(x) for x in operands], split.mesh
    if any(aval.manual_axis_type.unreduced for aval in avals):
        raise TypeError(f"An operand holds unreduced sums: {avals}. Sum them with lax.psum first.")
    if mesh.explicit_axes:
        operands = [reshard(x, split.sharding(own)) for x, own in zip(operands, labels, strict=True)]
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    return [_varying_over(x, varying, mesh) for x in operands]


def varying_like(x: jax.Array, aval: Any) -> jax.Array:
    """Under `shard_map`, it then varies over at least the same axes."""
    return _varying_over(x, aval.manual_axis_type.varying, aval.sharding.mesh)


def _varying_over(x: Any, axes: frozenset[Any], mesh: Any) -> Any:
    missing = axes - jax.typeof(x).manual_axis_type.varying
    in_order = tuple(axis for axis in mesh.axis_names if axis in missing)
    return lax.pcast(x, in_order, to="varying") if in_order else x


def reshard(x: Any, sharding: NamedSharding) -> jax.Array:
    """`jax.sharding.reshard`, unless there is nothing to do."""
    if not sharding.mesh.explicit_axes or jax.typeof(x).sharding.spec == sharding.spec:
        return x
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return jax.sharding.reshard(x, sharding)


def named(wanted: NamedSharding | PartitionSpec | None) -> NamedSharding | None:
    """An `out_sharding`, on the current mesh if it names none."""
    is_spec = isinstance(wanted, PartitionSpec)
    return NamedSharding(jax.sharding.get_abstract_mesh(), wanted) if is_spec else wanted  # type: ignore[arg-type, return-value]


def as_asked(x: jax.Array, out_sharding: NamedSharding | PartitionSpec | None) -> jax.Array:
    return x if (wanted := named(out_sharding)) is None else reshard(x, wanted)


def explicit(aval: Any) -> NamedSharding | None:
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def mesh_of(avals: Sequence[Any]) -> Any:
    meshes = (aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def splits_of(sharding: NamedSharding, labels: Labels) -> list[tuple[int, MeshAxes]]:
    entries = zip(labels, sharding.spec.partitions, strict=False)
    return [(label, names if isinstance(names, tuple) else (names,)) for label, names in entries if names]
