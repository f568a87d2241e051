"""The machines as they are when idle, and how a gang's ranks can lie on them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pytest_muster.scheduling.model import Capacity, Demand


class NodeShare(NamedTuple):
    """Some of a gang's ranks, which stay together, and the nodes that could hold them."""

    demand: Demand
    nodes: tuple[int, ...]
    surest_card: int  # a size of GPU that it can count on finding enough of


Layout = tuple[NodeShare, ...]  # largest first; each part needs a node of its own


def portion(demand: Demand, ranks: int) -> Demand:
    """What so many of a gang's ranks take."""
    shape = demand.shape
    if ranks == shape.ranks:
        return demand
    gpus = shape.gpus and max(1, shape.gpus * ranks // shape.ranks)  # ranks may share one
    memory = demand.memory * ranks // shape.ranks
    return demand._replace(shape=shape._replace(ranks=ranks, gpus=gpus), memory=memory)


class Nodes:
    """Nodes keep their numbers for good. Devices are numbered across all of them."""

    def __init__(self, capacities: Iterable[Capacity] = ()) -> None:
        self.capacities: list[Capacity] = []
        self.living: list[int] = []
        self.gpus: list[int] = []
        self.single_process_gpus: set[int] = set()
        self.devices: list[range] = []  # of each node
        self._layouts: dict[Demand, Layout | None] = {}
        for capacity in capacities:
            self.add(capacity)

    def add(self, capacity: Capacity) -> None:
        first = len(self.gpus)
        self.living.append(len(self.capacities))
        self.capacities.append(capacity)
        self.gpus += capacity.gpus
        self.single_process_gpus.update(first + device for device in capacity.single_process_gpus)
        self.devices.append(range(first, len(self.gpus)))
        self._layouts.clear()

    def remove(self, node: int) -> None:
        self.living.remove(node)
        self._layouts.clear()

    def total(self) -> Capacity:
        """All the living nodes, as if they were one."""
        each = [self.capacities[node] for node in self.living]
        gpus = tuple(size for node in each for size in node.gpus)
        return Capacity(sum(node.slots for node in each), sum(node.memory for node in each), gpus)

    def layout(self, demand: Demand) -> Layout | None:
        """On one node if that will do, else on several. None if the nodes cannot hold it."""
        if demand not in self._layouts:
            # Slots are the one thing that ranks can share, so crowding them is the last resort.
            wanted, crowding = demand.shape.ranks * (demand.shape.cpus or 1), 1
            while (layout := self._lay_out(demand, crowding)) is None and crowding < wanted:
                crowding *= 2
            self._layouts[demand] = layout
        return self._layouts[demand]

    def _lay_out(self, demand: Demand, crowding: int) -> Layout | None:
        def part(ranks: int) -> NodeShare:
            some = portion(demand, ranks)
            nodes = tuple(node for node in self.living if self._holds(node, some, crowding))
            gpus = some.shape.gpus
            cards = [sorted(self.capacities[node].gpus)[-gpus] for node in nodes] if gpus else []
            return NodeShare(some, nodes, (max if some is demand else min)(cards, default=0))

        ranks = demand.shape.ranks
        if (whole := part(ranks)).nodes:
            return (whole,)
        if not demand.shape.may_span:
            return None
        parts = [part(count) for count in range(ranks - 1, 0, -1)]
        # Much distributed code takes every node to have as many ranks.
        for each in parts:
            count, left_over = divmod(ranks, each.demand.shape.ranks)
            if not left_over and len(each.nodes) >= count:
                return (each,) * count
        layout: list[NodeShare] = []
        for each in parts:
            while each.demand.shape.ranks <= ranks and len(each.nodes) > len(layout):
                layout.append(each)
                ranks -= each.demand.shape.ranks
        return None if ranks else tuple(layout)

    def _holds(self, node: int, demand: Demand, crowding: int) -> bool:
        capacity, shape = self.capacities[node], demand.shape
        return (
            capacity.slots * crowding >= shape.ranks * (shape.cpus or 1)
            and capacity.memory >= demand.memory
            and sum(size >= (demand.gpu_memory or 0) for size in capacity.gpus) >= shape.gpus
        )
