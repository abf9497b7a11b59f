"""Fused matrix products for JAX, on Pallas and OpenCL kernels."""

from jaxgemm import _backends, _pickles, activations, reference  # noqa: F401
from jaxgemm._api.accelerate import accelerate
from jaxgemm._api.checkpoints.loading import load_weights
from jaxgemm._api.checkpoints.own_format import save_weights
from jaxgemm._api.drop_ins import conv_general_dilated, dot_general, matmul
from jaxgemm._api.explain import explain
from jaxgemm._api.moves import interleave_4x4, matrix_add, reshape_lhs, reshape_rhs, transpose, transpose_1xw
from jaxgemm._api.packed import Packed, prepack
from jaxgemm._api.products import gemm, gemm_reshaped
from jaxgemm._api.quantized import Quantized, quantize
from jaxgemm._api.ragged import ragged_dot
from jaxgemm._api.stacked import Stacked
from jaxgemm._core.opencl_config import OpenCLConfig
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._passes import lowering as _lowering  # noqa: F401
from jaxgemm._tools.tuning.tune import tune

__all__ = [
    "OpenCLConfig",
    "Packed",
    "Quantized",
    "Stacked",
    "UnsupportedError",
    "accelerate",
    "activations",
    "conv_general_dilated",
    "dot_general",
    "explain",
    "gemm",
    "gemm_reshaped",
    "interleave_4x4",
    "load_weights",
    "matmul",
    "matrix_add",
    "prepack",
    "quantize",
    "ragged_dot",
    "reference",
    "reshape_lhs",
    "reshape_rhs",
    "save_weights",
    "transpose",
    "transpose_1xw",
    "tune",
]
