"""Transactions on the history, whose schema is checked and brought up to date.

Each transaction has a connection of its own, so the process may fork between any two. A file has
a rollback journal, because a write-ahead log is unsafe in a folder that hosts share.
"""

from __future__ import annotations

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from pytest_muster.history.location import Location, Server, make_folder_for
from pytest_muster.history.store.schema import MIGRATIONS, POSTGRESQL, SQLITE, Dialect
from pytest_muster.util.clock import monotonic

T = TypeVar("T")

LOCK_WAIT = 5.0  # On a busy machine, the lock's holder may not run for a second or two.
_SMALLEST_FILE = 512
_SIGNS_OF_DAMAGE = ("malformed", "not a database", "unsupported file format", "Could not decode")
_GRACE = 1.0  # The driver's own timeout should come first, because its message is better.
_TRIES = 3  # The server ends a deadlock between two runs by refusing one of them.
_WAIT_BEFORE_FORK = 0.2
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Database(Protocol):
    def execute(self, sql: str, values: Any = ..., /) -> Any: ...

    def executemany(self, sql: str, rows: Iterable[Any], /) -> Any: ...


class HistoryError(Exception):
    """The history cannot be used; the text says why."""


class LockedError(HistoryError):
    """Another process holds the history, so a later try may work."""


class CorruptError(HistoryError):
    """The history is damaged, so no later try will work."""

    inode: int | None = None  # This tells the damaged file from one that has taken its place.


class EmptyError(HistoryError):
    """Nothing has been written to this server yet."""


def transaction(
    location: Location, *, write: bool = False, wait: float = LOCK_WAIT
) -> AbstractContextManager[Database]:
    """Commit all that the block does, or nothing. A missing file reads as an empty history.

    On a server, this waits for as long as the network takes, so a run uses
    `BackgroundTransaction` instead.
    """
    if isinstance(location, Path):
        return _file_transaction(location, write, wait)
    opened: AbstractContextManager[Database] = _server_driver().transaction(location, write)
    return opened


def _server_driver() -> Any:
    try:
        from pytest_muster.history.store import postgresql
    except ImportError:
        raise HistoryError("its driver is missing; install pytest-muster[postgresql]") from None
    return postgresql


def dialect_of(db: Database) -> Dialect:
    return SQLITE if isinstance(db, sqlite3.Connection) else POSTGRESQL


@contextmanager
def _file_transaction(path: Path, write: bool, wait: float) -> Iterator[Database]:
    inode = None
    try:
        inode = path.stat().st_ino if path.exists() else None
        with closing(_connect(path, write, wait)) as db:
            # The journal must be on the disk before the file changes, or a power cut tears it.
            db.execute("PRAGMA synchronous = FULL")
            # The journal stays in place, as a suite may check that no file appears during a test.
            db.execute("PRAGMA journal_mode = TRUNCATE")
            # Locking at once means that no work is done for a commit that cannot happen.
            begin_up_to_date(
                db,
                begin=lambda: db.execute("BEGIN EXCLUSIVE" if write else "BEGIN"),
                begin_exclusive=lambda: db.execute("BEGIN EXCLUSIVE"),
            )
            yield db
            db.execute("COMMIT")
    except CorruptError as error:
        error.inode = inode
        raise
    except sqlite3.Error as error:
        # Python 3.10 gives no error code.
        if any(sign in str(error) for sign in _SIGNS_OF_DAMAGE):
            corrupt = CorruptError(str(error))
            corrupt.inode = inode
            raise corrupt from error
        raise (LockedError if "is locked" in str(error) else HistoryError)(str(error)) from error
    except OSError as error:
        raise HistoryError(error.strerror or str(error)) from error


