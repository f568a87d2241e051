"""How much ranks send to each other, and what sending costs between two GPUs."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

from pytest_muster.tools.launch.documents import Value
from pytest_muster.tools.launch.topology import Slot, Topology

Traffic = list[dict[int, float]]  # for each sender, the amount by receiver
_UNCONNECTED = 1000  # times the cost of the worst route that exists
_MANY_LINKS = 32


def ring(ranks: int) -> Traffic:
    return [{(rank + 1) % ranks: 1.0} for rank in range(ranks)] if ranks > 1 else [{}]


def read_matrix(document: Value) -> Traffic:
    if not (rows := document.items()):
        raise document.fault("expected a row for each rank, found none")
    traffic = []
    for sender, row in enumerate(rows):
        if len(cells := row.amounts()) != len(rows):
            raise row.fault(f"expected {len(rows)} numbers, one for each row, found {len(cells)}")
        traffic.append({to: amount for to, amount in enumerate(cells) if amount and to != sender})
    return traffic


def costs(topology: Topology, slots: Sequence[Slot]) -> list[list[float]]:
    """The time that one unit takes from each GPU to each other.

    That is over their own link if they have one, and else over the quickest chain of links.
    """
    links = {
        source: sorted((1 / bandwidth, target) for target, bandwidth in targets.items())
        for source, targets in topology.bandwidths.items()
    }
    gpus = [topology.gpus[slot] for slot in slots]
    table = []
    for source in gpus:
        direct = {target: time for time, target in links[source]} | {source: 0.0}
        times = _quickest(links, source, [gpu for gpu in gpus if gpu not in direct]) | direct
        table.append([times[gpu] for gpu in gpus])
    worst = max(time for row in table for time in row if time < math.inf) or 1.0
    return [[time if time < math.inf else worst * _UNCONNECTED for time in row] for row in table]


def _quickest(
    links: dict[int, list[tuple[float, int]]], source: int, wanted: list[int]
) -> dict[int, float]:
    """Dijkstra's search. It leaves out routes that are too slow to matter to a wanted device."""
    times = dict.fromkeys(links, math.inf) | {source: 0.0}
    queue, enough = [(0.0, source)], math.inf
    while queue and wanted:
        so_far, device = heapq.heappop(queue)
        if so_far > times[device]:
            continue
        followed = 0
        for step, target in links[device]:
            if (time := so_far + step) >= enough:
                break
            followed += 1
            if time < times[target]:
                times[target] = time
                heapq.heappush(queue, (time, target))
        if followed > _MANY_LINKS:
            enough = max(map(times.__getitem__, wanted))
    return times
