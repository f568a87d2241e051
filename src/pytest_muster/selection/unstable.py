"""Tests that run and are reported, but cannot fail the run."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_muster.compat.pytest_internals import first_line_of_failure
from pytest_muster.keys import UNSTABLE, is_unstable

# An unstable test's reports have this attribute, because xdist's controller has no items.
_WAIVE = "muster_unstable"


def excuse(report: pytest.TestReport, waive: str) -> None:
    """Turn a failure into an expected one. `waive` is the item's `stash[UNSTABLE]`."""
    setattr(report, _WAIVE, waive)
    if report.failed:
        cause = first_line_of_failure(report)
        report.outcome = "skipped"
        report.wasxfail = f"unstable ({waive}): {cause}"


class UnstableTests:
    """A plugin that excuses unstable tests' failures, and owns the record of how they ended."""

    def __init__(self, checking: bool) -> None:
        self._checking = checking
        self._waives: dict[str, str] = {}
        self._passed: set[str] = set()
        self._failures: dict[str, str] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if is_unstable(item):
            excuse(report, item.stash[UNSTABLE])
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        test = report.nodeid
        # A crash is reported by the controller, not by the process that ran the test.
        if waive := getattr(report, _WAIVE, None) or self._waives.get(test):
            self._waives[test] = waive
            excuse(report, waive)
            if report.skipped and hasattr(report, "wasxfail"):
                self._failures.setdefault(test, report.wasxfail)
            elif report.when == "call" and report.passed:
                self._passed.add(test)
            elif report.when == "call" and type(report) is pytest.TestReport:
                self._passed.discard(test)  # Only its subtests had passed.
        return (yield)

    def notes(self) -> list[str]:
        if not self._checking:
            failures = [f"  {test}: {why}" for test, why in sorted(self._failures.items())]
            return [f"unstable tests that failed: {len(failures)}", *failures] if failures else []
        passed = self.passing_again()
        return [
            f"waived tests that pass again: {len(passed)} of {len(self._waives)}",
            *(f"  {test} ({waive})" for test, waive in passed),
        ]

    def passing_again(self) -> list[tuple[str, str]]:
        """Each test that a check of the waives has seen pass, with its waive."""
        passed = sorted(self._passed.difference(self._failures)) if self._checking else []
        return [(test, self._waives[test]) for test in passed]
