"""A product as its kernel gets it: the graph's values that it reads, and how they become its operands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgemm._core import stacks
from jaxgemm._core.target import Site
from jaxgemm._fusion import in_place
from jaxgemm._fusion.dequantization import Dequantization
from jaxgemm._fusion.epilogue import Fusion
from jaxgemm._fusion.graph import Node, Value
from jaxgemm._planning.planner import Plan
from jaxgemm._primitives import operation, sharding
from jaxgemm._primitives.labels import reorder, shape_of


class Source(NamedTuple):
    """Of a factor."""

    value: Value
    quantized: Dequantization | None

    @property
    def read(self) -> Sequence[Value]:
        return self.quantized.sources if self.quantized else [self.value]

    def avals(self, dtype: Any) -> Sequence[Any]:
        return self.quantized.avals if self.quantized else [self.value.aval.update(dtype=dtype)]

    def arrays(self, given: Iterator[Any], dtype: Any) -> list[jax.Array]:
        if self.quantized:
            return self.quantized.arrays([next(given) for _ in self.read])
        x = jnp.asarray(next(given))
        return [x if x.dtype == dtype else x.astype(dtype)]


def in_operand_order(factors: Sequence[Sequence[Any]]) -> list[Any]:
    """Of each factor's arrays: a, b, their scales, and then all of a gate's."""
    (a, *a_scales), (b, *b_scales), *gate = factors
    return [a, b, *a_scales, *b_scales, *(x for arrays in gate for x in arrays)]


@dataclass
class Call:
    nodes: tuple[Node, ...]  # the product, or a gate's and its own
    fusion: Fusion
    factors: Sequence[Source]
    dtype: Any  # in which they are multiplied

    @property
    def read(self) -> list[Value]:
        return [*(x for own in self.factors for x in own.read), *(x.value for x in self.fusion.inputs)]

    @property
    def wanted(self) -> Any:
        """The results' sharding."""
        return sharding.explicit(list(self.fusion.stored)[-1].aval)

    def plan(self, site: Site) -> Plan:
        op, avals = self.fusion.op, in_operand_order([x.avals(self.dtype) for x in self.factors])
        sizes = op.sizes(avals)
        avals += [_reshaped(value.aval, shape_of(labels, sizes)) for value, labels in self.fusion.inputs]
        return operation.plan_for(op, avals, site, self.wanted)

    def expands_a_layer(self, plan: Plan) -> bool:
        """Whether XLA expands a slice of a quantized stack, for a product with floats."""
        is_read = plan._kernel_product and plan._kernel_product.is_quantized
        quantized = [x.quantized for x in self.factors]
        return not is_read and not all(quantized) and any(x and x.is_layer for x in quantized)

    def operands(self, arrays: Iterator[Any]) -> list[Any]:
        """From the arrays of `in_place.sources(self.read)`."""

        def convert(*arrays: Any) -> list[jax.Array]:
            given = iter(arrays)
            factors = in_operand_order([x.arrays(given, self.dtype) for x in self.factors])
            sizes = self.fusion.op.sizes(factors)
            return factors + [
                jnp.asarray(x, value.aval.dtype).reshape(shape_of(labels, sizes))
                for x, (value, labels) in zip(given, self.fusion.inputs, strict=True)
            ]

        return stacks.through(convert, in_place.paired(self.read, arrays))

    def values(self, results: Sequence[jax.Array]) -> dict[Value, jax.Array]:
        out = self.fusion.op.out
        return {
            x: sharding.reshard(reorder(results[index], out, order).reshape(shape), x.aval.sharding)
            for x, (index, (order, shape)) in self.fusion.stored.items()
        }


def _reshaped(aval: Any, shape: tuple[int, ...]) -> Any:
    """On an explicit mesh only axes of size 1 come and go."""
    if aval.shape == shape:
        return aval
    pairs = zip(aval.sharding.spec.partitions, aval.shape, strict=False)
    spec = [names for names, size in pairs if size > 1 and aval.sharding.mesh.explicit_axes]
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P(*spec)))
