"""Warm children cause no failure, clear none, and say how they started."""

import json
import re

import pytest

# Each real import of the library leaves a note, and a warm child shows by its name at that time.
LIBRARY = """
import json, os
with open(os.path.join(os.environ["BOARD"], "notes"), "a") as notes:
    print(json.dumps(["imported", __name__]), file=notes)
IS_WARM = open("/proc/self/comm").read() == "muster-template\\n"
"""
SPAWN = """
    import multiprocessing
    def run(target, count=1, method="spawn"):
        children = [multiprocessing.get_context(method).Process(target=target) for _ in range(count)]
        for child in children: child.start()
        for child in children: child.join()
        assert [child.exitcode for child in children] == [0] * count
"""


@pytest.fixture(autouse=True)
def libraries(suite):
    suite.install(heavy=LIBRARY, other=LIBRARY)
    suite.env["BOARD"] = str(suite.root)


def write(suite, tests, imports="import heavy"):
    suite.write(test_it=f"    {imports}\n{SPAWN}{tests}")


def run(suite, *arguments):
    suite.forget_notes()
    return suite.run("--muster-workers=1", *arguments)


@pytest.mark.representative
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_children_start_warm_unless_their_test_opts_out(suite, method):
    write(
        suite,
        f"""
    def tell(): note("warm", heavy.IS_WARM)
    @pytest.mark.parametrize("number", range(3))
    def test_it(number): run(tell, 2, "{method}")
    @pytest.mark.needs(cold=True)
    def test_cold(): run(tell, 2, "{method}")
    def test_after(): run(tell, 2, "{method}")
    """,
    )
    run(suite)
    result = run(suite)
    assert result.summary == "5 passed"
    assert [warm for (warm,) in suite.notes("warm")] == [True] * 6 + [False] * 2 + [True] * 2
    assert "8 child processes started warm" in result.output
    assert "started cold, because needs(cold=True) asks for that" in result.output


@pytest.mark.parametrize(("mode", "warm"), [("multiprocessing", False), ("all", True)])
def test_subprocesses_and_a_launchers_ranks_are_warm_only_on_request(suite, mode, warm):
    suite.write(
        rank="import heavy; note('warm', heavy.IS_WARM, hash('a')); sys.exit(int(sys.argv[1]))",
        test_it="""
        def test_it():
            assert subprocess.run([sys.executable, "torchrun"]).returncode == 3
    """,
    )
    suite.file(
        "torchrun",
        """
        import subprocess, sys
        ranks = [subprocess.Popen([sys.executable, "rank.py", code]) for code in "03"]
        while ranks[0].poll() is None: pass
        sys.exit(ranks[0].returncode + ranks[1].wait())
    """,
    )
    assert run(suite, f"--muster-warm-children={mode}").summary == "1 passed"
    kinds, hashes = zip(*suite.notes("warm"), strict=True)
    assert (kinds, len(set(hashes))) == ((warm, warm), 2)


def test_a_failure_that_they_cause_is_cleared_and_remembered(suite):
    write(
        suite,
        "    def check(): note('try'); assert not heavy.IS_WARM\n    def test_it(): run(check)",
    )
    result = run(suite, "--muster-flaky=fail")
    assert (result.code, len(suite.notes("try"))) == (0, 3)
    assert "1 failed only with warm children" in result.output
    assert result.junit.find(".//rerunFailure").get("type") == "muster.warm-children"
    assert json.loads(suite.muster("history", "flakiest", "--json").stdout)["flakiest"] == []
    result = run(suite)
    assert (result.code, len(suite.notes("try"))) == (0, 1)
    assert "because their test has failed with warm ones" in result.output


def test_a_real_failure_is_checked_once(suite):
    write(suite, "    def check(): note('try'); assert False\n    def test_it(): run(check)")
    for tries in 2, 1:
        assert (run(suite).summary, len(suite.notes("try"))) == ("1 failed", tries)


@pytest.mark.parametrize(("retries", "verdict", "tries"), [(0, "failure", 3), (1, "passed", 2)])
def test_a_cold_pass_clears_no_flaky_failure(suite, retries, verdict, tries):
    write(
        suite,
        "    def check(): note('try'); assert not first_time('x')\n    def test_it(): run(check)",
    )
    result = run(suite, f"--muster-retries={retries}")
    assert (result.verdicts, len(suite.notes("try"))) == ({"test_it": verdict}, tries)
    assert ("1 passed on retry" in result.output) == bool(retries)


