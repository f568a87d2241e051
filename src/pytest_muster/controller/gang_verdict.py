"""Decides which rank is to blame for a multi-rank test, and what is said of the others."""

from __future__ import annotations

import pytest

from pytest_muster.controller import failures
from pytest_muster.controller.failures import FailureRepr, Reports
from pytest_muster.controller.running_test import RankState, RunningTest
from pytest_muster.frameworks.failures import looks_secondary
from pytest_muster.reports.failure_repr import Section


def judge_gang(item: pytest.Item, test: RunningTest) -> tuple[Reports, bool]:
    """Returns the reports, and whether a crash decided them."""
    ranks = test.ranks
    culprits = sorted(filter(_failed_by_itself, ranks), key=_blame_order)
    if culprits:
        return _gang_failure(item, test, culprits), culprits[0].has_crashed
    if any(state.done is None for state in ranks):  # A pass needs a report from every rank.
        lead = next(state for state in ranks if state.done is None)
        headline = f"rank {lead.rank} {failures.describe_death(test, lead)}"
        return failures.fail_in(
            item, test, lead, headline, failures.evidence_of(ranks, lead, named=True)
        ), True
    skips = {state.rank: failures.skip_reason(state) for state in ranks}
    lead = next((state for state in ranks if skips[state.rank]), ranks[0])
    add_output_of_others(lead, ranks)
    if any(skips.values()) and not all(skips.values()):
        results = {rank: f"skipped ({why})" if why else "passed" for rank, why in skips.items()}
        grouped = sorted(failures.by_text(results), key=lambda each: each[1] == "passed")
        summary = "; ".join(f"{owners} {result}" for owners, result in grouped)
        return failures.fail_in(item, test, lead, f"{summary}: the ranks disagree", []), False
    return lead.reports, False


def _failed_by_itself(state: RankState) -> bool:
    if state.raised:
        return not state.raised.was_interrupted
    return state.has_crashed or (
        not state.acknowledged and failures.first_failure(state.reports) is not None
    )


def _blame_order(state: RankState) -> tuple[int, float]:
    """The earliest failure comes first, unless it only says that another rank is gone."""
    if state.raised:
        return int(state.raised.is_secondary) * 2, state.raised.at
    if state.has_crashed:
        return 0, state.died_at
    failure = failures.first_failure(state.reports)
    assert failure
    # A strict xfail that passed on this rank counts only if it passed on all.
    return 3 if "[XPASS(strict)]" in failure.longreprtext[:20] else 1, failure.stop


def _gang_failure(item: pytest.Item, test: RunningTest, culprits: list[RankState]) -> Reports:
    lead, *others = culprits
    ranks, failure = test.ranks, failures.first_failure(lead.reports)
    if failure and failure.skipped and not lead.has_crashed:
        # The failure is expected. It gives way to another rank's unexpected failure of its own.
        real = [state for state in others if _has_real_failure(state)]
        if not real:
            return lead.reports
        lead = real[0]
        failure = failures.first_failure(report for report in lead.reports if report.failed)
        others = [state for state in culprits if state is not lead]

    secondary = [state for state in others if state.raised and state.raised.is_secondary]
    stopped = [state for state in ranks if state.stopped and state not in culprits] + secondary
    endings = {state.rank: "stopped" for state in stopped}
    own_failures, gists = {}, {}
    for state in others:
        if state in secondary:
            continue
        own = failures.first_failure(state.reports)
        endings[state.rank] = (
            failures.describe_death(test, state) if state.has_crashed else "failed too"
        )
        if own and not (failure and _crash_line(own) == _crash_line(failure)):
            own_failures[state.rank] = own.longreprtext
            gists[own.longreprtext] = _crash_line(own).strip().partition("\n")[0]
    endings |= {
        state.rank: f"skipped ({skip})" for state in ranks if (skip := failures.skip_reason(state))
    }
    of_others = "; ".join(f"{owners} {fate}" for owners, fate in failures.by_text(endings))
    dead = [state for state in ranks if state.done is None]
    sections = [
        Section(f"failure of {owners}", text, is_aside=True, gist=gists[text])
        for owners, text in failures.by_text(own_failures)
    ]
    sections += failures.evidence_of(dead, lead, named=True)

    how = failures.describe_death(test, lead) if lead.has_crashed or not failure else "failed"
    first = " first" if how == "failed" and (others or stopped) else ""
    headline = f"rank {lead.rank} of {len(ranks)} {how}{first}"
    headline += f" ({of_others})" if of_others else ""
    add_output_of_others(lead, ranks)
    if failure and failure.failed and lead.done:
        failure.longrepr = FailureRepr(headline, failure.longrepr, sections)
        failures.keep_one_failure(lead.reports)
        return lead.reports
    return failures.fail_in(item, test, lead, headline, sections)


def _has_real_failure(state: RankState) -> bool:
    texts = [report.longreprtext for report in state.reports if report.failed]
    consequences = (text.startswith("[XPASS(strict)]") or looks_secondary(text) for text in texts)
    return state.has_crashed or not all(consequences)


def _crash_line(report: pytest.TestReport) -> str:
    return str(getattr(report.longrepr, "reprcrash", report.longrepr))


def add_output_of_others(lead: RankState, ranks: list[RankState]) -> None:
    if not lead.reports:
        return
    others = [state for state in ranks if state is not lead and state.reports]
    for report in lead.reports:
        if type(report) is not pytest.TestReport:
            continue
        for state in others:
            same_phase = [
                each for each in state.reports if each.when == report.when
            ] or state.reports
            report.sections += [
                (f"{title} (rank {state.rank})", text) for title, text in same_phase[-1].sections
            ]
            report.user_properties += [
                each
                for each in same_phase[-1].user_properties
                if each not in report.user_properties
            ]
