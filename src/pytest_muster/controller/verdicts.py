"""Makes one set of reports, and so one verdict, of what each rank said or failed to say."""

from __future__ import annotations

from typing import NamedTuple

import pytest

from pytest_muster.controller.evidence import by_text
from pytest_muster.controller.gang_verdicts import add_output_of_others, judge_gang
from pytest_muster.controller.reports import (
    Reports,
    complete,
    describe_death,
    evidence_of,
    fail_in,
    first_failure,
    keep_one_failure,
    skip_reason,
)
from pytest_muster.controller.running_test import Interruption, RankState, RunningTest
from pytest_muster.history.records import Cause


class Verdict(NamedTuple):
    reports: Reports
    cause: Cause = ""


def judge(item: pytest.Item, execution: RunningTest) -> Verdict:
    runs = execution.ranks
    for run in runs:
        _rename(item, run.reports)
    fault = any(run.done and run.done.fault for run in runs)
    if alarm := execution.interruption:
        return Verdict(
            _alarmed(item, execution, alarm), "timeout" if alarm.kind == "timeout" else ""
        )
    if len(runs) > 1:
        reports, crashed = judge_gang(item, execution)
    elif crashed := runs[0].done is None:
        reports = _crashed(item, execution, runs[0])
    else:
        reports = runs[0].reports
    if fault:
        keep_one_failure(reports)
    if not reports or reports[-1].when != "teardown":
        reports = complete(item, reports)
    return Verdict(reports, "crash" if crashed else "cuda-error" if fault else "")


def _rename(item: pytest.Item, reports: Reports) -> None:
    """A worker that collects for itself may know a test by another id, or not at all."""
    if reports and reports[0].nodeid != item.nodeid:
        for report in reports:
            report.nodeid, report.location = item.nodeid, item.location


def _crashed(item: pytest.Item, execution: RunningTest, run: RankState) -> Reports:
    headline = f"{execution.title} {describe_death(execution, run)}"
    return fail_in(item, execution, run, headline, evidence_of([run], named=False))


def _alarmed(item: pytest.Item, execution: RunningTest, alarm: Interruption) -> Reports:
    runs, several = execution.ranks, len(execution.ranks) > 1
    headline = f"{alarm.reason} (during {alarm.phase}, in {execution.title})"
    # The rank that others waited for is the one to look at.
    lead = min(runs, key=lambda run: (bool(alarm.whereabouts[run.rank]), run.done is not None))
    if several:
        anyone_waited = any(place.startswith("waited") for place in alarm.whereabouts.values())
        elsewhere = "never reached that collective" if anyone_waited else "had not finished"
        places = {rank: place or elsewhere for rank, place in alarm.whereabouts.items()}
        places |= {run.rank: f"skipped ({skip})" for run in runs if (skip := skip_reason(run))}
        told = sorted(by_text(places), key=lambda each: each[1].startswith("waited"))
        story = "; ".join(f"{owners} {place}" for owners, place in told)
        reason = "the ranks disagree" if any(map(skip_reason, runs)) else alarm.reason
        headline = f"{story}: {reason}" if alarm.kind == "stall" else f"{headline}: {story}"
        if alarm.kind == "stall":
            lead = next(
                (run for run in runs if first_failure(run.reports) and not run.answered), lead
            )
    sections = evidence_of(runs, named=several)
    if several:
        add_output_of_others(lead, runs)
    expected = first_failure(lead.reports)
    if expected and expected.skipped and lead.done and alarm.kind == "timeout":
        return lead.reports  # as under pytest-timeout, `xfail` covers it
    return fail_in(item, execution, lead, headline, sections)
