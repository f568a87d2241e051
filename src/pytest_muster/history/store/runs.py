"""Stores and reads whole runs, and counts their verdicts."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple

from pytest_muster.history.records import Attempt, Process, Run, RunSettings, Segment, Unfinished
from pytest_muster.history.store import tables
from pytest_muster.history.store.database import Database, HistoryError
from pytest_muster.history.store.tables import checking_values, escape, from_json, to_json, unescape
from pytest_muster.history.summary import is_flaky


def add(db: Database, run: Run) -> str:
    """Store the beginning of a run under a new uid, and return the uid."""
    uid, selection = os.urandom(16).hex(), to_json(list(run.tests))
    db.execute(
        """INSERT INTO runs (uid, started, git_commit, labels, host, pid, process_started,
        settings, sittings, test_count, text_size) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
        (
            uid, run.started, run.commit, to_json(run.labels), *_process_row(run.process),
            to_json(asdict(run.settings)), _segments_text(run), len(run.tests), len(selection),
        ),
    )  # fmt: skip
    db.execute("INSERT INTO selections SELECT id, ? FROM runs WHERE uid = ?", (selection, uid))
    return uid


def id_of(db: Database, uid: str) -> int | None:
    row = db.execute("SELECT id FROM runs WHERE uid = ?", (uid,)).fetchone()
    return row[0] if row else None


def take_over(db: Database, run: Run, previous: Process) -> None:
    taken = db.execute(
        """UPDATE runs SET host = ?, pid = ?, process_started = ?, sittings = ?,
        ended = NULL, exit_code = NULL, running = '[]', unfinished = '[]'
        WHERE uid = ? AND host = ? AND pid = ? AND process_started = ?""",
        (*_process_row(run.process), _segments_text(run), run.uid, *_process_row(previous)),
    )
    if not taken.rowcount:
        raise HistoryError(f"another process has resumed run {run.id}")


def _segments_text(run: Run) -> str:
    return to_json([astuple(segment) for segment in run.segments])


def _process_row(process: Process) -> tuple[str, int, float]:
    return escape(process.host), process.pid, process.started


def renew(db: Database, uid: str, process: Process, heartbeat: float | None) -> None:
    """Call this before each write, so that a process whose run was taken over adds nothing."""
    renewed = db.execute(
        """UPDATE runs SET heartbeat = ?
        WHERE uid = ? AND host = ? AND pid = ? AND process_started = ?""",
        (heartbeat, uid, *_process_row(process)),
    )
    if not renewed.rowcount:
        fate = "resumed by another process" if id_of(db, uid) else "removed from it"
        raise HistoryError(f"this run has been {fate}")


def append(
    db: Database, uid: str, attempts: Sequence[Attempt], text_size: int, running: Sequence[str]
) -> tuple[int, int]:
    """Store attempts, and return the run's id and the ordinal of the first of them."""
    run, first = db.execute("SELECT id, attempt_count FROM runs WHERE uid = ?", (uid,)).fetchone()
    db.execute(
        "UPDATE runs SET attempt_count = ?, text_size = text_size + ?, running = ? WHERE id = ?",
        (first + len(attempts), text_size, to_json(running), run),
    )
    tables.add_attempts(db, run, first, attempts)
    return run, first


def set_unfinished(db: Database, run: int, unfinished: Sequence[Unfinished]) -> None:
    db.execute("UPDATE runs SET unfinished = ? WHERE id = ?", (to_json(unfinished), run))


def correct_causes(db: Database, run: int, causes: Mapping[str, str]) -> None:
    for test, cause in causes.items():
        db.execute(
            "UPDATE attempts SET cause = ? WHERE run = ? AND test = ? AND final = 0",
            (cause, run, tables.escape(test)),
        )


def end(db: Database, uid: str, exit_code: int, finished: bool, now: float) -> None:
    db.execute(
        "UPDATE runs SET ended = ?, exit_code = ?, finished = ? WHERE uid = ?",
        (now, int(exit_code), int(finished), uid),
    )


def newest_ids(db: Database) -> list[int]:
    return [run for (run,) in db.execute("SELECT id FROM runs ORDER BY id DESC")]


@checking_values()
def read(db: Database, run: int, *, with_attempts: bool = True) -> Run:
    row = db.execute(
        """SELECT uid, started, ended, exit_code, finished, git_commit, labels, settings,
        tests, running, sittings, unfinished, host, pid, process_started, heartbeat
        FROM runs JOIN selections ON run = id WHERE id = ?""",
        (run,),
    ).fetchone()
    uid, started, ended, exit_code, finished, commit = row[:6]
    labels, settings, tests, running, segments, unfinished = map(from_json, row[6:12])
    host, pid, process_started, heartbeat = row[12:]
    return Run(
        id=run,
        uid=uid,
        started=float(started),
        ended=ended and float(ended),
        heartbeat=heartbeat,
        exit_code=exit_code,
        finished=bool(finished),
        commit=commit,
        labels=labels,
        process=Process(unescape(host), pid, process_started),
        settings=RunSettings(**settings),
        tests=tests,
        running=running,
        attempts=tables.read_attempts(db, run) if with_attempts else [],
        usage=tables.read_usage(db, run) if with_attempts else [],
        notes=tables.read_notes(db, run) if with_attempts else [],
        segments=[Segment(*fields) for fields in segments],
        teardowns=tables.read_teardowns(db, run) if with_attempts else [],
        unfinished=[Unfinished(*fields) for fields in unfinished],
    )


def count_verdicts(db: Database, run: int) -> dict[str, int]:
    query = "SELECT outcome, count(*) FROM attempts WHERE run = ? AND final = 1 GROUP BY outcome"
    return dict(db.execute(query, (run,)))


def count_flakes(db: Database) -> list[tuple[str, int, int]]:
    """Return each flaky test, the number of runs in which it was flaky, and in which it ran."""
    retried: dict[tuple[str, int], list[Attempt]] = defaultdict(list)
    for test, run, outcome, cause in db.execute(
        """SELECT test, run, outcome, cause FROM attempts
        WHERE (test, run) IN (SELECT test, run FROM attempts WHERE final = 0) ORDER BY ordinal"""
    ):
        retried[test, run].append(Attempt(test, outcome, cause=cause))
    flakes = Counter(test for (test, _), attempts in retried.items() if is_flaky(attempts))
    totals = db.execute(
        """SELECT test, count(DISTINCT run) FROM attempts WHERE outcome <> 'skipped'
        AND test IN (SELECT test FROM attempts WHERE final = 0) GROUP BY test"""
    )
    return [(unescape(test), flakes[test], runs) for test, runs in totals if test in flakes]
