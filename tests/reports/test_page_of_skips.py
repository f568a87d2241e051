"""What the page shows of results that are neither passes nor failures."""

import pytest

from pytest_muster.history.records import Attempt
from pytest_muster.history.store import bounds
from pytest_muster.reports.page import content as page_content
from support.page import content
from support.recording import made_up_run, ran

pytestmark = pytest.mark.forked_runs


def sections(page):
    texts, attempts = page["texts"], page["attempts"]
    return {
        page["tests"]["name"][test].rpartition("::")[2]: {
            texts[title]: texts[text] for title, text in (rest or {}).get("sections", ())
        }
        for test, rest in zip(attempts["test"], attempts["rest"], strict=True)
    }


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_tracebacks_of_expected_failures_and_skipped_subtests(suite):
    suite.write(
        test_it="""
        @pytest.mark.xfail(reason="known")
        def test_xfails(): raise ValueError("too big")
        @pytest.mark.xfail(run=False)
        def test_is_not_run(): pass
        @pytest.mark.parametrize("passes", [True, False])
        def test_parts(subtests, passes):
            with subtests.test("fp8"): pytest.skip("no such GPU")
            with subtests.test("large"): pytest.xfail("known")
            with subtests.test("fine"): pass
            assert passes
        """
    )
    suite.run("--muster-workers=1", "--muster-html=page.html")
    shown = sections(content(suite.root / "page.html"))
    assert "E   ValueError: too big" in shown["test_xfails"][""]
    assert shown["test_is_not_run"] == {}
    listed = "[fp8]: skipped (no such GPU)\n[large]: xfailed (known)"
    assert shown["test_parts[True]"] == {"skipped subtests": listed}
    assert shown["test_parts[False]"]["skipped subtests"] == listed
    assert "assert passes" in shown["test_parts[False]"][""]


def test_expected_failures_leave_the_pages_room_to_real_ones(monkeypatch):
    monkeypatch.setattr(page_content, "MOST_TEXT", 5)
    expected = ran("a", 0, 1, outcome="xfailed", details="an expected error")
    real = ran("b", 1, 1, outcome="failed", details="a real error")
    page = page_content.content_of(made_up_run([expected, real]), [])
    assert sections(page) == {"a": {}, "b": {"": "a real error"}}


@pytest.mark.parametrize(("outcome", "is_whole"), [("xfailed", False), ("failed", True)])
def test_expected_failures_leave_the_historys_room_to_real_ones(outcome, is_whole):
    attempt = Attempt("a", outcome, details="x" * bounds.LONG_TEXT)
    assert bounds.shortened(attempt, 0) == attempt
    assert (bounds.shortened(attempt, bounds.TEXT_FOR_ANY_RESULT) == attempt) == is_whole
