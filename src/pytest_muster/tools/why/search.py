"""Decides which trials to run, and what their results mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from pytest_muster.tools.why.commands import Commands
from pytest_muster.tools.why.trials import Trial, Trials
from pytest_muster.util.clock import monotonic

_FEWEST_RUNS, _MOST_RUNS, _SECONDS_OF_RUNS = 5, 20, 10.0
_CONFIRMATIONS = 3

Verdict = Literal["alone", "flaky", "polluted", "outside", "skipped", "not-reproduced"]
T = TypeVar("T")


class SearchError(Exception):
    """The test cannot be examined; the text says why."""


@dataclass
class Finding:
    verdict: Verdict
    message: str = ""  # the failure's first line
    failures: int = 0
    runs: int = 0  # of the kind that the verdict names
    after: list[str] = field(default_factory=list)  # tests that must run first
    imported: list[str] = field(default_factory=list)  # files that need only be collected
    order: str = ""  # the name of the order that was searched
    arguments: list[str] = field(default_factory=list)
    confirmed: bool = False  # whether the command failed when it was tried


def _failures(trials: Sequence[Trial]) -> int:
    return sum(trial.failed for trial in trials)


class CauseSearch:
    """Owns the search for one failure's cause: the test itself, chance, or earlier tests."""

    def __init__(
        self, trials: Trials, commands: Commands, runs: int | None, say: Callable[[str], None]
    ) -> None:
        self.left_out: dict[str, str] = {}  # tests that crashed or hung, and how
        self._trials = trials
        self._commands = commands
        self._runs = runs
        self._say = say

    def explain(self, orders: dict[str, list[str]]) -> Finding:
        """`orders` has the tests that come before the target in each order to try."""
        self._say("running it alone")
        alone = self._repeat(lambda: self._trials.after([]))
        if alone[0].outcome == "not run":
            raise SearchError(f"the test could not be run: {alone[0].message}")
        if _failures(alone) == len(alone):
            return self._without_earlier_tests(alone)
        if _failures(alone):
            return self._finding("flaky", alone)
        for name, earlier in orders.items():
            if finding := self._find_polluters(earlier, alone):
                finding.order = name
                return finding
        if all(trial.outcome == "skipped" for trial in alone):
            return Finding("skipped", alone[0].message, runs=len(alone))
        # Forks share a hash seed, and whatever their modules drew or did at import.
        fresh = self._repeat(lambda: self._command([]))
        if _failures(fresh):
            verdict: Verdict = "alone" if _failures(fresh) == len(fresh) else "flaky"
            return self._finding(verdict, fresh, confirmed=True)
        return Finding("not-reproduced", runs=len(alone) + len(fresh))

    def _repeat(self, run: Callable[[], Trial]) -> list[Trial]:
        if self._runs:
            return [run() for _ in range(self._runs)]
        trials: list[Trial] = []
        deadline = monotonic() + _SECONDS_OF_RUNS
        while len(trials) < (_MOST_RUNS if monotonic() < deadline else _FEWEST_RUNS):
            trials.append(run())
        return trials

    def _command(self, after: Sequence[str], imported: Sequence[str] = ()) -> Trial:
        tests = [*after, self._trials.target]
        return self._trials.command(self._commands.arguments(tests, imported))

    def _finding(
        self,
        verdict: Verdict,
        trials: Sequence[Trial],
        after: Sequence[str] = (),
        imported: Sequence[str] = (),
        *,
        confirmed: bool = False,
    ) -> Finding:
        message = next(trial.message for trial in trials if trial.failed)
        finding = Finding(verdict, message, _failures(trials), len(trials), [*after], [*imported])
        finding.arguments = self._commands.arguments([*after, self._trials.target], imported)
        finding.confirmed = confirmed
        return finding

    def _without_earlier_tests(self, alone: list[Trial]) -> Finding:
        """The test always fails once the suite is collected. Another file's import may be why."""
        self._say("running it in new interpreters")
        fresh = [self._command([]) for _ in range(_CONFIRMATIONS)]
        if _failures(fresh) == len(fresh):
            return self._finding("alone", alone + fresh, confirmed=True)
        if not _failures(fresh) and (files := self._needed_files([])):
            return self._finding("polluted", alone, imported=files, confirmed=True)
        fresh += self._repeat(lambda: self._command([]))
        if _failures(fresh):
            return self._finding("flaky", fresh, confirmed=True)
        return self._finding("alone", alone)

    def _needed_files(self, after: Sequence[str]) -> list[str]:
        def fails(files: Sequence[str]) -> bool:
            return self._command(after, files).failed

        files = self._commands.other_files([*after, self._trials.target])
        if not (files and fails(files)):
            return []
        self._say(f"searching the imports of {len(files)} other files")
        needed = shrink(files, fails)
        is_steady = all(fails(needed) and not fails([]) for _ in range(_CONFIRMATIONS - 1))
        return needed if is_steady else []

    def _find_polluters(self, earlier: list[str], alone: list[Trial]) -> Finding | None:
        while earlier := [test for test in earlier if test not in self.left_out]:
            self._say(f"running it after {len(earlier)} earlier tests")
            first = self._trials.after(earlier)
            if first.failed:
                return self._narrow(earlier, first, alone)
            if first.blocker not in earlier:
                break
            self.left_out[first.blocker] = first.message
        return None

    def _narrow(self, earlier: list[str], first: Trial, alone: list[Trial]) -> Finding:
        if finding := self._fails_alone_by_now(alone):
            return finding
        self._say("bisecting")
        culprits = shrink(earlier, lambda tests: self._trials.after(tests).failed)
        again = [self._trials.after(culprits) for _ in range(_CONFIRMATIONS)]
        if _failures(again) < len(again):
            # A flaky failure may have misled the bisection, so these tests may not be the cause.
            again += self._repeat(lambda: self._trials.after(culprits))
            alone = alone + self._repeat(lambda: self._trials.after([]))
            if _failures(alone):
                return self._finding("flaky", alone)
            if _failures(again) < _CONFIRMATIONS:
                return self._finding("flaky", [*alone, first, *again])
        self._say("trying the command")
        if self._command(culprits).failed:
            return self._finding("polluted", again, culprits, confirmed=True)
        files = self._needed_files(culprits) if _failures(again) == len(again) else []
        return self._finding("polluted", again, culprits, files, confirmed=bool(files))

    def _fails_alone_by_now(self, alone: list[Trial]) -> Finding | None:
        """An earlier test may have changed a file, so that every further trial would fail."""
        if not (check := self._trials.after([])).failed:
            return None
        later = [check, *self._repeat(lambda: self._trials.after([]))]
        if _failures(later) == len(later):
            return self._finding("outside", later)
        return self._finding("flaky", alone + later)


def shrink(members: Sequence[T], fails: Callable[[list[T]], bool]) -> list[T]:
    """A part of `members`, in order, that fails and from which no member can be dropped.

    The whole list must fail, and the empty list must pass. Dropping ever smaller chunks is
    bisection if one member is to blame. It also works if several are, or if one undoes another.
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
