"""Turns attempts, usage, notes, metrics and cached values into rows, and back.

No database takes a lone surrogate, and PostgreSQL takes no NUL. Each is stored as U+FFFF and
four hex digits, as is U+FFFF itself. All other text is stored as it is.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pytest_muster.history.records import (
    Attempt,
    Children,
    FixtureStep,
    Metric,
    RunNote,
    Teardown,
    UsagePeriod,
)
from pytest_muster.history.store.database import CorruptError, Database

_MARK = "\uffff"
_METRIC_COLUMNS = "name, value, unit, labels, recorded, host, test, rank, git_commit, ci"
_FOR_TRENDS = 50_000


@contextmanager
def checking_values() -> Iterator[None]:
    """Wrap only code that decodes stored values, or a bug would be blamed on the data."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        # A database checks the structure of its pages, not the values in them.
        raise CorruptError(f"it holds a malformed value ({error})") from error


def escape(text: str) -> str:
    if text.isascii() and "\0" not in text:
        return text
    return re.sub("[\0\ud800-\udfff\uffff]", lambda found: f"{_MARK}{ord(found[0]):04x}", text)


def unescape(text: str) -> str:
    if _MARK not in text:
        return text
    return re.sub(_MARK + "(.{4})", lambda found: chr(int(found[1], 16)), text)


def to_json(value: object) -> str:
    return escape(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def from_json(text: str) -> Any:
    return json.loads(unescape(text))


def peaks_to_text(peaks: tuple[int, ...]) -> str:
    return " ".join(map(str, peaks)) if peaks else ""


def peaks_from_text(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split()))


def add_attempts(db: Database, run: int, first: int, attempts: Sequence[Attempt]) -> None:
    # Binding values is most of the cost. So a plain pass takes the columns' defaults, and None is
    # passed as -1, because sqlite3 binds None several times slower than a number.
    db.executemany(
        """INSERT INTO attempts (run, ordinal, test, started, duration, setup_duration, worker,
        memory, gpu_model, gpu_memory)
        VALUES (?, ?, ?, ?, ?, ?, ?, NULLIF(?, -1), ?, NULLIF(?, '-1'))""",
        [
            (
                run, ordinal, escape(a.test), a.started, a.duration, a.setup_duration,
                escape(a.worker), -1 if a.memory is None else a.memory, escape(a.gpu_model),
                "-1" if a.gpu_memory is None else peaks_to_text(a.gpu_memory),
            )
            for ordinal, a in enumerate(attempts, first)
        ],
    )  # fmt: skip
    db.executemany(
        """UPDATE attempts SET outcome = ?, number = ?, final = ?, cause = ?, ranks = ?,
        message = ?, details = ?, output = ?, properties = ? WHERE run = ? AND ordinal = ?""",
        [
            (
                a.outcome, a.number, int(a.final), a.cause, a.ranks, escape(a.message),
                escape(a.details), escape(a.output), to_json(a.properties), run, ordinal,
            )
            for ordinal, a in enumerate(attempts, first)
            if a.outcome != "passed" or a.number != 1 or not a.final or a.cause or a.ranks != 1
            or a.message or a.details or a.output or a.properties
        ],
    )  # fmt: skip
    db.executemany(
        "UPDATE attempts SET costs = ? WHERE run = ? AND ordinal = ?",
        [
            (to_json([a.fixtures, a.children]), run, ordinal)
            for ordinal, a in enumerate(attempts, first)
            if a.fixtures or a.children
        ],
    )


@checking_values()
def read_attempts(db: Database, run: int) -> list[Attempt]:
    rows = db.execute(
        """SELECT test, outcome, number, final, cause, started, duration, setup_duration, worker,
        ranks, memory, gpu_model, gpu_memory, message, details, output, properties, costs
        FROM attempts WHERE run = ? ORDER BY ordinal""",
        (run,),
    )
    names = [column[0] for column in rows.description]
    attempts = []
    for row in rows:
        fields: dict[str, Any] = dict(zip(names, row, strict=True))
        for name in ("test", "worker", "gpu_model", "message", "details", "output"):
            fields[name] = unescape(fields[name])
        if fields["gpu_memory"] is not None:
            fields["gpu_memory"] = peaks_from_text(fields["gpu_memory"])
        fields["final"] = bool(fields["final"])
        fields["properties"] = tuple(map(tuple, from_json(fields["properties"])))
        if costs := fields.pop("costs"):
            fields["fixtures"], fields["children"] = _costs(*from_json(costs))
        attempts.append(Attempt(**fields))
    return attempts


def _costs(steps: Any, counts: Any) -> tuple[tuple[FixtureStep, ...], Children | None]:
    children = Children(*counts) if counts else None
    if children:
        children = children._replace(cold=tuple((reason, n) for reason, n in children.cold))
    return tuple(FixtureStep(*step) for step in steps), children


