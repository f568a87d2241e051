"""Samples the memory of launched ranks from outside."""

from __future__ import annotations

from collections.abc import Mapping
from time import monotonic

from pytest_muster.machine.gpus import Driver, GpuError
from pytest_muster.machine.usage import gpu_share, proportional_ram, ram
from pytest_muster.processes import tree
from pytest_muster.tools.launch.results import RankResult

_DUTY = 10  # rest this many times as long as a sample took
_LONGEST_REST = 0.5


def note_memory(rank: RankResult, size: int) -> None:
    rank.peak_memory_bytes = max(size, rank.peak_memory_bytes or 0)


class Peaks:
    def __init__(self, ranks: Mapping[int, RankResult], driver: Driver | None) -> None:
        self._ranks = ranks
        self._driver = driver
        self._due = 0.0

    def sample(self, pids: Mapping[int, int]) -> None:
        if (began := monotonic()) < self._due:
            return
        try:
            figures = list(map(self._driver.usage, self._driver.gpus)) if self._driver else []
        except GpuError:
            figures = []
        for number, pid in pids.items():
            rank, others = self._ranks[number], tree.descendants(pid)
            if own := ram(pid):
                note_memory(rank, max(own.peak, own.now + sum(map(proportional_ram, others))))
            # Zero stays unknown: in a container, the driver may list the host's process ids.
            if held := sum(gpu_share(each, {pid, *others}) or 0 for each in figures):
                rank.peak_gpu_memory_bytes = max(held, rank.peak_gpu_memory_bytes or 0)
        self._due = monotonic() + min(_LONGEST_REST, (monotonic() - began) * _DUTY)
