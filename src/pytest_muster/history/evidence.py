"""What a run's verdicts rest on, so that a resumed run can tell whether they still hold."""

from __future__ import annotations

import hashlib
import os
import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pytest_muster.history.origin import files_not_as_committed
from pytest_muster.history.records import Run
from pytest_muster.util.digest import short_digest
from pytest_muster.util.files import MIB

_CODE = (
    ".py", ".pyx", ".pxd", ".pth", ".so", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".rs",
    ".sh", ".toml", ".ini", ".cfg",
)  # fmt: skip
_OUTPUT = (".xml", ".html", ".log", ".out", ".err", ".pyc", ".sqlite3", ".sqlite3-journal")
_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages", "htmlcov")
# Every run pays for this, so past these bounds a file's size and time stand for its content.
_READ_OF_FILE, _READ_IN_ALL = MIB, 16 * MIB
_MOST_ENTRIES = 100_000
_MOST_DATA_FILES = 500


class _TooManyFiles(Exception):
    pass


class _Reader:
    """Owns the bounds on what one look at the tree may cost."""

    def __init__(self) -> None:
        self._bytes_left, self._entries_left = _READ_IN_ALL, _MOST_ENTRIES

    def walk(self, top: Path) -> Iterator[str]:
        for folder, folders, files in os.walk(top):
            self._entries_left -= len(folders) + len(files)
            if self._entries_left < 0:
                raise _TooManyFiles
            is_foreign = "pyvenv.cfg" in files or "CACHEDIR.TAG" in files or "conda-meta" in folders
            if is_foreign and folder != str(top):
                folders.clear()
                continue
            folders[:] = [name for name in folders if name[0] != "." and name not in _NOT_SOURCE]
            yield from (os.path.join(folder, name) for name in files if name[0] != ".")

    def state(self, file: str) -> tuple[int, str]:
        """Return the size, and a mark that changes with the content."""
        try:
            found = os.stat(file)
            if not stat.S_ISREG(found.st_mode):
                return 0, "special"
            if found.st_size > min(_READ_OF_FILE, self._bytes_left):
                return found.st_size, f"@{found.st_mtime_ns}"
            self._bytes_left -= found.st_size
            return found.st_size, _digest_of_start(file, found.st_size)
        except OSError:
            return 0, "gone"


def _digest_of_start(file: str, size: int) -> str:
    with open(file, "rb") as stream:
        return hashlib.sha256(stream.read(size)).hexdigest()[:16]


def gather(root: Path, options: Mapping[str, object], ignored: Collection[str]) -> dict[str, Any]:
    """Describe the code and the options. The files in `ignored` are compared in another way."""
    reader, root = _Reader(), Path(os.path.realpath(root))
    tracked, others = files_not_as_committed(root) or ([], [root])
    on_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    outside = [p for p in map(Path, map(os.path.realpath, on_path)) if not p.is_relative_to(root)]

    def files_in(places: Iterable[Path]) -> set[str]:
        found = (reader.walk(place) if os.path.isdir(place) else [str(place)] for place in places)
        return {file for files in found for file in files if file not in ignored}

    try:
        # A file that git tracks is an input, even if it has the suffix of a report.
        loose = {file for file in files_in(others) if not file.endswith(_OUTPUT)}
        code = files_in(tracked) | {f for f in loose | files_in(outside) if f.endswith(_CODE)}
    except _TooManyFiles:
        return {}
    states = [(os.path.relpath(file, root), reader.state(file)) for file in sorted(code)]
    data = sorted(file for file in loose - code if os.path.splitext(file)[1])[:_MOST_DATA_FILES]
    return {
        "code": short_digest(states),
        "packages": short_digest([sys.version, _installed()]),
        "options": short_digest(sorted(options.items())),
        "data": {os.path.relpath(file, root): reader.state(file) for file in data},
    }


def _installed() -> list[str]:
    folders = (each for each in sys.path if each.endswith(("site-packages", "dist-packages")))
    return sorted({path.name for each in folders for path in Path(each).glob("*.dist-info")})


def why_outdated(run: Run, now: Mapping[str, Any], root: Path) -> str | None:
    """Say why the verdicts of `run` may no longer hold, or return None."""
    then = run.settings.evidence
    if not now:
        return f"the tree has over {_MOST_ENTRIES:,} files outside git, too many to compare"
    if not then:
        return f"run {run.id} has no record of its code and options"
    for part in "code", "packages", "options":
        if then[part] != now[part]:
            return f"the {part} {'has' if part == 'code' else 'have'} changed since run {run.id}"
    moments = [run.started, run.ended or 0, *(period.ended for period in run.usage)]
    last_seen = max(moments + [each.started + each.duration for each in run.attempts])
    for name, (size, mark) in then["data"].items():
        if _was_edited(os.path.join(os.path.realpath(root), name), size, mark, last_seen):
            return f"{name} has changed since run {run.id}"
    return None


def _was_edited(file: str, size: int, mark: str, last_seen: float) -> bool:
    """A file that changed while the run went on, or that only grew, is taken for its output."""
    try:
        found = os.stat(file)
        if found.st_ctime <= last_seen or not stat.S_ISREG(found.st_mode):
            return False
        if mark.startswith("@"):
            return mark != f"@{found.st_mtime_ns}"
        return mark != _digest_of_start(file, size)
    except OSError:
        return mark != "gone"
