"""Measures gangs from outside: their descendants' RAM, and the driver's GPU figures."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_muster.machine import limits
from pytest_muster.machine.gpus import Driver, Gpu, GpuError
from pytest_muster.machine.usage import gpu_share, proportional_ram
from pytest_muster.processes.supervisor import GangProcesses
from pytest_muster.protocol.messages import GangEvent, GpuMemoryFreed, NodeUsage, Sampled
from pytest_muster.util.clock import monotonic

Figures = dict[str, dict[int, int | None] | None]  # bytes by GPU and process; None is unknown
_REST_FACTOR = 20  # Sampling RAM rests this many times as long as the last sample took.
_TO_FREE_MEMORY = 30.0
_TO_FREE_UNATTRIBUTED_MEMORY = 3.0


@dataclass(slots=True)
class SampledTest:
    """The test that a gang's ranks on this machine are running."""

    number: int
    began: float
    ranks: set[int] = field(default_factory=set)  # those that are still in it
    peaks: dict[str, float] = field(default_factory=dict)

    def is_peak(self, sample: Sampled) -> bool:
        sizes = {"": sample.descendant_memory} | {
            gpu: float("inf") if size is None else size for gpu, size in sample.gpu_memory.items()
        }
        higher = {name: size for name, size in sizes.items() if size > self.peaks.get(name, 0)}
        self.peaks |= higher
        return bool(higher)


@dataclass(eq=False)
class SampledGang:
    number: int
    processes: GangProcesses
    ranks: range
    test: SampledTest | None = None
    gpu_pids: set[int] = field(default_factory=set)  # those that may have used a GPU

    def pids(self) -> list[int]:
        return [pid for index in range(len(self.ranks)) for pid in self.processes.processes(index)]


class Sampler:
    """Owns the schedule of samples, and those that have yet to be reported."""

    def __init__(self, driver: Driver | None, gpus: Sequence[Gpu]) -> None:
        self.period = 0.02 if gpus else 0.1
        self.gpus = gpus
        self._driver = driver
        self._due = self._ram_due = 0.0
        self._ids_match = False  # The driver has been seen to name one of our processes.
        self._taken: list[tuple[SampledGang, SampledTest, Sampled]] = []
        self._foreign_pids = {pid for pids in self.figures().values() for pid in pids or ()}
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
        """Returns the free bytes of each GPU, or nothing if the driver fails."""
        with contextlib.suppress(GpuError):
            if self._driver:
                return list(map(self._driver.free, self.gpus))
        return []

    def usage(self) -> NodeUsage:
        used = (gpu.total - free for gpu, free in zip(self.gpus, self.free(), strict=False))
        return NodeUsage(max(0, self._available_at_first - limits.memory().available), tuple(used))

    def held_by_our_processes(self, figures: Iterable[Mapping[int, int | None]]) -> int:
        """Returns the bytes of the listed processes that started after the run did."""
        sizes = (s for pids in figures for pid, s in pids.items() if pid not in self._foreign_pids)
        return sum(size or 0 for size in sizes) if self._ids_match else 0

    def take(self, gangs: Iterable[SampledGang], now: float) -> None:
        if now < self._due:
            return
        trees = {
            gang: gang.pids()
            for gang in gangs
            if self.gpus or (gang.test and now - gang.test.began > self.period)
        }
        figures = self.figures() if trees else {}
        known = self._foreign_pids.union(*trees.values())
        # In a container the driver may give the host's process ids, which match none of ours.
        has_unknown = any(pid not in known for pids in figures.values() for pid in pids or ())
        sampled = monotonic()
        self._due = now + max(self.period, min(0.25, (sampled - now) * 4))
        for gang, pids in trees.items():
            if gang.test is None:
                continue
            descendants = set(pids) - set(gang.processes.pids)
            ram = sum(map(proportional_ram, descendants)) if now >= self._ram_due else 0
            shares = {gpu: gpu_share(figures[gpu], set(pids)) for gpu in figures}
            self._ids_match |= any(shares.values())
            if not descendants:  # The worker knows for itself whether it has started CUDA.
                shares = {gpu: share or 0 for gpu, share in shares.items()}
            elif has_unknown and not self._ids_match:
                shares = dict.fromkeys(shares)
            if any(shares.values()):
                gang.gpu_pids.update(pids)
            sample = Sampled(gang.test.number, ram // len(gang.ranks), shares)
            self._taken.append((gang, gang.test, sample))
        if now >= self._ram_due:
            self._ram_due = now + (monotonic() - sampled) * _REST_FACTOR

    def commit(self) -> Iterator[GangEvent]:
        """Report new peaks of tests that still run. Other samples may belong to the next test."""
        taken, self._taken = self._taken, []
        for gang, test, sample in taken:
            if gang.test is test and test.is_peak(sample):
                yield GangEvent(gang.number, gang.ranks[0], sample)


class _Awaited(NamedTuple):
    pids: set[int]
    held: int
    since: float
    free: int  # on all GPUs together, when the gang exited


class GpuReleaseWaiter:
    """Owns the gangs that have exited, until the driver has taken their GPU memory back."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._awaited: dict[SampledGang, _Awaited] = {}

    def expect(self, gang: SampledGang, held: int) -> None:
        """`held` is what the gang may have held on a GPU."""
        pids = gang.gpu_pids | set(gang.processes.pids)
        free = sum(self._sampler.free()) if held else 0
        self._awaited[gang] = _Awaited(pids, held, monotonic(), free)

    def freed(self, now: float) -> Iterator[GangEvent]:
        if not self._awaited:
            return
        figures = [pids or {} for pids in self._sampler.figures().values()]
        listed = {pid for pids in figures for pid in pids}
        free = sum(self._sampler.free())
        for gang, (pids, held, since, free_at_exit) in list(self._awaited.items()):
            complaint = ""
            if dead := pids & listed:
                if now - since < _TO_FREE_MEMORY:
                    continue
                complaint = f"the GPU driver still lists process {min(dead)}, which is dead"
            elif held and now - since < _TO_FREE_UNATTRIBUTED_MEMORY:
                # A driver may drop a process from its list before it has the memory back.
                ours = self._sampler.held_by_our_processes(figures)
                unexplained = sum(gpu.free for gpu in self._sampler.gpus) - free - ours
                if unexplained > held // 4 and free < free_at_exit + held // 2:
                    continue
            del self._awaited[gang]
            yield GangEvent(gang.number, gang.ranks[0], GpuMemoryFreed(complaint))
