import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def test_every_package_is_shipped():
    folders = {path.parent.relative_to(ROOT) for path in (ROOT / "jaxgemm").rglob("*.py")}
    assert {".".join(folder.parts) for folder in folders} | {"jaxgemm.cl_kernels"} == set(
        SETUPTOOLS["packages"]
    )


def test_every_data_file_is_shipped():
    files = [
        path for folder in ("jaxgemm", "cl_kernels") for path in (ROOT / folder).rglob("*") if path.is_file()
    ]
    patterns = ["*.py", "*.pyc", *SETUPTOOLS["package-data"]["*"]]
    assert [path for path in files if not any(map(path.match, patterns))] == []
