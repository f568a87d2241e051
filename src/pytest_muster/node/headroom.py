"""How many workers the limits on open files and on processes leave room for."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
from pathlib import Path

from pytest_muster.machine import limits

_FILES_PER_WORKER = 5  # the channels to it and its reaper, two ends for tickets, and its output
_SPARE_FILES = 20  # for templates, the history, reports, and a gang that is starting
_TASKS_PER_WORKER = 5  # its reaper, its two threads, and two for its tests
_SPARE_TASKS = 4


def most_workers(wanted: int) -> int:
    by_files = (_free_descriptors() - _SPARE_FILES) // _FILES_PER_WORKER
    tasks = _free_tasks(_SPARE_TASKS + wanted * _TASKS_PER_WORKER)
    return max(1, min(wanted, by_files, (tasks - _SPARE_TASKS) // _TASKS_PER_WORKER))


def _free_descriptors() -> int:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # The supervisor raises the soft limit.
    with contextlib.suppress(OSError):
        if hard >= 0:
            return hard - len(os.listdir("/dev/fd"))
    return sys.maxsize


def _free_tasks(wanted: int) -> int:
    """Both limits count threads as well as processes."""
    free = limits.free_tasks(wanted)
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    with contextlib.suppress(OSError, ValueError, IndexError):
        if limit >= 0 and os.getuid() != 0:
            of_all_users = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
            if not of_all_users or limit - of_all_users < wanted:
                free = min(free, limit - _tasks_of_this_user())
    return free


def _tasks_of_this_user() -> int:
    count = 0
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{name}").st_uid == os.getuid():
                count += len(os.listdir(f"/proc/{name}/task"))
    return count
