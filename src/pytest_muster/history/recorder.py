"""The history as a run uses it. A storage fault is one warning, and never stops the tests."""

from __future__ import annotations

import functools
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pytest_muster.history import origin, resume
from pytest_muster.history.loads import Loads
from pytest_muster.history.location import Location, Server, arguments_to_show
from pytest_muster.history.records import (
    Attempt,
    Metric,
    Process,
    Profile,
    Run,
    RunNote,
    RunSettings,
    Segment,
    UsageSample,
    segments_of,
)
from pytest_muster.history.store import bounds, facts, loads, metrics, profiles, runs
from pytest_muster.history.store.database import (
    LOCK_WAIT,
    Database,
    EmptyError,
    HistoryError,
    LockedError,
    transaction,
)
from pytest_muster.history.store.errand import Errand
from pytest_muster.history.summary import exit_is_explained

T = TypeVar("T")

_FLUSH_WAIT = 0.02  # The caller has tests to supervise, and the next flush will do as well.
_SERVER_FLUSH_EVERY = 1.0  # Each is a new connection, and a whole fleet makes them.
_LOADS_FLUSH_EVERY = 2.0  # when they are the only news


class _Progress(NamedTuple):
    """How far the records have got."""

    attempts: int = 0
    text_size: int = 0
    metrics: int = 0
    running: tuple[str, ...] = ()
    findings: int = 0
    loads: int = 0  # their version


