import json
import xml.etree.ElementTree as ET

import pytest

from pytest_muster.history.location import DEFAULT
from pytest_muster.history.records import Attempt
from pytest_muster.reports.junit.cases import earlier_attempt
from support.junit import children, totals
from support.recording import failed, passed, record_run, start_recorder

pytestmark = pytest.mark.forked_runs


def test_a_killed_run(suite):
    script = """
        begin([f"t.py::{name}" for name in "done sleeper again due crowded waiting".split()])
        history.record(Attempt("t.py::done", "passed"))
        history.record(Attempt("t.py::again", "failed", final=False))
        history.record(Attempt("t.py::due", "failed", final=False, message="boom"))
        history.record(Attempt("t.py::crowded", "failed", final=False, cause="contention"))
        history.flush(["t.py::sleeper", "t.py::again"])
        os.kill(os.getpid(), signal.SIGKILL)
    """
    start_recorder(suite.root / "h.db", script).communicate()
    written = suite.muster("report", "--history=h.db", "--junitxml=r.xml")
    assert (written.returncode, written.stdout.splitlines()[0]) == (0, "wrote r.xml")
    assert children(suite.root / "r.xml") == [
        "done",
        "sleeper error",
        "again error rerunFailure",
        "due failure",
        "crowded skipped rerunFailure",
        "waiting skipped",
    ]
    assert totals(suite.root / "r.xml") == (6, 1, 2, 2)
    summary = suite.muster("report", "--history=h.db").stdout
    assert "ERROR t.py::sleeper - this test was running" in summary
    assert summary.endswith("unfinished: 1 failed, 2 error, 2 not run, 1 passed\n")


def test_an_older_run_with_retries_a_prefix_and_properties(suite):
    record_run(
        suite.root / DEFAULT,
        Attempt("t.py::flaky", "error", final=False, details="bad \0 <byte> \udc80"),
        passed("t.py::flaky", number=2, properties=(("k", "v"),), output="said"),
        prefix="stage",
        properties={"muster.case": "t.py"},
    )
    record_run(suite.root / DEFAULT, failed("t.py::other"))
    result = suite.muster("report", "--run=1", "--junitxml=r.xml", "--json")
    (item,) = json.loads(result.stdout)["results"]
    assert (item["test"], item["verdict"]) == ("stage/t.py::flaky", "passed")
    assert children(suite.root / "r.xml") == ["flaky properties flakyError system-out"]
    report = ET.parse(suite.root / "r.xml")
    assert report.find(".//testcase").get("classname") == "stage.t"
    assert report.find(".//stackTrace").text == "bad #x00 <byte> #xDC80"
    assert report.find("testsuite/properties/property").get("value") == "t.py"
    assert "there is no run 9" in suite.muster("report", "--run=9").stderr
    assert "also an input" in suite.muster("report", f"--junitxml={DEFAULT}").stderr


def test_names_and_verdicts_are_those_of_pytest(suite):
    suite.file(
        "a.b/test_x.py",
        """
        import pytest

        class TestOuter:
            class TestInner:
                @pytest.mark.parametrize("p", ["x::y/z.py[0]"])
                def test_p(self, p): ...

        def test_skip(): pytest.skip()
        def test_xfail(): pytest.xfail()
        @pytest.mark.xfail
        def test_xpass(): ...
        """,
    )
    suite.pytest()
    outcomes = {
        "TestOuter::TestInner::test_p[x::y/z.py[0]]": "passed",
        "test_skip": "skipped",
        "test_xfail": "xfailed",
        "test_xpass": "xpassed",
    }
    attempts = (Attempt(f"a.b/test_x.py::{name}", outcome) for name, outcome in outcomes.items())
    record_run(suite.root / DEFAULT, *attempts)
    suite.muster("report", "--junitxml=r.xml")
    result = suite.muster("compare", "junit.xml", "r.xml")
    assert result.returncode == 0, result.stdout


def test_earlier_attempts_are_labelled_as_surefire_does():
    tags = [
        earlier_attempt(Attempt("t", outcome), flaky).tag
        for flaky in (True, False)
        for outcome in ("failed", "error")
    ]
    assert tags == ["flakyFailure", "flakyError", "rerunFailure", "rerunError"]


def test_a_run_that_was_red_without_a_failed_test_is_not_reported_green(suite):
    suite.write(test_a="def test_a(): pass", test_b="import no_such_module")
    assert suite.run("--continue-on-collection-errors").code == 1
    assert "ERROR test_b.py - collection failure" in suite.muster("report").stdout

    suite.write(
        conftest="""
        @pytest.hookimpl(wrapper=True)
        def pytest_runtestloop(session):  # as pytest-cov does when coverage is too low
            result = yield
            session.testsfailed += not hasattr(session.config, "workerinput")
            return result
        """
    )
    assert suite.run("test_a.py").code == 1
    assert "ERROR run - the run exited with 1" in suite.muster("report").stdout
