"""Works out where a run's time went.

Time is weighted by slots: if 2 of 8 slots are idle for 4 s, that counts as 1 s idle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

from pytest_muster.history.records import PYTESTS_OWN_TIME, Attempt, UsagePeriod
from pytest_muster.reports.timeline import Bar, SegmentLayout, Span, Timeline

Use = Literal[
    "tests", "fixtures", "start-up", "longest", "gpu-memory", "memory", "lock", "between", "idle",
    "other-runs", "retries", "shutdown", "unrecorded", "children", "unfinished",
]  # fmt: skip
Shares = dict[Use, float]
_Uses = Iterable[tuple[Use, float]]
_Spans = Sequence[tuple[float, float]]

_Lack = Literal["gpu-memory", "memory", "lock", "other-runs"]
_SHORTAGES: tuple[_Lack, ...] = get_args(_Lack)
_NEARLY_ALL = 0.9
_JUST_BEFORE = 0.5
MUCH_LONGER = 1.5
# These are shares of the time from the first test's start to the last one's end.
_BRIEF, _LONG, _MOST = 0.01, 0.2, 0.5


class Parts(NamedTuple):
    """The seconds of one attempt."""

    own: float
    fixtures: float
    children: float


def parts_of(attempt: Attempt) -> Parts:
    whole = max(attempt.duration, 0)
    fixtures = attempt.setup_duration if attempt.setup_duration > PYTESTS_OWN_TIME else 0.0
    if attempt.fixtures:
        fixtures += sum(step.seconds for step in attempt.fixtures if not step.in_setup)
    fixtures = min(fixtures, whole)
    children = min(attempt.children.seconds, whole - fixtures) if attempt.children else 0.0
    return Parts(whole - fixtures - children, fixtures, children)


def shares_of(timeline: Timeline, *, finished: bool) -> Shares:
    """Return the seconds for each use. They add up to the run's length."""
    shares: Shares = defaultdict(float)
    for segment in timeline.segments:
        is_complete = finished and segment.start >= timeline.last_segment.start
        for use, seconds in _uses(segment, is_complete=is_complete):
            shares[use] += seconds
    return {use: seconds for use, seconds in shares.items() if seconds > 0}


def last_to_end(bars: Sequence[Bar]) -> Bar:
    """Retries are left out, because they always run last and have a share of their own."""
    return max(_first_attempts(bars) or bars, key=lambda bar: bar.end)


def long_gangs(segment: SegmentLayout) -> list[Bar]:
    """Return the few multi-rank tests that took most of the run, if any did, the longest first.

    Such a test fills slots instead of leaving them idle, so idle time cannot point to it.
    """
    firsts = _first_attempts(segment.bars)
    length = _length(firsts)
    gangs = [bar for bar in firsts if bar.ranks > 1 and _own(bar) > _LONG * length]
    if _covered(gangs, segment.start, segment.end) < _MOST * length:
        return []
    return sorted(gangs, key=_own, reverse=True)


def _first_attempts(bars: Sequence[Bar]) -> list[Bar]:
    return [bar for bar in bars if bar.attempt.number == 1]


def _length(bars: Sequence[Bar]) -> float:
    return last_to_end(bars).end - bars[0].start if bars else 0.0


def _own(bar: Bar) -> float:
    return parts_of(bar.attempt).own


def _uses(segment: SegmentLayout, *, is_complete: bool) -> _Uses:
    shares: Shares = defaultdict(float)
    began = end = segment.first_start
    if segment.bars:
        first, end = segment.bars[0].start, max(bar.end for bar in segment.bars)
        shares["unfinished"] = first - began
        for use, seconds in _during_tests(segment, first, end, is_complete=is_complete):
            shares[use] += seconds
        # The slots of tests that never ended have been counted as not recorded.
        held = _work(list(segment.unfinished.values()), first, end, _slots(segment))
        shares["unfinished"] += (held := min(held, shares["unrecorded"]))
        shares["unrecorded"] -= held
    yield from shares.items()
    yield from _or_other_runs("start-up", segment, segment.start, began)
    yield from _after_tests(segment, end, is_complete=is_complete)


def _after_tests(segment: SegmentLayout, start: float, *, is_complete: bool) -> _Uses:
    stopped = max([start, *(span.end for span in segment.unfinished.values())])
    yield from _or_other_runs("unfinished", segment, start, stopped)
    ending: Use = "shutdown" if is_complete else "unrecorded"
    shares = dict(_or_other_runs(ending, segment, stopped, segment.end))
    shares["fixtures"] = min(_covered(segment.teardowns, stopped, segment.end), shares[ending])
    shares[ending] -= shares["fixtures"]
    yield from shares.items()


