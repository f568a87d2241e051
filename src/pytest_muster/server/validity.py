"""Tells whether imports that were made earlier are what they would be now.

This is checked at each request. A watcher could be late, and a stale answer is a wrong one.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pytest_muster.compat.cpython import namespace
from pytest_muster.server.orders import Command
from pytest_muster.startup import code, environment
from pytest_muster.startup.preloading import ImportRecord, checksum

_State = tuple[int, int, int] | None
_CHANGED_MEANWHILE = (0, 0, 0)  # No file is ever in this state.


class Validity(NamedTuple):
    """What the imports of one process of the server have depended on."""

    files: dict[str, _State]
    data: dict[str, int | None]  # the checksums of files that are not installed
    variables: dict[str, str | None]  # as the client had them
    folder: str | None
    argv: list[str] | None
    modules: frozenset[str]
    shadows: dict[str, set[str]]  # for each of the project's folders on the import path
    names: frozenset[str]  # A file there with one of these names would replace a module.

    @classmethod
    def of(
        cls, records: list[ImportRecord], files: set[str], command: Command, began: int
    ) -> Validity:
        """`files` were loaded by these imports, which began at this time in nanoseconds."""
        modules = frozenset(name for each in records for name in each.modules)
        names = frozenset(
            {n for n in modules if "." not in n}.union(*(r.not_found for r in records))
        )
        read = {os.fsdecode(name) for each in records for name in each.variables_read}
        data = (path for each in records for path in each.library_data if not os.path.isdir(path))
        states = {path: _state(path) for path in files.union(data)}
        meanwhile = range(began, time.time_ns())
        return cls(
            {p: _CHANGED_MEANWHILE if s and s[2] in meanwhile else s for p, s in states.items()},
            {path: found for each in records for path, found in each.files_read.items()},
            {name: command.environment.get(name) for name in read},
            next((each.working_folder for each in records if each.working_folder), None),
            command.argv if any(each.reads_arguments for each in records) else None,
            modules,
            {folder: _module_names(folder) & names for folder in _path(is_installed=False)},
            names,
        )

    def holds_for(self, command: Command) -> bool:
        return (
            self.folder in (None, command.folder)
            and self.argv in (None, command.argv)
            and all(command.environment.get(name) == old for name, old in self.variables.items())
            and all(checksum(os.path.join(command.folder, p)) == c for p, c in self.data.items())
            and all(_module_names(path) & self.names == old for path, old in self.shadows.items())
        )

    def has_same_files(self) -> bool:
        return all(_state(path) == old for path, old in self.files.items())


def loaded_files() -> set[str]:
    """Returns the files of all modules and shared objects in this process."""
    modules = {namespace(module).get("__file__") for module in list(sys.modules.values())}
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    mapped = {line[line.index("/") :] for line in lines if " r-xp " in line and "/" in line}
    return mapped | {file for file in modules if isinstance(file, str) and os.path.isabs(file)}


def installation() -> object:
    """Returns a value that changes when a package is installed, upgraded or removed."""
    listings = {folder: _listing(folder) - {"__pycache__"} for folder in _path(is_installed=True)}
    hooks = (
        f"{f}/{name}" for f, names in listings.items() for name in names if name[-4:] == ".pth"
    )
    paths = *hooks, sys.executable, f"{sys.prefix}/pyvenv.cfg"
    return listings, {path: _state(path) for path in paths}


def changed_variables(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Returns those that may have been read unseen. `Validity` has those that Python saw read."""
    return sorted(filter(environment.may_be_read_natively, environment.changes(before, now)))


def _path(*, is_installed: bool) -> Iterable[str]:
    folders = (each for each in sys.path if not code.is_internal(each + os.sep))
    return (each for each in folders if code.is_installed(each + os.sep) == is_installed)


def _listing(folder: str) -> set[str]:
    with contextlib.suppress(OSError):
        return set(os.listdir(folder))
    return set()


def _module_names(folder: str) -> set[str]:
    parts = (name.partition(".") for name in _listing(folder))
    return {name for name, dot, end in parts if not dot or end.endswith(("py", "pyc", "so"))}


def _state(path: str) -> _State:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns
