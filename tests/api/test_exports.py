"""The package exports exactly what the API page documents."""

import inspect
import re
from pathlib import Path

import pytest

import jaxgemm

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")


def public_names(module):
    return {name for name in vars(module) if not name.startswith("_")} - {"cl_kernels"}


def test_each_export_has_a_heading():
    headings = "".join(re.findall(r"^#+ .*", PAGE, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", headings)) == set(jaxgemm.__all__) == public_names(jaxgemm)


@pytest.mark.parametrize(
    "module", [jaxgemm.activations, jaxgemm.reference], ids=lambda module: module.__name__
)
def test_modules_export_what_their_sections_name(module):
    section = PAGE.split(f"## `{module.__name__.split('.')[1]}`")[1].split("\n## ")[0]
    assert set(module.__all__) == public_names(module)
    assert public_names(module) <= set(re.findall(r"`(\w+)[`(]", section))


@pytest.mark.parametrize("name", jaxgemm.reference.__all__)
def test_the_reference_takes_the_same_arguments(name):
    def parameters(module):
        given = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in given if p.name not in ("backend", "config")]

    assert parameters(jaxgemm.reference) == parameters(jaxgemm)