def test_a_library_that_a_child_never_imports_cannot_make_it_pass(suite):
    suite.install(patcher="import builtins; builtins.PATCHED = True")
    write(
        suite,
        """
    def patch(): import patcher
    def rely(): PATCHED
    def test_imports(): run(patch)
    def test_forgets_to(): run(rely)
    def test_only_one_does(): run(patch), run(rely)
    """,
    )
    for _ in range(2):
        assert run(suite, "-k", "not one").summary == "1 failed, 1 passed, 1 deselected"
        assert run(suite, "-k", "one").summary == "1 failed, 2 deselected"


def test_a_library_may_keep_a_copy_of_a_stream_or_follow_forks(suite):
    source = """
import os
STDERR, PIDS = os.dup(2), [os.getpid()]
os.register_at_fork(after_in_child=lambda: PIDS.append(os.getpid()))
"""
    suite.install(heavy=LIBRARY + source)
    write(
        suite,
        """
    def tell(): os.write(heavy.STDERR, f"{heavy.IS_WARM} {heavy.PIDS[-1] == os.getpid()}".encode())
    def test_it(capfd):
        run(tell)
        note("said", capfd.readouterr().err)
    """,
    )
    assert (run(suite).summary, suite.notes("said")) == ("1 passed", [("True True",)])


def test_a_hang_and_a_crash_show_each_childs_stack_and_output(suite):
    write(
        suite,
        """
    def wait_here():
        print("before the wait", flush=True)
        touch("waiting")
        heavy.IS_WARM and time.sleep(99)
        sys.exit(1)
    def test_crashes(): run(segfault_here, 2)
    def segfault_here(): segfault()
    @pytest.mark.timeout(4)
    def test_hangs(): run(wait_here, 2)
    """,
    )
    result = run(suite, "-o", "junit_logging=all")
    assert result.verdicts == {"test_crashes": "failure", "test_hangs": "failure"}
    hang, crash = (result.text(name) for name in ("test_hangs", "test_crashes"))
    assert (hang.count("--- child process") >= 2, "in wait_here" in hang) == (True, True)
    assert "before the wait" in hang
    assert re.search(r"^child process \d+ was at test_it.py:\d+$", result.output, re.MULTILINE)
    assert "Segmentation fault" in crash
    assert "in segfault_here" in crash


def test_the_doctor_and_the_summary_name_a_library_that_cannot_be_warm(suite):
    suite.install(
        threaded="import threading, time\nthreading.Thread(target=time.sleep, args=[99], daemon=True).start()"
    )
    write(
        suite,
        "    def tell(): note('warm', heavy.IS_WARM)\n    def test_it(): run(tell)",
        imports="import heavy, threaded",
    )
    line = "each child imports threaded for itself, because importing it starts a thread"
    doctor = suite.muster("doctor", "-pmuster").stdout
    assert "children: multiprocessing's processes start warm, with heavy" in doctor
    assert line in doctor
    assert line in run(suite).output
    assert suite.notes("warm") == [(True,)]


def test_a_cold_skip_clears_no_failure(suite):
    write(
        suite,
        """
    def check(): note('try')
    def test_it():
        run(check)
        if not first_time("warm") and first_time("cold"): pytest.skip("the server is busy")
        assert False
    """,
    )
    result = run(suite)
    assert (result.summary, len(suite.notes("try"))) == ("1 failed", 2)


def test_a_pool_that_an_earlier_test_started_warm_fails_no_run(suite):
    write(
        suite,
        """
    def is_warm(): return heavy.IS_WARM
    @pytest.fixture(scope="module")
    def pool():
        with multiprocessing.get_context("spawn").Pool(1, is_warm) as pool: yield pool
    def test_first(pool): pool.apply(is_warm)
    def test_second(pool): assert not pool.apply(is_warm)
    """,
    )
    for _ in range(2):
        assert run(suite, "--muster-group=file").summary == "2 passed"


