"""`jaxgemm devices`."""

import argparse
import textwrap
from pathlib import Path
from typing import Any

import jax
from tabulate import tabulate

from jaxgemm._backends.opencl.runtime import diagnose
from jaxgemm._core.problem import FLOAT_TYPES
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._core.target import find_target
from jaxgemm._dispatch import audit, records, registry
from jaxgemm._tools.bench import cases
from jaxgemm._tools.bench.shapes import Shape
from jaxgemm._tools.bench.suites import usual_dtype
from jaxgemm._tools.cli import arguments

DESCRIPTION = """List the JAX and OpenCL devices, what they support, and what backend=None picks.

If a GPU is missing, says why and what to do about it."""

_EXAMPLES = [
    (Shape(32, 32, 32), None),
    (Shape(1, 4096, 4096), None),
    (Shape(2048, 2048, 2048), None),
    (Shape(2048, 2048, 2048), "bias+gelu"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    found = survey()
    arguments.emit(as_text(found), found, args.json)
    return 0


def survey() -> dict[str, Any]:
    opencl = [
        {
            "PYOPENCL_CTX": device.selector,
            "name": device.description.name,
            "kind": device.description.architecture,
            "driver": device.description.driver,
            "supports": ", ".join(device.supports),
            "used": device.chosen,
        }
        for device in diagnose.list_devices()
    ]
    picks = []
    for shape, epilogue in _EXAMPLES:
        case = cases.product("", shape, usual_dtype(), epilogue=epilogue)
        (plan,) = case.plans()
        picks.append(
            {"product": case.name, "backend": plan.backend, "kernel": plan.kernel, "why": plan.reason}
        )
    advice = diagnose.diagnose()
    if jax.default_backend() == "cpu" and Path("/dev/nvidiactl").exists():
        advice.append(
            "JAX does not use the NVIDIA GPU. Run `pip install 'jax[cuda13]'`, and unset JAX_PLATFORMS"
        )
    return {
        "jax": [_describe(device) for device in jax.local_devices()],
        "opencl": opencl,
        "backend_none": picks,
        "advice": advice,
        "tuning_records": str(records.records_path()),
        "skipped_records": [*map(str, audit.skipped())],
    }


def as_text(found: dict[str, Any]) -> str:
    titles = {"jax": "JAX devices", "opencl": "OpenCL devices", "backend_none": "What backend=None picks"}
    sections = [
        f"{title}\n{tabulate(found[key], 'keys', disable_numparse=True) or 'none'}"
        for key, title in titles.items()
    ]
    if found["advice"]:
        items = (
            textwrap.fill(f"- {line.rstrip('.')}.", 110, subsequent_indent="  ") for line in found["advice"]
        )
        sections.append("\n".join(["If you expected a GPU", *items]))
    tuning = [
        f"Tuning records: {found['tuning_records']}",
        *(f"- {line}." for line in found["skipped_records"]),
    ]
    return "\n\n".join([*sections, "\n".join(tuning)])


def _describe(device: Any) -> dict[str, Any]:
    row = {"id": device.id, "platform": device.platform, "name": device.device_kind}
    try:
        with jax.default_device(device):
            pallas = registry.open_backend("pallas", find_target())
    except UnsupportedError as error:
        return row | {"Pallas kernels": f"none: {error}", "supports": ""}
    types = []
    for dtype in FLOAT_TYPES:
        try:
            pallas.choose(Shape(256, 256, 256).as_product(dtype.name))
        except UnsupportedError:
            continue
        types.append(dtype.name.replace("loat", ""))
    return row | {"Pallas kernels": pallas.device, "supports": ", ".join(types)}
