"""The version of a pickled object's state."""

from collections.abc import Mapping
from typing import Any


def version_of(name: str, state: Mapping[str, Any], newest: int) -> int:
    """0 stands for the first pickles, which hold an object's fields and no version."""
    if (version := state.get("version", 0)) > newest:
        raise ValueError(f"This {name} has version {version}, from a newer jaxgemm. Upgrade to open it.")
    return version
