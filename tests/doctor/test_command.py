import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.simulated_gpu import Card, Machine

TEST = "def test_it(): note('ran')"


def doctor(suite, *args):
    result = suite.muster("doctor", "--json", "-pmuster", *args)
    return result.returncode, json.loads(result.stdout)


def files(suite):
    found = (path for path in suite.root.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in found if "cache" not in path.parent.name}


def test_nothing_runs_and_nothing_is_written(suite):
    suite.plugins = ["syrupy"]
    suite.install(library="")
    suite.write(
        test_it="""
        import library
        os.getenv("PYTEST_XDIST_WORKER")
        @pytest.fixture(autouse=True)
        def fixture(): note("set up")
        def test_it(snapshot): assert snapshot == 1
        @pytest.mark.ranks(2, backend="env")
        def test_ranked(): note("ran")
    """
    )
    suite.pytest("--snapshot-update", "-k", "not ranked", "-pno:cacheprovider")
    before = files(suite)
    assert any(path.suffix == ".ambr" for path in before)
    writing = ["--junitxml=junit.xml", "--muster-html=page.html", "--snapshot-update", "-Werror"]
    for extra in [], ["--setup-only"]:
        code, found = doctor(suite, "-psyrupy", "-pno:cacheprovider", *writing, *extra)
        assert (code, found["collection"]["tests"]) == (0, 2)
    assert files(suite) == before
    assert list(suite.root.parent.glob("muster-*")) == []


def test_the_machine_is_seen_as_the_suite_leaves_it(suite, tmp_path):
    cards = ["10GiB", Card("40GiB", "Big", others="8GiB")]
    suite.env = Machine(tmp_path, cards).environ(suite.env) | {"MUSTER_CPUS": "1"}
    suite.write(
        test_it=TEST,
        conftest="""
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        def pytest_muster_backends(): return {"mine": print}
    """,
    )
    text = suite.muster("doctor", "-pmuster", "--muster-workers=3", "--muster-memory=2GiB").stdout
    first, gpu, backends, *_ = text.splitlines()
    assert first.startswith("machine: 1 core for 3 slots; ")
    assert first.endswith(", 2 GiB to use")
    assert gpu == "  GPU 1: Big, 32 GiB free of 40 GiB"
    assert backends.endswith("env, mine")


