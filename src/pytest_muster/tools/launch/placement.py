"""Places ranks on GPUs so that their traffic takes the least time in total.

Effort is counted in steps, not seconds, so that every machine of a launch finds the same answer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from pytest_muster.tools.launch.traffic import Traffic

_EXHAUSTIVE_UP_TO = 50_000  # placements, which covers any number of ranks on 8 GPUs
_STEPS = 4_000_000
_STARTS = 24
_PARTNERS = 8  # a rank is drawn towards this many of its heaviest partners
_NEARBY = 16  # GPUs around each partner that a rank may move to
_ROUNDING = 1 - 1e-9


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
    def __init__(self, traffic: Traffic, costs: list[list[float]]) -> None:
        self._costs = costs
        self._ranks, self._gpus = range(len(traffic)), range(len(costs))
        self._flows = [(a, b, amount) for a in self._ranks for b, amount in traffic[a].items()]
        self._steps_left = _STEPS
        # For each rank: a partner, what it sends there and what it receives; the heaviest first.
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
        order = self._by_attraction()
        firsts = self._gpus[:: math.ceil(len(self._gpus) / _STARTS)]
        yield self._improve(min(list(self._ranks), self._grow(order, 0), key=self.total))
        for first in firsts:
            if self._steps_left > 0:
                yield self._improve(self._grow(order, first))

    def _by_attraction(self) -> list[int]:
        """The ranks, each followed by the one that exchanges most with those before it."""
        pull = dict.fromkeys(self._ranks, 0.0)
        order = []
        while pull:
            order.append(max(pull, key=pull.__getitem__))
            del pull[order[-1]]
            for partner, sent, received in self._partners[order[-1]]:
                if partner in pull:
                    pull[partner] += sent + received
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
        tenants: list[int | None] = [None] * len(self._gpus)
        for rank, gpu in enumerate(placed):
            tenants[gpu] = rank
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
                    if gpu != left and self._swap_if_quicker(placed, rank, gpu, tenants[gpu]):
                        tenants[left], tenants[gpu] = tenants[gpu], rank
                        is_improving = True
        return placed

    def _swap_if_quicker(self, placed: list[int], rank: int, gpu: int, other: int | None) -> bool:
        def move(ours: int, theirs: int) -> None:
            placed[rank] = ours
            if other is not None:
                placed[other] = theirs

        def time() -> float:
            theirs = 0.0 if other is None else self._share(placed, other, rank)
            return self._share(placed, rank, None) + theirs

        left, before = placed[rank], time()
        move(gpu, left)
        if time() < before * _ROUNDING:
            return True
        move(left, gpu)
        return False

    def _share(self, placed: list[int], rank: int, counted: int | None) -> float:
        """The time of a rank's traffic, except with a partner that is counted already."""
        costs, here, time = self._costs, placed[rank], 0.0
        for partner, sent, received in self._partners[rank]:
            if partner != counted:
                there = placed[partner]
                time += sent * costs[here][there] + received * costs[there][here]
        self._steps_left -= len(self._partners[rank]) + 6  # the call costs as much as a few steps
        return time
