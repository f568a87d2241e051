"""A history that commit d6515b4 wrote opens whole.

That commit's own code made the files in `d6515b4/`: a dump of the history, what its commands
printed for it, and its export of durations. Never change them, because users have ones like them.
Run 1 has every kind of result, run 2 was interrupted and resumed, and run 3 was killed.
"""

import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from pytest_muster.cli.main import main
from pytest_muster.history.location import DEFAULT
from pytest_muster.selection.shards import read_durations
from support.page import content, statuses
from support.recording import open_history, passed, stored_runs

FILES = Path(__file__).with_name("d6515b4")
ANSWERS = json.loads((FILES / "answers.json").read_text(encoding="utf-8"))


@pytest.fixture
def old(suite):
    path = suite.root / DEFAULT
    path.parent.mkdir()
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript((FILES / "history.sql").read_text(encoding="utf-8"))
        # A new run prunes the profiles that have not been seen for months.
        db.execute("UPDATE profiles SET seen = ?", (time.time(),))
    return path


@pytest.fixture
def muster(old, capsys):
    def run(command):
        assert main([*command.split(), f"--history={old}"]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("command", ANSWERS)
def test_commands_answer_as_they_did(muster, command):
    assert json.loads(muster(command)) == ANSWERS[command]


def test_durations_are_exported_and_read_as_they_were(muster):
    text = (FILES / "durations.json").read_text(encoding="utf-8")
    assert muster("history export") == text
    assert read_durations(FILES / "durations.json") == json.loads(text)["durations"]


def test_a_read_only_file_is_read_and_left_as_it_is(old, monkeypatch):
    before = old.read_bytes()
    monkeypatch.setattr("os.access", lambda *_: False)  # Permissions would not stop root.
    assert len(stored_runs(old)) == 3
    assert old.read_bytes() == before


def test_what_no_command_prints_is_kept(old):
    mixed, resumed, killed = stored_runs(old)
    assert [note.kind for note in mixed.notes] == ["error", "stale-waive"]
    assert [len(run.usage) for run in (mixed, resumed, killed)] == [3, 12, 10]
    assert [segment.slots for segment in resumed.segments] == [1, 2]
    first = {each.test.rpartition("::")[2]: each for each in reversed(mixed.attempts)}
    assert first["test_crashes"].cause == "crash"
    assert first["test_flaky"].message.endswith("first try \0\udc80")
    assert first["test_passes"].properties == (("owner", "ops"),)
    assert "said before failing" in first["test_fails"].output
    assert "sortedcontainers" in open_history(old).recall("preload")["files"]["test_mixed.py"]


def test_its_runs_have_pages(muster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run in 1, 2, 3:
        muster(f"report --run={run} --html={run}.html --trace={run}.json")
    assert statuses(tmp_path / "1.html")["test_flaky"] == "flaky"
    assert len(content(tmp_path / "2.html")["parts"]) == 2
    assert list(statuses(tmp_path / "3.html").values()) == ["passed", "error", "not run"]


def test_its_killed_run_can_be_resumed(old):
    history = open_history(old)
    run = history.run_to_resume([], "stage", {})
    history.resume_run(run)
    for test in run.tests[1:]:
        history.record(passed(test))
    history.end_run(0, True)
    run = stored_runs(old)[2]
    assert (run.finished, [each.test for each in run.attempts]) == (True, run.tests)


def test_a_new_run_is_recorded_beside_the_old_ones(suite, old):
    runs, profiles = stored_runs(old), open_history(old).profiles("")
    suite.write(test_mixed="def test_new(): pass")
    assert suite.run_in_workers().verdicts == {"test_new": "passed"}
    *kept, new = stored_runs(old)
    assert (kept, new.finished, new.tests) == (runs, True, ["test_mixed.py::test_new"])
    assert open_history(old).profiles("").items() > profiles.items()
