"""Remembers what running a test again has shown, so that a later run need not do it for nothing."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from pytest_muster.history.recorder import History
from pytest_muster.history.records import Attempt
from pytest_muster.util.digest import short_digest


class KnownResults:
    """Owns a digest of each confirmed result. It holds while `circumstances` are the same."""

    def __init__(self, history: History, key: str, circumstances: Callable[[], object]) -> None:
        self._history = history
        self._key = key
        self._circumstances = circumstances
        self._new: dict[str, str] = {}

    def has(self, attempt: Attempt) -> bool:
        return self._stored.get(attempt.test) == _finding(attempt)

    def note(self, attempt: Attempt) -> None:
        has_passed = attempt.outcome in ("passed", "xpassed")
        self._new[attempt.test] = "" if has_passed else _finding(attempt)

    def remember(self) -> None:
        if self._new:
            tests = {test: found for test, found in (self._stored | self._new).items() if found}
            self._history.remember(self._key, {"code": self._code, "tests": tests})

    @functools.cached_property
    def _code(self) -> str:
        return short_digest(self._circumstances())

    @functools.cached_property
    def _stored(self) -> dict[str, str]:
        match self._history.recall(self._key):
            case {"code": code, "tests": dict(tests)} if code == self._code:
                return tests
        return {}


def without_figures(message: str) -> str:
    """Sizes, addresses and ids differ from one run to the next."""
    return re.sub(r"0x\w+|[0-9.]+( \w?i?B\b)?", "", message)


def _finding(attempt: Attempt) -> str:
    return short_digest([attempt.outcome, without_figures(attempt.message)])