class History:
    """Reads and records at `location`; with None, knows and records nothing.

    Only a flush to a server outlasts its call, and the process may fork at any time. When a
    server fails, the whole run moves to its fallback file, so all records are kept until the end.
    """

    def __init__(self, location: Location | None, warn: Callable[[str], None]) -> None:
        self._location = location.absolute() if isinstance(location, Path) else location
        self._warn = warn
        self._failed = self._has_fallen_back = False
        self._commits: dict[Path, str | None] = {}
        self._began = time.time()
        self._keeps_run = False
        self._run: Run | None = None  # as it began, or ended
        self._uid: str | None = None  # of the run being recorded
        self._ending: tuple[str, int, bool, float] | None = None  # as stored
        self._attempts: list[Attempt] = []
        self._loads = Loads()
        self._findings: list[RunNote] = []
        self._metrics: list[Metric] = []
        self._running: tuple[str, ...] = ()
        self._text_size = 0
        self._stored = _Progress()
        self._flushing: Errand[_Progress] | None = None
        self._flushed = -math.inf

    @functools.cached_property
    def _process(self) -> Process:
        return origin.this_process()

    def keep_run(self) -> None:
        """Hold on to the run's records for `kept_run`, even if they cannot be stored."""
        self._keeps_run = True

    def kept_run(self) -> tuple[Run, list[Metric]]:
        """The run as a reader of the history would get it, and the metrics up to its end."""
        uid = self._uid
        run = self._run or self._new_run([], RunSettings("", "", [], "", "", 0, {}, {}), None)
        run = replace(run, running=self._running, attempts=self._attempts)
        run = replace(run, loads=self._loads.all(), findings=self._findings)
        if uid is None:
            return run, self._metrics

        def complete(db: Database) -> tuple[Run, list[Metric]]:
            figures = metrics.for_trends(db, run.ended or time.time())
            return replace(run, id=runs.id_of(db, uid) or 0), figures

        return self._read(complete) or (run, self._metrics)

    def recall(self, key: str) -> Any:
        return self._read(lambda db: facts.read(db, key))

    def remember(self, key: str, value: object) -> None:
        if self.recall(key) != value:
            self._write(lambda db: facts.write(db, key, value, time.time()))

    def profiles(self, gpu_model: str) -> dict[str, Profile]:
        return self._read(lambda db: profiles.read(db, gpu_model)) or {}

    def run_to_resume(
        self, tests: Sequence[str], prefix: str, properties: Mapping[str, str]
    ) -> Run | None:
        """The run that one of this kind would carry on, if nothing works on it any more."""

        def find(db: Database) -> Run | None:
            known = (runs.read(db, run, with_attempts=False) for run in runs.newest_ids(db))
            chosen = resume.choose(known, tests, prefix, properties)
            run = runs.read(db, chosen.id) if chosen else None
            return run if run and exit_is_explained(run) else None

        return self._read(find)

    def begin_run(
        self,
        tests: Sequence[str],
        *,
        root: Path,
        arguments: Sequence[str],
        prefix: str,
        start_mode: str,
        slots: int,
        properties: Mapping[str, str],
        gpus: Mapping[str, int],
    ) -> None:
        if self._location is None and not self._keeps_run:
            return
        settings = RunSettings(
            str(root), os.getcwd(), arguments_to_show(arguments), prefix, start_mode, slots,
            dict(properties), dict(gpus),
        )  # fmt: skip
        run = self._new_run(tests, settings, self._commit(root))
        self._uid = self._write(lambda db: _add(db, run))
        self._run = run

    def resume_run(self, run: Run, slots: int | None = None) -> None:
        """Record into `run`, in place of `begin_run`."""

        def take_over(db: Database) -> tuple[str, _Progress]:
            if self._has_fallen_back and not runs.holds(db, run.uid):  # it came from the server
                return _add(db, ours), _Progress()
            runs.take_over(db, ours, run.process)
            return run.uid, _Progress(len(run.attempts), old_text, findings=len(run.findings))

        sitting = Segment(self._began, time.time(), slots or run.settings.slots)
        ours = replace(run, process=self._process, sittings=[*segments_of(run), sitting])
        self._attempts, self._loads = list(run.attempts), Loads(run.loads)
        self._text_size = old_text = sum(map(bounds.text_size, run.attempts))
        found_again, self._findings = self._findings, list(run.findings)
        self.record_notes(found_again)
        self._uid, self._stored = self._write(take_over) or (None, _Progress())
        self._run = ours

    def record(self, attempt: Attempt) -> None:
        if self._uid is None and not self._keeps_run:
            return
        if attempt.message or attempt.details or attempt.output or attempt.properties:
            attempt = bounds.shortened(attempt, self._text_size)
            self._text_size += bounds.text_size(attempt)
        self._attempts.append(attempt)

    def record_usage(self, reading: UsageSample) -> None:
        if self._uid is not None or (self._keeps_run and self._run):
            self._loads.add(reading)

    def record_notes(self, findings: Iterable[RunNote]) -> None:
        """They may come before the run begins. One that is already known is left out."""
        known, counts = set(self._findings), Counter(each.kind for each in self._findings)
        for finding in (bounds.shortened_finding(each, self._text_size) for each in findings):
            if finding not in known and counts[finding.kind] < bounds.FINDINGS_OF_KIND:
                known.add(finding)
                counts[finding.kind] += 1
                self._findings.append(finding)
                self._text_size += len(finding.title) + len(finding.details)

    def record_metrics(self, figures: Iterable[Metric], root: Path) -> None:
        """For the next flush, with the commit at `root`. They need no run."""
        if self._keeps_run or (self._location is not None and not self._failed):
            commit, labels = self._commit(root), origin.ci_labels()
            self._metrics += [replace(each, commit=commit, ci=labels) for each in figures]

    def flush(self, running: Sequence[str] = (), *, wait: bool = False) -> None:
        """Store what was recorded, and which tests are running now.

        Without `wait` this is quick, and may leave the work to a later call.
        """
        self._running = tuple(running)
        self._end_flush(wait)
        if self._flushing or self._failed or not self._has_news(wait):
            return
        if wait or not isinstance(self._location, Server):
            self._flushed = time.monotonic()
            stored = self._write(lambda db: self._storing()(db), may_put_off=not wait)
            self._stored = stored or self._stored
        elif time.monotonic() - self._flushed >= _SERVER_FLUSH_EVERY:
            self._flushed = time.monotonic()
            self._flushing = Errand(self._location, self._storing(), write=True)

    def end_run(self, exit_code: int, finished: bool) -> None:
        """An unfinished run can be resumed, and keeps the last flush's running tests."""

        def end(db: Database) -> None:
            self._storing()(db)
            if self._uid is not None:
                runs.end(db, self._uid, exit_code, finished, now)

        now = time.time()
        if finished:
            self._running = ()
        if self._uid is not None:
            self._write(end)
            self._ending = (self._uid, exit_code, finished, now) if self._uid else None
            self._stored = self._progress()
        if self._run and self._keeps_run:
            self._run = replace(self._run, ended=now, exit_code=exit_code, finished=finished)
        else:
            self._forget()

    def correct_exit_code(self, exit_code: int) -> None:
        """Of the run that has ended."""
        if self._ending and self._ending[1] != exit_code:
            uid, _, finished, ended = self._ending
            self._write(lambda db: runs.end(db, uid, exit_code, finished, ended))

    def _new_run(self, tests: Sequence[str], settings: RunSettings, commit: str | None) -> Run:
        now = time.time()
        return Run(
            id=0, uid="", started=now, ended=None, heartbeat=None, exit_code=None, finished=False,
            commit=commit, labels=origin.ci_labels(), process=self._process, settings=settings,
            tests=tests, running=(), attempts=(),
            sittings=[Segment(self._began, now, settings.slots)],
        )  # fmt: skip

    def _commit(self, root: Path) -> str | None:
        if root not in self._commits:
            self._commits[root] = origin.git_commit(root)
        return self._commits[root]

    def _has_news(self, wait: bool) -> bool:
        """To the other hosts of a server, it is news that a run is still alive."""
        is_watched = self._uid is not None and isinstance(self._location, Server)
        silence, progress = time.monotonic() - self._flushed, self._progress()
        if is_watched and silence >= origin.HEARTBEAT_EVERY:
            return True
        if not wait and (is_watched or silence < _LOADS_FLUSH_EVERY):
            progress = progress._replace(loads=self._stored.loads)  # they go with other news
        return progress != self._stored

    def _progress(self) -> _Progress:
        if self._uid is None:
            return _Progress(metrics=len(self._metrics))
        return _Progress(
            len(self._attempts), self._text_size, len(self._metrics), self._running,
            len(self._findings), self._loads.version,
        )  # fmt: skip

    def _storing(self) -> Callable[[Database], _Progress]:
        """What stores all that is new by now. It shares nothing that changes afterwards."""
        uid, stored, progress = self._uid, self._stored, self._progress()
        model = next(iter(self._run.settings.gpus), "") if self._run else ""
        attempts, figures = self._attempts[stored.attempts :], self._metrics[stored.metrics :]
        findings = self._findings[stored.findings :]
        (new_loads, are_all), load_count = self._loads.changes(stored.loads), len(self._loads)
        process, is_server = self._process, isinstance(self._location, Server)

        def store(db: Database) -> _Progress:
            if uid is not None:
                runs.renew(db, uid, process, time.time() if is_server else None)
                new_text = progress.text_size - stored.text_size
                run, first = runs.append(db, uid, attempts, new_text, progress.running)
                profiles.learn(db, run, first, [each.test for each in attempts], model, time.time())
                runs.add_findings(db, run, stored.findings, findings)
                loads.write(db, run, new_loads, are_all=are_all, total=load_count)
            metrics.add(db, figures)
            return progress

        return store

    def _end_flush(self, wait: bool) -> None:
        if self._flushing and (wait or self._flushing.is_over()):
            errand, self._flushing = self._flushing, None
            try:
                self._stored = errand.result()
            except LockedError:
                pass
            except HistoryError as error:
                self._give_up(error)

    def _read(self, action: Callable[[Database], T]) -> T | None:
        self._end_flush(wait=True)
        while (location := self._location) is not None:
            try:
                # A file that refused a write may still be read, but is not waited for again.
                return _transact(location, action, False, 0 if self._failed else LOCK_WAIT)
            except EmptyError:
                break
            except HistoryError as error:
                self._give_up(error)
                if isinstance(location, Path):
                    break
        return None

    def _write(self, action: Callable[[Database], T], *, may_put_off: bool = False) -> T | None:
        self._end_flush(wait=True)
        while self._location is not None and not self._failed:
            try:
                wait = _FLUSH_WAIT if may_put_off else LOCK_WAIT
                return _transact(self._location, action, True, wait)
            except HistoryError as error:
                if may_put_off and isinstance(error, LockedError):
                    break
                self._give_up(error)
        return None

    def _give_up(self, error: HistoryError) -> None:
        if isinstance(server := self._location, Server):
            self._location, self._stored = server.fallback.absolute(), _Progress()
            self._has_fallen_back = True
            self._warn(
                f"cannot use the history {server}, so this run is recorded in {self._location}:"
                f" {error}"
            )
            if self._uid is not None and (run := self._run):
                self._uid = self._write(lambda db: _add(db, run))
        elif not self._failed:
            self._warn(f"this run is not recorded in the history {self._location}: {error}")
            self._failed, self._uid = True, None
            if not self._keeps_run:
                self._forget()

    def _forget(self) -> None:
        self._uid, self._attempts, self._metrics = None, [], []
        self._run, self._loads, self._findings = None, Loads(), []
        self._text_size, self._stored = 0, _Progress()


def _transact(location: Location, action: Callable[[Database], T], write: bool, wait: float) -> T:
    if isinstance(location, Server):
        return Errand(location, action, write=write).result()
    with transaction(location, write=write, wait=wait) as db:
        return action(db)


def _add(db: Database, run: Run) -> str:
    uid = runs.add(db, run)
    # Here, and not at the end, because runs that are always killed have no end.
    bounds.prune(db, time.time())
    return uid
