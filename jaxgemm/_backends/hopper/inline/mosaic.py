"""What the kernels need of Mosaic GPU beyond plain Pallas, the same on every JAX release."""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import llvm

from jaxgemm._core.problem import INT32

Ref = Any  # Pallas has no public type for a reference with transforms
THREADS = 128  # in a warpgroup
PER_THREAD = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
SCALAR = plgpu.Layout.WG_SPLAT(())
# JAX's annotations make these two look abstract.
Swizzle: Any = plgpu.SwizzleTransform
Tiles: Any = plgpu.TilingTransform

_pallas: Any = importlib.import_module("jax.pallas") if jax.__version_info__ >= (0, 12, 2) else plgpu
RefUnion = _pallas.RefUnion

# Later releases take inline code to write to every reference that does not say otherwise.
_read_only: dict[str, Any] = {
    field.name: False for field in dataclasses.fields(plgpu.RefType) if field.name == "write"
}


def read_only(*transforms: Any) -> Any:
    return plgpu.RefType(transforms, **_read_only)


def index(value: Any) -> Any:
    """A Python or MLIR integer as an MLIR index, for inline code."""
    index_type = ir.IndexType.get()
    return mgpu.c(value, index_type) if isinstance(value, int) else arith.index_cast(index_type, value)


def thread_position(width: int) -> tuple[Any, Any]:
    """For inline code: the row and column of a thread, when its warpgroup stands in rows of `width`."""
    thread = arith.remui(index(mgpu.thread_idx()), index(THREADS))
    return arith.divui(thread, index(width)), arith.remui(thread, index(width))


def element(register: Any, i: int) -> Any:
    return vector.extract(register, dynamic_position=[], static_position=ir.DenseI64ArrayAttr.get([i]))


def address_of(ref: Any) -> Any:
    return llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(ref))


def below(value: Any, limit: Any) -> Any:
    return arith.cmpi(arith.CmpIPredicate.ult, value, index(limit) if isinstance(limit, int) else limit)


def unchecked_if(in_bounds: Any) -> Callable[[Callable[[bool], None]], None]:
    """Emits `body(checked)` twice, so that only the edges of an array pay for checking each access.

    `in_bounds` must be the same for the whole warpgroup: see `store_global`.
    """

    def emit(body: Callable[[bool], None]) -> None:
        with mgpu.when(in_bounds):
            body(False)
        with mgpu.when(arith.xori(in_bounds, mgpu.c(1, in_bounds.type))):
            body(True)

    return emit


def ptx(text: str, constraints: str = "", operands: Sequence[Any] = (), result: Any = None) -> Any:
    """Marked as having effects, so that the compiler keeps these instructions in order."""
    result = result or ir.Type.parse("!llvm.void")
    return llvm.inline_asm(result, operands, text, constraints, has_side_effects=True)


def store_global(value: Any, address: Any, offset: int, predicate: Any) -> None:
    """Stores up to 16 bytes, `offset` bytes past `address`, in the threads where `predicate` holds.

    No kernel may branch on a thread's index. Mosaic's `bar.sync` is inline PTX that LLVM takes for ordinary
    code, and copies into both arms of a branch whose condition comes again later. The lanes of one warp then
    wait at different barriers, which PTX leaves undefined, and the card hangs.
    """
    bits = mgpu.bitwidth(value.type)
    word = min(bits, 32)
    vector_type = ir.VectorType.get((bits // word,), ir.IntegerType.get_signless(word))
    if not isinstance(value.type, ir.VectorType):
        value = vector.broadcast(ir.VectorType.get((1,), value.type), value)
    words = [element(vector.bitcast(vector_type, value), i) for i in range(bits // word)]
    if word == 8:  # PTX has no 8-bit registers
        words = [arith.extui(ir.IntegerType.get_signless(16), words[0])]
    names = ", ".join(f"${2 + i}" for i in range(len(words)))
    form, source = (f"b{word}", names) if len(words) == 1 else (f"v{len(words)}.b32", f"{{{names}}}")
    if offset >= 2**31:  # past what the instruction holds
        address, offset = arith.addi(address, mgpu.c(offset, address.type)), 0
    constraints = "b,l" + (",r" if word == 32 else ",h") * len(words)
    ptx(f"@$0 st.global.{form} [$1+{offset}], {source};", constraints, [predicate, address, *words])


def hidden_zero(variant: int, *, interpret: bool) -> jax.Array:
    """An int32 that ptxas cannot know to be zero, nor to equal another variant. It sees through barriers."""
    if interpret:
        return jnp.int32(0)

    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), INT32, SCALAR))
    def read(_: Any) -> Any:
        text = f"mov.u32 $0, %dynamic_smem_size; shr.u32 $0, $0, {20 + variant};"  # which is below 1 MiB
        zero = ptx(text, "=r", [], ir.IntegerType.get_signless(32))
        return mgpu.FragmentedArray.splat(zero, (), is_signed=True)

    return read()


def named_barrier(action: str, number: jax.Array) -> None:
    """Between two warpgroups: one must "arrive" for the other to pass its "sync"."""

    @plgpu.inline_mgpu(arg_types=(SCALAR,))
    def meet(_: Any, number: Any) -> None:
        ptx(f"bar.{action} $0, {2 * THREADS};", "r", [number.registers.item()])

    meet(number)


def rounded_to_tf32(value: Any) -> Any:
    """The tensor cores would truncate it."""
    bits = ptx("cvt.rn.tf32.f32 $0, $1;", "=r,f", [value], ir.IntegerType.get_signless(32))
    return arith.bitcast(value.type, bits)
