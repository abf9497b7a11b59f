"""`Quantized`, and the ways to make one."""

import json
import math
import operator
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._api import gguf
from jaxgemm._api.stand_in import StandIn, refusing_derivatives
from jaxgemm._core import checks
from jaxgemm._core.blocks import (
    INT4,
    INT8,
    VALUE_TYPES,
    Blocks,
    BlockScaled,
    Shape,
    Values,
    byte_shape,
    byte_type,
    grid,
    to_bytes,
)
from jaxgemm._core.formats import AFFINE, TABLES, ZERO_POINT, Scaled
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import accumulator_type
from jaxgemm._core.versions import version_of

Block = tuple[int | None, int | None]
_FP4 = jnp.dtype("float4_e2m1fn")


class _Format(NamedTuple):
    """What the leaves mean. Pickles hold these fields by position, so they are a stored format."""

    value_dtype: str
    dtype: str
    matrix: Shape  # the last two axes of the array that the leaves stand for
    block: Block
    transposed: bool  # the leaves have those two axes the other way round
    has_zero_point: bool = False  # they mean `(values + offset) * scale`, as qwix's do
    table: str = ""  # one of `TABLES`, in which int4 values are looked up

    @property
    def sides(self) -> Shape:
        """The block, within the matrix."""
        return tuple(
            max(1, min(side or size, size)) for side, size in zip(self.block, self.matrix, strict=True)
        )

    def stored(self, pair: tuple[Any, ...]) -> tuple[Any, ...]:
        return pair[:: -1 if self.transposed else 1]

    @property
    def leaf_shapes(self) -> tuple[Shape, Shape]:
        """The last two axes of the values' leaf, and of the others."""
        values = byte_shape(self.stored(self.matrix), jnp.dtype(self.value_dtype))
        return values, self.stored(grid(self.matrix, self.sides))

    def running_along(self, axis: int) -> "_Format":
        """With that axis contiguous, unless nothing would then show that a user had transposed the leaves."""
        wanted = self._replace(transposed=axis == -2)
        is_square = all(rows == cols for rows, cols in wanted.leaf_shapes)
        is_symmetric = self.matrix[0] == self.matrix[1] and (
            self.sides[0] == self.sides[1] or 0 in self.matrix
        )
        hides_it = is_square and not (is_symmetric and jnp.dtype(self.value_dtype) != INT4)
        return self._replace(transposed=axis != -2) if hides_it else wanted


