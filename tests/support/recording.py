"""Records runs in a history, as the controller does."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from pytest_muster.history.recorder import History
from pytest_muster.history.records import Attempt, Process, Run, RunSettings, Segment
from pytest_muster.history.store import runs, tables
from pytest_muster.history.store.database import transaction

GIB = 2**30
EPOCH = 1_790_000_000  # when a made-up run began
_SCRIPT_HEADER = """
import os, signal, sys
from pathlib import Path
from pytest_muster.history.location import parse_location
from pytest_muster.history.recorder import History
from pytest_muster.history.records import Attempt
history = History(parse_location(sys.argv[1]), lambda text: print("warning:", text))
def begin(tests):
    history.begin_run(tests, root=Path.cwd(), arguments=[], prefix="", start_mode="fork",
                      slots=2, properties={}, gpus={})
"""


def passed(test, **fields):
    return Attempt(test, "passed", **fields)


def failed(test, **fields):
    return Attempt(test, "failed", **fields)


def ran(test, start, seconds, worker="gw0", outcome="passed", **fields):
    """An attempt that started so many seconds into a made-up run."""
    return Attempt(test, outcome, started=EPOCH + start, duration=seconds, worker=worker, **fields)


def made_up_run(attempts, *, slots=2, collection=0, length=None, start_mode="fork", **fields):
    ended = max((each.started + each.duration for each in attempts), default=EPOCH)
    usual = {
        "id": 1, "uid": "", "started": EPOCH + collection, "heartbeat": None, "exit_code": 0,
        "ended": ended if length is None else EPOCH + length, "finished": True, "commit": None,
        "labels": {}, "process": Process("ci", 1, 0), "running": [], "attempts": attempts,
        "settings": RunSettings("/suite", "/suite", [], "", start_mode, slots, {}, {}),
        "tests": list(dict.fromkeys(each.test for each in attempts)),
        "segments": [Segment(EPOCH, EPOCH + collection, slots)],
    }  # fmt: skip
    return Run(**usual | fields)


def folder_of(place):
    return (place if isinstance(place, Path) else place.fallback).parent


def as_typed(place):
    return str(place) if isinstance(place, Path) else place.url


def open_history(path):
    return History(path, pytest.fail)


def begin(history, tests, root, **settings):
    usual = {"arguments": [], "prefix": "", "start_mode": "fork", "slots": 2}
    history.begin_run(tests, root=root, **usual | {"properties": {}, "gpus": {}} | settings)


def record_run(path, *attempts, tests=None, finished=True, root=None, **settings):
    history = open_history(path)
    tests = tests or list(dict.fromkeys(attempt.test for attempt in attempts))
    begin(history, tests, root or folder_of(path), **settings)
    for attempt in attempts:
        history.record(attempt)
    history.end_run(0 if finished else 2, finished)


def stored_runs(path):
    with transaction(path, wait=60) as db:  # a run may be writing
        return [runs.read(db, run) for run in reversed(runs.newest_ids(db))]


def stored_metrics(path):
    with transaction(path) as db:
        return tables.read_metrics(db)


def start_recorder(path, script, *arguments):
    """Run `script` in a process of its own, with `history` and `begin` at hand."""
    source = _SCRIPT_HEADER + textwrap.dedent(script)
    command = [sys.executable, "-uc", source, as_typed(path), *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder_of(path), text=True, **pipes)