def test_time_goes_to_the_file_and_the_import_that_took_it(suite):
    # The suite moves the clock on, so that no figure depends on the machine's speed.
    suite.install(outer="import heavy", heavy="import builtins; builtins.spend(300)")
    suite.write(
        conftest="""
        import builtins
        from pytest_muster.tools.doctor import stopwatch
        from pytest_muster.tools.import_cost import probe
        spent = []
        builtins.spend = spent.append
        stopwatch.monotonic = lambda: time.monotonic() + sum(spent)
        probe._clock = lambda: time.perf_counter() + sum(spent)
        spend(100)
    """,
        test_a=f"import outer\n{TEST}",
        test_b="import outer\nspend(200)",
    )
    collection = doctor(suite)[1]["collection"]
    parts = [(part["name"], part["seconds"] // 100) for part in collection["parts"]]
    assert parts[:3] == [("test_a.py", 3), ("test_b.py", 2), ("conftest.py", 1)]
    assert collection["seconds"] // 100 == 6
    assert [each["chain"] for each in collection["imports"]] == [["test_a.py", "outer", "heavy"]]


def test_a_broken_driver_and_broken_files_leave_the_rest_of_the_account(suite, tmp_path):
    machine = Machine(tmp_path)
    machine.break_driver()
    suite.env = machine.environ(suite.env)
    suite.write(test_good=TEST, test_bad="import absent_module")
    result = suite.muster("doctor", "-pmuster")
    assert result.returncode == suite.run().code == 2
    assert "workers start by preload" in result.stdout
    assert "test_bad.py cannot be collected\n  ModuleNotFoundError: No module" in result.stdout
    assert "problem: the GPU driver does not work: the NVIDIA driver could not" in result.stdout
    assert doctor(suite, "test_good.py")[0] == suite.run("test_good.py").code == 4


def test_a_missing_mpiexec_is_a_problem_only_for_tests_that_need_it(suite):
    suite.install(mpi4py="")
    suite.env["PATH"] = ""
    suite.write(
        conftest="import sysconfig; sysconfig.get_path = lambda name: str(ROOT)",
        test_it=f"""
        {TEST}
        @pytest.mark.ranks(2, 3, backend="mpi")
        def test_mpi(): pass
        @pytest.mark.needs(gpu=1)
        def test_misspelt(): pass
    """,
    )
    code, found = doctor(suite)
    missing = "the mpi back end needs mpiexec; run: pip install mpich"
    assert (code, found["machine"]["backends"]["mpi"]) == (1, missing)
    assert found["backends_used"] == ["mpi"]
    mpi, misspelt = found["problems"]
    assert mpi["message"] == "test_it.py::test_mpi[2] and 1 more cannot run"
    assert mpi["details"] == [missing]
    assert "needs() has no argument 'gpu'" in misspelt["details"][0]
    assert doctor(suite, "test_it.py::test_it")[0] == 0


@pytest.mark.parametrize(
    ("modules", "args", "code", "words"),
    [
        ({}, [], 5, "no tests are selected"),
        ({}, ["absent.py"], 4, "not found: absent.py"),
        ({}, ["--muster-start=soon"], 4, "expected auto, fork"),
        ({}, ["--mistake=postgresql://me:secret@db/x", "--token", "secret"], 4, "unrecognized"),
        ({}, ["--muster-html=kit.py"], 4, "this is Python's"),
        ({"conftest": "1 / 0"}, [], 4, "ZeroDivisionError"),
        ({"conftest": "segfault()"}, [], 3, 'conftest.py\\", line 3'),
        ({"test_it": "segfault()"}, [], 3, "killed by SIGSEGV"),
        ({"test_it": "sys.exit(0)"}, [], 3, "SystemExit: 0"),
        ({"test_it": "os._exit(0)"}, [], 3, "exited with status 0"),
    ],
)
def test_a_suite_that_does_not_load(suite, modules, args, code, words):
    suite.write(**modules)
    status, found = doctor(suite, *args)
    assert (status, found["machine"]["cores"] > 0) == (code, True)
    assert words in json.dumps(found["problems"])
    assert "secret" not in json.dumps(found)


def test_with_n0_there_are_no_workers(suite):
    suite.write(test_it=TEST)
    answer = suite.muster("doctor", "-pmuster", "-pxdist", "-n0")
    assert "tests run in the pytest process" in answer.stdout


def test_a_cluster_is_not_taken_for_this_machine(suite):
    suite.write(test_it=TEST)
    text = suite.muster("doctor", "-pmuster", "--muster-ray=auto").stdout
    assert "workers start by preload\n  on a Ray cluster, which was not contacted" in text


def test_a_signal_ends_a_suite_that_hangs_and_all_that_it_started(suite):
    suite.write(
        test_it="""
        subprocess.Popen(["sleep", "120"], start_new_session=True)
        touch("loading")
        stuck_in_c()
    """
    )
    command = [Path(sys.executable).with_name("muster"), "doctor", "-pmuster"]
    with subprocess.Popen(command, cwd=suite.root, env=suite.env) as process:
        suite.wait_for("loading")
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 2
    assert suite.processes() == []


def test_ctrl_c_says_where_a_suite_hangs(suite):
    suite.write(test_it="touch('loading'); time.sleep(120)")
    command = [Path(sys.executable).with_name("muster"), "doctor", "-pmuster"]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=suite.root, env=suite.env, **options) as process:
        suite.wait_for("loading")
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 2
    assert said.endswith('test_it.py", line 3 in <module>\n')


def test_a_module_that_cannot_be_preloaded_is_a_problem(suite):
    suite.write(test_it=TEST)
    code, found = doctor(suite, "--muster-preload=absent")
    assert code == 4
    assert "there is no module named 'absent'" in json.dumps(found["problems"])