@jax.tree_util.register_pytree_with_keys_class
class Quantized(StandIn):
    """Stands for the float array `values * scale + offset`, wherever JAX takes an array.

    Args:
        values: `(..., rows, cols)` of int4, int8, float4_e2m1fn, float8_e4m3fn or float8_e5m2.
        scale, offset: floats, with one entry for each block of each matrix.
        block: the elements that share an entry along the last two axes; None is the whole axis. The last
            block may be short. It can be left out where the shapes allow only one likely block.
        dtype: the float type of the array that this stands for; by default the scale's.
    """

    __module__ = "jaxgemm"
    _LEAVES = "values", "scale", "offset", "order"
    _leaves: tuple[Any, ...]  # with an order only if there is one
    _format: _Format

    def __init__(
        self,
        values: ArrayLike,
        scale: ArrayLike,
        offset: ArrayLike | None = None,
        *,
        block: Block | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        values, scale = checks.array("values", values, 2), checks.array("scale", scale)
        (value_dtype, table), matrix = _value_type("The type of values", values.dtype), values.shape[-2:]
        if table and offset is not None:
            raise ValueError(f"Values of type {table} take no offset.")
        checks.float_type("The type of scale", scale.dtype)
        dtype = checks.float_type("dtype", scale.dtype if dtype is None else dtype)
        block = _inferred_block(values.shape, scale.shape) if block is None else _checked_block(block)
        form = _Format(value_dtype.name, dtype.name, matrix, block, False, table=table)
        # Scales that run down a column suggest weights (k, n), and kernels read along k.
        form = form.running_along(-2 if _length(block[0]) > _length(block[1]) else -1)
        wanted = (*values.shape[:-2], *grid(matrix, form.sides))

        def leaf(name: str, x: Any) -> jax.Array:
            x = checks.array(name, x)
            checks.float_type(f"The type of {name}", x.dtype)
            shape = (1,) * (len(wanted) - x.ndim) + x.shape
            is_shared = name == "offset" and all(
                size in (1, full) for size, full in zip(shape[-2:], wanted[-2:], strict=True)
            )
            fits = len(shape) == len(wanted) and (is_shared or shape[-2:] == wanted[-2:] or 0 in wanted)
            if not fits or any(size not in (1, full) for size, full in zip(shape, wanted, strict=True)):
                raise ValueError(
                    f"{name} has shape {x.shape}, "
                    f"but values {values.shape} in blocks of {block} need {wanted}."
                )
            x = jnp.broadcast_to(x, wanted)
            return x.mT if form.transposed else x

        data = to_bytes(values.mT if form.transposed else values)
        self._leaves = data, leaf("scale", scale), None if offset is None else leaf("offset", offset)
        self._format = form
        self._register_with_flax()

    @classmethod
    def from_gguf(cls, tensor: Any) -> "Quantized":
        """One of a `gguf.GGUFReader`'s tensors, as f32 weights `(..., n, k)`."""
        values, scale, offset, kind = gguf.read(tensor)
        return cls(values, scale, offset, block=(1, kind.group), dtype=np.float32)._with(table=kind.table)

    @property
    def shape(self) -> Shape:
        return (*self._checked()[0].shape[:-2], *self._format.matrix)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self._format.dtype)

    @property
    def block(self) -> Block:
        return self._format.block

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in self._leaves if x is not None)

    @property
    def values(self) -> jax.Array:
        """For a table, the entries that its codes stand for."""
        values, table = self._parts().values, self._format.table
        if not table:
            return values.array()
        return values.astype(_FP4 if table == _FP4.name else np.dtype(np.float32), table)

    @property
    def order(self) -> jax.Array | None:
        """If the columns are stored in another order, as by GPTQ's act-order: where each of them lies."""
        return (*self._checked(), None)[3]

    @property
    def scale(self) -> jax.Array:
        return self._upright(self._checked()[1])

    @property
    def offset(self) -> jax.Array | None:
        scale, offset = self._checked()[1:3]
        return self._upright(offset * scale if self._format.has_zero_point else offset)

    def dequantize(self) -> jax.Array:
        """The array that this stands for."""
        if 0 in self.shape:
            return jnp.zeros(self.shape, self.dtype)
        array, order = self._parts().expand(self.dtype), self.order
        return (
            array if order is None else jnp.vectorize(_reordered, signature="(n,k),(k)->(n,k)")(array, order)
        )

    def __getitem__(self, index: Any) -> Any:
        """A permutation of a matrix's rows is still a `Quantized`, if no two of them share a scale."""
        is_known = isinstance(index, np.ndarray | jax.Array) and not isinstance(index, jax.core.Tracer)
        is_rows = is_known and self.ndim == 2 and index.shape == self.shape[:1] and index.dtype.kind in "iu"
        if is_rows and self._format.sides[0] == 1 and np.array_equal(np.sort(index), np.arange(len(self))):
            return self._with_rows(np.asarray(index))
        return super().__getitem__(index)  # type: ignore[misc]

    @property
    def T(self) -> Any:
        """A checkpoint's `(n, k)` stays a `Quantized` as Flax's `(k, n)`."""
        if self.ndim != 2 or self.order is not None or isinstance(self._leaves[0], jax.core.Tracer):
            return self.dequantize().T
        form = self._format
        turned = self._with(matrix=form.matrix[::-1], block=form.block[::-1], transposed=not form.transposed)
        return turned._running_along(-1 if form.transposed else -2)

    def _with_rows(self, rows: np.ndarray) -> "Quantized":
        stored = self._parts().take(jnp.asarray(rows), 0).as_stored()
        return self.tree_unflatten(self._format, (*(*stored.arrays, None)[:3], *self._leaves[3:]))

    def to_device(self, device: Any, /) -> "Quantized":
        """As `jax.Array.to_device`. A sharding is that of the array that this stands for."""
        if not isinstance(device, jax.NamedSharding):
            return jax.device_put(self, device)
        device.shard_shape(self.shape)  # which refuses what it would refuse of that array
        *batch, rows, cols = (*device.spec, *[None] * self.ndim)[: self.ndim]
        axes = (*batch, *self._format.stored((rows, cols)))

        def placed(leaf: Any) -> jax.Array:
            """Blocks that devices would have to share are kept whole on each."""
            parts = (math.prod(device.mesh.shape[name] for name in jax.tree.leaves(x)) for x in axes)
            own = (None if size % n else x for x, size, n in zip(axes, leaf.shape, parts, strict=True))
            return jax.device_put(leaf, device.update(spec=jax.P(*own)))

        whole = (jax.device_put(x, device.update(spec=jax.P(*batch))) for x in self._leaves[3:])
        return self.tree_unflatten(self._format, (*jax.tree.map(placed, self._leaves[:3]), *whole))

    def __jax_array__(self) -> jax.Array:
        return self.dequantize()

    def __repr__(self) -> str:
        form, whole = self._format, self._misfit() is None
        holds = f"{form.dtype}{list(self.shape)}" if whole else repr(self._leaves)
        return f"Quantized({holds}, {form.table or form.value_dtype} in blocks of {form.block})"

    def __getstate__(self) -> dict[str, Any]:
        return {"version": 3, "leaves": self._leaves, "format": tuple(self._format)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version_of("Quantized", state, 3)  # 1 lacks `has_zero_point`, and 2 `table`
        self._leaves, self._format = state["leaves"], _Format(*state["format"])
        self._register_with_flax()

    def tree_flatten(self) -> tuple[Any, tuple[Any, ...]]:
        """`jit` calls this for every weight at every step."""
        return self._leaves, self._format

    def tree_flatten_with_keys(self) -> tuple[Any, tuple[Any, ...]]:
        return tuple(
            zip(map(jax.tree_util.GetAttrKey, self._LEAVES), self._leaves, strict=False)
        ), self._format

    @classmethod
    def tree_unflatten(cls, form: tuple[Any, ...], leaves: Any) -> "Quantized":
        """Takes any leaves, such as gradients or shardings. Their shapes are checked when they are used."""
        self = object.__new__(cls)
        self._leaves, self._format = tuple(leaves), _Format(*form)
        if any(map(checks.is_mapped_within_matrix, self._leaves[:3])) and self._misfit() is None:
            raise ValueError("vmap can map a Quantized only over its batch axes. Call .dequantize() first.")
        return self

    def _with(self, order: np.ndarray | None = None, **changes: Any) -> "Quantized":
        """The same leaves, with another meaning."""
        more = () if order is None else (jnp.asarray(order),)
        return self.tree_unflatten(self._format._replace(**changes), (*self._leaves, *more))

    def _described(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its format, for JSON, and its leaves by name."""
        leaves = zip(self._LEAVES, self._checked(), strict=False)
        return self._format._asdict(), {name: x for name, x in leaves if x is not None}

    @classmethod
    def _as_described(cls, form: Mapping[str, Any], leaves: Mapping[str, Any]) -> "Quantized":
        cls._register_with_flax()
        fields: Any = {name: tuple(x) if isinstance(x, list) else x for name, x in form.items()}
        return cls.tree_unflatten(_Format(**fields), map(leaves.get, cls._LEAVES[: 3 + ("order" in leaves)]))

    @staticmethod
    def _register_with_flax() -> None:
        """A state has its own format, so that no target can give the leaves another meaning."""
        StandIn._register_with_flax()

        def to_state(x: Quantized) -> dict[str, Any]:
            form, leaves = x._described()
            return {"format": json.dumps(form), **leaves}

        def from_state(_: Quantized, state: Mapping[str, Any]) -> Quantized:
            return Quantized._as_described(json.loads(state["format"]), state)

        if flax := sys.modules.get("flax.serialization"):
            flax.register_serialization_state(Quantized, to_state, from_state, override=True)

    def _running_along(self, axis: int) -> "Quantized":
        form = self._format.running_along(axis)
        if form == self._format or 0 in self.shape:
            return self
        codes, entries = self._parts().values.array(), (x if x is None else x.mT for x in self._leaves[1:3])
        data = to_bytes(codes.mT if form.transposed else codes)
        return self.tree_unflatten(form, (data, *entries, *self._leaves[3:]))

    def _misfit(self) -> str | None:
        (values, *scales), (value_shape, scale_shape) = self._leaves[:3], self._format.leaf_shapes
        batch = getattr(values, "shape", ())[:-2]
        shapes = value_shape, scale_shape, scale_shape, self._format.matrix[1:]
        for name, leaf, matrix in zip(self._LEAVES, self._leaves, shapes, strict=False):
            if (leaf is not None or name != "offset") and getattr(leaf, "shape", None) != (*batch, *matrix):
                return f"{name} has shape {getattr(leaf, 'shape', None)}, where it needs {(*batch, *matrix)}"
        if values.dtype != (wanted := byte_type(jnp.dtype(self._format.value_dtype))):
            return f"values has type {values.dtype}, where it needs {wanted}"
        if not all(x is None or jnp.issubdtype(x.dtype, jnp.floating) for x in scales):
            return "scale or offset is not a float array"
        return None

    def _checked(self) -> tuple[Any, ...]:
        if misfit := self._misfit():
            raise ValueError(
                f"In this Quantized the leaf {misfit}. Only its batch axes can be sliced, mapped or moved, "
                "and only its scales cast: call .dequantize() for anything else."
            )
        return self._leaves

    def _upright(self, leaf: Any) -> Any:
        return leaf.mT if leaf is not None and self._format.transposed else leaf

    def _parts(self) -> BlockScaled:
        form, batch = self._format, self.shape[:-2]
        data, scales = jnp.asarray(self._leaves[0]), self._leaves[1:3]
        shape, block = (*batch, *form.stored(form.matrix)), (*(1 for _ in batch), *form.stored(form.sides))
        axes = tuple(range(len(shape)))
        values = Values(data, jnp.dtype(form.value_dtype), shape, axes)
        scale, offset = (None if x is None else Blocks(jnp.asarray(x), shape, block) for x in scales)
        stored = BlockScaled(
            values,
            scale,
            offset,
            ZERO_POINT if form.has_zero_point else AFFINE if offset else Scaled(form.table),
        )
        return stored.transpose((*axes[:-2], *form.stored(axes[-2:]))) if form.transposed else stored


def quantize(
    x: ArrayLike, dtype: DTypeLike, *, block: Block = (None, 1), symmetric: bool = True
) -> Quantized:
    """Rounds `x` to the nearest values of `dtype`: int4, int8, either fp8, float4_e2m1fn, "nf4" or "iq4_nl".

    Each `block` of the last two axes gets the scale that spans it, and an offset too unless `symmetric`.
    For weights `(k, n)`, `(None, 1)` is a scale for each column and `(128, 1)` makes groups along k.
    """
    x = checks.array("x", x, 2)
    checks.float_type("The type of x", x.dtype)
    value_dtype, table = _value_type("dtype", dtype)
    if table and not symmetric:
        raise ValueError(f"{table} takes no offset, so it needs symmetric=True.")
    return _quantize(x, value_dtype, table, _checked_block(block), bool(symmetric))


_refusing_derivatives = refusing_derivatives(
    TypeError,
    "quantize has no derivative, since it rounds. Quantize outside the differentiated function, or pass "
    "jax.lax.stop_gradient(x).",
)


@jax.jit(static_argnums=(1, 2, 3, 4))
def _quantize(x: jax.Array, dtype: np.dtype, table: str, block: Block, symmetric: bool) -> Quantized:
    wide = _refusing_derivatives(x).astype(accumulator_type(x.dtype))
    sides = _Format("", "", x.shape[-2:], block, False).sides
    (down, across), batch = grid(x.shape[-2:], sides), x.shape[:-2]
    if x.size == 0:
        return Quantized(
            x.astype(dtype), jnp.zeros((*batch, down, across), wide.dtype), block=block, dtype=x.dtype
        )._with(table=table)
    overhang = [(0, -size % side) for size, side in zip(x.shape[-2:], sides, strict=True)]
    padded = jnp.pad(wide, [(0, 0)] * len(batch) + overhang, "edge") if any(n for _, n in overhang) else wide
    blocks = padded.reshape(*batch, down, sides[0], across, sides[1])
    info: Any = jnp.iinfo(dtype) if dtype in (INT4, INT8) else jnp.finfo(dtype)
    least, greatest = (
        (min(TABLES[table]), max(TABLES[table])) if table else (float(info.min), float(info.max))
    )
    within: dict[str, Any] = {"axis": (-3, -1), "keepdims": True}

    offset = None
    if symmetric:
        scale = jnp.abs(blocks).max(**within) / greatest
    else:
        low, high = blocks.min(**within), blocks.max(**within)
        scale = (high / 2 - low / 2) / ((greatest - least) / 2)  # halved, so that no finite range overflows
        offset = low - least * scale
    # Said outright, since XLA's vectorised reductions on a CPU can drop a NaN.
    is_finite = jnp.isfinite(blocks).all(**within)
    scale = jnp.where(is_finite, scale, jnp.nan)
    steps = (blocks if offset is None else blocks - offset) / scale
    steps = jnp.clip(jnp.where(is_finite & (scale > 0), steps, 0), least, greatest)
    steps = _nearest_codes(steps, table) if table else steps
    values = (jnp.round(steps) if dtype in (INT4, INT8) else steps).astype(dtype)
    values = values.reshape(padded.shape)[..., : x.shape[-2], : x.shape[-1]]
    entries = [y.squeeze((-3, -1)) for y in (scale, offset) if y is not None]
    return Quantized(values, *entries, block=block, dtype=x.dtype)._with(table=table)


def _nearest_codes(x: jax.Array, table: str) -> jax.Array:
    """As int4 has them. Only FP4 has a rule for ties."""
    x = x.astype(_FP4).astype(x.dtype) if table == _FP4.name else x
    entries, codes = np.unique(TABLES[table], return_index=True)
    steps = zip((entries[1:] + entries[:-1]) / 2, np.diff(signed := (codes ^ 8) - 8), strict=True)
    return sum((jnp.where(x > float(edge), int(step), 0) for edge, step in steps), jnp.int32(signed[0]))


def is_quantized(x: Any) -> bool:
    """A `Quantized`, or an array of qwix's. Some objects, such as `nnx.Rngs`, claim to have any attribute."""
    fields = vars(x) if type(x).__dictoffset__ else ()
    return isinstance(x, Quantized) or all(name in fields for name in ("qvalue", "scale", "zero_point"))


def dequantized(x: Any) -> jax.Array:
    """In plain JAX, for a scope to fold into the products that read it."""
    if isinstance(x, Quantized):
        return x.dequantize()
    if _is_beyond_kernels(x) and "qwix" in sys.modules:
        return sys.modules["qwix"].dequantize(x)
    return _from_qwix(x).expand(x.scale.dtype)


def as_quantized(x: Any) -> Quantized:
    if isinstance(x, Quantized):
        return x
    parts = _from_qwix(x)
    scale, *offset = (
        y.refined((*(1 for _ in y.block[2:]), *y.block[-2:])) for y in (parts.scale, parts.offset) if y
    )
    sides = zip(scale.block[-2:], scale.shape[-2:], strict=True)
    block: Any = tuple(None if side == size > 1 else side for side, size in sides)
    entries = (y.entries for y in (scale, *offset))
    result = Quantized(parts.values.array(), *entries, block=block, dtype=x.scale.dtype)
    return result._with(has_zero_point=parts.format == ZERO_POINT, table=parts.format.table)


def _table_of(x: Any) -> str:
    is_nf4 = isinstance(kind := getattr(x, "qtype", None), str) and kind == "nf4"
    return "nf4" if is_nf4 else _FP4.name if x.qvalue.dtype == _FP4 else ""


def _is_beyond_kernels(x: Any) -> bool:
    if _table_of(x):
        return x.zero_point is not None or x.qvalue.dtype not in (_FP4, jnp.uint4)
    return x.qvalue.dtype not in VALUE_TYPES


def _from_qwix(x: Any) -> BlockScaled:
    """Its blocks may span any axes, and it means `(qvalue - zero_point) * scale`."""
    values = checks.array("qvalue", x.qvalue, 1)
    if _is_beyond_kernels(x):
        kind = getattr(x, "qtype", values.dtype)
        raise TypeError(
            f"No kernel reads qwix's {getattr(kind, '__name__', kind)} values. Dequantize them first."
        )
    checks.float_type("The type of scale", x.scale.dtype)

    def blocks(name: str, entries: jax.Array) -> Blocks:
        counts = (1,) * (values.ndim - entries.ndim) + entries.shape
        if len(counts) > values.ndim or 0 in counts or any(map(operator.mod, values.shape, counts)):
            raise ValueError(
                f"The sides of {name} {entries.shape} do not divide those of qvalue {values.shape}."
            )
        return Blocks(
            entries.reshape(counts), values.shape, tuple(map(operator.floordiv, values.shape, counts))
        )

    result, scale = BlockScaled(Values.of(values)), blocks("scale", checks.array("scale", x.scale))
    if table := _table_of(x):
        return result.looked_up(table).times(scale)
    if x.zero_point is None:
        return result.times(scale)
    return (
        result.plus(blocks("zero_point", -checks.array("zero_point", x.zero_point).astype(np.float32)))
        .times(scale)
        .uniform()
    )


def _value_type(what: str, dtype: Any) -> tuple[np.dtype, str]:
    """That of the codes, and any table in which they are looked up."""
    try:
        name = dtype if isinstance(dtype, str) and dtype in TABLES else jnp.dtype(dtype).name
    except TypeError:
        name = dtype
    if name not in (known := [*(x.name for x in VALUE_TYPES), *TABLES]):
        raise TypeError(f"{what} must be {', '.join(known[:-1])} or {known[-1]}, not {name}.")
    return (INT4, name) if name in TABLES else (jnp.dtype(name), "")


def _reordered(matrix: jax.Array, order: jax.Array) -> jax.Array:
    """`_passes/permutations.py` recognises this."""
    return matrix.at[:, order].get(unique_indices=True, mode="promise_in_bounds")


def _length(side: int | None) -> float:
    return np.inf if side is None else side


def _checked_block(block: Any) -> Block:
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise ValueError(f"block must be a pair, such as (128, 1) or (None, 1), not {block!r}.")
    rows, cols = (None if side is None else checks.integer("Each side of block", side, 1) for side in block)
    return rows, cols


def _inferred_block(values: Shape, scale: Shape) -> Block:
    counts = (1, 1, *scale)[-2:]
    if 0 in counts or any(map(operator.mod, values[-2:], counts)):
        raise ValueError(
            f"The sides of scale {scale} do not divide those of values {values}. If the last block is short, "
            "pass block=."
        )
    rows, cols = (
        None if n == 1 < size else max(1, ceil_div(size, n))
        for size, n in zip(values[-2:], counts, strict=True)
    )
    usual = tuple(side and 1 << (side - 1).bit_length() for side in (rows, cols))
    fitting = tuple(
        x if x and ceil_div(size, x) == n else side
        for x, side, size, n in zip(usual, (rows, cols), values[-2:], counts, strict=True)
    )
    if fitting != (rows, cols):
        raise ValueError(
            f"Values {values} with scale {scale} may be in blocks of {(rows, cols)}, or of {fitting} with a "
            "short last one. Pass block=."
        )
    return rows, cols
