import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.suite import wait_until


def test_no_file_holds_the_environment_or_the_arguments(suite, start):
    suite.env["SERVICE_KEY"] = "hush-variable"
    suite.write(
        conftest="def pytest_addoption(parser): parser.addoption('--key')",
        test_it="""
        def test_search():
            import pathlib
            run_folder = pathlib.Path(os.environ["MUSTER_FOLDER"]).parent
            files = [path for path in run_folder.rglob("*") if path.is_file()]
            assert files and not [path for path in files if b"hush-" in path.read_bytes()]
        """,
    )
    assert suite.run_in_workers(start, "--key=hush-argument").code == 0


@pytest.mark.forked_runs
def test_tests_pass_after_one_has_emptied_the_temporary_folder(suite, start):
    (temporary := suite.root.parent / "temporary").mkdir()
    suite.env["TMPDIR"] = str(temporary)
    suite.write(
        test_it="""
        import shutil
        def test_sweep():
            for entry in os.scandir(os.environ["TMPDIR"]):
                shutil.rmtree(entry)
        def test_same_worker(tmp_path): (tmp_path / "file").touch()
        def test_crash(): os._exit(3)
        def test_next_worker(tmp_path): (tmp_path / "file").touch()
        """
    )
    result = suite.run_in_workers(start, "--muster-workers=1")
    assert list(result.verdicts.values()) == ["passed", "passed", "failure", "passed"]
    assert not list(temporary.glob("muster-*"))


@pytest.mark.forked_runs
def test_fewer_workers_start_when_few_files_may_be_open(suite):
    suite.write(
        conftest="import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (56, 56))",
        test_it="@pytest.mark.parametrize('n', range(24))\ndef test_it(n): time.sleep(0.05)",
    )
    result = suite.run_in_workers("--muster-workers=24")
    assert list(result.verdicts.values()) == ["passed"] * 24


@pytest.mark.parametrize("tool", ["pytest-cov", "coverage run"])
def test_a_killed_worker_keeps_the_coverage_of_its_earlier_tests(suite, tool):
    suite.file("measured.py", "def first():\n    return 1\ndef second():\n    return 2\n")
    suite.write(
        test_it="""
        import measured
        def test_first(): measured.first()
        def test_second(): measured.second()
        def test_killed(): os.kill(os.getpid(), 9)
        """
    )
    arguments = ["--muster", "--muster-workers=1"]
    coverage = [sys.executable, "-m", "coverage"]
    if tool == "pytest-cov":
        command = suite.command("-ppytest_cov", "--cov=measured", *arguments)
    else:
        command = [
            *coverage,
            "run",
            "--branch",
            "--source=measured",
            *suite.command(*arguments)[1:],
        ]
    assert subprocess.run(command, cwd=suite.root, env=suite.env).returncode == 1
    subprocess.run([*coverage, "json"], cwd=suite.root, env=suite.env, check=True)
    report = json.loads((suite.root / "coverage.json").read_text())
    assert report["files"]["measured.py"]["missing_lines"] == []


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Popen has no process_group")
@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
@pytest.mark.parametrize("is_job", [False, True], ids=["pytest", "muster run"])
def test_ctrl_z_stops_the_tests_and_their_clocks(suite, ending, is_job):
    suite.write(
        test_it="""
        from pytest_muster.util.clock import monotonic
        def test_it():
            began = monotonic(), time.monotonic()
            child = subprocess.Popen(["sleep", "120"], start_new_session=True)
            note(os.getpid(), child.pid)
            touch("running")
            wait_for("continued")
            assert (time.monotonic() - began[1]) - (monotonic() - began[0]) > 0.4
        """
    )
    # The kernel drops SIGTSTP for a group that has no parent in its session.
    job = [Path(sys.executable).with_name("muster"), "run"]
    command = job if is_job else suite.command("--muster")
    process = subprocess.Popen(command, cwd=suite.root, env=suite.env, process_group=0)
    suite.wait_for("running")
    processes = [psutil.Process(pid) for pid in (process.pid, *suite.notes()[0])]
    os.killpg(process.pid, signal.SIGTSTP)
    assert wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes))
    time.sleep(0.5)
    (suite.root / "continued").touch()
    os.killpg(process.pid, ending)
    assert process.wait(60) == (0 if ending == signal.SIGCONT else -ending)


@pytest.mark.parametrize(
    ("library", "patch"),
    [("gevent", "from gevent import monkey; monkey.patch_all()"),
     ("eventlet", "import eventlet; eventlet.monkey_patch()")],
    ids=["gevent", "eventlet"],
)  # fmt: skip
def test_green_threads_change_no_verdict(suite, start, library, patch):
    if subprocess.run([sys.executable, "-c", f"import {library}"], env=suite.env).returncode:
        pytest.skip(f"{library} is not installed")
    suite.file("conftest.py", patch)
    suite.write(
        test_it="""
        def test_passes(): time.sleep(0.01)
        @pytest.fixture
        def resource():
            yield
            time.sleep(0.01)
            note("torn down")
        @pytest.mark.timeout(0.5)
        def test_hangs(resource): time.sleep(120)
        def test_crashes(): os._exit(3)
        def test_passes_too(): subprocess.run(["true"], check=True)
        """
    )
    result = suite.run_in_workers(start, "--muster-workers=1")
    assert list(result.verdicts.values()) == ["passed", "failure", "failure", "passed"]
    assert (result.code, suite.notes()) == (1, [("torn down",)])
    assert "killed" not in result.output


def test_a_signal_inside_pytest_itself_interrupts_the_test_cleanly(suite):
    # This passes for pytest's code, and waits just before a phase's exceptions are caught.
    suite.file(
        "slow_pytest.py",
        """
        import signal, sys
        from kit import touch
        __name__ = "_pytest.slow"
        def stand_still(frame, event, argument):
            if frame.f_code.co_name == "from_call" and frame.f_locals["when"] == "call":
                sys.setprofile(None)
                touch("inside")
                signal.pause()
        """,
    )
    suite.write(
        test_it="""
        import slow_pytest, sys
        @pytest.fixture
        def resource():
            sys.setprofile(slow_pytest.stand_still)
            yield
            note("torn down")
        def test_it(resource): time.sleep(120)
        """
    )
    process = suite.start("--muster")
    suite.wait_for("inside")
    process.terminate()
    result = suite.finish(process)
    assert (result.code, suite.notes()) == (2, [("torn down",)])
    assert "SIGTERM" in result.text("test_it")
    assert "Traceback" not in result.output
