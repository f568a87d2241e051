"""Recorded metrics as a table of trends, as JSON and as CSV."""

from __future__ import annotations

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pytest_muster.history.export import csv_bytes, spreadsheet_text
from pytest_muster.history.records import Metric
from pytest_muster.metrics.rounding import distinct_figures, percent_change
from pytest_muster.util.sizes import format_size
from pytest_muster.util.text import iso_time

TREND_COLUMNS = ("latest", "change", "lowest", "highest", "count", "trend", "metric")
_CSV_COLUMNS = ("recorded", "name", "value", "unit", "test", "rank", "commit", "host", "ci")
_BARS = "▁▂▃▄▅▆▇█"
# A spreadsheet would turn such text into a number, a date, a time or a truth value.
_NOT_KEPT_AS_TYPED = re.compile(r"(?i)[\s(.$]*\d[\d\s.,:/%e)+-]*|true|false")


def trend_rows(metrics: Sequence[Metric], length: int) -> list[tuple[object, ...]]:
    """Make a row for each series, about its last `length` values."""
    rows: list[tuple[object, ...]] = []
    for (title, unit), series in sorted(series_of(metrics).items()):
        last = [each.value for each in series[-length:]]
        latest, low, high = _amounts([last[-1], min(last), max(last)], unit)
        rows.append((latest, change_from_median(last), low, high, len(last), _bars(last), title))
    return rows


def series_of(metrics: Sequence[Metric]) -> dict[tuple[str, str], list[Metric]]:
    """Group the metrics by their title and unit."""
    series: dict[tuple[str, str], list[Metric]] = defaultdict(list)
    for each in metrics:
        series[_title(each), each.unit].append(each)
    return series


def _title(metric: Metric) -> str:
    words = [metric.name, *(f"{key}={value}" for key, value in metric.labels.items())]
    rank = "" if metric.rank is None else f", rank {metric.rank}"
    return " ".join([*words, f"({metric.test}{rank})"] if metric.test else words)


def _amounts(values: Sequence[float], unit: str) -> list[str]:
    short = [format_size(x) if unit == "bytes" else f"{x:.6g} {unit}".strip() for x in values]
    if len(set(short)) == len(set(values)):
        return short
    figures = distinct_figures(values, unit)
    return [figures[value] for value in values]


def change_from_median(values: Sequence[float]) -> str:
    """Compare the latest value with the median of those before it."""
    usual = statistics.median(values[:-1] or [0])
    return percent_change((values[-1] - usual) / abs(usual)) if usual else "-"


def _bars(values: Sequence[float]) -> str:
    low, high = min(values) / 2, max(values) / 2  # Halving keeps differences from overflowing.
    heights = ((value / 2 - low) / ((high - low) or 1) for value in values)
    return "".join(_BARS[round(height * (len(_BARS) - 1))] for height in heights)


def as_item(metric: Metric) -> dict[str, Any]:
    is_whole = metric.value.is_integer() and abs(metric.value) <= 2**53
    return {
        "recorded": iso_time(metric.recorded),
        "name": metric.name,
        "value": int(metric.value) if is_whole else metric.value,
        "unit": metric.unit or None,
        "labels": metric.labels,
        "test": metric.test or None,
        "rank": metric.rank,
        "commit": metric.commit,
        "host": metric.host,
        "ci": metric.ci,
    }


def csv_file(metrics: Sequence[Metric]) -> bytes:
    labels = sorted({key for each in metrics for key in each.labels})
    rows: list[list[object]] = [[*_CSV_COLUMNS, *(f"label.{key}" for key in labels)]]
    for each in metrics:
        item = as_item(each) | {"ci": json.dumps(each.ci, ensure_ascii=False) if each.ci else None}
        rows.append([*map(item.get, _CSV_COLUMNS), *map(each.labels.get, labels)])
    return csv_bytes(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    return f"'{value}" if _NOT_KEPT_AS_TYPED.fullmatch(value) else spreadsheet_text(value)
