"""Measures how long a test's call waits for the processes that it has started."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from pytest_muster.node.census import ProcessStatus, command_of, statuses
from pytest_muster.protocol.messages import ChildKind


class ChildWaits:
    """Owns what the samples of one test have shown of those waits."""

    def __init__(self) -> None:
        self._at: float | None = None  # the last sample, while the test is in its call
        self._seconds: dict[frozenset[int], float] = defaultdict(float)  # by who was alive
        self._kinds: dict[int, ChildKind] = {}

    def enter_phase(self, phase: str, now: float) -> None:
        """The processes of a fixture's setup or teardown count as that fixture's time."""
        self._at = (self._at or now) if phase == "call" else None

    def add(self, below: Mapping[int, ProcessStatus], ranks: Collection[int], now: float) -> None:
        if self._at is None:
            return
        elapsed, self._at = max(0.0, now - self._at), now
        # A test that computes beside a server of its own is not waiting for it.
        if below and not all(rank.is_running for rank in statuses(ranks).values()):
            self._seconds[frozenset(below)] += elapsed
            for pid, status in below.items():
                # A fork may yet run another program.
                if self._kinds.get(pid, "fork") == "fork" and (command := command_of(pid)):
                    self._kinds[pid] = _kind(command, status.parent, ranks)

    def total(self, lasting: Collection[int]) -> tuple[float, dict[ChildKind, int]]:
        """Returns the seconds, and how many were seen of each kind, apart from `lasting` ones."""
        if not self._seconds:
            return 0.0, {}
        seconds = sum(time for pids, time in self._seconds.items() if pids.difference(lasting))
        return seconds, Counter(kind for pid, kind in self._kinds.items() if pid not in lasting)


def _kind(command: bytes, parent: int, ranks: Collection[int]) -> ChildKind:
    if b"pytest_muster.children" in command:
        return "warm"
    if command == command_of(parent):
        return "fork"
    if b"from multiprocessing." in command:
        return "multiprocessing"
    if os.path.basename(command.partition(b"\0")[0]).startswith((b"python", b"pypy")):
        return "python" if parent in ranks else "indirect"
    return "program"
