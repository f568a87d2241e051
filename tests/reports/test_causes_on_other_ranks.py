"""A fixture is named even if it is slow only on a rank whose reports the verdict leaves out."""

import pytest

from pytest_muster.controller.teardowns import GangTeardowns
from pytest_muster.history.location import DEFAULT
from pytest_muster.history.records import FixtureStep, Teardown
from pytest_muster.reports.breakdown import parts_of
from support.recording import stored_runs


@pytest.mark.forked_runs
def test_an_attempt_has_the_slowest_ranks_setup_and_teardown(suite):
    suite.write(
        test_it="""
        @pytest.fixture(scope="module")
        def store():
            time.sleep(0.3 * int(os.environ["RANK"]))
            yield
            time.sleep(0.3 * int(os.environ["RANK"]))

        @pytest.mark.ranks(2, backend="env")
        def test_it(store): pass
        """
    )
    assert suite.run().code == 0
    (run,) = stored_runs(suite.root / DEFAULT)
    assert parts_of(run.attempts[0]).fixtures > 0.59


def test_the_slowest_ranks_teardowns_outside_tests_are_recorded_once():
    quick, slow = (FixtureStep("store", "session", seconds, True, False) for seconds in (1, 4))
    teardowns = GangTeardowns()
    teardowns.add(0, [quick], ended=11)
    teardowns.add(1, [slow], ended=14)
    assert teardowns.take(ranks=2) == [Teardown(10, 2, slow)]
    assert teardowns.take(ranks=2) == []
