"""What each test takes, learned from its last three attempts.

The database computes this from the rows just stored. That is quicker than Python, and lets
concurrent runs add to each other's measurements.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from pytest_muster.history.records import Profile
from pytest_muster.history.store.database import Database, dialect_of
from pytest_muster.history.store.tables import (
    checking_values,
    escape,
    peaks_from_text,
    peaks_to_text,
    unescape,
)

Peaks = tuple[int, ...]

_NEW_AND_RAN = """run = :run AND ordinal >= :first AND ordinal < :end
    AND outcome <> 'skipped' AND cause <> 'unmet'
    AND NOT (outcome = 'xfailed' AND message LIKE '%[NOTRUN]%')"""
# These attempts stopped early, so they give only lower bounds. An error is a failed fixture.
_CUT_SHORT = """(cause IN ('out-of-memory', 'contention', 'crash') OR outcome = 'error')"""
# An attempt that used no GPU may name none, though the machine had one to offer.
_MODEL = "coalesce(nullif(gpu_model, ''), :model)"
_BLANK = -1  # A row that is inserted only to be locked has this time. It is never committed.


def learn(
    db: Database, run: int, first: int, tests: Sequence[str], machine_model: str, now: float
) -> None:
    """Learn from the attempts of `run` from the ordinal `first` on, which are those of `tests`."""
    if tests and dialect_of(db).locks_rows:
        _lock(db, run, range(first, first + len(tests)), now)
    for ordinals in _without_repeats(tests, first):
        _learn(db, run, ordinals, machine_model, now)


def _lock(db: Database, run: int, ordinals: range, now: float) -> None:
    """Lock all rows at once, ordered by test, so that concurrent runs cannot deadlock."""
    db.execute(
        f"""INSERT INTO profiles AS known (test, seen, duration_1, setup_1)
        SELECT test, :now, {_BLANK}, {_BLANK} FROM attempts
        WHERE {_NEW_AND_RAN} GROUP BY test ORDER BY test
        ON CONFLICT ({dialect_of(db).test_key}) DO UPDATE SET seen = known.seen WHERE false""",
        {"run": run, "first": ordinals.start, "end": ordinals.stop, "now": now},
    )


def _without_repeats(tests: Sequence[str], first: int) -> Iterator[range]:
    """PostgreSQL lets one statement change a row only once."""
    start, seen = first, set[str]()
    for ordinal, test in enumerate(tests, first):
        if test in seen:
            yield range(start, ordinal)
            start, seen = ordinal, set()
        seen.add(test)
    if seen:
        yield range(start, first + len(tests))


def _learn(db: Database, run: int, ordinals: range, machine_model: str, now: float) -> None:
    values: dict[str, object] = {"run": run, "first": ordinals.start, "end": ordinals.stop}
    values |= {"model": escape(machine_model), "now": now}
    db.execute(
        f"""INSERT INTO profiles AS known (test, seen, duration_1, setup_1, memory_1)
        SELECT test, :now, duration, setup_duration, memory FROM attempts
        WHERE {_NEW_AND_RAN} AND NOT {_CUT_SHORT} ORDER BY test
        ON CONFLICT ({dialect_of(db).test_key}) DO UPDATE SET seen = excluded.seen,
            duration_1 = excluded.duration_1,
            duration_2 = nullif(known.duration_1, {_BLANK}), duration_3 = known.duration_2,
            setup_1 = excluded.setup_1,
            setup_2 = nullif(known.setup_1, {_BLANK}), setup_3 = known.setup_2,
            memory_1 = coalesce(excluded.memory_1, known.memory_1),
            memory_2 = CASE WHEN excluded.memory_1 IS NULL
                THEN known.memory_2 ELSE known.memory_1 END,
            memory_3 = CASE WHEN excluded.memory_1 IS NULL
                THEN known.memory_3 ELSE known.memory_2 END""",
        values,
    )
    db.execute(
        f"""INSERT INTO gpu_profiles AS known (test, gpu_model, seen, peaks_1)
        SELECT test, {_MODEL}, :now, gpu_memory FROM attempts
        WHERE gpu_memory IS NOT NULL AND {_NEW_AND_RAN} AND NOT {_CUT_SHORT} ORDER BY test
        ON CONFLICT ({dialect_of(db).test_key}, gpu_model) DO UPDATE SET seen = excluded.seen,
            peaks_1 = excluded.peaks_1, peaks_2 = known.peaks_1, peaks_3 = known.peaks_2""",
        values,
    )
    cut_short = db.execute(
        f"""SELECT test, duration, setup_duration, memory, {_MODEL}, gpu_memory FROM attempts
        WHERE {_CUT_SHORT} AND {_NEW_AND_RAN}""",
        values,
    )
    for test, duration, setup, memory, model, peaks in cut_short.fetchall():
        db.execute(
            f"""INSERT INTO profiles AS known (test, seen, duration_1, setup_1)
            VALUES (?, ?, ?, ?)
            ON CONFLICT ({dialect_of(db).test_key}) DO UPDATE SET seen = excluded.seen,
                duration_1 = coalesce(nullif(known.duration_1, {_BLANK}), excluded.duration_1),
                setup_1 = coalesce(nullif(known.setup_1, {_BLANK}), excluded.setup_1),
                memory_1 = CASE WHEN known.memory_1 < ? THEN ? ELSE known.memory_1 END""",
            (test, now, duration, setup, memory, memory),
        )
        if peaks:
            _raise_gpu_peaks(db, test, model, peaks, now)


@checking_values()
def _raise_gpu_peaks(db: Database, test: str, model: str, at_least: str, now: float) -> None:
    rows = db.execute(
        """SELECT gpu_model, peaks_1, peaks_2, peaks_3 FROM gpu_profiles
        WHERE test = ? AND gpu_model <> ''""",
        (test,),
    ).fetchall()
    own = [newest for row_model, newest, *_ in rows if row_model == model]
    if known := own or [peaks for row in rows for peaks in row[1:]]:
        db.execute(
            f"""INSERT INTO gpu_profiles (test, gpu_model, seen, peaks_1) VALUES (?, ?, ?, ?)
            ON CONFLICT ({dialect_of(db).test_key}, gpu_model) DO UPDATE
            SET seen = excluded.seen, peaks_1 = excluded.peaks_1""",
            (test, model, now, peaks_to_text(_largest([*known, at_least]))),
        )


@checking_values()
def read(db: Database, gpu_model: str | None) -> dict[str, Profile]:
    """Return every test's profile on one GPU model or, for None, where it is largest."""
    peaks = _gpu_peaks(db, gpu_model)
    greatest = dialect_of(db).greatest
    rows = db.execute(
        f"""SELECT test, {_median(db, "duration")}, {_median(db, "setup")},
        {greatest}(memory_1, coalesce(memory_2, memory_1), coalesce(memory_3, memory_1))
        FROM profiles"""
    )
    return {
        unescape(test): Profile(
            float(duration), float(setup), memory and int(memory), peaks.get(test)
        )
        for test, duration, setup, memory in rows
    }


