"""Lays a run out in time and in lanes, for the page and the trace."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import NamedTuple

from pytest_muster.history.records import NODE, Attempt, Run, UsagePeriod, segments_of

_MOST_RANKS = 4096


@dataclass(slots=True)
class Bar:
    attempt: Attempt
    start: float
    end: float
    lanes: list[int] = field(default_factory=list)  # its worker's first, then one for each rank


class Lane(NamedTuple):
    node: str
    worker: str  # empty if only ranks of other lanes' gangs ever ran in it


@dataclass
class Part:
    """One sitting."""

    start: float
    collected: float
    end: float
    slots: int
    bars: list[Bar]  # by their start
    loads: list[UsagePeriod]


@dataclass
class Timeline:
    """Times are seconds since the run began, less the pauses before it was resumed."""

    parts: list[Part]
    lanes: list[Lane]
    last_moment: float  # since the epoch

    @property
    def length(self) -> float:
        return self.parts[-1].end

    @property
    def bars(self) -> list[Bar]:
        return [bar for part in self.parts for bar in part.bars]

    @property
    def last_part(self) -> Part:
        """That ran a test, if any did: a resumed job also goes through its finished cases."""
        return next((part for part in reversed(self.parts) if part.bars), self.parts[-1])

    @property
    def nodes(self) -> dict[str, list[UsagePeriod]]:
        """Each node that has a lane or a reading, with its loads."""
        loads: dict[str, list[UsagePeriod]] = {lane.node: [] for lane in self.lanes}
        for load in chain.from_iterable(part.loads for part in self.parts):
            loads.setdefault(load.node, []).append(load)
        return {node: loads[node] for node in sorted(loads, key=natural)}


def natural(name: str) -> list[tuple[int, str]]:
    """A key that puts gw2 before gw10."""
    pieces = re.split("([0-9]+)", name)
    return [(len(piece) * (place % 2), piece) for place, piece in enumerate(pieces)]


def timeline_of(run: Run) -> Timeline:
    sittings = segments_of(run)
    borders = [sitting.began for sitting in sittings[1:]]
    attempts: list[list[Attempt]] = [[] for _ in sittings]
    loads: list[list[UsagePeriod]] = [[] for _ in sittings]
    for attempt in run.attempts:
        if attempt.worker and attempt.started:
            attempts[bisect_right(borders, attempt.started)].append(attempt)
    for load in run.loads:
        loads[bisect_right(borders, load.ended)].append(load)
    parts, start, last = [], 0.0, 0.0
    for sitting, own_attempts, own_loads in zip(sittings, attempts, loads, strict=True):
        shift, first = start - sitting.began, sitting.collected
        bars = []
        for attempt in sorted(own_attempts, key=lambda attempt: attempt.started):
            began = max(attempt.started, first) + shift  # a node's clock may be behind
            bars.append(Bar(attempt, began, began + max(attempt.duration, 0)))
        shifted = [
            replace(load, started=max(load.started, first) + shift, ended=load.ended + shift)
            for load in own_loads
        ]
        ends = [first + shift, *(bar.end for bar in bars), *(load.ended for load in shifted)]
        if sitting is sittings[-1] and run.ended:
            ends.append(run.ended + shift)
        parts.append(Part(start, first + shift, max(ends), sitting.slots, bars, shifted))
        start, last = max(ends), max(ends) - shift
    return Timeline(parts, _give_lanes([bar for part in parts for bar in part.bars]), last)


def nodes_of(attempt: Attempt) -> list[str]:
    return dict(attempt.properties).get(NODE, "").split(", ") if attempt.properties else [""]


class _Track:
    """A lane while it is being filled."""

    def __init__(self, node: str, worker: str, bars: Sequence[Bar] = ()) -> None:
        self.lane = Lane(node, worker)
        self.bars = list(bars)
        self._lent_until = 0.0
        # Durations leave out what happens between phases, and come from another clock.
        for bar, following in pairwise(bars):
            bar.end = min(bar.end, following.start)
        self._ends = [bar.end for bar in bars]

    def take_if_free(self, bar: Bar) -> bool:
        """Bars are offered in the order of their starts."""
        following = bisect_right(self._ends, bar.start)
        is_needed = following < len(self._ends) and self.bars[following].start < bar.end
        if is_needed or bar.start < self._lent_until:
            return False
        self._lent_until = bar.end
        self.bars.append(bar)
        return True


def _give_lanes(bars: Sequence[Bar]) -> list[Lane]:
    """A gang has one worker's name, so its other ranks go in lanes that are free meanwhile."""
    own: dict[tuple[str, str], list[Bar]] = defaultdict(list)
    for bar in bars:
        own[nodes_of(bar.attempt)[0], bar.attempt.worker].append(bar)
    tracks: dict[str, list[_Track]] = defaultdict(list)
    homes = {}
    for node, worker in sorted(own, key=lambda key: natural(key[1])):
        homes[node, worker] = len(tracks[node])
        tracks[node].append(_Track(node, worker, own[node, worker]))
    places: dict[int, list[_Track]] = {}
    for bar in (bar for bar in bars if bar.attempt.ranks > 1):
        nodes, ranks = nodes_of(bar.attempt), min(bar.attempt.ranks, _MOST_RANKS)
        home = homes[nodes[0], bar.attempt.worker]
        places[id(bar)] = taken = []
        # How the ranks were spread over nodes is not recorded.
        for number, node in enumerate(nodes):
            wanted = len(range(number, ranks, len(nodes))) - (number == 0)
            nearest = home + 1 if number == 0 else 0
            offered = chain(tracks[node][nearest:], reversed(tracks[node][: max(nearest - 1, 0)]))
            for _ in range(wanted):
                track = next((each for each in offered if each.take_if_free(bar)), None)
                if track is None:
                    tracks[node].append(track := _Track(node, ""))
                    track.take_if_free(bar)
                taken.append(track)
    ordered = [track for node in sorted(tracks, key=natural) for track in tracks[node]]
    numbers = {track: number for number, track in enumerate(ordered)}
    for (node, worker), place in homes.items():
        number = numbers[tracks[node][place]]
        for bar in own[node, worker]:
            bar.lanes = [number, *(numbers[track] for track in places.get(id(bar), ()))]
    return [track.lane for track in ordered]
