"""Tells why each test has to run, and keeps the passes of this run for the next."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_muster.affected import marks, snapshot
from pytest_muster.affected.changes import Changes
from pytest_muster.affected.marks import Mark, Trace
from pytest_muster.affected.opens import OpenCounter
from pytest_muster.affected.snapshot import UNKNOWN, Files, Snapshot
from pytest_muster.affected.store import Passes, PassStore, as_bits

_OWN_SUFFIXES = ("", "-journal", "-wal", "-shm", ".affected", ".affected-key")
_FAILED_TEARDOWN = (marks.ALWAYS, "the teardown of one of its fixtures may have failed")


class PassLedger:
    """Owns the present snapshot, and the passes that hold for it."""

    def __init__(self, path: Path, root: str, variables: Mapping[str, str]) -> None:
        """Make this before the suite loads, so that no test runs older code than it has seen."""
        self._root = root
        self._store = store = PassStore(path)
        self._files = files = Files(store.statuses)
        self._key = snapshot.users_key(path)
        history = os.path.realpath(path).removesuffix(".affected")
        found = files.scan(root, {history + suffix for suffix in _OWN_SUFFIXES})
        self.is_too_large = found is None
        others = {path for then, _ in store.snapshots for path in then.others}
        self._now = Snapshot(
            found or {}, {path: files.digest(path) for path in others},
            snapshot.keyed(variables, self._key), {}, set(),
        )  # fmt: skip
        self._standing: Passes = {}  # earlier passes that no change has reached
        self._passes: Passes = {}
        self._shared: defaultdict[str, int] = defaultdict(int)  # for each process
        self._loading = 0  # the controller's marks, which every test has
        self._loaded: set[str] = set()  # the project's modules in the controller
        self._opens: Counter[str] = Counter()
        self._opened: defaultdict[str, set[str]] = defaultdict(set)  # by each test
        self._writers: defaultdict[str, int] = defaultdict(int)  # the marks behind each file
        self._added: defaultdict[str, int] = defaultdict(int)  # to tests that had ended by then
        self._counter: OpenCounter | None = None
        self._is_input = functools.cache(self._admit)
        self._used: set[str] = set()

    @property
    def failed(self) -> set[str]:
        return self._store.failed

    def watch_files(self) -> None:
        self._counter = OpenCounter(self._files.folders)

    def forget_opens(self) -> None:
        """Call this before any test starts, as muster and git read files after the collection."""
        if self._counter:
            self._counter.read(counts=False)

    def note_loading(self, found: list[Mark]) -> None:
        self._loading |= self._bits(found)
        self._loaded = {
            path for path, detail in found if detail == marks.LOADED and path in self._now.files
        }

    def compare(self, options: object, settings: Path | None, reports: set[str]) -> dict[str, str]:
        """Returns each test that has a pass, with the reason to run it again or nothing."""
        now, store = self._now, self._store
        if self._counter:
            self._counter.read()
        context = {
            "Python has": [sys.version, sys.executable, sys.flags, sys.warnoptions],
            "the installed packages have": snapshot.packages(),
            "the options have": [options, self._root, os.getcwd()],
            "pytest's settings have": settings and self._files.digest(os.path.realpath(settings)),
        }
        now.context.update(snapshot.keyed(context, self._key))
        changes, reasons = Changes(store, now, self._root, reports), {}
        compared = [(then, passes, changes.since(then)) for then, passes in store.snapshots]
        # Importing a file can break any test, and a run of fewer files has not shown otherwise.
        loaded = {store.places[path][marks.LOADED]: path for path in self._loaded}
        needed = as_bits(loaded)
        for then, passes, found in compared:
            count = len(passes)
            for test, bits in list(passes.items()):
                reasons[test] = next((each.reason for each in found if each.reach & bits), "")
                if not reasons[test] and (lacking := needed & ~bits):
                    name = os.path.relpath(loaded[lacking.bit_length() - 1], self._root)
                    reasons[test] = f"{name} was not loaded when it passed"
                if not reasons[test]:  # It would pass now, so it need not hold on to the past.
                    self._standing[test] = passes.pop(test)
            if len(passes) < count:
                now.read_unseen.update(then.read_unseen)
        self._keep_sources()
        return reasons

    def take(self, test: str, traces: Sequence[Trace], *, has_failed_teardown: bool) -> int:
        """Every trace must come here, as later ones build on it. Returns the test's marks."""
        bits = 0
        for trace in traces:
            self._opens.update(trace.opens)
            self._store.outputs.update(
                p for p in trace.written if p.startswith(self._root + os.sep)
            )
            self._shared[trace.process] |= self._bits(trace.shared)
            bits |= self._shared[trace.process] | self._bits(trace.own)
            self._opened[test].update(trace.opens.keys() - {*trace.written})
            for users, used in trace.teardowns:
                added = self._bits([*used, *([_FAILED_TEARDOWN] if has_failed_teardown else [])])
                for user in users:
                    self._added[user] |= added
        for path in (path for trace in traces for path in trace.written):
            self._writers[path] |= bits
        if self._counter:
            self._counter.read()
        return bits

    def _bits(self, found: list[Mark]) -> int:
        return self._store.bits([mark for mark in found if self._is_input(mark[0])])

    def _admit(self, subject: str) -> bool:
        """Returns False for a test's temporary file. Any other file joins the snapshot."""
        now, files = self._now, self._files
        if not marks.is_file(subject):
            return True
        if subject not in now.files and subject not in now.others:
            if os.path.isdir(subject):
                return False
            is_old = files.is_untouched(subject)
            is_temporary = subject.startswith(os.path.realpath(tempfile.gettempdir()) + os.sep)
            is_temporary &= not subject.startswith(self._root + os.sep)
            if is_temporary and not (is_old and os.path.exists(subject)):
                return False
            now.others[subject] = files.digest(subject) if is_old else UNKNOWN
        self._used.add(subject)
        return True

    def note_result(self, test: str, bits: int | None, *, has_failed: bool) -> None:
        """`bits` is None unless the test has passed, with a whole record."""
        for passes in (
            self._passes,
            self._standing,
            *(passes for _, passes in self._store.snapshots),
        ):
            passes.pop(test, None)
        if bits:
            self._passes[test] = bits
        (self.failed.add if has_failed else self.failed.discard)(test)

    def save(self) -> None:
        now, store = self._now, self._store
        counts = self._counter.stop() if self._counter else None
        for path in now.files if counts is None else counts.keys() | self._opens.keys():
            if path in now.files and (counts is None or counts.get(path) != self._opens[path]):
                now.read_unseen.update([] if path.endswith(".py") else [path])
        for test in self._passes:
            self._passes[test] |= self._loading | self._added[test]
            for path in self._opened[test] & self._writers.keys():  # It may be a cache on disk.
                self._passes[test] |= self._writers[path]
        self._keep_sources()
        # Nobody knows which form of these the tests have seen, even if the edit is undone.
        if edited := [path for path in self._used if not self._files.is_untouched(path)]:
            store.snapshots.append((now, self._standing))
            now, self._standing = now._replace(files={**now.files}, others={**now.others}), {}
            for path in edited:
                (now.files if path in now.files else now.others)[path] = UNKNOWN
        store.snapshots.append((now, self._standing | self._passes))
        store.statuses = self._files.to_remember()
        store.save()

    def _keep_sources(self) -> None:
        for digests in self._now.files, self._now.others:
            for path in digests.keys() & self._store.places.keys():
                self._store.keep_source(path, digests[path])

    def close(self) -> None:
        if self._counter:
            self._counter.close()
