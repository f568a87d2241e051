"""What became of a case, as an exit code and a report that agree with each other."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import pytest

from pytest_muster.processes.tree import describe_exit
from pytest_muster.reports.junit.cases import not_run, own_case, result
from pytest_muster.reports.junit.reading import UnreadableError, read_report
from pytest_muster.reports.junit.suites import Suite, count_verdicts

_COMPLETE = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class CaseExit(NamedTuple):
    code: int  # negative for a signal
    seconds: float
    timed_out: bool
    errors: str  # the end of its standard error


@dataclass(frozen=True)
class CaseOutcome:
    suites: list[Suite]
    code: int
    remark: str = ""  # what its tests' verdicts do not tell

    @property
    def is_complete(self) -> bool:
        """Whether resuming would have nothing to add."""
        return self.code in _COMPLETE and not count_verdicts(self.suites)["not_run"]


def _single_result(name: str, verdict: Element, seconds: float = 0.0) -> list[Suite]:
    return [Suite({"name": "pytest"}, cases=[own_case(name, verdict, seconds)])]


def skipped(name: str, reason: str) -> CaseOutcome:
    return CaseOutcome(
        _single_result(name, result("skipped", reason, kind="pytest.skip")),
        pytest.ExitCode.OK,
        reason,
    )


def never_ran(name: str, reason: str) -> CaseOutcome:
    return CaseOutcome(_single_result(name, not_run(reason)), pytest.ExitCode.INTERRUPTED, reason)


def ended(name: str, case_exit: CaseExit, report: Path) -> CaseOutcome:
    code, what = case_exit.code, f"pytest {describe_exit(case_exit.code)}"
    if case_exit.timed_out:
        code, what = pytest.ExitCode.INTERRUPTED, "the case was stopped at its TIMEOUT"
    elif not pytest.ExitCode.OK <= code <= pytest.ExitCode.NO_TESTS_COLLECTED:
        code = pytest.ExitCode.INTERNAL_ERROR
    try:
        suites = read_report(report)
    except UnreadableError:
        what += f", and left {'an unreadable' if report.exists() else 'no'} report"
        error = result("error", what, case_exit.errors)
        if code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            code = pytest.ExitCode.INTERNAL_ERROR
        return CaseOutcome(_single_result(name, error, case_exit.seconds), code, what)
    counts = count_verdicts(suites)
    has_failures = counts["failed"] or counts["error"]
    if code == pytest.ExitCode.NO_TESTS_COLLECTED:
        what = "the case selects no tests"
    elif code == pytest.ExitCode.OK and counts["not_run"]:
        code, what = pytest.ExitCode.INTERRUPTED, f"{what} before all tests had run"
    elif code == pytest.ExitCode.OK or (
        has_failures and code == case_exit.code and not case_exit.timed_out
    ):
        return CaseOutcome(suites, code)
    return CaseOutcome(
        [*suites, *_single_result(name, result("error", what, case_exit.errors))], code, what
    )


def was_cut_off(outcomes: Iterable[CaseOutcome], *, by_signal: bool) -> bool:
    """A signal or -x cuts a job off. A case that broke or timed out has had its turn."""
    return any(
        not outcome.is_complete and (by_signal or outcome.code == pytest.ExitCode.TESTS_FAILED)
        for outcome in outcomes
    )


def exit_code(outcomes: Iterable[CaseOutcome]) -> int:
    """The code of the cases that did not pass, if they agree on one."""
    codes = {int(outcome.code) for outcome in outcomes} - {pytest.ExitCode.OK}
    return (
        pytest.ExitCode.TESTS_FAILED if len(codes) > 1 else max(codes, default=pytest.ExitCode.OK)
    )
