"""Transactions on a PostgreSQL server, in the schema `muster`. It needs the extra `postgresql`.

Writers lock only the rows that they change, so a slow machine does not hold up the others.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pytest_muster.history.location import Server
from pytest_muster.history.store.database import (
    Database,
    EmptyError,
    HistoryError,
    LockedError,
    begin_up_to_date,
)
from pytest_muster.history.store.schema import POSTGRESQL

CONNECT_WAIT = 3
LOCK_WAIT = 5
STATEMENT_WAIT = 15
_ROWS_AT_ONCE = 2_000
_MIGRATION_LOCK = int.from_bytes(b"muster", "big")


@functools.cache
def _translate(sql: str) -> str:
    """Turn sqlite3's placeholders into psycopg's."""
    sql = sql.replace("%", "%%").replace("?", "%s")
    return re.sub(r"(?<![:\w']):(\w+)", r"%(\1)s", sql)


class _Translator:
    def __init__(self, connection: psycopg.Connection[Any], set_timeout: Callable[[float], None]):
        self._connection = connection
        self._set_timeout = set_timeout

    def execute(self, sql: str, values: Any = (), /) -> Any:
        self._set_timeout(STATEMENT_WAIT)
        return self._connection.execute(_translate(sql), values)

    def executemany(self, sql: str, rows: Iterable[Any], /) -> None:
        remaining = iter(rows)
        while batch := list(islice(remaining, _ROWS_AT_ONCE)):
            self._set_timeout(STATEMENT_WAIT)
            self._connection.cursor().executemany(_translate(sql), batch)


@contextmanager
def transaction(
    server: Server, write: bool, set_timeout: Callable[[float], None] = lambda seconds: None
) -> Iterator[Database]:
    """Before each request, `set_timeout` gets the seconds allowed for it, and may raise."""
    try:
        with closing(_connect(server, set_timeout)) as connection:
            db = _Translator(connection, set_timeout)
            if not write and not db.execute(POSTGRESQL.list_tables).fetchone():
                raise EmptyError("nothing has been recorded in it")
            mode = "READ COMMITTED" if write else "REPEATABLE READ"
            begin_up_to_date(db, lambda: _begin(db, mode), lambda: _begin_exclusive(db))
            yield db
            db.execute("COMMIT")
    except (psycopg.errors.DeadlockDetected, psycopg.errors.LockNotAvailable):
        raise LockedError("it is locked") from None
    except (psycopg.Error, UnicodeError) as error:  # A malformed host name raises the second.
        # The cause is dropped, because the driver's frames hold the password.
        raise HistoryError(" ".join(str(error).partition("\n")[0].split())) from None


def _connect(server: Server, set_timeout: Callable[[float], None]) -> psycopg.Connection[Any]:
    try:
        given: Mapping[str, Any] = conninfo_to_dict(server.url)
        wait = int(given.get("connect_timeout") or os.getenv("PGCONNECT_TIMEOUT") or CONNECT_WAIT)
    except (psycopg.Error, ValueError):
        # The driver's message quotes the malformed part, which may be the password.
        raise HistoryError(
            "its URL is malformed or has an unknown parameter;"
            " in a password, write % as %25, & as %26, = as %3D and a space as %20"
        ) from None
    wait = wait if wait > 0 else CONNECT_WAIT
    set_timeout(wait * (given.get("host", "").count(",") + 1))
    settings = {"fallback_application_name": "pytest-muster", **given}
    settings |= {"connect_timeout": wait, "client_encoding": "UTF8"}
    # Nothing is prepared or set for longer than a transaction, which a pooler would not keep.
    return psycopg.connect(autocommit=True, prepare_threshold=None, **settings)


def _begin(db: Database, mode: str) -> None:
    db.execute(
        f"""BEGIN ISOLATION LEVEL {mode};
        SET LOCAL search_path = muster;
        SET LOCAL synchronous_commit = off;
        SET LOCAL lock_timeout = '{LOCK_WAIT}s';
        SET LOCAL statement_timeout = '{STATEMENT_WAIT}s';
        SET LOCAL idle_in_transaction_session_timeout = '{2 * STATEMENT_WAIT}s'"""
    )


def _begin_exclusive(db: Database) -> None:
    _begin(db, "READ COMMITTED")
    db.execute("SELECT pg_advisory_xact_lock(?)", (_MIGRATION_LOCK,))
    # IF NOT EXISTS would need the right to create a schema, even where this one exists.
    if not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'muster'").fetchone():
        db.execute("CREATE SCHEMA muster")
