"""Which rank's word decides a multi-rank test, and what is said of the others."""

from __future__ import annotations

import pytest

from pytest_muster.controller.evidence import FailureRepr, by_text
from pytest_muster.controller.reports import (
    Reports,
    describe_death,
    evidence_of,
    fail_in,
    first_failure,
    keep_one_failure,
    skip_reason,
)
from pytest_muster.controller.running_test import RankState, RunningTest
from pytest_muster.frameworks.failures import looks_secondary


def judge_gang(item: pytest.Item, execution: RunningTest) -> tuple[Reports, bool]:
    """The reports, and whether a crash decided them."""
    runs = execution.ranks
    culprits = sorted(filter(_failed_by_itself, runs), key=_blame_order)
    if culprits:
        return _gang_failure(item, execution, culprits), culprits[0].has_crashed
    if any(run.done is None for run in runs):  # a pass needs a report from every rank
        lead = next(run for run in runs if run.done is None)
        headline = f"rank {lead.rank} {describe_death(execution, lead)}"
        return fail_in(item, execution, lead, headline, evidence_of(runs, named=True)), True
    skips = {run.rank: skip_reason(run) for run in runs}
    lead = next((run for run in runs if skips[run.rank]), runs[0])
    add_output_of_others(lead, runs)
    if any(skips.values()) and not all(skips.values()):
        results = {rank: f"skipped ({why})" if why else "passed" for rank, why in skips.items()}
        told = sorted(by_text(results), key=lambda each: each[1] == "passed")
        story = "; ".join(f"{owners} {result}" for owners, result in told)
        return fail_in(item, execution, lead, f"{story}: the ranks disagree", []), False
    return lead.reports, False


def _failed_by_itself(run: RankState) -> bool:
    if run.raised:
        return not run.raised.was_interrupted
    return run.has_crashed or (not run.answered and first_failure(run.reports) is not None)


def _blame_order(run: RankState) -> tuple[int, float]:
    if run.raised:
        return int(run.raised.is_secondary) * 2, run.raised.at
    if run.has_crashed:
        return 0, run.died_at
    failure = first_failure(run.reports)
    assert failure
    # A strict xfail that passed on this rank counts only if it passed on all.
    return 3 if "[XPASS(strict)]" in failure.longreprtext[:20] else 1, failure.stop


def _gang_failure(item: pytest.Item, execution: RunningTest, culprits: list[RankState]) -> Reports:
    lead, *others = culprits
    runs, failure = execution.ranks, first_failure(lead.reports)
    if failure and failure.skipped and not lead.has_crashed:
        # Expected, unless another rank has a failure that is neither expected nor a consequence.
        real = [run for run in others if _has_real_failure(run)]
        if not real:
            return lead.reports
        lead = real[0]
        failure = first_failure(report for report in lead.reports if report.failed)
        others = [run for run in culprits if run is not lead]

    echoes = [run for run in others if run.raised and run.raised.is_secondary]
    stopped = [run for run in runs if run.stopped and run not in culprits] + echoes
    fates = {run.rank: "stopped" for run in stopped}
    accounts = {}
    for run in others:
        if run in echoes:
            continue
        own = first_failure(run.reports)
        fates[run.rank] = describe_death(execution, run) if run.has_crashed else "failed too"
        if own and not (failure and _gist(own) == _gist(failure)):
            accounts[run.rank] = own.longreprtext
    fates |= {run.rank: f"skipped ({skip})" for run in runs if (skip := skip_reason(run))}
    aftermath = "; ".join(f"{owners} {fate}" for owners, fate in by_text(fates))
    dead = [run for run in runs if run.done is None]
    sections = [(f"failure of {owners}", text) for owners, text in by_text(accounts)]
    sections += evidence_of(dead, named=True)

    deed = describe_death(execution, lead) if lead.has_crashed or not failure else "failed"
    first = " first" if deed == "failed" and (others or stopped) else ""
    headline = f"rank {lead.rank} of {len(runs)} {deed}{first}"
    headline += f" ({aftermath})" if aftermath else ""
    add_output_of_others(lead, runs)
    if failure and failure.failed and lead.done:
        failure.longrepr = FailureRepr(headline, failure.longrepr, sections)
        keep_one_failure(lead.reports)
        return lead.reports
    return fail_in(item, execution, lead, headline, sections)


def _has_real_failure(run: RankState) -> bool:
    texts = [report.longreprtext for report in run.reports if report.failed]
    consequences = (text.startswith("[XPASS(strict)]") or looks_secondary(text) for text in texts)
    return run.has_crashed or not all(consequences)


def _gist(report: pytest.TestReport) -> str:
    return str(getattr(report.longrepr, "reprcrash", report.longrepr))


def add_output_of_others(lead: RankState, runs: list[RankState]) -> None:
    if not lead.reports:
        return
    others = [run for run in runs if run is not lead and run.reports]
    for report in lead.reports:
        if type(report) is not pytest.TestReport:
            continue
        for run in others:
            same_phase = [each for each in run.reports if each.when == report.when] or run.reports
            report.sections += [
                (f"{title} (rank {run.rank})", text) for title, text in same_phase[-1].sections
            ]
            report.user_properties += [
                each
                for each in same_phase[-1].user_properties
                if each not in report.user_properties
            ]
