"""Stores and reads the metrics that tests and commands recorded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from pytest_muster.history.records import Metric
from pytest_muster.history.store import bounds
from pytest_muster.history.store.database import Database
from pytest_muster.history.store.tables import checking_values, escape, from_json, to_json, unescape

_COLUMNS = "name, value, unit, labels, recorded, host, test, rank, git_commit, ci"
_FOR_TRENDS = 50_000


def add(db: Database, metrics: Sequence[Metric]) -> None:
    if not metrics:
        return
    db.executemany(
        f"INSERT INTO metrics ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [
            (
                escape(m.name), m.value, escape(m.unit), to_json(m.labels), m.recorded,
                escape(m.host), escape(m.test), m.rank, m.commit, to_json(m.ci),
            )
            for m in metrics
        ],
    )  # fmt: skip
    (newest,) = db.execute("SELECT max(id) FROM metrics").fetchone()
    db.execute("DELETE FROM metrics WHERE id <= ?", (newest - bounds.METRICS,))


def read(db: Database, *, name: str | None = None, commit: str | None = None) -> list[Metric]:
    """Return the matching metrics, oldest first."""
    wanted = {"name": name, "git_commit": commit}
    given = {column: escape(text) for column, text in wanted.items() if text is not None}
    conditions = "".join(f" AND {column} = :{column}" for column in given)
    rows = db.execute(
        f"SELECT {_COLUMNS} FROM metrics WHERE 1 = 1{conditions} ORDER BY recorded, id", given
    )
    return _metrics(rows)


def for_trends(db: Database, until: float) -> list[Metric]:
    """Return the last metrics up to that time, oldest first."""
    last = "SELECT * FROM metrics WHERE recorded <= ? ORDER BY id DESC LIMIT ?"
    ordered = f"SELECT {_COLUMNS} FROM ({last}) AS last_ones ORDER BY recorded, id"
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
