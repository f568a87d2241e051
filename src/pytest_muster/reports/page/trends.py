"""The page's metric cards: each series up to this run, and whether this run added to it."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from pytest_muster.history.records import NODE, Metric, Run, segments_of
from pytest_muster.metrics.rounding import distinct_figures
from pytest_muster.metrics.trends import change_from_median, series_of
from pytest_muster.util.text import one_line

MOST_CARDS = 2_000
_LENGTH = 30


def cards_of(run: Run, metrics: Sequence[Metric]) -> tuple[list[dict[str, Any]], int]:
    """Return the cards, with this run's first, and the number of series that got none."""
    if not metrics:
        return [], 0
    is_own, found = _recorded_by(run), []
    for (title, unit), series in series_of(metrics).items():
        # In a shared history, another job may have added a value after this run's.
        end = max((place + 1 for place, each in enumerate(series) if is_own(each)), default=0)
        found.append((not end, title, unit, (series[:end] or series)[-_LENGTH:]))
    found.sort(key=lambda each: (each[0], -each[3][-1].recorded))
    kept = sorted(found[:MOST_CARDS], key=lambda each: each[:3])
    by_unit: dict[str, set[float]] = defaultdict(set)
    for _, _, unit, series in kept:
        by_unit[unit].add(series[-1].value)
    latest = {unit: sorted(values) for unit, values in by_unit.items()}
    cards = [
        _card(title, unit, series, latest[unit]) | {"isCurrent": not is_old}
        for is_old, title, unit, series in kept
    ]
    return cards, len(found) - len(kept)


def _recorded_by(run: Run) -> Callable[[Metric], bool]:
    """A metric does not name its run, so its time, test and host have to tell."""
    segments, tests = segments_of(run), {"", *run.tests}
    on_cluster = any(name == NODE for each in run.attempts for name, _ in each.properties)
    has_other_hosts = on_cluster or len(segments) > 1
    return lambda metric: (
        metric.recorded >= segments[0].began
        and metric.test in tests
        and (has_other_hosts or metric.host == run.process.host)
    )


def _card(title: str, unit: str, series: list[Metric], on_cards: list[float]) -> dict[str, Any]:
    values = [each.value for each in series]
    shown = {"latest": values[-1], "low": min(values), "high": max(values)}
    place = bisect.bisect_left(on_cards, values[-1])
    nearest = on_cards[max(0, place - 1) : place + 2]  # Readers also compare one card with another.
    figures = distinct_figures([*shown.values(), *values[-2:], *nearest], unit)
    return {
        "title": one_line(title),
        "unit": one_line(unit),
        "isImport": series[0].name.startswith("import_") and "statement" in series[0].labels,
        "change": change_from_median(values),
        "points": [[each.recorded, each.value, (each.commit or "")[:12]] for each in series],
        **{name: one_line(figures[value]) for name, value in shown.items()},
    }
