"""The report of a run in the history, finished or not."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from pytest_muster.history.records import ERRORS, FAILURES, Run
from pytest_muster.history.summary import (
    TestSummary,
    exit_is_explained,
    summaries_of,
    why_no_verdict,
)
from pytest_muster.reports.junit.cases import (
    COLLECTION_FAILURE,
    add_earlier,
    case_of,
    earlier_attempt,
    new_case,
    not_run,
    own_case,
    result,
)
from pytest_muster.reports.junit.suites import Suite
from pytest_muster.util.text import iso_time


def cases_of(run: Run) -> dict[str, Element]:
    """Make one case for each test and each other error, by the id that reports show."""
    ending = why_no_verdict(run)
    cases = {each.test: _case(each, ending) for each in summaries_of(run).values()}
    # If the run passed, its errors date from before it was resumed and no longer apply.
    errors = [each for each in run.findings if each.kind in ERRORS and run.exit_code != 0]
    for error in errors:
        cases[error.title] = case = new_case(error.title)
        case.append(result("error", COLLECTION_FAILURE, error.details))
    if not (errors or exit_is_explained(run)):
        message = f"the run exited with {run.exit_code} though no test failed; its log says why"
        cases["run"] = own_case("run", result("error", message))
    return cases


def suite_of(run: Run, cases: dict[str, Element]) -> Suite:
    attributes = {
        "name": "pytest",
        "timestamp": iso_time(run.started),
        "hostname": run.process.host,
    }
    return Suite(attributes, list(run.settings.properties.items()), list(cases.values()))


def _case(summary: TestSummary, ending: str) -> Element:
    test, attempts, was_running = summary
    if verdict := summary.verdict:
        case, attempts = case_of(verdict, test), attempts[:-1]
    else:
        case = new_case(test)
        running = result("error", f"this test was running, and {ending}")
        case.append(running if was_running else not_run(ending))
    if failures := [attempt for attempt in attempts if attempt.outcome in FAILURES]:
        add_earlier(case, [earlier_attempt(attempt, flaky=False) for attempt in failures])
    return case
