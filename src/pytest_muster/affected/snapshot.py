"""Describes the project's files, the variables and the packages as they are now."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
import time
from collections.abc import Container, Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_muster.startup import code
from pytest_muster.util.files import MIB

MOST_FILES = 100_000
MISSING, UNKNOWN = "", "?"  # Neither is a digest, and the second differs even from itself.
# A file system's clock may be this coarse, so a younger file can change and keep its times.
_SETTLED = 2 * 10**9
_TOOL_FOLDERS = frozenset({
    ".git", ".hg", ".svn", ".jj", ".muster", ".hypothesis", ".benchmarks", ".idea", ".vscode",
    ".tox", ".nox", ".ipynb_checkpoints", "__pycache__", "node_modules", "site-packages", "htmlcov",
})  # fmt: skip
_NOT_THE_PROJECT = frozenset({"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"})

Status = tuple[int, int, int]  # a file's inode, size and time of change


class Snapshot(NamedTuple):
    """What tests have passed with. Every value is a digest."""

    files: dict[str, str]  # those in the project's folder
    others: dict[str, str]  # files elsewhere that tests have used
    variables: dict[str, str]
    context: dict[str, str]  # A change in any of these reaches every test.
    read_unseen: set[str]  # files that something other than a test's Python code has opened


def digest_of(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=10).hexdigest()


class Files:
    """Owns each file's digest, and the status with which that is still good."""

    def __init__(self, known: dict[str, tuple[Status, str]]) -> None:
        self.began = time.time_ns()
        self.folders: list[str] = []  # those of the project that hold more than Python files
        self._known = known
        self._seen: dict[str, tuple[Status, str]] = {}

    def to_remember(self) -> dict[str, tuple[Status, str]]:
        settled = self.began - _SETTLED
        return {path: entry for path, entry in self._seen.items() if entry[0][2] < settled}

    def scan(self, root: str, own_files: Container[str]) -> dict[str, str] | None:
        """Returns None if there are too many. `own_files` are left out."""
        found: dict[str, str] = {}
        waiting = [root]
        while waiting:
            try:
                with os.scandir(folder := waiting.pop()) as listing:
                    entries = {entry.name: entry for entry in listing}
            except OSError:
                continue
            if folder != root and not _NOT_THE_PROJECT.isdisjoint(entries):
                continue
            if len(found) + len(entries) > MOST_FILES:
                return None
            if folder != root and _TOOL_FOLDERS.issuperset(entries):
                found[folder + os.sep] = "an empty folder"
            has_data = False
            for name, entry in entries.items():
                if name in _TOOL_FOLDERS or entry.path in own_files:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                else:
                    found[entry.path] = self.digest(entry.path)
                    has_data = has_data or not name.endswith(".py")
            self.folders += [folder] if has_data else []
        return found

    def digest(self, path: str) -> str:
        try:
            found = os.stat(path)
        except (OSError, ValueError):
            return MISSING
        status = found.st_ino, found.st_size, found.st_ctime_ns
        entry = self._known.get(path)
        if entry is None or entry[0] != status:
            entry = status, _read_digest(path, found)
        self._seen[path] = entry
        return entry[1]

    def is_untouched(self, path: str) -> bool:
        """Returns whether a file has stayed as it was when the run began."""
        try:
            found = os.stat(path)
        except (OSError, ValueError):
            return path not in self._seen
        if path in self._seen:
            return self._seen[path][0] == (found.st_ino, found.st_size, found.st_ctime_ns)
        return found.st_ctime_ns < self.began - 10**7


def _read_digest(path: str, found: os.stat_result) -> str:
    if not stat.S_ISREG(found.st_mode):
        return f"inode {found.st_ino}"
    if found.st_size <= MIB or path.endswith(".py"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return f"{digest_of(file.read())} {found.st_mode:o}"
    return f"{found.st_ino} {found.st_size} {found.st_ctime_ns} {found.st_mode:o}"


def permissions(digest: str) -> str:
    return digest.rpartition(" ")[2]


def packages() -> str:
    """A package that is installed again at the same version has new times."""
    found = []
    for folder in sys.path:
        if code.is_installed(folder + os.sep):
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                for entry in listing:
                    is_dated = entry.name.endswith(("-info", ".pth", ".py", ".so", ".egg-link"))
                    found.append((entry.path, entry.stat().st_mtime_ns if is_dated else 0))
    return digest_of(ascii(sorted({e for e in found if "__pycache__" not in e[0]})).encode())


def keyed(values: Mapping[str, object], key: bytes) -> dict[str, str]:
    return {
        name: hashlib.blake2b(ascii((name, value)).encode(), digest_size=10, key=key).hexdigest()
        for name, value in values.items()
    }


def users_key(beside: Path) -> bytes:
    """The key stays out of the project's folder if it can, as people copy and upload that."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    places = [Path(state, "pytest-muster", "key")] if os.path.isabs(state) else []
    for path in *places, Path(f"{beside}-key"):
        with contextlib.suppress(OSError):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                new = path.with_name(f"{path.name}{os.getpid()}")
                with open(os.open(new, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.write(os.urandom(32))
                with contextlib.suppress(FileExistsError):  # Another run has been quicker.
                    os.link(new, path)
                new.unlink()
            if len(key := path.read_bytes()) == 32:
                return key
    return os.urandom(32)
