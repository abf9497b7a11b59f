"""What the Hopper kernels share: the settings that they are compiled with, and index arithmetic."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.geometry import TMA_ALIGNMENT
from jaxgemm._backends.pallas import cost_estimate
from jaxgemm._core.problem import Product
from jaxgemm._core.stacks import SliceView, is_layer, is_view, take
from jaxgemm._jax.internals import call_with_aliases

GRID_AXIS = "grid"


class Tile(NamedTuple):
    batch: jax.Array
    split: jax.Array
    row: jax.Array
    col: jax.Array
    end: jax.Array | None = None  # of its group's rows. Those after it belong to another tile


def launch(
    body: Callable[..., None],
    *operands: Any,
    interpret: bool,
    approximate: bool = False,
    product: Product | None = None,
    stored_over: Mapping[int, Any] | None = None,
    reduces_only_rows: bool = False,
    **options: Any,
) -> Any:
    """Runs `body` through `plgpu.kernel`; `interpret` runs it on the CPU, checking for races.

    For a `SliceView`, the body gets a reference to that layer of the stack. `stored_over` has,
    by a result's index, the operand whose memory it may take.
    """
    operands = jax.tree.map(_as_read, operands, is_leaf=is_view)

    @functools.wraps(body)
    def on_layers(*refs: Any, **scratch: Any) -> None:
        body(*jax.tree.map(_layer, refs, is_leaf=is_view), **scratch)

    params = plgpu.CompilerParams(
        # Explicit register layouts, which also lower faster than inferred ones.
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        # The kernels order their own accesses to shared memory, with `commit_smem` and the waits.
        unsafe_no_auto_barriers=True,
        approx_math=approximate,
    )
    if reduces_only_rows:  # each lies within a warp, so Mosaic need not set shared memory aside
        params = replace(params, reduction_scratch_bytes=0)
    if product and "cost_estimate" in inspect.signature(plgpu.kernel).parameters:  # JAX 0.11.2 takes none
        options["cost_estimate"] = cost_estimate(product)
    interpreter = plgpu.InterpretGPUParams(detect_races=True) if interpret else None
    # Indices and constants in kernels are 32-bit, whatever the caller's settings.
    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
        kernel = plgpu.kernel(
            on_layers, compiler_params=params, interpret=interpreter, grid_names=(GRID_AXIS,), **options
        )
        leaves = enumerate(jax.tree.leaves(operands))
        aliases = {i: j for i, x in leaves for j, own in (stored_over or {}).items() if x is own}
        if not aliases:
            return kernel(*operands)
        return jax.tree.unflatten(
            jax.tree.structure(options["out_type"]), call_with_aliases(kernel, operands, aliases)
        )


def _as_read(x: Any) -> Any:
    """Every layer must start where TMA and the widest loads can."""
    if is_layer(x) and math.prod(x.shape) * x.dtype.itemsize % TMA_ALIGNMENT == 0:
        return SliceView(x.stack, x.index.reshape(1))
    return take(x)


def _layer(ref: Any) -> Any:
    return layer_at(ref.stack, ref.index[0]) if is_view(ref) else ref


def layer_at(stack: Any, index: jax.Array) -> Any:
    return stack.at[jnp.clip(index, 0, stack.shape[0] - 1)]


def when(condition: Any, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None) -> None:
    """`lax.cond` for a kernel whose lowering is a large part of a model's time to compile.

    Mosaic lowers a switch's first arm twice, and starts ptxas for its version whenever it casts a boolean.
    """
    if isinstance(condition, bool):
        (then if condition else otherwise)()
    else:
        lax.switch(lax.select(condition, jnp.int32(2), jnp.int32(1)), (lambda: None, otherwise, then))


def divide(index: jax.Array, size: int | jax.Array) -> tuple[jax.Array, jax.Array]:
    """`divmod` for indices, without the sign corrections of `//` and `%`."""
    size = jnp.int32(size)
    return lax.div(index, size), lax.rem(index, size)


def quotient(index: jax.Array, size: int) -> jax.Array:
    return index >> size.bit_length() - 1 if size.bit_count() == 1 else lax.div(index, jnp.int32(size))


def matrix_index(index: jax.Array, batch: tuple[int, ...], operand_batch: tuple[int, ...]) -> jax.Array:
    """The matrix that an operand supplies at a flat batch index."""
    result, stride = jnp.int32(0), 1
    for size, operand_size in zip(reversed(batch), reversed(operand_batch), strict=True):
        index, position = divide(index, size)
        if operand_size > 1:
            result, stride = result + position * stride, stride * size
    return result


def gather_results(
    problem: Product, splits: int, stored: Sequence[jax.Array], inputs: Sequence[jax.Array]
) -> list[jax.Array]:
    """Split-K ends in one small XLA fusion. It sums in a fixed order, where atomics would differ by run."""
    if splits > 1:
        total = stored[0].reshape(*problem.batch, -1, problem.m, problem.n).sum(axis=-3)
        return problem.finish(total, list(map(take, inputs)))
    return [result.reshape(*problem.out_shape[:-1], -1) for result in stored]
