"""Leases on slots, memory and locks, and the ledger of what they leave free."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_muster.scheduling.model import Capacity, Demand, Placement
from pytest_muster.scheduling.nodes import Nodes

# A test that takes this much of a card, as vLLM does, tends to check that nobody else is there.
_NEARLY_ALL = 7 / 8


class Lease(NamedTuple):
    """What one gang may use."""

    node_slots: tuple[tuple[int, int, int], ...] = ()  # node, slots and ranks
    ranks: int = 1
    memory: int = 0  # in all; each node is charged for its own ranks
    gpus: tuple[tuple[int, int], ...] = ()  # device and bytes
    locks: frozenset[str | int] = frozenset()  # A number is the right to collectives on a device.

    def while_idle(self) -> Lease:
        """The part that a gang still holds while it runs no test."""
        no_slots = tuple([(node, 0, ranks) for node, _, ranks in self.node_slots])
        return Lease(no_slots, self.ranks, self.memory, self.gpus)


def slots_for(demand: Demand, capacity: Capacity, ranks: int = 0) -> int:
    """The slots that `ranks` ranks take on one node. By default, all ranks are there."""
    shape = demand.shape
    if shape.exclusive:
        return capacity.slots
    return min(capacity.slots, (ranks or shape.ranks) * max(shape.cpus or 1, demand.processes))


def gpu_charge(demand: Demand, size: int, device: int, nodes: Nodes, room_for_others: int) -> int:
    """How much of a device a test of this size leases. Only an estimate leaves room for others."""
    whole = nodes.gpus[device]
    if device in nodes.single_process_gpus:
        return whole if size else 0
    if demand.gpu_memory is None:
        estimate = min(size, max(whole - room_for_others, whole // 2))
        # An estimate of nothing may be wrong. One byte keeps such a test off a card that is leased
        # whole, and the sliver that other estimates leave lets it run beside those.
        return estimate - estimate // 1024 or 1
    is_alone = demand.whole_gpus or demand.cut_from or demand.gpu_memory > whole * _NEARLY_ALL
    return whole if size and is_alone else min(size, whole)


def lease_for(
    demand: Demand,
    gpu_memory: int,
    placements: Sequence[Placement],
    nodes: Nodes,
    elsewhere: int = 0,
) -> Lease:
    """`elsewhere` is what the gang takes on each of its nodes' other GPUs."""
    node_slots, gpus = [], []
    locks: frozenset[str | int] = demand.locks
    for node, ranks, devices in placements:
        node_slots.append((node, slots_for(demand, nodes.capacities[node], ranks), ranks))
        room = elsewhere * (len(nodes.devices[node]) - 1)
        for device in devices:
            gpus.append((device, gpu_charge(demand, gpu_memory, device, nodes, room)))
        for device in nodes.devices[node] if elsewhere else ():
            if device not in devices:
                whole, is_single = nodes.gpus[device], device in nodes.single_process_gpus
                gpus.append((device, whole if is_single else min(elsewhere, whole)))
        if demand.has_collectives:
            # A collective's kernel spins until its peers run, and processes take turns on a GPU.
            # So two such gangs would each wait through the other's turns.
            locks = locks.union(devices)
    return Lease(tuple(node_slots), demand.shape.ranks, demand.memory, tuple(gpus), locks)


class Ledger:
    """Owns the amounts that are left once leases have been taken from the nodes' capacities."""

    def __init__(self, capacities: Iterable[Capacity] = (), leases: Iterable[Lease] = ()) -> None:
        self.slots: list[int] = []  # by node
        self.memory: list[int] = []
        self.gpus: list[int] = []  # by device
        self.users: list[int] = []
        self.locks: dict[str | int, int] = {}  # the number of holders of each, on all nodes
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
