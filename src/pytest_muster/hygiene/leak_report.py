"""Carries leaks from the process that found them to the summary, and fails tests if asked."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from pytest_muster import keys
from pytest_muster.config.run_notes import record_notes
from pytest_muster.history.records import LEAK, RunNote
from pytest_muster.hygiene.leaks import LeakWatch


class LeakReport:
    def __init__(self, config: pytest.Config, watch: LeakWatch, *, fails: bool) -> None:
        self._config = config
        self._watch = watch
        self._fails = fails
        self._test_has_failed = False
        self._of_tests: list[str] = []
        self._late: list[str] = []  # of fixtures that were torn down after their last report

    def _leaks(self, item: pytest.Item | None) -> list[str]:
        leaks = self._watch.leaks(item)
        seat = self._config.stash.get(keys.RANK_INFO, None) if leaks else None
        return [f"{leak} on rank {seat.rank}" for leak in leaks] if seat else leaks

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._test_has_failed = report.failed or (self._test_has_failed and report.when != "setup")
        if report.when == "teardown" and (leaks := self._leaks(item)):
            report.user_properties += [(LEAK, leak) for leak in leaks]
            if self._fails and not self._test_has_failed:
                report.outcome, report.longrepr = "failed", "\n".join(leaks)
                vars(report).pop("wasxfail", None)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown":
            self._of_tests += [str(text) for name, text in report.user_properties if name == LEAK]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._late += getattr(node, "workeroutput", {}).get(LEAK, [])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._late += self._leaks(None)
        record_notes(self._config, (RunNote("leak", leak) for leak in self._late))
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[LEAK] = self._late
        elif self._fails and self._late and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if leaks := dict.fromkeys(self._of_tests + self._late):
            terminalreporter.section("leaks", red=self._fails, yellow=not self._fails)
            for leak in leaks:
                terminalreporter.line(leak)