def _during_tests(segment: SegmentLayout, first: float, end: float, *, is_complete: bool) -> _Uses:
    firsts = _first_attempts(segment.bars)
    all_ended = last_to_end(firsts).end if firsts else first
    yield from _or_other_runs("retries", segment, all_ended, end)
    if firsts:
        gangs = long_gangs(segment)
        losses = list(_losses(segment, gangs, is_complete=is_complete))
        yield from losses
        yield from _busy(segment, gangs, all_ended - first - sum(lost for _, lost in losses))


def _losses(segment: SegmentLayout, gangs: Sequence[Bar], *, is_complete: bool) -> _Uses:
    """Divide the time in which slots stood idle, up to the retries."""
    firsts, slots = _first_attempts(segment.bars), _slots(segment)
    last = last_to_end(firsts)
    first, all_started, all_ended = segment.bars[0].start, firsts[-1].start, last.end
    if is_complete and last.end - last.start >= _NEARLY_ALL * (all_ended - first):
        # Only this test could shorten the run.
        yield from _blame(last, _idle(segment, [(first, all_ended)]))
        return

    # Tests wait to start in the first span, and the last ones end in the second.
    waits: _Spans = [(first, all_started)]
    tails: _Spans = [(all_started, all_ended)]
    gang = gangs[0] if gangs and is_complete and _is_much_longer(gangs[0], firsts) else None
    if gang and _own(gang) >= _MOST * _length(firsts):
        # Whatever other tests lacked meanwhile, this gang was holding it.
        yield from _blame(gang, _idle(segment, [(gang.start, gang.end)]))
        waits, tails = (_without(each, [(gang.start, gang.end)]) for each in (waits, tails))
    if stalls := _stalls(segment, waits, _BRIEF * _length(firsts)):
        yield "fixtures", _idle(segment, stalls)
        waits = _without(waits, stalls)
    waiting, trailing = _idle(segment, waits), _idle(segment, tails)
    causes = _causes_of_waiting(segment, waits, is_complete=is_complete)
    yield from causes.items()
    if shortage := _shortage_before(last, segment, slots):
        yield shortage, trailing
    elif waiting > trailing and not _is_much_longer(last, firsts):
        yield max(causes, key=causes.__getitem__), trailing  # The last test was typical.
    elif is_complete:
        yield from _blame(last, trailing)
    else:
        yield "unrecorded", trailing


def _busy(segment: SegmentLayout, gangs: Sequence[Bar], left: float) -> _Uses:
    """Divide the time in which slots were at work."""
    firsts, slots = _first_attempts(segment.bars), _slots(segment)
    teardowns = _work(segment.teardowns, firsts[0].start, last_to_end(firsts).end, slots)
    shares: Shares = {"fixtures": teardowns, "children": 0.0}
    for bar in firsts:
        parts, width = parts_of(bar.attempt), _width(bar, slots)
        shares["fixtures"] += parts.fixtures * width
        shares["children"] += parts.children * width
    shares["longest"] = sum(_own(gang) * _width(gang, slots) for gang in gangs)
    for use, seconds in shares.items():
        yield use, min(seconds, left)
        left -= min(seconds, left)
    yield "tests", left


def _blame(bar: Bar, idle: float) -> _Uses:
    """Slots that waited for a test have waited for whatever took that test's time."""
    parts = parts_of(bar.attempt)
    scale = idle / (sum(parts) or 1)
    yield "fixtures", parts.fixtures * scale
    yield "children", parts.children * scale
    yield "longest", parts.own * scale if any(parts) else idle


def _causes_of_waiting(segment: SegmentLayout, spans: _Spans, *, is_complete: bool) -> Shares:
    causes: Shares = dict.fromkeys(_SHORTAGES, 0.0)
    waiting, leased = _idle(segment, spans), 0.0
    for start, end in spans:
        idle, busy = _slot_time(segment.usage, start, end, _slots(segment))
        leased += busy
        for reason in _SHORTAGES:
            causes[reason] += idle[reason]
    if is_complete:  # In a killed run, tests that left no record may have held the slots.
        work = sum(end - start for start, end in spans) - waiting
        spare, slots = max(0, leased - work), _slots(segment)
        of_children = _slots_of_children(segment.bars)
        causes["children"] = min(spare, sum(_work(of_children, *span, slots) for span in spans))
        causes["between"] = spare - causes["children"]
    scale = min(1, waiting / (sum(causes.values()) or 1))
    causes = {use: seconds * scale for use, seconds in causes.items()}
    causes["idle" if is_complete else "unrecorded"] = waiting - sum(causes.values())
    return causes


