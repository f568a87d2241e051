"""Remembers, from run to run, how many processes tests start and which have met a busy port."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterable

from pytest_muster.history.recorder import History
from pytest_muster.util.text import file_of

_COUNTS, _COLLISIONS = "processes of tests", "met a busy port"  # keys in the history
_RUNS = 3
_MOST_TESTS = 20_000
_COLLISION_EXPIRES = 30 * 86400  # The test may have been given a free port since.
# One collision may be bad luck with a free port. With two, a file's tests probably share one.
COLLISIONS_TO_LOCK_A_FILE = 2
PORT_LOCK = "an unknown port"


class OwnProcesses:
    """Owns what earlier runs have found, and what this one adds."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._earlier = _counts(history)  # newest first
        self._counts: dict[str, int] = {}
        self.collided = set(_recent_collisions(history))
        in_file = Counter(file_of(test) for test in self.collided)
        self.locked_files = {f for f, n in in_file.items() if n >= COLLISIONS_TO_LOCK_A_FILE}

    def count(self, test: str) -> int:
        return max(self._earlier.get(test, (1,)))

    def note(self, test: str, count: int) -> None:
        if count > 1 or test in self._earlier:
            self._counts[test] = max(count, self._counts.get(test, 1))

    def remember(self) -> None:
        if not self._counts:
            return
        known = _counts(self._history)  # Another run may have added to it.
        for test, count in self._counts.items():
            if max(counts := [count, *known.pop(test, ())][:_RUNS]) > 1:
                known[test] = counts
        self._history.remember(_COUNTS, dict(list(known.items())[-_MOST_TESTS:]))
        self._counts = {}


def remember_collisions(history: History, tests: Iterable[str]) -> None:
    history.remember(_COLLISIONS, _recent_collisions(history) | dict.fromkeys(tests, time.time()))


def _recent_collisions(history: History) -> dict[str, float]:
    since = time.time() - _COLLISION_EXPIRES
    with contextlib.suppress(AttributeError, TypeError):  # It is missing or malformed.
        return {test: at for test, at in history.recall(_COLLISIONS).items() if at > since}
    return {}


def _counts(history: History) -> dict[str, list[int]]:
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # It is missing or malformed.
        return {test: [*map(int, each)] for test, each in history.recall(_COUNTS).items() if each}
    return {}
