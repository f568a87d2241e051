"""Real runs record what the advice needs in order to name a cause."""

import signal

import pytest

from pytest_muster.history.location import DEFAULT
from pytest_muster.history.records import IS_SUBPROCESS
from pytest_muster.reports.advice import advise
from pytest_muster.reports.timeline import timeline_of
from support.recording import stored_runs
from support.suite import wait_until

pytestmark = pytest.mark.forked_runs


def advice_on(run):
    return advise(run, timeline_of(run))[1]


def test_fixtures_and_children_are_timed_apart_from_their_tests(suite):
    suite.write(
        test_it="""
        @pytest.fixture(scope="session")
        def inner():
            time.sleep(0.2)

        @pytest.fixture(scope="module")
        def server(request):
            request.getfixturevalue("inner")
            with subprocess.Popen(["sleep", "60"]) as process:
                yield
                time.sleep(0.6)
                process.kill()

        def test_child(server):
            subprocess.run([sys.executable, "-c", "import time; time.sleep(0.6)"])

        def test_beside_a_server(server):
            time.sleep(0.3)
        """
    )
    assert suite.run("--muster-workers=1").code == 0
    (run,) = stored_runs(suite.root / DEFAULT)
    child, other = run.attempts
    assert (child.children.cold, other.children) == (((IS_SUBPROCESS, 1),), None)
    setups = {step.name: step.seconds for step in child.fixtures}
    assert setups.get("server", 0) < setups["inner"]
    facts = {each.share.use: each.fact for each in advice_on(run)}
    assert facts["fixtures"].startswith("The module fixture server took")
    assert "1 started cold" in facts["children"]


def test_a_teardown_in_a_parked_worker_is_recorded(suite):
    suite.write(
        test_it="""
        @pytest.fixture(scope="session")
        def server():
            yield
            time.sleep(0.1)

        @pytest.fixture
        def farewell():
            yield
            touch("parked")

        def test_parks(server, farewell):
            wait_for("locked")

        @pytest.mark.needs(locks=["door"])
        @pytest.mark.parametrize("turn", range(2))
        def test_locked(turn):
            touch("locked")
            wait_for("parked")
        """
    )
    assert suite.run().code == 0
    (run,) = stored_runs(suite.root / DEFAULT)
    assert [each.step.name for each in run.teardowns if each.step.seconds > 0.09] == ["server"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_that_is_killed_names_the_test_that_hung(suite, number):
    suite.write(test_it="def test_hangs(): touch('asleep'); time.sleep(120)")
    process = suite.start("--muster")
    suite.wait_for("asleep")
    history = suite.root / DEFAULT
    assert wait_until(
        lambda: [each.phase for each in stored_runs(history)[0].unfinished] == ["call"]
    )
    process.send_signal(number)
    suite.finish(process)
    first = advice_on(stored_runs(history)[0])[0]
    assert (first.share.use, first.tests[0][0]) == ("unfinished", "test_it.py::test_hangs")


def test_a_slow_teardown_is_not_taken_for_a_long_test_in_the_next_run(suite):
    suite.write(
        test_it="""
        @pytest.fixture(scope="module")
        def server():
            note("built")
            yield
            time.sleep(0.4)

        @pytest.mark.parametrize("number", range(6))
        def test_it(server, number): pass
        """
    )
    suite.run()
    suite.forget_notes()
    assert suite.run().code == 0
    assert len(suite.notes("built")) <= 2
