"""The history as a run uses it. A storage fault gives one warning, and never stops the tests."""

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
from pytest_muster.history.arguments import arguments_to_show
from pytest_muster.history.location import Location, Server
from pytest_muster.history.records import (
    USAGE_FLUSH_EVERY,
    Attempt,
    Cause,
    Metric,
    Process,
    Profile,
    Run,
    RunNote,
    RunSettings,
    Segment,
    Teardown,
    Unfinished,
    UsageSample,
    segments_of,
)
from pytest_muster.history.store import bounds, profiles, runs, tables
from pytest_muster.history.store.database import (
    LOCK_WAIT,
    BackgroundTransaction,
    CorruptError,
    Database,
    EmptyError,
    HistoryError,
    LockedError,
    set_aside,
    transaction,
)
from pytest_muster.history.summary import exit_is_explained
from pytest_muster.history.usage import UsageLog
from pytest_muster.util.clock import monotonic

T = TypeVar("T")

# All but the first are bugs here, or unusable values, which must not stop the tests either.
_FAULTS = (HistoryError, ValueError, TypeError, LookupError, OverflowError)
_FLUSH_WAIT = 0.02  # The caller has tests to supervise, and the next flush will do as well.
_SERVER_FLUSH_EVERY = 1.0  # Each flush is a new connection, and many hosts may share a server.
# A commit waits for the disk. After a first second of that, flushes get a twentieth of the time.
_DISK_SHARE, _DISK_ALLOWANCE = 20, 20.0


class _Progress(NamedTuple):
    """How much of each kind of record has been made, or stored."""

    attempts: int = 0
    text_size: int = 0
    metrics: int = 0
    running: tuple[str, ...] = ()
    notes: int = 0
    usage: int = 0  # a version, not a count
    teardowns: int = 0
    unfinished: tuple[Unfinished, ...] = ()


