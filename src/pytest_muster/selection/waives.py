"""Reads and applies waives, which name the tests that are known to fail."""

from __future__ import annotations

import os
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pytest

from pytest_muster.selection import marking
from pytest_muster.selection.collected import (
    Collected,
    CollectedPaths,
    Match,
    Names,
    Unmatched,
    format_unmatched,
)
from pytest_muster.selection.entries import (
    VERDICTS,
    Arguments,
    Entry,
    only_selects,
    parse_arguments,
    parse_entries,
)
from pytest_muster.selection.platforms import Platform
from pytest_muster.util.files import FileError, key_lines, parse_json_object, read_text
from pytest_muster.util.text import file_of

_SYSTEMS = {"linux": "linux", "mac": "darwin", "macos": "darwin", "win": "win", "windows": "win"}
_MODES = ("rocm", "xpu", "asan", "dynamo", "dynamo_wrapped", "inductor", "slow")
_DEVICE_AND_DTYPE = re.compile(
    r"(?:_(?:cpu|cuda|mps|xpu|hpu|xla|meta|lazy))?"
    r"_(?:bool|u?int(?:8|16|32|64)|bfloat16|float(?:16|32|64)|complex(?:32|64|128))$"
)


class Waives:
    """Owns the entries of the run's waive files, which are text or PyTorch's JSON."""

    def __init__(
        self, files: Sequence[Path], platform: Platform, checking: bool, has_cases: bool
    ) -> None:
        self.entries: list[Entry] = []  # the lines of text files that hold on this machine
        self.stale: list[Unmatched] = []  # `apply` fills this in.
        self._has_cases = has_cases
        self._checking = checking
        self._named: list[tuple[Entry, Arguments | None]] = []
        self._disabled: list[Entry] = []
        self._for_other_platforms = 0
        self._file_notes: list[str] = []
        for file in files:
            self._read(file, platform)

    def _read(self, file: Path, platform: Platform) -> None:
        if file.suffix.lower() in (".yml", ".yaml"):
            raise FileError(file, None, "waives are text or JSON; YAML is for --muster-list")
        text = read_text(file)
        if file.suffix.lower() == ".json" or text.lstrip().startswith("{"):
            self._disabled += _parse_disabled(file, text, platform, self._file_notes)
            return
        for entry in parse_entries(file, text):
            if not platform.has_name(entry.platform):
                self._for_other_platforms += 1
                continue
            self.entries.append(entry)
            if not self._has_cases or only_selects(entry):
                self._named.append((entry, parse_arguments(entry)))

    def apply(self, collected: Collected, paths: CollectedPaths, verbose: bool) -> list[str]:
        """Mark the waived tests. Returns notes for the summary."""
        matches = [match for named in self._named for match in collected.match(*named)]
        self.stale = stale = [
            collected.explain(match, marking.place(match.entry), suggestions=1)
            for match in matches
            if not match.tests and (paths.saw_all_of(match.name) or paths.is_deleted(match.name))
        ]
        if self._disabled:
            methods = _MethodIndex(collected)
            disabled = [methods.match(entry) for entry in self._disabled]
            for entry in (match.entry for match in disabled if not match.tests):
                if (file := methods.file_of_class(entry)) and paths.saw_all_of(file):
                    text = f"{marking.place(entry)}: {entry.name}"
                    stale.append(Unmatched(text, partial(methods.nearest, entry)))
            matches = disabled + matches
        for match in marking.most_specific(matches):
            self._mark([collected.items[test] for test in match.tests], match.entry)
        unused = sum(not match.tests for match in matches)
        return self._notes(stale, unused - len(stale), verbose)

    def _mark(self, items: Sequence[pytest.Item], entry: Entry) -> None:
        marking.mark(items, entry, ignore=VERDICTS if self._checking else ())
        if self._checking and any(verdict in entry.markers for verdict in VERDICTS):
            extent = f"; it waives {len(items)} tests" if len(items) > 1 else ""
            marking.mark_unstable(items, marking.describe(entry) + extent)

    def _notes(self, stale: list[Unmatched], outside: int, verbose: bool) -> list[str]:
        notes = format_unmatched("stale waives, which match no test", stale, verbose)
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
        return notes + format_unmatched(title, unmarked, verbose) + self._file_notes


def _parse_disabled(file: Path, text: str, platform: Platform, notes: list[str]) -> list[Entry]:
    """The entries of PyTorch's disabled-tests file that hold here. Raises FileError.

    The format is `{"test_x (__main__.TestY)": [URL, platforms]}`.
    """
    document = parse_json_object(file, text)
    lines = key_lines(text)
    entries = []
    for key, value in document.items():
        match value:
            case [str(link), list(words)] if all(isinstance(word, str) for word in words):
                platforms = {word.strip().lower() for word in words}
            case _:
                raise FileError(file, lines[key], f"expected [URL, [platforms]] for {key!r}")
        unknown = {word for word in platforms - {*_SYSTEMS, *_MODES} if not platform.has_name(word)}
        platforms -= unknown
        if unknown:
            effect = "" if platforms else ", so the test is disabled everywhere"
            names = ", ".join(sorted(unknown))
            notes.append(f"{file}:{lines[key]}: ignored the unknown platform {names}{effect}")
        if not platforms or any(_holds(word) or platform.has_name(word) for word in platforms):
            entries.append(Entry(key.strip(), {"SKIP": link.strip()}, None, file, lines[key]))
    return entries


def _holds(word: str) -> bool:
    if word in _SYSTEMS:
        return sys.platform.startswith(_SYSTEMS[word])
    return os.environ.get(f"PYTORCH_TEST_WITH_{word.removesuffix('_wrapped').upper()}") == "1"


def _method_and_class(entry: Entry) -> tuple[str, str]:
    method, owner, *_ = [*entry.name.split(), "", ""]
    # From Python 3.11, unittest prints the method after the class too.
    return method, owner.strip("()").removesuffix(f".{method}").rpartition(".")[2]


class _MethodIndex:
    """Looks up collected tests by method and class, since PyTorch's keys name no file."""

    def __init__(self, collected: Collected) -> None:
        self._ids = collected.ids
        self._by_method: dict[str, list[tuple[str, int]]] = defaultdict(list)
        self._by_class: dict[str, dict[str, int]] = defaultdict(dict)
        self._names: dict[str, Names] = {}
        for test, name in enumerate(collected.ids):
            *owners, method = name.partition("::")[2].partition("[")[0].split("::")
            if owners:
                self._by_class[owners[-1]][method] = test
                for spelling in {method, _DEVICE_AND_DTYPE.sub("", method)}:
                    self._by_method[spelling].append((owners[-1], test))

    def match(self, entry: Entry) -> Match:
        method, start = _method_and_class(entry)
        found = self._by_method.get(method, []) if start else []
        # The match has an empty name, so that any line of a text file overrides it.
        return Match(entry, "", [test for owner, test in found if owner.startswith(start)])

    def file_of_class(self, entry: Entry) -> str | None:
        """A file that defines exactly the class that the entry names."""
        methods = self._by_class.get(_method_and_class(entry)[1])
        return file_of(self._ids[next(iter(methods.values()))]) if methods else None

    def nearest(self, entry: Entry) -> list[str]:
        method, owner = _method_and_class(entry)
        if owner not in self._names:
            self._names[owner] = Names(self._by_class[owner])
        return [f"{name} (__main__.{owner})" for name in self._names[owner].nearest(method)]
