"""Sums a run's usage samples into periods, so that a run of any length takes a fixed space."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import takewhile

from pytest_muster.history.records import UsagePeriod, UsageSample
from pytest_muster.history.store import bounds

_SHORTEST_PERIOD = 0.25


class UsageLog:
    """Owns the usage periods of every node. When there are too many, their length doubles."""

    def __init__(self, earlier: Iterable[UsagePeriod] = ()) -> None:
        self.version = 0  # This counts the changes.
        self._length = _SHORTEST_PERIOD
        # The key is a node and a period's number. Entries are in the order of their versions.
        self._periods: dict[tuple[str, int], tuple[int, UsagePeriod]] = {}
        self._last_sampled: dict[str, float | None] = {period.node: None for period in earlier}
        self._regrouped = 0
        self._regroup(earlier)

    def add(self, sample: UsageSample) -> None:
        node, at = sample.node, sample.at
        if node not in self._last_sampled and len(self._last_sampled) >= bounds.NODES:
            return
        since, self._last_sampled[node] = min(self._last_sampled.get(node) or at, at), at
        busy = min(sample.busy_slots, sample.slots)
        idle = {sample.short_of: (sample.slots - busy) * (at - since)}
        gpus = dict(sample.gpus)
        self._put(UsagePeriod(node, since, at, busy * (at - since), idle, sample.memory, gpus))
        room = min(
            bounds.USAGE_PERIODS_OF_NODE * len(self._last_sampled), bounds.USAGE_PERIODS_OF_RUN
        )
        while len(self._periods) > room:
            self._length *= 2
            self._regroup(self.all())

    def all(self) -> list[UsagePeriod]:
        periods = (period for _, period in self._periods.values())
        return sorted(periods, key=lambda period: (period.ended, period.node))

    def changes(self, version: int) -> tuple[list[tuple[int, UsagePeriod]], bool]:
        """Return the numbered periods that changed since `version`, and whether they are all."""
        newer = takewhile(lambda item: item[1][0] > version, reversed(self._periods.items()))
        return [(number, period) for (_, number), (_, period) in newer], version < self._regrouped

    def __len__(self) -> int:
        return len(self._periods)

    def _regroup(self, periods: Iterable[UsagePeriod]) -> None:
        self._periods.clear()
        for period in periods:
            self._put(period)
        self._regrouped = self.version

    def _put(self, period: UsagePeriod) -> None:
        key = period.node, int(period.ended // self._length)
        if known := self._periods.pop(key, None):
            period = _joined(known[1], period)
        self.version += 1
        self._periods[key] = self.version, period


def _joined(a: UsagePeriod, b: UsagePeriod) -> UsagePeriod:
    idle, gpus = dict(a.idle), dict(a.gpus)
    for reason, seconds in b.idle.items():
        idle[reason] = idle.get(reason, 0) + seconds
    for name, use in b.gpus.items():
        gpus[name] = max(gpus.get(name, use), use)
    started, ended = min(a.started, b.started), max(a.ended, b.ended)
    return UsagePeriod(a.node, started, ended, a.busy + b.busy, idle, max(a.memory, b.memory), gpus)
