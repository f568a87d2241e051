"""Keeps warm children from changing a verdict, and carries what they teach to later workers.

A failure is put down to them only if the test then passes cold, and fails warm again.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

import pytest

from pytest_muster.children.lessons import TRY_AGAIN_AFTER, Lesson
from pytest_muster.children.records import ChildReport, ChildSettings
from pytest_muster.controller.contention import has_strict_xfail
from pytest_muster.controller.known_results import KnownResults
from pytest_muster.controller.plan import Plan
from pytest_muster.controller.running_test import RunningTest
from pytest_muster.controller.verdict import Verdict
from pytest_muster.history.recorder import History
from pytest_muster.history.records import FAILURES, IS_SUBPROCESS, WARMING_IS_OFF, Attempt, Children

_KEY = "children"
_ASKED, _REMEMBERED = "needs(cold=True) asks for that", "their test has failed with warm ones"
_MUST_FAIL = "their test has a strict xfail"
_CHECKED = "their test ran again to check a result"
_INDIRECT = "a shell, another program or another Python started them"


class Cleared(NamedTuple):
    """Warm children have caused the failure, so this cold attempt counts."""

    verdict: Verdict
    attempt: Attempt


class FailsCold(NamedTuple):
    """This cold failure is the one to show, since a wrong guess may have hidden it."""

    verdict: Verdict
    attempt: Attempt


class Stands(NamedTuple):
    why: str = ""  # It is empty if the test has failed cold too.


class WarmChildren:
    """Owns the lessons, the tests whose children start cold, and the checks that are under way."""

    def __init__(
        self, plan: Plan, mode: str, history: History, circumstances: Callable[[], object]
    ) -> None:
        self.blamed: list[str] = []  # These tests have failed only with warm children.
        self._awaits_cold: set[int] = set()
        self._awaits_warm: dict[int, Cleared] = {}  # with its cold attempt
        self._known = KnownResults(history, "failed cold", circumstances)
        self._plan = plan
        self._mode = mode if sys.platform == "linux" else "off"
        self._history = history
        self._stored = stored = recall(history) if self._mode != "off" else Stored()
        self._cold = dict.fromkeys(self._numbers(stored.cold), _REMEMBERED)
        self._cold |= {test: _ASKED for test, r in plan.requests.items() if r.needs.cold}
        # A failure that warm children caused there would hide a pass, which fails the run.
        self._cold |= {test: _MUST_FAIL for test, item in enumerate(plan.items) if _must_fail(item)}
        self._peculiar = set(self._numbers(stored.peculiar))
        # A void attempt is repeated without its group, so these get only what they have imported.
        self._peculiar |= {test for test, task in plan.tasks.items() if task.grouped}
        self._guesses: dict[int, dict[str, Lesson]] = {}  # the wrong ones that tests failed on
        self._warm_count = 0
        self._cold_counts: Counter[str] = Counter()
        self._has_news = False

    def _numbers(self, tests: dict[str, float]) -> list[int]:
        return [test for test, name in enumerate(self._plan.ids) if name in tests] if tests else []

    def settings(self) -> ChildSettings:
        cold = frozenset({*self._cold, *self._awaits_cold})
        lessons, peculiar = self._stored.lessons, frozenset(self._peculiar)
        return ChildSettings(self._mode, lessons, cold, peculiar, self._guesses)

    def learn(self, test: RunningTest, *, has_failed: bool) -> bool:
        """Take in what an attempt's children did. Returns whether its result is void.

        A failure never is, since it may be real. It is checked like any other.
        """
        number, reports = test.number, _reports(test)
        guess = next((each.wrong_guess for each in reports if each.wrong_guess), None)
        if guess and has_failed:
            self._guesses.setdefault(number, guess)
        for report in reports:
            self._has_news = True
            self._stored.lessons |= report.lessons
            self._warm_count += report.warm
            for reason, count in report.cold.items():
                self._cold_counts[reason or self._cold.get(number, _CHECKED)] += count
            if report.is_peculiar:
                self._peculiar |= {number} - self._guesses.keys()
                self._stored.peculiar[self._plan.ids[number]] = time.time()
        if is_void := bool(guess) and not has_failed:
            self._cold[number] = _CHECKED
        return is_void

    def account_for(self, test: RunningTest) -> Children | None:
        """Returns how long an attempt waited for its children, and how they started."""
        reports, seen = _reports(test), test.children_seen
        loading = max((report.loading for report in reports), default=0.0)
        # The samples miss children that end within a tenth of a second, and CPU time does not.
        cpu = max((state.done.child_cpu for state in test.ranks if state.done), default=0.0)
        if not (seconds := (test.waited_for_children or cpu) + loading):
            return None
        cold: Counter[str] = Counter()
        for report in reports:
            for reason, count in report.cold.items():
                cold[reason or self._cold.get(test.number, _CHECKED)] += count
        # The worker reports only on the children that it could have started warm.
        if self._mode == "off":
            cold[WARMING_IS_OFF] = seen["python"] + seen["multiprocessing"]
        elif self._mode == "multiprocessing":
            cold[IS_SUBPROCESS] = seen["python"]
        if not cold.total():
            cold[_INDIRECT] = seen["python"] + seen["indirect"]
        warm = sum(report.warm for report in reports)
        return Children(
            round(seconds, 4), round(loading, 4), warm, tuple((+cold).items()), seen["fork"],
            seen["program"], test.processes,
        )  # fmt: skip

    def doubts(self, failure: Attempt, test: RunningTest) -> bool:
        """Returns whether a failure that would be final has to be checked, and begins the check."""
        if test.was_cut_short or test.failed_in_shared_teardown or not _took_part(test):
            return False
        if not self._known.has(failure):
            self._awaits_cold.add(test.number)
            if not any(report.cold for report in _reports(test)):
                # Only an earlier test's children took part, and the check must start those warm.
                self._cold.pop(test.number, None)
        return test.number in self._awaits_cold

    def is_checking(self, number: int) -> bool:
        return number in self._awaits_cold or number in self._awaits_warm

    def check(
        self, failure: Attempt, attempt: Attempt, verdict: Verdict, test: RunningTest
    ) -> Cleared | FailsCold | Stands | None:
        """Take the cold attempt after `failure`, or the warm one. None asks for the warm one."""
        number, has_failed = test.number, attempt.outcome in FAILURES
        if cold := self._awaits_warm.pop(number, None):
            if not (has_failed and _took_part(test)):
                return Stands("it passed with cold children, but then with warm ones too")
            self.blamed.append(self._plan.items[number].nodeid)
            self._stored.cold[attempt.test], self._has_news = time.time(), True
            return cold
        self._awaits_cold.remove(number)
        if has_failed:
            self._known.note(failure)
            return FailsCold(verdict, attempt) if number in self._guesses else Stands()
        is_expected = self._plan.items[number].get_closest_marker("xfail")
        if attempt.outcome == "skipped" or (attempt.outcome == "xfailed" and not is_expected):
            return Stands(f"with cold children it was {attempt.outcome} ({attempt.message})")
        self._awaits_warm[number] = Cleared(verdict, attempt)
        return None

    def summary(self) -> list[str]:
        lines = [f"{_children(self._warm_count)} started warm"] if self._has_news else []
        for reason, count in self._cold_counts.most_common():
            lines.append(f"{_children(count)} started cold, because {reason}")
        return lines + describe_left_out(self._stored) if lines else []

    def remember(self) -> None:
        self._known.remember()
        if self._has_news:
            lessons = {kind: asdict(lesson) for kind, lesson in self._stored.lessons.items()}
            self._history.remember(_KEY, vars(self._stored) | {"lessons": lessons})


class Stored:
    """What the history holds about children. Each test has the time at which it was found out."""

    def __init__(self, lessons: Any = (), cold: Any = (), peculiar: Any = ()) -> None:
        oldest = time.time() - TRY_AGAIN_AFTER
        self.lessons = {kind: Lesson(**fields) for kind, fields in dict(lessons).items()}
        for lesson in self.lessons.values():
            lesson.wanted()  # A malformed one fails here, and not in a worker or the summary.
        self.cold = {test: at for test, at in dict(cold).items() if at > oldest}
        self.peculiar = {test: at for test, at in dict(peculiar).items() if at > oldest}


def recall(history: History) -> Stored:
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # It is missing or malformed.
        return Stored(**history.recall(_KEY))
    return Stored()


def describe_left_out(stored: Stored) -> list[str]:
    lessons = stored.lessons.values()
    found = {module: each.left_out[module][0] for each in lessons for module in each.excluded()}
    return [describe_unsafe(module, reason) for module, reason in sorted(found.items())]


def describe_unsafe(module: str, reason: str) -> str:
    return f"each child imports {module} for itself, because importing it {reason}"


def _took_part(test: RunningTest) -> bool:
    """A rank that died or hung has made no report, but has said so beforehand."""
    if any(state.done is None and state.had_warm_children for state in test.ranks):
        return True
    return any(report.had_forks for report in _reports(test))


def _must_fail(item: pytest.Item) -> bool:
    if getattr(getattr(item, "function", None), "__unittest_expecting_failure__", False):
        return True
    return "xfail" in item.keywords and has_strict_xfail(item)


def _reports(test: RunningTest) -> list[ChildReport]:
    return [state.done.children for state in test.ranks if state.done and state.done.children]


def _children(count: int) -> str:
    return "1 child process" if count == 1 else f"{count} child processes"
