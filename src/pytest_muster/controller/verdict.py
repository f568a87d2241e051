"""Makes one set of reports, and so one verdict, of what each rank said or failed to say."""

from __future__ import annotations

from typing import NamedTuple

import pytest

from pytest_muster import keys
from pytest_muster.compat.pytest_internals import first_line_of_failure
from pytest_muster.controller import failures
from pytest_muster.controller.attempt_text import (
    describe_expected_failure,
    describe_failure,
    with_skipped_subtests,
)
from pytest_muster.controller.exits import worker_title
from pytest_muster.controller.failures import Reports
from pytest_muster.controller.gang_verdict import add_output_of_others, judge_gang
from pytest_muster.controller.running_test import Interruption, RunningTest
from pytest_muster.history.records import Attempt, Cause, FixtureStep, Outcome
from pytest_muster.machine.room import GPU, RAM
from pytest_muster.util.clock import monotonic


class Verdict(NamedTuple):
    reports: Reports
    cause: Cause = ""


def judge(item: pytest.Item, test: RunningTest) -> Verdict:
    metrics = []
    for state in test.ranks:
        # A worker collects for itself, so it may know a test by another id, or not at all.
        is_misnamed = bool(state.reports) and state.reports[0].nodeid != item.nodeid
        for report in state.reports:
            metrics += vars(report).pop(keys.METRICS, ())
            if is_misnamed:
                report.nodeid, report.location = item.nodeid, item.location
    if interruption := test.interruption:
        cause: Cause = "timeout" if interruption.kind == "timeout" else ""
        verdict = Verdict(_interrupted(item, test, interruption), cause)
    else:
        verdict = _uninterrupted(item, test)
    if metrics:  # All ranks' metrics go on one report, as a verdict leaves most reports out.
        setattr(verdict.reports[0], keys.METRICS, metrics)
    return verdict


def _uninterrupted(item: pytest.Item, test: RunningTest) -> Verdict:
    ranks = test.ranks
    if len(ranks) > 1:
        reports, crashed = judge_gang(item, test)
    elif crashed := ranks[0].done is None:
        headline = (
            f"{worker_title(test.worker, test.nodes)} {failures.describe_death(test, ranks[0])}"
        )
        reports = failures.fail_in(
            item, test, ranks[0], headline, failures.evidence_of(ranks, ranks[0], named=False)
        )
    else:
        reports = ranks[0].reports
    if fault := any(state.done and state.done.fault for state in ranks):
        failures.keep_one_failure(reports)
    if not reports or reports[-1].when != "teardown":
        reports = failures.complete(item, reports)
    return Verdict(reports, "crash" if crashed else "cuda-error" if fault else "")


def _interrupted(item: pytest.Item, test: RunningTest, interruption: Interruption) -> Reports:
    ranks, locations, kind = test.ranks, interruption.locations, interruption.kind
    title, are_several = worker_title(test.worker, test.nodes), len(ranks) > 1
    headline = f"{interruption.reason} (during {interruption.phase}, in {title})"
    # The rank that the others waited for is the one to look at.
    lead = min(ranks, key=lambda state: (bool(locations[state.rank]), state.done is not None))
    if are_several:
        anyone_waited = any(place.startswith("waited") for place in locations.values())
        elsewhere = "never reached that collective" if anyone_waited else "had not finished"
        places = {rank: place or elsewhere for rank, place in locations.items()}
        places |= {s.rank: f"skipped ({skip})" for s in ranks if (skip := failures.skip_reason(s))}
        grouped = sorted(failures.by_text(places), key=lambda each: each[1].startswith("waited"))
        summary = "; ".join(f"{owners} {place}" for owners, place in grouped)
        reason = (
            "the ranks disagree" if any(map(failures.skip_reason, ranks)) else interruption.reason
        )
        headline = f"{summary}: {reason}" if kind == "stall" else f"{headline}: {summary}"
        if kind == "stall":
            lead = next(
                (s for s in ranks if failures.first_failure(s.reports) and not s.acknowledged), lead
            )
        add_output_of_others(lead, ranks)
    expected = failures.first_failure(lead.reports)
    if expected and expected.skipped and lead.done and kind == "timeout":
        return lead.reports  # As under pytest-timeout, `xfail` covers a timeout.
    return failures.fail_in(
        item, test, lead, headline, failures.evidence_of(ranks, lead, named=are_several)
    )


