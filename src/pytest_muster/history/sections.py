"""An attempt's details and output are one text each, with a heading above each section."""

from __future__ import annotations

import re
from collections.abc import Iterable

# This matches only pytest's and muster's titles, since tests print lines of dashes too.
_HEADING = re.compile(
    r"(?m)^-+ ((?:Captured|stacks|last output|failure of|Then,)\b.{0,200}?) -+$\n?"
)


def joined(sections: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"--- {title} ---\n{text}" if title else text for title, text in sections)


def split(text: str) -> list[tuple[str, str]]:
    """Return each section's title and text. What comes before the first heading has no title."""
    pieces = ["", *_HEADING.split(text)]
    parts = zip(pieces[::2], pieces[1::2], strict=True)
    return [(title, body.rstrip("\n")) for title, body in parts if body.strip()]
