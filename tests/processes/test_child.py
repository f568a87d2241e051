import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from pytest_muster.processes import output, python
from pytest_muster.processes.child import Child
from support.suite import HEADER, wait_until

DAEMON = "subprocess.Popen(['sleep', '120'], start_new_session=True)"
HANG = f"{DAEMON}; touch('running'); time.sleep(120)"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "child").mkdir()
    return tmp_path / "child"


@pytest.fixture
def child_of(suite, folder, monkeypatch):
    monkeypatch.chdir(suite.root)

    def child_of(source, **options):
        command = [sys.executable, "-Xfaulthandler", "-c", HEADER + source]
        return Child(command, folder, suite.env, **options)

    return child_of


def test_it_gives_the_exit_and_the_output_and_then_leaves_nothing(suite, folder, child_of):
    with child_of(f"{DAEMON}; print('out', flush=True); sys.exit('err')") as child:
        assert child.wait().code == 1
        assert child.last_output() == "out\nerr"
        assert child.last_output(4) == "[4 earlier bytes omitted]\nerr"
    assert (suite.processes(), folder.exists()) == ([], False)


def test_a_wait_has_a_limit_and_a_hang_shows_its_stack(suite, child_of):
    with child_of(HANG) as child:
        suite.wait_for("running")
        assert child.wait(0.05) is None
        child.dump_stacks(signal.SIGABRT)
        assert child.wait(30).code == -signal.SIGABRT
        assert "line 3 in <module>" in child.last_output()


def test_closing_kills_a_program_that_blocks_every_signal(suite, child_of):
    with child_of(f"{DAEMON}; touch('running'); stuck_in_c()"):
        suite.wait_for("running")
    assert suite.processes() == []


def test_descendants_may_finish_within_the_grace(suite, child_of):
    source = "os.fork() and os._exit(0); wait_for('ended'); touch('tidied')"
    with child_of(source, grace=60) as child:
        assert child.wait().code == 0
        suite.file("ended", "")
    assert (suite.root / "tidied").exists()


def test_a_program_that_cannot_start_has_ended(suite, folder):
    with Child([str(folder / "absent")], folder, suite.env) as child:
        assert child.wait().code == 1
        assert "No such file or directory" in child.last_output()


def test_the_program_and_its_group_end_if_the_reaper_is_killed(suite, folder, child_of):
    source = "subprocess.Popen(['sleep', '120']); note(os.getppid()); touch('up'); time.sleep(120)"
    with child_of(source) as child:
        assert child.wait(0) is None
        suite.wait_for("up")
        psutil.Process(suite.notes()[0][0]).kill()
        assert child.wait().code == -signal.SIGKILL
    assert not folder.exists()


@pytest.mark.parametrize(
    ("arguments", "source"),
    [
        (["doctor", "-pmuster"], HANG),
        (["doctor", "-pmuster"], f"if not first_time('collected'): {HANG}\ndef test_it(): pass"),
        (["imports", "import sys; sys.path.append('.'); import test_it"], HANG),
        (["why", "test_it.py::test_it", "-pmuster"], f"def test_it(): {HANG}"),
        (["run"], HANG),
        (["run"], f"def test_it(): {HANG}"),
    ],
    ids=["doctor", "doctor's worker", "imports", "why", "run's collection", "run's test"],
)
def test_a_killed_command_leaves_no_descendant(suite, arguments, source):
    suite.write(test_it=source)
    suite.command = lambda *args: [Path(sys.executable).with_name("muster"), *args]
    process = suite.start(*arguments)
    suite.wait_for("running")
    assert "sleep" in [each.name() for each in suite.processes()]
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    assert wait_until(lambda: not suite.processes())
    if arguments[0] != "why":  # Its own process holds a folder.
        assert list(suite.root.parent.glob("muster-*")) == []


def test_a_new_interpreter_ignores_the_current_folder_unless_its_path_has_it(suite):
    suite.file("colorsys.py", "def hls_to_rgb(*words): print(*words)")

    def run(**options):
        command = python.command("colorsys", "hls_to_rgb", "a b", 2, **options)
        return subprocess.run(command, cwd=suite.root, capture_output=True, text=True)

    assert "missing 1 required positional argument" in run().stderr
    assert run(path=["it's \udcff", str(suite.root)]).stdout == "a b 2\n"


def test_a_missing_file_has_an_empty_tail(tmp_path):
    assert output.tail(tmp_path / "absent") == ""
