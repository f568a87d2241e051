import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from pytest_muster.history.recorder import History
from pytest_muster.history.records import Attempt, Metric, Profile, UsageSample
from pytest_muster.history.store.schema import MIGRATIONS
from support.page import statuses
from support.recording import open_history, passed, record_run, stored_metrics, stored_runs

# What the first release stored. Never change the file: users have ones like it.
VERSION_1 = Path(__file__).with_name("version_1.sql")
TEST = "test_a.py::test_odd[\0\udc80]"


def query(path, sql):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(sql).fetchall()


@pytest.fixture
def old(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.sqlite3")) as db:
        db.executescript(VERSION_1.read_text(encoding="utf-8"))
    return tmp_path / "old.sqlite3"


def test_version_1_opens_and_can_be_carried_on(old):
    history = open_history(old)
    assert history.recall("start") == {"mode": "preload"}
    assert history.profiles("X1") == {TEST: Profile(2.5, 0.5, 1000, (30, 20))}
    run = history.run_to_resume([], "stage", {})
    assert (run.tests, run.running) == ([TEST, "test_a.py::test_b"], ["test_a.py::test_b"])
    assert (run.settings.prefix, run.settings.gpus) == ("stage", {"X1": 100})
    assert run.attempts[0] == Attempt(
        TEST, "failed", final=False, cause="contention", message="no room", properties=(("k", "v"),)
    )
    origin = ("node.invalid", "test_a.py::test_b", 1, None, {"slurm.id": "7"})
    assert stored_metrics(old) == [Metric("speed", 1.5, "it/s", {"batch": 8}, 1003.0, *origin)]
    history.resume_run(run)
    history.record(passed("test_a.py::test_b"))
    history.record_usage(UsageSample(time.time(), "", 2, 1, (5, 9), {}, ""))
    history.end_run(0, True)
    (run,) = stored_runs(old)
    assert (len(run.attempts), len(run.usage), len(run.segments)) == (3, 1, 2)


def test_version_1_has_a_page(old, suite):
    assert suite.muster("report", f"--history={old}", "--html=old.html").returncode == 0
    assert statuses(suite.root / "old.html")["test_b"] == "error"


def test_a_migrated_file_has_the_tables_of_a_new_one(old, path):
    record_run(old)
    record_run(path)
    tables = "SELECT name, sql FROM sqlite_master ORDER BY name"
    assert query(old, tables) == query(path, tables)


def test_each_migration_commits_with_its_record_or_not_at_all(old, monkeypatch):
    monkeypatch.setitem(MIGRATIONS, "9998_good", ("CREATE TABLE good (x)",))
    monkeypatch.setitem(MIGRATIONS, "9999_bad", ("CREATE TABLE bad (x)", "no such statement"))
    warnings = []
    History(old, warnings.append).profiles("")
    assert len(warnings) == 1
    assert query(old, "SELECT max(name) FROM muster_migrations") == [("9998_good",)]
    assert query(old, "SELECT name FROM sqlite_master WHERE name IN ('good', 'bad')") == [("good",)]
