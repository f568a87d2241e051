import random
import signal
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from pytest_muster.history import recorder
from pytest_muster.history.recorder import History
from support.recording import (
    begin,
    open_history,
    passed,
    record_run,
    start_recorder,
    stored_runs,
)
from support.suite import wait_until


def connect(path):
    return closing(sqlite3.connect(path, isolation_level=None))


def use_fully(path):
    """Make every call of a run, and return the warnings and the profiles."""
    warnings = []
    history = History(path, warnings.append)
    history.recall("key")
    history.remember("key", 1)
    history.run_to_resume([], "", {})
    profiles = history.profiles("")
    begin(history, ["new"], Path.cwd())
    history.record(passed("new"))
    history.flush(["new"])
    history.end_run(0, True)
    return warnings, profiles


def make_newer(path):
    record_run(path, passed("t"))
    with connect(path) as db:
        db.execute("INSERT INTO muster_migrations VALUES ('9999_later', 0)")


def make_foreign(path):
    with connect(path) as db:
        db.execute("CREATE TABLE customers (name)")


def make_truncated(path):
    record_run(path, passed("t"))
    path.write_bytes(path.read_bytes()[:6000])


def make_garbled(path):
    open_history(path).remember("key", 2)
    with connect(path) as db:
        db.execute("UPDATE facts SET value = '{'")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (make_newer, "newer pytest-muster"),
        (make_foreign, "another program"),
        (lambda path: path.write_text("notes\n" * 999), "not a database"),
        (lambda path: path.write_text("x"), "not a database"),
    ],
)
def test_an_unusable_file_is_one_warning_and_is_left_alone(tmp_path, spoil, reason):
    path = tmp_path / "notes.txt"
    spoil(path)
    before = path.read_bytes()
    (warning,), _ = use_fully(path)
    assert reason in warning
    assert str(path) in warning
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "spoil", [make_truncated, make_garbled, lambda path: path.write_bytes(bytes(5000))]
)
def test_a_corrupt_file_is_kept_and_the_history_starts_anew(tmp_path, spoil):
    path = tmp_path / "history.sqlite3"
    spoil(path)
    before = path.read_bytes()
    (warning,), _ = use_fully(path)
    (kept,) = tmp_path.glob("*.corrupt-*[0-9]")
    assert (str(kept) in warning, kept.read_bytes()) == (True, before)
    assert [run.attempts for run in stored_runs(path)] == [[passed("new")]]


def test_damage_during_a_run_loses_none_of_it(tmp_path):
    path = tmp_path / "history.sqlite3"
    history = History(path, print)
    begin(history, ["a", "b"], tmp_path)
    history.record(passed("a"))
    history.flush(wait=True)
    path.write_text("x")
    history.record(passed("b"))
    history.end_run(0, True)
    (run,) = stored_runs(path)
    assert (run.finished, run.attempts) == (True, [passed("a"), passed("b")])


def test_commits_wait_for_the_disk(path):
    with recorder.transaction(path, write=True) as db:
        assert db.execute("PRAGMA synchronous").fetchone() == (2,)


@pytest.mark.parametrize(
    ("change", "command"),
    [
        ("UPDATE profiles SET duration_1 = 'x'", "slowest"),
        ("UPDATE runs SET settings = '{}'", "runs"),
    ],
)
def test_a_command_names_a_malformed_value(suite, path, change, command):
    record_run(path, passed("t"))
    with connect(path) as db:
        db.execute(change)
    result = suite.muster("history", command, f"--history={path}")
    assert (result.returncode, "malformed value" in result.stderr) == (4, True)


def test_a_bug_is_one_warning_that_does_not_blame_the_data(path, monkeypatch):
    monkeypatch.setattr("pytest_muster.history.store.profiles.learn", lambda: None)
    (warning,), _ = use_fully(path)
    assert "internal error in pytest-muster: TypeError" in warning
    assert "malformed" not in warning


def test_an_impossible_place_is_one_warning(path):
    path.touch()
    assert len(use_fully(path / "below-a-file")[0]) == len(use_fully(path.parent)[0]) == 1


@pytest.mark.parametrize(("lock", "known"), [("EXCLUSIVE", []), ("IMMEDIATE", ["t"])])
def test_a_locked_file_is_one_warning(path, lock, known, monkeypatch):
    monkeypatch.setattr(recorder, "LOCK_WAIT", 0.05)
    record_run(path, passed("t"))
    with connect(path) as db:
        db.execute(f"BEGIN {lock}")
        (warning,), profiles = use_fully(path)
    assert "locked" in warning
    assert list(profiles) == known
    assert len(stored_runs(path)) == 1