class History:
    """Owns a run's records, and stores them at `location`. With None, it stores and finds nothing.

    Only a flush to a server outlasts its call, and the process may fork at any time. When a
    server fails, the whole run moves to the fallback file, so all records stay in memory.
    """

    def __init__(self, location: Location | None, warn: Callable[[str], None]) -> None:
        self._location = location.absolute() if isinstance(location, Path) else location
        self._warn = warn
        self._failed = self._has_fallen_back = self._has_set_aside = False
        self._commit = functools.cache(origin.git_commit)
        self._began = time.time()
        self._keeps_run = False
        self._run: Run | None = None  # as it began, or ended
        self._uid: str | None = None  # of the run being recorded
        self._ending: tuple[str, int, bool, float] | None = None  # as stored
        self._attempts: list[Attempt] = []
        self._causes: dict[str, Cause] = {}  # of the earlier attempts, where found only later
        self._usage = UsageLog()
        self._notes: list[RunNote] = []
        self._metrics: list[Metric] = []
        self._teardowns: list[Teardown] = []
        self._running: tuple[str, ...] = ()
        self._unfinished: tuple[Unfinished, ...] = ()
        self._text_size = 0
        self._stored = _Progress()
        self._flushing: BackgroundTransaction[_Progress] | None = None
        self._flushed = -math.inf
        self._flush_after = monotonic() - _DISK_ALLOWANCE

    @functools.cached_property
    def _process(self) -> Process:
        return origin.this_process()

    def keep_run(self) -> None:
        """Hold on to the run's records for `kept_run`, even if they cannot be stored."""
        self._keeps_run = True

    def kept_run(self) -> tuple[Run, list[Metric]]:
        """Return the run as a reader of the history would get it, and the metrics up to its end."""
        uid = self._uid
        run = self._run or self._new_run([], RunSettings("", "", [], "", "", 0, {}, {}), None)
        run = replace(run, running=self._running, attempts=self._attempts)
        run = replace(run, usage=self._usage.all(), notes=self._notes)
        run = replace(run, teardowns=self._teardowns, unfinished=self._unfinished)
        if uid is None:
            return run, self._metrics

        def complete(db: Database) -> tuple[Run, list[Metric]]:
            values = tables.metrics_for_trends(db, run.ended or time.time())
            return replace(run, id=runs.id_of(db, uid) or 0), values

        return self._read(complete) or (run, self._metrics)

    def recall(self, key: str) -> Any:
        return self._read(lambda db: tables.read_cache(db, key))

    def remember(self, key: str, value: object) -> None:
        if self.recall(key) != value:
            self._write(lambda db: tables.write_cache(db, key, value, time.time()))

    def profiles(self, gpu_model: str) -> dict[str, Profile]:
        return self._read(lambda db: profiles.read(db, gpu_model)) or {}

    def run_to_resume(
        self, tests: Sequence[str], prefix: str, properties: Mapping[str, str]
    ) -> Run | None:
        """Return the run that these tests would resume, if no process is still recording it."""

        def find(db: Database) -> Run | None:
            known = (runs.read(db, run, with_attempts=False) for run in runs.newest_ids(db))
            chosen = resume.choose((run for run in known if run.tests), tests, prefix, properties)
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
        evidence: Mapping[str, Any] | None = None,
    ) -> None:
        if self._location is None and not self._keeps_run:
            return
        settings = RunSettings(
            str(root), os.getcwd(), arguments_to_show(arguments), prefix, start_mode, slots,
            dict(properties), dict(gpus), evidence or {},
        )  # fmt: skip
        run = self._new_run(tests, settings, self._commit(root))
        self._uid = self._write(lambda db: _add(db, run))
        self._run = run

    def resume_run(self, run: Run, slots: int | None = None) -> None:
        """Record into `run`, in place of `begin_run`."""

        def take_over(db: Database) -> tuple[str, _Progress]:
            if self._has_fallen_back and not runs.id_of(db, run.uid):  # The server had it.
                return _add(db, resumed), _Progress()
            runs.take_over(db, resumed, run.process)
            stored = _Progress(len(run.attempts), old_text, notes=len(run.notes))
            return run.uid, stored._replace(teardowns=len(run.teardowns))

        segment = Segment(self._began, time.time(), slots or run.settings.slots)
        resumed = replace(run, process=self._process, segments=[*segments_of(run), segment])
        self._attempts, self._usage = list(run.attempts), UsageLog(run.usage)
        self._teardowns = list(run.teardowns)
        self._text_size = old_text = sum(map(bounds.text_size, run.attempts))
        new_notes, self._notes = self._notes, list(run.notes)
        self.record_notes(new_notes)
        self._uid, self._stored = self._write(take_over) or (None, _Progress())
        self._run = resumed

    def record(self, attempt: Attempt) -> None:
        if self._uid is None and not self._keeps_run:
            return
        if attempt.message or attempt.details or attempt.output or attempt.properties:
            attempt = bounds.shortened(attempt, self._text_size)
            self._text_size += bounds.text_size(attempt)
        self._attempts.append(attempt)

    def put_down_to(self, test: str, cause: Cause) -> None:
        """Change the cause of a test's attempts so far. That is stored with its next attempt."""
        self._causes[test] = cause
        self._attempts = [replace(a, cause=cause) if a.test == test else a for a in self._attempts]

    def record_usage(self, sample: UsageSample) -> None:
        if self._uid is not None or (self._keeps_run and self._run):
            self._usage.add(sample)

    def record_teardown(self, teardown: Teardown) -> None:
        if self._run and len(self._teardowns) < bounds.TEARDOWNS:
            self._teardowns.append(teardown)

    def record_notes(self, notes: Iterable[RunNote]) -> None:
        """Notes may come before the run begins. A note that is already known is left out."""
        known, counts = set(self._notes), Counter(each.kind for each in self._notes)
        for note in (bounds.shortened_note(each, self._text_size) for each in notes):
            if note not in known and counts[note.kind] < bounds.NOTES_OF_KIND:
                known.add(note)
                counts[note.kind] += 1
                self._notes.append(note)
                self._text_size += len(note.title) + len(note.details)

    def record_metrics(self, values: Iterable[Metric], root: Path) -> None:
        """Keep metrics for the next flush, with the commit at `root`. They need no run."""
        if self._keeps_run or (self._location is not None and not self._failed):
            commit, labels = self._commit(root), origin.ci_labels()
            self._metrics += [replace(each, commit=commit, ci=labels) for each in values]

    def flush(self, running: Sequence[str | Unfinished] = (), *, wait: bool = False) -> None:
        """Store what was recorded, and which tests are running now.

        Without `wait` this is quick, and may leave the work to a later call.
        """
        self._running = tuple(each if isinstance(each, str) else each.test for each in running)
        self._unfinished = tuple(each for each in running if isinstance(each, Unfinished))
        self._end_flush(wait)
        if self._flushing or self._failed or not self._is_flush_due(wait):
            return
        if wait or not isinstance(self._location, Server):
            if not wait and monotonic() < self._flush_after:
                return
            self._flushed = monotonic()
            stored = self._write(lambda db: self._store_action()(db), may_defer=not wait)
            self._stored = stored or self._stored
            if stored and not wait:
                earliest = max(self._flush_after, self._flushed - _DISK_ALLOWANCE)
                cost = _DISK_SHARE * (monotonic() - self._flushed)
                self._flush_after = earliest + min(cost, _DISK_ALLOWANCE / 4)
        elif monotonic() - self._flushed >= _SERVER_FLUSH_EVERY:
            self._flushed = monotonic()
            self._flushing = BackgroundTransaction(self._location, self._store_action(), write=True)

    def end_run(self, exit_code: int, finished: bool) -> None:
        """An unfinished run can be resumed, and keeps the last flush's running tests."""

        def end(db: Database) -> None:
            self._store_action()(db)
            if self._uid is not None:
                runs.end(db, self._uid, exit_code, finished, now)

        now = time.time()
        if finished:
            self._running = self._unfinished = ()
        if self._uid is not None:
            self._write(end)
            self._ending = (self._uid, exit_code, finished, now) if self._uid else None
            self._stored = self._progress()
        if self._run and self._keeps_run:
            self._run = replace(self._run, ended=now, exit_code=exit_code, finished=finished)
        else:
            self._forget()

    def correct_exit_code(self, exit_code: int) -> None:
        """Change the stored exit code of the run that has ended."""
        if self._ending and self._ending[1] != exit_code:
            uid, _, finished, ended = self._ending
            self._write(lambda db: runs.end(db, uid, exit_code, finished, ended))

    def _new_run(self, tests: Sequence[str], settings: RunSettings, commit: str | None) -> Run:
        now = time.time()
        return Run(
            id=0, uid="", started=now, ended=None, heartbeat=None, exit_code=None, finished=False,
            commit=commit, labels=origin.ci_labels(), process=self._process, settings=settings,
            tests=tests, running=(), attempts=(),
            segments=[Segment(self._began, now, settings.slots)],
        )  # fmt: skip

    def _is_flush_due(self, wait: bool) -> bool:
        """A server also gets heartbeats, which tell other hosts that this run is alive."""
        has_heartbeat = self._uid is not None and isinstance(self._location, Server)
        since_flush, progress = monotonic() - self._flushed, self._progress()
        if has_heartbeat and since_flush >= origin.HEARTBEAT_EVERY:
            return True
        if not wait and (has_heartbeat or since_flush < USAGE_FLUSH_EVERY):
            progress = progress._replace(usage=self._stored.usage)  # Usage waits for other changes.
        return progress != self._stored

    def _progress(self) -> _Progress:
        if self._uid is None:
            return _Progress(metrics=len(self._metrics))
        return _Progress(
            len(self._attempts), self._text_size, len(self._metrics), self._running,
            len(self._notes), self._usage.version, len(self._teardowns), self._unfinished,
        )  # fmt: skip

    def _store_action(self) -> Callable[[Database], _Progress]:
        """Return an action that stores what is new. It has copies, so a thread may run it."""
        uid, stored, progress = self._uid, self._stored, self._progress()
        model = next(iter(self._run.settings.gpus), "") if self._run else ""
        attempts, values = self._attempts[stored.attempts :], self._metrics[stored.metrics :]
        notes, teardowns = self._notes[stored.notes :], self._teardowns[stored.teardowns :]
        causes = {a.test: self._causes[a.test] for a in attempts if a.test in self._causes}
        (new_usage, is_all), period_count = self._usage.changes(stored.usage), len(self._usage)
        process, is_server = self._process, isinstance(self._location, Server)

        def store(db: Database) -> _Progress:
            if uid is not None:
                runs.renew(db, uid, process, time.time() if is_server else None)
                new_text = progress.text_size - stored.text_size
                run, first = runs.append(db, uid, attempts, new_text, progress.running)
                if progress.unfinished != stored.unfinished:
                    runs.set_unfinished(db, run, progress.unfinished)
                runs.correct_causes(db, run, causes)
                profiles.learn(db, run, first, [each.test for each in attempts], model, time.time())
                tables.add_notes(db, run, stored.notes, notes)
                tables.add_teardowns(db, run, stored.teardowns, teardowns)
                tables.write_usage(db, run, new_usage, is_all=is_all, total=period_count)
            tables.add_metrics(db, values, bounds.METRICS)
            return progress

        return store

    def _end_flush(self, wait: bool) -> None:
        if self._flushing and (wait or self._flushing.is_over()):
            flush, self._flushing = self._flushing, None
            try:
                self._stored = flush.result()
            except LockedError:
                pass
            except _FAULTS as error:
                self._give_up(error)

    def _read(self, action: Callable[[Database], T]) -> T | None:
        self._end_flush(wait=True)
        while (location := self._location) is not None:
            try:
                # A file that refused a write may still be read, but is not waited for again.
                return _transact(location, action, False, 0 if self._failed else LOCK_WAIT)
            except EmptyError:
                break
            except _FAULTS as error:
                self._give_up(error)
                if isinstance(location, Path):
                    break
        return None

    def _write(self, action: Callable[[Database], T], *, may_defer: bool = False) -> T | None:
        self._end_flush(wait=True)
        while self._location is not None and not self._failed:
            try:
                wait = _FLUSH_WAIT if may_defer else LOCK_WAIT
                return _transact(self._location, action, True, wait)
            except _FAULTS as error:
                if may_defer and isinstance(error, LockedError):
                    break
                self._give_up(error)
        return None

    def _give_up(self, error: Exception) -> None:
        reason = str(error)
        if not isinstance(error, HistoryError):
            reason = f"internal error in pytest-muster: {type(error).__name__}: {error}"
        if isinstance(server := self._location, Server):
            self._location, self._stored = server.fallback.absolute(), _Progress()
            self._has_fallen_back = True
            self._warn(
                f"cannot use the history {server}, so this run is recorded in {self._location}:"
                f" {reason}"
            )
            self._add_run_again()
        elif isinstance(error, CorruptError) and (kept := self._set_aside(error)):
            self._stored, self._has_fallen_back = _Progress(), True
            self._warn(
                f"the history {self._location} is corrupt, so it starts anew, and the old file is"
                f" kept as {kept}: {reason}"
            )
            self._add_run_again()
        elif not self._failed:
            self._warn(f"this run is not recorded in the history {self._location}: {reason}")
            self._failed, self._uid = True, None
            if not self._keeps_run:
                self._forget()

    def _add_run_again(self) -> None:
        if self._uid is not None and (run := self._run):
            self._uid = self._write(lambda db: _add(db, run))

    def _set_aside(self, error: CorruptError) -> Path | None:
        """This is tried once, since a disk that spoils every file would otherwise fill up."""
        if self._has_set_aside or self._failed or not isinstance(self._location, Path):
            return None
        self._has_set_aside = True
        return set_aside(self._location, error.inode)

    def _forget(self) -> None:
        self._uid, self._attempts, self._metrics, self._teardowns = None, [], [], []
        self._run, self._usage, self._notes = None, UsageLog(), []
        self._text_size, self._stored = 0, _Progress()


def _transact(location: Location, action: Callable[[Database], T], write: bool, wait: float) -> T:
    if isinstance(location, Server):
        return BackgroundTransaction(location, action, write=write).result()
    with transaction(location, write=write, wait=wait) as db:
        return action(db)


def _add(db: Database, run: Run) -> str:
    uid = runs.add(db, run)
    # Pruning happens at the start, because a run that is killed never reaches its end.
    bounds.prune(db, time.time())
    return uid
