"""Lays a run out in time and in lanes, for the page and the trace."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import NamedTuple

from pytest_muster.history.records import NODE, Attempt, Run, Unfinished, UsagePeriod, segments_of

_MOST_RANKS = 4096


@dataclass(slots=True)
class Bar:
    attempt: Attempt
    start: float
    end: float
    lanes: list[int] = field(default_factory=list)  # its worker's first, then one for each rank

    @property
    def ranks(self) -> int:
        return self.attempt.ranks


class Span(NamedTuple):
    """Slots were at work on something that has no attempt, and so no bar."""

    start: float
    end: float
    ranks: int


class Lane(NamedTuple):
    node: str
    worker: str  # empty if only ranks of other lanes' gangs ever ran in it


@dataclass
class SegmentLayout:
    """One segment of a run, in the timeline's time."""

    start: float
    collected: float
    end: float
    slots: int
    bars: list[Bar]  # by their start
    usage: list[UsagePeriod]
    teardowns: list[Span] = field(default_factory=list)
    unfinished: dict[Unfinished, Span] = field(default_factory=dict)  # the earliest first

    @property
    def first_start(self) -> float:
        """When its first test started, or else when it had collected."""
        spans: list[Bar | Span] = [*self.bars[:1], *self.unfinished.values()]
        return min((span.start for span in spans), default=self.collected)


@dataclass
class Timeline:
    """Times are seconds since the run began, less the pauses before it was resumed."""

    segments: list[SegmentLayout]
    lanes: list[Lane]
    last_moment: float  # since the epoch

    @property
    def length(self) -> float:
        return self.segments[-1].end

    @property
    def bars(self) -> list[Bar]:
        return [bar for segment in self.segments for bar in segment.bars]

    @property
    def last_segment(self) -> SegmentLayout:
        """Prefer one that ran a test, because a resumed job also reopens its finished cases."""
        used = (each for each in reversed(self.segments) if each.bars or each.unfinished)
        return next(used, self.segments[-1])

    @property
    def nodes(self) -> dict[str, list[UsagePeriod]]:
        """Map each node that has a lane or a sample to its usage."""
        usage: dict[str, list[UsagePeriod]] = {lane.node: [] for lane in self.lanes}
        for period in chain.from_iterable(segment.usage for segment in self.segments):
            usage.setdefault(period.node, []).append(period)
        return {node: usage[node] for node in sorted(usage, key=natural_key)}


def natural_key(name: str) -> list[tuple[int, str]]:
    """Return a sort key that puts gw2 before gw10."""
    pieces = re.split("([0-9]+)", name)
    return [(len(piece) * (place % 2), piece) for place, piece in enumerate(pieces)]


def timeline_of(run: Run) -> Timeline:
    segments = segments_of(run)
    borders = [segment.began for segment in segments[1:]]
    attempts: list[list[Attempt]] = [[] for _ in segments]
    usage: list[list[UsagePeriod]] = [[] for _ in segments]
    for attempt in run.attempts:
        if attempt.worker and attempt.started:
            attempts[bisect_right(borders, attempt.started)].append(attempt)
    for period in run.usage:
        usage[bisect_right(borders, period.ended)].append(period)
    layouts, start, last = [], 0.0, 0.0
    for segment, own_attempts, own_usage in zip(segments, attempts, usage, strict=True):
        shift, first = start - segment.began, segment.collected
        bars = []
        for attempt in sorted(own_attempts, key=lambda attempt: attempt.started):
            began = max(attempt.started, first) + shift  # A node's clock may be behind.
            bars.append(Bar(attempt, began, began + max(attempt.duration, 0)))
        shifted = [
            replace(period, started=max(period.started, first) + shift, ended=period.ended + shift)
            for period in own_usage
        ]
        ends = [first + shift, *(bar.end for bar in bars), *(period.ended for period in shifted)]
        if segment is segments[-1]:
            # A server is not sent usage while a test hangs, but it does get heartbeats.
            moments = [run.ended or run.heartbeat, *(each.started for each in run.unfinished)]
            ends += [moment + shift for moment in moments if moment]
        layout = SegmentLayout(start, first + shift, max(ends), segment.slots, bars, shifted)
        layout.teardowns = [
            _span(layout, shift, started, started + step.seconds, ranks)
            for started, ranks, step in run.teardowns
            if segments[bisect_right(borders, started)] is segment
        ]
        for each in _unfinished(run) if segment is segments[-1] else ():
            stopped = each.stopped or math.inf
            layout.unfinished[each] = _span(layout, shift, each.started, stopped, each.ranks)
        layouts.append(layout)
        start, last = max(ends), max(ends) - shift
    return Timeline(layouts, _assign_lanes([bar for each in layouts for bar in each.bars]), last)


