"""Counts the processes that a test keeps at work, which is how many slots it takes.

A process that the test starts and ends counts whatever it does, as a worker does. One that has
started others, as a launcher has, or that outlasts the test, counts only while it computes.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from pytest_muster.processes import tree

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_BUSY = 1 / 4  # of a core
_NOTABLE = 1 / 4  # of a test's time; slots that it needs for less would mostly stand empty
_HELPERS = (b".resource_tracker", b"torch_shm_manager")


class ProcessStatus(NamedTuple):
    is_template: bool
    is_running: bool
    parent: int
    cpu_seconds: float


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"{tree.PROC}/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""


def command_of(pid: int) -> bytes:
    return _read(pid, "cmdline")


def statuses(pids: Iterable[int]) -> dict[int, ProcessStatus]:
    """Processes that have ended are left out."""
    found = {}
    for pid in pids:
        head, _, tail = _read(pid, "stat").rpartition(b")")
        if len(fields := tail.split()) > 12 and fields[0] not in b"ZX":
            is_template = head.partition(b"(")[2] == tree.TEMPLATE_NAME.encode()
            seconds = (int(fields[11]) + int(fields[12])) * _TICK
            found[pid] = ProcessStatus(is_template, fields[0] == b"R", int(fields[1]), seconds)
    return found


class _Moment(NamedTuple):
    busy: frozenset[int] = frozenset()
    childless: frozenset[int] = frozenset()


class Census:
    """Owns what the samples of one test have shown of its gang's descendants."""

    def __init__(self, began: float) -> None:
        self.seen: dict[
            int, ProcessStatus
        ] = {}  # in the last sample, without templates and helpers
        self._at = began
        self._seconds: dict[_Moment, float] = {}

    def add(self, below: dict[int, ProcessStatus], now: float) -> None:
        elapsed, self._at = now - self._at, now
        before = self.seen
        self.seen = seen = {
            pid: status
            for pid, status in below.items()
            if not (status.is_template or _is_helper(pid))
        }
        if not seen and any(each.is_template and each.is_running for each in below.values()):
            return  # The test waits for a template, which it need not do in another run.
        busy = frozenset(
            pid
            for pid in seen.keys() & before.keys()
            if seen[pid].cpu_seconds - before[pid].cpu_seconds >= elapsed * _BUSY
        )
        # Where a template has forked a launcher's ranks, that launcher only seems to have none.
        templates = {pid for pid, status in below.items() if status.is_template}
        launched = {pid for pid, status in seen.items() if status.parent in templates}
        childless = frozenset(launched or seen) - {status.parent for status in seen.values()}
        moment = _Moment(busy, childless)
        self._seconds[moment] = self._seconds.get(moment, 0.0) + elapsed

    def count(self, lasting: Collection[int]) -> int:
        """Returns the most that were at work together for a notable part of the test."""
        if not self._seconds:
            return 0
        seconds: Counter[int] = Counter()
        for (busy, childless), elapsed in self._seconds.items():
            seconds[len(busy | childless.difference(lasting))] += round(elapsed * 1e6)
        left = seconds.total() * _NOTABLE
        for count in sorted(seconds, reverse=True):
            if (left := left - seconds[count]) <= 0:
                return count
        return 0


def _is_helper(pid: int) -> bool:
    command = command_of(pid)
    return any(name in command for name in _HELPERS)
