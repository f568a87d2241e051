"""Turns file events into lists of changed files, one for each burst of saves."""

from __future__ import annotations

import contextlib
import os
import stat
import time
import zlib
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pytest_muster.tools.watch import folders, interrupts
from pytest_muster.util.clock import monotonic
from pytest_muster.util.files import PROJECT_FILES

_QUIET = 0.1  # A burst is over after this many seconds without an event.
_LONGEST_BURST = 5.0
_MOST_TRIES = 20
_LIMIT_HINT = (
    "raise fs.inotify.max_user_watches and fs.inotify.max_user_instances with sysctl, have git "
    "ignore large folders, or set WATCHFILES_FORCE_POLLING=1"
)


class CannotWatchError(Exception):
    """The text says why, and what to do about it."""


class FileChange(NamedTuple):
    path: Path
    is_new: bool = False
    has_same_text: bool = False  # This is known only of source files.


class _Stamp(NamedTuple):
    status: tuple[int, int, int]
    checksum: int | None


def is_source(path: Path) -> bool:
    return path.suffix == ".py" or path.name in PROJECT_FILES


class FileChanges:
    """Owns the watches, and the last known state of each file.

    An event only says where to look, so a file that came and went is no change.
    """

    def __init__(self, roots: list[Path], reports: set[Path]) -> None:
        self._roots = roots
        self._reports = reports
        self._folders: set[Path] = set()
        self._events: Generator[set[tuple[Any, str]]] | None = None
        self._touched: set[Path] = set()
        self._first_event = self._last_event = 0.0
        self._was_git_busy = False
        self._stamps: dict[Path, _Stamp] = {}
        self._compare(self._watch_anew())

    def close(self) -> None:
        if self._events:
            self._events.close()

    def take(self, *, at_once: bool = False) -> list[FileChange]:
        """Returns nothing while a burst goes on, unless `at_once`."""
        assert self._events
        self._note(next(self._events))
        if not self._touched or not (at_once or self._is_burst_over()):
            return []
        touched, self._touched = self._touched, set()
        if any(path in self._folders or os.path.isdir(path) for path in touched):
            touched |= self._watch_anew() | self._stamps.keys()
        return self._compare(touched)

    def take_all(self) -> list[FileChange]:
        """Returns every change so far. The library's thread needs a moment to pass events on."""
        time.sleep(_QUIET / 2)
        return self.take(at_once=True)

    def _note(self, events: set[tuple[Any, str]]) -> None:
        for path in (Path(name) for _, name in events):
            if folders.is_ignored(path) and path not in self._roots:
                continue
            if not self._touched:
                self._first_event = monotonic()
            # A file that a test writes all the time must not hold up a save.
            if is_source(path) or path not in self._touched:
                self._last_event = monotonic()
            self._touched.add(path)

    def _is_burst_over(self) -> bool:
        now = monotonic()
        is_git_busy = any(os.path.exists(root / ".git/index.lock") for root in self._roots)
        # The events of git's last writes may arrive after its lock is gone.
        if is_git_busy or self._was_git_busy:
            self._last_event = now
        self._was_git_busy = is_git_busy
        return now - self._last_event > _QUIET or now - self._first_event > _LONGEST_BURST

    def _watch_anew(self) -> set[Path]:
        """Watch each folder by itself, so that ignored ones cost nothing. Returns their files."""
        found = self._find_folders()
        for _ in range(_MOST_TRIES):
            self.close()
            self._folders = found
            try:
                self._events = _events_in(found)
                with interrupts.held():  # The watches and the library's thread start only now.
                    self._note(next(self._events))
                failure = None
            except (OSError, RuntimeError) as error:
                failure = error
            # Folders that came or went meanwhile have caused no event, or have caused the error.
            if (found := self._find_folders()) == self._folders:
                break
        if failure:
            raise CannotWatchError(_explain(failure, len(found)))
        return {Path(entry) for folder in found for entry in folders.entries(folder)}

    def _find_folders(self) -> set[Path]:
        return {folder for root in self._roots for folder in folders.folders_below(root)}

    def _compare(self, paths: Iterable[Path]) -> list[FileChange]:
        changes = []
        for path in sorted(set(paths) - self._reports):
            before = self._stamps.pop(path, None)
            if after := _stamp(path, before):
                self._stamps[path] = after
            if before != after:
                is_same = bool(before and after and before.checksum == after.checksum)
                changes.append(FileChange(path, before is None, is_same and is_source(path)))
        return changes


def _stamp(path: Path, before: _Stamp | None) -> _Stamp | None:
    with contextlib.suppress(OSError):
        found = path.stat()
        status = found.st_mtime_ns, found.st_size, found.st_ino
        if before and before.status == status:
            return before
        if stat.S_ISREG(found.st_mode) and not folders.is_ignored(path):
            return _Stamp(status, zlib.crc32(path.read_bytes()) if is_source(path) else None)
    return None


def _events_in(watched: set[Path]) -> Generator[set[tuple[Any, str]]]:
    try:
        import watchfiles
    except ImportError:
        raise CannotWatchError(
            "muster watch needs watchfiles, from the extra `watch`: pip install watchfiles"
        ) from None
    events: Generator[set[tuple[Any, str]]] = watchfiles.watch(
        *watched, watch_filter=None, recursive=False, ignore_permission_denied=False,
        debounce=1, step=1, rust_timeout=1, yield_on_timeout=True,
    )  # fmt: skip
    return events


def _explain(error: Exception, count: int) -> str:
    is_limit = any(words in str(error) for words in ("limit", "Too many open", "No space left"))
    if is_limit:
        return f"the system's inotify limit does not allow {count} more folders: {_LIMIT_HINT}"
    return f"cannot watch for changes: {error}"
