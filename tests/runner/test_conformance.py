"""What must hold in every start mode."""

import itertools

import pytest

from support.start_modes import without_spawn
from support.suite import Suite
from support.time_limits import clock_starts_after

pytestmark = pytest.mark.forked_runs

OUTCOMES = '''
    import unittest, warnings

    @pytest.fixture
    def bad_setup(): raise KeyError("in setup")
    @pytest.fixture
    def bad_teardown():
        yield
        raise KeyError("in teardown")

    def doubled(x):
        """
        >>> doubled(2)
        5
        """
        return 2 * x

    def test_pass(record_property): record_property("size", 3)
    def test_raise():
        print("said", "this")
        assert [1, 2] == [1, 3]
    def test_skip(): pytest.skip("not today")
    @pytest.mark.xfail(reason="known")
    def test_xfail(): assert False
    @pytest.mark.xfail(strict=True)
    def test_strict_xpass(): pass
    def test_setup(bad_setup): pass
    def test_teardown(bad_teardown): pass
    def test_sys_exit(): sys.exit(0)
    def test_warning(): warnings.warn("careful", UserWarning)
    @pytest.mark.filterwarnings("error")
    def test_warning_as_error(): warnings.warn("careful", UserWarning)
    class Case(unittest.TestCase):
        def test_subtests(self):
            for number in range(3):
                with self.subTest(number=number):
                    self.assertNotEqual(number, 1)
        @unittest.expectedFailure
        def test_expected(self): self.fail()
    if hasattr(pytest, "Subtests"):
        def test_subtests_fixture(subtests):
            with subtests.test("inner"):
                assert False
'''
# Isolation only decides when a worker is replaced, which `spawn` makes slow and does no differently.
in_each_mode_and_isolation = pytest.mark.parametrize(
    ("start", "isolate"),
    [*itertools.product(["preload", "fork"], ["none", "file", "test"]), ("spawn", "none")],
    indirect=["start"],
)
ALL_OUTCOMES = "--doctest-modules", "test_outcomes.py", "-o", "junit_family=legacy"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """What pytest makes of OUTCOMES without the controller."""
    suite = Suite(tmp_path_factory.mktemp("plain") / "suite")
    suite.write(test_outcomes=OUTCOMES)
    result = suite.pytest(*ALL_OUTCOMES)
    assert suite.kill_survivors() == []
    return result


@pytest.mark.representative
@in_each_mode_and_isolation
def test_verdicts_are_plain_pytests(suite, start, isolate, plain):
    suite.write(test_outcomes=OUTCOMES)
    ours = suite.run(start, f"--muster-isolate={isolate}", *ALL_OUTCOMES)
    assert (ours.code, ours.summary, ours.verdicts) == (1, plain.summary, plain.verdicts)
    assert "At index 1 diff: 2 != 3" in ours.text("test_raise")
    assert "said this" in ours.output
    assert "UserWarning: careful" in ours.output
    assert ours.junit.find(".//property[@name='size']").get("value") == "3"
    totals = ("tests", "failures", "errors", "skipped")
    assert [ours.junit[0].get(name) for name in totals] == [
        plain.junit[0].get(name) for name in totals
    ]


@in_each_mode_and_isolation
def test_a_pass_needs_a_report_from_the_process(suite, start, isolate):
    suite.write(
        test_exit="""
        def test_before(): pass
        def test_exit(): os._exit(0)
        def test_after(): pass
    """
    )
    result = suite.run(start, f"--muster-isolate={isolate}")
    assert result.verdicts == {
        "test_before": "passed",
        "test_exit": "failure",
        "test_after": "passed",
    }
    assert "exited with status 0 during call" in result.text("test_exit")


@pytest.mark.representative
def test_a_crash_tells_its_phase_signal_stack_and_last_output(suite, start):
    suite.write(
        test_crash="""
        def crash():
            print("last", "words", flush=True)
            segfault()
        @pytest.fixture
        def in_setup(): crash()
        @pytest.fixture
        def in_teardown():
            yield
            crash()
        def test_setup(in_setup): pass
        def test_call(): crash()
        def test_teardown(in_teardown): pass
        @pytest.mark.xfail
        def test_xfail_is_no_excuse(): crash()
    """
    )
    result = suite.run(start)
    assert result.verdicts == {
        "test_setup": "error", "test_call": "failure", "test_teardown": "error",
        "test_xfail_is_no_excuse": "failure",
    }  # fmt: skip
    for phase in "setup", "call", "teardown":
        for evidence in f"SIGSEGV (Segmentation fault) during {phase}", "last words", "in crash":
            assert evidence in result.text(f"test_{phase}")
            assert evidence in result.output


@pytest.mark.slow
def test_a_hang_in_c_shows_its_stack_and_leaves_nothing(suite, start):
    suite.write(
        conftest=clock_starts_after("test_hang", "stuck"),
        test_hang="""
        import psutil
        SLEEPER = "import os, time; print(os.getpid(), flush=True); time.sleep(120)"
        DETACHER = f"import os; os.fork() and os._exit(0); os.setsid(); {SLEEPER}"

        @pytest.fixture
        def children():
            started = [
                subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
                for code in (SLEEPER, DETACHER)
            ]
            (ROOT / "pids").write_bytes(b" ".join(child.stdout.readline() for child in started))

        def stuck_in_c():
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            touch("stuck")
            ctypes.PyDLL(None).sleep(120)

        @pytest.mark.timeout(0.3, func_only=True)
        def test_hang(children): stuck_in_c()

        def test_next():
            pids = list(map(int, (ROOT / "pids").read_text().split()))
            assert len(pids) == 2
            assert not any(map(psutil.pid_exists, pids))
    """,
    )
    result = suite.run(start, "--muster-workers=1")
    assert result.verdicts == {"test_hang": "failure", "test_next": "passed"}
    assert "Timeout: still running after 0.3 s" in result.text("test_hang")
    assert "in stuck_in_c" in result.text("test_hang")


