"""The message, details and output that the history keeps of an attempt."""

from __future__ import annotations

import re
from collections.abc import Iterator

import pytest

from pytest_muster.compat.pytest_internals import first_line_of_failure
from pytest_muster.controller.failures import Reports
from pytest_muster.controller.running_test import RankState, RunningTest
from pytest_muster.history.records import join_sections
from pytest_muster.util.text import counted, one_line

# An attempt's text is bounded, so further subtests get one line each.
_WHOLE_SUBTESTS = 10
_LONGEST_NAME = 120  # A longer title would not be read back as one.
_COUNT_OF_SUBTESTS = re.compile(r"contains \d+ failed subtests?")

_Section = tuple[str, str]


def describe_failure(reports: Reports, test: RunningTest | None) -> tuple[str, str, str]:
    """Returns the message, the details of every failure in `reports`, and the output."""
    ranks = test.ranks if test and len(test.ranks) > 1 else []
    failed = [report for report in reports if report.failed]
    subtests = [(_name(report), report) for report in failed if _is_subtest(report)]
    phases = [report for report in failed if not _is_subtest(report)]
    if subtests:
        phases = [each for each in phases if not _COUNT_OF_SUBTESTS.fullmatch(each.longreprtext)]
    # The test's own failure, such as a crash, matters more than those of its subtests.
    leading = phases[:1] if phases and phases[0].when == failed[0].when else []
    told = "".join(each.longreprtext for each in leading)
    subtests += _subtests_of_others(ranks, reports, told)

    output = [(title, text) for title, text in reports[-1].sections]
    sections = [part for each in leading for part in _account("", each, output)]
    for name, report in subtests[:_WHOLE_SUBTESTS]:
        sections += _account(f"failure of subtest {name}", report, output)
    if rest := subtests[_WHOLE_SUBTESTS:]:
        listed = "\n".join(f"{name}: {first_line_of_failure(report)}" for name, report in rest)
        sections.append((f"failure of {counted(len(rest), 'more subtest')}", listed))
    for report in phases[len(leading) :]:
        sections += _account(f"failure of {report.when}", report, output)

    message = first_line_of_failure((leading or failed)[0])
    # The other ranks' sections name their rank already. The deciding rank's get theirs here.
    lead = next((f" (rank {state.rank})" for state in ranks if reports[0] in state.reports), "")
    named = ((title if " (rank " in title else title + lead, text) for title, text in output)
    return message, join_sections(sections), join_sections(named)


def describe_expected_failure(reports: Reports) -> str:
    """`xfail` also excuses an error in teardown, which must not pass for the expected one."""
    phases = (each for each in reports if type(each) is pytest.TestReport)
    return join_sections(
        ("failure of teardown" if each.when == "teardown" else "", str(each.longrepr))
        for each in phases
        if hasattr(each, "wasxfail") and each.longrepr
    )


def with_skipped_subtests(details: str, reports: Reports) -> str:
    """Add a line for each subtest that was skipped or xfailed, which no verdict shows."""
    skipped = [each for each in reports if each.skipped and _is_subtest(each)]
    if not skipped:
        return details
    listed = "\n".join(f"{_name(each)}: {_why_skipped(each)}" for each in skipped)
    return join_sections(each for each in [("", details), ("skipped subtests", listed)] if each[1])


def _why_skipped(subtest: pytest.TestReport) -> str:
    if hasattr(subtest, "wasxfail"):
        outcome, reason = "xfailed", subtest.wasxfail.removeprefix("reason: ")
    else:
        text = subtest.longrepr[2] if isinstance(subtest.longrepr, tuple) else subtest.longreprtext
        outcome, reason = "skipped", text.removeprefix("Skipped").removeprefix(": ")
    return f"{outcome} ({one_line(reason)})" if reason else outcome


def _is_subtest(report: pytest.TestReport) -> bool:
    return type(report) is not pytest.TestReport and bool(_name(report))


def _name(subtest: pytest.TestReport) -> str:
    description = (subtest.head_line or "").removeprefix(subtest.location[2])
    return one_line(description.strip())[:_LONGEST_NAME]


def _account(title: str, report: pytest.TestReport, output: list[_Section]) -> list[_Section]:
    """A subtest's output is on its own report only, as is a gang's error in teardown."""
    own = [
        ("failure of teardown" if name == "Then, in teardown" else name, text)
        for name, text in report.sections
        if (name, text) not in output
    ]
    return [(title, str(report.longrepr)), *own]


def _subtests_of_others(
    ranks: list[RankState], reports: Reports, told: str
) -> Iterator[tuple[str, pytest.TestReport]]:
    """Yields the subtests that failed on other ranks, unless another failed in the same way."""
    seen = {(_name(each), first_line_of_failure(each)) for each in reports if each.failed}
    for state in ranks:
        for report in state.reports:
            if not (report.failed and _is_subtest(report)):
                continue
            key = _name(report), first_line_of_failure(report)
            if key not in seen and report.longreprtext not in told:
                seen.add(key)
                yield f"{_name(report)} on rank {state.rank}", report
