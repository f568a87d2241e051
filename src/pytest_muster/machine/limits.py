"""The cores and RAM that this process may use: the host's, cut down by affinity and cgroups."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")


class Memory(NamedTuple):
    total: int
    available: int


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []


def _counter(path: Path, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, in both versions, which can coexist."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            inner = Path(path.lstrip("/"))
            for folder in inner, *inner.parents:
                yield root / "sys/fs/cgroup" / (controllers and controller) / folder


def cores(root: Path = ROOT) -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for folder in _cgroups("cpu", root):
        quota = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limit or 1 for limit in limits)


def memory(root: Path = ROOT) -> Memory:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    available = _counter(root / "proc/meminfo", "MemAvailable:") * 1024 or total
    for folder in _cgroups("memory", root):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # The page cache counts as usage, but the kernel frees it on demand.
            stat = folder / "memory.stat"
            used = _counter(stat, "anon") + _counter(stat, "total_rss") + _counter(stat, "shmem")
            total = min(total, int(limit[0]))
            available = min(available, max(0, int(limit[0]) - used))
    return Memory(total, min(total, available))


def free_tasks(wanted: int, root: Path = ROOT) -> int:
    """How many of so many more processes and threads the cgroups allow."""
    for folder in _cgroups("pids", root):
        words = _words(folder / "pids.max") + _words(folder / "pids.current")
        if len(words) == 2 and words[0].isdigit():
            wanted = min(wanted, int(words[0]) - int(words[1]))
    return wanted


def out_of_memory_kills(root: Path = ROOT) -> int:
    """How many processes the kernel has killed for lack of memory, in any cgroup."""
    return _counter(root / "proc/vmstat", "oom_kill")
