"""Chooses the folders and files to watch."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_muster.util.files import PROJECT_FILES
from pytest_muster.util.text import file_of

_IGNORED_FOLDER = re.compile(r"\..*|__pycache__|node_modules|site-packages|htmlcov|.*\.egg-info")
_MARKS_OF_IGNORED = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
# These are editors' swap, lock and backup files, and then what runs usually write.
_IGNORED_FILE = re.compile(
    r"\..*\.sw.|.*\.kate-swp|\.#.*|#.*#|.*~|.*___jb_\w+___|\.goutputstream-.*|\.nfs.*|\.DS_Store"
    r"|.*\.(tmp|bak|orig|pyc|log)|\.coverage(\..*)?|coverage\.(xml|json|lcov)|nohup\.out"
)
_REPORT_OPTION = re.compile(r"--(junit-?xml|html|log-file|report-log|muster-(html|debug))")


def roots_for(arguments: Sequence[str]) -> list[Path]:
    """Returns the project around the current folder, and those of tests that lie outside it."""
    roots = [_project_of(Path.cwd())]
    for word in arguments:
        path = Path(os.path.abspath(file_of(word)))
        is_test = os.path.isdir(path) or (path.suffix == ".py" and os.path.exists(path))
        if is_test and not any(map(path.is_relative_to, roots)):
            roots.append(_project_of(path if path.is_dir() else path.parent))
    return roots


def _project_of(folder: Path) -> Path:
    for each in folder, *folder.parents:
        is_root = any(os.path.exists(each / name) for name in (*PROJECT_FILES, ".git"))
        if is_root and each != Path.home():
            return each
    return folder


def reports_named_in(arguments: Sequence[str]) -> set[Path]:
    pairs = [word.split("=", 1) for word in arguments if "=" in word]
    return {
        Path(os.path.abspath(value))
        for name, value in (*pairs, *itertools.pairwise(arguments))
        if _REPORT_OPTION.fullmatch(name)
    }


def own_output() -> set[Path]:
    """Returns the files that this process's output is redirected to, where the system tells."""
    return {Path(os.path.realpath(f"/proc/self/fd/{descriptor}")) for descriptor in (1, 2)}


def is_ignored(path: Path) -> bool:
    """Judges by the name alone."""
    pattern = _IGNORED_FOLDER if os.path.isdir(path) else _IGNORED_FILE
    return bool(pattern.fullmatch(path.name))


def entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as found:
        yield from found


def folders_below(root: Path) -> Iterator[Path]:
    """Yields the root and its folders, apart from caches, environments and what git ignores."""
    asks_git = not _ignored_by_git(root, [root])  # A repository above may ignore the whole project.
    level = [root]
    while level:
        yield from level
        found = [
            Path(entry)
            for folder in level
            for entry in entries(folder)
            if entry.is_dir(follow_symlinks=False)
            and not _IGNORED_FOLDER.fullmatch(entry.name)
            and os.access(entry, os.R_OK)
        ]
        ignored = _ignored_by_git(root, found) if asks_git and found else set()
        level = []
        for folder in found:
            if folder in ignored or any(os.path.exists(folder / n) for n in _MARKS_OF_IGNORED):
                continue
            if os.path.exists(folder / ".git"):  # Only a submodule's own git answers for it.
                yield from folders_below(folder)
            else:
                level.append(folder)


def _ignored_by_git(root: Path, folders: list[Path]) -> set[Path]:
    try:
        answer = subprocess.run(
            ["git", "check-ignore", "--stdin", "-z"], cwd=root, capture_output=True,
            input=b"\0".join(map(os.fsencode, folders)),
        )  # fmt: skip
    except OSError:
        return set()
    return {Path(os.fsdecode(name)) for name in answer.stdout.split(b"\0") if name}
