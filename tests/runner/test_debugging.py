"""Debuggers in workers and ranks, used through a real pseudo-terminal or a pipe."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import xml.etree.ElementTree as ET

import pytest

from support.suite import wait_until
from support.terminal import CTRL_C, CTRL_D, CTRL_Z, NOT_IN_CI, UP, PseudoTerminal

MUSTER = ("--muster", "--muster-workers=2")
BACKEND = """
    def pytest_muster_backends(): return {"plain": lambda rank, size: None}
"""
ONE_BREAKPOINT = """
    def test_it():
        breakpoint()
        note("went on")
"""


def on_terminal(suite, *arguments, **options):
    env = suite.env | NOT_IN_CI
    env["HOME"] = str(suite.root)  # The user's own settings for pdb and readline stay out.
    return PseudoTerminal(suite.command(*arguments), suite.root, env, **options)


def type_at_prompt(terminal, keys):
    terminal.expect(r"\(Pdb\) ")
    terminal.send(keys)


def piped(suite, commands, *arguments):
    done = subprocess.run(
        suite.command(*MUSTER, *arguments), cwd=suite.root, env=suite.env, input=commands,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120,
    )  # fmt: skip
    print(done.stdout)
    return done


def test_a_breakpoint_has_the_terminal_to_itself(suite):
    suite.write(
        test_a="""
        def test_stops(capsys):
            value = 6
            breakpoint()
            value += 1
            print("captured")
            assert capsys.readouterr().out == "captured\\n"
        """,
        test_b="""
        def test_beside():
            wait_for("at prompt", 90)
            assert False
        def test_later(): touch("failed")
        """,
    )
    with on_terminal(suite, *MUSTER, "--muster-group=file", is_controlling=False) as terminal:
        terminal.expect(r"debugging test_a.py::test_stops in worker gw\d")
        type_at_prompt(terminal, "p value * 8\x7f7\r")
        terminal.expect("42")
        type_at_prompt(terminal, "!value = 100\r")
        type_at_prompt(terminal, f"{UP}{UP}\r")
        terminal.expect("700")
        type_at_prompt(terminal, "#")
        terminal.expect("#")
        terminal.process.send_signal(signal.SIGINT)  # Only a controlling terminal sends this.
        terminal.expect("KeyboardInterrupt")
        type_at_prompt(terminal, "!touch('at prompt'); wait_for('failed'); time.sleep(0.3)\r")
        type_at_prompt(terminal, "next\r")
        type_at_prompt(terminal, "continue\r")
        terminal.expect("PDB continue")
        assert terminal.exit_code() == 1
        assert terminal.is_restored
    at_prompt = terminal.text.partition("debugging")[2].partition("PDB continue")[0]
    assert "FAILED" not in at_prompt
    assert "RUNNING" not in at_prompt
    assert "1 failed, 2 passed" in terminal.text


def test_a_step_that_waits_for_another_rank_lets_that_rank_have_the_terminal(suite):
    suite.write(
        conftest=BACKEND,
        test_it="""
        @pytest.mark.ranks(2, backend="plain")
        def test_it():
            rank = os.environ["RANK"]
            print(f"one\\ntwo {rank}\\n", end="")
            breakpoint()
            touch(rank); wait_for("0", 90); wait_for("1", 90)
            print("met")
        """,
    )
    with on_terminal(suite, "-s") as terminal:
        first = terminal.expect(r"debugging test_it.py::test_it\S* in .*, rank (\d) of 2")[1]
        type_at_prompt(terminal, "until 10\r")
        terminal.expect(f"debugging .*, rank {1 - int(first)} of 2")
        type_at_prompt(terminal, "continue\r")
        terminal.expect(f"debugging .*, rank {first} of 2")
        type_at_prompt(terminal, "continue\r")
        assert terminal.exit_code() == 0
    for rank in 0, 1:
        assert f"\n[rank {rank}] one\n[rank {rank}] two {rank}\n" in terminal.text


def test_post_mortem_goes_to_the_rank_to_blame_and_its_failure_stands(suite):
    suite.write(
        conftest=BACKEND,
        test_it="""
        @pytest.mark.ranks(2, backend="plain")
        def test_it():
            rank = int(os.environ["RANK"])
            assert not (rank == 1 and first_time("attempt"))
            time.sleep(90)
        """,
    )
    with on_terminal(suite, *MUSTER, "--pdb", "--muster-retries=1") as terminal:
        terminal.expect("debugging .*, rank 1 of 2")
        type_at_prompt(terminal, "p rank + 100\r")
        terminal.expect("101")
        type_at_prompt(terminal, "!print('asleep', 1 + 1, flush=True); time.sleep(90)\r")
        terminal.expect("asleep 2")
        terminal.send(CTRL_C)
        terminal.expect("KeyboardInterrupt")
        type_at_prompt(terminal, "continue\r")
        assert terminal.exit_code() == 1
    assert terminal.text.count("muster: debugging") == 1


@pytest.mark.parametrize(
    ("keys", "code", "words"),
    [
        ("quit\r", 2, "Quitting debugger"),
        (CTRL_D, 2, "Quitting debugger"),
        ("!os._exit(7)\r", 1, "CRASHED"),
        (signal.SIGTERM, 2, "SIGTERM"),
    ],
    ids=["quit", "ctrl-d", "death", "sigterm"],
)
def test_each_way_out_restores_the_terminal(suite, keys, code, words):
    suite.write(test_it="def test_it(): note('ran')")
    with on_terminal(suite, *MUSTER, "--trace") as terminal:
        terminal.expect(r"\(Pdb\) ")
        assert not terminal.is_restored
        if isinstance(keys, str):
            terminal.send(keys)
        else:
            terminal.process.send_signal(keys)
        terminal.expect(words)
        assert terminal.exit_code() == code
        assert terminal.is_restored
    assert suite.notes() == []


def test_ctrl_z_restores_the_terminal_and_the_history_leaves_out_the_prompt(suite):
    suite.write(test_it=ONE_BREAKPOINT)
    shell = ["sh", "-c", 'set -m; "$@"; echo suspended; read line; fg', "sh"]
    command = [*shell, *suite.command(*MUSTER, "--junitxml=out.xml")]
    with PseudoTerminal(command, suite.root, suite.env | NOT_IN_CI) as terminal:
        terminal.expect(r"\(Pdb\) ")
        terminal.send(CTRL_Z)
        terminal.expect("suspended")
        assert terminal.is_restored
        # The worker is paused as well as pytest.
        assert wait_until(
            lambda: [each.status() for each in suite.processes()].count("stopped") > 1
        )
        terminal.send("\n")
        assert wait_until(lambda: not terminal.is_restored)
        terminal.send("!time.sleep(0.5); 6 * 7000\r")
        terminal.expect("42000")
        type_at_prompt(terminal, "continue\r")
        assert terminal.exit_code() == 0
        assert terminal.is_restored
    with contextlib.closing(sqlite3.connect(suite.root / ".muster/history.sqlite3")) as history:
        ((recorded,),) = history.execute("SELECT duration FROM attempts")
    assert recorded < float(ET.parse(suite.root / "out.xml").find(".//testcase").get("time")) - 0.2


def test_piped_commands_are_shared_out_and_quit_keeps_the_failure(suite, start):
    suite.file("mine.py", "import pdb\nclass Mine(pdb.Pdb):\n def do_hi(self, _): print('hello')")
    suite.write(test_it="@pytest.mark.parametrize('n', [1, 2])\ndef test_it(n): assert not n")
    commands = "p n * 111\nc\np n * 111\nhi\nq\n"
    done = piped(suite, commands, start, "--pdb", "--pdbcls=mine:Mine")
    assert done.returncode == 2
    for words in "(Pdb) 111", "(Pdb) 222", "hello", "Quitting debugger", "2 failed":
        assert words in done.stdout


def test_other_debuggers_get_the_input_unless_a_test_gives_them_its_own(suite):
    suite.file("mine.py", "def ask(): print('got', input())")
    suite.env["PYTHONBREAKPOINT"] = "mine.ask"
    suite.write(
        test_it="""
        import io, pdb
        pdb.set_trace()
        def test_it(capsys):
            breakpoint()
            pdb.Pdb(stdin=io.StringIO("c\\n"), stdout=io.StringIO()).set_trace()
            pdb.Pdb().set_trace()
            print("captured")
            assert capsys.readouterr().out == "captured\\n"
        """
    )
    with on_terminal(suite, *MUSTER) as terminal:
        type_at_prompt(terminal, "continue\r")  # Only the controller stops as the suite loads.
        terminal.expect("debugging test_it.py::test_it")
        terminal.send("this\r")
        terminal.expect("got this")
        type_at_prompt(terminal, "p 6 * 7\r")
        terminal.expect("42")
        type_at_prompt(terminal, "continue\r")
        assert terminal.exit_code() == 0


@pytest.mark.parametrize("is_silent", [False, True], ids=["ended", "silent"])
def test_without_input_the_run_ends_and_is_not_green(suite, is_silent):
    impatient = "from pytest_muster.controller import prompts\nprompts._PATIENCE = 0.1"
    suite.write(conftest=impatient, test_it=ONE_BREAKPOINT)
    reader, writer = os.pipe()
    with open(reader) as source, open(writer, "w"):
        done = subprocess.run(
            suite.command(*MUSTER), cwd=suite.root, env=suite.env, capture_output=True, text=True,
            stdin=source if is_silent else subprocess.DEVNULL, timeout=120,
        )  # fmt: skip
    assert done.returncode in (1, 2)  # Python's versions differ in what the input's end does.
    assert ("no command has come" in done.stdout) == is_silent
    assert suite.notes() == []


@pytest.mark.slow
def test_ranks_wait_in_a_collective_for_one_that_is_at_its_prompt(suite):
    pytest.importorskip("torch")
    suite.write(
        test_it="""
        import torch, torch.distributed as dist
        @pytest.mark.ranks(2, backend="gloo")
        def test_it():
            backend = dist.group.WORLD._get_backend(torch.device("cpu"))
            assert backend.options._timeout.days == 1
            dist.breakpoint(rank=1)
        """
    )
    with on_terminal(suite, *MUSTER, "--pdb") as terminal:
        terminal.expect("debugging .*, rank 1 of 2", 180)
        type_at_prompt(terminal, "p 6 * 7\r")
        terminal.expect("42")
        type_at_prompt(terminal, "continue\r")
        assert terminal.exit_code() == 0
