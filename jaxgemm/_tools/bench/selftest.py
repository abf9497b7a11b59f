"""The cases of `jaxgemm selftest`: every kernel family and mode of a backend, at sizes with ragged edges."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgemm._backends.opencl.backend import OpenCLBackend
from jaxgemm._backends.opencl.choice.search import selftest_configs
from jaxgemm._core.backend import Backend
from jaxgemm._core.problem import Major
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._tools.accuracy import RandomArray
from jaxgemm._tools.bench import cases, grouped, models, networks, quantized
from jaxgemm._tools.bench.cases import Case
from jaxgemm._tools.bench.shapes import Shape
from jaxgemm._tools.bench.suites import TRANSPOSES

_RAGGED = Shape(259, 268, 263)  # n is a multiple of 4, so that an unpacked B can be read as an image
_EXPERTS = grouped.Experts(7, 256, 259)
_LARGE = Shape(1024, 1024, 1024)


def cases_for(backend: Backend) -> Iterator[Case]:
    if backend.name == "xla":
        return
    if all(None not in kernel.formats for kernel in backend.kernels):
        yield from (replace(case, xla=None) for case in (*_quantized(backend), _quantized_experts(backend)))
        return
    families = _opencl_families(backend) if isinstance(backend, OpenCLBackend) else _pallas_families(backend)
    others = _defaults(backend), _quantized(backend), _grouped(backend), _moves(backend.name)
    for case in itertools.chain(families, *others):
        yield replace(case, xla=None)
    if isinstance(backend, OpenCLBackend) and backend.platform == "cpu":
        images = [RandomArray((2, 67, 59, 3), "float32")]
        yield replace(
            models.model("a small network", networks.miniature, images, "opencl"), group="opencl regions"
        )
        sizes = networks.Decoder(
            layers=8, width=128, hidden=192, heads=4, key_heads=2, vocabulary=259, context=70
        )
        yield replace(models.decoder("a small decoder", sizes, False, True, "opencl"), group="opencl regions")
        for rows in 3, 33:
            rounded = quantized.rounded_rows("opencl regions", Shape(rows, 259, 544), {}, "opencl")
            yield replace(rounded, name=f"int8 inputs: {rounded.name}", libraries={}, copies=1)
        text = functools.partial(networks.encoder, layers=1, width=48, heads=2)
        yield replace(
            models.model("a small encoder", text, [RandomArray((2, 45), "int32")], "opencl"),
            group="opencl regions",
        )
    for dtype in "float32", "float16":
        yield _product(f"{backend.name} speed", _LARGE, dtype, backend=backend.name)


def _product(group: str, shape: Shape, dtype: str, label: str = "", **options: Any) -> Case:
    case = cases.product(group, shape, dtype, samples=max(shape), **options)
    return replace(case, name=f"{label}: {case.name}") if label else case


def _opencl_families(backend: OpenCLBackend) -> Iterator[Case]:
    device = backend.runtime.description
    modes = [("float32", None), ("float16", None), *([("float16", "float16")] if device.fp16 else [])]
    for dtype, acc_dtype in modes:
        problem = replace(_RAGGED.as_product(dtype), f16_accumulation=acc_dtype is not None)
        for label, config in selftest_configs(problem, device).items():
            options = {"config": config, "acc_dtype": acc_dtype, "precision": "highest"}
            yield _product("opencl families", _RAGGED, dtype, label, epilogue="bias+gelu", **options)
            if label == "native" and dtype == "float32":
                for transposes in TRANSPOSES[1:]:
                    yield _product("opencl families", _RAGGED, dtype, label, transposes=transposes, **options)


def _pallas_families(backend: Backend) -> Iterator[Case]:
    """One config for each kernel that the tuner could choose."""
    problem = _LARGE.as_product("bfloat16")
    configs = {backend.choose(problem, config).kernel: config for config in backend.candidates(problem)}
    for kernel, config in configs.items():
        yield _product("pallas families", _LARGE, "bfloat16", kernel, epilogue="bias+gelu", config=config)


def _defaults(backend: Backend) -> Iterator[Case]:
    """What users get without a config, on shapes that are meant to reach each of the backend's rules."""
    product = functools.partial(_product, f"{backend.name} defaults", backend=backend.name)
    for transposes in TRANSPOSES:
        yield product(_RAGGED, "bfloat16", transposes=transposes)
    yield product(_RAGGED, "float32", precision="highest", epilogue="relu(ab+0.5C)")
    yield product(Shape(1, 1001, 515), "float16", epilogue="bias+silu")
    yield product(Shape(13, 1001, 515), "float32")
    yield product(Shape(64, 64, 16385), "float16")
    yield product(Shape(33, 65, 47, batch=3), "float32")
    yield product(_RAGGED, "float32", prepacked=True)
    try:
        backend.choose(_RAGGED.as_product("float64"))
    except UnsupportedError:
        return
    if jax.config.read("jax_enable_x64"):
        yield product(_RAGGED, "float64")


