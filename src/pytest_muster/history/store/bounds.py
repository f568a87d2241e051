"""The limits that keep the history from growing for ever."""

from __future__ import annotations

from dataclasses import replace

from pytest_muster.history import records
from pytest_muster.history.records import Attempt, RunNote
from pytest_muster.history.store.database import Database
from pytest_muster.history.store.tables import checking_values

RUNS = 500
ATTEMPTS = 500_000
TEXT = 128_000_000  # characters, like the next four
TEXT_OF_RUN = 32_000_000  # Past this, each long text is cut like a short one.
TEXT_FOR_ANY_RESULT = 4_000_000  # Past this, only failures keep long details.
LONG_TEXT = 16_000  # details, output, and all properties together
SHORT_TEXT = 1_000
USAGE_PERIODS = 300_000
USAGE_PERIODS_OF_RUN = 8_000
USAGE_PERIODS_OF_NODE = 600
NODES = 256  # A run keeps the usage of no more nodes than this.
NOTES_OF_KIND = 1_000  # in a run
TEARDOWNS = 1_000  # outside tests, in a run
PROFILES = 500_000
CACHED_VALUES = 1_000
METRICS = 500_000
_SHORTEST_CUT = 100
_DAY = 24 * 3600
UNSEEN_FOR = 180 * _DAY
MAY_STILL_RUN_FOR = 7 * _DAY


def text_size(attempt: Attempt) -> int:
    properties = sum(len(name) + len(value) for name, value in attempt.properties)
    return len(attempt.message) + len(attempt.details) + len(attempt.output) + properties


def shortened(attempt: Attempt, text_of_run: int) -> Attempt:
    limit = _limit(text_of_run)
    properties, room = [], limit
    for name, value in attempt.properties:
        kept = (_cut(name, SHORT_TEXT), _cut(value, SHORT_TEXT))
        room -= len(kept[0]) + len(kept[1]) + 1
        if room >= 0:
            properties.append(kept)
    gives_way = attempt.outcome not in records.FAILURES and text_of_run >= TEXT_FOR_ANY_RESULT
    return replace(
        attempt,
        message=_cut(attempt.message, SHORT_TEXT),
        details=_cut_each_section(attempt.details, SHORT_TEXT if gives_way else limit),
        output=_cut_each_section(attempt.output, limit),
        properties=tuple(properties),
    )


def shortened_note(note: RunNote, text_of_run: int) -> RunNote:
    details = _cut_each_section(note.details, _limit(text_of_run))
    return replace(note, title=_cut(note.title, SHORT_TEXT), details=details)


def _limit(text_of_run: int) -> int:
    return LONG_TEXT if text_of_run < TEXT_OF_RUN else SHORT_TEXT


def _cut_each_section(text: str, limit: int) -> str:
    """Share the limit among sections, so that one rank's output does not displace the rest."""
    if len(text) <= limit:
        return text
    parts = records.split_sections(text)
    room = limit - len(records.join_sections((title, "") for title, _ in parts))
    if len(parts) < 2 or room < _SHORTEST_CUT * len(parts):
        return _cut(text, limit)
    shortest_first = sorted(enumerate(parts), key=lambda each: len(each[1][1]))
    for done, (place, (title, body)) in enumerate(shortest_first):
        parts[place] = title, _cut(body, room // (len(parts) - done))
        room -= len(parts[place][1])
    return records.join_sections(parts)


def _cut(text: str, limit: int) -> str:
    """Keep both ends: the start says where, and the end says what went wrong."""
    if len(text) <= limit:
        return text
    gap = f" [... cut from {len(text)} characters ...] "
    half = (limit - len(gap)) // 2
    return text[:half] + gap + text[-half:]


def prune(db: Database, now: float) -> None:
    old = _old_runs(db, now)
    for table in ("attempts", "selections", "loads", "findings", "teardowns"):
        db.executemany(f"DELETE FROM {table} WHERE run = ?", old)
    db.executemany("DELETE FROM runs WHERE id = ?", old)
    for table in ("profiles", "gpu_profiles"):
        db.execute(f"DELETE FROM {table} WHERE seen < ?", (now - UNSEEN_FOR,))
    _keep_newest(db, "profiles", "test", PROFILES)
    _keep_newest(db, "gpu_profiles", "test, gpu_model", PROFILES)
    _keep_newest(db, "facts", "name", CACHED_VALUES)


@checking_values()
def _old_runs(db: Database, now: float) -> list[tuple[int]]:
    """Find the runs past the bounds. One that may still be running gets twice the room."""
    rows = db.execute(
        "SELECT id, started, ended, attempt_count, text_size, load_count FROM runs ORDER BY id DESC"
    ).fetchall()
    old, attempts, text, periods = [], 0, 0, 0
    for count, (run, started, ended, attempt_count, size, period_count) in enumerate(rows, 1):
        attempts += attempt_count
        text += size
        periods += period_count
        room = 2 if ended is None and now - started < MAY_STILL_RUN_FOR else 1
        if (
            count > 1
            and max(count / RUNS, attempts / ATTEMPTS, text / TEXT, periods / USAGE_PERIODS) > room
        ):
            old.append((run,))
    return old


def _keep_newest(db: Database, table: str, key: str, limit: int) -> None:
    (count,) = db.execute(f"SELECT count(*) FROM {table}").fetchone()
    if count > limit:
        oldest = f"SELECT {key} FROM {table} ORDER BY seen LIMIT ?"
        db.execute(f"DELETE FROM {table} WHERE ({key}) IN ({oldest})", (count - limit,))