def _slots_of_children(bars: Sequence[Bar]) -> list[Span]:
    """A test that keeps several processes at work is leased more slots than it has ranks."""
    return [
        Span(bar.start, bar.end, bar.ranks * (children.at_once - 1))
        for bar in bars
        if (children := bar.attempt.children)
    ]


def _stalls(segment: SegmentLayout, spans: _Spans, shortest: float) -> _Spans:
    """Return the parts of these spans in which nothing went on but the teardown of fixtures."""
    teardowns, tests = [(each.start, each.end) for each in segment.teardowns], []
    for bar in segment.bars:
        steps = (step for step in bar.attempt.fixtures if step.is_teardown and not step.in_setup)
        border = max(bar.start, bar.end - sum(step.seconds for step in steps))
        tests.append((bar.start, border))
        if border < bar.end:
            teardowns.append((border, bar.end))
    if not teardowns:
        return []
    stalls = _without(spans, [*tests, *_without(spans, teardowns)])
    return [(start, end) for start, end in stalls if end - start > shortest]


def _idle(segment: SegmentLayout, spans: _Spans) -> float:
    at_work: list[Bar | Span] = [*segment.bars, *segment.teardowns]
    return sum(end - start - _work(at_work, start, end, _slots(segment)) for start, end in spans)


def _without(spans: _Spans, holes: _Spans) -> _Spans:
    """Return what is left of some spans once the holes are cut out."""
    left, ordered = [], sorted(holes)
    for start, end in spans:
        for hole_start, hole_end in ordered:
            left.append((start, min(end, hole_start)))
            start = max(start, hole_end)
        left.append((start, end))
    return [(start, end) for start, end in left if start < end]


def _covered(spans: Sequence[Bar | Span], start: float, end: float) -> float:
    """Return the time between these moments in which any of the spans was going on."""
    gaps = _without([(start, end)], [(span.start, span.end) for span in spans])
    return end - start - sum(gap_end - gap_start for gap_start, gap_end in gaps)


def _or_other_runs(use: Use, segment: SegmentLayout, start: float, end: float) -> _Uses:
    """Divide a span between its usual use and the wait for other runs on the host."""
    waited = _slot_time(segment.usage, start, end, _slots(segment))[0]["other-runs"]
    yield "other-runs", waited
    yield use, end - start - waited


def _is_much_longer(bar: Bar, bars: Sequence[Bar]) -> bool:
    others = (other.end - other.start for other in bars if other is not bar)
    return bar.end - bar.start > MUCH_LONGER * max(others, default=0)


def _slots(segment: SegmentLayout) -> float:
    """A cluster counts as many slots as its nodes had on average."""
    usage = segment.usage
    if any(period.node for period in usage):
        seconds = max(each.ended for each in usage) - min(each.started for each in usage)
        if seconds > 0:
            return max(1, sum(each.busy + sum(each.idle.values()) for each in usage) / seconds)
    return max(1, segment.slots)


def _width(bar: Bar | Span, slots: float) -> float:
    return min(bar.ranks / slots, 1)


def _work(bars: Sequence[Bar | Span], start: float, end: float, slots: float) -> float:
    within = (bar for bar in bars if bar.end > start and bar.start < end)
    work = sum((min(bar.end, end) - max(bar.start, start)) * _width(bar, slots) for bar in within)
    return min(work, end - start)


def _slot_time(
    usage: Sequence[UsagePeriod], start: float, end: float, slots: float
) -> tuple[dict[str, float], float]:
    """Return the idle time for each shortage between these moments, and the busy time."""
    idle: dict[str, float] = defaultdict(float)
    busy = 0.0
    for period in usage:
        if (overlap := min(period.ended, end) - max(period.started, start)) > 0:
            weight = overlap / (period.ended - period.started) / slots
            busy += period.busy * weight
            for reason, seconds in period.idle.items():
                idle[reason] += seconds * weight
    return idle, busy


def _shortage_before(bar: Bar, segment: SegmentLayout, slots: float) -> Use | None:
    """A test that ends last because it had to wait is not at fault for its length."""
    idle, _ = _slot_time(segment.usage, bar.start - _JUST_BEFORE, bar.start, slots)
    reason = max(_SHORTAGES, key=lambda reason: idle[reason])
    return reason if idle[reason] > 0 else None
