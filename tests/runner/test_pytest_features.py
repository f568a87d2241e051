import os
import pty
import subprocess
import sys

import pytest

from support.start_modes import without_spawn

pytestmark = pytest.mark.forked_runs

MANY = """
    @pytest.mark.parametrize("number", range(30))
    def test_step(number):
        note(number)
        assert number not in (2, 5, 9)
"""


@pytest.mark.representative
@pytest.mark.parametrize(("option", "ran"), [("-x", 3), ("--maxfail=2", 6)])
def test_stopping_early(suite, option, ran):
    suite.write(test_many=MANY)
    result = suite.run("--muster-workers=1", option)
    assert result.code == 1
    assert suite.notes() == [(number,) for number in range(ran)]
    assert f"{30 - ran} not run" in result.output
    assert "not run" in result.text("test_step[29]")


def test_a_crash_counts_towards_maxfail(suite):
    suite.write(test_it="def test_crash(): os.abort()\ndef test_never(): note('ran')")
    assert suite.run("--muster-workers=1", "-x").summary == "1 failed"
    assert suite.notes() == []


@without_spawn
def test_last_failed_is_kept_across_a_stopped_run(suite, start):
    suite.write(test_many=MANY)
    suite.run(start)
    suite.run(start, "-x", "--muster-workers=1")
    suite.forget_notes()
    suite.run(start, "--lf")
    assert sorted(suite.notes()) == [(2,), (5,), (9,)]


def test_stepwise(suite):
    suite.write(test_many=MANY)
    for _ in range(2):
        assert suite.run("--muster-workers=1", "--sw").code == 2
    assert suite.notes() == [(0,), (1,), (2,), (2,)]


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("def test_it(): pass", 0),
        ("", 5),
        ("import nothing_of_the_kind", 2),
        ("def test_it(): pytest.exit('enough', returncode=7)", 7),
        ("def test_it(): raise KeyboardInterrupt", 2),
        ("def test_it(request): request.session.shouldfail = 'enough'", 1),
    ],
)
def test_exit_codes(suite, source, code):
    suite.write(test_it=source)
    assert suite.run().code == suite.pytest().code == code


def test_continuing_after_a_collection_error(suite, start):
    suite.write(test_bad="import nothing_of_the_kind", test_good="def test_good(): pass")
    result = suite.run(start, "--continue-on-collection-errors")
    assert (result.code, result.summary) == (1, "1 passed, 1 error")


def test_durations_and_suite_properties(suite, start):
    suite.write(
        test_it="""
        def test_it(record_testsuite_property):
            record_testsuite_property("build", "17")
            time.sleep(0.05)
    """
    )
    result = suite.run(start, "--durations=1")
    assert "s call     test_it.py::test_it" in result.output
    assert result.junit.find("testsuite/properties/property").attrib == {
        "name": "build",
        "value": "17",
    }


def test_with_no_workers_a_debugger_runs_in_this_process(suite):
    suite.plugins = ["xdist"]
    suite.write(conftest="note(os.getpid())", test_it="def test_it(): note(os.getpid())")
    assert suite.run("--pdb", "-n0").code == 0
    assert len(set(suite.notes())) == 1


@pytest.mark.parametrize(("group", "processes"), [("class", 2), ("file", 1)])
def test_groups_stay_together_in_order(suite, group, processes):
    suite.write(
        test_it="""
        @pytest.mark.parametrize("number", range(5))
        class TestA:
            def test_it(self, number): note(type(self).__name__, number, os.getpid())
        class TestB(TestA): pass
    """
    )
    suite.run(f"--muster-group={group}", "--muster-workers=4")
    for name in "TestA", "TestB":
        numbers, pids = zip(*suite.notes(name), strict=True)
        assert (numbers, len(set(pids))) == ((0, 1, 2, 3, 4), 1)
    assert len({pid for *_, pid in suite.notes()}) == processes


def test_xdist_group_spans_files(suite):
    tests = """
        @pytest.mark.xdist_group("db")
        def test_db(): note(__name__, os.getpid())
        def test_other(): pass
    """
    suite.write(test_a=tests, test_b=tests, test_c=tests)
    assert suite.run("--muster-workers=6", "--strict-markers").code == 0
    names, pids = zip(*suite.notes(), strict=True)
    assert (names, len(set(pids))) == (("test_a", "test_b", "test_c"), 1)


@pytest.mark.parametrize(("isolate", "processes"), [("none", 1), ("file", 2), ("test", 4)])
def test_isolation(suite, isolate, processes):
    tests = "def test_one(): note(os.getpid())\ndef test_two(): note(os.getpid())"
    suite.write(test_a=tests, test_b=tests)
    suite.run("--muster-workers=1", f"--muster-isolate={isolate}")
    assert len(set(suite.notes())) == processes


