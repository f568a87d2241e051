"""How full a run's machines were."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_muster.history.records import UsagePeriod
from pytest_muster.history.store.database import Database
from pytest_muster.history.store.text import escape, from_json, to_json, unescape


def write(
    db: Database, run: int, loads: Sequence[tuple[int, UsagePeriod]], *, are_all: bool, total: int
) -> None:
    """Store each load in place of the one for its node and period."""
    if not loads:
        return
    if are_all:
        db.execute("DELETE FROM loads WHERE run = ?", (run,))
    db.executemany(
        """INSERT INTO loads VALUES (?, ?, ?, ?)
        ON CONFLICT (run, node, period) DO UPDATE SET figures = excluded.figures""",
        [
            (
                run, escape(x.node), period,
                to_json([x.started, x.ended, x.busy, x.idle, x.memory, x.gpus]),
            )
            for period, x in loads
        ],
    )  # fmt: skip
    db.execute("UPDATE runs SET load_count = ? WHERE id = ?", (total, run))


def read(db: Database, run: int) -> list[UsagePeriod]:
    loads = []
    for node, figures in db.execute("SELECT node, figures FROM loads WHERE run = ?", (run,)):
        started, ended, busy, idle, memory, gpus = from_json(figures)
        pairs = {name: tuple(pair) for name, pair in gpus.items()}
        loads.append(UsagePeriod(unescape(node), started, ended, busy, idle, tuple(memory), pairs))
    return sorted(loads, key=lambda load: (load.ended, load.node))
