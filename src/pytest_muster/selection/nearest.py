"""Finds the names most like a wrong one, in a time that hardly grows with the suite."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Iterable

_CANDIDATES_EACH_SIDE = 40


class Names:
    """Owns a set of names. A typo spares one end, so only names with a similar end are compared."""

    def __init__(self, names: Iterable[str]) -> None:
        self._forwards = sorted(names)
        self._backwards = sorted(name[::-1] for name in self._forwards)

    def nearest(self, name: str, count: int = 1) -> list[str]:
        alike_at_end = (other[::-1] for other in _neighbours(name[::-1], self._backwards))
        candidates = sorted({*_neighbours(name, self._forwards), *alike_at_end})
        columns = enumerate(zip(name, *candidates[:1], *candidates[-1:], strict=False))
        shared = next((place for place, letters in columns if len(set(letters)) > 1), 0)
        wanted = _triples(name[shared:])

        # Likeness counts shared runs of three letters, because difflib is slow on long ids.
        def likeness(candidate: str) -> tuple[float, int]:
            triples = _triples(candidate[shared:])
            common = len(wanted & triples)
            return common / (len(wanted) + len(triples) - common), -abs(len(candidate) - len(name))

        return heapq.nlargest(count, candidates, key=likeness)


def _neighbours(name: str, names: list[str]) -> list[str]:
    start = max(
        0,
        min(
            bisect_left(names, name) - _CANDIDATES_EACH_SIDE, len(names) - 2 * _CANDIDATES_EACH_SIDE
        ),
    )
    return names[start : start + 2 * _CANDIDATES_EACH_SIDE]


def _triples(text: str) -> set[tuple[str, str, str]]:
    text = f"  {text.lower()} "
    return set(zip(text, text[1:], text[2:], strict=False))
