import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxgemm._dispatch import records as _records

ROOT = Path(__file__).parents[2]


@pytest.fixture
def records(tmp_path, monkeypatch):
    """The path of a tuning file that no other test sees. Built programs stay shared."""
    path = tmp_path / "cache" / "tuning.json"
    monkeypatch.setattr(_records, "cache_folder", lambda: path.parent)
    _records.forget()
    yield path
    _records.forget()
    jax.clear_caches()


@pytest.fixture
def python():
    """Starts another interpreter that imports this jaxgemm, and leaves any GPU to this one."""

    def start(*arguments, **variables):
        search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": search_path, "JAX_PLATFORMS": "cpu"} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **pipes)

    return start
