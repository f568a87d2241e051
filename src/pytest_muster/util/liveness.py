"""Tells whether a process still runs."""

from __future__ import annotations

import contextlib
import sys


def is_alive(pid: int) -> bool:
    """A process that has ended is not alive, even if nobody has waited for it yet."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
            return not file.read().rpartition(b") ")[2].startswith(b"Z")
    else:
        import psutil  # Workers on Linux are spared this import.

        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
