"""Works out which gang holds the memory on a GPU. Each way takes what the last one left.

1. The driver lists a process under our id for it, or under one that the worker has found.
2. An entry with another id, as in a container, belongs to the only gang that can have made it.
3. Memory that no entry accounts for belongs to a gang that has the card to itself. That is all of
   it where the driver gives no sizes, and elsewhere it is managed memory.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from pytest_muster.machine.gpus import Gpu
from pytest_muster.node.gpu_reader import Reading
from pytest_muster.protocol.messages import Usage

_NOISE = 64 << 20  # The driver takes a little for itself with each process.


@dataclass(slots=True)
class _Test:
    has_descendants: bool = False
    certain: dict[str, int] = field(default_factory=dict)  # the peak on each GPU
    strangers: dict[tuple[str, int], int] = field(default_factory=dict)  # by GPU and process
    least_unlisted: dict[str, int] = field(default_factory=dict)
    unsized: set[str] = field(default_factory=set)  # GPUs on which it may hold an unknown amount


@dataclass(eq=False)
class Tenant:
    """What is known of one gang's use of the GPUs."""

    ranks: int
    leased: Collection[str]
    visible: Collection[str]
    pids: set[int] = field(default_factory=set)  # of its processes, as last seen
    aliases: set[int] = field(default_factory=set)  # the driver's ids for its ranks
    contexts: set[str] = field(default_factory=set)  # as its ranks have reported them
    is_active: bool = True  # It is loading the suite, or running a test.
    test: _Test = field(default_factory=_Test)

    @property
    def has_descendants(self) -> bool:
        return self.test.has_descendants or len(self.pids) > self.ranks

    def may_hold(self, gpu: str) -> bool:
        return gpu in self.contexts or (
            gpu in self.leased and (self.is_active or self.has_descendants)
        )

    def may_be_stranger_on(self, gpu: str) -> bool:
        if self.has_descendants:
            return gpu in self.visible
        is_identified = len(self.aliases) >= self.ranks
        return not is_identified and gpu in (self.visible if self.is_active else self.contexts)


