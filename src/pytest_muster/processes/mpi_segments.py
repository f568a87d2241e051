"""The shared memory that MPICH leaves behind when it is killed."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from pathlib import Path


def of_process(pid: int) -> set[str]:
    try:
        maps = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return set()
    return set(map(os.fsdecode, re.findall(rb"/dev/shm/mpich_shm_\w+", maps)))


def unlink(*pids: int) -> None:
    """Call this once all processes have attached the segments. A kill loses their names."""
    if not glob.glob("/dev/shm/mpich_shm_*"):  # This is much quicker than reading the maps.
        return
    for path in {path for pid in pids for path in of_process(pid)}:
        with contextlib.suppress(OSError):
            os.unlink(path)
