"""Who may use what: leases, and the ledger of what they leave free."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_muster.scheduling.model import Capacity, Demand, Placement
from pytest_muster.scheduling.nodes import Nodes


class Lease(NamedTuple):
    rooms: tuple[tuple[int, int, int], ...] = ()  # node, slots and ranks
    ranks: int = 1
    memory: int = 0  # shared out among the nodes by their ranks
    gpus: tuple[tuple[int, int], ...] = ()  # device and bytes
    locks: frozenset[str] = frozenset()

    def at_rest(self) -> Lease:
        """What is still held when no test runs."""
        rooms = tuple([(node, 0, ranks) for node, _, ranks in self.rooms])
        return Lease(rooms, self.ranks, self.memory, self.gpus)


def slots_for(demand: Demand, capacity: Capacity, ranks: int = 0) -> int:
    """On one node, for so many ranks or else for all."""
    shape = demand.shape
    if shape.exclusive:
        return capacity.slots
    return min(capacity.slots, (ranks or shape.ranks) * (shape.cpus or 1))


def lease_for(
    demand: Demand, gpu_memory: int, placements: Sequence[Placement], nodes: Nodes
) -> Lease:
    rooms, gpus = [], []
    for node, ranks, devices in placements:
        rooms.append((node, slots_for(demand, nodes.capacities[node], ranks), ranks))
        for device in devices:
            whole = nodes.gpus[device]
            alone = gpu_memory and device in nodes.single_process_gpus
            gpus.append((device, whole if alone else min(gpu_memory, whole)))
    return Lease(tuple(rooms), demand.shape.ranks, demand.memory, tuple(gpus), demand.locks)


class Ledger:
    def __init__(self, capacities: Iterable[Capacity] = (), leases: Iterable[Lease] = ()) -> None:
        self.slots: list[int] = []  # by node
        self.memory: list[int] = []
        self.gpus: list[int] = []  # by device
        self.tenants: list[int] = []
        self.locks: dict[str, int] = {}  # holders of each, on any node
        for capacity in capacities:
            self.add_node(capacity)
        for lease in leases:
            self.take(lease)

    def add_node(self, capacity: Capacity) -> None:
        self.slots.append(capacity.slots)
        self.memory.append(capacity.memory)
        self.gpus += capacity.gpus
        self.tenants += [0] * len(capacity.gpus)

    def take(self, lease: Lease, sign: int = 1) -> None:
        for node, slots, ranks in lease.rooms:
            self.slots[node] -= sign * slots
            self.memory[node] -= sign * (lease.memory * ranks // lease.ranks)
        for device, size in lease.gpus:
            self.gpus[device] -= sign * size
            self.tenants[device] += sign
        for lock in lease.locks:
            self.locks[lock] = self.locks.get(lock, 0) + sign

    def release(self, lease: Lease) -> None:
        self.take(lease, -1)

    def fits(self, lease: Lease, *, taken: bool = False) -> bool:
        """Whether there is room for a lease or, if it is already taken, whether it overdraws."""
        extra = 0 if taken else 1
        for node, slots, ranks in lease.rooms:
            if self.slots[node] < extra * slots:
                return False
            if lease.memory and self.memory[node] < extra * (lease.memory * ranks // lease.ranks):
                return False
        for device, size in lease.gpus:
            if size and self.gpus[device] < extra * size:
                return False
        return not lease.locks or all(self.locks.get(lock, 0) + extra <= 1 for lock in lease.locks)