def test_a_child_that_lives_on_does_not_excuse_those_that_have_ended(suite):
    suite.install(patcher="import builtins; builtins.PATCHED = True")
    write(
        suite,
        """
    def patch(): import patcher
    def rely(): PATCHED
    @pytest.fixture(scope="module")
    def pool():
        with multiprocessing.get_context("spawn").Pool(1) as pool: yield pool
    def test_imports(): run(patch)
    def test_forgets_to(pool): run(rely)
    def test_last(pool): pass
    """,
    )
    assert run(suite).summary == "1 failed, 2 passed"


def test_a_void_attempt_loses_no_failure_in_a_shared_teardown(suite):
    suite.install(reader="import os; VALUE = os.environ.get('CHOICE')")
    write(
        suite,
        """
    def choose():
        os.environ["CHOICE"] = os.environ["WANTED"] + "!"
        import reader
    @pytest.fixture(scope="module")
    def users():
        yield (users := [])
        assert len(users) < 2
    @pytest.mark.parametrize("wanted", "ab")
    def test_it(users, wanted, monkeypatch):
        monkeypatch.setenv("WANTED", wanted)
        run(choose), users.append(wanted)
    """,
    )
    assert run(suite).summary == "2 passed, 1 error"


def test_a_test_keeps_its_group_when_its_children_import_less_than_its_files(suite):
    write(
        suite,
        """
    pytestmark, DONE = pytest.mark.xdist_group("steps"), []
    def use(): pass
    def test_first(): run(use), DONE.append(1)
    def test_second():
        run(os.getpid)
        assert DONE
    """,
    )
    assert run(suite).summary == "2 passed"


def test_a_wide_fixtures_pool_gets_no_library_of_other_children(suite):
    suite.install(patcher="import builtins; builtins.PATCHED = True")
    write(
        suite,
        """
    def patch(): import patcher
    def rely(): PATCHED
    @pytest.fixture(scope="module")
    def pool():
        with multiprocessing.get_context("spawn").Pool(1) as pool: yield pool
    def test_imports():
        with multiprocessing.get_context("spawn").Pool(1) as own: own.apply(patch)
    def test_forgets_to(pool): pool.apply(rely)
    def test_last(pool): pass
    """,
    )
    assert run(suite).summary == "1 failed, 2 passed"


def test_they_cannot_satisfy_a_strict_xfail(suite):
    write(
        suite,
        """
    def check(): assert not heavy.IS_WARM
    @pytest.mark.xfail(strict=True)
    def test_it(): run(check)
    """,
    )
    assert run(suite).summary == "1 failed"


@pytest.mark.parametrize(
    ("scan", "imports"),
    [
        ("OWN = {n: v for n, v in os.environ.items() if n.startswith('HEAVY_')}", 1),
        ("TEST = dict(os.environ.items())['PYTEST_CURRENT_TEST']", 3),
        ("TEST, = [v.split()[0] for n, v in os.environ.items() if 'CURRENT_TEST' in n]", 3),
    ],
)
def test_a_library_that_scans_the_variables_depends_only_on_those_it_takes(suite, scan, imports):
    suite.install(heavy=LIBRARY + scan)
    source = (
        "import os, heavy; assert getattr(heavy, 'TEST', '') in os.getenv('PYTEST_CURRENT_TEST')"
    )
    suite.write(
        test_it=f"""
        @pytest.mark.parametrize("number", range(3))
        def test_it(number): subprocess.run([sys.executable, "-c", {source!r}], check=True)
    """
    )
    suite.env["PYTHONHASHSEED"] = "1"  # One template then serves all, and no spare one loads.
    suite.env["PYTHONDONTWRITEBYTECODE"] = "1"  # A new __pycache__ would look like an install.
    result = run(suite, "--muster-warm-children=all")
    assert (result.summary, len(suite.notes("imported"))) == ("3 passed", imports)


@pytest.mark.parametrize(
    ("check", "verdict"),
    [("assert not first_time('x')", "failure"), ("assert levels.LEVEL == '2'", "passed")],
)
def test_a_failure_beside_a_stale_library_is_cleared_only_if_that_caused_it(suite, check, verdict):
    suite.install(levels="import os; LEVEL = os.environ.get('LEVEL')")
    write(
        suite,
        f"""
    def teach(): import levels
    def check():
        os.environ["LEVEL"] = "2"
        import levels
        {check}
    def test_teach(): run(teach)
    def test_it(): run(check)
    """,
    )
    assert run(suite, "--muster-flaky=fail").verdicts == {
        "test_teach": "passed",
        "test_it": verdict,
    }
