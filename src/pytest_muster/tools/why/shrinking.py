"""Cuts a list down to the members that a failure needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def shrink(members: Sequence[T], fails: Callable[[list[T]], bool]) -> list[T]:
    """A part of `members`, in order, that fails and has nothing to spare.

    All of them together must fail, and none must not. Dropping ever smaller chunks is bisection
    where one member is to blame, and still works where several are, or where one undoes another.
    """
    kept, size = list(members), len(members)
    while len(kept) > 1:
        size, before, start = (min(size, len(kept)) + 1) // 2, len(kept), 0
        while start < len(kept):
            rest = kept[:start] + kept[start + size :]
            if rest and fails(rest):
                kept = rest
            else:
                start += size
        if size == 1 and len(kept) == before:
            break
    return kept
