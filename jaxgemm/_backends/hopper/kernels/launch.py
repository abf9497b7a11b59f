"""The settings that all Hopper kernels are compiled with."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu


def launch(
    body: Callable[..., None], *operands: Any, interpret: bool, approximate: bool = False, **options: Any
) -> Any:
    """Runs `body` through `plgpu.kernel`; `interpret` runs it on the CPU, checking for races."""
    params = plgpu.CompilerParams(
        # Explicit register layouts, which also lower faster than inferred ones.
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        # The kernels order their own accesses to shared memory, with `commit_smem` and the waits.
        unsafe_no_auto_barriers=True,
        approx_math=approximate,
    )
    interpreter = plgpu.InterpretGPUParams(detect_races=True) if interpret else None
    # Indices and constants in kernels are 32-bit, whatever the caller's settings.
    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
        return plgpu.kernel(body, compiler_params=params, interpret=interpreter, **options)(*operands)
