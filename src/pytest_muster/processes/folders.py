"""A test may empty the temporary folder, and so remove the folders of the run."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

_IN_A_SHARED_FOLDER = ("muster-", "pytest-of-")  # Anyone could take these names once free.
_MOST_TRIES = 20  # The test may still be at it.


def restore(folder: Path) -> Path:
    """Make a folder and its parents, for this user alone, unless they are there."""
    for _ in range(_MOST_TRIES):
        with contextlib.suppress(FileNotFoundError):
            _make(folder)
            break
    return folder


def _is_open_to_all(folder: Path) -> bool:
    return bool(os.stat(folder).st_mode & stat.S_ISVTX)


def _make(folder: Path) -> None:
    try:
        owner = os.stat(folder).st_uid
    except FileNotFoundError:
        _make(folder.parent)
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        owner = os.stat(folder).st_uid
    if folder.name.startswith(_IN_A_SHARED_FOLDER):
        if owner not in (0, os.geteuid()) and os.geteuid() != 0 and _is_open_to_all(folder.parent):
            raise PermissionError(f"{folder} was removed, and another user has made it again")
    elif any(part.startswith(_IN_A_SHARED_FOLDER) for part in folder.parts[-3:-1]):
        _make(folder.parent)