def _quantized(backend: Backend) -> Iterator[Case]:
    if not any(None not in kernel.formats for kernel in backend.kernels):
        return
    group, options = f"{backend.name} quantized", dict[str, Any](backend=backend.name, samples=1024)
    for make, shape, dtype, values, block in (
        (quantized.weight_only, Shape(1, 259, 544), "float16", "int4", 32),
        (quantized.weight_only, Shape(16, 259, 1024), "bfloat16", "int4", 128),
        (quantized.weight_only, Shape(3, 259, 515), "bfloat16", "int8", None),
        (quantized.weight_only, Shape(131, 264, 1024), "bfloat16", "int4", 128),
        (quantized.weight_only, Shape(37, 259, 300), "float32", "float8_e4m3fn", 128),
        (quantized.both_operands, Shape(3, 259, 528), "float16", "int8", None),
        (quantized.both_operands, Shape(131, 259, 384), "float32", "int8", 128),
        (quantized.both_operands, Shape(131, 259, 300), "bfloat16", "float8_e4m3fn", 128),
    ):
        floats = shape.as_product(dtype)
        a, b = (replace(x, dtype=np.dtype(values), storage=Major.K) for x in (floats.a, floats.b))
        with contextlib.suppress(UnsupportedError):  # not every card has each
            backend.choose(replace(floats, a=a if make is quantized.both_operands else floats.a, b=b))
            yield replace(make(group, shape, dtype, values, block, **options), libraries={}, copies=1)


def _quantized_experts(backend: Backend) -> Case:
    case = grouped.int4_product(f"{backend.name} grouped", 11, _EXPERTS, "float16", backend.name)
    return replace(case, libraries={})


def _grouped(backend: Backend) -> Iterator[Case]:
    if not backend.takes_groups:
        return
    for part in grouped.PARTS:
        case = grouped.product(f"{backend.name} grouped", 131, _EXPERTS, "float32", backend.name, part)
        yield replace(case, name=f"{part}: {case.name}")
    yield _quantized_experts(backend)


def _moves(backend: str) -> Iterator[Case]:
    group = f"{backend} addition and layouts"
    for dtype in "float32", "float16":
        case = cases.addition(group, 259, 263, dtype, backend)
        yield replace(case, name=f"matrix_add {dtype}", libraries={})
    for dtype in "float32", "float16", "uint8":
        case = cases.transposition(group, 259, 263, dtype, backend, runs=False)
        yield replace(case, name=f"transpose {dtype}", libraries={})
    layouts: list[tuple[str, str, dict[str, Any]]] = [
        ("transpose_1xw", "uint8", {}),
        ("interleave_4x4", "float16", {}),
        ("reshape_lhs", "float32", {"m0": 3, "k0": 4, "v0": 2, "interleave": True}),
        ("reshape_rhs", "float32", {"n0": 4, "k0": 8, "h0": 3, "transpose": True}),
    ]
    for function, dtype, layout in layouts:
        yield cases.packing(group, function, RandomArray((259, 263), dtype), backend, **layout)
