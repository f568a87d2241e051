"""The cores and RAM that this process may use: the host's, cut down by affinity and cgroups."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
_IN_USE = ("anon", "total_rss", "shmem", "pagetables", "kernel_stack", "slab_unreclaimable")


class Memory(NamedTuple):
    total: int
    available: int


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []


def _counter(path: Path, *names: str) -> int:
    words = _words(path)
    return sum(int(words[words.index(name) + 1]) for name in names if name in words)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, in both versions, which can coexist."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            inner = Path(path.lstrip("/"))
            for folder in inner, *inner.parents:
                yield root / "sys/fs/cgroup" / (controllers and controller) / folder


def affinity() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def _quotas(root: Path) -> Iterator[tuple[int, Path]]:
    for folder in _cgroups("cpu", root):
        quota = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdigit():
            yield math.ceil(int(quota[0]) / int(quota[1])) or 1, folder


def _cores_allowed(root: Path) -> int:
    return min([len(affinity()), *(quota for quota, _ in _quotas(root))])


def cores(root: Path = ROOT) -> int:
    """Slurm may give a job some of a node's CPUs, and yet not keep it from the others."""
    allowed, given = _cores_allowed(root), os.environ.get("SLURM_CPUS_ON_NODE", "")
    return min(allowed, int(given) or allowed) if given.isdecimal() else allowed


def cpu_group(root: Path = ROOT) -> str:
    """Names the Slurm step or the cgroup that has fewer CPUs than this process can run on."""
    if cores(root) < _cores_allowed(root):
        return f"slurm {os.environ.get('SLURM_JOB_ID', '')}.{os.environ.get('SLURM_STEP_ID', '')}"
    return _tightest(_quotas(root), len(affinity()))


def memory_group(root: Path = ROOT) -> str:
    return _tightest(_memory_limits(root, "memory.max", "memory.limit_in_bytes"), physical_memory())


def _tightest(limits: Iterable[tuple[int, Path]], without: int) -> str:
    limit, folder = min(limits, default=(without, ROOT))
    # A container sees its cgroup under another path, but with the same inode.
    return str(folder.stat().st_ino) if limit < without else ""


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def memory(root: Path = ROOT) -> Memory:
    total, available = _memory(root, "memory.max", "memory.limit_in_bytes")
    if on_gpus := _free_on_gpus(root):
        available = min(
            available, _counter(root / "proc/meminfo", "MemAvailable:") * 1024 - on_gpus
        )
    if common := common_limit(root):  # Tests that fill the budget must keep clear of that limit.
        available = min(available, max(common.available - common.total // 8, common.available // 2))
    return Memory(total, max(1, available))


def common_limit(root: Path = ROOT) -> Memory | None:
    """The limit at which the kernel kills all of our processes together, or slows them all."""
    for folder in _cgroups("memory", root):
        kills_all = _words(folder / "memory.oom.group") == ["1"]
        if kills_all or "".join(_words(folder / "memory.high")).isdigit():
            return _memory(root, "memory.max", "memory.high")
    return None


def _free_on_gpus(root: Path) -> int:
    """GH200 and GB200 give GPU memory to Linux as nodes without cores, and it counts as RAM."""
    if not (root / "proc/driver/nvidia").exists():
        return 0
    nodes = (root / "sys/devices/system/node").glob("node[0-9]*")
    without_cores = (node for node in nodes if not _words(node / "cpulist"))
    return sum(_counter(node / "meminfo", "MemFree:") for node in without_cores) * 1024


def _memory_limits(root: Path, *limit_files: str) -> Iterator[tuple[int, Path]]:
    for folder in _cgroups("memory", root):
        words = (word for name in limit_files for word in _words(folder / name))
        if limit := min(map(int, filter(str.isdigit, words)), default=0):
            yield limit, folder


def _memory(root: Path, *limit_files: str) -> Memory:
    total = physical_memory()
    available = _counter(root / "proc/meminfo", "MemAvailable:") * 1024 or total
    for limit, folder in _memory_limits(root, *limit_files):
        # The page cache counts as usage, but the kernel frees it on demand.
        used = _counter(folder / "memory.stat", *_IN_USE)
        total = min(total, limit)
        available = min(available, max(0, limit - used))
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
