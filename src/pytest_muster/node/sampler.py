"""Measures gangs from outside: their descendants' number and RAM, and the driver's GPU figures."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from pytest_muster.machine import limits
from pytest_muster.machine.gpus import Driver, Gpu
from pytest_muster.machine.usage import SharedRam, ram
from pytest_muster.node.census import Census, statuses
from pytest_muster.node.child_waits import ChildWaits
from pytest_muster.node.gpu_owners import GpuOwners, Tenant
from pytest_muster.node.gpu_reader import GpuReader, Reading
from pytest_muster.processes.supervisor import GangProcesses
from pytest_muster.protocol.messages import Done, GangEvent, GpuMemoryFreed, NodeUsage, Sampled
from pytest_muster.util.clock import monotonic

_REST_FACTOR = 20  # Sampling RAM rests this many times as long as the last sample took.
_PERIOD, _QUICK_PERIOD = 0.1, 0.02
_STAY_QUICK = 5.0  # Once a test has started processes, the next may start some that end at once.
# The driver's answers, and the lists of processes, are from slightly different moments.
_READINGS_TO_AGREE = 3
_TO_FREE_MEMORY = 30.0
_TO_FREE_UNATTRIBUTED_MEMORY = 3.0
_TO_SEE_WHAT_IS_LEFT = 2.0  # at most, as the driver may hang


@dataclass(slots=True)
class SampledTest:
    """The test that a gang's ranks on this machine are running."""

    number: int
    began: float
    ranks: set[int] = field(default_factory=set)  # those that are still in it
    peaks: dict[str, int] = field(default_factory=dict)
    own_ram: dict[int, int] = field(default_factory=dict)  # the peak of each rank
    weighed: int = 0  # the most descendants in one sample of RAM
    census: Census = field(init=False)
    waits: ChildWaits = field(default_factory=ChildWaits)

    def __post_init__(self) -> None:
        self.census = Census(self.began)

    def is_peak(self, sample: Sampled) -> bool:
        sizes = {"": sample.descendant_memory} | {
            gpu: size or 0 for gpu, size in sample.gpu_memory.items()
        }
        higher = {name: size for name, size in sizes.items() if size > self.peaks.get(name, 0)}
        self.peaks |= higher
        return bool(higher)


@dataclass(eq=False)
class SampledGang:
    number: int
    processes: GangProcesses
    ranks: range
    tenant: Tenant
    test: SampledTest | None = None
    gpu_pids: set[int] = field(default_factory=set)  # those that may have used a GPU
    lasting: set[int] = field(default_factory=set)  # descendants that have outlasted a test
    descendant_ram: SharedRam = field(default_factory=SharedRam)

    def pids(self) -> list[int]:
        return [pid for index in range(len(self.ranks)) for pid in self.processes.processes(index)]


@dataclass(frozen=True)
class _RamSample:
    descendants: int = 0
    ranks: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of(cls, gang: SampledGang, *, is_exact: bool) -> _RamSample:
        own = dict(zip(gang.ranks, map(ram, gang.processes.pids), strict=False))
        return cls(
            gang.descendant_ram.read(gang.tenant.pids - {*gang.processes.pids}, is_exact=is_exact),
            {rank: size.now for rank, size in own.items() if size},
        )


