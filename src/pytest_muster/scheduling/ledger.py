"""Leases on slots, memory and locks, and the ledger of what they leave free."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_muster.scheduling.model import Capacity, Demand, Placement
from pytest_muster.scheduling.nodes import Nodes


class Lease(NamedTuple):
    """What one gang may use."""

    node_slots: tuple[tuple[int, int, int], ...] = ()  # node, slots and ranks
    ranks: int = 1
    memory: int = 0  # in all; each node is charged for its own ranks
    gpus: tuple[tuple[int, int], ...] = ()  # device and bytes
    locks: frozenset[str] = frozenset()

    def while_idle(self) -> Lease:
        """The part that a gang still holds while it runs no test."""
        no_slots = tuple([(node, 0, ranks) for node, _, ranks in self.node_slots])
        return Lease(no_slots, self.ranks, self.memory, self.gpus)


def slots_for(demand: Demand, capacity: Capacity, ranks: int = 0) -> int:
    """The slots that `ranks` ranks take on one node. By default, all ranks are there."""
    shape = demand.shape
    if shape.exclusive:
        return capacity.slots
    return min(capacity.slots, (ranks or shape.ranks) * (shape.cpus or 1))


def lease_for(
    demand: Demand, gpu_memory: int, placements: Sequence[Placement], nodes: Nodes
) -> Lease:
    node_slots, gpus = [], []
    for node, ranks, devices in placements:
        node_slots.append((node, slots_for(demand, nodes.capacities[node], ranks), ranks))
        for device in devices:
            whole = nodes.gpus[device]
            alone = gpu_memory and device in nodes.single_process_gpus
            gpus.append((device, whole if alone else min(gpu_memory, whole)))
    return Lease(tuple(node_slots), demand.shape.ranks, demand.memory, tuple(gpus), demand.locks)


class Ledger:
    """Owns the amounts that are left once leases have been taken from the nodes' capacities."""

    def __init__(self, capacities: Iterable[Capacity] = (), leases: Iterable[Lease] = ()) -> None:
        self.slots: list[int] = []  # by node
        self.memory: list[int] = []
        self.gpus: list[int] = []  # by device
        self.users: list[int] = []
        self.locks: dict[str, int] = {}  # the number of holders of each lock, on all nodes
        for capacity in capacities:
            self.add_node(capacity)
        for lease in leases:
            self.take(lease)

    def add_node(self, capacity: Capacity) -> None:
        self.slots.append(capacity.slots)
        self.memory.append(capacity.memory)
        self.gpus += capacity.gpus
        self.users += [0] * len(capacity.gpus)

    def take(self, lease: Lease, sign: int = 1) -> None:
        for node, slots, ranks in lease.node_slots:
            self.slots[node] -= sign * slots
            self.memory[node] -= sign * (lease.memory * ranks // lease.ranks)
        for device, size in lease.gpus:
            self.gpus[device] -= sign * size
            self.users[device] += sign
        for lock in lease.locks:
            self.locks[lock] = self.locks.get(lock, 0) + sign

    def release(self, lease: Lease) -> None:
        self.take(lease, -1)

    def fits(self, lease: Lease, *, taken: bool = False) -> bool:
        """Whether a lease can be taken. With `taken`, whether it has overdrawn nothing."""
        extra = 0 if taken else 1
        for node, slots, ranks in lease.node_slots:
            if self.slots[node] < extra * slots:
                return False
            if lease.memory and self.memory[node] < extra * (lease.memory * ranks // lease.ranks):
                return False
        for device, size in lease.gpus:
            if size and self.gpus[device] < extra * size:
                return False
        return not lease.locks or all(self.locks.get(lock, 0) + extra <= 1 for lock in lease.locks)
