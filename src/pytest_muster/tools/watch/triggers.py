"""Decides which changes call for a run.

File events do not say who wrote, so a change during a run may be the run's own. Such a change is
believed only a few times in a row, and only a source file that no run has made cancels a run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from pytest_muster.tools.watch.changes import FileChange, is_source

_MOST_CANCELS = 3
_MOST_CANCELS_IF_EDITED = 20
_MOST_REPEATS = 2
_LATE_WRITES = 0.5  # For this many seconds, `tee` and its like may still be writing a run's output.


class Triggers:
    """Owns what has been learned of who writes each file. It does no I/O."""

    def __init__(self) -> None:
        self._edited: set[Path] = set()  # These have changed between runs.
        self._made: set[Path] = set()  # These have appeared during a run.
        self._streaks: Counter[Path] = Counter()  # the runs in a row in which each has changed
        self._in_this_run: set[Path] = set()
        self._repeats = 0

    def between_runs(self, changes: Iterable[FileChange], since_run: float) -> list[Path]:
        """Returns the files that call for a run."""
        paths = []
        for path, is_new, _ in changes:
            if since_run < _LATE_WRITES and path in self._streaks and not is_source(path):
                continue
            if is_source(path) and not (is_new or path in self._streaks):
                self._edited.add(path)
                self._made.discard(path)
            paths.append(path)
        return paths

    def during_run(self, changes: Iterable[FileChange]) -> list[Path]:
        """Returns the files that call for cancelling the run."""
        changed = [change for change in changes if not change.has_same_text]
        self._made |= {path for path, is_new, _ in changed if is_new}
        paths = [change.path for change in changed]
        self._streaks.update(set(paths) - self._in_this_run)
        self._in_this_run.update(paths)
        return [path for path in paths if self._may_cancel(path)]

    def _may_cancel(self, path: Path) -> bool:
        most = _MOST_CANCELS_IF_EDITED if path in self._edited else _MOST_CANCELS
        return is_source(path) and path not in self._made and self._streaks[path] <= most

    def run_cancelled(self) -> None:
        self._in_this_run = set()

    def run_ended(self) -> tuple[list[Path], list[Path]]:
        """Returns the files that call for another run, and those taken for the run's own."""
        changed, self._in_this_run = sorted(self._in_this_run), set()
        self._streaks = Counter({path: self._streaks[path] for path in changed})
        due = [path for path in changed if self._may_cancel(path) or self._may_repeat(path)]
        self._repeats = self._repeats + 1 if due else 0
        return due, [path for path in changed if path not in due]

    def _may_repeat(self, path: Path) -> bool:
        is_output = path in self._made and not is_source(path)
        return self._streaks[path] == 1 and not is_output and self._repeats < _MOST_REPEATS
