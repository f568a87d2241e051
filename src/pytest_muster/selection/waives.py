"""Waives: tests that are known to fail, and what to do with each."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pytest

from pytest_muster.selection import marking
from pytest_muster.selection.arguments import Arguments, only_selects, parse_arguments
from pytest_muster.selection.collected import Collected
from pytest_muster.selection.disabled_tests import Methods, parse_disabled
from pytest_muster.selection.entries import VERDICTS, Entry, parse_entries
from pytest_muster.selection.facts import Facts
from pytest_muster.selection.scope import Scope
from pytest_muster.selection.unmatched import Unmatched, lay_out
from pytest_muster.util.files import FileError, read_text


class Waives:
    def __init__(
        self, files: Sequence[Path], facts: Facts, checking: bool, has_cases: bool
    ) -> None:
        self.entries: list[Entry] = []  # the lines of text files that hold on this machine
        self.stale: list[Unmatched] = []  # once they are applied
        self._has_cases = has_cases
        self._checking = checking
        self._named: list[tuple[Entry, Arguments | None]] = []
        self._disabled: list[Entry] = []
        self._for_other_platforms = 0
        self._remarks: list[str] = []
        for file in files:
            self._read(file, facts)

    def _read(self, file: Path, facts: Facts) -> None:
        if file.suffix.lower() in (".yml", ".yaml"):
            raise FileError(file, None, "waives are text or JSON; YAML is for --muster-list")
        text = read_text(file)
        if file.suffix.lower() == ".json" or text.lstrip().startswith("{"):
            self._disabled += parse_disabled(file, text, facts, self._remarks)
            return
        for entry in parse_entries(file, text):
            if not facts.is_platform(entry.platform):
                self._for_other_platforms += 1
                continue
            self.entries.append(entry)
            if not self._has_cases or only_selects(entry):
                self._named.append((entry, parse_arguments(entry)))

    def apply(self, collected: Collected, scope: Scope, verbose: bool) -> list[str]:
        """Mark the waived tests. Returns notes for the summary."""
        matches = [match for named in self._named for match in collected.match(*named)]
        self.stale = stale = [
            collected.explain(match, marking.place(match.entry), suggestions=1)
            for match in matches
            if not match.tests and (scope.saw_all_of(match.name) or scope.is_gone(match.name))
        ]
        if self._disabled:
            methods = Methods(collected)
            disabled = [methods.match(entry) for entry in self._disabled]
            for entry in (match.entry for match in disabled if not match.tests):
                if (file := methods.file_of_class(entry)) and scope.saw_all_of(file):
                    text = f"{marking.place(entry)}: {entry.name}"
                    stale.append(Unmatched(text, partial(methods.nearest, entry)))
            matches = disabled + matches
        for match in marking.deciding(matches):
            self._mark([collected.items[test] for test in match.tests], match.entry)
        unused = sum(not match.tests for match in matches)
        return self._notes(stale, unused - len(stale), verbose)

    def _mark(self, items: Sequence[pytest.Item], entry: Entry) -> None:
        marking.mark(items, entry, ignore=VERDICTS if self._checking else ())
        if self._checking and marking.is_waived(entry):
            extent = f"; it waives {len(items)} tests" if len(items) > 1 else ""
            marking.mark_unstable(items, marking.describe(entry) + extent)

    def _notes(self, stale: list[Unmatched], outside: int, verbose: bool) -> list[str]:
        notes = lay_out("stale waives, which match no test", stale, verbose)
        if outside:
            notes.append(f"waives for tests outside this run: {outside}")
        if self._for_other_platforms:
            notes.append(f"waives for other platforms: {self._for_other_platforms}")
        unmarked = [
            Unmatched(f"{marking.place(entry)}: {entry.name}")
            for entry, _ in self._named
            if not entry.markers
        ]
        title = "lines without a marker, which exempt their tests from other waives"
        return notes + lay_out(title, unmarked, verbose) + self._remarks
