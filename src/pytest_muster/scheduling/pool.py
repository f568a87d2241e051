"""Finds free resources for gangs, and keeps account of what each gang holds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from pytest_muster.scheduling.claims import MEMORY
from pytest_muster.scheduling.estimates import GpuSizeEstimator
from pytest_muster.scheduling.ledger import Lease, Ledger, gpu_charge, lease_for, slots_for
from pytest_muster.scheduling.model import Capacity, Demand, Placement, Task
from pytest_muster.scheduling.nodes import Nodes, NodeShare
from pytest_muster.scheduling.queues import Gang, Queue
from pytest_muster.scheduling.sharing import Sharing


class Pool:
    """Owns the leases of working gangs, the charges of idle gangs, and one reservation.

    The first queue that cannot start reserves what it needs, so that small tests cannot starve it.
    Queues of lower priority may still use ("backfill") whatever lies outside the reservation.
    """

    def __init__(self, sharing: Sharing | None = None) -> None:
        self._sharing = sharing
        self.nodes = Nodes()
        self.free = Ledger()
        self.estimator = GpuSizeEstimator(0)
        self._idle = Ledger()  # the idle gangs' charges, as negative amounts
        self._short_of_ram: set[int] = set()  # nodes
        self._reserved_for: Queue | None = None
        self._covered = 0  # how many of that queue's gangs the reservation covers
        # This is what lower priorities may hold while the reserving queue waits. They never hold
        # more, so that queue can start as soon as the work ahead of it ends.
        self._backfill = Ledger()

    def add_node(self, capacity: Capacity) -> None:
        self.nodes.add(capacity)
        self.free.add_node(capacity)
        self._idle.add_node(Capacity(0, 0, (0,) * len(capacity.gpus)))
        self.estimator.largest_gpu = max([self.estimator.largest_gpu, *capacity.gpus])
        self._reserved_for = None

    def remove_node(self, node: int) -> None:
        self.nodes.remove(node)
        self.free.slots[node] -= self.nodes.capacities[node].slots
        self._reserved_for = None

    def resize(self, node: int, gpus: tuple[int, ...], gangs: Iterable[Gang]) -> None:
        """A gang that has a whole GPU keeps the whole of it."""
        before = list(self.nodes.gpus)
        self.nodes.resize(node, gpus)
        after = self.nodes.gpus
        for device in self.nodes.devices[node]:
            self.free.gpus[device] += after[device] - before[device]
        self.estimator.largest_gpu, self._reserved_for = max(after), None
        if self._sharing:
            self._sharing.resize(gpus)

        def resized(lease: Lease) -> Lease:
            sizes = [(d, after[d] if 0 < size >= before[d] else size) for d, size in lease.gpus]
            return lease._replace(gpus=tuple(sizes))

        for gang in gangs:
            if gang.lease:
                gang.is_resized |= any(before[d] != after[d] for d, _ in gang.lease.gpus)
                self.set_lease(gang, resized(gang.lease))
            elif gang.idle_charge and not self.nodes.single_process_gpus.isdisjoint(gang.devices):
                self.set_idle_charge(gang, resized(gang.idle_charge))

    @property
    def shared(self) -> Sharing | None:
        """The sharing of the host, while there is another run to share it with."""
        return self._sharing if self._sharing and self._sharing.others else None

    def set_short_of_ram(self, node: int, is_short: bool) -> None:
        """While a node is short, a gang is placed there only if no other is at work."""
        (self._short_of_ram.add if is_short else self._short_of_ram.discard)(node)

    # The reservation

    def _backfills(self, queue: Queue) -> bool:
        return self._reserved_for is not None and queue.priority > self._reserved_for.priority

    def lift_reservation_over(self, queue: Queue) -> None:
        if self._backfills(queue):
            self._reserved_for = None

    def reserve(self, queue: Queue | None, gpu_memory: int, gangs: Iterable[Gang]) -> None:
        if queue is self._reserved_for and (queue is None or queue.unfinished >= self._covered):
            return
        self._reserved_for = queue
        if queue is None:
            return
        behind = (gang.lease for gang in gangs if gang.lease and self._backfills(gang.queue))
        self._backfill = Ledger(self.nodes.capacities, behind)
        layout, reserved = self.nodes.layout(queue.demand) or (), set()
        # Reserve every GPU that the queue could use, or small tests would fragment them all.
        wanted = 1 if queue.demand.locks or len(layout) > 1 else queue.unfinished
        for share in layout:
            self._covered = 0
            for node in sorted(share.nodes, key=lambda node: -self._backfill.slots[node]):
                if node not in reserved and self._covered < wanted:
                    if count := self._reserve_on(node, share, gpu_memory, wanted - self._covered):
                        reserved.add(node)
                    self._covered += count

    def _reserve_on(self, node: int, share: NodeShare, gpu_memory: int, wanted: int) -> int:
        demand, capacity = share.demand, self.nodes.capacities[node]
        suitable, gpus = self._suitable(node, share, gpu_memory), demand.shape.gpus
        count = min(
            wanted,
            len(suitable) // gpus if gpus else 1,
            capacity.slots // slots_for(demand, capacity),
            capacity.memory // demand.memory if demand.memory else capacity.slots,
        )
        if count:
            suitable.sort(key=lambda device: -self._backfill.gpus[device])
            placement = Placement(node, demand.shape.ranks, tuple(suitable[: gpus * count]))
            elsewhere = self._elsewhere(demand)
            self._backfill.take(lease_for(demand, gpu_memory, [placement], self.nodes, elsewhere))
        return count

    def room_to_backfill(self) -> tuple[int, int]:
        """The most bytes on a GPU, and GPUs for collectives, that lie outside the reservation."""
        taken = {
            lock for each in (self.free, self._backfill) for lock, n in each.locks.items() if n
        }
        most_free = max([0, *map(min, self.free.gpus, self._backfill.gpus)])
        if shared := self.shared:
            most_free = min(most_free, max([0, *map(shared.free_on, range(len(self.nodes.gpus)))]))
        return most_free, len(self.nodes.gpus) - sum(isinstance(lock, int) for lock in taken)

    def must_give_way(self, gang: Gang) -> bool:
        """Whether a gang holds what the reserving queue, another run or a program should have."""
        assert gang.lease
        if self._backfills(gang.queue) and not self._backfill.fits(gang.lease, taken=True):
            return True
        if self.is_crowded_out(gang):
            return True
        return self.shared is not None and self.shared.must_give_way(gang)

    def is_crowded_out(self, gang: Gang) -> bool:
        """Whether other programs have taken room that a gang has leased."""
        if not (gang.is_resized and gang.lease):
            return False
        demand = gang.queue.demand
        is_suited = self.is_well_placed(gang, demand, demand.gpu_memory or 0)
        return not (is_suited and self.free.fits(gang.lease, taken=True))

    def scarcest(self) -> Literal["", "slots", "memory", "gpu-memory", "lock", "other-runs"]:
        """What the reserving queue is waiting for."""
        if self.shared and self.shared.wants:
            return "other-runs"
        if not (layout := self._reserved_for and self.nodes.layout(self._reserved_for.demand)):
            return ""
        (demand, suitable, _), free = layout[0], self.free
        capacities = self.nodes.capacities
        nodes = tuple(n for n in suitable if free.slots[n] >= slots_for(demand, capacities[n]))
        if len(nodes) < len(layout):
            return "slots"
        if any(free.locks.get(lock) for lock in demand.locks):
            return "lock"
        has_memory = sum(free.memory[node] >= demand.memory for node in nodes) >= len(layout)
        return "memory" if not has_memory else "gpu-memory" if demand.shape.gpus else ""

    # Placing a gang

    def fits(self, queue: Queue, lease: Lease, *, as_if_alone: bool = False) -> bool:
        if not self.free.fits(lease) or (self._backfills(queue) and not self._backfill.fits(lease)):
            return False
        return as_if_alone or not (self.shared and self.shared.lacks(queue, lease))

    def lease_if_alone(self, queue: Queue, task: Task) -> Lease | None:
        """The lease that a new gang could have now, if the host had no other run."""
        size = self.gpu_size(queue, task)
        if (placements := self.place(queue, size, as_if_alone=True)) is None:
            return None
        return lease_for(queue.demand, size, placements, self.nodes, self._elsewhere(queue.demand))

    def place(
        self, queue: Queue, gpu_memory: int, *, as_if_alone: bool = False
    ) -> tuple[Placement, ...] | None:
        """Where a new gang could go now: on the emptiest nodes, and their emptiest GPUs."""
        placements: dict[int, Placement] = {}
        free = self.free.slots
        for share in self.nodes.layout(queue.demand) or ():
            ranks = share.demand.shape.ranks
            for node in sorted(share.nodes, key=free.__getitem__, reverse=True):
                if free[node] <= 0:
                    return None
                if node in self._short_of_ram and free[node] < self.nodes.capacities[node].slots:
                    continue
                without_gpus = lease_for(share.demand, 0, [Placement(node, ranks)], self.nodes)
                if node in placements or not self.fits(
                    queue, without_gpus, as_if_alone=as_if_alone
                ):
                    continue
                devices = self._choose_devices(queue, node, share, gpu_memory, as_if_alone)
                if devices is not None:
                    placements[node] = Placement(node, ranks, devices)
                    break
            else:
                return None
        return tuple(placements.values()) or None

    def _least_size(self, share: NodeShare, gpu_memory: int) -> int:
        """The size of the smallest GPU that will do."""
        # An estimate must not rule out a GPU that is only a little smaller than the largest.
        is_estimate = share.demand.gpu_memory is None
        return min(gpu_memory // 2, share.assured_gpu_size) if is_estimate else gpu_memory

    def _suitable(self, node: int, share: NodeShare, gpu_memory: int) -> list[int]:
        least, sizes = self._least_size(share, gpu_memory), self.nodes.gpus
        return [device for device in share.nodes[node] if sizes[device] >= least]

    def is_well_placed(self, gang: Gang, demand: Demand, gpu_memory: int) -> bool:
        """Whether a gang is divided as a new one would be, on GPUs that suit the demand."""
        layout = self.nodes.layout(demand) or ()
        return len(layout) == len(gang.placements) and all(
            device in share.nodes.get(placement.node, ())
            and self.nodes.gpus[device] >= self._least_size(share, gpu_memory)
            for share, placement in zip(layout, gang.placements, strict=True)
            for device in placement.devices
        )

    def _choose_devices(
        self, queue: Queue, node: int, share: NodeShare, gpu_memory: int, as_if_alone: bool
    ) -> tuple[int, ...] | None:
        if not (count := share.demand.shape.gpus):
            return ()
        demand, nodes, free = share.demand, self.nodes, self.free
        limit = self._backfill if self._backfills(queue) else free
        elsewhere = self._elsewhere(demand)
        room = elsewhere * (len(nodes.devices[node]) - 1)
        candidates = []
        for device in self._suitable(node, share, gpu_memory):
            available = min(free.gpus[device], limit.gpus[device])
            if available < (demand.gpu_memory or 0):
                continue
            charge = gpu_charge(demand, gpu_memory, device, nodes, room)
            if charge and available < charge:
                continue
            if demand.has_collectives and (free.locks.get(device) or limit.locks.get(device)):
                continue
            delay = 0
            if shared := self.shared:
                locks = frozenset([device] if demand.has_collectives else [])
                if shared.lacks(queue, Lease(gpus=((device, charge),), locks=locks)):
                    delay = 1 if charge <= shared.beside_paused_runs(device) else 2
                available = min(available, shared.free_on(device))
            if as_if_alone or not delay:
                candidates.append((delay, -available, free.users[device], device))
        if len(candidates) < count:
            return None
        devices = tuple(sorted(device for *_, device in sorted(candidates)[:count]))
        if elsewhere:
            placement = Placement(node, demand.shape.ranks, devices)
            lease = lease_for(demand, gpu_memory, [placement], nodes, elsewhere)
            if not self.fits(queue, lease, as_if_alone=as_if_alone):
                return None
        return devices

    # Leases

    def set_lease(self, gang: Gang, lease: Lease | None) -> None:
        ledgers = (self.free, self._backfill) if self._backfills(gang.queue) else (self.free,)
        for ledger in ledgers:
            if gang.lease:
                ledger.release(gang.lease)
            if lease:
                ledger.take(lease)
        gang.lease = lease
        if self._sharing:
            self._sharing.note_lease(gang, lease)

    def set_idle_charge(self, gang: Gang, idle_charge: Lease | None) -> None:
        if gang.idle_charge:
            self._idle.release(gang.idle_charge)
        if idle_charge:
            self._idle.take(idle_charge)
        gang.idle_charge = idle_charge
        if self._sharing:
            self._sharing.note_idle_charge(gang, idle_charge)

    def held_on_gpus(self, node: int) -> list[int]:
        sizes, free, idle = self.nodes.gpus, self.free.gpus, self._idle.gpus
        return [sizes[device] - free[device] - idle[device] for device in self.nodes.devices[node]]

    def shortage(self, lease: Lease) -> tuple[list[int], list[int]]:
        """The nodes and the GPUs where idle or exiting gangs still hold this lease's memory."""
        idle, free, shared = self._idle, self.free, self.shared
        nodes = [
            node
            for node, _, _ in lease.node_slots
            if (idle.memory[node] and free.memory[node] + idle.memory[node] < 0)
            or (shared and shared.is_overdrawn_by_idle(MEMORY))
        ]
        devices = [
            device
            for device in (device for device, size in lease.gpus if size)
            if (idle.gpus[device] and free.gpus[device] + idle.gpus[device] < 0)
            or (shared and shared.is_overdrawn_by_idle(shared.gpu(device)))
        ]
        return nodes, devices

    def lease_to_run(self, queue: Queue, task: Task, gang: Gang) -> Lease | None:
        """The lease that a gang needs to run a task. None if it has retained too much memory."""
        demand, size, held = queue.demand, self.gpu_size(queue, task), gang.held
        if held.surplus_gpu_memory and gang.devices:
            whole = min(self.nodes.gpus[device] for device in gang.devices)
            spare = whole // 4 if demand.gpu_memory is None else whole - size
            if held.surplus_gpu_memory > spare:
                return None
        size = max(size + held.surplus_gpu_memory, held.gpu_memory)
        elsewhere = max(self._elsewhere(demand), gang.held_elsewhere)
        lease = lease_for(demand, size, gang.placements, self.nodes, elsewhere)
        return lease._replace(memory=max(lease.memory + held.surplus_memory, held.memory))

    def gpu_size(self, queue: Queue, task: Task) -> int:
        if (size := queue.demand.gpu_memory) is not None:
            return size
        size = self.estimator.estimate(task.file)
        if shared := self.shared:  # A mere guess is no reason to wait for a paused run.
            rest = max([0, *map(shared.beside_paused_runs, range(len(self.nodes.gpus)))])
            size = min(size, rest or size)
        return size

    def _elsewhere(self, demand: Demand) -> int:
        return self.estimator.context if demand.gpu_elsewhere is None else demand.gpu_elsewhere

    def idle_charge_for(self, gang: Gang) -> Lease:
        """What a gang has been seen to keep between its tests."""
        held, ranks = gang.held, Demand(gang.queue.demand.shape)
        charge = lease_for(ranks, held.gpu_memory, gang.placements, self.nodes, gang.held_elsewhere)
        return charge._replace(memory=held.memory)

    def change_lease(self, gang: Gang, lease: Lease | None) -> bool:
        """Give a working gang another lease, if that fits now. Returns whether it did."""
        before = gang.lease
        assert before
        if lease is None or (self._sharing and not self._sharing.may_grow(gang, lease)):
            return False
        self.set_lease(gang, lease)
        if self.free.fits(lease, taken=True):
            short_of_memory, devices = self.shortage(lease)
            if not devices and not (short_of_memory and lease.memory > before.memory):
                return True
        self.set_lease(gang, before)
        return False
