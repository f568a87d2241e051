"""Where runs that share a budget meet."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

USERS_FOLDER = "MUSTER_SHARE_FOLDER"


class Place(NamedTuple):
    path: Path
    is_private: bool

    @classmethod
    def of_user(cls) -> Place:
        # TMPDIR and XDG_RUNTIME_DIR differ between one user's shells, cron jobs and CI jobs.
        path = os.environ.get(USERS_FOLDER) or f"/tmp/muster-share-{os.geteuid()}"
        return cls(Path(os.path.abspath(path)), is_private=True)


def parse_place(text: str, base: Path) -> Place | None:
    if text in ("user", "off"):
        return Place.of_user() if text == "user" else None
    path = base / os.path.expanduser(text)
    # A mistyped word must not become a folder that nobody else looks in.
    if not text or not ("/" in text or path.is_dir()):
        raise ValueError("expected user, off, or the path of a folder, such as /var/lib/muster")
    return Place(path, is_private=False)
