"""The ways in which a model's folder holds a quantized layer: GPTQ, AWQ and the others."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgemm._api.checkpoints.tensors import Pending, Tensor
from jaxgemm._api.gguf import powers_of_two
from jaxgemm._api.quantized import Block, Quantized
from jaxgemm._core.blocks import E4M3, E5M2, INT4, INT8, Shape, grid
from jaxgemm._core.formats import TABLES
from jaxgemm._core.layout import ceil_div

Load = Callable[[], Quantized]
_FP4, _NF4_STATE = "float4_e2m1fn", "weight.quant_state.bitsandbytes__nf4"
# Of quantized activations and caches, which a float checkpoint does not have.
_UNUSED = re.compile(
    r"\.((input|output)_(global_)?(scale(_ub)?|zero_point)|activation_scale|(q|k|v|kv|prob)_(scale|zero_point))$"
)
_HELPER = re.compile(
    r"(\.(qweight|qzeros|g_idx|SCB|weight_(packed|scale(_inv)?|zero_point)|weight\.absmax)|proj_(blocks|scales))$"
)


@dataclass
class _Layer:
    """It takes its tensors out of those that are left."""

    prefix: str
    left: dict[str, Tensor]
    settings: Mapping[str, Any]
    dtype: np.dtype | None  # of the model's floats, if its config has that
    taken: list[Tensor] = field(default_factory=list)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.left

    def take(self, name: str, shape: Shape | None = None, *dtypes: Any) -> Tensor:
        """Axes of size 1 may be left out or added."""
        if not self.has(name):
            raise ValueError(f"the tensor {self.prefix + name!r} is missing")
        self.taken.append(x := self.left.pop(self.prefix + name))
        fits = shape is None or [n for n in x.shape if n != 1] == [n for n in shape if n != 1]
        if not fits or (dtypes and x.dtype not in dtypes):
            wanted = f"{np.dtype(dtypes[0]) if dtypes else ''}{list(shape or x.shape)}"
            raise ValueError(
                f"the tensor {self.prefix + name!r} is {x.dtype}{list(x.shape)}, "
                f"but the config and the layer's other tensors call for {wanted}"
            )
        return x._replace(shape=x.shape if shape is None else shape)

    def matrix(self, name: str, *dtypes: Any) -> Tensor:
        if len((x := self.take(name, None, *dtypes)).shape) != 2:
            raise ValueError(f"the tensor {self.prefix + name!r} has shape {x.shape}, which is no matrix")
        return x

    def setting(self, *names: str, among: Any = None, default: Any = None) -> Any:
        """By the first of its names that the config has."""
        value = next((self.settings[x] for x in names if self.settings.get(x) is not None), default)
        value = value.lower() if isinstance(value, str) else value
        if value is None:
            raise ValueError(f"the config does not give {names[0]}")
        if among is not None and value not in among:
            raise ValueError(f"{names[0]} is {value!r}, but only {', '.join(map(str, among))} can be read")
        return value

    def group(self, k: int, *names: str) -> int:
        if not isinstance(size := self.setting(*names), int) or (size < 1 and size != -1):
            raise ValueError(f"{names[0]} is {size!r}, but must be positive or -1")
        return k if size == -1 else min(size, k)


def _fields(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first of those that each row's words hold, lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    fields = data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
    return fields.reshape(*data.shape[:-1], -1)[..., :count]


def _unsigned(
    codes: np.ndarray,
    bits: int,
    scale: np.ndarray,
    zeros: np.ndarray | None,
    block: Block,
    groups: Tensor | None,
) -> Quantized:
    """`(codes - zeros) * scale`, with a row for each output. Without `zeros` they are the middle code."""
    middle, order = 2 ** (bits - 1), None
    if groups and np.any(np.diff(indices := groups.read()) < 0):
        by_group = np.argsort(indices, kind="stable")
        codes, order = codes[:, by_group], np.argsort(by_group).astype(np.int32)
    values = (codes - np.uint8(middle)).view(np.int8).astype(INT8 if bits > 4 else INT4)
    offset = None if zeros is None else (middle - zeros.astype(np.int16)).astype(scale.dtype)
    weights = Quantized(values, scale, offset, block=block)
    return weights._with(order, has_zero_point=zeros is not None)


def _groups(layer: _Layer, name: str, k: int, size: int) -> Tensor | None:
    """The group of each input, which act-order scatters."""
    if not layer.has(name):
        return None
    indices = (tensor := layer.take(name, (k,), np.int32, np.int64)).read()
    if not np.array_equal(np.sort(indices), np.arange(k) // size):
        raise ValueError(f"the tensor {layer.prefix + name!r} does not make groups of {size}")
    return tensor


def _gptq(layer: _Layer) -> Load:
    rules = (layer.settings.get("dynamic") or {}).items()
    own: Any = next((x for rule, x in rules if re.match(rule.removeprefix("+:"), layer.prefix[:-1])), {})
    layer.settings = {**layer.settings, **own}
    version = layer.setting("checkpoint_format", "format", among=("gptq", "gptq_v2"), default="gptq")
    bits, packed = layer.setting("bits", among=(2, 4, 8)), layer.matrix("qweight", np.int32)
    k, n = packed.shape[0] * 32 // bits, packed.shape[1]
    count = ceil_div(k, group := layer.group(k, "group_size"))
    scales, stored = layer.take("scales", (count, n)), layer.take("qzeros", (count, n * bits // 32), np.int32)
    if layer.settings.get("desc_act") and count > 1 and not layer.has("g_idx"):
        layer.take("g_idx")
    groups = _groups(layer, "g_idx", k, group)

    def load() -> Quantized:
        words, ones = stored.read().view(np.uint32), np.uint32(0xFFFF_FFFF // (2**bits - 1))
        if version == "gptq_v2":
            zeros = _fields(words, bits, n)
        elif "gptqmodel" in str(layer.settings.get("meta")):  # it subtracts from whole words, and so borrows
            zeros = _fields(words + ones, bits, n)
        else:
            zeros = _fields(words, bits, n) + 1 & (2**bits - 1)
        is_symmetric = layer.settings.get("sym", True) and np.all(zeros == 2 ** (bits - 1))
        codes = _fields(packed.read().T, bits, k)
        return _unsigned(codes, bits, scales.read().T, None if is_symmetric else zeros.T, (1, group), groups)

    return load


def _awq(layer: _Layer) -> Load:
    layer.setting("version", "format", among=("gemm",), default="gemm")
    layer.setting("bits", "w_bit", among=(4,))
    packed = layer.matrix("qweight", np.int32)
    k, n = packed.shape[0], packed.shape[1] * 8
    count = ceil_div(k, group := layer.group(k, "group_size", "q_group_size"))
    scales, zeros = layer.take("scales", (count, n)), layer.take("qzeros", (count, n // 8), np.int32)

    def rows(x: Tensor) -> np.ndarray:
        """A word holds the even columns of its eight, and then the odd ones."""
        return _fields(x.read(), 4, n).reshape(-1, n // 8, 2, 4).transpose(1, 3, 2, 0).reshape(n, -1)

    return lambda: _unsigned(rows(packed), 4, scales.read().T, rows(zeros), (1, group), None)


def _scale(layer: _Layer, name: str, shape: Shape, block: Block) -> Tensor:
    return layer.take(name, grid(shape, tuple(x or size for x, size in zip(block, shape, strict=True))))


def _floats(scale: Tensor) -> np.ndarray:
    """Kernels read no 8-bit scales. Bare bytes are exponents."""
    x = scale.read()
    return powers_of_two(x) if x.dtype == np.uint8 else x.astype(np.float32) if x.itemsize == 1 else x


def _block_of(sides: Any) -> Block:
    if not isinstance(sides, list) or len(sides) != 2 or not all(isinstance(x, int) and x > 0 for x in sides):
        raise ValueError(f"a block must be two positive sizes, not {sides!r}")
    return sides[0], sides[1]


def _fp8(layer: _Layer) -> Load:
    name, values = "weight_scale" + "_inv" * layer.has("weight_scale_inv"), layer.matrix("weight", E4M3, E5M2)
    block: Block = None, None
    if sides := layer.settings.get("weight_block_size"):
        block = _block_of(sides)
    elif layer.has(name) and math.prod(layer.left[layer.prefix + name].shape) > 1:
        block = 1, None
    scale = _scale(layer, name, values.shape, block)
    return lambda: Quantized(values.read(), _floats(scale), block=block, dtype=layer.dtype)


def _scheme(layer: _Layer) -> Mapping[str, Any]:
    """A target is a layer's name, a pattern or a class, in that order of precedence."""
    name, groups = layer.prefix[:-1], layer.setting("config_groups").values()
    targets = [(x, group) for group in groups if group.get("weights") for x in group.get("targets", ())]
    matches = (
        *(group for x, group in targets if x == name),
        *(group for x, group in targets if x.startswith("re:") and re.match(x[3:], name)),
        *(group for x, group in targets if x == ("Embedding" if "embed" in name else "Linear")),
        *(group for x, group in targets if x.isidentifier() and x[0].isupper()),
    )
    if not matches:
        raise ValueError(f"the layer {name!r} is quantized, but is the target of none of the config_groups")
    return matches[0]["weights"]


