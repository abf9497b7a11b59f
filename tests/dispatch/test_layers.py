"""Imports point down the layers of docs/architecture.md, and never in a circle."""

import ast
import graphlib
import re
from pathlib import Path

import jaxgemm

ROOT = Path(jaxgemm.__file__).parent
LAYERS = ["_jax", "_core", "_dispatch", "_ops", "_ir", "_passes", "_backends", "_api", "_tools"]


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
    def importing_backends(name):
        return {
            x.split(".")[2]
            for x in importers(f"jaxgemm._backends.{name}")
            if x.startswith("jaxgemm._backends.")
        }

    assert importing_backends("hopper") == {"hopper", "cuda"}
    assert (importing_backends("opencl"), importing_backends("tpu")) == ({"opencl"}, {"tpu"})
    runtime = "jaxgemm._backends.opencl.runtime", "jaxgemm._tools.bench.libraries"
    assert all(name.startswith(runtime) for name in importers("pyopencl"))


def test_only_one_file_reaches_into_jax():
    assert {name for name, path in MODULES.items() if "jax._src" in path.read_text()} == {
        "jaxgemm._jax.internals"
    }


def words_in_code(path):
    """Names and strings, but no docstring or comment."""
    tree = ast.parse(path.read_text())
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in set(ast.walk(tree)) - docstrings:
        yield from (x for _, x in ast.iter_fields(node) if isinstance(x, str))


def test_the_compiler_and_the_api_know_backends_only_from_the_registry():
    """The tools are for users who name a backend, and `OpenCLConfig` is a public type."""
    others = {
        x: path for x, path in MODULES.items() if not x.startswith(("jaxgemm._backends", "jaxgemm._tools"))
    }
    assert importers("jaxgemm._backends") & others.keys() == {"jaxgemm"}
    names = re.compile("pallas(?!_call)|opencl(?!_?config)|hopper|mali(?!z)|tpu(?!t)", re.IGNORECASE)
    found = {(x, word) for x, path in others.items() for word in words_in_code(path) if names.search(word)}
    assert {x for x in found if x[0] != "jaxgemm._pickles"} == {
        ("jaxgemm._ops.primitives", "tpu")
    }  # JAX's platform
