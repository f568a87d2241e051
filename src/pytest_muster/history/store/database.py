"""Transactions on the history, whose schema is checked and brought up to date.

Each transaction has a connection of its own, so the process may fork between any two. SQL is
written for SQLite, in the forms that `postgresql.py` can translate. A file has a rollback
journal: a write-ahead log is unsafe on a folder that hosts share.
"""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from pytest_muster.history.location import Location, make_folder_for
from pytest_muster.history.store.schema import MIGRATIONS

LOCK_WAIT = 5.0  # on a busy machine, whoever holds the lock may not run for a second or two
_SMALLEST_FILE = 512


class Database(Protocol):
    def execute(self, sql: str, values: Any = ..., /) -> Any: ...

    def executemany(self, sql: str, rows: Iterable[Any], /) -> Any: ...


class HistoryError(Exception):
    """The history cannot be used; the text says why."""


class LockedError(HistoryError):
    """Another process holds the history, so a later try may work."""


class EmptyError(HistoryError):
    """Nothing has been written to this server yet."""


@contextmanager
def transaction(
    location: Location, *, write: bool = False, wait: float = LOCK_WAIT
) -> Iterator[Database]:
    """Commit all that the block does, or nothing. A missing file reads as an empty history.

    On a server, this waits for as long as the network takes: a run uses an `Errand`.
    """
    if isinstance(location, Path):
        opened = _file_transaction(location, write, wait)
    else:
        opened = server_driver().transaction(location, write)
    with checking_values(), opened as db:
        yield db


def server_driver() -> Any:
    try:
        from pytest_muster.history.store import postgresql
    except ImportError:
        raise HistoryError("its driver is missing; install pytest-muster[postgresql]") from None
    return postgresql


@contextmanager
def checking_values() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        # A database checks the structure of its pages, not the values in them.
        raise HistoryError(f"it holds a malformed value ({error})") from error


def least_and_greatest(db: Database) -> tuple[str, str]:
    """The names of these two functions. They agree only where no argument is NULL."""
    return ("min", "max") if isinstance(db, sqlite3.Connection) else ("least", "greatest")


def locks_rows(db: Database) -> bool:
    """A file is locked as a whole."""
    return not isinstance(db, sqlite3.Connection)


@contextmanager
def _file_transaction(path: Path, write: bool, wait: float) -> Iterator[Database]:
    try:
        with closing(_connect(path, write, wait)) as db:
            # Waiting for a busy disk would stall the controller, and only guards against the
            # machine itself stopping: the journal survives any death of a process without it.
            db.execute("PRAGMA synchronous = OFF")
            # The journal stays in place, as a suite may check that no file appears during a test.
            db.execute("PRAGMA journal_mode = TRUNCATE")
            # Locking at once means that no work is done for a commit that cannot happen.
            begin_up_to_date(
                db,
                begin=lambda: db.execute("BEGIN EXCLUSIVE" if write else "BEGIN"),
                begin_alone=lambda: db.execute("BEGIN EXCLUSIVE"),
                list_tables="SELECT name FROM sqlite_master",
            )
            yield db
            db.execute("COMMIT")
    except sqlite3.Error as error:
        # Python 3.10 gives no error code.
        raise (LockedError if "is locked" in str(error) else HistoryError)(str(error)) from error
    except OSError as error:
        raise HistoryError(error.strerror or str(error)) from error


def _connect(path: Path, write: bool, wait: float) -> sqlite3.Connection:
    size = path.stat().st_size if path.exists() else 0
    # SQLite would write over a file of one byte, and into a device.
    if 0 < size < _SMALLEST_FILE or (path.exists() and not path.is_file()):
        raise HistoryError("file is not a database")
    if write and not size:
        make_folder_for(path)
    target = path.absolute() if write or size else ":memory:"
    return sqlite3.connect(target, timeout=wait, isolation_level=None)


def begin_up_to_date(
    db: Database, begin: Callable[[], object], begin_alone: Callable[[], object], list_tables: str
) -> None:
    """Begin a transaction, after each missing migration has had one of its own."""
    begin()
    while _next_migration(db, list_tables):
        db.execute("ROLLBACK")
        begin_alone()
        # Asked again, now under the lock: another run may have got there first.
        if name := _next_migration(db, list_tables):
            _migrate(db, name)
        db.execute("COMMIT")
        begin()


def _next_migration(db: Database, list_tables: str) -> str | None:
    tables = {name for (name,) in db.execute(list_tables)}
    applied = set()
    if "muster_migrations" in tables:
        applied = {name for (name,) in db.execute("SELECT name FROM muster_migrations")}
    elif tables:
        raise HistoryError("it is the database of another program")
    if applied - MIGRATIONS.keys():
        raise HistoryError("it was written by a newer pytest-muster")
    return next((name for name in MIGRATIONS if name not in applied), None)


def _migrate(db: Database, name: str) -> None:
    db.execute(
        "CREATE TABLE IF NOT EXISTS muster_migrations"
        " (name TEXT PRIMARY KEY, applied DOUBLE PRECISION NOT NULL)"
    )
    for statement in MIGRATIONS[name]:
        db.execute(statement)
    db.execute("INSERT INTO muster_migrations VALUES (?, ?)", (name, time.time()))