def test_a_passing_lock_loses_nothing(path):
    history = open_history(path)
    begin(history, ["t"], path.parent)
    history.record(passed("t"))
    with connect(path) as db:
        db.execute("BEGIN EXCLUSIVE")
        history.flush()
    history.flush()
    assert stored_runs(path)[0].attempts == [passed("t")]


def test_a_file_replaced_during_the_run_gets_none_of_it(path):
    warnings = []
    history = History(path, warnings.append)
    begin(history, ["t"], path.parent)
    path.unlink()
    record_run(path, passed("other"))
    history.record(passed("t"))
    history.end_run(0, True)
    assert len(warnings) == 1
    assert [run.attempts for run in stored_runs(path)] == [[passed("other")]]


def test_a_read_only_file_still_gives_its_profiles():
    # Not in tmp_path, which only its owner may enter: root has to become a user to be refused.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "history.sqlite3")
        record_run(path, passed("t", memory=7))
        path.chmod(0o444)
        path.parent.chmod(0o555)
        before = path.read_bytes()
        script = """
            if os.getuid() == 0:
                os.setuid(65534)
            history.remember("key", 1)
            begin(["t"])
            history.end_run(0, True)
            print(history.profiles("")["t"].memory)
        """
        warning, memory = start_recorder(path, script).communicate()[0].splitlines()
        assert ("readonly" in warning, memory) == (True, "7")
        assert path.read_bytes() == before


def test_runs_that_start_together_all_record(place):
    script = """
        import pytest_muster.history.recorder
        pytest_muster.history.recorder.LOCK_WAIT = 60  # for a busy machine
        print("ready")
        input()
        tests = [f"{sys.argv[2]}-{n}" for n in range(50)]
        begin(tests)
        for test in tests:
            history.record(Attempt(test, "passed"))
            if test.endswith("0"):
                history.flush([test])
        history.end_run(0, True)
    """
    writers = [start_recorder(place, script, name) for name in "abcd"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    assert [writer.communicate()[0] for writer in writers] == [""] * 4
    runs = stored_runs(place)
    assert [[a.test for a in run.attempts] for run in runs] == [run.tests for run in runs]
    assert len(open_history(place).profiles("")) == 200


@pytest.mark.parametrize("seed", range(4))
def test_a_kill_while_writing_leaves_whole_flushes(place, seed, request):
    script = """
        begin(["t"])
        for batch in range(10**9):
            for n in range(200):
                history.record(Attempt(f"{batch}-{n}", "failed", details="x" * 2000))
            history.flush([str(batch)], wait=True)
            print(batch)
    """
    with start_recorder(place, script) as writer:
        writer.stdout.readline()
        time.sleep(random.Random(seed).uniform(0, 0.05))
        writer.kill()
    if not isinstance(place, Path):  # the server may have a commit still to carry out
        assert wait_until(request.getfixturevalue("postgres").has_no_clients)
    run = open_history(place).run_to_resume([], "", {})
    batches = int(run.running[0]) + 1
    assert len(run.attempts) == len(open_history(place).profiles("")) == 200 * batches
    if isinstance(place, Path):
        with connect(place) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_killed_run_is_resumed_once(place):
    script = """
        begin(["a", "b"])
        history.record(Attempt("a", "passed"))
        history.flush(["b"], wait=True)
        print("ready")
        input()
    """
    with start_recorder(place, script) as writer:
        writer.stdout.readline()
        assert open_history(place).run_to_resume([], "", {}) is None
        writer.send_signal(signal.SIGKILL)
    history = open_history(place)
    run = history.run_to_resume([], "", {})
    assert (run.tests, run.attempts, run.running) == (["a", "b"], [passed("a")], ["b"])

    history.resume_run(run)
    assert open_history(place).run_to_resume([], "", {}) is None
    warnings = []
    History(place, warnings.append).resume_run(run)
    assert "another process has resumed run 1" in warnings[0]

    history.record(passed("b"))
    history.end_run(0, True)
    (run,) = stored_runs(place)
    assert (run.finished, run.attempts, run.running) == (True, [passed("a"), passed("b")], [])
    assert history.run_to_resume([], "", {}) is None
