"""The nodes' capacities, and how a gang's ranks can be divided among idle nodes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pytest_muster.scheduling.cards import usable_gpus
from pytest_muster.scheduling.model import Capacity, Demand, Placement


class NodeShare(NamedTuple):
    """Some of a gang's ranks, which stay together, and the nodes that could hold them."""

    demand: Demand
    nodes: dict[int, list[int]]  # each with the devices that would do
    assured_gpu_size: int  # These nodes have enough GPUs of at least this size.


Layout = tuple[NodeShare, ...]  # The largest comes first, and each needs its own node.


def portion(demand: Demand, ranks: int) -> Demand:
    """The part of a demand that `ranks` of its ranks take."""
    shape = demand.shape
    if ranks == shape.ranks:
        return demand
    gpus = shape.gpus and max(1, shape.gpus * ranks // shape.ranks)  # Ranks may share a GPU.
    memory = demand.memory * ranks // shape.ranks
    return demand._replace(shape=shape._replace(ranks=ranks, gpus=gpus), memory=memory)


class Nodes:
    """Owns the list of nodes. No node's number is reused, and GPUs are numbered across nodes."""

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

    def resize(self, node: int, gpus: tuple[int, ...]) -> None:
        self.capacities[node] = self.capacities[node]._replace(gpus=gpus)
        self.gpus[self.devices[node].start : self.devices[node].stop] = gpus
        self._layouts.clear()

    def total(self) -> Capacity:
        """All the living nodes, as if they were one."""
        each = [self.capacities[node] for node in self.living]
        gpus = tuple(size for node in each for size in node.gpus)
        return Capacity(sum(node.slots for node in each), sum(node.memory for node in each), gpus)

    def with_local_devices(self, placement: Placement) -> Placement:
        """The same placement, with its devices numbered as their own node numbers them."""
        first = self.devices[placement.node].start
        return placement._replace(devices=tuple(device - first for device in placement.devices))

    def layout(self, demand: Demand) -> Layout | None:
        """Put the ranks on one node if possible, else on several. None if they fit nowhere."""
        if demand not in self._layouts:
            # Only slots can be oversubscribed, and that is the last resort.
            wanted, factor = demand.shape.ranks * (demand.shape.cpus or 1), 1
            while (layout := self._lay_out(demand, factor)) is None and factor < wanted:
                factor *= 2
            self._layouts[demand] = layout
        return self._layouts[demand]

    def _lay_out(self, demand: Demand, oversubscription: int) -> Layout | None:
        def share(ranks: int) -> NodeShare:
            some = portion(demand, ranks)
            gpus, nodes, sizes = some.shape.gpus, {}, []
            for node in self.living:
                usable = usable_gpus(self.capacities[node], some, demand.shape.gpus)
                if len(usable) >= gpus and self._holds(node, some, oversubscription):
                    nodes[node] = [self.devices[node][device] for device in usable]
                    if gpus:
                        sizes.append(sorted(self.gpus[device] for device in nodes[node])[-gpus])
            return NodeShare(some, nodes, (max if some is demand else min)(sizes, default=0))

        ranks = demand.shape.ranks
        if (whole := share(ranks)).nodes:
            return (whole,)
        if not demand.shape.may_span:
            return None
        shares = [share(count) for count in range(ranks - 1, 0, -1)]
        # Much distributed code assumes that every node has the same number of ranks.
        for each in shares:
            count, left_over = divmod(ranks, each.demand.shape.ranks)
            if not left_over and len(each.nodes) >= count:
                return (each,) * count
        layout: list[NodeShare] = []
        for each in shares:
            while each.demand.shape.ranks <= ranks and len(each.nodes) > len(layout):
                layout.append(each)
                ranks -= each.demand.shape.ranks
        return None if ranks else tuple(layout)

    def _holds(self, node: int, demand: Demand, oversubscription: int) -> bool:
        capacity, shape = self.capacities[node], demand.shape
        return (
            capacity.slots * oversubscription >= shape.ranks * (shape.cpus or 1)
            and capacity.memory >= demand.memory
        )
