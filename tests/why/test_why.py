import json
import os
import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest

VICTIM = "test_z.py::test_victim"
FILLER = "".join(f"def test_{number}(): pass\n" for number in range(8))


@pytest.fixture
def suite(suite):
    suite.env["PYTEST_PLUGINS"] = "pytest_muster.plugin"
    # The entry point's name would load the same module a second time.
    command = suite.command
    suite.command = lambda *args: [word for word in command(*args) if word != "-pmuster"]
    suite.write(state="seen = set()")
    return suite


def victim(suite, condition):
    suite.write(test_z=f"from state import seen\ndef test_victim(): assert {condition}, 'spoilt'")


def polluter(name, mark):
    return f"from state import seen\n{FILLER}def test_{name}(): seen.add({mark!r})\n"


def why(suite, *arguments, test=VICTIM, code=0):
    finished = suite.muster("why", test, "--json", "--runs=2", *arguments)
    assert finished.returncode == code, finished.stderr
    return json.loads(finished.stdout)


def test_it_names_the_polluter_and_a_command_that_fails(suite):
    suite.ini("addopts = --junitxml=kept.xml -x")
    suite.file("kept.xml", "the real run's")
    odd = "@pytest.mark.parametrize('text', ['a b::$c'])\ndef test_odd(text): seen.add(1)\n"
    suite.write(test_a=f"from state import seen\ndef test_fails(): 1 / 0\n{odd}{FILLER}")
    victim(suite, "not seen")
    finished = suite.muster("why", VICTIM, "--rootdir", ".", ".", "--muster")
    assert finished.stdout.splitlines() == [
        f"{VICTIM} passes alone, and fails (3 of 3 runs, in the order of collection) after:",
        "  test_a.py::test_odd[a b::$c]",
        "the failure: AssertionError: spoilt",
        "to reproduce:",
        f"  pytest 'test_a.py::test_odd[a b::$c]' {VICTIM} --rootdir .",
    ]
    assert (suite.root / "kept.xml").read_text() == "the real run's"
    suite.ini("")
    result = suite.pytest(*shlex.split(finished.stdout.splitlines()[-1])[1:])
    assert list(result.verdicts.values()) == ["passed", "failure"]


def test_two_tests_together_among_some_that_crash_or_hang(suite):
    trouble = """
        def test_crashes(): segfault()
        def test_exits(): pytest.exit("enough")
        @pytest.mark.timeout(0.3)
        def test_hangs():
            subprocess.Popen(["sleep", "100"], start_new_session=True)
            stuck_in_c()
    """
    suite.write(test_a=polluter("one", 1), test_b=trouble, test_c=polluter("two", 2))
    victim(suite, "len(seen) < 2")
    found = why(suite)
    assert found["after"] == ["test_a.py::test_one", "test_c.py::test_two"]
    assert (found["verdict"], found["confirmed"]) == ("polluted", True)
    assert "SIGSEGV" in found["left_out"]["test_b.py::test_crashes"]
    assert found["left_out"]["test_b.py::test_hangs"] == "it was still running after 0.3 s"
    assert len(found["left_out"]) == 3


def test_the_recorded_order_comes_first(suite):
    suite.write(test_zz=polluter("late", 1))
    victim(suite, "not seen")
    assert why(suite)["order"] == "collection, with this test last"
    suite.file("order.txt", f"test_zz.py\n{VICTIM}")
    assert suite.run("--muster-workers=1", "--muster-list=order.txt").code == 1
    assert suite.run(VICTIM).code == 0
    found = why(suite)
    assert (found["after"], found["order"]) == (["test_zz.py::test_late"], "run 1")
    assert found["confirmed"]


def test_a_shuffled_suite_with_a_conftest_file_is_forked_and_pinned(suite):
    suite.write(conftest="", test_a=polluter("one", 1))
    victim(suite, "not seen")
    found = why(suite, "-prandomly")
    assert (found["after"], found["confirmed"]) == (["test_a.py::test_one"], True)
    assert found["not_forked_because"] is None


def test_a_test_that_does_not_fail(suite):
    victim(suite, "True")
    found = why(suite, code=1)
    assert (found["verdict"], found["command"]) == ("not-reproduced", None)


def test_a_crash_alone(suite):
    suite.write(test_z="def test_victim(): segfault()", test_broken="import missing")
    found = why(suite)
    assert (found["verdict"], found["command"]) == ("alone", f"pytest {VICTIM}")
    assert "SIGSEGV" in found["message"]


def test_a_flaky_test_gets_its_rate(suite):
    victim(suite, "note() or len((ROOT / 'notes').read_text().split()) % 4")
    finished = suite.muster("why", VICTIM, "--runs=8")
    assert finished.stdout.startswith(f"{VICTIM} is flaky: it failed 2 of 8 runs (25%)\n")


def test_a_rare_failure_is_not_blamed_on_an_innocent_test(suite):
    suite.write(test_a=FILLER)
    victim(suite, "note() or len((ROOT / 'notes').read_text().split()) != 3")
    found = why(suite)
    assert (found["verdict"], found["after"], found["failures"]) == ("flaky", [], 1)


