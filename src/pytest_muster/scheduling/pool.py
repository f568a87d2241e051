"""The machines as the scheduler sees them: leases, what idle gangs hold, and one reservation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_muster.scheduling.ledger import Lease, Ledger, lease_for, slots_for
from pytest_muster.scheduling.model import Capacity, Demand, Placement, Task
from pytest_muster.scheduling.nodes import Nodes, NodeShare
from pytest_muster.scheduling.queues import Gang, Queue

_MARGIN = 1.25
_PROOF_OF_CPU_ONLY = 5  # tests in a row that used no GPU


class Pool:
    def __init__(self) -> None:
        self.nodes = Nodes()
        self.free = Ledger()
        self.guesses = GpuSizeEstimator(0)
        self._residue = Ledger()  # of nodes that have nothing, so never positive
        self._reserved_for: Queue | None = None
        self._copies = 0  # how many of its gangs there is room for
        # What lower priorities may hold while the reserving queue waits. As they never hold more,
        # it has room as soon as the work ahead of it ends.
        self._backfill = Ledger()

    def add_node(self, capacity: Capacity) -> None:
        self.nodes.add(capacity)
        self.free.add_node(capacity)
        self._residue.add_node(Capacity(0, 0, (0,) * len(capacity.gpus)))
        self.guesses.whole = max([self.guesses.whole, *capacity.gpus])
        self._reserved_for = None

    def remove_node(self, node: int) -> None:
        self.nodes.remove(node)
        self.free.slots[node] -= self.nodes.capacities[node].slots
        self._reserved_for = None

    # The reservation

    def _backfills(self, queue: Queue) -> bool:
        return self._reserved_for is not None and queue.priority > self._reserved_for.priority

    def lift_reservation_over(self, queue: Queue) -> None:
        if self._backfills(queue):
            self._reserved_for = None

    def reserve(self, queue: Queue | None, gpu_memory: int, gangs: Iterable[Gang]) -> None:
        if queue is self._reserved_for and (queue is None or queue.unfinished >= self._copies):
            return
        self._reserved_for = queue
        if queue is None:
            return
        behind = (gang.lease for gang in gangs if gang.lease and self._backfills(gang.queue))
        self._backfill = Ledger(self.nodes.capacities, behind)
        layout, reserved = self.nodes.layout(queue.demand) or (), set()
        # Room on as many GPUs as the queue could use, or small tests would cut them all up.
        wanted = 1 if queue.demand.locks or len(layout) > 1 else queue.unfinished
        for part in layout:
            self._copies = 0
            for node in sorted(part.nodes, key=lambda node: -self._backfill.slots[node]):
                if node not in reserved and self._copies < wanted:
                    if copies := self._reserve_on(node, part, gpu_memory, wanted - self._copies):
                        reserved.add(node)
                    self._copies += copies

    def _reserve_on(self, node: int, part: NodeShare, gpu_memory: int, wanted: int) -> int:
        demand, capacity = part.demand, self.nodes.capacities[node]
        suitable, gpus = self._suitable(node, part, gpu_memory), demand.shape.gpus
        copies = min(
            wanted,
            len(suitable) // gpus if gpus else 1,
            capacity.slots // slots_for(demand, capacity),
            capacity.memory // demand.memory if demand.memory else capacity.slots,
        )
        if copies:
            suitable.sort(key=lambda device: -self._backfill.gpus[device])
            placement = Placement(node, demand.shape.ranks, tuple(suitable[: gpus * copies]))
            self._backfill.take(lease_for(demand, gpu_memory, [placement], self.nodes))
        return copies

    def is_in_the_way(self, gang: Gang) -> bool:
        """Whether a gang holds what the reserving queue is waiting for."""
        assert gang.lease
        return self._backfills(gang.queue) and not self._backfill.fits(gang.lease, taken=True)

    def scarcest(self) -> Literal["", "slots", "memory", "gpu-memory", "lock"]:
        """What the reserving queue is waiting for."""
        if not (layout := self._reserved_for and self.nodes.layout(self._reserved_for.demand)):
            return ""
        (demand, nodes, _), free = layout[0], self.free
        capacities = self.nodes.capacities
        roomy = [node for node in nodes if free.slots[node] >= slots_for(demand, capacities[node])]
        if len(roomy) < len(layout):
            return "slots"
        if any(free.locks.get(lock) for lock in demand.locks):
            return "lock"
        has_memory = sum(free.memory[node] >= demand.memory for node in roomy) >= len(layout)
        return "memory" if not has_memory else "gpu-memory" if demand.shape.gpus else ""

    # Finding room

    def fits(self, queue: Queue, lease: Lease) -> bool:
        return self.free.fits(lease) and (not self._backfills(queue) or self._backfill.fits(lease))

    def place(self, queue: Queue, gpu_memory: int) -> tuple[Placement, ...] | None:
        """Where a new gang could go now: on the emptiest nodes, and their emptiest GPUs."""
        placements: dict[int, Placement] = {}
        free = self.free.slots
        for part in self.nodes.layout(queue.demand) or ():
            ranks = part.demand.shape.ranks
            for node in sorted(part.nodes, key=free.__getitem__, reverse=True):
                if free[node] <= 0:
                    return None
                without_gpus = lease_for(part.demand, 0, [Placement(node, ranks)], self.nodes)
                if node in placements or not self.fits(queue, without_gpus):
                    continue
                if (devices := self._choose_devices(queue, node, part, gpu_memory)) is not None:
                    placements[node] = Placement(node, ranks, devices)
                    break
            else:
                return None
        return tuple(placements.values()) or None

    def _least_size(self, part: NodeShare, gpu_memory: int) -> int:
        """The smallest card that will do."""
        # A guess must not rule out a card that is merely a little smaller than the largest.
        is_guess = part.demand.gpu_memory is None
        return min(gpu_memory // 2, part.surest_card) if is_guess else gpu_memory

    def _suitable(self, node: int, part: NodeShare, gpu_memory: int) -> list[int]:
        least, sizes = self._least_size(part, gpu_memory), self.nodes.gpus
        return [device for device in self.nodes.devices[node] if sizes[device] >= least]

    def suits(self, demand: Demand, gpu_memory: int, placements: Sequence[Placement]) -> bool:
        """Whether a gang lies as a new one would, on cards that are large enough."""
        layout = self.nodes.layout(demand) or ()
        return len(layout) == len(placements) and all(
            self.nodes.gpus[device] >= self._least_size(part, gpu_memory)
            for part, placement in zip(layout, placements, strict=True)
            for device in placement.devices
        )

    def _choose_devices(
        self, queue: Queue, node: int, part: NodeShare, gpu_memory: int
    ) -> tuple[int, ...] | None:
        if not (count := part.demand.shape.gpus):
            return ()
        free, whole, alone = self.free.gpus, self.nodes.gpus, self.nodes.single_process_gpus
        limit = self._backfill.gpus if self._backfills(queue) else free
        roomy = [
            (-room, self.free.tenants[device], device)
            for device in self._suitable(node, part, gpu_memory)
            if (room := min(free[device], limit[device])) == whole[device]
            or not gpu_memory
            or (room >= gpu_memory and device not in alone)
        ]
        if len(roomy) < count:
            return None
        return tuple(sorted(device for *_, device in sorted(roomy)[:count]))

    # Leases

    def set_lease(self, gang: Gang, lease: Lease | None) -> None:
        ledgers = (self.free, self._backfill) if self._backfills(gang.queue) else (self.free,)
        for ledger in ledgers:
            if gang.lease:
                ledger.release(gang.lease)
            if lease:
                ledger.take(lease)
        gang.lease = lease

    def set_idle_charge(self, gang: Gang, idle_charge: Lease | None) -> None:
        if gang.idle_charge:
            self._residue.release(gang.idle_charge)
        if idle_charge:
            self._residue.take(idle_charge)
        gang.idle_charge = idle_charge

    def shortage(self, lease: Lease) -> tuple[list[int], list[int]]:
        """Where idle and exiting gangs still hold what a lease was promised: nodes, and devices."""
        idle, free = self._residue, self.free
        return [
            node
            for node, _, _ in lease.rooms
            if idle.memory[node] and free.memory[node] + idle.memory[node] < 0
        ], [
            device
            for device, size in lease.gpus
            if size and idle.gpus[device] and free.gpus[device] + idle.gpus[device] < 0
        ]

    def price(self, queue: Queue, task: Task, gang: Gang) -> Lease | None:
        """What a gang would hold to run a task. None if it has kept too much for that."""
        demand, size, held = queue.demand, self.gpu_size(queue, task), gang.held
        if held.surplus_gpu_memory and gang.devices:
            whole = min(self.nodes.gpus[device] for device in gang.devices)
            spare = whole // 4 if demand.gpu_memory is None else whole - size
            if held.surplus_gpu_memory > spare:
                return None
        size = max(size + held.surplus_gpu_memory, held.gpu_memory)
        lease = lease_for(demand, size, gang.placements, self.nodes)
        return lease._replace(memory=max(lease.memory + held.surplus_memory, held.memory))

    def gpu_size(self, queue: Queue, task: Task) -> int:
        size = queue.demand.gpu_memory
        return self.guesses.guess(task.file) if size is None else size

    def change_lease(self, gang: Gang, lease: Lease | None) -> bool:
        """Give a working gang another lease, if there is room for it at once."""
        before = gang.lease
        assert before
        if lease is None:
            return False
        self.set_lease(gang, lease)
        if self.free.fits(lease, taken=True):
            short_of_memory, devices = self.shortage(lease)
            if not devices and not (short_of_memory and lease.memory > before.memory):
                return True
        self.set_lease(gang, before)
        return False


@dataclass(slots=True)
class _Seen:
    count: int = 0
    peak: int = 0


class GpuSizeEstimator:
    """Starts at a whole GPU, and narrows as tests of the same file, or else any, are measured."""

    def __init__(self, whole: int) -> None:
        self.whole = whole
        self._anywhere = _Seen()
        self._nearby: defaultdict[str, _Seen] = defaultdict(_Seen)

    def observe(self, file: str, peak: int) -> None:
        for seen in self._anywhere, self._nearby[file]:
            seen.count += 1
            seen.peak = max(seen.peak, peak)

    def guess(self, file: str) -> int:
        seen = self._nearby.get(file, self._anywhere)
        if not self._anywhere.peak:
            seen = self._anywhere
        if not seen.peak:
            return self.whole >> seen.count if seen.count < _PROOF_OF_CPU_ONLY else 0
        # A wrong guess costs a retry with the machine to itself, so widen slowly.
        cautious = self.whole // (1 + seen.count // 3)
        return min(self.whole, max(int(seen.peak * _MARGIN), cautious))
