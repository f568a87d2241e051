"""Makes the reports that no worker sent, and adds stacks and output to those that one did."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pytest

from pytest_muster.controller.running_test import RankState, RunningTest
from pytest_muster.history.records import Attempt, split_sections
from pytest_muster.processes.tree import describe_exit
from pytest_muster.reports.failure_repr import FailureRepr as FailureRepr
from pytest_muster.reports.failure_repr import Section
from pytest_muster.util.clock import monotonic
from pytest_muster.util.text import name_ranks

Reports = list[pytest.TestReport]
Sections = Sequence[tuple[str, str] | Section]
_LAST_LINES = 100
_OUR_FRAME = re.compile(
    r'  File ".*[/\\](_pytest|pluggy|pytest_muster)[/\\].*|  File "<frozen runpy>.*'
)
_OUR_THREAD = re.compile(r"_watchdog| in _serve_store$")
_THREAD = re.compile(
    r"(Current t|T)hread 0x[0-9a-f]+(?P<name> \[.*\])? \(most recent call first\):"
)


def make_report(
    item: pytest.Item, when: Any, outcome: Any, longrepr: Any = None
) -> pytest.TestReport:
    now = time.time()
    keywords: Any = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(
        item.nodeid, item.location, keywords, outcome, longrepr, when, start=now, stop=now
    )


def without_running(item: pytest.Item, outcome: str, reason: str) -> Reports:
    """Returns the reports of a test that is skipped, or is an error, before its setup."""
    path, line, _ = item.location
    longrepr = (
        (path, (line or 0) + 1, f"Skipped: {reason}")
        if outcome == "skipped"
        else FailureRepr(reason)
    )
    return [make_report(item, "setup", outcome, longrepr), make_report(item, "teardown", "passed")]


def failed_in_call(item: pytest.Item, reason: str) -> Reports:
    """Returns the reports of a test that left none of its own."""
    failure = make_report(item, "call", "failed", FailureRepr(reason))
    return [make_report(item, "setup", "passed"), failure, make_report(item, "teardown", "passed")]


def complete(item: pytest.Item, reports: Reports) -> Reports:
    if not reports:
        return without_running(item, "failed", "a plugin ended this test without reporting on it")
    return [*reports, make_report(item, "teardown", "passed")]


def first_failure(reports: Iterable[pytest.TestReport]) -> pytest.TestReport | None:
    """Returns the report of a test's own first exception, be it expected or not."""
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
    item: pytest.Item, test: RunningTest, state: RankState, headline: str, sections: Sections
) -> Reports:
    """Returns a rank's reports, with a failure added in the phase where it ended."""
    reports = list(state.reports)
    if (
        (earlier := first_failure(reports))
        and earlier.failed
        and type(earlier) is pytest.TestReport
    ):
        earlier.longrepr = FailureRepr(headline, earlier.longrepr, sections)
        return reports if reports[-1].when == "teardown" else complete(item, reports)
    phase = state.phase if state.done is None else "call"
    # Whatever that phase or a later one said, such as a skip, is overruled.
    kept = {"setup": (), "call": ("setup",), "teardown": ("setup", "call")}[phase]
    reports = [each for each in reports if each.when in kept or each.failed]
    reports = [each for each in reports if not (each.skipped and phase == "call")]
    failure = make_report(item, phase, "failed", FailureRepr(headline, None, sections))
    failure.duration = max(0, monotonic() - test.started - sum(r.duration for r in reports))
    failure.start -= failure.duration
    if state.reports:
        failure.sections = list(state.reports[-1].sections)
        failure.user_properties = state.reports[-1].user_properties
    if phase == "teardown":
        return [*reports, failure]
    teardown = make_report(item, "teardown", "passed")
    teardown.sections, teardown.user_properties = failure.sections, failure.user_properties
    return [*reports, failure, teardown]


def evidence_of(ranks: list[RankState], lead: RankState, *, named: bool) -> list[Section]:
    """Returns the stacks and the last output. Any that `lead` does not share are asides."""
    stacks = {state.rank: tidy_stacks(state.stacks) for state in ranks}
    outputs = {state.rank: last_lines(state.output) for state in ranks}
    return [
        Section(f"{title} of {owners}" if named else title, text, text != texts.get(lead.rank))
        for title, texts in (("stacks", stacks), ("last output", outputs))
        for owners, text in by_text(texts)
    ]


def describe_death(test: RunningTest, state: RankState) -> str:
    assert state.exit_code is not None
    blame = ", by the kernel for lack of memory," if test.out_of_memory_kill else ""
    return f"{describe_exit(state.exit_code)}{blame} during {state.phase}"


def skip_reason(state: RankState) -> str | None:
    for report in state.reports:
        if type(report) is pytest.TestReport and report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
            return str(reason).removeprefix("Skipped: ") or "no reason given"
    return None


def reports_of(item: pytest.Item, attempt: Attempt) -> Reports:
    """Returns reports that give a stored attempt's verdict."""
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
            for title, text in split_sections(attempt.output)
        ]
    return reports


def by_text(texts: Mapping[int, str]) -> list[tuple[str, str]]:
    """Returns each distinct text with the ranks that have it."""
    owners: dict[str, list[int]] = {}
    for rank, text in texts.items():
        if text:
            owners.setdefault(text, []).append(rank)
    return [(name_ranks(ranks), text) for text, ranks in owners.items()]


def tidy_stacks(dump: str) -> str:
    """Remove pytest's frames from faulthandler's output, and the addresses that differ by rank."""
    blocks = []
    for block in re.split(r"\n\n|\n(?=Thread 0x|Current thread 0x)", dump.strip()):
        lines = block.splitlines()
        if not lines or lines[0].startswith(("Extension modules", "Current thread's C stack")):
            continue
        if heading := _THREAD.fullmatch(lines[0]):
            # What lies outside the innermost of pytest's frames is only its machinery.
            frames = list(itertools.dropwhile(_is_ours, lines[1:]))
            frames = list(itertools.takewhile(lambda line: not _is_ours(line), frames))
            if _OUR_THREAD.search(block) or not (frames := frames or lines[1:9]):
                continue
            lines = [f"Thread{heading['name'] or ''} (most recent call first):", *frames]
        blocks.append("\n".join(lines))
    return "\n\n".join(dict.fromkeys(blocks))


def _is_ours(line: str) -> bool:
    return bool(_OUR_FRAME.fullmatch(line))


def last_lines(text: str) -> str:
    lines = text.splitlines()
    return "\n".join(["[...]", *lines[-_LAST_LINES:]] if len(lines) > _LAST_LINES else lines)
