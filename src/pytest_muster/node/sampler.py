"""Measures running tests from outside: their descendants' RAM, and the driver's GPU figures."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_muster.machine import limits
from pytest_muster.machine.gpus import Driver, Gpu, GpuError
from pytest_muster.machine.usage import gpu_share, proportional_ram
from pytest_muster.node.orders import GpuMemoryFreed, News, NodeUsage, Sampled
from pytest_muster.node.party import LocalGang, TestSample
from pytest_muster.util.clock import monotonic

Figures = dict[str, dict[int, int | None] | None]
_DUTY = 20  # rest this many times as long as a sample took
_TO_RETURN_MEMORY = 30.0
_TO_RETURN_UNATTRIBUTED_MEMORY = 3.0


class Sampler:
    def __init__(self, driver: Driver | None, gpus: Sequence[Gpu]) -> None:
        self.period = 0.02 if gpus else 0.1
        self.gpus = gpus
        self._driver = driver
        self._due = 0.0
        self._ram_due = 0.0
        self._ids_match = False  # whether the driver has been seen to name one of our processes
        self._taken: list[tuple[LocalGang, TestSample, Sampled]] = []
        self._strangers = {pid for pids in self.figures().values() for pid in pids or ()}
        self._available_at_first = limits.memory().available

    @property
    def has_samples(self) -> bool:
        return bool(self._taken)

    def figures(self) -> Figures:
        try:
            return {gpu.uuid: self._driver.usage(gpu) for gpu in self.gpus} if self._driver else {}
        except GpuError:
            return dict.fromkeys((gpu.uuid for gpu in self.gpus), None)

    def free(self) -> list[int]:
        """On each GPU. Empty if the driver fails."""
        with contextlib.suppress(GpuError):
            if self._driver:
                return list(map(self._driver.free, self.gpus))
        return []

    def level(self) -> NodeUsage:
        in_use = (gpu.total - free for gpu, free in zip(self.gpus, self.free(), strict=False))
        return NodeUsage(
            max(0, self._available_at_first - limits.memory().available), tuple(in_use)
        )

    def held_by_our_processes(self, figures: Iterable[Mapping[int, int | None]]) -> int:
        """Bytes of those that started after the run did, and that the driver still lists."""
        sizes = (
            size for pids in figures for pid, size in pids.items() if pid not in self._strangers
        )
        return sum(size or 0 for size in sizes) if self._ids_match else 0

    def take(self, parties: Iterable[LocalGang], now: float) -> None:
        if now < self._due:
            return
        trees = {
            party: party.processes()
            for party in parties
            if self.gpus or (party.stint and now - party.stint.began > self.period)
        }
        figures = self.figures() if trees else {}
        known = self._strangers.union(*trees.values())
        # In a container the driver may give the host's process ids, which match none of ours.
        foreign = any(pid not in known for pids in figures.values() for pid in pids or ())
        sampled = monotonic()
        self._due = now + max(self.period, min(0.25, (sampled - now) * 4))
        for party, pids in trees.items():
            if party.stint is None:
                continue
            descendants = set(pids) - set(party.gang.pids)
            ram = sum(map(proportional_ram, descendants)) if now >= self._ram_due else 0
            shares = {gpu: gpu_share(figures[gpu], set(pids)) for gpu in figures}
            self._ids_match |= any(shares.values())
            if not descendants:  # the worker knows for itself whether it has started CUDA
                shares = {gpu: share or 0 for gpu, share in shares.items()}
            elif foreign and not self._ids_match:
                shares = dict.fromkeys(shares)
            if any(shares.values()):
                party.gpu_pids.update(pids)
            sample = Sampled(party.stint.test, ram // len(party.ranks), shares)
            self._taken.append((party, party.stint, sample))
        if now >= self._ram_due:
            self._ram_due = now + (monotonic() - sampled) * _DUTY

    def commit(self) -> Iterator[News]:
        """New peaks of tests that are still running. Other samples may belong to the next test."""
        taken, self._taken = self._taken, []
        for party, stint, sample in taken:
            if party.stint is stint and stint.is_peak(sample):
                yield party.number, party.ranks[0], sample


class _Awaited(NamedTuple):
    pids: set[int]
    held: int
    since: float
    free: int  # on all GPUs together, when it died


class GpuReleaseWaiter:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._awaited: dict[LocalGang, _Awaited] = {}

    def expect(self, party: LocalGang, held: int) -> None:
        """`held` is what it may have held on a GPU."""
        pids, free = party.gpu_pids | set(party.gang.pids), sum(self._sampler.free()) if held else 0
        self._awaited[party] = _Awaited(pids, held, monotonic(), free)

    def back(self, now: float) -> Iterator[News]:
        if not self._awaited:
            return
        figures = [pids or {} for pids in self._sampler.figures().values()]
        listed = {pid for pids in figures for pid in pids}
        free = sum(self._sampler.free())
        for party, (pids, held, since, free_at_death) in list(self._awaited.items()):
            complaint = ""
            if pids & listed:
                if now - since < _TO_RETURN_MEMORY:
                    continue
                complaint = (
                    f"the GPU driver still lists process {min(pids & listed)}, which is dead"
                )
            elif held and now - since < _TO_RETURN_UNATTRIBUTED_MEMORY:
                # A driver may drop a process from its list before it has the memory back.
                ours = self._sampler.held_by_our_processes(figures)
                unexplained = sum(gpu.free for gpu in self._sampler.gpus) - free - ours
                if unexplained > held // 4 and free < free_at_death + held // 2:
                    continue
            del self._awaited[party]
            yield party.number, party.ranks[0], GpuMemoryFreed(complaint)
