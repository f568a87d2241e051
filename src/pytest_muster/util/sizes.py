"""Amounts of memory, as people write and read them."""

import math
import re
from decimal import Decimal

_PREFIXES = "kmgtp"
_SIZE = re.compile(
    r"(?P<number>(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*"
    rf"(?:(?P<prefix>[{_PREFIXES}])(?P<suffix>ib|i|b)?|b|bytes?)?"
)
_LONGEST_TEXT = 64


def parse_size(value: str | int | float) -> int:
    """Return bytes. kB, MB and GB are decimal; KiB, MiB, GiB and bare k, m, g are binary."""
    if isinstance(value, str):
        text = value.strip().lower()
        if len(text) <= _LONGEST_TEXT and (match := _SIZE.fullmatch(text)):
            base = 1000 if match["suffix"] == "b" else 1024
            power = _PREFIXES.index(match["prefix"]) + 1 if match["prefix"] else 0
            return math.ceil(Decimal(match["number"]) * Decimal(base) ** power)
    elif isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return math.ceil(value)
    raise ValueError(
        f"expected a size such as 8GiB, 1.5 GB, 512m or a number of bytes, got {value!r:.80}"
    )


def format_size(size: float) -> str:
    """Show `size` in the largest binary unit that it fills, to one decimal: `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if abs(round(size, 1)) < 1024 or unit == "PiB":
            break
        size /= 1024
    return f"{size:.1f}".removesuffix(".0") + f" {unit}"