def test_a_file_whose_import_pollutes(suite):
    suite.write(test_a=FILLER, test_zz=f"from state import seen\nseen.add(1)\n{FILLER}")
    victim(suite, "not seen")
    found = why(suite)
    assert (found["verdict"], found["imported"]) == ("polluted", ["test_zz.py"])
    assert suite.pytest(*shlex.split(found["command"])[1:]).verdicts == {"test_victim": "failure"}


def test_a_change_on_disk_is_not_blamed_on_an_innocent_test(suite):
    suite.write(test_a=f"{FILLER}def test_writes(): touch('cache')")
    victim(suite, "not (ROOT / 'cache').exists()")
    found = why(suite)
    assert (found["verdict"], found["after"]) == ("outside", [])


def test_a_thread_that_the_suite_starts_exists_in_each_trial(suite):
    suite.write(
        test_z="""
        from concurrent.futures import ThreadPoolExecutor
        pool, seen = ThreadPoolExecutor(1), []
        pool.submit(print).result()

        def test_innocent(): pass
        def test_pollutes(): seen.append(1)
        def test_victim(): assert not pool.submit(len, seen).result()
        """
    )
    found = why(suite, "--runs=1")
    assert found["after"] == ["test_z.py::test_pollutes"]
    assert found["not_forked_because"] is None


def test_a_test_with_ranks_runs_in_a_gang(suite):
    suite.write(
        test_z="@pytest.mark.ranks(2, backend='env')\ndef test_victim(rank): assert not rank"
    )
    found = why(suite, "--runs=1")
    assert found["verdict"] == "alone"
    assert "rank 1" in found["message"]


def test_a_parallel_suite_gets_a_serial_command_from_any_folder(suite):
    suite.ini("addopts = -pxdist -n2 --muster\npythonpath = .")
    suite.write(test_a=polluter("one", 1))
    victim(suite, "not seen")
    suite.root = suite.file("below/empty", "").parent
    found = why(suite, "..", test=f"../{VICTIM}")
    assert found["command"] == f"pytest ../test_a.py::test_one ../{VICTIM} -n0"
    assert found["confirmed"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["test_z.py::test_vitcim"], f"did you mean {VICTIM}?"),
        (["test_broken.py::test_it"], "No module named 'missing'"),
        ([VICTIM, "--no-such-option"], "unrecognized arguments: --no-such-option"),
        ([VICTIM, "--runs=0"], "expected a whole number from 1"),
        ([VICTIM, "--history=none.db"], "there is no history at none.db"),
    ],
)
def test_a_bad_question_is_refused(suite, arguments, complaint):
    suite.write(test_broken="import missing")
    victim(suite, "True")
    finished = suite.muster("why", *arguments)
    assert (finished.returncode, finished.stdout) == (4, "")
    assert complaint in finished.stderr


def test_the_history_is_where_pytests_option_says(suite):
    suite.write(test_zz=polluter("late", 1))
    victim(suite, "not seen")
    option = "--muster-history=elsewhere.db"
    suite.file("order.txt", f"test_zz.py\n{VICTIM}")
    assert suite.run("--muster-workers=1", "--muster-list=order.txt", option).code == 1
    assert why(suite, option)["order"] == "run 1"


@pytest.mark.parametrize(
    ("option", "code"), [("--muster-history", 0), ("--history", 4), ("--no-such-option", 4)]
)
def test_passwords_are_not_shown(suite, option, code):
    victim(suite, "False")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{deaf.getsockname()[1]}/ci"
        finished = suite.muster(
            "why", VICTIM, "--runs=1", f"{option}=postgresql://ci:s3cret@{place}"
        )
    output = finished.stdout + finished.stderr
    assert finished.returncode == code
    assert place in output
    assert "s3cret" not in output


@pytest.mark.parametrize("still_forking", [False, True])
def test_an_interruption_ends_the_trial_too(suite, still_forking):
    suite.write(test_z="def test_victim(): touch('running'), time.sleep(100)")
    if still_forking:
        suite.write(
            conftest="""
            def linger(pid=os.getpid()):
                if os.getpid() == pid:
                    wait_for("sent")

            os.register_at_fork(after_in_parent=linger)
            """
        )
    suite.command = lambda *args: [Path(sys.executable).with_name("muster"), *args]
    process = suite.start("why", VICTIM)
    suite.wait_for("running")
    os.killpg(process.pid, signal.SIGINT)
    suite.file("sent", "")
    result = suite.finish(process)
    assert (result.code, result.output, suite.processes()) == (2, "", [])


@pytest.mark.parametrize(("options", "in_trials"), [([], None), (["--muster"], "false")])
def test_only_the_trials_of_a_muster_run_get_its_variables(suite, options, in_trials):
    suite.write(
        test_z="def test_victim(): note(os.environ.get('XLA_PYTHON_CLIENT_PREALLOCATE')); assert 0"
    )
    assert why(suite, "--runs=1", *options)["confirmed"]
    assert suite.notes() == [(in_trials,), (None,), (None,), (None,)]
