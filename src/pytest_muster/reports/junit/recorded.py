"""The report of a run in the history, finished or not."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from pytest_muster.history import summary
from pytest_muster.history.records import ERRORS, FAILURES, Run
from pytest_muster.reports.junit import cases
from pytest_muster.reports.junit.suites import Suite
from pytest_muster.util.text import iso_time


def cases_of(run: Run) -> dict[str, Element]:
    """Make one case for each test and each other error, by the id that reports show."""
    ending = summary.why_no_verdict(run)
    by_id = {each.test: _case(each, ending) for each in summary.summaries_of(run).values()}
    # If the run passed, its errors date from before it was resumed and no longer apply.
    errors = [each for each in run.notes if each.kind in ERRORS and run.exit_code != 0]
    for error in errors:
        by_id[error.title] = case = cases.new_case(error.title)
        case.append(cases.result("error", cases.COLLECTION_FAILURE, error.details))
    if not (errors or summary.exit_is_explained(run)):
        message = f"the run exited with {run.exit_code} though no test failed; its log says why"
        by_id["run"] = cases.own_case("run", cases.result("error", message))
    return by_id


def suite_of(run: Run, by_id: dict[str, Element]) -> Suite:
    attributes = {
        "name": "pytest",
        "timestamp": iso_time(run.started),
        "hostname": run.process.host,
    }
    return Suite(attributes, list(run.settings.properties.items()), list(by_id.values()))


def _case(test_summary: summary.TestSummary, ending: str) -> Element:
    test, attempts, was_running = test_summary
    if verdict := test_summary.verdict:
        case, attempts = cases.case_of(verdict, test), attempts[:-1]
    else:
        case = cases.new_case(test)
        running = cases.result("error", f"this test was running, and {ending}")
        case.append(running if was_running else cases.not_run(ending))
    if failures := [attempt for attempt in attempts if attempt.outcome in FAILURES]:
        cases.add_earlier(case, [cases.earlier_attempt(each, flaky=False) for each in failures])
    return case