def _compressed(layer: _Layer) -> Load:
    layer.settings = _scheme(layer)
    bits, is_float = layer.setting("num_bits", among=(4, 8)), layer.setting("type", default="int") == "float"
    if is_packed := layer.has("weight_packed"):
        values = layer.matrix("weight_packed", np.uint8 if is_float else np.int32)
        n, k = values.shape[0], values.shape[1] * values.dtype.itemsize * 8 // bits
        if layer.has("weight_shape"):
            n, k = layer.take("weight_shape", (2,)).read().tolist()
        if values.shape != (n, ceil_div(k * bits, 8 * values.dtype.itemsize)):
            raise ValueError(
                f"{layer.prefix}weight_packed {values.shape} cannot hold {n} x {k} in {bits} bits"
            )
    else:
        n, k = (values := layer.matrix("weight", *((E4M3, E5M2) if is_float else (INT8,)))).shape
    strategies: dict[str, Callable[[], Block]] = {
        "tensor": lambda: (None, None),
        "channel": lambda: (1, None),
        "block": lambda: _block_of(layer.setting("block_structure")),
        **dict.fromkeys(("group", "tensor_group"), lambda: (1, layer.group(k, "group_size"))),
    }
    block = strategies[layer.setting("strategy", among=strategies)]()
    scale, zeros = _scale(layer, "weight_scale", (n, k), block), None
    divisor = layer.take("weight_global_scale", ()) if layer.has("weight_global_scale") else None
    groups = _groups(layer, "weight_g_idx", k, block[1] or k)
    if layer.has("weight_zero_point") or not layer.setting("symmetric", default=True):
        stored = layer.left.get(f"{layer.prefix}weight_zero_point")
        in_words = is_packed and stored is not None and stored.dtype == np.int32
        rows = ceil_div(scale.shape[0] * bits, 32) if in_words else scale.shape[0]
        zeros = layer.take("weight_zero_point", (rows, scale.shape[1]))

    def unsigned(x: np.ndarray) -> np.ndarray:
        return x.astype(np.int8).view(np.uint8) + np.uint8(2 ** (bits - 1))

    def load() -> Quantized:
        entries = _floats(scale) / divisor.read() if divisor else _floats(scale)
        if is_float and is_packed:
            return _of_table(_fields(values.read(), 4, k), _FP4, entries, block, layer.dtype)
        if is_float:
            return Quantized(values.read(), entries, block=block, dtype=layer.dtype)
        codes = _fields(values.read(), bits, k) if is_packed else unsigned(values.read())
        points = None
        if zeros and not layer.setting("symmetric", default=True):
            points = _fields(zeros.read().T, bits, len(entries)).T if in_words else unsigned(zeros.read())
        return _unsigned(codes, bits, entries, points, block, groups)

    return load


