"""Test lists: which tests run, and in what order."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_muster.selection import marking
from pytest_muster.selection.collected import (
    Collected,
    CollectedPaths,
    Match,
    Unmatched,
    format_unmatched,
)
from pytest_muster.selection.entries import Entry, parse_arguments, read_entries
from pytest_muster.selection.platforms import Platform
from pytest_muster.util.files import FileError


def read_list(file: Path, platform: Platform, notes: list[str]) -> list[Entry]:
    """The entries of a text or YAML list that hold on this machine. Raises FileError."""
    if file.suffix.lower() == ".json":
        raise FileError(file, None, "a list is text or YAML; JSON is for --muster-waives")
    if file.suffix.lower() in (".yml", ".yaml"):
        from pytest_muster.selection.yaml_lists import read_yaml_list

        entries = read_yaml_list(file, platform, notes)
    else:
        entries = read_entries(file)
    return [entry for entry in entries if platform.has_name(entry.platform)]


class Lists:
    """Owns the entries of the run's list files."""

    def __init__(self, files: Sequence[Path], platform: Platform) -> None:
        self._file_notes: list[str] = []
        entries = [entry for file in files for entry in read_list(file, platform, self._file_notes)]
        self._named = [(entry, parse_arguments(entry)) for entry in entries]

    def match(self, collected: Collected) -> list[Match]:
        return [match for named in self._named for match in collected.match(*named)]

    def apply(
        self, matches: Sequence[Match], collected: Collected, paths: CollectedPaths, verbose: bool
    ) -> list[str]:
        """Mark the listed tests and return notes. Raises UsageError for unknown names."""
        unused = [match for match in matches if not match.tests]
        if unknown := [match for match in unused if not paths.explains_absence(match.name)]:
            explained = [_explain(match, collected, paths) for match in unknown]
            lines = format_unmatched("listed names that match no test", explained, verbose)
            raise pytest.UsageError("\n".join(lines))

        for match in marking.most_specific(match for match in matches if match.entry.markers):
            marking.mark([collected.items[test] for test in match.tests], match.entry)
        outside = [Unmatched(f"{marking.place(match.entry)}: {match.name}") for match in unused]
        return self._file_notes + format_unmatched(
            "listed names outside this run", outside, verbose
        )


def _explain(match: Match, collected: Collected, paths: CollectedPaths) -> Unmatched:
    place = f"{match.entry.file}:{match.entry.line}"
    if paths.is_absent(match.name) or paths.saw_all_of(match.name) or collected.under(match.name):
        return collected.explain(match, place, suggestions=3)
    cause = "the path exists, but pytest collected no such test; pass the path to pytest"
    return Unmatched(f"{place}: {match.name}: {cause}")


def in_list_order(
    items: Sequence[pytest.Item], matches: Sequence[Match], collected: Collected
) -> list[pytest.Item]:
    """The listed items, in list order. A test that is listed twice runs at its first place."""
    positions: dict[int, int] = {}
    for position, match in enumerate(matches):
        for test in match.tests:
            positions.setdefault(id(collected.items[test]), position)
    listed = (item for item in items if id(item) in positions)
    return sorted(listed, key=lambda item: positions[id(item)])
