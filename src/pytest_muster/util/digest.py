"""A short stand-in for a value that only has to be compared."""

from __future__ import annotations

import hashlib


def short_digest(value: object) -> str:
    """The value's `repr` must be the same in every process, which that of a set is not."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