def _median(db: Database, column: str) -> str:
    """One slow attempt barely moves a median. With fewer than three values, use the newest."""
    a, b, c = (f"{column}_{age}" for age in (1, 2, 3))
    least, greatest = dialect_of(db).least, dialect_of(db).greatest
    middle = f"{greatest}({least}({a}, {b}), {least}({greatest}({a}, {b}), {c}))"
    return f"CASE WHEN {c} IS NULL THEN {a} ELSE {middle} END"


def _gpu_peaks(db: Database, gpu_model: str | None) -> dict[str, Peaks]:
    wanted = None if gpu_model is None else escape(gpu_model)
    own: dict[str, Peaks] = {}
    others: dict[str, Peaks] = {}
    query = "SELECT test, gpu_model, peaks_1, peaks_2, peaks_3 FROM gpu_profiles"
    for test, model, first, second, third in db.execute(query):
        if model == wanted:
            own[test] = _largest((first, second, third)) if first or second or third else ()
        elif model:  # Using no GPU where there is none says nothing about other machines.
            others[test] = _largest((first, second, third, peaks_to_text(others.get(test, ()))))
    return others | own


def _largest(samples: Iterable[str]) -> Peaks:
    """Return the largest of the samples' highest peaks, of their second highest, and so on."""
    ordered = [sorted(peaks_from_text(sample), reverse=True) for sample in samples]
    return tuple(map(max, zip_longest(*ordered, fillvalue=0)))
