"""Works out where a run's time went.

Time is weighted by slots: if 2 of 8 slots are idle for 4 s, that counts as 1 s idle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from pytest_muster.history.records import UsagePeriod
from pytest_muster.reports.timeline import Bar, SegmentLayout, Timeline

Use = Literal[
    "tests", "fixtures", "start-up", "longest", "gpu-memory", "memory", "lock", "between", "idle",
    "other-runs", "retries", "shutdown", "unrecorded",
]  # fmt: skip
Shares = dict[Use, float]

_Lack = Literal["gpu-memory", "memory", "lock", "other-runs"]
_SHORTAGES: tuple[_Lack, ...] = get_args(_Lack)
PYTESTS_OWN_TIME = 0.005  # for one test, at most
_NEARLY_ALL = 0.9
_JUST_BEFORE = 0.5
_MUCH_LONGER = 1.5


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


def _first_attempts(bars: Sequence[Bar]) -> list[Bar]:
    return [bar for bar in bars if bar.attempt.number == 1]


def _uses(segment: SegmentLayout, *, is_complete: bool) -> Iterable[tuple[Use, float]]:
    ending: Use = "shutdown" if is_complete else "unrecorded"
    if not segment.bars:
        yield "start-up", segment.collected - segment.start
        yield from _or_other_runs(ending, segment, segment.collected, segment.end)
        return
    slots, first, end = _slots(segment), segment.bars[0].start, max(bar.end for bar in segment.bars)
    yield from _or_other_runs("start-up", segment, segment.start, first)
    yield from _or_other_runs(ending, segment, end, segment.end)

    # The three spans are: while tests wait to start, while the last ones end, and the retries.
    firsts = _first_attempts(segment.bars)
    all_started = firsts[-1].start if firsts else first
    all_ended = last_to_end(firsts).end if firsts else first
    spans = [(first, all_started), (all_started, all_ended), (all_ended, end)]
    works = [_work(segment.bars, *span, slots) for span in spans[:2]]
    waiting, trailing = (b - a - work for (a, b), work in zip(spans, works, strict=False))
    with_fixtures = (bar for bar in firsts if bar.attempt.setup_duration > PYTESTS_OWN_TIME)
    setups = sum(bar.attempt.setup_duration * _width(bar, slots) for bar in with_fixtures)
    fixtures = min(setups, sum(works))
    yield "fixtures", fixtures
    yield "tests", sum(works) - fixtures
    yield from _or_other_runs("retries", segment, all_ended, end)
    if not firsts:
        return
    last = last_to_end(firsts)
    if is_complete and last.end - last.start >= _NEARLY_ALL * (all_ended - first):
        yield "longest", waiting + trailing  # Only this test could shorten the run.
        return

    idle, busy = _slot_time(segment.usage, first, all_started, slots)
    causes: Shares = {reason: idle[reason] for reason in _SHORTAGES}
    if is_complete:  # In a killed run, tests that left no record may have held the slots.
        causes["between"] = max(0, busy - works[0])
    scale = min(1, waiting / (sum(causes.values()) or 1))
    causes = {use: seconds * scale for use, seconds in causes.items()}
    causes["idle" if is_complete else "unrecorded"] = waiting - sum(causes.values())
    yield from causes.items()
    if shortage := _shortage_before(last, segment, slots):
        yield shortage, trailing
    elif waiting > trailing and not _is_much_longer(last, firsts):
        yield max(causes, key=causes.__getitem__), trailing  # The last test was typical.
    else:
        yield "longest" if is_complete else "unrecorded", trailing


def _or_other_runs(
    use: Use, segment: SegmentLayout, start: float, end: float
) -> Iterable[tuple[Use, float]]:
    """Divide a span between its usual use and the wait for other runs on the host."""
    waited = _slot_time(segment.usage, start, end, _slots(segment))[0]["other-runs"]
    yield "other-runs", waited
    yield use, end - start - waited


def _is_much_longer(bar: Bar, bars: Sequence[Bar]) -> bool:
    others = (other.end - other.start for other in bars if other is not bar)
    return bar.end - bar.start > _MUCH_LONGER * max(others, default=0)


def _slots(segment: SegmentLayout) -> float:
    """A cluster counts as many slots as its nodes had on average."""
    usage = segment.usage
    if any(period.node for period in usage):
        seconds = max(each.ended for each in usage) - min(each.started for each in usage)
        if seconds > 0:
            return max(1, sum(each.busy + sum(each.idle.values()) for each in usage) / seconds)
    return max(1, segment.slots)


def _width(bar: Bar, slots: float) -> float:
    return min(bar.attempt.ranks / slots, 1)


def _work(bars: Sequence[Bar], start: float, end: float, slots: float) -> float:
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
