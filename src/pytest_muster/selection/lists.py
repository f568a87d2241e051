"""Test lists: which tests run, and in what order."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_muster.selection import marking
from pytest_muster.selection.arguments import parse_arguments
from pytest_muster.selection.collected import Collected, Match
from pytest_muster.selection.entries import Entry, read_entries
from pytest_muster.selection.facts import Facts
from pytest_muster.selection.scope import Scope
from pytest_muster.selection.unmatched import Unmatched, lay_out
from pytest_muster.util.files import FileError

if TYPE_CHECKING:
    from pytest_muster.selection.yaml_lists import Block


def read_list(file: Path, facts: Facts, notes: list[str]) -> list[Entry]:
    """The entries of a text or YAML list that hold on this machine. Raises FileError."""
    if file.suffix.lower() == ".json":
        raise FileError(file, None, "a list is text or YAML; JSON is for --muster-waives")
    if file.suffix.lower() in (".yml", ".yaml"):
        entries = _read_yaml(file, facts, notes)
    else:
        entries = read_entries(file)
    return [entry for entry in entries if facts.is_platform(entry.platform)]


def _read_yaml(file: Path, facts: Facts, notes: list[str]) -> list[Entry]:
    from pytest_muster.selection.yaml_lists import read_blocks

    blocks = read_blocks(file)
    values = {key: facts.value(key) for block in blocks for key, _ in block.condition}

    def applies(block: Block) -> bool:
        tests = ((values[key], holds) for key, holds in block.condition)
        return all(value is None or holds(value) for value, holds in tests)

    chosen = list(filter(applies, blocks))
    if values:
        known = ", ".join(f"{key}={'any' if v is None else repr(v)}" for key, v in values.items())
        notes.append(f"{file.name}: {len(chosen)} of {len(blocks)} blocks apply to {known}")
    return [entry for block in chosen for entry in block.entries]


class Lists:
    def __init__(self, files: Sequence[Path], facts: Facts) -> None:
        self._remarks: list[str] = []
        entries = [entry for file in files for entry in read_list(file, facts, self._remarks)]
        self._named = [(entry, parse_arguments(entry)) for entry in entries]

    def match(self, collected: Collected) -> list[Match]:
        return [match for named in self._named for match in collected.match(*named)]

    def apply(
        self, matches: Sequence[Match], collected: Collected, scope: Scope, verbose: bool
    ) -> list[str]:
        """Mark the listed tests and return notes. Raises UsageError for unknown names."""
        unused = [match for match in matches if not match.tests]
        if unknown := [match for match in unused if not scope.leaves_out(match.name)]:
            explained = [_explain(match, collected, scope) for match in unknown]
            lines = lay_out("listed names that match no test", explained, verbose)
            raise pytest.UsageError("\n".join(lines))

        for match in marking.deciding(match for match in matches if match.entry.markers):
            marking.mark([collected.items[test] for test in match.tests], match.entry)
        outside = [Unmatched(f"{marking.place(match.entry)}: {match.name}") for match in unused]
        return self._remarks + lay_out("listed names outside this run", outside, verbose)


def _explain(match: Match, collected: Collected, scope: Scope) -> Unmatched:
    place = f"{match.entry.file}:{match.entry.line}"
    if scope.is_absent(match.name) or scope.saw_all_of(match.name) or collected.under(match.name):
        return collected.explain(match, place, suggestions=3)
    cause = "the path exists, but pytest collected no such test; pass the path to pytest"
    return Unmatched(f"{place}: {match.name}: {cause}")


def in_list_order(
    items: Sequence[pytest.Item], matches: Sequence[Match], collected: Collected
) -> list[pytest.Item]:
    """The listed ones among `items`. A test that is listed twice runs once, at its first place."""
    ranks: dict[int, int] = {}
    for rank, match in enumerate(matches):
        for test in match.tests:
            ranks.setdefault(id(collected.items[test]), rank)
    return sorted((item for item in items if id(item) in ranks), key=lambda item: ranks[id(item)])
