"""The controller's hold on one gang's processes, on whichever nodes they are."""

from __future__ import annotations

from pytest_muster.node import orders
from pytest_muster.node.transport import Transport


class Reins:
    def __init__(self, fleet: Transport, gang: int, ranks: dict[int, range]) -> None:
        """`ranks` are those on each node."""
        self.gang = gang
        self.ranks = ranks
        self._fleet = fleet

    def order(self, order: orders.NodeCommand) -> None:
        for node in self.ranks:
            self._fleet.obey(node, self.gang, order)

    def tell(self, rank: int, message: object) -> None:
        self._fleet.obey(self.node_of(rank), self.gang, orders.Send(rank, message))

    def signal(self, rank: int, number: int) -> None:
        self._fleet.obey(self.node_of(rank), self.gang, orders.SendSignal(rank, number))

    def node_of(self, rank: int) -> int:
        return next(node for node, ranks in self.ranks.items() if rank in ranks)
