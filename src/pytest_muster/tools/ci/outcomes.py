"""What became of a case, as an exit code and a report that agree with each other."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

import pytest

from pytest_muster.processes.tree import describe_exit
from pytest_muster.reports.junit.cases import not_run, own_case, result
from pytest_muster.reports.junit.reading import UnreadableError, read_report
from pytest_muster.reports.junit.suites import Suite, count_verdicts
from pytest_muster.tools.ci.launcher import Ending


@dataclass(frozen=True)
class Outcome:
    suites: list[Suite]
    code: int
    remark: str = ""  # what its tests' verdicts do not tell

    @property
    def is_complete(self) -> bool:
        """Whether resuming would have nothing to add."""
        usual = (
            pytest.ExitCode.OK,
            pytest.ExitCode.TESTS_FAILED,
            pytest.ExitCode.NO_TESTS_COLLECTED,
        )
        return self.code in usual and not count_verdicts(self.suites)["not_run"]


def _alone(name: str, verdict: Element, seconds: float = 0.0) -> list[Suite]:
    return [Suite({"name": "pytest"}, cases=[own_case(name, verdict, seconds)])]


def skipped(name: str, reason: str) -> Outcome:
    return Outcome(
        _alone(name, result("skipped", reason, kind="pytest.skip")), pytest.ExitCode.OK, reason
    )


def never_ran(name: str, reason: str) -> Outcome:
    return Outcome(_alone(name, not_run(reason)), pytest.ExitCode.INTERRUPTED, reason)


def ended(name: str, ending: Ending, report: Path) -> Outcome:
    code, what = ending.code, f"pytest {describe_exit(ending.code)}"
    if ending.timed_out:
        code, what = pytest.ExitCode.INTERRUPTED, "the case was stopped at its TIMEOUT"
    elif not pytest.ExitCode.OK <= code <= pytest.ExitCode.NO_TESTS_COLLECTED:
        code = pytest.ExitCode.INTERNAL_ERROR
    try:
        suites = read_report(report)
    except UnreadableError:
        what += f", and left {'an unreadable' if report.exists() else 'no'} report"
        error = result("error", what, ending.errors)
        if code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            code = pytest.ExitCode.INTERNAL_ERROR
        return Outcome(_alone(name, error, ending.seconds), code, what)
    counts = count_verdicts(suites)
    has_failures = counts["failed"] or counts["error"]
    if code == pytest.ExitCode.NO_TESTS_COLLECTED:
        what = "the case selects no tests"
    elif code == pytest.ExitCode.OK and counts["not_run"]:
        code, what = pytest.ExitCode.INTERRUPTED, f"{what} before all tests had run"
    elif code == pytest.ExitCode.OK or (
        has_failures and code == ending.code and not ending.timed_out
    ):
        return Outcome(suites, code)
    return Outcome([*suites, *_alone(name, result("error", what, ending.errors))], code, what)


def exit_code(outcomes: Iterable[Outcome]) -> int:
    """The code of the cases that are not green, if they agree on one."""
    codes = {int(outcome.code) for outcome in outcomes} - {pytest.ExitCode.OK}
    return (
        pytest.ExitCode.TESTS_FAILED if len(codes) > 1 else max(codes, default=pytest.ExitCode.OK)
    )
