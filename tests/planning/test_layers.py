"""Imports point down the layers of docs/architecture.md, and never in a circle."""

import ast
import graphlib
from pathlib import Path

import jaxgemm

ROOT = Path(jaxgemm.__file__).parent
LAYERS = ["_core", "_backends", "_planning", "_primitives", "_fusion", "_api", "_transforms", "_tools"]


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path):
    """Inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield whole if (whole := f"{node.module}.{alias.name}") in MODULES else node.module


MODULES = {name_of(path): path for path in ROOT.rglob("*.py")}
IMPORTS = {name: set(imports_of(path)) for name, path in MODULES.items()}


def importers(prefix):
    return {name for name, imported in IMPORTS.items() if any(x.startswith(prefix) for x in imported)}


def test_imports_point_down():
    folders = {path.name for path in ROOT.iterdir() if path.is_dir()}
    assert folders - {"__pycache__", "cl_kernels"} == set(LAYERS)  # a wheel has the OpenCL sources inside
    for index, layer in enumerate(LAYERS):
        below = (*(f"jaxgemm.{x}" for x in LAYERS[:index]), "jaxgemm.activations")
        assert [name for name in importers(f"jaxgemm.{layer}") if name.startswith(below)] == []
    assert all(x.startswith("jaxgemm._core") for x in IMPORTS["jaxgemm.reference"] if x.startswith("jaxgemm"))


def test_no_import_is_circular():
    order = graphlib.TopologicalSorter({name: found & MODULES.keys() for name, found in IMPORTS.items()})
    assert len(list(order.static_order())) == len(MODULES)


def test_backends_keep_to_themselves_and_drivers_to_one_place():
    for backend in "hopper", "opencl", "tpu":
        prefix = f"jaxgemm._backends.{backend}"
        assert all(x.startswith(prefix) for x in importers(prefix) if x.startswith("jaxgemm._backends"))
    runtime = "jaxgemm._backends.opencl.runtime", "jaxgemm._tools.bench.libraries"
    assert all(name.startswith(runtime) for name in importers("pyopencl"))
    assert importers("jax._src") == {"jaxgemm._core.jax_compat"}