STICKY = """
    state = {"broken": False}

    @pytest.fixture(autouse=True)
    def cleanup():
        yield
        if state["broken"]: raise RuntimeError("CUDA error: device-side assert triggered")

    @pytest.mark.parametrize("number", range(20))
    def test_gpu(number):
        note(number, os.getpid())
        assert not state["broken"]
        if number == 3:
            state["broken"] = True
            try:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            except RuntimeError as error:
                raise ValueError("wrapped") from error
"""


@pytest.mark.representative
@without_spawn
def test_a_sticky_error_fails_one_test_and_retires_its_process(suite, start):
    suite.write(test_sticky=STICKY)
    result = suite.run(start, "--muster-workers=1")
    assert result.summary == "1 failed, 19 passed"
    assert result.verdicts["test_gpu[3]"] == "failure"
    pids = dict(suite.notes())
    assert pids[0] == pids[3] != pids[4] == pids[19]


def test_wide_fixtures_are_built_once_in_a_process(suite, start):
    tests = """
        @pytest.fixture(scope="module")
        def module():
            note("module", os.getpid(), __name__)
        @pytest.mark.parametrize("number", range(150))
        def test_many(session, module, number): pass
    """
    suite.write(
        test_a=tests,
        test_b=tests,
        conftest="""
        @pytest.fixture(scope="session")
        def session():
            note("session", os.getpid())
            yield
            note("ended", os.getpid())
    """,
    )
    assert suite.run(start).summary == "300 passed"
    sessions = suite.notes("session")
    assert len(set(sessions)) == len(sessions) <= 2
    assert sorted(suite.notes("ended")) == sorted(sessions)


def test_each_worker_has_an_identity_and_a_folder(suite, start):
    suite.write(
        test_identity="""
        @pytest.mark.parametrize("own, other", ["ab", "ba"])
        def test_side_by_side(own, other, worker_id, testrun_uid, tmp_path_factory, request):
            touch(own)
            wait_for(other)
            assert os.environ["PYTEST_XDIST_WORKER"] == worker_id
            assert os.environ["PYTEST_XDIST_WORKER_COUNT"] == "2"
            assert request.config.workerinput["testrunuid"] == testrun_uid
            base = tmp_path_factory.getbasetemp()
            note(worker_id, testrun_uid, base.name, str(base.parent))
    """
    )
    assert suite.run(start).code == 0
    first, second = sorted(suite.notes())
    assert (first[0], second[0]) == ("gw0", "gw1")
    assert (first[2], second[2]) == ("popen-gw0", "popen-gw1")
    assert (first[1], first[3]) == (second[1], second[3])


def test_ids_that_differ_between_processes_still_run_once_each(suite, start):
    suite.write(
        test_ids="""
        @pytest.mark.parametrize("pair", {(letter, 1) for letter in "abcdefgh"})
        def test_set_order(pair): note("pair", pair[0])
        @pytest.mark.parametrize("number", [0, 1], ids=lambda _: os.urandom(4).hex())
        def test_random_id(number): note("number", number)
    """
    )
    assert suite.run(start).summary == "10 passed"
    assert sorted(suite.notes("pair")) == [(letter,) for letter in "abcdefgh"]
    assert sorted(suite.notes("number")) == [(0,), (1,)]


@without_spawn
def test_a_hard_exit_leaves_the_rest_of_its_file_to_run_once_in_order(suite, start):
    suite.write(
        test_file="""
        @pytest.mark.parametrize("number", range(8))
        def test_step(number):
            note(number)
            if number == 3: os._exit(7)
    """
    )
    assert suite.run(start, "--muster-group=file").summary == "1 failed, 7 passed"
    assert suite.notes() == [(number,) for number in range(8)]


@pytest.mark.parametrize(
    "trouble",
    ["import atexit; atexit.register(os._exit, 5)", "request.config.dies_at_the_end = True"],
)
def test_a_worker_that_dies_at_shutdown_fails_the_run(suite, start, trouble):
    suite.write(
        test_one=f"def test_one(request): {trouble}",
        conftest="""
        def pytest_sessionfinish(session):
            if hasattr(session.config, "dies_at_the_end"): os._exit(5)
    """,
    )
    result = suite.run(start)
    assert (result.code, result.summary) == (1, "1 passed, 1 error")
    assert "exited with status 5 at shutdown, after test_one.py::test_one" in result.output
    assert sorted(result.verdicts.values()) == ["error", "passed"]


def test_output_is_shown_without_capture(suite, start):
    suite.write(
        test_loud="""
        print("at", "import")
        def test_loud(): print("while", "testing")
    """
    )
    output = suite.run(start, "-s").output
    assert (output.count("at import"), output.count("while testing")) == (1, 1)


def test_a_logger_made_at_import_is_captured(suite, start):
    suite.write(
        test_log="""
        import logging
        logger = logging.Logger("own")
        logger.addHandler(logging.StreamHandler())
        def test_log(capfd):
            with capfd.disabled(): pass
        def test_fails():
            logger.error("from the %s", "logger")
            assert False
    """
    )
    output = suite.run(start).output
    assert "Captured stderr call" in output
    assert output.count("from the logger") == 1
