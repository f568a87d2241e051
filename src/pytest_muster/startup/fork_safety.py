"""Whether a process is fit to fork, judged by what the system says that it holds."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
import time
from collections.abc import Iterator
from fcntl import F_GETFL, fcntl
from pathlib import Path
from typing import NamedTuple

from pytest_muster.frameworks import runtimes, threads
from pytest_muster.processes import tree
from pytest_muster.startup import environment
from pytest_muster.util.clock import monotonic

_HARMLESS_CLASSES = ("TMonitor",)  # tqdm's: nothing waits for it
_HARMLESS_NAMES = ("jemalloc_bg_thd",)  # restarted in the child
_TO_END = 1.0
_LOOKS = 25


class Resources(NamedTuple):
    """What a process holds that its forks would lack, or would have to share."""

    threads: set[int]
    files: set[tuple[int, int, int]]
    mappings: set[bytes]
    children: set[int]

    @classmethod
    def now(cls) -> Resources:
        return cls(running_threads(), _files(), _mappings(), set(tree.children(os.getpid())))

    @classmethod
    def at_start(cls) -> Resources:
        """Those that this process was started with, as far as can be told now."""
        inherited = {file for file in _files() if os.get_inheritable(file[0])}
        return cls({threading.get_native_id()}, inherited, set(), set())


def harm_since(before: Resources) -> str | None:
    """Why this process is no longer fit to fork, as what the culprit does."""
    if runtime := runtimes.started():
        return f"starts {runtime}"
    now = Resources.now()
    if outliving_a_fork(now.threads - before.threads):
        return "starts a thread"
    if any(map(_is_alive, now.children - before.children)):
        return "starts a process"
    if now.files - before.files:
        return "keeps a socket, a pipe or a writable file open"
    if now.mappings - before.mappings:
        return "maps shared memory"
    return None


def open_descriptors() -> Iterator[tuple[int, os.stat_result, int]]:
    """Each open descriptor beyond the standard three, with its file's status and its flags."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        try:
            found = descriptor, os.fstat(descriptor), fcntl(descriptor, F_GETFL)
        except OSError:  # This is the one that listed the folder.
            continue
        if descriptor > 2:
            yield found


def _files() -> set[tuple[int, int, int]]:
    def can_be_shared(mode: int, flags: int) -> bool:
        # A fork opens a read-only file anew, and appending needs no common position.
        is_harmless = flags & os.O_APPEND or not flags & (os.O_WRONLY | os.O_RDWR)
        return stat.S_ISCHR(mode) or stat.S_ISDIR(mode) or bool(stat.S_ISREG(mode) and is_harmless)

    return {
        (descriptor, status.st_dev, status.st_ino)
        for descriptor, status, flags in open_descriptors()
        if not can_be_shared(status.st_mode, flags)
    }


def _mappings() -> set[bytes]:
    with contextlib.suppress(FileNotFoundError):
        lines = Path("/proc/self/maps").read_bytes().splitlines()
        return {line for line in lines if b" rw-s " in line and b" /dev/nvidia" not in line}
    return set()


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return b"(zombie)" not in Path(f"/proc/{pid}/status").read_bytes()
    return False


def running_threads() -> set[int]:
    with contextlib.suppress(FileNotFoundError):
        return set(map(int, os.listdir("/proc/self/task")))
    return {thread.native_id for thread in threading.enumerate() if thread.native_id}


def outliving_a_fork(candidates: set[int]) -> set[int]:
    """Those candidates that are not pools which stop, or can be stopped, for a fork."""
    harmless = {
        thread.native_id
        for thread in threading.enumerate()
        if type(thread).__name__ in _HARMLESS_CLASSES
    }
    left = {each for each in candidates & running_threads() if each not in harmless}
    left = {each for each in left if _read(each, "comm") not in _HARMLESS_NAMES}
    if left:
        before = environment.snapshot()
        threads.pause_openmp()
        # threadpoolctl sets a variable as it loads, which workers that collect would lack.
        environment.apply(environment.changes(environment.snapshot(), before))
    if left & running_threads():
        os.waitpid(tree.fork(lambda: 0), 0)  # OpenBLAS and others stop theirs at any fork
    # One that is on its way out may be waiting for a core. One that sleeps on is here to stay.
    deadline, seen_asleep = monotonic() + _TO_END, 0
    while (left := left & running_threads()) and seen_asleep < _LOOKS and monotonic() < deadline:
        all_sleep = all("(sleeping)" in _read(thread, "status") for thread in left)
        seen_asleep = seen_asleep + 1 if all_sleep else 0
        time.sleep(0.002)
    return left


def _read(thread: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/self/task/{thread}/{name}").read_text(errors="replace").strip()
    return ""