class GpuOwners:
    """Owns the tenants, from a gang's start until the driver has its memory back."""

    def __init__(self, gpus: Sequence[Gpu], first: Reading) -> None:
        self.tenants: set[Tenant] = set()
        self.outsiders = set(first.listed())  # These were there before the run.
        self.ids_match = False  # The driver has been seen to name a process by our id for it.
        self._lists_us = False  # It has been seen to list a process of ours, by whichever id.
        self._gpus = gpus
        self._suspects: dict[tuple[str, int], set[Tenant]] = {}  # of each entry with another id
        self._floors: dict[str, int] = {}  # what no entry accounts for, and no gang holds
        self._last_unlisted: dict[str, int] = {}
        self.observe(first, ())

    def observe(self, reading: Reading, testing: Collection[Tenant]) -> None:
        """`testing` are the tenants whose present test ran throughout the reading."""
        listed = reading.listed().keys()
        self.ids_match |= any(listed & tenant.pids for tenant in self.tenants)
        self._lists_us |= self.ids_match or any(listed & each.aliases for each in self.tenants)
        self.outsiders &= listed if len(reading.free) == len(self._gpus) else self.outsiders
        for tenant in testing:
            tenant.test.has_descendants = tenant.has_descendants
        self._suspects = {
            entry: suspects
            for entry, suspects in self._suspects.items()
            if entry[1] in listed or any(entry in each.test.strangers for each in suspects)
        }
        for gpu in self._gpus:
            self._observe_card(gpu, reading, testing)

    def _observe_card(self, gpu: Gpu, reading: Reading, testing: Collection[Tenant]) -> None:
        uuid, rows = gpu.uuid, reading.processes.get(gpu.uuid)
        strangers = self._strangers(uuid, rows or {})
        unlisted, earlier = self._unlisted(gpu, reading), self._last_unlisted.get(uuid, 0)
        self._last_unlisted[uuid] = unlisted or 0
        holders = {tenant for tenant in self.tenants if tenant.may_hold(uuid)}
        for tenant in testing:
            test = tenant.test
            suspected = {pid for pid in strangers if tenant in self._suspects[uuid, pid]}
            # An entry that began the test as a stranger stays one, or it would be counted twice.
            suspected |= {pid for card, pid in test.strangers if card == uuid}
            mine = tenant.pids | (tenant.aliases - suspected)
            sizes = {p: size for p, size in (rows or {}).items() if p in mine or p in suspected}
            held = sum(size or 0 for pid, size in sizes.items() if pid in mine)
            least = test.least_unlisted[uuid] = min(earlier, test.least_unlisted.get(uuid, earlier))
            if holders == {tenant} and unlisted is not None:
                if rows is None or None in sizes.values():
                    held += unlisted
                elif sizes:
                    # Managed memory lasts and has grown. The driver's two answers differ for only
                    # a moment, and what the dead have left only shrinks.
                    held += max(0, min(unlisted, earlier) - least)
            elif uuid in tenant.visible and (rows is None or None in sizes.values()):
                test.unsized.add(uuid)
            if held > test.certain.get(uuid, 0):
                test.certain[uuid] = held
            for pid in sizes.keys() - mine:
                test.strangers[uuid, pid] = max(sizes[pid] or 0, test.strangers.get((uuid, pid), 0))

    def _strangers(self, gpu: str, pids: Collection[int]) -> set[int]:
        if self.ids_match:
            return set()
        found = set(pids).difference(self.outsiders, *(tenant.aliases for tenant in self.tenants))
        for pid in found:
            if (gpu, pid) not in self._suspects:
                self._suspects[gpu, pid] = {t for t in self.tenants if t.may_be_stranger_on(gpu)}
        return found

    def _unlisted(self, gpu: Gpu, reading: Reading) -> int | None:
        """Returns the bytes that gangs have taken, and that no entry accounts for."""
        if gpu.shares_host_memory or gpu.uuid not in reading.free:
            return None
        sizes = (reading.processes[gpu.uuid] or {}).values()
        # Memory that is freed between the driver's two answers would make this negative.
        size = max(0, gpu.total - reading.free[gpu.uuid] - sum(each or 0 for each in sizes))
        is_vacant = not any(
            tenant.may_hold(gpu.uuid) or (tenant.is_active and gpu.uuid in tenant.visible)
            for tenant in self.tenants
        )
        if is_vacant or (not any(sizes) and size < self._floors.get(gpu.uuid, 0)):
            self._floors[gpu.uuid] = size
        taken = size - self._floors.setdefault(gpu.uuid, size)
        return taken if taken > _NOISE else 0

    def not_ours(self, gpu: Gpu, reading: Reading) -> tuple[int, int]:
        """Returns the least and the most that processes other than the gangs' hold on a GPU."""
        uuid, rows = gpu.uuid, reading.processes.get(gpu.uuid)
        if uuid not in reading.free:
            return 0, gpu.total
        used, tenants = gpu.total - reading.free[uuid], self.tenants
        if not any(uuid in tenant.visible for tenant in tenants):
            return used, used
        sizes = {pid: size or 0 for pid, size in (rows or {}).items()}
        ours = {pid for tenant in tenants for pid in tenant.pids | tenant.aliases}
        foreign = self.foreign(uuid, sizes.keys() - ours)
        most = max(0, used - sum(size for pid, size in sizes.items() if pid in ours))
        least = sum(sizes[pid] for pid in foreign)
        # In some containers the driver lists nobody, so what it leaves out may be anybody's.
        if self._lists_us and rows is not None and None not in rows.values():
            least += max(0, used - sum(sizes.values()))
        return min(least, most), most

    def foreign(self, gpu: str, pids: Iterable[int]) -> set[int]:
        """Returns those of the unknown processes on a GPU that no gang can have started."""
        if self.ids_match:
            return set(pids)
        return {pid for pid in pids if self.tenants.isdisjoint(self._suspects.get((gpu, pid), ()))}

    def hear(self, tenant: Tenant, usage: Usage) -> None:
        """A rank has ended its test, and says where it has contexts and who it is."""
        tenant.contexts.update(usage.gpu_contexts)
        if usage.driver_pid:
            self.ids_match |= usage.driver_pid in tenant.pids
            tenant.aliases.add(usage.driver_pid)

    def peaks(self, tenant: Tenant) -> dict[str, int | None]:
        """Returns what the test has held on each GPU. None means that no reading could tell."""
        test = tenant.test
        sizes, unsure = dict(test.certain), set(test.unsized)
        for (gpu, pid), size in test.strangers.items():
            is_claimed = self.ids_match or any(pid in each.aliases for each in self.tenants)
            is_suspected = not is_claimed and tenant.may_be_stranger_on(gpu)
            if pid in tenant.aliases or (is_suspected and self._suspects[gpu, pid] == {tenant}):
                sizes[gpu] = sizes.get(gpu, 0) + size
            elif is_suspected:
                unsure.add(gpu)
        return {gpu: size for gpu, size in sizes.items() if size} | dict.fromkeys(unsure)

    def end_test(self, tenant: Tenant) -> None:
        for (gpu, _), suspects in self._suspects.items():
            if not tenant.may_be_stranger_on(gpu):
                suspects.discard(tenant)
        tenant.test = _Test()
