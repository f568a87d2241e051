"""A run's readings, thinned as they come so that they never take more than a fixed room."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import takewhile

from pytest_muster.history.records import UsagePeriod, UsageSample
from pytest_muster.history.store import bounds

_SHORTEST_PERIOD = 0.25


class Loads:
    """One load for each node and period. When there are too many, periods get twice as long."""

    def __init__(self, earlier: Iterable[UsagePeriod] = ()) -> None:
        self.version = 0  # counts changes
        self._period = _SHORTEST_PERIOD
        # By node and period's number, with the version of its last change; in that order too.
        self._loads: dict[tuple[str, int], tuple[int, UsagePeriod]] = {}
        self._last_read: dict[str, float | None] = {load.node: None for load in earlier}
        self._regrouped = 0
        self._regroup(earlier)

    def add(self, reading: UsageSample) -> None:
        node, at = reading.node, reading.at
        if node not in self._last_read and len(self._last_read) >= bounds.NODES:
            return
        since, self._last_read[node] = min(self._last_read.get(node) or at, at), at
        busy = min(reading.busy_slots, reading.slots)
        idle = {reading.short_of: (reading.slots - busy) * (at - since)}
        gpus = dict(reading.gpus)
        self._put(UsagePeriod(node, since, at, busy * (at - since), idle, reading.memory, gpus))
        room = min(bounds.LOADS_OF_NODE * len(self._last_read), bounds.LOADS_OF_RUN)
        while len(self._loads) > room:
            self._period *= 2
            self._regroup(self.all())

    def all(self) -> list[UsagePeriod]:
        loads = (load for _, load in self._loads.values())
        return sorted(loads, key=lambda load: (load.ended, load.node))

    def changes(self, version: int) -> tuple[list[tuple[int, UsagePeriod]], bool]:
        """Each load that is newer, after its period's number, and whether these are all."""
        newer = takewhile(lambda item: item[1][0] > version, reversed(self._loads.items()))
        return [(period, load) for (_, period), (_, load) in newer], version < self._regrouped

    def __len__(self) -> int:
        return len(self._loads)

    def _regroup(self, loads: Iterable[UsagePeriod]) -> None:
        self._loads.clear()
        for load in loads:
            self._put(load)
        self._regrouped = self.version

    def _put(self, load: UsagePeriod) -> None:
        key = load.node, int(load.ended // self._period)
        if held := self._loads.pop(key, None):
            load = _joined(held[1], load)
        self.version += 1
        self._loads[key] = self.version, load


def _joined(a: UsagePeriod, b: UsagePeriod) -> UsagePeriod:
    idle, gpus = dict(a.idle), dict(a.gpus)
    for reason, seconds in b.idle.items():
        idle[reason] = idle.get(reason, 0) + seconds
    for name, use in b.gpus.items():
        gpus[name] = max(gpus.get(name, use), use)
    started, ended = min(a.started, b.started), max(a.ended, b.ended)
    return UsagePeriod(a.node, started, ended, a.busy + b.busy, idle, max(a.memory, b.memory), gpus)