def attempt_of(test_id: str, verdict: Verdict, test: RunningTest | None) -> Attempt:
    """Returns the verdict as the history stores it."""
    reports = verdict.reports
    outcome, decisive = _outcome(reports)
    attempt = Attempt(test_id, outcome, cause=verdict.cause, started=reports[0].start)
    attempt.duration, attempt.setup_duration = _duration(reports), reports[0].duration
    if test and len(test.ranks) > 1:  # A verdict has one rank's reports, but the slowest counts.
        for own in filter(None, (state.reports for state in test.ranks)):
            attempt.duration = max(attempt.duration, _duration(own))
            attempt.setup_duration = max(attempt.setup_duration, own[0].duration)
    if properties := reports[-1].user_properties:
        attempt.properties = tuple((str(name), str(value)) for name, value in properties)
    if decisive.failed:
        attempt.message, attempt.details, attempt.output = describe_failure(reports, test)
    elif outcome != "passed":
        attempt.message, attempt.details = _message_and_details(reports, decisive)
    attempt.details = with_skipped_subtests(attempt.details, reports)
    if test and test.was_debugged:  # `started` has been moved on by the time spent at prompts.
        attempt.duration = min(attempt.duration, max(0, monotonic() - test.started))
        attempt.setup_duration = min(attempt.setup_duration, attempt.duration)
    if test:
        attempt.worker, attempt.ranks = test.worker, len(test.ranks)
        attempt.memory, gpu_memory = test.peaks()
        attempt.gpu_model = test.gpu_model
        attempt.fixtures = () if test.was_debugged else _slowest_ranks_fixtures(test)
        attempt.gpu_memory = gpu_memory if test.gpu_model else None
        # "No space left" may as well be about a disk.
        kinds = {state.done.ran_out_of for state in test.ranks if state.done}
        if decisive.failed and (test.out_of_memory_kill or kinds & {GPU, RAM}):
            attempt.cause = "out-of-memory"
    return attempt


def _duration(reports: Reports) -> float:
    return sum([each.duration for each in reports if type(each) is pytest.TestReport])


def _slowest_ranks_fixtures(test: RunningTest) -> tuple[FixtureStep, ...]:
    found = [state.done.fixtures for state in test.ranks if state.done and state.done.fixtures]
    return max(found, key=lambda steps: sum(step.seconds for step in steps)) if found else ()


def _outcome(reports: Reports) -> tuple[Outcome, pytest.TestReport]:
    """Returns a test's outcome, and the report that decides it."""
    decisive = reports[0]
    for report in reports:
        if report.failed:
            return "failed" if report.when == "call" else "error", report
        if type(report) is pytest.TestReport and (report.when == "call" or report.skipped):
            decisive = report
    if hasattr(decisive, "wasxfail"):
        return "xfailed" if decisive.skipped else "xpassed", decisive
    return "skipped" if decisive.skipped else "passed", decisive


def _message_and_details(reports: Reports, report: pytest.TestReport) -> tuple[str, str]:
    if hasattr(report, "wasxfail"):
        reason = report.wasxfail.removeprefix("reason: ")
        has_traceback = report.longrepr and not reason.startswith("[NOTRUN]")
        return reason, describe_expected_failure(reports) if has_traceback else ""
    if isinstance(report.longrepr, tuple):
        path, line, reason = report.longrepr
        reason = reason.removeprefix("Skipped: ")
        return reason, f"{path}:{line}: {reason}"
    return first_line_of_failure(report), str(report.longrepr)
