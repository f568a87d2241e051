"""What is kept of a test whose teardown fails under `xfail`."""

import pytest

from pytest_muster.controller.verdict import Verdict, attempt_of
from pytest_muster.history.records import split_sections


def report(when, error=None):
    outcome, extra = ("skipped", {"wasxfail": "known"}) if error else ("passed", {})
    return pytest.TestReport("test", ("", 0, "test"), {}, outcome, error, when, **extra)


@pytest.mark.parametrize("expected", ["too big", None])
def test_an_excused_teardown_does_not_replace_the_expected_failure(expected):
    reports = [report("setup"), report("call", expected), report("teardown", "still open")]
    sections = dict(split_sections(attempt_of("test", Verdict(reports), None).details))
    assert (sections.get(""), sections["failure of teardown"]) == (expected, "still open")
