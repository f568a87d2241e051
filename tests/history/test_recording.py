import os
import re
import time
from pathlib import Path

import pytest

from pytest_muster.history.location import DEFAULT, parse_location, without_passwords
from pytest_muster.history.records import Attempt, Children, FixtureStep, Teardown, Unfinished
from pytest_muster.history.resume import why_not_resumable
from pytest_muster.history.store import bounds
from pytest_muster.history.store.database import transaction
from support.recording import (
    begin,
    failed,
    folder_of,
    open_history,
    passed,
    record_run,
    stored_runs,
)
from support.repository import commit, git

AWKWARD = "a\0b \udc80 \ud83d\ude00 \uffff0041 é😀 '); DROP TABLE runs; --"


def test_locations():
    assert parse_location(" OFF ") is None
    assert parse_location("~/h.db") == Path.home() / "h.db"


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("postgresql://me:secret@db.invalid:5/ci", "db.invalid:5/ci"),
        ("postgres://me:se?c#r:et@[::1]:5,db.invalid/ci?sslmode=require", "[::1]:5,db.invalid/ci"),
        ("postgresql://db.invalid/ci?password=se@cr/et", "db.invalid/ci"),
        ("postgresql:///ci?host=/run/postgresql&password=secret", "/ci"),
    ],
)
def test_a_server_is_shown_without_its_credentials(url, name):
    server = parse_location(url)
    assert (server.url, str(server)) == (url, f"postgresql://{name}")
    assert not re.search("se.?c|cr.?et", repr(server) + without_passwords(url))


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:top@secret@db.invalid/ci",
        "postgresql://me:top/secret@db.invalid/ci",
        "postgresql://me:12/secret@db.invalid/ci",
        "postgresql://me:secret/ci",
        "postgresql://db.invalid?password=top@secret",
        "postgresql://db.invalid/ci&password=secret",
        "postgresql:/me:secret@db.invalid/ci",
        "postgresql+psycopg://me:secret@db.invalid/ci",
        "mysql://me:secret@db.invalid/ci",
        "host=db.invalid password=secret",
    ],
)
def test_a_url_that_could_give_its_password_away_is_refused(text):
    with pytest.raises(ValueError, match="postgresql://USER") as caught:
        parse_location(text)
    assert "secret" not in str(caught.value)


def test_everything_comes_back_as_it_was_given(place):
    text = dict.fromkeys(["worker", "gpu_model", "message", "details", "output"], AWKWARD)
    attempts = [
        failed(AWKWARD, final=False, cause="crash", ranks=2, properties=((AWKWARD, ""),), **text),
        passed(AWKWARD, number=2, started=1.5, duration=2.5, memory=2**40, gpu_memory=(1, 2)),
        passed("zero", memory=0, gpu_memory=()),
        passed("one", gpu_memory=(7,)),
        passed("unknown"),
    ]
    record_run(place, *attempts, prefix=AWKWARD, properties={AWKWARD: AWKWARD}, gpus={"A": 5})
    (run,) = stored_runs(place)
    assert run.attempts == attempts
    assert run.tests == [AWKWARD, "zero", "one", "unknown"]
    assert (run.settings.prefix, run.settings.properties) == (AWKWARD, {AWKWARD: AWKWARD})
    assert (run.finished, run.exit_code, run.process.pid) == (True, 0, os.getpid())
    assert open_history(place).profiles("A")[AWKWARD].gpu_memory == (2, 1)


def test_facts(place):
    assert open_history(place).recall(AWKWARD) is None
    assert list(folder_of(place).iterdir()) == []
    for value in ("fork", {"modules": [AWKWARD]}):
        open_history(place).remember(AWKWARD, value)
        assert open_history(place).recall(AWKWARD) == value


def test_off_knows_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record_run(None, passed("t"), root=tmp_path)
    history = open_history(None)
    history.remember("key", 1)
    assert (history.recall("key"), history.profiles(""), os.listdir()) == (None, {}, [])


