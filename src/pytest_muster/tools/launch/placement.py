"""Places ranks on GPUs so that their traffic takes the least time in total.

Effort is counted in steps, not seconds, so that every machine of a launch finds the same answer.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence

from pytest_muster.tools.launch.documents import JsonValue
from pytest_muster.tools.launch.topology import GpuLocation, Topology

_EXHAUSTIVE_UP_TO = 50_000  # placements; enough for any number of ranks on 8 GPUs
_STEPS = 4_000_000
_STARTS = 24
_PARTNERS = 8  # A rank is placed near this many of its heaviest partners.
_NEARBY = 16  # A rank may move to this many GPUs around each partner.
_ROUNDING = 1 - 1e-9
Traffic = list[dict[int, float]]  # for each sender, the amount by receiver
_UNCONNECTED = 1000  # A missing route costs this many times the worst one that exists.
_MANY_LINKS = 32


def place(traffic: Traffic, costs: list[list[float]]) -> list[int]:
    """Each rank's GPU, as an index into `costs`. Ranks stay in order unless that is slower."""
    search = _Search(traffic, costs)
    best = list(range(len(traffic)))
    least = search.total(best)
    for candidate in search.candidates():
        if (time := search.total(candidate)) < least * _ROUNDING:
            best, least = list(candidate), time
    return best


class _Search:
    """Proposes placements: all of them if they are few, or else greedy ones that swaps improve."""

    def __init__(self, traffic: Traffic, costs: list[list[float]]) -> None:
        self._costs = costs
        self._ranks, self._gpus = range(len(traffic)), range(len(costs))
        self._flows = [(a, b, amount) for a in self._ranks for b, amount in traffic[a].items()]
        self._steps_left = _STEPS
        # Each rank has a list of (partner, amount sent, amount received), the heaviest first.
        self._partners: list[list[tuple[int, float, float]]] = []
        inbound: Traffic = [{} for _ in self._ranks]
        for sender, receiver, amount in self._flows:
            inbound[receiver][sender] = amount
        for sent, received in zip(traffic, inbound, strict=True):
            partners = [(at, sent.get(at, 0.0), received.get(at, 0.0)) for at in sent | received]
            self._partners.append(sorted(partners, key=lambda partner: -partner[1] - partner[2]))
        self._nearby = [
            sorted(self._gpus, key=lambda to: costs[gpu][to] + costs[to][gpu])[:_NEARBY]
            for gpu in self._gpus
        ]

    def total(self, placed: Sequence[int]) -> float:
        costs = self._costs
        return sum([amount * costs[placed[a]][placed[b]] for a, b, amount in self._flows])

    def candidates(self) -> Iterator[Sequence[int]]:
        if math.perm(len(self._gpus), len(self._ranks)) <= _EXHAUSTIVE_UP_TO:
            yield from itertools.permutations(self._gpus, len(self._ranks))
            return
        order = self._greedy_order()
        firsts = self._gpus[:: math.ceil(len(self._gpus) / _STARTS)]
        yield self._improve(min(list(self._ranks), self._grow(order, 0), key=self.total))
        for first in firsts:
            if self._steps_left > 0:
                yield self._improve(self._grow(order, first))

    def _greedy_order(self) -> list[int]:
        """Order the ranks so that each is the one that exchanges most with those before it."""
        exchanged = dict.fromkeys(self._ranks, 0.0)
        order = []
        while exchanged:
            order.append(max(exchanged, key=exchanged.__getitem__))
            del exchanged[order[-1]]
            for partner, sent, received in self._partners[order[-1]]:
                if partner in exchanged:
                    exchanged[partner] += sent + received
        return order

    def _grow(self, order: list[int], first: int) -> list[int]:
        """Put each rank in turn on the free GPU that is best for the partners placed so far."""
        costs = self._costs
        placed = {order[0]: first}
        free = [gpu for gpu in self._gpus if gpu != first]
        for rank in order[1:]:
            times = [0.0] * len(free)
            settled = (partner for partner in self._partners[rank] if partner[0] in placed)
            for partner, sent, received in itertools.islice(settled, _PARTNERS):
                there = placed[partner]
                times = [
                    time + sent * costs[gpu][there] + received * costs[there][gpu]
                    for time, gpu in zip(times, free, strict=True)
                ]
                self._steps_left -= len(free)
            self._steps_left -= len(free)
            placed[rank] = free.pop(times.index(min(times)))
        return [placed[rank] for rank in self._ranks]

    def _improve(self, placed: list[int]) -> list[int]:
        """Move and swap ranks for as long as that helps."""
        rank_on: list[int | None] = [None] * len(self._gpus)
        for rank, gpu in enumerate(placed):
            rank_on[gpu] = rank
        is_improving = True
        while is_improving:
            is_improving = False
            for rank in self._ranks:
                partners = self._partners[rank][:_PARTNERS]
                for gpu in sorted(
                    {gpu for at, _, _ in partners for gpu in self._nearby[placed[at]]}
                ):
                    if self._steps_left <= 0:
                        return placed
                    left = placed[rank]
                    if gpu != left and self._swap_if_quicker(placed, rank, gpu, rank_on[gpu]):
                        rank_on[left], rank_on[gpu] = rank_on[gpu], rank
                        is_improving = True
        return placed

    def _swap_if_quicker(self, placed: list[int], rank: int, gpu: int, other: int | None) -> bool:
        def move(ours: int, theirs: int) -> None:
            placed[rank] = ours
            if other is not None:
                placed[other] = theirs

        def time() -> float:
            theirs = 0.0 if other is None else self._time_of(placed, other, rank)
            return self._time_of(placed, rank, None) + theirs

        left, before = placed[rank], time()
        move(gpu, left)
        if time() < before * _ROUNDING:
            return True
        move(left, gpu)
        return False

    def _time_of(self, placed: list[int], rank: int, counted: int | None) -> float:
        """The time of a rank's traffic, except with a partner that is counted already."""
        costs, here, time = self._costs, placed[rank], 0.0
        for partner, sent, received in self._partners[rank]:
            if partner != counted:
                there = placed[partner]
                time += sent * costs[here][there] + received * costs[there][here]
        self._steps_left -= len(self._partners[rank]) + 6  # The call costs as much as a few steps.
        return time


def ring(ranks: int) -> Traffic:
    return [{(rank + 1) % ranks: 1.0} for rank in range(ranks)] if ranks > 1 else [{}]


def read_matrix(document: JsonValue) -> Traffic:
    if not (rows := document.items()):
        raise document.error("expected a row for each rank, found none")
    traffic = []
    for sender, row in enumerate(rows):
        if len(cells := row.amounts()) != len(rows):
            raise row.error(f"expected {len(rows)} numbers, one for each row, found {len(cells)}")
        traffic.append({to: amount for to, amount in enumerate(cells) if amount and to != sender})
    return traffic


def link_costs(topology: Topology, locations: Sequence[GpuLocation]) -> list[list[float]]:
    """The time that one unit takes from each GPU to each other.

    Two GPUs use their own link if they have one, and otherwise the quickest chain of links.
    """
    links = {
        source: sorted((1 / bandwidth, target) for target, bandwidth in targets.items())
        for source, targets in topology.bandwidths.items()
    }
    gpus = [topology.gpus[location] for location in locations]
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
