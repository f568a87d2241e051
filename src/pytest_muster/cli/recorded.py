"""How a command finds and opens the history."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pytest_muster.cli.common import CommandError
from pytest_muster.history.location import DEFAULT, Location, Server, find_default, parse_location
from pytest_muster.history.store.database import Database, HistoryError, transaction


def add_history_option(parser: argparse.ArgumentParser) -> None:
    text = f"a file or a postgresql:// URL (default: {DEFAULT} in this folder or one above it)"
    parser.add_argument("--history", metavar="PLACE", help=text)


def locate_history(given: str | None, project: Path = Path()) -> Location | None:
    """Return where the history is or will be created, or None if it is off."""
    default = find_default(Path.cwd()) or project / DEFAULT
    try:
        found = default if given is None else parse_location(given)
    except ValueError as error:
        raise CommandError(f"--history: {error}") from None
    return replace(found, fallback=default) if isinstance(found, Server) else found


def find_history(given: str | None) -> Location:
    path = locate_history(given)
    if path is None:
        raise CommandError("--history: expected a file, as there is nothing to read when it is off")
    if isinstance(path, Path) and not path.exists():
        raise CommandError(f"there is no history at {path}; `pytest --muster` records one")
    return path


@contextmanager
def open_history(path: Location) -> Iterator[Database]:
    """A run cannot write while this is open, so leave it before printing."""
    try:
        with transaction(path) as db:
            yield db
    except HistoryError as error:
        raise CommandError(f"cannot read the history {path}: {error}") from None
