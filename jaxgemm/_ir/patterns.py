"""Patterns over a value and the steps that produce it.

In a pattern, a string names a value, and the same name must mean the same value wherever it occurs. A number
is an array that is filled with it.
"""

from collections.abc import Callable
from typing import Any

from jaxgemm._ir.nodes import Node, Value

Bindings = dict[str, Value]
Pattern = str | float | Callable[[Value, Bindings], Bindings | None]


def match(pattern: Pattern, x: Value, found: Bindings | None = None) -> Bindings | None:
    found = found or {}
    if isinstance(pattern, str):
        return found | {pattern: x} if found.get(pattern, x) is x else None
    if isinstance(pattern, int | float):
        return found if x.scalar is not None and x.scalar == pattern else None
    return pattern(x, found)


def step(
    name: str, *inputs: Pattern, where: Callable[[Node], bool] = lambda _: True, **params: Any
) -> Pattern:
    """The output of this primitive, on such inputs and with these parameters."""

    def matcher(x: Value, found: Any) -> Bindings | None:
        node = x.comes_from(name)
        if node is None or len(node.inputs) != len(inputs) or not params.items() <= node.params.items():
            return None
        for pattern, value in zip(inputs, node.inputs, strict=True):
            if (found := match(pattern, value, found)) is None:
                return None
        return found if where(node) else None

    return matcher


def named(name: str, pattern: Pattern) -> Pattern:
    return lambda x, found: None if (own := match(name, x, found)) is None else match(pattern, x, own)


def either(*patterns: Pattern) -> Pattern:
    return lambda x, found: next((own for p in patterns if (own := match(p, x, found)) is not None), None)


def reshaped(pattern: Pattern) -> Pattern:
    """After any number of reshapes, none included."""
    return lambda x, found: match(pattern, x.before_reshapes, found)
