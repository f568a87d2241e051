"""What the page shows, as JSON. Tests and attempts are columns, which load quickly."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pytest_muster.history import records, summary
from pytest_muster.history.origin import state_of
from pytest_muster.history.records import (
    CASE,
    ERRORS,
    FAILURES,
    LEAK,
    NODE,
    Attempt,
    Metric,
    Run,
    RunNote,
    UsagePeriod,
    segments_of,
)
from pytest_muster.reports.advice import advise
from pytest_muster.reports.page.trends import cards_of
from pytest_muster.reports.timeline import Timeline, natural_key, timeline_of
from pytest_muster.util.text import counted, lines, one_line

Json = dict[str, Any]

# The worst comes first.
STATUSES = ("failed", "error", "not run", "flaky", "passed", "xpassed", "xfailed", "skipped")
MOST_TEXT = 20_000_000  # More characters would make the page slow to open.
_SHORT_MESSAGE = 120
# A fixture's leak is stored with the test after which it was found, and only its text tells.
_OF_FIXTURE = re.compile(r"the \w+ fixture '.*?' left ")
_NO_ROOM = "The page has no room for this text. `muster report --junitxml FILE` writes it all."


def status_of(test: summary.TestSummary) -> str:
    if (verdict := test.verdict) is None:
        return "error" if test.was_running else "not run"
    return "flaky" if summary.is_flaky(test.attempts) else verdict.outcome


def tally_of(run: Run) -> dict[str, int]:
    counts = Counter(map(status_of, summary.summaries_of(run).values()))
    return {status: counts[status] for status in STATUSES if counts[status]}


def content_of(run: Run, metrics: Sequence[Metric]) -> Json:
    timeline, summaries, texts = timeline_of(run), summary.summaries_of(run), _Texts()
    indexes = {test: index for index, test in enumerate(summaries)}
    shares, advice = advise(run, timeline)
    trends, trends_left_out = cards_of(run, metrics)
    return {
        "run": _about(run, timeline),
        "statuses": STATUSES,
        "tests": {
            "name": [one_line(each.test) for each in summaries.values()],
            "status": [STATUSES.index(status_of(each)) for each in summaries.values()],
            "undecided": [indexes[test] for test, each in summaries.items() if not each.verdict],
        },
        "attempts": _attempts(run, timeline, indexes, texts),
        "texts": list(texts.indexes),
        "parts": [[each.start, each.collected, each.end] for each in timeline.segments],
        "lanes": [one_line(lane.worker) for lane in timeline.lanes],
        "nodes": [_node(name, usage, timeline) for name, usage in timeline.nodes.items()],
        "shares": [share._asdict() for share in shares],
        "advice": [
            {**share._asdict(), "fact": fact, "change": change}
            | {"tests": [[indexes[test], value] for test, value in tests]}
            for share, fact, change, tests in advice
        ],
        "findings": [
            {"kind": "error" if each.kind in ERRORS else each.kind}
            | {"title": one_line(each.title), "details": lines(each.details)}
            for each in [*run.notes, *_leaks_of_fixtures(run)]
        ],
        "trends": trends,
        "trendsLeftOut": trends_left_out,
    }


def _leaks_of_fixtures(run: Run) -> list[RunNote]:
    found_after: dict[str, set[str]] = {}
    for attempt in run.attempts:
        for name, value in attempt.properties:
            if name == LEAK and _OF_FIXTURE.match(value):
                found_after.setdefault(value, set()).add(attempt.test)
    return [
        RunNote("leak", leak, counted(len(tests), "time") if len(tests) > 1 else "")
        for leak, tests in found_after.items()
    ]


def _about(run: Run, timeline: Timeline) -> Json:
    settings = run.settings
    about = {
        "Case": settings.properties.get(CASE),
        "Shard": settings.properties.get("muster.shard"),
        "Host": run.process.host,
        "Slots": settings.slots,
        "GPUs": ", ".join(settings.gpus),
        "Start": settings.start_mode,
        "Commit": run.commit and run.commit[:12],
        **run.labels,
    }
    return {
        "id": run.id,
        "project": one_line(settings.root.rstrip("/").rpartition("/")[2]),
        "command": one_line(shlex.join(["pytest", *settings.arguments])),
        "began": segments_of(run)[0].began,
        "length": timeline.length,
        "state": state_of(run),
        "ending": summary.why_no_verdict(run),
        "exitCode": run.exit_code,
        "isExplained": summary.exit_is_explained(run),
        "facts": [[name, one_line(str(value))] for name, value in about.items() if value],
    }


class _Texts:
    """Holds each distinct text once, by its index. The first is empty."""

    def __init__(self) -> None:
        self.indexes = {"": 0}
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size > MOST_TEXT

    def add(self, text: str) -> int:
        if text not in self.indexes:
            self.indexes[text] = len(self.indexes)
            self._size += len(text)
        return self.indexes[text]


def _attempts(run: Run, timeline: Timeline, indexes: dict[str, int], texts: _Texts) -> Json:
    attempts, placed = run.attempts, {id(bar.attempt): bar for bar in timeline.bars}
    bars = [placed.get(id(attempt)) for attempt in attempts]
    # Failures are first in line for the page's room, ahead of the tracebacks of expected ones.
    failures = {id(each): _details(each, texts) for each in attempts if each.outcome in FAILURES}
    return {
        "test": [indexes[each.test] for each in attempts],
        "status": [STATUSES.index(each.outcome) for each in attempts],
        "start": [round(bar.start, 5) if bar else None for bar in bars],
        "duration": [round(each.duration, 5) for each in attempts],
        "setup": [round(each.setup_duration, 3) for each in attempts],
        "lanes": [bar.lanes if bar else [] for bar in bars],
        "memory": [each.memory for each in attempts],
        "gpuMemory": [max(each.gpu_memory or [0]) for each in attempts],
        "rest": [failures.get(id(each)) or _details(each, texts) for each in attempts],
    }


def _details(attempt: Attempt, texts: _Texts) -> Json | None:
    """Return the fields that a plain pass lacks. Numbers are indexes into the texts."""
    message, parts = attempt.message, []
    if attempt.outcome in FAILURES and texts.is_full:
        parts = [("", _NO_ROOM)]
    elif (attempt.details or attempt.output) and not texts.is_full:
        parts = records.split_sections(attempt.details)
        parts += [
            (title or "Output", text) for title, text in records.split_sections(attempt.output)
        ]
    if not (message or parts or attempt.properties or attempt.cause):
        return None
    leaks = [value for name, value in attempt.properties if name == LEAK]
    properties = [
        f"{name}: {value}" for name, value in attempt.properties if name not in (NODE, LEAK)
    ]
    if properties and texts.is_full:
        properties = [_NO_ROOM]
    rest = {
        "cause": attempt.cause,
        "message": texts.add(lines(message[:_SHORT_MESSAGE] if texts.is_full else message)),
        "sections": [[texts.add(one_line(name)), texts.add(lines(text))] for name, text in parts],
        "leaks": [texts.add(one_line(each)) for each in leaks if not _OF_FIXTURE.match(each)],
        "properties": [texts.add(one_line(each)) for each in properties],
    }
    return {name: value for name, value in rest.items() if value} or None


def _node(name: str, usage: Sequence[UsagePeriod], timeline: Timeline) -> Json:
    gpus = sorted({gpu for period in usage for gpu in period.gpus}, key=natural_key)
    charts = [_chart(gpu, [(x, x.gpus[gpu]) for x in usage if gpu in x.gpus]) for gpu in gpus]
    if ram := [(period, period.memory) for period in usage]:
        charts.append(_chart("RAM", ram) | {"isRam": True})
    lanes = [index for index, lane in enumerate(timeline.lanes) if lane.node == name]
    return {"name": one_line(name), "lanes": lanes, "charts": charts}


def _chart(name: str, uses: Sequence[tuple[UsagePeriod, tuple[int, int]]]) -> Json:
    return {
        "name": one_line(name),
        "limit": max(limit for _, (_, limit) in uses),
        "points": [[round(x.started, 3), round(x.ended, 3), max(0, used)] for x, (used, _) in uses],
    }