def _of_table(codes: np.ndarray, table: str, scale: np.ndarray, block: Block, dtype: Any) -> Quantized:
    return Quantized(codes.astype(INT4), scale, block=block, dtype=dtype)._with(table=table)


def _mxfp4(layer: _Layer) -> Load:
    """A float checkpoint of gpt-oss has its experts as (experts, k, n)."""
    blocks = layer.take("blocks", None, np.uint8)
    if len(blocks.shape) < 3 or blocks.shape[-1] != 16:
        raise ValueError(f"{layer.prefix}blocks has shape {blocks.shape}, but needs blocks of 16 bytes")
    scale = layer.take("scales", blocks.shape[:-1], np.uint8)

    def load() -> Quantized:
        codes = _fields(blocks.read(), 4, 32).reshape(*blocks.shape[:-2], -1)
        return _of_table(codes.mT, _FP4, _floats(scale).mT, (32, 1), layer.dtype)

    return load


def _nf4(layer: _Layer) -> Load:
    """Its blocks run through the flattened matrix, and a byte's first code is in its high half."""
    layer.settings = json.loads(layer.take(_NF4_STATE).read().tobytes())
    (n, k), size = layer.setting("shape"), layer.setting("blocksize")
    if (packed := layer.take("weight")).nbytes != ceil_div(n * k, 2):
        raise ValueError(f"{layer.prefix}weight has {packed.nbytes} bytes, which are not {n} x {k} codes")
    if not np.allclose(layer.take("weight.quant_map", (16,)).read(), TABLES["nf4"], 1e-6, 0):
        raise ValueError(f"{layer.prefix}weight.quant_map is not NF4's table")
    count, is_nested = ceil_div(n * k, size), "nested_blocksize" in layer.settings
    absmax = layer.take("weight.absmax", (count,), np.uint8 if is_nested else np.float32)
    if is_nested:
        outer, shift = layer.setting("nested_blocksize"), np.float32(layer.setting("nested_offset"))
        table = layer.take("weight.nested_quant_map", (256,))
        factors = layer.take("weight.nested_absmax", (ceil_div(count, outer),))
    dtype, group = jnp.dtype(layer.setting("dtype")), math.gcd(k, size)

    def load() -> Quantized:
        scale, data = absmax.read(), packed.read().reshape(-1).view(np.uint8)
        if is_nested:
            scale = table.read()[scale] * factors.read().repeat(outer)[:count] + shift
        codes = np.stack([data >> 4, data & 15], -1).reshape(-1)[: n * k].reshape(n, k)
        scale = scale.repeat(size // group)[: n * k // group].reshape(n, -1)
        return _of_table(codes, "nf4", scale, (1, group), dtype)

    return load


# Each method's reader, and the endings of the tensors by which a layer of it is known.
_METHODS: dict[str, tuple[Callable[[_Layer], Load], tuple[str, ...]]] = {
    "gptq": (_gptq, (".qweight",)),
    "awq": (_awq, (".qweight",)),
    "compressed-tensors": (_compressed, (".weight_packed", ".weight_scale")),
    "fp8": (_fp8, (".weight_scale", ".weight_scale_inv")),
    "fbgemm_fp8": (_fp8, (".weight_scale",)),
    "mxfp4": (_mxfp4, ("_blocks",)),
    "bitsandbytes": (_nf4, (f".{_NF4_STATE}",)),
}


def weights_of(tensors: Mapping[str, Tensor], settings: Mapping[str, Any], dtype: Any) -> dict[str, Pending]:
    """Those of the float checkpoint. `settings` is its quantization_config, and may be empty."""
    left, found = dict(tensors), dict[str, Pending]()
    if settings:
        read, endings = _METHODS[_Layer("", left, settings, None).setting("quant_method", among=_METHODS)]
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise ValueError(f"the sparse format {sparsity!r} cannot be read")
        if settings.get("transform_config"):
            raise ValueError("its weights are stored rotated, by a transform_config that cannot be read")
        for name, ending in ((x, y) for x in tensors for y in endings if x.endswith(y) and x in left):
            stem = name.removesuffix(ending)
            layer = _Layer(stem + ending[0], left, settings, dtype)
            load = read(layer)
            found[stem + ".weight" * (ending[0] == ".")] = Pending(sum(x.nbytes for x in layer.taken), load)
        left = {name: x for name, x in left.items() if not _UNUSED.search(name)}
    for name, x in left.items():
        if _HELPER.search(name) or (settings and name.endswith(".weight") and x.dtype in (E4M3, E5M2, INT8)):
            why = (
                "the rest of it is missing or of a kind that cannot be read"
                if settings
                else "no config says how"
            )
            raise ValueError(f"the tensor {name!r} is part of a quantized layer, but {why}")
    return {name: Pending.of(x) for name, x in left.items()} | found
