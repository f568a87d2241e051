"""The collected tests, looked up by the names that lists use."""

from __future__ import annotations

import os
import posixpath
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatch
from functools import cached_property, partial
from typing import NamedTuple

import pytest

from pytest_muster.config.ids import bare_id, prefix
from pytest_muster.selection.arguments import Arguments
from pytest_muster.selection.entries import Entry
from pytest_muster.selection.nearest import Names
from pytest_muster.selection.unmatched import Unmatched


class Match(NamedTuple):
    """The tests that one name of an entry stands for."""

    entry: Entry
    name: str  # spelt as in test ids; "" is the root directory
    tests: Sequence[int]  # positions in `Collected.items`


class Collected:
    """Every test, deselected or not, sorted by id: what lies under a name is then one slice."""

    def __init__(self, config: pytest.Config, items: Sequence[pytest.Item]) -> None:
        self.items = sorted(items, key=bare_id)
        self.ids = [bare_id(item) for item in self.items]
        self._root = config.rootpath
        # Names may be copied from a report, or be relative to a folder that the prefix ends in.
        parts = prefix(config).split("/")
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        # Or to where pytest was started, when the ini file is in a folder below that.
        if self._root.is_relative_to(config.invocation_params.dir):
            tails.append(self._root.relative_to(config.invocation_params.dir).as_posix())
        self._prefixes = [f"{tail}/" for tail in tails if not os.path.exists(self._root / tail)]
        self._paths: dict[str, str] = {}
        self._names: dict[str, Names] = {}

    def match(self, entry: Entry, arguments: Arguments | None) -> list[Match]:
        name = self.spell(entry.name)
        tests = self.under(name)
        # Paths and the names of non-Python tests may hold spaces, so the whole text comes first.
        if tests or arguments is None:
            return [Match(entry, name, tests)]
        names = map(self.spell, arguments.names)
        matches = [Match(entry, name, self._filter(self.under(name), arguments)) for name in names]
        # Of the several paths in one entry, its options need only leave tests in one.
        return [match for match in matches if match.tests or not self.under(match.name)] or matches

    def spell(self, name: str) -> str:
        path, separator, rest = name.partition("::")
        if path not in self._paths:
            self._paths[path] = self._spell_path(path)
        return self._paths[path] + separator + rest

    def _spell_path(self, path: str) -> str:
        path = posixpath.normpath(path.replace("\\", "/")) + "/"
        for start in (f"{self._root.as_posix()}/", "./", *self._prefixes):
            path = path.removeprefix(start)
        return path.rstrip("/")

    def under(self, name: str) -> Sequence[int]:
        if not name:
            return range(len(self.ids))
        _, separator, rest = name.partition("::")
        first = bisect_left(self.ids, name)
        if first < len(self.ids) and self.ids[first] == name:
            return range(first, bisect_right(self.ids, name, first))
        if "[" not in rest:
            return self._starting(name + "::") or self._starting(name + ("[" if separator else "/"))
        if rest.isascii():
            return ()
        function, _, parameters = name.partition("[")  # pytest escapes these
        escaped = f"{function}[{parameters.encode('unicode_escape').decode()}"
        return self.under(escaped) if escaped != name else ()

    def _starting(self, text: str) -> range:
        first = bisect_left(self.ids, text)
        return range(first, bisect_left(self.ids, text[:-1] + chr(ord(text[-1]) + 1), first))

    def _filter(self, tests: Sequence[int], arguments: Arguments) -> Sequence[int]:
        for flag, value in arguments.exclusions:
            name = self.spell(value)
            if flag == "--ignore":
                excluded = set(self.under(name))
            elif flag == "--deselect":
                excluded = set(self._starting(name) if name else tests)
            else:
                paths = (path for path in self._files_and_folders if fnmatch(path, name))
                excluded = {test for path in paths for test in self.under(path)}
            tests = [test for test in tests if test not in excluded]
        for holds in arguments.expressions.values():
            tests = [test for test in tests if holds(self.items[test])]
        return tests

    def explain(self, match: Match, place: str, suggestions: int) -> Unmatched:
        if match.name != match.entry.name and self.under(match.name):
            cause = f"its options leave no test in {match.name or '.'}"
            return Unmatched(f"{place}: {match.entry.name}: {cause}")
        return Unmatched(f"{place}: {match.name}", partial(self._nearest, match.name, suggestions))

    def _nearest(self, name: str, count: int) -> list[str]:
        # The file, then the function, then the parameters: each step has few candidates.
        file, separator, rest = name.partition("::")
        if not separator:
            return get_close_matches(file, self._path_names.nearest(file, count), count)
        if not self._starting(f"{file}::"):
            close = get_close_matches(file, self._path_names.nearest(file, 3))
            file = next((path for path in close if self._starting(f"{path}::")), file)
        function, bracket, parameters = rest.partition("[")
        start = f"{file}::"
        functions = [start + name for name in self._names_after(start).nearest(function, count)]
        if not bracket or not functions:
            return functions
        start = f"{functions[0]}["
        cases = self._names_after(start).nearest(parameters, count)
        return [start + case for case in cases] or functions

    def _names_after(self, start: str) -> Names:
        """The classes and functions after `file::`, or the parameters after `function[`."""
        if start not in self._names:
            names = {self.ids[test][len(start) :] for test in self._starting(start)}
            if start.endswith("::"):
                names = _with_parents({name.partition("[")[0] for name in names}, "::")
            self._names[start] = Names(names)
        return self._names[start]

    @cached_property
    def _files_and_folders(self) -> set[str]:
        return _with_parents({test.partition("::")[0] for test in self.ids}, "/")

    @cached_property
    def _path_names(self) -> Names:
        return Names(self._files_and_folders)


def _with_parents(names: set[str], separator: str) -> set[str]:
    parents = names
    while parents := {name.rpartition(separator)[0] for name in parents} - {""}:
        names = names | parents
    return names