def set_aside(path: Path, inode: int | None) -> Path | None:
    """Rename a damaged history, and return its new name. A file of another kind stays."""
    real = Path(os.path.realpath(path))
    kept = real.with_name(f"{real.name}.corrupt-{inode}")
    try:
        if real.exists() and real.stat().st_ino == inode:
            if not real.is_file() or kept.exists():
                return None
            with real.open("rb") as stream:
                is_sqlite = stream.read(6) == b"SQLite"
            if not (is_sqlite or path.suffix in (".sqlite3", ".sqlite", ".db")):
                return None
            with suppress(FileNotFoundError):
                os.rename(f"{real}-journal", f"{kept}-journal")
            real.rename(kept)
    except FileNotFoundError:
        pass  # Another run has just done the same.
    except OSError:
        return None
    return kept if kept.exists() else None


def _connect(path: Path, write: bool, wait: float) -> sqlite3.Connection:
    size = path.stat().st_size if path.exists() else 0
    # SQLite would write over a file of one byte, and into a device.
    if 0 < size < _SMALLEST_FILE or (path.exists() and not path.is_file()):
        raise CorruptError("file is not a database")
    if write and not size:
        make_folder_for(path)
    target = path.absolute() if write or size else ":memory:"
    db = sqlite3.connect(target, timeout=wait, isolation_level=None)
    is_read_only = size and not all(os.access(each, os.W_OK) for each in (path, path.parent))
    return _copy_if_outdated(db) if is_read_only and not write else db


def _copy_if_outdated(db: sqlite3.Connection) -> sqlite3.Connection:
    """A read-only file from an earlier release can be migrated only in memory."""
    with ExitStack() as ending:
        ending.callback(db.close)
        if not _next_migration(db):
            ending.pop_all()
            return db
        copy = sqlite3.connect(":memory:", isolation_level=None)
        db.backup(copy)
        return copy


def begin_up_to_date(
    db: Database, begin: Callable[[], object], begin_exclusive: Callable[[], object]
) -> None:
    """Begin a transaction, after each missing migration has had one of its own."""
    begin()
    while _next_migration(db):
        db.execute("ROLLBACK")
        begin_exclusive()
        # Another run may have applied the migration before this one got the lock.
        if name := _next_migration(db):
            _migrate(db, name)
        db.execute("COMMIT")
        begin()


def _next_migration(db: Database) -> str | None:
    tables = {name for (name,) in db.execute(dialect_of(db).list_tables)}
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
        db.execute(statement.format(sql=dialect_of(db)))
    db.execute("INSERT INTO muster_migrations VALUES (?, ?)", (name, time.time()))


class BackgroundTransaction(Generic[T]):
    """Owns the thread that runs one transaction on a server, and the deadline for its answer.

    The driver's timeouts do not cover a name that does not resolve, or a server that accepts a
    request and never answers. A thread lets the caller give up on those.
    """

    def __init__(self, server: Server, action: Callable[[Database], T], *, write: bool) -> None:
        self._driver = _server_driver()
        self._outcome: list[T] = []
        self._error: Exception | None = None
        self._abandoned = False
        self._set_timeout(self._driver.CONNECT_WAIT)
        self._thread = threading.Thread(
            target=self._run, args=(server, action, write), name="muster-history", daemon=True
        )
        self._thread.start()
        _threads.add(self._thread)

    def is_over(self) -> bool:
        return not self._thread.is_alive() or monotonic() > self._deadline

    def result(self) -> T:
        while not self.is_over():
            self._thread.join(0.1)  # The thread may bring the deadline forward.
        if self._outcome:
            return self._outcome[0]
        self._abandoned = True
        raise self._error or HistoryError("the server does not answer")

    def _set_timeout(self, seconds: float) -> None:
        if self._abandoned:  # A late answer must never lead to a commit.
            raise HistoryError("nobody waits for this any more")
        self._deadline = monotonic() + seconds + _GRACE

    def _run(self, server: Server, action: Callable[[Database], T], write: bool) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                with self._driver.transaction(server, write, self._set_timeout) as db:
                    result = action(db)
            except Exception as error:
                if tries_left and isinstance(error, LockedError):
                    continue
                self._error = error
            else:
                self._outcome.append(result)
            return


def _finish_before_fork() -> None:
    """A child would inherit locks held by libpq and OpenSSL. A waiting thread holds none."""
    for thread in list(_threads):
        thread.join(_WAIT_BEFORE_FORK)
    _threads.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_before_fork)