def test_commit_and_labels_are_stored_but_no_secret(tmp_path, monkeypatch):
    head = commit(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("GITHUB_TOKEN", "secret")
    urls = ["--db=postgresql://me:secret@localhost/x", "postgresql://localhost/?password=secret"]
    record_run(tmp_path / DEFAULT, passed("t"), root=tmp_path, arguments=urls)
    (run,) = stored_runs(tmp_path / DEFAULT)
    assert (run.commit, run.labels["slurm.id"]) == (head, "42")
    assert b"secret" not in (tmp_path / DEFAULT).read_bytes()
    assert git(tmp_path, "status", "--porcelain") == ""


def test_secrets_among_the_arguments_are_hidden(path):
    harmless = ["--maxfail=5", "-k", "gpt2", "-xq", "-rA", "--use-token", ".", "t.py::t[--token=a]"]
    secret = ["--hf-token=%s", "--password", "%s", "--api_key=%s b", "-o", "db_password=%s"]
    secret += ["--override-ini=secret=%s", "http://localhost/?access_token=%s"]
    secret += ["--login=%s", "--pair", "%s", "%s", "-H%s", "-H", "%s b", "-odsn=%s", "-qo", "a=%s"]
    given = [argument.replace("%s", "hunter2") for argument in secret]
    record_run(path, passed("t"), arguments=harmless + given)
    hidden = [argument.removesuffix(" b").replace("%s", "***") for argument in secret]
    assert stored_runs(path)[0].settings.arguments == harmless + hidden


def test_a_label_does_not_repeat_a_secret_variable(path, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "open-sesame")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_JOB_NAME", "nightly open-sesame")
    record_run(path, passed("t"))
    assert stored_runs(path)[0].labels["slurm.job"] == "nightly ***"


def test_an_idle_flush_does_not_write(path):
    history = open_history(path)
    begin(history, ["t"], path.parent)
    history.flush(["t"])
    before = path.read_bytes()
    history.flush(("t",))
    assert path.read_bytes() == before


def test_reasons_not_to_resume(place):
    commit(folder_of(place))
    record_run(place, tests=["a", "b"], finished=False)
    run = open_history(place).run_to_resume([], "", {})
    assert why_not_resumable(run, ["b", "a"], folder_of(place)) is None
    assert why_not_resumable(run, list("acdefgh"), folder_of(place)) == (
        "the selection has changed since run 1: 6 new (c, d, e, f, g, ...); 1 gone (b)"
    )
    head = commit(folder_of(place))
    assert why_not_resumable(run, ["a", "b"], folder_of(place)).endswith(f"to {head[:12]}")


@pytest.mark.parametrize(("bound", "value"), [("RUNS", 3), ("ATTEMPTS", 2), ("TEXT", 250)])
def test_old_runs_go_but_what_they_taught_stays(place, monkeypatch, bound, value):
    monkeypatch.setattr(bounds, bound, value)
    record_run(place, passed("rare", memory=7))
    for _ in range(6):
        record_run(place, passed("usual", output="x" * 100))
    assert [run.id for run in stored_runs(place)] == [5, 6, 7]
    with transaction(place) as db:
        assert db.execute("SELECT min(run) FROM attempts").fetchone() == (5,)
    assert open_history(place).profiles("")["rare"].memory == 7


def test_profiles_go_when_long_unseen_or_too_many(place, monkeypatch):
    monkeypatch.setattr(bounds, "PROFILES", 2)
    for test in "abc":
        record_run(place, passed(test, gpu_memory=(1,), gpu_model="A"))
    record_run(place)
    assert set(open_history(place).profiles("A")) == {"b", "c"}
    later = time.time() + bounds.UNSEEN_FOR + 1
    monkeypatch.setattr(time, "time", lambda: later)
    record_run(place)
    assert open_history(place).profiles("A") == {}


def test_long_text_keeps_its_ends(place, monkeypatch):
    monkeypatch.setattr(bounds, "TEXT_OF_RUN", 10_000)
    text = "start" + "x" * 100_000 + "end"
    noisy = Attempt("t", "failed", message=text, details=text, properties=(("k", text),) * 99)
    record_run(place, noisy, noisy)
    first, second = stored_runs(place)[0].attempts
    assert (first.details[:5], first.details[-3:]) == ("start", "end")
    assert len(second.details) <= bounds.SHORT_TEXT < len(first.details) <= bounds.LONG_TEXT
    assert bounds.text_size(first) <= 2 * bounds.LONG_TEXT + bounds.SHORT_TEXT


def test_what_the_advice_needs_is_kept_and_survives_a_resume(place, tmp_path):
    step = FixtureStep("server", "module", 1.5, is_teardown=True)
    attempt = passed("a", fixtures=(step,), children=Children(2.0, cold=(("why", 2),)))
    teardown, hang = Teardown(5.0, 2, step), Unfinished("b", 7.0, 2, "call")
    history = open_history(place)
    begin(history, ["a", "b"], tmp_path)
    history.record(attempt)
    history.record_teardown(teardown)
    history.flush([hang], wait=True)
    history.end_run(2, False)
    (run,) = stored_runs(place)
    assert (run.attempts, run.running, run.unfinished) == ([attempt], ["b"], [hang])
    history = open_history(place)
    history.resume_run(run)
    history.record_teardown(teardown)
    history.end_run(0, True)
    (run,) = stored_runs(place)
    assert (run.teardowns, run.unfinished) == ([teardown] * 2, [])
