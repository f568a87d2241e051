"""Folders outside a gang's own, which whoever kills the gang removes."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

PREFIX = "muster-"
_NOTE = "remove-at-end-"


def note(path: str, gang_folder: str) -> None:
    with contextlib.suppress(OSError):
        os.symlink(path, Path(gang_folder, _NOTE + Path(path).name))


def remove(folder: str | Path) -> None:
    """Remove what was noted in a gang's folder, or in those of a run's gangs."""
    with contextlib.suppress(OSError):
        for link in [*Path(folder).glob(f"{_NOTE}*"), *Path(folder).glob(f"*/{_NOTE}*")]:
            with contextlib.suppress(OSError):
                if (target := link.readlink()).name.startswith(PREFIX):
                    shutil.rmtree(target, ignore_errors=True)
                link.unlink()