class Sampler:
    """Owns the schedule of samples, and those that have yet to be reported."""

    def __init__(self, driver: Driver | None, gpus: Sequence[Gpu]) -> None:
        self.period = _QUICK_PERIOD if gpus else _PERIOD
        self.gpus = gpus
        self._reader = GpuReader(driver, gpus)
        self.reading = self._observed = self._reader.latest
        self.owners = GpuOwners(gpus, self.reading)
        self._due = self._ram_due = self._quick_until = 0.0
        self._taken: list[tuple[SampledGang, SampledTest, _RamSample]] = []
        self._not_ours: deque[list[tuple[int, int]]] = deque(maxlen=_READINGS_TO_AGREE)
        self.readings = 0  # how many have been observed
        self.awaits_release = False  # What dead gangs still hold looks like another program's.
        self._available_at_first = limits.memory().available

    @property
    def has_samples(self) -> bool:
        return bool(self._taken)

    def usage(self) -> NodeUsage:
        used = (gpu.total - self.reading.free.get(gpu.uuid, gpu.total) for gpu in self.gpus)
        return NodeUsage(max(0, self._available_at_first - limits.memory().available), tuple(used))

    def not_ours(self) -> tuple[tuple[int, int], ...]:
        """Returns the least and the most that other processes hold on each GPU."""
        if len(self._not_ours) < _READINGS_TO_AGREE:
            return ()
        by_gpu = zip(*self._not_ours, strict=True)
        return tuple((min(low for low, _ in each), max(up for _, up in each)) for each in by_gpu)

    def explained(self, reading: Reading) -> int:
        """Returns the bytes of the newly listed processes that no dead gang can have started."""
        owners, sizes = self.owners, reading.listed()
        known = {pid for tenant in owners.tenants for pid in tenant.aliases}
        for gpu, rows in reading.processes.items():
            known |= owners.foreign(gpu, (rows or {}).keys() - owners.outsiders)
        return sum(sizes.get(pid, 0) for pid in known)

    def take(self, gangs: Collection[SampledGang], now: float) -> None:
        if now < self._due:
            return
        if not self.gpus:
            gangs = [gang for gang in gangs if gang.test and now - gang.test.began > self.period]
        for gang in gangs:
            self._list_processes(gang, now)
        self.period = _QUICK_PERIOD if self.gpus or now < self._quick_until else _PERIOD
        self._due = now + max(self.period, min(0.25, (monotonic() - now) * 4))
        self._reader.refresh()
        self.reading, began = self._reader.latest, monotonic()
        is_ram_due = now >= self._ram_due
        for gang in gangs:
            if test := gang.test:
                # Children that end soon would otherwise come and go between two samples.
                count = len(test.census.seen.keys() - gang.lasting)
                is_due = is_ram_due or count >= max(1, 2 * test.weighed)
                test.weighed = max(test.weighed, count if is_due else 0)
                sample = _RamSample.of(gang, is_exact=is_ram_due) if is_due else _RamSample()
                self._taken.append((gang, test, sample))
        if is_ram_due:
            self._ram_due = now + (monotonic() - began) * _REST_FACTOR

    def _list_processes(self, gang: SampledGang, now: float) -> None:
        pids = set(gang.pids())
        below = statuses(pids.difference(gang.processes.pids))
        gang.tenant.pids = pids - {pid for pid, status in below.items() if status.is_template}
        if gang.test:
            gang.test.census.add(below, now)
            gang.test.waits.add(gang.test.census.seen, gang.processes.pids, now)
            if len(gang.test.census.seen.keys() - gang.lasting) > 1:
                self._quick_until = now + _STAY_QUICK

    def commit(self) -> Iterator[GangEvent]:
        """Report new peaks of tests that still run. Other samples may belong to the next test."""
        taken, self._taken = [each for each in self._taken if each[0].test is each[1]], []
        if (reading := self.reading) is not self._observed:
            self._observed = reading
            self.readings += 1
            testing = [gang.tenant for gang, test, _ in taken if test.began <= reading.began]
            self.owners.observe(reading, testing)
            bounds = (self.owners.not_ours(gpu, reading) for gpu in self.gpus)
            self._not_ours.append([(0 if self.awaits_release else low, up) for low, up in bounds])
        for gang, test, sizes in taken:
            for rank in test.ranks & sizes.ranks.keys():
                test.own_ram[rank] = max(sizes.ranks[rank], test.own_ram.get(rank, 0))
            if on_gpus := gang.tenant.test.certain:
                gang.gpu_pids |= gang.tenant.pids
            sample = Sampled(test.number, sizes.descendants // len(gang.ranks), dict(on_gpus))
            if test.is_peak(sample):
                yield GangEvent(gang.number, gang.ranks[0], sample)

    def complete(self, gang: SampledGang, rank: int, done: Done) -> Iterator[GangEvent]:
        """Fill in what a rank could not measure for itself. It has not yet left its test."""
        if (test := gang.test) is None:
            return
        if (floor := done.usage.memory_floor) and done.usage.memory is not None:
            peak = max(done.usage.memory, test.own_ram.get(rank, 0) - floor)
            done.usage = done.usage._replace(memory=peak)
        if test.ranks == {rank}:
            earlier, alive = gang.lasting, set(statuses(gang.lasting | test.census.seen.keys()))
            gang.lasting = alive
            count = test.census.count(earlier | alive) // len(gang.ranks)
            waited, children = test.waits.total(earlier | alive)
            if count > 1 or waited:
                sample = Sampled(test.number, 0, {}, count, waited, children)
                yield GangEvent(gang.number, gang.ranks[0], sample)
        if not self.gpus:
            return
        tenant, is_last = gang.tenant, test.ranks == {rank}
        tenant.is_active = not is_last
        self.owners.hear(tenant, done.usage)
        peaks = self.owners.peaks(tenant)
        sizes = {gpu: size for gpu, size in peaks.items() if size}
        contexts = done.usage.gpu_contexts
        if done.usage.gpu_memory is None and contexts and sizes.keys() >= set(contexts):
            shares = {gpu: sizes[gpu] // len(gang.ranks) for gpu in contexts}
            done.usage = done.usage._replace(gpu_memory=shares)
            if done.held:  # It may have kept all of that.
                done.held = done.held._replace(gpu_memory=max(shares.values()))
        # The workers' own figures stand, unless all that there is to measure is in descendants.
        is_unknown = is_last and tenant.has_descendants and not tenant.contexts
        sample = Sampled(test.number, 0, peaks if is_unknown else dict(sizes))
        if test.is_peak(sample) or None in sample.gpu_memory.values():
            yield GangEvent(gang.number, gang.ranks[0], sample)
        if is_last:
            self.owners.end_test(tenant)


@dataclass
class _Awaited:
    pids: set[int]
    held: int
    since: float
    free: int | None = None  # on all GPUs together, at the first reading after the gang's exit


@dataclass
class _Settling:
    """A wait was given up. What is left must count as another program's before a lease ends."""

    event: GangEvent
    last_reading: int
    deadline: float


class GpuReleaseWaiter:
    """Owns the gangs that have exited, until the driver has taken their GPU memory back."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._awaited: dict[SampledGang, _Awaited] = {}
        self._settling: list[_Settling] = []

    def expect(self, gang: SampledGang, held: int) -> None:
        """`held` is what the gang may have held on a GPU."""
        pids = gang.gpu_pids | set(gang.processes.pids) | gang.tenant.aliases
        self._awaited[gang] = _Awaited(pids, held, monotonic())
        self._sampler.awaits_release = True

    def freed(self, now: float) -> Iterator[GangEvent]:
        for gang, awaited in list(self._awaited.items()):
            if (complaint := self._outcome(awaited, now)) is not None:
                del self._awaited[gang]
                self._sampler.awaits_release = bool(self._awaited)
                self._sampler.owners.tenants.discard(gang.tenant)
                event = GangEvent(gang.number, gang.ranks[0], GpuMemoryFreed(complaint))
                if now - awaited.since < _TO_FREE_UNATTRIBUTED_MEMORY:
                    yield event
                else:
                    last = self._sampler.readings + _READINGS_TO_AGREE
                    self._settling.append(_Settling(event, last, now + _TO_SEE_WHAT_IS_LEFT))
        for each in list(self._settling):
            if self._sampler.readings > each.last_reading or now >= each.deadline:
                self._settling.remove(each)
                yield each.event

    def _outcome(self, awaited: _Awaited, now: float) -> str | None:
        """Returns None while the wait goes on, and then a complaint or nothing."""
        sampler, held, waited = self._sampler, awaited.held, now - awaited.since
        reading = sampler.reading
        if dead := awaited.pids & reading.listed().keys():
            complaint = f"the GPU driver still lists process {min(dead)}, which is dead"
            return complaint if waited >= _TO_FREE_MEMORY else None
        if not (held and sampler.gpus) or waited >= _TO_FREE_UNATTRIBUTED_MEMORY:
            return ""
        if reading.began < awaited.since:
            return None
        # A driver may drop a process from its list before it has the memory back.
        free = sum(reading.free.get(gpu.uuid, gpu.free) for gpu in sampler.gpus)
        awaited.free = free if awaited.free is None else awaited.free
        taken = sum(gpu.free for gpu in sampler.gpus) - free
        unexplained = taken - sampler.explained(reading)
        return None if unexplained > held // 4 and free < awaited.free + held // 2 else ""
