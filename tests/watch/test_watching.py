"""`muster watch` as a person uses it, on a pseudo-terminal."""

import signal
import subprocess
import sys
import termios
from pathlib import Path

import psutil
import pytest

from support.suite import wait_until
from support.terminal import CTRL_C, CTRL_Z, NOT_IN_CI, PseudoTerminal

pytest.importorskip("watchfiles")
WATCH = [str(Path(sys.executable).with_name("muster")), "watch", "--muster-workers=1"]
SLOW = """
    @pytest.fixture
    def resource():
        yield
        note("torn down")

    def test_slow(resource):
        if first_time(".slow/1") or first_time(".slow/2"):
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            note("asleep")
            time.sleep(600)
"""


@pytest.fixture(autouse=True)
def _own_server(suite, tmp_path_factory):
    suite.env |= NOT_IN_CI
    suite.env["XDG_RUNTIME_DIR"] = str(tmp_path_factory.mktemp("run"))
    yield
    suite.muster("server", "stop")


def next_run(terminal):
    return terminal.expect(r"(?s)(.*?)muster watch: waiting for a save.*?\n")[1]


def test_saves_and_keys_give_one_run_each_and_the_runs_own_files_none(suite):
    suite.write(test_it="""
        def test_data():
            (ROOT / "output").write_text(str(time.time()))
            (ROOT / f"output-{time.time()}").touch()
            assert (ROOT / "data/answer").read_text() == "42"

        def test_other(): pass
    """)  # fmt: skip
    suite.file("data/answer", "41")
    with PseudoTerminal([*WATCH, "--junitxml=junit.xml"], suite.root, suite.env) as terminal:
        first = next_run(terminal)
        assert "1 failed, 1 passed" in first
        assert "muster test test_it.py::test_data --muster-workers=1\n" in first
        terminal.send("f")
        assert "= 1 failed" in (failed := next_run(terminal))
        assert "passed" not in failed
        suite.file("data/answer.tmp", "42").rename(suite.root / "data/answer")
        saved = next_run(terminal)
        assert saved.startswith("muster watch: data/answer changed\n")
        assert "2 passed" in saved
        suite.file("new/deep/test_new.py", "def test_new(): pass")
        assert "3 passed" in next_run(terminal)
        terminal.send("a")
        assert "3 passed" in next_run(terminal)
        terminal.send("q")
        assert terminal.exit_code() == 0
        assert terminal.is_restored
        assert terminal.text.count("test session starts") == 5


def test_the_settings_can_leave_out_unaffected_tests_and_a_key_runs_them(suite):
    suite.ini("muster_affected = only")
    suite.write(test_it="def test_it(): pass")
    with PseudoTerminal(WATCH, suite.root, suite.env) as terminal:
        for key, words in ("\n", "1 passed"), ("a", "1 deselected"), ("q", "1 passed"):
            assert words in next_run(terminal)
            terminal.send(key)
        assert terminal.exit_code() == 0


def test_a_save_cancels_quietly_and_ctrl_c_stops_first_the_run_and_then_the_watch(suite):
    suite.write(test_it=SLOW)
    (suite.root / ".slow").mkdir()
    with PseudoTerminal([*WATCH, "-v"], suite.root, suite.env) as terminal:
        assert wait_until(lambda: suite.notes("asleep"), 60)
        assert terminal.is_restored  # A debugger would find the terminal as the shell has left it.
        suite.write(test_it=SLOW + "\n    # edited")
        terminal.expect("the run was cancelled\nmuster watch: test_it.py changed")
        assert "nterrupt" not in terminal.text
        assert terminal.expect(r"::test_slow: (.*)\n")[1] == "no pass is recorded"
        assert wait_until(lambda: len(suite.notes("asleep")) == 2, 60)
        assert len(suite.notes("torn down")) == 1
        assert not any("test_slow" in each.read_text() for each in suite.root.rglob("lastfailed"))
        terminal.send(CTRL_C)
        assert "SIGINT" in next_run(terminal)
        assert "sleep" not in [each.name() for each in suite.processes()]
        terminal.send(CTRL_C)
        assert terminal.exit_code() == 128 + signal.SIGINT
        assert terminal.is_restored


def test_a_debugger_gets_the_keyboard_and_ctrl_z_gives_the_shell_its_terminal(suite):
    suite.write(test_it="def test_it():\n    answer = 6\n    assert first_time('.seen') is False")
    # With job control but no line editor, the shell leaves the terminal's settings alone.
    script = 'set -m; "$@"; echo suspended; read line; fg'
    with PseudoTerminal(
        ["sh", "-c", script, "sh", *WATCH, "--pdb"], suite.root, suite.env
    ) as terminal:
        terminal.expect(r"\(Pdb\) ")
        terminal.send("answer * 7000\n")
        terminal.expect(r"(?s)42000.*\(Pdb\) ")
        terminal.send("c\n")
        next_run(terminal)
        terminal.send(CTRL_Z)
        terminal.expect("suspended")
        assert terminal.is_restored
        terminal.send("\n")
        assert wait_until(lambda: not terminal.settings[3] & termios.ICANON)
        terminal.send("q")
        assert terminal.exit_code() == 0
        assert terminal.is_restored


def test_a_save_and_ctrl_z_leave_a_prompt_in_place_and_a_signal_ends_it_cleanly(suite):
    test = """
        @pytest.fixture
        def resource():
            yield
            note("torn down")

        def test_it(resource):
            breakpoint()
            time.sleep(600)
    """
    suite.write(test_it=test)
    script = 'set -m; "$@"; echo suspended; read line; fg'
    with PseudoTerminal(["sh", "-c", script, "sh", *WATCH], suite.root, suite.env) as terminal:
        terminal.expect(r"\(Pdb\) ")
        terminal.send(CTRL_Z)
        terminal.expect("suspended")
        assert terminal.is_restored
        suite.write(test_it=test + "\n        # edited")
        terminal.send("\n")
        assert wait_until(lambda: not terminal.is_restored)
        terminal.send("!time.sleep(1); 6 * 7000\n")
        terminal.expect(r"(?s)42000.*\(Pdb\) ")
        assert "cancelled" not in terminal.text
        terminal.send("c\n")
        terminal.expect(r"(?s)cancelled.*test_it.py changed.*\(Pdb\) ")
        psutil.Process(terminal.process.pid).children()[0].send_signal(signal.SIGINT)
        assert terminal.exit_code() == 128 + signal.SIGINT
        assert terminal.is_restored
    assert len(suite.notes("torn down")) == 2


def test_without_a_terminal_it_goes_on_until_a_signal(suite):
    suite.write(test_it="def test_it(): pass")
    log = suite.root / "watch.txt"  # Its own output is in the tree.
    with log.open("w") as output:
        process = subprocess.Popen(
            WATCH, cwd=suite.root, env=suite.env, stdin=subprocess.DEVNULL, stdout=output
        )
    assert wait_until(lambda: "waiting for a save\n" in log.read_text(), 60)
    suite.write(test_it="def test_it():\n    touch('asleep'), time.sleep(600)")
    suite.wait_for("asleep")
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert "changed\n" in log.read_text()
    assert "watch.txt" not in log.read_text()
    assert "\x1b" not in log.read_text()