def add_teardowns(db: Database, run: int, first: int, teardowns: Sequence[Teardown]) -> None:
    rows = [(run, ordinal, to_json(each)) for ordinal, each in enumerate(teardowns, first)]
    db.executemany("INSERT INTO teardowns VALUES (?, ?, ?)", rows)


@checking_values()
def read_teardowns(db: Database, run: int) -> list[Teardown]:
    rows = db.execute("SELECT figures FROM teardowns WHERE run = ? ORDER BY ordinal", (run,))
    figures = (from_json(text) for (text,) in rows)
    return [Teardown(started, ranks, FixtureStep(*step)) for started, ranks, step in figures]


def add_notes(db: Database, run: int, first: int, notes: Sequence[RunNote]) -> None:
    rows = [
        (run, i, n.kind, escape(n.title), escape(n.details)) for i, n in enumerate(notes, first)
    ]
    db.executemany("INSERT INTO findings VALUES (?, ?, ?, ?, ?)", rows)


@checking_values()
def read_notes(db: Database, run: int) -> list[RunNote]:
    query = "SELECT kind, title, details FROM findings WHERE run = ? ORDER BY ordinal"
    rows = db.execute(query, (run,))
    return [RunNote(kind, unescape(title), unescape(details)) for kind, title, details in rows]


def write_usage(
    db: Database, run: int, usage: Sequence[tuple[int, UsagePeriod]], *, is_all: bool, total: int
) -> None:
    """Store each period in place of the one with the same node and number."""
    if not usage:
        return
    if is_all:
        db.execute("DELETE FROM loads WHERE run = ?", (run,))
    db.executemany(
        """INSERT INTO loads VALUES (?, ?, ?, ?)
        ON CONFLICT (run, node, period) DO UPDATE SET figures = excluded.figures""",
        [
            (
                run,
                escape(p.node),
                n,
                to_json([p.started, p.ended, p.busy, p.idle, p.memory, p.gpus]),
            )
            for n, p in usage
        ],
    )
    db.execute("UPDATE runs SET load_count = ? WHERE id = ?", (total, run))


@checking_values()
def read_usage(db: Database, run: int) -> list[UsagePeriod]:
    usage = []
    for node, values in db.execute("SELECT node, figures FROM loads WHERE run = ?", (run,)):
        started, ended, busy, idle, memory, gpus = from_json(values)
        pairs = {name: tuple(pair) for name, pair in gpus.items()}
        usage.append(UsagePeriod(unescape(node), started, ended, busy, idle, tuple(memory), pairs))
    return sorted(usage, key=lambda period: (period.ended, period.node))


def write_cache(db: Database, key: str, value: object, now: float) -> None:
    db.execute(
        """INSERT INTO facts VALUES (?, ?, ?)
        ON CONFLICT (name) DO UPDATE SET value = excluded.value, seen = excluded.seen""",
        (escape(key), to_json(value), now),
    )


@checking_values()
def read_cache(db: Database, key: str) -> Any:
    row = db.execute("SELECT value FROM facts WHERE name = ?", (escape(key),)).fetchone()
    return from_json(row[0]) if row else None


def add_metrics(db: Database, metrics: Sequence[Metric], most: int) -> None:
    if not metrics:
        return
    db.executemany(
        f"INSERT INTO metrics ({_METRIC_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [
            (
                escape(m.name), m.value, escape(m.unit), to_json(m.labels), m.recorded,
                escape(m.host), escape(m.test), m.rank, m.commit, to_json(m.ci),
            )
            for m in metrics
        ],
    )  # fmt: skip
    (newest,) = db.execute("SELECT max(id) FROM metrics").fetchone()
    db.execute("DELETE FROM metrics WHERE id <= ?", (newest - most,))


def read_metrics(
    db: Database, *, name: str | None = None, commit: str | None = None
) -> list[Metric]:
    """Return the matching metrics, oldest first."""
    wanted = {"name": name, "git_commit": commit}
    given = {column: escape(text) for column, text in wanted.items() if text is not None}
    conditions = "".join(f" AND {column} = :{column}" for column in given)
    rows = db.execute(
        f"SELECT {_METRIC_COLUMNS} FROM metrics WHERE 1 = 1{conditions} ORDER BY recorded, id",
        given,
    )
    return _metrics(rows)


def metrics_for_trends(db: Database, until: float) -> list[Metric]:
    """Return the last metrics up to that time, oldest first."""
    last = "SELECT * FROM metrics WHERE recorded <= ? ORDER BY id DESC LIMIT ?"
    ordered = f"SELECT {_METRIC_COLUMNS} FROM ({last}) AS last_ones ORDER BY recorded, id"
    return _metrics(db.execute(ordered, (until, _FOR_TRENDS)))


@checking_values()
def _metrics(rows: Iterable[Any]) -> list[Metric]:
    return [
        Metric(
            unescape(name), value, unescape(unit), from_json(labels), recorded, unescape(host),
            unescape(test), rank, commit, from_json(ci),
        )
        for name, value, unit, labels, recorded, host, test, rank, commit, ci in rows
    ]  # fmt: skip
