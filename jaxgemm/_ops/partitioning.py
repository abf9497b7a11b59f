"""Runs labelled work on each device's shards.

On an explicit mesh that is a `shard_map`. On an automatic one only XLA knows how the arrays lie. It gets the
labels as the work's rule, and calls back for the function of shards.
"""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import itertools
import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding

from jaxgemm._core.target import Target
from jaxgemm._dispatch import records
from jaxgemm._jax import internals
from jaxgemm._ops.labels import Labels
from jaxgemm._ops.sharding import mesh_of, reshard


class OnShards(NamedTuple):
    function: Callable[..., Sequence[jax.Array]]
    in_specs: Sequence[Any]
    out_specs: Sequence[Any]
    findings: Mapping[Hashable, Any]  # for `explain`, by what they are about. The function may add to them


class Finding(NamedTuple):
    details: Any
    traced: Any  # the function of shards
    mesh: Any  # whose axes that names


class Work(ABC):
    target: Target
    operand_labels: Sequence[Labels]
    result_labels: Sequence[Labels]
    result_types: Sequence[Any]

    @abstractmethod
    def on_shards(self, mesh: Any, operands: Sequence[Any], results: Sequence[Any]) -> OnShards:
        """Each has a shape, a type and a sharding."""

    @abstractmethod
    def identity(self) -> Any:
        """With the operands' types, all that `on_shards` depends on."""


def by_types(
    work: Work, mesh: Any, axes: Sequence[Any], wanted: Sequence[Any], *arrays: Any
) -> list[jax.Array]:
    """Over these axes of the mesh. Along an automatic one among them, each device does the whole work."""
    results = [x.update(sharding=y) for x, y in zip(work.result_types, wanted, strict=True)]
    function, in_specs, out_specs, _ = work.on_shards(mesh, [*map(jax.typeof, arrays)], results)
    specs: Any = {"in_specs": tuple(in_specs), "out_specs": [*out_specs]}
    with jax.sharding.use_abstract_mesh(mesh):
        placed = map(reshard, arrays, (NamedSharding(mesh, x) for x in in_specs))
        found = jax.shard_map(
            lambda *x: [*function(*x)], axis_names=frozenset(axes), check_vma=False, **specs
        )(*placed)
        return [*map(reshard, found, wanted)]


def by_compiler(work: Work, *arrays: Any) -> list[jax.Array]:
    return partitioned_p.bind(*map(jnp.asarray, arrays), work=_Held(work))


@dataclasses.dataclass(frozen=True, eq=False)
class _Held:
    work: Work


partitioned_p = Primitive("jaxgemm_partitioned")  # it appears only while lowering, so it has no other rules
partitioned_p.multiple_results = True
_findings = contextvars.ContextVar[dict[Hashable, list[Any]] | None]("findings", default=None)


@partitioned_p.def_abstract_eval
def _abstract_eval(*avals: Any, work: _Held) -> list[Any]:
    return [*work.work.result_types]


@contextlib.contextmanager
def surveying() -> Iterator[dict[Hashable, list[Any]]]:
    """Programs that are lowered meanwhile compile no kernels. They leave their findings here instead."""
    token = _findings.set(found := dict[Hashable, list[Any]]())
    try:
        yield found
    finally:
        _findings.reset(token)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, work: _Held) -> Sequence[Any]:
    own, found, x64 = work.work, _findings.get(), jax.enable_x64.value
    whole = internals.mesh_of(ctx) or mesh_of(ctx.avals_in)
    mesh, target = _in_prime_parts(whole, internals.devices_of(ctx)[0]), own.target
    # The callback comes when no mesh is set, and need not be on a machine with that device.
    device = AbstractDevice(target.kind, target.cores, target.platform) if target.kind else None

    origin = source_info_util.current().traceback  # XLA warns of each stack frame that the program lacks

    def partition(_: Any, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        function, in_specs, out_specs, findings = own.on_shards(mesh, operands, results)

        def on_device(*shards: jax.Array) -> tuple[jax.Array, ...]:
            with (
                jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)),
                jax.enable_x64(x64),
                source_info_util.user_context(origin),
            ):
                if found is None:
                    return tuple(function(*shards))
                traced = jax.make_jaxpr(function)(*shards)
            for subject, finding in findings.items():
                found.setdefault(subject, []).append(Finding(finding, traced, mesh))
            return tuple(jnp.zeros(x.shape, x.dtype) for x in traced.out_avals)

        shardings = (tuple(NamedSharding(mesh, x) for x in specs) for specs in (out_specs, in_specs))
        return mesh, on_device, *shardings

    arrays = [(x.shape, x.dtype) for x in (*ctx.avals_in, *ctx.avals_out)]  # type: ignore[union-attr]
    settings = mesh.shape_tuple, target, x64, _source_digest(), records.every_record()
    key = hashlib.sha256(_spelled((own.identity(), arrays, settings, found is None or uuid.uuid4())).encode())
    return internals.call_partitioned(
        ctx, args, _rule(own, [x for x, _ in arrays]), mesh, key.hexdigest(), partition
    )


mlir.register_lowering(partitioned_p, _lower)


def _in_prime_parts(mesh: Any, devices: int) -> AbstractMesh:
    """A reshape can leave an array split over a part of an axis."""
    axes = {}
    for name, size in mesh.shape_tuple if mesh.size == devices else [("devices", devices)]:
        while size > 1:
            axes[f"{name}/{size}"] = prime = next(x for x in range(2, size + 1) if size % x == 0)
            size //= prime
    return AbstractMesh(tuple(axes.values()), tuple(axes))


def _rule(work: Work, shapes: Sequence[Sequence[int]]) -> SdyShardingRule:
    """A label's axes differ in size where they count bytes or blocks. Only their common factor is shared."""
    labels, common, private = [*work.operand_labels, *work.result_labels], dict[int, int](), itertools.count()
    for label, size in zip(itertools.chain(*labels), itertools.chain(*shapes), strict=True):
        common[label] = math.gcd(size, common.get(label, 0))
    names, sizes = {label: f"shared{i}" for i, label in enumerate(common) if common[label] > 1}, {}

    def factors(label: int, size: int) -> Any:
        if label in names and size == common[label]:
            return names[label]
        rest = f"own{next(private)}"
        if label not in names:
            return rest
        sizes.update({rest: size // common[label], names[label]: common[label]})
        return CompoundFactor(names[label], rest)

    mappings = tuple(ArrayMapping(*map(factors, *x)) for x in zip(labels, shapes, strict=True))
    sizes = {name: size for name, size in sizes.items() if not any(name in x for x in mappings)}
    summed = tuple(name for label, name in names.items() if not any(label in x for x in work.result_labels))
    count = len(work.operand_labels)
    return SdyShardingRule(mappings[:count], mappings[count:], reduction_factors=summed, **sizes)  # type: ignore[arg-type]


def _spelled(x: Any) -> str:
    """With every field, which a `repr` for people need not have."""
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return type(x).__name__ + _spelled([getattr(x, field.name) for field in dataclasses.fields(x)])
    return f"({','.join(map(_spelled, x))})" if isinstance(x, tuple | list) else repr(x)


@functools.cache
def _source_digest() -> str:
    """A cached program holds kernels that its text does not show."""
    files = sorted(x for x in Path(__file__).parents[1].rglob("*") if x.suffix in (".py", ".json"))
    return hashlib.sha256(b"".join(x.read_bytes() for x in files)).hexdigest()
