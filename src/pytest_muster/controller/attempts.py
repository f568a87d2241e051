"""Turns executions into the history's attempts, and stored attempts back into reports."""

from __future__ import annotations

import time

import pytest

from pytest_muster.compat.pytest_internals import first_line_of_failure
from pytest_muster.config.ids import bare_id
from pytest_muster.controller.evidence import FailureRepr
from pytest_muster.controller.reports import Reports, make_report, outcome_of
from pytest_muster.controller.running_test import RunningTest
from pytest_muster.controller.verdicts import Verdict
from pytest_muster.history import sections
from pytest_muster.history.records import Attempt


def attempt_of(item: pytest.Item, verdict: Verdict, execution: RunningTest | None) -> Attempt:
    reports = verdict.reports
    outcome, decisive = outcome_of(reports)
    attempt = Attempt(bare_id(item), outcome, cause=verdict.cause, started=reports[0].start)
    attempt.duration = sum([each.duration for each in reports if type(each) is pytest.TestReport])
    attempt.setup_duration = reports[0].duration
    if properties := reports[-1].user_properties:
        attempt.properties = tuple((str(name), str(value)) for name, value in properties)
    if outcome != "passed":
        attempt.message, attempt.details = _account(decisive)
    if decisive.failed:
        attempt.output = _output(reports, execution)
    if execution:
        attempt.worker, attempt.ranks = execution.worker, len(execution.ranks)
        attempt.memory, attempt.gpu_memory = execution.peaks()
        attempt.gpu_model = execution.gpu_model
        if not execution.gpu_model:
            attempt.gpu_memory = None
        if decisive.failed:
            _note_lack_of_memory(attempt, execution)
    return attempt


def _output(reports: Reports, execution: RunningTest | None) -> str:
    """Other ranks' sections name their rank already, and those of the deciding one get it here."""
    runs = execution.ranks if execution and len(execution.ranks) > 1 else []
    lead = next((f" (rank {run.rank})" for run in runs if reports[0] in run.reports), "")
    return sections.joined(
        (title if " (rank " in title else title + lead, text)
        for title, text in reports[-1].sections
    )


def _account(report: pytest.TestReport) -> tuple[str, str]:
    if hasattr(report, "wasxfail"):
        return report.wasxfail.removeprefix("reason: "), ""
    if isinstance(report.longrepr, tuple):
        path, line, reason = report.longrepr
        reason = reason.removeprefix("Skipped: ")
        return reason, f"{path}:{line}: {reason}"
    return first_line_of_failure(report), str(report.longrepr)


def _note_lack_of_memory(attempt: Attempt, execution: RunningTest) -> None:
    dones = [run.done for run in execution.ranks if run.done]
    if execution.out_of_memory_kill or any(done.ran_out_of for done in dones):
        # What earlier tests left in its own process is sharing too.
        inherited = any(done.usage.earlier_surplus.surplus_gpu_memory for done in dones)
        attempt.cause = "contention" if execution.shared or inherited else "out-of-memory"


def reports_of(item: pytest.Item, attempt: Attempt) -> Reports:
    """Reports that give a stored attempt's verdict."""
    path, line, _ = item.location
    match attempt.outcome:
        case "failed" | "error":
            headline = attempt.message or attempt.outcome
            longrepr: object = FailureRepr(
                headline, None, [("in the earlier run", attempt.details)]
            )
            when, outcome = "call" if attempt.outcome == "failed" else "setup", "failed"
        case "skipped" | "xfailed":
            longrepr = (path, (line or 0) + 1, f"Skipped: {attempt.message}")
            when, outcome = "call", "skipped"
        case _:
            longrepr, when, outcome = None, "call", "passed"
    result = make_report(item, when, outcome, longrepr)
    result.duration = attempt.duration
    result.start = attempt.started or time.time()
    if attempt.outcome in ("xfailed", "xpassed"):
        result.wasxfail = attempt.message
    reports = [make_report(item, "setup", "passed")] if when == "call" else []
    reports += result, make_report(item, "teardown", "passed")
    for report in reports:
        report.user_properties = list(attempt.properties)
        report.sections = [
            (title or "Captured stdout call", text)
            for title, text in sections.split(attempt.output)
        ]
    return reports
