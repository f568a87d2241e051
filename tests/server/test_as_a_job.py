"""The client behaves as pytest does in a shell, and the server looks after itself."""

import os
import signal
import socket
import stat

import psutil
import pytest

from pytest_muster.server import address
from support.suite import wait_until
from support.terminal import CTRL_C, CTRL_Z, PseudoTerminal

WAITS = """
    import heavy
    def test_quick(): pass
    def test_waits(): note("worker", os.getpid()); touch("started"); wait_for("go", 100)
"""


def test_streams_descriptors_folders_and_exit_codes(suite, served):
    suite.write(
        conftest="""
        def pytest_configure(config):
            if os.environ.get("PYTEST_ASK") and not hasattr(config, "workerinput"):
                os.write(int(os.environ["PYTEST_ASK"]), input().encode())
            if os.environ.get("PYTEST_DIE"):
                os.kill(os.getpid(), signal.SIGTERM)
        """,
        test_it="""
        import heavy
        def test_it():
            note("at", os.getcwd(), sys.argv[0][-7:])
            os.write(int(os.environ["PYTEST_ASK"]), b" in a test")
        """,
    )
    pid = served.warm_up()
    (folder := suite.root / "folder").mkdir()
    assert served.run_warm("..", cwd=folder).code == 1
    assert suite.notes("at") == [(str(folder), "/pytest")]
    assert [served.run(*each).code for each in (["-knone"], ["--nonesuch"], ["--version"])] == [
        5,
        4,
        0,
    ]
    with (suite.root / "answer").open("wb") as file:
        suite.env["PYTEST_ASK"] = str(file.fileno())
        served.run("-s", input="typed\n", pass_fds=[file.fileno()])
    assert (suite.root / "answer").read_text() == "typed in a test"
    suite.env |= {"PYTEST_ASK": "", "PYTEST_DIE": "1"}
    assert served.run().code == -signal.SIGTERM
    assert served.status()["pid"] == pid


def test_colours_ctrl_z_and_ctrl_c_on_a_terminal(suite, served):
    suite.write(test_it=WAITS)
    shell = ["bash", "--norc", "-i"]
    with PseudoTerminal(shell, suite.root, suite.env | {"HISTFILE": ""}) as terminal:
        terminal.send(f"{' '.join(served.command)}\n")
        suite.wait_for("started")
        worker = psutil.Process(*suite.notes("worker")[0])
        terminal.send(CTRL_Z)
        terminal.expect("Stopped")
        assert wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
        terminal.send("fg; echo code $?; exit\n")
        assert wait_until(lambda: worker.status() != psutil.STATUS_STOPPED)
        terminal.send(CTRL_C)
        terminal.expect("received SIGINT")
        terminal.expect("code 2")
        assert b"\x1b[32m" in terminal.raw


def test_it_serves_two_at_once_and_outlives_them(suite, served):
    suite.write(test_it=WAITS)
    served.command[-1] = "--muster-workers=2"  # The two runs share these.
    pid = served.warm_up("-kquick")
    slow = served.start("-kwaits")
    suite.wait_for("started")
    worker = psutil.Process(*suite.notes("worker")[0])
    assert served.run_warm("-kquick").code == 0
    assert slow.poll() is None
    slow.kill()
    slow.wait()
    assert wait_until(lambda: not worker.is_running())
    assert served.run_warm("-kquick").code == 0
    assert served.status()["pid"] == pid


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_run_outlives_its_server(suite, served, end):
    suite.write(test_it=WAITS + "    @pytest.mark.needs(isolated=True)\n    def test_new(): pass")
    pid = served.warm_up("-kquick")
    slow = served.start()
    suite.wait_for("started")
    if end == "stop":
        assert "ends after 1 run" in suite.muster("server", "stop").stdout
    else:
        os.kill(pid, signal.SIGKILL)
    assert wait_until(lambda: suite.muster("server", "status").returncode == 1)
    (suite.root / "go").touch()
    assert slow.wait(60) == 0
    assert wait_until(lambda: not suite.processes())


def test_it_ends_when_idle(suite, served):
    suite.write(test_it="import heavy\ndef test_it(): pass")
    suite.env["MUSTER_SERVER_IDLE"] = "1"
    assert served.run().code == 0
    assert wait_until(lambda: not suite.processes())
    assert served.status() == {"running": False}


def test_its_folder_is_private_or_else_unused(suite, served):
    suite.write(test_it="def test_it(): pass")
    served.warm_up()
    (folder,) = suite.root.parent.glob("muster-servers-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o755)
    result = served.run()
    folder.chmod(0o700)
    assert result.summary == "1 passed"
    assert f"without a server, because others can enter {folder}" in result.output


def test_a_peer_must_be_the_same_user(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert address.is_same_user(ours)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert not address.is_same_user(ours)


def test_the_client_imports_almost_nothing(suite, served):
    suite.write(test_it="def test_it(): pass")
    python = served.command[0].removesuffix("muster") + "python"
    output = served.run(before=[python, "-Ximporttime"]).output
    names = {line.split("|")[-1].strip() for line in output.splitlines() if "import time" in line}
    assert "pytest_muster.server.client" in names
    assert names.isdisjoint({"pytest", "argparse", "socket", "subprocess", "pickle", "json"})


def test_a_debugger_reaches_the_clients_terminal(suite, served):
    suite.write(test_it="import heavy\ndef test_it(): answer = 6 * 7; assert not answer")
    served.warm_up()
    suite.forget_notes()
    with PseudoTerminal([*served.command, "--pdb"], suite.root, suite.env) as terminal:
        terminal.expect(r"\(Pdb\)")
        terminal.send("p answer + 1\n")
        terminal.expect("43")
        terminal.send("continue\n")
        assert (terminal.exit_code(), terminal.is_restored) == (1, True)
    assert suite.notes("imported") == []
