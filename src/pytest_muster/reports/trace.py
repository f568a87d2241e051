"""A run's timeline in the Trace Event Format, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_muster.history.records import Run, UsagePeriod
from pytest_muster.history.summary import summaries_of
from pytest_muster.reports.timeline import Timeline, timeline_of
from pytest_muster.util.outputs import TRACE, write_output
from pytest_muster.util.text import one_line

Event = dict[str, Any]


def write_trace(run: Run, path: Path) -> None:
    lines = ",\n".join(map(json.JSONEncoder(separators=(",", ":")).encode, _events(run)))
    with write_output(path, TRACE) as file:
        file.write(f'{{"displayTimeUnit":"ms","traceEvents":[\n{lines}\n]}}\n'.encode())


def _events(run: Run) -> Iterator[Event]:
    """The controller and each node become a process, and each lane becomes a thread."""
    timeline = timeline_of(run)
    nodes = timeline.nodes
    pids = {node: pid for pid, node in enumerate(nodes, 2)}
    # Perfetto treats the ids as the system's, so a thread must not share one with a process.
    threads = [
        {"pid": pids[lane.node], "tid": tid}
        for tid, lane in enumerate(timeline.lanes, len(pids) + 2)
    ]
    yield from _controller(timeline)
    for node, usage in nodes.items():
        yield _metadata("process_name", {"pid": pids[node]}, name=one_line(node) or "workers")
        yield from _counters(pids[node], usage)
    for thread, lane in zip(threads, timeline.lanes, strict=True):
        yield _metadata("thread_name", thread, name=one_line(lane.worker) or "ranks")
        yield _metadata("thread_sort_index", thread, sort_index=thread["tid"])
    summaries = summaries_of(run)
    for bar in timeline.bars:
        attempt = bar.attempt
        known = {
            "outcome": attempt.outcome, "attempt": attempt.number, "cause": attempt.cause,
            "worker": one_line(attempt.worker), "ranks": attempt.ranks, "memory": attempt.memory,
            "gpu_memory": attempt.gpu_memory, "message": one_line(attempt.message),
        }  # fmt: skip
        event = _slice(one_line(summaries[attempt.test].test), attempt.outcome, bar.start, bar.end)
        event["args"] = {name: value for name, value in known.items() if value}
        yield from (event | threads[lane] for lane in bar.lanes)


def _controller(timeline: Timeline) -> Iterator[Event]:
    thread = {"pid": 1, "tid": 1}
    yield _metadata("process_name", thread, name="controller")
    yield _metadata("thread_name", thread, name="run")
    for segment in timeline.segments:
        yield _slice("imports and collection", "run", segment.start, segment.collected) | thread
        yield _slice("tests", "run", segment.collected, segment.end) | thread


def _counters(pid: int, usage: list[UsagePeriod]) -> Iterator[Event]:
    for period in usage:
        values = {"RAM": {"bytes": float(period.memory[0])}}
        values |= {one_line(name): {"bytes": used} for name, (used, _) in period.gpus.items()}
        if period.ended > period.started:
            values["slots"] = {"busy": round(period.busy / (period.ended - period.started), 2)}
        at = _microseconds(period.started)
        for name, value in values.items():
            yield {"ph": "C", "name": name, "pid": pid, "ts": at, "args": value}


def _metadata(kind: str, owner: dict[str, int], **values: object) -> Event:
    return {"ph": "M", "name": kind, **owner, "args": values}


def _slice(name: str, category: str, start: float, end: float) -> Event:
    # Both ends are rounded, as slices that overlap by a microsecond would be dropped.
    at, until = _microseconds(start), _microseconds(end)
    return {"ph": "X", "name": name, "cat": category, "ts": at, "dur": until - at}


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
