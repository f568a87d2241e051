"""Real runs side by side. The GPU is simulated."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from pytest_muster.history.location import DEFAULT
from support.recording import stored_runs
from support.suite import wait_until
from support.terminal import CTRL_Z, NOT_IN_CI, PseudoTerminal

pytestmark = pytest.mark.forked_runs

ONE_SLOT = "--muster", "--muster-workers=1"
HOLDER = """
        @pytest.mark.needs(locks=["db"])
        def test_holder(): hold("holder", until="go")
"""
WAITER = """
        @pytest.mark.needs(locks=["db"])
        @pytest.mark.timeout(0.5)
        def test_locked(): hold("locked", 0)
        def test_free(): hold("free", 0)
"""


def wait_for_output(suite, text):
    output = suite.root.parent / "output"
    assert wait_until(lambda: text in output.read_text()), output.read_text()


@pytest.mark.representative
def test_three_checkouts_share_a_gpu_and_a_lock(checkouts):
    machine = checkouts.gpus("16GiB", context="300MiB")
    source = """
        touch(f"ready{pathlib.Path.cwd().parent.name[-1]}")
        for run in range(3): wait_for(f"ready{run}")
        @pytest.mark.needs(gpu_memory="7.5GiB")
        @pytest.mark.parametrize("number", range(3))
        def test_large(number): hold("large", 0.15, gib=7)
        @pytest.mark.needs(gpu_memory="7.5GiB", locks=["db"])
        def test_locked(): hold("locked", 0.3, gib=7)
    """
    suites = [checkouts.new(source) for _ in range(3)]
    runs = [suite.start("--muster", "--muster-workers=4") for suite in suites]
    assert [s.finish(run).summary for s, run in zip(suites, runs, strict=True)] == ["4 passed"] * 3
    assert machine.out_of_memory_count == 0
    assert (checkouts.most_at_once(), checkouts.most_at_once("locked")) == (2, 1)
    assert os.listdir(checkouts.folder) == []


def test_a_waiting_run_says_so_and_a_kill_frees_what_was_held(checkouts):
    holder, waiter = checkouts.new(HOLDER), checkouts.new(WAITER)
    holding = holder.start(*ONE_SLOT, "--basetemp=not-to-be-shown")
    holder.wait_for("holder")
    waiting = waiter.start("--muster", "--muster-workers=3")
    wait_for_output(waiter, f"waiting for the lock db, held by run {holding.pid} (")
    waiter.wait_for("free")

    survey = json.loads(waiter.muster("top", "--json").stdout)
    assert [run["checkout"] for run in survey["runs"]] == [str(holder.root), str(waiter.root)]
    resources = {(each["kind"], each["name"]): each for each in survey["resources"]}
    lock = resources["lock", "db"]
    assert [each["pid"] for each in lock["holders"] + lock["waiters"]] == [holding.pid, waiting.pid]
    assert resources["slots", ""]["limit"] == 3
    assert not any("not-to-be" in file.read_text() for file in Path(checkouts.folder).iterdir())
    top = [Path(sys.executable).with_name("muster"), "top"]
    with PseudoTerminal(top, waiter.root, waiter.env) as terminal:
        terminal.expect(rf"lock db\n  run {holding.pid} holds it\n  run {waiting.pid} has waited")
        holding.kill()
        holding.wait()
        terminal.expect("no run shares")
        terminal.send("q")
        assert terminal.exit_code() == 0
        assert terminal.is_restored

    assert waiter.finish(waiting).summary == "2 passed"  # The wait was longer than its timeout.
    (run,) = stored_runs(waiter.root / DEFAULT)
    assert sum(period.idle.get("other-runs", 0) for period in run.usage) > 0.5
    assert os.listdir(checkouts.folder) == []


def test_a_killed_run_keeps_its_lock_until_its_workers_are_gone(checkouts):
    holder = checkouts.new(HOLDER.replace(": hold", ': note("reaper", os.getppid()); hold'))
    waiter = checkouts.new(WAITER)
    holding = holder.start(*ONE_SLOT)
    holder.wait_for("holder")
    ((reaper,),) = holder.notes("reaper")
    template = next(each for each in holder.processes() if each.pid == reaper).ppid()
    for pid in reaper, template:
        os.kill(pid, signal.SIGSTOP)
    holding.kill()
    holding.wait()
    waiting = waiter.start("--muster", "--muster-workers=3")
    wait_for_output(waiter, "waiting for the lock db")
    for pid in reaper, template:
        os.kill(pid, signal.SIGCONT)
    assert waiter.finish(waiting).summary == "2 passed"


@pytest.mark.parametrize("how", ["Ctrl-Z", "debugger"])
def test_a_paused_run_gives_its_slot_back_and_others_give_up_on_its_lock(checkouts, how):
    source = HOLDER if how == "Ctrl-Z" else HOLDER.replace(": hold", ": breakpoint(); hold")
    holder, waiter = checkouts.new(source), checkouts.new(WAITER)
    command = holder.command(*ONE_SLOT)
    # Only a shell's job can be stopped from the keyboard.
    shell = ["bash", "-mc", '"$@"; test $? = 148 && read && fg; true', "bash", *command]
    with PseudoTerminal(shell, holder.root, holder.env | NOT_IN_CI) as terminal:
        if how == "Ctrl-Z":
            holder.wait_for("holder")
            terminal.send(CTRL_Z)
        terminal.expect(r"Stopped|\(Pdb\)")
        result = waiter.pytest(*ONE_SLOT, "--muster-share-wait=0.7")
        checkouts.signal("go")
        terminal.send("c\n")
        terminal.expect("1 passed")
    assert result.code == 2
    assert result.verdicts["test_free"] == "passed"
    assert "1 not run" in result.output
    assert f"in {holder.root}, paused); giving up in 0.7 s" in result.output
    assert "gave up waiting for the lock db" in result.text("test_locked")


def test_off_and_another_folder_share_nothing(checkouts, tmp_path):
    holder, other = checkouts.new(HOLDER), checkouts.new(WAITER)
    holding = holder.start(*ONE_SLOT, f"--muster-share={tmp_path}/team")
    holder.wait_for("holder")
    assert other.pytest(*ONE_SLOT).summary == "2 passed"
    other.ini(f"muster_share = {tmp_path}/team")
    assert other.pytest(*ONE_SLOT, "--muster-share=off").summary == "2 passed"
    waiting = other.start(*ONE_SLOT)
    wait_for_output(other, "waiting for")
    checkouts.signal("go")
    assert (holder.finish(holding).code, other.finish(waiting).code) == (0, 0)


def test_an_unusable_folder_costs_a_warning_and_a_mistyped_word_is_an_error(checkouts):
    suite = checkouts.new(WAITER)
    result = suite.run("--muster-share=./pytest.ini")
    assert result.summary == "2 passed"
    assert f"cannot use {suite.root}/pytest.ini: Not a directory" in result.output
    result = suite.run("--muster-share=users")
    assert result.code == 4
    assert "expected user, off, or the path of a folder" in result.output


@pytest.mark.parametrize("keeps_variables", [True, False])
def test_a_run_inside_a_test_never_waits_for_its_parent(checkouts, keeps_variables):
    inner = checkouts.new(WAITER)
    outer = checkouts.new(f"""
        @pytest.mark.needs(locks=["db"], exclusive=True)
        def test_outer():
            env = None if {keeps_variables} else {inner.env}
            subprocess.run({inner.command("--muster")}, cwd="{inner.root}", env=env, timeout=60, check=True)
    """)
    assert outer.run().summary == "1 passed"


def test_tests_in_the_pytest_process_wait_too(checkouts):
    holder, waiter = checkouts.new(HOLDER), checkouts.new(WAITER)
    waiter.write(conftest="assert first_time('loaded'), 'it cannot load twice'")
    waiter.write(
        test_a_mock="""
        from unittest.mock import patch
        @pytest.fixture(scope="session")
        def mocks():
            with patch("json.loads"), patch("os.listdir", return_value=[]): yield
        def test_free_with_mocks(mocks): pass
    """
    )
    holding = holder.start(*ONE_SLOT)
    holder.wait_for("holder")
    waiting = waiter.start("--muster", "--muster-workers=2", "-k", "free or locked")
    wait_for_output(waiter, "tests run in this process")
    wait_for_output(waiter, "waiting for the lock db")
    checkouts.signal("go")
    assert (holder.finish(holding).code, waiter.finish(waiting).code) == (0, 0)
    assert checkouts.most_at_once("holder", "locked") == 1


def test_a_failure_that_another_run_caused_is_contention(checkouts):
    checkouts.gpus("16GiB")
    source = """
        @pytest.mark.needs(gpu_memory="1GiB")
        def test_it():
            try:
                hold("large", gib=10, until="go")
            finally:
                touch("go")
    """
    first, second = checkouts.new(source), checkouts.new(source)
    running = first.start("--muster", "--muster-workers=2")
    first.wait_for("large")
    result = second.run()
    assert first.finish(running).code == 0
    assert result.code == 0
    assert "(contention)" in result.output
