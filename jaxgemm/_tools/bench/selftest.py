"""The cases of `jaxgemm selftest`: every kernel family and mode of a backend, at sizes with ragged edges."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax

from jaxgemm._backends.opencl.backend import OpenCLBackend
from jaxgemm._backends.opencl.choice.search import selftest_configs
from jaxgemm._core.backend import Backend, UnsupportedError
from jaxgemm._tools.accuracy import RandomArray
from jaxgemm._tools.bench import cases, grouped, models, networks, quantized
from jaxgemm._tools.bench.cases import Case
from jaxgemm._tools.bench.shapes import Shape
from jaxgemm._tools.bench.suites import TRANSPOSES

_RAGGED = Shape(259, 268, 263)  # n is a multiple of 4, so that an unpacked B can be read as an image
_LARGE = Shape(1024, 1024, 1024)


def cases_for(backend: Backend) -> Iterator[Case]:
    if backend.name == "xla":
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
    weight_only, both = (
        functools.partial(case, f"{backend.name} quantized", backend=backend.name, samples=1024)
        for case in (quantized.weight_only, quantized.both_operands)
    )
    for case in (
        weight_only(Shape(1, 259, 544), "float16", "int4", 32),
        weight_only(Shape(3, 259, 515), "bfloat16", "int8", None),
        weight_only(Shape(37, 259, 300), "float32", "float8_e4m3fn", 128),
        both(Shape(3, 259, 528), "float16", "int8", None),
        both(Shape(131, 259, 300), "bfloat16", "float8_e4m3fn", 128),
    ):
        yield replace(case, libraries={}, copies=1)


def _grouped(backend: Backend) -> Iterator[Case]:
    if not backend.takes_groups:
        return
    group, layer = f"{backend.name} grouped", grouped.Experts(7, 256, 259)
    for part in grouped.PARTS:
        case = grouped.product(group, 131, layer, "float32", backend.name, part)
        yield replace(case, name=f"{part}: {case.name}")
    yield replace(grouped.int4_product(group, 11, layer, "float16", backend.name), libraries={})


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