def _span(segment: SegmentLayout, shift: float, started: float, ended: float, ranks: int) -> Span:
    start = min(max(started + shift, segment.collected), segment.end)
    return Span(start, min(max(ended + shift, start), segment.end), ranks)


def _unfinished(run: Run) -> list[Unfinished]:
    """Where only a test's name is known, it is taken to have started when the last other ended."""
    if run.unfinished or not run.running:
        return sorted(run.unfinished, key=lambda each: each.started)
    started = max((each.started + each.duration for each in run.attempts), default=0.0)
    return [Unfinished(test, started) for test in run.running]


def nodes_of(attempt: Attempt) -> list[str]:
    return dict(attempt.properties).get(NODE, "").split(", ") if attempt.properties else [""]


class _LaneBuilder:
    """Owns one lane's bars while other gangs' ranks are fitted between them."""

    def __init__(self, node: str, worker: str, bars: Sequence[Bar] = ()) -> None:
        self.lane = Lane(node, worker)
        self.bars = list(bars)
        self._taken_until = 0.0
        # Durations leave out what happens between phases, and come from another clock.
        for bar, following in pairwise(bars):
            bar.end = min(bar.end, following.start)
        self._ends = [bar.end for bar in bars]

    def take_if_free(self, bar: Bar) -> bool:
        """Bars must be offered in the order of their starts."""
        following = bisect_right(self._ends, bar.start)
        is_needed = following < len(self._ends) and self.bars[following].start < bar.end
        if is_needed or bar.start < self._taken_until:
            return False
        self._taken_until = bar.end
        self.bars.append(bar)
        return True


def _assign_lanes(bars: Sequence[Bar]) -> list[Lane]:
    """A gang has one worker's name, so its other ranks take lanes that are free then."""
    own: dict[tuple[str, str], list[Bar]] = defaultdict(list)
    for bar in bars:
        own[nodes_of(bar.attempt)[0], bar.attempt.worker].append(bar)
    lanes: dict[str, list[_LaneBuilder]] = defaultdict(list)
    own_lanes = {}
    for node, worker in sorted(own, key=lambda key: natural_key(key[1])):
        own_lanes[node, worker] = len(lanes[node])
        lanes[node].append(_LaneBuilder(node, worker, own[node, worker]))
    places: dict[int, list[_LaneBuilder]] = {}
    for bar in (bar for bar in bars if bar.attempt.ranks > 1):
        nodes, ranks = nodes_of(bar.attempt), min(bar.attempt.ranks, _MOST_RANKS)
        own_lane = own_lanes[nodes[0], bar.attempt.worker]
        places[id(bar)] = taken = []
        # How the ranks were spread over nodes is not recorded.
        for number, node in enumerate(nodes):
            wanted = len(range(number, ranks, len(nodes))) - (number == 0)
            nearest = own_lane + 1 if number == 0 else 0
            offered = chain(lanes[node][nearest:], reversed(lanes[node][: max(nearest - 1, 0)]))
            for _ in range(wanted):
                lane = next((each for each in offered if each.take_if_free(bar)), None)
                if lane is None:
                    lanes[node].append(lane := _LaneBuilder(node, ""))
                    lane.take_if_free(bar)
                taken.append(lane)
    ordered = [lane for node in sorted(lanes, key=natural_key) for lane in lanes[node]]
    numbers = {lane: number for number, lane in enumerate(ordered)}
    for (node, worker), place in own_lanes.items():
        number = numbers[lanes[node][place]]
        for bar in own[node, worker]:
            bar.lanes = [number, *(numbers[lane] for lane in places.get(id(bar), ()))]
    return [each.lane for each in ordered]
