"""The slow teardowns of shared fixtures, which are no test's own time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_muster.history.recorder import History
from pytest_muster.history.records import Attempt, FixtureStep, Profile, Teardown
from pytest_muster.util.text import file_of

_KEY = "slow teardowns"
_SLOW = 0.05
_OF_A_FILE = ("class", "module", "package")  # A waiting worker keeps those of the session.


class GangTeardowns:
    """Holds what a gang's ranks tore down outside any test, until all have been heard from."""

    def __init__(self) -> None:
        self._by_rank: dict[int, list[tuple[float, FixtureStep]]] = {}

    def add(self, rank: int, steps: Sequence[FixtureStep], ended: float) -> None:
        for step in steps:
            ended -= step.seconds
            self._by_rank.setdefault(rank, []).append((ended, step))

    def take(self, ranks: int) -> list[Teardown]:
        """Return the slowest rank's, because the whole gang has waited for those."""
        if not self._by_rank:
            return []
        slowest = max(self._by_rank.values(), key=lambda own: sum(s.seconds for _, s in own))
        self._by_rank = {}
        return [Teardown(started, ranks, step) for started, step in slowest]


class SlowTeardowns:
    """Remembers the files whose shared fixtures are slow to tear down.

    Such a teardown is part of the duration of whichever test came last. Taken for a long test, that
    one would be started on its own, and the fixture would be built and torn down once more for it.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self._known: dict[str, float] = history.recall(_KEY) or {}
        self._seen: dict[str, float] = {}

    def as_setups(self, profiles: Mapping[str, Profile]) -> Mapping[str, Profile]:
        """To the scheduler, both are the price of giving a file to one more worker."""
        changed = {
            test: replace(profile, setup_duration=seconds)
            for test, profile in (profiles.items() if self._known else ())
            if (seconds := self._known.get(file_of(test), 0.0)) > profile.setup_duration
        }
        return {**profiles, **changed} if changed else profiles

    def note(self, attempt: Attempt) -> None:
        shared = (
            step for step in attempt.fixtures if step.is_teardown and step.scope in _OF_A_FILE
        )
        file = file_of(attempt.test)
        self._seen[file] = max(self._seen.get(file, 0.0), sum(step.seconds for step in shared))

    def remember(self) -> None:
        latest = self._known | self._seen
        slow = {file: seconds for file, seconds in latest.items() if seconds > _SLOW}
        if slow != self._known:
            self._history.remember(_KEY, slow)
