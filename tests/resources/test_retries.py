import pytest

from support.start_modes import without_spawn

pytestmark = pytest.mark.forked_runs

MIXED = """
    @pytest.fixture
    def unsteady(): assert not first_time("setup")
    def test_call(): assert not first_time("call")
    def test_setup(unsteady): pass
    def test_crash(): first_time("crash") and os.abort()
    def test_always():
        note(os.getpid())
        assert False
"""


@without_spawn
def test_junit_has_one_case_for_each_test_and_keeps_earlier_attempts(suite, start):
    suite.write(test_it=MIXED)
    result = suite.run(start, "--muster-retries=2")
    assert (result.code, result.summary) == (1, "1 failed, 3 passed")
    assert {case.get("name"): [child.tag for child in case] for case in result.cases} == {
        "test_call": ["flakyFailure"],
        "test_setup": ["flakyError"],
        "test_crash": ["flakyFailure"],
        "test_always": ["failure", "rerunFailure", "rerunFailure"],
    }
    totals = [result.junit[0].get(name) for name in ("tests", "failures", "errors")]
    assert totals == ["4", "1", "0"]
    assert "SIGABRT" in result.text("test_crash")
    assert "3 passed on retry" in result.output
    assert len(set(suite.notes())) == 3


@pytest.mark.parametrize(("flaky", "code"), [("pass", 0), ("fail", 1)])
def test_flaky_tests_decide_the_exit_code_as_asked(suite, flaky, code):
    suite.write(test_it=MIXED)
    assert (
        suite.run("--muster-retries=1", f"--muster-flaky={flaky}", "-k", "not always").code == code
    )


def test_retries_run_last_and_real_failures_stay_red(suite):
    suite.write(
        test_it="""
        @pytest.mark.parametrize("number", range(40))
        def test_crashes_in_company(number):
            if first_time(f"crashed{number}"):
                note("first")
                os.abort()
            note("retry")
        @pytest.mark.parametrize("number", range(6))
        def test_real(number): assert False
    """
    )
    result = suite.run("--muster-retries=1")
    assert (result.code, result.summary, len(result.verdicts)) == (1, "6 failed, 40 passed", 46)
    assert [note[0] for note in suite.notes()] == ["first"] * 40 + ["retry"] * 40


def test_running_out_of_ram_in_company_earns_one_retry(suite):
    suite.write(
        test_it="""
        from helpers import meet
        def test_loser():
            meet("company", 2)
            if first_time("tried"): raise RuntimeError(f"DefaultCPUAllocator: can't allocate memory: you tried to allocate {1 << 50} bytes")
        def test_hopeless():
            note("tried")
            meet("company", 2)
            __import__("numpy").empty(1 << 46)
    """
    )
    result = suite.run()
    assert result.verdicts == {"test_loser": "passed", "test_hopeless": "failure"}
    assert len(suite.notes()) == 2
    assert "contention" in result.output
