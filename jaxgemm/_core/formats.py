"""Quantized formats: how stored codes become floats, given the entries that their block shares."""

from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True)
class Format:
    """Bare codes, which are their own values. Arguments of `decode` are floats that broadcast."""

    entries: ClassVar[int] = 0  # arrays with one entry for each block: the scales, then any offsets

    @property
    def has_offset(self) -> bool:
        return self.entries > 1

    def decode(self, codes: Any, *entries: Any) -> Any:
        return codes


class Scaled(Format):
    entries = 1

    def decode(self, codes: Any, *entries: Any) -> Any:
        return codes * entries[0]


class Affine(Format):
    entries = 2

    def decode(self, codes: Any, *entries: Any) -> Any:
        return codes * entries[0] + entries[1]


class ZeroPoint(Format):
    """Its offset is the negated zero point. A code at the zero point gives exactly 0."""

    entries = 2

    def decode(self, codes: Any, *entries: Any) -> Any:
        return (codes + entries[1]) * entries[0]


FORMATS = BARE, SCALED, AFFINE, ZERO_POINT = Format(), Scaled(), Affine(), ZeroPoint()