@pytest.mark.parametrize(
    ("name", "value", "accepted"),
    [
        ("workers", "0", "a whole number from 1"),
        ("workers", "two", "a whole number from 1"),
        ("timeout", "nan", "a number of seconds"),
        ("start", "vfork", "auto, fork, preload or spawn"),
        ("isolate", "module", "none, file or test"),
        ("retries", "-1", "a whole number from 0"),
        ("memory", "lots", "a size such as 8GiB"),
        ("preload", "a-b", "auto, off, or module names"),
    ],
)
def test_a_bad_value_is_a_usage_error(suite, name, value, accepted):
    typed = suite.pytest("--muster", f"--muster-{name}={value}")
    suite.ini(f"muster = true\nmuster_{name} = {value}")
    configured = suite.pytest()
    assert typed.code == configured.code == 4
    assert f"--muster-{name}={value}: expected {accepted}" in typed.output
    assert f"muster_{name}={value}: expected {accepted}" in configured.output


@pytest.mark.representative
def test_the_idle_plugin_changes_and_imports_nothing(suite):
    suite.forks = False
    suite.write(
        test_idle="""
        def test_idle():
            assert "OMP_NUM_THREADS" not in os.environ
            loaded = {name.partition(".")[0] for name in sys.modules}
            assert not loaded & {"psutil", "pynvml", "threadpoolctl", "sqlite3", "torch", "yaml"}
            assert len([name for name in sys.modules if name.startswith("pytest_muster")]) < 10
        def test_rank(rank): pass
    """
    )
    result = suite.pytest()
    assert result.verdicts == {"test_idle": "passed", "test_rank": "error"}
    assert "needs a test marked @pytest.mark.ranks(N)" in result.text("test_rank")
    assert not (suite.root / ".muster").exists()


def test_a_log_gets_plain_lines(suite):
    suite.write(test_many=MANY)
    output = suite.run("-v").output
    assert "\x1b" not in output
    assert sum(line.lstrip().startswith("PASSED [") for line in output.splitlines()) == 27
    assert "(30/30)" in output


def test_a_terminal_shows_what_is_running(suite):
    suite.write(test_it="def test_waits(): wait_for('seen')")
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", "-pmuster", "--muster"], cwd=suite.root,
        env=suite.env | {"TERM": "xterm", "NO_COLOR": ""}, stdout=terminal, stderr=terminal,
    )  # fmt: skip
    os.close(terminal)
    shown = b""
    while b"s] test_it.py::test_waits" not in shown:
        shown += os.read(screen, 4096)
    (suite.root / "seen").touch()
    while b" passed" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    process.wait()
    assert b"] 0/1" in shown
    assert shown.rindex(b"\x1b[J") > shown.rindex(b"test_waits")  # erased in the end


@without_spawn
def test_a_crash_under_exitfirst_with_tests_given_ahead(suite, start):
    suite.write(
        test_it="""
        @pytest.mark.parametrize("number", range(200))
        def test_it(number): number == 50 and os.abort()
    """
    )
    result = suite.run(start, "-x")
    assert (result.code, len(result.verdicts)) == (1, 200)


def test_stepwise_skips_no_test_that_never_ran(suite):
    suite.write(
        test_it="""
        def test_0(): time.sleep(0.3)
        def test_1(): assert False
        def test_2(): assert False
        def test_3(): pass
    """
    )
    assert suite.run("--sw").verdicts["test_1"] == "failure"


LAST_STEPS = {
    "unraisable": """
        def test_it():
            class Cycle:
                def __del__(self): raise KeyError("too late")
            import gc; gc.disable()
            cycle = Cycle(); cycle.own = cycle
    """,
    "cleanup": "def test_it(request): request.config.add_cleanup(lambda: 1 / 0)",
    "exit status": "def test_it(request): request.config.leaked = True",
}


@pytest.mark.parametrize("step", LAST_STEPS)
@pytest.mark.parametrize("mode", ["plain", "fork", "preload", "spawn"])
def test_a_workers_last_steps_can_fail_the_run(suite, mode, step):
    suite.write(
        test_it=LAST_STEPS[step],
        conftest="""
        def pytest_sessionfinish(session):
            if hasattr(session.config, "leaked"): session.exitstatus = 1
    """,
    )
    if mode == "plain":
        assert suite.pytest("-Werror").code == 1
    else:
        assert suite.run(f"--muster-start={mode}", "-Werror").code == 1


def test_a_run_inside_a_test_keeps_its_own_fixtures(suite):
    suite.write(
        inner="""
        @pytest.fixture(scope="session")
        def once(): note("built")
        def test_a(once): pass
        def test_b(once): pass
    """,
        test_outer="def test_outer(): assert pytest.main(['inner.py']) == 0",
    )
    assert suite.run().code == 0
    assert suite.notes() == [("built",)]
