"""Making, reading and amending the pytest reports of one test."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

import pytest

from pytest_muster.controller.evidence import FailureRepr, by_text, last_lines, tidy_stacks
from pytest_muster.controller.running_test import RankState, RunningTest
from pytest_muster.history.records import Outcome
from pytest_muster.processes.tree import describe_exit
from pytest_muster.util.clock import monotonic

Reports = list[pytest.TestReport]
Sections = list[tuple[str, str]]


def make_report(
    item: pytest.Item, when: Any, outcome: Any, longrepr: Any = None
) -> pytest.TestReport:
    now = time.time()
    keywords: Any = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(
        item.nodeid, item.location, keywords, outcome, longrepr, when, start=now, stop=now
    )


def without_running(item: pytest.Item, outcome: str, reason: str) -> Reports:
    """The reports of a test that is skipped, or is an error, before its setup."""
    path, line, _ = item.location
    longrepr = (
        (path, (line or 0) + 1, f"Skipped: {reason}")
        if outcome == "skipped"
        else FailureRepr(reason)
    )
    return [make_report(item, "setup", outcome, longrepr), make_report(item, "teardown", "passed")]


def failed_in_call(item: pytest.Item, reason: str) -> Reports:
    """The reports of a test that left none of its own."""
    failure = make_report(item, "call", "failed", FailureRepr(reason))
    return [make_report(item, "setup", "passed"), failure, make_report(item, "teardown", "passed")]


def outcome_of(reports: Reports) -> tuple[Outcome, pytest.TestReport]:
    """A test's outcome, and the report that decides it."""
    decisive = reports[0]
    for report in reports:
        if report.failed:
            return "failed" if report.when == "call" else "error", report
        if type(report) is pytest.TestReport and (report.when == "call" or report.skipped):
            decisive = report
    if hasattr(decisive, "wasxfail"):
        return "xfailed" if decisive.skipped else "xpassed", decisive
    return "skipped" if decisive.skipped else "passed", decisive


def complete(item: pytest.Item, reports: Reports) -> Reports:
    if not reports:
        return without_running(item, "failed", "a plugin ended this test without reporting on it")
    return [*reports, make_report(item, "teardown", "passed")]


def first_failure(reports: Iterable[pytest.TestReport]) -> pytest.TestReport | None:
    """The report of a test's own first exception, be it expected or not."""
    found = [
        each for each in reports if each.failed or (each.skipped and hasattr(each, "wasxfail"))
    ]
    return next(
        (each for each in found if type(each) is pytest.TestReport), next(iter(found), None)
    )


def keep_one_failure(reports: Reports) -> None:
    """Once the process is broken, errors in teardown are only consequences."""
    first = first_failure(reports)
    if first and first.failed and reports[-1] is not first and reports[-1].failed:
        first.sections.append(("Then, in teardown", reports[-1].longreprtext))
        reports[-1].outcome, reports[-1].longrepr = "passed", None


def fail_in(
    item: pytest.Item, execution: RunningTest, run: RankState, headline: str, sections: Sections
) -> Reports:
    """A rank's reports, with a failure of the controller's in the phase where it ended."""
    reports = list(run.reports)
    if (
        (earlier := first_failure(reports))
        and earlier.failed
        and type(earlier) is pytest.TestReport
    ):
        earlier.longrepr = FailureRepr(headline, earlier.longrepr, sections)
        return reports if reports[-1].when == "teardown" else complete(item, reports)
    phase = run.phase if run.done is None else "call"
    # Whatever that phase or a later one said, such as a skip, is overruled.
    kept = {"setup": (), "call": ("setup",), "teardown": ("setup", "call")}[phase]
    reports = [each for each in reports if each.when in kept or each.failed]
    reports = [each for each in reports if not (each.skipped and phase == "call")]
    failure = make_report(item, phase, "failed", FailureRepr(headline, None, sections))
    failure.duration = max(0, monotonic() - execution.started - sum(r.duration for r in reports))
    failure.start -= failure.duration
    if run.reports:
        failure.sections = list(run.reports[-1].sections)
        failure.user_properties = run.reports[-1].user_properties
    if phase == "teardown":
        return [*reports, failure]
    teardown = make_report(item, "teardown", "passed")
    teardown.sections, teardown.user_properties = failure.sections, failure.user_properties
    return [*reports, failure, teardown]


def evidence_of(runs: list[RankState], *, named: bool) -> Sections:
    stacks = by_text({run.rank: tidy_stacks(run.stacks) for run in runs})
    outputs = by_text({run.rank: last_lines(run.output) for run in runs})
    return [
        (f"{title} of {owners}" if named else title, text)
        for title, texts in (("stacks", stacks), ("last output", outputs))
        for owners, text in texts
    ]


def describe_death(execution: RunningTest, run: RankState) -> str:
    assert run.exit_code is not None
    blame = ", by the kernel for lack of memory," if execution.out_of_memory_kill else ""
    return f"{describe_exit(run.exit_code)}{blame} during {run.phase}"


def skip_reason(run: RankState) -> str | None:
    for report in run.reports:
        if type(report) is pytest.TestReport and report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
            return str(reason).removeprefix("Skipped: ") or "no reason given"
    return None
