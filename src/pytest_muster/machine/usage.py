"""How much memory processes hold right now."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Mapping
from os import close, read, write  # A test may replace these functions in `os`.
from os import open as open_file
from typing import NamedTuple

PROC = "/proc"
_FIELDS = re.compile(rb"^(VmHWM|VmRSS|RssAnon|RssFile|RssShmem):\s*(\d+)", re.MULTILINE)


class Ram(NamedTuple):
    """Resident bytes, without mapped files such as libraries, which can be shared or dropped."""

    now: int
    peak: int


def ram(pid: int | str = "self") -> Ram | None:
    # ru_maxrss would not do, because a child inherits it from its parent.
    try:
        descriptor = open_file(f"{PROC}/{pid}/status", os.O_RDONLY)
    except OSError:
        return None
    try:
        sizes = {name: int(size) << 10 for name, size in _FIELDS.findall(read(descriptor, 1 << 14))}
    except OSError:
        return None
    finally:
        close(descriptor)
    if len(sizes) < 5:  # gVisor gives only the whole resident size.
        return Ram(sizes[b"VmRSS"], sizes[b"VmRSS"]) if b"VmRSS" in sizes else None
    now = sizes[b"RssAnon"] + sizes[b"RssShmem"]
    return Ram(now, max(now, sizes[b"VmHWM"] - sizes[b"RssFile"]))


def reset_ram_peak() -> bool:
    with contextlib.suppress(OSError):
        descriptor = open_file(f"{PROC}/self/clear_refs", os.O_WRONLY)
        try:
            return write(descriptor, b"5") == 1
        finally:
            close(descriptor)
    return False


def proportional_ram(pid: int) -> int:
    """A process's share of what it holds. It is slower than `ram`, but counts shared pages once."""
    with contextlib.suppress(OSError), open(f"{PROC}/{pid}/smaps_rollup", "rb") as file:
        if sizes := re.findall(rb"^Pss_(?:Anon|Shmem):\s*(\d+)", file.read(), re.MULTILINE):
            return sum(int(size) << 10 for size in sizes)
    whole = ram(pid)  # gVisor and old kernels give no shares.
    return whole.now if whole else 0


class SharedRam:
    """Owns the last total of `proportional_ram` for each number of processes.

    That takes some 15 ms for a process with torch, and many tests start the same children.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, int]] = {}  # the resident bytes, and the share of those

    def read(self, pids: Collection[int], *, is_exact: bool) -> int:
        resident = sum(size.now for size in map(ram, pids) if size)
        before, share = self._known.get(len(pids), (0, 0))
        if is_exact or abs(resident - before) > before // 20:
            share = sum(map(proportional_ram, pids))
            self._known[len(pids)] = resident, share
        return share


def gpu_share(figures: Mapping[int, int | None] | None, pids: Collection[int]) -> int | None:
    """What these processes hold by a driver's figures for one GPU. None means unknown."""
    if figures is None:
        return None
    sizes = [size for pid, size in figures.items() if pid in pids]
    return None if None in sizes else sum(size or 0 for size in sizes)
